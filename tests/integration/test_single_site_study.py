"""With one site, the local, centralized and federated arms are the same computation."""

import torch
from safetensors.torch import load_file

import glaucofed
from support.studies import create_test_study


def test_single_site_fedavg_equals_local_training(small_site, tmp_path):
    study = create_test_study(
        finetuning={"rounds": 0}, federation={"compress": False}, arms=["local", "centralized", "federated"]
    )
    machine, run_directory = glaucofed.Machine(device="cpu", mixed_precision=False), tmp_path / "run"
    glaucofed.simulate(small_site.parent, run_directory, study=study, machine=machine)
    expected = load_file(run_directory / "sites/small/local.safetensors")
    assert expected["head.weight"].abs().max() > 0.01
    torch.testing.assert_close(load_file(run_directory / "models/centralized.safetensors"), expected, atol=0, rtol=0)
    torch.testing.assert_close(load_file(run_directory / "models/core.safetensors"), expected, atol=1e-4, rtol=1e-4)
