"""The rows of `results.csv`."""

from collections.abc import Collection, Iterable
from dataclasses import astuple, dataclass, fields

from glaucofed_common.core.enums import MEAN, MEAN_OF_EXTERNAL, POOLED, UNDEFINED, Arm
from glaucofed_common.statistics.estimates import Estimate, average_estimates
from glaucofed_common.statistics.performance import Performance
from glaucofed_server.runs.summary import Summary

_EstimateCells = tuple[float | None, float | None, float | None, int]


@dataclass(frozen=True)
class Result:
    """A metric on `n` test images, with its 95% interval unless it is a count. `value` is None if undefined."""

    protocol: str
    arm: Arm
    site: str
    metric: str
    value: float | None
    low: float | None
    high: float | None
    n: int

    def __str__(self) -> str:
        if self.value is None or self.low is None:
            return UNDEFINED if self.value is None else str(self.value)
        return f"{self.value:.3f} ({self.low:.2f}-{self.high:.2f})"

    def to_cells(self) -> tuple[object, ...]:
        """Return the CSV row, in the order of `RESULT_COLUMNS`."""
        return astuple(self) if self.value is not None else (*astuple(self)[:4], UNDEFINED, None, None, self.n)


RESULT_COLUMNS = tuple(field.name for field in fields(Result))


def compute_results(summary: Summary) -> list[Result]:
    """Return every metric of every arm at each site, and averaged (`MEAN`) and pooled (`POOLED`) over the members.

    Test-only sites follow, with `MEAN_OF_EXTERNAL` if there are several.

    Args:
        summary: A finished study.
    """
    protocol, results = str(summary.context.study.protocol), []
    for arm in summary.tested_arms:
        performances = summary.get_performances(arm)
        members, externals = (
            {name: performances[name] for name in names if name in performances}
            for names in (summary.member_sites, summary.external_sites)
        )
        cells_by_site = {name: _get_cells(performance) for name, performance in members.items()}
        if members:
            cells_by_site[MEAN] = _average_cells(members.values())
            pooled_cells = cells_by_site[POOLED] = _get_cells(performances[POOLED])
            pooled_cells["auc_error_bound"] = performances[POOLED].auc_error_bound, None, None, pooled_cells["auc"][-1]
        cells_by_site |= {name: _get_cells(performance) for name, performance in externals.items()}
        if len(externals) > 1:
            cells_by_site[MEAN_OF_EXTERNAL] = _average_cells(externals.values())
        for site, cells in cells_by_site.items():
            results += [Result(protocol, arm, site, metric, *row) for metric, row in cells.items()]
    return results


def group_by_site(results: Iterable[Result], metric: str) -> dict[str, list[Result]]:
    """Return a table of one metric, with a row for each site and a cell for each arm.

    Args:
        results: The results of one study.
        metric: The metric to select, such as "auc".
    """
    rows: dict[str, list[Result]] = {}
    for result in results:
        if result.metric == metric:
            rows.setdefault(result.site, []).append(result)
    # An arm that only the test-only sites tested can come first, and their rows must still follow the members'.
    member_arms = {result.arm for result in rows.get(MEAN, ())}
    first_results = sorted((cells[0] for cells in rows.values()), key=lambda result: result.arm not in member_arms)
    return {result.site: rows[result.site] for result in first_results}


def _get_cells(performance: Performance) -> dict[str, _EstimateCells]:
    image_count = performance.accuracy.n
    cells = {metric: _unpack_estimate(estimate, image_count) for metric, estimate in performance.get_metrics().items()}
    return cells | {
        name: (count, None, None, image_count) for name, count in performance.get_confusion_counts().items()
    }


def _average_cells(performances: Collection[Performance]) -> dict[str, _EstimateCells]:
    image_count = sum(performance.accuracy.n for performance in performances)
    site_metrics = [performance.get_metrics() for performance in performances]
    return {
        metric: _unpack_estimate(average_estimates([metrics[metric] for metrics in site_metrics]), image_count)
        for metric in site_metrics[0]
    }


def _unpack_estimate(estimate: Estimate | None, image_count: int) -> _EstimateCells:
    return (estimate.value, estimate.low, estimate.high, estimate.n) if estimate else (None, None, None, image_count)
