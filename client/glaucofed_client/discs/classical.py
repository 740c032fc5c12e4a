"""The localizers without weights: the Hough circle transform and frequency-tuned saliency."""

from collections.abc import Iterator

import cv2
import numpy as np

from glaucofed_client.discs.disc import Disc
from glaucofed_client.imaging.errors import ImageRejectedError, ImageRejection
from glaucofed_client.imaging.geometry import find_foreground_window
from glaucofed_client.imaging.pixels import Pixels, compute_foreground_mask

_THUMBNAIL_SIZE = 192
_ROWS, _COLUMNS = np.indices((_THUMBNAIL_SIZE, _THUMBNAIL_SIZE))
_FOREGROUND_THRESHOLD = 0.12
# An image that was already cropped around the disc has foreground in its corners.
_MIN_CROP_FOREGROUND_FRACTION = 0.88
_DISC_FRACTION_OF_FIELD = 0.15
_DISC_FRACTION_OF_CROP = 0.52
_MAX_CIRCLES = 30


class HoughLocalizer:
    """Selects the Hough circle with the highest contrast to its surroundings.

    The confidence is that contrast, not a probability.
    """

    def locate_disc(self, pixels: Pixels) -> Disc:
        """Implement `Localizer.locate_disc`."""
        thumbnail = _FieldThumbnail(pixels)
        expected_radius = thumbnail.expected_diameter / 2
        grey = cv2.cvtColor(thumbnail.remove_vessels(), cv2.COLOR_RGB2GRAY)
        blurred = cv2.GaussianBlur(grey, (0, 0), 0.08 * expected_radius)
        intensity = cv2.normalize(blurred, blurred, 0, 255, cv2.NORM_MINMAX)
        circles = cv2.HoughCircles(
            intensity,
            cv2.HOUGH_GRADIENT,
            dp=1.5,
            minDist=0.5 * expected_radius,
            param1=30,
            param2=10,
            minRadius=round(0.6 * expected_radius),
            maxRadius=round(1.5 * expected_radius),
        )
        if circles is None:
            raise ImageRejectedError(ImageRejection.NO_DISC)

        def score_circle(x: float, y: float, radius: float) -> Disc:
            distance = np.hypot(_COLUMNS - x, _ROWS - y) / radius
            contrast = intensity[distance < 1].mean() - intensity[(distance >= 1) & (distance < 1.6)].mean()
            return thumbnail.create_disc(x, y, 2 * radius, max(0, contrast / 255))

        candidates = (score_circle(*circle) for circle in circles.reshape(-1, 3)[:_MAX_CIRCLES])
        return max(candidates, key=lambda disc: disc.confidence)


class SaliencyLocalizer:
    """Selects the most salient bright region."""

    def locate_disc(self, pixels: Pixels) -> Disc:
        """Implement `Localizer.locate_disc`."""
        for region in find_salient_regions(pixels, 1):
            return region
        raise ImageRejectedError(ImageRejection.NO_DISC)


def find_salient_regions(pixels: Pixels, max_count: int) -> Iterator[Disc]:
    """Yield bright regions in descending order of saliency: the distance in Lab space from the image's mean colour.

    A region's confidence is its scaled saliency, not a probability.

    Args:
        pixels: The upright image.
        max_count: The limit on the number of regions.
    """
    thumbnail = _FieldThumbnail(pixels)
    expected_diameter = thumbnail.expected_diameter
    lab = cv2.cvtColor(thumbnail.remove_vessels() / np.float32(255), cv2.COLOR_RGB2Lab)
    deviation = np.subtract(cv2.GaussianBlur(lab, (5, 5), 0), lab.mean(axis=(0, 1)))
    saliency = np.linalg.norm(deviation, axis=2) * (deviation[..., 0] > 0) * thumbnail.foreground
    smoothed = cv2.GaussianBlur(saliency, (0, 0), 0.2 * expected_diameter)
    for _ in range(max_count):
        y, x = np.unravel_index(smoothed.argmax(), smoothed.shape)
        if (peak_value := float(smoothed[y, x])) < 1:
            return
        neighbourhood = np.hypot(_COLUMNS - x, _ROWS - y) < 0.75 * expected_diameter
        area = np.count_nonzero(neighbourhood & (saliency > 0.6 * peak_value))
        diameter = float(np.clip(2 * np.sqrt(area / np.pi), 0.7 * expected_diameter, 1.4 * expected_diameter))
        yield thumbnail.create_disc(float(x), float(y), diameter, min(1, peak_value / 50))
        smoothed[neighbourhood] = 0


class _FieldThumbnail:
    """The illuminated field at `_THUMBNAIL_SIZE` pixels, and the disc diameter to expect at that scale."""

    def __init__(self, image: Pixels) -> None:
        self._window = find_foreground_window(image)
        self._pixels = self._window.extract_pixels(image, _THUMBNAIL_SIZE)
        mask = compute_foreground_mask(self._pixels, _FOREGROUND_THRESHOLD, inclusive=True)
        self.foreground = cv2.erode(mask.astype(np.uint8), np.ones((5, 5), np.uint8)) > 0
        if self.foreground.any():
            # Filling the background with the mean colour removes the field's edge as a feature.
            self._pixels[~self.foreground] = self._pixels[self.foreground].mean(axis=0)
        is_cropped = mask.mean() > _MIN_CROP_FOREGROUND_FRACTION
        self.expected_diameter = (_DISC_FRACTION_OF_CROP if is_cropped else _DISC_FRACTION_OF_FIELD) * _THUMBNAIL_SIZE

    def remove_vessels(self) -> Pixels:
        kernel_size = 2 * round(0.12 * self.expected_diameter) + 1
        kernel = cv2.getStructuringElement(cv2.MORPH_ELLIPSE, (kernel_size, kernel_size))
        return np.asarray(cv2.morphologyEx(self._pixels, cv2.MORPH_CLOSE, kernel), dtype=np.uint8)

    def create_disc(self, x: float, y: float, diameter: float, confidence: float) -> Disc:
        """Convert a circle from the thumbnail's coordinates to the image's."""
        scale = self._window.side_length / _THUMBNAIL_SIZE
        x = (x + 0.5 - _THUMBNAIL_SIZE / 2) * scale + self._window.x
        y = (y + 0.5 - _THUMBNAIL_SIZE / 2) * scale + self._window.y
        return Disc(float(x), float(y), float(diameter * scale), float(confidence))
