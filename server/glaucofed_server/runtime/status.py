"""The output of `server status`, and the activity record through which a running study contributes to it."""

from collections.abc import Iterator, Mapping
from contextlib import AbstractContextManager, suppress
from pathlib import Path

from filelock import FileLock, Timeout

from glaucofed_common.core.errors import format_list
from glaucofed_common.core.progress import Progress
from glaucofed_common.core.schema import ImmutableModel
from glaucofed_common.core.storage import acquire_exclusive_lock
from glaucofed_server.runtime.control import ServerDownError, fetch_site_statuses
from glaucofed_server.runtime.coordinator_directory import CoordinatorDirectory

STUDY_LOCK_FILE = ".study.lock"
_ACTIVITY_FILE = "study.json"
_MAX_NOTE_COUNT = 5


class _Activity(ImmutableModel):
    run: str
    task: str = "starting"
    waiting: str = ""
    notes: tuple[str, ...] = ()
    ending: str = ""


class StudyProgress(Progress):
    """Forwards a study's progress, and saves its latest state for `server status`. A failure to save is ignored.

    Args:
        coordinator_directory: Where the state is saved.
        run_path: The study's run directory.
        delegate: Receives every call.
    """

    def __init__(self, coordinator_directory: CoordinatorDirectory, run_path: Path, delegate: Progress) -> None:
        self._path, self._delegate = coordinator_directory.path / _ACTIVITY_FILE, delegate
        self._activity, self._last_wait_message = _Activity(run=str(run_path.resolve())), ""
        self._save_activity()

    def note(self, text: str) -> None:
        self._delegate.note(text)
        self._save_activity(notes=(*self._activity.notes, text)[-_MAX_NOTE_COUNT:])

    def update(self, task: str, done: int, total: int) -> None:
        self._delegate.update(task, done, total)
        self._save_activity(task=f"{task}, round {done + 1} of {total}" if done < total else f"{task} finished")

    def stage(self, text: str) -> None:
        self._delegate.stage(text)
        self._save_activity(task=text)

    def report_pending_sites(self, reasons: Mapping[str, str], requirement: str | None = None) -> None:
        """Report the sites that the study is waiting for.

        Args:
            reasons: The cause of each wait, by site name. If it is empty, the previous wait has ended.
            requirement: What the study needs in order to continue.
        """
        heading = f"{requirement}. Waiting for" if requirement else "Waiting for"
        lines = (f"{name}: {reason}" for name, reason in sorted(reasons.items()))
        self.report_wait(f"{heading}:{format_list(lines)}" if reasons else "")

    def report_wait(self, message: str) -> None:
        """Report what the study is waiting for. A repeated message is not forwarded again.

        Args:
            message: The cause of the wait, or an empty string if there is none.
        """
        if message != self._activity.waiting:
            self._save_activity(waiting=message)
        if message and message != self._last_wait_message:
            self._delegate.note(message)
            self._last_wait_message = message

    def record_result(self, result: str) -> None:
        """Save the state of a study that has ended.

        Args:
            result: The text that `server status` shows after the run directory.
        """
        self._save_activity(ending=result, waiting="")

    def _save_activity(self, **changes: object) -> None:
        self._activity = self._activity.model_copy(update=changes)
        with suppress(OSError):
            self._activity.save_json(self._path)


def acquire_study_lock(directory: Path) -> AbstractContextManager[None]:
    """Return a context manager that excludes other studies from a federation.

    Args:
        directory: The coordinator's directory.

    Raises:
        GlaucofedError: On entry, if another process holds the lock.
    """
    error_message = f"A study is already running in this federation. See `glaucofed server status {directory}`."
    return acquire_exclusive_lock(directory / STUDY_LOCK_FILE, error_message)


def generate_status_lines(coordinator_directory: CoordinatorDirectory) -> Iterator[str]:
    """Yield the state of the server, of each site, and of the current or last study.

    Args:
        coordinator_directory: The federation to describe.

    Raises:
        ServerDownError: After the last line, if the server is not running.
    """
    registry, server_error = coordinator_directory.load_registry(), None
    try:
        _, statuses = fetch_site_statuses(coordinator_directory.path)
    except ServerDownError as error:
        statuses, server_error = {}, error
    server_state = "not running" if server_error else "running"
    yield f"Server: {server_state}, for {registry.host}:{registry.port}. {coordinator_directory.describe_expiry()}"
    for name, key in sorted(registry.sites.items()):
        yield f"  {name}: {statuses.get(name, 'registered') if key else 'has a kit, but its key is not registered yet'}"
    yield from (f"  {name}: removed" for name in sorted(set(registry.revoked.values()) - registry.sites.keys()))
    yield from _generate_study_lines(coordinator_directory.path)
    if server_error:
        raise server_error


def _generate_study_lines(directory: Path) -> Iterator[str]:
    if not (directory / _ACTIVITY_FILE).exists():
        yield "No study has run."
        return
    activity = _Activity.load_json(directory / _ACTIVITY_FILE)
    try:
        with FileLock(directory / STUDY_LOCK_FILE).acquire(blocking=False):
            state = activity.ending or f"interrupted at {activity.task}. The same `server run` continues it."
            yield f"Last study, {activity.run}: {state}"
    except Timeout:
        yield f"Study {activity.run}: {activity.task}"
        yield from filter(None, (*activity.notes, activity.waiting))
