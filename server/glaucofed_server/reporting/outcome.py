"""Finished studies and sweeps, and the writing of their tables, figures and reports."""

import os
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Self

from glaucofed_common.core.errors import GlaucofedError
from glaucofed_common.core.output_guards import check_overwrite
from glaucofed_common.core.storage import write_atomically, write_csv, write_with_checksum
from glaucofed_server.analysis.contrasts import Contrast, compute_contrasts
from glaucofed_server.analysis.gains import Gains, compute_gains
from glaucofed_server.analysis.results import RESULT_COLUMNS, Result, compute_results
from glaucofed_server.analysis.run_groups import Run
from glaucofed_server.reporting.comparison import render_comparison, write_sweep_results
from glaucofed_server.reporting.figures import render_figures
from glaucofed_server.reporting.pages import render_report
from glaucofed_server.reporting.tables import write_tables
from glaucofed_server.runs.run_directory import RunDirectory
from glaucofed_server.runs.summary import Summary

# Every report and comparison contains both markers. A site report contains only the second.
_REPORT_MARKERS = (b'<section class="answer"', b"Made by glaucofed")


@dataclass(frozen=True)
class Outcome:
    """A finished study.

    Attributes:
        directory: The run directory.
        summary: The contents of `summary.json`.
        results: The rows of `results.csv`.
        contrasts: The rows of `comparisons.csv`.
    """

    directory: Path
    summary: Summary
    results: list[Result]
    contrasts: list[Contrast]

    @classmethod
    def from_directory(cls, directory: Path) -> Self:
        """Load a study's summary, and compute its results and contrasts.

        Args:
            directory: The run directory.

        Raises:
            GlaucofedError: If `directory` has no `summary.json`.
        """
        run_directory = RunDirectory(directory)
        if not run_directory.summary_path.exists():
            if run_directory.manifest_path.exists():
                raise GlaucofedError(f"{directory} is not finished. Run its command again.")
            raise GlaucofedError(f"{directory} is not a run directory. Give the --out directory of a finished study.")
        summary = Summary.load_json(run_directory.summary_path)
        return cls(directory, summary, compute_results(summary), compute_contrasts(summary))

    @property
    def gains(self) -> Gains:
        """The rows of `gains.csv`."""
        return compute_gains(self.summary, self.contrasts)

    def write_outputs(self) -> Self:
        """Write the tables, the figures and the report into the run directory."""
        run_directory = RunDirectory(self.directory)
        figures = render_figures(self.summary, self.results, self.contrasts)
        rows = (result.to_cells() for result in self.results)
        write_csv(run_directory.results_path, RESULT_COLUMNS, rows, private=False)
        write_tables(self.directory, self.summary, self.contrasts, self.gains)
        for name, svg in figures.items():
            write_atomically(self.directory / "figures" / f"{name}.svg", svg, private=False)
        html = render_report(self.summary, self.results, self.contrasts, figures)
        write_with_checksum(run_directory.report_path, html, private=False)
        return self


@dataclass(frozen=True)
class Sweep:
    """The finished studies of settings that list several values.

    Attributes:
        directory: The sweep's directory.
        outcomes: The studies, by the name of their subdirectory.
    """

    directory: Path
    outcomes: Mapping[str, Outcome]

    def write_outputs(self) -> Self:
        """Write the combined `results.csv` and a comparison of the studies into the sweep's directory."""
        sweep_directory = RunDirectory(self.directory)
        runs = [_create_run(name, self.directory.resolve().name, outcome) for name, outcome in self.outcomes.items()]
        write_sweep_results(sweep_directory.results_path, runs)
        write_with_checksum(sweep_directory.report_path, render_comparison(runs), private=False)
        return self


def render_summary(summary: Summary) -> str:
    """Return a study's report as a self-contained HTML document, in which all text of the summary is escaped.

    Args:
        summary: A finished study.
    """
    results, contrasts = compute_results(summary), compute_contrasts(summary)
    return render_report(summary, results, contrasts, render_figures(summary, results, contrasts))


def rebuild_report(directories: Sequence[Path], output_path: Path | None) -> Path:
    """Write the report of one run, or a comparison of several, from their summaries.

    Paired differences between runs also need the predictions in their site directories.

    Args:
        directories: Run directories. A sweep's directory is expanded to its runs.
        output_path: The only file to write. If None, a single directory gets all its outputs rewritten, and several
            are compared in `comparison.html` in the working directory.

    Returns:
        The path of the HTML file.

    Raises:
        GlaucofedError: If a run is not finished, if `output_path` is not named like an HTML file, or if the file to
            write outside the run directory exists and is not an unedited report.
    """
    if output_path:
        _check_report_path(output_path)
    sources: dict[Path, Path] = {}
    outcomes: dict[Path, Outcome] = {}
    for directory in directories:
        for path in RunDirectory(directory).list_run_paths():
            sources[path.resolve()], outcomes[path.resolve()] = directory.resolve(), Outcome.from_directory(path)
    if len(outcomes) == 1:
        (outcome,) = outcomes.values()
        if not output_path:
            return RunDirectory(outcome.write_outputs().directory).report_path
        write_with_checksum(output_path, render_summary(outcome.summary), private=False)
        return output_path
    names, source_names = _create_labels(outcomes), _create_labels(sources.values())
    if len(directories) == 1 and not output_path:
        sweep = Sweep(directories[0], {names[path]: outcome for path, outcome in outcomes.items()})
        return RunDirectory(sweep.write_outputs().directory).report_path
    output_path = output_path or Path("comparison.html")
    _check_report_path(output_path)
    runs = [_create_run(names[path], source_names[sources[path]], outcome) for path, outcome in outcomes.items()]
    write_with_checksum(output_path, render_comparison(runs), private=False)
    return output_path


def _create_run(name: str, source: str, outcome: Outcome) -> Run:
    return Run(name, source, outcome.directory, outcome.summary, outcome.results)


def _create_labels(paths: Iterable[Path]) -> dict[Path, str]:
    """Label absolute `paths` by their names or, if those are not distinct, relative to their common parent."""
    names = {path: path.name for path in paths}
    if len(set(names.values())) == len(names):
        return names
    common_parent = os.path.commonpath([path.parent for path in names])
    return {path: str(path.relative_to(common_parent)) for path in names}


def _check_report_path(output_path: Path) -> None:
    if output_path.suffix.lower() not in (".html", ".htm"):
        raise GlaucofedError(f"The report is a web page. Give --out a name that ends in .html, not {output_path}.")
    check_overwrite(
        output_path, "a glaucofed report", lambda path: all(marker in path.read_bytes() for marker in _REPORT_MARKERS)
    )
