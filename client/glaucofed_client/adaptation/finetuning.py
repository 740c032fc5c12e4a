"""Fine-tune a model file at one site, and hold out some of its patients to test the result."""

import hashlib
from collections.abc import Sequence
from dataclasses import dataclass, replace
from math import ceil
from pathlib import Path
from typing import Self

import numpy as np
from scipy.optimize import brentq
from scipy.special import expit, logit

from glaucofed_client.adaptation.checkpoints import open_checkpoint_directory
from glaucofed_client.adaptation.datasets import create_model_study, load_model_dataset
from glaucofed_client.adaptation.validation import validate_class_sizes, validate_model_output
from glaucofed_client.compute.device import select_device, translate_memory_errors
from glaucofed_client.data.exposure import Exposure, compute_exposure
from glaucofed_client.data.samples import Sample, create_label_scores
from glaucofed_client.data.site import SiteDataset
from glaucofed_client.data.splits import Split
from glaucofed_client.inference.predictor import create_corrupt_weights_error, report_model_warnings
from glaucofed_client.training.standalone import StandaloneTraining
from glaucofed_client.training.trainer import Trainer
from glaucofed_common import VERSION
from glaucofed_common.core.enums import Arm
from glaucofed_common.core.progress import SILENT, Progress
from glaucofed_common.core.state import Weights
from glaucofed_common.models.card import Adaptation, ModelCard, RunContext
from glaucofed_common.models.model_file import read_weights, save_model
from glaucofed_common.settings.machine import Machine
from glaucofed_common.settings.study import FinetuningSettings, Study
from glaucofed_common.settings.trials import Trial
from glaucofed_common.statistics.auc import estimate_auc
from glaucofed_common.statistics.calibration import Calibration, OperatingPoint
from glaucofed_common.statistics.diagnostics import describe_reversed_labels
from glaucofed_common.statistics.scores import Scores
from glaucofed_common.statistics.selection import ValidationResult

# Fraction of `training.learning_rate`. It exceeds the default `cautious_rate_share` because an unseen site has a
# larger domain shift than a site of the study.
_LEARNING_RATE_FRACTION = 0.4
_ROUNDS_WITH_VALIDATION = 8
_ROUNDS_WITHOUT_VALIDATION = 4
_MAX_PROBE_SAMPLES = 256


@dataclass(frozen=True)
class FinetuningResult:
    """The result of `finetune_model`. The counts are of images."""

    card: ModelCard
    training_count: int
    validation_count: int
    test_count: int
    warnings: tuple[str, ...]
    """Each reason why the parent model may have seen some of the test patients."""


def finetune_model(
    model_path: Path, data_directory: Path, output_path: Path, machine: Machine, progress: Progress
) -> FinetuningResult:
    """Fine-tune a model on a site's dataset. An interrupted call resumes when it is repeated with the same inputs.

    Args:
        model_path: The parent model's file.
        data_directory: The site's labelled images.
        output_path: The model file to write.
        machine: The device, and the cache and state directories.
        progress: Receives progress and notes.

    Raises:
        GlaucofedError: If the model file or the dataset is invalid, a class has too few patients, or `output_path` is
            inside `data_directory` or is a file that `finetune_model` did not write.
    """
    parent = ParentModel.from_file(model_path)
    validate_model_output(output_path, model_path, data_directory, "finetune")
    report_model_warnings(parent.card, progress)
    dataset = load_model_dataset(data_directory, parent.card, machine, progress)
    exposure = compute_exposure(parent.card, dataset)
    split = _create_finetuning_split(dataset, parent.card, exposure, progress)
    card = parent.finetune_weights(dataset, split.train, split.validation, output_path, exposure, progress)
    validation_count = 0 if card.adaptation and card.adaptation.recentred else len(split.validation)
    training_count = len(split.development_samples) - validation_count
    return FinetuningResult(card, training_count, validation_count, len(split.test), tuple(exposure.warnings))


@dataclass(frozen=True)
class ParentModel:
    """The model that fine-tuning starts from."""

    weights: Weights
    card: ModelCard

    @classmethod
    def from_file(cls, model_path: Path) -> Self:
        """Load a model file.

        Args:
            model_path: The file to read.

        Raises:
            GlaucofedError: If the file is invalid or has a weight that is not finite.
        """
        weights, card = read_weights(model_path)
        if not np.isfinite(weights).all():
            raise create_corrupt_weights_error(model_path)
        return cls(weights, card)

    @translate_memory_errors()
    def finetune_weights(
        self,
        dataset: SiteDataset,
        training_samples: Sequence[Sample],
        validation_samples: Sequence[Sample],
        output_path: Path,
        exposure: Exposure,
        progress: Progress = SILENT,
    ) -> ModelCard:
        """Train from the parent's weights, record the patients in the ledger, and save the model.

        A validation set that is too small would select a round by noise. It is then added to the training set, and
        the number of rounds is fixed. The same applies if `training_samples` lacks a class.

        Args:
            dataset: The dataset, loaded with the parent's preprocessing.
            training_samples: The samples to train on.
            validation_samples: The samples that select the round and the operating point.
            output_path: The model file to write.
            exposure: The parent's exposure to `dataset`.
            progress: Receives progress and notes.

        Raises:
            GlaucofedError: If a class has too few patients, training diverges or runs out of memory, or another
                process is writing `output_path`.
        """
        site = dataset.site
        split = Split(site.name, dataset.cache, training_samples, validation_samples)
        samples = split.development_samples
        validate_class_sizes(samples, "Fine-tuning", "in addition to the test patients")
        use_validation = (
            ValidationResult.from_scores(split.validation_labels).trusted
            and create_label_scores(training_samples).has_both_classes
        )
        if not use_validation:
            split = replace(split, train=samples, validation=())
        study = self._create_study(_ROUNDS_WITH_VALIDATION if use_validation else _ROUNDS_WITHOUT_VALIDATION)
        is_synthetic = self.card.provenance.synthetic or dataset.layout.synthetic
        context = RunContext(run=self._compute_run_id(study, split), study=study, synthetic=is_synthetic)
        trainer = Trainer(study, select_device(site.machine))
        # Training would adapt the model to reversed labels, and later evaluations could not reveal them.
        probe_samples = samples[:: ceil(len(samples) / _MAX_PROBE_SAMPLES)]
        if message := describe_reversed_labels(
            estimate_auc(trainer.predict_scores(self.weights, split, probe_samples))
        ):
            progress.note(message)
        job_id = self._compute_job_id(context, samples, site.machine)
        with open_checkpoint_directory(site.machine.state, output_path, job_id) as directory:
            if any(directory.iterdir()):
                progress.note(f"Resuming from the checkpoint in {directory}.")
            training = StandaloneTraining(context, Arm.FINETUNED, trainer, [split], directory, progress)
            result = training.finetune_model(self.weights, self.card)
            weights, _ = read_weights(directory / f"{Arm.FINETUNED}.safetensors")
            operating_point = result.operating_point
            if not use_validation:
                scores = trainer.predict_scores(weights, split, samples, full_precision=True)
                operating_point = recenter_operating_point(self.card.operating_point, scores)
            adaptation = Adaptation(parents=self.card.lineage, photographs=len(samples), recentred=not use_validation)
            card = ModelCard.from_context(context, Arm.FINETUNED, (site.name,), result.chosen, operating_point)
            card = card.with_adaptation(adaptation).inherit_privacy(self.card)
            # The record is written first, since a model without one could be tested on its training patients.
            _record_patients(dataset, context, split, exposure)
            save_model(output_path, trainer.load_weights(weights), card)
        return card

    def _create_study(self, round_count: int) -> Study:
        finetuning = FinetuningSettings(
            rounds=round_count, rate_share=_LEARNING_RATE_FRACTION, cautious_rate_share=_LEARNING_RATE_FRACTION
        )
        return create_model_study(self.card).model_copy(update={"finetuning": finetuning})

    def _compute_run_id(self, study: Study, split: Split) -> str:
        labelled_keys = [
            [(sample.keys, sample.is_positive) for sample in samples] for samples in (split.train, split.validation)
        ]
        inputs = ascii((self.card.model_dump_json(), study.to_toml(), split.site_name, labelled_keys))
        return hashlib.sha256(inputs.encode()).hexdigest()[:16]

    def _compute_job_id(self, context: RunContext, samples: Sequence[Sample], machine: Machine) -> str:
        """Hash the run id with the inputs that it omits, so that no checkpoint of other inputs is resumed."""
        inputs = ascii((context.run, VERSION, machine.mixed_precision, [sample.crop.disc for sample in samples]))
        return hashlib.sha256(inputs.encode() + self.weights.tobytes()).hexdigest()[:16]


def recenter_operating_point(operating_point: OperatingPoint, scores: Scores) -> OperatingPoint:
    """Refit the intercept and the threshold to training scores, and keep the calibration slope.

    The decision boundary is the logit at which both classes have the same mean probability of error. Its calibrated
    probability is set to the prevalence. The slope is not refitted: training separates the scores of its own samples,
    which would inflate the slope but barely moves the boundary.

    Args:
        operating_point: The parent model's operating point.
        scores: The fine-tuned model's uncalibrated scores, of both classes.
    """
    slope, prevalence = operating_point.calibration.slope, float(scores.is_positive.mean())
    positive_logits, negative_logits = (slope * class_scores.logits for class_scores in scores.split_by_class())

    def compute_error_difference(boundary: float) -> float:
        return float(expit(boundary - positive_logits).mean() - expit(negative_logits - boundary).mean())

    boundary = brentq(compute_error_difference, slope * scores.logits.min() - 1, slope * scores.logits.max() + 1)
    calibration = Calibration(slope=slope, intercept=float(logit(prevalence)) - boundary)
    return OperatingPoint(calibration=calibration, threshold=prevalence, source="core")


def _create_finetuning_split(
    dataset: SiteDataset, parent_card: ModelCard, exposure: Exposure, progress: Progress
) -> Split:
    """Split the dataset so that the parent has trained on no validation patient and has seen no test patient.

    If the parent was trained at this site, its assignment is extended, so that its test patients remain test patients.
    """
    study = create_model_study(parent_card)
    for record in exposure.records:
        if settings := record.split_settings:
            originals = exposure.matches[record.ledger_directory].originals
            dataset.site.ledger.import_assignment(record.ledger_directory, settings, originals)
            study = study.model_copy(update={"split": settings.ratio, "seed": settings.seed})
            break
    split = dataset.create_split(study, Trial(), progress)
    if seen_count := len({sample.group for sample in split.test} & exposure.groups):
        progress.note(f"{seen_count} test patients trained or tuned the first model, and are excluded.")
    validation = [sample for sample in split.validation if sample.group not in exposure.training_groups]
    validation_groups = {sample.group for sample in validation}
    return replace(
        split,
        train=[sample for sample in split.development_samples if sample.group not in validation_groups],
        validation=validation,
        test=[sample for sample in split.test if sample.group not in exposure.groups],
    )


def _record_patients(dataset: SiteDataset, context: RunContext, split: Split, exposure: Exposure) -> None:
    """Record the patients of `split` and, as training patients, the remaining ones that an ancestor has seen."""
    inherited_groups = exposure.groups - {sample.group for sample in split.validation}
    training_samples = [*split.train, *(sample for sample in dataset.samples if sample.group in inherited_groups)]
    dataset.store_signatures()
    dataset.site.ledger.record_split(context, dataset.site.name, training_samples, split.validation)
