"""The state of a model in training, as flat NumPy arrays: the form in which it is sent, summed and checkpointed."""

from collections.abc import Mapping
from dataclasses import dataclass, field

import numpy as np
from numpy.typing import NDArray

Weights = NDArray[np.float32]
Mask = NDArray[np.bool_]


@dataclass(frozen=True)
class TrainState:
    """Everything that one round passes to the next."""

    weights: Weights
    """The floating-point tensors of the model, concatenated in `state_dict` order."""
    optimizer_state: Mapping[str, Weights] = field(default_factory=dict)
    """The arrays of the site's or the server's optimizer, by name. It is empty before the first round."""


@dataclass(frozen=True)
class ParameterMasks:
    """Masks over `TrainState.weights` that select its entries by kind."""

    statistics: Mask
    """Buffers, such as running means and variances. They are averaged, and no optimizer updates them."""
    batch_norm: Mask
    """The scale, shift and statistics of BatchNorm layers."""
    trainable: Mask
    """The parameters that receive gradients."""
    learned_statistics: Mask
    """The statistics that training updates."""
