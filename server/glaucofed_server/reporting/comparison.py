"""The HTML comparison of several runs, and a sweep's `results.csv`."""

from collections.abc import Sequence
from dataclasses import astuple
from pathlib import Path

from glaucofed_common.core.enums import MEAN, Arm
from glaucofed_common.core.storage import write_csv
from glaucofed_common.core.templates import render_template
from glaucofed_server.analysis.contrasts import compute_contrasts
from glaucofed_server.analysis.gains import compute_gains
from glaucofed_server.analysis.results import RESULT_COLUMNS, group_by_site
from glaucofed_server.analysis.run_differences import compare_run_groups
from glaucofed_server.analysis.run_groups import (
    Run,
    compute_seed_statistics,
    find_differing_keys,
    group_for_comparison,
    group_over_seeds,
)
from glaucofed_server.reporting.components import generate_component_notes
from glaucofed_server.reporting.conclusions import Conclusion
from glaucofed_server.reporting.figures import plot_forest
from glaucofed_server.reporting.headline import generate_all_conclusions
from glaucofed_server.reporting.plotting import render_svg, use_report_style

_SEED_COLUMNS = ("seed_mean", "seed_sd", "seed_count")


def render_comparison(runs: Sequence[Run]) -> str:
    """Return a comparison of several studies as a self-contained HTML document.

    Args:
        runs: The studies. The first, with any that differ from it only in their seeds, is the baseline.
    """
    aucs = {run.name: group_by_site(run.results, "auc") for run in runs}
    with use_report_style():
        mean_aucs = {name: aucs_by_site[MEAN] for name, aucs_by_site in aucs.items()}
        forest_svg = render_svg(plot_forest(mean_aucs, "Mean test AUC over hospitals"))
    baseline, *groups = group_for_comparison(runs)
    return render_template(
        __package__,
        "templates/comparison.html",
        synthetic=any(run.summary.context.synthetic for run in runs),
        runs=runs,
        arms=[arm for arm in Arm if any(arm in run.summary.tested_arms for run in runs)],
        differing_keys=find_differing_keys(runs),
        comparisons=[compare_run_groups(group, baseline) for group in groups],
        forest_svg=forest_svg,
        aucs=aucs,
        sites=sorted({site for aucs_by_site in aucs.values() for site in aucs_by_site}),
        seed_statistics=[
            (group.label, compute_seed_statistics(group)) for group in group_over_seeds(runs) if len(group.runs) > 1
        ],
        component_notes=list(dict.fromkeys(note for run in runs for note in generate_component_notes(run.summary))),
        conclusions_by_run={run.name: _list_conclusions(run) for run in runs},
    )


def write_sweep_results(path: Path, runs: Sequence[Run]) -> None:
    """Write the results of all runs. With several seeds, each row also has the statistics over its group of seeds.

    Args:
        path: The sweep's `results.csv`.
        runs: The sweep's studies.
    """
    groups = group_over_seeds(runs)
    has_several_seeds = len(groups) < len(runs)
    statistics_by_group = [(group, compute_seed_statistics(group)) for group in groups]
    statistics_by_run = {run: statistics for group, statistics in statistics_by_group for run in group.runs}
    rows = []
    for run in runs:
        for result in run.results:
            statistics = statistics_by_run[run].get((result.arm, result.site, result.metric))
            seed_cells = astuple(statistics) if statistics else (None, None, 0)
            rows.append((*result.to_cells(), *(seed_cells if has_several_seeds else ()), run.name))
    write_csv(path, [*RESULT_COLUMNS, *(_SEED_COLUMNS if has_several_seeds else ()), "run"], rows, private=False)


def _list_conclusions(run: Run) -> list[Conclusion]:
    contrasts = compute_contrasts(run.summary)
    return list(generate_all_conclusions(run.summary, run.results, contrasts, compute_gains(run.summary, contrasts)))
