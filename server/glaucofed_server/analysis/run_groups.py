"""Groups of runs that differ only in their seeds, and the mean and standard deviation of each result over a group."""

from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from statistics import fmean, stdev
from typing import Any

from glaucofed_common.core.enums import Arm
from glaucofed_common.core.schema import flatten_nested
from glaucofed_server.analysis.results import Result
from glaucofed_server.runs.summary import Summary

_IGNORED_KEYS = ("seed", "split_seed", "name")


@dataclass(frozen=True, eq=False)
class Run:
    """A finished study in a comparison.

    Attributes:
        name: Its distinct label.
        source: The label of the directory that the user named: the run's own, or that of its sweep.
        directory: The run directory.
        summary: The contents of `summary.json`.
        results: The rows of `results.csv`.
    """

    name: str
    source: str
    directory: Path
    summary: Summary
    results: Sequence[Result]

    @cached_property
    def settings(self) -> dict[str, Any]:
        """The study's settings by dotted key."""
        return flatten_nested(self.summary.context.study.model_dump(mode="json"))

    @property
    def seeds(self) -> tuple[int, int]:
        """The training seed and the split seed."""
        return self.summary.context.study.seed, self.summary.context.study.resolved_split_seed


@dataclass(frozen=True)
class RunGroup:
    """One run, or several with distinct seeds and otherwise equal settings, in order of their seeds."""

    label: str
    runs: Sequence[Run]


@dataclass(frozen=True)
class SeedStatistics:
    """The mean and the sample standard deviation of a result over `count` runs. `std` is None for one run."""

    mean: float
    std: float | None
    count: int


def find_differing_keys(runs: Sequence[Run]) -> list[str]:
    """Return the dotted keys of the settings that are not equal in all runs.

    Args:
        runs: The runs to compare.
    """
    keys = dict.fromkeys(key for run in runs for key in run.settings)
    return [key for key in keys if len({str(run.settings.get(key)) for run in runs}) > 1]


def group_over_seeds(runs: Sequence[Run]) -> list[RunGroup]:
    """Group the runs with equal settings and sites. Where a seed repeats, each source is a group of its own.

    Args:
        runs: Every run of the comparison.
    """
    keys = [key for key in find_differing_keys(runs) if key not in _IGNORED_KEYS]

    def get_identity(run: Run) -> Hashable:
        context = run.summary.context
        return _format_settings(run, keys), frozenset(run.summary.findings), str(context.prior_model)

    groups = []
    for group in _group_runs(runs, get_identity):
        has_repeated_seeds = len({run.seeds for run in group}) < len(group)
        groups += _group_runs(group, lambda run: run.source) if has_repeated_seeds else [group]
    return [_create_group(group, runs, keys) for group in groups]


def group_for_comparison(runs: Sequence[Run]) -> list[RunGroup]:
    """Return `group_over_seeds(runs)`, or a group for each source if all runs differ only in their seeds.

    Args:
        runs: Every run of the comparison.
    """
    if len(groups := group_over_seeds(runs)) > 1:
        return groups
    return [_create_group(group, runs, []) for group in _group_runs(runs, lambda run: run.source)]


def compute_seed_statistics(group: RunGroup) -> dict[tuple[Arm, str, str], SeedStatistics]:
    """Return the statistics of each result, by arm, site and metric, over the runs in which it is defined.

    Args:
        group: The runs to average.
    """
    values_by_key = defaultdict(list)
    for result in (result for run in group.runs for result in run.results):
        if result.value is not None:
            values_by_key[result.arm, result.site, result.metric].append(float(result.value))
    return {
        key: SeedStatistics(fmean(values), stdev(values) if len(values) > 1 else None, len(values))
        for key, values in values_by_key.items()
    }


def _group_runs(runs: Iterable[Run], get_key: Callable[[Run], Hashable]) -> list[list[Run]]:
    groups = defaultdict(list)
    for run in runs:
        groups[get_key(run)].append(run)
    return list(groups.values())


def _format_settings(run: Run, keys: Sequence[str]) -> str:
    return ", ".join(f"{key}={run.settings.get(key)}" for key in keys)


def _create_group(group: Sequence[Run], all_runs: Sequence[Run], keys: Sequence[str]) -> RunGroup:
    sources = list(dict.fromkeys(run.source for run in group))
    label = ", ".join(sources)
    if len(group) == 1:
        label = group[0].name
    elif len(group) < sum(run.source in sources for run in all_runs):
        prefix = f"{label}: " if any(run.source not in sources for run in all_runs) else ""
        label = prefix + _format_settings(group[0], keys)
    return RunGroup(label, sorted(group, key=lambda run: run.seeds))
