"""Reject text tables in which a missing or surplus delimiter has shifted a cell into another column."""

import re
from collections.abc import Iterator, Set
from functools import cache
from pathlib import Path

from glaucofed_client.labels.sheets.columns import Roles, SiteFiles
from glaucofed_client.labels.sheets.headers import Column, ParsedTable
from glaucofed_client.labels.terms import parse_eye, parse_split
from glaucofed_common.core.errors import GlaucofedError, format_list

_COMMENT_HEADING = r"\w*(note|comment|remark)s?"


def check_fields(path: Path, table: ParsedTable, roles: Roles, site: SiteFiles) -> None:
    """Verify that each row's fields are in the columns that the header gives them.

    Args:
        path: A text table.
        table: Its parsed content.
        roles: The selected columns.
        site: The site's settings and files.

    Raises:
        GlaucofedError: If a quote is not closed, or a row's number of fields can have shifted a selected column.
    """
    _check_quotes(path, table, site)
    shifted_rows = set(_find_shifted_rows(table, roles))
    _check_surplus_fields(path, table, roles, shifted_rows)
    _check_missing_fields(path, table, roles, site, shifted_rows)


def _get_format(value: str) -> str:
    """Return a text that is equal for values of one kind, such as two splits, two ages or `P9` and `P10`."""
    if parse_split(value) or parse_eye(value):
        return "split" if parse_split(value) else "eye"
    return "9" * len(value) if value.isdigit() else re.sub(r"\d+", "9", re.sub(r"[^\W\d_]+", "a", value))


def _find_shifted_rows(table: ParsedTable, roles: Roles) -> Iterator[int]:
    """Yield the numbers of the rows whose patient, split or eye can be misplaced, by the formats in complete rows."""
    width, rows = table.header_width, {number: table.raw_rows[number - 1] for number in table.row_numbers}
    irregular_rows = {number: row for number, row in rows.items() if len(row) < width or any(row[width:])}
    if not irregular_rows:
        return
    complete_rows = [row for number, row in rows.items() if number not in irregular_rows]
    formats = [set(map(_get_format, {row[index] for row in complete_rows} - {""})) for index in range(width)]
    role_indices = {column.index for column in (roles.patient, roles.split, roles.eye, roles.fellow_eye) if column}
    for number, row in irregular_rows.items():
        if len(row) > width:
            is_shifted = any(row[index] and _get_format(row[index]) not in formats[index] for index in role_indices)
        else:
            is_shifted = any(row[1:]) and any(
                _get_format(value) in formats[later_index]
                and (
                    index in role_indices or (later_index in role_indices and _get_format(value) not in formats[index])
                )
                for index, value in enumerate(row)
                for later_index in range(index + 1, index + 1 + width - len(row))
                if value and not any(column.index == index for column in roles.files)
            )
        if is_shifted:
            yield number


def _check_quotes(path: Path, table: ParsedTable, site: SiteFiles) -> None:
    """Raise `GlaucofedError` if an unclosed quote has joined the following rows into one cell."""
    for number in table.row_numbers:
        lines = (line for cell in table.raw_rows[number - 1] for line in cell.split("\n")[1:])
        rows = (re.split(r"[,;\t|]", line) for line in lines)
        if any(len(row) > 1 and any(map(site.is_key, filter(None, row))) for row in rows):
            raise GlaucofedError(
                f"In {path}, row {number} opens a double quote and does not close it. Close or remove the quote."
            )


def _check_surplus_fields(path: Path, table: ParsedTable, roles: Roles, shifted_rows: Set[int]) -> None:
    """Raise `GlaucofedError` if a row's surplus fields can have shifted or truncated a selected column."""
    selected = {column.index for column in roles.selected}
    has_text_before = max(selected) >= len(selected)
    has_text_after = any(column.title for column in table.columns[max(selected) + 1 :])
    rows = {number: table.raw_rows[number - 1] for number in table.row_numbers}
    # A delimiter at the end of every row shifts nothing.
    min_length = max(table.header_width, min((len(row) for row in rows.values() if any(row[1:])), default=0))
    problems = [
        f"row {number} has {len(row)} fields"
        for number, row in rows.items()
        if (any(row[table.header_width :]) and (has_text_before or not has_text_after or number in shifted_rows))
        or (len(row) > min_length and has_text_before)
    ]
    if problems:
        raise GlaucofedError(
            f"The header of {path} has {table.header_width} fields, and some rows have more. Put a cell that contains "
            f"the delimiter in double quotes, or add the missing heading:{format_list(problems)}"
        )


def _check_missing_fields(
    path: Path, table: ParsedTable, roles: Roles, site: SiteFiles, shifted_rows: Set[int]
) -> None:
    """Raise `GlaucofedError` if a row has too few fields, and a selected cell can belong to another column.

    A row may omit its final fields if the columns after the label column hold values of another type.
    """
    parse_label = cache(site.layout.labels.parse_label)

    @cache
    def can_contain(column: Column, value: str) -> bool:
        if not column.values:
            is_code = not parse_label(value, allow_codes=False)
            return is_code and bool(column.title) and not column.has_heading(_COMMENT_HEADING)
        return any(parse_label(cell) or (value[0].isdigit() and cell.isdigit()) for cell in set(column.values))

    problems = []
    for index, number in enumerate(table.row_numbers):
        field_count = len(table.raw_rows[number - 1])
        if (number in shifted_rows and field_count < table.header_width) or any(
            can_contain(later_column, column.cells[index])
            for column in roles.labels
            if column.cells[index] and parse_label(column.cells[index])
            for later_column in table.columns[column.index + 1 :][: max(0, table.header_width - field_count)]
        ):
            problems.append(f"row {number} has {field_count} fields")
    if problems:
        raise GlaucofedError(
            f"The header of {path} has {table.header_width} fields, and some rows have fewer, so their cells can "
            f"belong to later columns. Add a delimiter for each empty cell:{format_list(problems)}"
        )
