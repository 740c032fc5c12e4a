"""A coordinator and three real sites, each in a network namespace whose only link is to the coordinator's."""

import subprocess
from contextlib import ExitStack, closing
from pathlib import Path

import pytest
import timm
from safetensors.numpy import load_file
from safetensors.torch import save_file

import glaucofed
from support.processes import DEPLOYED_SETTINGS, Deployment, wait_until

SITE_NAMES = ("acrima", "drishti", "hrf")
HOST = "10.77.0.1"


def get_namespace_prefix(process):
    return "nsenter", f"--net=/proc/{process.pid}/ns/net"


def create_namespaces(stack):
    """Return a command prefix for each site and, under the key None, for the coordinator."""
    if subprocess.run("unshare --net ip link add name a type veth peer name b", shell=True).returncode:
        pytest.skip("this machine does not allow network namespaces")
    processes = {
        name: stack.enter_context(subprocess.Popen(["unshare", "--net", "cat"], stdin=subprocess.PIPE))
        for name in (None, *SITE_NAMES)
    }
    wait_until(lambda: all(Path(f"/proc/{process.pid}/comm").read_text() == "cat\n" for process in processes.values()))
    prefixes = {name: get_namespace_prefix(process) for name, process in processes.items()}

    def run_ip_commands(name, *lines):
        subprocess.run([*prefixes[name], "ip", "-batch", "-"], input="\n".join(lines), text=True, check=True)

    run_ip_commands(None, "link set lo up", f"address add {HOST}/32 dev lo")
    for number, name in enumerate(SITE_NAMES, start=1):
        link = f"link add name to{number} type veth peer name out netns {processes[name].pid}"
        run_ip_commands(None, link, f"address add 10.77.{number}.1/24 dev to{number}", f"link set to{number} up")
        route = f"route add {HOST} via 10.77.{number}.1"
        run_ip_commands(name, f"address add 10.77.{number}.2/24 dev out", "link set out up", route)
    return prefixes


def link_site(source, target):
    """Link the site's data, or a fifth of ACRIMA's images, which its file names label."""
    target.parent.mkdir(exist_ok=True)
    if source.name != "acrima":
        target.symlink_to(source)
        return
    for path in sorted(source.rglob("*.jpg"))[::5]:
        link_path = target / ("glaucoma" if "_g_" in path.name else "normal") / path.name
        link_path.parent.mkdir(parents=True, exist_ok=True)
        link_path.symlink_to(path)


def test_deployment_across_networks_equals_simulation(real_data_directory, tmp_path):
    study = glaucofed.Study(
        **DEPLOYED_SETTINGS,
        backbone="efficientnet_b3_trunk",
        input_size=64,
        exact_report=False,
        matrix=False,
        training={"steps_per_round": 2},
        federation={"rounds": 2, "secure_aggregation": True},
        finetuning={"rounds": 1},
    )
    weights_path, data_directory = tmp_path / "b3.safetensors", tmp_path / "data"
    with ExitStack() as stack:
        prefixes = create_namespaces(stack)
        save_file(timm.create_model("efficientnet_b3.ra2_in1k", pretrained=True).state_dict(), weights_path)
        deployment = stack.enter_context(closing(Deployment(tmp_path, HOST)))
        deployment.prefixes = prefixes
        for name in SITE_NAMES:
            link_site(real_data_directory / "hospitals" / name, data_directory / name)
            deployment.enroll_site(data_directory / name)
        deployment.start_server()
        deployment.start_clients(*SITE_NAMES, HF_HOME=str(tmp_path / "no hub"))
        for client in deployment.clients.values():
            client.wait_for_output("Connected")
        deployment.start_study("deployed", "--weights", weights_path, study=study).wait_for_exit()
        options = "--out", tmp_path / "simulated", "--study", tmp_path / "deployed.toml", "--weights", weights_path
        deployment.start_simulation_with_secrets(tmp_path / "deployed", data_directory, *options).wait_for_exit()
    actual, expected = (load_file(tmp_path / run / "models/core.safetensors") for run in ("deployed", "simulated"))
    assert all((actual[name] == expected[name]).all() for name in expected)
    assert (tmp_path / "deployed/results.csv").read_text() == (tmp_path / "simulated/results.csv").read_text()
