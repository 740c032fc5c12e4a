"""Integrity checks of model files and checkpoints."""

import numpy as np
import pytest
from safetensors import safe_open
from safetensors.torch import load_file, save_file

from glaucofed import GlaucofedError, Study
from glaucofed_common.core.enums import Arm
from glaucofed_common.models.card import ModelCard, RunContext
from glaucofed_common.models.classifier import Classifier
from glaucofed_common.models.model_file import load_model, read_card, save_model
from glaucofed_common.models.pretrained import create_initial_model
from glaucofed_common.models.tensor_files import serialize_tensors
from glaucofed_common.statistics.calibration import Calibration, OperatingPoint
from glaucofed_common.training.checkpoints import load_checkpoint, save_checkpoint

STUDY = Study(backbone="test_resnet", input_size=32)
CARD = ModelCard.from_context(RunContext(run="0" * 16, study=STUDY), Arm.FEDERATED, ("Zürich",), 1, OperatingPoint())


@pytest.fixture
def model_path(tmp_path):
    save_model(tmp_path / "core.safetensors", Classifier(STUDY.backbone, STUDY.input_size), CARD)
    return tmp_path / "core.safetensors"


@pytest.mark.parametrize(
    "corrupt_content",
    [
        pytest.param(lambda content: content[:-1] + bytes([content[-1] ^ 1]), id="tensor"),
        pytest.param(lambda content: content.replace(b'threshold\\":0.5', b'threshold\\":0.4'), id="card"),
        pytest.param(lambda content: content.replace(b'"sha256"', b'"sha257"'), id="checksum key"),
        pytest.param(lambda content: content.replace(b'"F32"', b'"I32"', 1), id="dtype"),
    ],
)
def test_corrupt_model_is_rejected(model_path, corrupt_content):
    assert load_model(model_path)[1] == CARD
    model_path.write_bytes(corrupt_content(model_path.read_bytes()))
    for read_file in (load_model, read_card):
        with pytest.raises(GlaucofedError, match="checksum"):
            read_file(model_path)


def test_checksum_is_optional_only_for_legacy_models(model_path, tmp_path):
    tensors, stored_card = load_file(model_path), safe_open(model_path, "pt").metadata()["glaucofed"]
    save_file(tensors, tmp_path / "stripped", {"glaucofed": stored_card})
    with pytest.raises(GlaucofedError, match="checksum"):
        load_model(tmp_path / "stripped")
    save_file(tensors, tmp_path / "old", {"glaucofed": CARD.model_dump_json()})
    assert load_model(tmp_path / "old")[1] == CARD


def test_checkpoint_detects_any_corrupt_byte(tmp_path):
    path, weights = tmp_path / "checkpoint", np.arange(8, dtype=np.float32)[::2]
    save_checkpoint(path, Calibration(slope=2), {"weights": weights, "step": np.array(3, np.float32)})
    record, arrays = load_checkpoint(path, Calibration)
    assert (record.slope, arrays["weights"].tolist(), arrays["step"].tolist()) == (2, weights.tolist(), 3)
    content = path.read_bytes()
    for index, value in enumerate(content):
        path.write_bytes(content[:index] + bytes([value ^ 1]) + content[index + 1 :])
        with pytest.raises(GlaucofedError, match="damaged"):
            load_checkpoint(path, Calibration)


def test_serialization_is_deterministic():
    assert len({serialize_tensors({"weights": np.ones(3)}, "record", "{}") for _ in range(30)}) == 1


def test_model_file_as_weights_is_rejected(model_path, caplog):
    with pytest.raises(GlaucofedError, match=r"^[^\n]*is a glaucofed model[^\n]*$"):
        create_initial_model(STUDY, model_path)
    assert not caplog.text
