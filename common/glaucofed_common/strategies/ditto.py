"""Ditto (Li et al., 2021)."""

from typing import override

from pydantic import Field

from glaucofed_common.strategies.base import Strategy, register_strategy
from glaucofed_common.strategies.fedprox import FedProx


@register_strategy("ditto")
class Ditto(Strategy):
    """Train the core model with FedAvg, and each site's own model with a penalty on its distance from the core model.

    This is the paper's sequential solver. Its alternating solver would take twice the steps of the other arms.
    """

    regularization: float = Field(0.1, ge=0)
    """The paper's lambda. The penalty is `regularization / 2 * ||parameters - core_parameters||^2`."""

    @override
    def create_finetuning_strategy(self) -> Strategy:
        return FedProx(proximal_mu=self.regularization)
