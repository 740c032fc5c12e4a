"""Directory traversal through deep trees and symbolic links."""

from itertools import permutations
from pathlib import Path

import pytest

from glaucofed_client.imaging.discovery import expand_input_paths, list_files
from glaucofed_client.imaging.errors import ImageRejectedError, ImageRejection
from glaucofed_client.imaging.reader import read_image


def create_file(path):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.touch()
    return path


def test_depth_is_not_limited_by_recursion(tmp_path):
    directories = [tmp_path / Path("d/" * depth) for depth in range(1, 1101)]
    for directory in directories:
        directory.mkdir()
    path = create_file(directories[-1] / "a.jpg")
    try:
        assert list_files(tmp_path) == [path]
    finally:
        path.unlink()
        for directory in reversed(directories):
            directory.rmdir()


def test_self_referential_link_is_unreadable(tmp_path):
    path, link = create_file(tmp_path / "a.jpg"), tmp_path / "self"
    link.symlink_to("self")
    assert list_files(tmp_path) == [path, link]
    with pytest.raises(ImageRejectedError, match=ImageRejection.UNREADABLE):
        read_image(link)


def test_cyclic_links_list_each_file_once(tmp_path):
    expected = [create_file(tmp_path / str(index) / "a.jpg") for index in range(7)]
    for source, target in permutations(range(7), 2):
        (tmp_path / str(source) / f"link{target}").symlink_to(tmp_path / str(target))
    assert list_files(tmp_path) == expand_input_paths([tmp_path]) == expected


def test_directory_alias_is_listed_for_sites_only(tmp_path):
    path = create_file(tmp_path / "raw" / "a.jpg")
    (tmp_path / "raw" / "parent").symlink_to(tmp_path)
    (tmp_path / "glaucoma").symlink_to("raw")
    assert list_files(tmp_path) == [tmp_path / "glaucoma" / "a.jpg", path]
    assert expand_input_paths([tmp_path]) == [path]


def test_chain_of_duplicate_links_does_not_grow_exponentially(tmp_path):
    create_file(tmp_path / "30" / "a.jpg")
    for index in range(30):
        (tmp_path / str(index)).mkdir()
        for name in "ab":
            (tmp_path / str(index) / name).symlink_to(tmp_path / str(index + 1))
    assert 1 <= len(list_files(tmp_path / "0")) <= 2
    assert len(expand_input_paths([tmp_path / "0"])) == 1
