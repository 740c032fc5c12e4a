"""The file names of the heat maps and overlays that commands write, one for each input image."""

import hashlib
import os
from collections.abc import Sequence
from pathlib import Path
from typing import Literal

from glaucofed_common.core.errors import GlaucofedError
from glaucofed_common.core.output_guards import check_outside_data

_MAX_STEM_LENGTH = 50


def resolve_output_paths(
    output_directory: Path | None,
    kind: Literal["heatmap", "overlay"],
    input_paths: Sequence[Path],
    image_paths: Sequence[Path],
) -> dict[Path, Path]:
    """Return the output path for each image, or no paths without an `output_directory`.

    Each file name includes a hash of the image's path, so an output overwrites only an earlier one of the same image.

    Args:
        output_directory: The value of `--heatmaps` or `--overlays`.
        kind: Names the option and ends each file name.
        input_paths: The files and directories that the user specified.
        image_paths: The files that `input_paths` expand to.

    Raises:
        GlaucofedError: If `output_directory` is a file or is inside an input directory, or an output path is an input.
    """
    if not output_directory:
        return {}
    option = f"--{kind}s"
    if output_directory.exists() and not output_directory.is_dir():
        raise GlaucofedError(f"{output_directory} is a file. Set {option} to a directory.")
    check_outside_data(output_directory, input_paths, option)
    output_paths = {path: output_directory / f"{_format_stem(path)}.{kind}.jpg" for path in image_paths}
    if conflicts := set(map(os.path.realpath, output_paths.values())) & set(map(os.path.realpath, image_paths)):
        raise GlaucofedError(f"{min(conflicts)} is an input, and must not change. Set {option} to another directory.")
    return output_paths


def _format_stem(image_path: Path) -> str:
    path_hash = hashlib.sha256(os.fsencode(image_path.parent.resolve() / image_path.name)).hexdigest()[:10]
    return f"{image_path.stem[:_MAX_STEM_LENGTH]}-{path_hash}"
