import os
import shutil
from pathlib import Path

import pytest
from hypothesis import settings

import glaucofed
from glaucofed_simulations.synthetic.eyes import Camera
from glaucofed_simulations.synthetic.sites import SyntheticSite
from support.machines import use_machine_directories
from support.studies import create_test_study

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=60, database=None)
settings.load_profile("seeded")

# Subprocesses do not inherit pytest's `filterwarnings`, and PYTHONWARNINGS takes only exact module names.
os.environ["PYTHONWARNINGS"] = ",".join(
    f"error::DeprecationWarning:{'.'.join(path.relative_to(package.parent).with_suffix('').parts)}"
    for pattern in ("glaucofed", "*/glaucofed_*")
    for package in Path(__file__).parents[1].glob(pattern)
    for path in package.rglob("*.py")
).replace(".__init__", "")


@pytest.fixture(scope="session", autouse=True)
def isolate_session_fixtures(tmp_path_factory):
    """Keep fixtures of a wider scope out of the developer's own cache and state directories."""
    with use_machine_directories(tmp_path_factory.mktemp("session-machine")):
        yield


@pytest.fixture(autouse=True)
def machine_directory(tmp_path_factory):
    """Give each test an empty cache directory and an empty state directory."""
    directory = tmp_path_factory.mktemp("machine")
    with use_machine_directories(directory):
        yield directory
    shutil.rmtree(directory)


@pytest.fixture(scope="session")
def shared_data_directory(tmp_path_factory):
    """Two sites with enough validation patients to select a round, and one without. Tests must not change them."""
    directory = tmp_path_factory.mktemp("sites")
    crop_camera = Camera(tint=(1.1, 1.1, 0.6), disc_fraction=0.22, crops_to_disc=True)
    for site in (
        SyntheticSite(name="north", patient_count=84),
        SyntheticSite(name="south", patient_count=84, camera=crop_camera, layout="anonymous directories"),
        SyntheticSite(name="small", patient_count=16, camera=Camera(gamma=1.2), layout="named directories"),
    ):
        site.write_files(directory)
    return directory


@pytest.fixture(scope="session")
def run_template(shared_data_directory, tmp_path_factory):
    """The run, cache and state directories of one study of the shared sites."""
    directory = tmp_path_factory.mktemp("template")
    with use_machine_directories(directory):
        glaucofed.simulate(shared_data_directory, directory / "run", study=create_test_study())
    return directory


@pytest.fixture
def data_directory(shared_data_directory, run_template, machine_directory):
    """The shared sites, with their crops already in the test's cache."""
    shutil.copytree(run_template / "cache", machine_directory / "cache", dirs_exist_ok=True)
    return shared_data_directory


@pytest.fixture
def finished_run(data_directory, run_template, machine_directory):
    """The outcome of a study of the shared sites, in copies of its directories that the test may change."""
    from glaucofed_server.reporting.outcome import Outcome

    for name in ("run", "state"):
        shutil.copytree(run_template / name, machine_directory / name, dirs_exist_ok=True)
    return Outcome.from_directory(machine_directory / "run")


@pytest.fixture
def small_site(shared_data_directory, tmp_path):
    """A copy of the smallest site that the test may change, as the only site in its parent directory."""
    return shutil.copytree(shared_data_directory / "small", tmp_path / "data" / "small")


@pytest.fixture(scope="session")
def real_data_directory():
    if not os.environ.get("GLAUCOFED_TEST_DATA"):
        pytest.skip("GLAUCOFED_TEST_DATA does not name a directory with the public datasets")
    return Path(os.environ["GLAUCOFED_TEST_DATA"])
