"""The localizer's network. Each cell of a grid predicts whether it contains the disc, and the disc's geometry."""

from typing import NamedTuple, Self

import torch
from torch import Tensor, nn
from torch.nn.utils.fusion import fuse_conv_bn_eval

VIEW_SIZE = 160  # A view is a window of an image, resized to this side length.
_GRID_SIZE = VIEW_SIZE // 8


class CellPredictions(NamedTuple):
    """The network's output. Lengths are fractions of the view's side length."""

    logits: Tensor  # shape (view_count, cell_count + 1); the last class means that the view has no disc
    centres: Tensor  # shape (view_count, cell_count, 2), as x and y
    log_diameters: Tensor  # shape (view_count, cell_count)


def compute_cell_centres() -> Tensor:
    """Return the x and y of each grid cell in row-major order, as fractions of the view's side length."""
    coordinates = (torch.arange(_GRID_SIZE) + 0.5) / _GRID_SIZE
    return torch.cartesian_prod(coordinates, coordinates).flip(1)


class DiscNetwork(nn.Module):
    """A small encoder-decoder with an output stride of 8. The attribute names are the keys of the weights file."""

    def __init__(self) -> None:
        super().__init__()
        self.detail = nn.Sequential(
            _create_conv_block(3, 16, stride=2),
            _create_conv_block(16, 32, stride=2),
            _create_conv_block(32, 32),
            _create_conv_block(32, 64, stride=2),
            _create_conv_block(64, 64),
        )
        self.shrink = _create_conv_block(64, 96, stride=2)
        self.context = nn.ModuleList(_create_conv_block(96, 96, dilation=dilation) for dilation in (1, 2, 1, 3))
        self.grow = nn.Sequential(nn.Conv2d(96, 64, 1), nn.Upsample(scale_factor=2))
        self.merge = _create_conv_block(64, 64)
        self.head = nn.Conv2d(64, 4, 1)

    def optimize_for_inference(self) -> Self:
        """Fuse each batch norm into its convolution, in place. The network can then be neither trained nor saved."""
        for module in list(self.eval().modules()):
            match list(module.children()):
                case [nn.Conv2d() as convolution, nn.BatchNorm2d() as batch_norm, _]:
                    module.add_module("0", fuse_conv_bn_eval(convolution, batch_norm))
                    module.add_module("1", nn.Identity())
        return self.to(memory_format=torch.channels_last)

    def forward(self, views: Tensor) -> CellPredictions:
        """Predict from `views`: 8-bit RGB with shape (view_count, VIEW_SIZE, VIEW_SIZE, 3).

        Args:
            views: A batch of views.
        """
        detail = self.detail(_standardize_views(views))
        context = self.shrink(detail)
        for block in self.context:
            context = context + block(context)
        merged = self.merge(detail + self.grow(context))
        with torch.autocast(views.device.type, enabled=False):
            cells = self.head(merged.float()).flatten(2).transpose(1, 2)
        return CellPredictions(
            logits=nn.functional.pad(4 * cells[..., 0] - 6, (0, 1)),
            centres=compute_cell_centres().to(cells.device) + 0.1 * cells[..., 1:3],
            log_diameters=cells[..., 3] - 1.4,
        )


def _create_conv_block(in_channels: int, out_channels: int, *, stride: int = 1, dilation: int = 1) -> nn.Sequential:
    convolution = nn.Conv2d(in_channels, out_channels, 3, stride, padding=dilation, dilation=dilation, bias=False)
    return nn.Sequential(convolution, nn.BatchNorm2d(out_channels), nn.ReLU(inplace=True))


def _standardize_views(views: Tensor) -> Tensor:
    """Standardize each channel by its statistics over the foreground, which removes the camera's colour balance."""
    subsampled = views[:, ::4, ::4].float()
    brightness = subsampled.amax(3, keepdim=True)
    foreground = brightness >= 0.1 * brightness.amax((1, 2), keepdim=True)
    area = foreground.sum((1, 2), keepdim=True)
    mean = (subsampled * foreground).sum((1, 2), keepdim=True) / area
    std = (((subsampled - mean) ** 2 * foreground).sum((1, 2), keepdim=True) / area).sqrt()
    # Broadcasting whole rows is vectorized, and several times faster than broadcasting three channels.
    mean_rows, std_rows = (value.expand(-1, -1, views.shape[2], -1).contiguous() for value in (mean, std + 3))
    return views.float().sub_(mean_rows).div_(std_rows).clamp_(-3, 6).permute(0, 3, 1, 2)
