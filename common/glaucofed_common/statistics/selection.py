"""The rules by which every arm selects its checkpoint and its operating point from validation results."""

from collections.abc import Container, Iterable, Mapping, Sequence
from functools import reduce
from statistics import fmean
from typing import Self

from glaucofed_common.core.schema import ImmutableModel
from glaucofed_common.statistics.auc import estimate_auc
from glaucofed_common.statistics.calibration import OperatingPoint, fit_operating_point
from glaucofed_common.statistics.disclosure import DisclosureControl
from glaucofed_common.statistics.histograms import Histogram
from glaucofed_common.statistics.scores import Scores

MIN_VALIDATION_PATIENTS = 10


class ValidationResult(ImmutableModel):
    """One site's validation AUC, which is None if a class is missing."""

    auc: float | None
    trusted: bool
    """Whether each class has at least `MIN_VALIDATION_PATIENTS` patients. Selection uses only trusted results."""

    @classmethod
    def from_scores(cls, scores: Scores) -> Self:
        """Summarize `scores`, a model's outputs on one site's validation split.

        Args:
            scores: A model's outputs, with the label and patient of each image.
        """
        estimate = estimate_auc(scores)
        is_trusted = min(scores.count_patients_by_class()) >= MIN_VALIDATION_PATIENTS
        return cls(auc=estimate.value if estimate else None, trusted=is_trusted)


class RoundMetrics(ImmutableModel):
    """The record of one completed round."""

    number: int
    """The round number. Round 0 validates the initial weights."""
    steps: int
    """The cumulative number of optimizer steps, summed over the sites that trained."""
    validation: Mapping[str, ValidationResult]
    """The result of each site that validated this round, by site name."""

    @property
    def mean_validation_auc(self) -> float | None:
        """The mean over the sites with a trusted result, or None if there is none."""
        aucs = [result.auc for result in self.validation.values() if result.trusted and result.auc is not None]
        return fmean(aucs) if aucs else None

    def select_sites(self, site_names: Container[str]) -> Self:
        """Return a copy with only the validation results of `site_names`.

        Args:
            site_names: Names of the study's sites.
        """
        validation = {name: result for name, result in self.validation.items() if name in site_names}
        return self.model_copy(update={"validation": validation})


def select_best_round(rounds: Sequence[RoundMetrics]) -> RoundMetrics:
    """Return the round with the highest mean validation AUC.

    A tie goes to the later round, except that round 0 is replaced only by a strictly higher AUC. Without any trusted
    result, the last round is selected.

    Args:
        rounds: At least one round, in ascending order.
    """
    return reduce(_select_better_round, rounds)


def _select_better_round(earlier: RoundMetrics, later: RoundMetrics) -> RoundMetrics:
    # Compare only the sites that validated both rounds. Otherwise the absence of a low-AUC site would favour a round.
    common_sites = {name for name, result in earlier.validation.items() if result.trusted}
    common_sites &= {name for name, result in later.validation.items() if result.trusted}
    earlier_auc, later_auc = (metrics.select_sites(common_sites).mean_validation_auc for metrics in (earlier, later))
    if earlier_auc is None or later_auc is None:
        return earlier if later.mean_validation_auc is None and earlier.mean_validation_auc is not None else later
    return later if later_auc > earlier_auc or (later_auc == earlier_auc and earlier.number > 0) else earlier


def compute_operating_point(validation_scores: Sequence[Scores]) -> OperatingPoint:
    """Apply `select_operating_point` to local scores, which need no disclosure control.

    Args:
        validation_scores: The model's raw scores on each site's validation split.
    """
    histograms = [DisclosureControl(min_group_size=1).create_histogram(scores) for scores in validation_scores]
    return select_operating_point(map(ValidationResult.from_scores, validation_scores), histograms)


def select_operating_point(validations: Iterable[ValidationResult], histograms: Sequence[Histogram]) -> OperatingPoint:
    """Fit the operating point if any site's validation is trusted, and otherwise return the default.

    Args:
        validations: Each site's validation result.
        histograms: Each site's validation logits.
    """
    is_trusted = any(validation.trusted for validation in validations)
    return fit_operating_point(histograms) if is_trusted else OperatingPoint()
