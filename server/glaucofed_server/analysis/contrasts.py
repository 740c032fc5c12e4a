"""Paired AUC differences between arms, at each site and on average, corrected for multiple testing."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from enum import StrEnum

from scipy.stats import false_discovery_control

from glaucofed_common.core.enums import MEAN, MEAN_OF_EXTERNAL, MEAN_OF_LARGE, Arm
from glaucofed_common.statistics.comparisons import AucDifference, average_differences
from glaucofed_server.runs.summary import Summary

LARGE_SITE_MIN_PATIENTS = 10
_FALSE_DISCOVERY_RATE = 0.05


class Verdict(StrEnum):
    """The conclusion from a contrast. PERHAPS_* means significant only before the multiple-testing correction."""

    BETTER = "better"
    WORSE = "worse"
    PERHAPS_BETTER = "perhaps better"
    PERHAPS_WORSE = "perhaps worse"
    SAME_MODEL = "same model"
    WITHIN_MARGIN = "equal within the margin"
    UNCLEAR = "too few data to say"


@dataclass(frozen=True)
class Contrast:
    """The AUC of `arm` minus that of `against`.

    Attributes:
        site: A site name, `MEAN`, `MEAN_OF_LARGE` or `MEAN_OF_EXTERNAL`.
        q_value: DeLong's p-value after the Benjamini-Hochberg correction, or None if the difference has no variance.
        margin: The study's non-inferiority margin.
    """

    arm: Arm
    against: Arm
    site: str
    difference: AucDifference
    q_value: float | None
    margin: float

    @property
    def pair(self) -> tuple[Arm, Arm]:
        return self.arm, self.against

    @property
    def is_non_inferior(self) -> bool:
        """Whether a loss of `margin` is rejected by a one-sided test at 2.5%."""
        return self.difference.to_estimate().low > -self.margin

    @property
    def verdict(self) -> Verdict:
        if self.difference.is_same_model:
            return Verdict.SAME_MODEL
        estimate = self.difference.to_estimate()
        excludes_zero = not estimate.low <= 0 <= estimate.high
        if excludes_zero and self.q_value is not None and self.q_value < _FALSE_DISCOVERY_RATE:
            return Verdict.BETTER if estimate.value > 0 else Verdict.WORSE
        if self.is_non_inferior and estimate.high < self.margin:
            return Verdict.WITHIN_MARGIN
        if excludes_zero:
            return Verdict.PERHAPS_BETTER if estimate.value > 0 else Verdict.PERHAPS_WORSE
        return Verdict.UNCLEAR


def find_large_sites(summary: Summary) -> list[str]:
    """Return the names of the members with at least `LARGE_SITE_MIN_PATIENTS` test patients in each class.

    Args:
        summary: A finished study.
    """
    patient_counts = {name: summary.findings[name].first_performance.patients for name in summary.member_sites}
    return [name for name, counts in patient_counts.items() if min(counts) >= LARGE_SITE_MIN_PATIENTS]


def compute_contrasts(summary: Summary) -> list[Contrast]:
    """Return a contrast for each pair of arms at each site, and for its means over groups of sites.

    `MEAN_OF_LARGE` is present if some member is not large, and `MEAN_OF_EXTERNAL` if several sites are test-only.
    All contrasts of the study form one family for the multiple-testing correction.

    Args:
        summary: A finished study.
    """
    differences_by_pair: dict[tuple[Arm, Arm], dict[str, AucDifference]] = defaultdict(dict)
    for name, evaluation in summary.findings.items():
        for paired in evaluation.differences:
            differences_by_pair[paired.arm, paired.against][name] = paired.difference
    large_sites, member_sites, rows = find_large_sites(summary), summary.member_sites, []
    for (arm, against), differences in differences_by_pair.items():
        members = {name: difference for name, difference in differences.items() if name in member_sites}
        externals = {name: difference for name, difference in differences.items() if name not in members}
        means = {MEAN: average_differences(list(members.values()))}
        if len(large_sites) < len(members):
            means[MEAN_OF_LARGE] = average_differences([members[name] for name in large_sites])
        external_means = {MEAN_OF_EXTERNAL: average_differences(list(externals.values()))} if len(externals) > 1 else {}
        site_differences = members | means | externals | external_means
        rows += [(arm, against, site, difference) for site, difference in site_differences.items() if difference]
    return create_contrasts(rows, summary.context.study.margin)


def create_contrasts(rows: Sequence[tuple[Arm, Arm, str, AucDifference]], margin: float) -> list[Contrast]:
    """Return the contrasts of one family for the multiple-testing correction, in the order of `rows`.

    Args:
        rows: The `arm`, `against`, `site` and `difference` of each contrast.
        margin: The study's non-inferiority margin.
    """
    p_values = {index: p_value for index, row in enumerate(rows) if (p_value := row[-1].p_value) is not None}
    q_values = dict(zip(p_values, map(float, false_discovery_control(list(p_values.values()))), strict=True))
    return [Contrast(*row, q_values.get(index), margin) for index, row in enumerate(rows)]
