"""Federated learning algorithms. Each is one `Strategy` subclass in one module, with its client and server halves.

Flower's strategies are not used: they hold every site's weights at once, add them in order of arrival, and (FedAdam)
step BatchNorm variances, which can then become negative. These classes follow the same formulas.
"""

from glaucofed_common.strategies.base import STRATEGIES, Strategy, create_strategy, register_strategy, validate_strategy
from glaucofed_common.strategies.ditto import Ditto
from glaucofed_common.strategies.fedadam import FedAdam
from glaucofed_common.strategies.fedavg import DEFAULT_STRATEGY, FedAvg
from glaucofed_common.strategies.fedavgm import FedAvgM
from glaucofed_common.strategies.fedbn import FedBN
from glaucofed_common.strategies.fedprox import FedProx

__all__ = [
    "DEFAULT_STRATEGY",
    "STRATEGIES",
    "Ditto",
    "FedAdam",
    "FedAvg",
    "FedAvgM",
    "FedBN",
    "FedProx",
    "Strategy",
    "create_strategy",
    "register_strategy",
    "validate_strategy",
]
