"""Keeps a run's `metrics.csv` and TensorBoard files equal to its metrics logs while it trains."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from importlib.util import find_spec
from pathlib import Path
from threading import Event, Thread
from typing import get_args

from glaucofed_common.core.errors import GlaucofedError
from glaucofed_common.core.storage import write_csv
from glaucofed_common.training.metrics_log import METRICS_LOG_FILE, Metric, RowKey, read_metrics

_POLLING_INTERVAL_SECONDS = 3


@contextmanager
def monitor_runs(list_directories: Callable[[], Iterable[Path]], *, use_tensorboard: bool) -> Iterator[None]:
    """Export the metrics of runs from a background thread, and once more when the context exits.

    Args:
        list_directories: Returns the run directories. Each gets the metrics of all logs below it.
        use_tensorboard: Whether to write event files to each run's `tensorboard` directory too.

    Raises:
        GlaucofedError: If `use_tensorboard` is true and TensorBoard is not installed.
    """
    if use_tensorboard and not find_spec("tensorboard"):
        raise GlaucofedError(
            "--tensorboard needs TensorBoard. In the project's directory, run: pip install '.[tensorboard]'"
        )
    exported_sizes: dict[Path, dict[Path, int]] = {}
    is_stopped = Event()

    def export_changed_runs() -> None:
        for directory in list_directories():
            # `models` sorts before `sites`, so a site's own values replace the server's.
            log_sizes = {path: path.stat().st_size for path in sorted(directory.rglob(METRICS_LOG_FILE))}
            if log_sizes != exported_sizes.get(directory, {}):
                _export_metrics(directory, log_sizes, use_tensorboard)
                exported_sizes[directory] = log_sizes

    def try_export() -> None:
        # The next export repeats a failed one, as when a spreadsheet program has locked the table.
        with suppress(OSError, GlaucofedError):
            export_changed_runs()

    def poll_logs() -> None:
        while not is_stopped.wait(_POLLING_INTERVAL_SECONDS):
            try_export()

    thread = Thread(target=poll_logs, name="metrics", daemon=True)
    thread.start()
    try:
        yield
    finally:
        is_stopped.set()
        thread.join()
        try_export()
    export_changed_runs()


def _export_metrics(directory: Path, log_paths: Iterable[Path], use_tensorboard: bool) -> None:
    rows, metrics = read_metrics(log_paths), get_args(Metric)
    cells = ((*key, *map(values.get, metrics)) for key, values in rows.items())
    write_csv(directory / "metrics.csv", (*RowKey._fields, *metrics), cells)
    if use_tensorboard:
        from glaucofed_common.training.tensorboard_events import write_events

        write_events(directory / "tensorboard", rows)
