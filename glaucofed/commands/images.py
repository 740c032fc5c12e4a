"""Commands on images that need no trained classifier."""

from pathlib import Path
from typing import Annotated

import typer
from typer import Argument, Option

from glaucofed.api import images as api
from glaucofed.commands import datasets
from glaucofed.commands.options import DeviceOption, ImagePathsArgument, MethodOption, OutputTableOption
from glaucofed.terminal import TerminalProgress
from glaucofed_common.core.enums import LocalizerMethod
from glaucofed_common.core.errors import GlaucofedError
from glaucofed_common.settings.machine import Machine

app = typer.Typer()
app.add_typer(datasets.app, name="datasets")


@app.command("check")
def audit_site(
    data_directory: Annotated[Path, Argument(metavar="SITE", help="One hospital's data directory.")],
    output_path: Annotated[
        Path | None, Option("--out", metavar="CSV", help="A table to write, with a row for every file.")
    ] = None,
) -> None:
    """Audit a hospital's data before any training: labels, duplicates, discs and shortcuts."""
    from glaucofed_client.audit.report import format_audit_report

    with TerminalProgress() as terminal:
        audit = api.check(data_directory, out=output_path, progress=terminal)
        terminal.note(f"\n{format_audit_report(audit)}\n")
        terminal.note(f"Wrote {output_path}" if output_path else "Add --out CSV for a row on every file.")
    if not audit.image_counts.total:
        raise GlaucofedError(f"{data_directory} has no usable photograph. The exclusions above state the reasons.")


@app.command("locate")
def locate_discs(
    input_paths: ImagePathsArgument, output_path: OutputTableOption, method: MethodOption = LocalizerMethod.NETWORK
) -> None:
    """Find the optic disc in each photograph."""
    with TerminalProgress() as terminal:
        rows = api.locate(input_paths, out=output_path, method=method, progress=terminal)
        terminal.show_statuses([row.status for row in rows], output_path)


@app.command("measure")
def measure_discs(
    input_paths: ImagePathsArgument,
    output_path: OutputTableOption,
    overlay_directory: Annotated[
        Path | None, Option("--overlays", metavar="DIR", help="Write each disc here with its outlines.")
    ] = None,
    weights_path: Annotated[
        Path | None, Option("--weights", metavar="FILE", help="A segmenter from train-segmenter.")
    ] = None,
    device: DeviceOption = "auto",
) -> None:
    """Measure the cup-to-disc ratio and the rim widths in each photograph."""
    with TerminalProgress() as terminal:
        rows = api.measure(
            input_paths,
            out=output_path,
            overlays=overlay_directory,
            weights=weights_path,
            machine=Machine(device=device),
            progress=terminal,
        )
        terminal.show_statuses([row.status for row in rows], output_path)
        if overlay_directory:
            terminal.note(f"The overlays are in {overlay_directory}. The table's overlay column names each.")


@app.command("train-segmenter")
def train_segmenter(
    directories: Annotated[
        list[Path], Argument(metavar="DATASET...", help="Photographs with outlines, as in PAPILA or Drishti-GS1.")
    ],
    output_path: Annotated[Path, Option("--out", metavar="FILE", help="The weights file to write.")],
    held_out_directory: Annotated[
        Path | None, Option("--hold-out", metavar="DATASET", help="Another dataset, to evaluate on.")
    ] = None,
    step_count: Annotated[int, Option("--steps", min=1, help="Training steps.")] = api.DEFAULT_SEGMENTER_STEPS,
    device: DeviceOption = "auto",
) -> None:
    """Retrain the disc and cup segmenter on outlined photographs."""
    with TerminalProgress() as terminal:
        score = api.train_segmenter(
            directories,
            output_path,
            hold_out=held_out_directory,
            steps=step_count,
            machine=Machine(device=device),
            progress=terminal,
        )
        if score:
            terminal.note(f"{held_out_directory}: {score}")
        terminal.note(f"Wrote {output_path}")


@app.command("train-localizer")
def train_localizer(
    annotation_directory: Annotated[
        Path, Argument(metavar="DISCS", help="A directory with discs.csv: file,source,x,y,diameter; or DRIONS-DB.")
    ],
    output_path: Annotated[Path, Option("--out", metavar="FILE", help="The weights file to write.")],
    method: MethodOption = LocalizerMethod.NETWORK,
    held_out_source: Annotated[
        str | None, Option("--hold-out", metavar="SOURCE", help="Exclude a source from training, and evaluate on it.")
    ] = None,
    step_count: Annotated[int, Option("--steps", min=20, help="Training steps.")] = api.DEFAULT_LOCALIZER_STEPS,
    device: DeviceOption = "auto",
) -> None:
    """Retrain the disc localizer on annotated photographs."""
    with TerminalProgress() as terminal:
        score = api.train_localizer(
            annotation_directory,
            output_path,
            method=method,
            hold_out=held_out_source,
            steps=step_count,
            machine=Machine(device=device),
            progress=terminal,
        )
        if score:
            terminal.note(f"{held_out_source}: {score}")
        terminal.note(f"Wrote {output_path}")
