import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.special import ndtr
from sklearn.metrics import roc_auc_score

from glaucofed_common.statistics.auc import compute_delong_components, compute_delong_variance, estimate_auc
from glaucofed_common.statistics.estimates import average_estimates
from support.scores import compute_coverage, create_independent_scores, sample_binormal_scores


@given(st.lists(st.tuples(st.integers(-3, 3), st.booleans()), max_size=30))
def test_auc_matches_sklearn(pairs):
    logits, labels = [pair[0] for pair in pairs], [pair[1] for pair in pairs]
    estimate = estimate_auc(create_independent_scores(logits, labels))
    if len(set(labels)) < 2:
        assert estimate is None
    else:
        assert estimate.value == pytest.approx(roc_auc_score(labels, logits))
        assert 0 <= estimate.low <= estimate.value <= estimate.high <= 1


def test_perfect_auc_on_five_images_has_wide_interval():
    estimate = estimate_auc(create_independent_scores([1, 2, 3, 4, 5], [0, 0, 1, 1, 1]))
    assert (estimate.value, estimate.high) == (1, 1)
    assert estimate.low < 0.6


@pytest.mark.parametrize(
    ("positive_count", "negative_count", "separation", "images_per_patient"),
    [(60, 50, 1.5, 1), (30, 15, 2, 3), (6, 4, 2, 1)],
)
def test_auc_interval_coverage(positive_count, negative_count, separation, images_per_patient):
    rng, true_auc = np.random.default_rng(0), ndtr(separation / 2**0.5)
    estimates = [
        estimate_auc(sample_binormal_scores(rng, positive_count, negative_count, separation, images_per_patient))
        for _ in range(600)
    ]
    assert compute_coverage(estimates, true_auc) >= 0.935
    means = [average_estimates(estimates[start : start + 3]) for start in range(0, 600, 3)]
    assert compute_coverage(means, true_auc) >= 0.92


def test_variance_matches_hanley_mcneil_example():
    """Radiology 143:29, 1982: 109 CT images rated 1 to 5, with an area of 0.893 and a standard error of 0.032."""
    ratings = np.repeat([1, 2, 3, 4, 5] * 2, [33, 6, 6, 11, 2, 3, 2, 2, 11, 33])
    scores = create_independent_scores(ratings, [False] * 58 + [True] * 51)
    value, components = compute_delong_components(scores)
    assert value == pytest.approx(0.893, abs=0.0005)
    assert compute_delong_variance(components, scores) ** 0.5 == pytest.approx(0.032, abs=0.0015)
