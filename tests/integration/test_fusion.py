"""A study whose score fuses the cup-to-disc ratio, and every consumer of its model."""

from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from PIL import Image
from scipy.special import expit

import glaucofed
from glaucofed_client.imaging.transforms import convert_to_tensor, normalize_images
from glaucofed_client.inference.predictor import Predictor
from glaucofed_client.photographs.crops import crop_pixels
from glaucofed_common.models.model_file import load_model, read_card
from support.machines import use_machine_directories
from support.studies import create_test_study

SCORING = {"cdr_weight": 5, "mirror_average": True}


@pytest.fixture(scope="module")
def run_directory(shared_data_directory, tmp_path_factory):
    directory = tmp_path_factory.mktemp("fusion")
    (directory / "data").mkdir()
    (directory / "data/small").symlink_to(shared_data_directory / "small")
    study = create_test_study(input_size=160, scoring=SCORING, federation={"rounds": 1}, matrix=False)
    with use_machine_directories(directory):
        glaucofed.simulate(directory / "data", directory / "run", study=study)
    return directory / "run"


def decode_inputs(model_path, files):
    preprocessor = Predictor(model_path, glaucofed.Machine()).preprocessor
    return np.stack([crop_pixels(preprocessor.process_image(Path(file)).encoded, 160) for file in files])


def test_study_predict_and_measure_agree_with_the_formula(run_directory, shared_data_directory):
    table = pd.read_csv(run_directory / "sites/small/predictions.csv")
    model_paths = {"federated": "models/core", "centralized": "models/centralized"}
    assert set(table["arm"]) == {"local", "centralized", "federated", "finetuned"}
    for arm, arm_rows in table.groupby("arm"):
        model_path = run_directory / f"{model_paths.get(arm, f'sites/small/{arm}')}.safetensors"
        files = [shared_data_directory / "small" / file for file in arm_rows["file"]]
        rows, (network, card) = glaucofed.predict(model_path, files), load_model(model_path)
        images = normalize_images(convert_to_tensor(decode_inputs(model_path, files), torch.device("cpu")))
        logits = (network.eval()(images) + network(images.flip(3))).detach().numpy() / 2
        ratios = np.array([row.vertical_cdr for row in rows])
        expected = expit(card.operating_point.calibrate_logits(logits + 5 * (ratios - 0.5)))
        assert [row.probability for row in rows] == pytest.approx(expected, abs=2e-3)
        assert [row.probability for row in rows] == pytest.approx(arm_rows["probability"].tolist(), abs=1e-3)
    assert [row.vertical_cdr for row in glaucofed.measure(files)] == pytest.approx(ratios, abs=1e-3)


def test_mirrored_photograph_has_the_same_probability(run_directory, small_site, tmp_path):
    image_path = min(small_site.glob("*/*.jpg"))
    Image.open(image_path).transpose(Image.Transpose.FLIP_LEFT_RIGHT).save(tmp_path / "mirrored.png")
    rows = glaucofed.predict(run_directory / "models/core.safetensors", [image_path, tmp_path / "mirrored.png"])
    assert rows[0].probability == pytest.approx(rows[1].probability, abs=0.02)


def test_onnx_graph_contains_the_fusion(run_directory, small_site, tmp_path, monkeypatch):
    monkeypatch.setenv("ORT_DISABLE_TELEMETRY", "1")
    onnxruntime = pytest.importorskip("onnxruntime")
    model_path, files = run_directory / "models/core.safetensors", sorted(small_site.glob("*/*.jpg"))[::4]
    session = onnxruntime.InferenceSession(glaucofed.export(model_path, tmp_path / "model.onnx"))
    (actual,) = session.run(["probability"], {"crops": decode_inputs(model_path, files)})
    assert actual == pytest.approx([row.probability for row in glaucofed.predict(model_path, files)], abs=1e-3)


def test_finetuned_model_keeps_the_scoring(run_directory, small_site, tmp_path):
    glaucofed.finetune(run_directory / "models/core.safetensors", small_site, tmp_path / "own.safetensors")
    assert read_card(tmp_path / "own.safetensors").scoring.model_dump() == SCORING
