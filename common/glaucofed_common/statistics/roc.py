"""The empirical ROC curve, and the sensitivity at a fixed specificity."""

import numpy as np
from scipy.stats import binom
from sklearn.metrics import roc_curve

from glaucofed_common.statistics.estimates import Estimate, compute_wilson_interval
from glaucofed_common.statistics.scores import Floats, Scores

_FALSE_POSITIVE_RATE = 0.05
_MIN_NEGATIVE_PATIENTS = 20


def compute_roc_curve(scores: Scores) -> tuple[Floats, Floats]:
    """Return the false and true positive rates at every threshold. `scores` must include both classes.

    Args:
        scores: A model's outputs, with the label and patient of each image.
    """
    false_positive_rates, true_positive_rates, _ = roc_curve(scores.is_positive, scores.logits, drop_intermediate=False)
    return false_positive_rates, true_positive_rates


def estimate_sensitivity_at_95(
    curve: tuple[Floats, Floats], patient_counts: tuple[int, int], image_count: int
) -> Estimate:
    """Return the sensitivity at a specificity of 95%.

    The interval combines the uncertainty of the sensitivity at a fixed threshold with that of the threshold itself.
    Fewer than 20 negative patients cannot establish a specificity of 95%, so the lower bound is then 0.

    Args:
        curve: The false and true positive rates.
        patient_counts: The numbers of positive and negative patients.
        image_count: The number of images, which is only recorded in the result.
    """
    false_positive_rates, true_positive_rates = curve
    positive_count, negative_count = patient_counts

    def get_sensitivity(false_positive_rate: float) -> float:
        return float(min(1, true_positive_rates[false_positive_rates <= false_positive_rate + 1e-9].max()))

    value = get_sensitivity(_FALSE_POSITIVE_RATE)
    wilson_low, wilson_high = compute_wilson_interval(value, positive_count)
    min_false_positives, max_false_positives = binom.interval(0.95, negative_count, _FALSE_POSITIVE_RATE)
    min_sensitivity = get_sensitivity(max(min_false_positives - 1, 0) / negative_count)
    max_sensitivity = get_sensitivity(max_false_positives / negative_count)
    lower_margin = np.hypot(value - wilson_low, value - min_sensitivity)
    upper_margin = np.hypot(wilson_high - value, max_sensitivity - value)
    if min_false_positives == 0:
        # The true threshold may exceed every negative score, where the curve has no information.
        lower_margin += value * (1 - _FALSE_POSITIVE_RATE) ** negative_count
    low = max(0.0, value - lower_margin) if negative_count >= _MIN_NEGATIVE_PATIENTS else 0.0
    return Estimate(value=value, low=low, high=min(1.0, value + upper_margin), n=image_count)
