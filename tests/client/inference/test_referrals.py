"""`refer`, checked against `predict` and the documented rule."""

import numpy as np
import pandas as pd
import pytest
from PIL import Image
from typer.testing import CliRunner

import glaucofed
from glaucofed.cli import app
from support.image_files import save_dicom
from support.images import write_eye_image


@pytest.fixture(scope="module")
def model_path(run_template):
    return run_template / "run/models/core.safetensors"


@pytest.fixture(scope="module")
def images(model_path, tmp_path_factory):
    """The `predict` rows of the highest and the two lowest scores among generated eyes, and an ungradable file."""
    directory = tmp_path_factory.mktemp("eyes")
    for seed in range(8):
        write_eye_image(directory / f"{seed}.png", 500 + seed, glaucoma=seed % 2 == 1)
    lowest, low, *_, high = sorted(glaucofed.predict(model_path, directory), key=lambda row: row.probability)
    assert (low.decision, high.decision) == ("normal", "glaucoma")
    Image.new("RGB", (400, 400), (30, 90, 200)).save(directory / "blue.png")
    (ungradable,) = glaucofed.predict(model_path, directory / "blue.png")
    return {"lowest": lowest, "low": low, "high": high, "ungradable": ungradable}


def copy_images(directory, images, kinds_by_name):
    directory.mkdir()
    for name, kind in kinds_by_name.items():
        Image.open(images[kind].file).save(directory / name)
    return directory


def test_command_applies_rule_and_sorts_by_urgency(model_path, images, tmp_path):
    kinds = {
        **{"A1_OD.png": "lowest", "A1_OS.png": "lowest"},
        **{"B1_OD.png": "low", "B1_OS_1.png": "ungradable", "B1_OS_2.png": "lowest"},
        **{"C1_OD.png": "lowest", "C1_OS.png": "ungradable"},
        **{"D1_OD.png": "ungradable", "D1_OS_1.png": "low", "D1_OS_2.png": "high"},
        "=E1_OD.png": "ungradable",
    }
    site, output_path = copy_images(tmp_path / "site", images, kinds), tmp_path / "referrals.csv"
    (site / "readme.txt").write_text("not a photograph")
    result = CliRunner().invoke(app, ["refer", str(model_path), str(site), "--out", str(output_path)])
    assert "1 refer, 2 retake, 2 no referral" in result.output
    table = pd.read_csv(output_path)
    assert list(table.columns[:3]) == ["patient", "recommendation", "probability"]
    assert list(table["patient"]) == ["D1", "C1", "'=E1", "B1", "A1"]
    assert list(table["recommendation"]) == ["refer", "retake", "retake", "no referral", "no referral"]
    expected = [images[kind].probability or np.nan for kind in ("high", "lowest", "ungradable", "low", "lowest")]
    assert list(table["probability"]) == pytest.approx(expected, abs=1e-4, nan_ok=True)
    assert table.loc[0, "left_files"] == "D1_OS_1.png; D1_OS_2.png"
    assert table.loc[0, "left_vertical_cdr"] == pytest.approx(
        images["high"].vertical_cdr or np.nan, abs=1e-3, nan_ok=True
    )
    assert np.isnan(table.loc[0, "right_probability"])
    assert f"C1_OS.png: {images['ungradable'].status}" in table.loc[1, "notes"]
    assert output_path.stat().st_mode & 0o777 == 0o600


def test_sheet_lists_missing_files_and_unknown_eyes(model_path, images, tmp_path):
    kinds = {"a.png": "low", "b.png": "ungradable", "c.png": "low", "d.png": "low", "e.png": "high"}
    site = copy_images(tmp_path / "site", images, kinds)
    rows = ["image,patient,eye", "a.png,1,", "b.png,1,", "c.png,2,R", "absent.png,2,L", "d.png,3,L", "gone.png,4,R"]
    (site / "patients.csv").write_text("\n".join(rows))
    referrals = {row.patient: row for row in glaucofed.refer(model_path, site)}
    expected = {"e.png": "refer", "1": "retake", "2": "retake", "4": "retake", "3": "no referral"}
    assert {patient: row.recommendation for patient, row in referrals.items()} == expected
    assert referrals["1"].unknown_eye_files == ("a.png", "b.png")
    assert referrals["3"].notes[0] == "no photograph of the right eye"


def test_dicom_tags_give_patient_and_eye(model_path, images, tmp_path):
    for name, kind, patient, eye in (("a", "high", "7", "L"), ("b", "low", "7", "R"), ("c", "low", "8", "R")):
        save_dicom(tmp_path / name, np.asarray(Image.open(images[kind].file)), PatientID=patient, ImageLaterality=eye)
    save_dicom(tmp_path / "scan", np.zeros((64, 64), np.uint8), PatientID="8", Modality="OPT")
    referred, other = glaucofed.refer(model_path, tmp_path)
    assert (referred.patient, referred.recommendation, referred.left_files) == ("7", "refer", ("a",))
    assert (other.patient, other.recommendation, other.right_files) == ("8", "no referral", ("c",))


def test_invalid_paths_are_rejected(model_path, tmp_path):
    site, other_path = tmp_path / "site", tmp_path / "labels.csv"
    site.mkdir()
    other_path.write_text("patient,label\n")
    for output_path, message in (
        (site / "out.csv", "inside the data"),
        (other_path, "exists"),
        (None, "no photographs"),
    ):
        with pytest.raises(glaucofed.GlaucofedError, match=message):
            glaucofed.refer(model_path, site, out=output_path)


def test_unsupported_files_and_absent_patients_need_retake(model_path, images, tmp_path):
    site = copy_images(tmp_path / "site", images, {"P1_OD.png": "low", "P3_OD.png": "low"})
    for name in ("P1_OS.pdf", "P2_OD.avif", "IMG_0001.cr2", "P3_OD.xml", "P3_OD.png.json", "notes.pdf"):
        (site / name).write_bytes(b"unsupported")
    (site / "appointments.csv").write_text("patient,age\nP1,60\nP4,70\nTotal,2\n")
    expected = dict.fromkeys(("P1", "P2", "IMG_0001.cr2", "P4"), "retake") | {"P3": "no referral"}
    assert {row.patient: row.recommendation for row in glaucofed.refer(model_path, site)} == expected


@pytest.mark.parametrize(("kind", "expected"), [("high", "refer"), ("low", "retake")])
def test_file_of_two_patients_clears_neither(model_path, images, tmp_path, kind, expected):
    site = copy_images(tmp_path / "site", images, {"a.png": kind, "b.png": "low", "c.png": "low"})
    (site / "patients.csv").write_text("patient;right;left\nP1;a.png;b.png\nP2;a.png;c.png\nP3;;\n")
    referrals = {row.patient: row for row in glaucofed.refer(model_path, site)}
    assert {name: row.recommendation for name, row in referrals.items()} == {
        "P1": expected,
        "P2": expected,
        "P3": "retake",
    }
    assert referrals["P1"].notes == ("a.png: the sheet lists it for 'P1' and 'P2'",)


def test_dicom_contradictions_are_noted(model_path, images, tmp_path):
    pixels = np.asarray(Image.open(images["low"].file))
    save_dicom(tmp_path / "a.dcm", pixels, PatientID="1", PatientName="First^Name")
    save_dicom(tmp_path / "b.dcm", pixels, PatientID="1", PatientName="Second^Name")
    save_dicom(tmp_path / "c_OS.dcm", pixels, PatientID="2", ImageLaterality="R")
    (tmp_path / "patients.csv").write_text("image,patient\nc_OS.dcm,3\n")
    notes = {row.patient: " ".join(row.notes) for row in glaucofed.refer(model_path, tmp_path)}
    assert set(notes) == {"1 (first name)", "1 (name second)", "3"}
    assert "differ in name" in notes["1 (first name)"]
    assert "right in the DICOM tags, left in the path" in notes["3"]
    assert "PatientID is '2'" in notes["3"]
