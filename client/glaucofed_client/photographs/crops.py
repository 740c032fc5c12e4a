"""The disc-centred crop from which training, evaluation and prediction all get their pixels."""

from dataclasses import dataclass
from io import BytesIO
from pathlib import Path
from typing import NamedTuple

import cv2
import numpy as np

from glaucofed_client.discs.disc import Disc, Localizer
from glaucofed_client.imaging.errors import ImageRejectedError, ImageRejection
from glaucofed_client.imaging.geometry import Window
from glaucofed_client.imaging.heif import HEIC_FORMAT
from glaucofed_client.imaging.pixels import Pixels
from glaucofed_client.imaging.reader import read_image
from glaucofed_client.photographs.detection import detect_disc
from glaucofed_client.photographs.similarity import compute_signature

_STORED_SIZE = 320
# A fraction of the crop's side length. Augmentation shifts every training crop as far, so the shift leaks nothing.
_MAX_SHIFT = 0.06
_JPEG_OPTIONS = (cv2.IMWRITE_JPEG_QUALITY, 96, cv2.IMWRITE_JPEG_SAMPLING_FACTOR, cv2.IMWRITE_JPEG_SAMPLING_FACTOR_444)


class Appearance(NamedTuple):
    """Properties of the whole image that can leak the label: its size in pixels and the mean of each channel."""

    width: int
    height: int
    red: float
    green: float
    blue: float


@dataclass(frozen=True)
class Crop:
    """A square around the disc, with the measurements of its source image.

    Attributes:
        digest: `DecodedImage.digest` of the whole image.
        disc: The disc, in the coordinates of the whole image.
        padding: The fraction of the crop's area that lies outside the image.
        signature: The result of `compute_signature`, for duplicate detection.
        encoded: The crop as JPEG bytes, for `crop_pixels`.
        appearance: The properties of the image without its border.
        format: The source file's format.
        variant: `DecodedImage.variant`.
        defect: Why the disc cannot be judged. Such a crop is returned only on request, and must get no score.
        is_legacy_rejected: Whether version 0.2.0 made no crop of the image. Its runs resume without the image.
    """

    digest: str
    disc: Disc
    padding: float
    signature: bytes
    encoded: bytes
    appearance: Appearance
    format: str
    variant: str = ""
    defect: ImageRejection | None = None
    is_legacy_rejected: bool = False


def make_crop(
    source: Path | BytesIO,
    localizer: Localizer,
    crop_diameters: float,
    *,
    identify: bool = True,
    keep_ungradable: bool = False,
) -> Crop:
    """Decode an image, locate its disc, and extract the square around it.

    Args:
        source: The path of an image file, or the file's content.
        localizer: Locates the disc.
        crop_diameters: The side length of the crop, in disc diameters.
        identify: Whether to compute `digest` and `signature`. Otherwise they are empty.
        keep_ungradable: Whether to return an ungradable image as a crop with a `defect`, instead of rejecting it.

    Raises:
        ImageRejectedError: If the file cannot be decoded, shows no disc, or is ungradable.
    """
    image = read_image(source)
    disc, (pixels, left, top), defect, is_legacy_rejected = detect_disc(image.pixels, localizer)
    region_disc = disc.translate_by(-left, -top)
    if defect and not keep_ungradable:
        raise ImageRejectedError(defect)
    window = Window(region_disc.x, region_disc.y, crop_diameters * disc.diameter).shift_inside(pixels, _MAX_SHIFT)
    # Black padding would reveal to the network how tightly a dataset was cropped, so the padding is a reflection.
    window_pixels = window.extract_pixels(pixels, _STORED_SIZE, mirror=True)
    encoded = cv2.imencode(".jpg", cv2.cvtColor(window_pixels, cv2.COLOR_RGB2BGR), _JPEG_OPTIONS)[1].tobytes()
    digest, signature = (image.digest, compute_signature(pixels, region_disc)) if identify else ("", b"")
    height, width = pixels.shape[:2]
    stride = max(1, width // 128)
    appearance = Appearance(width, height, *cv2.mean(pixels[::stride, ::stride])[:3])
    padding = window.compute_outside_fraction(pixels)
    is_legacy_rejected |= image.format == HEIC_FORMAT
    return Crop(
        digest, disc, padding, signature, encoded, appearance, image.format, image.variant, defect, is_legacy_rejected
    )


def crop_pixels(encoded: bytes, size: int) -> Pixels:
    """Decode a crop to 8-bit RGB with shape (size, size, 3).

    Args:
        encoded: `Crop.encoded`.
        size: The side length of the result, such as a model's `input_size`.
    """
    stored_pixels = np.asarray(cv2.imdecode(np.frombuffer(encoded, np.uint8), cv2.IMREAD_COLOR_RGB))
    interpolation = cv2.INTER_AREA if size < _STORED_SIZE else cv2.INTER_CUBIC
    return np.asarray(cv2.resize(stored_pixels, (size, size), interpolation=interpolation), dtype=np.uint8)
