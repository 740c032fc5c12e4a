"""File writes that run on a background thread while the next round trains."""

from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor, wait
from contextlib import contextmanager
from contextvars import ContextVar


class WriteQueue:
    """Runs writes in order. At most one is unfinished, which bounds the memory that their arrays hold."""

    def __init__(self, executor: ThreadPoolExecutor) -> None:
        self._executor = executor
        self._futures: list[Future[None]] = []

    def submit_write(self, write: Callable[[], None]) -> None:
        """Wait for the previous write, and start the next. An exception in either is left to `wait_for_writes`.

        Args:
            write: Its data must not be modified afterwards.
        """
        wait(self._futures[-1:])
        self._futures.append(self._executor.submit(write))

    def wait_for_writes(self) -> None:
        """Block until every submitted write has finished, and raise the exception of the first that failed."""
        futures, self._futures = self._futures, []
        wait(futures)
        for future in futures:
            future.result()


_active_queue: ContextVar[WriteQueue | None] = ContextVar("write_queue", default=None)


@contextmanager
def defer_writes() -> Iterator[WriteQueue]:
    """Make `submit_write` asynchronous in this thread. The outermost context waits for the writes when it exits."""
    if queue := _active_queue.get():
        yield queue
        return
    with ThreadPoolExecutor(1, thread_name_prefix="checkpoint") as executor:
        token = _active_queue.set(queue := WriteQueue(executor))
        try:
            yield queue
        finally:
            _active_queue.reset(token)
        queue.wait_for_writes()


def submit_write(write: Callable[[], None]) -> None:
    """Run a write in the background inside `defer_writes`, and otherwise to completion.

    Args:
        write: Its data must not be modified afterwards.
    """
    with defer_writes() as queue:
        queue.submit_write(write)
