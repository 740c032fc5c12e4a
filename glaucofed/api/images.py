"""Functions on images that need no trained classifier."""

from __future__ import annotations

from collections.abc import Iterable
from pathlib import Path
from typing import TYPE_CHECKING

from glaucofed.api.paths import StrPath, convert_to_paths
from glaucofed_common.core.enums import LocalizerMethod
from glaucofed_common.core.errors import GlaucofedError
from glaucofed_common.core.progress import SILENT, Progress
from glaucofed_common.settings.machine import Machine

if TYPE_CHECKING:
    from glaucofed_client.audit.audit import Audit
    from glaucofed_client.discs.segmenter_training import SegmenterScore
    from glaucofed_client.discs.training import LocalizerScore
    from glaucofed_client.inference.localization import Location
    from glaucofed_client.inference.measurement import Measurement

DEFAULT_LOCALIZER_STEPS = 6000
DEFAULT_SEGMENTER_STEPS = 1500


def check(
    site: StrPath, *, out: StrPath | None = None, machine: Machine | None = None, progress: Progress = SILENT
) -> Audit:
    """Audit a site's labels and images.

    Args:
        site: The site's data directory.
        out: The CSV file to write, if any. The contact sheet is written to the same directory.
        machine: Its `cache` directory holds the crops.
        progress: Receives progress updates.

    Raises:
        GlaucofedError: If `site` is not a directory, its labels are invalid, or `out` may not be written.
    """
    if not (data_directory := Path(site)).is_dir():
        raise GlaucofedError(f"There is no directory {data_directory}. Specify one hospital's data directory.")

    from glaucofed_client.audit.audit import audit_site

    return audit_site(data_directory, Path(out) if out else None, machine or Machine(), progress)


def locate(
    photographs: StrPath | Iterable[StrPath],
    *,
    out: StrPath | None = None,
    method: str = LocalizerMethod.NETWORK,
    progress: Progress = SILENT,
) -> list[Location]:
    """Locate the optic disc in raw images, and return one row for each file.

    Args:
        photographs: Files, and directories to search recursively.
        out: The CSV file to write, if any.
        method: The name of the localizer.
        progress: Receives progress updates.

    Raises:
        GlaucofedError: If `method` is unknown, an input is missing, or `out` may not be overwritten.
    """
    from glaucofed_client.inference.localization import locate_discs

    return locate_discs(convert_to_paths(photographs), Path(out) if out else None, _parse_method(method), progress)


def measure(
    photographs: StrPath | Iterable[StrPath],
    *,
    out: StrPath | None = None,
    overlays: StrPath | None = None,
    weights: StrPath | None = None,
    machine: Machine | None = None,
    progress: Progress = SILENT,
) -> list[Measurement]:
    """Outline the disc and cup in raw images, and return the cup-to-disc ratio and rim widths of each file.

    Args:
        photographs: Files, and directories to search recursively.
        out: The CSV file to write, if any.
        overlays: The directory for images with the outlines, if any.
        weights: A file from `train_segmenter`, to use instead of the shipped segmenter.
        machine: Selects the device.
        progress: Receives progress updates.

    Raises:
        GlaucofedError: If an input is missing, `weights` is invalid, or an output would overwrite another file.
    """
    from glaucofed_client.inference.measurement import measure_images

    output_path, overlay_directory, weights_path = (Path(path) if path else None for path in (out, overlays, weights))
    input_paths = convert_to_paths(photographs)
    return measure_images(input_paths, output_path, overlay_directory, weights_path, machine or Machine(), progress)


def train_segmenter(
    datasets: StrPath | Iterable[StrPath],
    out: StrPath,
    *,
    hold_out: StrPath | None = None,
    steps: int = DEFAULT_SEGMENTER_STEPS,
    machine: Machine | None = None,
    progress: Progress = SILENT,
) -> SegmenterScore | None:
    """Train a disc and cup segmenter, and return its score on the held-out dataset, if there is one.

    Args:
        datasets: Directories of photographs with outlines, in the layout of PAPILA or Drishti-GS1.
        out: The weights file to write.
        hold_out: Another such directory, to evaluate on.
        steps: The number of optimizer steps.
        machine: Selects the device.
        progress: Receives progress updates.

    Raises:
        GlaucofedError: If a directory has no valid outlines, or `out` may not be overwritten.
    """
    from glaucofed_client.compute.device import select_device
    from glaucofed_client.discs import segmenter_training

    return segmenter_training.train_segmenter(
        convert_to_paths(datasets),
        Path(out),
        held_out_directory=Path(hold_out) if hold_out else None,
        step_count=steps,
        device=select_device(machine or Machine()),
        progress=progress,
    )


def train_localizer(
    discs: StrPath,
    out: StrPath,
    *,
    method: str = LocalizerMethod.NETWORK,
    hold_out: str | None = None,
    steps: int = DEFAULT_LOCALIZER_STEPS,
    machine: Machine | None = None,
    progress: Progress = SILENT,
) -> LocalizerScore | None:
    """Train a disc localizer, and return its score on the held-out source, if there is one.

    Args:
        discs: A directory with a `discs.csv`, or with DRIONS-DB.
        out: The weights file to write.
        method: The name of the localizer.
        hold_out: A value of the `source` column to exclude from training and to evaluate on.
        steps: The number of optimizer steps.
        machine: Selects the device.
        progress: Receives progress updates.

    Raises:
        GlaucofedError: If `method`, `hold_out` or the annotations are invalid, or `out` may not be overwritten.
    """
    from glaucofed_client.compute.device import select_device
    from glaucofed_client.discs import training

    device = select_device(machine or Machine())
    return training.train_localizer(
        Path(discs),
        Path(out),
        method=_parse_method(method),
        held_out_source=hold_out,
        step_count=steps,
        device=device,
        progress=progress,
    )


def _parse_method(name: str) -> LocalizerMethod:
    if name not in list(LocalizerMethod):
        raise GlaucofedError(f"There is no method {name!r}. Choose from: {', '.join(LocalizerMethod)}.")
    return LocalizerMethod(name)
