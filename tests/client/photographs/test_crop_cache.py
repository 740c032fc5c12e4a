"""Integrity and cleanup of the crop cache, and the search for copies."""

import os
import sqlite3
import subprocess
import sys
import time
from contextlib import closing

import numpy as np
import pytest
from PIL import Image

from glaucofed_client.photographs import duplicate_index
from glaucofed_client.photographs.cache import CropCache
from glaucofed_client.photographs.orientations import compute_invariants, correlate_orientations, normalize_patterns
from glaucofed_client.photographs.similarity import (
    compare_signatures,
    compute_sketches,
    find_similar_pairs,
    select_candidates,
)
from glaucofed_common.core.errors import GlaucofedError
from glaucofed_common.core.progress import SILENT
from support.images import write_eye_image


@pytest.fixture(scope="module")
def image_paths(tmp_path_factory):
    """Two different eyes, then a mirrored copy of the first."""
    paths = [tmp_path_factory.mktemp("images") / f"{index}.png" for index in range(3)]
    Image.fromarray(write_eye_image(paths[0], 3).pixels[:, ::-1]).save(paths[2])
    write_eye_image(paths[1], 4)
    return paths


def read_cache(directory, paths):
    cache = CropCache(directory, 1.4, "network")
    crops = cache.prepare_crops(paths, SILENT)
    digests = [crop.digest for crop in crops]
    return crops, cache.find_duplicate_pairs(digests), cache.load_encoded(digests), cache.load_signatures(digests)


def corrupt_column(directory, table, column):
    def corrupt_value(value):
        if isinstance(value, bytes):
            return value[:900] + bytes([value[900] ^ 0x40]) + value[901:]
        return value[::-1] if isinstance(value, str) else value + 1

    (path,) = directory.glob("crops/*.sqlite")
    with closing(sqlite3.connect(path)) as connection, connection:
        connection.create_function("corrupt_value", 1, corrupt_value)
        assert connection.execute(f"UPDATE {table} SET {column} = corrupt_value({column})").rowcount


def test_corrupt_values_are_regenerated(tmp_path, image_paths):
    expected = read_cache(tmp_path, image_paths)
    for table, column in [
        ("crops", "encoded"),
        ("crops", "signature"),
        ("crops", "x"),
        ("files", "digest"),
        ("pairs", "one"),
    ]:
        corrupt_column(tmp_path, table, column)
        assert read_cache(tmp_path, image_paths) == expected, column


@pytest.mark.parametrize(("table", "column"), [("crops", "signature"), ("compared", "sketch")])
def test_corrupt_index_entry_loses_no_pair(tmp_path, image_paths, table, column):
    read_cache(tmp_path, image_paths[:2])
    corrupt_column(tmp_path, table, column)
    assert read_cache(tmp_path, image_paths[1:])[1] == []
    assert len(read_cache(tmp_path, image_paths)[1]) == 1


def test_corrupt_crop_of_replaced_image_raises(tmp_path):
    write_eye_image(path := tmp_path / "eye.png", 3)
    cache = CropCache(tmp_path, 1.4, "network")
    digest = cache.prepare_crop(path).digest
    corrupt_column(tmp_path, "crops", "encoded")
    write_eye_image(path, 4)
    with pytest.raises(GlaucofedError, match=r"eye\.png is corrupt"):
        cache.load_pixels([digest], 32)


def test_only_obsolete_closed_databases_are_deleted(tmp_path):
    directory = tmp_path / "crops"
    for crop_diameters in (1.5, 1.6):
        CropCache(tmp_path, crop_diameters, "hough")
    (recent_path,), (idle_path,) = directory.glob("*-1.5.sqlite"), directory.glob("*-1.6.sqlite")
    os.utime(idle_path, 2 * (time.time() - 61 * 86400,))
    version = recent_path.name.partition("-")[0]
    obsolete_paths = [idle_path, directory / "4-hough-1.4.sqlite", directory / f"{version}-network-0123-1.4.sqlite"]
    newer_path, open_path = directory / "999-hough-1.4.sqlite", directory / "4-hough-1.5.sqlite"
    for path in (*obsolete_paths[1:], newer_path):
        path.write_bytes(recent_path.read_bytes())
    program = (
        "import sqlite3, sys; connection = sqlite3.connect(sys.argv[1]);"
        "connection.executescript('PRAGMA journal_mode = WAL; CREATE TABLE crops (key)'); print(flush=True); input()"
    )
    arguments = [sys.executable, "-c", program, open_path]
    with subprocess.Popen(arguments, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as process:
        process.stdout.readline()
        CropCache(tmp_path, 1.4, "hough")
        assert [path.exists() for path in (recent_path, newer_path, open_path)] == [True] * 3
        assert not any(path.exists() for path in obsolete_paths)
        process.communicate(b"\n")
    CropCache(tmp_path, 1.4, "hough")
    assert not list(directory.glob("4-*"))
    assert recent_path.stat().st_mode & 0o777 == 0o600


def test_reencoded_copy_matches_in_every_orientation(tmp_path, image_paths):
    copy_paths = [tmp_path / f"{operation.name}.jpg" for operation in Image.Transpose]
    with Image.open(image_paths[0]) as image:
        for operation, path in zip(Image.Transpose, copy_paths, strict=True):
            image.resize((501, 501)).transpose(operation).save(path, quality=80)
    crops, pairs, _, signatures = read_cache(tmp_path, [*image_paths[:2], *copy_paths])
    original, unrelated, *copies = (crop.digest for crop in crops)
    assert {frozenset(pair[:2]) for pair in pairs if pair.is_copy} >= {frozenset((original, copy)) for copy in copies}
    assert not any(unrelated in pair for pair in pairs)
    matches = find_similar_pairs({"query": signatures[original]}, signatures)
    assert matches == [("query", digest, True) for digest in (original, *copies)]
    assert find_similar_pairs({}, signatures) == find_similar_pairs(signatures, {}) == []
    assert CropCache(tmp_path, 1.4, "network").load_signatures([original, "0" * 32]) == {original: signatures[original]}


def test_incremental_index_matches_exhaustive_comparison(tmp_path, monkeypatch):
    monkeypatch.setattr(duplicate_index, "_BLOCK_SIZE", 4)
    paths = [tmp_path / f"{seed}.jpg" for seed in range(10)]
    for seed, path in enumerate(paths[:-1]):
        write_eye_image(path, seed)
    with Image.open(paths[2]) as image:
        image.resize((500, 500)).save(paths[-1])
    cache = CropCache(tmp_path, 1.4, "network")
    digests = [crop.digest for crop in cache.prepare_crops(paths, SILENT)]
    signatures = list(cache.load_signatures(digests).values())
    is_similar, _ = compare_signatures(signatures, signatures, np.ones((len(paths), len(paths)), dtype=bool))
    sketches = compute_sketches(signatures)
    assert select_candidates(sketches, sketches)[is_similar].all()
    assert cache.find_duplicate_pairs(digests[:-1]) == []
    expected = [{digests[row], digests[column]} for row, column in np.argwhere(np.triu(is_similar, 1))]
    assert [set(pair[:2]) for pair in cache.find_duplicate_pairs(digests)] == expected != []
    assert cache.find_duplicate_pairs(digests[:-1]) == []


def test_invariants_bound_correlation_in_every_orientation():
    patterns = normalize_patterns(np.random.default_rng(0).normal(size=(20, 40, 40)))
    patterns[1:5] = [np.rot90(patterns[0].T, rotation_count) for rotation_count in range(4)]
    invariants = compute_invariants(patterns)
    bounds, correlations = invariants @ invariants[0], correlate_orientations(patterns[0], patterns).max(axis=0)
    assert bounds[:5] == pytest.approx(correlations[:5], rel=1e-4)
    assert (bounds[5:] > correlations[5:]).all()
