"""Convert decoded pixels to sRGB and to square pixels, as their file's metadata specifies."""

import hashlib
from dataclasses import dataclass
from functools import lru_cache
from io import BytesIO

import cv2
import imagecodecs
import numpy as np
from PIL import Image, ImageCms

from glaucofed_client.imaging.pixels import Pixels, check_size

MAX_PIXEL_ASPECT = 3.0
_ASPECT_TOLERANCE = 0.02
_SRGB_TOLERANCE = 2  # in 8-bit levels


@dataclass(frozen=True)
class DecodedImage:
    """An upright image.

    Attributes:
        pixels: The 8-bit RGB values to process.
        stored_pixels: The values that `digest` hashes: before transparent pixels are set to black, 12-bit samples are
            scaled up, and `render_image` converts them.
        format: The file format, such as "JPEG" or "DICOM".
        variant: Distinguishes images with equal `stored_pixels` whose metadata gives different `pixels`. It is empty
            or starts with a space.
    """

    pixels: Pixels
    stored_pixels: Pixels
    format: str
    variant: str = ""

    @property
    def digest(self) -> str:
        """A hash that is independent of the file name and the lossless format. Ledgers store it: never change it."""
        return hashlib.sha256(self.stored_pixels.data).hexdigest()[:32]


def render_image(decoded: DecodedImage, icc_profile: bytes | None, pixel_aspect: float) -> DecodedImage:
    """Return `decoded` in sRGB with square pixels. Its digest does not change.

    Args:
        decoded: The upright image, as its decoder returned it.
        icc_profile: The embedded profile. None, or a profile that is not valid for RGB, means sRGB.
        pixel_aspect: The width of a pixel divided by its height.

    Raises:
        ImageRejectedError: If the resampled image exceeds the size limit.
    """
    pixels, variant = decoded.pixels, decoded.variant
    if icc_profile and (transform := _build_srgb_transform(icc_profile)):
        pixels = np.asarray(transform.apply(Image.fromarray(pixels)))
        variant += f" profile {hashlib.sha256(icc_profile).hexdigest()[:16]}"
    if abs(pixel_aspect - 1) > _ASPECT_TOLERANCE:
        height, width = pixels.shape[:2]
        size = round(width * max(pixel_aspect, 1)), round(height / min(pixel_aspect, 1))
        check_size(*size)
        pixels = np.asarray(cv2.resize(pixels, size, interpolation=cv2.INTER_CUBIC), dtype=np.uint8)
        variant += f" size {size[0]} {size[1]}"
    return DecodedImage(pixels, decoded.stored_pixels, decoded.format, variant)


@lru_cache(maxsize=1)
def create_adobe_rgb_profile() -> bytes:
    """Return the profile for files that declare Adobe RGB without embedding it."""
    # The header's creation time and profile id are zeroed, so that every process derives the same `variant`.
    profile = bytearray(imagecodecs.cms_profile("adobergb"))
    profile[24:36], profile[84:100] = bytes(12), bytes(16)
    return bytes(profile)


@lru_cache(maxsize=16)
def _build_srgb_transform(icc_profile: bytes) -> ImageCms.ImageCmsTransform | None:
    """Return None if the profile is invalid or equivalent to sRGB, so that the pixels stay exactly as stored."""
    try:
        source_profile = ImageCms.getOpenProfile(BytesIO(icc_profile))
        transform = ImageCms.buildTransform(source_profile, ImageCms.createProfile("sRGB"), "RGB", "RGB")
    except ImageCms.PyCMSError:
        return None
    colours = (np.indices((6, 6, 6)).reshape(3, 1, -1).T * 51).astype(np.uint8)
    max_difference = abs(np.asarray(transform.apply(Image.fromarray(colours)), dtype=int) - colours).max()
    return transform if max_difference > _SRGB_TOLERANCE else None
