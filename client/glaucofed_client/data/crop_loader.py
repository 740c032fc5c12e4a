"""Batches of decoded crops on the training device."""

from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor

import torch
from torch import Tensor

from glaucofed_client.photographs.cache import CachedCrop, CropCache
from glaucofed_client.photographs.crops import crop_pixels

CropReference = tuple[CropCache, CachedCrop]

_HOST_CAPACITY_BYTES = 1_000_000_000
_GPU_MEMORY_FRACTION = 0.2
_PREFETCHED_BATCHES = 3
_MAX_WORKERS = 8


class CropLoader:
    """Holds decoded crops on the device as uint8, up to a capacity, and prefetches the remaining ones.

    A trainer has one loader for all its sites, so memory does not grow with the number of sites.

    Args:
        input_size: The side length of a decoded crop, in pixels.
        device: The device of the batches.
        capacity_bytes: The limit on resident crops. The default is a fifth of a GPU's memory, or 1 GB on the host.
    """

    def __init__(self, input_size: int, device: torch.device, capacity_bytes: int | None = None) -> None:
        self._input_size, self._device, self._is_cuda = input_size, device, device.type == "cuda"
        if capacity_bytes is None:
            capacity_bytes = _get_default_capacity(device)
        self._max_resident_count = capacity_bytes // (3 * input_size**2)
        self._resident: dict[CachedCrop, Tensor] = {}

    @property
    def resident_bytes(self) -> int:
        """The size of the crops that are held on the device."""
        return sum(pixels.nbytes for pixels in self._resident.values())

    def load_batches(self, batches: Iterable[Sequence[CropReference]]) -> Iterator[Tensor]:
        """Yield each batch as image, row, column, channel, while threads decode the next few.

        Args:
            batches: The crops of each batch, each with the cache that stores it.
        """
        pending: deque[tuple[Sequence[CropReference], dict[CachedCrop, Future[Tensor]]]] = deque()
        with ThreadPoolExecutor(min(torch.get_num_threads(), _MAX_WORKERS)) as pool:
            for batch in batches:
                missing = {crop: cache for cache, crop in batch if crop not in self._resident}
                # A SQLite connection serves one thread, so only the decoding moves to the pool.
                encoded = {crop: cache.load_encoded([crop.digest])[0] for crop, cache in missing.items()}
                pending.append((batch, {crop: pool.submit(self._decode_crop, data) for crop, data in encoded.items()}))
                if len(pending) > _PREFETCHED_BATCHES:
                    yield self._stack_batch(*pending.popleft())
            while pending:
                yield self._stack_batch(*pending.popleft())

    def _decode_crop(self, encoded: bytes) -> Tensor:
        pixels = torch.from_numpy(crop_pixels(encoded, self._input_size))
        return pixels.pin_memory() if self._is_cuda else pixels

    def _stack_batch(self, batch: Sequence[CropReference], decoded: dict[CachedCrop, Future[Tensor]]) -> Tensor:
        loaded = {
            crop: future.result().to(self._device, non_blocking=self._is_cuda) for crop, future in decoded.items()
        }
        for crop, pixels in loaded.items():
            if len(self._resident) < self._max_resident_count:
                self._resident[crop] = pixels
        return torch.stack([loaded[crop] if crop in loaded else self._resident[crop] for _, crop in batch])


def _get_default_capacity(device: torch.device) -> int:
    if device.type != "cuda":
        return _HOST_CAPACITY_BYTES
    return int(_GPU_MEMORY_FRACTION * torch.cuda.get_device_properties(device).total_memory)
