"""The pipeline from files to per-crop results, in batches."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from itertools import batched
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from glaucofed_client.compute.executor import INFERENCE_BATCH_SIZE
from glaucofed_client.discs.disc import Disc
from glaucofed_client.imaging.errors import ImageRejection
from glaucofed_client.imaging.parallel import map_in_parallel
from glaucofed_client.photographs.crops import Crop, crop_pixels
from glaucofed_client.photographs.preprocessor import Preprocessor


def map_crop_batches[Result](
    function: Callable[[Sequence[Crop]], Sequence[Result]],
    preprocessor: Preprocessor,
    image_paths: Sequence[Path],
    device: torch.device,
    discs: Mapping[Path, Disc] | None = None,
) -> Iterator[tuple[Crop, Result] | ImageRejection]:
    """Yield each file's crop with its result, or the reason that it has no crop, in order.

    Args:
        function: Maps a nonempty batch of crops to one result for each.
        preprocessor: Makes the crops.
        image_paths: The files.
        device: The device on which `function` computes.
        discs: Corrected discs by path, to use instead of the localizer's.
    """

    def process_batch(batch: Sequence[Crop | ImageRejection]) -> list[tuple[Crop, Result] | ImageRejection]:
        valid_crops = [crop for crop in batch if isinstance(crop, Crop)]
        results = iter(function(valid_crops) if valid_crops else ())
        return [(crop, next(results)) if isinstance(crop, Crop) else crop for crop in batch]

    batches = batched(preprocessor.process_images(image_paths, discs), INFERENCE_BATCH_SIZE)
    # On the CPU, each core runs its own batch. Threads that shared one batch would busy-wait for the cores that are
    # still preprocessing.
    for results in map_in_parallel(process_batch, batches) if device.type == "cpu" else map(process_batch, batches):
        assert not isinstance(results, ImageRejection)
        yield from results


def decode_crops(crops: Sequence[Crop], size: int) -> Tensor:
    """Return uint8 values on the host, as image, row, column, channel.

    Args:
        crops: At least one crop.
        size: The side length of each decoded crop.
    """
    return torch.from_numpy(np.stack([crop_pixels(crop.encoded, size) for crop in crops]))
