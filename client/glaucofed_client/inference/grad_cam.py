"""Grad-CAM heat maps, which show the regions of a crop that contribute to a decision."""

from math import isqrt

import cv2
import numpy as np
import torch
from numpy.typing import NDArray
from timm.models.vision_transformer import VisionTransformer
from torch import Tensor, nn

from glaucofed_client.imaging.pixels import Pixels
from glaucofed_client.imaging.transforms import convert_to_tensor, normalize_images
from glaucofed_common.models.classifier import Classifier
from glaucofed_common.settings.backbones import get_backbone


def compute_grad_cam(
    network: Classifier, backbone_name: str, crop: Pixels, *, for_glaucoma: bool
) -> NDArray[np.float32]:
    """Return a heat map with values from 0 to 1, at the resolution of the backbone's Grad-CAM layer.

    Args:
        network: The classifier. It is switched to evaluation mode.
        backbone_name: Selects the layer and the weighting of its activations.
        crop: An RGB crop at the network's input size.
        for_glaucoma: Whether to explain the glaucoma class or the normal class.
    """
    network.eval()
    image = normalize_images(convert_to_tensor(crop[None], next(network.parameters()).device))
    backbone = get_backbone(backbone_name)
    layer_name = backbone.grad_cam_layer
    layer = network.backbone.get_submodule(layer_name) if layer_name else _find_last_spatial_layer(network, image)
    outputs: list[Tensor] = []

    def capture_output(_layer: nn.Module, _inputs: object, output: Tensor) -> Tensor:
        outputs.append(output.detach().requires_grad_())
        return outputs[-1].clone()

    with layer.register_forward_hook(capture_output), torch.enable_grad():
        (gradient,) = torch.autograd.grad(network(image).sum(), outputs[-1])
    importance = _convert_to_feature_maps(gradient) * (1 if for_glaucoma else -1)
    activations = _convert_to_feature_maps(outputs[-1].detach())
    if backbone.grad_cam_elementwise:
        heatmap = (importance * activations).relu().sum(0)
    else:
        heatmap = (importance.mean((1, 2), keepdim=True) * activations).sum(0).relu()
    return np.asarray((heatmap / (heatmap.max() + 1e-20)).cpu(), dtype=np.float32)


def overlay_heatmap(crop: Pixels, heatmap: NDArray[np.float32]) -> Pixels:
    """Blend a colour-mapped heat map with the green channel of a crop.

    Args:
        crop: An RGB crop of any size.
        heatmap: The result of `compute_grad_cam`.
    """
    resized_heatmap = np.clip(cv2.resize(heatmap, crop.shape[1::-1], interpolation=cv2.INTER_CUBIC), 0, 1)
    colours = cv2.applyColorMap((255 * resized_heatmap).astype(np.uint8), cv2.COLORMAP_VIRIDIS)[..., ::-1]
    return np.asarray(0.55 * colours + 0.45 * crop[..., 1:2], dtype=np.uint8)


def _convert_to_feature_maps(output: Tensor) -> Tensor:
    """Return a tensor of shape (channel, row, column). A transformer's patch tokens follow its class tokens."""
    if output.dim() == 4:
        return output[0]
    grid_size = isqrt(output.shape[1])
    return output[0, -(grid_size**2) :].T.reshape(-1, grid_size, grid_size)


def _find_last_spatial_layer(network: Classifier, image: Tensor) -> nn.Module:
    if isinstance(network.backbone, VisionTransformer):
        # Only the class token of the last block's output reaches the head, so its patch tokens have no gradient.
        return network.backbone.blocks[-1].get_submodule("norm1")
    spatial_layers = []

    def record_layer(layer: nn.Module, _inputs: object, output: object) -> None:
        if isinstance(output, Tensor) and output.dim() == 4 and output.shape[2] == output.shape[3] > 1:
            spatial_layers.append(layer)

    hooks = [layer.register_forward_hook(record_layer) for layer in network.backbone.modules()]
    with torch.no_grad():
        network(image)
    for hook in hooks:
        hook.remove()
    return spatial_layers[-1]
