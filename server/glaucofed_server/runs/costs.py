"""Elapsed time and transferred bytes for each stage of a study, accumulated across restarts."""

import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path

from glaucofed_common.core.schema import ImmutableModel


class Cost(ImmutableModel):
    """The duration of a stage, and the bytes sent to and received from all sites during it."""

    seconds: float = 0
    to_hospitals: int = 0
    from_hospitals: int = 0


class _CostRecord(ImmutableModel):
    stages: Mapping[str, Cost] = {}


class CostTracker:
    """Accumulates a `Cost` for each stage, and saves all of them after every change.

    Args:
        path: The JSON file to write. If it exists, its costs are the initial values.
    """

    def __init__(self, path: Path) -> None:
        self._path = path
        self.stages = dict(_CostRecord.load_json(path).stages) if path.exists() else {}
        self._current_stage: str | None = None
        self._last_record_time = 0.0

    @contextmanager
    def track_stage(self, name: str) -> Iterator[None]:
        """Attribute the time and the transfers within the context to a stage.

        Args:
            name: The stage's key in `stages`.
        """
        self._current_stage, self._last_record_time = name, time.monotonic()
        try:
            yield
            self.record_transfer(0, 0)
        finally:
            self._current_stage = None

    def record_transfer(self, sent_bytes: int, received_bytes: int) -> None:
        """Add a transfer, and the time since the previous one, to the current stage. Ignored outside a stage.

        Args:
            sent_bytes: The size of the requests to the sites.
            received_bytes: The size of their replies.
        """
        if not self._current_stage:
            return
        previous_cost, current_time = self.stages.get(self._current_stage, Cost()), time.monotonic()
        self.stages[self._current_stage] = Cost(
            seconds=previous_cost.seconds + current_time - self._last_record_time,
            to_hospitals=previous_cost.to_hospitals + sent_bytes,
            from_hospitals=previous_cost.from_hospitals + received_bytes,
        )
        self._last_record_time = current_time
        _CostRecord(stages=self.stages).save_json(self._path)
