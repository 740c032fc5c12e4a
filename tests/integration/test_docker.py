"""The Docker Compose files. No image is built: Compose resolves the files, and each command runs as a local process."""

import json
import os
import re
import shutil
import subprocess
import sys
import tomllib
from contextlib import ExitStack, closing
from pathlib import Path

import pytest
import tomli_w

from support.processes import Deployment, Process, find_free_port

DOCKER_DIRECTORY = Path(__file__).parents[2] / "docker"


def resolve_services(*file_names, **environment):
    compose = ["docker-compose"] if shutil.which("docker-compose") else ["docker", "compose"]
    if not shutil.which(compose[0]) or subprocess.run([*compose, "version"], capture_output=True).returncode:
        pytest.skip("Docker Compose is not installed")
    options = [argument for name in file_names for argument in ("--file", DOCKER_DIRECTORY / name)]
    config = subprocess.check_output([*compose, *options, "config", "--format", "json"], env=os.environ | environment)
    return json.loads(config)["services"]


def get_local_command(service, volumes_directory, replacements=None):
    """Return the service's command, with each container path mapped to the host directory that is mounted there."""
    mounts = {volume["target"]: volumes_directory / volume["source"] for volume in service["volumes"]}

    def convert_argument(argument):
        if not argument.startswith("/"):
            return (replacements or {}).get(argument, argument)
        path = Path(argument)
        assert argument in mounts or str(path.parent) in mounts, f"{argument} is not in a mounted volume"
        return mounts.get(argument) or mounts[str(path.parent)] / path.name

    return [convert_argument(argument) for argument in service["command"]]


def test_containers_are_restricted_and_site_opens_no_port(tmp_path):
    environment = {"KIT": str(tmp_path / "kit"), "DATA": str(tmp_path)}
    client = resolve_services("hospital.yaml", **environment)["client"]
    cuda_client = resolve_services("hospital.yaml", "cuda.yaml", **environment)["client"]
    assert "ports" not in client
    assert {volume["target"]: volume.get("read_only", volume["type"]) for volume in client["volumes"]} == {
        "/kit.toml": True,
        "/data": True,
        "/state": "volume",
    }
    dockerfile = (DOCKER_DIRECTORY / "Dockerfile").read_text()
    stages = {stage.split()[2]: stage for stage in re.split(r"(?m)^FROM ", dockerfile)[1:]}
    coordinator_services, demo_services = (resolve_services(name) for name in ("coordinator.yaml", "demo.yaml"))
    for service in (client, cuda_client, *coordinator_services.values(), *demo_services.values()):
        assert (service["read_only"], service["cap_drop"]) == (True, ["ALL"])
        assert "\nUSER glaucofed" in stages[service["build"]["target"]]


def test_site_command_connects_to_coordinator_command(small_site, tmp_path):
    server = resolve_services("coordinator.yaml")["server"]
    with closing(Deployment(tmp_path)) as deployment:
        deployment.enroll_site(small_site)
        deployment.get_state_directory("small").rename(tmp_path / "state")
        environment = {"KIT": str(deployment.get_kit_path("small")), "DATA": str(small_site)}
        client = resolve_services("hospital.yaml", **environment)["client"]
        deployment.start_command(*get_local_command(server, tmp_path))
        deployment.start_command(*get_local_command(client, tmp_path)).wait_for_output("Connected")
        assert "small: connected" in deployment.get_status()


def test_demo_federation_finishes_study(tmp_path):
    services = resolve_services("demo.yaml")
    replacements = {"server": "127.0.0.1", "8443": str(find_free_port())}
    setup_arguments = get_local_command(services["setup"], tmp_path, replacements)
    subprocess.run([sys.executable, *services["setup"]["entrypoint"][1:], *setup_arguments], check=True)
    (study_path,) = tmp_path.rglob("study.toml")
    small_model = {"backbone": "test_resnet", "input_size": 32, "training": {"steps_per_round": 2}}
    study_path.write_text(tomli_w.dumps(tomllib.loads(study_path.read_text()) | small_model))
    with ExitStack() as stack:

        def start_service(name):
            process = Process(tmp_path / f"{name}.log", *get_local_command(services[name], tmp_path))
            stack.callback(process.kill_and_wait)
            return process

        server = start_service("server")
        for name in ("a", "b", "c"):
            start_service(name)
        server.wait_for_output("Serving")
        assert "are synthetic" in start_service("study").wait_for_exit()
    assert "synthetic-c" in (tmp_path / "runs/demo/report.html").read_text()
