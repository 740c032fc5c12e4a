"""Handling of Ctrl-C and SIGTERM in long-running commands."""

import signal
import sys
from collections.abc import Iterator
from contextlib import contextmanager

import typer

RESUME_HINT = "Stopped. The same command continues the study."


@contextmanager
def exit_on_interrupt(message: str, *, exit_code: int) -> Iterator[None]:
    """Unwind the enclosed block on SIGINT or SIGTERM, and exit without a traceback.

    Args:
        message: Printed to standard error after an interrupt.
        exit_code: The process's exit code after an interrupt.

    Raises:
        typer.Exit: After an interrupt.
    """
    for signal_number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(signal_number, signal.default_int_handler)
    try:
        yield
    except KeyboardInterrupt:
        print(message, file=sys.stderr)
        raise typer.Exit(exit_code) from None
