"""Combine the network calls of concurrent threads into batches, for an accelerator."""

from collections import deque
from collections.abc import Callable
from concurrent.futures import Future
from threading import Lock

import torch
from torch import Tensor

from glaucofed_client.discs.network import CellPredictions

_MAX_CALLS_PER_BATCH = 8


class BatchedNetwork:
    """Queues each call. The thread that acquires the device runs the calls that are queued at that time.

    Batches are padded to one shape, so that a result does not depend on the calls that share its batch.

    Args:
        network: A `DiscNetwork` whose weights are on `device`.
        device: The device that runs the network. Inputs and outputs are on the CPU.
    """

    def __init__(self, network: Callable[[Tensor], CellPredictions], device: torch.device) -> None:
        self._network, self._device, self._device_lock = network, device, Lock()
        self._queue: deque[tuple[Tensor, Future[CellPredictions]]] = deque()

    def __call__(self, views: Tensor) -> CellPredictions:
        """Return the network's output.

        Args:
            views: The network's input. All calls must have the same shape.
        """
        future: Future[CellPredictions] = Future()
        self._queue.append((views, future))
        with self._device_lock:
            while not future.done():
                self._run_batch()
        return future.result()

    def _run_batch(self) -> None:
        calls = [self._queue.popleft() for _ in range(min(len(self._queue), _MAX_CALLS_PER_BATCH))]
        try:
            inputs = torch.cat([views for views, _ in calls]).to(self._device)
            view_count = len(inputs) // len(calls)
            padding = inputs.new_zeros(_MAX_CALLS_PER_BATCH * view_count - len(inputs), *inputs.shape[1:])
            outputs = [output.cpu().split(view_count) for output in self._network(torch.cat([inputs, padding]))]
        except BaseException as error:  # Every caller in the batch raises it.
            for _, future in calls:
                future.set_exception(error)
            return
        for index, (_, future) in enumerate(calls):
            future.set_result(CellPredictions(*(output[index] for output in outputs)))
