"""The geometry of an optic disc, and the interface of the localizers."""

from dataclasses import dataclass, replace
from math import dist
from typing import Protocol, Self

from glaucofed_client.imaging.errors import ImageRejectedError, ImageRejection
from glaucofed_client.imaging.pixels import Pixels


@dataclass(frozen=True)
class Disc:
    """A circle in pixels of the upright original image, with the localizer's confidence from 0 to 1.

    Data fingerprints hash the `repr`, so the class name and the fields must not change.
    """

    x: float
    y: float
    diameter: float
    confidence: float

    def translate_by(self, x_offset: float, y_offset: float) -> Self:
        """Return the disc moved right by `x_offset` and down by `y_offset` pixels.

        Args:
            x_offset: The horizontal offset in pixels.
            y_offset: The vertical offset in pixels.
        """
        return replace(self, x=self.x + x_offset, y=self.y + y_offset)

    def compute_relative_distance(self, other: "Disc") -> float:
        """Return the distance to the centre of `other`, in units of this disc's diameter.

        Args:
            other: A disc in the same image.
        """
        return dist((self.x, self.y), (other.x, other.y)) / self.diameter


class Localizer(Protocol):
    """A method that locates the optic disc. Several threads may call one instance."""

    def locate_disc(self, pixels: Pixels) -> Disc:
        """Return the disc in the coordinates of the image.

        Args:
            pixels: The upright image.

        Raises:
            ImageRejectedError: If the image shows no disc or no fundus.
        """


@dataclass(frozen=True)
class FixedLocalizer:
    """Returns the disc that a user specified."""

    disc: Disc

    def locate_disc(self, pixels: Pixels) -> Disc:
        """Return `disc`, after checking that it fits the image.

        Args:
            pixels: 8-bit RGB with shape (height, width, 3).

        Raises:
            ImageRejectedError: If the centre of `disc` is outside the image, or its diameter exceeds the image's size.
        """
        height, width = pixels.shape[:2]
        if not (0 <= self.disc.x <= width and 0 <= self.disc.y <= height and self.disc.diameter <= max(width, height)):
            raise ImageRejectedError(ImageRejection.MARKED_OUTSIDE)
        return self.disc
