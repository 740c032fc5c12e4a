"""Read a text table or a workbook into rows of strings."""

import csv
import io
import zipfile
from collections.abc import Iterator
from pathlib import Path, PurePosixPath
from xml.etree import ElementTree

from python_calamine import CalamineError, CalamineWorkbook

from glaucofed_common.core.errors import GlaucofedError

TEXT_SUFFIXES = frozenset({".csv", ".tsv"})
SHEET_SUFFIXES = TEXT_SUFFIXES | {".xlsx", ".xlsm", ".xls", ".ods"}
UNCALCULATED = "#UNCALCULATED"  # replaces a formula for which the workbook stores no result

RawTable = list[list[str]]


class EncodingError(GlaucofedError):
    """A text table is not UTF-8."""


def read_tables(path: Path) -> Iterator[tuple[str, RawTable]]:
    """Yield a workbook's worksheets, named if there are several, or a text file split at each supported delimiter.

    Args:
        path: A text table, or a workbook, whose format is taken from its content.

    Raises:
        GlaucofedError: If `path` cannot be read or decoded.
    """
    try:
        if path.suffix.lower() in TEXT_SUFFIXES:
            text = path.read_text(encoding="utf-8-sig")
            for delimiter in ",;\t|":
                yield "", list(csv.reader(io.StringIO(text), delimiter=delimiter, skipinitialspace=True))
        else:
            yield from _read_worksheets(path)
    except UnicodeDecodeError as error:
        raise EncodingError(f"{path} is not UTF-8 text. Save it as 'CSV UTF-8' or as an Excel workbook.") from error
    except (CalamineError, csv.Error, zipfile.BadZipFile, ElementTree.ParseError) as error:
        raise GlaucofedError(f"Cannot read the sheet {path}: {error}. Open it and save it again as .xlsx.") from error
    except OSError as error:
        raise GlaucofedError(f"Cannot read the sheet {path}: {error}") from error


def _read_worksheets(path: Path) -> Iterator[tuple[str, RawTable]]:
    uncalculated_cells = _find_uncalculated_cells(path)
    with path.open("rb") as file, CalamineWorkbook.from_filelike(file) as workbook:
        for name in workbook.sheet_names:
            worksheet = workbook.get_sheet_by_name(name, load_merged_cells=path.suffix.lower() != ".ods")
            table = [list(map(_format_cell, row)) for row in worksheet.to_python(skip_empty_area=False)]
            for row_index, column_index in uncalculated_cells.get(name, ()):
                _set_cell(table, row_index, column_index, UNCALCULATED)
            for (top, left), (bottom, right) in worksheet.merged_cell_ranges or ():
                # A range across two columns can cover both eyes. A wider one, or one in the first column, is a caption.
                column_indices = (left, right) if left > 0 and right == left + 1 else (left,)
                value = table[top][left] if top < len(table) and left < len(table[top]) else ""
                for row_index in range(top, min(bottom + 1, len(table))):
                    for column_index in column_indices:
                        _set_cell(table, row_index, column_index, value)
            yield name * (len(workbook.sheet_names) > 1), table


def _format_cell(cell: object) -> str:
    return str(cell).removesuffix(".0") if isinstance(cell, float) else str(cell)


def _set_cell(table: RawTable, row_index: int, column_index: int, value: str) -> None:
    table.extend([] for _ in range(row_index + 1 - len(table)))
    table[row_index].extend([""] * (column_index + 1 - len(table[row_index])))
    table[row_index][column_index] = value


def _find_uncalculated_cells(path: Path) -> dict[str, list[tuple[int, int]]]:
    """Return, by worksheet, the formulas whose stored result is a placeholder.

    Libraries that write .xlsx store 0 or nothing for every formula, and set `fullCalcOnLoad`.
    """
    if not zipfile.is_zipfile(path):
        return {}
    with zipfile.ZipFile(path) as archive:
        if not {"xl/workbook.xml", "xl/_rels/workbook.xml.rels"} <= set(archive.namelist()):
            return {}
        workbook = ElementTree.fromstring(archive.read("xl/workbook.xml"))
        if not any(node.get("fullCalcOnLoad") in ("1", "true") for node in workbook.iterfind("{*}calcPr")):
            return {}
        relationships = ElementTree.fromstring(archive.read("xl/_rels/workbook.xml.rels"))
        targets = {node.get("Id"): PurePosixPath("/xl", node.get("Target", "")) for node in relationships}
        positions = {}
        for sheet in workbook.iterfind("{*}sheets/{*}sheet"):
            target = next(targets[value] for name, value in sheet.items() if name.endswith("}id"))
            cells = ElementTree.fromstring(archive.read(str(target)[1:])).iterfind("{*}sheetData/{*}row/{*}c")
            formulas = [cell for cell in cells if cell.find("{*}f") is not None]
            if all(cell.findtext("{*}v", "") in ("", "0") for cell in formulas):
                positions[sheet.get("name", "")] = [_parse_reference(cell.get("r", "A1")) for cell in formulas]
        return positions


def _parse_reference(reference: str) -> tuple[int, int]:
    """Convert a cell reference such as `D4` to a row index and a column index."""
    letters = reference.rstrip("0123456789")
    column_number = sum((ord(letter) - ord("A") + 1) * 26**power for power, letter in enumerate(reversed(letters)))
    return int(reference[len(letters) :]) - 1, column_number - 1
