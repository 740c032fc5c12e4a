"""Startup, error messages and packaging of the command and the Python API."""

import os
import subprocess
import sys
import zipfile

import pandas as pd
import pytest

import glaucofed
from glaucofed import GlaucofedError, Machine
from glaucofed_common.settings.reference import render_reference_page
from support.cli import run_command
from support.studies import create_test_study

# The full demo takes about six minutes on one core.
REDUCE_DEMO_SCRIPT = """
from dataclasses import replace
from glaucofed_simulations import demo
demo.DEMO_SITES = [replace(site, patient_count=70) for site in demo.DEMO_SITES[1:3]]
demo.DEMO_SETTINGS |= {"arms": ["federated"], "input_size": 32, "split": [2, 1, 1]}
"""


def run_python(code):
    return subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True).stdout


def test_help_does_not_import_torch():
    output = run_python(
        "import sys; from glaucofed.cli import app;"
        "app(['--help'], standalone_mode=False); print('torch' in sys.modules)"
    )
    assert "simulate" in output
    assert output.endswith("False\n")


def test_flower_telemetry_and_update_check_are_disabled(monkeypatch):
    monkeypatch.setenv("FLWR_TELEMETRY_ENABLED", "1")
    monkeypatch.delenv("FLWR_DISABLE_UPDATE_CHECK")
    code = (
        "import os, glaucofed_server.federation.app; from flwr.supercore import constant, telemetry;"
        "print(telemetry.FLWR_TELEMETRY_ENABLED, os.environ[constant.FLWR_DISABLE_UPDATE_CHECK])"
    )
    assert run_python(code) == "0 1\n"


def test_unavailable_pretrained_weights_abort_study(data_directory, tmp_path):
    environment = {"HF_HUB_OFFLINE": "1", "HF_HUB_CACHE": str(tmp_path / "hub")}
    process = run_command("simulate", data_directory, "--out", tmp_path / "run", **environment)
    assert process.returncode == 1
    assert "--weights FILE" in process.stderr
    assert "Traceback" not in process.stderr
    assert not (tmp_path / "run").exists()


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"backbone": "hf-hub:someone/model"}, "backbone"),
        ({"backbone": "eficientnet_b3"}, "Close names: efficientnet_b3"),
        ({"rounds": 3, "seed": -1}, "(?s)seed.*rounds: no such setting"),
        ({"federation": {"strategy": "fedbn"}, "training": {"batch_norm": "frozen"}}, "batch_norm"),
        ({"machine": Machine(device="cuda:99")}, "no device 'cuda:99'"),
    ],
)
def test_invalid_setting_error_names_cause(data_directory, tmp_path, settings, message):
    with pytest.raises(GlaucofedError, match=message):
        glaucofed.simulate(data_directory, tmp_path, study=create_test_study(), **settings)


def test_invalid_path_error_names_cause_and_modifies_no_file(data_directory, tmp_path):
    existing_file, site_directory = tmp_path / "labels.csv", data_directory / "small"
    existing_file.write_text("image,label\n")
    for call, message in [
        (lambda: glaucofed.simulate(tmp_path / "missing", tmp_path / "run"), "no directory"),
        (lambda: glaucofed.simulate(site_directory, tmp_path / "run"), "specify its parent directory"),
        (lambda: glaucofed.simulate(data_directory, data_directory / "run"), "inside the data directory"),
        (lambda: glaucofed.simulate(data_directory, tmp_path), "holds other files"),
        (lambda: glaucofed.locate(site_directory, out=existing_file), "not a table that this command wrote"),
        (lambda: glaucofed.locate(tmp_path / "missing.jpg"), "no file or directory"),
        (lambda: glaucofed.predict(existing_file, site_directory), "not a whole glaucofed model"),
    ]:
        with pytest.raises(GlaucofedError, match=message):
            call()
    assert [path.read_text() for path in tmp_path.iterdir()] == ["image,label\n"]


@pytest.mark.parametrize(("setup_script", "min_auc"), [(REDUCE_DEMO_SCRIPT, 0.7), ("", 0.85)], ids=["reduced", "full"])
def test_wheel_runs_demo_outside_checkout(tmp_path, pytestconfig, setup_script, min_auc):
    if not setup_script and not os.environ.get("GLAUCOFED_TEST_FULL_DEMO"):
        pytest.skip("GLAUCOFED_TEST_FULL_DEMO is not set")
    build_command = [sys.executable, "-m", "hatchling", "build", "-t", "wheel", "-d", tmp_path]
    subprocess.run(build_command, cwd=pytestconfig.rootpath, check=True)
    with zipfile.ZipFile(next(tmp_path.glob("*.whl"))) as wheel:
        wheel.extractall(tmp_path / "installed")
    process = subprocess.run(
        [sys.executable, "-c", f"{setup_script}\nimport glaucofed.__main__", "demo", "--out", tmp_path / "demo"],
        cwd=tmp_path / "installed",
        capture_output=True,
        text=True,
    )
    assert process.returncode == 0, process.stderr
    assert "images in this study are synthetic" in process.stdout
    assert "glaucofed simulate DATA" in process.stdout
    assert "\x1b" not in process.stdout
    results = pd.read_csv(tmp_path / "demo/results.csv").set_index(["arm", "site", "metric"])["value"]
    assert results["federated", "(mean)", "auc"] > min_auc


def test_settings_reference_is_current(pytestconfig):
    assert (pytestconfig.rootpath / "docs/settings.md").read_text() == render_reference_page()
