"""Data augmentation. Parameters are sampled on the CPU and applied to whole batches on the device."""

import math

import torch
from torch import Tensor
from torch.nn import functional

from glaucofed_common.settings.study import AugmentationSettings

# Columns of a parameter row: affine matrix, stretch flag, flip flag, gamma, gain, blur weight, channel matrix.
_COLUMN_COUNTS = (6, 1, 1, 3, 3, 1, 9)
PARAMETER_COUNT = sum(_COLUMN_COUNTS)


def sample_augmentation(image_count: int, settings: AugmentationSettings) -> Tensor:
    """Sample parameters from torch's CPU generator, so that a seed gives the same ones on every device.

    Args:
        image_count: The number of images in the batch.
        settings: The enabled transforms and their ranges. A disabled transform consumes no random numbers.

    Returns:
        One row of `PARAMETER_COUNT` values for each image.
    """
    parameters = torch.zeros(image_count, PARAMETER_COUNT)
    affine, stretch, flip, gamma, gain, blur, mixing = parameters.split(_COLUMN_COUNTS, 1)
    affine[:] = _sample_affine_matrices(image_count, settings)
    if settings.luminance_stretch:
        stretch[:] = torch.rand(image_count, 1) < 0.5
    if settings.vertical_flip:
        flip[:] = torch.rand(image_count, 1) < 0.5
    if settings.tone:
        gamma[:] = (_sample_uniform(0.4, image_count, 1) + _sample_uniform(0.2, image_count, 3)).exp()
        gain[:] = _sample_uniform(0.2, image_count, 3).exp()
    if settings.sharpness:
        blur[:] = 0.25 + _sample_uniform(0.75, image_count, 1)
    if settings.channel_mixing:
        mixing[:] = _sample_channel_matrices(image_count).flatten(1)
    return parameters


def apply_augmentation(images: Tensor, parameters: Tensor, settings: AugmentationSettings) -> Tensor:
    """Transform a batch with fixed shapes and no host synchronization.

    Args:
        images: Values from 0 to 1, with shape (image_count, 3, height, width).
        parameters: The result of `sample_augmentation`, on the device of `images`.
        settings: The settings with which `parameters` were sampled.
    """
    return transform_colours(transform_geometry(images, parameters, settings), parameters, settings)


def transform_geometry(images: Tensor, parameters: Tensor, settings: AugmentationSettings) -> Tensor:
    """Apply the geometric part of `apply_augmentation`. Segmentation masks take only this part.

    Args:
        images: As for `apply_augmentation`.
        parameters: The random draws of each image.
        settings: The study's augmentation settings.
    """
    affine, _, flip, *_ = parameters.split(_COLUMN_COUNTS, 1)
    grid = functional.affine_grid(affine.reshape(-1, 2, 3), list(images.shape), align_corners=False)
    images = functional.grid_sample(images, grid, padding_mode="reflection", align_corners=False)
    return torch.where(flip[..., None, None] > 0, images.flip(2), images) if settings.vertical_flip else images


def transform_colours(images: Tensor, parameters: Tensor, settings: AugmentationSettings) -> Tensor:
    """Apply the photometric part of `apply_augmentation`.

    Args:
        images: As for `apply_augmentation`.
        parameters: The random draws of each image.
        settings: The study's augmentation settings.
    """
    _, stretch, _, gamma, gain, blur, mixing = parameters[..., None, None].split(_COLUMN_COUNTS, 1)
    if settings.luminance_stretch:
        images = torch.where(stretch > 0, ((255 * images - 100) / 90).clamp(0, 1), images)
    if settings.tone:
        images = (gain * (gamma * images.clamp(min=1e-3).log()).exp()).clamp(max=1)
    if settings.sharpness:
        # Resolution differs between the classes of some datasets, so it must not be informative in training.
        downsampled = functional.avg_pool2d(images, 3, stride=2, padding=1, count_include_pad=False)
        images = torch.lerp(images, functional.interpolate(downsampled, images.shape[2:], mode="bilinear"), blur)
    if settings.channel_mixing:
        # Normalization removes a camera's tint, but not the spectral response of its channels.
        images = (mixing.reshape(-1, 3, 3).contiguous() @ images.flatten(2)).view(images.shape)
    return images


def _sample_uniform(max_magnitude: float, *shape: int) -> Tensor:
    return max_magnitude * (2 * torch.rand(shape) - 1)


def _sample_affine_matrices(image_count: int, settings: AugmentationSettings) -> Tensor:
    angle = _sample_uniform(math.radians(settings.rotation), image_count)
    zoom = (_sample_uniform(settings.zoom, image_count) - 0.03).exp()
    mirror = torch.where(torch.rand(image_count) < 0.5, -1, 1)
    cosine, sine = zoom * angle.cos(), zoom * angle.sin()
    shift_x, shift_y = (_sample_uniform(2 * settings.shift, image_count) for _ in range(2))
    return torch.stack([mirror * cosine, -sine, shift_x, mirror * sine, cosine, shift_y], 1)


def _sample_channel_matrices(image_count: int) -> Tensor:
    strength = 1.5 * torch.rand(image_count, 1, 1) * (torch.rand(image_count, 1, 1) < 0.7)
    matrices = torch.eye(3) + strength * torch.rand(image_count, 3, 3)
    return matrices / matrices.sum(2, keepdim=True)
