"""The conversion of a model's logit into a probability and a decision."""

from collections.abc import Sequence
from typing import Literal

import numpy as np
from pydantic import Field
from scipy.optimize import minimize
from scipy.special import expit

from glaucofed_common.core.schema import ImmutableModel
from glaucofed_common.core.state import Mask
from glaucofed_common.statistics.histograms import Histogram, compute_quadrature_points, merge_histograms
from glaucofed_common.statistics.scores import Floats


class Calibration(ImmutableModel):
    """The probability is sigmoid(slope · logit + intercept)."""

    slope: float = Field(1.0, gt=0)
    intercept: float = 0.0


class OperatingPoint(ImmutableModel):
    """A calibration and a threshold. The defaults apply without validation data, and match class-balanced batches."""

    calibration: Calibration = Calibration()
    threshold: float = Field(0.5, gt=0, lt=1)
    """A probability of this or more means glaucoma."""
    source: Literal["validation", "core", "default"] = "default"

    @property
    def is_calibrated(self) -> bool:
        """False for the default slope, also where a fine-tuned model inherited it and fitted only the intercept."""
        return self.source == "validation" or self.calibration.slope != Calibration().slope

    @property
    def is_default(self) -> bool:
        """Whether neither the calibration nor the threshold was fitted."""
        return self.source != "validation" and self.calibration == Calibration()

    def calibrate_logits(self, logits: Floats) -> Floats:
        """Apply the calibration to the model's raw `logits`. The sigmoid of the result is the probability.

        Args:
            logits: One uncalibrated logit for each image.
        """
        return self.calibration.slope * logits + self.calibration.intercept

    def apply_threshold(self, calibrated_logits: Floats) -> Mask:
        """Return the decisions for `calibrated_logits`: True for glaucoma.

        Args:
            calibrated_logits: A result of `calibrate_logits`.
        """
        return expit(calibrated_logits) >= self.threshold


def fit_operating_point(histograms: Sequence[Histogram]) -> OperatingPoint:
    """Fit Platt scaling, and set the threshold to the validation prevalence.

    For a calibrated score, that threshold maximizes sensitivity plus specificity. It has a lower variance than the
    best point of an empirical ROC curve from a small sample.

    Args:
        histograms: Each site's validation logits. If none has both classes, the result is the default operating point.
    """
    histogram = merge_histograms(histograms)
    if not histogram.has_both_classes:
        return OperatingPoint()
    logits, weights, is_positive = compute_quadrature_points(histogram)
    positive_count, negative_count = weights[is_positive].sum(), weights[~is_positive].sum()
    targets = np.where(is_positive, (positive_count + 1) / (positive_count + 2), 1 / (negative_count + 2))

    def compute_cross_entropy(coefficients: Floats) -> float:
        calibrated_logits = coefficients[0] * logits + coefficients[1]
        return float(np.average(np.logaddexp(0, calibrated_logits) - targets * calibrated_logits, weights=weights))

    # A positive slope preserves the ranking, even if the validation AUC is below 0.5.
    bounds = [(0.01, None), (None, None)]
    slope, intercept = minimize(compute_cross_entropy, np.array([1.0, 0.0]), bounds=bounds, tol=1e-12).x
    return OperatingPoint(
        calibration=Calibration(slope=slope, intercept=intercept),
        threshold=positive_count / (positive_count + negative_count),
        source="validation",
    )
