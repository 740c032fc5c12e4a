"""Detection of a label sheet's header and columns."""

import re
import shutil
from collections import Counter

import pytest

from glaucofed_common.core.errors import GlaucofedError
from support.label_sheets import (
    GLAUCOMA,
    IMAGE_LABELS,
    NORMAL,
    apply_proposal,
    create_and_list_site,
    create_site,
    read_entries,
    read_labels,
    read_notes,
    read_patients,
)


@pytest.mark.parametrize(
    "sheet",
    [
        "image,patient,label\n01.jpg,7,glaucoma\n02.jpg,8,normal\n",
        "\ufeffImage Name;Patient ID;Diagnosis;\r\n01.JPG;7;GON+;\r\n\r\n02.jpg;8;GON-;\r\n",
        "Clinic export\n\nfile\tsubject\tglaucoma\n1\t7\t1.0\n2\t8\t0\n",
        'id,filename,MRN,class\n5,"C:\\eyes\\images\\01.jpg",7, Yes\n6,images/02,8,no\n',
        "image,patient,label\n01',7,G\n'02,8,N\n,,\nTotal,,2\nGraded in clinic,,\n",
        "sep=;\nImage no.;Patient;Normal/Glaucoma\n1,0;7;1,0\n2,0;8;GON\u2212\n",
        ",Patient,Diagnosis\nImage,,\n01,7,Glaucomatous\n02,8,Normal\n",
    ],
)
def test_csv_dialects(tmp_path, sheet):
    expected = {"images/01.jpg": ("glaucoma", "7"), "images/02.jpg": ("normal", "8")}
    assert create_and_list_site(tmp_path, expected, labels_csv=sheet) == expected


@pytest.mark.parametrize(
    ("header", "row_format", "values"),
    [
        ("ID,ImgName,Label(Glaucoma=1)", "{index},{name}.jpg,{label}", "10"),
        ("challenge_id,class", "{name},{label}", ("RG", "NRG")),
        ("Eye ID;Final Label;Label G1", "{name};{label};NRG", ("RG", "NRG")),
        ("Images,Majority Decision", "{name}.jpg-{name}-1.jpg,{label}", ("GLAUCOMA", "NORMAL")),
        ("imageID,binaryLabels", "{name}.jpg,{label}", "10"),
        ("Nr,Foto,Befund", "{index},{name},{label}", (GLAUCOMA, NORMAL)),
        ("image_id,filename,label,diagnosis", "{name},{name}.jpg,{label},{label}", "10"),
        ("image,Glaucoma (family history),Glaucoma", "{name},no,{label}", "\uff11\uff10"),
        ("image,label,note", "{name},{label},hazy, repeat", "10"),
        ("image,note,label", "{name},clear,{label},", "10"),
    ],
)
def test_columns_detected_under_other_headings(tmp_path, header, row_format, values):
    rows = [row_format.format(index=index, name=name, label=values[index % 2]) for index, name in enumerate("abcd")]
    assert read_labels(create_site(tmp_path, IMAGE_LABELS, "\n".join([header, *rows]))) == IMAGE_LABELS


@pytest.mark.parametrize(
    ("sheet", "expected_message"),
    [
        (
            "image_id,patient_id,age,cup\na,1,50,1\nb,2,61,0\nc,3,72,1\nd,4,83,0",
            "labels.csv, no label column was found. The columns are 'image_id', 'patient_id', 'age', 'cup'",
        ),
        ("image,label,class_name\na,0,glaucoma\nb,1,normal\nc,0,glaucoma\nd,1,normal", "'class_name' contradicts"),
        ('image,"label (0=glaucoma, 1=normal)"\na,0\nb,1\nc,0\nd,1', "by default 1 is glaucoma"),
        ("image,drusen,cup\na,0,1\nb,0,0\nc,1,1\nd,1,0", "no label column was found"),
        ("Coding: glaucoma = 0\nimage,label\na,0\nb,1\nc,0\nd,1", "by default 1 is glaucoma"),
        ("image,dx,dx\na,1,0\nb,0,0\nc,1,0\nd,0,1", "several columns could be the label_column"),
        ("image,dx,dx.1\na,1,0\nb,0,0\nc,1,0\nd,0,1", "several columns could be the label_column"),
    ],
)
def test_proposed_settings_resolve_error(tmp_path, sheet, expected_message):
    create_site(tmp_path, [*IMAGE_LABELS, "masks/a.jpg"], sheet, "ignore = ['masks']\nsheet.file = 'labels.csv'")
    apply_proposal(tmp_path, expected_message)
    assert read_labels(tmp_path) == IMAGE_LABELS


def test_numeric_file_column_is_proposed(tmp_path):
    create_site(tmp_path, ["1.jpg", "2.jpg"], "Bild,Grad\n1,1\n2,0")
    apply_proposal(tmp_path, "no file column and no label column was found")
    assert read_labels(tmp_path) == {"1.jpg": GLAUCOMA, "2.jpg": NORMAL}


def test_ambiguous_label_column_is_rejected(tmp_path):
    with pytest.raises(GlaucofedError, match='label_column = "label"  # or "diagnosis"'):
        create_and_list_site(tmp_path, ["a.jpg"], labels_csv="image,label,diagnosis\na,1,0\n")
    assert create_and_list_site(tmp_path, [], site_toml="sheet.label_column = 'Diagnosis'") == {
        "a.jpg": ("normal", None)
    }


def test_ambiguous_columns_reported_together(tmp_path):
    with pytest.raises(GlaucofedError, match=r'"image"  # or "file"\n  label_column = "label"  # or "dx"'):
        create_and_list_site(tmp_path, ["a.jpg", "b.jpg"], labels_csv="image,file,label,dx\na,b,1,0\n")


@pytest.mark.parametrize("heading", ["split", "Partition", "Set", "usage"])
def test_split_column_is_not_subgroup(tmp_path, heading):
    create_site(tmp_path, IMAGE_LABELS, f"image,label,{heading}\na,1,Training\nb,0,VAL\nc,1,test set\nd,0,")
    entries = read_entries(tmp_path)
    assert [entry.split for entry in entries] == ["train", "validation", "test", None]
    assert list(entries[0].details) == ["folder"]


def test_unknown_split_is_rejected(tmp_path):
    with pytest.raises(GlaucofedError, match="row 2: the split 'later' is unknown"):
        read_entries(create_site(tmp_path, ["a.jpg"], "image,label,split\na,1,later"))
    assert read_entries(create_site(tmp_path, [], None, "sheet.split_column = ''"))[0].split is None


@pytest.mark.parametrize(
    ("heading", "expected_patients"),
    [*((name, ["ab", "cd"]) for name in ("Study ID", "record_id", "Hospital No", "NHS number", "ID")), ("Fall-Nr", [])],
)
def test_patient_column_inferred_from_repeats(tmp_path, heading, expected_patients):
    create_site(tmp_path, IMAGE_LABELS, f"{heading},Image,Dx\n7,a.jpg,1\n7,b.jpg,0\n8,c.jpg,1\n8,d.jpg,0")
    assert read_patients(tmp_path) == expected_patients
    assert re.search(f"{heading}.*patient_column", read_notes(tmp_path))


def test_published_sheet_counts(real_data_directory, tmp_path):
    def count_results(directory, names):
        return Counter(
            value[0] if isinstance(value, tuple) else value for value in create_and_list_site(directory, names).values()
        )

    papila = shutil.copytree(
        real_data_directory / "label_tables" / "papila", tmp_path / "papila", copy_function=shutil.copyfile
    )
    papila.chmod(0o700)
    counts = count_results(papila, [f"RET{number:03}{eye}.jpg" for number in range(300) for eye in ("OD", "OS")])
    assert counts == {"glaucoma": 87, "normal": 333, "neither glaucoma nor normal": 68, "no label": 112}
    (drishti := tmp_path / "drishti").mkdir()
    shutil.copy(real_data_directory / "label_tables" / "drishti_notching.xlsx", drishti)
    assert count_results(drishti, [f"drishtiGS_{number:03}.png" for number in range(1, 102)]) == {
        "glaucoma": 70,
        "normal": 31,
    }
