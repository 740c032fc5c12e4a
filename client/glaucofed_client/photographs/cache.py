"""The on-disk cache of crops. Each image is decoded once, and memory does not grow with the number of images."""

import hashlib
import os
import weakref
from collections.abc import Generator, Iterable, Mapping, Sequence
from contextlib import closing, suppress
from dataclasses import astuple, dataclass
from pathlib import Path
from typing import Any, Literal, NamedTuple

import numpy as np
import torch

from glaucofed_client.discs.disc import Disc
from glaucofed_client.discs.localizer import CPU
from glaucofed_client.imaging.errors import ImageRejectedError, ImageRejection
from glaucofed_client.imaging.parallel import map_in_parallel
from glaucofed_client.imaging.pixels import Pixels
from glaucofed_client.photographs.crops import Appearance, Crop, crop_pixels
from glaucofed_client.photographs.database import append_checksum, has_valid_checksum, open_database
from glaucofed_client.photographs.duplicate_index import DuplicateIndex
from glaucofed_client.photographs.preprocessor import Preprocessor
from glaucofed_client.photographs.similarity import DuplicatePair
from glaucofed_common.core.enums import LocalizerMethod
from glaucofed_common.core.errors import GlaucofedError
from glaucofed_common.core.progress import SILENT, Progress

_SCHEMA = """
CREATE TABLE IF NOT EXISTS files (path, mark, stamp, problem, digest, key, format, checksum, PRIMARY KEY (path, mark));
CREATE TABLE IF NOT EXISTS crops (
    key TEXT PRIMARY KEY, padding, x, y, diameter, confidence, width, height, red, green, blue,
    defect, is_legacy_rejected, checksum, signature, signature_checksum, encoded, encoded_checksum
);
"""
# These can result from a transient failure, such as an I/O error or a decoder's failed allocation.
_UNCACHED_REJECTIONS = (ImageRejection.UNREADABLE, ImageRejection.CORRUPT)

_BlobColumn = Literal["encoded", "signature"]


@dataclass(frozen=True, slots=True)
class CachedCrop:
    """The fields of a `Crop` without its pixels and its signature, which `CropCache` loads on request.

    `is_corrected` is true if a user specified the disc. `key` identifies the crop in its cache.
    """

    digest: str
    padding: float
    disc: Disc
    appearance: Appearance
    format: str
    is_corrected: bool
    key: str = ""
    defect: ImageRejection | None = None
    is_legacy_rejected: bool = False


class _FileVersion(NamedTuple):
    """The columns `path`, `mark` and `stamp` of the table `files`.

    A file has a second row, with the hash of its bytes as `path` and an empty `stamp`. That row identifies the file
    without decoding after it is moved, copied or touched.
    """

    path: bytes
    correction: str  # describes the corrected disc, and is empty without one
    stat_summary: str


class _ProcessedFile(NamedTuple):
    content_version: _FileVersion | None
    result: Crop | ImageRejection | None  # None if the cache has a row for `content_version`


class CropCache:
    """Stores crops in SQLite, keyed by the image's digest followed by its variant and its corrected disc.

    Every value is verified against a checksum when it is read. A corrupt crop is regenerated from its image.

    Args:
        directory: The machine's cache directory.
        crop_diameters: The side length of a crop, in disc diameters.
        method: The disc localizer.
        device: Runs the localizer.

    Raises:
        sqlite3.Error: If the database file is not valid or cannot be written.
    """

    def __init__(
        self, directory: Path, crop_diameters: float, method: LocalizerMethod, device: torch.device = CPU
    ) -> None:
        self._preprocessor = Preprocessor(crop_diameters, method, keep_ungradable=True, device=device)
        self._keys_by_digest: dict[str, str] = {}
        self._sources_by_key: dict[str, tuple[Path, Disc | None]] = {}
        self._database = open_database(directory / "crops", crop_diameters, method)
        weakref.finalize(self, self._database.close)
        self._database.executescript(_SCHEMA)
        self._duplicate_index = DuplicateIndex(self._database)

    def prepare_crop(self, path: Path) -> CachedCrop | ImageRejection:
        """Return the result of `prepare_crops` for the single file `path`.

        Args:
            path: An image file.
        """
        return self.prepare_crops([path], SILENT)[0]

    def prepare_crops(
        self,
        paths: Sequence[Path],
        progress: Progress,
        description: str = "Finding discs",
        discs: Mapping[Path, Disc] | None = None,
        *,
        keep_ungradable: bool = False,
    ) -> list[CachedCrop | ImageRejection]:
        """Return a crop or a rejection for each path, and process the files that are not yet cached.

        Args:
            paths: The image files.
            progress: Advances once for each path.
            description: The task's name in `progress`.
            discs: Corrected discs by path. From then on, this instance returns the corrected crops for their digests.
            keep_ungradable: Whether an ungradable image gives a crop with a `defect`, instead of a rejection.

        Raises:
            GlaucofedError: If memory runs out.
        """
        discs = discs or {}
        versions = [_read_file_version(path, discs.get(path)) for path in paths]
        cached_results = [self._load_result(version) if version else ImageRejection.UNREADABLE for version in versions]
        uncached_paths = [path for path, result in zip(paths, cached_results, strict=True) if result is None]
        results = []
        with closing(self._process_files(uncached_paths, discs)) as processed_files:
            for index in progress.track(description, range(len(paths))):
                path, version, result = paths[index], versions[index], cached_results[index]
                if version and result is None:
                    result = self._store_file(path, discs.get(path), version, next(processed_files))
                if isinstance(result, CachedCrop):
                    self._sources_by_key[result.key] = path, discs.get(path)
                    if result.is_corrected or not self._is_corrected(result.digest):
                        self._keys_by_digest[result.digest] = result.key
                    if result.defect and not keep_ungradable:
                        result = result.defect
                results.append(result or ImageRejection.UNREADABLE)
        return results

    def load_pixels(self, digests: Sequence[str], size: int) -> Pixels:
        """Return decoded crops with shape (len(digests), size, size, 3).

        Args:
            digests: The digests of prepared images.
            size: The side length of each crop, in pixels.

        Raises:
            GlaucofedError: If a crop is corrupt and its image has changed or is missing.
        """
        return np.stack([crop_pixels(encoded, size) for encoded in self.load_encoded(digests)])

    def load_encoded(self, digests: Sequence[str]) -> list[bytes]:
        """Return the verified JPEG bytes of crops, for `crop_pixels`.

        Args:
            digests: The digests of prepared images.

        Raises:
            GlaucofedError: If a crop is corrupt and its image has changed or is missing.
        """
        return [self._load_or_regenerate_blob("encoded", self._get_key(digest)) for digest in digests]

    def load_signatures(self, digests: Iterable[str]) -> dict[str, bytes]:
        """Return signatures by digest, for `find_similar_pairs`.

        Args:
            digests: The digests to look up. Those for which the cache has no valid signature are omitted.

        Raises:
            GlaucofedError: If the crop of a prepared image is corrupt and the image has changed.
        """
        signatures = {}
        for digest in digests:
            if key := self._keys_by_digest.get(digest):
                signatures[digest] = self._load_or_regenerate_blob("signature", key)
                continue
            # A key continues its digest with a space, and "!" is the next character.
            query = "SELECT key FROM crops WHERE key >= ? AND key < ? ORDER BY key LIMIT 1"
            row = self._database.execute(query, (digest, f"{digest}!")).fetchone()
            if row and (signature := self._load_blob("signature", row[0])):
                signatures[digest] = signature
        return signatures

    def find_duplicate_pairs(self, digests: Sequence[str]) -> list[DuplicatePair]:
        """Return the pairs of digests that are copies of one image, or repeat images of one eye.

        Args:
            digests: The digests of prepared images.

        Raises:
            GlaucofedError: If a signature is corrupt and its image has changed or is missing.
        """
        digests_by_key = {self._get_key(digest): digest for digest in digests}
        while True:
            try:
                pairs = self._duplicate_index.find_pairs(digests_by_key, self._load_indexed_signatures)
            except _CorruptSignatureError as error:
                # The repair commits, so it runs after the index has rolled back its transaction.
                if error.key in digests_by_key:
                    self._regenerate_crop(error.key)
                else:
                    with self._database:
                        self._database.execute("DELETE FROM crops WHERE key = ?", (error.key,))
                        self._duplicate_index.remove_key(error.key)
            else:
                return [
                    DuplicatePair(digests_by_key[first], digests_by_key[second], is_copy)
                    for first, second, is_copy in pairs
                ]

    def _process_files(
        self, paths: Sequence[Path], discs: Mapping[Path, Disc]
    ) -> Generator[_ProcessedFile | ImageRejection, None, None]:
        """Hash each file, and crop it unless the cache has a file with the same bytes."""
        known_contents = set(self._database.execute("SELECT path, mark, stamp FROM files WHERE stamp = ''"))
        _ = self._preprocessor.localizer  # The workers would race to load it.

        def process_file(path: Path) -> _ProcessedFile:
            disc = discs.get(path)
            if (content_version := _read_content_version(path, disc)) in known_contents:
                return _ProcessedFile(content_version, None)
            try:
                return _ProcessedFile(content_version, self._preprocessor.process_image(path, disc))
            except ImageRejectedError as error:
                return _ProcessedFile(content_version, error.reason)

        yield from map_in_parallel(process_file, paths)

    def _store_file(
        self, path: Path, disc: Disc | None, version: _FileVersion, processed_file: _ProcessedFile | ImageRejection
    ) -> CachedCrop | ImageRejection | None:
        assert isinstance(processed_file, _ProcessedFile)
        content_version, new_result = processed_file
        result = new_result or (self._load_result(content_version) if content_version else None)
        if not result:  # The cached row is corrupt.
            (result,) = self._preprocessor.process_images([path], {path: disc} if disc else None)
        # If the file changed while it was read, the hash and the result may be of different bytes.
        if content_version and _read_file_version(path, disc) == version:
            return self._store_result([version, content_version], result)
        return self._store_result([version], result)

    def _is_corrected(self, digest: str) -> bool:
        return digest in self._keys_by_digest and self._sources_by_key[self._keys_by_digest[digest]][1] is not None

    def _get_key(self, digest: str) -> str:
        return self._keys_by_digest.get(digest, digest)

    def _load_or_regenerate_blob(self, column: _BlobColumn, key: str) -> bytes:
        return self._load_blob(column, key) or bytes(getattr(self._regenerate_crop(key), column))

    def _load_blob(self, column: _BlobColumn, key: str) -> bytes | None:
        row = self._database.execute(f"SELECT {column}, {column}_checksum FROM crops WHERE key = ?", (key,)).fetchone()
        return row[0] if has_valid_checksum(row) else None

    def _load_indexed_signatures(self, keys: Sequence[str]) -> list[bytes]:
        signatures = []
        for key in keys:
            if not (signature := self._load_blob("signature", key)):
                raise _CorruptSignatureError(key)
            signatures.append(signature)
        return signatures

    def _regenerate_crop(self, key: str) -> Crop:
        if source := self._sources_by_key.get(key):
            path, disc = source
            (crop,) = self._preprocessor.process_images([path], {path: disc} if disc else None)
            version = _read_file_version(path, disc)
            if isinstance(crop, Crop) and version and _build_key(crop, version) == key:
                with self._database:
                    self._store_crop(key, crop)
                return crop
        with self._database:
            self._database.execute("DELETE FROM crops WHERE key = ?", (key,))
        raise GlaucofedError(
            f"The cached crop of {source[0] if source else key} is corrupt, and the photograph has changed or is "
            "missing. Run the command again."
        )

    def _load_result(self, version: _FileVersion) -> CachedCrop | ImageRejection | None:
        query = "SELECT * FROM files WHERE path = ? AND mark = ? AND stamp = ?"
        row = self._database.execute(query, version).fetchone()
        if not has_valid_checksum(row):
            return None
        rejection_name, digest, key, image_format = row[len(version) : -1]
        if rejection_name:
            return ImageRejection[str(rejection_name)]
        if not (measurements := self._load_measurements(key)):
            return None
        padding, x, y, diameter, confidence, width, height, *colour, defect_name, is_legacy_rejected = measurements
        disc, appearance = Disc(x, y, diameter, confidence), Appearance(int(width), int(height), *colour)
        is_corrected, defect = bool(version.correction), ImageRejection[defect_name] if defect_name else None
        return CachedCrop(
            digest, padding, disc, appearance, image_format, is_corrected, key, defect, bool(is_legacy_rejected)
        )

    def _load_measurements(self, key: str) -> Sequence[Any] | None:
        query = """SELECT key, padding, x, y, diameter, confidence, width, height, red, green, blue, defect,
            is_legacy_rejected, checksum FROM crops WHERE key = ?"""
        row = self._database.execute(query, (key,)).fetchone()
        return row[1:-1] if has_valid_checksum(row) else None

    def _store_result(
        self, versions: Sequence[_FileVersion], result: Crop | CachedCrop | ImageRejection
    ) -> CachedCrop | ImageRejection | None:
        if isinstance(result, ImageRejection) and result in _UNCACHED_REJECTIONS:
            return result
        with self._database:
            values: tuple[str | None, ...]
            if isinstance(result, Crop):
                key = _build_key(result, versions[0])
                if not self._load_measurements(key):
                    self._store_crop(key, result)
                values = (None, result.digest, key, result.format)
            elif isinstance(result, CachedCrop):
                values = (None, result.digest, result.key, result.format)
            else:
                values = (result.name, None, None, None)
            rows = [append_checksum((*version, *values)) for version in versions]
            self._database.executemany("INSERT OR REPLACE INTO files VALUES (?, ?, ?, ?, ?, ?, ?, ?)", rows)
            return self._load_result(versions[0])

    def _store_crop(self, key: str, crop: Crop) -> None:
        measurements = map(float, (crop.padding, *astuple(crop.disc), *crop.appearance))
        row = (
            *append_checksum(
                (key, *measurements, crop.defect.name if crop.defect else None, int(crop.is_legacy_rejected))
            ),
            *append_checksum([crop.signature]),
            *append_checksum([crop.encoded]),
        )
        self._database.execute(f"INSERT OR REPLACE INTO crops VALUES ({', '.join('?' * len(row))})", row)


class _CorruptSignatureError(Exception):
    def __init__(self, key: str) -> None:
        super().__init__(key)
        self.key = key


def _build_key(crop: Crop, version: _FileVersion) -> str:
    return crop.digest + crop.variant + version.correction


def _read_file_version(path: Path, disc: Disc | None) -> _FileVersion | None:
    try:
        stat = path.stat()
    except OSError:
        return None
    stat_summary = f"{stat.st_size} {stat.st_mtime_ns} {stat.st_ctime_ns}"
    return _FileVersion(os.fsencode(path.resolve()), _format_correction(disc), stat_summary)


def _read_content_version(path: Path, disc: Disc | None) -> _FileVersion | None:
    with suppress(OSError):
        if path.is_file():  # Opening a named pipe would block.
            with path.open("rb") as file:
                return _FileVersion(hashlib.file_digest(file, "sha256").digest(), _format_correction(disc), "")
    return None


def _format_correction(disc: Disc | None) -> str:
    return f" at {disc.x} {disc.y} {disc.diameter}" if disc else ""
