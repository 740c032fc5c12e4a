"""The parts of the report that depend on the sites' roles, the shipped components and the score."""

import numpy as np
import pytest

from glaucofed_client.datasets.catalog import DATASETS
from glaucofed_client.imaging.errors import ImageRejection
from glaucofed_client.labels.entries import Excluded
from glaucofed_common.core.enums import Arm, LocalizerMethod
from glaucofed_common.models.model_file import read_card
from glaucofed_common.settings.scoring import NETWORK_ONLY, ScoringSettings
from glaucofed_common.statistics.selection import ValidationResult
from glaucofed_common.training.rounds import Absence
from glaucofed_common.wire.replies import Counts, Failure
from glaucofed_server.analysis.contrasts import compute_contrasts
from glaucofed_server.analysis.gains import compute_gains
from glaucofed_server.analysis.results import compute_results, group_by_site
from glaucofed_server.analysis.ungradable import UNGRADABLE_REASON_PREFIXES
from glaucofed_server.reporting.components import generate_component_notes
from glaucofed_server.reporting.pages import render_report
from glaucofed_server.runs.summary import Summary
from support.runs import evaluate_scores, update_descriptions, update_study
from support.scores import sample_binormal_scores

FUSED_SCORING = ScoringSettings(cdr_weight=4, mirror_average=True)


@pytest.fixture(scope="module")
def summary(run_template):
    return Summary.load_json(run_template / "run/summary.json")


def render_text(summary):
    figures = dict.fromkeys(("forest", "roc", "calibration", "matrix"), "")
    return " ".join(render_report(summary, compute_results(summary), compute_contrasts(summary), figures).split())


def test_components_are_attributed_to_their_training_datasets(summary):
    def find_datasets(component, **settings):
        study_summary = update_study(summary, **settings)
        return {
            dataset.name
            for dataset in DATASETS
            for note in generate_component_notes(update_descriptions(study_summary, south={"credit": dataset.citation}))
            if component in note and note.startswith("south: ")
        }

    assert find_datasets("localizer") == {"drishti"}
    assert find_datasets("segmenter", scoring=FUSED_SCORING) == {"drishti", "papila"}
    assert find_datasets("gradability") == {"acrima", "drishti", "hrf", "hygd", "kim", "papila"}
    assert not find_datasets("localizer", localizer=LocalizerMethod.HOUGH)
    assert not find_datasets("segmenter", scoring=NETWORK_ONLY)


def test_methods_describe_the_score_and_title_has_the_name(summary):
    text = render_text(update_study(summary, scoring=FUSED_SCORING, name="<i>Spring"))
    assert "its logit plus 4 times the centred vertical cup-to-disc ratio" in text
    assert "averaged over the crop and its mirror image" in text
    assert "<h1>&lt;i&gt;Spring: " in text
    assert "score was its logit." in render_text(update_study(summary, scoring=NETWORK_ONLY))


def test_ungradable_counts_sum_every_cause_by_class(summary):
    assert all(reason.startswith(UNGRADABLE_REASON_PREFIXES) == reason.is_ungradable for reason in ImageRejection)
    excluded = {
        ImageRejection.BLURRED: Counts(glaucoma=10, normal=20),
        ImageRejection.CORRUPT: Counts(glaucoma=100),
        "ungradable": Counts(glaucoma=1, normal=2),
        Excluded.SEEN_BY_MODEL: Counts(glaucoma=100),
        Excluded.RESERVED_FOR_TRAINING: Counts(glaucoma=200),
        Excluded.AT_TWO_HOSPITALS: Counts(glaucoma=400),
        Excluded.ACROSS_SPLIT: Counts(glaucoma=800),
    }
    withheld = {"ungradable, class withheld": Counts(unlabelled=3)}
    text = render_text(update_descriptions(summary, north={"excluded": excluded}, small={"excluded": withheld}))
    included = summary.site_descriptions["north"].included_counts
    assert "north 11 glaucoma and 22 normal; small 3, class withheld" in text
    assert f"11 of {included.glaucoma + 1511} " in text
    assert f"22 of {included.normal + 22} " in text


def test_test_only_site_is_in_no_member_result(summary):
    scores = sample_binormal_scores(np.random.default_rng(0), 30, 30)
    findings = summary.findings | {"south": evaluate_scores({Arm.CENTRALIZED: scores, Arm.FEDERATED: scores})}
    summary = update_descriptions(summary.model_copy(update={"findings": findings}), south={"test_only": True})
    members = summary.model_copy(update={"findings": {name: findings[name] for name in ("north", "small")}})
    members = members.model_copy(update={"records": (summary.records[0].select_sites(members.findings),)})
    results = compute_results(summary)
    assert [result for result in results if result.site != "south"] == compute_results(members)
    assert list(group_by_site(results, "auc")) == ["north", "small", "(mean)", "(pooled)", "south"]
    contrasts = compute_contrasts(summary)
    member_differences = [contrast.difference for contrast in compute_contrasts(members)]
    assert [contrast.difference for contrast in contrasts if contrast.site != "south"] == member_differences
    (expected,) = (
        remote.difference.value
        for remote in summary.remote_differences
        if (remote.arm, remote.trained_at, remote.tested_at) == ("federated", "north", "south")
    )
    assert compute_gains(summary, contrasts)["external", "federated"]["north"].difference.value == expected
    text = render_text(summary)
    assert "Gain at external hospitals" in text
    assert "In external validation at south: centralized" in text


def test_faulty_site_is_named_before_the_gains(summary):
    (record,) = summary.records
    absences = (
        *(
            Absence(round=number, hospital="south", reason=Failure.UPDATE_EXCEEDS_BOUND.description)
            for number in (1, 2)
        ),
        Absence(round=1, hospital="north", reason=Failure.LATE.description),
    )
    record = record.model_copy(update={"core": record.core.model_copy(update={"absences": absences})})
    text = render_text(summary.model_copy(update={"records": (record,)}))
    assert text.index("left out of the core model: south in 2 rounds.") < text.index('id="gains"')
    assert "sound updates" not in render_text(summary)


def test_reversed_site_blocks_the_answer_and_is_left_out_of_calibration(summary):
    (record,) = summary.records
    core = record.core.model_copy(update={"validation": {"south": ValidationResult(auc=0.05, trusted=True)}})
    text = render_text(summary.model_copy(update={"records": (record.model_copy(update={"core": core}),)}))
    assert "It cannot be said, because the labels at south may be reversed." in text
    assert "its calibration and threshold left that hospital out" in text


def test_evaluation_describes_no_training(summary, run_template):
    card = read_card(run_template / "run/models/core.safetensors")
    scores = sample_binormal_scores(np.random.default_rng(0), 30, 30)
    summary = update_study(summary, arms=(Arm.FEDERATED,))
    update = {
        "context": summary.context.model_copy(update={"evaluated_model": card}),
        "records": (summary.records[0].model_copy(update={"core": None, "trainings": {}}),),
        "findings": dict.fromkeys(summary.findings, evaluate_scores({Arm.FEDERATED: scores})),
        "skipped_hospitals": {"east": "no reply"},
    }
    text = render_text(summary.model_copy(update=update | {"matrix": (), "remote_differences": ()}))
    assert "How well does the model tell" in text
    assert f"the federated model of run {card.provenance.run}" in text
    assert "east has no results: it gave no reply." in text
    assert not any(phrase in text for phrase in ("worth it", "rounds of", "were divided"))
