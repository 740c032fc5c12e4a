"""FedAdam (Reddi et al., 2021)."""

from typing import override

import numpy as np

from glaucofed_common.core.state import TrainState, Weights
from glaucofed_common.strategies.base import Strategy, register_strategy

_BETA_1, _BETA_2, _TAU = 0.9, 0.99, 1e-3


@register_strategy("fedadam")
class FedAdam(Strategy):
    """Run Adam at the server, with the mean update as the negative gradient. The bias correction is Flower's."""

    server_learning_rate: float

    @override
    def apply_update(
        self, state: TrainState, mean_update: Weights, round_number: int, effective_site_count: float
    ) -> TrainState:
        first_moment = _BETA_1 * state.optimizer_state.get("first", 0) + (1 - _BETA_1) * mean_update
        second_moment = _BETA_2 * state.optimizer_state.get("second", 0) + (1 - _BETA_2) * mean_update**2
        exponent = round_number + 1
        learning_rate = self.server_learning_rate * (1 - _BETA_2**exponent) ** 0.5 / (1 - _BETA_1**exponent)
        step = learning_rate * first_moment / (np.sqrt(second_moment) + _TAU)
        return TrainState(state.weights + step, {"first": first_moment, "second": second_moment})
