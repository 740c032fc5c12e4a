"""Locate a table's header, which can follow title rows and span several rows, and build its columns."""

import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property

from glaucofed_client.labels.layout import Layout
from glaucofed_client.labels.normalization import normalize_name
from glaucofed_client.labels.sheets.tables import RawTable
from glaucofed_client.labels.terms import SPLIT_HEADING, find_eye, parse_eye, remove_eye

_MAX_HEADER_ROW = 30
_MAX_ADJACENT_ROWS = 2
IMAGE_WORD = "(image|img|photo|photograph|picture|fundus)"
_PERSON_WORD = "(patient|subject|participant|person|case|pat|pt)"
_LABEL_PREFIX = "(glaucoma|binary|final|true|gt|consensus|majority|reference|clinical|referable)"
# For each role, patterns in order of precedence.
HEADINGS = {
    "file_column": (
        rf"(?!id$|name$){IMAGE_WORD}?(file)?(name|path|id)|{IMAGE_WORD}?file|{IMAGE_WORD}",
        "id|name",
        rf"{IMAGE_WORD}(no|nr|num|number)",
    ),
    "label_column": (
        r"(glaucoma)?(label|diagnosis|class)|glaucoma|gon|dx",
        r"normalglaucoma\w*|glaucoma\w*normal",
        rf"{_LABEL_PREFIX}*(labels?|diagnos[ie]s|class|classification|glaucoma|groundtruth|diagnostickeywords)(name)?"
        rf"|{_LABEL_PREFIX}+(decision|status)|(has|is)glaucoma",
    ),
    "patient_column": (
        rf"(?!patientname){_PERSON_WORD}(id|no|nr|num|number|code|identifier|name)?|mrn|pid",
        "patientname",
    ),
    "eye_column": ("eye|laterality|side",),
    "split_column": (SPLIT_HEADING,),
    "fellow_eye_column": (rf"(fellow|contralateral|other|paired)(eye|{IMAGE_WORD})(id|name|{IMAGE_WORD}|file\w*)?",),
}


@dataclass(frozen=True, eq=False)
class Column:
    """A column's heading and its cells below the header."""

    index: int
    title: str  # the lowest cell of the header
    name: str  # the lowest cell of the header that is more than an eye
    eye: str  # the eye to which the header assigns the column, or empty
    cells: Sequence[str]

    @cached_property
    def values(self) -> list[str]:
        """The cells that are not empty."""
        return list(filter(None, self.cells))

    def has_heading(self, pattern: str) -> bool:
        """Return whether the normalized `name` matches `pattern` in full.

        Args:
            pattern: A regular expression.
        """
        return _matches_heading(self.name, pattern)

    def has_majority(self, predicate: Callable[[str], object]) -> bool:
        """Return whether more than half of `values` satisfy `predicate`.

        Args:
            predicate: Called with each value.
        """
        results = {value: bool(predicate(value)) for value in set(self.values)}
        return sum(map(results.__getitem__, self.values)) * 2 > len(self.values)


@dataclass(frozen=True)
class ParsedTable:
    """A table, divided into its header and its columns."""

    name: str  # the worksheet, where there are several
    raw_rows: RawTable  # including the header and any titles
    columns: Sequence[Column]
    row_numbers: Sequence[int]  # of each column's cells, counted from 1
    header_width: int
    score: tuple[int, int]  # higher for a more plausible header, to compare delimiters


def parse_table(name: str, raw_rows: RawTable, layout: Layout, is_key: Callable[[str], bool]) -> ParsedTable | None:
    """Find the header of `raw_rows`, or return None if it has none.

    Args:
        name: The worksheet's name.
        raw_rows: The cells.
        layout: Gives the declared headings and the label values.
        is_key: Whether a cell names an image or a known patient. A row with such a cell holds data.
    """
    raw_rows = [[cell.strip() for cell in row] for row in raw_rows]
    patterns = {role: "|".join(role_patterns) for role, role_patterns in HEADINGS.items()}
    for role, declared in layout.sheet.model_dump(exclude={"file"}, exclude_none=True).items():
        headings = declared.values() if isinstance(declared, dict) else [declared]
        patterns[role] += "".join(
            f"|{re.escape(normalize_name(str(text)))}" for text in headings if normalize_name(str(text))
        )

    def count_roles(row: Sequence[str]) -> int:
        return sum(any(_matches_heading(cell, pattern) for cell in row if cell) for pattern in patterns.values())

    has_key = [any(map(is_key, filter(None, row))) for row in raw_rows[:_MAX_HEADER_ROW]]
    first_data_index = [*has_key, True].index(True)
    scores = {
        index: (count_roles(row), len(set(row) - {""}))
        for index, row in enumerate(raw_rows[:_MAX_HEADER_ROW])
        if not has_key[index] and len(row) > 1 and any(row)
    }
    # A title such as "Patients: 2" can look like data, so a header with several roles is accepted below it too.
    candidates = [index for index in scores if index < first_data_index and scores[index][0] > 1]
    candidates = candidates or [index for index in scores if index < first_data_index or scores[index][0] > 1]
    if not candidates:
        return None
    header_index = max(candidates, key=lambda index: (scores[index][0], scores[index][0] > 1 or scores[index][1]))
    key_pattern = f"{patterns['file_column']}|{patterns['patient_column']}"
    key_indices = [
        index for index, cell in enumerate(raw_rows[header_index]) if cell and _matches_heading(cell, key_pattern)
    ]

    def is_subheading(index: int) -> bool:
        if index >= len(has_key) or has_key[index]:
            return False
        row = raw_rows[index]
        keys = [row[key_index] for key_index in key_indices if key_index < len(row) and row[key_index]]
        return (
            all(_matches_heading(key, key_pattern) for key in keys)
            and not any(re.fullmatch(r"[-+#]?[\d.,]+", cell) for cell in row)
            and all(
                normalize_name(cell) == "glaucoma" or not layout.labels.parse_label(cell) for cell in filter(None, row)
            )
            and (count_roles(row) > 0 or any(map(find_eye, row)))
        )

    start, end = header_index, header_index + 1
    while end - header_index <= _MAX_ADJACENT_ROWS and is_subheading(end):
        end += 1
    while start > max(0, header_index - _MAX_ADJACENT_ROWS) and _is_group_heading(raw_rows[start - 1]):
        start -= 1
    header = raw_rows[start:end]
    skipped_rows = {_normalize_row(row) for row in header} | {()}
    row_indices = [index for index in range(end, len(raw_rows)) if _normalize_row(raw_rows[index]) not in skipped_rows]
    columns = _build_columns(header, [raw_rows[index] for index in row_indices])
    return ParsedTable(
        name, raw_rows, columns, [index + 1 for index in row_indices], max(map(len, header)), scores[header_index]
    )


def _matches_heading(heading: str, pattern: str) -> bool:
    """Compare with and without an eye, a legend in brackets, and the `.1` that marks a repeated heading."""
    stripped = re.sub(r"[(\[].*[=/01].*[)\]]|\.\d$", "", heading)
    variants = [heading, stripped, *([remove_eye(stripped)] if find_eye(heading) else [])]
    return any(re.fullmatch(pattern, normalize_name(variant)) for variant in variants)


def _normalize_row(row: Sequence[str]) -> tuple[tuple[int, str], ...]:
    return tuple((index, cell.lstrip("\ufeff").casefold()) for index, cell in enumerate(row) if cell)


def _is_group_heading(row: Sequence[str]) -> bool:
    """Distinguish a group heading from a title, which starts in the first column or has an eye among other words."""
    eyes = set(map(find_eye, row)) - {""}
    if eyes and any(row[1:]):
        return len(eyes) > 1 or all(parse_eye(cell) for cell in row if find_eye(cell))
    return any(row[1:]) and (not row[0] or all(row))


def _build_columns(header: RawTable, body: RawTable) -> list[Column]:
    columns = []
    spans = [""] * len(header)
    for index in range(max(map(len, header))):
        header_cells = [row[index] if index < len(row) else "" for row in header]
        # A group heading spans the following empty cells, as far as they have a heading below.
        for level, cell in enumerate(header_cells):
            spans[level] = cell or (
                spans[level] if any(header_cells[level + 1 :]) and not any(header_cells[:level]) else ""
            )
        headings = list(filter(None, reversed(spans)))
        name = next((heading for heading in headings if not parse_eye(heading)), "")
        eye = next(filter(None, map(find_eye, headings)), "")
        cells = [row[index] if index < len(row) else "" for row in body]
        columns.append(Column(index, headings[0] if headings else "", name, eye, cells))
    return columns
