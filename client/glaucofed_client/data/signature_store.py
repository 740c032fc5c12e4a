"""Image signatures in a site's ledger. They persist after the crop cache or the image files are deleted."""

import sqlite3
from collections.abc import Iterable, Iterator, Sequence
from contextlib import closing, contextmanager
from dataclasses import dataclass
from itertools import batched
from pathlib import Path

from glaucofed_client.photographs.cache import CropCache
from glaucofed_common.core.errors import GlaucofedError
from glaucofed_common.core.storage import create_directories

SIGNATURE_BATCH_SIZE = 1024
SIGNATURE_FILE = "signatures-1.sqlite"  # The number is the format version.
_LOCK_TIMEOUT_SECONDS = 60


@dataclass(frozen=True)
class SignatureStore:
    """The signatures in the ledger at `directory`, by image digest. A corrupt file raises `GlaucofedError`."""

    directory: Path

    def list_digests(self) -> set[str]:
        """Return the digests that have a stored signature."""
        with self._open_database() as database:
            return {digest for (digest,) in database.execute("SELECT digest FROM signatures")}

    def import_signatures(self, cache: CropCache, digests: Iterable[str]) -> None:
        """Store the missing signatures.

        Args:
            cache: The source of the signatures.
            digests: The images to store. Those that are not in `cache` are skipped.
        """
        missing_digests = sorted(set(digests) - self.list_digests())
        with self._open_database() as database:
            for batch in batched(missing_digests, SIGNATURE_BATCH_SIZE):
                database.executemany(
                    "INSERT OR IGNORE INTO signatures VALUES (?, ?)", cache.load_signatures(batch).items()
                )

    def load_signatures(self, digests: Sequence[str]) -> dict[str, bytes]:
        """Return the stored signatures.

        Args:
            digests: At most `SIGNATURE_BATCH_SIZE` digests. Those without a signature are omitted from the result.
        """
        query = f"SELECT digest, signature FROM signatures WHERE digest IN ({', '.join('?' * len(digests))})"
        with self._open_database() as database:
            return dict(database.execute(query, digests))

    @contextmanager
    def _open_database(self) -> Iterator[sqlite3.Connection]:
        path = self.directory / SIGNATURE_FILE
        create_directories(self.directory)
        path.touch(0o600)
        try:
            with closing(sqlite3.connect(path, timeout=_LOCK_TIMEOUT_SECONDS)) as database, database:
                database.execute("CREATE TABLE IF NOT EXISTS signatures (digest TEXT PRIMARY KEY, signature BLOB)")
                yield database
        except sqlite3.DatabaseError as error:
            raise GlaucofedError(
                f"Cannot use {path}: {error}. If it is corrupt, restore it from a backup or delete it."
            ) from error
