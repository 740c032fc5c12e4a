"""Quantization of a site's update, for transfer and for exact summation.

The server and all sites derive the same step size from the study. Updates are therefore summed without dequantization,
and secure aggregation gives the same bits as plain aggregation.
"""

import math
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Self

import numpy as np
from numpy.typing import NDArray

from glaucofed_common.core.state import ParameterMasks, Weights
from glaucofed_common.settings.study import Study
from glaucofed_common.training.schedule import Schedule

ByteArray = NDArray[np.uint8]
IntegerArray = NDArray[np.int64]

MAX_UPDATE_VALUE = 2.0**24

_QUANTIZATION_LEVELS = 64
_MAX_EFFECTIVE_STEP_COUNT = 16
_OVERFLOW_MARKER = -128
# The fixed-point scales of a quantized parameter, of a statistic, and of both without quantization.
QUANTIZED_SCALE = 2.0**8
_STATISTIC_SCALE = 2.0**24
_UNQUANTIZED_SCALE = 2.0**38
_LOW_LIMB_BITS = 22
# Temporary arrays of this many values stay in the CPU's cache, and cause no page faults.
_BLOCK_SIZE = 2**14


class InvalidUpdateError(ValueError):
    """An update is malformed or out of range. The message completes the phrase "the site gave"."""


@dataclass(frozen=True)
class UpdateCodec:
    """Encodes the entries of an update that training can change.

    These *values* are the trainable parameters, in multiples of `step_size`, followed by the learned statistics, which
    are not quantized.
    """

    masks: ParameterMasks
    step_size: float | None
    """None disables quantization."""

    @classmethod
    def from_study(cls, study: Study, masks: ParameterMasks, round_number: int) -> Self:
        """Return the codec of a federated round.

        Args:
            study: Determines the step size, with `round_number`.
            masks: The masks of `study.core_training`.
            round_number: The round, from 1.
        """
        if study.privacy.epsilon:
            # A private update does not shrink with the learning rate, and has only one layer. Encoded as statistics,
            # it is masked in two limbs, which hold any magnitude below 2**21 to within 2**-24.
            no_parameters = np.zeros_like(masks.trainable)
            return cls(replace(masks, trainable=no_parameters, learned_statistics=masks.trainable), 1.0)
        if not study.federation.compress:
            return cls(masks, None)
        training = study.training
        schedule = Schedule(1, study.federation.rounds, training.learning_rate)
        # Adam changes a weight by about the learning rate per step. Over many steps, the changes add as a random walk.
        effective_step_count = min(training.steps_per_round, _MAX_EFFECTIVE_STEP_COUNT)
        expected_magnitude = schedule.get_learning_rate(round_number, 0.5, training.decay) * effective_step_count
        if training.optimizer == "sgd":
            expected_magnitude *= 10 / math.sqrt(masks.trainable.sum())
        # Rounding to a power of two gives the same step size on machines whose cosines differ in the last bit.
        return cls(masks, 2.0 ** math.floor(math.log2(expected_magnitude / _QUANTIZATION_LEVELS) + 0.5))

    @cached_property
    def value_count(self) -> int:
        return self.parameter_count + int(np.count_nonzero(self.masks.learned_statistics))

    @property
    def limb_count(self) -> int:
        """The length of the result of `split_limbs`."""
        return 2 * self.value_count - self.parameter_count

    @cached_property
    def parameter_count(self) -> int:
        return int(np.count_nonzero(self.masks.trainable))

    def quantize_update(self, update: Weights) -> Weights:
        """Return the values of an update.

        Args:
            update: A site's flat weights minus the global weights.
        """
        parameters, statistics = update[self.masks.trainable], update[self.masks.learned_statistics]
        if self.step_size:
            np.rint(np.divide(parameters, np.float32(self.step_size), out=parameters), out=parameters)
        return np.concatenate([parameters, statistics]) if statistics.size else parameters

    def to_bytes(self, values: Weights) -> ByteArray:
        """Return one byte per value, followed by the float32 form of those that do not fit. Nothing is clipped.

        Args:
            values: From `quantize_update`. Without a step size, they are all sent as float32.
        """
        if not self.step_size:
            return values.view(np.uint8)
        fits_byte = (values > _OVERFLOW_MARKER) & (values < -_OVERFLOW_MARKER)
        fits_byte[self.parameter_count :] = False
        codes = np.full(values.size, _OVERFLOW_MARKER, np.int8)
        np.copyto(codes, values, casting="unsafe", where=fits_byte)
        return np.concatenate([codes.view(np.uint8), values[~fits_byte].view(np.uint8)])

    def from_bytes(self, payload: ByteArray) -> Weights:
        """Return the validated values of a site's reply.

        Args:
            payload: From `to_bytes` at the site.

        Raises:
            InvalidUpdateError: If `payload` has the wrong shape or type, or fails `validate_update`.
        """
        value_count = self.value_count
        if payload.dtype != np.uint8 or payload.ndim != 1:
            raise InvalidUpdateError("an update of the wrong shape or type: expected a one-dimensional uint8 array")
        if self.step_size:
            codes, overflow_bytes = payload[:value_count].view(np.int8), payload[value_count:]
        else:
            codes, overflow_bytes = np.full(value_count, _OVERFLOW_MARKER, np.int8), payload
        is_overflow = codes == _OVERFLOW_MARKER
        if len(codes) != value_count or len(overflow_bytes) != 4 * np.count_nonzero(is_overflow):
            raise InvalidUpdateError(f"an update of the wrong shape: its length does not encode {value_count} values")
        overflow_values = np.frombuffer(overflow_bytes.tobytes(), np.float32)
        validate_update(overflow_values)
        values = codes.astype(np.float32)
        values[is_overflow] = overflow_values
        return values

    def to_fixed_point(self, values: Weights, site_weight: float) -> IntegerArray:
        """Return a site's term of the weighted sum. Integer addition is exact, so its order does not matter.

        Args:
            values: From `quantize_update` or `from_bytes`.
            site_weight: The site's weight in the sum, at most 1.
        """
        term = np.zeros(values.size, np.int64)
        self.add_fixed_point(term, values, site_weight)
        return term

    def add_fixed_point(self, total: IntegerArray, values: Weights, site_weight: float) -> None:
        """Add the result of `to_fixed_point` to a sum, without allocating it.

        Args:
            total: Modified in place.
            values: From `quantize_update` or `from_bytes`.
            site_weight: The site's weight in the sum, at most 1.
        """
        sections = (0, self.parameter_count), (self.parameter_count, values.size)
        for (start, stop), scale in zip(sections, self._get_scales(), strict=True):
            for offset in range(start, stop, _BLOCK_SIZE):
                block = slice(offset, min(offset + _BLOCK_SIZE, stop))
                total[block] += np.rint(values[block] * np.float64(site_weight * scale)).astype(np.int64)

    def from_fixed_point(self, total: IntegerArray) -> NDArray[np.float64]:
        """Return the weighted sum of the sites' values.

        Args:
            total: A sum of results of `to_fixed_point`.
        """
        parameter_scale, statistic_scale = self._get_scales()
        values = total / parameter_scale
        values[self.parameter_count :] *= parameter_scale / statistic_scale
        return values

    def decode_mean(self, total: IntegerArray, total_weight: float) -> Weights:
        """Return the weighted mean update, in the layout of the flat weights.

        Args:
            total: A sum of results of `to_fixed_point`.
            total_weight: The sum of the weights of the sites in `total`.
        """
        parameter_scale, statistic_scale = self._get_scales()
        parameters, statistics = np.split(total, [self.parameter_count])
        mean = np.zeros(self.masks.trainable.size, np.float32)
        factor = (self.step_size or 1) / (total_weight * parameter_scale)
        mean[self.masks.trainable] = np.multiply(parameters, factor, out=np.empty(parameters.size, np.float32))
        mean[self.masks.learned_statistics] = statistics / (total_weight * statistic_scale)
        return mean

    def split_limbs(self, fixed_point: IntegerArray) -> IntegerArray:
        """Split each statistic into a high and a low limb, since it needs more bits than a masked sum has.

        Args:
            fixed_point: From `to_fixed_point`.
        """
        parameters, statistics = np.split(fixed_point, [self.parameter_count])
        return np.concatenate([parameters, statistics >> _LOW_LIMB_BITS, statistics & (2**_LOW_LIMB_BITS - 1)])

    def join_limbs(self, total: IntegerArray) -> IntegerArray:
        """Return the fixed-point sum for `decode_mean`.

        Args:
            total: A sum of results of `split_limbs`.
        """
        parameters, high_limbs, low_limbs = np.split(total, [self.parameter_count, self.value_count])
        return np.concatenate([parameters, (high_limbs << _LOW_LIMB_BITS) + low_limbs])

    def _get_scales(self) -> tuple[float, float]:
        """Return the fixed-point scales of the parameters and of the statistics."""
        return (QUANTIZED_SCALE, _STATISTIC_SCALE) if self.step_size else (_UNQUANTIZED_SCALE, _UNQUANTIZED_SCALE)


def validate_update(values: Weights) -> None:
    """Check that an update can be summed in fixed point.

    Args:
        values: From `UpdateCodec.quantize_update`.

    Raises:
        InvalidUpdateError: If a value is not finite, or its magnitude is not below `MAX_UPDATE_VALUE`.
    """
    max_magnitude = np.maximum(values.max(initial=0), -values.min(initial=0))
    if not np.isfinite(max_magnitude):
        raise InvalidUpdateError("an update that holds NaN or infinity")
    if max_magnitude >= MAX_UPDATE_VALUE:
        raise InvalidUpdateError(
            f"an update whose largest magnitude, {max_magnitude:g}, is not below the limit {MAX_UPDATE_VALUE:g}: "
            "lower training.learning_rate"
        )
