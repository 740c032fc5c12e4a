"""The figures of a report."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from math import ceil

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from glaucofed_common.core.enums import POOLED, Arm
from glaucofed_common.statistics.histograms import Histogram, compute_calibration_curve, compute_histogram_roc
from glaucofed_common.statistics.scores import Floats
from glaucofed_server.analysis.contrasts import Contrast
from glaucofed_server.analysis.results import Result, group_by_site
from glaucofed_server.reporting.conclusions import QUESTIONS
from glaucofed_server.reporting.plotting import (
    ARM_STYLES,
    FIGURE_WIDTH_INCHES,
    add_legend,
    create_panel_grid,
    draw_intervals,
    render_svg,
    shorten_label,
    use_report_style,
)
from glaucofed_server.runs.summary import Summary, TrialRecord

_MIN_IMAGES_PER_CALIBRATION_POINT = 15


def render_figures(summary: Summary, results: Sequence[Result], contrasts: Sequence[Contrast]) -> dict[str, str]:
    """Return the SVG text of each figure that the study has data for, by file stem.

    Args:
        summary: A finished study.
        results: The study's results.
        contrasts: The study's contrasts.
    """
    with use_report_style():
        figures = {
            "forest": plot_forest(group_by_site(results, "auc"), "Test AUC, with 95% interval"),
            "differences": _plot_differences(contrasts, summary.context.study.margin),
            "roc": _plot_curves(summary, compute_histogram_roc, "1 - specificity", "Sensitivity", has_markers=False),
            "calibration": _plot_curves(
                summary, _compute_calibration_points, "Predicted probability", "Share with glaucoma", has_markers=True
            ),
            "matrix": _plot_matrix(summary),
            "learning": _plot_learning_curves(summary),
        }
        return {name: render_svg(figure) for name, figure in figures.items() if figure}


def plot_forest(rows: Mapping[str, Sequence[Result]], x_label: str) -> Figure:
    """Return a forest plot of AUCs.

    Args:
        rows: One result for each arm, by row label. Undefined results are not drawn.
        x_label: The x-axis label.
    """
    result_count = sum(map(len, rows.values()))
    figure = Figure((FIGURE_WIDTH_INCHES, 1 + 0.1 * result_count + 0.13 * len(rows)), layout="constrained")
    panel = figure.add_subplot(xlabel=x_label)
    intervals = {
        label: {
            result.arm: (result.value, result.low or 0, result.high or 0)
            for result in results
            if result.value is not None
        }
        for label, results in rows.items()
    }
    draw_intervals(panel, intervals)
    panel.set_xlim(right=1.005)
    panel.grid(axis="x", color="0.85", linewidth=0.5)
    add_legend(figure, (result.arm for results in rows.values() for result in results))
    return figure


def _plot_differences(contrasts: Sequence[Contrast], margin: float) -> Figure | None:
    pairs = [pair for pair in QUESTIONS if any(contrast.pair == pair for contrast in contrasts)]
    if not pairs:
        return None
    site_count = len({contrast.site for contrast in contrasts})
    row_count, column_count = ceil(len(pairs) / 2), min(2, len(pairs))
    figure = Figure((FIGURE_WIDTH_INCHES, row_count * (0.9 + 0.22 * site_count)), layout="constrained")
    for index, (arm, against) in enumerate(pairs, start=1):
        title = f"{arm} minus {against}"
        panel = figure.add_subplot(row_count, column_count, index, title=title, xlabel="Difference in AUC")
        estimates = {
            contrast.site: contrast.difference.to_estimate()
            for contrast in contrasts
            if contrast.pair == (arm, against)
        }
        draw_intervals(
            panel, {site: {arm: (estimate.value, estimate.low, estimate.high)} for site, estimate in estimates.items()}
        )
        panel.axvspan(-margin, margin, color="0.82", zorder=0.5)
        panel.axvline(0, color="0.3", linewidth=0.8, zorder=0.6)
    return figure


def _compute_calibration_points(histogram: Histogram) -> tuple[Floats, Floats]:
    point_count = min(10, histogram.image_count // _MIN_IMAGES_PER_CALIBRATION_POINT)
    return compute_calibration_curve(histogram, point_count) if point_count > 1 else (np.empty(0), np.empty(0))


def _plot_curves(
    summary: Summary,
    compute_curve: Callable[[Histogram], tuple[Floats, Floats]],
    x_label: str,
    y_label: str,
    *,
    has_markers: bool,
) -> Figure:
    arms = summary.tested_arms
    figure, panels = create_panel_grid([*summary.member_sites, POOLED, *summary.external_sites], x_label, y_label)
    for arm in arms:
        style = ARM_STYLES[arm]
        line_format = style.linestyle + (style.marker if has_markers else "")
        for site, performance in summary.get_performances(arm).items():
            if performance.histogram.has_both_classes and len((points := compute_curve(performance.histogram))[0]):
                panels[site].plot(*points, line_format, color=style.color, linewidth=1.2)
    _label_empty_panels(panels.values())
    for panel in panels.values():
        panel.plot([0, 1], [0, 1], color="0.85", linewidth=0.8, zorder=0)
    add_legend(figure, arms)
    return figure


def _plot_learning_curves(summary: Summary) -> Figure | None:
    network_arms = [arm for arm in summary.context.study.arms if arm not in (Arm.SVM, Arm.FOREST)]
    figure, panels = create_panel_grid(summary.member_sites, "Round", "Validation AUC")
    line_width, drawn_arms = 1.2 if len(summary.records) == 1 else 0.7, set()
    for record in summary.records:
        for site, panel in panels.items():
            for arm in network_arms:
                if _draw_learning_curve(panel, record, arm, site, line_width):
                    drawn_arms.add(arm)
            panel.xaxis.set_major_locator(MaxNLocator(6, integer=True))
    _label_empty_panels(panels.values())
    add_legend(figure, (arm for arm in network_arms if arm in drawn_arms))
    return figure if drawn_arms else None


def _draw_learning_curve(panel: Axes, record: TrialRecord, arm: Arm, site: str, line_width: float) -> bool:
    """Return whether `site` reported any validation AUC for `arm`."""
    if not (training := record.get_training(arm, site)):
        return False
    aucs = {
        metrics.number: auc
        for metrics in training.rounds
        if site in metrics.validation and (auc := metrics.validation[site].auc) is not None
    }
    if not aucs:
        return False
    # Fine-tuning continues from the core model's selected round.
    round_offset = record.core.training.chosen if record.core and arm in (Arm.FINETUNED, Arm.MERGED) else 0
    style = ARM_STYLES[arm]
    panel.plot(
        [round_offset + number for number in aucs],
        list(aucs.values()),
        style.linestyle + style.marker,
        color=style.color,
        linewidth=line_width,
        markevery=[number == training.chosen for number in aucs],
    )
    return True


def _plot_matrix(summary: Summary) -> Figure | None:
    arms, members = list(dict.fromkeys(cell.arm for cell in summary.matrix)), summary.member_sites
    sites = [*members, *summary.external_sites]
    if not arms:
        return None
    column_count = min(2, len(arms)) if len(sites) <= 8 else 1
    row_count = ceil(len(arms) / column_count)
    figure = Figure((FIGURE_WIDTH_INCHES, row_count * (1.5 + 0.36 * len(sites))), layout="constrained")
    for index, arm in enumerate(arms, start=1):
        panel = figure.add_subplot(
            row_count, column_count, index, title=f"{arm} models", xlabel="Tested at", ylabel="Trained at"
        )
        aucs = np.full((len(members), len(sites)), np.nan)
        for cell in summary.matrix:
            if cell.arm == arm and cell.auc:
                row, column = sites.index(cell.trained_at), sites.index(cell.tested_at)
                aucs[row, column] = cell.auc.value
                text_color = "white" if cell.auc.value < 0.78 else "black"
                panel.text(column + 0.5, row + 0.5, f"{cell.auc.value:.2f}", ha="center", va="center", color=text_color)
        panel.pcolormesh(aucs, cmap="cividis", vmin=0.5, vmax=1, edgecolors="white", linewidth=0.5)
        tick_positions, labels = np.arange(len(sites)) + 0.5, list(map(shorten_label, sites))
        panel.set_xticks(tick_positions, labels, rotation=30, ha="right")
        panel.set_yticks(tick_positions[: len(members)], labels[: len(members)])
        panel.invert_yaxis()
    return figure


def _label_empty_panels(panels: Iterable[Axes]) -> None:
    for panel in panels:
        if not panel.lines:
            panel.text(0.5, 0.5, "too few patients", transform=panel.transAxes, ha="center", color="0.4")
