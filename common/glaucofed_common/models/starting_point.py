"""The weights that every arm of a study starts from: the backbone's, or those of an earlier model."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

import numpy as np

from glaucofed_common.core.errors import GlaucofedError
from glaucofed_common.core.state import Weights
from glaucofed_common.models.card import ModelCard
from glaucofed_common.models.model_file import read_weights
from glaucofed_common.models.pretrained import create_initial_model
from glaucofed_common.models.weights import flatten_weights
from glaucofed_common.settings.study import Study


def read_finite_weights(model_path: Path) -> tuple[Weights, ModelCard]:
    """Return the flat weights and the card of a model file that is about to be sent to the sites.

    Args:
        model_path: The model file.

    Raises:
        GlaucofedError: If the file is invalid, or has a weight that is not finite.
    """
    weights, card = read_weights(model_path)
    if not np.isfinite(weights).all():
        raise GlaucofedError(f"{model_path} has NaN or infinite weights. Copy it again from the run directory.")
    return weights, card


@dataclass(frozen=True)
class StartingPoint:
    """The source of a study's initial weights.

    Attributes:
        weights_path: A file of the backbone's pretrained weights. If None, they are downloaded when they are needed.
        model_weights: The flat weights of a model file, which replace the backbone's.
        card: That file's card.
    """

    weights_path: Path | None = None
    model_weights: Weights | None = None
    card: ModelCard | None = None

    @classmethod
    def from_paths(cls, weights_path: Path | None, model_path: Path | None) -> Self:
        """Read the model file, if there is one.

        Args:
            weights_path: The value of `--weights`.
            model_path: The value of `--initial-model`.

        Raises:
            GlaucofedError: If both paths are set, or the model file is invalid or has a weight that is not finite.
        """
        if not model_path:
            return cls(weights_path)
        if weights_path:
            raise GlaucofedError("--weights and --initial-model both set the initial weights. Remove one of the two.")
        return cls(None, *read_finite_weights(model_path))

    def get_default_settings(self) -> dict[str, Any]:
        """Return the settings that a study takes from the model, unless it specifies them."""
        return self.card.get_study_settings() if self.card else {}

    def validate_study(self, study: Study) -> None:
        """Check that the model's weights fit a study's network.

        Args:
            study: The study to run.

        Raises:
            GlaucofedError: If its `backbone` or `input_size` is not the model's.
        """
        for name, expected in self.get_default_settings().items():
            if name in ("backbone", "input_size") and (actual := getattr(study, name)) != expected:
                raise GlaucofedError(
                    f"{name} is {actual}, but that of --initial-model is {expected}. Remove the setting: a study "
                    "takes it from its initial model."
                )

    def create_weights(self, study: Study) -> Weights:
        """Return the flat initial weights.

        Args:
            study: The study to run.

        Raises:
            GlaucofedError: As `validate_study` and `create_initial_model` do.
        """
        self.validate_study(study)
        if self.model_weights is not None:
            return self.model_weights
        return flatten_weights(create_initial_model(study, self.weights_path))
