from dataclasses import replace

import numpy as np
import pytest
from scipy.special import expit, ndtr, ndtri
from sklearn import metrics

from glaucofed_common.statistics.disclosure import DisclosureControl
from glaucofed_common.statistics.performance import Performance
from support.scores import SAMPLE_SIZES, compute_coverage, sample_binormal_scores


def test_metrics_match_sklearn():
    scores = sample_binormal_scores(np.random.default_rng(3), 70, 90)
    labels, decisions, probabilities = scores.is_positive, scores.logits > 0.5, expit(scores.logits)
    performance = Performance.from_scores(scores, decisions, DisclosureControl(1))
    false_positive_rates, true_positive_rates, _ = metrics.roc_curve(labels, scores.logits)
    assert {name: estimate.value for name, estimate in performance.get_metrics().items()} == pytest.approx(
        {
            "auc": metrics.roc_auc_score(labels, scores.logits),
            "sensitivity": metrics.recall_score(labels, decisions),
            "specificity": metrics.recall_score(~labels, ~decisions),
            "accuracy": metrics.accuracy_score(labels, decisions),
            "precision": metrics.precision_score(labels, decisions),
            "f1": metrics.f1_score(labels, decisions),
            "sensitivity_at_95_specificity": true_positive_rates[false_positive_rates <= 0.05].max(),
            "brier": metrics.brier_score_loss(labels, probabilities),
            "calibration_error": probabilities.mean() - labels.mean(),
        }
    )
    expected_counts = metrics.confusion_matrix(~labels, ~decisions).ravel().tolist()
    assert list(performance.get_confusion_counts().values()) == expected_counts


@pytest.mark.parametrize(("positive_count", "negative_count", "images_per_patient"), [(200, 200, 1), *SAMPLE_SIZES])
def test_metric_interval_coverage(positive_count, negative_count, images_per_patient):
    def compute_metrics(scores):
        calibrated = replace(scores, logits=2 * (scores.logits - 1))
        # The large group size skips the histogram, which is slow and not under test.
        return Performance.from_scores(calibrated, calibrated.logits > 0, DisclosureControl(10**6)).get_metrics()

    rng, scale = np.random.default_rng(4), 200_000 // (positive_count + negative_count)
    population = compute_metrics(sample_binormal_scores(rng, scale * positive_count, scale * negative_count, 2))
    assert population["sensitivity_at_95_specificity"].value == pytest.approx(ndtr(2 - ndtri(0.95)), abs=0.01)
    samples = [
        compute_metrics(sample_binormal_scores(rng, positive_count, negative_count, 2, images_per_patient))
        for _ in range(300)
    ]
    coverage = {
        name: compute_coverage([sample[name] for sample in samples], estimate.value)
        for name, estimate in population.items()
    }
    assert min(coverage.values()) >= 0.92, coverage
