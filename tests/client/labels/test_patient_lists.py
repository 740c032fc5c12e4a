"""Patients and eyes of unlabelled directories."""

from pathlib import PurePosixPath

import pytest

from glaucofed import GlaucofedError
from glaucofed_client.labels.entries import Entry
from glaucofed_client.labels.layout import Layout
from glaucofed_client.labels.listing import list_unlabelled_entries
from glaucofed_client.labels.patient_lists import identify_patients
from support.label_sheets import create_site


def read_patients_and_eyes(directory):
    entries = list_unlabelled_entries(directory, Layout().apply_site_file(directory))
    patients = identify_patients(entries).names
    return {str(entry.file): (patients[entry.file], entry.eye) for entry in entries}


@pytest.mark.parametrize(
    "template",
    [
        "{patient}_{od}.jpg",
        "{patient}{od}.jpg",
        "{patient}-{right} (2).jpg",
        "{patient}_{od}_20240131_1015{index:02}.jpg",
        "{patient}_20240131_1015{index:02}_{od}.jpg",
        "{patient}/2024-01-31 10.15.{index:02} {od}.jpg",
        "{od}_{patient}.jpg",
        "{od}/{patient}.jpg",
        "export/{patient}/{right} eye.jpg",
        "{patient}/{od}/IMG_10{index}.jpg",
        "{patient}/{patient}_{od}_macula.jpg",
        "2024-01-31/{od}/{patient}.jpg",
        "images/{label}/{patient}_{od}.jpg",
    ],
)
def test_paths_give_patient_and_eye(tmp_path, template):
    images = [(patient, *eye) for patient in ("P17", "P18") for eye in (("OD", "right"), ("OS", "left"))]
    expected = {
        template.format(patient=patient, od=od, right=eye, index=i, label=("glaucoma", "normal")[i % 2]): (patient, eye)
        for i, (patient, od, eye) in enumerate(images)
    }
    assert read_patients_and_eyes(create_site(tmp_path, expected)) == expected


@pytest.mark.parametrize(
    "files",
    [
        ["IMG_OD_1.jpg", "IMG_OS_2.jpg"],
        ["20240131_OD_1.jpg", "20240131_OS_2.jpg"],
        ["north_OD_P1.jpg", "north_OS_P2.jpg"],
        ["camera1/OD/417.jpg", "camera1/OS/418.jpg"],
        ["north/1_left.jpg", "south/1_right.jpg"],
        ["glaucoma/1_left.jpg", "normal/1_left.jpg"],
        ["monday/OD/IMG_0001.jpg", "monday/OD/IMG_0003.jpg", "monday/OS/IMG_0002.jpg", "monday/OS/IMG_0004.jpg"],
        ["north_20240131_101500_OD.jpg", "north_20240131_111500_OS.jpg"],
        [f"camera1_20240131_10{index:02}00_OD.jpg" for index in range(20)],
        ["P1_1.jpg", "P1_2.jpg"],
        [f"camera1_OD_{index}.jpg" for index in range(20)],
    ],
)
def test_paths_do_not_join_different_patients(tmp_path, files):
    assert len({patient for patient, _ in read_patients_and_eyes(create_site(tmp_path, files)).values()}) == len(files)


@pytest.mark.parametrize(
    "sheet",
    [
        "image,patient,eye\n1.jpg,A,OD\n2.jpg,A,OS\n3.jpg,B,OD\n",
        "patient;right photo;left photo\nA;1.jpg;2.jpg\nB;3.jpg;\n",
        "image,patient,side,label,split\n1,A,R,suspect,x\n2,A,L,,\n3,B,R,?,\n",
    ],
)
def test_sheet_gives_patient_and_eye(tmp_path, sheet):
    expected = {"1.jpg": ("A", "right"), "2.jpg": ("A", "left"), "3.jpg": ("B", "right")}
    assert read_patients_and_eyes(create_site(tmp_path, expected, sheet)) == expected


def test_file_without_row_keeps_unrelated_id_separate(tmp_path):
    create_site(tmp_path, ["5_left.jpg", "1_right.jpg"], "image,patient\n5_left.jpg,1\n")
    assert read_patients_and_eyes(tmp_path) == {"5_left.jpg": ("1", "left"), "1_right.jpg": ("1_right.jpg", "right")}


def test_contradicted_eye_is_unknown(tmp_path):
    create_site(tmp_path, ["a_OD.jpg"], "image,patient,eye\na_OD.jpg,A,OS\n")
    assert read_patients_and_eyes(tmp_path) == {"a_OD.jpg": ("A", "")}


def test_unmatched_patient_pattern_is_rejected(tmp_path):
    with pytest.raises(GlaucofedError, match="matches no image"):
        read_patients_and_eyes(create_site(tmp_path, ["a.jpg"], settings="patient_pattern = 'P(\\d+)'"))


def test_shared_and_rounded_ids_do_not_join_people():
    entries = [
        *(Entry(PurePosixPath(f"{name}.dcm"), patient="7", identity={"IssuerOfPatientID": name}) for name in "NS"),
        *(Entry(PurePosixPath(f"{name}.jpg"), patient="1.23457E+11") for name in "ab"),
    ]
    assert list(identify_patients(entries).names.values()) == ["7 (N)", "7 (S)", "a.jpg", "b.jpg"]


@pytest.mark.parametrize(
    ("files", "expected_note"),
    [
        (["Smith/IMG_0001_OD.jpg", "Smith/IMG_0002_OS.jpg"], "the other eye can be in another row"),
        (["IMG_1.jpg"], "the other eye can be in another row"),
        (["day1/OD/IMG_0001.jpg", "day1/OD/IMG_0003.jpg", "day1/OS/IMG_0002.jpg"], "can show several people"),
        (["007_OD.jpg", "7_OS.jpg"], "'007' and '7' are read as one patient"),
    ],
)
def test_uncertain_patient_has_note(files, expected_note):
    patients = identify_patients([Entry(PurePosixPath(file)) for file in files])
    assert all(expected_note in " ".join(patients.patient_notes[name]) for name in patients.names.values())


def test_cell_lists_several_files(tmp_path):
    expected = {"a.jpg": ("P1", "left"), "b.jpg": ("P1", "left"), "c.jpg": ("P1", "right")}
    create_site(tmp_path, expected, "patient,left,right\nP1,a.jpg; b.jpg,c.jpg\n")
    assert read_patients_and_eyes(tmp_path) == expected


def test_note_proposes_settings_for_eye_codes(tmp_path):
    create_site(tmp_path, ["a.jpg", "b.jpg"], "patient,image,eye\nP1,a.jpg,1\nP1,b.jpg,2\n")
    (note,) = list_unlabelled_entries(tmp_path, Layout())[0].notes
    (tmp_path / "site.toml").write_text(note.split("site.toml:\n")[-1])
    assert read_patients_and_eyes(tmp_path) == {"a.jpg": ("P1", "right"), "b.jpg": ("P1", "left")}
