"""Every statistic that a site reports on its test patients. Each group passes through `DisclosureControl` first."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import combinations
from typing import Self

import numpy as np
from scipy.stats import mannwhitneyu

from glaucofed_common.core.enums import Arm
from glaucofed_common.core.schema import ImmutableModel
from glaucofed_common.core.state import Mask
from glaucofed_common.statistics.calibration import OperatingPoint
from glaucofed_common.statistics.comparisons import AucDifference, compute_auc_difference
from glaucofed_common.statistics.disclosure import DisclosureControl
from glaucofed_common.statistics.performance import Performance
from glaucofed_common.statistics.scores import Floats, Scores


class PairedDifference(ImmutableModel):
    """The AUC of `arm` minus that of `against`."""

    arm: Arm
    against: Arm
    difference: AucDifference


class SubgroupResult(ImmutableModel):
    """Each arm's performance on the images that have `value` in `column`."""

    column: str
    value: str
    against_all_normals: bool
    """The column applies only to glaucoma, as a disease stage does, so the AUC is against all normal images."""
    performance: Mapping[Arm, Performance]


class ErrorAnalysis(ImmutableModel):
    """A Mann-Whitney test of a numeric column between the images that an arm classified correctly and incorrectly."""

    column: str
    arm: Arm
    photographs: tuple[int, int]
    """The numbers of correctly and incorrectly classified images."""
    means: tuple[float, float]
    """The column's mean in each of those two groups."""
    p: float


class ReaderResult(ImmutableModel):
    """The performance of a human reader and of the arms, on the images that the reader graded."""

    number: int
    decides: bool
    """Whether the grades are binary. For grades on a scale, only the AUC is meaningful."""
    performance: Performance
    arms: Mapping[Arm, Performance]
    differences: Mapping[Arm, AucDifference]
    """Each arm's AUC minus the reader's."""


class EvaluationResults(ImmutableModel):
    """One site's test results for all arms."""

    performance: Mapping[Arm, Performance]
    differences: tuple[PairedDifference, ...]
    subgroups: tuple[SubgroupResult, ...]
    right_and_wrong: tuple[ErrorAnalysis, ...]
    readers: tuple[ReaderResult, ...]
    withheld: bool
    """Whether any statistic was withheld because its group has too few patients."""

    @property
    def first_performance(self) -> Performance:
        """One arm's performance. Its numbers of images and patients, and whether it has an AUC, are those of all."""
        return next(iter(self.performance.values()))

    def select_arm(self, leading_arm: Arm) -> Arm:
        """Return `leading_arm`, or the core model's arm at a test-only site that did not test it.

        Args:
            leading_arm: The study's leading arm.
        """
        return next(arm for arm in (leading_arm, Arm.FEDERATED, Arm.CORE, *self.performance) if arm in self.performance)


@dataclass(frozen=True)
class Predictions:
    """One arm's calibrated scores and its decisions."""

    scores: Scores
    decisions: Mask
    threshold: float | None = None
    """The probability from which the decision is glaucoma, if one threshold made all decisions."""

    @classmethod
    def from_scores(cls, operating_point: OperatingPoint, raw_scores: Scores) -> Self:
        """Calibrate and threshold a model's scores.

        Args:
            operating_point: The model's calibration and threshold.
            raw_scores: Its uncalibrated scores.
        """
        calibrated_logits = operating_point.calibrate_logits(raw_scores.logits)
        decisions = operating_point.apply_threshold(calibrated_logits)
        return cls(replace(raw_scores, logits=calibrated_logits), decisions, operating_point.threshold)

    def compute_performance(self, mask: Mask, disclosure_control: DisclosureControl) -> Performance:
        """Return the performance on a subset of the images.

        Args:
            mask: The subset, which `disclosure_control` must already have allowed.
            disclosure_control: Determines the bins of the histogram.
        """
        return Performance.from_scores(self.scores.select_rows(mask), self.decisions[mask], disclosure_control)


@dataclass(frozen=True)
class CategoricalColumn:
    """A label sheet column that divides the images into subgroups."""

    masks: Mapping[str, Mask]
    """The images that have each value."""
    is_positive_only: bool
    """Whether only glaucoma images have a value, as with the stages "early" and "advanced"."""


def evaluate_predictions(
    predictions: Mapping[Arm, Predictions],
    *,
    categorical_columns: Mapping[str, CategoricalColumn],
    numeric_columns: Mapping[str, Floats],
    reader_grades: Sequence[Floats],
    min_group_size: int,
) -> EvaluationResults:
    """Compute a site's test results. All arrays have one row for each test image, in the same order.

    Args:
        predictions: The predictions of at least one arm.
        categorical_columns: The columns that define subgroups, by name.
        numeric_columns: The columns for the error analysis, by name, with NaN for an empty cell.
        reader_grades: The grades of each human reader, with NaN for an ungraded image.
        min_group_size: The minimum number of patients in a reported group.
    """
    evaluator = _Evaluator(predictions, DisclosureControl(min_group_size))
    test_mask = evaluator.get_test_mask()
    return EvaluationResults(
        performance={
            arm: arm_predictions.compute_performance(test_mask, evaluator.disclosure_control)
            for arm, arm_predictions in predictions.items()
        },
        differences=tuple(evaluator.compare_arms(test_mask)),
        subgroups=tuple(evaluator.evaluate_subgroups(categorical_columns)),
        right_and_wrong=tuple(evaluator.analyse_errors(numeric_columns)),
        readers=tuple(evaluator.evaluate_readers(reader_grades)),
        # Read last, after every group has been checked.
        withheld=evaluator.disclosure_control.has_withheld,
    )


class _Evaluator:
    def __init__(self, predictions: Mapping[Arm, Predictions], disclosure_control: DisclosureControl) -> None:
        self.disclosure_control = disclosure_control
        self._predictions = predictions
        # Only the labels and patients are read, and those are equal in all arms.
        self._samples = next(iter(predictions.values())).scores

    def get_test_mask(self) -> Mask:
        """Select all images if each class has enough patients, and otherwise none."""
        return np.full(len(self._samples), self.disclosure_control.allows_each_class(self._samples))

    def compare_arms(self, mask: Mask) -> Iterator[PairedDifference]:
        scores = self._select_scores(mask)
        for baseline_arm, arm in combinations(scores, 2):
            if difference := compute_auc_difference(scores[arm], scores[baseline_arm]):
                yield PairedDifference(arm=arm, against=baseline_arm, difference=difference)

    def evaluate_subgroups(self, columns: Mapping[str, CategoricalColumn]) -> Iterator[SubgroupResult]:
        is_negative = ~self._samples.is_positive
        negatives = self._samples.select_rows(is_negative)
        for name, column in columns.items():
            for value, mask in self.disclosure_control.filter_subgroups(self._samples, column.masks).items():
                includes_negatives = column.is_positive_only and self.disclosure_control.allows_group(negatives)
                yield SubgroupResult(
                    column=name,
                    value=value,
                    against_all_normals=column.is_positive_only,
                    performance=self._evaluate_subset(mask | is_negative if includes_negatives else mask),
                )

    def analyse_errors(self, columns: Mapping[str, Floats]) -> Iterator[ErrorAnalysis]:
        for name, values in columns.items():
            has_value = np.isfinite(values)
            for arm, predictions in self._predictions.items():
                is_correct = predictions.decisions == predictions.scores.is_positive
                masks = has_value & is_correct, has_value & ~is_correct
                is_allowed = all(
                    mask.any() and self.disclosure_control.allows_group(self._samples.select_rows(mask))
                    for mask in masks
                )
                if is_allowed and np.ptp(values[has_value]):
                    correct_values, incorrect_values = (values[mask] for mask in masks)
                    yield ErrorAnalysis(
                        column=name,
                        arm=arm,
                        photographs=(len(correct_values), len(incorrect_values)),
                        means=(float(correct_values.mean()), float(incorrect_values.mean())),
                        p=float(mannwhitneyu(correct_values, incorrect_values).pvalue),
                    )

    def evaluate_readers(self, reader_grades: Sequence[Floats]) -> Iterator[ReaderResult]:
        for number, grades in enumerate(reader_grades, start=1):
            is_graded = np.isfinite(grades)
            if not self.disclosure_control.filter_subgroups(self._samples, {"graded": is_graded}):
                continue
            reader = Predictions(replace(self._samples, logits=grades), grades == 1)
            differences = {
                arm: compute_auc_difference(scores, reader.scores.select_rows(is_graded))
                for arm, scores in self._select_scores(is_graded).items()
            }
            yield ReaderResult(
                number=number,
                decides=set(grades[is_graded]) <= {0, 1},
                performance=reader.compute_performance(is_graded, self.disclosure_control).without_histogram(),
                arms=self._evaluate_subset(is_graded),
                differences={arm: difference for arm, difference in differences.items() if difference},
            )

    def _select_scores(self, mask: Mask) -> dict[Arm, Scores]:
        return {arm: predictions.scores.select_rows(mask) for arm, predictions in self._predictions.items()}

    def _evaluate_subset(self, mask: Mask) -> dict[Arm, Performance]:
        return {
            arm: predictions.compute_performance(mask, self.disclosure_control).without_histogram()
            for arm, predictions in self._predictions.items()
        }
