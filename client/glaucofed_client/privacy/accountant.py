"""Privacy accounting: the site's ledger of all studies, and the noise that one study needs. It requires Opacus."""

import warnings
from collections import Counter
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Literal

from opacus.accountants import RDPAccountant
from opacus.accountants.utils import get_noise_multiplier

from glaucofed_client.privacy.policy import Policy
from glaucofed_common.core.schema import ImmutableModel
from glaucofed_common.models.card import RunContext
from glaucofed_common.wire.replies import Failure, RejectedError

_RDP_ORDERS = [*RDPAccountant.DEFAULT_ALPHAS, 96, 128, 192, 256, 512, 1024]
_CENTRING_FRACTION = 0.1


class Charge(ImmutableModel):
    """Steps of the Gaussian mechanism on a Poisson sample of patients. `noise` is the noise multiplier."""

    study: str
    noise: float
    sample_rate: float
    steps: int


class _LedgerRecord(ImmutableModel):
    format_version: Literal[1] = 1
    charges: Mapping[str, Charge] = {}
    """By the id of the released values, so that sending them again is not charged twice."""


@dataclass(frozen=True)
class PrivacyLedger:
    """The charges of all studies at one site, stored in the file `path` and limited by `policy.epsilon_limit`."""

    path: Path
    policy: Policy

    def load_charges(self) -> Mapping[str, Charge]:
        """Return the stored charges by id."""
        return _LedgerRecord.load_json(self.path).charges if self.path.exists() else {}

    def count_charged_steps(self, study_id: str) -> int:
        """Return the number of steps in the stored charges of one study.

        Args:
            study_id: The value of `Charge.study`.
        """
        return sum(charge.steps for charge in self.load_charges().values() if charge.study == study_id)

    def record_charge(self, charge_id: str, charge: Charge) -> None:
        """Store a charge, unless its id is already stored.

        Args:
            charge_id: Identifies the released values.
            charge: The steps that computed them.

        Raises:
            RejectedError: If the total would exceed the policy's `epsilon_limit`.
        """
        if charge_id in self.load_charges():
            return
        self.check_limit(charge)
        _LedgerRecord(charges={**self.load_charges(), charge_id: charge}).save_json(self.path)

    def check_limit(self, *charges: Charge) -> None:
        """Check that charges fit the budget together, without recording them.

        Args:
            *charges: The steps to add to the stored ones.

        Raises:
            RejectedError: If the total would exceed the policy's `epsilon_limit`.
        """
        limit = self.policy.epsilon_limit
        if limit and (total := compute_epsilon([*self.load_charges().values(), *charges], self.policy.delta)) > limit:
            raise RejectedError(
                Failure.PRIVACY_SPENT,
                f"This study would bring epsilon to {total:.2f}, past {limit:g}, the epsilon_limit in policy.toml.",
            )


@dataclass(frozen=True)
class PrivacyPlan:
    """The noisy steps of one study at one site. Their number and noise are known before the first step.

    Attributes:
        context: A run whose study sets `privacy.epsilon`.
        patient_count: The number of training patients.
        ledger: The site's ledger.
    """

    context: RunContext
    patient_count: int
    ledger: PrivacyLedger

    @property
    def sample_rate(self) -> float:
        """The probability that a step includes any one patient."""
        return min(1.0, self.context.study.privacy.patients_per_step / max(1, self.patient_count))

    @property
    def noise_multiplier(self) -> float:
        """The noise multiplier with which all planned steps together spend `privacy.epsilon`."""
        privacy = self.context.study.privacy
        return compute_noise_multiplier(privacy.epsilon, privacy.delta, self.sample_rate, self._total_step_count)

    @property
    def centring_step_count(self) -> int:
        """The number of steps that estimate the mean of the features before training."""
        return max(1, round(_CENTRING_FRACTION * self._training_step_count))

    def count_remaining_steps(self) -> int:
        """Return the number of planned steps that the ledger has no charge for."""
        return self._total_step_count - self.ledger.count_charged_steps(self._study_id)

    def create_charge(self, step_count: int) -> Charge:
        """Return a ledger entry for this study.

        Args:
            step_count: The number of steps to charge.
        """
        return Charge(study=self._study_id, noise=self.noise_multiplier, sample_rate=self.sample_rate, steps=step_count)

    def check_budget(self) -> None:
        """Check that the rest of the study fits the budget. Nothing is charged.

        Raises:
            RejectedError: If the remaining steps would exceed the policy's `epsilon_limit`.
        """
        if (remaining_step_count := self.count_remaining_steps()) > 0:
            self.ledger.check_limit(self.create_charge(remaining_step_count))

    @property
    def _study_id(self) -> str:
        return f"{self.context.run} {self.context.trial.name}".strip()

    @property
    def _training_step_count(self) -> int:
        return self.context.study.federation.rounds * self.context.study.training.steps_per_round

    @property
    def _total_step_count(self) -> int:
        return self._training_step_count + self.centring_step_count


def compute_epsilon(charges: Iterable[Charge], delta: float) -> float:
    """Return the epsilon of a composition of charges, by Rényi accounting.

    Args:
        charges: Charges of any number of studies.
        delta: The delta at which epsilon is computed.
    """
    step_counts: Counter[tuple[float, float]] = Counter()
    for charge in charges:
        step_counts[charge.noise, charge.sample_rate] += charge.steps
    accountant = RDPAccountant()
    accountant.history = [(*mechanism, step_count) for mechanism, step_count in step_counts.items()]
    with warnings.catch_warnings(action="ignore"):
        return float(accountant.get_epsilon(delta, alphas=_RDP_ORDERS))


@cache
def compute_noise_multiplier(epsilon: float, delta: float, sample_rate: float, step_count: int) -> float:
    """Return a noise multiplier with which the steps spend between 99.8% and 100% of `epsilon`.

    Args:
        epsilon: The target epsilon.
        delta: The target delta.
        sample_rate: The probability that a step includes any one patient.
        step_count: The number of steps.
    """
    with warnings.catch_warnings(action="ignore"):
        noise_multiplier = get_noise_multiplier(
            target_epsilon=epsilon,
            target_delta=delta,
            sample_rate=sample_rate,
            steps=step_count,
            accountant="rdp",
            epsilon_tolerance=epsilon / 500,
            alphas=_RDP_ORDERS,
        )
    return float(noise_multiplier)
