"""An ordered parallel map over images, in bounded memory."""

from collections import deque
from collections.abc import Callable, Generator, Iterable
from concurrent.futures import Future, ThreadPoolExecutor

import cv2
import torch

from glaucofed_client.imaging.errors import ImageRejectedError, ImageRejection, is_out_of_memory
from glaucofed_common.core.errors import GlaucofedError

_MAX_WORKERS = 8  # Each worker holds one decoded image.
_PREFETCHED_ITEMS_PER_WORKER = 4


def map_in_parallel[Item, Result](
    function: Callable[[Item], Result], items: Iterable[Item]
) -> Generator[Result | ImageRejection, None, None]:
    """Yield `function(item)` for each item in order, or the reason if the call raises `ImageRejectedError`.

    The workers are threads, because decoding, resizing, hashing and torch all release the global interpreter lock.

    Args:
        function: A thread-safe function. Each call uses one torch thread.
        items: The inputs. They are consumed in the caller's thread, a bounded number ahead of the results.

    Raises:
        GlaucofedError: If `function` runs out of memory.
    """

    def process_item(item: Item) -> Result | ImageRejection:
        try:
            return function(item)
        except ImageRejectedError as error:
            return error.reason
        except Exception as error:
            if is_out_of_memory(error):
                raise GlaucofedError(
                    "Ran out of memory while processing a photograph. Free some memory and run the command again."
                ) from error
            raise

    worker_count, original_thread_count = min(cv2.getNumberOfCPUs(), _MAX_WORKERS), torch.get_num_threads()
    pool = ThreadPoolExecutor(worker_count, initializer=_use_single_torch_thread)
    pending: deque[Future[Result | ImageRejection]] = deque()
    try:
        for item in items:
            pending.append(pool.submit(process_item, item))
            if len(pending) > _PREFETCHED_ITEMS_PER_WORKER * worker_count:
                yield pending.popleft().result()
        while pending:
            yield pending.popleft().result()
    finally:
        pool.shutdown(cancel_futures=True)
        # `torch.set_num_threads` in a worker also changes the default for threads that start later.
        torch.set_num_threads(original_thread_count)


def _use_single_torch_thread() -> None:
    torch.get_num_threads()  # Forces torch's lazy per-thread initialization, which would override the next line.
    torch.set_num_threads(1)
