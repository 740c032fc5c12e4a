"""Match a table's rows to files: by name, by patient and eye, or by the number in a name."""

import re
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from pathlib import PurePosixPath

from glaucofed_client.labels.file_index import describe_ambiguity, is_relocated
from glaucofed_client.labels.layout import extract_group, propose_settings
from glaucofed_client.labels.normalization import get_match_key
from glaucofed_client.labels.sheets.columns import SiteFiles
from glaucofed_client.labels.sheets.reader import Row
from glaucofed_client.labels.terms import parse_eye

_PATIENT_PATTERNS = (r"^([^_.]+)", r"^([^-_. ]+)", r"^([^/]+)/", r"([^/]+)/[^/]+$", r"([^/]+)/[^/]+/[^/]+$", r"(\d+)")


@dataclass(frozen=True)
class Match:
    """A row and its files. `by_patient` is set if they were matched by patient id."""

    row: Row
    files: Sequence[PurePosixPath] = ()
    by_patient: bool = False


@dataclass
class Matches:
    """The matches of a table, and a message for each row that cannot be matched unambiguously."""

    items: list[Match] = field(default_factory=list)
    problems: list[str] = field(default_factory=list)


def match_rows(rows: Sequence[Row], site: SiteFiles) -> Matches:
    """Match by name. Where no row is a name, match by patient and eye, or else by the number in a name.

    Args:
        rows: The rows of one table.
        site: The site's files.
    """
    files = site.file_index.match_column([row.file for row in rows])
    if not any(files) or _is_row_counter(rows, files, site):
        matches = _match_patients(rows, site)
        if matches.problems or any(match.files for match in matches.items):
            return matches
        files = [site.file_index.find_by_number(row.file) if row.allows_image_number else [] for row in rows]
    rows = _add_relocation_note(rows, files)
    label_eyes = {row.label_eye for row in rows} - {""}
    eyes = {entry.file: entry.file_eye for entry in site.entries} if label_eyes else {}
    matches = Matches()
    for row, row_files in zip(rows, files, strict=True):
        if len(row_files) > 1:
            matches.problems.append(f"{row.location}: {describe_ambiguity(row.file, row_files)}")
        elif row.label_eye and row_files and eyes[row_files[0]] != row.label_eye:
            if eyes[row_files[0]] or not row.label:
                continue
            if len(label_eyes) > 1:
                matches.problems.append(
                    f"{row.location}: each eye has a label, but the eye of {row.file!r} is unknown; add a column 'eye'"
                )
        matches.items.append(Match(row, row_files))
    matches.problems = list(dict.fromkeys(matches.problems))
    return matches


def _add_relocation_note(rows: Sequence[Row], files: Sequence[Sequence[PurePosixPath]]) -> Sequence[Row]:
    for row, row_files in zip(rows, files, strict=True):
        if row_files and is_relocated(row.file, row_files[0]):
            note = (
                "The label sheet's directories do not exist here, so its rows are matched by file name: "
                f"{row.file!r} is read as {row_files[0]}. Check that these are the same photographs."
            )
            return [replace(other_row, notes=(*other_row.notes, note)) for other_row in rows]
    return rows


def explain_mismatch(rows: Sequence[Row], site: SiteFiles) -> str:
    """Return why none of `rows` matches a file, with a `patient_pattern` if one would make them match.

    Args:
        rows: At least one row.
        site: The site's settings and files.
    """
    images = [entry for entry in site.entries if entry.is_image]
    if not images:
        return "The directory has no images."
    keys = {get_match_key(row.patient or row.file) for row in rows}
    if entry := next((entry for entry in images if entry.patient and get_match_key(entry.patient) in keys), None):
        return (
            f"Its rows label single eyes, but the eye of {str(entry.file)!r} is in neither its path nor its DICOM "
            "tags. Put OD or OS in the file names, or add a column with the file names."
        )
    cell = rows[0].file or rows[0].patient
    example = f"For example, {rows[0].location} has {cell!r}, and a file is {str(images[0].file)!r}."

    def count_matches(pattern: str) -> int:
        return sum(get_match_key(extract_group(re.compile(pattern), entry.file) or "") in keys for entry in images)

    pattern = max(_PATIENT_PATTERNS, key=count_matches)
    if not count_matches(pattern):
        return f"{example} Correct the cells, or set file_column under [sheet] in site.toml."
    proposal = propose_settings(site.directory, site.layout, {"patient_pattern": pattern})
    return f"{example} If the sheet lists patients, patient_pattern finds them in the paths.{proposal}"


def _is_row_counter(rows: Sequence[Row], files: Sequence[Sequence[PurePosixPath]], site: SiteFiles) -> bool:
    """Return whether the file column holds numbers that mostly name the files of another patient."""
    if not site.patient_ids or not all(row.file.isdigit() and not row.allows_image_number for row in rows):
        return False
    patients = {entry.file: get_match_key(entry.patient or "") for entry in site.entries}
    conflicts = [
        site.matches_patient(row.patient or "") and get_match_key(row.patient or "") != patients[row_files[0]]
        for row, row_files in zip(rows, files, strict=True)
        if row_files
    ]
    return sum(conflicts) * 2 > len(conflicts)


def _match_patients(rows: Sequence[Row], site: SiteFiles) -> Matches:
    files = defaultdict(list)
    for entry in site.entries:
        if entry.patient:
            for eye in {"", entry.file_eye}:
                files[get_match_key(entry.patient), eye].append(entry.file)
    if not files or any(row.allows_image_number for row in rows):
        return Matches()
    return Matches(
        [
            Match(row, files.get((get_match_key(row.patient or row.file), parse_eye(row.eye) or ""), []), True)
            for row in rows
        ],
        [
            f"{row.location}: the eye {row.eye!r} is unknown; write OD, OS or OU"
            for row in rows
            if parse_eye(row.eye) is None
        ],
    )
