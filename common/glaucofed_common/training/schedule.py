"""The learning rate schedule."""

import math
from dataclasses import dataclass

from glaucofed_common.settings.study import Study

_WARM_UP_FRACTION = 0.05


@dataclass(frozen=True)
class Schedule:
    """Linear warm-up and decay over the rounds from `first_round` to `last_round`, inclusive."""

    first_round: int
    last_round: int
    peak_rate: float

    @property
    def round_count(self) -> int:
        return self.last_round - self.first_round + 1

    def get_learning_rate(self, round_number: int, round_fraction: float, decay: str) -> float:
        """Return the learning rate at a point in a round.

        Args:
            round_number: A round from `first_round` to `last_round`.
            round_fraction: The completed fraction of that round, from 0 to 1.
            decay: `cosine`, `exponential` (to 1% of the peak) or `none`.
        """
        progress = (round_number - self.first_round + round_fraction) / self.round_count
        factors = {"cosine": (1 + math.cos(math.pi * progress)) / 2, "exponential": 0.01**progress, "none": 1}
        return float(self.peak_rate * min(1, progress / _WARM_UP_FRACTION) * factors[decay])


def create_core_schedule(study: Study) -> Schedule:
    """Return the sites' schedule in the federated rounds of a study without differential privacy.

    Args:
        study: Supplies the number of rounds and the peak learning rate.
    """
    return Schedule(1, study.federation.rounds, study.training.learning_rate)
