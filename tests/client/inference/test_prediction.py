"""The `predict` and `export` functions."""

import json
import shutil
import sys
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from PIL import Image

import glaucofed
from glaucofed import GlaucofedError
from glaucofed_client.compute.executor import NetworkExecutor
from glaucofed_client.discs.methods import FINDERS
from glaucofed_client.inference.predictor import Predictor
from glaucofed_client.photographs.crops import crop_pixels, make_crop
from glaucofed_common.models.model_file import read_card
from support.images import write_eye_image

PANEL_SIZE = 448


@pytest.fixture
def model_path(finished_run, tmp_path):
    return Path(shutil.copy(finished_run.directory / "models/core.safetensors", tmp_path))


def read_files(directory):
    return {path: path.read_bytes() for path in directory.rglob("*") if path.is_file()}


def test_heatmaps_outline_disc_and_overwrite_no_other_file(model_path, tmp_path):
    image_paths = [tmp_path / name for name in ("a/eye.jpg", "b/eye.jpg", "b/eye.png", "eye.jpg")]
    for seed, path in enumerate(image_paths):
        write_eye_image(path, seed)
    (tmp_path / "b/notes.txt").write_text("not an image")
    original_files, input_paths = read_files(tmp_path), [tmp_path / "a", tmp_path / "b", image_paths[-1]]
    for _ in range(2):
        rows = glaucofed.predict(model_path, input_paths, out=tmp_path / "scores.csv", heatmaps=tmp_path)
    assert read_files(tmp_path).items() >= original_files.items()
    table = pd.read_csv(tmp_path / "scores.csv")
    assert list(table) == ["file", "probability", "decision", "status", "vertical_cdr", "heatmap"]
    assert table["heatmap"].notna().tolist() == [True, True, True, False, True]
    assert set(table["heatmap"].dropna()) == set(map(str, tmp_path.glob("*.heatmap.jpg")))
    assert table["heatmap"].nunique() == 4
    assert [row.probability for row in rows] == [row.probability for row in glaucofed.predict(model_path, input_paths)]
    for heatmap_path in table["heatmap"].dropna():
        panel = np.asarray(Image.open(heatmap_path)).astype(int)[:, :PANEL_SIZE]
        outline_coordinates = np.argwhere(panel[..., 2] - panel[..., 0] > 40)
        (y, x), brightness = outline_coordinates.mean(0).astype(int), panel[..., 1]
        assert brightness[y - 8 : y + 8, x - 8 : x + 8].mean() > np.percentile(brightness, 90)


def test_heatmap_directory_must_not_overlap_inputs(model_path, tmp_path):
    write_eye_image(tmp_path / "eyes/a.jpg", 0)
    (row,) = glaucofed.predict(model_path, tmp_path / "eyes", heatmaps=tmp_path / "maps")
    for input_names, output_name, message in (
        (["eyes"], "eyes/maps", "inside the data directory"),
        (["eyes", row.heatmap], "maps", "is an input"),
        (["eyes"], model_path, "is a file"),
    ):
        with pytest.raises(GlaucofedError, match=message):
            glaucofed.predict(model_path, [tmp_path / name for name in input_names], heatmaps=tmp_path / output_name)


def test_out_of_memory_hint_depends_on_device(model_path, tmp_path, monkeypatch):
    def raise_out_of_memory(*_, **__):
        raise torch.OutOfMemoryError("out of memory")

    monkeypatch.setattr(NetworkExecutor, "compute_logits", raise_out_of_memory)
    write_eye_image(tmp_path / "eye.jpg", 0)
    with pytest.raises(GlaucofedError, match="Free some memory"):
        glaucofed.predict(model_path, tmp_path / "eye.jpg")
    predictor = Predictor(model_path, glaucofed.Machine())
    with pytest.raises(GlaucofedError, match="--device cpu"):
        predictor.classify_crops([predictor.preprocessor.process_image(tmp_path / "eye.jpg")])


def test_onnx_matches_predict_at_any_batch_size(model_path, data_directory, monkeypatch):
    monkeypatch.setenv("ORT_DISABLE_TELEMETRY", "1")
    onnxruntime = pytest.importorskip("onnxruntime")
    previous_export_path = glaucofed.export(model_path, model_path.with_name("previous"))
    shutil.copy(previous_export_path, model_path.with_suffix(".onnx"))
    session = onnxruntime.InferenceSession(glaucofed.export(model_path))
    card = json.loads(session.get_modelmeta().custom_metadata_map["glaucofed"])
    assert card == read_card(model_path).model_dump(mode="json")
    rows = glaucofed.predict(model_path, sorted((data_directory / "small").glob("*/*.jpg"))[::4])
    preprocessing = card["preprocessing"]
    localizer = FINDERS[preprocessing["localizer"]]()
    crops = [make_crop(Path(row.file), localizer, preprocessing["crop_diameters"]) for row in rows]
    inputs = np.stack([crop_pixels(crop.encoded, preprocessing["input_size"]) for crop in crops])
    for batch_size in (1, len(rows)):
        probabilities, decisions = session.run(["probability", "glaucoma"], {"crops": inputs[:batch_size]})
        assert probabilities == pytest.approx([row.probability for row in rows[:batch_size]], abs=1e-4)
        assert decisions.tolist() == [row.decision == "glaucoma" for row in rows[:batch_size]]
    original_content = model_path.read_bytes()
    with pytest.raises(GlaucofedError, match="not a file that this command wrote"):
        glaucofed.export(model_path, model_path)
    assert model_path.read_bytes() == original_content


def test_export_names_missing_extra(model_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "onnxscript", None)
    with pytest.raises(GlaucofedError, match=r"\[onnx\]"):
        glaucofed.export(model_path)


def test_uncalibrated_model_warns_without_progress(finished_run, small_site):
    with pytest.warns(UserWarning, match="calibrated"):
        glaucofed.predict(finished_run.directory / "sites/small/local.safetensors", small_site)


def test_export_of_site_model_is_private(finished_run):
    pytest.importorskip("onnx")
    assert glaucofed.export(finished_run.directory / "sites/small/local.safetensors").stat().st_mode & 0o077 == 0


def test_table_of_earlier_release_is_replaced(model_path, tmp_path):
    write_eye_image(tmp_path / "eye.jpg", 0)
    (tmp_path / "scores.csv").write_text("file,probability,decision,status,heatmap\n")
    glaucofed.predict(model_path, tmp_path / "eye.jpg", out=tmp_path / "scores.csv")
    assert pd.read_csv(tmp_path / "scores.csv")["vertical_cdr"].between(0, 1).tolist() == [True]
