"""The largest update that a study's optimizer can produce in a round.

The limits follow from the settings and the global weights, for any gradients. They therefore never affect a site that
runs the study's optimizer, and the server and the sites compute them without exchanging anything about an update.
"""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from glaucofed_common.core.state import Weights
from glaucofed_common.settings.study import Study
from glaucofed_common.training.schedule import Schedule
from glaucofed_common.wire.updates import QUANTIZED_SCALE, UpdateCodec

# The constants of the sites' optimizers. The tests compare the limits with the optimizers' own worst cases.
_ADAM_BETAS = 0.9, 0.999
_SGD_MOMENTUM = 0.9
_MAX_GRADIENT_NORM = 2.0
_PRIVATE_MIN_DIVISOR = 200
_PRIVATE_MIN_CLIPPING_NORM = 1e-6

_MAX_REGULAR_WEIGHT = 1.0
_FLOAT32_EPSILON = 2.0**-23
_RELATIVE_TOLERANCE = 1.01


class Limits(NamedTuple):
    """The maximum norms of the two groups of values, in the units of `UpdateCodec.quantize_update`."""

    regular: float
    wide: float


@dataclass(frozen=True)
class UpdateBound:
    """Limits the maximum norm of an update under Adam, and its Euclidean norm under SGD or differential privacy.

    BatchNorm statistics and the bias of a private head are computed and not optimized, so they have no limit.

    Attributes:
        study: The optimizer, the schedule and `federation.norm_bound_factor`.
        codec: Encodes the update.
        weights: The global weights. They end with the head.
        head_size: The number of the head's parameters.
        round_numbers: The rounds whose steps the update contains.
        image_counts: The number of training images of each site, by name, which determines its number of steps.
    """

    study: Study
    codec: UpdateCodec
    weights: Weights
    head_size: int
    round_numbers: range
    image_counts: Mapping[str, int]

    @cached_property
    def wide_indices(self) -> NDArray[np.intp]:
        """The values with a wider limit: the head has its own learning rate, and decay moves a large weight further."""
        if self.study.privacy.epsilon:
            return np.arange(self.head_size - 1)
        is_large = (self.weights > _MAX_REGULAR_WEIGHT) | (self.weights < -_MAX_REGULAR_WEIGHT)
        is_wide = is_large[self.codec.masks.trainable]
        is_wide[-self.head_size :] = True
        return np.flatnonzero(is_wide)

    def compute_limits(self, site_weights: Mapping[str, float]) -> Limits:
        """Return the limits of a weighted sum of updates, including the errors of quantization and of fixed point.

        Args:
            site_weights: The weight of each site in the sum. A single update has the weight 1.
        """
        scale = self.study.federation.norm_bound_factor * _RELATIVE_TOLERANCE / (self.codec.step_size or 1)
        rounding_error = (sum(site_weights.values()) + len(site_weights) / QUANTIZED_SCALE) / 2
        if not (self.codec.step_size and self.codec.parameter_count):
            rounding_error = len(site_weights) * _FLOAT32_EPSILON
        regular = wide = rounding_error * self.codec.value_count ** (1 / self._norm_order)
        for name, site_weight in site_weights.items():
            site_limits = self._compute_site_limits(self.study.count_core_steps(self.image_counts[name]))
            regular += scale * site_weight * site_limits.regular
            wide += scale * site_weight * site_limits.wide
        return Limits(regular, wide)

    def is_exceeded(self, values: NDArray[np.floating], site_weights: Mapping[str, float]) -> bool:
        """Return whether a weighted sum of updates exceeds the sum of their limits.

        Args:
            values: The sum of results of `UpdateCodec.quantize_update`, each multiplied by its site's weight.
            site_weights: The weight of each site in the sum. A single update has the weight 1.
        """
        limits, regular_values = self.compute_limits(site_weights), values.copy()
        regular_values[self.wide_indices] = 0
        regular_norm = self._compute_norm(regular_values[: self.codec.parameter_count])
        return regular_norm > limits.regular or self._compute_norm(values[self.wide_indices]) > limits.wide

    @property
    def _norm_order(self) -> float:
        return 2 if self.study.privacy.epsilon or self.study.training.optimizer == "sgd" else math.inf

    @cached_property
    def _weight_norm(self) -> float:
        """The norm of the trained weights."""
        is_private = self.study.privacy.epsilon
        parameters = self.weights[-self.head_size : -1] if is_private else self.weights[self.codec.masks.trainable]
        return self._compute_norm(parameters)

    def _compute_norm(self, values: NDArray[np.floating]) -> float:
        if self._norm_order == 2:
            return float(np.linalg.norm(values.astype(float)))
        return float(max(values.max(initial=0), -values.min(initial=0)))

    def _compute_site_limits(self, step_count: int) -> Limits:
        """Return the limits in the units of the weights, for a site that takes `step_count` steps in each round."""
        training, schedule = self.study.training, Schedule(1, self.study.federation.rounds, 1)
        positions = [(number, index) for number in self.round_numbers for index in range(step_count)]
        rates = [
            schedule.get_learning_rate(number, (index + 0.5) / step_count, training.decay)
            for number, index in positions
        ]
        # Weight decay and the step each round a weight by at most half of this fraction.
        relative_error = len(rates) * _FLOAT32_EPSILON
        if self.study.privacy.epsilon:
            return Limits(0, self._compute_private_limit(rates) + relative_error * self._weight_norm)
        rate_sum = training.learning_rate * sum(rates)
        if training.optimizer == "sgd":
            # The momentum includes the decay of earlier weights, whose norm may have been larger.
            gradient_norm = _MAX_GRADIENT_NORM + 2 * training.weight_decay * self._weight_norm
            distance, decay, regular_norm = rate_sum * gradient_norm / (1 - _SGD_MOMENTUM), 0.0, self._weight_norm
        else:
            # A site that missed a round has taken fewer steps, for which the ratio is smaller.
            ratios = (compute_max_adam_ratio((number - 1) * step_count + index + 1) for number, index in positions)
            distance = training.learning_rate * math.sumprod(rates, ratios)
            decay, regular_norm = rate_sum * training.weight_decay, _MAX_REGULAR_WEIGHT

        def compute_limit(rate_factor: float, weight_norm: float) -> float:
            limit = rate_factor * (distance + decay * weight_norm)
            return limit + relative_error * (weight_norm + limit)

        wide_limit = compute_limit(max(1, training.head_rate_factor), self._weight_norm)
        return Limits(compute_limit(1, regular_norm), wide_limit)

    def _compute_private_limit(self, relative_rates: list[float]) -> float:
        """Return a limit that Poisson sampling and Gaussian noise exceed with a probability below 1e-20."""
        privacy = self.study.privacy
        peak_rate = privacy.learning_rate * (privacy.epsilon or 1) ** 0.5 / privacy.feature_norm / privacy.feature_norm
        clipping_norm = max(privacy.largest_gradient * privacy.feature_norm, _PRIVATE_MIN_CLIPPING_NORM)
        # A step samples at most twice its divisor, which is at least the expected number of patients.
        gradient_distance = 2 * sum(relative_rates)
        noise_norm = compute_max_noise_multiplier(self.study) * (math.sqrt(self.head_size) + 10)
        noise_distance = math.hypot(*relative_rates) * noise_norm / _PRIVATE_MIN_DIVISOR
        return peak_rate * clipping_norm * (gradient_distance + noise_distance)


def compute_max_adam_ratio(step_number: int) -> float:
    """Return the most that one step of Adam changes a weight, divided by the learning rate (by Cauchy-Schwarz).

    Args:
        step_number: The optimizer's step count, from 1. The ratio rises from 1 towards 7.3.
    """
    beta_1, beta_2 = _ADAM_BETAS
    decay = beta_1**2 / beta_2
    moment_ratio = (1 - beta_1) * math.sqrt((1 - decay**step_number) / (1 - decay) / (1 - beta_2))
    return moment_ratio * math.sqrt(1 - beta_2**step_number) / (1 - beta_1**step_number)


def compute_max_noise_multiplier(study: Study) -> float:
    """Return an upper bound on every site's noise multiplier, from concentrated differential privacy without sampling.

    Args:
        study: A study with `privacy.epsilon`. Its steps are counted twice, which covers those that centre the features.
    """
    epsilon, log_inverse_delta = study.privacy.epsilon or 1, -math.log(study.privacy.delta)
    root_rho = math.sqrt(log_inverse_delta + epsilon) - math.sqrt(log_inverse_delta)
    return math.sqrt(study.federation.rounds * study.training.steps_per_round) / root_rho
