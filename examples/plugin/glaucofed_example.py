"""A strategy, a loss and a backbone outside the glaucofed package."""

import numpy as np
from pydantic import Field
from torch import nn

import glaucofed


@glaucofed.register_strategy("fedyogi")
class FedYogi(glaucofed.Strategy):
    """Run the Yogi optimizer at the server (Reddi et al., 2021)."""

    learning_rate: float = Field(0.005, gt=0)
    beta_1: float = 0.9
    beta_2: float = 0.99
    tau: float = 0.001

    def apply_update(self, state, mean_update, round_number, effective_site_count):
        first = state.optimizer_state.get("first", 0)
        second = state.optimizer_state.get("second", 0)
        first = self.beta_1 * first + (1 - self.beta_1) * mean_update
        second = second - (1 - self.beta_2) * mean_update**2 * np.sign(second - mean_update**2)
        step = self.learning_rate * first / (np.sqrt(second) + self.tau)
        return glaucofed.TrainState(state.weights + step, {"first": first, "second": second})


@glaucofed.register_loss("smoothed")
class SmoothedCrossEntropy(glaucofed.Loss):
    """Binary cross-entropy with label smoothing."""

    smoothing: float = Field(0.1, ge=0, lt=1)

    def compute_loss(self, logits, targets):
        smoothed_targets = targets * (1 - self.smoothing) + self.smoothing / 2
        return nn.functional.binary_cross_entropy_with_logits(logits, smoothed_targets)


@glaucofed.register_backbone("small_cnn", input_size=64)
def create_small_cnn(input_size, pretrained):
    """Return three convolutions with global average pooling."""
    if pretrained:
        raise ValueError("small_cnn has no pretrained weights")
    layers = []
    for input_width, output_width in ((3, 16), (16, 32), (32, 64)):
        layers += [nn.Conv2d(input_width, output_width, 3, stride=2), nn.BatchNorm2d(output_width), nn.ReLU()]
    return nn.Sequential(*layers, nn.AdaptiveAvgPool2d(1), nn.Flatten())
