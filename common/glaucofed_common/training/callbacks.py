"""Observers of the round loop."""

from typing import override

from glaucofed_common.core.enums import Arm
from glaucofed_common.core.progress import Progress
from glaucofed_common.models.card import RunContext
from glaucofed_common.statistics.selection import RoundMetrics


class Callback:
    """Observes `run_rounds`. Override any of the methods; an exception stops the training, which can be resumed.

    At the server, the metrics hold only what the sites have disclosed.
    """

    def on_train_begin(self, context: RunContext, arm: Arm, completed_round_count: int, round_count: int) -> None:
        """Observe the start of a training, or its resumption.

        Args:
            context: The run and the trial.
            arm: The arm that is trained.
            completed_round_count: The rounds that were restored from a checkpoint. They are not reported again.
            round_count: The total number of rounds.
        """

    def on_round_end(self, context: RunContext, arm: Arm, metrics: RoundMetrics) -> None:
        """Observe a round, while its checkpoint is being written.

        Args:
            context: The run and the trial.
            arm: The arm that is trained.
            metrics: The round's number, the cumulative step count, and each site's validation result.
        """

    def on_train_end(self, context: RunContext, arm: Arm, best_metrics: RoundMetrics) -> None:
        """Observe the end of a training.

        Args:
            context: The run and the trial.
            arm: The arm that was trained.
            best_metrics: The metrics of the round whose weights are selected.
        """


class ProgressCallback(Callback):
    """Reports the completed rounds to `progress`, under the label `task`."""

    def __init__(self, progress: Progress, task: str) -> None:
        self._progress, self._task = progress, task
        self._round_count = 0

    @override
    def on_train_begin(self, context: RunContext, arm: Arm, completed_round_count: int, round_count: int) -> None:
        self._round_count = round_count
        self._progress.update(self._task, completed_round_count, round_count)

    @override
    def on_round_end(self, context: RunContext, arm: Arm, metrics: RoundMetrics) -> None:
        self._progress.update(self._task, metrics.number, self._round_count)
