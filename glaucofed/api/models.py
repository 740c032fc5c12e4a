"""Functions that use a trained model."""

from __future__ import annotations

import warnings
from collections.abc import Iterable
from pathlib import Path
from typing import TYPE_CHECKING

from glaucofed.api.paths import StrPath, convert_to_paths
from glaucofed_common.core.progress import SILENT, Progress
from glaucofed_common.settings.machine import Machine

if TYPE_CHECKING:
    from glaucofed_client.adaptation.calibration import CalibrationResult
    from glaucofed_client.adaptation.evaluation import Evaluation
    from glaucofed_client.adaptation.finetuning import FinetuningResult
    from glaucofed_client.inference.prediction import Prediction
    from glaucofed_client.inference.referrals import Referral


def predict(
    model: StrPath,
    photographs: StrPath | Iterable[StrPath],
    *,
    out: StrPath | None = None,
    heatmaps: StrPath | None = None,
    machine: Machine | None = None,
    progress: Progress = SILENT,
) -> list[Prediction]:
    """Score raw images with a model file, offline, and return one row for each file.

    Args:
        model: The model file.
        photographs: Files, and directories to search recursively.
        out: The CSV file to write, if any.
        heatmaps: The directory for heat map images, if any.
        machine: Selects the device.
        progress: Receives notes and progress updates.

    Raises:
        GlaucofedError: If the model is invalid, an input is missing, or an output would overwrite another file.
    """
    from glaucofed_client.inference.prediction import predict_images

    output_path, heatmap_directory = (Path(path) if path else None for path in (out, heatmaps))
    input_paths = convert_to_paths(photographs)
    rows = predict_images(Path(model), input_paths, output_path, machine or Machine(), progress, heatmap_directory)
    _warn_if_uncalibrated(Path(model), progress)
    return rows


def refer(
    model: StrPath,
    site: StrPath,
    *,
    out: StrPath | None = None,
    machine: Machine | None = None,
    progress: Progress = SILENT,
) -> list[Referral]:
    """Return a recommendation for each patient of a site, the most urgent first. No labels are needed.

    Args:
        model: The model file.
        site: The site's data directory.
        out: The CSV file to write, if any.
        machine: Selects the device.
        progress: Receives notes and progress updates.

    Raises:
        GlaucofedError: If the model or a sheet is invalid, there is no image, or `out` may not be overwritten.
    """
    from glaucofed_client.inference.referrals import refer_patients

    rows = refer_patients(Path(model), Path(site), Path(out) if out else None, machine or Machine(), progress)
    _warn_if_uncalibrated(Path(model), progress)
    return rows


def evaluate(
    model: StrPath,
    site: StrPath,
    *,
    unseen_by: StrPath | Iterable[StrPath] = (),
    out: StrPath | None = None,
    machine: Machine | None = None,
    progress: Progress = SILENT,
) -> Evaluation:
    """Test a model on a site's labelled images, excluding the patients that it was trained or validated on.

    Args:
        model: The model file.
        site: The site's data directory.
        unseen_by: Further model files whose training and validation patients are excluded too.
        out: The directory for `scores.csv` and `metrics.csv`, if any. Given `NAME.csv`, the scores are written there
            and the metrics to `NAME-metrics.csv`.
        machine: The device, cache and state settings.
        progress: Receives notes and progress updates, and the warnings about a possible overlap, an AUC below chance
            and a constant decision. Without it, each of those is issued as a Python warning.

    Raises:
        GlaucofedError: If a model or the data are invalid, no patient remains to be tested, or an output would
            overwrite another file.
    """
    from glaucofed_client.adaptation.evaluation import evaluate_model
    from glaucofed_common.statistics.diagnostics import get_evaluation_warnings

    evaluation = evaluate_model(
        Path(model), Path(site), convert_to_paths(unseen_by), machine or Machine(), progress, Path(out) if out else None
    )
    diagnostics = get_evaluation_warnings(evaluation.metrics["auc"], evaluation.confusion)
    _report_warnings([*evaluation.warnings, *diagnostics], progress)
    return evaluation


def calibrate(
    model: StrPath,
    site: StrPath,
    out: StrPath,
    *,
    sensitivity: float | None = None,
    specificity: float | None = None,
    prevalence: float | None = None,
    machine: Machine | None = None,
    progress: Progress = SILENT,
) -> CalibrationResult:
    """Set a model's calibration and threshold on a site's labelled images, without training.

    Args:
        model: The model file to start from.
        site: The site's data directory.
        out: The model file to write.
        sensitivity: The fraction of the patients with glaucoma to refer. Without either target, it is 0.9.
        specificity: Instead of `sensitivity`, the fraction of the other patients not to refer.
        prevalence: The fraction of future patients with glaucoma. By default, it is that of `site`.
        machine: The device, cache and state settings.
        progress: Receives notes and progress updates, and the warnings about a possible overlap and a class that is
            too small for the target. Without it, each of those is issued as a Python warning.

    Raises:
        GlaucofedError: If an argument, the model or the data are invalid, or `out` may not be overwritten.
    """
    from glaucofed_client.adaptation.calibration import calibrate_model

    options = {"sensitivity": sensitivity, "specificity": specificity, "prevalence": prevalence}
    result = calibrate_model(Path(model), Path(site), Path(out), machine or Machine(), progress, **options)
    _report_warnings(result.warnings, progress)
    return result


def finetune(
    model: StrPath, site: StrPath, out: StrPath, *, machine: Machine | None = None, progress: Progress = SILENT
) -> FinetuningResult:
    """Fine-tune a model on a site's labelled images. A test set of patients is held out for `evaluate`.

    Args:
        model: The model file to start from.
        site: The site's data directory.
        out: The model file to write.
        machine: The device, cache and state settings.
        progress: Receives notes and progress updates.

    Raises:
        GlaucofedError: If the model or the data are invalid, `out` may not be overwritten, or training fails.
    """
    from glaucofed_client.adaptation.finetuning import finetune_model

    return finetune_model(Path(model), Path(site), Path(out), machine or Machine(), progress)


def screen(model: StrPath, *, port: int = 0, machine: Machine | None = None, progress: Progress = SILENT) -> None:
    """Serve the screening page on 127.0.0.1 until interrupted.

    Args:
        model: The model file.
        port: The port to listen on; 0 selects a free one.
        machine: Selects the device.
        progress: Receives the page's URL.

    Raises:
        GlaucofedError: If the model is invalid, or the port is unavailable.
    """
    from glaucofed_client.screen.server import serve_screen

    serve_screen(Path(model), port, machine or Machine(), progress)


def export(model: StrPath, out: StrPath | None = None, *, progress: Progress = SILENT) -> Path:
    """Write a model as an ONNX file, and return the file's path.

    Args:
        model: The model file.
        out: The file to write. The default is `model` with the suffix `.onnx`.
        progress: Receives notes.

    Raises:
        GlaucofedError: If the onnx extra is missing, the model cannot be exported, or `out` may not be overwritten.
    """
    from glaucofed_client.inference.export import export_model

    model_path = Path(model)
    output_path = Path(out) if out else model_path.parent / f"{model_path.stem}.onnx"
    export_model(model_path, output_path, progress)
    return output_path


def patients_seen(model: StrPath, site: StrPath, *, machine: Machine | None = None) -> set[str]:
    """Return the ids of a site's patients that a model was trained or validated on.

    Args:
        model: The model file.
        site: The site's data directory.
        machine: Its `state` directory holds the site's training records.

    Raises:
        GlaucofedError: If the model or a training record is invalid.
    """
    from glaucofed_client.data.ledger import Ledger
    from glaucofed_common.models.model_file import read_card

    return Ledger((machine or Machine()).state, Path(site)).load_patient_ids(read_card(Path(model)))


def _warn_if_uncalibrated(model_path: Path, progress: Progress) -> None:
    from glaucofed_client.inference.predictor import UNCALIBRATED_MODEL_WARNING
    from glaucofed_common.models.model_file import read_card

    if progress is SILENT and not read_card(model_path).operating_point.is_calibrated:
        warnings.warn(UNCALIBRATED_MODEL_WARNING, stacklevel=3)


def _report_warnings(messages: Iterable[str], progress: Progress) -> None:
    for message in messages:
        if progress is SILENT:
            warnings.warn(message, stacklevel=3)
        progress.note(message)
