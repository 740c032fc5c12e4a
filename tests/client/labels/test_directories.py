"""Labels from the names of directories."""

import re

import pytest

from glaucofed_common.core.errors import GlaucofedError
from support.label_sheets import (
    GLAUCOMA,
    NORMAL,
    apply_proposal,
    create_and_list_site,
    create_site,
    read_labels,
    read_notes,
)


def test_class_directories(tmp_path):
    files = [
        "Glaucoma/a.jpg",
        "train/Non-Glaucoma/1/b.PNG",
        "suspect/c.jpg",
        "notes.txt",
        "Glaucoma/._a.jpg",
        "Thumbs.db",
    ]
    assert create_and_list_site(tmp_path, files) == {
        "Glaucoma/a.jpg": ("glaucoma", None),
        "train/Non-Glaucoma/1/b.PNG": ("normal", None),
        "suspect/c.jpg": "no label",
        "notes.txt": "not a supported image file",
    }


def test_numeric_class_directories(tmp_path):
    assert create_and_list_site(tmp_path, ["0/a.jpg", "1/b.jpg"]) == {
        "0/a.jpg": ("normal", None),
        "1/b.jpg": ("glaucoma", None),
    }
    with pytest.raises(GlaucofedError, match="no labelled photographs"):
        create_and_list_site(tmp_path, ["2/c.jpg"])


@pytest.mark.parametrize(
    "expected",
    [
        {"Glaucoma/0/a.jpg": NORMAL, "Glaucoma/1/b.jpg": GLAUCOMA},
        {"Glaucoma/train/no/a.jpg": NORMAL, "Glaucoma/train/yes/b.jpg": GLAUCOMA, "Glaucoma/test/yes/c.jpg": GLAUCOMA},
        {"Glaucoma/normal/a.jpg": NORMAL, "Glaucoma/glaucoma/b.jpg": GLAUCOMA, "Glaucoma/cataract/c.jpg": None},
        {"glaucoma/0/a.jpg": GLAUCOMA, "glaucoma/1/b.jpg": GLAUCOMA, "normal/0/c.jpg": NORMAL},
    ],
)
def test_outer_directory_is_not_class(tmp_path, expected):
    assert read_labels(create_site(tmp_path, expected)) == {name: label for name, label in expected.items() if label}


def test_single_class_subdirectories_are_rejected(tmp_path):
    files = ["Glaucoma/early/a.jpg", "Glaucoma/late/b.jpg"]
    apply_proposal(create_site(tmp_path, files), "'early', 'late' could be the classes")
    assert read_labels(tmp_path) == dict.fromkeys(files, GLAUCOMA)


@pytest.mark.parametrize(
    "subdirectory",
    [
        "Glaucoma/suspect",
        "Glaucoma/train/GlaucomaSuspects/P1",
        "Glaucoma/OHT",
        "Glaucoma/stage 0",
        "Glaucoma/grade_0",
        "Glaucoma/early?",
        "Glaucoma/healthy_eyes",
        "normal/diabetic retinopathy",
        "normal/POAG",
    ],
)
def test_other_diagnosis_subdirectory_is_rejected(tmp_path, subdirectory):
    expected = {"Glaucoma/a.jpg": GLAUCOMA, "normal/b.jpg": NORMAL}
    apply_proposal(create_site(tmp_path, [*expected, f"{subdirectory}/c.jpg"]), "name another diagnosis")
    assert read_labels(tmp_path) == expected


def test_stage_and_patient_subdirectories_inherit_label(tmp_path):
    names = ["early", "P001", "normal tension", "OD", "Topcon"]
    expected = {f"glaucoma/{name}/a.jpg": GLAUCOMA for name in names} | {"normal/b.jpg": NORMAL}
    assert read_labels(create_site(tmp_path, expected)) == expected
    assert re.findall(r"directory '(.*?)' inherits", read_notes(tmp_path)) == ["glaucoma/Topcon"]


def test_excluded_directory_does_not_disable_codes(tmp_path):
    expected = {"Glaucoma/0/a.jpg": NORMAL, "Glaucoma/1/b.jpg": GLAUCOMA}
    create_site(tmp_path, [*expected, "Glaucoma/suspect/c.jpg"], None, "labels.exclude = ['suspect']")
    assert read_labels(tmp_path) == expected


def test_numbered_unknown_subdirectory_is_reported(tmp_path):
    names = ["3_Stargardt", "2024-01-31", "batch 2", "stage 2", *(f"P{index}" for index in range(9))]
    create_site(tmp_path, [*(f"glaucoma/{name}/a.jpg" for name in names), "normal/b.jpg"])
    assert re.findall(r"directory '(.*?)' inherits", read_notes(tmp_path)) == ["glaucoma/3_Stargardt"]
