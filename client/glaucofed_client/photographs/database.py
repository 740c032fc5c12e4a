"""The crop cache's SQLite files and the checksums of their rows.

There is one file for each cropping version, localizer and `crop_diameters`.
"""

import re
import sqlite3
import time
import zlib
from collections.abc import Sequence
from contextlib import closing, suppress
from datetime import timedelta
from pathlib import Path

from filelock import FileLock

from glaucofed_client.discs.methods import get_localizer_version
from glaucofed_common.core.enums import LocalizerMethod
from glaucofed_common.core.storage import create_private_directory

# Increment this whenever the same file would give another crop or rejection, or the schema changes.
_CROPPING_VERSION = 6
_MAX_IDLE_TIME = timedelta(days=60)
_BUSY_TIMEOUT_SECONDS = 60
_FILE_NAME = re.compile(r"(?P<version>\d+)-(?P<localizer>.+)-[\d.]+\.sqlite")


def open_database(directory: Path, crop_diameters: float, method: LocalizerMethod) -> sqlite3.Connection:
    """Open the database for these crop settings, and delete the obsolete databases beside it.

    Args:
        directory: The directory of the databases. It is created with access for its owner only.
        crop_diameters: The side length of a crop, in disc diameters.
        method: The disc localizer.

    Raises:
        sqlite3.Error: If the file is not a valid database or cannot be written.
    """
    file_name = f"{_CROPPING_VERSION}-{get_localizer_version(method)}-{crop_diameters}.sqlite"
    path = create_private_directory(directory) / file_name
    # The lock prevents deletion between opening a file and the first query, which takes SQLite's own shared lock.
    with FileLock(directory / ".lock", mode=0o600):
        path.touch(0o600)  # The modification time records the last use.
        connection = sqlite3.connect(path, timeout=_BUSY_TIMEOUT_SECONDS)
        connection.executescript(
            "PRAGMA journal_mode = WAL; PRAGMA synchronous = NORMAL; SELECT count(*) FROM sqlite_master;"
        )
        for other_path in directory.glob("*.sqlite"):
            if other_path != path and _is_obsolete(other_path):
                _delete_unless_open(other_path)
    return connection


def append_checksum(values: Sequence[object]) -> Sequence[object]:
    """Return `values` followed by their CRC-32. SQLite verifies its own structure, but not the stored values.

    Args:
        values: The columns of a row. Each must have a type that SQLite returns unchanged.
    """
    checksum = 0
    for value in values:
        checksum = zlib.crc32(value if isinstance(value, bytes) else f"{value!r},".encode(), checksum)
    return (*values, checksum)


def has_valid_checksum(row: Sequence[object] | None) -> bool:
    """Return whether `row` exists and ends with the checksum of its other values.

    Args:
        row: A database row, or None if the query found none.
    """
    return row is not None and append_checksum(row[:-1])[-1] == row[-1]


def _is_obsolete(path: Path) -> bool:
    if not (match := _FILE_NAME.fullmatch(path.name)):
        return False
    version = int(match["version"])
    return (
        version < _CROPPING_VERSION
        or (version == _CROPPING_VERSION and match["localizer"] not in map(get_localizer_version, LocalizerMethod))
        or time.time() - path.stat().st_mtime > _MAX_IDLE_TIME.total_seconds()
    )


def _delete_unless_open(path: Path) -> None:
    try:
        with closing(sqlite3.connect(path, timeout=0)) as connection:
            # Leaving WAL mode fails with SQLITE_BUSY while any other connection is open, even an idle one.
            connection.execute("PRAGMA journal_mode = DELETE")
    except sqlite3.DatabaseError as error:
        if error.sqlite_errorcode not in (sqlite3.SQLITE_NOTADB, sqlite3.SQLITE_CORRUPT):
            return
    with suppress(PermissionError):  # Windows cannot delete a file that another program has open.
        for suffix in ("-wal", "-shm", ""):
            path.with_name(path.name + suffix).unlink(missing_ok=True)
