"""The network that outlines the optic disc and cup, and its 8-bit weights file."""

from collections.abc import Mapping

import torch
from timm.models.vision_transformer import VisionTransformer
from torch import Tensor, nn
from torch.nn import functional

INPUT_SIZE = 126
INPUT_DIAMETERS = 1.4
"""The side length of the network's input, in disc diameters."""

_PATCH_SIZE = 14
_WIDTH = 384
_DEPTH = 5
_MAP_CHANNELS = 8
_SCALE_SUFFIX = ".scale"


class SegmentationNetwork(nn.Module):
    """The first blocks of DINOv2-small, and a decoder that refines their output with the image's own edges.

    Args:
        cup_count: The number of cup outputs, which follow the disc's. Training has one for each source.
    """

    def __init__(self, cup_count: int = 1) -> None:
        super().__init__()
        self.encoder = VisionTransformer(
            INPUT_SIZE,
            _PATCH_SIZE,
            num_classes=0,
            embed_dim=_WIDTH,
            depth=_DEPTH,
            num_heads=6,
            init_values=1e-5,
            weight_init="skip",
        )
        self.context = nn.Sequential(
            nn.Conv2d(_WIDTH, 96, 3, padding=1, padding_mode="replicate"),
            nn.GELU(),
            nn.Conv2d(96, _MAP_CHANNELS * (_PATCH_SIZE // 2) ** 2, 1),
            nn.PixelShuffle(_PATCH_SIZE // 2),
        )
        self.detail = nn.Conv2d(3, _MAP_CHANNELS, 4, stride=2, padding=1)
        self.coarse_head = nn.Conv2d(96, 1 + cup_count, 1)
        self.fine_head = nn.Sequential(
            nn.GELU(),
            nn.Conv2d(2 * _MAP_CHANNELS, 16, 3, padding=1),
            nn.GELU(),
            nn.Conv2d(16, 1 + cup_count, 3, padding=1),
        )

    def forward(self, images: Tensor) -> Tensor:
        """Map normalized images of `INPUT_SIZE` to logits of half that size: image, (disc, cup), row, column."""
        tokens = self.encoder.forward_features(images)[:, 1:]
        hidden = self.context[:2](tokens.transpose(1, 2).unflatten(2, 2 * [INPUT_SIZE // _PATCH_SIZE]))
        fine = self.fine_head(torch.cat([self.context[2:](hidden), self.detail(images)], 1))
        coarse = functional.interpolate(self.coarse_head(hidden).float(), fine.shape[2:], mode="bicubic")
        # The gain lets the heads reach confident logits in a few hundred steps.
        logits: Tensor = 4 * (coarse + fine)
        return logits

    def average_cup_outputs(self) -> None:
        """Replace the cup outputs by one, whose logits are their mean."""
        for layer in (self.coarse_head, self.fine_head[-1]):
            for name, parameter in list(layer.named_parameters()):
                setattr(layer, name, nn.Parameter(torch.stack([parameter[0], parameter[1:].mean(0)]).detach()))


def quantize_weights(network: SegmentationNetwork) -> dict[str, Tensor]:
    """Return the tensors to store: each weight matrix as int8, with one scale for each output channel.

    Args:
        network: A network on any device.
    """
    tensors = {name: tensor.cpu().contiguous() for name, tensor in network.state_dict().items()}
    for name, tensor in list(tensors.items()):
        if name.endswith(".weight") and tensor.dim() > 1:
            scale = tensor.abs().amax(list(range(1, tensor.dim())), keepdim=True).clamp(min=1e-12) / 127
            tensors |= {name: (tensor / scale).round().to(torch.int8), name + _SCALE_SUFFIX: scale}
    return tensors


def restore_network(tensors: Mapping[str, Tensor]) -> SegmentationNetwork:
    """Return the frozen network that `quantize_weights` stored.

    Args:
        tensors: A result of `quantize_weights`.

    Raises:
        RuntimeError: If `tensors` are those of another network.
    """
    with torch.device("meta"):
        network = SegmentationNetwork()
    state = {
        name: tensor * tensors.get(name + _SCALE_SUFFIX, 1.0)
        for name, tensor in tensors.items()
        if not name.endswith(_SCALE_SUFFIX)
    }
    network.load_state_dict(state, assign=True)
    return network.eval().requires_grad_(False)
