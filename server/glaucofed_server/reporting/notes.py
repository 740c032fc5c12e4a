"""Caveats on a study's results. The terminal and the report show the same text."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from itertools import groupby

from glaucofed_common.core.enums import MEAN, POOLED, Arm
from glaucofed_common.statistics.diagnostics import describe_constant_decision, is_validation_below_chance
from glaucofed_common.statistics.selection import MIN_VALIDATION_PATIENTS
from glaucofed_server.analysis.ungradable import count_ungradable
from glaucofed_server.reporting.components import generate_component_notes
from glaucofed_server.runs.summary import CoreRecord, Summary, TrialRecord

_SMALL_VALIDATION_SET = f"fewer than {MIN_VALIDATION_PATIENTS} validation patients in a class"


def generate_notes(summary: Summary) -> Iterator[str]:
    """Yield each caveat that applies to a study.

    Args:
        summary: A finished study.
    """
    yield from _describe_privacy(summary)
    yield from generate_component_notes(summary)
    yield from _format_site_note(
        _find_sites_without_patient_ids(summary),
        "split by photograph, since there are no patient ids. A patient's two eyes may be in different splits, which "
        "inflates the results. site.toml can name a patient column or a pattern in the file names.",
    )
    if (card := summary.context.evaluated_model) and not card.operating_point.is_calibrated:
        yield "The tested model is uncalibrated, so its probabilities only rank photographs."
    yield from _describe_model_selection(summary)
    yield from _describe_excluded_calibration(summary)
    for record in summary.records:
        yield from _describe_absences(record, record.core, record.trial.name)
    yield from _describe_absences(summary.records[-1], summary.final_model, "the final training")
    yield from _describe_final_model(summary)
    for site, reason in summary.skipped_hospitals.items():
        yield f"{site} has no results: it gave {reason}."
    yield from _describe_ungradable(summary)
    yield from _describe_test_sets(summary)
    yield from _describe_constant_decisions(summary)
    yield from _describe_uncalibrated_pooling(summary)
    yield from _describe_predictive_padding(summary)


def _find_sites_without_patient_ids(summary: Summary) -> list[str]:
    descriptions = summary.site_descriptions
    return [site for site, description in descriptions.items() if not (description.by_patient or description.test_only)]


def _describe_privacy(summary: Summary) -> Iterator[str]:
    study = summary.context.study
    if not (study.privacy.epsilon and study.core_arm):
        return
    sites_without_ids = _find_sites_without_patient_ids(summary)
    privacy_unit = "patient, or photograph where there are no patient ids" if sites_without_ids else "patient"
    yield (
        f"The core model's weights, and each update behind them, have differential privacy with epsilon "
        f"{study.privacy.epsilon:g} and delta {study.privacy.delta:g} for each training {privacy_unit}"
        f"{', in each trial' if len(summary.records) > 1 else ''}. That does not cover counts, the split, validation "
        "(the round kept, the calibration and the threshold), any test figure, or any other arm's model."
        + (" Nor does it cover what the initial model had learned." if summary.context.initial_model else "")
    )
    yield from _format_site_note(
        sites_without_ids,
        "without patient ids, that guarantee is for each photograph, and weaker for a person with several.",
    )


def _describe_model_selection(summary: Summary) -> Iterator[str]:
    trial_scope = " in one trial or more" if len(summary.records) > 1 else ""
    finetunings = list(summary.iterate_trainings(Arm.FINETUNED))
    yield from _format_site_note(
        (site for site, training in finetunings if training.operating_point.source == "core"),
        f"{_SMALL_VALIDATION_SET}{trial_scope}, so fine-tuning was fixed and cautious, with the core model's threshold "
        "and calibration.",
    )
    yield from _format_site_note(
        (site for site, training in finetunings if not training.chosen and training.operating_point.source != "core"),
        f"fine-tuning did not help on the validation patients{trial_scope}, so the core weights were kept. The "
        "calibration and the threshold were refitted there, so decisions can differ from the core model's.",
    )
    for arm in summary.context.study.arms:
        yield from _format_site_note(
            (
                "Every hospital that trained" if site == POOLED else site
                for site, training in summary.iterate_trainings(arm)
                if training.operating_point.source == "default"
            ),
            f"{_SMALL_VALIDATION_SET}{trial_scope}, so the {arm} model is uncalibrated, with a threshold of 0.5.",
        )


def _describe_excluded_calibration(summary: Summary) -> Iterator[str]:
    # Before version 3 of the summary, every site calibrated the core model.
    cores = [record.core for record in summary.records if record.core and summary.format_version >= 3]
    yield from _format_site_note(
        (site for core in cores for site, result in core.validation.items() if is_validation_below_chance(result)),
        "the core model's validation AUC is below chance, so its calibration and threshold left that hospital out.",
    )


def _describe_absences(record: TrialRecord, core: CoreRecord | None, trial_name: str) -> Iterator[str]:
    if not core:
        return
    missed_rounds = defaultdict(list)
    for absence in core.absences:
        missed_rounds[absence.hospital, absence.reason].append(absence.round)
    trial_suffix = f" of {trial_name}" if trial_name else ""
    for (site, reason), numbers in missed_rounds.items():
        noun = "rounds" if len(numbers) > 1 else "round"
        yield f"{site} was left out of {noun} {_format_ranges(numbers)}{trial_suffix}: it gave {reason}."
    yield from _format_site_note(
        (site for metrics in core.training.rounds for site in metrics.validation if site not in record.hospitals),
        "helped to train the core model, but was removed before the study ended and has no results.",
    )


def _describe_final_model(summary: Summary) -> Iterator[str]:
    if not summary.final_model:
        return
    training = summary.final_model.training
    source = "from the out-of-fold scores" if training.operating_point.is_calibrated else "of 0.5 and no calibration"
    yield (
        f"The final core model, models/core.safetensors, was trained on all members' patients for the median of the "
        f"folds' selected rounds ({training.chosen}), with a threshold {source}. It was tested on nobody: the "
        "results are those of the folds' models."
        + (" It spent the privacy budget of one more trial." if summary.context.study.privacy.epsilon else "")
    )


def _describe_ungradable(summary: Summary) -> Iterator[str]:
    site_counts = []
    for site, description in summary.site_descriptions.items():
        if (counts := count_ungradable(description)).withheld_count:
            site_counts.append(f"{site} {counts.withheld_count}, class withheld")
        elif counts.rejected_count:
            site_counts.append(f"{site} {counts.glaucoma[0]} glaucoma and {counts.normal[0]} normal")
    if site_counts:
        yield f"No result includes the photographs that were rejected as ungradable: {'; '.join(site_counts)}."


def _describe_test_sets(summary: Summary) -> Iterator[str]:
    study = summary.context.study
    performances = {site: evaluation.first_performance for site, evaluation in summary.findings.items()}
    withholding_sites = [site for site, evaluation in summary.findings.items() if evaluation.withheld]
    yield from _format_site_note(
        (
            site
            for site in summary.findings
            if not performances[site].auc and (performances[site].accuracy.n or site not in withholding_sites)
        ),
        "the test set lacks a class, so its AUC is undefined. Means are over the hospitals where a metric is defined.",
    )
    min_group_sizes = {
        site: max(study.smallest_group, summary.site_descriptions[site].smallest_group) for site in withholding_sites
    }
    for size in sorted(set(min_group_sizes.values())):
        yield from _format_site_note(
            (site for site in withholding_sites if min_group_sizes[site] == size),
            f"figures, curves or subgroups on fewer than {size} patients are withheld, counting each class alone. A "
            "hospital without figures is no part of the mean or the pooled results.",
        )
    error_bound = max(summary.get_performances(arm)[POOLED].auc_error_bound or 0 for arm in study.arms)
    if not study.exact_report and error_bound:
        yield f"The pooled AUC comes from merged bins, and is within {error_bound:.3f} of the exact one."


def _describe_constant_decisions(summary: Summary) -> Iterator[str]:
    sites_by_note = defaultdict(list)
    for site, evaluation in summary.findings.items():
        for arm, performance in evaluation.performance.items():
            if description := describe_constant_decision(performance.get_confusion_counts()):
                sites_by_note[f"the {arm} model {description}. Its threshold is unusable there."].append(site)
    for note, sites in sites_by_note.items():
        yield from _format_site_note(sites, note)


def _describe_uncalibrated_pooling(summary: Summary) -> Iterator[str]:
    # A small site withholds the values of its operating point, so an inherited one is judged by the core model's.
    cores = [record.core for record in summary.records if record.core]
    is_core_calibrated = all(core.training.operating_point.is_calibrated for core in cores)
    for arm in summary.context.study.arms:
        points = [training.operating_point for _, training in summary.iterate_trainings(arm)]
        is_comparable = len(points) < 2 or all(
            is_core_calibrated if point.source == "core" else point.is_calibrated for point in points
        )
        if not is_comparable and summary.get_performances(arm)[POOLED].auc:
            yield (
                f"The {arm} arm's {POOLED} AUC and ROC curve mix the scores of {len(points)} separate models, "
                f"some or all of them uncalibrated, whose scores are not comparable. Use {MEAN} instead."
            )


def _describe_predictive_padding(summary: Summary) -> Iterator[str]:
    for site, description in summary.site_descriptions.items():
        if (auc := description.padding_auc) and not auc.low <= 0.5 <= auc.high:
            yield (
                f"{site}: {description.padded} crops extend past the image's edge, and that alone predicts the "
                f"label (AUC {auc.value:.2f}, {auc.low:.2f}-{auc.high:.2f}). A smaller crop_diameters "
                "needs less padding."
            )


def _format_site_note(site_names: Iterable[str], note: str) -> Iterator[str]:
    """Yield `note` once, prefixed with the distinct `site_names`, or nothing if there are none."""
    if prefix := ", ".join(dict.fromkeys(site_names)):
        yield f"{prefix}: {note}"


def _format_ranges(numbers: Sequence[int]) -> str:
    """Format ascending `numbers` with consecutive ones as a range: [1, 2, 3, 5] gives "1-3, 5"."""
    groups = groupby(enumerate(numbers), lambda pair: pair[1] - pair[0])
    ranges = ([number for _, number in group] for _, group in groups)
    return ", ".join(f"{values[0]}-{values[-1]}" if len(values) > 1 else str(values[0]) for values in ranges)
