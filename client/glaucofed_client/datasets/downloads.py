"""Download public datasets. A dataset's directory is created atomically, once its class counts are verified."""

import logging
import zlib
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryDirectory
from zipfile import BadZipFile, ZipFile

import pooch

from glaucofed_client.datasets.catalog import detect_layout
from glaucofed_client.datasets.dataset import Dataset, Download
from glaucofed_client.labels.entries import count_labels
from glaucofed_client.labels.listing import list_entries
from glaucofed_common import VERSION
from glaucofed_common.core.errors import GlaucofedError
from glaucofed_common.core.progress import Progress

_MEGABYTE = 1_000_000
_CHUNK_SIZE = 2**16
# Some repositories respond with status 403 to the default User-Agent of requests.
_HEADERS = {"User-Agent": f"glaucofed/{VERSION}"}


def fetch_datasets(datasets: Sequence[Dataset], output_directory: Path, progress: Progress) -> list[Path]:
    """Download each dataset, or verify it if its directory exists, and return the directories.

    Args:
        datasets: The datasets to fetch.
        output_directory: Gets a subdirectory for each dataset.
        progress: Receives the download progress and each dataset's terms.

    Raises:
        GlaucofedError: After all datasets have been tried, if any failed or needs a manual download.
    """
    errors = []
    for dataset in datasets:
        try:
            _fetch_dataset(dataset, output_directory / dataset.name, progress)
        except GlaucofedError as error:
            errors.append(f"{dataset.name}: {error}")
    if errors:
        raise GlaucofedError("\n".join(errors))
    return [output_directory / dataset.name for dataset in datasets]


def _fetch_dataset(dataset: Dataset, directory: Path, progress: Progress) -> None:
    instructions = dataset.format_instructions(directory)
    if dataset.variants and directory.exists() and any(directory.iterdir()):
        _check_counts(dataset, directory, f"{directory} was not modified. To download it again, move or delete it.")
    elif dataset.download:
        directory.parent.mkdir(parents=True, exist_ok=True)
        # The staging directory is hidden, so that site discovery skips it.
        with TemporaryDirectory(prefix=f".{dataset.name}-", dir=directory.parent) as staging_directory:
            extracted_directory = Path(staging_directory) / dataset.name
            hint = f"Try again, or download it manually: {instructions}"
            progress_bar = _ProgressBar(progress, f"{dataset.name}: downloading, in MB")
            try:
                _download_and_extract(dataset.download, extracted_directory, progress_bar)
            except (OSError, ValueError, BadZipFile, zlib.error) as error:
                raise GlaucofedError(f"Cannot fetch {dataset.download.url}: {error}\n  {hint}") from error
            _check_counts(dataset, extracted_directory, hint)
            if directory.exists():
                directory.rmdir()
            extracted_directory.rename(directory)
    else:
        raise GlaucofedError(f"It has no open, direct link. {instructions} Terms: {dataset.terms}.")
    progress.note(
        f"{directory} has the published {dataset.glaucoma} glaucoma and {dataset.normal} normal photographs.\n"
        f"  Terms: {dataset.terms}. Cite: {dataset.citation}"
    )


@dataclass
class _ProgressBar:
    """Adapts `Progress` to the tqdm interface that pooch calls. `total` is in bytes, and pooch sets it."""

    progress: Progress
    description: str
    total: int = 0
    byte_count: int = 0

    def update(self, size: int) -> None:
        self.byte_count += size
        if self.byte_count < self.total:
            self.progress.update(self.description, self.byte_count // _MEGABYTE, self.total // _MEGABYTE + 1)

    def reset(self) -> None:
        self.total = min(self.total, self.byte_count) or self.byte_count

    def close(self) -> None:
        total_megabytes = self.total // _MEGABYTE + 1
        self.progress.update(self.description, total_megabytes, total_megabytes)


def _download_and_extract(download: Download, directory: Path, progress_bar: _ProgressBar) -> None:
    pooch.get_logger().setLevel(logging.WARNING)
    downloader = pooch.HTTPDownloader(progressbar=progress_bar, chunk_size=_CHUNK_SIZE, headers=_HEADERS)
    path = pooch.retrieve(download.url, download.checksum, "download.zip", directory.parent, downloader=downloader)
    directory.mkdir()
    with ZipFile(path) as archive:
        archive.extractall(directory)


def _check_counts(dataset: Dataset, directory: Path, hint: str) -> None:
    try:
        counts = count_labels(entry for entry in list_entries(directory, detect_layout(directory)) if not entry.problem)
    except GlaucofedError as error:
        raise GlaucofedError(f"Its files are not in the published layout: {error}\n  {hint}") from error
    if (counts.glaucoma, counts.normal) != (dataset.glaucoma, dataset.normal):
        raise GlaucofedError(
            f"It has {counts.glaucoma} glaucoma and {counts.normal} normal photographs, where {dataset.glaucoma} and "
            f"{dataset.normal} are published.\n  {hint}"
        )
