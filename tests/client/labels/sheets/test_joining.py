"""Matching a sheet's rows to files."""

import numpy as np
import pytest
from openpyxl import Workbook

from glaucofed_client.labels.entries import Excluded
from glaucofed_common.core.errors import GlaucofedError
from support.image_files import save_dicom
from support.label_sheets import (
    GLAUCOMA,
    IMAGE_LABELS,
    NORMAL,
    apply_proposal,
    create_and_list_site,
    create_site,
    read_entries,
    read_labels,
    read_patients,
)


def test_exclusion_reasons(tmp_path):
    sheet = "image,patient,label\na,1,1\nb,2,1\nb,2,0\nc,Unknown,0\nd,4,\ngone.jpg,5,1\n"
    assert create_and_list_site(tmp_path, [f"{name}.jpg" for name in "abcde"], labels_csv=sheet) == {
        "a.jpg": ("glaucoma", "1"),
        "b.jpg": "conflicting labels or patient ids",
        "c.jpg": "no patient id",
        "d.jpg": "no label",
        "e.jpg": "no label",
        "gone.jpg": "in the label sheet, but no such file",
    }


def test_row_errors_reported_together(tmp_path):
    files = ["a.jpg", "b.jpg", "x/c.jpg", "y/c.jpg"]
    with pytest.raises(
        GlaucofedError, match=r'(?s)row 2.*suspect.*row 3.*row 4.*x/c.jpg or y/c.jpg.*\["2", "suspect"\]'
    ):
        create_and_list_site(tmp_path, files, labels_csv="image,label\na,suspect\nb,2\nc,0\n")
    sheet, site = "image,label\na,suspect\nb,2\ny/c,0\n", "[labels]\nglaucoma = [2]\nexclude = ['suspect']"
    assert list(create_and_list_site(tmp_path, files, labels_csv=sheet, site_toml=site).values()) == [
        "neither glaucoma nor normal",
        ("glaucoma", None),
        "no label",
        ("normal", None),
    ]


def test_unknown_labels_listed_with_proposal(tmp_path):
    sheet = "image,label\na,1\n" + "b,suspect\n" * 30 + 'c,"say ""no"""\n'
    with pytest.raises(GlaucofedError, match=r"(?s)row 7 and 25 more: the label 'suspect'.*row 33") as error:
        create_and_list_site(tmp_path, ["a.jpg", "b.jpg", "c.jpg"], labels_csv=sheet)
    proposal = str(error.value)[str(error.value).index("[labels]") :]
    assert list(create_and_list_site(tmp_path, [], site_toml=proposal).values())[1:] == 2 * [
        "neither glaucoma nor normal"
    ]


def test_row_counter_is_not_file_name(tmp_path):
    create_site(tmp_path, ["1.jpg", "2.jpg"], "ID,Patient,Dx\n1,2,1\n2,1,0", "patient_pattern = '\\d+'")
    assert read_labels(tmp_path) == {"1.jpg": NORMAL, "2.jpg": GLAUCOMA}


def test_image_number_requires_image_heading(tmp_path):
    with pytest.raises(GlaucofedError, match=r"No row of .* names a file"):
        create_and_list_site(tmp_path, ["eye_001.png", "eye_002.png"], labels_csv="id,label\n1,G\n2,N\n")
    (tmp_path / "labels.csv").unlink()
    workbook = Workbook()
    for row in (["IMAGE NUMBER", "TILT(Y/N)", "Normal/Glaucomal"], [1, "N", "G"], [2, "Y", "N"], [3]):
        workbook.active.append(row)
    worksheet = workbook.create_sheet("Again")
    for row in (["Image ID", "Normal/Glaucomatous"], [2, "N"]):
        worksheet.append(row)
    workbook.save(tmp_path / "labels.xlsx")
    assert create_and_list_site(tmp_path, []) == {"eye_001.png": ("glaucoma", None), "eye_002.png": ("normal", None)}
    worksheet.append([1, "?"])
    workbook.save(tmp_path / "labels.xlsx")
    with pytest.raises(GlaucofedError, match="row 3 of Again"):
        create_and_list_site(tmp_path, [])


@pytest.mark.parametrize(
    ("files", "cells", "expected"),
    [
        (["2024/a.jpg", "2024/b.jpg"], ["2023/a.jpg", "2024/b.jpg"], ["2024/b.jpg"]),
        (["P2/a.jpg", "P3/b.jpg"], ["P1/a.jpg", "P3/b.jpg"], ["P3/b.jpg"]),
        (["2024/a.jpg", "2024/b.jpg"], ["2023/a.jpg", "b.jpg"], ["2024/b.jpg"]),
        (["2024/a.jpg", "2023/b.jpg"], ["2023/a.jpg", "b.jpg"], ["2023/b.jpg"]),
        (["a.jpg", "2023/b.jpg"], ["C:\\export\\2023\\a.jpg", "2023/b"], ["2023/b.jpg"]),
        (["2024/OD/a.jpg", "2023/OD/b.jpg"], ["2023/OD/a.jpg", "2023/OD/b.jpg"], ["2023/OD/b.jpg"]),
        (["images/a.jpg", "images/b.jpg"], ["x/a.jpg", "y/a.jpg", "x/b.jpg"], ["images/b.jpg"]),
        (["images/a.jpg", "images/b.jpg"], ["/old/a.jpg", "/old/b.jpg"], ["images/a.jpg", "images/b.jpg"]),
    ],
)
def test_path_matches_only_its_directory(tmp_path, files, cells, expected):
    create_site(tmp_path, files, "\n".join(["image,label", *(f"{cell},1" for cell in cells)]))
    assert list(read_labels(tmp_path)) == expected
    assert sum(entry.problem == Excluded.MISSING for entry in read_entries(tmp_path)) == len(cells) - len(expected)


def test_dicom_tags_give_patient_and_eye(tmp_path):
    pixels = np.zeros((2, 2, 3), np.uint8)
    save_dicom(tmp_path / "a/IM1", pixels, PatientID="007", ImageLaterality="R")
    save_dicom(tmp_path / "a/IM2", pixels, PatientID="007", Laterality="L")
    save_dicom(tmp_path / "b/IM1", pixels, PatientID="008")
    by_eye = "Patient ID,Eye,Diagnosis\n7,OD,yes\n7,Left,no\n8,OU,no\n"
    expected = {"a/IM1": ("glaucoma", "007"), "a/IM2": ("normal", "007"), "b/IM1": ("normal", "008")}
    assert (
        create_and_list_site(tmp_path, ["DICOMDIR"], labels_csv="file,label\na/IM1,1\na/IM2,0\nb/IM1,0\n") == expected
    )
    assert create_and_list_site(tmp_path, [], labels_csv=by_eye) == {
        name: (label, patient[-1]) for name, (label, patient) in expected.items()
    }
    with pytest.raises(GlaucofedError, match="row 3: the eye '2' is unknown"):
        create_and_list_site(tmp_path, [], labels_csv=by_eye.replace("Left", "2"))
    (tmp_path / "labels.csv").unlink()
    assert create_and_list_site(tmp_path, [], site_toml="[labels]\nglaucoma = ['a']\nnormal = ['b']")["b/IM1"] == (
        "normal",
        "008",
    )


def test_sheet_with_class_directories(tmp_path):
    files = ["glaucoma/a.jpg", "normal/b.jpg"]
    assert list(create_and_list_site(tmp_path, files, labels_csv="file,patient\na,1\nb,2\n").values()) == [
        ("glaucoma", "1"),
        ("normal", "2"),
    ]
    assert list(create_and_list_site(tmp_path, files, labels_csv="file,label\na,1\nb,1\n").values()) == [
        ("glaucoma", None),
        "conflicting labels or patient ids",
    ]


def test_codes_contradict_class_directories(tmp_path):
    expected = {"glaucoma/a.jpg": GLAUCOMA, "normal/b.jpg": NORMAL}
    apply_proposal(
        create_site(tmp_path, expected, "image,label\na,0\nb,1"), "contradicts the class directories in 2 of 2"
    )
    assert read_labels(tmp_path) == expected


@pytest.mark.parametrize("settings", ["", "label_pattern = '^(\\w+)/'"])
def test_split_sheet_supplements_path_labels(tmp_path, settings):
    create_site(tmp_path, ["glaucoma/a.jpg", "normal/b.jpg"], "image,split\na,test", settings)
    assert [(entry.label, entry.split) for entry in read_entries(tmp_path)] == [(GLAUCOMA, "test"), (NORMAL, None)]


def test_second_sheet_adds_patients_and_splits(tmp_path):
    create_site(tmp_path, IMAGE_LABELS, "image,label\na,1\nb,0\nc,1\nd,0")
    (tmp_path / "ids.csv").write_text("image,patient,split\na,1,test\nb,1,test\nc,2,train\nd,2,train")
    assert (read_labels(tmp_path), read_patients(tmp_path)) == (IMAGE_LABELS, ["ab", "cd"])
    assert [entry.split for entry in read_entries(tmp_path)] == ["test", "test", "train", "train"]
