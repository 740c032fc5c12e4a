"""Label sheets that describe each eye separately."""

import pytest

from glaucofed_common.core.errors import GlaucofedError
from support.label_sheets import (
    EYE_LABELS,
    GLAUCOMA,
    IMAGE_LABELS,
    NORMAL,
    PATIENT_PATTERN_SETTING,
    apply_proposal,
    create_site,
    read_entries,
    read_labels,
    read_notes,
    read_patients,
    save_workbook,
)


@pytest.mark.parametrize("settings", ["", "[sheet]\nlabel_column = 2"])
@pytest.mark.parametrize(
    "header",
    [
        "Patient,Diagnosis OD,Diagnosis OS",
        "ID,RightLabel,LeftLabel",
        "Patient,Glaucoma (R),Glaucoma (L)",
        "Nummer,glaucoma_re,glaucoma_le",
        "Patient,Right eye,Left eye",
        "patient,diagnosisod,diagnosisos",
        "Patient,Befund rechts,Befund links",
        "Patient,Glaucoma,\n,O.D.,O.S.",
        "Exported by R. Smith\n,Right eye,Left eye\nPatient,Diagnosis,Diagnosis",
    ],
)
def test_per_eye_label_columns(tmp_path, header, settings):
    create_site(
        tmp_path, EYE_LABELS, f"{header}\nP1,glaucoma,normal\nP2,normal,glaucoma\n", PATIENT_PATTERN_SETTING + settings
    )
    assert read_labels(tmp_path) == EYE_LABELS


@pytest.mark.parametrize(
    "sheet",
    [
        "Patient,Glaucoma,Glaucoma OD,Glaucoma OS\nP1,1,1,0\nP2,1,0,1",
        "Patient,Diagnosis,Dx OD,Dx OS\nP1,1,1,0\nP2,1,0,1",
        "image,Diagnosis OD,Diagnosis OS\nP1_OD,1,0\nP1_OS,1,0\nP2_OD,0,1\nP2_OS,0,1",
        "ID,Left-Fundus,Right-Fundus,Left-label,Right-label\n1,P1_OS.jpg,P1_OD.jpg,N,G\n2,P2_OS.jpg,P2_OD.jpg,G,N",
        "OD,OS,Diagnosis OD,Diagnosis OS\nP1_OD.jpg,P1_OS.jpg,1,0\nP2_OD.jpg,P2_OS.jpg,0,1",
    ],
)
def test_per_eye_columns_take_precedence(tmp_path, sheet):
    assert read_labels(create_site(tmp_path, EYE_LABELS, sheet, PATIENT_PATTERN_SETTING)) == EYE_LABELS


def test_single_eye_column_skips_fellow_eye(tmp_path):
    create_site(tmp_path, EYE_LABELS, "Patient,Diagnosis OD\nP1,1\nP2,0", PATIENT_PATTERN_SETTING)
    assert read_labels(tmp_path) == {"P1_OD.jpg": GLAUCOMA, "P2_OD.jpg": NORMAL}


def test_per_eye_labels_require_image_eye(tmp_path):
    create_site(tmp_path, ["a.jpg"], "image,Diagnosis OD,Diagnosis OS\na,1,0")
    with pytest.raises(GlaucofedError, match="row 2: each eye has a label, but the eye of 'a' is unknown"):
        read_entries(tmp_path)
    assert read_labels(create_site(tmp_path, [], "image,eye,Diagnosis OD,Diagnosis OS\na,L,1,0")) == {"a.jpg": NORMAL}


@pytest.mark.parametrize(
    ("rows", "merged_ranges"),
    [
        ([["Patient", "Glaucoma"], [None, "OD", "OS"], ["P1", "yes", "no"], ["P2", "no", "yes"]], ["B1:C1", "A1:A2"]),
        (
            [
                [None, "Right eye", None, "Left eye"],
                ["Patient", "IOP", "Diagnosis", "IOP", "Diagnosis"],
                ["P1", 25, GLAUCOMA, 14, NORMAL],
                ["P2", 13, NORMAL, 27, GLAUCOMA],
            ],
            [],
        ),
        (
            [
                ["Patient", "Eye", "Dx"],
                ["P1", "OD", GLAUCOMA],
                [None, "OS", NORMAL],
                ["P2", "OD", NORMAL],
                [None, "OS", GLAUCOMA],
            ],
            ["A2:A3", "A4:A5"],
        ),
    ],
)
def test_merged_headings_and_cells(tmp_path, rows, merged_ranges):
    save_workbook(create_site(tmp_path, EYE_LABELS, None, PATIENT_PATTERN_SETTING) / "labels.xlsx", rows, merged_ranges)
    assert read_labels(tmp_path) == EYE_LABELS


@pytest.mark.parametrize("heading", ["Eye (OD/OS)", "OD/OS", "Affected eye", "exam_eye", "Auge", "x"])
def test_eye_column_detected_by_values(tmp_path, heading):
    create_site(
        tmp_path, EYE_LABELS, f"Patient,Dominant eye,{heading},Dx\nP1,L,OD,1\nP2,R,left,1", PATIENT_PATTERN_SETTING
    )
    assert read_labels(tmp_path) == {"P1_OD.jpg": GLAUCOMA, "P2_OS.jpg": GLAUCOMA}


@pytest.mark.parametrize("heading", ["exam_eye", "Eye examined", "Eye (1=right)", "OD/OS"])
def test_unknown_eye_codes_are_rejected(tmp_path, heading):
    create_site(tmp_path, EYE_LABELS, f"Patient,{heading},Dx\nP1,1,1\nP2,2,0", PATIENT_PATTERN_SETTING)
    with pytest.raises(GlaucofedError, match="row 2: the eye '1' is unknown"):
        read_entries(tmp_path)


@pytest.mark.parametrize("header", ["Patient,Dx,", "Patient,Dx,Fellow eye diagnosis"])
def test_second_label_column_requires_eye(tmp_path, header):
    with pytest.raises(GlaucofedError, match="several columns could be the label_column"):
        read_entries(create_site(tmp_path, EYE_LABELS, f"{header}\nP1,1,0\nP2,0,1", PATIENT_PATTERN_SETTING))


def test_eye_from_section_title(tmp_path):
    sheet = "Right eyes\nPatient,Dx\nP1,1\nP2,0\n\nLeft eyes,\nPatient,Dx\nP1,0\nP2,1"
    assert read_labels(create_site(tmp_path, EYE_LABELS, sheet, PATIENT_PATTERN_SETTING)) == EYE_LABELS


def test_eye_from_directory_name(tmp_path):
    expected = {"P1/OD/a.jpg": GLAUCOMA, "P1/OS/b.jpg": NORMAL}
    create_site(tmp_path, expected, "Patient,Eye,Dx\nP1,OD,1\nP1,OS,0")
    apply_proposal(tmp_path, "row 2 has 'P1', and a file is 'P1/OD/a.jpg'")
    assert read_labels(tmp_path) == expected


@pytest.mark.parametrize(
    "sheet",
    [
        "Eye ID;Final Label;Fellow Eye ID\na;RG;b\nb;NRG;\nc;RG;x\nd;NRG;x",
        "Left image,Right image,Left label,Right label\na,b,1,0\nc,d,1,0",
    ],
)
def test_fellow_eyes_share_patient(tmp_path, sheet):
    create_site(tmp_path, IMAGE_LABELS, sheet)
    assert (read_labels(tmp_path), read_patients(tmp_path)) == (IMAGE_LABELS, ["ab", "cd"])


@pytest.mark.parametrize(
    ("heading", "right", "left", "is_rejected"),
    [
        ("which", "right only", "left eye only", False),
        ("which", "right side", "worse on the left", True),
        ("exam_eye", "1", "2", True),
        ("Eye (1=left)", "2", "1", True),
    ],
)
def test_eye_values_label_one_eye(tmp_path, heading, right, left, is_rejected):
    create_site(tmp_path, EYE_LABELS, f"patient,dx,{heading}\nP1,1,{right}\nP2,1,{left}", PATIENT_PATTERN_SETTING)
    if is_rejected:
        apply_proposal(tmp_path, "the eye .* is unknown")
    assert read_labels(tmp_path) == {"P1_OD.jpg": GLAUCOMA, "P2_OS.jpg": GLAUCOMA}


def test_file_in_column_of_other_eye_is_excluded_if_labels_differ(tmp_path):
    header = "patient,left image,right image,left label,right label"
    create_site(tmp_path, EYE_LABELS, f"{header}\nP1,P1_OD.jpg,P1_OS.jpg,0,1\nP2,P2_OD.jpg,P2_OS.jpg,0,0")
    assert read_labels(tmp_path) == {"P2_OD.jpg": NORMAL, "P2_OS.jpg": NORMAL}
    assert "P1_OD.jpg: the eye is right in the path, left in the sheet" in read_notes(tmp_path)
