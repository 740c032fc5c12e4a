"""The single entry point for decoding: a file becomes upright 8-bit sRGB pixels, or is rejected with a reason."""

import re
import warnings
from io import BytesIO
from pathlib import Path

import numpy as np
from PIL import Image, UnidentifiedImageError

from glaucofed_client.imaging.dicom import SIGNATURE_LENGTH, has_dicom_signature, read_dicom
from glaucofed_client.imaging.errors import ImageRejectedError, ImageRejection, is_out_of_memory
from glaucofed_client.imaging.heif import read_heic
from glaucofed_client.imaging.pixels import Pixels, compute_brightness
from glaucofed_client.imaging.raster import read_raster
from glaucofed_client.imaging.rendering import DecodedImage

IMAGE_SUFFIXES = frozenset(
    {".jpg", ".jpeg", ".png", ".bmp", ".tif", ".tiff", ".ppm", ".webp", ".dcm", ".dicom", ".heic", ".heif"}
)
_MAX_FILE_BYTES = 500_000_000
_HEIC_SIGNATURE = re.compile(rb".{4}ftyp(.{4}){0,8}he[iv][cxms]", re.DOTALL)
_BLACK_LEVEL = 8

# The filter is process-wide because `catch_warnings` is not thread-safe. A defect that affects the pixels is reported
# as the file's `ImageRejection`.
warnings.filterwarnings("ignore", module=r"(PIL|pydicom)\b")


def read_pixels(source: Path | BytesIO) -> Pixels:
    """Return only the pixels of `read_image(source)`, with the same errors.

    Args:
        source: A path, or a file's content.
    """
    return read_image(source).pixels


def read_image(source: Path | BytesIO) -> DecodedImage:
    """Decode an image. Its content selects the decoder, not its suffix.

    Args:
        source: The path of a file, or the file's content.

    Raises:
        ImageRejectedError: If the file is not one intact colour image in a supported format.
        MemoryError: If a decoder cannot allocate memory. The file may be valid.
    """
    try:
        image = _decode_file(source)
    except ImageRejectedError:
        raise
    except Image.DecompressionBombError as error:
        raise ImageRejectedError(ImageRejection.TOO_LARGE) from error
    except UnidentifiedImageError as error:
        raise ImageRejectedError(ImageRejection.NOT_AN_IMAGE) from error
    except Exception as error:  # The decoders have no common exception type for a corrupt file.
        if is_out_of_memory(error):
            raise MemoryError(f"Not enough memory to decode {source}.") from error
        is_system_error = isinstance(error, OSError) and error.errno is not None
        raise ImageRejectedError(ImageRejection.UNREADABLE if is_system_error else ImageRejection.CORRUPT) from error
    _check_colour(image.pixels)
    return image


def _decode_file(source: Path | BytesIO) -> DecodedImage:
    if isinstance(source, Path) and not source.is_file():
        raise ImageRejectedError(ImageRejection.UNREADABLE)
    if isinstance(source, Path) and source.stat().st_size > _MAX_FILE_BYTES:
        raise ImageRejectedError(ImageRejection.TOO_LARGE)
    with source.open("rb") if isinstance(source, Path) else BytesIO(source.getvalue()) as file:
        prefix = file.read(SIGNATURE_LENGTH)
        file.seek(0)
        if has_dicom_signature(prefix):
            return read_dicom(file)
        if _HEIC_SIGNATURE.match(prefix):
            return read_heic(file)
        return read_raster(file)


def _check_colour(pixels: Pixels) -> None:
    stride = max(8, max(pixels.shape[:2]) // 128)
    subsampled = pixels[::stride, ::stride]
    foreground = subsampled[compute_brightness(subsampled) > _BLACK_LEVEL]
    if not len(foreground):
        raise ImageRejectedError(ImageRejection.UNDEREXPOSED)
    if np.ptp(np.ascontiguousarray(foreground.T), axis=0).mean() < 1:
        raise ImageRejectedError(ImageRejection.NO_COLOUR)
