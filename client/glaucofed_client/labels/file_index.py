"""Find the files that a sheet's cell names."""

import re
from collections import defaultdict
from collections.abc import Iterable, Sequence
from functools import partial
from pathlib import PurePosixPath

from glaucofed_client.imaging.reader import IMAGE_SUFFIXES
from glaucofed_client.labels.layout import LabelValues
from glaucofed_client.labels.normalization import normalize_id
from glaucofed_client.labels.terms import parse_eye, parse_split, split_words

_QUOTES_AND_SPACE = "'\"\u2018\u2019 "
# The name before a separator, in a cell such as `IMG_1.jpg-IMG_1-1.jpg`.
_FIRST_NAME = re.compile(rf"(?i).+?({'|'.join(map(re.escape, sorted(IMAGE_SUFFIXES)))})(?=-)")

Parts = tuple[str, ...]


def parse_path(cell: str) -> PurePosixPath:
    """Convert `cell`, which can use Windows separators, to a path.

    Args:
        cell: The text of a label sheet's cell.
    """
    return PurePosixPath(cell.replace("\\", "/"))


def has_image_suffix(cell: str) -> bool:
    """Return whether `cell` ends with the suffix of a supported image format.

    Args:
        cell: The text of a label sheet's cell.
    """
    return parse_path(cell).suffix.lower() in IMAGE_SUFFIXES


def split_file_names(cell: str) -> list[str]:
    """Return the image names in a `cell` such as `a.jpg; b.jpg`, or else `cell` as the only item.

    Args:
        cell: The text of a label sheet's cell.
    """
    names = list(filter(None, map(str.strip, re.split(r"[;,|\n]", cell))))
    return names if len(names) > 1 and all(map(has_image_suffix, names)) else [cell]


class FileIndex:
    """Looks up files by normalized name or by number.

    Args:
        files: Paths relative to the data directory.
    """

    def __init__(self, files: Iterable[PurePosixPath]) -> None:
        self._by_name: dict[str, list[PurePosixPath]] = defaultdict(list)
        self._by_number: dict[str, list[PurePosixPath]] = defaultdict(list)
        self._matches: dict[str, list[PurePosixPath]] = {}
        self._image_directories: set[Parts] = set()
        for file in files:
            if file.suffix.lower() in IMAGE_SUFFIXES:
                self._image_directories.add(_get_directory(file))
            for name in {normalize_id(file.name), normalize_id(file.stem)}:
                self._by_name[name].append(file)
                self._by_name[f"{normalize_id(file.parent.name)}/{name}"].append(file)
            if file.suffix.lower() in IMAGE_SUFFIXES and (match := re.fullmatch(r"\D*(\d+)\D*", file.stem)):
                self._by_number[normalize_id(match[1])].append(file)

    def find_by_name(self, cell: str) -> list[PurePosixPath]:
        """Return the matching files. More than one means that the name is ambiguous.

        Args:
            cell: A file name, with or without directories and suffix.
        """
        if cell not in self._matches:
            self._matches[cell] = self._resolve_cell(cell)
        return self._matches[cell]

    def _resolve_cell(self, cell: str) -> list[PurePosixPath]:
        stripped = re.sub(r"^(\d+)[.,]0+$", r"\1", " ".join(cell.split()).strip(_QUOTES_AND_SPACE))
        first_name = _FIRST_NAME.match(stripped)
        variants = dict.fromkeys([cell, stripped, first_name[0] if first_name else cell])
        return next(filter(None, map(self._find_files, variants)), [])

    def match_column(self, cells: Sequence[str]) -> list[list[PurePosixPath]]:
        """Apply `find_by_name` to each cell, and discard matches that the other cells show to be in a wrong directory.

        A cell can name a file in a directory of another name only if the whole data set was moved: every matching
        cell names such a directory, and no other cell names the same file under a third directory. Directories of one
        series, such as `2023` and `2024`, hold different images.

        Args:
            cells: All cells of a file column.
        """
        matches = [(_get_directory(parse_path(cell)), self.find_by_name(cell)) for cell in cells]
        pairs = [(cell_directory, file) for cell_directory, files in matches for file in files if cell_directory]
        has_exact_path = any(_is_same_directory(cell_directory, _get_directory(file)) for cell_directory, file in pairs)
        has_bare_name = any(files and not cell_directory for cell_directory, files in matches)
        cell_directories = defaultdict(set)
        for cell_directory, file in pairs:
            cell_directories[file].add(cell_directory)

        def is_plausible(cell_directory: Parts, file: PurePosixPath) -> bool:
            is_moved = not (has_exact_path or has_bare_name) and len(cell_directories[file]) == 1
            is_moved = is_moved and not any(map(_is_same_series, cell_directory[::-1], _get_directory(file)[::-1]))
            return not cell_directory or _is_same_directory(cell_directory, _get_directory(file)) or is_moved

        return [[file for file in files if is_plausible(cell_directory, file)] for cell_directory, files in matches]

    def find_by_number(self, cell: str) -> list[PurePosixPath]:
        """Return the images whose name contains the number in `cell` and no other: `eye_007.jpg` for 7.

        Args:
            cell: The text of a label sheet's cell.
        """
        return self._by_number.get(normalize_id(cell), [])

    def _find_files(self, cell: str) -> list[PurePosixPath]:
        cell_path = parse_path(cell)
        name, parent_name = normalize_id(cell_path.name), cell_path.parent.name
        parent_matches = self._by_name.get(f"{normalize_id(parent_name)}/{name}") if parent_name else None
        candidates = parent_matches or self._by_name.get(name, [])
        matches = _select_best_matches(cell_path, candidates) if len(candidates) > 1 else candidates
        if not matches or not (directory := _get_directory(cell_path)):
            return matches
        exact_matches = [file for file in matches if _is_same_directory(directory, _get_directory(file))]
        # If the cell's directory exists, a file of the same name in another directory is another image.
        return exact_matches or (
            [] if any(_is_same_directory(directory, other) for other in self._image_directories) else matches
        )


def _get_directory(file: PurePosixPath) -> Parts:
    return tuple(normalize_id(part) for part in file.parts[:-1] if part != "..")


def _is_same_directory(cell_directory: Parts, actual: Parts) -> bool:
    """Return whether one directory path ends with the other."""
    length = min(len(cell_directory), len(actual))
    return length > 0 and cell_directory[-length:] == actual[-length:]


def _is_same_series(first: str, second: str) -> bool:
    """Return whether two directory names differ only in their numbers, or are different eyes, splits or classes."""
    parse_label = partial(LabelValues().parse_label, allow_codes=False)
    for parse_name in (parse_eye, parse_split, parse_label):
        if parse_name(first) and parse_name(second):
            return parse_name(first) != parse_name(second)
    numbers = [list(map(int, re.findall(r"\d+", name))) for name in (first, second)]
    return split_words(first) == split_words(second) and all(numbers) and numbers[0] != numbers[1]


def is_relocated(cell: str, file: PurePosixPath) -> bool:
    """Return whether `cell` names a directory that is not the one of its matching `file`.

    Args:
        cell: The text of a label sheet's cell.
        file: A result of `FileIndex.match_column` for `cell`.
    """
    cell_directory, actual = _get_directory(parse_path(cell)), _get_directory(file)
    return bool(cell_directory and actual) and cell_directory[-1] != actual[-1]


def _select_best_matches(cell_path: PurePosixPath, candidates: Sequence[PurePosixPath]) -> list[PurePosixPath]:
    """Rank images first, then by the number of trailing directories shared with `cell_path`, then by exact name."""

    def score_match(file: PurePosixPath) -> tuple[bool, int, bool]:
        pairs = zip(file.parts[-2::-1], cell_path.parts[-2::-1], strict=False)
        is_equal = [normalize_id(actual) == normalize_id(expected) for actual, expected in pairs]
        return (
            file.suffix.lower() in IMAGE_SUFFIXES,
            [*is_equal, False].index(False),
            cell_path.name in (file.name, file.stem),
        )

    best_score = max(map(score_match, candidates), default=None)
    return [file for file in candidates if score_match(file) == best_score]


def describe_ambiguity(cell: str, matches: Sequence[PurePosixPath]) -> str:
    """Return the error text for a `cell` that has at least two `matches`.

    Args:
        cell: The text of a label sheet's cell.
        matches: The files that `cell` matches.
    """
    return f"{cell!r} could be {matches[0]} or {matches[1]}; give its whole path"
