"""Private cache and state directories."""

from contextlib import contextmanager

import pytest


@contextmanager
def use_machine_directories(directory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("GLAUCOFED_CACHE", str(directory / "cache"))
        patch.setenv("GLAUCOFED_STATE", str(directory / "state"))
        yield
