import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.special import expit
from sklearn.calibration import calibration_curve
from sklearn.metrics import roc_auc_score

from glaucofed_common.statistics.disclosure import DisclosureControl
from glaucofed_common.statistics.histograms import (
    compute_auc_bounds,
    compute_calibration_curve,
    compute_histogram_auc,
    compute_histogram_roc,
    merge_histograms,
)
from support.scores import create_independent_scores, sample_binormal_scores


@given(st.integers(0, 60), st.integers(0, 60), st.integers(1, 3), st.integers(1, 12))
def test_each_bin_has_min_group_size(positive_count, negative_count, images_per_patient, min_group_size):
    rng = np.random.default_rng(positive_count)
    scores = sample_binormal_scores(rng, positive_count, negative_count, images_per_patient=images_per_patient)
    histogram = DisclosureControl(min_group_size).create_histogram(scores)
    for bins, mask, patient_count in (
        (histogram.glaucoma, scores.is_positive, positive_count),
        (histogram.normal, ~scores.is_positive, negative_count),
    ):
        counts = [histogram_bin.count for histogram_bin in bins]
        assert sum(counts) == (patient_count * images_per_patient if patient_count >= min_group_size else 0)
        sorted_patients = scores.patient_indices[mask][np.argsort(scores.logits[mask])]
        assert all(len(set(group)) >= min_group_size for group in np.split(sorted_patients, np.cumsum(counts))[:-1])


@pytest.mark.parametrize(("min_group_size", "tolerance"), [(1, 0.0005), (10, 0.005)])
def test_merged_histograms_give_pooled_auc_and_roc(min_group_size, tolerance):
    rng = np.random.default_rng(1)
    site_scores = [
        sample_binormal_scores(rng, *arguments) for arguments in ((90, 60, 2), (40, 120, 1), (30, 30, 3), (900, 2000))
    ]
    expected_auc = roc_auc_score(
        np.concatenate([scores.is_positive for scores in site_scores]),
        np.concatenate([scores.logits for scores in site_scores]),
    )
    histogram = merge_histograms([DisclosureControl(min_group_size).create_histogram(scores) for scores in site_scores])
    false_positive_rates, true_positive_rates = compute_histogram_roc(histogram)
    min_auc, max_auc = compute_auc_bounds(histogram)
    assert compute_histogram_auc(histogram)[0] == pytest.approx(expected_auc, abs=tolerance)
    assert min_auc <= expected_auc <= max_auc
    assert np.trapezoid(true_positive_rates, false_positive_rates) == pytest.approx(expected_auc, abs=tolerance)


@given(st.lists(st.tuples(st.floats(-4, 4, width=16), st.booleans()), min_size=8, max_size=60), st.integers(1, 6))
def test_auc_bounds_contain_exact_auc(pairs, min_group_size):
    scores = create_independent_scores(*zip(*pairs, strict=True))
    histogram = DisclosureControl(min_group_size).create_histogram(scores)
    assert histogram.has_both_classes == (min(scores.count_patients_by_class()) >= min_group_size)
    if histogram.has_both_classes:
        min_auc, max_auc = compute_auc_bounds(histogram)
        assert min_auc - 1e-9 <= roc_auc_score(scores.is_positive, scores.logits) <= max_auc + 1e-9


def test_calibration_curve_matches_sklearn():
    scores = sample_binormal_scores(np.random.default_rng(4), 300, 200)
    observed, predicted = calibration_curve(scores.is_positive, expit(scores.logits), n_bins=5, strategy="quantile")
    actual = compute_calibration_curve(DisclosureControl(1).create_histogram(scores), 5)
    assert np.concatenate(actual) == pytest.approx(np.concatenate([predicted, observed]), abs=0.02)
