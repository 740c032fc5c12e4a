"""FedProx (Li et al., 2020)."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, override

from glaucofed_common.strategies.base import Strategy, register_strategy

if TYPE_CHECKING:
    from torch import Tensor


@register_strategy("fedprox")
class FedProx(Strategy):
    """Limit each site's drift by adding `proximal_mu / 2 * ||parameters - global_parameters||^2` to its loss."""

    proximal_mu: float

    @override
    def adjust_gradients(self, parameters: Sequence["Tensor"], global_parameters: Sequence["Tensor"]) -> None:
        for parameter, global_parameter in zip(parameters, global_parameters, strict=True):
            if parameter.grad is not None:
                parameter.grad.add_(parameter.detach() - global_parameter, alpha=self.proximal_mu)
