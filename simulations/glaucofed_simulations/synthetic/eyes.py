"""Synthetic fundus images with a retina, macula, disc, cup and vessels. Glaucoma has a larger cup-to-disc ratio."""

from dataclasses import dataclass

import cv2
import numpy as np
from numpy.random import Generator
from numpy.typing import NDArray

from glaucofed_client.imaging.geometry import Window
from glaucofed_client.imaging.pixels import Pixels

IMAGE_SIZE = 384
_CENTRE = IMAGE_SIZE / 2
_PIXEL_X, _PIXEL_Y = np.meshgrid(*2 * [np.arange(IMAGE_SIZE, dtype=np.float32) + 0.5])

_FloatImage = NDArray[np.floating]


@dataclass(frozen=True, kw_only=True)
class Camera:
    """The imaging properties of a synthetic site.

    Args:
        tint: The gains of the red, green and blue channels.
        gamma: The exponent applied to intensities.
        blur: The standard deviation of the Gaussian blur, in pixels.
        noise_std: The standard deviation of the pixel noise, for intensities from 0 to 1.
        disc_fraction: The disc's diameter divided by the image's width.
        crops_to_disc: Whether the image is a square around the disc instead of the full field of view.
    """

    tint: tuple[float, float, float] = (1, 1, 1)
    gamma: float = 1
    blur: float = 0.7
    noise_std: float = 0.006
    disc_fraction: float = 0.16
    crops_to_disc: bool = False


@dataclass(frozen=True)
class Eye:
    """An image, with the centre and the diameter of its disc in pixels."""

    pixels: Pixels
    x: float
    y: float
    diameter: float
    cup_to_disc_ratio: float | None = None
    """The ratio of the widths, if the image was generated."""


def draw_eye(rng: Generator, camera: Camera, *, glaucoma: bool) -> Eye:
    """Generate one image.

    Args:
        rng: The only source of randomness.
        camera: The imaging properties.
        glaucoma: Selects the mean cup-to-disc ratio: 0.64 if true, and otherwise 0.38.
    """
    radius = IMAGE_SIZE * camera.disc_fraction * rng.uniform(0.9, 1.1) / 2
    nasal_sign = int(rng.choice([-1, 1]))
    x, y = IMAGE_SIZE * (0.5 + nasal_sign * rng.uniform(0.05, 0.22)), IMAGE_SIZE * rng.uniform(0.44, 0.56)
    cup_to_disc_ratio = float(np.clip(rng.normal(0.64 if glaucoma else 0.38, 0.08), 0.15, 0.9))

    texture = cv2.resize(rng.normal(1, 0.025, (64, 64)), (IMAGE_SIZE, IMAGE_SIZE), interpolation=cv2.INTER_CUBIC)
    illumination = 1 - 0.4 * _compute_distances(_CENTRE, _CENTRE, _CENTRE) ** 2
    illumination += 0.25 * np.exp(-(_compute_distances(x, y, 2 * radius) ** 2))
    illumination -= 0.25 * np.exp(-(_compute_distances(x - nasal_sign * 5 * radius, y, 1.3 * radius) ** 2))  # macula
    canvas: _FloatImage = (illumination * texture).astype(np.float32)[..., None] * np.array(
        [0.62, 0.3, 0.15], np.float32
    )
    disc_opacity = 3.5 * texture * (1.14 - _compute_distances(x, y, radius, vertical_scale=1.06))
    _blend_colour(canvas, disc_opacity, (0.95, 0.54, 0.28))
    cup_x, cup_y = np.array([x, y]) + rng.normal(0, 0.04 * radius, 2)
    cup_opacity = 1.6 * (1.3 - _compute_distances(cup_x, cup_y, cup_to_disc_ratio * radius, vertical_scale=1.1))
    _blend_colour(canvas, cup_opacity, (1, 0.76, 0.48))
    vessels = _draw_vessels(rng, x + nasal_sign * 0.25 * radius, y, radius, nasal_sign)
    canvas *= 1 - vessels[..., None] * np.array([0.2, 0.5, 0.4], np.float32)

    exposed_image = (canvas * np.array(camera.tint, np.float32) * rng.uniform(0.8, 1.05)) ** camera.gamma
    noise = camera.noise_std * rng.standard_normal(canvas.shape, np.float32)
    noisy_image = cv2.GaussianBlur(exposed_image, (0, 0), camera.blur) + noise
    field_mask = _compute_distances(_CENTRE, _CENTRE, 0.49 * IMAGE_SIZE)[..., None] < 1
    pixels = np.clip(255 * noisy_image * field_mask, 0, 255).astype(np.uint8)
    if not camera.crops_to_disc:
        return Eye(pixels, x, y, 2 * radius, cup_to_disc_ratio)
    crop_size = round(radius * rng.uniform(3.8, 4.6))
    crop = Window(x, y, crop_size).extract_pixels(pixels, crop_size)
    return Eye(crop, crop_size / 2, crop_size / 2, 2 * radius, cup_to_disc_ratio)


def _compute_distances(x: float, y: float, radius: float, vertical_scale: float = 1) -> _FloatImage:
    """Return each pixel's distance from (x, y), scaled to 1 on an ellipse with the horizontal semi-axis `radius`."""
    squared_distances = (_PIXEL_X - float(x)) ** 2 + ((_PIXEL_Y - float(y)) / vertical_scale) ** 2
    return np.asarray(np.sqrt(squared_distances) / float(radius))


def _blend_colour(canvas: _FloatImage, opacity: _FloatImage, colour: tuple[float, float, float]) -> None:
    canvas += np.clip(opacity, 0, 1)[..., None] * (np.array(colour, dtype=np.float32) - canvas)


def _draw_vessels(rng: Generator, x: float, y: float, radius: float, nasal_sign: int) -> _FloatImage:
    """Return the opacity of the upper and lower arcades, which curve around the macula, and of the nasal vessels."""
    layer = np.zeros((IMAGE_SIZE, IMAGE_SIZE), np.uint8)
    pending_branches = [
        (
            np.array([x, y]) + rng.normal(0, 0.12 * radius, 2),
            vertical_sign * (np.pi / 2 + nasal_sign * angle_offset),
            vertical_sign * nasal_sign * curvature,
            width,
        )
        for vertical_sign in (-1, 1)
        for angle_offset, curvature, width in ((0, 0.06, 0.17), (0.3, 0.07, 0.12), (-0.4, 0, 0.12), (-1, 0, 0.09))
    ]
    while pending_branches:
        start, angle, curvature, width = pending_branches.pop()
        angle += rng.normal(0, 0.25)
        while width > 0.035:
            angle += curvature + rng.normal(0, 0.13)
            end = start + 0.3 * radius * np.array([np.cos(angle), np.sin(angle)])
            # OpenCV takes fixed-point coordinates, here with four fractional bits.
            fixed_start, fixed_end = np.rint(16 * np.array([start, end])).astype(int).tolist()
            intensity, thickness = min(255, int(2600 * width)), max(1, round(width * radius))
            cv2.line(layer, fixed_start, fixed_end, intensity, thickness, cv2.LINE_AA, 4)
            if rng.random() < 0.1:
                pending_branches.append((end, angle + rng.choice([-0.7, 0.7]), 0, 0.65 * width))
            start, width = end, 0.96 * width
    return layer.astype(np.float32) / 255
