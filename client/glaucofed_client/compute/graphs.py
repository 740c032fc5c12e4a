"""CUDA graphs. A step launches thousands of small kernels, and replaying them at once removes the launch overhead."""

import logging
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

TensorFunction = Callable[..., Tensor]

_WARM_UP_CALLS = 2


def capture_graph(functions: Sequence[TensorFunction], example_inputs: Sequence[Tensor]) -> TensorFunction:
    """Capture the first of `functions` that can be captured, and log each failure.

    Capturing calls the function several times, so any state that it changes must be loaded afterwards.

    Args:
        functions: Equivalent functions with fixed shapes and no host synchronization, the fastest first.
        example_inputs: Tensors with the shapes, types and device of all later inputs.

    Returns:
        A function that replays the graph. It is the last of `functions` itself on a device other than CUDA, or
        if every capture fails.
    """
    if not example_inputs[0].is_cuda:
        return functions[-1]
    for function in functions:
        try:
            return _CapturedFunction(function, example_inputs)
        except RuntimeError as error:
            cause = str(error).strip().splitlines()[0]
            logging.getLogger(__name__).warning("A CUDA graph failed (%s). A slower, equivalent step is used.", cause)
    return functions[-1]


class _CapturedFunction:
    def __init__(self, function: TensorFunction, example_inputs: Sequence[Tensor]) -> None:
        self._inputs = [tensor.clone() for tensor in example_inputs]
        self._graph = torch.cuda.CUDAGraph()
        device = self._inputs[0].device
        stream, current_stream = torch.cuda.Stream(device), torch.cuda.current_stream(device)
        stream.wait_stream(current_stream)
        try:
            with torch.cuda.device(device), torch.cuda.stream(stream):
                for _ in range(_WARM_UP_CALLS):
                    function(*self._inputs)
                # Decoding and checkpoint threads may allocate or free pinned memory during the capture.
                with torch.cuda.graph(self._graph, stream=stream, capture_error_mode="thread_local"):
                    self._output = function(*self._inputs)
        finally:
            current_stream.wait_stream(stream)

    def __call__(self, *inputs: Tensor) -> Tensor:
        for static_input, tensor in zip(self._inputs, inputs, strict=True):
            static_input.copy_(tensor, non_blocking=True)
        self._graph.replay()
        return self._output.clone()
