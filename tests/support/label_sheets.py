"""Create sites of empty image files, and read their labels."""

import pytest
from openpyxl import Workbook

from glaucofed_client.datasets.catalog import detect_layout
from glaucofed_client.labels.layout import Layout
from glaucofed_client.labels.listing import list_entries
from glaucofed_client.labels.normalization import normalize_id
from glaucofed_common.core.errors import GlaucofedError

GLAUCOMA, NORMAL = "glaucoma", "normal"
EYE_LABELS = {"P1_OD.jpg": GLAUCOMA, "P1_OS.jpg": NORMAL, "P2_OD.jpg": NORMAL, "P2_OS.jpg": GLAUCOMA}
IMAGE_LABELS = {"a.jpg": GLAUCOMA, "b.jpg": NORMAL, "c.jpg": GLAUCOMA, "d.jpg": NORMAL}
PATIENT_PATTERN_SETTING = "patient_pattern = '^(P\\d+)_'\n"


def create_site(directory, files, sheet=None, settings=None):
    for name in files:
        (directory / name).parent.mkdir(parents=True, exist_ok=True)
        (directory / name).touch()
    for name, text in {"labels.csv": sheet, "site.toml": settings}.items():
        if text is not None:
            (directory / name).write_bytes(text.encode())
    return directory


def save_workbook(path, rows, merged_ranges=()):
    workbook = Workbook()
    for row in rows:
        workbook.active.append(row)
    for cell_range in merged_ranges:
        workbook.active.merge_cells(cell_range)
    workbook.save(path)


def read_entries(directory):
    return list_entries(directory, Layout().apply_site_file(directory))


def read_labels(directory):
    return {str(entry.file): entry.label for entry in read_entries(directory) if not entry.problem}


def read_patients(directory):
    """Return the first letters of each patient's file names."""
    patients = {}
    for entry in read_entries(directory):
        if entry.patient and not entry.problem:
            patients.setdefault(normalize_id(entry.patient), []).append(entry.file.name[0])
    return sorted(map("".join, patients.values()))


def read_notes(directory):
    return " ".join({note for entry in read_entries(directory) for note in entry.notes})


def apply_proposal(directory, expected_message):
    """Assert that reading `directory` fails, and save the `site.toml` that the error proposes."""
    with pytest.raises(GlaucofedError, match=expected_message) as error:
        read_entries(directory)
    (directory / "site.toml").write_text(str(error.value).split("site.toml:\n")[-1], encoding="utf-8")


def create_and_list_site(directory, files, *, labels_csv=None, site_toml=None):
    """Return, by file, the reason for its exclusion or its label and patient id."""
    create_site(directory, files, labels_csv, site_toml)
    entries = list_entries(directory, detect_layout(directory))
    return {str(entry.file): entry.problem or (entry.label, entry.patient) for entry in entries}
