"""Determine each entry's patient id, and flag ids that may not identify one patient."""

import re
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path

from glaucofed_client.labels.entries import Entry, Excluded
from glaucofed_client.labels.layout import SITE_FILE, Layout, extract_group
from glaucofed_client.labels.normalization import get_spelling_key, is_placeholder_id, normalize_id
from glaucofed_common.core.errors import GlaucofedError

ROUNDED_ID = re.compile(r"\d([.,]\d+)?e\+\d+")
_MAX_EXAMPLES = 3
_MAX_PLAUSIBLE_IMAGES = 20  # of one patient who has most of a site's images


def assign_patients(entries: list[Entry], layout: Layout, directory: Path) -> list[Entry]:
    """Apply `clean_patient_ids`, and exclude images without an id where others have one.

    Args:
        entries: Labelled entries, with the ids from the label sheet or from DICOM tags.
        layout: The site's settings.
        directory: The site's data directory, for messages.

    Raises:
        GlaucofedError: If `patient_pattern` matches no labelled image.
    """
    entries = clean_patient_ids(entries, layout, directory)
    usable_entries = [entry for entry in entries if not entry.problem]
    if not any(entry.patient for entry in usable_entries):
        return entries
    notes = tuple(_generate_notes(usable_entries, layout))
    entries = [replace(entry, notes=(*entry.notes, *notes)) for entry in entries] if notes else entries
    return [
        entry
        if entry.patient or entry.problem or not layout.require_patient_ids
        else replace(entry, problem=Excluded.NO_PATIENT)
        for entry in entries
    ]


def clean_patient_ids(entries: list[Entry], layout: Layout, directory: Path) -> list[Entry]:
    """Apply `patient_pattern`, drop placeholder ids, and give each remaining id one spelling.

    Args:
        entries: Entries with the ids from a sheet or from DICOM tags.
        layout: The site's settings.
        directory: The site's data directory, for messages.

    Raises:
        GlaucofedError: If `patient_pattern` matches no labelled image or, without labels, no image.
    """
    if pattern := layout.patient_pattern:
        entries = [replace(entry, patient=extract_group(pattern, entry.file)) for entry in entries]
        images = [entry for entry in entries if entry.label] or [entry for entry in entries if entry.is_image]
        if images and not any(entry.patient for entry in images):
            raise GlaucofedError(
                f"patient_pattern in {directory / SITE_FILE} is {pattern.pattern!r}, which matches no "
                f"{'labelled ' * bool(images[0].label)}image, such as {images[0].file}. Correct or remove it."
            )
    entries = [replace(entry, patient=None) if is_placeholder_id(entry.patient or "") else entry for entry in entries]
    return _unify_spellings(entries)


def describe_shared_ids(entries: Sequence[Entry]) -> dict[str, str]:
    """Return a warning for each normalized id in `entries` whose DICOM tags identify several people.

    Args:
        entries: Entries of one data directory.
    """
    identities = defaultdict(set)
    for entry in entries:
        if entry.patient:
            for tag, value in entry.identity.items():
                identities[normalize_id(entry.patient), tag].add(value)
    return {
        patient: f"The patient id {patient!r} belongs to several people: its files have the {tag} values "
        f"{', '.join(sorted(values - {''}))}. They stay in one split, and need a label sheet with a file column."
        for (patient, tag), values in reversed(identities.items())
        if len(values - {""}) > 1
    }


def _generate_notes(entries: Sequence[Entry], layout: Layout) -> Iterator[str]:
    counts = Counter(normalize_id(entry.patient) for entry in entries if entry.patient)
    spellings = {normalize_id(entry.patient): entry.patient for entry in entries if entry.patient}
    if missing_count := len(entries) - counts.total():
        yield f"Images without a patient id: {missing_count} of {len(entries)}. " + (
            f"They are excluded. To use them, set require_patient_ids = false at the top of {SITE_FILE}."
            if layout.require_patient_ids
            else "Each is split separately, so two eyes of one person can be in different splits."
        )
    if rounded_ids := [repr(spellings[patient]) for patient in counts if ROUNDED_ID.fullmatch(patient)]:
        yield (
            f"Patient ids that a spreadsheet rounded: {len(rounded_ids)} ({', '.join(rounded_ids[:_MAX_EXAMPLES])}). "
            "Each can cover several patients. Export the ids again, with the column formatted as text."
        )
    spelling_counts = Counter({str(spellings[patient]): image_count for patient, image_count in counts.items()})
    yield from describe_dominant_id(spelling_counts, len(entries), "all go to one split")


def describe_dominant_id(image_counts: Counter[str], total_count: int, consequence: str) -> Iterator[str]:
    """Yield a warning if one id has implausibly many images.

    Args:
        image_counts: The number of images by patient id.
        total_count: The number of images, including those without an id.
        consequence: The end of the clause "which ...".
    """
    for patient, image_count in image_counts.most_common(1):
        if image_count == total_count > 2 or image_count > max(_MAX_PLAUSIBLE_IMAGES, total_count / 2):
            yield (
                f"One patient id, {patient!r}, covers {image_count} of {total_count} images, which {consequence}. "
                "If it is a placeholder, give the real ids in a label sheet or with patient_pattern."
            )


def _unify_spellings(entries: list[Entry]) -> list[Entry]:
    """Give one spelling to ids such as `P-017` and `P17`, or `1,017` and `1017`, so that they share a split."""
    keys = {}
    spellings: dict[tuple[str, ...], dict[str, str]] = defaultdict(dict)
    for patient in sorted({entry.patient for entry in entries if entry.patient}):
        keys[patient] = get_spelling_key(patient)
        spellings[keys[patient]].setdefault(normalize_id(patient), patient)

    def unify_entry(entry: Entry) -> Entry:
        if not entry.patient or len(ids := list(spellings[keys[entry.patient]].values())) == 1:
            return entry
        note = f"The patient ids {' and '.join(map(repr, ids))} are read as one patient."
        return replace(entry, patient=ids[0], notes=(*entry.notes, note))

    return list(map(unify_entry, entries))
