"""FedAvg (McMahan et al., 2017)."""

from glaucofed_common.strategies.base import Strategy, register_strategy

DEFAULT_STRATEGY = "fedavg"


@register_strategy(DEFAULT_STRATEGY)
class FedAvg(Strategy):
    """Add the mean update to the global weights, as the base class does."""

    supports_differential_privacy = True
