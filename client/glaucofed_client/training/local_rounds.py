"""The site's half of each federated round. All state between rounds is stored on the site's disk."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property, partial
from pathlib import Path

from glaucofed_client.data.splits import Split
from glaucofed_client.training.trainer import Trainer
from glaucofed_common.core.schema import ImmutableModel
from glaucofed_common.core.state import TrainState, Weights
from glaucofed_common.statistics.selection import ValidationResult
from glaucofed_common.strategies import Strategy, create_strategy
from glaucofed_common.training.checkpoints import load_checkpoint, save_checkpoint
from glaucofed_common.training.deferred_writes import submit_write
from glaucofed_common.training.metrics_log import MetricsLog
from glaucofed_common.training.schedule import create_core_schedule

# Checkpoints are named `<prefix>-<round number>.checkpoint`. Resuming a stored run depends on these values.
_OPTIMIZER_PREFIX = "moments"
_LOCAL_PARAMETERS_PREFIX = "batch_norm"


@dataclass(frozen=True)
class LocalRounds:
    """Computes one site's updates to the global weights.

    Attributes:
        trainer: The trainer for the study.
        split: The site's samples.
        checkpoint_directory: Holds the optimizer state of the last three rounds, and all rounds' local parameters.
        metrics_log: Receives each round's loss, learning rate and validation AUC.
    """

    trainer: Trainer
    split: Split
    checkpoint_directory: Path
    metrics_log: MetricsLog | None = None

    def compute_update(self, weights: Weights, round_number: int, salt: str = "") -> Weights:
        """Train one round, and return the difference from `weights`. A repeated call returns the same values.

        The difference is zero for the parameters that the strategy keeps at the site.

        Args:
            weights: The global weights.
            round_number: The round, from 1.
            salt: Text that is added to the seed of the round's batches.

        Raises:
            DivergedError: If training diverges.
        """
        schedule = create_core_schedule(self.trainer.study)
        previous_path = self._find_latest_checkpoint(_OPTIMIZER_PREFIX, round_number - 1)
        optimizer_state = load_checkpoint(previous_path, ImmutableModel)[1] if previous_path else {}
        state = TrainState(self.restore_local_parameters(weights, round_number - 1), optimizer_state)
        state = self.trainer.train_round(
            state, [self.split], schedule, round_number, strategy=self._strategy, salt=salt
        )
        submit_write(partial(self._save_optimizer_state, round_number, state.optimizer_state))
        if self.metrics_log:
            for metric, value in state.metrics.items():
                self.metrics_log.record_values(round_number, metric, {self.split.site_name: value})
        update = state.weights - weights
        if self._strategy.has_local_parameters():
            local_mask = self._strategy.get_local_mask(self.trainer.masks)
            self._save_arrays(_LOCAL_PARAMETERS_PREFIX, round_number, {"values": state.weights[local_mask]})
            update[local_mask] = 0
        return update

    def record_validation(self, round_number: int, validation: ValidationResult) -> None:
        """Log the site's validation of the global weights.

        Args:
            round_number: The round that produced the weights.
            validation: The result that is sent to the server.
        """
        if self.metrics_log:
            self.metrics_log.record_validation(round_number, {self.split.site_name: validation})

    def restore_local_parameters(self, weights: Weights, round_number: int) -> Weights:
        """Return `weights` with the parameters that the strategy keeps at the site, if it has stored any.

        Args:
            weights: The global weights. They are not modified.
            round_number: The values are those of the latest round up to this one in which the site trained.
        """
        if not (path := self._find_latest_checkpoint(_LOCAL_PARAMETERS_PREFIX, round_number)):
            return weights
        local_weights, local_mask = weights.copy(), self._strategy.get_local_mask(self.trainer.masks)
        local_weights[local_mask] = load_checkpoint(path, ImmutableModel)[1]["values"]
        return local_weights

    @cached_property
    def _strategy(self) -> Strategy:
        return create_strategy(self.trainer.study.federation)

    def _save_optimizer_state(self, round_number: int, optimizer_state: Mapping[str, Weights]) -> None:
        """Keep two earlier states: the server may still be saving the previous round, and repeats it if killed."""
        self._save_arrays(_OPTIMIZER_PREFIX, round_number, optimizer_state)
        required_paths = {self._find_latest_checkpoint(_OPTIMIZER_PREFIX, round_number - age) for age in range(3)}
        for path in set(self.checkpoint_directory.glob(f"{_OPTIMIZER_PREFIX}-*")) - required_paths:
            path.unlink()

    def _save_arrays(self, prefix: str, round_number: int, arrays: Mapping[str, Weights]) -> None:
        save_checkpoint(self.checkpoint_directory / f"{prefix}-{round_number:05}.checkpoint", ImmutableModel(), arrays)

    def _find_latest_checkpoint(self, prefix: str, max_round_number: int) -> Path | None:
        paths = self.checkpoint_directory.glob(f"{prefix}-*.checkpoint")
        return max((path for path in paths if int(path.stem.rpartition("-")[2]) <= max_round_number), default=None)
