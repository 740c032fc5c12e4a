"""The pages and files that must list what the package contains."""

import inspect
import re
from importlib import import_module
from pkgutil import iter_modules

import glaucofed
from glaucofed.reference import render_api_page
from glaucofed_common import VERSION

INTERNAL_FUNCTIONS = {"convert_to_paths", "load_settings"}


def test_api_page_is_current(pytestconfig):
    page = (pytestconfig.rootpath / "docs/api.md").read_text()
    assert page == render_api_page()
    assert {*glaucofed.__all__, "Outcome", "Result", "Prediction"} <= set(re.findall(r"(?m)^### `(\w+)`$", page))


def test_every_api_function_is_exported():
    modules = [import_module(f"glaucofed.api.{module.name}") for module in iter_modules(glaucofed.api.__path__)]
    names = {
        name
        for module in modules
        for name, function in inspect.getmembers(module, inspect.isfunction)
        if function.__module__ == module.__name__ and not name.startswith("_")
    }
    assert names - set(glaucofed.__all__) == INTERNAL_FUNCTIONS


def test_every_shipped_weights_file_is_described(pytestconfig):
    shipped_names = {path.name for path in pytestconfig.rootpath.glob("*/glaucofed_*/**/*.safetensors")}
    page = (pytestconfig.rootpath / "docs/weights.md").read_text()
    assert shipped_names == set(re.findall(r"(?m)^## `(.+)`$", page))


def test_citation_has_current_version(pytestconfig):
    assert f"\nversion: {VERSION}\n" in (pytestconfig.rootpath / "CITATION.cff").read_text()
