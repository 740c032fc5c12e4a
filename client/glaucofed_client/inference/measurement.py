"""The `measure` command: the cup-to-disc ratio and the rim widths of each input file."""

from collections.abc import Sequence
from dataclasses import dataclass, fields, replace
from pathlib import Path

import cv2
import numpy as np

from glaucofed_client.compute.device import select_device, translate_memory_errors
from glaucofed_client.discs.segmentation import MEASURED_CROP_SIZE, Segmentation, create_segmentations
from glaucofed_client.discs.segmenter import Segmenter, get_shared_segmenter
from glaucofed_client.discs.segmenter_network import INPUT_DIAMETERS
from glaucofed_client.imaging.discovery import expand_input_paths
from glaucofed_client.imaging.errors import ImageRejection
from glaucofed_client.inference.batches import decode_crops, map_crop_batches
from glaucofed_client.inference.output_images import resolve_output_paths
from glaucofed_client.inference.tables import OutputTable
from glaucofed_client.photographs.crops import Crop, crop_pixels
from glaucofed_client.photographs.preprocessor import Preprocessor
from glaucofed_common.core.enums import OK, LocalizerMethod
from glaucofed_common.core.progress import Progress
from glaucofed_common.core.storage import write_atomically
from glaucofed_common.settings.machine import Machine

_OVERLAY_SIZE = 448
_NO_OUTLINE_STATUS = "the disc could not be outlined"


@dataclass(frozen=True)
class Measurement:
    """The measures of one file. A `status` other than "ok" is the reason that there are none.

    Each rim width is a fraction of the disc's diameter in that direction. Left and right are those of the image.
    """

    file: str
    vertical_cdr: float | None = None
    area_ratio: float | None = None
    narrowest_rim: float | None = None
    superior_rim: float | None = None
    inferior_rim: float | None = None
    left_rim: float | None = None
    right_rim: float | None = None
    status: str = OK
    overlay: str | None = None


def measure_images(
    input_paths: Sequence[Path],
    output_path: Path | None,
    overlay_directory: Path | None,
    weights_path: Path | None,
    machine: Machine,
    progress: Progress,
) -> list[Measurement]:
    """Return one row for each input file.

    Args:
        input_paths: Files, and directories to search recursively.
        output_path: The CSV file to write, if any.
        overlay_directory: The directory for images with the outlines, if any.
        weights_path: A file from `train_segmenter`, to use instead of the shipped weights.
        machine: Selects the device.
        progress: Receives progress updates.

    Raises:
        GlaucofedError: If an input is missing, `weights_path` is invalid, or an output would overwrite another file.
    """
    *columns, overlay_column = (field.name for field in fields(Measurement))
    table, image_paths = OutputTable(output_path, columns, [overlay_column]), expand_input_paths(input_paths)
    overlay_paths = resolve_output_paths(overlay_directory, "overlay", input_paths, image_paths)
    device = select_device(machine).torch_device
    segmenter = Segmenter(weights_path).to(device) if weights_path else get_shared_segmenter(device)

    @translate_memory_errors()
    def segment_crops(crops: Sequence[Crop]) -> list[Segmentation]:
        logits = segmenter(decode_crops(crops, MEASURED_CROP_SIZE).to(device), INPUT_DIAMETERS)
        return create_segmentations(logits, INPUT_DIAMETERS)

    preprocessor = Preprocessor(INPUT_DIAMETERS, LocalizerMethod.NETWORK, identify=False, device=device)
    results = map_crop_batches(segment_crops, preprocessor, image_paths, device)
    rows = [
        Measurement(str(path), status=str(result))
        if isinstance(result, ImageRejection)
        else _create_measurement(path, *result, overlay_paths.get(path))
        for path, result in zip(progress.track("Measuring photographs", image_paths), results, strict=True)
    ]
    table.write_rows(rows, progress, include_optional=bool(overlay_paths))
    return rows


def _create_measurement(path: Path, crop: Crop, segmentation: Segmentation, overlay_path: Path | None) -> Measurement:
    if segmentation.vertical_cdr is None:
        return Measurement(str(path), status=_NO_OUTLINE_STATUS)
    measurement = Measurement(str(path), segmentation.vertical_cdr, *segmentation.measure_rim())
    if not overlay_path:
        return measurement
    pixels = crop_pixels(crop.encoded, _OVERLAY_SIZE)
    panels = np.hstack([pixels, segmentation.draw_outlines(pixels)])
    write_atomically(overlay_path, cv2.imencode(".jpg", panels[..., ::-1])[1].tobytes())
    return replace(measurement, overlay=str(overlay_path))
