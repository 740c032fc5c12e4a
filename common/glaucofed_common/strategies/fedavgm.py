"""FedAvgM (Hsu et al., 2019)."""

from typing import override

import numpy as np
from pydantic import Field

from glaucofed_common.core.state import TrainState, Weights
from glaucofed_common.strategies.base import Strategy, register_strategy


@register_strategy("fedavgm")
class FedAvgM(Strategy):
    """Run SGD with momentum at the server, with the mean update as the negative gradient."""

    momentum: float = Field(0.5, ge=0, lt=1)
    """At 0.5, a constant update is eventually doubled, as `fedavg` does at its default `server_step`."""
    learning_rate: float = Field(1.0, gt=0)

    @override
    def apply_update(
        self, state: TrainState, mean_update: Weights, round_number: int, effective_site_count: float
    ) -> TrainState:
        velocity = np.float32(self.momentum) * state.optimizer_state.get("velocity", 0) + mean_update
        return TrainState(state.weights + np.float32(self.learning_rate) * velocity, {"velocity": velocity})
