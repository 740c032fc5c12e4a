"""The area under the ROC curve, with an interval that is valid for small samples and several images per patient."""

import numpy as np
from scipy.optimize import brentq
from scipy.stats import rankdata

from glaucofed_common.statistics.estimates import Z_95, Estimate
from glaucofed_common.statistics.scores import Floats, Scores


def estimate_auc(scores: Scores) -> Estimate | None:
    """Return the AUC of `scores` with its 95% interval, or None if a class is missing.

    Args:
        scores: A model's outputs, with the label and patient of each image.
    """
    if not scores.has_both_classes:
        return None
    value, components = compute_delong_components(scores)
    variance = compute_delong_variance(components, scores)
    return compute_auc_interval(value, variance, scores.count_patients_by_class(), len(scores))


def compute_delong_components(scores: Scores) -> tuple[float, Floats]:
    """Return the AUC, and each image's centred DeLong component divided by the size of its class.

    Args:
        scores: Scores that include both classes.
    """
    is_positive, ranks = scores.is_positive, rankdata(scores.logits)
    positive_count, negative_count = int(is_positive.sum()), int((~is_positive).sum())
    components = np.empty(len(scores))
    components[is_positive] = (ranks[is_positive] - rankdata(scores.logits[is_positive])) / negative_count
    components[~is_positive] = 1 - (ranks[~is_positive] - rankdata(scores.logits[~is_positive])) / positive_count
    value = float(components[is_positive].mean())
    return value, (components - value) / np.where(is_positive, positive_count, negative_count)


def compute_delong_variance(components: Floats, scores: Scores) -> float:
    """Return Obuchowski's variance for images clustered by patient. With one image per patient, it is DeLong's.

    Args:
        components: The array from `compute_delong_components`, or the difference of two such arrays.
        scores: The labels and patients of the same images.
    """
    patient_indices = np.unique(scores.patient_indices, return_inverse=True)[1]
    positive_sums, negative_sums = (
        np.bincount(patient_indices, components * mask) for mask in (scores.is_positive, ~scores.is_positive)
    )
    positive_correction, negative_correction, overall_correction = (
        count / max(count - 1, 1) for count in (*scores.count_patients_by_class(), len(positive_sums))
    )
    variance = (
        positive_correction * positive_sums @ positive_sums
        + negative_correction * negative_sums @ negative_sums
        + 2 * overall_correction * positive_sums @ negative_sums
    )
    return max(0.0, float(variance))


def compute_auc_interval(value: float, variance: float, patient_counts: tuple[int, int], image_count: int) -> Estimate:
    """Return Newcombe's score interval on the patient counts, widened if `variance` exceeds the expected variance.

    Unlike value ± z·se, the interval stays within [0, 1], and has a nonzero width when the classes separate perfectly.

    Args:
        value: The observed AUC.
        variance: Its observed variance.
        patient_counts: The numbers of positive and negative patients.
        image_count: The number of images, which is only recorded in the result.
    """
    expected_variance = _compute_expected_variance(value, *patient_counts)
    inflation = max(1.0, variance / expected_variance) if expected_variance > 1e-15 else 1.0

    def compute_residual(true_auc: float) -> float:
        standard_error = (inflation * _compute_expected_variance(true_auc, *patient_counts)) ** 0.5
        return float(abs(true_auc - value) - Z_95 * standard_error)

    low = brentq(compute_residual, 0, value - 1e-9) if value > 1e-9 else 0.0
    high = brentq(compute_residual, value + 1e-9, 1) if value < 1 - 1e-9 else 1.0
    return Estimate(value=value, low=low, high=high, n=image_count)


def _compute_expected_variance(auc: float, positive_count: int, negative_count: int) -> float:
    """Return Hanley and McNeil's variance, made symmetric in the two classes by using the mean class size."""
    mean_class_size = (positive_count + negative_count) / 2
    shape_factor = 1 + (mean_class_size - 1) * ((1 - auc) / (2 - auc) + auc / (1 + auc))
    return auc * (1 - auc) * shape_factor / (positive_count * negative_count)
