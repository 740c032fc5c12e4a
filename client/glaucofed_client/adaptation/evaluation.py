"""Evaluate a model file on those patients of a site that it has not seen."""

from collections.abc import Iterator, Mapping, Sequence, Set
from dataclasses import dataclass, fields
from pathlib import Path

import numpy as np
from scipy.special import expit

from glaucofed_client.adaptation.datasets import load_model_dataset
from glaucofed_client.adaptation.operating_points import estimate_fraction
from glaucofed_client.adaptation.scoring import LabelledImages, score_samples
from glaucofed_client.data.declared_splits import select_testable_samples
from glaucofed_client.data.exposure import compute_exposure
from glaucofed_client.data.samples import Sample, count_patients
from glaucofed_client.data.site import SiteDataset
from glaucofed_client.inference.predictor import Predictor, report_model_warnings
from glaucofed_client.inference.recommendations import ImageResult, Recommendation, group_by_patient, recommend_action
from glaucofed_client.inference.tables import OutputTable
from glaucofed_common.core.enums import OK, Label
from glaucofed_common.core.errors import GlaucofedError
from glaucofed_common.core.output_guards import check_outside_data
from glaucofed_common.core.progress import SILENT, Progress
from glaucofed_common.models.model_file import read_card
from glaucofed_common.settings.machine import Machine
from glaucofed_common.statistics.disclosure import DisclosureControl
from glaucofed_common.statistics.estimates import Estimate
from glaucofed_common.statistics.evaluation import Predictions
from glaucofed_common.statistics.performance import Performance

_SEEN_STATUS = "the patient trained, tuned or calibrated a model"
_NOT_TEST_STATUS = "not a test patient in the split column"


@dataclass(frozen=True)
class ScoredFile:
    """One file of an evaluated site. A `status` other than "ok" is the reason that it was not tested."""

    file: str
    patient: str | None
    eye: str
    label: Label | None
    probability: float | None
    decision: Label | None
    status: str


@dataclass(frozen=True)
class _MetricRow:
    metric: str
    value: float | None = None
    low: float | None = None
    high: float | None = None
    n: int | None = None


@dataclass(frozen=True)
class Evaluation:
    """The result of `evaluate_model`."""

    metrics: Mapping[str, Estimate | None]
    """The metrics by their names in `results.csv`, and the two of patients. An undefined metric is None."""
    confusion: Mapping[str, int]
    threshold: float
    files: tuple[str, ...]
    """The tested images, relative to the data directory."""
    patient_count: int
    excluded_patient_count: int
    """The number of patients that were excluded because a model has seen them."""
    excluded_image_count: int
    """The number of images of those patients."""
    warnings: tuple[str, ...]
    """Each reason why a model may have seen some of the tested patients."""
    patient_counts: Mapping[str, int]
    """The number of tested patients with each label and each recommendation of `refer`."""
    scores: tuple[ScoredFile, ...]
    """One row for each file."""


def evaluate_model(
    model_path: Path,
    data_directory: Path,
    other_model_paths: Sequence[Path],
    machine: Machine,
    progress: Progress,
    output_path: Path | None = None,
) -> Evaluation:
    """Test a model on a site's dataset, without the patients that it or its ancestors have seen.

    Args:
        model_path: The model file to test.
        data_directory: The site's labelled images. If the label sheet has a split column, only its test patients count.
        other_model_paths: Models whose patients are excluded too, so that all are comparable on one test set.
        machine: The device, and the cache and state directories.
        progress: Receives progress and notes.
        output_path: The directory for `scores.csv` and `metrics.csv`. Given `NAME.csv`, the scores are written there
            and the metrics to `NAME-metrics.csv`.

    Raises:
        GlaucofedError: If a model file or the dataset is invalid, no patient remains, or an output is inside
            `data_directory` or would overwrite another file.
    """
    score_table, metric_table = _create_tables(output_path, data_directory)
    predictor, other_cards = Predictor(model_path, machine), list(map(read_card, other_model_paths))
    report_model_warnings(predictor.card, progress)
    dataset = load_model_dataset(data_directory, predictor.card, machine, progress)
    exposures = [compute_exposure(card, dataset) for card in (predictor.card, *other_cards)]
    seen_groups = {group for exposure in exposures for group in exposure.groups}
    candidates = _select_test_samples(dataset, progress)
    samples = [sample for sample in candidates if sample.group not in seen_groups]
    if not samples:
        subject = "patients" if len(candidates) == len(dataset.samples) else "test patients of the split column"
        raise GlaucofedError(
            f"All {count_patients(candidates)} {subject} in {data_directory} trained, tuned or calibrated the model, "
            "so none can test it. Add other patients."
        )
    predictions = _predict_samples(predictor, dataset, samples, progress)
    performance = Performance.from_scores(predictions.scores, predictions.decisions, DisclosureControl(1))
    images = LabelledImages.from_dataset(dataset, progress)
    results = [
        ImageResult(sample.entry, images.patients[sample.entry.file], float(expit(logit)), Label.from_bool(decision))
        for sample, logit, decision in zip(samples, predictions.scores.logits, predictions.decisions, strict=True)
    ]
    gradable_patients = {images.patients[sample.entry.file] for sample in dataset.samples}
    if ungradable_patients := set(images.patients.values()) - gradable_patients:
        progress.note(
            f"Patients without a gradable photograph: {len(ungradable_patients)}, of whom "
            f"{len(ungradable_patients & images.positive_patients)} with glaucoma. They are in no metric or count; "
            "`glaucofed refer` gives them retake."
        )
    patient_metrics, patient_counts = _evaluate_patients(results, images)
    evaluation = Evaluation(
        metrics=performance.get_metrics() | patient_metrics,
        confusion=performance.get_confusion_counts(),
        threshold=predictor.card.operating_point.threshold,
        files=tuple(sorted(str(sample.entry.file) for sample in samples)),
        patient_count=count_patients(samples),
        excluded_patient_count=len(seen_groups),
        excluded_image_count=sum(sample.group in seen_groups for sample in dataset.samples),
        warnings=tuple(dict.fromkeys(warning for exposure in exposures for warning in exposure.warnings)),
        patient_counts=patient_counts,
        scores=_list_scored_files(dataset, results, images, seen_groups),
    )
    score_table.write_rows(evaluation.scores, progress)
    metric_table.write_rows(_generate_metric_rows(evaluation), progress)
    if output_path:
        progress.note(f"Wrote {score_table.output_path} and {metric_table.output_path}.")
    return evaluation


def compute_performance(
    predictor: Predictor, dataset: SiteDataset, samples: Sequence[Sample], progress: Progress = SILENT
) -> Performance:
    """Score samples, and compute the metrics at the model's operating point. No small group is withheld.

    Args:
        predictor: The model.
        dataset: The dataset, loaded with the model's preprocessing.
        samples: At least one of its samples.
        progress: Receives the progress of scoring.
    """
    predictions = _predict_samples(predictor, dataset, samples, progress)
    return Performance.from_scores(predictions.scores, predictions.decisions, DisclosureControl(1))


def _predict_samples(
    predictor: Predictor, dataset: SiteDataset, samples: Sequence[Sample], progress: Progress
) -> Predictions:
    return Predictions.from_scores(predictor.card.operating_point, score_samples(predictor, dataset, samples, progress))


def _evaluate_patients(
    results: Sequence[ImageResult], images: LabelledImages
) -> tuple[dict[str, Estimate | None], dict[str, int]]:
    """Return the metrics and the counts of the patients in `results`. A retake counts as not referred."""
    failures = group_by_patient(ImageResult(entry, images.patients[entry.file]) for entry in images.failed_entries)
    actions: dict[Label, list[Recommendation]] = {label: [] for label in Label}
    for patient, patient_results in group_by_patient(results).items():
        action = recommend_action([*patient_results, *failures.get(patient, ())])
        actions[Label.from_bool(patient in images.positive_patients)].append(action)
    is_referred = {label: np.array([a == Recommendation.REFER for a in actions[label]], dtype=bool) for label in Label}
    metrics = {
        "patient_sensitivity": estimate_fraction(is_referred[Label.GLAUCOMA]),
        "patient_specificity": estimate_fraction(~is_referred[Label.NORMAL]),
    }
    counts = {
        f"{label}_patients_{action.name.lower()}": actions[label].count(action)
        for label in Label
        for action in Recommendation
    }
    return metrics, counts


def _list_scored_files(
    dataset: SiteDataset, results: Sequence[ImageResult], images: LabelledImages, seen_groups: Set[int]
) -> tuple[ScoredFile, ...]:
    results_by_file, rows = {result.entry.file: result for result in results}, []
    statuses = [(s.entry, _SEEN_STATUS if s.group in seen_groups else _NOT_TEST_STATUS) for s in dataset.samples]
    for entry, status in (*statuses, *((entry, str(entry.problem)) for entry in dataset.exclusions)):
        result = results_by_file.get(entry.file)
        outcome = (result.probability, result.decision, OK) if result else (None, None, status)
        patient = images.patients.get(entry.file, entry.patient)
        rows.append(ScoredFile(str(entry.file), patient, entry.eye, entry.label, *outcome))
    return tuple(sorted(rows, key=lambda row: row.file))


def _create_tables(output_path: Path | None, data_directory: Path) -> tuple[OutputTable, OutputTable]:
    score_path = metric_path = None
    if output_path:
        if output_path.suffix.lower() == ".csv":
            score_path, metric_path = output_path, output_path.with_stem(f"{output_path.stem}-metrics")
        elif output_path.exists() and not output_path.is_dir():
            raise GlaucofedError(f"{output_path} is a file. Set --out to a directory, or to a name that ends in .csv.")
        else:
            score_path, metric_path = output_path / "scores.csv", output_path / "metrics.csv"
        check_outside_data(output_path, [data_directory], "--out")
    return (
        OutputTable(score_path, [field.name for field in fields(ScoredFile)]),
        OutputTable(metric_path, [field.name for field in fields(_MetricRow)]),
    )


def _generate_metric_rows(evaluation: Evaluation) -> Iterator[_MetricRow]:
    for name, estimate in evaluation.metrics.items():
        yield _MetricRow(name, **(estimate.model_dump() if estimate else {}))
    for name, value in {**evaluation.confusion, **evaluation.patient_counts}.items():
        yield _MetricRow(name, value)
    yield _MetricRow("threshold", evaluation.threshold)


def _select_test_samples(dataset: SiteDataset, progress: Progress) -> Sequence[Sample]:
    """Apply `select_testable_samples`, and report its effect."""
    if not any(sample.entry.split for sample in dataset.samples):
        return dataset.samples
    test_samples = select_testable_samples(dataset.samples, dataset.site.name)
    if not test_samples:
        raise GlaucofedError(
            f"The split column of the label sheet in {dataset.site.data_directory} has no test patients. "
            "Mark some patients as test, or remove the column."
        )
    is_marked = any(sample.entry.split for sample in test_samples)
    progress.note(
        f"The label sheet's split column is used: only the {len(test_samples)} of {len(dataset.samples)} photographs "
        f"whose patients are {'marked test' if is_marked else 'unmarked'} can be tested."
    )
    return test_samples
