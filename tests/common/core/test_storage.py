"""Backups, file modes, locks and the data directory guard."""

import os
import stat

import pytest

from glaucofed_common.core.errors import GlaucofedError
from glaucofed_common.core.output_guards import check_outside_data
from glaucofed_common.core.storage import acquire_exclusive_lock, remove_with_checksum, write_atomically, write_csv


def test_edited_table_is_backed_up_on_rewrite_and_removal(tmp_path):
    path = tmp_path / "results.csv"
    for text in ("first edit", "second edit"):
        write_csv(path, ["value"], [[1]])
        path.write_text(text)
    remove_with_checksum(path)
    assert [file.read_text() for file in sorted(tmp_path.iterdir())] == ["first edit", "second edit"]


def test_data_directory_guard_resolves_links(tmp_path):
    (tmp_path / "data").mkdir()
    (tmp_path / "link").symlink_to(tmp_path / "data")
    check_outside_data(tmp_path / "data-output", [tmp_path / "data"], "--out")
    with pytest.raises(GlaucofedError, match="inside the data directory"):
        check_outside_data(tmp_path / "link/output", [tmp_path / "data"], "--out")


def test_write_atomically_sets_modes_of_new_paths_only(tmp_path):
    old_umask = os.umask(0o022)
    try:
        (tmp_path / "existing").mkdir()
        (tmp_path / "existing/private.partial").touch()
        write_atomically(tmp_path / "existing/private", "")
        write_atomically(tmp_path / "new/nested/private", "")
        write_atomically(tmp_path / "public/file", "", private=False)
    finally:
        os.umask(old_umask)
    assert {str(path.relative_to(tmp_path)): stat.S_IMODE(path.stat().st_mode) for path in tmp_path.rglob("*")} == {
        "existing": 0o755,
        "existing/private": 0o600,
        "new": 0o700,
        "new/nested": 0o700,
        "new/nested/private": 0o600,
        "public": 0o755,
        "public/file": 0o644,
    }


def test_lock_is_exclusive_until_released(tmp_path):
    lock_path = tmp_path / "lock"
    with (
        acquire_exclusive_lock(lock_path, "first"),
        pytest.raises(GlaucofedError, match="second"),
        acquire_exclusive_lock(lock_path, "second"),
    ):
        pass
    with acquire_exclusive_lock(lock_path, "third"):
        pass
