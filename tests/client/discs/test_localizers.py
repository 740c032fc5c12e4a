"""Each localizer's accuracy on generated eyes, and the training of the default one."""

import csv
from math import dist

import numpy as np
import pytest
from PIL import ExifTags, Image
from sklearn.datasets import load_sample_image

import glaucofed
from glaucofed_client.discs.localizer import DEFAULT_WEIGHTS_PATH
from glaucofed_simulations.synthetic.eyes import Camera
from support.cli import run_command
from support.images import write_eye_image

CAMERAS = [Camera(), Camera(crops_to_disc=True, disc_fraction=0.22)]


def write_eye_images(directory, count, camera):
    return [write_eye_image(directory / f"{seed}.png", seed, glaucoma=seed % 2, camera=camera) for seed in range(count)]


def compute_centre_error(eye, location):
    return dist((eye.x, eye.y), (location.x, location.y)) / eye.diameter


def test_weights_file_size():
    assert DEFAULT_WEIGHTS_PATH.stat().st_size < 2_000_000


@pytest.mark.parametrize("camera", [*CAMERAS, Camera(tint=(0.7, 0.6, 0.8))])
def test_network_accuracy(tmp_path, camera):
    eyes = write_eye_images(tmp_path, 6, camera)
    for eye, location in zip(eyes, glaucofed.locate(tmp_path), strict=True):
        assert compute_centre_error(eye, location) < 0.15
        assert location.diameter == pytest.approx(eye.diameter, rel=0.25)


@pytest.mark.parametrize("method", ["hough", "saliency", "saliency-cnn"])
@pytest.mark.parametrize("camera", CAMERAS)
def test_alternative_method_accuracy(tmp_path, method, camera):
    eyes = write_eye_images(tmp_path, 4, camera)
    Image.new("RGB", (300, 300), (180, 80, 40)).save(tmp_path / "blank.png")
    *locations, blank_location = glaucofed.locate(tmp_path, method=method)
    assert all(compute_centre_error(eye, location) < 0.5 for eye, location in zip(eyes, locations, strict=True))
    assert blank_location.status == "no disc found"


def test_saliency_cnn_rejects_exudates(tmp_path):
    eye = write_eye_image(tmp_path / "eye.png", 0)
    rows, columns = np.indices(eye.pixels.shape[:2])
    centres = np.random.default_rng(0).normal([310, 192], 13, (45, 2))
    lesion = np.max([np.clip(3 - np.hypot(rows - y, columns - x) / 2, 0, 1) for y, x in centres], axis=0)[..., None]
    Image.fromarray((eye.pixels * (1 - lesion) + lesion * [255, 245, 170]).astype(np.uint8)).save(tmp_path / "eye.png")
    (saliency_location,) = glaucofed.locate(tmp_path, method="saliency")
    (cnn_location,) = glaucofed.locate(tmp_path, method="saliency-cnn")
    assert dist((saliency_location.x, saliency_location.y), (192, 310)) < 20
    assert compute_centre_error(eye, cnn_location) < 0.5


def test_coordinates_refer_to_upright_original(tmp_path):
    eye = write_eye_image(tmp_path / "eye.png", 0)
    bordered = Image.fromarray(np.pad(eye.pixels, ((50, 0), (400, 100), (0, 0)))).resize((2 * 884, 2 * 434))
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = 6
    bordered.rotate(90, expand=True).save(tmp_path / "rotated.jpg", exif=exif)
    (location,) = glaucofed.locate(tmp_path / "rotated.jpg")
    assert dist((location.x / 2 - 400, location.y / 2 - 50), (eye.x, eye.y)) < 0.15 * eye.diameter


def test_locate_writes_status_for_every_file(tmp_path):
    directory = tmp_path / "inputs"
    eye = write_eye_image(directory / "eye é.jpg", 0)
    Image.fromarray(eye.pixels).convert("L").save(directory / "grey.png")
    Image.fromarray(load_sample_image("china.jpg")).save(directory / "temple.jpg")
    Image.fromarray(np.random.default_rng(0).integers(0, 256, (300, 300, 3), np.uint8)).save(directory / "noise.png")
    Image.new("RGB", (300, 300), (180, 80, 40)).save(directory / "blank.png")
    Image.new("RGB", (20, 20), "red").save(directory / "icon.png")
    Image.new("1", (10_000, 9_000)).save(directory / "oversized.png")
    (directory / "report.pdf").write_text("%PDF-1.4")
    assert run_command("locate", directory, "--out", tmp_path / "discs.csv").returncode == 0
    with (tmp_path / "discs.csv").open() as file:
        rows = list(csv.DictReader(file))
    assert list(rows[0]) == ["file", "x", "y", "diameter", "confidence", "status"]
    assert {row["file"].removeprefix(f"{directory}/"): row["status"] for row in rows} == {
        "blank.png": "no disc found",
        "eye é.jpg": "ok",
        "grey.png": "not a colour photograph",
        "oversized.png": "over 80 megapixels or 500 MB",
        "icon.png": "under 48 pixels on a side",
        "noise.png": "no disc found",
        "report.pdf": "not a supported image file",
        "temple.jpg": "no disc found",
    }
    assert all(bool(row["x"]) == (row["status"] == "ok") for row in rows)


def test_training_generalizes_to_held_out_source(tmp_path):
    lines = ["file,source,x,y,diameter"]
    for seed in range(16):
        source, camera = ("test", Camera(gamma=1.2)) if seed < 4 else ("train", None)
        eye = write_eye_image(tmp_path / f"{seed}.png", seed, camera=camera)
        lines.append(f"{seed}.png,{source},{eye.x},{eye.y},{eye.diameter if seed % 2 else ''}")
    (tmp_path / "discs.csv").write_text("\n".join(lines))
    score = glaucofed.train_localizer(tmp_path, tmp_path / "weights.safetensors", hold_out="test", steps=80)
    assert (score.photographs, score.hits) == (4, 4)
    assert (tmp_path / "weights.safetensors").stat().st_size == DEFAULT_WEIGHTS_PATH.stat().st_size
