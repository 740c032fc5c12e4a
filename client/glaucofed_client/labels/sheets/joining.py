"""Join a label sheet's rows to the files."""

import re
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import PurePosixPath

from scipy.cluster.hierarchy import DisjointSet

from glaucofed_client.labels.entries import Entry, Excluded
from glaucofed_client.labels.file_index import has_image_suffix, parse_path
from glaucofed_client.labels.layout import EXCLUDE
from glaucofed_client.labels.normalization import is_placeholder_id, normalize_id
from glaucofed_client.labels.patients import describe_shared_ids
from glaucofed_client.labels.sheets.columns import SiteFiles
from glaucofed_client.labels.sheets.eye_values import propose_sheet_values
from glaucofed_client.labels.sheets.matching import Match, explain_mismatch, match_rows
from glaucofed_client.labels.sheets.reader import Row
from glaucofed_client.labels.sheets.validation import propose_label_codes
from glaucofed_client.labels.terms import parse_split
from glaucofed_common.core.enums import Label
from glaucofed_common.core.errors import GlaucofedError, format_list

SUMMARY_PREFIX = re.compile(r"(?i)((grand|sub) ?)?(totals?|sum|count|mean|average)\b")
_MAX_LISTED_ROWS = 5
_MAX_CODE_CONFLICT_FRACTION = 0.1  # above it, directories named 0 and 1 are not classes

ParsedLabels = Mapping[str | None, str | None]  # the result of `parse_label`, by cell


def join_rows(
    sheets: Mapping[PurePosixPath, Sequence[Row]], site: SiteFiles, *, directories_are_codes: bool
) -> list[Entry]:
    """Return an entry for every file, and for every row without a file.

    Args:
        sheets: The rows of each sheet.
        site: Every file, with the label and patient id from its directory, name and tags.
        directories_are_codes: The directories' labels come from names such as 0 and 1.

    Raises:
        GlaucofedError: If a value is unknown, a name is ambiguous, no row names a file, or most rows contradict the
            class directories.
    """
    sheet_name = " and ".join(str(site.directory / file) for file in sheets)
    tables = defaultdict(list)
    for file, rows in sheets.items():
        for row in rows:
            table_name = f"{file.name} {row.table_name}".strip() if len(sheets) > 1 else row.table_name
            tables[file, table_name].append(replace(row, table_name=table_name))
    has_labels = any(row.label is not None for rows in tables.values() for row in rows)
    matches, problems = [], []
    for rows in tables.values():
        result = match_rows(rows, site)
        # If one table has labels, a table without labels only adds patients and splits to the files that it names.
        is_supplement = has_labels and rows[0].label is None
        matches += [match for match in result.items if match.files or not (is_supplement or _is_footer(match.row))]
        problems += result.problems
    parsed_labels = {
        value: site.layout.labels.parse_label(value or "") for value in {match.row.label for match in matches}
    }
    _check_rows(sheet_name, matches, parsed_labels, problems, site)
    if not any(match.files for match in matches if match.row.label is not None or not has_labels):
        rows = [row for table_rows in tables.values() for row in table_rows if row.label is not None or not has_labels]
        raise GlaucofedError(
            f"No row of {sheet_name} names a file in the data directory. {explain_mismatch(rows, site)}"
        )
    file_matches = defaultdict(list)
    for match in matches:
        for file in match.files:
            file_matches[file].append(match)
    has_class_directories = _compare_directories(sheet_name, file_matches, parsed_labels, site, directories_are_codes)
    shared_ids, paired_ids = describe_shared_ids(site.entries), _pair_fellow_eyes(matches, site)
    entries = [
        replace(
            Entry(parse_path(row.file or row.patient or ""), row=row.location).assign_label(parsed_labels[row.label]),
            patient=row.patient,
            problem=Excluded.MISSING,
            sheet_eyes=(row.eye,),
        )
        for row in (match.row for match in matches if not match.files)
    ]
    asymmetric_rows = _find_asymmetric_rows(matches, parsed_labels)
    for file_entry in site.entries:
        rows = [match.row for match in file_matches[file_entry.file]]
        entry = _merge_rows(
            file_entry, rows, parsed_labels, has_class_directories=has_class_directories, has_labels=has_labels
        )
        # If the file and its column disagree on the eye, either of the row's labels can be the file's.
        if any(row.location in asymmetric_rows and row.fellow_file is not None for row in rows) and entry.eye_conflict:
            entry = replace(entry, label=None, problem=Excluded.CONFLICTING_ROWS)
        if note := shared_ids.get(normalize_id(file_entry.patient or "")):
            entry = replace(entry, notes=(*entry.notes, note))
            if any(match.by_patient for match in file_matches[file_entry.file]):
                entry = replace(entry, label=None, problem=Excluded.CONFLICTING_ROWS)
        entries.append(replace(entry, patient=paired_ids[entry.file]) if entry.file in paired_ids else entry)
    if site.is_unlabelled and (proposal := propose_sheet_values((match.row for match in matches), site, {})):
        note = f"The eye column of {sheet_name} has unknown values, which are ignored.{proposal}"
        return [replace(entry, notes=(*entry.notes, note)) for entry in entries]
    return entries


def _is_footer(row: Row) -> bool:
    """Return whether `row` is a total or a footnote."""
    cell = row.file or row.patient or ""
    has_single_cell = not (row.label or (row.file and row.patient) or any(row.details.values()))
    return not has_image_suffix(cell) and (has_single_cell or bool(SUMMARY_PREFIX.match(cell)))


def _check_rows(
    sheet_name: str, matches: Sequence[Match], parsed_labels: ParsedLabels, problems: Sequence[str], site: SiteFiles
) -> None:
    locations = defaultdict(list)
    for row in (match.row for match in matches):
        if row.label and parsed_labels[row.label] is None:
            locations["label", row.label].append(row.location)
        if row.split and not parse_split(row.split):
            locations["split", row.split].append(row.location)
    lines = [
        ", ".join(rows[:_MAX_LISTED_ROWS])
        + f" and {len(rows) - _MAX_LISTED_ROWS} more" * (len(rows) > _MAX_LISTED_ROWS)
        + f": the {role} {value!r} is unknown"
        + '; write train, validation or test, or set split_column = "" under [sheet]' * (role == "split")
        for (role, value), rows in locations.items()
    ]
    hint, labels, overrides = "", site.layout.labels, dict[str, object]()
    if unknown_labels := [value for role, value in locations if role == "label"]:
        label_values = {
            "glaucoma": labels.glaucoma,
            "normal": labels.normal,
            "exclude": sorted([*labels.exclude, *unknown_labels]),
        }
        hint = "\nThe lines below exclude these labels. Move a value to glaucoma or normal to use it."
        overrides["labels"] = label_values
    if lines or problems:
        hint += propose_sheet_values((match.row for match in matches if match.by_patient), site, overrides)
        raise GlaucofedError(f"Correct {sheet_name}:{format_list(lines)}{format_list(problems)}{hint}")


def _compare_directories(
    sheet_name: str,
    file_matches: Mapping[PurePosixPath, Sequence[Match]],
    parsed_labels: ParsedLabels,
    site: SiteFiles,
    directories_are_codes: bool,
) -> bool:
    """Return whether the directories are classes, which a row must not contradict."""
    if not set(Label) <= {entry.label for entry in site.entries}:
        return False
    pairs = [
        (match.row.label, entry.label)
        for entry in site.entries
        for match in file_matches.get(entry.file, ())
        if entry.label and match.row.label and parsed_labels[match.row.label] in list(Label)
    ]
    conflict_count = sum(parsed_labels[value] != label for value, label in pairs)
    if directories_are_codes:
        return conflict_count <= len(pairs) * _MAX_CODE_CONFLICT_FRACTION
    if conflict_count * 2 > len(pairs):
        message = f"{sheet_name} contradicts the class directories in {conflict_count} of {len(pairs)} rows."
        if any(site.layout.labels.parse_label(value, allow_codes=False) for value, _ in pairs):
            raise GlaucofedError(f"{message} Correct the sheet or the directory names.")
        raise GlaucofedError(f"{message} Its codes may be reversed.{propose_label_codes(site, pairs)}")
    return True


def _pair_fellow_eyes(matches: Sequence[Match], site: SiteFiles) -> dict[PurePosixPath, str]:
    """Where the sheet pairs eyes and there are no patient ids, use the path of one of a patient's images as the id."""
    if site.patient_ids or any(match.row.patient for match in matches):
        return {}
    paired_matches = [match for match in matches if match.row.fellow_file is not None]
    linked_files = DisjointSet(str(file) for match in paired_matches for file in match.files)
    for match in paired_matches:
        fellow = match.row.fellow_file or ""
        # Two rows can name the same fellow image although it is missing.
        names = list(map(str, match.files)) or [normalize_id(match.row.file)]
        if not is_placeholder_id(fellow):
            names += list(map(str, site.file_index.find_by_name(fellow))) or [normalize_id(fellow)]
        for name in names:
            linked_files.add(name)
            linked_files.merge(names[0], name)
    return {file: min(linked_files.subset(str(file))) for match in paired_matches for file in match.files}


def _find_asymmetric_rows(matches: Sequence[Match], parsed_labels: ParsedLabels) -> set[str]:
    """Return the locations of the rows whose two eyes have different labels."""
    labels = defaultdict(set)
    for match in matches:
        labels[match.row.location].add(parsed_labels[match.row.label])
    return {location for location, row_labels in labels.items() if len(row_labels) > 1}


def _merge_rows(
    file_entry: Entry,
    rows: Sequence[Row],
    parsed_labels: ParsedLabels,
    *,
    has_class_directories: bool,
    has_labels: bool,
) -> Entry:
    """Combine a file's entry with its rows. Conflicting labels, patient ids or splits exclude the file."""
    labels = {parsed_labels[row.label] for row in rows if row.label is not None}
    if not has_labels:
        labels.add(EXCLUDE if file_entry.problem == Excluded.OTHER_DIAGNOSIS else file_entry.label)
    elif has_class_directories and file_entry.label and labels & set(Label):
        labels.add(file_entry.label)
    patients = [row.patient for row in rows if row.patient is not None]
    splits = {parse_split(row.split) for row in rows if row.split}
    entry = replace(
        file_entry,
        label=None,
        row=", ".join(dict.fromkeys(row.location for row in rows)),
        sheet_eyes=tuple(row.eye for row in rows if not row.label_eye),
        sheet_patients=tuple(patient for patient in patients if not is_placeholder_id(patient)),
        notes=(*(() if has_labels else file_entry.notes), *dict.fromkeys(note for row in rows for note in row.notes)),
    )
    if max(len(labels), len(set(map(normalize_id, patients))), len(splits)) > 1:
        return replace(entry, problem=Excluded.CONFLICTING_ROWS)
    return replace(
        entry.assign_label(next(iter(labels), None)),
        patient=patients[0] if patients else file_entry.patient,
        split=next(iter(splits), None),
        details={**file_entry.details, **{name: value for row in rows for name, value in row.details.items()}},
    )
