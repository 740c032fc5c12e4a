"""Verify a detected disc from the colours around it.

The localizer's network standardizes each channel, so it also detects discs in tinted angiograms, false-colour maps and
non-medical images. The thresholds accept all of 3,972 real fundus images from seven sources.
"""

import cv2
import numpy as np
from numpy.typing import NDArray

from glaucofed_client.imaging.errors import ImageRejection
from glaucofed_client.imaging.pixels import PixelMask, Pixels, compute_foreground_mask

CLOSE_UP_SIZE = 64
CLOSE_UP_DIAMETERS = 2.6
# Each pixel's distance from the centre of a close-up, in disc radii.
_DISTANCES = (
    np.hypot(*(np.indices((CLOSE_UP_SIZE, CLOSE_UP_SIZE)) - (CLOSE_UP_SIZE - 1) / 2))
    * 2
    * CLOSE_UP_DIAMETERS
    / CLOSE_UP_SIZE
)
_FOREGROUND_THRESHOLD = 0.15
_MAX_BLUE_GREEN_FRACTION = 0.1
_MAX_GREY_FRACTION = 0.25
_MAX_CONTRAST = 0.3
_LOW_CONFIDENCE, _HIGH_CONFIDENCE = 0.36, 0.9
# The secondary standard deviation is that of the colours along their second principal axis.
_MIN_SECONDARY_STD, _MIN_SECONDARY_STD_RATIO = 1.1, 0.04
_MAX_SECONDARY_STD_AT_LOW_CONFIDENCE = 15
# Pallor is the ratio of the disc's green level to that of its surroundings.
_MIN_PALLOR, _MIN_PALLOR_AT_LOW_CONFIDENCE = 0.9, 1.05


def get_rejection_reason(close_up: Pixels, confidence: float) -> ImageRejection | None:
    """Return the reason to reject a detection, or None if it is plausible.

    Args:
        close_up: The square of `CLOSE_UP_DIAMETERS` disc diameters around the detection, at `CLOSE_UP_SIZE` pixels.
        confidence: The localizer's confidence. The lower it is, the stricter the thresholds are.
    """
    mask = compute_foreground_mask(close_up, _FOREGROUND_THRESHOLD)
    foreground = cv2.erode(mask.astype(np.uint8), np.ones((3, 3), np.uint8)) > 0
    has_low_confidence = confidence <= _LOW_CONFIDENCE
    if (
        foreground.sum() < CLOSE_UP_SIZE
        or _has_non_fundus_colours(close_up, foreground)
        or _is_tinted_greyscale(close_up, foreground)
    ):
        return ImageRejection.NO_FUNDUS
    if has_low_confidence and _compute_principal_stds(close_up[foreground])[1] > _MAX_SECONDARY_STD_AT_LOW_CONFIDENCE:
        return ImageRejection.NO_FUNDUS
    # If the disc is outside the image, the network detects the macula or another region without pallor.
    if confidence < _HIGH_CONFIDENCE and (surroundings := close_up[foreground & (_DISTANCES > 1.2), 1]).size:
        min_pallor = _MIN_PALLOR_AT_LOW_CONFIDENCE if has_low_confidence else _MIN_PALLOR
        if np.percentile(close_up[_DISTANCES < 0.8, 1], 90) < min_pallor * np.median(surroundings):
            return ImageRejection.NO_DISC
    return None


def _has_non_fundus_colours(close_up: Pixels, foreground: PixelMask) -> bool:
    """Return whether too many pixels are blue, green or grey, or the local contrast exceeds that of any retina."""
    colours = np.ascontiguousarray(close_up[foreground].T, dtype=np.float32)
    is_blue_green = colours[1:].max(axis=0) > 1.25 * colours[0] + 8
    is_grey = np.ptp(colours, axis=0) < 0.06 * colours.max(axis=0)
    log_green = np.log(close_up[..., 1] + np.float32(8))
    contrast = np.subtract(log_green, cv2.GaussianBlur(log_green, (0, 0), 1.5))[foreground].std()
    return bool(
        is_blue_green.mean() > _MAX_BLUE_GREEN_FRACTION
        or is_grey.mean() > _MAX_GREY_FRACTION
        or contrast > _MAX_CONTRAST
    )


def _is_tinted_greyscale(close_up: Pixels, foreground: PixelMask) -> bool:
    """Return whether the colours are collinear in RGB space, after a blur removes JPEG's chroma artefacts."""
    blurred = cv2.GaussianBlur(close_up.astype(np.float32), (0, 0), 2)
    primary_std, secondary_std = _compute_principal_stds(blurred[foreground])
    return secondary_std <= min(_MIN_SECONDARY_STD, _MIN_SECONDARY_STD_RATIO * primary_std)


def _compute_principal_stds(colours: NDArray[np.generic]) -> tuple[float, float]:
    """Return the standard deviations of `colours` along their first and second principal axes."""
    _, secondary_std, primary_std = np.sqrt(np.abs(np.linalg.eigvalsh(np.cov(colours.astype(float).T))))
    return float(primary_std), float(secondary_std)
