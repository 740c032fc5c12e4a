"""Warnings about uncalibrated models, constant decisions and reversed labels, and the files of a small study."""

import os
import shutil
import stat
from dataclasses import replace
from unittest.mock import patch

import numpy as np
import pytest
from starlette.testclient import TestClient

import glaucofed
from glaucofed import GlaucofedError, Machine
from glaucofed_client.inference.predictor import UNCALIBRATED_MODEL_WARNING, Predictor
from glaucofed_client.screen.app import create_screen_app
from glaucofed_client.training.trainer import Trainer
from glaucofed_common.core.enums import Arm
from glaucofed_common.models.model_file import read_card
from glaucofed_common.statistics.auc import compute_auc_interval
from glaucofed_common.statistics.calibration import OperatingPoint
from glaucofed_common.statistics.diagnostics import get_evaluation_warnings
from glaucofed_common.statistics.evaluation import Predictions, evaluate_predictions
from glaucofed_common.statistics.scores import Scores
from glaucofed_common.statistics.selection import ValidationResult
from glaucofed_server.analysis.contrasts import compute_contrasts
from glaucofed_server.analysis.results import compute_results
from glaucofed_server.analysis.reversed_labels import find_reversed_sites
from glaucofed_server.reporting.conclusions import generate_conclusions
from glaucofed_server.reporting.notes import generate_notes
from glaucofed_server.runs.summary import MatrixCell
from glaucofed_simulations.synthetic.sites import SyntheticSite
from support.progress import RecordingProgress
from support.studies import create_test_study

LABELS = np.arange(40) % 2 == 1
CORRECT_LOGITS = np.where(LABELS, 2, -2) + np.linspace(-1, 1, 40)


@pytest.fixture(scope="module")
def small_run(tmp_path_factory):
    """A study with too few validation patients, in a directory that also holds its data, cache and state."""
    directory = tmp_path_factory.mktemp("small-run")
    for name, patient_count in {"north": 12, "south": 13}.items():
        SyntheticSite(name=name, patient_count=patient_count).write_files(directory / "data")
    study = create_test_study(
        arms=["local", "federated"], smallest_group=1, federation={"rounds": 1}, finetuning={"rounds": 0}
    )
    machine = Machine(cache=directory / "cache", state=directory / "state")
    old_umask = os.umask(0o022)
    yield glaucofed.simulate(directory / "data", directory / "run", study=study, machine=machine)
    os.umask(old_umask)


def replace_logits(summary, **logits_by_site):
    def evaluate_site(logits):
        predictions = Predictions.from_scores(OperatingPoint(), Scores(logits, LABELS, np.arange(len(LABELS))))
        predictions_by_arm = dict.fromkeys(summary.context.study.arms, predictions)
        return evaluate_predictions(
            predictions_by_arm, categorical_columns={}, numeric_columns={}, reader_grades=[], min_group_size=1
        )

    evaluations = {site: evaluate_site(logits_by_site.get(site, CORRECT_LOGITS)) for site in summary.findings}
    return summary.model_copy(update={"findings": evaluations, "matrix": ()})


def test_small_validation_set_skips_calibration(small_run):
    assert read_card(small_run.directory / "models/core.safetensors").operating_point == OperatingPoint()
    assert any("the federated model is uncalibrated" in note for note in generate_notes(small_run.summary))


def test_predict_and_screen_warn_if_uncalibrated(small_run):
    model_path, progress = small_run.directory / "models/core.safetensors", RecordingProgress()
    glaucofed.predict(model_path, min(small_run.directory.parent.glob("data/**/*.jpg")), progress=progress)
    assert UNCALIBRATED_MODEL_WARNING in progress.lines
    app = create_screen_app(Predictor(model_path, Machine()), "model", 80)
    page = TestClient(app, "http://localhost").get("/").text
    assert UNCALIBRATED_MODEL_WARNING in page
    assert "it was calibrated" not in page


def test_uncalibrated_pooled_auc_has_caveat(small_run):
    (caveat,) = (note for note in generate_notes(replace_logits(small_run.summary)) if "not comparable" in note)
    assert caveat.startswith("The local arm's (pooled) AUC")


def test_inherited_calibration_has_no_pooling_caveat(finished_run):
    assert finished_run.summary.records[0].trainings["finetuned"]["small"].operating_point.source == "core"
    (caveat,) = (note for note in generate_notes(finished_run.summary) if "not comparable" in note)
    assert caveat.startswith("The local arm's (pooled) AUC")


@pytest.mark.parametrize(
    ("logits", "expected_text"),
    [(CORRECT_LOGITS + 9, "specificity is 0"), (CORRECT_LOGITS - 9, "sensitivity is 0")],
)
def test_constant_decisions_are_reported(small_run, logits, expected_text):
    summary = replace_logits(small_run.summary, south=logits)
    assert {note.split(":")[0] for note in generate_notes(summary) if expected_text in note} == {"south"}
    performance = summary.findings["south"].performance[Arm.FEDERATED]
    (message,) = get_evaluation_warnings(performance.auc, performance.get_confusion_counts())
    assert expected_text in message


def test_reversed_labels_precede_conclusions(small_run):
    summary = replace_logits(small_run.summary, south=-CORRECT_LOGITS)
    _, warning, *conclusions = generate_conclusions(summary, compute_results(summary), compute_contrasts(summary))
    assert "below chance: south (" in warning.text
    assert conclusions[-1].text.startswith("Unreliable until the labels at south are checked.")
    performance = summary.findings["south"].performance[Arm.FEDERATED]
    (message,) = get_evaluation_warnings(performance.auc, performance.get_confusion_counts())
    assert "may be reversed" in message


def test_find_reversed_sites_uses_validation_and_matrix(small_run):
    summary = replace_logits(small_run.summary)
    assert not find_reversed_sites(summary)
    validation = {"north": ValidationResult(auc=0.4, trusted=True), "south": ValidationResult(auc=0.07, trusted=True)}
    (record,) = summary.records
    record = record.model_copy(update={"core": record.core.model_copy(update={"validation": validation})})
    auc = compute_auc_interval(0.1, 0, (20, 20), 40)
    cell = MatrixCell(arm=Arm.LOCAL, trained_at="north", tested_at="south", auc=auc)
    for update in ({"records": (record,)}, {"matrix": (cell,)}):
        assert list(find_reversed_sites(summary.model_copy(update=update))) == ["south"]


def test_report_replaces_only_unedited_report(small_run, tmp_path):
    output_path = tmp_path / "index.html"
    for _ in range(2):
        glaucofed.report(small_run.directory, out=output_path)
    site_page = (small_run.directory / "sites/north/report.html").read_text()
    for text in (output_path.read_text() + "<p>Note</p>", "<p>Home page</p>", site_page):
        output_path.write_text(text)
        with pytest.raises(GlaucofedError, match="choose another --out"):
            glaucofed.report(small_run.directory, out=output_path)
        assert output_path.read_text() == text


def test_patient_data_is_private(small_run):
    directory = small_run.directory.parent
    site_directory, output_directory = directory / "data/north", directory / "output"
    glaucofed.check(site_directory, out=output_directory / "check.csv", machine=Machine(cache=directory / "cache"))
    image_path = min(site_directory.rglob("*.jpg"))
    glaucofed.locate(image_path, out=output_directory / "discs.csv")
    model_path = small_run.directory / "models/core.safetensors"
    glaucofed.predict(model_path, image_path, out=output_directory / "scores.csv", heatmaps=output_directory / "maps")
    patterns = ("output/**", "cache/*/**", "state/*/**", "run/sites/**", "run/summary.json")
    paths = [path for pattern in patterns for path in directory.glob(pattern) if not path.name.endswith("lock")]
    assert [path for path in paths if stat.S_IMODE(path.stat().st_mode) & 0o077] == []
    for name in ("models", "models/core.safetensors", "results.csv", "report.html"):
        assert (small_run.directory / name).stat().st_mode & stat.S_IROTH, name


def test_finetune_and_site_report_warn_of_reversed_labels(finished_run, data_directory, tmp_path):
    site_directory = tmp_path / "data/reversed"
    for label, reversed_label in (("glaucoma", "normal"), ("normal", "glaucoma")):
        shutil.copytree(data_directory / "south" / label, site_directory / reversed_label)
    progress, model_path = RecordingProgress(), finished_run.directory / "models/core.safetensors"
    glaucofed.finetune(model_path, site_directory, tmp_path / "finetuned.safetensors", progress=progress)
    assert any("may be reversed" in line for line in progress.lines)

    def predict_reversed(trainer, *arguments, **options):
        scores = predict_scores(trainer, *arguments, **options)
        return replace(scores, logits=-scores.is_positive.astype(float))

    predict_scores = Trainer.predict_scores
    study = create_test_study(arms=["federated"], federation={"rounds": 1}, training={"steps_per_round": 1})
    with patch.object(Trainer, "predict_scores", predict_reversed):
        glaucofed.simulate(site_directory.parent, tmp_path / "run", study=study)
    assert "may be reversed" in (tmp_path / "run/sites/reversed/report.html").read_text()
