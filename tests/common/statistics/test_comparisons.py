from dataclasses import replace

import numpy as np
import pytest
from scipy.special import ndtr

from glaucofed_common.statistics.comparisons import average_differences, compute_auc_difference
from support.scores import SAMPLE_SIZES, compute_coverage, create_independent_scores, sample_binormal_scores


def sample_paired_scores(rng, positive_count, negative_count, images_per_patient, separations):
    """Return the correlated scores of two models, each with the true AUC ndtr(separation / √2)."""
    shared_noise, *model_noises = (
        sample_binormal_scores(rng, positive_count, negative_count, 0, images_per_patient) for _ in range(3)
    )
    return [
        replace(noise, logits=0.8 * shared_noise.logits + 0.6 * noise.logits + separation * noise.is_positive)
        for noise, separation in zip(model_noises, separations, strict=True)
    ]


def compute_concordance(scores):
    """For each positive and negative image: 1 if they are ranked correctly, 0.5 for a tie, and otherwise 0."""
    return (np.sign(scores.logits[scores.is_positive][:, None] - scores.logits[~scores.is_positive]) + 1) / 2


def test_p_value_matches_delong_definition():
    first, second = sample_paired_scores(np.random.default_rng(0), 30, 20, 1, (2, 1.2))
    concordance = np.array([compute_concordance(first), compute_concordance(second)])
    covariance = np.cov(concordance.mean(2)) / 30 + np.cov(concordance.mean(1)) / 20
    variance = np.array([1, -1]) @ covariance @ [1, -1]
    difference = compute_auc_difference(first, second)
    assert difference.value == pytest.approx(concordance[0].mean() - concordance[1].mean())
    assert difference.p_value == pytest.approx(2 * ndtr(-abs(difference.value) / variance**0.5))


def test_clustered_variance_matches_patient_bootstrap():
    rng = np.random.default_rng(1)
    # Shifting the labels by one image gives some patients an image in each class.
    first, second = (
        replace(scores, is_positive=np.roll(scores.is_positive, 1))
        for scores in sample_paired_scores(rng, 40, 40, 3, (1.5, 1))
    )
    resamples = ((3 * rng.integers(80, size=(80, 1)) + np.arange(3)).ravel() for _ in range(1500))
    differences = [
        compute_concordance(first.select_rows(rows)).mean() - compute_concordance(second.select_rows(rows)).mean()
        for rows in resamples
    ]
    assert compute_auc_difference(first, second).variance ** 0.5 == pytest.approx(np.std(differences), rel=0.08)


@pytest.mark.parametrize("sample_size", SAMPLE_SIZES)
@pytest.mark.parametrize("separations", [(1.5, 1.5), (2.8, 2.2)])
def test_difference_interval_coverage(sample_size, separations):
    rng, true_difference = np.random.default_rng(2), np.subtract(*ndtr(np.array(separations) / 2**0.5))
    differences = [compute_auc_difference(*sample_paired_scores(rng, *sample_size, separations)) for _ in range(600)]
    means = [average_differences(differences[start : start + 2]) for start in range(0, 600, 2)]
    for results in (differences, means):
        assert compute_coverage([result.to_estimate() for result in results], true_difference) >= 0.925


def test_zero_variance_keeps_wide_interval_unless_same_model():
    labels = [0, 0, 1, 1, 1]
    scores = create_independent_scores([1, 2, 3, 4, 5], labels)
    difference = compute_auc_difference(scores, create_independent_scores([2, 1, 9, 3, 4], labels))
    assert (difference.value, difference.p_value) == (0, None)
    assert difference.to_estimate().low < -0.3
    assert compute_auc_difference(scores, create_independent_scores([3, 5, 7, 9, 11], labels)).is_same_model
