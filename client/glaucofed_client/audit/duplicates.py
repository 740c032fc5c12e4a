"""Sets of files that show the same image or the same eye."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from enum import StrEnum

from glaucofed_client.data.samples import Sample, find_connected_digests
from glaucofed_client.data.site import SiteDataset
from glaucofed_client.labels.entries import Entry
from glaucofed_client.labels.normalization import normalize_id


class DuplicateType(StrEnum):
    """The values of the `likeness` column, from the strictest to the loosest."""

    IDENTICAL = "identical"
    COPY = "saved again"
    SAME_EYE = "same eye"


@dataclass(frozen=True)
class DuplicateSet:
    """Two or more files that are connected by duplicate pairs of `duplicate_type` or a stricter type."""

    duplicate_type: DuplicateType
    entries: Sequence[Entry]

    @property
    def has_label_conflict(self) -> bool:
        """Whether the files have different labels."""
        return len({entry.label for entry in self.entries}) > 1

    @property
    def patient_ids(self) -> list[str]:
        """The distinct patient ids, with one spelling of each."""
        return list({normalize_id(entry.patient): entry.patient for entry in self.entries if entry.patient}.values())


def find_duplicate_sets(dataset: SiteDataset) -> list[DuplicateSet]:
    """Return the duplicate sets, the strictest type first. A looser type repeats a set only if it adds files to it.

    Args:
        dataset: The dataset to search, including its copies with opposite labels.
    """
    samples = sorted([*dataset.all_samples, *dataset.conflicting_samples], key=lambda sample: sample.entry.file)
    pairs_by_type = {
        DuplicateType.IDENTICAL: [],
        DuplicateType.COPY: [(pair.first, pair.second) for pair in dataset.duplicate_pairs if pair.is_copy],
        DuplicateType.SAME_EYE: [(pair.first, pair.second) for pair in dataset.duplicate_pairs],
    }
    duplicate_sets: dict[tuple[Entry, ...], DuplicateSet] = {}
    for duplicate_type, pairs in pairs_by_type.items():
        for entries in _find_connected_entries(samples, pairs):
            duplicate_sets.setdefault(entries, DuplicateSet(duplicate_type, entries))
    return list(duplicate_sets.values())


def _find_connected_entries(samples: Sequence[Sample], pairs: Sequence[tuple[str, str]]) -> list[tuple[Entry, ...]]:
    components, entries_by_component = find_connected_digests(samples, pairs), defaultdict(list)
    for sample in samples:
        entries_by_component[components[sample.crop.digest]].append(sample.entry)
    return [tuple(entries) for entries in entries_by_component.values() if len(entries) > 1]
