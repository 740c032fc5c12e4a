"""Training without aggregation: the local, centralized, fine-tuned and merged arms."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from glaucofed_client.data.splits import Split
from glaucofed_client.training.trainer import Trainer
from glaucofed_common.core.enums import POOLED, Arm
from glaucofed_common.core.progress import Progress
from glaucofed_common.core.state import TrainState, Weights
from glaucofed_common.models.card import ModelCard, RunContext
from glaucofed_common.models.model_file import save_model
from glaucofed_common.statistics.selection import ValidationResult, compute_operating_point
from glaucofed_common.strategies import create_strategy
from glaucofed_common.training.callbacks import ProgressCallback
from glaucofed_common.training.rounds import RoundOutput, TrainingResult, run_rounds
from glaucofed_common.training.schedule import Schedule
from glaucofed_common.wire.replies import Trained


@dataclass(frozen=True)
class StandaloneTraining:
    """Trains the model of one arm. An interrupted job resumes from its last round, and a finished one is not repeated.

    Attributes:
        context: The run, study and trial.
        arm: Names the output files.
        trainer: The trainer for `context.study`.
        splits: The split of each site whose samples are used.
        output_directory: Receives `<arm>.safetensors`, `<arm>.json` and, during training, `<arm>.checkpoint`.
        progress: Receives the number of completed rounds.
    """

    context: RunContext
    arm: Arm
    trainer: Trainer
    splits: Sequence[Split]
    output_directory: Path
    progress: Progress

    def train_from_initial(self, initial_weights: Weights) -> Trained:
        """Train for `Study.baseline_rounds` rounds.

        Args:
            initial_weights: The study's initial weights.

        Raises:
            DivergedError: If training diverges.
        """
        study = self.context.study
        schedule = Schedule(1, study.baseline_rounds, study.training.learning_rate)
        return self._run_job(initial_weights, schedule, core_card=None)

    def finetune_model(self, core_weights: Weights, core_card: ModelCard) -> Trained:
        """Train for `finetuning.rounds` rounds. The unchanged core model is also a candidate, as round 0.

        The learning rate is scaled by `finetuning.rate_share`, or by `finetuning.cautious_rate_share` if no split has
        enough validation patients to select a round.

        Args:
            core_weights: The weights of the model to start from.
            core_card: Its card. Its operating point is kept if the validation patients cannot determine one.

        Raises:
            DivergedError: If training diverges.
        """
        study = self.context.study
        can_validate = any(ValidationResult.from_scores(split.validation_labels).trusted for split in self.splits)
        rate_fraction = study.finetuning.rate_share if can_validate else study.finetuning.cautious_rate_share
        peak_rate = rate_fraction * study.training.learning_rate
        schedule = Schedule(study.federation.rounds + 1, study.baseline_rounds, peak_rate)
        return self._run_job(core_weights, schedule, core_card)

    @property
    def _checkpoint_path(self) -> Path:
        return self.output_directory / f"{self.arm}.checkpoint"

    def _run_job(self, weights: Weights, schedule: Schedule, core_card: ModelCard | None) -> Trained:
        record_path = self.output_directory / f"{self.arm}.json"
        if not record_path.exists():
            result = self._run_rounds(weights, schedule, is_finetuning=core_card is not None)
            self._save_best_model(result, core_card).save_json(record_path)
        self._checkpoint_path.unlink(missing_ok=True)
        return Trained.load_json(record_path)

    def _run_rounds(self, weights: Weights, schedule: Schedule, *, is_finetuning: bool) -> TrainingResult:
        study = self.context.study
        step_count = sum(study.training.count_steps(len(split.train)) for split in self.splits)
        strategy = create_strategy(study.federation).create_finetuning_strategy() if is_finetuning else None
        site_name = POOLED if self.arm == Arm.CENTRALIZED else self.splits[0].site_name

        def execute_round(state: TrainState, round_number: int) -> RoundOutput:
            state = self.trainer.train_round(
                state,
                self.splits,
                schedule,
                schedule.first_round + round_number - 1,
                strategy=strategy,
                reference_weights=weights if strategy else None,
            )
            local_metrics = {metric: {site_name: value} for metric, value in state.metrics.items()}
            return RoundOutput(state, step_count, self._validate_weights(state.weights), local_metrics=local_metrics)

        task = "centralized model" if self.arm == Arm.CENTRALIZED else f"{site_name}: {self.arm} model"
        return run_rounds(
            TrainState(weights),
            schedule.round_count,
            execute_round,
            self._checkpoint_path,
            [ProgressCallback(self.progress, task)],
            context=self.context,
            arm=self.arm,
            validate_initial_weights=self._validate_weights if is_finetuning else None,
        )

    def _validate_weights(self, weights: Weights) -> dict[str, ValidationResult]:
        return {
            split.site_name: ValidationResult.from_scores(self.trainer.predict_scores(weights, split, split.validation))
            for split in self.splits
        }

    def _save_best_model(self, result: TrainingResult, core_card: ModelCard | None) -> Trained:
        weights, round_number = result.best_weights, result.best_round_number
        operating_point = compute_operating_point(
            [
                self.trainer.predict_scores(weights, split, split.validation, full_precision=True)
                for split in self.splits
            ]
        )
        if core_card and operating_point.source == "default":
            operating_point = core_card.operating_point.model_copy(update={"source": "core"})
        core_site_names = core_card.provenance.hospitals if core_card else ()
        site_names = tuple(dict.fromkeys([*core_site_names, *(split.site_name for split in self.splits)]))
        card = ModelCard.from_context(self.context, self.arm, site_names, round_number, operating_point)
        model_path = self.output_directory / f"{self.arm}.safetensors"
        save_model(model_path, self.trainer.load_weights(weights), card.inherit_privacy(core_card))
        return Trained(rounds=result.rounds, chosen=round_number, operating_point=operating_point)
