"""Runs kernels on torch's OpenMP threads. Those busy-wait between operations, so a second pool would get no core."""

import ctypes
from collections.abc import Callable
from typing import Any

import torch

_TORCH_LIBRARY = ctypes.CDLL(torch._C.__file__)
_ThreadFunction = ctypes.CFUNCTYPE(None, ctypes.c_void_p)
HAS_OPENMP = hasattr(_TORCH_LIBRARY, "GOMP_parallel")


def launch_kernel(kernel: Callable[..., None], channel_count: int, *arguments: Any) -> None:
    """Call `kernel(start, stop, *arguments)` on each thread, and wait for all of them.

    Args:
        kernel: Processes the channels in `range(start, stop)`.
        channel_count: The number of channels, which are divided evenly among the threads.
        *arguments: The remaining arguments of `kernel`.

    Raises:
        BaseException: Any exception that `kernel` raised on a thread.
    """
    errors: dict[int, BaseException | None] = {}

    def run_thread(_: object) -> None:
        index, thread_count = _TORCH_LIBRARY.omp_get_thread_num(), _TORCH_LIBRARY.omp_get_num_threads()
        try:
            kernel(channel_count * index // thread_count, channel_count * (index + 1) // thread_count, *arguments)
            errors[index] = None
        except BaseException as error:
            errors[index] = error

    _TORCH_LIBRARY.GOMP_parallel(_ThreadFunction(run_thread), None, torch.get_num_threads(), 0)
    # ctypes discards an exception that escapes a callback. Only a signal handler can raise one outside the `try`,
    # and only on the calling thread, so a missing entry for thread 0 means an interrupt.
    for error in (errors.get(0, KeyboardInterrupt()), *errors.values()):
        if error:
            raise error
