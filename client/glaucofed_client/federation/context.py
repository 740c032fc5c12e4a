"""The data, directories and trainer of one site in one run."""

from collections.abc import Container, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Self

import numpy as np

from glaucofed_client.compute.device import Device, select_device
from glaucofed_client.data.partition import Partition
from glaucofed_client.data.roles import SiteRole
from glaucofed_client.data.samples import count_patients, create_label_scores, create_scores
from glaucofed_client.data.site import SiteDataset
from glaucofed_client.data.splits import Split
from glaucofed_client.evaluation.examples import create_examples
from glaucofed_client.evaluation.exclusions import count_exclusions
from glaucofed_client.evaluation.score_store import ScoreStore
from glaucofed_client.labels.entries import count_labels
from glaucofed_client.labels.subgroups import SampleMetadata
from glaucofed_client.privacy.policy import Policy
from glaucofed_client.training.local_rounds import LocalRounds
from glaucofed_client.training.standalone import StandaloneTraining
from glaucofed_client.training.trainer import Trainer, get_shared_trainer
from glaucofed_common.core.enums import Arm
from glaucofed_common.core.progress import Progress
from glaucofed_common.core.state import Weights
from glaucofed_common.models.card import ModelCard, RunContext
from glaucofed_common.settings.study import Study
from glaucofed_common.settings.trials import Trial, create_trials, get_shared_arms
from glaucofed_common.statistics.auc import estimate_auc
from glaucofed_common.statistics.calibration import Calibration
from glaucofed_common.statistics.disclosure import DisclosureControl
from glaucofed_common.statistics.evaluation import EvaluationResults, Predictions, evaluate_predictions
from glaucofed_common.statistics.scores import Scores
from glaucofed_common.training.metrics_log import MetricsLog
from glaucofed_common.wire.replies import Description

if TYPE_CHECKING:
    from flwr.app import Context


@dataclass(frozen=True)
class SiteContext:
    """Everything that a request handler can use. The ClientApp sets the last three fields for each message.

    Attributes:
        dataset: The site's samples.
        partition: Their assignment to splits in each trial.
        run_directory: Holds the run's files that stay at the site: models, checkpoints, splits, predictions, report.
        device: The device on which the site trains.
        progress: Receives notes and round counts.
        role: What restricts the use of the site's patients in the run.
        policy: The policy that admitted the current request.
        state_directory: Holds the records that span runs: masked submissions and the privacy ledger.
        node_context: Flower's context, which holds the state of a secure sum between messages.
    """

    dataset: SiteDataset
    partition: Partition
    run_directory: Path
    device: Device
    progress: Progress
    role: SiteRole = field(default_factory=SiteRole)
    policy: Policy = field(default_factory=Policy)
    state_directory: Path | None = None
    node_context: "Context | None" = None

    @classmethod
    def from_dataset(
        cls,
        dataset: SiteDataset,
        study: Study,
        run_directory: Path,
        progress: Progress,
        *,
        shared_digests: Container[str] = (),
        expected_fingerprint: str | None = None,
        role: SiteRole | None = None,
    ) -> Self:
        """Assign the dataset's patients to splits, and select the device.

        Args:
            dataset: The site's samples.
            study: The study's settings.
            run_directory: The site's output directory for the run.
            progress: Receives notes and round counts.
            shared_digests: The digests of images that another simulated site also has. They are never tested.
            expected_fingerprint: The stored fingerprint of a run that is resumed. A run that an earlier version began
                keeps that version's split. The caller must still compare the fingerprints.
            role: By default the site trains, and may test any patient.

        Raises:
            GlaucofedError: As `SiteRole.create_partition` does, or if the device is unavailable.
        """
        role = role or SiteRole()
        partition = role.create_partition(
            dataset, study, progress, shared_digests=shared_digests, expected_fingerprint=expected_fingerprint
        )
        return cls(dataset, partition, run_directory, select_device(dataset.site.machine), progress, role)

    @property
    def name(self) -> str:
        """The site's name in the federation."""
        return self.dataset.site.name

    @property
    def score_store(self) -> ScoreStore:
        """The run's test predictions."""
        return ScoreStore(self.run_directory, self.partition)

    def get_split(self, trial: Trial) -> Split:
        """Return the training, validation and test samples of `trial`.

        Args:
            trial: One of the study's trials.
        """
        return self.partition.get_split(trial)

    def restrict_arms(self, study: Study) -> Study:
        """Return the study with only the arms that this site tests.

        Args:
            study: The run's study.
        """
        has_shared_arms_only = self.role.is_test_only and not self.role.is_evaluation
        return study.model_copy(update={"arms": get_shared_arms(study)}) if has_shared_arms_only else study

    def get_trainer(self, context: RunContext) -> Trainer:
        """Return the trainer for `context.study`, which all sites in this process share.

        Args:
            context: The study and the trial of the request.
        """
        return get_shared_trainer(context.study, self.device)

    def get_trial_directory(self, trial: Trial) -> Path:
        """Return the site's output directory for `trial`.

        Args:
            trial: One of the study's trials.
        """
        return self.run_directory / trial.name

    def get_checkpoint_directory(self, trial: Trial) -> Path:
        """Return the directory of the site's state between the federated rounds of `trial`.

        Args:
            trial: One of the study's trials.
        """
        return self.get_trial_directory(trial) / "rounds"

    def get_model_path(self, trial: Trial, arm: Arm) -> Path:
        """Return the path of the site's own model for `arm` in `trial`, which may not exist.

        Args:
            trial: One of the study's trials.
            arm: The arm that trained the model.
        """
        return self.get_trial_directory(trial) / f"{arm}.safetensors"

    def create_local_rounds(self, context: RunContext) -> LocalRounds:
        """Return the site's half of the federated rounds of `context.trial`.

        Args:
            context: The study and the trial of the request.
        """
        trial, arm = context.trial, context.study.core_arm
        metrics_log = MetricsLog(self.get_trial_directory(trial), trial, arm) if arm else None
        return LocalRounds(
            self.get_trainer(context), self.get_split(trial), self.get_checkpoint_directory(trial), metrics_log
        )

    def create_standalone_training(
        self, context: RunContext, arm: Arm, additional_splits: Sequence[Split] = ()
    ) -> StandaloneTraining:
        """Return a training job whose model stays at the site.

        Args:
            context: The run, study and trial.
            arm: The model's arm.
            additional_splits: Other sites' samples to train on, which only a simulation has.
        """
        splits, directory = [self.get_split(context.trial), *additional_splits], self.get_trial_directory(context.trial)
        return StandaloneTraining(context, arm, self.get_trainer(context), splits, directory, self.progress)

    def create_description(self, trial: Trial, disclosure_control: DisclosureControl) -> Description:
        """Count the site's images, patients and exclusions.

        Args:
            trial: Selects the split.
            disclosure_control: Decides whether the AUC of crop padding as a predictor of the label is included.
        """
        split = self.get_split(trial)
        samples_by_split, development_samples = split.samples_by_split, split.development_samples
        test_labels = create_label_scores(self.partition.list_test_samples())
        padding = create_scores(development_samples, np.array([sample.crop.padding for sample in development_samples]))
        padded = padding.select_rows(padding.logits > 0)
        return Description(
            name=self.name,
            credit=self.dataset.layout.credit,
            synthetic=self.dataset.layout.synthetic,
            by_patient=all(sample.entry.patient for sample in self.partition.samples),
            photographs={
                name: count_labels(sample.entry for sample in samples) for name, samples in samples_by_split.items()
            },
            patients={name: count_patients(samples) for name, samples in samples_by_split.items()},
            excluded=count_exclusions(split, disclosure_control),
            padded=len(padded),
            padding_auc=estimate_auc(padding) if len(padded) and disclosure_control.allows_group(padded) else None,
            test_only=self.role.is_test_only,
            can_report_auc=test_labels.has_both_classes and disclosure_control.allows_each_class(test_labels),
        )

    def predict_test_set(self, context: RunContext, weights: Weights, card: ModelCard) -> Predictions:
        """Return a model's predictions for the test samples, computed in float32. Nothing is stored.

        Args:
            context: The run, study and trial.
            weights: The model's flat weights.
            card: Supplies the calibration and the threshold.
        """
        split = self.get_split(context.trial)
        scores = self.get_trainer(context).predict_scores(weights, split, split.test, full_precision=True)
        return Predictions.from_scores(card.operating_point, scores)

    def evaluate_model(self, context: RunContext, weights: Weights, card: ModelCard) -> None:
        """Store a model's test predictions. Each arm is evaluated once in a trial: later calls have no effect.

        Args:
            context: The run, study and trial.
            weights: The model's flat weights.
            card: Supplies the arm, the calibration and the threshold.
        """
        study, trial, arm = context.study, context.trial, card.provenance.arm
        if self.score_store.has_predictions(trial, arm):
            return
        predictions = self.predict_test_set(context, weights, card)
        network, split = self.get_trainer(context).network, self.get_split(trial)  # The network now holds `weights`.
        is_leading_arm = arm == self.restrict_arms(study).leading_arm
        examples = create_examples(network, study, split, predictions) if is_leading_arm else ()
        self.score_store.save_predictions(trial, arm, predictions, examples)

    def compute_results(self, trials: Sequence[Trial], arms: Sequence[Arm], smallest_group: int) -> EvaluationResults:
        """Compute the statistics of the stored test predictions.

        Args:
            trials: The trials whose test sets are combined.
            arms: The arms to evaluate and compare.
            smallest_group: The minimum number of patients in any statistic. With 1, nothing is withheld.
        """
        metadata = self.create_test_metadata(trials)
        return evaluate_predictions(
            {arm: self.score_store.load_predictions(trials, arm) for arm in arms},
            categorical_columns=metadata.categories,
            numeric_columns=metadata.numbers,
            reader_grades=list(metadata.grades.values()),
            min_group_size=smallest_group,
        )

    def load_out_of_fold_scores(self, study: Study, calibrations: Sequence[Calibration]) -> Scores:
        """Return the core models' stored test scores in all folds, without their calibrations.

        Args:
            study: A `kfold` study with a core model.
            calibrations: The calibration of each fold's core model.
        """
        trials = create_trials(study, ())
        logits = [
            (self.score_store.load_predictions([trial], Arm.FEDERATED).scores.logits - calibration.intercept)
            / calibration.slope
            for trial, calibration in zip(trials, calibrations, strict=True)
        ]
        return create_scores(self.score_store.get_test_samples(trials), np.concatenate(logits))

    def create_test_metadata(self, trials: Sequence[Trial]) -> SampleMetadata:
        """Return the subgroups and reader grades of the test samples of `trials`, in the order of their predictions.

        Args:
            trials: Finished trials of the study.
        """
        splits = (samples for trial in trials for samples in self.get_split(trial).samples_by_split.values())
        entries = list({sample.entry.file: sample.entry for samples in splits for sample in samples}.values())
        row_by_file = {entry.file: row for row, entry in enumerate(entries)}
        test_rows = [row_by_file[sample.entry.file] for sample in self.score_store.get_test_samples(trials)]
        return SampleMetadata.from_entries(entries, self.dataset.layout).select_rows(test_rows)
