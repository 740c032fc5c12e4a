"""Safetensors files with one JSON record in the metadata, and a checksum over the record and the tensors."""

import hashlib
import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray
from safetensors import SafetensorError, safe_open
from safetensors.numpy import save

CHECKSUM_KEY = "sha256"
# Ends the record of every file that has a checksum, so that losing `CHECKSUM_KEY` is detected. Files of glaucofed 0.2.0
# and earlier have neither. JSON parsers ignore it.
_CHECKSUM_MARKER = "\n"
_HEADER_OFFSET = 8


class CorruptFileError(Exception):
    """The file is truncated, has another format, or differs from its checksum."""


def serialize_tensors(tensors: Mapping[str, NDArray[Any]], record_key: str, record_json: str) -> bytes:
    """Return the content of a safetensors file. Equal arguments give equal bytes.

    Args:
        tensors: The arrays by name.
        record_key: The metadata key of the record.
        record_json: The record.
    """
    contiguous_tensors = {name: np.asarray(tensor, order="C") for name, tensor in tensors.items()}
    record_json += _CHECKSUM_MARKER
    metadata = {record_key: record_json, CHECKSUM_KEY: _compute_checksum(contiguous_tensors, record_json)}
    content = save(contiguous_tensors, metadata)
    # safetensors writes the metadata keys in random order.
    header_length = int.from_bytes(content[:_HEADER_OFFSET], "little")
    data_offset = _HEADER_OFFSET + header_length
    header = json.loads(content[_HEADER_OFFSET:data_offset]) | {"__metadata__": metadata}
    ordered_header = json.dumps(header, ensure_ascii=False, separators=(",", ":")).encode().ljust(header_length)
    return b"".join((content[:_HEADER_OFFSET], ordered_header, memoryview(content)[data_offset:]))


def read_tensors(path: Path, record_key: str) -> tuple[str, dict[str, NDArray[Any]]]:
    """Return the verified record and tensors of a file.

    Args:
        path: A file from `serialize_tensors`, or one from before checksums were added.
        record_key: The metadata key of the record.

    Raises:
        CorruptFileError: If the file cannot be parsed, lacks the record, or fails its checksum.
    """
    try:
        with safe_open(path, "np") as file:
            metadata, names = file.metadata() or {}, file.keys()
            record_json = metadata[record_key]
            tensors = {name: file.get_tensor(name) for name in names}
    except (SafetensorError, KeyError, TypeError) as error:
        raise CorruptFileError("it is truncated or has another format") from error
    requires_checksum = record_json.endswith(_CHECKSUM_MARKER) or CHECKSUM_KEY in metadata
    if requires_checksum and metadata.get(CHECKSUM_KEY) != _compute_checksum(tensors, record_json):
        raise CorruptFileError("it is damaged: its checksum is missing or does not match its content")
    return record_json, tensors


def _compute_checksum(tensors: Mapping[str, NDArray[Any]], record_json: str) -> str:
    digest = hashlib.sha256(record_json.encode())
    for name, tensor in sorted(tensors.items()):
        digest.update(json.dumps([name, tensor.dtype.str, tensor.shape]).encode())
        digest.update(tensor.data)
    return digest.hexdigest()
