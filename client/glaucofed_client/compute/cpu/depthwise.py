"""A depthwise convolution with a faster backward pass, for any backbone."""

from typing import Any, cast

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.nn.grad import conv2d_weight

from glaucofed_common.models.weights import is_depthwise

# torch's own weight gradient is used up to this kernel size, and above this feature map height.
_MAX_NATIVE_KERNEL_SIZE = 3
_MAX_GROUPED_MAP_HEIGHT = 40


def get_compute_dtype() -> torch.dtype:
    """Return the data type of the active CPU autocast region, or float32 outside one."""
    return torch.get_autocast_dtype("cpu") if torch.is_autocast_enabled("cpu") else torch.float32


def is_centred_depthwise(layer: Any) -> bool:
    """Return whether `layer` is a depthwise `nn.Conv2d` with an odd square kernel and half its size as zero padding.

    Args:
        layer: Any layer of a backbone.
    """
    if type(layer) is not nn.Conv2d or not is_depthwise(layer) or layer.out_channels != layer.groups:
        return False
    size, stride = layer.kernel_size[0], layer.stride[0]
    geometry = layer.kernel_size, layer.stride, layer.padding, layer.dilation, layer.padding_mode
    return size % 2 == 1 and geometry == ((size, size), (stride, stride), (size // 2, size // 2), (1, 1), "zeros")


class FastDepthwise(nn.Module):
    """Wraps a depthwise convolution and replaces its backward pass.

    Args:
        convolution: A layer for which `is_centred_depthwise` is true.
    """

    def __init__(self, convolution: Any) -> None:
        super().__init__()
        self.convolution = convolution

    def forward(self, maps: Tensor) -> Tensor:
        layer = self.convolution
        if not maps.requires_grad:
            return cast(Tensor, layer(maps))
        dtype = get_compute_dtype()
        tensors = (None if tensor is None else tensor.to(dtype) for tensor in (maps, layer.weight, layer.bias))
        return cast(Tensor, _DepthwiseConvolutionFunction.apply(*tensors, layer.stride[0], layer.padding[0]))


class _DepthwiseConvolutionFunction(torch.autograd.Function):
    """Computes gradients as forward convolutions. For most of them oneDNN has only a slow reference kernel."""

    @staticmethod
    def forward(context: Any, maps: Tensor, weight: Tensor, bias: Tensor | None, stride: int, padding: int) -> Tensor:
        context.save_for_backward(maps, weight)
        context.geometry = stride, padding, 1, len(weight)
        return functional.conv2d(maps, weight, bias, *context.geometry)

    @staticmethod
    def backward(context: Any, grad_outputs: Tensor) -> tuple[Tensor | None, ...]:
        (maps, weight), (stride, padding, _, groups) = context.saved_tensors, context.geometry
        grad_weight = grad_bias = None
        if context.needs_input_grad[1]:
            grad_weight = _compute_weight_gradient(maps, grad_outputs, weight.shape, stride, padding).to(weight.dtype)
        if context.needs_input_grad[2]:
            grad_bias = grad_outputs.sum((0, 2, 3))
        if stride > 1:
            dilated_gradient = torch.zeros_like(maps)
            dilated_gradient[:, :, ::stride, ::stride] = grad_outputs
            grad_outputs = dilated_gradient
        grad_maps = functional.conv2d(grad_outputs, weight.flip(2, 3), None, 1, padding, 1, groups)
        return grad_maps, grad_weight, grad_bias, None, None


def _compute_weight_gradient(
    maps: Tensor, grad_outputs: Tensor, weight_shape: torch.Size, stride: int, padding: int
) -> Tensor:
    """For a large kernel on small maps, one grouped convolution correlates each map with its output gradient."""
    (image_count, channel_count, height, width), size = maps.shape, weight_shape[-1]
    if size <= _MAX_NATIVE_KERNEL_SIZE or height > _MAX_GROUPED_MAP_HEIGHT:
        gradient = conv2d_weight(maps.float(), weight_shape, grad_outputs.float(), stride, padding, 1, channel_count)
        return cast(Tensor, gradient)
    group_count = image_count * channel_count
    planes = maps.permute(2, 3, 0, 1).reshape(1, height, width, group_count).permute(0, 3, 1, 2)
    kernels = grad_outputs.reshape(group_count, 1, *grad_outputs.shape[2:])
    image_gradients = functional.conv2d(planes, kernels, None, 1, padding, stride, group_count)[0, :, :size, :size]
    return image_gradients.reshape(image_count, *weight_shape).float().sum(0)
