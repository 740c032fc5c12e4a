"""The `locate` command: the position of the optic disc in each input file."""

from collections.abc import Sequence
from dataclasses import dataclass, fields
from functools import partial
from pathlib import Path

from glaucofed_client.discs.disc import Disc, Localizer
from glaucofed_client.discs.methods import FINDERS
from glaucofed_client.imaging.discovery import expand_input_paths
from glaucofed_client.imaging.errors import ImageRejection
from glaucofed_client.imaging.parallel import map_in_parallel
from glaucofed_client.imaging.reader import read_pixels
from glaucofed_client.inference.tables import OutputTable
from glaucofed_client.photographs.detection import detect_disc
from glaucofed_common.core.enums import OK, LocalizerMethod
from glaucofed_common.core.progress import Progress


@dataclass(frozen=True)
class Location:
    """A disc, in pixels of the upright original image. A `status` other than "ok" is the reason that there is none."""

    file: str
    x: float | None = None
    y: float | None = None
    diameter: float | None = None
    confidence: float | None = None
    status: str = OK


def locate_discs(
    input_paths: Sequence[Path], output_path: Path | None, method: LocalizerMethod, progress: Progress
) -> list[Location]:
    """Return one row for each input file.

    Args:
        input_paths: Files, and directories to search recursively.
        output_path: The CSV file to write, if any.
        method: The localizer to use.
        progress: Receives progress updates.

    Raises:
        GlaucofedError: If an input is missing, or `output_path` may not be overwritten.
    """
    table = OutputTable(output_path, [field.name for field in fields(Location)])
    localizer = FINDERS[method]()
    image_paths = expand_input_paths(input_paths)
    discs = map_in_parallel(partial(_locate_disc, localizer), image_paths)
    tracked_paths = progress.track("Finding discs", image_paths)
    rows = [_create_location(path, disc) for path, disc in zip(tracked_paths, discs, strict=True)]
    table.write_rows(rows, progress)
    return rows


def _locate_disc(localizer: Localizer, path: Path) -> Disc | ImageRejection:
    """An ungradable disc still has a position, unless the image has several discs."""
    detection = detect_disc(read_pixels(path), localizer)
    return ImageRejection.MULTIPLE_DISCS if detection.defect == ImageRejection.MULTIPLE_DISCS else detection.disc


def _create_location(path: Path, disc: Disc | ImageRejection) -> Location:
    if isinstance(disc, ImageRejection):
        return Location(str(path), status=str(disc))
    return Location(str(path), round(disc.x, 1), round(disc.y, 1), round(disc.diameter, 1), round(disc.confidence, 3))
