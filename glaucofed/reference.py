"""Generates `docs/api.md` from the signatures and docstrings of `glaucofed.__all__`. `make docs` runs it."""

import ast
import dataclasses
import inspect
import re
from collections.abc import Iterator
from importlib import import_module
from typing import Any

from pydantic import BaseModel

import glaucofed

_INTRODUCTION = """# Python API

Every function and class on this page is an attribute of `glaucofed`, except the [result types](#result-types). A path
can be a string or a `Path`. [Commands and files](files.md#python) has an example. `make docs` writes this page from the
code.
"""
_SECTION_TITLES = {"Args:": "Parameters", "Attributes:": "Attributes", "Returns:": "Returns", "Raises:": "Raises"}


def render_api_page() -> str:
    """Return the Markdown page."""
    exports = [getattr(glaucofed, name) for name in glaucofed.__all__]
    functions, classes = (list(filter(predicate, exports)) for predicate in (inspect.isfunction, inspect.isclass))
    result_types = {value for function in functions for value in _find_result_types(function, "return")}
    blocks = [
        _INTRODUCTION.strip(),
        "## Functions",
        *(_render_function(function, "###") for function in functions),
        "## Classes",
        *(_render_class(value, include_methods=value is not glaucofed.Study) for value in classes),
        "## Result types",
        *(_render_class(value, include_methods=False) for value in sorted(result_types, key=lambda cls: cls.__name__)),
    ]
    return "\n\n".join(blocks) + "\n"


def _find_result_types(owner: Any, *keys: str) -> Iterator[type]:
    """Yield the record classes in the annotations of `keys`, and those of their fields that are dataclasses."""
    module = import_module(owner.__module__)
    # The API imports its result types only for type checking, so that it starts quickly.
    imports = (node for node in ast.walk(ast.parse(inspect.getsource(module))) if isinstance(node, ast.ImportFrom))
    module_names = {alias.name: node.module for node in imports for alias in node.names}
    annotations = " ".join(str(inspect.get_annotations(owner).get(key, "")) for key in keys)
    for name in re.findall(r"\b[A-Z]\w+", annotations):
        value = getattr(import_module(module_names.get(name) or module.__name__), name, None)
        if not isinstance(value, type) or not value.__module__.startswith("glaucofed"):
            continue
        if dataclasses.is_dataclass(value):
            yield value
            if inspect.isfunction(owner):
                yield from _find_result_types(value, *inspect.get_annotations(value))
        elif inspect.isfunction(owner) and issubclass(value, BaseModel):
            yield value


def _render_function(function: Any, heading: str) -> str:
    node = _parse_definition(function)
    signature = f"{node.name}({ast.unparse(node.args)}) -> {ast.unparse(node.returns)}"
    return f"{heading} `{function.__qualname__}`\n\n```python\n{signature}\n```\n\n{_render_docstring(function)}"


def _render_class(value: type, *, include_methods: bool) -> str:
    blocks = [f"### `{value.__name__}`", _render_docstring(value)]
    if value is glaucofed.Study:
        blocks.append("Its keywords and attributes are the [study settings](settings.md).")
    elif fields := "\n".join(_render_fields(value)):
        blocks.append(fields)
    if include_methods:
        methods = (member for name, member in vars(value).items() if inspect.isfunction(member) and name[0] != "_")
        blocks += [_render_function(method, "####") for method in methods]
    return "\n\n".join(blocks)


def _render_fields(value: type) -> Iterator[str]:
    """Yield a list item for each field that the class's docstring does not list."""
    body = _parse_definition(value).body
    for node, next_node in zip(body, [*body[1:], None], strict=True):
        if isinstance(node, ast.AnnAssign) and f" {(name := ast.unparse(node.target))}: " not in str(value.__doc__):
            docstring = f": {ast.literal_eval(next_node.value)}" if isinstance(next_node, ast.Expr) else ""
            yield " ".join(f"- `{name}` (`{ast.unparse(node.annotation)}`){docstring}".split())


def _parse_definition(value: Any) -> Any:
    source = inspect.getsource(value)
    node: Any = ast.parse(f"if True:\n{source}" if source[0] == " " else source).body[0]
    return node.body[0] if isinstance(node, ast.If) else node


def _render_docstring(value: Any) -> str:
    """Convert a Google-style docstring: each section becomes a list."""
    lines: list[str] = []
    for line in (inspect.getdoc(value) or "").splitlines():
        if line in _SECTION_TITLES:
            lines += [f"{_SECTION_TITLES[line]}:", ""]
        elif match := re.fullmatch(r" {4}([\w*]+): (.*)", line):
            lines.append(f"- `{match[1]}`: {match[2]}")
        else:
            lines.append(line.replace(" " * 8, "  ", 1) if line.startswith(" " * 8) else line.strip())
    return "\n".join(lines)


if __name__ == "__main__":
    print(render_api_page(), end="")
