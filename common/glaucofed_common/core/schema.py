"""The base class of all settings, messages and stored records, and functions on nested mappings."""

import tomllib
from collections.abc import Mapping
from pathlib import Path
from typing import Any, Self

from pydantic import BaseModel, ConfigDict, ValidationError, ValidationInfo

from glaucofed_common.core.errors import GlaucofedError, format_validation_error
from glaucofed_common.core.storage import write_atomically

_STORED_CONTEXT = "stored"


class ImmutableModel(BaseModel):
    """A frozen pydantic model that rejects unknown fields, NaN and infinity."""

    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False, use_attribute_docstrings=True)

    @classmethod
    def from_mapping(cls, values: Mapping[str, Any], source: object) -> Self:
        """Validate user input.

        Args:
            values: The field values by name.
            source: The origin of `values` for the error message, such as a path.

        Raises:
            GlaucofedError: If a value is invalid. The message lists every invalid field.
        """
        try:
            return cls.model_validate(values)
        except ValidationError as error:
            raise GlaucofedError(f"Correct these values in {source}:{format_validation_error(error)}") from error

    @classmethod
    def load_json(cls, path: Path) -> Self:
        """Read a record that `save_json` wrote.

        Args:
            path: The JSON file.

        Raises:
            GlaucofedError: If the content does not match this class.
            OSError: If the file cannot be read.
        """
        try:
            return cls.model_validate_json(path.read_bytes(), context=_STORED_CONTEXT)
        except ValidationError as error:
            details = format_validation_error(error)
            raise GlaucofedError(f"{path} is damaged, or from a newer glaucofed:{details}") from error

    def save_json(self, path: Path, *, private: bool = True) -> None:
        """Write the record atomically.

        Args:
            path: The JSON file.
            private: As in `write_atomically`.
        """
        write_atomically(path, self.model_dump_json(indent=1), private=private)


def is_stored_record(info: ValidationInfo) -> bool:
    """Return whether a validator's input comes from `load_json`, and so possibly from an earlier version.

    Args:
        info: The validator's argument.
    """
    return bool(info.context == _STORED_CONTEXT)


def restrict_fields_set[Model: BaseModel](model: Model, input_values: object) -> Model:
    """Mark only the fields in `input_values` as set, so that `exclude_unset` omits the defaults that validators derive.

    Args:
        model: A new instance, which is returned. Its nested models are restricted too.
        input_values: The input of the validation. Anything but a mapping, such as an instance, restricts nothing.
    """
    if isinstance(input_values, Mapping):
        for name in model.model_fields_set:
            if isinstance(field_value := getattr(model, name), BaseModel):
                restrict_fields_set(field_value, input_values.get(name, {}))
        model.model_fields_set.intersection_update(input_values)
    return model


def read_toml(path: Path) -> dict[str, Any]:
    """Parse a TOML file.

    Args:
        path: A file in UTF-8, with or without a byte order mark.

    Raises:
        GlaucofedError: If the file cannot be read, decoded or parsed.
    """
    try:
        return tomllib.loads(path.read_text(encoding="utf-8-sig"))
    except (OSError, ValueError) as error:
        raise GlaucofedError(f"Cannot read {path} as TOML in UTF-8: {error}") from error


def merge_nested(base: Mapping[str, Any], overrides: Mapping[str, Any]) -> dict[str, Any]:
    """Merge two nested mappings recursively, without modifying either.

    Args:
        base: The default values.
        overrides: The values that take precedence. A value of None is ignored.
    """
    merged = dict(base)
    for name, value in overrides.items():
        if isinstance(value, Mapping) and isinstance(merged.get(name, {}), Mapping):
            merged[name] = merge_nested(merged.get(name, {}), value)
        elif value is not None:
            merged[name] = value
    return merged


def flatten_nested(tables: Mapping[str, Any], prefix: str = "") -> dict[str, Any]:
    """Return the leaf values of a nested mapping by dotted key, such as `federation.rounds`.

    Args:
        tables: The nested mapping.
        prefix: Text to put before every key.
    """
    values: dict[str, Any] = {}
    for name, value in tables.items():
        values |= flatten_nested(value, f"{prefix}{name}.") if isinstance(value, Mapping) else {prefix + name: value}
    return values
