"""The trainer, the batch sampler and a site's federated rounds, on synthetic images."""

import shutil
from collections import Counter
from dataclasses import replace

import numpy as np
import pytest
import timm
import torch

from glaucofed import GlaucofedError, Study
from glaucofed_client.compute.device import Device
from glaucofed_client.training.local_rounds import LocalRounds
from glaucofed_client.training.sampler import sample_batches
from glaucofed_client.training.trainer import Trainer
from glaucofed_common.core.state import TrainState
from glaucofed_common.models.pretrained import create_initial_model
from glaucofed_common.models.weights import flatten_weights
from glaucofed_common.training.schedule import Schedule
from support.machines import use_machine_directories
from support.sites import create_split
from support.studies import create_test_study

CPU = Device(torch.device("cpu"), torch.float32)


@pytest.fixture(scope="module")
def split(shared_data_directory, run_template, tmp_path_factory):
    directory = tmp_path_factory.mktemp("trainer")
    shutil.copytree(run_template / "cache", directory / "cache")
    with use_machine_directories(directory):
        return create_split(shared_data_directory / "north")


def create_trainer(**overrides):
    study = create_test_study(**overrides)
    return Trainer(study, CPU), flatten_weights(create_initial_model(study, None))


def test_exported_optimizer_state_continues_training(split, monkeypatch):
    def train_three_rounds(trainer, weights):
        state = TrainState(weights)
        for round_number in (1, 2, 3):
            state = trainer.train_round(state, [split], Schedule(1, 3, 0.01), round_number)
        return state.weights

    trainer, weights = create_trainer()
    actual = train_three_rounds(trainer, weights)
    continuous_trainer, _ = create_trainer()
    monkeypatch.setattr(continuous_trainer.step, "load_state", lambda state: None)
    assert np.array_equal(actual, train_three_rounds(continuous_trainer, weights))


@pytest.mark.parametrize(
    ("overrides", "updates_statistics", "updates_affine"),
    [
        ({"training": {"batch_norm": "live"}}, True, True),
        ({"training": {"batch_norm": "frozen"}}, False, True),
        ({"federation": {"strategy": "fedbn"}}, False, False),
        ({"training": {"frozen_share": 1}}, False, False),
    ],
)
def test_batch_norm_entries_in_update(split, tmp_path, overrides, updates_statistics, updates_affine):
    trainer, weights = create_trainer(**overrides)
    update, masks = LocalRounds(trainer, split, tmp_path).compute_update(weights, 1), trainer.masks
    assert update[masks.statistics].any() == updates_statistics
    assert update[masks.batch_norm & ~masks.statistics].any() == updates_affine
    assert update[~masks.batch_norm].any()


def test_repeated_round_returns_same_update(split, tmp_path):
    trainer, weights = create_trainer(federation={"strategy": "fedbn"})
    updates = [LocalRounds(trainer, split, tmp_path).compute_update(weights, number) for number in (1, 2, 2)]
    assert np.array_equal(updates[2], updates[1])


def test_fedprox_reduces_update_norm(split, tmp_path):
    def compute_update_norm(strategy_name):
        trainer, weights = create_trainer(federation={"strategy": strategy_name, "proximal_mu": 10})
        update = LocalRounds(trainer, split, tmp_path / strategy_name).compute_update(weights, 1)
        return np.linalg.norm(update[~trainer.masks.statistics])

    assert compute_update_norm("fedprox") < 0.5 * compute_update_norm("fedavg")


def test_pooled_batches_are_balanced_per_site(split):
    positives = [sample for sample in split.train if sample.is_positive]
    negatives = [sample for sample in split.train if not sample.is_positive]
    small_split = replace(split, site_name="small", train=positives[:8] + negatives[:2])
    batches = sample_batches([split, small_split], create_test_study().training, np.random.default_rng(0))
    counts = Counter((source.site_name, sample.is_positive) for batch in batches for source, sample in batch)
    assert counts == {("north", True): 64, ("north", False): 64, ("small", True): 16, ("small", False): 16}


@pytest.mark.parametrize(
    ("backbone", "model_name", "input_size"), [("xception", "legacy_xception", 71), ("test_vit", "test_vit", 64)]
)
def test_backbone_trains_from_weights_file(split, tmp_path, backbone, model_name, input_size):
    state_dict = timm.create_model(model_name).state_dict()
    torch.save(state_dict, tmp_path / "weights.pth")
    study = Study(backbone=backbone, input_size=input_size, training={"steps_per_round": 2, "batch_size": 4})
    network = create_initial_model(study, tmp_path / "weights.pth")
    name, initial_value = [item for item in network.backbone.named_parameters() if item[1].dim() > 1][-1]
    assert initial_value.equal(state_dict[name])
    trainer = Trainer(study, CPU)
    state = trainer.train_round(TrainState(flatten_weights(network)), [split], Schedule(1, 1, 1e-3), 1)
    assert not trainer.load_weights(state.weights).backbone.get_parameter(name).equal(initial_value)


def test_diverged_round_is_retried_at_half_rate(split, monkeypatch):
    trainer, weights = create_trainer(training={"batch_norm": "frozen", "feature_penalty": 0})
    peak_rates, run_steps = [], trainer._run_steps

    def record_rate(step_function, splits, schedule, *arguments):
        peak_rates.append(schedule.peak_rate)
        return run_steps(step_function, splits, schedule, *arguments)

    def train_at_rate(peak_rate):
        return trainer.train_round(TrainState(weights), [split], Schedule(1, 1, peak_rate), 1).weights

    monkeypatch.setattr(trainer, "_run_steps", record_rate)
    retried_weights = train_at_rate(0.4)
    assert peak_rates[:2] == [0.4, 0.2]
    assert np.array_equal(retried_weights, train_at_rate(peak_rates[-1]))
    with pytest.raises(GlaucofedError, match=r"lower training\.learning_rate"):
        train_at_rate(1e4)
