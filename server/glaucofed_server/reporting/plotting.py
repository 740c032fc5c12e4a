"""The Matplotlib style and the drawing primitives that all figures share."""

import io
import warnings
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from math import ceil
from typing import Literal

import matplotlib
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D

from glaucofed_common.core.enums import Arm

FIGURE_WIDTH_INCHES = 9
_PANEL_COLUMN_COUNT = 3
_MAX_LABEL_LENGTH = 34


@dataclass(frozen=True)
class PlotStyle:
    """The Matplotlib line properties of an arm."""

    color: str
    linestyle: Literal["--", ":", "-", "-."]
    marker: str


# The Okabe-Ito palette is safe for colour blindness. Line styles and markers distinguish the arms in greyscale.
ARM_STYLES = {
    Arm.LOCAL: PlotStyle("#E69F00", "--", "s"),
    Arm.CENTRALIZED: PlotStyle("#000000", ":", "D"),
    Arm.FEDERATED: PlotStyle("#0072B2", "-", "o"),
    Arm.CORE: PlotStyle("#777777", "-", "*"),
    Arm.FINETUNED: PlotStyle("#CC79A7", "-.", "^"),
    Arm.MERGED: PlotStyle("#009E73", "--", "v"),
    Arm.SVM: PlotStyle("#56B4E9", "-.", "P"),
    Arm.FOREST: PlotStyle("#D55E00", ":", "X"),
}


@contextmanager
def use_report_style() -> Iterator[None]:
    """Apply the report's Matplotlib settings. Figures must be both created and rendered within this context."""
    with (
        matplotlib.rc_context(
            {
                "svg.fonttype": "none",
                "svg.hashsalt": "glaucofed",
                "text.parse_math": False,
                "font.size": 9,
                "axes.titlesize": 10,
                "axes.spines.top": False,
                "axes.spines.right": False,
                "lines.markersize": 4.5,
            }
        ),
        warnings.catch_warnings(),
    ):
        # The SVG keeps text as text, so the browser's fonts render the glyphs that Matplotlib's font lacks.
        warnings.filterwarnings("ignore", "Glyph .* missing")
        yield


def shorten_label(label: str) -> str:
    """Return `label`, with an ellipsis in place of its middle if it is too long for an axis.

    Args:
        label: A site name or another axis label.
    """
    if len(label) <= _MAX_LABEL_LENGTH:
        return label
    return f"{label[: _MAX_LABEL_LENGTH // 2 - 1]}…{label[-_MAX_LABEL_LENGTH // 2 :]}"


def create_panel_grid(titles: Sequence[str], x_label: str, y_label: str) -> tuple[Figure, dict[str, Axes]]:
    """Return a figure with a grid of empty panels, and the panels by title.

    Args:
        titles: One distinct title for each panel.
        x_label: The x-axis label of every panel.
        y_label: The y-axis label of every panel.
    """
    row_count = ceil(len(titles) / _PANEL_COLUMN_COUNT)
    figure = Figure((FIGURE_WIDTH_INCHES, 2.7 * row_count + 0.4), layout="constrained")
    return figure, {
        title: figure.add_subplot(
            row_count, _PANEL_COLUMN_COUNT, index, title=shorten_label(title), xlabel=x_label, ylabel=y_label
        )
        for index, title in enumerate(titles, start=1)
    }


def add_legend(figure: Figure, arms: Iterable[Arm]) -> None:
    """Add a legend above the panels.

    Args:
        figure: The figure to change.
        arms: The arms to list, which may repeat. If there are none, no legend is added.
    """
    styles = {arm: ARM_STYLES[arm] for arm in arms}
    handles = [
        Line2D([], [], color=style.color, linestyle=style.linestyle, marker=style.marker, label=arm)
        for arm, style in styles.items()
    ]
    if handles:
        column_count = min(len(handles), 5)
        figure.legend(handles=handles, loc="outside upper center", ncols=column_count, frameon=False, handlelength=3)


def draw_intervals(panel: Axes, rows: Mapping[str, Mapping[Arm, tuple[float, float, float]]]) -> None:
    """Draw the rows of a forest plot.

    Args:
        panel: The axes to draw on.
        rows: By row label and arm, a value and the lower and upper limits of its interval.
    """
    for row_index, intervals in enumerate(rows.values()):
        if row_index % 2:
            panel.axhspan(row_index - 0.5, row_index + 0.5, color="0.95", zorder=0)
        for arm_index, (arm, (value, low, high)) in enumerate(intervals.items()):
            y, style = row_index + 0.8 * ((arm_index + 0.5) / len(intervals) - 0.5), ARM_STYLES[arm]
            panel.plot([low, high], [y, y], color=style.color, linewidth=1.2)
            panel.plot(value, y, style.marker, color=style.color)
    panel.set_yticks(range(len(rows)), map(shorten_label, rows))
    panel.set_ylim(len(rows) - 0.5, -0.5)
    panel.tick_params(axis="y", length=0)


def render_svg(figure: Figure) -> str:
    """Return `figure` as an `<svg>` element for inline use, without a prolog or metadata.

    Args:
        figure: A Matplotlib figure.
    """
    buffer = io.StringIO()
    figure.savefig(buffer, format="svg", metadata={"Date": None, "Creator": None, "Format": None, "Type": None})
    document = buffer.getvalue()
    return document[document.index("<svg") :]
