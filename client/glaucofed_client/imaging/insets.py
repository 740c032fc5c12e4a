"""Find a fundus that fills a small part of its image, as in a phone's picture through a handheld lens."""

from collections.abc import Iterator

import cv2
import numpy as np

from glaucofed_client.imaging.geometry import ImageRegion
from glaucofed_client.imaging.pixels import Pixels

_THUMBNAIL_SIZE = 192
# Redness is (red - green) / (red + green). It is about 0.15 for skin, and from 0.2 to 0.5 for a retina.
_REDNESS_THRESHOLDS = (0.08, 0.2, 0.3)
_MIN_RED_LEVEL = 24
_MIN_AREA_FRACTION, _MAX_AREA_FRACTION = 0.005, 0.4
_MIN_SOLIDITY, _MIN_EXTENT, _MAX_ASPECT = 0.8, 0.6, 2.2
_MAX_INSETS_PER_THRESHOLD = 2


def find_insets(pixels: Pixels) -> Iterator[ImageRegion]:
    """Yield the compact red regions that touch no edge of the image, each on a black background.

    Args:
        pixels: 8-bit RGB with shape (height, width, 3).
    """
    stride = max(1, max(pixels.shape[:2]) // _THUMBNAIL_SIZE)
    thumbnail = cv2.blur(np.ascontiguousarray(pixels[::stride, ::stride]), (3, 3)).astype(np.float32)
    red, green = thumbnail[..., 0], thumbnail[..., 1]
    for threshold in _REDNESS_THRESHOLDS:
        mask = ((red - green > threshold * (red + green)) & (red > _MIN_RED_LEVEL)).astype(np.uint8)
        mask = np.asarray(cv2.morphologyEx(mask, cv2.MORPH_OPEN, np.ones((3, 3), np.uint8)), dtype=np.uint8)
        contours, _ = cv2.findContours(mask, cv2.RETR_LIST, cv2.CHAIN_APPROX_SIMPLE)
        # The outer contour of a region has a negative oriented area, and that of a hole a positive one.
        outlines = [c for c in contours if cv2.contourArea(c, oriented=True) < 0 and _is_compact(c, *mask.shape)]
        for outline in sorted(outlines, key=cv2.contourArea, reverse=True)[:_MAX_INSETS_PER_THRESHOLD]:
            hull = cv2.convexHull(outline) * stride
            left, top, width, height = cv2.boundingRect(hull)
            inside = np.zeros((height, width), np.uint8)
            cv2.fillConvexPoly(inside, np.subtract(hull, (left, top), dtype=np.int32), 1)
            yield ImageRegion(pixels[top : top + height, left : left + width] * inside[..., None], left, top)


def _is_compact(contour: cv2.typing.MatLike, image_height: int, image_width: int) -> bool:
    left, top, width, height = cv2.boundingRect(contour)
    area, hull_area = cv2.contourArea(contour), cv2.contourArea(cv2.convexHull(contour))
    return (
        min(left, top, image_width - left - width, image_height - top - height) > 0
        and _MIN_AREA_FRACTION < hull_area / (image_height * image_width) < _MAX_AREA_FRACTION
        and area > _MIN_SOLIDITY * hull_area
        and hull_area > _MIN_EXTENT * width * height
        and max(width, height) < _MAX_ASPECT * min(width, height)
    )
