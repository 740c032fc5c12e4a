"""The score of studies, `predict` and ONNX graphs: the network's logit, fused with the cup-to-disc ratio."""

from collections.abc import Callable

from torch import Tensor

from glaucofed_client.discs.segmenter import NEUTRAL_RATIO
from glaucofed_common.settings.scoring import ScoringSettings


def compute_scores(
    crops: Tensor,
    scoring: ScoringSettings,
    compute_logits: Callable[[Tensor], Tensor],
    compute_ratios: Callable[[Tensor], Tensor],
) -> Tensor:
    """Return one uncalibrated score for each crop.

    Args:
        crops: uint8 values on the device, as image, row, column, channel.
        scoring: The settings of the study or of the model's card.
        compute_logits: Maps crops to the network's logits.
        compute_ratios: Maps crops to vertical cup-to-disc ratios. It is not called if their weight is 0.
    """
    scores = compute_logits(crops)
    if scoring.mirror_average:
        scores = (scores + compute_logits(crops.flip(2))) / 2
    if scoring.cdr_weight:
        scores = scores + scoring.cdr_weight * (compute_ratios(crops) - NEUTRAL_RATIO)
    return scores
