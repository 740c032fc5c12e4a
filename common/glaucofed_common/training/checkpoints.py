"""Checkpoints: named arrays and a typed record in one file, so that they are written atomically together."""

from collections.abc import Mapping
from pathlib import Path

from glaucofed_common.core.errors import GlaucofedError
from glaucofed_common.core.schema import ImmutableModel
from glaucofed_common.core.state import Weights
from glaucofed_common.core.storage import write_atomically
from glaucofed_common.models.tensor_files import CorruptFileError, read_tensors, serialize_tensors

_RECORD_KEY = "record"


def save_checkpoint(path: Path, record: ImmutableModel, arrays: Mapping[str, Weights]) -> None:
    """Write a checkpoint atomically.

    Args:
        path: The file to create or replace.
        record: Stored as JSON in the file's metadata.
        arrays: The arrays by name.
    """
    write_atomically(path, serialize_tensors(arrays, _RECORD_KEY, record.model_dump_json()))


def load_checkpoint[Record: ImmutableModel](path: Path, record_type: type[Record]) -> tuple[Record, dict[str, Weights]]:
    """Return the record and the arrays of a checkpoint.

    Args:
        path: A file from `save_checkpoint`.
        record_type: The class that validates the record.

    Raises:
        GlaucofedError: If the file is corrupt, or its record is not a valid `record_type`.
    """
    try:
        record_json, arrays = read_tensors(path, _RECORD_KEY)
        return record_type.model_validate_json(record_json), arrays
    except (CorruptFileError, ValueError) as error:
        raise GlaucofedError(f"The checkpoint {path} is damaged. Start the study again in a new directory.") from error
