"""Matrix products. In float32 torch uses MKL, which on AMD leaves AVX-512 unused and takes twice as long as oneDNN."""

from typing import Any, cast

import torch
from torch import Tensor

_PREFER_ONEDNN = torch.backends.mkldnn.is_available() and torch.cpu.get_capabilities().get("avx512_f", False)


def multiply_matrices(left: Tensor, right: Tensor) -> Tensor:
    """Return `left @ right`, computed by oneDNN for float32 on a CPU that has AVX-512.

    Args:
        left: The left operand.
        right: The right operand.
    """
    if _PREFER_ONEDNN and left.dtype == torch.float32:
        return cast(Tensor, _MatmulFunction.apply(left, right))
    return left @ right


class _MatmulFunction(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, left: Tensor, right: Tensor) -> Tensor:
        context.save_for_backward(left, right)
        return cast(Tensor, torch.ops.mkldnn._linear_pointwise(left, right.T, None, "none", [], ""))

    @staticmethod
    def backward(context: Any, grad_output: Tensor) -> tuple[Tensor | None, Tensor | None]:
        (left, right), (needs_grad_left, needs_grad_right) = context.saved_tensors, context.needs_input_grad
        grad_left = multiply_matrices(grad_output, right.T) if needs_grad_left else None
        grad_right = multiply_matrices(left.T, grad_output) if needs_grad_right else None
        return grad_left, grad_right
