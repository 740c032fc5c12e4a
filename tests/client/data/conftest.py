import shutil

import pytest

from support.machines import use_machine_directories
from support.split_sites import create_site, load_dataset, write_sheet


@pytest.fixture(scope="session")
def site_template(tmp_path_factory):
    """A site of 24 patients, its label sheet, and a cache with its crops."""
    directory, machine_directory = tmp_path_factory.mktemp("data") / "site", tmp_path_factory.mktemp("site-machine")
    sheet = create_site(directory, 24)
    with use_machine_directories(machine_directory):
        load_dataset(directory)
    return directory, sheet, machine_directory / "cache"


@pytest.fixture
def site(site_template, machine_directory):
    """The template site, restored after each test. It is not copied, since crops are cached by path."""
    directory, sheet, cache_directory = site_template
    shutil.copytree(cache_directory, machine_directory / "cache", dirs_exist_ok=True)
    original_paths = set(directory.iterdir())
    yield directory
    for path in set(directory.iterdir()) - original_paths:
        path.unlink()
    write_sheet(directory, sheet)
