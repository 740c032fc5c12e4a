"""Ground-truth disc annotations, from a `discs.csv` or from the expert contours of DRIONS-DB."""

import re
from collections import defaultdict
from dataclasses import dataclass
from math import dist, pi, sqrt
from pathlib import Path

import cv2
import numpy as np
import pandas as pd

from glaucofed_client.discs.disc import Disc
from glaucofed_client.imaging.discovery import list_files
from glaucofed_client.imaging.errors import ImageRejectedError
from glaucofed_client.imaging.pixels import Pixels
from glaucofed_client.imaging.reader import read_pixels
from glaucofed_common.core.errors import GlaucofedError

_COLUMNS = ["file", "source", "x", "y", "diameter"]


@dataclass(frozen=True)
class DiscAnnotation:
    """The disc in the image at `path`, in pixels.

    If only the centre was annotated, `is_outlined` is false and `diameter` is the median over the dataset `source`.
    """

    path: Path
    source: str
    x: float
    y: float
    diameter: float
    is_outlined: bool

    def read_pixels(self) -> Pixels:
        """Decode the annotated image.

        Raises:
            GlaucofedError: If the file is rejected.
        """
        try:
            return read_pixels(self.path)
        except ImageRejectedError as error:
            raise GlaucofedError(f"{self.path}: {error.reason}. Replace the file or remove its row.") from error

    def compute_centre_error(self, disc: Disc) -> float:
        """Return the distance to the centre of `disc`, in annotated diameters. Below 0.5, it is inside the outline.

        Args:
            disc: A predicted disc, in the same image.
        """
        return dist((disc.x, disc.y), (self.x, self.y)) / self.diameter


def read_annotations(directory: Path) -> list[DiscAnnotation]:
    """Read the rows of `discs.csv`, followed by any DRIONS-DB contours.

    Args:
        directory: The directory to search. It needs a `discs.csv` unless it has contours.

    Raises:
        GlaucofedError: If `discs.csv` is missing or invalid, or a contour file is invalid.
    """
    table_path = directory / "discs.csv"
    contours = _read_drions_contours(directory) if directory.is_dir() else []
    return contours if contours and not table_path.exists() else _read_table(table_path) + contours


def _read_drions_contours(directory: Path) -> list[DiscAnnotation]:
    """Convert each expert's contour to the circle of equal area and centroid, and average the circles of an image."""
    circles_by_image = defaultdict(list)
    for path in list_files(directory):
        if match := re.fullmatch(r"anotExpert\d_(\d+)\.txt", path.name):
            try:
                moments = cv2.moments(np.loadtxt(path, np.float32, delimiter=",", usecols=(0, 1), ndmin=2)[:, None])
                area = moments["m00"]
                circle = moments["m10"] / area, moments["m01"] / area, 2 * sqrt(area / pi)
            except (ValueError, ZeroDivisionError, cv2.error) as error:
                raise GlaucofedError(f"{path} must be a contour, with one 'x, y' on each line.") from error
            circles_by_image[path.parent.parent / "images" / f"image_{match[1]}.jpg"].append(circle)
    mean_circles = {path: np.mean(circles, axis=0).tolist() for path, circles in circles_by_image.items()}
    return [DiscAnnotation(path, "drions", x, y, diameter, True) for path, (x, y, diameter) in mean_circles.items()]


def _read_table(path: Path) -> list[DiscAnnotation]:
    try:
        table = pd.read_csv(path, usecols=_COLUMNS, dtype={"file": str, "source": str})[_COLUMNS]
        table = table.astype({"x": float, "y": float, "diameter": float})
    except (OSError, ValueError) as error:
        raise GlaucofedError(f"{path} must be a table of {','.join(_COLUMNS)}, in pixels: {error}") from error
    table["is_outlined"] = table["diameter"].notna()
    table["diameter"] = table["diameter"].fillna(table.groupby("source")["diameter"].transform("median"))
    if table.empty or table.isna().any(axis=None):
        raise GlaucofedError(
            f"{path} is empty or has missing values. Each row needs file, source, x and y, and each source needs a "
            "diameter in at least one row."
        )
    return [DiscAnnotation(path.parent / file, *values) for file, *values in table.itertuples(index=False, name=None)]
