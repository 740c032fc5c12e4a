"""Detection and listing of the public datasets."""

import re

import numpy as np
import pytest
from typer.testing import CliRunner

from glaucofed import train_localizer
from glaucofed.cli import app
from glaucofed_client.datasets.catalog import DATASETS, detect_layout, select_datasets
from glaucofed_client.discs.annotations import read_annotations
from glaucofed_client.labels.entries import count_labels
from glaucofed_client.labels.layout import Layout
from glaucofed_client.labels.listing import list_entries
from glaucofed_common.core.errors import GlaucofedError
from support.images import write_eye_image
from support.label_sheets import create_and_list_site
from support.public_datasets import DATASET_FILES, create_numbered_files, write_files


@pytest.mark.parametrize(
    "expected",
    [
        {
            "Database/Images/Im001_ACRIMA.jpg": ("normal", None),
            "Database/Images/Im400_g_ACRIMA.JPG": ("glaucoma", None),
        },
        {
            "images/01_g.jpg": ("glaucoma", None),
            "images/01_h.jpg": ("normal", None),
            "images/01_dr.JPG": "neither glaucoma nor normal",
        },
        {
            "early_glaucoma/1.jpg": ("glaucoma", None),
            "advanced_glaucoma/1.jpg": ("glaucoma", None),
            "normal_control/1.jpg": ("normal", None),
        },
    ],
)
def test_partial_dataset_is_detected(tmp_path, expected):
    assert create_and_list_site(tmp_path, expected) == expected


@pytest.mark.parametrize(
    "dataset", [dataset for dataset in DATASETS if dataset.variants], ids=lambda dataset: dataset.name
)
def test_official_layout_has_published_counts(tmp_path, dataset):
    write_files(tmp_path, DATASET_FILES[dataset.name])
    layout = detect_layout(tmp_path)
    entries = [entry for entry in list_entries(tmp_path, layout) if not entry.problem]
    counts = count_labels(entries)
    assert (counts.glaucoma, counts.normal) == (dataset.glaucoma, dataset.normal)
    assert layout.credit == dataset.citation
    assert layout.one_photograph_per_patient != all(entry.patient for entry in entries)


def test_papila_workbook_per_eye(tmp_path):
    write_files(tmp_path, DATASET_FILES["papila"])
    results = {
        entry.file.name: (entry.label, entry.patient) for entry in list_entries(tmp_path, detect_layout(tmp_path))
    }
    assert (results["RET002OD.jpg"], results["RET002OS.jpg"]) == (("glaucoma", "002"), ("normal", "002"))


def test_similar_site_is_not_detected(tmp_path):
    write_files(tmp_path, create_numbered_files("Fundus_Images/{}.jpg", 651) | {"glaucoma.csv": "image,label\n1,0\n"})
    write_files(tmp_path, create_numbered_files("images/{}_0.jpg", 1, 0) | {"labels.csv": "image,label\n0_0,0\n"})
    assert detect_layout(tmp_path) == Layout()


def test_drions_trains_localizer(tmp_path):
    eye, angles = (
        write_eye_image(tmp_path / "DRIONS-DB/images/image_001.jpg", 0),
        np.linspace(0, 2 * np.pi, 36, endpoint=False),
    )
    for expert, radius in ((1, 0.45 * eye.diameter), (2, 0.55 * eye.diameter)):
        contour = "".join(f"{eye.x + radius * np.cos(t):.1f} , {eye.y + radius * np.sin(t):.1f}\n" for t in angles)
        write_files(tmp_path, {f"DRIONS-DB/experts_anotation/anotExpert{expert}_001.txt": contour})
    (annotation,) = read_annotations(tmp_path)
    assert (annotation.x, annotation.y, annotation.diameter) == pytest.approx((eye.x, eye.y, eye.diameter), abs=0.5)
    train_localizer(tmp_path, tmp_path / "weights.safetensors", steps=1)
    assert (tmp_path / "weights.safetensors").stat().st_size > 500_000


def test_list_shows_terms_citation_and_source():
    text = CliRunner().invoke(app, ["datasets", "list"]).stdout
    for dataset in DATASETS:
        assert all(
            part in text
            for part in (
                dataset.terms,
                dataset.citation,
                f"fetch {dataset.name}" if dataset.download else dataset.source,
            )
        )


def test_hygd_version_is_consistent():
    (hygd,) = select_datasets(["hygd"])
    versions = [re.findall(r"\d+\.\d+\.\d+", text) for text in (hygd.source, hygd.download.url, hygd.citation)]
    assert versions == [["1.1.0"]] * 3


def test_list_shows_rim_one_dl_terms():
    text = CliRunner().invoke(app, ["datasets", "list"]).stdout
    assert all(part in text for part in ("Research and education only", "commercial use", "doi:10.5566/ias.2346"))


def test_unknown_name_is_rejected():
    with pytest.raises(GlaucofedError, match="no dataset 'hfr'\\. Choose from: acrima"):
        select_datasets(["hrf", "hfr"])
