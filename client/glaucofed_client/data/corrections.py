"""Read the table of manually corrected discs in a data directory."""

from collections.abc import Iterable, Iterator
from math import isfinite
from pathlib import Path, PurePosixPath

from glaucofed_client.discs.disc import Disc
from glaucofed_client.labels.file_index import FileIndex, describe_ambiguity
from glaucofed_client.labels.layout import CORRECTIONS_FILE
from glaucofed_client.labels.normalization import normalize_name
from glaucofed_client.labels.sheets.tables import read_tables
from glaucofed_common.core.errors import GlaucofedError, format_list

_COLUMNS = ("file", "x", "y", "diameter")
_MIN_DIAMETER_PIXELS = 8
_ROUNDING_TOLERANCE_PIXELS = 0.51


def read_corrections(data_directory: Path, files: Iterable[PurePosixPath]) -> dict[PurePosixPath, Disc]:
    """Return the disc that the corrections table gives for each file, or nothing if there is no table.

    Rows without numbers are skipped, so that the output of `locate` or `check` can be copied and edited.

    Args:
        data_directory: The site's data directory.
        files: The files that a row may name, relative to `data_directory`.

    Raises:
        GlaucofedError: If the header is missing or any row is invalid. The message lists every invalid row.
    """
    path = data_directory / CORRECTIONS_FILE
    if not path.exists():
        return {}
    file_index, problems = FileIndex(files), []
    discs: dict[PurePosixPath, Disc] = {}
    for row_number, (name, *cells) in _read_rows(path):
        matches, disc = file_index.find_by_name(name), _parse_disc(cells)
        if not disc:
            problems.append(
                f"row {row_number}: x, y and diameter must be numbers of pixels, with a diameter of at least "
                f"{_MIN_DIAMETER_PIXELS}, but are {', '.join(map(repr, cells))}"
            )
        elif not matches:
            problems.append(f"row {row_number}: there is no file {name!r}")
        elif len(matches) > 1:
            problems.append(f"row {row_number}: {describe_ambiguity(name, matches)}")
        elif discs.setdefault(matches[0], disc) != disc:
            problems.append(f"row {row_number}: an earlier row gives {name!r} another disc")
    if problems:
        raise GlaucofedError(f"Correct {path}:{format_list(problems)}")
    return discs


def is_correction(input_disc: Disc, predicted_disc: Disc) -> bool:
    """Return whether a row changes the disc, as opposed to repeating the localizer's rounded output.

    Args:
        input_disc: The disc in the corrections table.
        predicted_disc: The localizer's disc for the same file.
    """
    differences = (
        input_disc.x - predicted_disc.x,
        input_disc.y - predicted_disc.y,
        input_disc.diameter - predicted_disc.diameter,
    )
    return max(map(abs, differences)) > _ROUNDING_TOLERANCE_PIXELS


def _read_rows(path: Path) -> Iterator[tuple[int, list[str]]]:
    """Yield the row number and the `_COLUMNS` cells of each row below the first header."""
    for _, table in read_tables(path):
        for header_number, header in enumerate(table, start=1):
            if set(_COLUMNS) <= set(headings := list(map(normalize_name, header))):
                for row_number, row in enumerate(table[header_number:], start=header_number + 1):
                    padded_row = [*row, *[""] * len(headings)]
                    cells = [padded_row[headings.index(column)].strip() for column in _COLUMNS]
                    if any(cells[1:]) and row != header:
                        yield row_number, cells
                return
    raise GlaucofedError(f"{path} needs a header row with the columns {', '.join(_COLUMNS)}.")


def _parse_disc(cells: Iterable[str]) -> Disc | None:
    try:
        x, y, diameter = (float(cell.replace(",", ".")) for cell in cells)
    except ValueError:
        return None
    return Disc(x, y, diameter, 1.0) if isfinite(x + y + diameter) and diameter >= _MIN_DIAMETER_PIXELS else None
