"""Atomic file writes, file modes and locks. Killing the process never leaves a partly written file under its name."""

import csv
import hashlib
import io
import os
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from itertools import count
from pathlib import Path
from typing import TextIO

from filelock import FileLock, Timeout

from glaucofed_common.core.errors import GlaucofedError

PARTIAL_SUFFIX = ".partial"
_FORMULA_PREFIXES = ("=", "+", "-", "@", "\t", "\r")


def write_atomically(path: Path, content: bytes | str, *, private: bool = True) -> None:
    """Replace `path` with `content` in one step, and create the missing parent directories.

    Args:
        path: The file to write.
        content: The bytes, or text to encode as UTF-8.
        private: Restrict the file and the new directories to their owner. Pass False only for a file without
            patient data or secrets, whose mode then follows the umask.

    Raises:
        GlaucofedError: If `path` exists and is not a regular file.
    """
    if path.exists() and not path.is_file():
        raise GlaucofedError(
            f"{path} is not a regular file, so it cannot be replaced. Move it, or choose another path."
        )
    create_directories(path.parent, private=private)
    partial_path = path.with_name(path.name + PARTIAL_SUFFIX)
    try:
        # `touch` would not change the mode of a partial file that a killed process left.
        partial_path.unlink(missing_ok=True)
        partial_path.touch(0o600 if private else 0o666)
        with partial_path.open("wb") as file:
            file.write(_encode_content(content))
            file.flush()
            os.fsync(file.fileno())
        partial_path.replace(path)
    finally:
        partial_path.unlink(missing_ok=True)


def write_with_checksum(path: Path, content: bytes | str, *, private: bool = True) -> Path | None:
    """Write a file that users may edit, with a hidden checksum file beside it from which `is_edited` detects edits.

    Args:
        path: The file to write.
        content: The bytes, or text to encode as UTF-8.
        private: As in `write_atomically`.

    Returns:
        The backup of the previous file, if it differed from `content` and did not match a stored checksum.
    """
    encoded_content = _encode_content(content)
    backup_path = _back_up_unverified(path, encoded_content)
    # If the process is killed below, a stale checksum would mark the new file as edited.
    _get_checksum_path(path).unlink(missing_ok=True)
    write_atomically(path, encoded_content, private=private)
    write_atomically(_get_checksum_path(path), _compute_checksum(encoded_content), private=private)
    return backup_path


def remove_with_checksum(path: Path) -> None:
    """Remove a file of `write_with_checksum`, if it exists. A file that may have been edited is backed up first.

    Args:
        path: The file, not its checksum file.
    """
    _back_up_unverified(path, b"")
    path.unlink(missing_ok=True)
    _get_checksum_path(path).unlink(missing_ok=True)


def is_edited(path: Path) -> bool:
    """Return whether the existing file `path` has a stored checksum that differs from its content's.

    Args:
        path: The file, not its checksum file.
    """
    checksum_path = _get_checksum_path(path)
    return checksum_path.exists() and checksum_path.read_bytes() != _compute_checksum(path.read_bytes())


def _back_up_unverified(path: Path, new_content: bytes) -> Path | None:
    if not path.is_file() or (_get_checksum_path(path).exists() and not is_edited(path)):
        return None
    if (old_content := path.read_bytes()) in (b"", new_content):
        return None
    candidates = (path.with_name(f"{path.name}.{number}.bak") for number in count(1))
    backup_path = next(candidate for candidate in candidates if not candidate.exists())
    write_atomically(backup_path, old_content)
    return backup_path


def _get_checksum_path(path: Path) -> Path:
    return path.with_name(f".{path.name}.sha256")


def _compute_checksum(content: bytes) -> bytes:
    return hashlib.sha256(content).hexdigest().encode()


def _encode_content(content: bytes | str) -> bytes:
    return content.encode(errors="backslashreplace") if isinstance(content, str) else content


def create_directories(path: Path, *, private: bool = True) -> None:
    """Create `path` and its missing parents, with mode 0700 if `private`. Existing directories keep their modes.

    Args:
        path: The directory, which may exist.
        private: Whether only the owner may access the new directories.
    """
    for directory in (*reversed(path.parents), path):
        if not directory.is_dir():
            directory.mkdir(0o700 if private else 0o777, exist_ok=True)


def open_private_log(path: Path) -> TextIO:
    """Open `path` for appending with mode 0600, and create its missing parents with mode 0700.

    Args:
        path: The log file, which is created if it is missing.
    """
    create_directories(path.parent)
    path.touch(0o600)
    path.chmod(0o600)
    return path.open("a", errors="backslashreplace")


def create_private_directory(path: Path) -> Path:
    """Create the directory `path` if it is missing, set its mode to 0700 in either case, and return `path`.

    Args:
        path: The directory, which may exist.
    """
    create_directories(path)
    path.chmod(0o700)
    return path


@contextmanager
def acquire_exclusive_lock(lock_path: Path, error_message: str) -> Iterator[None]:
    """Hold an inter-process lock for the duration of the context, without waiting for it.

    Args:
        lock_path: The lock file.
        error_message: The message to raise if the lock is already held.

    Raises:
        GlaucofedError: If the lock is already held.
    """
    try:
        lock = FileLock(lock_path).acquire(blocking=False)
    except Timeout as error:
        raise GlaucofedError(error_message) from error
    with lock:
        yield


def write_csv(
    path: Path, header: Sequence[str], rows: Iterable[Iterable[object]], *, private: bool = True
) -> Path | None:
    """Write a table with `write_with_checksum`.

    Args:
        path: The file to write.
        header: The column names.
        rows: The cells. Floats are rounded to 7 significant digits, and text that starts like a formula is escaped.
        private: As in `write_atomically`.

    Returns:
        The backup of the previous file, if one was made.
    """
    text = io.StringIO()
    writer = csv.writer(text, lineterminator="\n")
    writer.writerow(header)
    writer.writerows(map(_format_cell, row) for row in rows)
    return write_with_checksum(path, text.getvalue(), private=private)


def _format_cell(value: object) -> object:
    # A spreadsheet would evaluate text with a formula prefix. The leading apostrophe marks it as literal text.
    if isinstance(value, str) and value.startswith(_FORMULA_PREFIXES):
        return f"'{value}"
    return float(f"{value:.7g}") if isinstance(value, float) else value
