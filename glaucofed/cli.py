"""The entry point of the `glaucofed` command."""

import gc
import sqlite3
import sys
from importlib.metadata import version
from typing import Annotated

import typer
from typer import Option

from glaucofed.commands import client, images, models, server, studies
from glaucofed_common.core.errors import GlaucofedError
from glaucofed_common.settings.machine import Machine

app = typer.Typer(no_args_is_help=True, add_completion=False, pretty_exceptions_enable=False)
app.add_typer(studies.app)
app.add_typer(images.app)
app.add_typer(models.app)
app.add_typer(server.app, name="server")
app.add_typer(client.app, name="client")


def _show_version(is_requested: bool) -> None:
    if is_requested:
        print(f"glaucofed {version('glaucofed')}")
        raise typer.Exit


@app.callback()
def _parse_global_options(
    _: Annotated[bool, Option("--version", callback=_show_version, help="Show the version.")] = False,
) -> None:
    """Hospitals train a glaucoma detector together without sharing a photograph.

    Research software, not a medical device.
    """


def main() -> None:
    """Run the command. An expected error exits with status 1 and a message instead of a traceback."""
    gc.set_threshold(100_000)  # At the default, collections take a quarter of the time of importing torch.
    try:
        app()
    except GlaucofedError as error:
        sys.exit(f"Error: {error}")
    except OSError as error:
        sys.exit(f"Error: {error}. Check the path, its permissions and the free disk space.")
    except sqlite3.Error as error:
        sys.exit(f"Error: the crop cache: {error}. Free some disk space, or delete {Machine().cache / 'crops'}.")
