"""Training views for `DiscNetwork`. Strong augmentation compensates for the few annotated cameras and eyes."""

from dataclasses import dataclass, replace

import cv2
import numpy as np
from numpy.random import Generator
from numpy.typing import NDArray

from glaucofed_client.discs.annotations import DiscAnnotation
from glaucofed_client.discs.network import VIEW_SIZE
from glaucofed_client.imaging.geometry import Window, find_foreground_window
from glaucofed_client.imaging.pixels import Pixels

FloatImage = NDArray[np.floating]  # shape (VIEW_SIZE, VIEW_SIZE), with or without a channel axis

_PYRAMID_BASE_SIZE = 4 * VIEW_SIZE
_COLUMNS, _ROWS = np.meshgrid(*2 * [(np.arange(VIEW_SIZE, dtype=np.float32) + 0.5) / VIEW_SIZE])
_WHITE = np.ones(3)


@dataclass(frozen=True)
class View:
    """A network input and its target, in fractions of the side length. A centre outside 0 to 1 means no disc."""

    pixels: Pixels
    x: float = -9.0
    y: float = -9.0
    diameter: float = 0.1
    is_outlined: bool = False


class ViewSampler:
    """Holds one annotated image as a pyramid, and samples augmented views of it.

    Args:
        annotation: The image and its disc.

    Raises:
        GlaucofedError: If the image is rejected.
    """

    def __init__(self, annotation: DiscAnnotation) -> None:
        pixels = annotation.read_pixels()
        field = find_foreground_window(pixels)
        self._pyramid = [field.extract_pixels(pixels, _PYRAMID_BASE_SIZE >> level) for level in range(3)]
        self._centre = np.array([annotation.x - field.x, annotation.y - field.y]) / field.side_length + 0.5
        self._diameter = annotation.diameter / field.side_length
        self._is_outlined = annotation.is_outlined

    def sample_view(self, rng: Generator) -> View:
        """Return a view with random geometry, pathology and camera effects, drawn from `rng`.

        Args:
            rng: The source of all random draws.
        """
        view = self._warp_window(self._sample_window(rng), rng)
        image: FloatImage = view.pixels / np.float32(255)
        foreground = (cv2.cvtColor(view.pixels, cv2.COLOR_RGB2GRAY) > 7).astype(np.float32)
        if rng.random() < 0.5:
            image = _apply_myopia_augmentation(image, foreground, view, rng)
        pixels = _apply_camera_augmentation(image, foreground, rng)
        if view.diameter > 0.25 and max(abs(view.x - 0.5), abs(view.y - 0.5)) < 0.3 and rng.random() < 0.5:
            pixels = _mask_outside_crop(pixels, view, rng)
        return replace(view, pixels=pixels)

    def _sample_window(self, rng: Generator) -> Window:
        """Sample the whole field, a close-up of the disc or a region far from it, in fractions of the field."""
        selector = rng.random()
        if selector < 0.42:
            side_length = max(rng.uniform(0.8, 1.2), self._diameter / rng.uniform(0.08, 0.4))
            x, y = 0.5 + rng.uniform(-0.1, 0.1, 2)
        elif selector < 0.82:
            side_length = self._diameter * np.exp(rng.uniform(np.log(1.15), np.log(5)))
            x, y = self._centre + rng.uniform(-0.35, 0.35, 2) * (side_length - 0.8 * self._diameter)
        else:
            side_length = min(self._diameter * rng.uniform(1.5, 6), 0.6)
            x, y = max(rng.uniform(0.25, 0.75, (2, 2)), key=lambda point: float(np.abs(point - self._centre).max()))
        return Window(x, y, side_length)

    def _warp_window(self, window: Window, rng: Generator) -> View:
        """Extract `window` with a random rotation, flip and change of aspect ratio."""
        angle = rng.normal(0, 0.3) if rng.random() < 0.7 else rng.uniform(-np.pi, np.pi)
        stretch = np.exp(rng.normal(0, 0.08))
        rotation = np.array([[np.cos(angle), -np.sin(angle)], [np.sin(angle), np.cos(angle)]])
        linear_map = rotation @ np.diag(rng.choice([-1, 1], 2) * [stretch, 1 / stretch]) / window.side_length
        translation = 0.5 - linear_map @ [window.x, window.y]
        source = self._pyramid[int(np.clip(np.log2(4 * window.side_length) + 0.3, 0, 2))]
        pixel_map = linear_map * VIEW_SIZE / len(source)
        matrix = np.column_stack([pixel_map, translation * VIEW_SIZE + pixel_map @ [0.5, 0.5] - 0.5])
        pixels = np.asarray(cv2.warpAffine(source, matrix, (VIEW_SIZE, VIEW_SIZE)), dtype=np.uint8)
        x, y = linear_map @ self._centre + translation
        return View(pixels, x, y, self._diameter / window.side_length, self._is_outlined)


def generate_non_fundus_view(rng: Generator) -> View:
    """Return a negative example from `rng`: noise with shapes and text, in arbitrary colours or in fundus colours.

    Args:
        rng: The source of all random draws.
    """
    tint = np.array([1, 0.5, 0.25] if rng.random() < 0.4 else [1, 1, 1])
    noise = rng.random((*rng.integers(1, rng.choice([4, 20, 160]), 2), 3)) * tint * 255
    pixels = np.asarray(cv2.resize(noise.astype(np.uint8), (VIEW_SIZE, VIEW_SIZE)), dtype=np.uint8)
    for _ in range(rng.integers(0, rng.choice([3, 14]))):
        colour = rng.integers(0, 256, 3).tolist()
        start, end = rng.integers(0, VIEW_SIZE, (2, 2)).tolist()
        match rng.integers(4):
            case 0:
                cv2.circle(pixels, start, int(rng.integers(4, 60)), colour, -1)
            case 1:
                cv2.rectangle(pixels, start, end, colour, -1)
            case 2:
                cv2.line(pixels, start, end, colour, int(rng.integers(1, 4)))
            case _:
                cv2.putText(pixels, str(rng.random()), start, cv2.FONT_HERSHEY_SIMPLEX, rng.uniform(0.3, 1), colour)
    return View(_apply_camera_augmentation(pixels / np.float32(255), np.ones_like(_ROWS), rng))


def _generate_noise(rng: Generator, grid_size: float) -> FloatImage:
    noise = rng.standard_normal(2 * (int(np.clip(grid_size, 2, VIEW_SIZE)),), dtype=np.float32)
    return np.asarray(cv2.resize(noise, (VIEW_SIZE, VIEW_SIZE), interpolation=cv2.INTER_CUBIC), dtype=np.float32)


def _compute_distances(x: float, y: float, radius: float) -> FloatImage:
    """Return each pixel's distance from (`x`, `y`), in units of `radius`."""
    return np.asarray(np.sqrt((_COLUMNS - float(x)) ** 2 + (_ROWS - float(y)) ** 2) / float(radius))


def _colorize_plane(plane: FloatImage, colour: NDArray[np.float64]) -> FloatImage:
    return np.asarray(cv2.merge([plane * float(value) for value in colour]), dtype=np.float32)


def _apply_myopia_augmentation(image: FloatImage, foreground: FloatImage, view: View, rng: Generator) -> FloatImage:
    """Add peripapillary and scattered atrophy, dark pigment and visible choroidal vessels."""
    radius = view.diameter / 2
    disc_distances = _compute_distances(view.x, view.y, radius)
    retina_mask = np.clip(6 * (disc_distances - 0.9), 0, 1) * foreground
    edge_noise = 0.15 * _generate_noise(rng, 2.5 / radius) + 0.2 * _generate_noise(rng, 0.8 / radius)
    atrophy = np.zeros_like(edge_noise)
    for lesion_index in range(rng.integers(1, 5)):
        is_peripapillary = lesion_index == 0 and rng.random() < 0.75
        x, y = rng.normal([view.x, view.y], 0.8 * radius) if is_peripapillary else rng.random(2)
        lesion_radius = radius * (rng.uniform(1, 3) if is_peripapillary else rng.uniform(0.3, 2.2))
        lesion = rng.uniform(2, 9) * (1 - _compute_distances(x, y, lesion_radius) + edge_noise)
        atrophy = np.maximum(atrophy, np.clip(lesion, 0, 1))
    texture = np.clip(1 + 0.5 * rng.random() ** 2 * _generate_noise(rng, 4 / radius), 0, 2)
    pigment = np.clip(_generate_noise(rng, 2 / radius) - rng.uniform(0.8, 2.5), 0, 0.7) * atrophy
    choroid = np.clip(1 - 3 * np.abs(_generate_noise(rng, rng.uniform(1.5, 4) / radius)), 0, 1) * rng.uniform(0, 0.4)
    atrophy_colour = rng.uniform(0.2, 1.1) * np.array([0.8, rng.uniform(1, 2), rng.uniform(0.8, 2.5)])
    gain = _colorize_plane(atrophy * texture * retina_mask, atrophy_colour)
    gain += _colorize_plane(choroid * retina_mask, np.array([1, 0.6, 0.3]))
    gain -= _colorize_plane(pigment * retina_mask, 1 + atrophy_colour)
    disc_gain = _colorize_plane(1 - rng.uniform(0, 0.4) * np.clip(1.5 - disc_distances, 0, 1), _WHITE)
    return np.asarray(image * np.maximum(1 + gain, 0.1) * disc_gain * rng.uniform(0.6, 1), dtype=np.float32)


def _apply_camera_augmentation(image: FloatImage, foreground: FloatImage, rng: Generator) -> Pixels:
    """Apply uneven illumination, haze, reflections, defocus, sensor noise and a tone curve."""
    image = image * _colorize_plane(np.exp(rng.uniform(0, 0.35) * _generate_noise(rng, rng.uniform(2, 6))), _WHITE)
    if rng.random() < 0.35:
        haze = np.clip(rng.uniform(0.1, 0.5) + 0.2 * _generate_noise(rng, 3), 0, 0.85) * foreground
        haze_colour = rng.uniform(0.3, 0.9) * np.array([1, rng.uniform(0.4, 0.95), rng.uniform(0.2, 0.9)])
        image = image * _colorize_plane(1 - haze, _WHITE) + _colorize_plane(haze, haze_colour)
    if rng.random() < 0.3:
        x, y = rng.random(2)
        glare = np.clip(1.3 - _compute_distances(x, y, rng.uniform(0.02, 0.12)), 0, 1)
        rim = np.clip(8 * (_compute_distances(rng.normal(0.5, 0.05), rng.normal(0.5, 0.05), 0.5) - 0.85), 0, 1)
        reflection = (glare if rng.random() < 0.6 else rim) * foreground
        image += _colorize_plane(reflection, rng.uniform(0.1, 0.6) * rng.uniform(0.7, 1, 3))
    if rng.random() < 0.4:
        image = np.asarray(cv2.GaussianBlur(image, (0, 0), rng.uniform(0.4, 1.6)), dtype=np.float32)
    image += _colorize_plane(_generate_noise(rng, VIEW_SIZE) * foreground, np.full(3, rng.uniform(0, 0.012)))
    gains = np.exp(rng.normal(0, 0.25) + rng.normal(0, 0.15, 3))
    gammas = np.exp(rng.normal(0, 0.2) + rng.normal(0, 0.1, 3))
    tone_curves = gains * np.linspace(0, 1, 256)[:, None] ** gammas
    lookup_table = np.clip(255 * tone_curves, 0, 255).astype(np.uint8)[None]
    return np.asarray(cv2.LUT(np.clip(255 * image, 0, 255).astype(np.uint8), lookup_table), dtype=np.uint8)


def _mask_outside_crop(pixels: Pixels, view: View, rng: Generator) -> Pixels:
    """Simulate a close-up of an already cropped image, which is black beyond the edges of that crop."""
    left, right, top, bottom = view.diameter * (rng.uniform(0.6, 1.3) + rng.uniform(-0.08, 0.08, 4))
    column_mask = (view.x - left < _COLUMNS) & (view.x + right > _COLUMNS)
    row_mask = (view.y - top < _ROWS) & (view.y + bottom > _ROWS)
    return np.asarray(pixels * (column_mask & row_mask)[..., None])
