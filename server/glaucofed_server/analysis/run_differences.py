"""Paired differences in AUC between two runs, or two groups of seeds, at the sites where their test patients match."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from enum import Enum, auto
from math import hypot

import numpy as np
from scipy.stats import sem
from scipy.stats import t as student_t

from glaucofed_common.core.enums import MEAN, MEAN_OF_EXTERNAL, Arm
from glaucofed_common.statistics.comparisons import AucDifference, average_differences, compute_mean_auc_difference
from glaucofed_common.statistics.estimates import Estimate
from glaucofed_common.statistics.scores import Floats
from glaucofed_server.analysis.run_groups import Run, RunGroup
from glaucofed_server.runs.predictions import SitePredictions, TestSet, load_site_predictions

ArmPair = tuple[Arm, Arm]
"""An arm of the compared group, and an arm of the baseline group."""


class Pairing(Enum):
    """Whether two groups can be compared at a site."""

    SAME_PATIENTS = auto()
    DIFFERENT_PATIENTS = auto()
    NO_SCORES = auto()


@dataclass(frozen=True)
class RunDifference:
    """The mean AUC of a group of runs minus that of the baseline group.

    Attributes:
        over_patients: The difference, with an interval for these trained models on new patients.
        over_seeds: The same, with an interval that adds the variation between seeds. None unless both groups have
            several seeds.
    """

    over_patients: Estimate
    over_seeds: Estimate | None


@dataclass(frozen=True)
class RunComparison:
    """The differences between `group` and `baseline`.

    Attributes:
        group: The runs to compare.
        baseline: The runs whose AUC is subtracted.
        arm_pairs: Each arm that both groups have, or else their leading arms.
        pairings: The status of every site of either group.
        differences: By paired site or mean, and by arm pair. An undefined or withheld AUC gives no entry.
    """

    group: RunGroup
    baseline: RunGroup
    arm_pairs: Sequence[ArmPair]
    pairings: Mapping[str, Pairing]
    differences: Mapping[str, Mapping[ArmPair, RunDifference]]

    def get_sites(self, pairing_name: str) -> list[str]:
        """Return the names of the sites with one status.

        Args:
            pairing_name: The name of a member of `Pairing`.
        """
        return [site for site, pairing in self.pairings.items() if pairing == Pairing[pairing_name]]


def compare_run_groups(group: RunGroup, baseline: RunGroup) -> RunComparison:
    """Compute the paired differences at each site, and their means over the paired members and test-only sites.

    A site is paired if both groups have the same test sets in the same proportions: one for all their seeds, or one
    for each split seed.

    Args:
        group: The runs to compare.
        baseline: The runs whose AUC is subtracted.
    """
    runs = [*group.runs, *baseline.runs]
    study, baseline_study = runs[0].summary.context.study, runs[-1].summary.context.study
    arm_pairs = [(arm, arm) for arm in study.arms if arm in baseline_study.arms]
    arm_pairs = arm_pairs or [(study.leading_arm, baseline_study.leading_arm)]
    pairings, site_differences = {}, {}
    for site in sorted({site for run in runs for site in run.summary.findings}):
        pairings[site], site_differences[site] = _compare_at_site(group, baseline, site, arm_pairs)
    paired_sites = [site for site, pairing in pairings.items() if pairing == Pairing.SAME_PATIENTS]
    external_sites = [site for site in paired_sites if site in runs[0].summary.external_sites]
    member_sites = [site for site in paired_sites if site not in external_sites]
    rows = {site: [site] for site in member_sites} | ({MEAN: member_sites} if member_sites else {})
    rows |= {site: [site] for site in external_sites}
    rows |= {MEAN_OF_EXTERNAL: external_sites} if len(external_sites) > 1 else {}
    differences: dict[str, dict[ArmPair, RunDifference]] = {label: {} for label in rows}
    for label, sites in rows.items():
        for pair in arm_pairs:
            defined = {site: site_differences[site][pair] for site in sites if pair in site_differences[site]}
            if mean := average_differences(list(defined.values())):
                seed_margin = _compute_seed_margin(group, baseline, pair, list(defined))
                differences[label][pair] = _create_difference(mean.to_estimate(), seed_margin)
    return RunComparison(group, baseline, arm_pairs, pairings, differences)


def _compare_at_site(
    group: RunGroup, baseline: RunGroup, site: str, arm_pairs: Sequence[ArmPair]
) -> tuple[Pairing, dict[ArmPair, AucDifference]]:
    runs = [*group.runs, *baseline.runs]
    if any(site not in run.summary.findings for run in runs):
        return Pairing.DIFFERENT_PATIENTS, {}
    tables = {run: table for run in runs if (table := load_site_predictions(run.directory, site))}
    if len(tables) < len(runs):
        return Pairing.NO_SCORES, {}
    by_digest = all(table.has_digests for table in tables.values())
    if _count_test_sets(group, tables, by_digest=by_digest) != _count_test_sets(baseline, tables, by_digest=by_digest):
        return Pairing.DIFFERENT_PATIENTS, {}
    differences = {}
    for pair in arm_pairs:
        sides = list(zip((group, baseline), pair, strict=True))
        # A summary has no AUC where the site withheld it, and then the difference is withheld too.
        if all(_get_auc(run, arm, site) is not None for side, arm in sides for run in side.runs):
            patient_indices: dict[str, int] = {}
            models, baselines = (
                [tables[run].create_scores(arm, patient_indices, by_digest=by_digest) for run in side.runs]
                for side, arm in sides
            )
            if difference := compute_mean_auc_difference(models, baselines):
                differences[pair] = difference
    return Pairing.SAME_PATIENTS, differences


def _count_test_sets(
    group: RunGroup, tables: Mapping[Run, SitePredictions], *, by_digest: bool
) -> dict[TestSet, float]:
    """Return the fraction of the group's runs that have each test set."""
    counts = Counter(tables[run].get_test_set(by_digest=by_digest) for run in group.runs)
    return {test_set: count / len(group.runs) for test_set, count in counts.items()}


def _get_auc(run: Run, arm: Arm, site: str) -> float | None:
    performance = run.summary.findings[site].performance.get(arm)
    return performance.auc.value if performance and performance.auc else None


def _compute_seed_margin(group: RunGroup, baseline: RunGroup, pair: ArmPair, sites: Sequence[str]) -> float | None:
    """Return the half-width of Student's 95% interval over seeds, paired if both groups have the same seeds."""
    if min(len(group.runs), len(baseline.runs)) < 2:
        return None
    aucs, baseline_aucs = (
        np.array([[_get_auc(run, arm, site) for site in sites] for run in side.runs], dtype=float).mean(axis=1)
        for side, arm in zip((group, baseline), pair, strict=True)
    )
    if [run.seeds for run in group.runs] == [run.seeds for run in baseline.runs]:
        return _compute_student_margin(aucs - baseline_aucs)
    return hypot(_compute_student_margin(aucs), _compute_student_margin(baseline_aucs))


def _compute_student_margin(values: Floats) -> float:
    return float(student_t.ppf(0.975, len(values) - 1) * sem(values))


def _create_difference(estimate: Estimate, seed_margin: float | None) -> RunDifference:
    if seed_margin is None:
        return RunDifference(estimate, None)
    low = max(-1, estimate.value - hypot(estimate.value - estimate.low, seed_margin))
    high = min(1, estimate.value + hypot(estimate.high - estimate.value, seed_margin))
    return RunDifference(estimate, estimate.model_copy(update={"low": low, "high": high}))
