"""Each site's gain from joining: the AUC of a model of the federation minus that of the site's local model."""

from collections import defaultdict
from collections.abc import Sequence
from enum import StrEnum

from glaucofed_common.core.enums import MEAN, Arm
from glaucofed_common.statistics.comparisons import average_differences
from glaucofed_server.analysis.contrasts import Contrast, create_contrasts
from glaucofed_server.runs.summary import Summary

_JOINT_ARMS = (Arm.FEDERATED, Arm.CORE, Arm.FINETUNED, Arm.MERGED)


class Scope(StrEnum):
    """The test patients on which a gain is measured. The values are those of `tested_at` in `gains.csv`."""

    HOME = "home"
    OTHER_MEMBERS = "other members"
    EXTERNAL = "external"


Gains = dict[tuple[Scope, Arm], dict[str, Contrast]]
"""By scope and arm, the gain of each site and of `MEAN`. A gain that was not measured has no entry."""


def compute_gains(summary: Summary, contrasts: Sequence[Contrast]) -> Gains:
    """Return the gains at home, at the other members and at the test-only sites.

    A gain away from home is the unweighted mean over the tested sites. Those gains are one family for the
    multiple-testing correction.

    Args:
        summary: A finished study.
        contrasts: The study's contrasts, which include the gains at home.
    """
    gains: Gains = defaultdict(dict)
    for contrast in contrasts:
        if contrast.arm in _JOINT_ARMS and contrast.against == Arm.LOCAL and contrast.site in (*summary.findings, MEAN):
            gains[Scope.HOME, contrast.arm][contrast.site] = contrast
    differences, external_sites = defaultdict(list), summary.external_sites
    for remote in summary.remote_differences:
        scope = Scope.EXTERNAL if remote.tested_at in external_sites else Scope.OTHER_MEMBERS
        differences[scope, remote.arm, remote.trained_at].append(remote.difference)
    means = {key: mean for key, values in differences.items() if (mean := average_differences(values))}
    rows = [(arm, Arm.LOCAL, site, mean) for (_, arm, site), mean in means.items()]
    for (scope, arm, site), contrast in zip(means, create_contrasts(rows, summary.context.study.margin), strict=True):
        gains[scope, arm][site] = contrast
    return {(scope, arm): gains[scope, arm] for scope in Scope for arm in _JOINT_ARMS if (scope, arm) in gains}


def select_leading_arms(summary: Summary) -> dict[Scope, Arm]:
    """Return the arm that a site would use in each scope. It depends on the settings, and on no result.

    Args:
        summary: A finished study. Without a local arm and an arm to compare with it, the result is empty.
    """
    study = summary.context.study
    joint_arms = [arm for arm in study.arms if arm in _JOINT_ARMS]
    if not joint_arms or Arm.LOCAL not in study.arms:
        return {}
    arms = {Scope.HOME: Arm.FINETUNED if Arm.FINETUNED in joint_arms else joint_arms[-1]}
    arms[Scope.OTHER_MEMBERS] = joint_arms[0]
    return arms | ({Scope.EXTERNAL: joint_arms[0]} if summary.external_sites else {})
