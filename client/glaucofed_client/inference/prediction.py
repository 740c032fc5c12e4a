"""The `predict` command: a model's probability and decision for each input file."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from glaucofed_client.imaging.discovery import expand_input_paths
from glaucofed_client.imaging.errors import ImageRejectedError, ImageRejection
from glaucofed_client.imaging.reader import read_pixels
from glaucofed_client.inference.batches import map_crop_batches
from glaucofed_client.inference.heatmaps import render_heatmap_image
from glaucofed_client.inference.output_images import resolve_output_paths
from glaucofed_client.inference.predictor import Classification, Predictor, report_model_warnings
from glaucofed_client.inference.tables import OutputTable
from glaucofed_client.photographs.crops import Crop
from glaucofed_common.core.enums import OK, Label
from glaucofed_common.core.progress import Progress
from glaucofed_common.core.storage import write_atomically
from glaucofed_common.settings.machine import Machine


@dataclass(frozen=True)
class Prediction:
    """The result for one file. A `status` other than "ok" is the reason that there is no probability."""

    file: str
    probability: float | None = None
    decision: Label | None = None
    status: str = OK
    heatmap: str | None = None
    vertical_cdr: float | None = None


def predict_images(
    model_path: Path,
    input_paths: Sequence[Path],
    output_path: Path | None,
    machine: Machine,
    progress: Progress,
    heatmap_directory: Path | None = None,
) -> list[Prediction]:
    """Return one row for each input file.

    Args:
        model_path: The model file.
        input_paths: Files, and directories to search recursively.
        output_path: The CSV file to write, if any.
        machine: Selects the device.
        progress: Receives the model's warnings and progress updates.
        heatmap_directory: The directory for heat map images, if any.

    Raises:
        GlaucofedError: If the model is invalid, an input is missing, or an output would overwrite another file.
    """
    earlier_columns = ["file", "probability", "decision", "status"]
    table = OutputTable(output_path, [*earlier_columns, "vertical_cdr"], ["heatmap"], earlier_columns)
    image_paths = expand_input_paths(input_paths)
    heatmap_paths = resolve_output_paths(heatmap_directory, "heatmap", input_paths, image_paths)
    predictor = Predictor(model_path, machine)
    report_model_warnings(predictor.card, progress)
    results = map_crop_batches(predictor.classify_crops, predictor.preprocessor, image_paths, predictor.device)
    rows = [
        Prediction(str(path), status=str(result))
        if isinstance(result, ImageRejection)
        else _create_prediction(predictor, path, *result, heatmap_paths.get(path))
        for path, result in zip(progress.track("Scoring photographs", image_paths), results, strict=True)
    ]
    table.write_rows(rows, progress, include_optional=bool(heatmap_paths))
    return rows


def _create_prediction(
    predictor: Predictor, path: Path, crop: Crop, classification: Classification, heatmap_path: Path | None
) -> Prediction:
    """Write the heat map, if any. The result has no probability if the image cannot be read again for that."""
    probability, decision, segmentation = classification
    prediction = Prediction(str(path), probability, decision, vertical_cdr=segmentation.vertical_cdr)
    if not heatmap_path:
        return prediction
    try:
        pixels = read_pixels(path)
    except ImageRejectedError as error:
        return Prediction(str(path), status=str(error.reason))
    heatmap = predictor.compute_heatmap(crop, decision)
    write_atomically(heatmap_path, render_heatmap_image(pixels, crop, heatmap, segmentation))
    return replace(prediction, heatmap=str(heatmap_path))
