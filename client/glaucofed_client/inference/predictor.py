"""Inference with a model file."""

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from itertools import batched
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from scipy.special import expit
from torch import Tensor

from glaucofed_client.compute.device import select_device, translate_memory_errors
from glaucofed_client.compute.executor import INFERENCE_BATCH_SIZE, NetworkExecutor
from glaucofed_client.discs.fusion import compute_scores
from glaucofed_client.discs.segmentation import MEASURED_CROP_SIZE, Segmentation, create_segmentations
from glaucofed_client.discs.segmenter import compute_vertical_ratio, get_shared_segmenter
from glaucofed_client.imaging.pixels import Pixels
from glaucofed_client.inference.batches import decode_crops
from glaucofed_client.inference.grad_cam import compute_grad_cam
from glaucofed_client.photographs.crops import Crop, crop_pixels
from glaucofed_client.photographs.preprocessor import Preprocessor
from glaucofed_common.core.enums import Label
from glaucofed_common.core.errors import GlaucofedError
from glaucofed_common.core.progress import Progress
from glaucofed_common.models.card import ModelCard
from glaucofed_common.models.model_file import load_model
from glaucofed_common.settings.machine import Machine
from glaucofed_common.statistics.scores import Floats

SYNTHETIC_MODEL_WARNING = "This model was trained on synthetic images. Its scores mean nothing for real eyes."
UNCALIBRATED_MODEL_WARNING = (
    "This model is uncalibrated: it had too few validation patients, so its probabilities only rank photographs."
)
DEFAULT_THRESHOLD_WARNING = (
    "Its decisions use a default threshold of 0.5. `glaucofed calibrate` sets a threshold from labelled photographs."
)


def create_corrupt_weights_error(model_path: Path) -> GlaucofedError:
    """Return the error to raise when a model's output is not finite.

    Args:
        model_path: The model file.
    """
    return GlaucofedError(
        f"The weights in {model_path} are damaged: the model's output is not finite. "
        "Copy the file again from the run directory."
    )


def get_model_warnings(card: ModelCard) -> list[str]:
    """Return the warnings that apply to a model's probabilities and decisions.

    Args:
        card: The model's card.
    """
    conditions = {
        SYNTHETIC_MODEL_WARNING: card.provenance.synthetic,
        UNCALIBRATED_MODEL_WARNING: not card.operating_point.is_calibrated,
        DEFAULT_THRESHOLD_WARNING: card.operating_point.is_default,
    }
    return [message for message, applies in conditions.items() if applies]


def report_model_warnings(card: ModelCard, progress: Progress) -> None:
    """Report the result of `get_model_warnings`.

    Args:
        card: The model's card.
        progress: Receives one note for each warning.
    """
    for message in get_model_warnings(card):
        progress.note(message)


class Classification(NamedTuple):
    """A model's calibrated probability and decision for one crop, with the crop's disc and cup."""

    probability: float
    decision: Label
    segmentation: Segmentation


class Predictor:
    """A loaded model, with the preprocessor that its card specifies.

    Args:
        model_path: The model file.
        machine: Selects the device.

    Raises:
        GlaucofedError: If the file is not a valid model, or the device is unavailable or out of memory.
    """

    def __init__(self, model_path: Path, machine: Machine) -> None:
        device = select_device(machine)
        self._model_path = model_path
        network, self.card = load_model(model_path)
        preprocessing = self.card.preprocessing
        self.preprocessor = Preprocessor(
            preprocessing.crop_diameters, preprocessing.localizer, identify=False, device=device.torch_device
        )
        with translate_memory_errors():
            self._executor = NetworkExecutor(network, device)

    @property
    def device(self) -> torch.device:
        return self._executor.device.torch_device

    def predict_logits(self, inputs: Pixels) -> Floats:
        """Return uncalibrated scores. They are computed in full precision, like the test scores of a study.

        Args:
            inputs: RGB crops of shape (batch, input_size, input_size, 3).

        Raises:
            GlaucofedError: If a score is not finite, or the device is out of memory.
        """
        return np.concatenate(
            [
                self._compute_scores(batch, lambda crops: compute_vertical_ratio(self._segment_crops(crops)))
                for batch in torch.as_tensor(inputs).split(INFERENCE_BATCH_SIZE)
            ]
        )

    def classify_crops(self, crops: Sequence[Crop]) -> list[Classification]:
        """Return the result for each crop.

        Args:
            crops: At least one crop from `preprocessor`.

        Raises:
            GlaucofedError: As `predict_logits`.
        """
        return [result for batch in batched(crops, INFERENCE_BATCH_SIZE) for result in self._classify_batch(batch)]

    @translate_memory_errors()
    def compute_heatmap(self, crop: Crop, decision: Label) -> NDArray[np.float32]:
        """Return a Grad-CAM heat map with values from 0 to 1.

        Args:
            crop: A crop from `preprocessor`.
            decision: The class to explain.

        Raises:
            GlaucofedError: If the device is out of memory.
        """
        pixels = crop_pixels(crop.encoded, self.card.preprocessing.input_size)
        compute_map = partial(
            compute_grad_cam, self._executor.network, self.card.backbone, for_glaucoma=decision == Label.GLAUCOMA
        )
        heatmap = compute_map(pixels)
        if self.card.get_scoring().mirror_average:
            heatmap = heatmap + compute_map(pixels[:, ::-1].copy())[:, ::-1]
        return np.asarray(heatmap / (heatmap.max() + 1e-20), dtype=np.float32)

    def _classify_batch(self, crops: Sequence[Crop]) -> Iterator[Classification]:
        preprocessing, operating_point = self.card.preprocessing, self.card.operating_point
        inputs = decode_crops(crops, preprocessing.input_size)
        is_fused = bool(self.card.get_scoring().cdr_weight)
        segmenter_logits = self._segment_crops(inputs if is_fused else decode_crops(crops, MEASURED_CROP_SIZE))
        scores = self._compute_scores(inputs, lambda _: compute_vertical_ratio(segmenter_logits))
        logits = operating_point.calibrate_logits(scores)
        decisions = map(Label.from_bool, operating_point.apply_threshold(logits))
        segmentations = create_segmentations(segmenter_logits, preprocessing.crop_diameters)
        return map(Classification, expit(logits).tolist(), decisions, segmentations)

    @translate_memory_errors()
    def _segment_crops(self, crops: Tensor) -> Tensor:
        logits: Tensor = get_shared_segmenter(self.device)(
            crops.to(self.device), self.card.preprocessing.crop_diameters
        )
        return logits

    @translate_memory_errors()
    def _compute_scores(self, crops: Tensor, compute_ratios: Callable[[Tensor], Tensor]) -> Floats:
        compute_logits = partial(self._executor.compute_logits, full_precision=True)
        scores = compute_scores(crops.to(self.device), self.card.get_scoring(), compute_logits, compute_ratios)
        if not scores.isfinite().all():
            raise create_corrupt_weights_error(self._model_path)
        return np.asarray(scores.cpu(), dtype=np.float64)
