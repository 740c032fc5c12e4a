"""One model's performance on one site's test images, or pooled over several sites."""

from collections.abc import Sequence
from typing import Self

from scipy.special import expit

from glaucofed_common.core.schema import ImmutableModel
from glaucofed_common.core.state import Mask
from glaucofed_common.statistics.auc import compute_auc_interval, estimate_auc
from glaucofed_common.statistics.disclosure import DisclosureControl
from glaucofed_common.statistics.estimates import (
    Estimate,
    Proportion,
    average_estimates,
    compute_proportion,
    estimate_mean,
    pool_proportions,
)
from glaucofed_common.statistics.histograms import (
    Histogram,
    compute_auc_bounds,
    compute_histogram_auc,
    compute_histogram_roc,
    merge_histograms,
)
from glaucofed_common.statistics.roc import compute_roc_curve, estimate_sensitivity_at_95
from glaucofed_common.statistics.scores import Scores

_PROPORTION_FIELDS = ("sensitivity", "specificity", "precision", "accuracy", "overlap", "brier")


class Performance(ImmutableModel):
    """The metrics of one model, in a form that can be pooled over sites. An undefined estimate is None."""

    auc: Estimate | None
    sensitivity_at_95: Estimate | None
    """The sensitivity at a specificity of 95%."""
    calibration_error: Estimate | None
    """The mean probability minus the prevalence."""
    sensitivity: Proportion
    specificity: Proportion
    precision: Proportion
    accuracy: Proportion
    overlap: Proportion
    """The Jaccard index TP / (TP + FP + FN), of which F1 is an increasing function."""
    brier: Proportion
    patients: tuple[int, int]
    """The numbers of positive and negative patients."""
    histogram: Histogram

    @classmethod
    def from_scores(cls, scores: Scores, decisions: Mask, disclosure_control: DisclosureControl) -> Self:
        """Compute the metrics at a site.

        Args:
            scores: Calibrated scores.
            decisions: The predicted class of each image: True for glaucoma.
            disclosure_control: Determines the bins of the histogram.
        """
        is_positive, patient_counts = scores.is_positive, scores.count_patients_by_class()
        is_correct = decisions == is_positive
        errors = expit(scores.logits) - is_positive

        def compute_accuracy(mask: Mask) -> Proportion:
            return compute_proportion(is_correct[mask], scores.patient_indices[mask])

        sensitivity_at_95 = None
        if scores.has_both_classes:
            sensitivity_at_95 = estimate_sensitivity_at_95(compute_roc_curve(scores), patient_counts, len(scores))
        return cls(
            auc=estimate_auc(scores),
            sensitivity_at_95=sensitivity_at_95,
            calibration_error=estimate_mean(errors, scores.patient_indices),
            sensitivity=compute_accuracy(is_positive),
            specificity=compute_accuracy(~is_positive),
            precision=compute_accuracy(decisions),
            accuracy=compute_proportion(is_correct, scores.patient_indices),
            overlap=compute_accuracy(is_positive | decisions),
            brier=compute_proportion(errors**2, scores.patient_indices),
            patients=patient_counts,
            histogram=disclosure_control.create_histogram(scores),
        )

    @classmethod
    def pool_sites(cls, performances: Sequence[Self]) -> Self:
        """Compute the metrics over the images of all sites.

        The AUC and `sensitivity_at_95` come from the histograms. Those do not identify the images of one patient, so
        the intervals use the patient counts as sample sizes.

        Args:
            performances: The same arm's performance at each site.
        """
        histogram = merge_histograms([site.histogram for site in performances])
        auc = sensitivity_at_95 = None
        if histogram.has_both_classes:
            patient_counts = _sum_patient_counts([site for site in performances if site.histogram.has_both_classes])
            value, positive_variance, negative_variance = compute_histogram_auc(histogram)
            variance = positive_variance / patient_counts[0] + negative_variance / patient_counts[1]
            auc = compute_auc_interval(value, variance, patient_counts, histogram.image_count)
            curve = compute_histogram_roc(histogram)
            sensitivity_at_95 = estimate_sensitivity_at_95(curve, patient_counts, histogram.image_count)
        return cls(
            auc=auc,
            sensitivity_at_95=sensitivity_at_95,
            calibration_error=average_estimates([site.calibration_error for site in performances], weight_by_size=True),
            patients=_sum_patient_counts(performances),
            histogram=histogram,
            **{name: pool_proportions([getattr(site, name) for site in performances]) for name in _PROPORTION_FIELDS},
        )

    @property
    def auc_error_bound(self) -> float | None:
        """The maximum absolute error of an AUC that was computed from the histogram."""
        if not (self.auc and self.histogram.has_both_classes):
            return None
        return max(abs(bound - self.auc.value) for bound in compute_auc_bounds(self.histogram))

    def without_histogram(self) -> Self:
        """Return a copy for a subgroup. Subtracting the histograms of overlapping groups could reveal single scores."""
        return self.model_copy(update={"histogram": Histogram(glaucoma=(), normal=())})

    def get_metrics(self) -> dict[str, Estimate | None]:
        """Return each metric by its name in `results.csv`."""
        jaccard_index = self.overlap.to_estimate()
        return {
            "auc": self.auc,
            "sensitivity": self.sensitivity.to_estimate(),
            "specificity": self.specificity.to_estimate(),
            "accuracy": self.accuracy.to_estimate(),
            "precision": self.precision.to_estimate(),
            "f1": jaccard_index and jaccard_index.map_values(lambda value: 2 * value / (1 + value)),
            "sensitivity_at_95_specificity": self.sensitivity_at_95,
            "brier": self.brier.to_estimate(),
            "calibration_error": self.calibration_error,
        }

    def get_confusion_counts(self) -> dict[str, int]:
        """Return the four cells of the confusion matrix, in images."""
        true_positives, true_negatives = round(self.sensitivity.hits), round(self.specificity.hits)
        return {
            "true_positives": true_positives,
            "false_negatives": self.sensitivity.n - true_positives,
            "false_positives": self.specificity.n - true_negatives,
            "true_negatives": true_negatives,
        }


def _sum_patient_counts(performances: Sequence[Performance]) -> tuple[int, int]:
    return sum(site.patients[0] for site in performances), sum(site.patients[1] for site in performances)
