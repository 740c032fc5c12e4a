"""Values with 95% confidence intervals: proportions, means over patients, and means over sites."""

from collections.abc import Callable, Sequence

import numpy as np
from scipy.stats import t as student_t

from glaucofed_common.core.schema import ImmutableModel
from glaucofed_common.core.state import Mask
from glaucofed_common.statistics.scores import Floats, Indices

Z_95 = 1.959963984540054
"""The standard normal quantile for a two-sided 95% interval."""


class Estimate(ImmutableModel):
    """A value with the bounds of its 95% confidence interval."""

    value: float
    low: float
    high: float
    n: int
    """The number of images."""

    def map_values(self, function: Callable[[float], float]) -> "Estimate":
        """Apply `function`, which must be increasing, to the value and both bounds.

        Args:
            function: A monotonically increasing function.
        """
        return Estimate(value=function(self.value), low=function(self.low), high=function(self.high), n=self.n)


class Proportion(ImmutableModel):
    """A mean of `n` outcomes in [0, 1], whose sum is `hits`."""

    hits: float
    n: int
    effective_n: float
    """The number of independent binary outcomes whose mean would have the same variance."""

    def to_estimate(self) -> Estimate | None:
        """Return the mean with its Wilson interval, or None if there are no outcomes."""
        if not self.n:
            return None
        low, high = compute_wilson_interval(self.hits / self.n, self.effective_n)
        return Estimate(value=self.hits / self.n, low=low, high=high, n=self.n)


def compute_wilson_interval(fraction: float, sample_size: float) -> tuple[float, float]:
    """Return the bounds of the 95% Wilson score interval.

    Args:
        fraction: The observed proportion.
        sample_size: The effective number of independent outcomes.
    """
    shrinkage = Z_95**2 / sample_size
    centre = (fraction + shrinkage / 2) / (1 + shrinkage)
    margin = (shrinkage * fraction * (1 - fraction) + shrinkage**2 / 4) ** 0.5 / (1 + shrinkage)
    return max(0, min(fraction, centre - margin)), min(1, max(fraction, centre + margin))


def compute_proportion(outcomes: Mask | Floats, patient_indices: Indices) -> Proportion:
    """Return the mean outcome, with an effective sample size that accounts for correlation within patients.

    Args:
        outcomes: For each image, a boolean or a value in [0, 1].
        patient_indices: The patient of each image.
    """
    image_count = len(outcomes)
    if not image_count:
        return Proportion(hits=0, n=0, effective_n=0)
    fraction = float(outcomes.mean())
    cluster_sizes = np.unique(patient_indices, return_counts=True)[1]
    # The effective size if all images of a patient had the same outcome.
    min_size = image_count**2 / float(cluster_sizes @ cluster_sizes)
    variance = _compute_variance_of_mean(outcomes.astype(float), patient_indices)
    effective_size = fraction * (1 - fraction) / variance if variance > 1e-15 else min_size
    if 1 < len(cluster_sizes) < image_count:
        # Korn and Graubard's correction for estimating the variance from few patients.
        effective_size *= (Z_95 / float(student_t.ppf(0.975, len(cluster_sizes) - 1))) ** 2
    # Squared errors vary less than binary outcomes, but a small sample can underestimate their variance.
    max_size = image_count if outcomes.dtype == bool else 2 * image_count
    effective_size = float(np.clip(effective_size, min_size, max_size))
    return Proportion(hits=float(outcomes.sum()), n=image_count, effective_n=effective_size)


def estimate_mean(errors: Floats, patient_indices: Indices) -> Estimate | None:
    """Return the mean error with Student's interval over patients, or None for fewer than two patients.

    The variance includes one additional patient with an error of 0.5, so that it is never zero.

    Args:
        errors: For each image, a value in [-1, 1].
        patient_indices: The patient of each image.
    """
    patient_count = len(np.unique(patient_indices))
    if patient_count < 2:
        return None
    value = float(errors.mean())
    variance = _compute_variance_of_mean(errors, patient_indices) + (0.5 / patient_count) ** 2
    margin = float(student_t.ppf(0.975, patient_count - 1)) * variance**0.5
    return Estimate(value=value, low=max(-1, value - margin), high=min(1, value + margin), n=len(errors))


def pool_proportions(proportions: Sequence[Proportion]) -> Proportion:
    """Return the proportion over all images of `proportions`, which come from independent sites.

    Args:
        proportions: One proportion for each site.
    """
    image_count = sum(proportion.n for proportion in proportions)
    inflation = sum(proportion.n**2 / proportion.effective_n for proportion in proportions if proportion.n)
    return Proportion(
        hits=sum(proportion.hits for proportion in proportions),
        n=image_count,
        effective_n=image_count**2 / inflation if image_count else 0,
    )


def average_estimates(estimates: Sequence[Estimate | None], *, weight_by_size: bool = False) -> Estimate | None:
    """Return the mean over sites, or None if no estimate is defined. The two margins are combined separately.

    Args:
        estimates: One independent estimate for each site. None is skipped.
        weight_by_size: Weight each site by its number of images, instead of equally.
    """
    rows = [(estimate.value, estimate.low, estimate.high, estimate.n) for estimate in estimates if estimate]
    if not rows:
        return None
    values, lows, highs, sizes = np.array(rows).T
    weights = sizes / sizes.sum() if weight_by_size else np.full(len(rows), 1 / len(rows))
    lower_margin, upper_margin = (float(np.linalg.norm(weights * (values - bounds))) for bounds in (lows, highs))
    mean = float(weights @ values)
    return Estimate(value=mean, low=mean - lower_margin, high=mean + upper_margin, n=int(sizes.sum()))


def _compute_variance_of_mean(values: Floats, patient_indices: Indices) -> float:
    """Return the cluster-robust variance, which treats only different patients' values as independent."""
    totals = np.bincount(np.unique(patient_indices, return_inverse=True)[1], values - values.mean()) / len(values)
    return float(totals @ totals) * len(totals) / max(len(totals) - 1, 1)
