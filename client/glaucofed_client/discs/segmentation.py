"""The outlines of one crop's disc and cup, and the measures that follow from them."""

from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import cv2
import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from glaucofed_client.discs.segmenter import MIN_DISC_HEIGHT, compute_vertical_ratio
from glaucofed_client.discs.segmenter_network import INPUT_DIAMETERS
from glaucofed_client.imaging.pixels import Pixels

MEASURED_CROP_SIZE = 160
"""The size at which a crop is segmented, unless a model fuses the ratio. It is the default model's input size."""

_MASK_SIZE = 252
_RAY_COUNT = 72
_DISC_COLOUR, _CUP_COLOUR = (0, 255, 255), (60, 90, 255)
_SUBPIXEL_BITS = 4


class RimMeasures(NamedTuple):
    """The cup's area as a fraction of the disc's, and rim widths as fractions of the disc's diameter along them."""

    area_ratio: float
    narrowest_rim: float
    superior_rim: float
    inferior_rim: float
    left_rim: float
    right_rim: float


@dataclass(frozen=True)
class Segmentation:
    """The segmenter's result for one crop.

    Attributes:
        logits: The disc's and the cup's logits over the central `INPUT_DIAMETERS` of the crop.
        crop_diameters: The side length of the crop, in disc diameters.
        vertical_cdr: The vertical cup-to-disc ratio to three decimals, or None if no disc was segmented.
    """

    logits: NDArray[np.float32]
    crop_diameters: float
    vertical_cdr: float | None

    @cached_property
    def masks(self) -> tuple[Pixels, Pixels]:
        """The largest region of the disc and that of the cup within it, as 0 and 1."""
        disc, cup = (cv2.resize(part, (_MASK_SIZE, _MASK_SIZE), interpolation=cv2.INTER_CUBIC) for part in self.logits)
        disc_mask = _fill_largest_region(disc > 0)
        return disc_mask, _fill_largest_region((cup > 0) & (disc_mask > 0))

    def measure_rim(self) -> RimMeasures:
        """Measure along rays from the cup's centroid, or from the disc's if there is no cup. It needs a disc."""
        disc, cup = self.masks
        y, x = np.argwhere(cup if cup.any() else disc).mean(0).tolist()
        disc_radii, cup_radii = (
            cv2.warpPolar(mask, (_MASK_SIZE, _RAY_COUNT), (x, y), _MASK_SIZE, cv2.WARP_FILL_OUTLIERS).sum(1, float)
            for mask in self.masks
        )
        widths = (disc_radii - cup_radii) / (disc_radii + np.roll(disc_radii, _RAY_COUNT // 2))
        right, inferior, left, superior = widths[:: _RAY_COUNT // 4]
        values = cup.sum() / disc.sum(), widths.min(), superior, inferior, left, right
        return RimMeasures(*(round(float(value), 3) for value in values))

    def draw_outlines(self, crop: Pixels) -> Pixels:
        """Return a copy of a crop with the disc outlined in cyan and the cup in blue.

        Args:
            crop: The segmented crop, at any size.
        """
        image, size = np.array(crop, order="C"), len(crop)
        scale = size * INPUT_DIAMETERS / self.crop_diameters / _MASK_SIZE
        for mask, colour in zip(self.masks, (_DISC_COLOUR, _CUP_COLOUR), strict=True):
            for contour in _find_contours(mask) if self.vertical_cdr is not None else ():
                points = ((contour - (_MASK_SIZE - 1) / 2) * scale + (size - 1) / 2) * 2**_SUBPIXEL_BITS
                cv2.polylines(image, [points.round().astype(np.int32)], True, colour, 2, cv2.LINE_AA, _SUBPIXEL_BITS)
        return image


def create_segmentations(logits: Tensor, crop_diameters: float) -> list[Segmentation]:
    """Copy a batch to the host, as one `Segmentation` for each crop.

    Args:
        logits: A result of `Segmenter`.
        crop_diameters: The side length of the crops, in disc diameters.
    """
    logits = logits.cpu()
    has_discs = (logits[:, 0].amax(2) > 0).float().mean(1) >= MIN_DISC_HEIGHT
    return [
        Segmentation(crop_logits.numpy(), crop_diameters, round(float(ratio), 3) if has_disc else None)
        for crop_logits, ratio, has_disc in zip(logits, compute_vertical_ratio(logits), has_discs, strict=True)
    ]


def _find_contours(mask: Pixels) -> list[NDArray[np.int32]]:
    return [np.asarray(contour) for contour in cv2.findContours(mask, cv2.RETR_EXTERNAL, cv2.CHAIN_APPROX_SIMPLE)[0]]


def _fill_largest_region(mask: NDArray[np.bool_]) -> Pixels:
    largest_contours = sorted(_find_contours(mask.astype(np.uint8)), key=cv2.contourArea)[-1:]
    return np.asarray(cv2.drawContours(np.zeros(mask.shape, np.uint8), largest_contours, -1, (1,), cv2.FILLED))
