"""Locate the disc with any localizer, and find the reason, if there is one, that it cannot be judged."""

from contextlib import suppress
from typing import NamedTuple

import cv2
import numpy as np

from glaucofed_client.discs.disc import Disc, Localizer
from glaucofed_client.discs.localizer import MAX_DISC_FRACTION_OF_FIELD, NetworkLocalizer
from glaucofed_client.imaging.errors import ImageRejectedError, ImageRejection
from glaucofed_client.imaging.geometry import ImageRegion, Window, find_foreground_window, remove_border
from glaucofed_client.imaging.insets import find_insets
from glaucofed_client.imaging.pixels import Pixels, compute_foreground_mask
from glaucofed_client.photographs.gradability import find_defect, find_image_defect

_MIN_GRADABLE_CONFIDENCE = 0.3  # in a whole field, where any patch of retina is a candidate
_MIN_CONFIDENCE_WITHOUT_INSETS = 0.5
_MIN_INSET_CONFIDENCE = 0.6
_MAX_DISC_FRACTION_OF_INSET = 0.45  # A larger disc means that the inset is a bright patch of a larger field.
_MIN_DISC_FRACTION_OF_FIELD = 0.06  # A disc subtends about 6 degrees, so this is a field of 100 degrees.
_MIN_CONFIDENCE_OF_TRUE_COLOUR = 0.9
_MAGNIFIED_DIAMETERS, _MAGNIFIED_SIZE = 3, 320
_PSEUDOCOLOUR_SAMPLE_COUNT = 48  # along the longer side


class Detection(NamedTuple):
    """The result of `detect_disc`.

    Attributes:
        disc: The disc, in the coordinates of the whole image.
        region: The part of the image that shows the fundus: an inset, or the image without its border.
        defect: Why the disc cannot be judged, if it cannot.
        is_legacy_rejected: Whether the localizer alone, which is all that version 0.2.0 used, rejects the image.
    """

    disc: Disc
    region: ImageRegion
    defect: ImageRejection | None
    is_legacy_rejected: bool = False


def detect_disc(pixels: Pixels, localizer: Localizer) -> Detection:
    """Locate and assess the disc. With the default localizer, search insets, and detect a second disc or a wide field.

    Args:
        pixels: The upright image.
        localizer: Locates the disc.

    Raises:
        ImageRejectedError: If there is no disc.
    """
    if not isinstance(localizer, NetworkLocalizer):
        return _assess_disc(localizer.locate_disc(pixels), remove_border(pixels))
    try:
        disc, has_second_disc = localizer.search_image(pixels)
    except ImageRejectedError as error:
        if _is_laser_pseudocolour(pixels):
            raise ImageRejectedError(ImageRejection.ULTRA_WIDE_FIELD) from None
        if detection := _search_insets(pixels, localizer):
            return detection._replace(is_legacy_rejected=True)
        raise ImageRejectedError(find_image_defect(pixels) or error.reason) from None
    region = remove_border(pixels)
    if has_second_disc:
        return Detection(disc, region, ImageRejection.MULTIPLE_DISCS)
    field_width = find_foreground_window(pixels).side_length
    min_diameter = _MIN_DISC_FRACTION_OF_FIELD * field_width
    is_too_small = disc.diameter < min_diameter
    if is_too_small or disc.confidence < _MIN_CONFIDENCE_WITHOUT_INSETS:
        if detection := _search_insets(pixels, localizer):
            return detection
        is_too_small = _remeasure_diameter(pixels, disc, localizer) < min_diameter
    if is_too_small or (disc.confidence < _MIN_CONFIDENCE_OF_TRUE_COLOUR and _is_laser_pseudocolour(pixels)):
        return Detection(disc, region, ImageRejection.ULTRA_WIDE_FIELD)
    detection = _assess_disc(disc, region)
    is_whole_field = disc.diameter <= MAX_DISC_FRACTION_OF_FIELD * field_width
    if not detection.defect and is_whole_field and disc.confidence < _MIN_GRADABLE_CONFIDENCE:
        return detection._replace(defect=ImageRejection.NO_DISC)
    return detection


def _assess_disc(disc: Disc, region: ImageRegion) -> Detection:
    return Detection(disc, region, find_defect(region.pixels, disc.translate_by(-region.left, -region.top)))


def _search_insets(pixels: Pixels, localizer: NetworkLocalizer) -> Detection | None:
    """Return the first confident detection in an inset. It has a defect if another inset has another disc."""
    detection = None
    for inset in find_insets(pixels):
        height, width = inset.pixels.shape[:2]
        if detection and 0 < detection.disc.x - inset.left < width and 0 < detection.disc.y - inset.top < height:
            continue
        try:
            disc = localizer.locate_disc(inset.pixels)
        except ImageRejectedError:
            continue
        is_plausible = _MIN_DISC_FRACTION_OF_FIELD < disc.diameter / max(height, width) < _MAX_DISC_FRACTION_OF_INSET
        if is_plausible and disc.confidence >= _MIN_INSET_CONFIDENCE:
            if detection:
                return detection._replace(defect=ImageRejection.MULTIPLE_DISCS)
            detection = _assess_disc(disc.translate_by(inset.left, inset.top), inset)
    return detection


def _remeasure_diameter(pixels: Pixels, disc: Disc, localizer: NetworkLocalizer) -> float:
    """Search a magnified window, since a disc of a few pixels in the view of a whole field is measured too large."""
    window = Window(disc.x, disc.y, _MAGNIFIED_DIAMETERS * disc.diameter)
    with suppress(ImageRejectedError):
        magnified_disc = localizer.locate_disc(window.extract_pixels(pixels, _MAGNIFIED_SIZE))
        if magnified_disc.confidence > disc.confidence:
            return magnified_disc.diameter * window.side_length / _MAGNIFIED_SIZE
    return disc.diameter


def _is_laser_pseudocolour(pixels: Pixels) -> bool:
    """Return whether the image is from a wide-field camera with a red and a green laser: oblong, olive and no blue."""
    stride = max(1, max(pixels.shape[:2]) // _PSEUDOCOLOUR_SAMPLE_COUNT)
    thumbnail = np.ascontiguousarray(pixels[::stride, ::stride])
    foreground = compute_foreground_mask(thumbnail, 0.12, inclusive=True)
    _, _, width, height = cv2.boundingRect(foreground.astype(np.uint8))
    red, green, blue = np.median(thumbnail[foreground], axis=0)
    return bool(width > 1.15 * height and 0.7 * red < green < 1.6 * red and blue < 0.15 * green)
