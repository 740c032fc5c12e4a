"""The counts of a site's excluded images."""

from collections import defaultdict
from collections.abc import Sequence

from glaucofed_client.data.splits import Split
from glaucofed_client.imaging.errors import ImageRejection
from glaucofed_client.labels.entries import Entry, count_labels
from glaucofed_client.labels.normalization import normalize_id
from glaucofed_common.core.enums import UNGRADABLE, UNGRADABLE_CLASS_WITHHELD, Label
from glaucofed_common.statistics.disclosure import DisclosureControl
from glaucofed_common.wire.replies import Counts


def is_ungradable(entry: Entry) -> bool:
    """Return whether a file was excluded because no disc can be judged in it.

    Args:
        entry: One of a site's files.
    """
    return isinstance(entry.problem, ImageRejection) and entry.problem.is_ungradable


def count_exclusions(split: Split, disclosure_control: DisclosureControl) -> dict[str, Counts]:
    """Return the numbers of excluded images by reason and label.

    The cause that makes an image ungradable can be a clinical finding, such as a cataract. Each cause with too few
    patients in a class is therefore counted as `UNGRADABLE`. If the whole site has too few patients in a class, all
    ungradable images are counted without their labels, as `UNGRADABLE_CLASS_WITHHELD`.

    Args:
        split: The site's split in any trial.
        disclosure_control: Decides which groups are large enough.
    """

    def allows_each_class(entries: Sequence[Entry]) -> bool:
        patient_counts = (len({_get_patient(entry) for entry in entries if entry.label == label}) for label in Label)
        return all(map(disclosure_control.allows_patient_count, patient_counts))

    entries_by_reason: dict[str, list[Entry]] = defaultdict(list)
    ungradable_by_cause: dict[str, list[Entry]] = defaultdict(list)
    for entry in split.exclusions:
        (ungradable_by_cause if is_ungradable(entry) else entries_by_reason)[str(entry.problem)].append(entry)
    ungradable_entries = [entry for entries in ungradable_by_cause.values() for entry in entries]
    included_entries = [sample.entry for samples in split.samples_by_split.values() for sample in samples]
    withheld_counts = {}
    if ungradable_entries and not allows_each_class([*included_entries, *ungradable_entries]):
        withheld_counts[UNGRADABLE_CLASS_WITHHELD] = Counts(unlabelled=len(ungradable_entries))
    else:
        for cause, entries in ungradable_by_cause.items():
            entries_by_reason[cause if allows_each_class(entries) else UNGRADABLE] += entries
    return {reason: count_labels(entries) for reason, entries in sorted(entries_by_reason.items())} | withheld_counts


def _get_patient(entry: Entry) -> object:
    return normalize_id(entry.patient) if entry.patient else entry.file
