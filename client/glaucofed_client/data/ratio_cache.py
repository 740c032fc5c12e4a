"""Cup-to-disc ratios of cached crops. They do not depend on the model, so a study measures each crop once."""

from collections.abc import Sequence

from torch import Tensor

from glaucofed_client.discs.segmenter import compute_vertical_ratio, get_shared_segmenter
from glaucofed_client.photographs.cache import CachedCrop


class RatioCache:
    """Holds the ratios of crops that are all decoded at one size.

    Args:
        crop_diameters: The side length of the crops, in disc diameters.
    """

    def __init__(self, crop_diameters: float) -> None:
        self._crop_diameters = crop_diameters
        self._ratios: dict[tuple[CachedCrop, ...], Tensor] = {}

    def get_ratios(self, keys: Sequence[CachedCrop], crops: Tensor) -> Tensor:
        """Return the vertical cup-to-disc ratio of each crop, on the device of `crops`.

        Args:
            keys: Identifies each of `crops`. The whole batch is the cache's key, because rounding depends on it.
            crops: uint8 values, as image, row, column, channel.
        """
        if (key := tuple(keys)) not in self._ratios:
            logits = get_shared_segmenter(crops.device)(crops, self._crop_diameters)
            self._ratios[key] = compute_vertical_ratio(logits)
        return self._ratios[key]
