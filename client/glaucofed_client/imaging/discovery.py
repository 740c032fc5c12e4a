"""List the files under a directory, through symbolic links."""

import os
from collections import deque
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import NamedTuple

from scipy.sparse import dok_array
from scipy.sparse.csgraph import connected_components

from glaucofed_common.core.errors import GlaucofedError

_IGNORED_NAMES = frozenset({"thumbs.db", "desktop.ini", "__macosx", "@eadir", "$recycle.bin", "dicomdir"})


class _Entry(NamedTuple):
    name: str
    target: str | None  # the real path of a directory, and None for any other entry
    is_link: bool


def is_ignored_name(name: str) -> bool:
    """Return whether `name` is that of a hidden file, a lock file or metadata of an operating system or archive.

    Args:
        name: The last component of a path.
    """
    return name.startswith((".", "~$")) or name.lower() in _IGNORED_NAMES


def list_files(directory: Path, *, include_aliases: bool = True) -> list[Path]:
    """List files in a fixed order, through links, without those that `is_ignored_name` matches.

    A broken link or an unreadable subdirectory is listed like a file, so that it is reported as one that cannot be
    opened. Links that form a cycle list no file twice.

    Args:
        directory: The directory to search.
        include_aliases: Whether to follow an acyclic link to a directory that is already listed. The link's name can
            give the files their label or patient.

    Raises:
        OSError: If `directory` itself cannot be read.
    """
    root = os.path.realpath(directory)
    listings = _scan_directories(root)
    components = _find_components(listings)
    files: list[Path] = []
    visited_directories, followed_links = set[str](), set[tuple[str, str]]()
    # Links are deferred until all pending directories are listed, so a file is listed under its real path if possible.
    pending_directories, pending_links = [(directory, root)], deque[tuple[Path, str, str]]()
    while pending_directories or pending_links:
        if pending_directories:
            path, real_path = pending_directories.pop()
        else:
            path, parent, real_path = pending_links.popleft()
            is_alias = include_aliases and components[parent] != components[real_path]
            if real_path in visited_directories and not is_alias:
                continue
        visited_directories.add(real_path)
        if (listing := listings[real_path]) is None:
            files.append(path)
            continue
        for name, target, is_link in listing:
            if target is None:
                files.append(path / name)
            elif is_link and (real_path, name) not in followed_links:
                followed_links.add((real_path, name))
                pending_links.append((path / name, real_path, target))
            elif not is_link and target != root and (include_aliases or target not in visited_directories):
                pending_directories.append((path / name, target))
    return sorted(files)


def _scan_directories(root: str) -> dict[str, list[_Entry] | None]:
    """Read each reachable directory once, and return its entries by real path. An unreadable one gives None."""
    listings: dict[str, list[_Entry] | None] = {}
    pending = [root]
    while pending:
        if (directory := pending.pop()) in listings:
            continue
        try:
            with os.scandir(directory) as scan:
                entries = sorted(_describe_entry(entry) for entry in scan if not is_ignored_name(entry.name))
        except OSError:
            if directory == root:
                raise
            listings[directory] = None
            continue
        # A link to its own parent directories inside `root` adds no file, and would make every other link cyclic.
        listings[directory] = [
            entry
            for entry in entries
            if not (entry.is_link and entry.target and _is_ancestor_within_root(entry.target, directory, root))
        ]
        pending += [entry.target for entry in entries if entry.target]
    return listings


def _is_ancestor_within_root(target: str, directory: str, root: str) -> bool:
    return Path(directory).is_relative_to(target) and Path(target).is_relative_to(root)


def _describe_entry(entry: os.DirEntry[str]) -> _Entry:
    is_link = entry.is_symlink() or entry.is_junction()
    # Unlike `entry.is_dir`, `Path.is_dir` does not raise for a link to itself.
    if not (Path(entry).is_dir() if is_link else entry.is_dir()):
        return _Entry(entry.name, None, is_link)
    return _Entry(entry.name, os.path.realpath(entry.path) if is_link else entry.path, is_link)


def _find_components(listings: Mapping[str, list[_Entry] | None]) -> dict[str, int]:
    """Return each directory's strongly connected component. A link within one component is part of a cycle."""
    indices = {directory: index for index, directory in enumerate(listings)}
    graph = dok_array((len(indices), len(indices)), dtype=bool)
    for directory, listing in listings.items():
        for entry in listing or ():
            if entry.target:
                graph[indices[directory], indices[entry.target]] = True
    return dict(zip(listings, connected_components(graph.tocsr(), connection="strong")[1].tolist(), strict=True))


def expand_input_paths(input_paths: Iterable[Path]) -> list[Path]:
    """Return each input file, and the files under each input directory, without repetitions.

    Args:
        input_paths: Files and directories.

    Raises:
        GlaucofedError: If a path does not exist, or the result is empty.
    """
    files: list[Path] = []
    for path in input_paths:
        if not os.path.lexists(path):
            raise GlaucofedError(f"There is no file or directory {path}. Pass an image or a directory of images.")
        files += list_files(path, include_aliases=False) if path.is_dir() else [path]
    if not files:
        raise GlaucofedError("There are no files in the input directories. Pass a directory that contains images.")
    return list(dict.fromkeys(files))
