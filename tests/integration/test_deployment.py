"""One deployed federation, whose server records all that it receives. Each test restores what it changes."""

import json
import shutil
import socket
import socketserver
import ssl
import stat
import threading
from contextlib import closing, contextmanager, suppress

import httpx
import pytest
from flwr.app import Message, RecordDict
from safetensors.numpy import load_file

from glaucofed_client.runtime.connection import create_fleet_client
from glaucofed_common.deployment.keys import load_or_create_private_key
from glaucofed_common.deployment.kit import Kit
from glaucofed_common.flower.superlink_run import SuperLinkRun
from glaucofed_common.models.card import RunContext
from glaucofed_common.wire.requests import Describe
from glaucofed_common.wire.serialization import serialize_body
from glaucofed_server.runtime.control import fetch_site_statuses
from glaucofed_server.runtime.coordinator_directory import CoordinatorDirectory
from support.processes import DEPLOYED_SETTINGS, Deployment, ForkedProcess, wait_until
from support.studies import create_test_study

MARKER = "zq7marker"
SITE_NAMES = ("north", "small", "south")
SINGLE_ROUND_STUDY = create_test_study(arms=["federated"], federation={"rounds": 1, "secure_aggregation": True})
RECORDING_PATCH = """
import os
from glaucofed_server.runtime.middleware import FleetMiddleware
original_call, traffic_file = FleetMiddleware.__call__, open(os.environ["TRAFFIC_PATH"], "ab", buffering=0)
async def record_request(middleware, scope, receive, send):
    async def record_event():
        event = await receive()
        traffic_file.write(event.get("body", b""))
        return event
    traffic_file.write(repr((scope["path"], scope["headers"])).encode())
    await original_call(middleware, scope, record_event, send)
FleetMiddleware.__call__ = record_request
"""


@pytest.fixture(scope="module")
def marked_data_directory(shared_data_directory, tmp_path_factory):
    """The shared sites, with MARKER in north's path, file names and patient ids, and in an undecodable file."""
    directory = shutil.copytree(shared_data_directory, tmp_path_factory.mktemp("marked") / MARKER)
    for path in list((directory / "north/images").iterdir()):
        path.rename(path.with_name(MARKER + path.name))
    sheet_path = directory / "north/labels.csv"
    sheet_path.write_text(sheet_path.read_text().replace("P0", f"{MARKER}P0") + f"{MARKER}.jpg,{MARKER},normal\n")
    (directory / f"north/images/{MARKER}.jpg").write_text(MARKER)
    return directory


@pytest.fixture(scope="module")
def deployment(marked_data_directory, run_template, tmp_path_factory):
    with closing(Deployment(tmp_path_factory.mktemp("federation"), process_type=ForkedProcess)) as deployment:
        for name in SITE_NAMES:
            deployment.enroll_site(marked_data_directory / name, run_template / "cache")
        deployment.start_server(patch=RECORDING_PATCH, TRAFFIC_PATH=str(deployment.directory / "traffic"))
        deployment.start_clients(*SITE_NAMES)
        for client in deployment.clients.values():
            client.wait_for_output("Connected")
        yield deployment


@pytest.fixture(scope="module")
def deployed_run(deployment):
    assert "Secure aggregation is on" in deployment.start_study("first").wait_for_exit()
    assert "finished" in deployment.get_status()
    return deployment.directory / "first"


@contextmanager
def edit_temporarily(path, edit_text):
    original_text = path.read_text()
    path.write_text(edit_text(original_text))
    try:
        yield
    finally:
        path.write_text(original_text)


def read_auc_rows(run_directory):
    return [row for row in (run_directory / "results.csv").read_text().splitlines() if ",north,auc," in row]


def read_histogram(run_directory, site_name):
    summary = json.loads((run_directory / "summary.json").read_text())
    return summary["findings"][site_name]["performance"]["federated"]["histogram"]


@pytest.mark.usefixtures("data_directory")
def test_deployed_study_equals_simulation(marked_data_directory, deployment, deployed_run, tmp_path):
    study_path, simulated_run = tmp_path / "study.toml", tmp_path / "simulated"
    study = create_test_study(
        **DEPLOYED_SETTINGS, exact_report=False, matrix=False, federation={"secure_aggregation": True}
    )
    study_path.write_text(study.to_toml())
    arguments = marked_data_directory, "--out", simulated_run, "--study", study_path
    deployment.start_simulation_with_secrets(deployed_run, *arguments).wait_for_exit()

    actual, expected = (load_file(run / "models/core.safetensors") for run in (deployed_run, simulated_run))
    assert all((actual[name] == expected[name]).all() for name in expected)
    assert read_auc_rows(deployed_run) == read_auc_rows(simulated_run) != []


def test_deployed_study_outputs(deployment, deployed_run):
    report = (deployed_run / "report.html").read_text()
    assert "under secure aggregation" in report
    assert "are synthetic" in report
    assert [path.name for path in deployed_run.rglob("*.safetensors")] == ["core.safetensors"]
    site_model_paths = deployment.get_state_directory("north").rglob("*.safetensors")
    assert {path.stem for path in site_model_paths} == {"core", "local", "finetuned"}


def test_policy_overrides_smallest_group(deployment, deployed_run):
    policy_path, strict_run = deployment.get_state_directory("south") / "policy.toml", deployment.directory / "strict"
    with edit_temporarily(policy_path, lambda text: text.replace("smallest_group = 10", "smallest_group = 15")):
        output = deployment.start_study("strict", study=SINGLE_ROUND_STUDY).wait_for_exit()
    assert read_histogram(deployed_run, "south")["glaucoma"]
    assert read_histogram(strict_run, "north")["glaucoma"]
    assert read_histogram(strict_run, "south") == {"glaucoma": [], "normal": []}
    assert "south: figures, curves or subgroups on fewer than 15" in output
    assert "over the 1 of 3 hospitals with a test AUC" in (strict_run / "report.html").read_text()


def test_rejected_unmasked_study_can_be_corrected(deployment, tmp_path):
    study_path = tmp_path / "study.toml"
    study_path.write_text("federation.secure_aggregation = false\npretrained = false")
    study = deployment.start_server_command("run", "--out", deployment.directory / "unmasked", "--study", study_path)
    assert study.wait_for_exit(1).count("requires secure aggregation") == 3
    assert "Secure aggregation is on" in deployment.start_study("unmasked", study=SINGLE_ROUND_STUDY).wait_for_exit()


def test_policy_rejects_job(deployment):
    with edit_temporarily(deployment.get_state_directory("small") / "policy.toml", lambda _: "jobs = ['federated']"):
        output = deployment.start_study("declined").wait_for_exit(1)
    assert "small: it gave a rejection, since its policy does not accept" in output


def test_server_receives_no_identifiers(marked_data_directory, deployment, deployed_run):
    invalid_row = f"{MARKER}x.jpg,{MARKER},{MARKER}\n"
    with edit_temporarily(marked_data_directory / "north/labels.csv", lambda text: text + invalid_row):
        assert "north: it gave a problem with its data" in deployment.start_study("invalid").wait_for_exit(1)
    state_directory, traffic_path = deployment.get_state_directory("north"), deployment.directory / "traffic"
    assert MARKER in (state_directory / "errors.log").read_text()
    assert MARKER in next(state_directory.rglob("predictions.csv")).read_text()
    assert b'"name":"north"' in traffic_path.read_bytes()
    assert b"get-fab" not in traffic_path.read_bytes()
    server_paths = [traffic_path, *deployment.directory.glob("*-run.log"), deployment.server.log_path]
    for directory in (deployment.coordinator_directory, deployed_run, deployment.directory / "invalid"):
        server_paths += directory.rglob("*")
    assert [path for path in server_paths if path.is_file() and MARKER.encode() in path.read_bytes()] == []


def test_audit_log_lists_every_reply(deployment, deployed_run):
    recorded_traffic, entries = (deployment.directory / "traffic").read_bytes(), []
    for name in SITE_NAMES:
        entries += map(json.loads, (deployment.get_state_directory(name) / "audit.log").read_text().splitlines())
    assert len(entries) == recorded_traffic.count(b"/v1/fleet/push-messages")
    assert all(entry["sha256"].encode() in recorded_traffic for entry in entries)
    assert all(entry["size"] > 0 and entry["time"] for entry in entries)
    assert {entry["kind"] for entry in entries if entry["size"] > 100_000} == {"train.masked"}


def test_public_port_serves_only_fleet_api_over_tls(deployment):
    private_key = load_or_create_private_key(deployment.get_state_directory("north") / "site.key")
    with closing(create_fleet_client(Kit.read_file(deployment.get_kit_path("north")), private_key)) as fleet:
        for path in ("/v1/control/list-nodes", "/v1/fleet/%2e%2e/control/list-nodes", "/v1/runtime/get-nodes", "/docs"):
            with pytest.raises(httpx.HTTPStatusError, match="404"):
                fleet._api._unary_unary(path=path, rpc_method="", request=fleet._node, response_type=None)
    ssl_context = ssl.create_default_context(cafile=deployment.coordinator_directory / "authority.pem")
    address = f"127.0.0.1:{deployment.port}/v1/fleet/pull-messages"
    with httpx.Client(verify=ssl_context, trust_env=False) as client:
        assert client.get(f"https://{address}").status_code == 405
        assert client.post(f"https://{address}").status_code == 403
        with pytest.raises(httpx.TransportError):
            client.post(f"http://{address}")


def test_control_port_requires_secret(deployment):
    endpoint, _ = fetch_site_statuses(deployment.coordinator_directory)
    url = f"{endpoint.url}/v1/control/list-nodes"
    assert httpx.post(url, trust_env=False).status_code == 403
    with endpoint.create_client() as client:
        assert client.post(url, headers={"content-type": "application/protobuf"}).status_code == 200


def test_secrets_are_private(deployment):
    directory, state_directory = deployment.coordinator_directory, deployment.get_state_directory("north")
    secret_paths = [*directory.glob("*.key"), state_directory / "site.key", directory / "control.json"]
    assert [stat.S_IMODE(path.stat().st_mode) for path in secret_paths] == [0o600] * 4
    assert [stat.S_IMODE(path.stat().st_mode) for path in (directory, state_directory)] == [0o700] * 2
    assert "PRIVATE" not in deployment.get_kit_path("north").read_text()
    registration = deployment.start_server_command("register", "north", state_directory / "site.key")
    assert "must never leave" in registration.wait_for_exit(1)


@pytest.mark.parametrize(
    ("old_text", "new_text", "expected_reason"),
    [
        ("test_resnet", "hf-hub:someone/model", "BAD_REQUEST"),
        ("test_resnet", "local-dir:/etc", "BAD_REQUEST"),
        ("0123456789abcdef", "../../elsewhere", "BAD_REQUEST"),
        ('"seed":0', '"weights":"/etc/passwd"', "BAD_REQUEST"),
        ("query.describe", "query.run_this", "BAD_REQUEST"),
        ("version", "0.0.1", "OTHER_VERSION"),
    ],
)
def test_site_rejects_invalid_request(deployment, old_text, new_text, expected_reason):
    body = serialize_body(Describe(context=RunContext(run="0123456789abcdef", study=SINGLE_ROUND_STUDY)))["body"]
    body["json"] = body["json"].replace(old_text, new_text)
    if old_text == "version":
        body["version"] = new_text
    endpoint, statuses = fetch_site_statuses(deployment.coordinator_directory)
    node_id, _ = statuses["small"].connection
    superlink_run = SuperLinkRun(endpoint.url, endpoint.create_client)
    try:
        message = Message(RecordDict({"body": body}), node_id, "query.describe".replace(old_text, new_text))
        message_ids = list(superlink_run.grid.push_messages([message]))
        (reply,) = wait_until(lambda: superlink_run.receiver.poll_replies(message_ids)).values()
    finally:
        superlink_run.stop_run()
    assert reply.error.reason == expected_reason


def forward_bytes(source, destination):
    with suppress(OSError):
        while chunk := source.recv(65536):
            destination.sendall(chunk)


def test_check_passes_through_proxy(deployment):
    proxy_requests = []

    class TunnelHandler(socketserver.BaseRequestHandler):
        def handle(self):
            proxy_requests.append(self.request.recv(4096))
            with socket.create_connection(("127.0.0.1", deployment.port)) as upstream:
                self.request.sendall(b"HTTP/1.1 200 OK\r\n\r\n")
                threading.Thread(target=forward_bytes, args=(upstream, self.request), daemon=True).start()
                forward_bytes(self.request, upstream)

    with socketserver.ThreadingTCPServer(("127.0.0.1", 0), TunnelHandler) as proxy:
        threading.Thread(target=proxy.serve_forever, daemon=True).start()
        proxy_url = f"http://127.0.0.1:{proxy.server_address[1]}"
        environment = {"HTTPS_PROXY": proxy_url, "https_proxy": proxy_url, "NO_PROXY": "", "no_proxy": ""}
        assert deployment.start_client_command("check", "small", **environment).wait_for_exit().count(" ok ") == 7
        proxy.shutdown()
    assert proxy_requests[0].startswith(f"CONNECT 127.0.0.1:{deployment.port}".encode())


def test_check_reports_other_authority(deployment, tmp_path):
    other_coordinator, kit_path = CoordinatorDirectory(tmp_path / "coordinator"), tmp_path / "small.kit"
    other_coordinator.initialize_federation("127.0.0.1", deployment.port)
    other_coordinator.add_site("small", kit_path)
    output = deployment.start_client_command("check", "small", kit_path=kit_path).wait_for_exit(1)
    assert "not signed by this kit's certificate" in output


def test_check_reports_missing_data_directory(deployment, tmp_path):
    output = deployment.start_client_command("check", "small", data_directory=tmp_path / "absent").wait_for_exit(1)
    assert "There is no directory" in output
    assert output.count(" ok ") == 6


def test_check_reports_version_mismatch_and_clock_skew(deployment):
    patch = (
        "from datetime import datetime, timedelta\n"
        "from glaucofed_client.runtime import connection\n"
        "connection.RELEASE_HEADERS |= {'glaucofed-version': '0.0.1', 'glaucofed-protocol': '0'}\n"
        "connection.datetime = type('FastClock', (), {'now': lambda zone: datetime.now(zone) + timedelta(seconds=60)})"
    )
    output = deployment.start_client_command("check", "small", patch=patch).wait_for_exit(1)
    assert "this hospital glaucofed 0.0.1 (protocol version 0)" in output
    assert "s ahead of the coordinator's" in output
