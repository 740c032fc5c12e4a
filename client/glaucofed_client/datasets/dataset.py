"""The classes with which a public dataset is declared."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path, PurePosixPath

from glaucofed_client.imaging.reader import IMAGE_SUFFIXES
from glaucofed_client.labels.layout import Layout, SheetColumns
from glaucofed_client.labels.sheets.tables import SHEET_SUFFIXES


@dataclass(frozen=True, kw_only=True)
class Variant:
    """A directory structure in which a dataset is distributed.

    Attributes:
        required_patterns: Regular expressions, each of which must match the end of some file's path.
        forbidden_patterns: Regular expressions that must match no path. They rule out a site's similar directory.
        required_heading: Bytes that the file matching the first required pattern must contain.
        image_pattern: A regular expression that must occur in at least half of the image paths that are not ignored.
        layout: How to read a directory that matches.
    """

    required_patterns: tuple[str, ...]
    forbidden_patterns: tuple[str, ...] = ()
    required_heading: bytes = b""
    image_pattern: str = ""
    layout: Layout

    def matches_files(self, directory: Path, files: Sequence[str]) -> bool:
        """Return whether a directory has this structure.

        Args:
            directory: A site's data directory.
            files: Its files, as relative POSIX paths.
        """

        def find_file(pattern: str) -> str:
            return next(filter(re.compile(f"(?i)(^|/)({pattern})$").search, files), "")

        if not all(map(find_file, self.required_patterns)) or any(map(find_file, self.forbidden_patterns)):
            return False
        image_paths = [
            path
            for path in map(PurePosixPath, files)
            # A DICOM file can have no suffix.
            if path.suffix.lower() in (*IMAGE_SUFFIXES, "") and set(path.parts[:-1]).isdisjoint(self.layout.ignore)
        ]
        match_count = sum(bool(re.search(self.image_pattern, str(path), re.IGNORECASE)) for path in image_paths)
        if match_count * 2 < len(image_paths):
            return False
        path = directory / find_file(self.required_patterns[0])
        return not self.required_heading or self.required_heading in path.read_bytes()


@dataclass(frozen=True)
class Download:
    """The URL of a zip archive, with a `checksum` of the form `md5:...` or `sha256:...` if one is known."""

    url: str
    checksum: str | None = None


@dataclass(frozen=True, kw_only=True)
class Dataset:
    """A public dataset.

    Attributes:
        name: The name in `glaucofed datasets fetch`, and of the directory that it creates.
        contents: A summary of the images.
        glaucoma: The published number of images with glaucoma.
        normal: The published number of normal images.
        terms: The licence or terms of use.
        citation: The credit shown in reports.
        source: Instructions for a manual download.
        download: The direct link, if there is one.
        variants: In order of precedence. Empty if the dataset has no labels.
    """

    name: str
    contents: str
    glaucoma: int
    normal: int
    terms: str
    citation: str
    source: str
    download: Download | None = None
    variants: tuple[Variant, ...]

    def match_layout(self, directory: Path, files: Sequence[str]) -> Layout | None:
        """Return the layout of the first matching variant with `citation` as its credit, or None.

        A top-level sheet named `labels` replaces the dataset's official sheet.

        Args:
            directory: A site's data directory.
            files: Its files, as relative POSIX paths.
        """
        layouts = (variant.layout for variant in self.variants if variant.matches_files(directory, files))
        if (layout := next(layouts, None)) is None:
            return None
        sheet_names = {f"labels{suffix}" for suffix in SHEET_SUFFIXES}
        if layout.sheet.file and (site_sheet := next((file for file in files if file.lower() in sheet_names), None)):
            layout = layout.model_copy(update={"sheet": SheetColumns(file=site_sheet)})
        return layout.model_copy(update={"credit": self.citation})

    def format_instructions(self, directory: Path) -> str:
        """Return the instructions for a manual download into `directory`.

        Args:
            directory: The dataset's directory.
        """
        if not self.variants:
            return f"{self.source}. Unpack it outside the data directory, for `glaucofed train-localizer`."
        return f"{self.source}. Unpack the files into {directory}. `glaucofed datasets fetch` then checks its counts."
