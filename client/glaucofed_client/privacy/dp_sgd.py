"""The mechanism of private training: sample patients, clip each patient's gradient, and add noise to the sum."""

import warnings
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from random import SystemRandom

import torch
from opacus import GradSampleModule
from opacus.optimizers import DPOptimizer
from torch import Tensor, nn

_MAX_IMAGES_PER_PATIENT = 8
# Within these bounds no logit, gradient, norm or noise overflows float32, and the noise does not underflow.
_MAX_MAGNITUDE = 1e6
_MIN_CLIPPING_NORM = 1e-6
_system_random = SystemRandom()

LossFunction = Callable[[Tensor, Tensor], Tensor]
"""Maps logits and labels to one loss for each image."""


def clamp_to_finite(values: Tensor) -> Tensor:
    """Return `values` with NaN replaced by 0 and magnitudes limited to `_MAX_MAGNITUDE`.

    Args:
        values: A tensor that may contain NaN or infinity.
    """
    return values.nan_to_num(0).clamp(-_MAX_MAGNITUDE, _MAX_MAGNITUDE)


class _SystemNoiseOptimizer(DPOptimizer):  # type: ignore[misc]
    def add_noise(self) -> None:
        """Draw the noise from the operating system, because torch's seeds have only 32 bits.

        Each value is a sum of four draws, which hides the floating-point rounding of a single one.
        """
        std = self.noise_multiplier * self.max_grad_norm
        for parameter in self.params:
            draws = [_system_random.gauss(0, std / 2) for _ in range(4 * parameter.numel())]
            parameter.grad = parameter.summed_grad + torch.tensor(draws).view(4, *parameter.shape).sum(0)


@dataclass(frozen=True)
class GaussianMechanism:
    """The subsampled Gaussian mechanism for a linear model, with the patient as the unit of privacy.

    Attributes:
        features: One row for each image.
        labels: One value for each image.
        patient_rows: The row indices of each patient.
        sample_rate: The probability that a step includes any one patient.
        noise_multiplier: The standard deviation of the noise, divided by the clipping norm.
    """

    features: Tensor
    labels: Tensor
    patient_rows: Sequence[Sequence[int]]
    sample_rate: float
    noise_multiplier: float

    @cached_property
    def _finite_features(self) -> Tensor:
        return clamp_to_finite(self.features)

    def compute_noisy_gradient(
        self, weight: Tensor, centre: Tensor, loss_function: LossFunction, clipping_norm: float
    ) -> Tensor:
        """Return the noisy sum of the clipped gradients of a Poisson sample of patients.

        The result is finite for any input, since a NaN would pass clipping and noise, and reveal its patient.

        Args:
            weight: The weight vector of the linear model, which has no bias.
            centre: The vector that is subtracted from the features.
            loss_function: A patient's loss is its mean over at most `_MAX_IMAGES_PER_PATIENT` random images.
            clipping_norm: The limit on the L2 norm of one patient's gradient.
        """
        weight, centre = clamp_to_finite(weight), clamp_to_finite(centre)
        sampled_patients = [rows for rows in self.patient_rows if _system_random.random() < self.sample_rate]
        sampled_rows = [
            _system_random.sample(rows, min(len(rows), _MAX_IMAGES_PER_PATIENT)) for rows in sampled_patients
        ]
        width = max(map(len, sampled_rows), default=1)
        # The first patient is a placeholder with no images, so that an empty sample still receives noise.
        padded_rows = torch.tensor([[*rows, *[0] * (width - len(rows))] for rows in [[], *sampled_rows]])
        image_counts = torch.tensor([0, *map(len, sampled_rows)])[:, None]
        layer = nn.Linear(len(weight), 1, bias=False)
        layer.weight.data.copy_(weight)
        optimizer = _SystemNoiseOptimizer(
            torch.optim.SGD(layer.parameters()),
            noise_multiplier=self.noise_multiplier,
            max_grad_norm=min(max(clipping_norm, _MIN_CLIPPING_NORM), _MAX_MAGNITUDE),
            expected_batch_size=None,
            loss_reduction="sum",
        )
        logits = GradSampleModule(layer, loss_reduction="sum")(self._finite_features[padded_rows] - centre).squeeze(2)
        with warnings.catch_warnings(action="ignore"):
            losses = loss_function(logits, self.labels[padded_rows]) * (torch.arange(width) < image_counts)
            (losses / image_counts.clamp(min=1)).sum().backward()
        optimizer.pre_step()
        assert layer.weight.grad is not None
        return layer.weight.grad[0]
