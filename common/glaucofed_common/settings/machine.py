"""The settings of one machine. They are never sent, and are not part of a study."""

import os
from pathlib import Path

import platformdirs
from pydantic import Field

from glaucofed_common.core.schema import ImmutableModel


def _get_directory(variable: str, default: Path) -> Path:
    return Path(os.environ.get(variable) or default)


class Machine(ImmutableModel):
    """The device and the local paths that a command uses."""

    device: str = "auto"
    """`auto`, `cpu`, `mps`, `cuda` or `cuda:N`."""
    mixed_precision: bool = True
    """Train in 16-bit precision on hardware where that is faster."""
    weights: Path | None = None
    """A file of pretrained weights for the backbone, in place of the hub's."""
    initial_model: Path | None = None
    """A model file that every arm of a study starts from, instead of the backbone's pretrained weights."""
    cache: Path = Field(
        default_factory=lambda: _get_directory("GLAUCOFED_CACHE", platformdirs.user_cache_path("glaucofed"))
    )
    """The directory of the crop cache. It holds patient data, and can be deleted at any time."""
    state: Path = Field(
        default_factory=lambda: _get_directory("GLAUCOFED_STATE", platformdirs.user_data_path("glaucofed"))
    )
    """The directory that records each site's split assignments, and the patients that each model was trained on."""
