"""Selection of a site's label source."""

import pytest

from glaucofed import check
from glaucofed_client.imaging.errors import ImageRejection
from support.images import write_eye_image
from support.label_sheets import GLAUCOMA, NORMAL, apply_proposal, create_site, read_entries, read_labels


def test_multiple_label_sheets_are_rejected(tmp_path):
    create_site(tmp_path, ["a.jpg"], "image,label\na,1")
    (tmp_path / "old.csv").write_text("image,label\na,0")
    apply_proposal(tmp_path, "several label sheets")
    assert read_labels(tmp_path) == {"a.jpg": GLAUCOMA}


@pytest.mark.parametrize("sheet", ["Foto,Befund\na,glaucoma\nb,normal", "image,cup\na,1\nb,0"])
def test_sheet_overrides_single_class_directory(tmp_path, sheet):
    expected = {"Glaucoma/a.jpg": GLAUCOMA, "Glaucoma/b.jpg": NORMAL}
    create_site(tmp_path, expected, sheet)
    if "cup" in sheet:
        apply_proposal(tmp_path, "may not be labels")
    assert read_labels(tmp_path) == expected


def test_sheet_overrides_numeric_directories(tmp_path):
    expected = {"0/a.jpg": GLAUCOMA, "0/b.jpg": NORMAL, "1/c.jpg": GLAUCOMA, "1/d.jpg": NORMAL}
    assert read_labels(create_site(tmp_path, expected, "key,class\na,RG\nb,NRG\nc,RG\nd,NRG")) == expected
    apply_proposal(create_site(tmp_path, [], "key,y\na,1\nb,0\nc,1\nd,0"), "may not be labels")
    assert read_labels(tmp_path) == expected
    assert list(read_labels(create_site(tmp_path, [], None, "sheet.label_column = ''")).values()) == [
        NORMAL,
        NORMAL,
        GLAUCOMA,
        GLAUCOMA,
    ]


def test_broken_symlink_is_unreadable(tmp_path):
    (create_site(tmp_path, ["normal/a.jpg"]) / "share").symlink_to(tmp_path / "unmounted")
    assert [entry.problem for entry in read_entries(tmp_path)] == [None, ImageRejection.UNREADABLE]


def test_check_reports_split_conflict(tmp_path):
    for seed, name in enumerate("abc"):
        write_eye_image(tmp_path / f"{name}.png", seed)
    create_site(tmp_path, [], "image,patient,label,split\na,P1,1,train\nb,P1,1,test\nc,,0,test")
    notes = "\n".join(check(tmp_path).notes)
    assert "split column is used: 1 train, 0 validation, 1 test." in notes
    assert "patient P1: a.png (row 2) is train, and b.png (row 3) is test" in notes
    assert "require_patient_ids" in notes
