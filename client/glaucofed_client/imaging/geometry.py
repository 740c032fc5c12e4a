"""Square windows on an image, and the detection of its foreground and its black border."""

from dataclasses import dataclass
from itertools import pairwise
from typing import NamedTuple

import cv2
import numpy as np

from glaucofed_client.imaging.pixels import Pixels, compute_brightness, compute_foreground_mask

_MIN_BANDED_DOWNSCALE_RATIO = 4
_FOREGROUND_THRESHOLD = 0.12
_BORDER_SAMPLE_COUNT = 96  # along the longer side
_BORDER_THRESHOLD = 0.08  # fraction of the maximum brightness
_MIN_RECTANGLE_FILL_FRACTION = 0.98
_MAX_RECTANGLE_AREA_FRACTION = 0.9


@dataclass(frozen=True)
class Window:
    """A square with its centre at (`x`, `y`), in pixels. It may extend past the image's edges."""

    x: float
    y: float
    side_length: float

    def extract_pixels(self, pixels: Pixels, size: int, *, mirror: bool = False) -> Pixels:
        """Return the window's content, resized to `size` by `size` pixels.

        Args:
            pixels: The image.
            size: The side length of the result.
            mirror: Whether to pad the area outside the image by reflection. The default is black.
        """
        height, width = pixels.shape[:2]
        side_length = max(2, round(self.side_length))
        left = int(np.clip(round(self.x - side_length / 2), 1 - side_length, width - 1))
        top = int(np.clip(round(self.y - side_length / 2), 1 - side_length, height - 1))
        intersection = pixels[max(top, 0) : top + side_length, max(left, 0) : left + side_length]
        # Scaling before padding keeps memory bounded for an image with an extreme aspect ratio.
        scale = size / side_length
        x0, y0 = (min(round(max(-edge, 0) * scale), size - 1) for edge in (left, top))
        x1 = max(round(min(side_length, width - left) * scale), x0 + 1)
        y1 = max(round(min(side_length, height - top) * scale), y0 + 1)
        scaled = (
            _downscale_by_area(intersection, x1 - x0, y1 - y0)
            if scale < 1
            else cv2.resize(intersection, (x1 - x0, y1 - y0), interpolation=cv2.INTER_CUBIC)
        )
        border_type = cv2.BORDER_REFLECT if mirror else cv2.BORDER_CONSTANT
        return np.asarray(cv2.copyMakeBorder(scaled, y0, size - y1, x0, size - x1, border_type), dtype=np.uint8)

    def shift_inside(self, pixels: Pixels, max_shift: float) -> "Window":
        """Return the window translated so that less of it lies outside the image.

        Args:
            pixels: The image.
            max_shift: The limit on the translation along each axis, as a fraction of `side_length`.
        """
        radius, max_offset = self.side_length / 2, max_shift * self.side_length

        def shift_centre(centre: float, image_length: int) -> float:
            offset = max(radius - centre, 0) - max(centre + radius - image_length, 0)
            return centre + float(np.clip(offset, -max_offset, max_offset))

        return Window(shift_centre(self.x, pixels.shape[1]), shift_centre(self.y, pixels.shape[0]), self.side_length)

    def compute_outside_fraction(self, pixels: Pixels) -> float:
        """Return the fraction of the window's area that lies outside the image `pixels`, to three decimals.

        Args:
            pixels: 8-bit RGB with shape (height, width, 3).
        """
        height, width = pixels.shape[:2]
        radius = self.side_length / 2
        overlap_width = max(0.0, min(self.x + radius, width) - max(self.x - radius, 0))
        overlap_height = max(0.0, min(self.y + radius, height) - max(self.y - radius, 0))
        return abs(round(1 - overlap_width * overlap_height / self.side_length**2, 3))


class ImageRegion(NamedTuple):
    """A rectangle of an image, with the offset of its top left corner in that image."""

    pixels: Pixels
    left: int = 0
    top: int = 0


def find_foreground_window(pixels: Pixels) -> Window:
    """Return the smallest square that contains the illuminated field of the image `pixels`.

    Args:
        pixels: 8-bit RGB with shape (height, width, 3).
    """
    stride = max(1, max(pixels.shape[:2]) // 256)
    foreground = compute_foreground_mask(pixels[::stride, ::stride], _FOREGROUND_THRESHOLD)
    profiles = foreground.mean(axis=0), foreground.mean(axis=1)
    columns, rows = (np.flatnonzero(profile >= 0.1 * profile.max()) for profile in profiles)
    left, right = int(columns[0]) * stride, int(columns[-1] + 1) * stride
    top, bottom = int(rows[0]) * stride, int(rows[-1] + 1) * stride
    return Window((left + right) / 2, (top + bottom) / 2, max(right - left, bottom - top))


def remove_border(pixels: Pixels) -> ImageRegion:
    """Remove the black border that a slide or an export added around the already cropped image `pixels`.

    Only a rectangular foreground is extracted. The black background around a circular field is part of the image.

    Args:
        pixels: 8-bit RGB with shape (height, width, 3).
    """
    stride = max(1, max(pixels.shape[:2]) // _BORDER_SAMPLE_COUNT)
    brightness = compute_brightness(pixels[::stride, ::stride])
    black_level = _BORDER_THRESHOLD * brightness.max()
    rows, columns = np.nonzero(brightness > black_level)
    if not len(rows):
        return ImageRegion(pixels)
    area = (np.ptp(rows) + 1) * (np.ptp(columns) + 1)
    if len(rows) < _MIN_RECTANGLE_FILL_FRACTION * area or area > _MAX_RECTANGLE_AREA_FRACTION * brightness.size:
        return ImageRegion(pixels)
    row_masks = compute_brightness(pixels[np.unique(rows) * stride]) > black_level
    column_masks = compute_brightness(pixels[:, np.unique(columns) * stride]) > black_level
    left, right = np.flatnonzero(row_masks.mean(axis=0) > 0.5)[[0, -1]].tolist()
    top, bottom = np.flatnonzero(column_masks.mean(axis=1) > 0.5)[[0, -1]].tolist()
    return ImageRegion(pixels[top : bottom + 1, left : right + 1], left, top)


def _downscale_by_area(pixels: Pixels, width: int, height: int) -> Pixels:
    """For a large ratio, summing bands of rows first gives the result of `cv2.INTER_AREA` several times faster."""
    ratio = len(pixels) / height
    if ratio < _MIN_BANDED_DOWNSCALE_RATIO:
        return np.asarray(cv2.resize(pixels, (width, height), interpolation=cv2.INTER_AREA))
    edges = np.linspace(0, len(pixels), height + 1)
    starts, sum_dtype = edges.astype(int), np.min_scalar_type(255 * (int(ratio) + 1))
    bands = np.empty((height, *pixels.shape[1:]), np.float32)
    for band, (start, end) in zip(bands, pairwise(starts), strict=True):
        band[:] = np.add.reduce(pixels[start:end], dtype=sum_dtype)
    # A row on the edge between two bands is divided between them.
    partial_rows = pixels[starts[1:-1]] * (edges - starts)[1:-1, None, None].astype(np.float32)
    bands[:-1] += partial_rows
    bands[1:] -= partial_rows
    band_sums = cv2.resize(bands, (width, height), interpolation=cv2.INTER_AREA)
    return np.asarray(cv2.convertScaleAbs(band_sums, alpha=1 / ratio), dtype=np.uint8)
