"""Segmentation of the optic disc and cup in crops, and the vertical cup-to-disc ratio."""

from functools import lru_cache
from pathlib import Path

import torch
from safetensors import SafetensorError
from safetensors.torch import load_file
from torch import Tensor, nn
from torch.nn import functional

from glaucofed_client.compute.device import Device
from glaucofed_client.discs.segmenter_network import INPUT_DIAMETERS, INPUT_SIZE, restore_network
from glaucofed_client.imaging.transforms import convert_to_tensor, normalize_images
from glaucofed_common.core.errors import GlaucofedError

# Every model file with a nonzero `cdr_weight` is calibrated for these weights, so the file must never change.
WEIGHTS_PATH = Path(__file__).with_name("segmenter.safetensors")
NEUTRAL_RATIO = 0.5
"""The ratio that adds nothing to a score. A crop without a segmented disc has this ratio."""
MIN_DISC_HEIGHT = 0.3
"""The fraction of the segmenter's input below which a region is not taken for the disc."""

# Sharpens the probabilities, so that a faint halo adds nothing to a height while edges stay subpixel.
_EDGE_GAIN = 3


class Segmenter(nn.Module):
    """Maps crops to logits of the disc and the cup. The result is the same for a crop and its mirror image.

    Args:
        weights_path: A file that `train_segmenter` wrote.

    Raises:
        GlaucofedError: If `weights_path` is not such a file.
    """

    def __init__(self, weights_path: Path = WEIGHTS_PATH) -> None:
        super().__init__()
        try:
            self.network = restore_network(load_file(weights_path))
        except (OSError, RuntimeError, SafetensorError) as error:
            raise GlaucofedError(f"{weights_path} is not a weights file that train-segmenter wrote.") from error
        self.eval()

    def forward(self, crops: Tensor, crop_diameters: float) -> Tensor:
        """Return float32 logits over the central `INPUT_DIAMETERS`, as image, (disc, cup), row, column.

        Args:
            crops: uint8 values on the segmenter's device, as image, row, column, channel.
            crop_diameters: The side length of `crops`, in disc diameters.
        """
        images, size = convert_to_tensor(crops, crops.device), crops.shape[1]
        if (margin := round(size * (1 - INPUT_DIAMETERS / crop_diameters) / 2)) > 0:
            images = images[..., margin:-margin, margin:-margin]
        elif margin < 0:
            images = functional.pad(images, 4 * [-margin], mode="reflect")
        images = normalize_images(functional.interpolate(images, INPUT_SIZE, mode="bilinear", antialias=True))
        with Device(crops.device, torch.float32).configure_kernels():
            logits: Tensor = (self.network(images) + self.network(images.flip(3)).flip(3)) / 2
        return logits


@lru_cache(maxsize=1)
def get_shared_segmenter(device: torch.device) -> Segmenter:
    """Return the process's one copy of the shipped segmenter.

    Args:
        device: The device to hold it.
    """
    return Segmenter().to(device)


def compute_vertical_ratio(logits: Tensor) -> Tensor:
    """Return the height of the cup over that of the disc for each image, with no host synchronization.

    Args:
        logits: A result of `Segmenter`.
    """
    disc, cup = logits.unbind(1)
    disc_height, cup_height = ((_EDGE_GAIN * part.amax(2)).sigmoid().mean(1) for part in (disc, cup.minimum(disc)))
    return torch.where(disc_height < MIN_DISC_HEIGHT, NEUTRAL_RATIO, cup_height / disc_height)
