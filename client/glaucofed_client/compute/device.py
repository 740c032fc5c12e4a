"""Selection of the compute device and its numeric precision."""

import ctypes
import logging
import platform
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass
from functools import cache

import torch

from glaucofed_common.core.errors import GlaucofedError
from glaucofed_common.models.classifier import Classifier
from glaucofed_common.settings.machine import Machine

STUDY_MEMORY_HINT = "Lower training.batch_size or input_size"

# Parameter numbers of glibc's `mallopt`.
_M_TRIM_THRESHOLD = -1
_M_TOP_PAD = -2
_M_MMAP_THRESHOLD = -3


@dataclass(frozen=True)
class Device:
    """A torch device and the data type of its autocast regions. float32 disables autocast."""

    torch_device: torch.device
    precision: torch.dtype

    def with_full_precision(self) -> "Device":
        """Return the same device with float32 precision."""
        return Device(self.torch_device, torch.float32)

    def move_network(self, network: Classifier) -> Classifier:
        """Move a network to this device, in channels-last memory format, and return it.

        Args:
            network: The network, which is modified in place.
        """
        return network.to(self.torch_device).to(memory_format=torch.channels_last)

    def autocast(self) -> torch.autocast:
        """Return a `torch.autocast` context for this device and precision."""
        is_mixed = self.precision != torch.float32
        return torch.autocast(self.torch_device.type, self.precision if is_mixed else None, enabled=is_mixed)

    def configure_kernels(self) -> AbstractContextManager[None]:
        """Return a context in which cuDNN is deterministic and does not compute float32 as TF32.

        Determinism makes a resumed round produce the same weights as the interrupted one.
        """
        if self.torch_device.type != "cuda":
            return nullcontext()
        return torch.backends.cudnn.flags(enabled=True, deterministic=True, allow_tf32=False)

    def __str__(self) -> str:
        return f"{self.torch_device}, {str(self.precision).removeprefix('torch.')}"


class OutOfMemoryError(GlaucofedError):
    """An allocation failed on the GPU."""


@contextmanager
def translate_memory_errors(hint: str = "Close other programs that use it, or pass --device cpu") -> Iterator[None]:
    """Convert torch's allocation failures to an error for the user. This is also a decorator.

    Args:
        hint: The fix that the message suggests, without a final period.

    Raises:
        OutOfMemoryError: If the enclosed code runs out of GPU memory.
    """
    try:
        yield
    except RuntimeError as error:
        # MPS, and CUDA during initialization, raise a plain RuntimeError.
        if isinstance(error, torch.OutOfMemoryError) or "out of memory" in str(error):
            raise OutOfMemoryError(f"The GPU ran out of memory. {hint}.") from error
        raise


def select_device(machine: Machine) -> Device:
    """Resolve `machine.device`. The value `auto` selects the first working device of CUDA, MPS and the CPU.

    Args:
        machine: Its `mixed_precision` applies only to hardware that has instructions for a 16-bit type.

    Raises:
        GlaucofedError: If the requested device does not exist or cannot run a kernel.
    """
    available_names = [f"cuda:{index}" for index in range(torch.cuda.device_count())]
    available_names += ["mps", "cpu"] if torch.backends.mps.is_available() else ["cpu"]
    name = "cuda:0" if machine.device == "cuda" else machine.device
    if name == "auto":
        name = _select_working_device(tuple(available_names))
    if name not in available_names:
        raise GlaucofedError(
            f"This machine has no device {machine.device!r}. Choose from: auto, {', '.join(available_names)}."
        )
    if failure := _probe_device(name):
        raise GlaucofedError(f"{failure} Or pass --device cpu.")
    _configure_allocator()
    torch_device = torch.device(name)
    return Device(torch_device, _select_precision(torch_device) if machine.mixed_precision else torch.float32)


def _select_precision(torch_device: torch.device) -> torch.dtype:
    if torch_device.type == "cuda":
        major_version, _ = torch.cuda.get_device_capability(torch_device)
        return torch.bfloat16 if major_version >= 8 else torch.float16 if major_version == 7 else torch.float32
    has_native_bfloat16 = torch_device.type == "cpu" and torch.cpu.get_capabilities().get("avx512_bf16", False)
    return torch.bfloat16 if has_native_bfloat16 else torch.float32


@cache
def _select_working_device(names: tuple[str, ...]) -> str:
    for name in names[:-1]:
        if not (failure := _probe_device(name)):
            return name
        logging.getLogger(__name__).warning("%s The next device is used instead.", failure)
    return names[-1]


def _probe_device(name: str) -> str | None:
    """Run one kernel and describe its failure. torch also lists GPUs for which its build has no kernels."""
    try:
        torch.ones(1, device=name).add_(1).item()
    except RuntimeError as error:
        cause = str(error).splitlines()[0]
        return f"torch {torch.__version__} cannot use {name} ({cause}). Install a build of torch that supports it."
    return None


def _configure_allocator() -> None:
    """Make glibc retain freed memory. By default it unmaps each large tensor, so every step incurs page faults."""
    if platform.libc_ver()[0] == "glibc":
        mallopt = ctypes.CDLL(None).mallopt
        mallopt(_M_TRIM_THRESHOLD, 2**30)
        mallopt(_M_MMAP_THRESHOLD, 2**28)
        mallopt(_M_TOP_PAD, 2**26)  # Without this, the heaps of other threads are still released.
