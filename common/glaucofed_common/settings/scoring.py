"""How a crop's score is computed from the network's logit. Studies and model cards both hold these settings."""

from typing import Any

from pydantic import Field

from glaucofed_common.core.schema import ImmutableModel

MIN_PIXELS_PER_DIAMETER = 75
"""The lowest resolution of the model's input at which the segmenter can measure the cup-to-disc ratio."""


class ScoringSettings(ImmutableModel):
    """The score of a crop, in every network arm. Training and the choice of round use the logit alone."""

    cdr_weight: float = Field(12, ge=0, le=100)
    """The weight of (vertical cup-to-disc ratio - 0.5), which is added to the logit. Small inputs default to 0."""
    mirror_average: bool = True
    """Average the score over the crop and its mirror image, so that a left eye and a right eye score alike."""


NETWORK_ONLY = ScoringSettings(cdr_weight=0, mirror_average=False)
"""The scoring of the runs and models that store no scoring settings."""


def can_measure_ratio(input_size: Any, crop_diameters: Any) -> bool:
    """Return whether the model's input is large enough for the segmenter.

    Args:
        input_size: The value of that setting. An invalid value gives True, and fails its own validation.
        crop_diameters: The same for that setting.
    """
    try:
        return float(input_size) >= MIN_PIXELS_PER_DIAMETER * float(crop_diameters)
    except (TypeError, ValueError):
        return True
