"""Anomalies that exclude no file, but could bias a study or mislead its reader."""

import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence
from pathlib import PurePosixPath

from PIL import Image

from glaucofed_client.data.declared_splits import get_declared_splits
from glaucofed_client.data.samples import Sample
from glaucofed_client.data.site import SiteDataset
from glaucofed_client.labels.layout import CORRECTIONS_FILE
from glaucofed_client.labels.normalization import normalize_id
from glaucofed_common.core.enums import Label, SplitName
from glaucofed_common.core.errors import GlaucofedError

_SPLIT_DIRECTORY = re.compile(r"(?i)(?<![a-z])(train|test|val)(?:ing|id|idation)?(?![a-z])")


def collect_notes(dataset: SiteDataset) -> Iterator[str]:
    """Yield a message for each kind of anomaly that is present.

    Args:
        dataset: The audited dataset.
    """
    samples = sorted(dataset.samples, key=lambda sample: sample.entry.file)
    yield from dataset.notes
    yield from _describe_declared_splits(samples)
    if samples and not dataset.has_patient_ids:
        yield "There are no patient ids, so the two eyes of one person can be in different splits."
    if samples and (missing_labels := set(Label) - {sample.entry.label for sample in samples}):
        yield f"No usable photograph is labelled {missing_labels.pop()}, so no AUC can be measured here."
    for description, names in (_find_patient_anomalies(dataset) | _find_file_anomalies(samples)).items():
        if names:
            yield f"{description}: {len(names)} ({format_examples(sorted(names))})."


def format_examples(items: Iterable[object], max_count: int = 3) -> str:
    """Join the first items with commas, and append an ellipsis if there are more.

    Args:
        items: The items to format.
        max_count: The number of items to include.
    """
    texts = list(map(str, items))
    return ", ".join(texts[:max_count]) + (", ..." if len(texts) > max_count else "")


def _find_patient_anomalies(dataset: SiteDataset) -> dict[str, list[str]]:
    patients = {str(samples[0].entry.patient): samples for samples in dataset.group_by_patient().values()}
    return {
        "Patients in more than one of the train, validation and test directories; studies split by patient instead": [
            patient_id
            for patient_id, samples in patients.items()
            if len({_parse_split_directory(sample.entry.file) for sample in samples} - {None}) > 1
        ],
        "Patients with both labels, as when one eye has glaucoma": [
            patient_id
            for patient_id, samples in patients.items()
            if len({sample.is_positive for sample in samples}) > 1
        ],
    }


def _find_file_anomalies(samples: Sequence[Sample]) -> dict[str, list[str]]:
    formats_by_suffix = Image.registered_extensions()
    name_counts = Counter(normalize_id(sample.entry.file.name) for sample in samples)
    return {
        "File names that repeat between directories; a sheet must give their paths": [
            name for name, file_count in name_counts.items() if file_count > 1
        ],
        "Files whose extension does not match their format; they are read by their content": [
            f"{sample.entry.file} is {sample.crop.format}"
            for sample in samples
            if formats_by_suffix.get(sample.entry.file.suffix.lower()) not in (None, sample.crop.format, "MPO")
        ],
        "Files whose extension differs from most only in case; they are still read": _find_rare_suffix_files(samples),
        f"Discs taken from {CORRECTIONS_FILE}": [
            str(sample.entry.file) for sample in samples if sample.crop.is_corrected
        ],
    }


def _describe_declared_splits(samples: Sequence[Sample]) -> Iterator[str]:
    counts = Counter(sample.entry.split for sample in samples)
    if any(counts):
        totals = [f"{counts[split_name]} {split_name}" for split_name in SplitName]
        if counts[None]:
            totals.append(f"{counts[None]} without a value")
        yield f"The label sheet's split column is used: {', '.join(totals)}."
    try:
        get_declared_splits(samples, "A study would stop")
    except GlaucofedError as error:
        yield str(error).replace("\n", "\n  ")


def _parse_split_directory(file: PurePosixPath) -> str | None:
    match = _SPLIT_DIRECTORY.search(str(file.parent))
    return match[1].lower() if match else None


def _find_rare_suffix_files(samples: Sequence[Sample]) -> list[str]:
    """Return the files whose suffix is not in its most frequent letter case."""
    spelling_counts: dict[str, Counter[str]] = defaultdict(Counter)
    for sample in samples:
        spelling_counts[sample.entry.file.suffix.lower()][sample.entry.file.suffix] += 1
    frequent_suffixes = {counts.most_common(1)[0][0] for counts in spelling_counts.values()}
    return [str(sample.entry.file) for sample in samples if sample.entry.file.suffix not in frequent_suffixes]
