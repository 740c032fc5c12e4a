import numpy as np
import pytest
from scipy.special import expit
from sklearn.calibration import _sigmoid_calibration

from glaucofed_common.statistics.calibration import Calibration, OperatingPoint, fit_operating_point
from glaucofed_common.statistics.disclosure import DisclosureControl
from support.scores import sample_binormal_scores


@pytest.mark.parametrize(("min_group_size", "tolerance"), [(1, 0.001), (10, 0.02)])
def test_calibration_matches_platt_scaling(min_group_size, tolerance):
    scores = sample_binormal_scores(np.random.default_rng(2), 150, 50)
    point = fit_operating_point([DisclosureControl(min_group_size).create_histogram(scores)])
    slope, intercept = _sigmoid_calibration(scores.logits, scores.is_positive)
    expected_probabilities = expit(-slope * scores.logits - intercept)
    assert expit(point.calibrate_logits(scores.logits)) == pytest.approx(expected_probabilities, abs=tolerance)
    # Normal densities of equal variance cross halfway between their means, at 0.75.
    assert point.apply_threshold(point.calibrate_logits(np.array([0.55, 0.95]))).tolist() == [False, True]


def test_calibration_preserves_ranking():
    scores = sample_binormal_scores(np.random.default_rng(3), 40, 40, separation=-2)
    assert fit_operating_point([DisclosureControl(1).create_histogram(scores)]).calibration.slope > 0


@pytest.mark.parametrize(("slope", "expected"), [(1, False), (0.7, True)])
def test_fitted_intercept_is_no_calibration(slope, expected):
    point = OperatingPoint(calibration=Calibration(slope=slope, intercept=-1), source="core")
    assert (point.is_calibrated, point.is_default) == (expected, False)
