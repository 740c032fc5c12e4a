"""Reject tables whose cells would be misread, and describe a table's columns in error messages."""

import re
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from functools import cache
from pathlib import Path

from glaucofed_client.labels.layout import propose_settings
from glaucofed_client.labels.normalization import normalize_name
from glaucofed_client.labels.sheets.columns import RoleResolver, Roles, SiteFiles
from glaucofed_client.labels.sheets.fields import check_fields
from glaucofed_client.labels.sheets.headers import Column, ParsedTable
from glaucofed_client.labels.sheets.tables import TEXT_SUFFIXES, UNCALCULATED
from glaucofed_client.labels.terms import LEFT, RIGHT, contradicts_label, describes_glaucoma
from glaucofed_common.core.enums import Label
from glaucofed_common.core.errors import GlaucofedError

_MAX_ALTERNATIVES = 5
_LEGEND_ITEM = re.compile(r"\b([01])\s*[=:]\s*([^\W\d_][^\d,;/()=]*)|([^\W\d_][^\d,;/()=:]*)[=:]\s*([01])\b")


def describe_columns(table: ParsedTable) -> str:
    """Return a sentence that lists the headings of `table`.

    Args:
        table: A label sheet with its header parsed.
    """
    titles = ", ".join(repr(column.title) for column in table.columns if column.title)
    return f"The columns{f' of the worksheet {table.name!r}' * bool(table.name)} are {titles}."


def propose_columns(table: ParsedTable, candidates: Mapping[str, Sequence[Column]], site: SiteFiles) -> str:
    """Return a `site.toml` that selects the first candidate for each role, and lists the others.

    Args:
        table: The table that has the columns.
        candidates: Columns in order of plausibility, by key of `[sheet]`.
        site: Has the current settings.
    """
    title_counts = Counter(column.title for column in table.columns)

    def get_reference(column: Column) -> str | int:
        return column.title if column.title and title_counts[column.title] == 1 else column.index + 1

    options: dict[str, list[object]] = {}
    for role, columns in candidates.items():
        options[role] = [get_reference(column) for column in columns]
        by_eye = {column.eye: get_reference(column) for column in reversed(columns)}
        if columns and columns[0].eye and role in ("file_column", "label_column") and {LEFT, RIGHT} <= set(by_eye):
            options[role].insert(0, {RIGHT: by_eye[RIGHT], LEFT: by_eye[LEFT]})
    if not all(options.values()):
        return " Add the missing column."
    overrides = {role: values[0] for role, values in options.items()}
    alternatives = {role: values[1 : 1 + _MAX_ALTERNATIVES] for role, values in options.items()}
    has_positions = any(isinstance(value, int) for values in options.values() for value in values)
    explanation = (
        " A number selects a column by its position. If the eyes have separate columns, write "
        "{ right = ..., left = ... }."
    )
    return explanation * has_positions + propose_settings(
        site.directory, site.layout, {"sheet": overrides}, alternatives
    )


def propose_label_codes(site: SiteFiles, pairs: Iterable[tuple[str, str]]) -> str:
    """Return a `site.toml` that maps each sheet value to the label with which it is most often paired.

    Args:
        site: Has the current settings.
        pairs: A sheet value and a label, for each row.
    """
    labels = {value: label for (value, label), _ in reversed(Counter(pairs).most_common())}
    overrides = {
        str(label): sorted(
            {value for value in getattr(site.layout.labels, label) if value not in labels}
            | {value for value in labels if labels[value] == label}
        )
        for label in Label
    }
    return propose_settings(site.directory, site.layout, {"labels": overrides})


def check_table(path: Path, table: ParsedTable, roles: Roles, resolver: RoleResolver, site: SiteFiles) -> None:
    """Verify that the selected columns are unambiguous, and that their cells are read correctly.

    Args:
        path: The sheet's file.
        table: One table of that file.
        roles: The columns that `resolver` selected.
        resolver: The table's resolver.
        site: The site's settings and files.

    Raises:
        GlaucofedError: If a role is ambiguous, a row is malformed, a formula has no result, or the sheet
            contradicts the default label codes.
    """
    if any(any(map(site.matches_image, column.values)) for column in roles.files) and len(roles.labels) < 2:
        roles.ambiguous.pop("eye_column", None)
    if roles.ambiguous:
        candidates = {role: columns or resolver.rank_candidates(role) for role, columns in roles.ambiguous.items()}
        causes = (
            f"several columns could be the {role}" if columns else f"no column matches the {role} in site.toml"
            for role, columns in roles.ambiguous.items()
        )
        raise GlaucofedError(
            f"In {path}, {'; '.join(causes)}. {describe_columns(table)}{propose_columns(table, candidates, site)}"
        )
    _check_formulas(path, table, roles)
    if path.suffix.lower() in TEXT_SUFFIXES:
        check_fields(path, table, roles, site)
    _check_label_codes(path, table, roles, resolver, site)
    _check_other_diagnoses(path, table, roles, resolver, site)


def _check_formulas(path: Path, table: ParsedTable, roles: Roles) -> None:
    """Raise `GlaucofedError` if a selected column holds a formula without a stored result."""
    for column in roles.selected:
        if UNCALCULATED in column.cells:
            raise GlaucofedError(
                f"{path} stores no result for the formula in row {table.row_numbers[column.cells.index(UNCALCULATED)]} "
                f"of the column {column.title!r}. Open the workbook in a spreadsheet program, recalculate it and "
                "save it."
            )


def _check_other_diagnoses(
    path: Path, table: ParsedTable, roles: Roles, resolver: RoleResolver, site: SiteFiles
) -> None:
    """Raise `GlaucofedError` if a legend or a column of names gives a glaucoma code to another diagnosis."""
    parse_label = cache(site.layout.labels.parse_label)

    def create_error(cause: str, code: str) -> GlaucofedError:
        return GlaucofedError(
            f"In {path}, {cause}, but by default {code} is glaucoma. The lines below exclude these rows. If "
            f"{code} does mean glaucoma, move it to glaucoma."
            + propose_settings(
                site.directory, site.layout, {"labels": {"exclude": [*site.layout.labels.exclude, code]}}
            )
        )

    for column in roles.labels:
        codes = [code for code in sorted(set(column.values)) if not parse_label(code, allow_codes=False)]
        for code in (code for code in codes if parse_label(code) == Label.GLAUCOMA):
            for match in _LEGEND_ITEM.finditer(column.name):
                name = (match[2] or match[3]).strip()
                if code == (match[1] or match[4]) and contradicts_label(name, Label.GLAUCOMA):
                    raise create_error(f"the heading {column.name!r} defines {code} as {name!r}", code)
            if describes_glaucoma(column.name):
                continue
            for name_column in table.columns:
                if name_column in roles.selected or name_column.eye != column.eye or resolver.is_reader(name_column):
                    continue
                pairs = list(zip(column.cells, name_column.cells, strict=True))
                names = [name for value, name in pairs if value == code]
                normal_names = {name for value, name in pairs if parse_label(value) == Label.NORMAL}
                # If the column has "normal" for the normal code, it names the classes, so any unknown name counts.
                has_class_names = {parse_label(name, allow_codes=False) for name in normal_names} == {Label.NORMAL}
                diagnoses = {
                    name
                    for name in set(names) - normal_names
                    if any(map(str.isalpha, name)) and parse_label(name) != Label.GLAUCOMA
                    if contradicts_label(name, Label.GLAUCOMA) or (has_class_names and not describes_glaucoma(name))
                }
                if sum(name in diagnoses for name in names) * 2 > len(names):
                    raise create_error(
                        f"the column {name_column.title!r} says {min(diagnoses)!r} where {column.title!r} is {code}",
                        code,
                    )


def _check_label_codes(path: Path, table: ParsedTable, roles: Roles, resolver: RoleResolver, site: SiteFiles) -> None:
    """Raise `GlaucofedError` if a legend or a column of class names contradicts the default label codes."""
    parse_label = cache(site.layout.labels.parse_label)
    for column in roles.labels:
        codes = {
            value for value in set(column.values) if parse_label(value) and not parse_label(value, allow_codes=False)
        }
        if not codes:
            continue
        for text in [column.name, *(cell for row in table.raw_rows for cell in row if "=" in cell)]:
            for match in _LEGEND_ITEM.finditer(text):
                code, label = match[1] or match[4], parse_label(match[2] or match[3], allow_codes=False)
                # Outside the column's heading, "1 = normal" can describe another column.
                is_relevant = label == Label.GLAUCOMA or (label == Label.NORMAL and text == column.name)
                if is_relevant and parse_label(code) != label:
                    raise GlaucofedError(
                        f"{path} says {text!r}, but by default 1 is glaucoma and 0 is normal."
                        + propose_label_codes(site, [("0", Label.GLAUCOMA), ("1", Label.NORMAL)])
                    )
        for name_column in table.columns:
            if name_column.index == column.index or name_column.eye != column.eye or resolver.is_reader(name_column):
                continue
            cells = [(code, name) for code, name in zip(column.cells, name_column.cells, strict=True) if code in codes]
            # A column with one value for each code names the classes, even if only one name is known.
            is_bijective = len(set(cells)) == len({name for _, name in cells}) == len(codes) > 1
            if not (is_bijective or resolver.has_label_words(name_column)):
                continue
            names = [(code, name) for code, name in cells if normalize_name(name) not in ("positive", "negative")]
            pairs = [(code, label) for code, name in names if (label := parse_label(name, allow_codes=False))]
            conflict_count = sum(parse_label(code) != label for code, label in pairs if label in list(Label))
            if conflict_count * 2 > len(pairs):
                raise GlaucofedError(
                    f"In {path}, the column {name_column.title!r} contradicts the codes in {column.title!r} in "
                    f"{conflict_count} of {len(pairs)} rows: by default 1 is glaucoma and 0 is normal."
                    + propose_columns(table, {"label_column": [name_column]}, site)
                )
