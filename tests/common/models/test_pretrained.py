"""Validation of pretrained weights files."""

import pytest
import timm
import torch
from safetensors.torch import save_file

from glaucofed import GlaucofedError, Study
from glaucofed_common.models.pretrained import create_initial_model

STUDY = Study(backbone="test_resnet", input_size=32)


def create_state_dict():
    """Return tensors that all differ from a new model's, including the constant BatchNorm ones."""
    return {name: tensor + 1 for name, tensor in timm.create_model(STUDY.backbone).state_dict().items()}


@pytest.mark.parametrize("omitted_name", ["running_", "bn1.weight", "bn1.bias", "conv1.weight"])
def test_missing_tensors_are_rejected(tmp_path, omitted_name):
    tensors = {name: tensor for name, tensor in create_state_dict().items() if omitted_name not in name}
    save_file(tensors, path := tmp_path / "weights.safetensors")
    with pytest.raises(GlaucofedError, match=f"it lacks .*{omitted_name}"):
        create_initial_model(STUDY, path)


def test_nan_and_extra_blocks_are_rejected(tmp_path):
    tensors, path = create_state_dict(), tmp_path / "weights.safetensors"
    save_file(tensors | {"bn1.running_var": tensors["bn1.running_var"] * torch.nan}, path)
    with pytest.raises(GlaucofedError, match="NaN"):
        create_initial_model(STUDY, path)
    save_file(tensors | {"layer1.1.conv1.weight": tensors["layer1.0.conv1.weight"].clone()}, path)
    with pytest.raises(GlaucofedError, match="deeper network"):
        create_initial_model(STUDY, path)


def test_complete_file_loads_without_key_warning(tmp_path, caplog):
    tensors = timm.create_model("test_resnet").state_dict() | {"projection.weight": torch.ones(1)}
    save_file(tensors, path := tmp_path / "weights.safetensors")
    assert create_initial_model(STUDY, path).backbone.state_dict()["bn1.running_var"].equal(tensors["bn1.running_var"])
    assert "Unexpected keys" not in caplog.text
