"""List and download the public datasets."""

from __future__ import annotations

from collections.abc import Iterable
from pathlib import Path
from typing import TYPE_CHECKING

from glaucofed.api.paths import StrPath
from glaucofed_common.core.progress import SILENT, Progress

if TYPE_CHECKING:
    from glaucofed_client.datasets.dataset import Dataset


def list_datasets() -> list[Dataset]:
    """Return each public dataset's declaration, with its size, terms, citation and source."""
    from glaucofed_client.datasets.catalog import DATASETS

    return list(DATASETS)


def fetch_datasets(names: str | Iterable[str], out: StrPath, *, progress: Progress = SILENT) -> list[Path]:
    """Download public datasets, verify their class counts, and return their directories.

    Args:
        names: One or more names from `list_datasets`.
        out: Gets a subdirectory for each dataset. An existing, non-empty subdirectory is only verified.
        progress: Receives the download progress and each dataset's terms.

    Raises:
        GlaucofedError: If a name is unknown, a download fails, a dataset has no direct link, or its counts differ
            from the published ones.
    """
    from glaucofed_client.datasets import catalog, downloads

    datasets = catalog.select_datasets([names] if isinstance(names, str) else list(names))
    return downloads.fetch_datasets(datasets, Path(out), progress)
