"""A CPU-optimized view of a backbone. It shares the backbone's tensors, and has the same outputs and gradients."""

from collections.abc import Set
from copy import deepcopy
from itertools import takewhile
from typing import Any

from timm.models.efficientnet import EfficientNet
from torch import nn

from glaucofed_client.compute.cpu.blocks import FusedBlock, is_bias_free_convolution, is_silu_batch_norm
from glaucofed_client.compute.cpu.depthwise import FastDepthwise, is_centred_depthwise
from glaucofed_client.compute.cpu.threads import HAS_OPENMP
from glaucofed_common.models.weights import get_batch_norm_layers


def optimize_backbone(
    backbone: nn.Module, live_layers: Set[nn.Module] = frozenset()
) -> tuple[nn.Sequential, nn.Module]:
    """Replace the layers that have a faster CPU implementation, in a copy of the module tree.

    Args:
        backbone: The backbone, with its frozen parameters already marked. It is not modified.
        live_layers: The BatchNorm layers that update their running statistics. Their blocks are not fused.

    Returns:
        The leading layers that have no trainable parameter, and the remaining layers. Only an EfficientNet is split:
        for any other backbone the first module is empty.
    """
    shared_objects = (*backbone.parameters(), *backbone.buffers(), *get_batch_norm_layers(backbone).values())
    backbone_copy = deepcopy(backbone, {id(item): item for item in shared_objects})
    if type(backbone_copy) is not EfficientNet or not HAS_OPENMP:
        return nn.Sequential(), _replace_depthwise_layers(backbone_copy)
    layers = _fuse_blocks(backbone_copy, live_layers)
    frozen_layers = list(takewhile(_is_frozen, layers))
    return nn.Sequential(*frozen_layers).eval(), nn.Sequential(*layers[len(frozen_layers) :])


def _is_frozen(layer: nn.Module) -> bool:
    return not any(parameter.requires_grad for parameter in layer.parameters())


def _fuse_blocks(backbone: Any, live_layers: Set[nn.Module]) -> list[nn.Module]:
    """Return all layers of an EfficientNet in execution order, with each eligible block fused."""
    original_blocks = [block for stage in backbone.blocks for block in stage]
    blocks = [
        FusedBlock(block)
        if FusedBlock.can_replace(block) and live_layers.isdisjoint(block.modules())
        else _replace_depthwise_layers(block)
        for block in original_blocks
    ]
    stem, first_block = (backbone.conv_stem, backbone.bn1), blocks[0]
    can_fuse_stem = isinstance(first_block, FusedBlock) and not (first_block.expansion or first_block.has_skip)
    if can_fuse_stem and is_bias_free_convolution(stem[0]) and is_silu_batch_norm(stem[1]):
        blocks[0] = FusedBlock(original_blocks[0], stem)
    else:
        blocks[:0] = stem
    return [*blocks, backbone.conv_head, backbone.bn2, backbone.global_pool]


def _replace_depthwise_layers(module: nn.Module) -> nn.Module:
    for parent in list(module.modules()):
        for name, layer in list(parent.named_children()):
            if is_centred_depthwise(layer):
                setattr(parent, name, FastDepthwise(layer))
    return module
