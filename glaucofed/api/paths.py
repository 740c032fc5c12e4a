"""Path arguments of the public API."""

from collections.abc import Iterable
from os import PathLike
from pathlib import Path

StrPath = str | PathLike[str]


def convert_to_paths(paths: StrPath | Iterable[StrPath]) -> list[Path]:
    """Return a list of `Path` objects.

    Args:
        paths: One path or several.
    """
    return [Path(paths)] if isinstance(paths, str | PathLike) else [Path(path) for path in paths]
