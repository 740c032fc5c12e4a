"""Normalization and validation of patient ids."""

import re

import numpy as np
import pytest

from glaucofed_common.core.errors import GlaucofedError
from support.image_files import save_dicom
from support.label_sheets import (
    GLAUCOMA,
    IMAGE_LABELS,
    NORMAL,
    create_and_list_site,
    create_site,
    read_labels,
    read_notes,
    read_patients,
)


def test_patient_pattern(tmp_path):
    files = ["normal/P1_OD.jpg", "normal/p1_OS.jpg", "glaucoma/other.jpg"]
    assert list(create_and_list_site(tmp_path, files, site_toml=r"patient_pattern = '^(\w\d+)_'").values()) == [
        "no patient id",
        ("normal", "P1"),
        ("normal", "p1"),
    ]
    for text, message in [
        ("patient_pattern = 'X'", "matches no"),
        ("patient_pattern = '('", "regular"),
        ("a = 1", "no such"),
    ]:
        with pytest.raises(GlaucofedError, match=message):
            create_and_list_site(tmp_path, [], site_toml=text)


@pytest.mark.parametrize(
    ("ids", "expected_patients", "expected_note"),
    [
        (["\uff11\uff12", "12", "\uff10\uff17", "7"], ["ab", "cd"], "^$"),
        (["P18", "\uff30\uff11\uff18", "\u0661\u0667", "17"], ["ab", "cd"], "^$"),
        (["17", "17.0", "A\u20111\u200b", "a-1"], ["ab", "cd"], "^$"),
        (["1", "#N/A", "#REF!", "--"], ["a"], "3 of 4.*require_patient_ids = false"),
        (["ANON"] * 4, [], "^$"),
        (["0"] * 4, ["abcd"], "'0', covers 4 of 4"),
        (["1", "2", "1.23457E+11", "1.23457E+11"], ["a", "b", "cd"], "spreadsheet rounded"),
        (["P-01", "P1", "1,017", "1017"], ["ab", "cd"], "'P-01' and 'P1' are read as one"),
        (["1-11", "11-1", "111", "P111"], ["a", "b", "c", "d"], "^$"),
    ],
)
def test_patient_ids_are_normalized_or_flagged(tmp_path, ids, expected_patients, expected_note):
    rows = [f'{name},"{patient}",1' for name, patient in zip("abcd", ids, strict=True)]
    create_site(tmp_path, IMAGE_LABELS, "\n".join(["image,patient,label", *rows]))
    assert read_patients(tmp_path) == expected_patients
    assert re.search(expected_note, read_notes(tmp_path))


@pytest.mark.parametrize(
    ("settings", "expected_patients"), [("require_patient_ids = false", ["cd"]), ("sheet.patient_column = ''", [])]
)
def test_patient_ids_can_be_optional(tmp_path, settings, expected_patients):
    create_site(tmp_path, IMAGE_LABELS, "image,label,patient_id\na,1,\nb,0,\nc,1,7\nd,0,7", settings)
    assert (read_labels(tmp_path), read_patients(tmp_path)) == (IMAGE_LABELS, expected_patients)


def test_shared_dicom_id_is_excluded(tmp_path):
    for name, patient, issuer in [("a", "1", "NORTH"), ("b", "1", "SOUTH"), ("c", "2", "NORTH")]:
        save_dicom(tmp_path / f"{name}.dcm", np.zeros((2, 2, 3), np.uint8), PatientID=patient, IssuerOfPatientID=issuer)
    assert read_labels(create_site(tmp_path, [], "patient,label\n1,1\n2,0")) == {"c.dcm": NORMAL}
    assert "NORTH, SOUTH" in read_notes(tmp_path)
    assert read_labels(create_site(tmp_path, [], "image,label\na,1\nb,0")) == {"a.dcm": GLAUCOMA, "b.dcm": NORMAL}
