"""Decide whether a disc can be judged, from its size, exposure, vessel contrast and sharpness.

Every measure is taken at a fixed number of pixels per disc diameter, so it does not depend on the camera's resolution
or field. None depends on the size of the cup. `benchmarks/gradability.py` reports the rates of rejection.
"""

from dataclasses import dataclass

import cv2
import numpy as np
from numpy.typing import NDArray

from glaucofed_client.discs.disc import Disc
from glaucofed_client.imaging.errors import ImageRejection
from glaucofed_client.imaging.geometry import Window
from glaucofed_client.imaging.pixels import PixelMask, Pixels, compute_brightness, compute_foreground_mask

_VIEW_SIZE, _VIEW_DIAMETERS = 128, 1.6
# Each pixel's distance from the centre of the view, in disc radii.
_DISTANCES = np.hypot(*(np.indices((_VIEW_SIZE, _VIEW_SIZE)) - (_VIEW_SIZE - 1) / 2)) * 2 * _VIEW_DIAMETERS / _VIEW_SIZE
_DISC_MASK, _INTERIOR_MASK, _SURROUNDINGS_MASK = _DISTANCES < 1, _DISTANCES < 0.8, _DISTANCES < 1.5
_VESSEL_KERNEL = np.ones((13, 13), np.uint8)  # wider than the widest vessel
_BACKGROUND_THRESHOLD = 0.12  # fraction of the disc's brightness
_CLIPPED_LEVEL = 245

_MIN_DIAMETER_PIXELS, _MIN_SIDE_LENGTH_PIXELS = 28, 72
_MIN_BRIGHTNESS = 48
# Many cameras clip red in the disc, and green in a large cup, so neither alone is overexposure.
_MAX_CLIPPED_GREEN_FRACTION, _MAX_CLIPPED_RED_FRACTION = 0.5, 0.985
# The localizer fits its circle into the visible part of a cut disc, so the circle barely crosses the edge.
_MIN_EDGE_DISTANCE = 0.92
_MIN_EDGE_DISTANCE_IN_TIGHT_CROP, _TIGHT_CROP_RADIUS = 0.7, 1.25
_MIN_BRIGHT_EDGE_DISTANCE, _EDGE_NEIGHBOURHOOD_PIXELS = 1.05, 18
_MIN_SHARPNESS, _MIN_ISOTROPY = 0.47, 0.41
_MIN_VESSEL_CONTRAST, _MIN_VESSEL_DEPTH = 0.057, 3.3
# Scattered light is white, so it also raises the ratio of blue to red.
_VEILED_BLUE_RATIO, _MIN_VEILED_VESSEL_CONTRAST = 0.5, 0.1
_MAX_REFLEX_VESSEL_CONTRAST, _MIN_REFLEX_SHARPNESS, _MIN_REFLEX_PALLOR = 0.02, 0.39, 1.2


@dataclass(frozen=True)
class _Texture:
    """Measures of the green channel, in which vessels are darkest.

    Attributes:
        vessel_depth: The 95th percentile of how much darker thin lines are than their background, in 8-bit levels.
        vessel_contrast: The same percentile, as a fraction of the background.
        interior_vessel_contrast: `vessel_contrast` inside the disc only.
        sharpness: The amplitude of fine detail divided by that of detail twice as coarse. Contrast cancels out.
        isotropy: The amplitude of fine detail in its weakest direction divided by that in its strongest. Motion
            lowers it.
        pallor: The level inside the disc divided by the level around it.
    """

    vessel_depth: float
    vessel_contrast: float
    interior_vessel_contrast: float
    sharpness: float
    isotropy: float
    pallor: float


def find_defect(pixels: Pixels, disc: Disc) -> ImageRejection | None:
    """Return the reason that a disc cannot be judged, or None if it can.

    Args:
        pixels: The image without its border.
        disc: The disc, in the coordinates of `pixels`.
    """
    if disc.diameter < _MIN_DIAMETER_PIXELS or min(pixels.shape[:2]) < _MIN_SIDE_LENGTH_PIXELS:
        return ImageRejection.LOW_RESOLUTION
    view = Window(disc.x, disc.y, _VIEW_DIAMETERS * disc.diameter).extract_pixels(pixels, _VIEW_SIZE)
    brightness = compute_brightness(view)
    disc_brightness = np.percentile(brightness[_INTERIOR_MASK], 75)
    if disc_brightness < _MIN_BRIGHTNESS:
        return ImageRejection.UNDEREXPOSED
    foreground = (brightness > _BACKGROUND_THRESHOLD * disc_brightness).astype(np.uint8)
    foreground = np.asarray(cv2.morphologyEx(foreground, cv2.MORPH_CLOSE, _VESSEL_KERNEL), dtype=np.uint8)
    # The erosion keeps the edge of the field out of the filters.
    mask = (cv2.erode(foreground, _VESSEL_KERNEL) > 0) & _SURROUNDINGS_MASK
    if not mask.any() or _is_cut_off(view[..., 1], foreground > 0, mask):
        return ImageRejection.DISC_CUT_OFF
    if (
        np.mean(view[..., 1][_DISC_MASK] >= _CLIPPED_LEVEL) > _MAX_CLIPPED_GREEN_FRACTION
        or np.mean(view[..., 0][mask] >= _CLIPPED_LEVEL) > _MAX_CLIPPED_RED_FRACTION
    ):
        return ImageRejection.OVEREXPOSED
    is_veiled = np.median(view[..., 2][_DISC_MASK]) > _VEILED_BLUE_RATIO * np.median(view[..., 0][_DISC_MASK])
    return _classify_texture(_measure_texture(view[..., 1].astype(np.float32), mask), is_veiled=bool(is_veiled))


def find_image_defect(pixels: Pixels) -> ImageRejection | None:
    """Return the defect of a whole image that explains why no disc is found in it, or None if it has none.

    Args:
        pixels: The upright image.
    """
    if min(pixels.shape[:2]) < _MIN_SIDE_LENGTH_PIXELS:
        return ImageRejection.LOW_RESOLUTION
    stride = max(1, max(pixels.shape[:2]) // _VIEW_SIZE)
    thumbnail = pixels[::stride, ::stride]
    if np.percentile(compute_brightness(thumbnail), 99) < _MIN_BRIGHTNESS:
        return ImageRejection.UNDEREXPOSED
    red, _, blue = np.median(thumbnail[compute_foreground_mask(thumbnail, 0.5)], axis=0)
    return ImageRejection.OVEREXPOSED if red >= _CLIPPED_LEVEL > blue else None


def _is_cut_off(green: NDArray[np.uint8], foreground: PixelMask, mask: PixelMask) -> bool:
    """A cut disc is near the edge on one side only. In a tight crop, it is near the opposite edge too."""
    distances = np.where(foreground, np.inf, _DISTANCES)
    row, column = np.unravel_index(distances.argmin(), distances.shape)
    edge_distance, centre = distances[row, column], (_VIEW_SIZE - 1) / 2
    if not _MIN_EDGE_DISTANCE_IN_TIGHT_CROP <= edge_distance < _MIN_BRIGHT_EDGE_DISTANCE:
        return bool(edge_distance < _MIN_EDGE_DISTANCE_IN_TIGHT_CROP)
    scale = -_TIGHT_CROP_RADIUS / edge_distance
    if not foreground[round(centre + scale * (row - centre)), round(centre + scale * (column - centre))]:
        return False
    rows, columns = np.indices(green.shape)
    edge_levels = green[mask & (np.hypot(rows - row, columns - column) < _EDGE_NEIGHBOURHOOD_PIXELS)]
    # The rim is darker than the interior, so a brighter edge passes through the interior.
    is_edge_bright = edge_levels.size and np.median(edge_levels) > np.percentile(green[_INTERIOR_MASK], 75)
    return bool(edge_distance < _MIN_EDGE_DISTANCE or is_edge_bright)


def _measure_texture(green: NDArray[np.float32], mask: PixelMask) -> _Texture:
    fine, medium, coarse = (np.asarray(cv2.GaussianBlur(green, (0, 0), sigma), np.float32) for sigma in (1, 2, 4))
    depth = np.asarray(cv2.morphologyEx(fine, cv2.MORPH_BLACKHAT, _VESSEL_KERNEL), np.float32)
    contrast = depth / (fine + depth + 4)
    planes = depth, contrast, abs(fine - medium), abs(medium - coarse)
    vessel_depth, vessel_contrast, fine_detail, coarse_detail = np.percentile([p[mask] for p in planes], 95, axis=1)
    gradients = np.stack([cv2.Sobel(fine - medium, -1, *orders)[mask] for orders in ((1, 0), (0, 1))])
    min_energy, max_energy = np.abs(np.linalg.eigvalsh(gradients @ gradients.T))
    surroundings = green[mask & ~_DISC_MASK]
    return _Texture(
        vessel_depth=vessel_depth,
        vessel_contrast=vessel_contrast,
        interior_vessel_contrast=float(np.percentile(contrast[_INTERIOR_MASK], 95)),
        sharpness=fine_detail / (coarse_detail + 1e-6),
        isotropy=(min_energy / (max_energy + 1e-6)) ** 0.5,
        pallor=float(green[_INTERIOR_MASK].mean() / (surroundings.mean() + 1)) if surroundings.size else 1.0,
    )


def _classify_texture(texture: _Texture, *, is_veiled: bool) -> ImageRejection | None:
    if (
        texture.interior_vessel_contrast < _MAX_REFLEX_VESSEL_CONTRAST
        and texture.sharpness > _MIN_REFLEX_SHARPNESS
        and texture.pallor > _MIN_REFLEX_PALLOR
    ):
        return ImageRejection.REFLEX
    if texture.sharpness < _MIN_SHARPNESS or texture.isotropy < _MIN_ISOTROPY:
        return ImageRejection.BLURRED
    min_contrast = _MIN_VEILED_VESSEL_CONTRAST if is_veiled else _MIN_VESSEL_CONTRAST
    if texture.vessel_contrast < min_contrast or texture.vessel_depth < _MIN_VESSEL_DEPTH:
        return ImageRejection.HAZY
    return None
