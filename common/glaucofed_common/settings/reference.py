"""Generates `docs/settings.md` from the docstrings and defaults of the settings models. `make docs` runs it."""

import json

from glaucofed_common.core.schema import ImmutableModel
from glaucofed_common.settings.study import Study

_INTRODUCTION = """# Study settings

Give these in a TOML file with `--study FILE`; options on the command line override the file. Every run saves its
resolved settings as `study.toml`, which is itself a valid study file. A setting may list several values: see
[sweeps](protocols.md#seeds-and-sweeps). `make docs` writes this page from the code.

```toml
backbone = "xception"

[federation]
strategy = "fedprox"
rounds = 20
```
"""


def render_reference_page() -> str:
    """Return the Markdown page, with one table for each table of `Study`."""
    tables = {f"`[{name}]`": value for name, value in Study() if isinstance(value, ImmutableModel)}
    return "\n".join([_INTRODUCTION, *(_render_table(*pair) for pair in {"Top level": Study(), **tables}.items())])


def _render_table(title: str, settings: ImmutableModel) -> str:
    values = settings.model_dump(mode="json")
    rows = (
        f"| `{name}` | {'' if values.get(name) is None else f'`{json.dumps(values[name])}`'} | {field.description} |\n"
        for name, field in type(settings).model_fields.items()
        if not isinstance(values.get(name), dict)
    )
    return f"## {title}\n\n{settings.__doc__}\n\n| Setting | Default | Meaning |\n|---|---|---|\n{''.join(rows)}"


if __name__ == "__main__":
    print(render_reference_page(), end="")
