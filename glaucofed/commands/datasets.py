"""The `glaucofed datasets` commands."""

from pathlib import Path
from typing import Annotated

import typer
from typer import Argument, Option

from glaucofed.api import datasets as api
from glaucofed.terminal import TerminalProgress

app = typer.Typer(no_args_is_help=True, help="List the public datasets, or download them.")


@app.command("list")
def list_datasets() -> None:
    """Show each dataset's size, terms and citation, and how to get it."""
    for dataset in api.list_datasets():
        counts = f" ({dataset.glaucoma} glaucoma, {dataset.normal} normal)" if dataset.variants else ""
        if dataset.download:
            instructions = f"glaucofed datasets fetch {dataset.name} --out DATA"
        else:
            instructions = dataset.format_instructions(Path("DATA", dataset.name))
        print(
            f"{dataset.name}: {dataset.contents}{counts}\n  Terms: {dataset.terms}\n  Cite:  {dataset.citation}\n"
            f"  Get:   {instructions}\n"
        )


@app.command("fetch")
def fetch_datasets(
    names: Annotated[list[str], Argument(metavar="NAME...", help="Dataset names, as `datasets list` shows them.")],
    output_directory: Annotated[
        Path, Option("--out", metavar="DATA", help="The data directory. Each dataset becomes one site in it.")
    ],
) -> None:
    """Download datasets and check their counts. For a dataset without an open link, show manual instructions."""
    with TerminalProgress() as progress:
        api.fetch_datasets(names, output_directory, progress=progress)
