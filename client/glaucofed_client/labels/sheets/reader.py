"""Read a label sheet into one row for each image or eye."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from glaucofed_client.labels.file_index import split_file_names
from glaucofed_client.labels.normalization import normalize_name
from glaucofed_client.labels.sheets.columns import RoleResolver, Roles, SiteFiles
from glaucofed_client.labels.sheets.headers import IMAGE_WORD, Column, ParsedTable, parse_table
from glaucofed_client.labels.sheets.tables import TEXT_SUFFIXES, EncodingError, read_tables
from glaucofed_client.labels.sheets.validation import check_table, describe_columns, propose_columns
from glaucofed_client.labels.terms import LEFT, RIGHT, find_eye, parse_eye
from glaucofed_common.core.errors import GlaucofedError


@dataclass(frozen=True, slots=True)
class Row:
    """A sheet's row, or its part for one eye.

    Attributes:
        table_name: The worksheet, where there are several.
        number: The row's position, counted from 1.
        file: Empty if the sheet lists patients.
        label: None if the sheet has no label column.
        patient: None if the sheet has no patient column.
        eye: The unparsed eye, from a cell, a heading, a section title or the sheet's name.
        allows_image_number: The file column has a heading such as `image number`, so a bare number identifies an image.
        details: The remaining cells, by heading.
        split: The unparsed cell of the split column.
        fellow_file: The image of the same patient's other eye. None if the sheet has no such column.
        label_eye: Set if `label` applies to `file` only where that image shows this eye.
        notes: Warnings about how the columns were selected.
    """

    table_name: str
    number: int
    file: str
    label: str | None
    patient: str | None
    eye: str
    allows_image_number: bool
    details: dict[str, str]
    split: str = ""
    fellow_file: str | None = None
    label_eye: str = ""
    notes: tuple[str, ...] = ()

    @property
    def location(self) -> str:
        """The row's position, for messages."""
        return f"row {self.number}" + f" of {self.table_name}" * bool(self.table_name)


class MissingColumnsError(GlaucofedError):
    """A table lacks the header or the columns of a label sheet."""

    def __init__(self, message: str, *, names_images: bool = False, has_label_values: bool = False) -> None:
        super().__init__(message)
        self.names_images, self.has_label_values = names_images, has_label_values

    @property
    def relevance(self) -> tuple[bool, bool]:
        """A sort key that is highest for the table most likely intended as the label sheet."""
        return self.names_images, self.has_label_values


def read_sheet(path: Path, site: SiteFiles, *, require_labels: bool = False) -> list[Row]:
    """Read every table in a file that has a file column and a column of labels, patients or splits.

    Args:
        path: A text table or a workbook.
        site: The site's settings and files.
        require_labels: The sheet is the only source of labels. It then needs a label column, which can have any
            heading, and it can list patients instead of files.

    Raises:
        MissingColumnsError: If no table has the required columns.
        GlaucofedError: If a table has them, and is ambiguous or malformed.
    """
    rows: list[Row] = []
    errors = []
    for table in _parse_tables(path, site):
        resolver = RoleResolver(table, site)
        roles = resolver.resolve_roles(infer_labels=require_labels)
        is_linked = roles.patient or roles.split or roles.fellow_eye or len(roles.files) > 1
        is_linked = is_linked or (site.is_unlabelled and bool(roles.eye or roles.notes))
        if (roles.files and (roles.labels or is_linked)) or (require_labels and roles.labels and roles.patient):
            if roles.labels or not require_labels:
                check_table(path, table, roles, resolver, site)
            rows += _build_rows(path, table, roles, site) if roles.labels or not roles.ambiguous else ()
        if not (roles.labels and (roles.files or roles.patient)):
            errors.append(_describe_missing_columns(path, table, roles, resolver, site))
    if rows and (not require_labels or any(row.label is not None for row in rows)):
        return rows
    default = MissingColumnsError(
        f"{path} has no header row with data below it. The header must name a file column (such as 'image') and a "
        "label column (such as 'diagnosis')."
    )
    raise max(errors, key=lambda error: error.relevance, default=default)


def read_patient_columns(path: Path, site: SiteFiles) -> list[list[str]]:
    """Return the values of each table's patient column, including those of rows that name no file.

    Args:
        path: A text table or a workbook.
        site: The site's settings and files.
    """
    try:
        tables = _parse_tables(path, site)
    except MissingColumnsError:
        return []
    columns = (RoleResolver(table, site).resolve_roles(infer_labels=False).patient for table in tables)
    return [column.values for column in columns if column]


def _parse_tables(path: Path, site: SiteFiles) -> list[ParsedTable]:
    try:
        tables = [parse_table(name, raw_rows, site.layout, site.is_key) for name, raw_rows in read_tables(path)]
    except EncodingError as error:
        # Only a table that names an image or a patient can matter. Its ASCII bytes show whether it does.
        text = path.read_bytes().replace(b"\0", b"").decode(errors="ignore")
        if any(site.is_key(cell.strip('" ')) for cell in set(re.split(r"[,;\t|\r\n]", text)) if cell.strip('" ')):
            raise
        raise MissingColumnsError(str(error)) from error
    parsed_tables = [table for table in tables if table]
    if parsed_tables and path.suffix.lower() in TEXT_SUFFIXES:
        return [max(parsed_tables, key=lambda table: table.score)]
    return parsed_tables


def _describe_missing_columns(
    path: Path, table: ParsedTable, roles: Roles, resolver: RoleResolver, site: SiteFiles
) -> MissingColumnsError:
    candidates = {} if roles.labels else {"label_column": resolver.rank_candidates("label_column")}
    if not (roles.files or roles.patient):
        file_columns = resolver.rank_candidates("file_column")
        candidates = {role: [c for c in columns if c not in file_columns[:1]] for role, columns in candidates.items()}
        candidates = {"file_column": file_columns, **candidates}
    missing_roles = " and no ".join(role.replace("_", " ") for role in candidates)
    return MissingColumnsError(
        f"In {path}, no {missing_roles} was found. {describe_columns(table)}{propose_columns(table, candidates, site)}",
        names_images=any(column.has_majority(site.is_key) for column in table.columns),
        has_label_values=any(resolver.has_labels(column) for column in table.columns if column is not roles.patient),
    )


def _build_rows(path: Path, table: ParsedTable, roles: Roles, site: SiteFiles) -> Iterator[Row]:
    used_indices = {column.index for column in roles.selected if column is not roles.eye}
    if roles.split and normalize_name(roles.split.title) in map(normalize_name, site.layout.subgroups):
        used_indices.remove(roles.split.index)
    is_per_eye = len(roles.files) > 1 or any(column.eye for column in roles.labels)
    sheet_eye = (
        find_eye(table.name) or find_eye(path.stem) or parse_eye(path.parent.name * (path.parent != site.directory))
    )
    section_eyes = _get_section_eyes(table)
    notes = list(roles.notes)
    if len(roles.files) > 1 and len(roles.labels) == 1 and not roles.labels[0].eye:
        notes.append(f"The column {roles.labels[0].title!r} labels both eyes, although they can differ.")
    notes = [f"{path.name}: {note}" for note in notes]
    for eye in (RIGHT, LEFT) if is_per_eye else ("",):
        files, labels = _get_eye_column(roles.files, eye), _get_eye_column(roles.labels, eye)
        key = files if roles.files else roles.patient
        if not key or (roles.labels and not labels):
            continue
        fellow_column = roles.fellow_eye or next((column for column in roles.files if column is not files), None)
        details = {
            (column.name if eye and column.eye and column.name else column.title): column
            for column in table.columns
            if column.title and column.index not in used_indices and (not eye or column.eye in ("", eye))
        }
        allows_image_number = bool(re.match(IMAGE_WORD, normalize_name(key.title)))
        for index, number in enumerate(table.row_numbers):
            row_eye = roles.eye.cells[index] if roles.eye else section_eyes[number - 1] or sheet_eye or ""
            row_eye = site.layout.eyes.translate_value(row_eye)
            is_shared_key = bool(eye and not key.eye)
            if not key.cells[index] or (is_shared_key and roles.eye and parse_eye(row_eye) not in (eye, "", None)):
                continue
            for file in split_file_names(files.cells[index] if files else ""):
                yield Row(
                    table.name,
                    number,
                    file,
                    labels.cells[index] if labels else None,
                    roles.patient.cells[index] if roles.patient else None,
                    eye or row_eye,
                    allows_image_number,
                    {title: column.cells[index] for title, column in details.items()},
                    roles.split.cells[index] if roles.split else "",
                    fellow_column.cells[index] if fellow_column else None,
                    eye if is_shared_key and not (roles.eye and parse_eye(row_eye)) else "",
                    tuple(notes),
                )


def _get_section_eyes(table: ParsedTable) -> list[str]:
    """Return, for each row of the table, the eye of the nearest title above it, such as `Left eyes`."""
    eyes = [""]
    for row in table.raw_rows:
        is_title = bool(row) and len(row[0]) > 1 and not any(row[1:])
        eyes.append((parse_eye(row[0]) if is_title else "") or eyes[-1])
    return eyes[1:]


def _get_eye_column(columns: Sequence[Column], eye: str) -> Column | None:
    return next((column for column in columns if not eye or column.eye in ("", eye)), None)
