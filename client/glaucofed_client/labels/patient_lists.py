"""Name the patient of each file for results by patient, and describe each uncertain assignment."""

from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import PurePosixPath

from glaucofed_client.labels.entries import Entry
from glaucofed_client.labels.layout import SITE_FILE
from glaucofed_client.labels.normalization import get_spelling_key, is_placeholder_id, normalize_id
from glaucofed_client.labels.path_ids import count_exposures, infer_patient_ids
from glaucofed_client.labels.patients import ROUNDED_ID, describe_dominant_id, describe_shared_ids
from glaucofed_client.labels.terms import LEFT, RIGHT


@dataclass(frozen=True)
class PatientList:
    """The result of `identify_patients`."""

    names: Mapping[PurePosixPath, str]
    """The patient of each file."""
    notes: Sequence[str]
    """Messages on the whole data directory."""
    patient_notes: Mapping[str, Sequence[str]]
    """By patient, each reason why the files can belong to several people, or be only some of one person's."""


def identify_patients(entries: Sequence[Entry]) -> PatientList:
    """Return the name of each file's patient in a list of patients.

    Unlike a split, such a list must not join two people. A file without a reliable id is its own patient.

    Args:
        entries: Entries of one data directory, after `clean_patient_ids`.
    """
    ids = {e.file: e.patient for e in entries if e.patient and not ROUNDED_ID.fullmatch(normalize_id(e.patient))}
    implicit_files = {entry.file for entry in entries} - ids.keys()
    path_ids = infer_patient_ids([entry.file for entry in entries])
    notes = []
    is_consistent = all(normalize_id(path_ids[file]) == normalize_id(ids[file]) for file in path_ids.keys() & ids)
    if is_consistent and (inferred_files := sorted(path_ids.keys() - ids)):
        ids = path_ids | ids
        notes.append(
            f"Patient ids are read from paths, such as {ids[inferred_files[0]]!r} from {inferred_files[0]}. "
            f"If that is wrong, set patient_pattern in {SITE_FILE}."
        )
    if unidentified_files := [entry.file for entry in entries if entry.file not in ids]:
        notes.append(
            f"Files without a usable patient id: {len(unidentified_files)}, such as {unidentified_files[0]}. Each "
            f"counts as a patient. Add a sheet with the columns image, patient and eye, or patient_pattern in "
            f"{SITE_FILE}."
        )
    shared_ids, spellings, names = describe_shared_ids(entries), dict[str, str](), {}
    groups, patient_notes = defaultdict(list), defaultdict(list)
    for entry in entries:
        name = str(entry.file)
        if patient_id := ids.get(entry.file):
            name = spellings.setdefault(normalize_id(patient_id), patient_id)
            if normalize_id(patient_id) in shared_ids:
                notes.append(f"The patient id {name!r} belongs to several people, whom DICOM tags distinguish.")
                name += f" ({', '.join(filter(None, entry.identity.values()))})"
                patient_notes[name] = ["DICOM files with this id differ in name, birth date or issuer"]
        names[entry.file] = name
        groups[name].append(entry)
    for name, group in groups.items():
        if len(variants := _list_id_variants(group, ids)) > 1:
            note = f"patient ids {' and '.join(map(repr, variants))} are read as one patient"
            notes.append(f"The {note}.")
            patient_notes[name].append(f"the {note}")
        is_implicit = any(entry.file in implicit_files for entry in group)
        patient_notes[name] += _describe_uncertainty(group, is_implicit, bool(implicit_files))
    notes += describe_dominant_id(Counter(names.values()), len(entries), "count as one patient")
    return PatientList(names, list(dict.fromkeys(notes)), patient_notes)


def _list_id_variants(entries: Sequence[Entry], ids: Mapping[PurePosixPath, str]) -> list[str]:
    """Return the spellings of one patient's id, such as `007` and `7`."""
    return sorted(
        {
            variant
            for entry in entries
            if entry.file in ids
            for variant in (ids[entry.file], *entry.sheet_patients, entry.dicom_patient)
            if variant and get_spelling_key(variant) == get_spelling_key(ids[entry.file])
        }
    )


def _describe_uncertainty(entries: Sequence[Entry], is_implicit: bool, has_implicit_ids: bool) -> Iterator[str]:
    """Yield the notes on one patient's `entries`.

    Args:
        entries: The patient's entries.
        is_implicit: No sheet, DICOM tag or `patient_pattern` gives the id of one of `entries`.
        has_implicit_ids: That is true of any file in the data directory.
    """
    for entry in entries:
        tag = entry.dicom_patient
        if not is_placeholder_id(tag) and get_spelling_key(tag) != get_spelling_key(entry.patient or ""):
            yield f"{entry.file}: the DICOM PatientID is {tag!r}"
    eyes = {entry.eye for entry in entries}
    if has_implicit_ids and not eyes >= {RIGHT, LEFT}:
        subject = "this row has" if is_implicit else "other files have"
        yield f"{subject} no id from a sheet, DICOM or patient_pattern, so the other eye can be in another row"
    if is_implicit and any(count_exposures(e.file.stem for e in entries if e.eye == eye) > 1 for eye in eyes):
        yield "the id is read from the path and an eye has several exposures, so the files can show several people"
