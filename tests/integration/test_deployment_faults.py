"""Crashes, timeouts and full disks, with four sites so that a secure aggregation round can continue without one."""

import json
import os
import resource
import shutil
import signal
import time
from contextlib import closing
from pathlib import Path

import numpy as np
import pytest
from safetensors.numpy import load_file

from support.processes import DEPLOYED_SETTINGS, Deployment, ForkedProcess, wait_until
from support.studies import create_test_study

SITE_NAMES = ("east", "north", "small", "south")
STUDY = create_test_study(
    arms=["federated"], training={"steps_per_round": 2}, federation={"rounds": 6, "secure_aggregation": True}
)
# The site reads faults.json in its state directory, which maps a round number to "pause", "nan" or "scale".
FAULT_INJECTION_PATCH = """
import json, os, pathlib, signal, sys
from glaucofed_client.federation import handlers
from glaucofed_client.training.local_rounds import LocalRounds
faults_path, original_function = pathlib.Path(sys.argv[-1], "faults.json"), LocalRounds.compute_update
def compute_update(self, weights, round_number, salt=""):
    fault = json.loads(faults_path.read_text()).get(str(round_number)) if faults_path.exists() else None
    if fault == "pause":
        faults_path.unlink()
        os.kill(os.getpid(), signal.SIGSTOP)
    return original_function(self, weights, round_number, salt) * {"nan": float("nan"), "scale": 100}.get(fault, 1)
LocalRounds.compute_update = compute_update
# Runs are compared with each other, so they need the same batch secret.
handlers.load_batch_secret = lambda _: bytes(32)
"""


@pytest.fixture
def deployment(small_site, run_template, tmp_path):
    with closing(Deployment(tmp_path, process_type=ForkedProcess)) as deployment:
        for name in SITE_NAMES:
            deployment.enroll_site(shutil.copytree(small_site, tmp_path / name), run_template / "cache")
        deployment.allow_small_groups()
        deployment.start_server()
        deployment.start_clients(*SITE_NAMES, patch=FAULT_INJECTION_PATCH)
        for client in deployment.clients.values():
            client.wait_for_output("Connected")
        yield deployment


def load_core_weights(deployment, run_name):
    tensors = load_file(deployment.directory / run_name / "models/core.safetensors")
    return np.concatenate([tensors[name].ravel() for name in sorted(tensors)])


def read_report(deployment, run_name):
    return (deployment.directory / run_name / "report.html").read_text()


def schedule_fault(deployment, site_name, fault, round_number):
    (deployment.get_state_directory(site_name) / "faults.json").write_text(json.dumps({round_number: fault}))


def wait_for_pause(deployment, site_name):
    client = deployment.clients[site_name]
    status_path = Path(f"/proc/{client.pid}/status")
    wait_until(lambda: "(stopped)" in status_path.read_text(), describe_failure=lambda: client.output)
    return client


def limit_file_size(process, max_bytes):
    resource.prlimit(process.pid, resource.RLIMIT_FSIZE, (max_bytes, resource.RLIM_INFINITY))


def test_killed_processes_do_not_change_model(deployment):
    deployment.start_study("reference", study=STUDY).wait_for_exit()

    schedule_fault(deployment, "north", "pause", 2)
    study = deployment.start_study("killed", study=STUDY)
    wait_for_pause(deployment, "north").kill_and_wait()
    schedule_fault(deployment, "north", "pause", 3)
    deployment.start_clients("north", patch=FAULT_INJECTION_PATCH)

    north = wait_for_pause(deployment, "north")
    assert "core model, round 3 of 6" in deployment.get_status()
    deployment.server.kill_and_wait()
    schedule_fault(deployment, "north", "pause", 5)
    north.send_signal(signal.SIGCONT)
    study.wait_for_output("The server is not running")
    # Set GLAUCOFED_TEST_OUTAGE to test an outage that is longer than every lease and heartbeat interval of Flower.
    time.sleep(int(os.environ.get("GLAUCOFED_TEST_OUTAGE", 3)))
    deployment.start_server()

    wait_for_pause(deployment, "north")
    study.kill_and_wait()
    assert "interrupted at core model, round 5" in deployment.get_status()
    north.send_signal(signal.SIGCONT)
    deployment.start_study("killed", study=STUDY).wait_for_exit()
    assert np.array_equal(load_core_weights(deployment, "killed"), load_core_weights(deployment, "reference"))
    assert "left out" not in read_report(deployment, "killed")


def test_offline_slow_and_diverged_sites_miss_rounds(deployment):
    deployment.clients["east"].send_signal(signal.SIGTERM).wait_for_exit()
    schedule_fault(deployment, "north", "pause", 2)
    schedule_fault(deployment, "south", "nan", 4)
    schedule_fault(deployment, "east", "scale", 5)
    schedule_fault(deployment, "small", "pause", 6)
    study = deployment.start_study("absences", "--grace", 1, "--deadline", 12, study=STUDY)

    north = wait_for_pause(deployment, "north")
    assert "east: not connected; last heard" in deployment.get_status()
    study.wait_for_output("Round 2 needs updates from 3 of 4 hospitals. Waiting for")
    deployment.start_clients("east", patch=FAULT_INJECTION_PATCH)
    deployment.clients["east"].wait_for_output("Connected")
    north.send_signal(signal.SIGCONT)

    small = wait_for_pause(deployment, "small")
    study.wait_for_output("Round 6: left out small").wait_for_output("small: it gave no reply, and is not connected")
    small.send_signal(signal.SIGCONT)
    study.wait_for_exit()
    report = read_report(deployment, "absences")
    assert "east was left out of round" in report
    assert "south was left out of round 4: it gave weights that are not finite" in report
    assert "east was left out of round 5: it gave an update larger than" in report
    assert "small was left out of round 6: it gave no reply before the deadline" in report
    assert np.isfinite(load_core_weights(deployment, "absences")).all()


def test_full_disk_loses_no_finished_round(deployment):
    settings = create_test_study(
        **DEPLOYED_SETTINGS, training={"steps_per_round": 2}, federation={"rounds": 3, "secure_aggregation": True}
    )
    schedule_fault(deployment, "north", "pause", 2)
    study = deployment.start_study("full", study=settings)
    north = wait_for_pause(deployment, "north")
    limit_file_size(north, 500_000)
    limit_file_size(study, 500_000)
    north.send_signal(signal.SIGCONT)
    assert "free disk space" in study.wait_for_exit(1)
    assert not list((deployment.directory / "full").rglob("*.partial"))

    study = deployment.start_study("full", study=settings)
    study.wait_for_output("needs every hospital for train.finetune. Waiting for")
    assert "north: it gave a file error" in deployment.get_status()
    limit_file_size(north, resource.RLIM_INFINITY)
    assert "Round 1" not in study.wait_for_exit()
    assert "north was left out of rounds 2-3: it gave a file error" in read_report(deployment, "full")


def test_study_finishes_without_removed_site(deployment):
    settings = create_test_study(
        **DEPLOYED_SETTINGS, training={"steps_per_round": 2}, federation={"rounds": 2, "secure_aggregation": True}
    )
    schedule_fault(deployment, "east", "pause", 2)
    study = deployment.start_study("removed", study=settings)
    wait_for_pause(deployment, "east")
    deployment.start_server_command("remove-site", "east").wait_for_exit()
    assert "east: helped to train the core model, but was removed" in study.wait_for_exit()
    assert ",east," not in (deployment.directory / "removed/results.csv").read_text()
