"""Ray runs only in a network namespace without an external route."""

import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from safetensors.numpy import load_file

import glaucofed
from glaucofed_simulations.synthetic.sites import SyntheticSite
from support.studies import create_test_study

NAMESPACE_PREFIX = ["unshare", "--map-root-user", "--net", "sh", "-c", 'ip link set lo up && exec "$@"', "-"]
CLUSTER_SCRIPT = """
export HOME="$1" RAY_USAGE_STATS_ENABLED=0 RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER=0
echo '{}' > "$HOME/ray_bootstrap_config.yaml"
"$2" -m ray.scripts.scripts start --head --block --num-cpus 4 --port 6399 --include-dashboard false > "$HOME/ray.log" &
cluster=$!
trap 'kill $cluster; wait $cluster' EXIT
until grep -q "Ray runtime started" "$HOME/ray.log"; do kill -0 $cluster || exit 1; sleep 0.5; done
shift
RAY_ADDRESS=127.0.0.1:6399 "$@"
"""
# `flwr run` gives a new SuperLink 15 seconds to start, which a busy machine exceeds. It also uses one that is running.
# The pattern matches a socket that listens on 127.0.0.1:39091.
SUPERLINK_SCRIPT = """
flower-superlink --insecure --simulation --host 127.0.0.1 --port 39091 > superlink.log 2>&1 &
until grep -q " 0100007F:98B3 00000000:0000 0A" /proc/net/tcp; do kill -0 $! || exit 1; sleep 0.5; done
"""


def run_in_namespace(*command):
    return subprocess.run([*NAMESPACE_PREFIX, *map(str, command)], capture_output=True, text=True, timeout=600)


@pytest.fixture(scope="module", autouse=True)
def require_network_namespace():
    if sys.platform != "linux" or run_in_namespace("true").returncode:
        pytest.skip("this machine cannot create a network namespace")


@pytest.mark.parametrize("use_cluster", [False, True])
def test_ray_matches_in_process_engine(data_directory, tmp_path, use_cluster):
    study_path, run_directory = tmp_path / "study.toml", tmp_path / "run"
    study = create_test_study(
        training={"steps_per_round": 2}, federation={"secure_aggregation": use_cluster, "rounds": 2}
    )
    study_path.write_text(study.to_toml())
    expected_directory = glaucofed.simulate(data_directory, tmp_path / "in-process", study=study).directory
    prefix = ("env", "PYTHONUNBUFFERED=1", "sh", "-c", CLUSTER_SCRIPT, "-", tmp_path) if use_cluster else ()
    arguments = "simulate", data_directory, "--out", run_directory, "--engine", "ray", "--study", study_path
    process = run_in_namespace(*prefix, sys.executable, "-m", "glaucofed", *arguments)
    assert process.returncode == 0, process.stderr
    assert (run_directory / "results.csv").read_bytes() == (expected_directory / "results.csv").read_bytes()
    actual, expected = (load_file(path / "models/core.safetensors") for path in (run_directory, expected_directory))
    assert all((actual[name] == expected[name]).all() for name in expected)


def test_flwr_run_matches_in_process_engine(tmp_path, pytestconfig):
    """Run the commands of `docs/flower.md`. The PID namespace ends the SuperLink that `flwr run` leaves running."""
    study = create_test_study(
        arms=["federated"], training={"steps_per_round": 2}, federation={"secure_aggregation": True, "rounds": 2}
    )
    for name in ("east", "north", "south"):
        SyntheticSite(name=name, patient_count=8).write_files(tmp_path / "DATA")
    expected_directory = glaucofed.simulate(tmp_path / "DATA", tmp_path / "in-process", study=study).directory
    shutil.copytree(pytestconfig.rootpath / "examples/flower", tmp_path / "examples/flower")
    page = (pytestconfig.rootpath / "docs/flower.md").read_text()
    commands = re.search(r"```sh\npip install .*?\n(.*?)\n```", page, re.DOTALL)[1]
    commands = commands.replace("flwr run", SUPERLINK_SCRIPT + "flwr run")
    thread_count = torch.get_num_threads()
    options = (
        f"--run-config \"study='{expected_directory}/study.toml'\" "
        "--federation-config 'init-args-num-cpus=1 client-resources-num-cpus=1'"
    )
    script = f'cd "$HOME"; PATH="{Path(sys.executable).parent}:$PATH"\n{commands} {options}'
    environment = "env", f"HOME={tmp_path}", f"OMP_NUM_THREADS={thread_count}"
    process = run_in_namespace("unshare", "--pid", "--kill-child", "--mount-proc", *environment, "sh", "-c", script)
    run_directory = tmp_path / "runs/flower"
    assert (run_directory / "report.html").exists(), process.stdout + process.stderr
    for name in ("results.csv", "metrics.csv", "models/core.safetensors"):
        assert (run_directory / name).read_bytes() == (expected_directory / name).read_bytes()
