"""Set a model file's operating point on one site's patients, without training."""

import hashlib
import math
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from glaucofed_client.adaptation.datasets import create_model_study, load_model_dataset
from glaucofed_client.adaptation.operating_points import (
    Workload,
    count_allowed_errors,
    estimate_fraction,
    fit_target_operating_point,
    project_workload,
)
from glaucofed_client.adaptation.scoring import LabelledImages, score_samples
from glaucofed_client.adaptation.validation import validate_class_sizes, validate_model_output
from glaucofed_client.data.declared_splits import get_declared_splits
from glaucofed_client.data.exposure import Exposure, compute_exposure
from glaucofed_client.data.samples import Sample
from glaucofed_client.data.site import SiteDataset
from glaucofed_client.inference.predictor import SYNTHETIC_MODEL_WARNING, Predictor
from glaucofed_common import VERSION
from glaucofed_common.core.enums import Arm, SplitName
from glaucofed_common.core.errors import GlaucofedError
from glaucofed_common.core.progress import Progress
from glaucofed_common.models.card import Adaptation, CalibrationTarget, ModelCard, RunContext
from glaucofed_common.models.model_file import load_model, save_model
from glaucofed_common.settings.machine import Machine
from glaucofed_common.statistics.auc import estimate_auc
from glaucofed_common.statistics.calibration import OperatingPoint
from glaucofed_common.statistics.diagnostics import describe_reversed_labels
from glaucofed_common.statistics.estimates import Estimate

DEFAULT_SENSITIVITY = 0.9


@dataclass(frozen=True)
class CalibrationResult:
    """The result of `calibrate_model`. The estimates are from the patients who set the threshold."""

    card: ModelCard
    target: CalibrationTarget
    sensitivity: Estimate
    """Its `n` is the number of patients with glaucoma."""
    specificity: Estimate
    """Its `n` is the number of the other patients."""
    workload: Workload
    warnings: tuple[str, ...]
    """Each reason why the target may not hold for new patients."""


def calibrate_model(
    model_path: Path,
    data_directory: Path,
    output_path: Path,
    machine: Machine,
    progress: Progress,
    *,
    sensitivity: float | None = None,
    specificity: float | None = None,
    prevalence: float | None = None,
) -> CalibrationResult:
    """Write a copy of a model with a new calibration and threshold, and record the patients that set them.

    Args:
        model_path: The parent model's file.
        data_directory: The site's labelled images.
        output_path: The model file to write.
        machine: The device, and the cache and state directories.
        progress: Receives progress and notes.
        sensitivity: The patient-level target. Without either target, it is `DEFAULT_SENSITIVITY`.
        specificity: The alternative target.
        prevalence: The fraction of future patients with glaucoma. By default, it is that of the dataset.

    Raises:
        GlaucofedError: If an option, the model or the dataset is invalid, a class has too few patients, the labels
            seem to be reversed, or `output_path` is inside `data_directory` or was not written by this function.
    """
    _validate_options(sensitivity, specificity, prevalence)
    validate_model_output(output_path, model_path, data_directory, "calibrate")
    predictor = Predictor(model_path, machine)
    dataset = load_model_dataset(data_directory, predictor.card, machine, progress)
    exposure = compute_exposure(predictor.card, dataset)
    samples = _select_samples(dataset, exposure, progress)
    validate_class_sizes(samples, "Calibration", "who did not train the model")
    images = LabelledImages.from_dataset(dataset, progress)
    scores = images.get_patient_scores(samples, score_samples(predictor, dataset, samples, progress).logits)
    if message := describe_reversed_labels(estimate_auc(scores)):
        raise GlaucofedError(message)
    if not scores.has_both_classes:
        raise GlaucofedError(f"Every patient in {data_directory} has glaucoma in one eye. Add patients without it.")
    target = CalibrationTarget(
        metric="specificity" if specificity else "sensitivity",
        value=specificity or sensitivity or DEFAULT_SENSITIVITY,
        prevalence=prevalence or float(scores.is_positive.mean()),
    )
    point = fit_target_operating_point(scores, target)
    card = _save_calibrated_model(model_path, output_path, dataset, samples, point, target)
    is_referred = point.apply_threshold(point.calibrate_logits(scores.logits))
    actual_sensitivity = estimate_fraction(is_referred[scores.is_positive])
    actual_specificity = estimate_fraction(~is_referred[~scores.is_positive])
    assert actual_sensitivity and actual_specificity
    warnings = [
        *[SYNTHETIC_MODEL_WARNING] * card.provenance.synthetic,
        *exposure.warnings,
        *_describe_small_class(int(np.sum(scores.is_positive != bool(specificity))), target),
    ]
    workload = project_workload(actual_sensitivity, actual_specificity, target.prevalence)
    return CalibrationResult(card, target, actual_sensitivity, actual_specificity, workload, tuple(warnings))


def _validate_options(sensitivity: float | None, specificity: float | None, prevalence: float | None) -> None:
    if sensitivity is not None and specificity is not None:
        raise GlaucofedError("Give --sensitivity or --specificity, not both: one threshold can meet only one target.")
    for name, value in {"sensitivity": sensitivity, "specificity": specificity, "prevalence": prevalence}.items():
        if value is not None and not 0 < value < 1:
            raise GlaucofedError(
                f"--{name} is {value:g}, but must be above 0 and below 1. Write a fraction, such as 0.03 for 3%."
            )


def _select_samples(dataset: SiteDataset, exposure: Exposure, progress: Progress) -> list[Sample]:
    """A model's scores on its training patients are too extreme, and the split column's test patients set nothing."""
    declared_splits = get_declared_splits(dataset.samples, dataset.site.name)
    test_groups = {group for group, split in declared_splits.items() if split == SplitName.TEST}
    for groups, description in ((exposure.training_groups, "trained the model"), (test_groups, "are marked test")):
        if groups:
            progress.note(f"Left out {len(groups)} patients who {description}.")
    excluded_groups = test_groups | exposure.training_groups
    return [sample for sample in dataset.samples if sample.group not in excluded_groups]


def _describe_small_class(patient_count: int, target: CalibrationTarget) -> list[str]:
    if count_allowed_errors(patient_count, target.value) >= 0:
        return []
    return [
        f"A {target.metric} of {target.value:g} needs at least {math.ceil(1 / (1 - target.value) - 1 - 1e-9)} patients "
        f"{'with' if target.metric == 'sensitivity' else 'without'} glaucoma, and there are {patient_count}. The "
        f"threshold classifies each of these patients correctly, but expect a {target.metric} of about "
        f"{patient_count / (patient_count + 1):.2f} on new patients."
    ]


def _save_calibrated_model(
    model_path: Path,
    output_path: Path,
    dataset: SiteDataset,
    samples: Sequence[Sample],
    operating_point: OperatingPoint,
    target: CalibrationTarget,
) -> ModelCard:
    """The new model is a fine-tuned model of round 0, whose validation patients are `samples`."""
    network, parent = load_model(model_path)
    site = dataset.site
    inputs = ascii((parent.model_dump_json(), site.name, [(sample.keys, sample.is_positive) for sample in samples]))
    context = RunContext(run=hashlib.sha256(inputs.encode()).hexdigest()[:16], study=create_model_study(parent))
    provenance = parent.provenance.model_copy(
        update={
            "run": context.run,
            "trial": "",
            "arm": Arm.FINETUNED,
            "hospitals": (site.name,),
            "round": 0,
            "synthetic": parent.provenance.synthetic or dataset.layout.synthetic,
            "glaucofed": VERSION,
        }
    )
    card = parent.model_copy(update={"provenance": provenance, "operating_point": operating_point})
    card = card.with_adaptation(Adaptation(parents=parent.lineage, photographs=len(samples), recentred=False))
    card = card.inherit_privacy(parent).with_calibration_target(target)
    # The record is written first, since a model without one could be tested on these patients.
    dataset.store_signatures()
    site.ledger.record_split(context, site.name, (), samples)
    save_model(output_path, network, card)
    return card
