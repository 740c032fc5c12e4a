"""Example crops of each classification outcome, for a site's report."""

import base64
from itertools import product

import cv2
import numpy as np

from glaucofed_client.data.splits import Split
from glaucofed_client.imaging.pixels import Pixels
from glaucofed_client.inference.grad_cam import compute_grad_cam, overlay_heatmap
from glaucofed_common.core.schema import ImmutableModel
from glaucofed_common.models.classifier import Classifier
from glaucofed_common.settings.study import Study
from glaucofed_common.statistics.evaluation import Predictions

EXAMPLES_PER_OUTCOME = 4
_THUMBNAIL_SIZE = 160


class Example(ImmutableModel):
    """One test sample's thumbnails, as base64-encoded JPEG."""

    index: int
    """The index among the trial's test samples."""
    crop: str
    heat: str
    """The crop with its Grad-CAM overlay."""


def sort_by_confidence(predictions: Predictions, *, is_positive: bool, decision: bool) -> list[int]:
    """Return the indices of the predictions of one outcome, in descending order of confidence.

    Args:
        predictions: The predictions to select from.
        is_positive: The outcome's label.
        decision: The outcome's predicted label.
    """
    indices = np.flatnonzero((predictions.scores.is_positive == is_positive) & (predictions.decisions == decision))
    order = np.argsort(predictions.scores.logits[indices] * (-1 if decision else 1), kind="stable")
    return [int(index) for index in indices[order]]


def create_examples(network: Classifier, study: Study, split: Split, predictions: Predictions) -> tuple[Example, ...]:
    """Render the most confident true and false positives and negatives.

    Args:
        network: The network, with the weights that made `predictions`.
        study: The backbone and the input size.
        split: The split whose test samples were predicted.
        predictions: One prediction for each sample of `split.test`.
    """
    examples = []
    for is_positive, decision in product((True, False), repeat=2):
        for index in sort_by_confidence(predictions, is_positive=is_positive, decision=decision)[:EXAMPLES_PER_OUTCOME]:
            (network_input,) = split.load_pixels([split.test[index]], study.input_size)
            (thumbnail,) = split.load_pixels([split.test[index]], _THUMBNAIL_SIZE)
            heatmap = compute_grad_cam(network, study.backbone, network_input, for_glaucoma=decision)
            overlay = overlay_heatmap(thumbnail, heatmap)
            examples.append(Example(index=index, crop=_encode_jpeg(thumbnail), heat=_encode_jpeg(overlay)))
    return tuple(examples)


def _encode_jpeg(pixels: Pixels) -> str:
    return base64.b64encode(cv2.imencode(".jpg", pixels[..., ::-1])[1].tobytes()).decode()
