"""The record of a site's file before its pixels are decoded."""

from collections import Counter
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace
from enum import StrEnum
from pathlib import PurePosixPath
from typing import Self

from glaucofed_client.imaging.errors import ImageRejection
from glaucofed_client.imaging.reader import IMAGE_SUFFIXES
from glaucofed_client.labels.layout import EXCLUDE
from glaucofed_client.labels.terms import find_eye, parse_eye
from glaucofed_common.core.enums import Label, SplitName
from glaucofed_common.wire.replies import Counts

LATERALITY = "laterality"  # a key of `Entry.details` for every DICOM file; its value is empty if no tag gives the eye


class Excluded(StrEnum):
    """Reasons for excluding a file from a study, other than those of `ImageRejection`."""

    IGNORED = "in a folder of masks or other material"
    NO_LABEL = "no label"
    OTHER_DIAGNOSIS = "neither glaucoma nor normal"
    CONFLICTING_ROWS = "conflicting labels or patient ids"
    MISSING = "in the label sheet, but no such file"
    NO_PATIENT = "no patient id"
    OPPOSITE_LABELS = "duplicate with the opposite label"
    AT_TWO_HOSPITALS = "kept out of testing, since another hospital has this patient's photograph"
    ACROSS_SPLIT = "linked to a patient on another side of the split"
    RESERVED_FOR_TEST = "reserved for testing by the split column"
    SEEN_BY_MODEL = "kept out of testing, since an earlier model has seen this patient"
    RESERVED_FOR_TRAINING = "reserved for training by the split column"


@dataclass(frozen=True, slots=True)
class Entry:
    """A file, or a sheet row whose file is missing.

    Attributes:
        file: The path relative to the data directory.
        label: None if the file has no usable label.
        patient: The patient id, if there is one.
        problem: The reason for the file's exclusion, or None if it is usable.
        details: The label sheet's other columns, by heading.
        row: The file's location in the label sheet, such as `row 3`.
        split: From the label sheet's split column. None if there is no such column or the cell is empty.
        notes: Warnings about how the label or the patient id was read.
        identity: DICOM tags that distinguish people with the same patient id.
        sheet_eyes: The unparsed eye of each sheet row that names the file.
        sheet_patients: The patient id of each sheet row that names the file.
        dicom_patient: The PatientID tag, over which a sheet and `patient_pattern` take precedence.
    """

    file: PurePosixPath
    label: Label | None = None
    patient: str | None = None
    problem: Excluded | ImageRejection | None = None
    details: Mapping[str, str] = field(default_factory=dict, compare=False)
    row: str = field(default="", compare=False)
    split: SplitName | None = None
    notes: tuple[str, ...] = field(default=(), compare=False)
    identity: Mapping[str, str] = field(default_factory=dict, compare=False)
    sheet_eyes: tuple[str, ...] = field(default=(), compare=False)
    sheet_patients: tuple[str, ...] = field(default=(), compare=False)
    dicom_patient: str = field(default="", compare=False)

    @property
    def file_eye(self) -> str:
        """The eye from the DICOM tags, the file name or the innermost directory that names one, or an empty string."""
        return self.details.get(LATERALITY) or self._path_eye

    @property
    def eye(self) -> str:
        """`RIGHT` or `LEFT`. It is empty if the eye is unknown, or if the tags, the path and the sheet disagree."""
        eyes = {eye for _, eye in self._eye_sources}
        return eyes.pop() if len(eyes) == 1 else ""

    @property
    def eye_conflict(self) -> str:
        """A message with the eye of each source if they disagree, and otherwise an empty string."""
        sources = ", ".join(f"{eye} in the {source}" for source, eye in self._eye_sources)
        return f"{self.file}: the eye is {sources}" if sources and not self.eye else ""

    @property
    def _path_eye(self) -> str:
        return next(filter(None, map(find_eye, (self.file.stem, *reversed(self.file.parent.parts)))), "")

    @property
    def _eye_sources(self) -> list[tuple[str, str]]:
        sources = [("DICOM tags", self.details.get(LATERALITY)), ("path", self._path_eye)]
        sources += [("sheet", parse_eye(value)) for value in self.sheet_eyes]
        return [(source, eye) for source, eye in dict.fromkeys(sources) if eye]

    @property
    def is_image(self) -> bool:
        """Whether the file has an image suffix or is a DICOM file."""
        return self.file.suffix.lower() in IMAGE_SUFFIXES or LATERALITY in self.details

    def assign_label(self, label: str | None) -> Self:
        """Return a copy with the label, or with the reason why it has none.

        Args:
            label: A result of `LabelValues.parse_label`.
        """
        if label is None:
            return replace(
                self, label=None, problem=Excluded.NO_LABEL if self.is_image else ImageRejection.NOT_AN_IMAGE
            )
        if label == EXCLUDE:
            return replace(self, label=None, problem=Excluded.OTHER_DIAGNOSIS)
        return replace(self, label=Label(label), problem=None)


def count_labels(entries: Iterable[Entry]) -> Counts:
    """Count `entries` by label, including those without one.

    Args:
        entries: Entries of one data directory.
    """
    return Counts(**Counter(entry.label or "unlabelled" for entry in entries))
