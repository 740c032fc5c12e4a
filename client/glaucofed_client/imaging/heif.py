"""HEIC files, which phones write."""

from typing import BinaryIO

import numpy as np

from glaucofed_client.imaging.errors import ImageRejectedError, ImageRejection
from glaucofed_client.imaging.pixels import check_size
from glaucofed_client.imaging.rendering import DecodedImage, render_image

HEIC_FORMAT = "HEIC"


def read_heic(file: BinaryIO) -> DecodedImage:
    """Decode a HEIC file. libheif applies its rotation, and ignores its thumbnails and depth maps.

    Args:
        file: A seekable file, positioned at its start.

    Raises:
        ImageRejectedError: If the image is outside the size limits or has no colour, or the file holds several images.
        Exception: The decoder's own error, if the file is corrupt.
    """
    import pillow_heif  # 27 MB of shared libraries, which most sites never need

    images = pillow_heif.open_heif(file, convert_hdr_to_8bit=True)
    if len(images) > 1:
        raise ImageRejectedError(ImageRejection.MULTIPLE_IMAGES)
    check_size(*images.size)
    if not images.mode.startswith("RGB"):
        raise ImageRejectedError(ImageRejection.NO_COLOUR)
    pixels = np.array(np.asarray(images)[..., :3], order="C")
    return render_image(DecodedImage(pixels, pixels, HEIC_FORMAT), images.info.get("icc_profile"), 1)
