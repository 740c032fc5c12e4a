"""The Makefile's choice of interpreter, and the environment defaults that importing the package sets."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

PROJECT_ROOT = Path(__file__).parents[2]
PYTHON_VERSION = f"{sys.version_info.major}.{sys.version_info.minor}"


@pytest.fixture
def checkout(tmp_path):
    """A directory with the Makefile, and a `bin` directory for PATH that has no Python."""
    shutil.copy(PROJECT_ROOT / "Makefile", tmp_path)
    shutil.copytree(PROJECT_ROOT / "tools", tmp_path / "tools")
    (tmp_path / ".python-version").write_text(f"{PYTHON_VERSION}\n")
    (tmp_path / "bin").mkdir()
    for program in ("make", "cat"):
        (tmp_path / "bin" / program).symlink_to(shutil.which(program))
    return tmp_path


def run_venv_target(checkout, *arguments):
    return subprocess.run(
        ["make", ".venv/pyvenv.cfg", *arguments],
        cwd=checkout,
        env={"PATH": str(checkout / "bin")},
        capture_output=True,
        text=True,
    )


def evaluate_after_import(expression, environment):
    code = f"import glaucofed, os; from huggingface_hub import constants; print({expression})"
    inherited = {name: value for name, value in os.environ.items() if name != "OMP_WAIT_POLICY"}
    return subprocess.check_output([sys.executable, "-c", code], env=inherited | environment, text=True).strip()


@pytest.mark.parametrize(
    ("arguments", "cause"), [((), "was not found"), (("PYTHON=python2",), "PYTHON=python2 is not Python")]
)
def test_missing_python_error_names_fix(checkout, arguments, cause):
    result = run_venv_target(checkout, *arguments)
    (message,) = (line for line in result.stderr.splitlines() if not line.startswith("make"))
    assert result.returncode != 0
    assert cause in message
    assert f"uv python install {PYTHON_VERSION}" in message
    assert not (checkout / ".venv").exists()


def test_venv_is_replaced_only_if_unusable(checkout):
    (checkout / "bin" / f"python{PYTHON_VERSION}").symlink_to(Path(sys.executable).resolve())
    marker = checkout / ".venv/installed"
    (checkout / ".venv/bin").mkdir(parents=True)
    (checkout / ".venv/bin/python").symlink_to(checkout / "uninstalled-python")
    marker.touch()
    assert "Replacing .venv" in run_venv_target(checkout).stderr
    assert not marker.exists()

    marker.touch()
    assert run_venv_target(checkout).returncode == 0
    assert marker.exists()

    (checkout / ".python-version").write_text("3.99\n")
    assert "Python 3.99 was not found" in run_venv_target(checkout).stderr
    assert marker.exists()


def test_hub_timeouts_are_capped():
    environment = {"HF_HUB_ETAG_TIMEOUT": "1500000000", "HF_HUB_DOWNLOAD_TIMEOUT": "300"}
    expression = "constants.HF_HUB_ETAG_TIMEOUT * 1000 < 2**31, constants.HF_HUB_DOWNLOAD_TIMEOUT"
    assert evaluate_after_import(expression, environment) == "True 300"


@pytest.mark.parametrize(("environment", "expected"), [({}, "PASSIVE"), ({"OMP_WAIT_POLICY": "ACTIVE"}, "ACTIVE")])
def test_openmp_threads_do_not_busy_wait_by_default(environment, expected):
    assert evaluate_after_import("os.environ['OMP_WAIT_POLICY']", environment) == expected


def test_deprecation_warning_is_error_in_tests_and_subprocesses():
    code = "import warnings; warnings.warn_explicit('old', DeprecationWarning, 'cli.py', 1, 'glaucofed.cli')"
    with pytest.raises(DeprecationWarning):
        exec(code)
    assert subprocess.run([sys.executable, "-c", code], capture_output=True).returncode == 1
