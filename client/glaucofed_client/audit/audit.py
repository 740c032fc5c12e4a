"""Audit one site's data directory."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, fields
from pathlib import Path

from glaucofed_client.audit.contact_sheet import ContactSheet
from glaucofed_client.audit.duplicates import DuplicateSet, find_duplicate_sets
from glaucofed_client.audit.files import CheckedFile, create_file_rows
from glaucofed_client.audit.notes import collect_notes
from glaucofed_client.audit.shortcuts import Shortcut, measure_shortcuts
from glaucofed_client.data.site import Site, SiteDataset
from glaucofed_client.datasets.catalog import detect_layout
from glaucofed_client.inference.tables import OutputTable
from glaucofed_client.labels.entries import count_labels
from glaucofed_client.labels.subgroups import SampleMetadata
from glaucofed_common.core.output_guards import check_outside_data
from glaucofed_common.core.progress import Progress
from glaucofed_common.settings.machine import Machine
from glaucofed_common.settings.study import Study
from glaucofed_common.wire.replies import Counts


@dataclass(frozen=True)
class Audit:
    """The result of `audit_site`."""

    data_directory: Path
    files: Sequence[CheckedFile]
    """A row for every file, and for every row of the label sheet that has no file."""
    image_counts: Counts
    """The usable images by class."""
    patient_counts: Counts | None
    """The patients by class, or None without patient ids. A patient with glaucoma in either eye is positive."""
    mixed_patient_count: int
    """The number of patients with both labels. `patient_counts` counts them as glaucoma."""
    subgroups: Mapping[str, Mapping[str, int]]
    """The number of usable images by column and value."""
    duplicates: Sequence[DuplicateSet]
    shortcuts: Sequence[Shortcut]
    notes: Sequence[str]
    contact_sheet: Path | None
    """The image that shows `uncertain_files`, or None if there are none."""

    @property
    def uncertain_files(self) -> list[CheckedFile]:
        """The files with a missing or low-confidence disc."""
        return [file for file in self.files if file.is_uncertain]


def audit_site(data_directory: Path, output_path: Path | None, machine: Machine, progress: Progress) -> Audit:
    """Read a data directory as a study with the default preprocessing would, and describe its contents.

    Args:
        data_directory: The site's labelled images.
        output_path: The CSV file to write, if any. The contact sheet is written beside it.
        machine: The cache directory.
        progress: Receives progress and notes.

    Raises:
        GlaucofedError: If the labels or the disc corrections are invalid, or an output would be inside
            `data_directory` or would replace another file.
    """
    layout = detect_layout(data_directory)
    if output_path:
        check_outside_data(output_path, [data_directory], "--out")
    check_outside_data(machine.cache, [data_directory], "GLAUCOFED_CACHE")
    table = OutputTable(output_path, [field.name for field in fields(CheckedFile)])
    contact_sheet = ContactSheet.for_audit(data_directory, output_path, machine.cache)
    site = Site(data_directory.name, data_directory, machine)
    dataset = SiteDataset.from_site(site, layout, site.open_cache(Study()), progress)
    entries, duplicates = [sample.entry for sample in dataset.samples], find_duplicate_sets(dataset)
    categories = SampleMetadata.from_entries(entries, layout).categories
    files = create_file_rows(dataset, duplicates)
    table.write_rows(files, progress)
    return Audit(
        data_directory=data_directory,
        files=files,
        image_counts=count_labels(entries),
        patient_counts=_count_patients_by_class(dataset),
        mixed_patient_count=sum(
            len({sample.is_positive for sample in samples}) > 1 for samples in dataset.group_by_patient().values()
        ),
        subgroups={
            column: {value: int(mask.sum()) for value, mask in category.masks.items()}
            for column, category in categories.items()
        },
        duplicates=duplicates,
        shortcuts=measure_shortcuts(dataset.samples),
        notes=list(collect_notes(dataset)),
        contact_sheet=contact_sheet.write_image(data_directory, [file for file in files if file.is_uncertain]),
    )


def _count_patients_by_class(dataset: SiteDataset) -> Counts | None:
    patients = dataset.group_by_patient().values()
    positive_count = sum(any(sample.is_positive for sample in samples) for samples in patients)
    return Counts(glaucoma=positive_count, normal=len(patients) - positive_count) if patients else None
