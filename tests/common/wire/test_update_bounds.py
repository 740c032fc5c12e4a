"""The bound on an update, against the worst gradients that the sites' own optimizers can receive."""

from dataclasses import dataclass

import numpy as np
import pytest
import torch

from glaucofed_client.compute.device import Device
from glaucofed_client.training.local_rounds import LocalRounds
from glaucofed_client.training.trainer import Trainer
from glaucofed_common.models.pretrained import create_initial_model
from glaucofed_common.models.weights import flatten_weights
from glaucofed_common.wire.bounds import UpdateBound, compute_max_adam_ratio, compute_max_noise_multiplier
from glaucofed_common.wire.updates import UpdateCodec
from support.machines import use_machine_directories
from support.sites import create_split
from support.studies import create_test_study


@dataclass
class AdversarialGradients:
    """A gradient hook whose gradients have one sign, and grow at the rate that maximizes Adam's step."""

    step_count: int = 0

    def __call__(self, parameters, _global_parameters):
        self.step_count += 1
        for parameter in parameters:
            parameter.grad.fill_(1e-5 * (0.999 / 0.9) ** self.step_count)


@pytest.fixture(scope="module")
def split(shared_data_directory, tmp_path_factory):
    with use_machine_directories(tmp_path_factory.mktemp("bounds")):
        return create_split(shared_data_directory / "small")


def iterate_updates(split, directory, gradient_hook=None, **overrides):
    """Yield the bound and the values of each round of a site that trains alone."""
    study = create_test_study(**overrides)
    trainer = Trainer(study, Device(torch.device("cpu"), torch.float32))
    if gradient_hook:
        step_function = trainer.step.create_function(gradient_hook)
        trainer.get_step_function = lambda *_: step_function
    weights, head_size = flatten_weights(create_initial_model(study, None)), flatten_weights(trainer.network.head).size
    weights[np.flatnonzero(trainer.masks.trainable)[:2]] = 3, -3
    for number in range(1, study.federation.rounds + 1):
        update = LocalRounds(trainer, split, directory).compute_update(weights, number)
        codec = UpdateCodec.from_study(study, trainer.masks, number)
        bound = UpdateBound(study, codec, weights, head_size, range(number, number + 1), {"a": len(split.train)})
        yield bound, codec.quantize_update(update)
        weights = weights + update


@pytest.mark.parametrize("step_count", [1, 10, 160])
def test_adam_ratio_is_attained_by_torch(step_count):
    parameter = torch.zeros(1, dtype=torch.float64, requires_grad=True)
    optimizer = torch.optim.Adam([parameter], lr=1)
    for step in range(step_count):
        previous_value = parameter.item()
        parameter.grad = torch.full_like(parameter, (0.999 / 0.9) ** step)
        optimizer.step()
    assert previous_value - parameter.item() == pytest.approx(compute_max_adam_ratio(step_count))


@pytest.mark.parametrize(
    "overrides",
    [
        {},
        {"training": {"optimizer": "adam", "decay": "exponential"}, "federation": {"compress": False}},
        {"training": {"optimizer": "sgd"}, "federation": {"strategy": "fedprox"}},
        {"training": {"weight_decay": 5, "head_rate_factor": 0.1}, "federation": {"strategy": "fedbn"}},
    ],
)
def test_bound_admits_sound_updates_and_rejects_scaled_ones(split, tmp_path, overrides):
    for bound, values in iterate_updates(split, tmp_path, **overrides):
        assert not bound.is_exceeded(values, {"a": 1})
        assert bound.is_exceeded(100 * values, {"a": 1})


def test_bound_is_tight_for_worst_gradients(split, tmp_path):
    training = {"learning_rate": 1e-4, "most_passes_per_round": 100}
    for bound, values in iterate_updates(split, tmp_path, AdversarialGradients(), training=training):
        assert not bound.is_exceeded(values, {"a": 1})
        assert bound.is_exceeded(1.1 * values, {"a": 1})


def test_bound_admits_sgd_with_clipped_constant_gradient(split, tmp_path):
    def set_one_gradient(parameters, _global_parameters):
        for parameter in parameters:
            parameter.grad.zero_()
        parameters[0].grad[-1] = 1000

    training = {"optimizer": "sgd", "learning_rate": 1e-3, "weight_decay": 0, "most_passes_per_round": 100}
    for bound, values in iterate_updates(split, tmp_path, set_one_gradient, training=training):
        assert not bound.is_exceeded(values, {"a": 1})
    assert bound.is_exceeded(1.1 * values, {"a": 1})


def test_bound_admits_steps_near_float32_resolution(split, tmp_path):
    for bound, values in iterate_updates(split, tmp_path, training={"learning_rate": 1e-7}):
        assert not bound.is_exceeded(values, {"a": 1})


@pytest.mark.parametrize(("epsilon", "delta", "rounds"), [(0.05, 1e-5, 1), (8, 1e-5, 16), (1000, 1e-9, 4)])
def test_noise_multiplier_bound_exceeds_accountant(epsilon, delta, rounds):
    from glaucofed_client.privacy.accountant import compute_noise_multiplier

    study = create_test_study(
        pretrained=True, privacy={"epsilon": epsilon, "delta": delta}, federation={"rounds": rounds}
    )
    step_count = rounds * study.training.steps_per_round
    actual = compute_noise_multiplier(epsilon, delta, 1, step_count + max(1, round(step_count / 10)))
    assert actual < compute_max_noise_multiplier(study) < 3 * actual
