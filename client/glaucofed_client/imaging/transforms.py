"""Convert batches of crops to network inputs, on the device."""

import torch
from torch import Tensor

from glaucofed_client.imaging.pixels import Pixels


def convert_to_tensor(crops: Pixels | Tensor, device: torch.device) -> Tensor:
    """Return float32 values from 0 to 1, with shape (image_count, 3, height, width).

    Args:
        crops: 8-bit values with shape (image_count, height, width, 3).
        device: The device of the result.
    """
    return torch.as_tensor(crops, device=device).permute(0, 3, 1, 2).float() / 255


def normalize_images(images: Tensor) -> Tensor:
    """Standardize each channel of each image, because a camera's colour balance can correlate with the label.

    Args:
        images: Values from 0 to 1, with shape (image_count, 3, height, width).

    Returns:
        A tensor of the same shape, in the channels-last memory format.
    """
    planes = images.contiguous()
    centred = planes - planes.mean((2, 3), keepdim=True)
    std = (centred.square().sum((2, 3), keepdim=True) / (planes.shape[2] * planes.shape[3] - 1)).sqrt()
    return (centred / (std + 0.005)).contiguous(memory_format=torch.channels_last)
