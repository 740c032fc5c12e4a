"""An EfficientNet block with frozen BatchNorm statistics, as two matrix products and the Numba kernels between them.

Within a block, feature maps have the axes channel, row, column, image.
"""

from typing import Any

import torch
from timm.layers.norm_act import BatchNormAct2d
from timm.models._efficientnet_blocks import DepthwiseSeparableConv, InvertedResidual, SqueezeExcite
from torch import Tensor, nn
from torch.nn import functional

from glaucofed_client.compute.cpu import kernels
from glaucofed_client.compute.cpu.depthwise import get_compute_dtype, is_centred_depthwise
from glaucofed_client.compute.cpu.matrices import multiply_matrices
from glaucofed_client.compute.cpu.threads import launch_kernel


class FusedBlock(nn.Module):
    """Replaces a timm block. The output's axes are image, channel, row, column, with images innermost in memory.

    Args:
        block: A block for which `can_replace` is true. Its layers are shared, not copied.
        stem: The network's stem, which serves as the expansion of a block that has none.
    """

    def __init__(self, block: Any, stem: tuple[nn.Conv2d, BatchNormAct2d] | None = None) -> None:
        super().__init__()
        self.expansion: Any
        if type(block) is InvertedResidual:
            self.expansion, self.projection = nn.ModuleList([block.conv_pw, block.bn1]), block.conv_pwl
            self.depthwise_norm, self.projection_norm = block.bn2, block.bn3
        else:
            self.expansion, self.projection = nn.ModuleList(stem), block.conv_pw
            self.depthwise_norm, self.projection_norm = block.bn1, block.bn2
        self.depthwise, self.excitation, self.has_skip = block.conv_dw, block.se, block.has_skip

    @staticmethod
    def can_replace(block: Any) -> bool:
        """Return whether the kernels implement every layer of a block.

        Args:
            block: Any block of a timm EfficientNet.
        """
        if type(block) not in (InvertedResidual, DepthwiseSeparableConv) or block.conv_s2d is not None:
            return False
        *activated_norms, last_norm = (layer for name, layer in block.named_children() if name.startswith("bn"))
        pointwise_layers = [layer for name, layer in block.named_children() if name.startswith("conv_pw")]
        return (
            is_centred_depthwise(block.conv_dw)
            and block.conv_dw.kernel_size[0] in (3, 5)
            and all(map(is_bias_free_convolution, (block.conv_dw, *pointwise_layers)))
            and all((layer.kernel_size, layer.groups) == ((1, 1), 1) for layer in pointwise_layers)
            and all(map(is_silu_batch_norm, activated_norms))
            and type(block.se) is SqueezeExcite
            and type(block.aa) is type(block.drop_path) is type(last_norm.act) is nn.Identity
        )

    def forward(self, images: Tensor) -> Tensor:
        inputs = images.permute(1, 2, 3, 0).to(get_compute_dtype()).contiguous()
        with torch.autocast("cpu", enabled=False):
            if self.expansion:
                maps, input_affine = _apply_convolution(self.expansion[0], inputs), _fold_batch_norm(self.expansion[1])
            else:
                maps, input_affine = inputs, (torch.ones(len(inputs)), torch.zeros(len(inputs)))
            affine = torch.stack([*input_affine, *_fold_batch_norm(self.depthwise_norm)], 1)
            weight, stride = self.depthwise.weight[:, 0], self.depthwise.stride[0]
            maps, sums = _FusedDepthwiseFunction.apply(maps, weight, affine, stride, bool(self.expansion))
            maps = _GateFunction.apply(maps, self._compute_gates(sums / (maps.shape[1] * maps.shape[2])))
            scale, shift = (term.to(maps.dtype)[:, None, None, None] for term in _fold_batch_norm(self.projection_norm))
            offset = inputs + shift if self.has_skip else shift
            maps = torch.addcmul(offset, _apply_convolution(self.projection, maps), scale)
        return maps.permute(3, 0, 1, 2)

    def _compute_gates(self, means: Tensor) -> Tensor:
        reduce, expand = self.excitation.conv_reduce, self.excitation.conv_expand
        hidden = self.excitation.act1(torch.addmm(reduce.bias[:, None], reduce.weight.flatten(1), means))
        gates: Tensor = self.excitation.gate(torch.addmm(expand.bias[:, None], expand.weight.flatten(1), hidden))
        return gates


def is_bias_free_convolution(layer: Any) -> bool:
    """Return whether `layer` is exactly `nn.Conv2d`, not a subclass, and has no bias.

    Args:
        layer: Any layer of a backbone.
    """
    return type(layer) is nn.Conv2d and layer.bias is None


def is_silu_batch_norm(layer: Any) -> bool:
    """Return whether `layer` is timm's BatchNorm with a SiLU activation.

    Args:
        layer: Any layer of a backbone.
    """
    return type(layer) is BatchNormAct2d and type(layer.act) is nn.SiLU


def _fold_batch_norm(norm: Any) -> tuple[Tensor, Tensor]:
    """Return the scale and shift that are equivalent to `norm` in evaluation mode."""
    scale = norm.weight * (norm.running_var + norm.eps).rsqrt()
    return scale, norm.bias - norm.running_mean * scale


def _apply_convolution(convolution: Any, maps: Tensor) -> Tensor:
    """Compute an ungrouped convolution as a matrix product."""
    size, stride, padding = convolution.kernel_size[0], convolution.stride[0], convolution.padding[0]
    if size > 1:
        patches = functional.pad(maps, (0, 0, *4 * [padding])).unfold(1, size, stride).unfold(2, size, stride)
        maps = patches.permute(0, 4, 5, 1, 2, 3).flatten(0, 2)
    weight: Tensor = convolution.weight.flatten(1).to(maps.dtype)
    return multiply_matrices(weight, maps.flatten(1)).view(len(weight), *maps.shape[1:])


def _to_planes(tensor: Tensor) -> kernels.RawArray:
    """Return one row per channel. It is a view if `tensor` is contiguous, which every output of a kernel must be."""
    planes = tensor.detach().contiguous().flatten(1)
    return (planes.view(torch.int16) if planes.dtype == torch.bfloat16 else planes).numpy()


def _pack_arguments(
    maps: Tensor, weight: Tensor, affine: Tensor, convolved: Tensor, stride: int, activate_input: bool
) -> tuple[kernels.Taps, kernels.DepthwiseLayer]:
    arrays = _to_planes(maps), _to_planes(weight).reshape(weight.shape), _to_planes(affine), _to_planes(convolved)
    _, height, width, image_count = maps.shape
    return (0,) * weight.shape[1], kernels.DepthwiseLayer(height, width, image_count, stride, activate_input, *arrays)


class _FusedDepthwiseFunction(torch.autograd.Function):
    """The operations of `kernels.DepthwiseLayer`. It returns the output maps and the spatial sum of each."""

    @staticmethod
    def forward(
        context: Any, maps: Tensor, weight: Tensor, affine: Tensor, stride: int, activate_input: bool
    ) -> tuple[Tensor, Tensor]:
        convolved, outputs = (maps.new_empty(maps[:, ::stride, ::stride].shape) for _ in range(2))
        sums = torch.empty(len(maps), maps.shape[3])
        arguments = _pack_arguments(maps, weight, affine, convolved, stride, activate_input)
        launch_kernel(kernels.depthwise_forward, len(maps), *arguments, _to_planes(outputs), _to_planes(sums))
        context.save_for_backward(maps, weight, affine, convolved)
        context.settings = stride, activate_input
        return outputs, sums

    @staticmethod
    def backward(context: Any, *grad_outputs: Tensor) -> tuple[Tensor | None, ...]:
        (maps, weight, affine, convolved), is_trainable = context.saved_tensors, context.needs_input_grad[1]
        grad_maps, grad_affine = torch.empty_like(maps), torch.empty_like(affine)
        grad_weight = torch.zeros(len(weight) * is_trainable, *weight.shape[1:])
        arguments = _pack_arguments(maps, weight, affine, convolved, *context.settings)
        buffers = _to_planes(grad_maps), grad_weight.numpy(), _to_planes(grad_affine)
        launch_kernel(kernels.depthwise_backward, len(maps), *arguments, *map(_to_planes, grad_outputs), *buffers)
        return grad_maps, grad_weight if is_trainable else None, grad_affine, None, None


class _GateFunction(torch.autograd.Function):
    """Multiplies the maps by one squeeze-and-excitation gate for each channel and image."""

    @staticmethod
    def forward(context: Any, maps: Tensor, gates: Tensor) -> Tensor:
        outputs = torch.empty_like(maps)
        launch_kernel(kernels.gate_forward, len(maps), *map(_to_planes, (maps, gates, outputs)))
        context.save_for_backward(maps, gates)
        return outputs

    @staticmethod
    def backward(context: Any, grad_outputs: Tensor) -> tuple[Tensor, Tensor]:
        maps, gates = context.saved_tensors
        grad_maps, grad_gates = torch.empty_like(maps), torch.empty_like(gates)
        tensors = maps, gates, grad_outputs, grad_maps, grad_gates
        launch_kernel(kernels.gate_backward, len(maps), *map(_to_planes, tensors))
        return grad_maps, grad_gates
