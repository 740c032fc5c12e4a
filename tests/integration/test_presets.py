"""Presets and their memory errors, in whole studies."""

import pytest
import torch

import glaucofed
from glaucofed_client.training.step import TrainingStep
from support.cli import run_command
from support.studies import create_test_study


def test_full_preset_trains_dinov2(small_site, tmp_path):
    (tmp_path / "study.toml").write_text("input_size = 42\narms = ['federated']\ntraining.steps_per_round = 1")
    options = "--preset", "full", "--backbone", "dinov2_small", "--rounds", 1, "--random-weights"
    result = run_command(
        "simulate", small_site.parent, "--out", tmp_path / "run", "--study", tmp_path / "study.toml", *options
    )
    assert result.returncode == 0, result.stderr
    assert "batch_size = 32" in (tmp_path / "run/study.toml").read_text()
    assert glaucofed.predict(tmp_path / "run/models/core.safetensors", small_site / "normal")[0].status == "ok"


@pytest.mark.parametrize("arm", ["federated", "centralized"])
def test_out_of_memory_error_names_batch_size(small_site, tmp_path, monkeypatch, arm):
    def raise_out_of_memory(*_):
        raise torch.OutOfMemoryError

    monkeypatch.setattr(TrainingStep, "compute_loss", raise_out_of_memory)
    with pytest.raises(glaucofed.GlaucofedError, match=r"ower training\.batch_size"):
        glaucofed.simulate(small_site.parent, tmp_path / "run", study=create_test_study(arms=[arm]))
