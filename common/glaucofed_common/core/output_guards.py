"""The checks that a command makes on an output path before it starts its work."""

from collections.abc import Callable, Iterable
from pathlib import Path

from glaucofed_common.core.errors import GlaucofedError
from glaucofed_common.core.storage import is_edited


def check_overwrite(output_path: Path, description: str, is_replaceable: Callable[[Path], bool]) -> None:
    """Check that writing `output_path` replaces at most an unedited earlier output of the same command.

    Args:
        output_path: The file to write. It may be absent or empty.
        description: What the command writes, for the error message, such as "a contact sheet".
        is_replaceable: Whether an existing file has the command's format. An exception counts as False.

    Raises:
        GlaucofedError: If `output_path` is not a regular file, has another format, or was edited after
            `write_with_checksum` wrote it.
    """
    if not output_path.exists():
        return
    if not output_path.is_file():
        raise GlaucofedError(f"{output_path} is a directory or a special file. Give --out the name of a file.")
    if not output_path.stat().st_size:
        return
    hint = "Move it, or choose another --out."
    format_error = GlaucofedError(f"{output_path} exists, and is not {description}. {hint}")
    try:
        has_expected_format = is_replaceable(output_path)
    except Exception as error:  # Each parser has its own exception types for a file of another format.
        raise format_error from error
    if not has_expected_format:
        raise format_error
    if is_edited(output_path):
        raise GlaucofedError(f"{output_path} was edited after glaucofed wrote it, so it is not replaced. {hint}")


def check_outside_data(output_path: Path, data_directories: Iterable[Path], option: str) -> None:
    """Check that `output_path` is in none of `data_directories`, after resolving symbolic links.

    Args:
        output_path: The file or directory to write.
        data_directories: The directories that the command only reads.
        option: The option or environment variable that sets `output_path`, for the error message.

    Raises:
        GlaucofedError: If `output_path` is one of `data_directories` or is inside one.
    """
    for data_directory in data_directories:
        if output_path.resolve().is_relative_to(data_directory.resolve()):
            raise GlaucofedError(
                f"{output_path} is inside the data directory {data_directory}, where nothing is written. "
                f"Set {option} to a path outside it."
            )
