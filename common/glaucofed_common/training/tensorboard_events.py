"""TensorBoard event files, one for each trial, arm and site. TensorBoard is an optional dependency."""

import io
import time
from collections import defaultdict
from collections.abc import Mapping
from functools import lru_cache
from pathlib import Path
from typing import get_args

from tensorboard.compat.proto.event_pb2 import Event
from tensorboard.compat.proto.summary_pb2 import Summary
from tensorboard.summary.writer.record_writer import RecordWriter

from glaucofed_common.core.storage import write_atomically
from glaucofed_common.training.metrics_log import Metric, RowKey

_FILE_PATTERN = "events.out.tfevents.*.glaucofed"


def write_events(directory: Path, rows: Mapping[RowKey, Mapping[Metric, float]]) -> None:
    """Make the event files hold exactly one point for each value, with the round as its step.

    Args:
        directory: TensorBoard's log directory.
        rows: The result of `read_metrics`.
    """
    events: dict[Path, list[bytes]] = defaultdict(list)
    # A round's validation is logged last, so in this order new events follow the existing ones.
    metrics = sorted(get_args(Metric))
    for key, values in rows.items():
        events[directory / key.trial / key.arm / key.site] += [
            _encode_event(metric, key.round, values[metric]) for metric in metrics if metric in values
        ]
    for series_directory, encoded_events in events.items():
        _update_event_file(series_directory, b"".join(encoded_events))


def _update_event_file(directory: Path, content: bytes) -> None:
    """A running TensorBoard reads only appended data and new files, so changed content needs a new file name."""
    paths = sorted(directory.glob(_FILE_PATTERN))
    if paths and content.startswith(stored_content := paths[-1].read_bytes()):
        with paths.pop().open("ab") as file:
            file.write(content[len(stored_content) :])
    else:
        write_atomically(directory / _FILE_PATTERN.replace("*", str(time.time_ns())), content)
    for path in paths:
        path.unlink()


@lru_cache(maxsize=2**16)
def _encode_event(metric: Metric, step: int, value: float) -> bytes:
    """The result is cached, because TensorBoard computes each record's checksum in pure Python."""
    event = Event(step=step, summary=Summary(value=[Summary.Value(tag=metric, simple_value=value)]))
    RecordWriter(buffer := io.BytesIO()).write(event.SerializeToString())
    return buffer.getvalue()
