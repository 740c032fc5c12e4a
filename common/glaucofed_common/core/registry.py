"""A registry of named implementations. Settings select an implementation by its name, and never carry code."""

import re
from collections.abc import Callable
from functools import cached_property
from importlib.metadata import EntryPoints, entry_points
from typing import Any

from glaucofed_common.core.errors import GlaucofedError

NAME_PATTERN = r"^[A-Za-z0-9_-]{1,100}$"


class UnknownNameError(GlaucofedError, ValueError):
    """A name is not registered. It is a `ValueError` so that pydantic validators report it as an invalid field."""


class Registry[Entry]:
    """A mapping from unique names to entries of one kind, which installed packages extend through entry points.

    An entry point is imported only when its name is requested, and never replaces a registered entry.

    Args:
        kind: The noun for an entry in error messages, such as "strategy".
        group: The entry point group.
        create_entry: Converts a registered object, or the object of an entry point, into an entry. It raises
            `TypeError` for an object of another kind.
    """

    def __init__(self, kind: str, group: str, create_entry: Callable[[Any], Entry]) -> None:
        self.kind, self._group, self._create_entry = kind, group, create_entry
        self._entries: dict[str, Entry] = {}

    def __contains__(self, name: object) -> bool:
        return isinstance(name, str) and (name in self._entries or name in self._entry_points.names)

    @property
    def names(self) -> tuple[str, ...]:
        """The registered names and those of the installed entry points, sorted."""
        return tuple(sorted({*self._entries, *self._entry_points.names}))

    def add_entry(self, name: str, value: object) -> None:
        """Register an entry.

        Args:
            name: The name by which settings select the entry.
            value: The implementation.

        Raises:
            TypeError: If `value` is not an implementation of this kind.
            ValueError: If `name` is invalid or already registered.
        """
        if not re.fullmatch(NAME_PATTERN, name):
            raise ValueError(f"The {self.kind} name {name!r} must have 1 to 100 ASCII letters, digits, - and _.")
        if name in self._entries:
            raise ValueError(f"The {self.kind} {name!r} is already registered. Choose another name.")
        self._entries[name] = self._create_entry(value)

    def create_decorator[Value](self, name: str) -> Callable[[Value], Value]:
        """Return a decorator that calls `add_entry`.

        Args:
            name: The name by which settings select the decorated object.

        Raises:
            TypeError: If `name` is not a string, as when the decorator is applied without a call.
        """
        if not isinstance(name, str):
            raise TypeError(f'Pass the {self.kind}\'s name, as in @register_{self.kind}("name").')

        def register_value(value: Value) -> Value:
            self.add_entry(name, value)
            return value

        return register_value

    def get_entry(self, name: str) -> Entry:
        """Return an entry, after importing its entry point if necessary.

        Args:
            name: The name that was passed to `add_entry`, or that of an entry point.

        Raises:
            UnknownNameError: If `name` is neither, or its entry point is ambiguous or cannot be loaded.
        """
        if name not in self:
            raise UnknownNameError(
                f"There is no {self.kind} {name!r}. Choose from: {', '.join(self.names)}. For a plug-in, install the "
                "package that provides it."
            )
        if name not in self._entries:
            self._load_entry_point(name)
        return self._entries[name]

    @cached_property
    def _entry_points(self) -> EntryPoints:
        return entry_points(group=self._group)

    def _load_entry_point(self, name: str) -> None:
        entry_point, *others = self._entry_points.select(name=name)
        if others:
            raise UnknownNameError(
                f"Both {entry_point.value} and {others[0].value} provide the {self.kind} {name!r}. Uninstall one."
            )
        try:
            value = entry_point.load()
            if name not in self._entries:  # The import can apply a decorator that registers the name.
                self.add_entry(name, value)
        except Exception as error:  # A plug-in's module can raise any exception.
            raise UnknownNameError(
                f"The {self.kind} {name!r} cannot be loaded from {entry_point.value} ({type(error).__name__}: "
                f"{error}). Correct or reinstall its package."
            ) from error
