"""Find the sites whose labels contradict what the models learned from the other sites."""

from collections.abc import Iterator

from glaucofed_common.core.enums import Arm
from glaucofed_common.statistics.diagnostics import is_below_chance, is_validation_below_chance
from glaucofed_server.runs.summary import Summary

_SHARED_ARMS = (Arm.FEDERATED, Arm.CORE, Arm.CENTRALIZED, Arm.SVM, Arm.FOREST)


def find_reversed_sites(summary: Summary) -> dict[str, str]:
    """Return the evidence, by site name, for each site that a shared or remote model ranks below chance.

    Args:
        summary: A finished study.
    """
    return {
        site: evidence for site in summary.site_descriptions if (evidence := next(_find_evidence(summary, site), None))
    }


def _find_evidence(summary: Summary, site: str) -> Iterator[str]:
    performances = summary.findings[site].performance if site in summary.findings else {}
    for arm in _SHARED_ARMS:
        if arm in performances and (auc := performances[arm].auc) and is_below_chance(auc):
            yield f"the {arm} model's test AUC is {auc.value:.3f}, {auc.low:.2f}-{auc.high:.2f}"
    for record in summary.records:
        if record.core and (validation := record.core.validation.get(site)) and is_validation_below_chance(validation):
            yield f"the core model's validation AUC is {validation.auc:.3f}"
    remote_aucs = [
        cell.auc for cell in summary.matrix if cell.arm == Arm.LOCAL and cell.tested_at == site != cell.trained_at
    ]
    if 2 * (below_chance_count := sum(map(is_below_chance, remote_aucs))) > len(remote_aucs):
        yield f"by {below_chance_count} of the {len(remote_aucs)} other hospitals' local models"
