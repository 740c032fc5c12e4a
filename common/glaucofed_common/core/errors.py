"""The exception for user errors, and the formatting of its messages."""

from collections.abc import Iterable

from pydantic import ValidationError

_MAX_LISTED_ITEMS = 20


class GlaucofedError(Exception):
    """An error that the user can fix. The message states the cause and the fix; commands print no traceback."""


def format_list(items: Iterable[str]) -> str:
    """Format a list to append to a message: each item starts a new, indented line.

    Args:
        items: The lines. Those after the first 20 are replaced by their count.
    """
    lines = list(items)
    if len(lines) > _MAX_LISTED_ITEMS:
        lines[_MAX_LISTED_ITEMS:] = [f"... and {len(lines) - _MAX_LISTED_ITEMS} more"]
    return "".join(f"\n  {line}" for line in lines)


def format_validation_error(error: ValidationError) -> str:
    """Format a pydantic error with `format_list`, as one `key: message` line for each invalid field.

    Args:
        error: The error that a model's validation raised.
    """
    return format_list(
        f"{'.'.join(map(str, detail['loc'])) or 'settings'}: "
        + ("no such setting" if detail["type"] == "extra_forbidden" else detail["msg"].removeprefix("Value error, "))
        for detail in error.errors()
    )
