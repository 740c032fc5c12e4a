"""The bytes of a masked update: only the low bits that the sum of the updates needs.

Masks are uniform modulo 2**32, so their low bits are uniform modulo any smaller power of two, and cancel there too.
Dropping the high bits of a vector that is already masked cannot reveal more than the whole vector.
"""

from dataclasses import dataclass
from math import ceil

import numpy as np
from numpy.typing import NDArray

from glaucofed_common.wire.bounds import UpdateBound
from glaucofed_common.wire.updates import QUANTIZED_SCALE, ByteArray, IntegerArray

MAX_BIT_WIDTH = 32


@dataclass(frozen=True)
class MaskedLayout:
    """Encodes a masked vector, which is Flower's weight followed by the result of `UpdateCodec.split_limbs`.

    Every parameter has `bit_width` bits. The weight, the statistics and `bound.wide_indices` have all 32.
    """

    bound: UpdateBound
    bit_width: int

    def pack_vector(self, masked_vector: NDArray[np.uint32]) -> ByteArray:
        """Return the array of a site's reply.

        Args:
            masked_vector: The result of the SecAgg+ stage.
        """
        byte_count, bit_count = divmod(self.bit_width, 8)
        parameter_bytes = _view_bytes(masked_vector[self._parameter_slice])
        byte_planes = [parameter_bytes[:, index] for index in range(byte_count)]
        bit_planes = [np.packbits(parameter_bytes[:, byte_count] & (1 << bit)) for bit in range(bit_count)]
        return np.concatenate([masked_vector[self._full_width_indices].view(np.uint8), *byte_planes, *bit_planes])

    def is_valid_payload(self, payload: ByteArray) -> bool:
        """Return whether a site's reply has the type and the length of a result of `pack_vector`.

        Args:
            payload: The array of the reply.
        """
        return bool(payload.dtype == np.uint8 and payload.shape == (sum(self._section_sizes),))

    def unpack_vector(self, payload: ByteArray) -> NDArray[np.uint32]:
        """Return the masked vector, with zeros for the bits that were not sent.

        Args:
            payload: From `pack_vector` at the site.
        """
        codec, byte_count = self.bound.codec, self.bit_width // 8
        full_width_bytes, *planes = np.split(payload, np.cumsum(self._section_sizes)[:-1])
        masked_vector = np.zeros(1 + codec.limb_count, np.uint32)
        parameter_bytes = _view_bytes(masked_vector[self._parameter_slice])
        for index, plane in enumerate(planes[:byte_count]):
            parameter_bytes[:, index] = plane
        for bit, plane in enumerate(planes[byte_count:]):
            parameter_bytes[:, byte_count] |= np.unpackbits(plane, count=codec.parameter_count) << bit
        masked_vector[self._full_width_indices] = np.frombuffer(full_width_bytes.tobytes(), np.uint32)
        return masked_vector

    def extend_signs(self, total: IntegerArray) -> IntegerArray:
        """Return the sum of the sites' limbs.

        Args:
            total: The unmasked sum, without Flower's weight. Only the bits that were sent are correct.
        """
        shift, parameters = 64 - self.bit_width, slice(self.bound.codec.parameter_count)
        limbs = total.copy()
        limbs[parameters] <<= shift
        limbs[parameters] >>= shift
        limbs[self.bound.wide_indices] = total[self.bound.wide_indices]
        return limbs

    @property
    def _section_sizes(self) -> list[int]:
        """The bytes of the full-width values, of each byte plane and of each bit plane."""
        parameter_count, (byte_count, bit_count) = self.bound.codec.parameter_count, divmod(self.bit_width, 8)
        plane_sizes = [parameter_count] * byte_count + [ceil(parameter_count / 8)] * bit_count
        return [4 * len(self._full_width_indices), *plane_sizes]

    @property
    def _parameter_slice(self) -> slice:
        return slice(1, 1 + self.bound.codec.parameter_count)

    @property
    def _full_width_indices(self) -> NDArray[np.intp]:
        codec, wide_indices = self.bound.codec, self.bound.wide_indices
        statistic_indices = np.arange(codec.parameter_count, codec.limb_count)
        wide_parameter_indices = wide_indices[wide_indices < codec.parameter_count]
        indices: NDArray[np.intp] = 1 + np.concatenate([[-1], wide_parameter_indices, statistic_indices])
        return indices


def compute_bit_width(max_magnitude: float) -> int:
    """Return the width of a signed integer that holds the fixed-point sum of updates that are within their bound.

    At `MAX_BIT_WIDTH`, the sum is instead kept in range by the limits on each term and on the number of participants.

    Args:
        max_magnitude: `Limits.regular` of the sum.
    """
    return min(int(min(max_magnitude * QUANTIZED_SCALE, 2**MAX_BIT_WIDTH)).bit_length() + 1, MAX_BIT_WIDTH)


def _view_bytes(values: NDArray[np.uint32]) -> ByteArray:
    """Return one row for each value, with its least significant byte first."""
    return values.view(np.uint8).reshape(-1, 4)
