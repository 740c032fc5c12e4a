"""Paired differences in AUC between two sets of scores on the same images."""

from collections.abc import Sequence
from statistics import fmean

import numpy as np
from scipy.special import ndtr

from glaucofed_common.core.schema import ImmutableModel
from glaucofed_common.statistics.auc import compute_delong_components, compute_delong_variance
from glaucofed_common.statistics.estimates import Z_95, Estimate
from glaucofed_common.statistics.scores import Scores

# Two models that both rank a small sample perfectly have zero observed variance, but may differ on a new patient.
# The variance floor therefore assumes one patient in each class whose DeLong components differ by this amount.
_ASSUMED_COMPONENT_DIFFERENCE = 0.35


class AucDifference(ImmutableModel):
    """One model's AUC minus another's."""

    value: float
    variance: float
    """DeLong's variance, in Obuchowski's form if patients have several images."""
    least_variance: float
    """The variance floor for the interval. It is 0 only if both sets of scores come from the same weights."""
    n: int
    """The number of images."""

    @property
    def is_same_model(self) -> bool:
        return self.least_variance == 0

    @property
    def p_value(self) -> float | None:
        """The two-sided p-value, or None if the variance is zero."""
        return float(2 * ndtr(-abs(self.value) / self.variance**0.5)) if self.variance > 1e-15 else None

    def to_estimate(self) -> Estimate:
        """Return the difference with its 95% interval, clipped to [-1, 1]."""
        margin = Z_95 * max(self.variance, self.least_variance) ** 0.5
        return Estimate(value=self.value, low=max(-1, self.value - margin), high=min(1, self.value + margin), n=self.n)


def compute_auc_difference(scores: Scores, baseline_scores: Scores) -> AucDifference | None:
    """Return the paired difference in AUC, or None if a class is missing.

    Args:
        scores: The scores of one model.
        baseline_scores: The scores whose AUC is subtracted, on the same images in the same order.
    """
    return compute_mean_auc_difference([scores], [baseline_scores])


def compute_mean_auc_difference(models: Sequence[Scores], baselines: Sequence[Scores]) -> AucDifference | None:
    """Return the mean AUC of `models` minus that of `baselines`, or None if any of them lacks a class.

    The variance is over patients, so it includes the covariance of all scores of one patient.

    Args:
        models: The scores of each model. A patient must have the same index in all of them and in `baselines`.
        baselines: The scores whose mean AUC is subtracted.
    """
    if not all(scores.has_both_classes for scores in (*models, *baselines)):
        return None
    value, components = 0.0, []
    for sign, group in ((1, models), (-1, baselines)):
        aucs, group_components = zip(*map(compute_delong_components, group), strict=True)
        value += sign * fmean(aucs)
        components.append(sign * np.concatenate(group_components) / len(group))
    is_same_model = len(models) == len(baselines) and all(map(_is_recalibration, models, baselines))
    return AucDifference(
        value=value,
        variance=compute_delong_variance(np.concatenate(components), Scores.concatenate([*models, *baselines])),
        least_variance=0 if is_same_model else fmean(map(_compute_min_variance, models)),
        n=len(models[0]),
    )


def average_differences(differences: Sequence[AucDifference]) -> AucDifference | None:
    """Return the unweighted mean of `differences`, which come from independent sites, or None if there are none.

    Args:
        differences: One AUC difference for each site.
    """
    if not differences:
        return None
    count = len(differences)
    variance_floors = [max(difference.variance, difference.least_variance) for difference in differences]
    return AucDifference(
        value=sum(difference.value for difference in differences) / count,
        variance=sum(difference.variance for difference in differences) / count**2,
        least_variance=sum(variance_floors) / count**2,
        n=sum(difference.n for difference in differences),
    )


def _compute_min_variance(scores: Scores) -> float:
    return sum((_ASSUMED_COMPONENT_DIFFERENCE / count) ** 2 for count in scores.count_patients_by_class())


def _is_recalibration(scores: Scores, baseline_scores: Scores) -> bool:
    """Return whether the logits are affine functions of each other, as those of the same weights are."""
    if len(scores) != len(baseline_scores):
        return False
    has_variation = len(np.unique(scores.logits)) > 2 and np.ptp(baseline_scores.logits) > 0
    return bool(has_variation and np.corrcoef(scores.logits, baseline_scores.logits)[0, 1] > 1 - 1e-12)
