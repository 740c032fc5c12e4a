"""The classification losses that `training.loss` selects."""

from abc import abstractmethod
from collections.abc import Callable
from typing import TYPE_CHECKING, override

from pydantic import Field

from glaucofed_common.core.plugins import PluginRegistry
from glaucofed_common.core.schema import ImmutableModel

if TYPE_CHECKING:
    from torch import Tensor

DEFAULT_LOSS = "bce"


class Loss(ImmutableModel):
    """A classification loss. Its fields are its hyperparameters, which `[training.loss_options.NAME]` sets."""

    @abstractmethod
    def compute_loss(self, logits: "Tensor", targets: "Tensor") -> "Tensor":
        """Return the loss of a batch as a scalar.

        The call can be captured in a CUDA graph, so it must have fixed shapes and must not synchronize with the host.

        Args:
            logits: One float32 value for each image.
            targets: 1.0 for each image with glaucoma, and 0.0 for each without.
        """


LOSSES: PluginRegistry[Loss] = PluginRegistry("loss", "glaucofed.losses", Loss)  # type: ignore[type-abstract]


def register_loss[LossType: type[Loss]](name: str) -> Callable[[LossType], LossType]:
    """Return a class decorator that registers a subclass of `Loss`.

    Args:
        name: The value of `training.loss` that selects the class.

    Raises:
        TypeError: From the decorator, if the class is not a subclass of `Loss`.
        ValueError: From the decorator, if `name` is invalid or already registered.
    """
    return LOSSES.create_decorator(name)


@register_loss(DEFAULT_LOSS)
class BinaryCrossEntropy(Loss):
    """The mean binary cross-entropy."""

    @override
    def compute_loss(self, logits: "Tensor", targets: "Tensor") -> "Tensor":
        from torch.nn import functional

        return functional.binary_cross_entropy_with_logits(logits, targets)


@register_loss("focal")
class FocalLoss(Loss):
    """Focal loss (Lin et al., 2017). It has no class weight, because batches are class-balanced."""

    gamma: float = Field(2.0, ge=0)
    """Each image's cross-entropy is multiplied by its probability of error to this power."""

    @override
    def compute_loss(self, logits: "Tensor", targets: "Tensor") -> "Tensor":
        from torch.nn import functional

        # A power of the probability itself has an infinite gradient at 0 if gamma is below 1.
        weights = (self.gamma * functional.logsigmoid(logits * (1 - 2 * targets))).exp()
        return (weights * functional.binary_cross_entropy_with_logits(logits, targets, reduction="none")).mean()
