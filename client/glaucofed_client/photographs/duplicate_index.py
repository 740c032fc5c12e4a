"""The persistent index of duplicate pairs in a crop cache, so that no two images are compared twice."""

import sqlite3
from collections.abc import Callable, Collection, Iterator, Sequence
from functools import partial

import numpy as np

from glaucofed_client.photographs.database import append_checksum, has_valid_checksum
from glaucofed_client.photographs.similarity import (
    DuplicatePair,
    Vectors,
    compute_sketches,
    select_candidates,
    verify_candidates,
)

SignaturesByKeyLoader = Callable[[Sequence[str]], list[bytes]]

_BLOCK_SIZE = 1024
_SCHEMA = """
CREATE TABLE IF NOT EXISTS compared (number INTEGER PRIMARY KEY, key TEXT UNIQUE, sketch BLOB, checksum);
CREATE TABLE IF NOT EXISTS pairs (one INTEGER, other INTEGER, same_photograph INTEGER, checksum);
"""


class DuplicateIndex:
    """Maintains the invariant that every two keys in the table `compared` have been compared.

    Args:
        database: The crop cache's connection.
    """

    def __init__(self, database: sqlite3.Connection) -> None:
        self._database = database
        database.executescript(_SCHEMA)

    def find_pairs(self, keys: Collection[str], load_signatures: SignaturesByKeyLoader) -> list[DuplicatePair]:
        """Index the keys that are new, and return the pairs among `keys`.

        Args:
            keys: The keys of cached crops.
            load_signatures: Returns the signatures of any indexed or new keys. If it raises, the current block of keys
                is rolled back.
        """
        with self._database:
            self._clear_if_corrupt()
        new_keys = sorted(set(keys).difference(key for (key,) in self._database.execute("SELECT key FROM compared")))
        for start in range(0, len(new_keys), _BLOCK_SIZE):
            block_keys = new_keys[start : start + _BLOCK_SIZE]
            sketches = compute_sketches(load_signatures(block_keys))
            with self._database:
                # Without the write lock, two concurrent processes would not compare each other's new images.
                self._database.execute("BEGIN IMMEDIATE")
                self._insert_block(block_keys, sketches, load_signatures)
        rows = self._database.execute("SELECT number, key FROM compared")
        keys_by_id = {row_id: key for row_id, key in rows if key in keys}
        return [
            DuplicatePair(keys_by_id[first_id], keys_by_id[second_id], bool(is_copy))
            for first_id, second_id, is_copy, _ in self._database.execute("SELECT * FROM pairs")
            if first_id in keys_by_id and second_id in keys_by_id
        ]

    def remove_key(self, key: str) -> None:
        """Remove `key` and its pairs, in the caller's transaction. `find_pairs` indexes it again on request.

        Args:
            key: A key that was indexed.
        """
        subquery = "SELECT number FROM compared WHERE key = :key"
        self._database.execute(f"DELETE FROM pairs WHERE one IN ({subquery}) OR other IN ({subquery})", {"key": key})
        self._database.execute("DELETE FROM compared WHERE key = ?", (key,))

    def _clear_if_corrupt(self) -> None:
        queries = "SELECT key, sketch, checksum FROM compared", "SELECT * FROM pairs"
        if not all(has_valid_checksum(row) for query in queries for row in self._database.execute(query)):
            self._database.execute("DELETE FROM compared")
            self._database.execute("DELETE FROM pairs")

    def _insert_block(self, keys: Sequence[str], sketches: Vectors, load_signatures: SignaturesByKeyLoader) -> None:
        def load_by_index(block_keys: Sequence[str], indices: Sequence[int]) -> list[bytes]:
            return load_signatures([block_keys[index] for index in indices])

        (last_indexed_id,) = self._database.execute("SELECT coalesce(max(number), 0) FROM compared").fetchone()
        rows = map(append_checksum, zip(keys, map(bytes, sketches), strict=True))
        self._database.executemany("INSERT OR IGNORE INTO compared (key, sketch, checksum) VALUES (?, ?, ?)", rows)
        for query_ids, query_keys, query_sketches in self._read_blocks(after_id=last_indexed_id):
            for candidate_ids, candidate_keys, candidate_sketches in self._read_blocks(after_id=0):
                is_candidate = select_candidates(query_sketches, candidate_sketches)
                if candidate_ids[-1] > last_indexed_id:
                    # Compare two new keys once, and no key with itself.
                    is_candidate &= np.greater.outer(query_ids, candidate_ids)
                matches = verify_candidates(
                    is_candidate, partial(load_by_index, query_keys), partial(load_by_index, candidate_keys)
                )
                pairs = [(candidate_ids[column], query_ids[row], int(is_copy)) for row, column, is_copy in matches]
                self._database.executemany("INSERT INTO pairs VALUES (?, ?, ?, ?)", map(append_checksum, pairs))

    def _read_blocks(self, *, after_id: int) -> Iterator[tuple[Sequence[int], Sequence[str], Vectors]]:
        query = "SELECT number, key, sketch FROM compared WHERE number > ? ORDER BY number LIMIT ?"
        while rows := self._database.execute(query, (after_id, _BLOCK_SIZE)).fetchall():
            row_ids, keys, sketches = zip(*rows, strict=True)
            yield row_ids, keys, np.frombuffer(b"".join(sketches), np.float32).reshape(len(rows), -1)
            after_id = row_ids[-1]
