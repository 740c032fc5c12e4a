"""Disc and cup outlines drawn by the experts of PAPILA and Drishti-GS1."""

import re
from collections import defaultdict
from dataclasses import dataclass
from pathlib import Path

import cv2
import numpy as np

from glaucofed_client.imaging.discovery import list_files
from glaucofed_client.imaging.pixels import Pixels
from glaucofed_common.core.errors import GlaucofedError

_OUTLINE_NAME = re.compile(r"(?P<image>.+)_(?P<part>disc|cup|OD)(_exp\d\.txt|segSoftmap\.png)")
_SUBPIXEL_BITS = 4


@dataclass(frozen=True)
class OutlinedImage:
    """A photograph with the files that outline its disc and cup: contours, one for each expert, or soft maps."""

    path: Path
    disc_paths: tuple[Path, ...]
    cup_paths: tuple[Path, ...]

    def load_masks(self, height: int, width: int) -> Pixels:
        """Return the fraction of experts who marked each pixel, from 0 to 255, as row, column, (disc, cup).

        Args:
            height: The photograph's height, in pixels.
            width: The photograph's width.

        Raises:
            GlaucofedError: An outline cannot be read, or a soft map's size differs from `height` and `width`.
        """
        parts = ([_load_mask(path, height, width) for path in paths] for paths in (self.disc_paths, self.cup_paths))
        return np.stack([np.mean(masks, axis=0) for masks in parts], axis=2).round().astype(np.uint8)


def find_outlined_images(directory: Path) -> list[OutlinedImage]:
    """List the photographs under `directory` that have both outlines, in the layout of PAPILA or Drishti-GS1.

    Args:
        directory: The dataset's directory, which is searched recursively.

    Raises:
        GlaucofedError: There is no such photograph.
    """
    paths = list_files(directory) if directory.is_dir() else []
    outlines: dict[tuple[str, bool], list[Path]] = defaultdict(list)
    for path in paths:
        if match := _OUTLINE_NAME.fullmatch(path.name):
            outlines[match["image"], match["part"] == "cup"].append(path)
    images = {
        path.stem: OutlinedImage(path, tuple(outlines[path.stem, False]), tuple(outlines[path.stem, True]))
        for path in paths
        if path.suffix.lower() in (".jpg", ".jpeg", ".png") and outlines[path.stem, False] and outlines[path.stem, True]
    }
    if not images:
        raise GlaucofedError(
            f"{directory} has no photograph NAME.jpg with outlines. Expected NAME_disc_exp1.txt and NAME_cup_exp1.txt "
            "as in PAPILA, or NAME_ODsegSoftmap.png and NAME_cupsegSoftmap.png as in Drishti-GS1."
        )
    return list(images.values())


def _load_mask(path: Path, height: int, width: int) -> Pixels:
    if path.suffix == ".png":
        mask = cv2.imdecode(np.fromfile(path, np.uint8), cv2.IMREAD_GRAYSCALE)
        if mask is None or mask.shape != (height, width):
            raise GlaucofedError(f"{path} must be a soft map of {width} x {height} pixels, as its photograph is.")
        return np.asarray(mask, dtype=np.uint8)
    try:
        points = np.loadtxt(path, usecols=(0, 1), ndmin=2)
    except ValueError as error:
        raise GlaucofedError(f"{path} must be a contour, with one 'x y' pair on each line.") from error
    polygon = np.rint(points * 2**_SUBPIXEL_BITS).astype(np.int32)
    return np.asarray(cv2.fillPoly(np.zeros((height, width), np.uint8), [polygon], (255,), shift=_SUBPIXEL_BITS))
