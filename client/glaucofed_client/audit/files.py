"""The rows of the audit's CSV table."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import PurePosixPath

from glaucofed_client.audit.duplicates import DuplicateSet
from glaucofed_client.data.samples import Sample
from glaucofed_client.data.site import SiteDataset
from glaucofed_client.imaging.errors import ImageRejection
from glaucofed_client.labels.entries import Entry
from glaucofed_common.core.enums import OK, Label

CONFIDENCE_THRESHOLD = 0.5
# A wrongly located disc is ungradable too, and a correction can restore the image.
_DISC_REJECTIONS = {ImageRejection.MARKED_OUTSIDE, *(reason for reason in ImageRejection if reason.is_ungradable)}


@dataclass(frozen=True, slots=True)
class CheckedFile:
    """One row. The field names are the table's header. `status` is "ok", or the reason why the file is excluded."""

    file: str
    label: Label | None
    patient: str | None
    status: str
    eye: str | None
    sheet_row: str | None
    x: float | None = None
    y: float | None = None
    diameter: float | None = None
    confidence: float | None = None
    corrected: bool = False
    group: int | None = None
    likeness: str | None = None
    duplicate_of: str | None = None

    @property
    def is_uncertain(self) -> bool:
        """Whether the image has no gradable disc, or one with a confidence below `CONFIDENCE_THRESHOLD`."""
        if self.confidence is None:
            return self.status in _DISC_REJECTIONS
        return self.confidence < CONFIDENCE_THRESHOLD


def create_file_rows(dataset: SiteDataset, duplicates: Sequence[DuplicateSet]) -> list[CheckedFile]:
    """Return a row for each sample and each exclusion, sorted by file.

    Args:
        dataset: The audited dataset.
        duplicates: Its duplicate sets. Each row refers to the first set that contains its file.
    """
    duplicate_cells: dict[PurePosixPath, tuple[str, str]] = {}
    for duplicate_set in duplicates:
        first, second = duplicate_set.entries[:2]
        for entry in duplicate_set.entries:
            duplicate = second if entry is first else first
            duplicate_cells.setdefault(entry.file, (str(duplicate_set.duplicate_type), str(duplicate.file)))

    def create_row(entry: Entry) -> CheckedFile:
        duplicate_type, duplicate_file = duplicate_cells.get(entry.file, (None, None))
        return CheckedFile(
            file=str(entry.file),
            label=entry.label,
            patient=entry.patient,
            status=str(entry.problem or OK),
            eye=entry.eye or None,
            sheet_row=entry.row or None,
            likeness=duplicate_type,
            duplicate_of=duplicate_file,
        )

    sample_rows = (_add_sample_cells(create_row(sample.entry), sample) for sample in dataset.samples)
    return sorted([*sample_rows, *map(create_row, dataset.exclusions)], key=lambda row: row.file)


def _add_sample_cells(row: CheckedFile, sample: Sample) -> CheckedFile:
    disc = sample.crop.disc
    return replace(
        row,
        x=round(disc.x, 1),
        y=round(disc.y, 1),
        diameter=round(disc.diameter, 1),
        confidence=round(disc.confidence, 3),
        corrected=sample.crop.is_corrected,
        group=sample.group,
    )
