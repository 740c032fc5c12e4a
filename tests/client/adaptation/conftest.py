import pytest

from support.split_sites import create_site, get_core_model_path


@pytest.fixture
def core_path(finished_run):
    return get_core_model_path(finished_run)


@pytest.fixture(scope="session")
def new_site(tmp_path_factory):
    """A read-only site outside the study, whose 20 patients have the same ids as other patients at `north`."""
    directory = tmp_path_factory.mktemp("external") / "external"
    create_site(directory, 20, first_seed=7000, id_format="P{:04}")
    return directory
