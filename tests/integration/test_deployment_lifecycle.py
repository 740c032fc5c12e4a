"""Enrollment, revocation, shutdown and certificate renewal, each in a deployment of its own."""

import shutil
import signal
from contextlib import closing

import pytest

import glaucofed
from glaucofed_common.deployment.keys import load_or_create_private_key
from glaucofed_server.runtime.certificates import create_server_certificate
from support.processes import DEPLOYED_SETTINGS, Deployment, ForkedProcess
from support.studies import create_test_study

BASE64_JPEG_PREFIX = b"/9j/4AAQ"


@pytest.fixture
def deployment(tmp_path):
    with closing(Deployment(tmp_path, process_type=ForkedProcess)) as deployment:
        yield deployment


def test_enrollment_and_revocation(deployment, small_site):
    shutil.rmtree(deployment.coordinator_directory)
    deployment.start_server_command("init", "--host", "127.0.0.1", "--port", deployment.port).wait_for_exit()
    deployment.start_server()
    deployment.data_directories["east"] = small_site
    kit_path, state_directory = deployment.get_kit_path("east"), deployment.get_state_directory("east")
    output = deployment.start_server_command("add-site", "east", "--out", kit_path).wait_for_exit()
    authority_fingerprint = output.split("authority ")[1][:39]
    output = deployment.start_command("client", "enroll", kit_path, "--state", state_directory).wait_for_exit()
    assert authority_fingerprint in output
    assert "does not know this hospital's key" in deployment.start_client_command("start", "east").wait_for_exit(1)
    assert "east: has a kit, but its key is not registered" in deployment.get_status()

    deployment.start_server_command("register", "east", state_directory / "site.pub").wait_for_exit()
    client = deployment.start_client_command("start", "east").wait_for_output("Connected")
    assert "east: connected" in deployment.get_status()

    deployment.start_server_command("remove-site", "east").wait_for_exit()
    assert "has revoked this hospital's key" in client.wait_for_exit(1, timeout=30)
    assert "east: removed" in deployment.get_status()


def test_shutdown_and_purge(deployment, small_site, run_template):
    for name in ("north", "south", "east"):
        deployment.enroll_site(shutil.copytree(small_site, deployment.directory / name), run_template / "cache")
    deployment.allow_small_groups()
    deployment.start_server()
    deployment.start_clients(*deployment.data_directories)
    study = create_test_study(**DEPLOYED_SETTINGS, federation={"rounds": 1, "secure_aggregation": True})
    deployment.start_study("finished", study=study).wait_for_exit()
    state_directory = deployment.get_state_directory("north")
    purge_arguments = "client", "purge", "--state", state_directory
    assert "A client is running" in deployment.start_command(*purge_arguments).wait_for_exit(1)

    study_process = deployment.start_study("stopped").wait_for_output("Study ")
    assert "continues the study" in study_process.send_signal(signal.SIGTERM).wait_for_exit(130)
    signals = {
        deployment.clients["north"]: signal.SIGTERM,
        deployment.clients["south"]: signal.SIGINT,
        deployment.server: signal.SIGTERM,
    }
    for process, number in signals.items():
        assert "has stopped" in process.send_signal(number).wait_for_exit(timeout=30)
    assert not any(process.has_orphans for process in (study_process, *signals))
    assert "not running" in deployment.get_status(1)

    def find_embedded_images():
        return [
            path for path in state_directory.rglob("*") if path.is_file() and BASE64_JPEG_PREFIX in path.read_bytes()
        ]

    assert find_embedded_images()
    deployment.start_command(*purge_arguments).wait_for_exit()
    assert not find_embedded_images()
    assert not (state_directory / "crops").exists()
    assert glaucofed.predict(next(state_directory.rglob("finetuned.safetensors")), small_site / "normal")


def test_renewal_replaces_expired_certificate(deployment, small_site):
    deployment.enroll_site(small_site)
    directory = deployment.coordinator_directory
    keys = (load_or_create_private_key(directory / f"{name}.key") for name in ("server", "authority"))
    (directory / "server.pem").write_bytes(create_server_certificate("127.0.0.1", *keys, validity_days=-1))
    deployment.start_server()
    assert "server renew` now" in deployment.server.output
    assert "has expired" in deployment.start_client_command("start", "small").wait_for_exit(1)

    deployment.start_server_command("renew").wait_for_exit()
    deployment.server.send_signal(signal.SIGINT).wait_for_exit()
    deployment.start_server()
    deployment.start_client_command("start", "small").wait_for_output("Connected")
