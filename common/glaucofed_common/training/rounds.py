"""The resumable round loop of every arm, at the server and at the sites."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path

from pydantic import Field

from glaucofed_common.core.enums import Arm
from glaucofed_common.core.errors import GlaucofedError
from glaucofed_common.core.schema import ImmutableModel
from glaucofed_common.core.state import TrainState, Weights
from glaucofed_common.models.card import RunContext
from glaucofed_common.statistics.selection import RoundMetrics, ValidationResult, select_best_round
from glaucofed_common.training.callbacks import Callback
from glaucofed_common.training.checkpoints import load_checkpoint, save_checkpoint
from glaucofed_common.training.deferred_writes import defer_writes
from glaucofed_common.training.metrics_log import Metric, MetricsLog
from glaucofed_common.training.schedule import create_core_schedule


class Absence(ImmutableModel):
    """A site whose update is missing from a federated round."""

    round: int
    hospital: str
    reason: str


@dataclass(frozen=True)
class RoundOutput:
    """The result of one round."""

    state: TrainState
    step_count: int
    """The optimizer steps of this round, summed over the sites."""
    validation: Mapping[str, ValidationResult]
    """The validation of `state.weights`, by site name."""
    absences: Sequence[Absence] = ()
    local_metrics: Mapping[Metric, Mapping[str, float]] = field(default_factory=dict)
    """Values by site name for the metrics log only. They are not part of the history, which a site sends."""


RoundFunction = Callable[[TrainState, int], RoundOutput]
"""Trains and validates one round, given the state before it and the round's number, from 1."""


@dataclass(frozen=True)
class TrainingResult:
    """The selected weights, and the history of all rounds, including those before a resumption."""

    best_weights: Weights
    rounds: tuple[RoundMetrics, ...]
    absences: tuple[Absence, ...]
    best_round_number: int


class _History(ImmutableModel):
    """The record of a checkpoint. Checkpoints of the arms that are not federated have no `absences` key."""

    rounds: tuple[RoundMetrics, ...] = ()
    absences: tuple[Absence, ...] = Field((), exclude_if=lambda absences: not absences)

    def add_round(self, round_number: int, output: RoundOutput) -> "_History":
        step_count = output.step_count + (self.rounds[-1].steps if self.rounds else 0)
        metrics = RoundMetrics(number=round_number, steps=step_count, validation=output.validation)
        return _History(rounds=(*self.rounds, metrics), absences=(*self.absences, *output.absences))


def run_rounds(
    state: TrainState,
    round_count: int,
    execute_round: RoundFunction,
    checkpoint_path: Path,
    callbacks: Sequence[Callback] = (),
    *,
    context: RunContext,
    arm: Arm,
    validate_initial_weights: Callable[[Weights], Mapping[str, ValidationResult]] | None = None,
) -> TrainingResult:
    """Execute the rounds that `checkpoint_path` does not yet hold, and select the best by validation AUC.

    A round's checkpoint is written while the next round runs, so a resumption can repeat one completed round. It is
    written only after the deferred writes of that round, such as the optimizer states of simulated sites.

    Args:
        state: The state before round 1. It is ignored if the checkpoint exists.
        round_count: The total number of rounds. It can be 0 only with `validate_initial_weights`.
        execute_round: Called once for each remaining round. It must not modify its argument's arrays in place.
        checkpoint_path: Replaced after each round. The caller deletes it after saving the result. The metrics log
            is in the same directory.
        callbacks: Notified in order.
        context: Passed to the callbacks.
        arm: Passed to the callbacks.
        validate_initial_weights: If given, the initial weights are a candidate for selection, as round 0.

    Raises:
        GlaucofedError: If the checkpoint is corrupt, or the optimizer state has a reserved key.
    """
    history, best_weights = _History(), state.weights
    if checkpoint_path.exists():
        history, arrays = load_checkpoint(checkpoint_path, _History)
        weights, best_weights = arrays.pop("weights"), arrays.pop("best")
        state = TrainState(weights, arrays)
    elif validate_initial_weights:
        history = history.add_round(0, RoundOutput(state, 0, validate_initial_weights(state.weights)))
    completed_round_count = history.rounds[-1].number if history.rounds else 0
    metrics_log = MetricsLog(checkpoint_path.parent, context.trial, arm)
    for metrics in history.rounds:
        metrics_log.record_validation(metrics.number, metrics.validation)

    for callback in callbacks:
        callback.on_train_begin(context, arm, completed_round_count, round_count)
    with defer_writes() as write_queue:
        for round_number in range(completed_round_count + 1, round_count + 1):
            output = execute_round(state, round_number)
            state, history = output.state, history.add_round(round_number, output)
            if select_best_round(history.rounds).number == round_number:
                best_weights = state.weights
            _log_round(metrics_log, context, round_number, output)
            arrays = _collect_arrays(state, best_weights)
            write_queue.wait_for_writes()
            write_queue.submit_write(partial(save_checkpoint, checkpoint_path, history, arrays))
            for callback in callbacks:
                callback.on_round_end(context, arm, history.rounds[-1])
        write_queue.wait_for_writes()
    best_metrics = select_best_round(history.rounds)
    for callback in callbacks:
        callback.on_train_end(context, arm, best_metrics)
    return TrainingResult(best_weights, history.rounds, history.absences, best_metrics.number)


def _collect_arrays(state: TrainState, best_weights: Weights) -> dict[str, Weights]:
    arrays = {"weights": state.weights, "best": best_weights}
    if reserved_keys := sorted(arrays.keys() & state.optimizer_state):
        raise GlaucofedError(f"The strategy's optimizer_state has the reserved key {reserved_keys[0]!r}. Rename it.")
    return {**arrays, **state.optimizer_state}


def _log_round(metrics_log: MetricsLog, context: RunContext, round_number: int, output: RoundOutput) -> None:
    """The server receives no learning rate, so it logs the scheduled one, which a site halves if it diverges."""
    study = context.study
    if metrics_log.arm == study.core_arm and not study.privacy.epsilon:
        learning_rate = create_core_schedule(study).get_learning_rate(round_number, 0.5, study.training.decay)
        metrics_log.record_values(round_number, "learning_rate", dict.fromkeys(output.validation, learning_rate))
    for metric, values in output.local_metrics.items():
        metrics_log.record_values(round_number, metric, values)
    metrics_log.record_validation(round_number, output.validation)
