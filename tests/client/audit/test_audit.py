import csv
import shutil

import numpy as np
import pytest
from PIL import Image

from glaucofed import GlaucofedError, check
from glaucofed_client.audit.report import format_audit_report
from glaucofed_client.photographs import duplicate_index
from support.cli import run_command
from support.images import write_eye_image


@pytest.fixture
def anomalous_site(tmp_path):
    """A site whose glaucoma images are wider, with one instance of each other anomaly."""
    site, rows = tmp_path / "site", ["image,patient,label"]
    for index in range(16):
        path, is_positive = site / ("Training" if index % 2 else "Test") / f"{index}.jpg", index < 8
        eye, padding = write_eye_image(path, index), 10 if is_positive else 0
        Image.fromarray(np.pad(eye.pixels, ((0, 0), (padding, padding), (0, 0)))).save(path)
        rows.append(f"{index}.jpg,P{max(index, 1)},{int(is_positive)}")
    shutil.copy(site / "Test/2.jpg", site / "opposite.jpg")
    shutil.copy(site / "Test/10.jpg", site / "identical.JPG")
    Image.open(site / "Test/12.jpg").resize((500, 500)).save(site / "resized.jpg", "PNG")
    Image.new("RGB", (300, 300), (180, 80, 40)).save(site / "$blank$.jpg")
    shutil.copy(site / "Test/4.jpg", site / "=unlisted.jpg")
    rows += ["opposite,P20,0", "identical,P21,0", "resized,P12,0", "$blank$,P22,0", "missing.jpg,P23,1", "Total,,21"]
    (site / "labels.csv").write_text("\n".join(rows))
    return site


@pytest.fixture
def site(tmp_path):
    for index, label in enumerate(["glaucoma", "normal", "normal"]):
        write_eye_image(tmp_path / "site" / label / f"{index}.png", index)
    return tmp_path / "site"


def test_check_reports_anomalies_without_modifying_site(anomalous_site, tmp_path):
    original_paths = sorted(anomalous_site.rglob("*"))
    result = run_command("check", anomalous_site, "--out", tmp_path / "audit.csv")
    assert result.returncode == 0, result.stderr
    for expected_text in [
        "17 usable photographs: 7 glaucoma, 10 normal",
        "15 patients: 6 glaucoma, 9 normal",
        "1 in the label sheet, but no such file (1 glaucoma): missing.jpg (row 22)",
        "1 no label: =unlisted.jpg",
        "Test/2.jpg (glaucoma), opposite.jpg (normal)",
        "Test/10.jpg, identical.JPG; patients P10, P21",
        "saved again or rescaled: 1 set",
        "studies split by patient instead: 1 (P1)",
        "resized.jpg is PNG",
        "1 (identical.JPG)",
    ]:
        assert expected_text in result.stdout
    assert "warning: higher in glaucoma" in next(line for line in result.stdout.splitlines() if " width " in line)
    rows = {row["file"]: row for row in csv.DictReader((tmp_path / "audit.csv").read_text().splitlines())}
    assert len(rows) == 22
    assert list(rows["identical.JPG"].values())[:4] == ["identical.JPG", "normal", "P21", "ok"]
    assert rows["identical.JPG"]["duplicate_of"] == "Test/10.jpg"
    assert "'=unlisted.jpg" in rows
    assert np.asarray(Image.open(tmp_path / "audit-discs.png"))[200, 200, :3] == pytest.approx((180, 80, 40), abs=40)
    assert sorted(anomalous_site.rglob("*")) == original_paths


@pytest.mark.parametrize(
    ("output_name", "message"),
    [("site/audit.csv", "data directory"), ("labels.csv", "not a table"), ("existing.csv", "not a contact")],
)
def test_unsafe_output_path_is_rejected(site, tmp_path, output_name, message):
    (tmp_path / "labels.csv").write_text("file,label,patient,status\n")
    shutil.copy(site / "normal/1.png", tmp_path / "existing-discs.png")
    with pytest.raises(GlaucofedError, match=message):
        check(site, out=tmp_path / output_name)


def test_second_check_uses_cached_crops_and_pairs(site, monkeypatch):
    expected = check(site)
    monkeypatch.delattr(Image, "open")
    monkeypatch.delattr(duplicate_index, "select_candidates")
    assert check(site) == expected


def test_site_without_usable_images_is_audited(tmp_path):
    (tmp_path / "normal").mkdir()
    (tmp_path / "normal" / "empty.jpg").touch()
    assert "1 not a supported image file (1 normal): normal/empty.jpg" in format_audit_report(check(tmp_path))


def test_patient_with_both_labels_is_explained(site):
    (site / "labels.csv").write_text("image,patient,label\n0.png,P1,glaucoma\n1.png,P1,normal\n2.png,P1,normal\n")
    report = format_audit_report(check(site))
    assert "1 patient: 1 glaucoma" in report
    assert "1 patient with both labels, counted as glaucoma" in report
