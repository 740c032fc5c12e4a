"""Rejection of malformed sheets and of contradictory label codes."""

import re
import zipfile

import pytest

from glaucofed_common.core.errors import GlaucofedError
from support.label_sheets import (
    GLAUCOMA,
    IMAGE_LABELS,
    NORMAL,
    apply_proposal,
    create_site,
    read_entries,
    read_labels,
    read_notes,
    save_workbook,
)


def test_unclosed_quote_is_rejected(tmp_path):
    with pytest.raises(GlaucofedError, match="row 2 opens a double quote"):
        read_entries(create_site(tmp_path, IMAGE_LABELS, 'image,note,label\na,"5 mm,1\nb,x,0\nc,"y",0\nd,x,1'))


@pytest.mark.parametrize(
    "sheet",
    [
        "image,note,cataract,glaucoma\na,clear,0,1\nb,hazy, repeat,1,0",
        "image,note,cataract,glaucoma,comment\na,clear,0,1,\nb,hazy, repeat,1,0,",
        "image,label\na,normal\nb,glaucoma, suspected",
        "image,label,patient,comment\na,1,1016,x\nb,0,1,017,y",
    ],
)
def test_surplus_field_is_rejected(tmp_path, sheet):
    with pytest.raises(GlaucofedError, match=r":\n  row 3 has \d fields$"):
        read_entries(create_site(tmp_path, IMAGE_LABELS, sheet))


@pytest.mark.parametrize(
    "sheet",
    [
        "image,note,glaucoma,cataract\na,clear,1,0\nb,0,1",
        "image,age,sex,label,camera,quality\na,50,F,1,Canon,4\nb,0,Canon,1",
        "image,age,label,cataract\na,50,,\nb,0,1",
        "image,Diagnosis OD,Diagnosis OS\na,1,0\nb,1",
        "image,label,patient,split\na,1,P1,train\nb,0,test",
        "image,label,patient,age\na,1,P1,61\nb,0,55",
        "image,label,age,split\na,1,61,train\nb,0,test",
    ],
)
def test_missing_field_is_rejected(tmp_path, sheet):
    with pytest.raises(GlaucofedError, match=r"rows have fewer.*\n  row 3 has \d fields$"):
        read_entries(create_site(tmp_path, IMAGE_LABELS, sheet))


def test_class_name_contradicts_code(tmp_path):
    with pytest.raises(GlaucofedError, match="'disease' contradicts the codes"):
        read_entries(create_site(tmp_path, IMAGE_LABELS, "image,label,disease\na,0,POAG\nb,1,normal"))


@pytest.mark.parametrize(
    "sheet",
    [
        "image,label,disease\na,1,cataract\nb,0,normal\nc,1,cataract\nd,0,normal",
        "image,label,disease\na,1,cataract\nb,0,\nc,1,AMD\nd,0,",
        "image,label,disease\na,1,Stargardt\nb,0,healthy\nc,1,Stargardt\nd,0,healthy",
        'image,"label (0=normal, 1=cataract)"\na,1\nb,0\nc,1\nd,0',
    ],
)
def test_code_of_other_diagnosis_is_rejected(tmp_path, sheet):
    apply_proposal(create_site(tmp_path, IMAGE_LABELS, sheet), "(cataract|AMD|Stargardt).* by default 1 is glaucoma")
    assert read_labels(tmp_path) == {"b.jpg": NORMAL, "d.jpg": NORMAL}
    assert read_labels(create_site(tmp_path, [], None, "labels.glaucoma = [1]")) == IMAGE_LABELS


@pytest.mark.parametrize(
    "sheet",
    [
        "image,label,type\na,1,POAG\nb,0,normal\nc,1,early\nd,0,normal",
        "image,label,note\na,1,cataract\nb,0,cataract\nc,1,cataract\nd,0,",
        "image,glaucoma,note\na,1,cataract\nb,0,\nc,1,cataract\nd,0,",
        "image,age,label,comment\na,50,1\nb,61,0\nc,72,1\nd,83,0",
        "image,label,camera\na,1,Topcon\nb,0\nc,1\nd,0,Canon",
        "image,label,patient,age\na,1,P1,61\nb,0,P10\nc,1,P3\nd,0,P4,70",
        "image,label,patient,comment\na,1,P1,x\nb,0,P2,hazy, repeat\nc,1,P3\nd,0,P4,",
        "image,label\na,Glaucoma.\nb,normal.\nc,1\nd,0",
    ],
)
def test_consistent_sheet_is_accepted(tmp_path, sheet):
    assert read_labels(create_site(tmp_path, IMAGE_LABELS, sheet)) == IMAGE_LABELS


def test_uncalculated_formula_is_rejected(tmp_path):
    path = create_site(tmp_path, IMAGE_LABELS) / "labels.xlsx"
    save_workbook(path, [["image", "votes", "glaucoma"], ["a", 2, "=IF(B2=2,1,0)"]])
    with zipfile.ZipFile(path) as archive:
        members = {name: archive.read(name) for name in archive.namelist()}

    def store_result(value):
        with zipfile.ZipFile(path, "w") as archive:
            for name, content in members.items():
                archive.writestr(name, re.sub(rb"</f><v ?(/>|></v>)", b"</f><v>%b</v>" % value, content))

    for placeholder in (b"", b"0"):
        store_result(placeholder)
        with pytest.raises(GlaucofedError, match="no result for the formula in row 2 of the column 'glaucoma'"):
            read_entries(tmp_path)
    store_result(b"1")
    assert read_labels(tmp_path) == {"a.jpg": GLAUCOMA}


def test_workbook_format_detected_from_content(tmp_path):
    save_workbook(create_site(tmp_path, ["a.jpg"]) / "export.xls", [["image", "label"], ["a", 1]])
    assert read_labels(tmp_path) == {"a.jpg": GLAUCOMA}


@pytest.mark.parametrize("encoding", ["cp1252", "utf-16"])
def test_non_utf8_rejected_only_in_label_sheet(tmp_path, encoding):
    expected = {"glaucoma/a.jpg": GLAUCOMA, "normal/b.jpg": NORMAL}
    (create_site(tmp_path, expected) / "log.csv").write_text("Datum;Gerät\n1.2.2025;45°", encoding=encoding)
    assert read_labels(tmp_path) == expected
    (tmp_path / "log.csv").write_text("image;patient\na;Müller", encoding=encoding)
    with pytest.raises(GlaucofedError, match="not UTF-8"):
        read_entries(tmp_path)


@pytest.mark.parametrize(
    ("sheet_directory", "actual_directory"),
    [("2023", "2024"), ("visit 1/images", "visit 2/images"), ("OD", "OS"), ("train", "test")],
)
def test_paths_of_another_batch_are_rejected(tmp_path, sheet_directory, actual_directory):
    sheet = f"image,label\nD:/study/{sheet_directory}/a.jpg,1\nD:/study/{sheet_directory}/b.jpg,0"
    with pytest.raises(GlaucofedError, match=r"No row of .* names a file"):
        read_entries(create_site(tmp_path, [f"{actual_directory}/{name}.jpg" for name in "ab"], sheet))


def test_paths_of_another_machine_are_reported(tmp_path):
    expected = {"photos/a.jpg": GLAUCOMA, "photos/b.jpg": NORMAL}
    assert read_labels(create_site(tmp_path, expected, "image,label\nD:\\x\\a.jpg,1\nD:\\x\\b.jpg,0")) == expected
    assert "is read as photos/a.jpg" in read_notes(tmp_path)
