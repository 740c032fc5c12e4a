"""Patient-level sampling, clipping and noise."""

import math
from functools import partial

import numpy as np
import pytest
import torch
from torch.nn.functional import binary_cross_entropy_with_logits

from glaucofed_client.privacy.dp_sgd import GaussianMechanism


def compute_gradient(features, labels, patient_rows, *, weight=None, sample_rate=1, noise=0, clipping_norm=0.5):
    zeros = torch.zeros(features.shape[1])
    mechanism = GaussianMechanism(features, labels, patient_rows, sample_rate, noise)
    loss_function = partial(binary_cross_entropy_with_logits, reduction="none")
    return mechanism.compute_noisy_gradient(zeros if weight is None else weight, zeros, loss_function, clipping_norm)


def test_gradient_is_clipped_per_patient():
    features = torch.tensor([[0.2, 0], [0, 0.6], *[[100.0, 0]] * 50])
    labels = torch.tensor([1.0, 0, *[1] * 50])
    without_patient = compute_gradient(features, labels, [[0, 1]])
    with_patient = compute_gradient(features, labels, [[0, 1], range(2, 52)])
    assert without_patient.tolist() == pytest.approx([-0.05, 0.15], abs=1e-6)
    assert (with_patient - without_patient).tolist() == pytest.approx([-0.5, 0], abs=1e-5)


@pytest.mark.parametrize("extreme_value", [10, 3e38, math.inf, math.nan])
@pytest.mark.parametrize("weight", [[3e38, -3e38], [math.nan, math.inf]])
def test_sensitivity_is_bounded_for_extreme_inputs(extreme_value, weight):
    features = torch.tensor([[extreme_value, extreme_value], [0.5, 0.5]], dtype=torch.float32)
    with_patient, without_patient = (
        compute_gradient(features, torch.zeros(2), patient_rows, weight=torch.tensor(weight))
        for patient_rows in ([[0], [1]], [[1]])
    )
    assert (with_patient - without_patient).norm() <= 0.5 + 1e-6


def test_noise_has_expected_std_and_ignores_seeds():
    draws = []
    for _ in range(2):
        torch.manual_seed(0)
        np.random.seed(0)
        draws.append(compute_gradient(torch.zeros(1, 20_000), torch.zeros(1), [], noise=3))
    assert float(draws[0].std()) == pytest.approx(1.5, rel=0.05)
    assert abs(np.corrcoef(*draws)[0, 1]) < 0.06


def test_patients_are_sampled_at_sample_rate():
    patient_rows = [[row] for row in range(20_000)]
    features, labels = torch.ones(20_000, 1), torch.zeros(20_000)
    # Each sampled patient adds 0.5 to the gradient.
    sampled_count = 2 * compute_gradient(features, labels, patient_rows, sample_rate=0.25, clipping_norm=1)
    assert float(sampled_count) == pytest.approx(5000, abs=450)
