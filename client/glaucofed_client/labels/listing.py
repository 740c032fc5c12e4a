"""List the files of a site, each with its label and patient id or with the reason for its exclusion."""

import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from functools import cache, cached_property
from pathlib import Path, PurePosixPath

from glaucofed_client.imaging.dicom import read_patient_tags
from glaucofed_client.imaging.discovery import list_files
from glaucofed_client.imaging.errors import ImageRejection
from glaucofed_client.labels.directories import DirectoryLabels, label_by_directory
from glaucofed_client.labels.entries import LATERALITY, Entry, Excluded
from glaucofed_client.labels.file_index import parse_path
from glaucofed_client.labels.layout import CORRECTIONS_FILE, SITE_FILE, Layout, extract_group, propose_settings
from glaucofed_client.labels.normalization import get_spelling_key, is_placeholder_id
from glaucofed_client.labels.patients import assign_patients, clean_patient_ids
from glaucofed_client.labels.sheets.columns import SiteFiles
from glaucofed_client.labels.sheets.joining import SUMMARY_PREFIX, join_rows
from glaucofed_client.labels.sheets.reader import MissingColumnsError, Row, read_patient_columns, read_sheet
from glaucofed_client.labels.sheets.tables import SHEET_SUFFIXES
from glaucofed_client.labels.terms import parse_eye, split_words
from glaucofed_common.core.enums import Label
from glaucofed_common.core.errors import GlaucofedError, format_list

Sheets = dict[PurePosixPath, list[Row]]
_MAX_ID_WORDS = 4  # a longer cell of a patient column is a footnote


def list_entries(directory: Path, layout: Layout) -> list[Entry]:
    """Return an entry for each file, and for each sheet row whose file is missing. No image is decoded.

    Labels come from `layout.label_pattern` if it is set, else from a label sheet, else from class directories.
    `layout.fallback_label_pattern` gives them if there is neither a label sheet nor a directory for each class.

    Args:
        directory: The site's data directory.
        layout: The site's settings.

    Raises:
        GlaucofedError: If no image has a label, or if the labels are ambiguous or contradictory.
    """
    entries, ignored_files = _create_entries(directory, layout)
    sources = _LabelSources(directory, layout, entries)
    pattern = layout.label_pattern or layout.fallback_label_pattern
    if pattern and (layout.label_pattern or not sources.has_labels()):
        labels = _parse_name_labels(entries, pattern, layout)
        entries = _add_sheet_details(SiteFiles(directory, layout, list(map(Entry.assign_label, entries, labels))))
    else:
        entries = sources.label_entries()
        if pattern:
            _check_name_labels(directory, entries, _parse_name_labels(entries, pattern, layout))
    _check_has_labels(directory, entries)
    entries = [replace(entry, details={"folder": entry.file.parent.name, **entry.details}) for entry in entries]
    entries = [
        replace(entry, problem=ImageRejection.UNREADABLE)
        if entry.problem == ImageRejection.NOT_AN_IMAGE and not (directory / entry.file).is_file()
        else entry
        for entry in assign_patients(entries, layout, directory)
    ]
    if conflicts := [entry.eye_conflict for entry in entries if entry.eye_conflict]:
        note = f"Files with a contradictory eye: {len(conflicts)}. For example, {conflicts[0]}. Correct the wrong one."
        entries = [replace(entry, notes=(*entry.notes, note)) for entry in entries]
    return entries + [Entry(file, problem=Excluded.IGNORED) for file in sorted(ignored_files)]


def list_unlabelled_entries(directory: Path, layout: Layout) -> list[Entry]:
    """Like `list_entries`, but read only patient ids and eyes. Sheets and ignored files get no entry.

    The only values of `Entry.problem` are `Excluded.MISSING` and `Excluded.CONFLICTING_ROWS`.

    Args:
        directory: The site's data directory.
        layout: The site's settings.

    Raises:
        GlaucofedError: If a sheet that names the images is ambiguous or malformed, or `patient_pattern` matches none.
    """
    entries, _ = _create_entries(directory, layout)
    layout = layout.model_copy(update={"sheet": layout.sheet.model_copy(update={"split_column": ""})})
    entries = [
        entry if entry.problem in (Excluded.MISSING, Excluded.CONFLICTING_ROWS) else replace(entry, problem=None)
        for entry in _add_sheet_details(SiteFiles(directory, layout, entries, is_unlabelled=True))
        if not _is_sheet(entry)
    ]
    return clean_patient_ids(entries, layout, directory)


def list_absent_patients(directory: Path, layout: Layout, known_ids: Iterable[str]) -> list[str]:
    """Return the ids that a sheet lists and that no file has. A table with none of `known_ids` is unrelated.

    Args:
        directory: The site's data directory.
        layout: The site's settings.
        known_ids: The patient ids of the site's files, from every source.
    """
    site = SiteFiles(directory, layout, _create_entries(directory, layout)[0], is_unlabelled=True)
    known_keys = set(map(get_spelling_key, known_ids))
    ids_by_key = {
        get_spelling_key(value): value
        for file in _select_sheet_files(site.entries, site)
        for values in read_patient_columns(directory / file, site)
        if known_keys & set(map(get_spelling_key, values))
        for value in values
        if not (is_placeholder_id(value) or SUMMARY_PREFIX.match(value) or parse_eye(value))
        and len(value.split()) <= _MAX_ID_WORDS
    }
    return [patient_id for key, patient_id in ids_by_key.items() if key not in known_keys]


@dataclass(frozen=True)
class _LabelSources:
    """A site's class directories and sheets. Each is read once, on first use."""

    directory: Path
    layout: Layout
    entries: Sequence[Entry]

    @cached_property
    def _directories(self) -> DirectoryLabels:
        return label_by_directory(self.directory, [e for e in self.entries if not _is_sheet(e)], self.layout)

    @cached_property
    def _site(self) -> SiteFiles:
        return SiteFiles(self.directory, self.layout, self._directories.entries)

    @cached_property
    def _sheets(self) -> Sheets:
        return _read_sheets(_select_sheet_files(self.entries, self._site), self._site, require_labels=False)[0]

    def has_labels(self) -> bool:
        """Return whether the site has a directory for each class, or a sheet that labels one of its images."""
        return set(Label) <= {entry.label for entry in self._directories.entries} or any(
            row.label and self._site.matches_image(row.file) for rows in self._sheets.values() for row in rows
        )

    def label_entries(self) -> list[Entry]:
        """Return `entries` with the labels of the label sheet or, without one, of the class directories."""
        site, sheets, uses_codes = self._site, self._sheets, self._directories.uses_codes
        selected_files = _select_sheet_files(self.entries, site)
        if selected_files and not _get_label_files(sheets) and self.layout.sheet.label_column != "":
            sheets = sheets | _infer_label_sheets(selected_files, site, has_sheets=bool(sheets), uses_codes=uses_codes)
        label_files = list(map(str, _get_label_files(sheets)))
        if len(label_files) > 1 and not self.layout.sheet.file:
            alternatives = {"file": [*label_files[1:], f"*{PurePosixPath(label_files[0]).suffix}"]}
            raise GlaucofedError(
                f"{self.directory} has several label sheets. Set file under [sheet] to one, or to a pattern that "
                "combines them."
                + propose_settings(self.directory, self.layout, {"sheet": {"file": label_files[0]}}, alternatives)
            )
        if self._directories.error and not label_files:
            raise self._directories.error
        labelled = join_rows(sheets, site, directories_are_codes=uses_codes) if sheets else site.entries
        unused_sheets = [entry.file for entry in self.entries if _is_sheet(entry) and entry.file not in sheets]
        return [*labelled, *(Entry(file).assign_label(None) for file in unused_sheets)]


def _create_entries(directory: Path, layout: Layout) -> tuple[list[Entry], set[PurePosixPath]]:
    """Return the unlabelled entries, and the files in ignored directories."""
    files = [PurePosixPath(path.relative_to(directory).as_posix()) for path in list_files(directory)]
    ignored_files = {file for file in files if set(file.parts[:-1]) & set(layout.ignore)}
    entries = [
        _create_entry(directory, file, layout)
        for file in files
        if file not in ignored_files and str(file) not in (SITE_FILE, CORRECTIONS_FILE)
    ]
    return entries, ignored_files


def _parse_name_labels(entries: Sequence[Entry], pattern: re.Pattern[str], layout: Layout) -> list[str | None]:
    parse_label = cache(layout.labels.parse_label)
    values = [extract_group(pattern, entry.file) for entry in entries]
    return [None if value is None else parse_label(value) for value in values]


def _check_name_labels(directory: Path, entries: Sequence[Entry], name_labels: Sequence[str | None]) -> None:
    conflicts = [
        f"{entry.file} is labelled {entry.label}, but its name means {name_label}"
        for entry, name_label in zip(entries, name_labels, strict=True)
        if not entry.problem and {entry.label, name_label} == set(Label)
    ]
    if conflicts:
        raise GlaucofedError(
            f"In {directory}, the class directories or the label sheet contradict the labels that the dataset's file "
            f"names encode:{format_list(conflicts)}\nCorrect the directories or the sheet. To ignore the file names, "
            f'set fallback_label_pattern = "" at the top of {SITE_FILE}.'
        )


def _check_has_labels(directory: Path, entries: Sequence[Entry]) -> None:
    if any(entry.label for entry in entries):
        return
    if entry := next((entry for entry in entries if entry.row and entry.problem), None):
        raise GlaucofedError(
            f"{directory} has no labelled photographs, although its label sheet lists some. For example, "
            f"{entry.file} ({entry.row}) is excluded: {entry.problem}."
        )
    raise GlaucofedError(
        f"{directory} has no labelled photographs. Put them in subdirectories named glaucoma and normal, or add a "
        f"label sheet with the columns image, label and patient. Declare other names in {SITE_FILE}:\n"
        '  [labels]\n  glaucoma = ["..."]\n  normal = ["..."]'
    )


def _create_entry(directory: Path, file: PurePosixPath, layout: Layout) -> Entry:
    """Return an unlabelled entry with the patient id and the eye from the file's DICOM tags or `patient_pattern`."""
    entry = Entry(file)
    if tags := read_patient_tags(directory / file):
        entry = Entry(
            file,
            patient=tags.patient_id,
            details={LATERALITY: parse_eye(tags.laterality) or ""},
            identity={
                "IssuerOfPatientID": tags.issuer,
                "PatientBirthDate": tags.birth_date,
                "PatientName": "" if is_placeholder_id(tags.name) else " ".join(sorted(split_words(tags.name.upper()))),
            },
            dicom_patient=tags.patient_id,
        )
    return replace(entry, patient=extract_group(layout.patient_pattern, file)) if layout.patient_pattern else entry


def _infer_label_sheets(
    files: Sequence[PurePosixPath], site: SiteFiles, *, has_sheets: bool, uses_codes: bool
) -> Sheets:
    """Search for a label column under any heading, unless the directories are evidently the two classes.

    Args:
        files: Sheets in which no label column was found by its heading.
        site: The files, labelled by their directories.
        has_sheets: One of `files` gives patient ids or splits.
        uses_codes: The directories' labels come from names such as 0 and 1.
    """
    directory_labels = {entry.label for entry in site.entries if entry.label}
    is_required = not directory_labels or bool(site.layout.sheet.file and not has_sheets)
    if not (is_required or uses_codes or len(directory_labels) == 1):
        return {}
    sheets, errors = _read_sheets(files, site, require_labels=True)
    if not sheets:
        error = max(errors, key=lambda error: error.relevance)
        if is_required:
            raise error
        if error.names_images and (error.has_label_values or not has_sheets):
            raise GlaucofedError(
                f"The directory names in {site.directory} may not be labels, since a sheet lists the images. If they "
                f'are, set label_column = "" under [sheet] in {SITE_FILE}. {error}'
            )
    return sheets


def _add_sheet_details(site: SiteFiles) -> list[Entry]:
    """Return the entries of `site` with patient ids, eyes and splits from its sheets, but not with their labels."""
    sheet_columns = site.layout.sheet.model_copy(update={"label_column": ""})
    site = replace(site, layout=site.layout.model_copy(update={"sheet": sheet_columns}))
    sheets, _ = _read_sheets(_select_sheet_files(site.entries, site), site, require_labels=False)
    sheets = {file: rows for file, rows in sheets.items() if any(_names_image(row, site) for row in rows)}
    if not sheets:
        return list(site.entries)
    return [entry for entry in join_rows(sheets, site, directories_are_codes=False) if entry.file not in sheets]


def _names_image(row: Row, site: SiteFiles) -> bool:
    allows_number = site.is_unlabelled and row.allows_image_number
    return site.matches_image(row.file) or bool(allows_number and site.image_index.find_by_number(row.file))


def _is_sheet(entry: Entry) -> bool:
    return entry.file.suffix.lower() in SHEET_SUFFIXES


def _select_sheet_files(entries: Sequence[Entry], site: SiteFiles) -> Sequence[PurePosixPath]:
    """Apply `sheet.file`. A value that matches nothing is returned as a path, so that reading it reports the error."""
    files = [entry.file for entry in entries if _is_sheet(entry)]
    if not site.layout.sheet.file:
        return files
    pattern = parse_path(site.layout.sheet.file)
    if (site.directory / pattern).exists():
        return [pattern]
    return [file for file in files if PurePosixPath(str(file).lower()).match(str(pattern).lower())] or [pattern]


def _read_sheets(
    files: Sequence[PurePosixPath], site: SiteFiles, *, require_labels: bool
) -> tuple[Sheets, list[MissingColumnsError]]:
    sheets, errors = {}, []
    for file in files:
        try:
            sheets[file] = read_sheet(site.directory / file, site, require_labels=require_labels)
        except MissingColumnsError as error:
            errors.append(error)
    return sheets, errors


def _get_label_files(sheets: Sheets) -> list[PurePosixPath]:
    return [file for file, rows in sheets.items() if any(row.label is not None for row in rows)]
