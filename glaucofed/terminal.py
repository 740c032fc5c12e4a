"""Command output: progress bars on a terminal, and plain lines when the output is redirected."""

from __future__ import annotations

import textwrap
import time
from collections import Counter
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Self

import rich.progress
from rich.console import Console

from glaucofed_common.core.enums import MEAN, OK, POOLED
from glaucofed_common.core.errors import GlaucofedError
from glaucofed_common.core.progress import Progress

if TYPE_CHECKING:
    from glaucofed_server.analysis.results import Result
    from glaucofed_server.reporting.outcome import Outcome, Sweep

_LOG_INTERVAL_SECONDS = 20
_LINE_WIDTH = 110


class TerminalProgress(Progress):
    """Writes notes, progress and results to standard output. Bars are shown only inside a `with` block."""

    def __init__(self) -> None:
        self._console = Console(markup=False, highlight=False, emoji=False, soft_wrap=True)
        self._display = rich.progress.Progress(
            rich.progress.TextColumn("{task.description}", markup=False),
            rich.progress.BarColumn(),
            rich.progress.TextColumn("{task.fields[status]}"),
            console=self._console,
            transient=True,
        )
        self._bar_id = self._display.add_task("", visible=False, status="")
        self._task = ""
        self._start_count = 0
        self._start_time = self._last_log_time = 0.0

    def __enter__(self) -> Self:
        if self._console.is_terminal:
            self._display.start()
        return self

    def __exit__(self, *_: object) -> None:
        if self._console.is_terminal:
            self._display.stop()

    def note(self, text: str) -> None:
        self._console.print(text.encode(errors="backslashreplace").decode())

    def update(self, task: str, done: int, total: int) -> None:
        now = time.monotonic()
        if task != self._task:
            self._task, self._start_count = task, done
            self._start_time = self._last_log_time = now
        elapsed_seconds, status = now - self._start_time, f"{done}/{total}"
        if done == total:
            self._task = ""
            self.note(f"{task}: {status} in {_format_duration(elapsed_seconds)}")
        elif done > self._start_count:
            status += f", {_format_duration(elapsed_seconds * (total - done) / (done - self._start_count))} left"
            if not self._console.is_terminal and now - self._last_log_time >= _LOG_INTERVAL_SECONDS:
                self._last_log_time = now
                self.note(f"{task}: {status}")
        self._display.update(
            self._bar_id, description=task, completed=done, total=total, status=status, visible=done < total
        )

    def show_outcome(self, outcome: Outcome | Sweep) -> None:
        """Print the test AUCs, the conclusions and the paths of the outputs.

        Args:
            outcome: A finished study or sweep.
        """
        from glaucofed_common.core.templates import SYNTHETIC_WARNING
        from glaucofed_server.analysis.results import group_by_site
        from glaucofed_server.reporting.outcome import Sweep

        if isinstance(outcome, Sweep):
            summary = next(iter(outcome.outcomes.values())).summary
            mean_aucs = {name: group_by_site(run.results, "auc")[MEAN] for name, run in outcome.outcomes.items()}
            self._show_auc_table("run", mean_aucs)
            self.note("These are means over hospitals. Choose between settings by the report's validation AUC.")
        else:
            summary = outcome.summary
            self._show_auc_table("hospital", group_by_site(outcome.results, "auc"), summary.fully_withheld_sites)
            self._show_conclusions(outcome)
        self.note(f"\nReport: {outcome.directory / 'report.html'}\nResults: {outcome.directory / 'results.csv'}")
        if summary.context.synthetic:
            self.note(f"\n{SYNTHETIC_WARNING}")

    def show_statuses(self, statuses: Sequence[str], output_path: Path) -> None:
        """Print the number of files with each status.

        Args:
            statuses: The status of each input file.
            output_path: The table that was written.

        Raises:
            GlaucofedError: If no status is "ok".
        """
        counts = ", ".join(f"{file_count} {status}" for status, file_count in Counter(statuses).most_common())
        self.note(f"Wrote {output_path}: {counts}")
        if OK not in statuses:
            raise GlaucofedError(f"No file gave a result. The status column of {output_path} states the reasons.")

    def _show_auc_table(
        self, row_header: str, results_by_row: Mapping[str, Sequence[Result]], withheld_rows: Sequence[str] = ()
    ) -> None:
        arms = list(dict.fromkeys(result.arm for results in results_by_row.values() for result in results))
        rows = [[row_header, "n", *arms]]
        for name, results in results_by_row.items():
            if name in withheld_rows:
                rows.append([name, "", *["withheld"] * len(arms)])
            else:
                cells = {result.arm: str(result) for result in results}
                rows.append([name, str(results[0].n), *(cells.get(arm, "") for arm in arms)])
        self.note(f"\nTest AUC (95% interval)\n{_format_table(rows)}\n")

    def _show_conclusions(self, outcome: Outcome) -> None:
        from glaucofed_server.reporting.conclusions import generate_conclusions
        from glaucofed_server.reporting.headline import describe_worth, generate_gain_notes
        from glaucofed_server.reporting.notes import generate_notes

        summary = outcome.summary
        # The first conclusion repeats the AUC table.
        _, *conclusions = generate_conclusions(summary, outcome.results, outcome.contrasts)
        if not summary.context.evaluated_model:
            conclusions.insert(0, describe_worth(summary, outcome.gains))
        for conclusion in conclusions:
            self.note(textwrap.fill(f"{conclusion.question} {conclusion.text}", _LINE_WIDTH, subsequent_indent="  "))
        if len(summary.records) == 1 and (core := summary.records[0].core):
            aucs = ", ".join(
                f"{name} {result.auc:.3f}" for name, result in core.validation.items() if result.auc is not None
            )
            validation_summary = (
                f"validation AUC of the final score: {aucs}" if aucs else "too few validation patients for an AUC"
            )
            self.note(f"\nCore model: round {core.training.chosen}; {validation_summary}")
        if summary.external_sites:
            self.note(f"- {', '.join(summary.external_sites)}: test-only, and no part of {MEAN} or {POOLED}.")
        if outcome.gains:
            self.note(f"- {' '.join(generate_gain_notes(summary))}")
        for note in generate_notes(summary):
            self.note(f"- {note}")


def _format_table(rows: Sequence[Sequence[str]]) -> str:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return "\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in rows)


def _format_duration(seconds: float) -> str:
    return f"{seconds:.0f} s" if seconds < 100 else f"{seconds / 60:.0f} min"
