"""Histograms of logits, and the statistics that the server computes from them."""

from collections.abc import Sequence

import numpy as np
from scipy.special import expit, ndtr

from glaucofed_common.core.schema import ImmutableModel
from glaucofed_common.core.state import Mask
from glaucofed_common.statistics.scores import Floats

MAX_BIN_COUNT = 600


class Bin(ImmutableModel):
    """A summary of consecutive logits of one class."""

    count: int
    mean: float
    spread: float
    """The standard deviation."""


class Histogram(ImmutableModel):
    """The bins of each class. A class with too few patients to disclose has no bins."""

    glaucoma: tuple[Bin, ...]
    normal: tuple[Bin, ...]

    @property
    def has_both_classes(self) -> bool:
        return bool(self.glaucoma and self.normal)

    @property
    def image_count(self) -> int:
        return sum(histogram_bin.count for histogram_bin in self.glaucoma + self.normal)


def merge_histograms(histograms: Sequence[Histogram]) -> Histogram:
    """Return the pooled histogram of several sites.

    Args:
        histograms: Each site's histogram. Those that lack a class are skipped, because they would confound the site
            with the diagnosis.
    """
    complete_histograms = [histogram for histogram in histograms if histogram.has_both_classes]
    return Histogram(
        glaucoma=_limit_bin_count([entry for histogram in complete_histograms for entry in histogram.glaucoma]),
        normal=_limit_bin_count([entry for histogram in complete_histograms for entry in histogram.normal]),
    )


def _limit_bin_count(bins: Sequence[Bin]) -> tuple[Bin, ...]:
    """Merge adjacent bins down to `MAX_BIN_COUNT`, because the functions below are quadratic in the bin count."""
    if len(bins) <= MAX_BIN_COUNT:
        return tuple(bins)
    sorted_bins = sorted(bins, key=lambda histogram_bin: histogram_bin.mean)
    merged_bins = []
    for counts, means, stds in np.array_split(np.array(unpack_bins(sorted_bins)), MAX_BIN_COUNT, 1):
        mean = np.average(means, weights=counts)
        variance = np.average(stds**2 + (means - mean) ** 2, weights=counts)
        merged_bins.append(Bin(count=int(counts.sum()), mean=float(mean), spread=float(variance**0.5)))
    return tuple(merged_bins)


def unpack_bins(bins: Sequence[Bin]) -> tuple[Floats, Floats, Floats]:
    """Return the counts, means and standard deviations of `bins`, which must not be empty.

    Args:
        bins: Bins of a `Histogram`.
    """
    counts, means, stds = np.array([(entry.count, entry.mean, entry.spread) for entry in bins], dtype=float).T
    return counts, means, stds


def compute_histogram_roc(histogram: Histogram) -> tuple[Floats, Floats]:
    """Return the false and true positive rates, assuming that the logits in each bin are normally distributed.

    Args:
        histogram: A histogram with both classes.
    """
    _, means, stds = unpack_bins(histogram.glaucoma + histogram.normal)
    bin_thresholds = means[:, None] + np.outer(stds + 1e-6, [-3, -1.5, -0.5, 0.5, 1.5, 3])
    thresholds = np.concatenate([[np.inf], np.unique(bin_thresholds)[::-1], [-np.inf]])

    def compute_positive_rates(bins: Sequence[Bin]) -> Floats:
        counts, means, stds = unpack_bins(bins)
        return np.asarray(ndtr((means - thresholds[:, None]) / (stds + 1e-9)) @ counts / counts.sum())

    return compute_positive_rates(histogram.normal), compute_positive_rates(histogram.glaucoma)


def compute_histogram_auc(histogram: Histogram) -> tuple[float, float, float]:
    """Return the AUC, and the variances of the DeLong components of the positive and of the negative images.

    Args:
        histogram: A histogram with both classes.
    """
    positive_counts, positive_means, positive_stds = unpack_bins(histogram.glaucoma)
    negative_counts, negative_means, negative_stds = unpack_bins(histogram.normal)
    # For each pair of bins, the probability that the positive image has the higher logit.
    concordance = ndtr(
        (positive_means[:, None] - negative_means) / (np.hypot(positive_stds[:, None], negative_stds) + 1e-9)
    )
    positive_weights = positive_counts / positive_counts.sum()
    negative_weights = negative_counts / negative_counts.sum()
    value = float(np.clip(positive_weights @ concordance @ negative_weights, 0, 1))
    positive_variance = float(positive_weights @ (concordance @ negative_weights - value) ** 2)
    negative_variance = float(negative_weights @ (positive_weights @ concordance - value) ** 2)
    return value, positive_variance, negative_variance


def compute_auc_bounds(histogram: Histogram) -> tuple[float, float]:
    """Return a lower and an upper bound on the AUC of any logits that have these bins.

    Args:
        histogram: A histogram with both classes.
    """
    positive_counts, positive_means, positive_stds = unpack_bins(histogram.glaucoma)
    negative_counts, negative_means, negative_stds = unpack_bins(histogram.normal)
    mean_difference = positive_means[:, None] - negative_means
    variance = positive_stds[:, None] ** 2 + negative_stds**2
    # Samuelson's inequality bounds the distance of a logit from the mean of its bin.
    max_offset = (positive_stds * np.sqrt(positive_counts - 1))[:, None] + negative_stds * np.sqrt(negative_counts - 1)
    # Cantelli's inequality bounds the fraction of pairs that are ordered opposite to the means of their bins.
    cantelli_bound = (variance + 1e-30) / (variance + mean_difference**2 + 1e-30)
    max_reversed_fraction = np.where(np.abs(mean_difference) > max_offset + 1e-9, 0, cantelli_bound)
    min_concordance = np.where(mean_difference > 0, 1 - max_reversed_fraction, 0)
    max_concordance = np.where(mean_difference < 0, max_reversed_fraction, 1)
    pair_count = positive_counts.sum() * negative_counts.sum()
    return (
        float(positive_counts @ min_concordance @ negative_counts / pair_count),
        float(positive_counts @ max_concordance @ negative_counts / pair_count),
    )


def compute_quadrature_points(histogram: Histogram) -> tuple[Floats, Floats, Mask]:
    """Represent each bin of `histogram` by three Gauss-Hermite points.

    Args:
        histogram: The binned logits of both classes.

    Returns:
        For each point: its logit, its weight in images, and whether it is positive.
    """
    counts, means, stds = unpack_bins(histogram.glaucoma + histogram.normal)
    logits = means[:, None] + np.outer(stds, [-(3**0.5), 0, 3**0.5])
    weights = np.outer(counts, [1 / 6, 2 / 3, 1 / 6])
    return logits.ravel(), weights.ravel(), np.arange(logits.size) < 3 * len(histogram.glaucoma)


def compute_calibration_curve(histogram: Histogram, group_count: int) -> tuple[Floats, Floats]:
    """Return the mean predicted probability and the observed fraction of positives in each group.

    Args:
        histogram: A histogram of calibrated logits.
        group_count: The number of equally sized groups, in order of probability.
    """
    logits, weights, is_positive = compute_quadrature_points(histogram)
    order = np.argsort(logits)
    cumulative_weights = np.concatenate([[0], np.cumsum(weights[order])])
    edges = np.linspace(0, cumulative_weights[-1], group_count + 1)

    def compute_group_means(values: Floats | Mask) -> Floats:
        totals = np.concatenate([[0], np.cumsum((weights * values)[order])])
        return np.asarray(np.diff(np.interp(edges, cumulative_weights, totals)) / np.diff(edges))

    return compute_group_means(expit(logits)), compute_group_means(is_positive)
