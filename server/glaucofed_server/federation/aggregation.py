"""The mean or a robust average of the sites' updates, which is the only input that a strategy gets from them."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import override

import numpy as np

from glaucofed_common.core.state import TrainState, Weights
from glaucofed_common.strategies import Strategy
from glaucofed_common.wire.bounds import UpdateBound
from glaucofed_common.wire.replies import Failure, Update
from glaucofed_common.wire.updates import IntegerArray, InvalidUpdateError, UpdateCodec
from glaucofed_server.federation.site_pool import Rejection


def normalize_weights(site_weights: Mapping[str, float]) -> dict[str, float]:
    """Return the weights scaled to a sum of 1, sorted by name. The result does not depend on the input's order.

    Args:
        site_weights: A positive weight for each site.
    """
    total = sum(sorted(site_weights.values()))
    return {name: weight / total for name, weight in sorted(site_weights.items())}


@dataclass
class WeightedSum:
    """A running fixed-point sum of updates. Its size does not depend on the number of sites."""

    codec: UpdateCodec
    site_weights: Mapping[str, float]
    """The normalized weight of each site that is expected to contribute."""
    bound: UpdateBound | None = None
    """If given, an update that exceeds it is rejected."""
    contributors: set[str] = field(default_factory=set)
    rejections: dict[str, Rejection] = field(default_factory=dict)
    total: IntegerArray = field(init=False)

    def __post_init__(self) -> None:
        self.total = np.zeros(self.codec.value_count, dtype=np.int64)

    @property
    def effective_site_count(self) -> float:
        """Kish's effective sample size of the contributors' weights."""
        weights = self._get_contributor_weights()
        return sum(weights) ** 2 / sum(weight**2 for weight in weights)

    def add_reply(self, site_name: str, reply: Update | Rejection) -> None:
        """Add a valid update to the sum. Record anything else in `rejections`.

        Args:
            site_name: A key of `site_weights`.
            reply: The result of the site's request.
        """
        if isinstance(reply, Rejection):
            self.rejections[site_name] = reply
            return
        try:
            values = self.codec.from_bytes(reply.array)
        except InvalidUpdateError as error:
            self.rejections[site_name] = Rejection(str(error))
            return
        if self.bound and self.bound.is_exceeded(values, {site_name: 1}):
            self.rejections[site_name] = Rejection.from_failure(Failure.UPDATE_EXCEEDS_BOUND)
        else:
            self._add_values(site_name, values)
            self.contributors.add(site_name)

    def compute_mean(self) -> Weights:
        """Return the weighted mean update of the contributors."""
        return self.codec.decode_mean(self.total, sum(self._get_contributor_weights()))

    def _add_values(self, site_name: str, values: Weights) -> None:
        self.codec.add_fixed_point(self.total, values, self.site_weights[site_name])

    def _get_contributor_weights(self) -> list[float]:
        return [self.site_weights[name] for name in sorted(self.contributors)]


@dataclass
class TrimmedSum(WeightedSum):
    """The coordinate-wise trimmed mean (Yin et al., 2018). It holds every update, and weights all sites equally."""

    trim_fraction: float = 0.5
    """The fraction of the values to drop at each end. At least one value is kept, so 0.5 gives the median."""
    values_by_site: dict[str, Weights] = field(default_factory=dict)

    @override
    def compute_mean(self) -> Weights:
        count = len(self.contributors)
        trim_count = min(max(1, int(round(self.trim_fraction * count, 6))), (count - 1) // 2)
        values = np.stack(list(self.values_by_site.values()))
        values.sort(axis=0)
        mean = values[trim_count : count - trim_count].mean(axis=0, dtype=float).astype(np.float32)
        return self.codec.decode_mean(self.codec.to_fixed_point(mean, 1), 1)

    @override
    def _add_values(self, site_name: str, values: Weights) -> None:
        self.values_by_site[site_name] = values

    @override
    def _get_contributor_weights(self) -> list[float]:
        return [1] * len(self.contributors)


def create_update_sum(bound: UpdateBound, site_weights: Mapping[str, float]) -> WeightedSum:
    """Return an empty sum of the kind that `federation.aggregator` names.

    Args:
        bound: Holds the study and the codec.
        site_weights: The normalized weight of each site that is expected to contribute.
    """
    federation = bound.study.federation
    if federation.aggregator == "mean":
        return WeightedSum(bound.codec, site_weights, bound)
    trim_fraction = 0.5 if federation.aggregator == "median" else federation.trim_fraction
    return TrimmedSum(bound.codec, site_weights, bound, trim_fraction=trim_fraction)


def update_global_state(
    strategy: Strategy, state: TrainState, update_sum: WeightedSum, round_number: int
) -> TrainState:
    """Return the server's state after a round. Statistics are always averaged, so that no variance becomes negative.

    Args:
        strategy: Updates all other entries.
        state: The state before the round.
        update_sum: Has at least one contributor.
        round_number: The round, from 1.
    """
    mean_update = update_sum.compute_mean()
    new_state = strategy.apply_update(state, mean_update, round_number, update_sum.effective_site_count)
    weights = new_state.weights.astype(np.float32)
    np.add(state.weights, mean_update, out=weights, where=update_sum.codec.masks.statistics)
    return replace(new_state, weights=weights)
