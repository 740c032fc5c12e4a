"""Choose an operating point from patient-level scores, and project its workload to a prevalence."""

import math
from dataclasses import dataclass

import numpy as np
from scipy.special import expit, logit

from glaucofed_common.core.state import Mask
from glaucofed_common.models.card import CalibrationTarget
from glaucofed_common.statistics.calibration import Calibration, OperatingPoint, fit_operating_point
from glaucofed_common.statistics.disclosure import DisclosureControl
from glaucofed_common.statistics.estimates import Estimate, compute_wilson_interval
from glaucofed_common.statistics.scores import Floats, Scores

POPULATION_SIZE = 1000
# In logits. It exceeds the rounding differences between devices, so that a patient stays on one side of the threshold.
_MAX_THRESHOLD_MARGIN = 0.01
_MAX_CALIBRATED_LOGIT = 30


@dataclass(frozen=True)
class Workload:
    """The expected numbers among `POPULATION_SIZE` patients with gradable images."""

    referrals: Estimate
    false_referrals: Estimate
    missed_cases: Estimate


def count_allowed_errors(patient_count: int, target_value: float) -> int:
    """Return how many patients of a class may be misclassified, or -1 if the class is too small for the target.

    With k of n patients beyond the threshold, a new patient is beyond it with a probability of (k + 1) / (n + 1). So
    allowing k / n = 1 - `target_value` would miss the target on average.

    Args:
        patient_count: The number of patients in the class.
        target_value: The fraction of new patients of the class that must be classified correctly.
    """
    return math.floor((1 - target_value) * (patient_count + 1) + 1e-9) - 1


def fit_target_operating_point(scores: Scores, target: CalibrationTarget) -> OperatingPoint:
    """Fit Platt scaling, shift it to `target.prevalence`, and set the threshold that meets `target`.

    Args:
        scores: One uncalibrated score for each patient, of both classes.
        target: The sensitivity or specificity to reach.
    """
    fitted = fit_operating_point([DisclosureControl(1).create_histogram(scores)]).calibration
    prior_shift = float(logit(target.prevalence) - logit(scores.is_positive.mean()))
    calibration = Calibration(slope=fitted.slope, intercept=fitted.intercept + prior_shift)
    if target.metric == "sensitivity":
        boundary = _find_lower_boundary(scores.logits, scores.is_positive, target.value)
    else:
        boundary = -_find_lower_boundary(-scores.logits, ~scores.is_positive, target.value)
    calibrated_boundary = calibration.slope * boundary + calibration.intercept
    threshold = expit(np.clip(calibrated_boundary, -_MAX_CALIBRATED_LOGIT, _MAX_CALIBRATED_LOGIT))
    return OperatingPoint(calibration=calibration, threshold=float(threshold), source="validation")


def estimate_fraction(outcomes: Mask) -> Estimate | None:
    """Return the fraction of true values with its Wilson interval, or None if `outcomes` is empty.

    Args:
        outcomes: One value for each patient.
    """
    if not len(outcomes):
        return None
    low, high = compute_wilson_interval(float(outcomes.mean()), len(outcomes))
    return Estimate(value=float(outcomes.mean()), low=low, high=high, n=len(outcomes))


def project_workload(sensitivity: Estimate, specificity: Estimate, prevalence: float) -> Workload:
    """Scale both estimates to a population. The margins of their sum are combined in quadrature.

    Args:
        sensitivity: The fraction of the patients with glaucoma who are referred.
        specificity: The fraction of the other patients who are not.
        prevalence: The fraction of the population with glaucoma. It is treated as exact.
    """

    def count_errors(accuracy: Estimate, patient_count: float) -> Estimate:
        value, low, high = (patient_count * (1 - x) for x in (accuracy.value, accuracy.high, accuracy.low))
        return Estimate(value=value, low=low, high=high, n=accuracy.n)

    case_count = POPULATION_SIZE * prevalence
    missed, false_referrals = (
        count_errors(sensitivity, case_count),
        count_errors(specificity, POPULATION_SIZE - case_count),
    )
    value = case_count - missed.value + false_referrals.value
    referrals = Estimate(
        value=value,
        low=value - math.hypot(missed.high - missed.value, false_referrals.value - false_referrals.low),
        high=value + math.hypot(missed.value - missed.low, false_referrals.high - false_referrals.value),
        n=sensitivity.n + specificity.n,
    )
    return Workload(referrals, false_referrals, missed)


def _find_lower_boundary(logits: Floats, is_target_class: Mask, target_value: float) -> float:
    """Return a logit just below the lowest one of the class that must be classified correctly."""
    class_logits = np.sort(logits[is_target_class])
    min_logit = class_logits[max(0, count_allowed_errors(len(class_logits), target_value))]
    next_logit = logits[logits < min_logit].max(initial=min_logit - 2 * _MAX_THRESHOLD_MARGIN)
    return float(min_logit + next_logit) / 2
