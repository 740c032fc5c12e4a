"""The 8-bit RGB array that every decoder returns, and elementary operations on it."""

import numpy as np
from numpy.typing import NDArray

from glaucofed_client.imaging.errors import ImageRejectedError, ImageRejection

Pixels = NDArray[np.uint8]  # shape (height, width, 3), or (image_count, height, width, 3) for a batch
PixelMask = NDArray[np.bool_]  # shape (height, width)

_MAX_PIXEL_COUNT = 80_000_000
_MIN_SIDE_LENGTH = 48
_SENSOR_BIT_DEPTHS = (8, 10, 12, 14, 16)


def check_size(width: int, height: int) -> None:
    """Check an image's dimensions before memory is allocated for it.

    Args:
        width: The width in pixels.
        height: The height in pixels.

    Raises:
        ImageRejectedError: If the image has over 80 megapixels, or a side under 48 pixels.
    """
    if width * height > _MAX_PIXEL_COUNT:
        raise ImageRejectedError(ImageRejection.TOO_LARGE)
    if min(width, height) < _MIN_SIDE_LENGTH:
        raise ImageRejectedError(ImageRejection.TOO_SMALL)


def convert_to_8_bit(samples: NDArray[np.generic]) -> Pixels:
    """Return the 8 most significant bits of `samples`, at the bit depth that their maximum value implies.

    Cameras store 12-bit samples in 16-bit containers, and files rarely declare this.

    Args:
        samples: Image samples of any bit depth.
    """
    if samples.dtype.itemsize > 1:
        used_bit_count = int(samples.max()).bit_length()
        bit_depth = next(depth for depth in _SENSOR_BIT_DEPTHS if depth >= used_bit_count)
        samples = np.right_shift(samples, bit_depth - 8)
    return np.ascontiguousarray(samples, dtype=np.uint8)


def compute_brightness(pixels: Pixels) -> NDArray[np.uint8]:
    """Return the maximum over the channels of `pixels`. This is many times faster than `max(axis=2)`.

    Args:
        pixels: 8-bit RGB with shape (height, width, 3).
    """
    return np.asarray(np.maximum(np.maximum(pixels[..., 0], pixels[..., 1]), pixels[..., 2]))


def compute_foreground_mask(pixels: Pixels, threshold: float, *, inclusive: bool = False) -> PixelMask:
    """Separate the illuminated field from the black background.

    Args:
        pixels: The image.
        threshold: The brightness that a foreground pixel exceeds, as a fraction of the image's 99th percentile.
        inclusive: Whether a pixel exactly at the threshold is foreground. The mask is then never empty.
    """
    brightness = compute_brightness(pixels)
    min_brightness = threshold * np.percentile(brightness, 99)
    return np.asarray(brightness >= min_brightness if inclusive else brightness > min_brightness)
