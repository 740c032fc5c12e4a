"""Precedence of a site's class directories and label sheet over a public dataset's file names."""

import pytest

from glaucofed_client.datasets.acrima import ACRIMA
from glaucofed_client.datasets.catalog import detect_layout
from glaucofed_client.labels.layout import Layout
from glaucofed_client.labels.listing import list_entries
from glaucofed_common.core.errors import GlaucofedError
from support.public_datasets import DATASET_FILES, write_files

GLAUCOMA_NAME, NORMAL_NAME = "Im400_g_ACRIMA.jpg", "Im013_ACRIMA.jpg"


def list_labels(directory, image_paths, text_files=None):
    write_files(directory, dict.fromkeys(image_paths, "") | (text_files or {}))
    entries = list_entries(directory, detect_layout(directory))
    return {str(entry.file): entry.label for entry in entries if not entry.problem}


@pytest.mark.parametrize("names", [[NORMAL_NAME], ["01_g.jpg", "01_h.jpg"], ["drishtiGS_001.png"]])
def test_minority_of_dataset_names_is_not_detected(tmp_path, names):
    expected = {f"{label}/eye{index}.jpg": label for label in ("glaucoma", "normal") for index in range(3)}
    expected |= {f"normal/{name}": "normal" for name in names}
    assert list_labels(tmp_path, expected) == expected
    assert detect_layout(tmp_path) == Layout()


@pytest.mark.parametrize(
    ("image_paths", "text_files"),
    [
        ([f"glaucoma/{NORMAL_NAME}", f"normal/{GLAUCOMA_NAME}"], {}),
        (["glaucoma/01_h.jpg", "normal/01_g.jpg"], {}),
        ([NORMAL_NAME], {"labels.csv": f"image,label\n{NORMAL_NAME},glaucoma\n"}),
    ],
)
def test_contradicting_names_are_rejected(tmp_path, image_paths, text_files):
    with pytest.raises(GlaucofedError, match="is labelled glaucoma, but its name means normal"):
        list_labels(tmp_path, image_paths, text_files)
    labels = list_labels(tmp_path, [], {"site.toml": 'fallback_label_pattern = ""'})
    assert labels[image_paths[0]] == "glaucoma"


def test_class_directories_label_renamed_copies(tmp_path):
    expected = {
        f"{label}/{copy_name}": label
        for label, name in (("glaucoma", GLAUCOMA_NAME), ("normal", NORMAL_NAME))
        for copy_name in (name, f"m_{name}", name.replace("ACRIMA", "mirror"))
    }
    assert list_labels(tmp_path, expected) == expected
    assert detect_layout(tmp_path).credit == ACRIMA.citation


def test_names_label_images_in_single_class_directory(tmp_path):
    expected = {f"glaucoma/{GLAUCOMA_NAME}": "glaucoma", f"glaucoma/{NORMAL_NAME}": "normal"}
    assert list_labels(tmp_path, expected) == expected


def test_site_sheet_replaces_official_sheet(tmp_path):
    write_files(tmp_path, DATASET_FILES["papila"])
    labels = list_labels(tmp_path, [], {"labels.csv": "image,label\nRET002OD.jpg,normal\n"})
    assert list(labels.values()) == ["normal"]
