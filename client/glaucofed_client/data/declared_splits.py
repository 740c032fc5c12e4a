"""The split that a label sheet's split column declares for each patient."""

from collections import defaultdict
from collections.abc import Iterable, Sequence

from glaucofed_client.data.samples import Sample
from glaucofed_client.labels.entries import Entry
from glaucofed_common.core.enums import SplitName
from glaucofed_common.core.errors import GlaucofedError, format_list


def get_declared_splits(samples: Iterable[Sample], site_name: str) -> dict[int, SplitName]:
    """Return the split of each `Sample.group` that has a value in the split column.

    Args:
        samples: The samples of one site.
        site_name: The site's name, for the error message.

    Raises:
        GlaucofedError: If a patient, or patients linked by duplicate images, have two different values.
    """
    entries_by_group: dict[int, list[Entry]] = defaultdict(list)
    splits: dict[int, SplitName] = {}
    for sample in samples:
        if sample.entry.split:
            entries_by_group[sample.group].append(sample.entry)
            splits[sample.group] = sample.entry.split
    conflicts = [entries for entries in entries_by_group.values() if len({entry.split for entry in entries}) > 1]
    if conflicts:
        raise GlaucofedError(
            f"{site_name}: the label sheet's split column puts a patient in two splits:"
            f"{format_list(sorted(map(_format_conflict, conflicts)))}\n"
            "Give all rows of a patient, and of duplicate photographs, the same split, or remove the column."
        )
    return splits


def select_testable_samples(samples: Sequence[Sample], site_name: str) -> list[Sample]:
    """Return the samples that the split column marks as test or, if there are none, those without a value in it.

    Args:
        samples: The samples of one site.
        site_name: The site's name, for the error message.

    Raises:
        GlaucofedError: As `get_declared_splits` does.
    """
    declared_splits = get_declared_splits(samples, site_name)
    test_value = SplitName.TEST if SplitName.TEST in declared_splits.values() else None
    return [sample for sample in samples if declared_splits.get(sample.group) == test_value]


def _format_conflict(entries: Sequence[Entry]) -> str:
    patients = {entry.patient for entry in entries}
    is_single_patient = len(patients) == 1 and None not in patients
    subject = f"patient {entries[0].patient}" if is_single_patient else "one eye or patient under several names"
    examples = {entry.split: entry for entry in sorted(entries, key=lambda entry: entry.file, reverse=True)}
    descriptions = (f"{entry.file} ({entry.row}) is {split}" for split in SplitName if (entry := examples.get(split)))
    return f"{subject}: {', and '.join(descriptions)}"
