"""The overhead of a B3 round over TLS on loopback, with no training: seconds per round and bytes sent per node."""

import json
import os
import shutil
import signal
import subprocess
import sys
from contextlib import ExitStack, closing
from pathlib import Path

import numpy as np
import timm
from cryptography.hazmat.primitives import serialization
from cryptography.hazmat.primitives.asymmetric import ec

import glaucofed
from glaucofed_server.runtime.coordinator_directory import CoordinatorDirectory
from glaucofed_simulations.synthetic.sites import SyntheticSite

sys.path.append(str(Path(__file__).parents[1] / "tests"))
from support.processes import Deployment, find_free_port, wait_until

_NO_TRAINING = """
import numpy as np
from glaucofed_client.training.local_rounds import LocalRounds
from glaucofed_common.training.schedule import Schedule
noise = np.random.default_rng().uniform(-5, 5, 20_000_000).astype(np.float32)
def compute_update(self, weights, number, salt=""):
    study = self.trainer.study
    rate = Schedule(1, study.federation.rounds, study.training.learning_rate).get_learning_rate(number, 0.5, "cosine")
    return rate * noise[number : number + weights.size]
LocalRounds.compute_update = compute_update
"""
_LOG_ROUND_TIMES = """
import time, glaucofed_common.training.rounds as rounds, glaucofed_server.runtime.deployed_study as deployed_study
deployed_study.check_feasibility = lambda *_: None  # The sites are too small to score, so that only overhead is timed.
save = rounds.save_checkpoint
rounds.save_checkpoint = lambda *arguments: (save(*arguments), print("MARK", time.perf_counter(), flush=True))
"""
_APP = """
[project]
name = "stock"
version = "1.0.0"
[tool.flwr.app]
publisher = "benchmark"
components = {{serverapp = "stock_app:server", clientapp = "stock_app:{client}"}}
config = {{secure = {secure}, nodes = {nodes}, rounds = {rounds}, weights = {weights}, out = {out}}}
"""


def measure_glaucofed_round(directory: Path, *, secure: bool, node_count: int) -> float:
    """Return the median seconds per round, including the checkpoint and the validation of the new weights."""
    directory.mkdir(parents=True)
    with closing(Deployment(directory)) as deployment:
        for number in range(node_count):
            deployment.enroll_site(SyntheticSite(name=f"site{number}", patient_count=8).write_files(directory / "data"))
            (deployment.get_state_directory(f"site{number}") / "policy.toml").write_text(
                "require_secure_aggregation = false"
            )
        deployment.start_server()
        deployment.start_clients(*deployment.data_directories, patch=_NO_TRAINING)
        # The width of a masked value depends on the round and on the number of steps, so both are the default study's.
        training = {"most_passes_per_round": 1000}
        study = glaucofed.Study(arms=["federated"], training=training, federation={"secure_aggregation": secure})
        output = (
            deployment.start_study("run", study=study, patch=_LOG_ROUND_TIMES)
            .wait_for_output("MARK", count=study.federation.rounds)
            .output
        )
    return float(np.median(np.diff([float(line.split()[1]) for line in output.splitlines() if "MARK" in line])))


def measure_stock_round(directory: Path, *, secure: bool, node_count: int, round_count: int) -> dict[str, float]:
    """Time a round of unmodified Flower. Plain rounds send one array per tensor; SecAgg+ sends one flat array."""
    port, app, result_path = find_free_port(), directory / "app", directory / "result.json"
    app.mkdir(parents=True)
    CoordinatorDirectory(tls := directory / "tls").initialize_federation("127.0.0.1", port)
    state = timm.create_model("efficientnet_b3.ra2_in1k", pretrained=True, num_classes=1).state_dict()
    np.savez(directory / "weights.npz", **{name: value.numpy() for name, value in state.items()})
    shutil.copy(Path(__file__).with_name("stock_app.py"), app)
    values = {
        "secure": secure,
        "nodes": node_count,
        "rounds": round_count,
        "weights": str(directory / "weights.npz"),
        "out": str(result_path),
    }
    client = "secure_client" if secure else "plain_client"
    (app / "pyproject.toml").write_text(_APP.format(client=client, **{k: json.dumps(v) for k, v in values.items()}))
    address, authority = f"127.0.0.1:{port}", tls / "authority.pem"
    (directory / "config.toml").write_text(
        f'[superlink.bench]\naddress = "{address}"\nroot-certificates = "{authority}"'
    )
    # Importing glaucofed has already turned off Flower's telemetry, update check and installing of dependencies.
    path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    with ExitStack() as stack:
        log = stack.enter_context((directory / "flower.log").open("w"))
        options = {"env": os.environ | {"FLWR_HOME": str(directory), "PATH": path}, "stdout": log, "stderr": log}

        def start_process(*command):
            child = stack.enter_context(subprocess.Popen(list(map(str, command)), start_new_session=True, **options))
            stack.callback(os.killpg, child.pid, signal.SIGKILL)

        tls_options = (
            "--ssl-ca-certfile",
            authority,
            "--ssl-certfile",
            tls / "server.pem",
            "--ssl-keyfile",
            tls / "server.key",
        )
        start_process(
            "flower-superlink", "--host", "127.0.0.1", "--port", port, "--enable-supernode-auth", *tls_options
        )
        wait_until(lambda: "Uvicorn running" in (directory / "flower.log").read_text())
        for number in range(node_count):
            key = _write_key(directory / f"node{number}")
            subprocess.run(["flwr", "supernode", "register", f"{key}.pub", "bench"], check=True, **options)
            node_options = "--root-certificates", authority, "--auth-supernode-private-key", key
            start_process(
                "flower-supernode",
                "--superlink",
                address,
                "--host",
                "127.0.0.1",
                "--port",
                find_free_port(),
                *node_options,
            )
        subprocess.run(["flwr", "run", app, "bench"], check=True, **options)
        wait_until(result_path.exists, 300 * round_count, (directory / "flower.log").read_text)
    return json.loads(result_path.read_text())


def _write_key(path: Path) -> Path:
    key, pem, ssh = ec.generate_private_key(ec.SECP384R1()), serialization.Encoding.PEM, serialization.Encoding.OpenSSH
    path.write_bytes(key.private_bytes(pem, serialization.PrivateFormat.OpenSSH, serialization.NoEncryption()))
    path.with_suffix(".pub").write_bytes(key.public_key().public_bytes(ssh, serialization.PublicFormat.OpenSSH))
    return path


def count_round_bytes(state_directory: Path) -> float:
    """Return the mean size of a round's replies in the site's audit log, with the keys and the validation."""
    entries = [json.loads(line) for line in (state_directory / "audit.log").read_text().splitlines()]
    return sum(entry["size"] for entry in entries) / sum(entry["kind"] == "train.masked" for entry in entries)
