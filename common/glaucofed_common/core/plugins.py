"""Strategies and losses: registered classes whose fields are hyperparameters, and the settings that hold those."""

from collections.abc import Mapping
from typing import Annotated, Any

from pydantic import AfterValidator, Field, ValidationError

from glaucofed_common.core.errors import format_validation_error
from glaucofed_common.core.registry import NAME_PATTERN, Registry
from glaucofed_common.core.schema import ImmutableModel


class _HashableDict(dict[str, Any]):
    """Lets the settings that hold it be a cache key."""

    def __hash__(self) -> int:  # type: ignore[override]
        return hash(frozenset(self.items()))


_Name = Annotated[str, Field(pattern=NAME_PATTERN)]
_Options = Annotated[Mapping[_Name, bool | int | float | _Name], AfterValidator(_HashableDict)]
OptionTables = Annotated[
    Mapping[_Name, _Options],
    AfterValidator(_HashableDict),
    Field(validate_default=True, exclude_if=lambda tables: not tables),
]
"""Hyperparameters by plug-in name and then by field name. Text is limited to names, so that it holds no path or URL."""


class PluginRegistry[Plugin: ImmutableModel](Registry[type[Plugin]]):
    """A registry of the subclasses of `base_class`. `kind` and `group` are as in `Registry`."""

    def __init__(self, kind: str, group: str, base_class: type[Plugin]) -> None:
        super().__init__(kind, group, self._validate_class)
        self._base_class = base_class

    def get_default_options(self, name: str) -> dict[str, Any]:
        """Return the defaults of the hyperparameters that a plug-in adds to the base class, for a study to record.

        Args:
            name: The plug-in's name.
        """
        return {
            key: field.default
            for key, field in self.get_entry(name).model_fields.items()
            if key not in self._base_class.model_fields and isinstance(field.default, int | float | str)
        }

    def create_plugin(self, name: str, options: Mapping[str, Any]) -> Plugin:
        """Instantiate a plug-in.

        Args:
            name: The plug-in's name.
            options: Its hyperparameters.

        Raises:
            ValueError: If `name` is not registered, or `options` is invalid for its class.
        """
        plugin_class = self.get_entry(name)
        try:
            return plugin_class.model_validate(options)
        except ValidationError as error:
            raise ValueError(
                f"the options of the {self.kind} {name} are: {', '.join(plugin_class.model_fields) or 'none'}. "
                f"Correct {self.kind}_options.{name}:{format_validation_error(error)}"
            ) from error

    def _validate_class(self, value: object) -> type[Plugin]:
        if not (isinstance(value, type) and issubclass(value, self._base_class)):
            raise TypeError(f"A {self.kind} must be a subclass of glaucofed.{self._base_class.__name__}, not {value}.")
        return value
