"""A grid of the images with an uncertain disc. Its axes are in original pixels, as the corrections table expects."""

import io
import math
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Self

from matplotlib.figure import Figure
from matplotlib.patches import Circle
from PIL import Image

from glaucofed_client.audit.files import CheckedFile
from glaucofed_client.data.ledger import hash_path
from glaucofed_client.imaging.errors import ImageRejection
from glaucofed_client.imaging.geometry import Window, find_foreground_window
from glaucofed_client.imaging.parallel import map_in_parallel
from glaucofed_client.imaging.pixels import Pixels
from glaucofed_client.imaging.reader import read_pixels
from glaucofed_common.core.output_guards import check_overwrite
from glaucofed_common.core.storage import create_private_directory, write_atomically

MAX_TILE_COUNT = 36
_MAX_COLUMN_COUNT = 4
_TILE_SIZE_PIXELS = 320
_CELL_SIZE_INCHES = 3.9
_MAX_NAME_LENGTH = 44
_SOFTWARE_TAG = "glaucofed check"


@dataclass(frozen=True)
class ContactSheet:
    """A PNG file that may be written or replaced."""

    path: Path

    @classmethod
    def for_audit(cls, data_directory: Path, table_path: Path | None, cache_directory: Path) -> Self:
        """Select and validate the path, before any image is processed.

        Args:
            data_directory: The audited directory.
            table_path: The audit's CSV file, beside which the contact sheet is written.
            cache_directory: The directory that holds the contact sheet if `table_path` is None.

        Raises:
            GlaucofedError: If the path exists and is not a contact sheet.
        """
        if table_path:
            path = table_path.parent / f"{table_path.stem}-discs.png"
        else:
            path = create_private_directory(cache_directory / "checks") / f"{hash_path(data_directory)}-discs.png"
        check_overwrite(path, "a contact sheet", _is_contact_sheet)
        return cls(path)

    def write_image(self, data_directory: Path, uncertain_files: Sequence[CheckedFile]) -> Path | None:
        """Write the contact sheet and return its path. Without files, remove any earlier sheet and return None.

        Tiles are in ascending order of confidence. Images without a disc come last, since training does not use them.

        Args:
            data_directory: The directory that the file names are relative to.
            uncertain_files: The files to show. At most `MAX_TILE_COUNT` are shown.
        """
        files = sorted(uncertain_files, key=lambda file: file.confidence or 1)[:MAX_TILE_COUNT]
        if not files:
            self.path.unlink(missing_ok=True)
            return None
        column_count, row_count = min(len(files), _MAX_COLUMN_COUNT), math.ceil(len(files) / _MAX_COLUMN_COUNT)
        figure = Figure(figsize=(_CELL_SIZE_INCHES * column_count, _CELL_SIZE_INCHES * row_count), dpi=100)
        tiles = map_in_parallel(_load_tile, [data_directory / file.file for file in files])
        for index, (file, tile) in enumerate(zip(files, tiles, strict=True)):
            row, column = divmod(index, _MAX_COLUMN_COUNT)
            left, bottom = (column + 0.14) / column_count, 1 - (row + 0.93) / row_count
            axes = figure.add_axes((left, bottom, 0.8 / column_count, 0.8 / row_count))
            axes.set_title(_format_caption(file), fontsize=9, parse_math=False)
            axes.tick_params(labelsize=8)
            if not isinstance(tile, ImageRejection):
                window, pixels = tile
                x, y, radius = window.x, window.y, window.side_length / 2
                axes.imshow(pixels, extent=(x - radius, x + radius, y + radius, y - radius))
                axes.grid(color="white", alpha=0.25, linewidth=0.5)
            if file.x is not None and file.y is not None and file.diameter:
                axes.add_artist(Circle((file.x, file.y), file.diameter / 2, fill=False, color="cyan"))
        buffer = io.BytesIO()
        figure.savefig(buffer, format="png", metadata={"Software": _SOFTWARE_TAG}, pil_kwargs={"compress_level": 1})
        write_atomically(self.path, buffer.getvalue())
        return self.path


def _load_tile(path: Path) -> tuple[Window, Pixels]:
    pixels = read_pixels(path)
    window = find_foreground_window(pixels)
    return window, window.extract_pixels(pixels, _TILE_SIZE_PIXELS)


def _format_caption(file: CheckedFile) -> str:
    name = file.file.encode(errors="backslashreplace").decode()
    if len(name) > _MAX_NAME_LENGTH:
        name = f"...{name[-_MAX_NAME_LENGTH:]}"
    disc = f"x {file.x}, y {file.y}, diameter {file.diameter}; confidence {file.confidence}"
    return f"{name}\n{disc if file.diameter else file.status}"


def _is_contact_sheet(path: Path) -> bool:
    with Image.open(path) as image:
        return bool(image.info.get("Software") == _SOFTWARE_TAG)
