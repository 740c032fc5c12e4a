"""Incomplete uploads, proxy variables and authentication errors, against a real server on loopback."""

import os
import socketserver
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from datetime import UTC, datetime, timedelta

import httpx
import numpy as np
import pytest
from cryptography.hazmat.primitives.asymmetric import ec
from flwr.app import Array, ArrayRecord, Message, RecordDict
from flwr.supernode import node_auth_http_interceptor

from glaucofed_client.runtime import connection, preflight
from glaucofed_client.runtime.state_directory import StateDirectory
from glaucofed_common.core.errors import GlaucofedError
from glaucofed_common.core.progress import SILENT
from glaucofed_common.deployment.kit import Kit
from glaucofed_common.flower import supernode
from glaucofed_common.flower.superlink_run import SuperLinkRun
from glaucofed_common.wire.replies import Failure
from glaucofed_server.runtime.control import fetch_site_statuses
from glaucofed_server.runtime.coordinator_directory import CoordinatorDirectory
from glaucofed_server.runtime.grid import RegisteredMembership, SuperLinkGrid
from glaucofed_server.runtime.status import StudyProgress
from support.processes import Deployment, ForkedProcess, wait_until

SHORT_UPLOAD_TTL_PATCH = """
from flwr.supercore.corestate import in_memory_corestate
in_memory_corestate.OBJECT_PUSH_SESSION_TTL_SECONDS = 8
"""
SITE_NAMES = ("healthy", "faulty")


@pytest.fixture(scope="module")
def deployment(tmp_path_factory):
    with closing(Deployment(tmp_path_factory.mktemp("connection"), process_type=ForkedProcess)) as deployment:
        for name in SITE_NAMES:
            deployment.enroll_site(deployment.directory / name)
        deployment.start_server(patch=SHORT_UPLOAD_TTL_PATCH)
        yield deployment


@pytest.fixture(autouse=True)
def clear_proxy_variables(monkeypatch):
    for name in [name for name in os.environ if name.lower().endswith("_proxy")]:
        monkeypatch.delenv(name)


def load_credentials(deployment, name="healthy"):
    private_key = StateDirectory(deployment.get_state_directory(name)).create_missing_files()
    return Kit.read_file(deployment.get_kit_path(name)), private_key


def fetch_status(deployment, name="healthy"):
    return fetch_site_statuses(deployment.coordinator_directory)[1][name]


def create_reply(request, value):
    return Message(RecordDict({"arrays": ArrayRecord({"flat": Array(np.full(9, value))})}), reply_to=request)


@pytest.fixture
def fleets(deployment, monkeypatch):
    # The sites share this process with the coordinator, whose task id must stay as it is.
    monkeypatch.setattr(supernode, "initialize_run", lambda _: None)
    fleets = {name: connection.create_fleet_client(*load_credentials(deployment, name)) for name in SITE_NAMES}
    for fleet in fleets.values():
        fleet.activate_node(0)
    yield fleets
    for fleet in fleets.values():
        fleet.close()


def exchange_messages(deployment, timeout):
    """Return each site's reply and its latency in seconds."""
    coordinator_directory = CoordinatorDirectory(deployment.coordinator_directory)
    progress = StudyProgress(coordinator_directory, deployment.directory, SILENT)
    membership = RegisteredMembership(coordinator_directory, progress, timeout)
    names, start_time = {node_id: name for name, node_id in membership.get_node_ids().items()}, time.monotonic()
    with closing(SuperLinkGrid(coordinator_directory, membership, progress, grace_seconds=60)) as grid:
        replies = grid.send_and_receive([Message(RecordDict(), node_id, "query") for node_id in names], timeout=timeout)
        return {names[reply.metadata.src_node_id]: (reply, time.monotonic() - start_time) for reply in replies}


def send_partial_reply(fleet, monkeypatch):
    """Announce a reply and upload none of its objects. Return a function that completes the upload."""
    calls, push_objects = [], supernode.inflatable_utils.push_objects
    request = wait_until(fleet.receive_message, 30)
    with monkeypatch.context() as patch:
        patch.setattr(supernode.inflatable_utils, "push_objects", lambda *args, **kwargs: calls.append((args, kwargs)))
        fleet.send_reply(create_reply(request, 2))
    return lambda: push_objects(*calls[0][0], **calls[0][1])


@pytest.mark.parametrize("fault", ["incomplete upload", "no reply"])
def test_only_faulty_site_times_out(deployment, fleets, monkeypatch, fault):
    with ThreadPoolExecutor() as executor:
        future = executor.submit(exchange_messages, deployment, timeout=5)
        if fault == "incomplete upload":
            send_partial_reply(fleets["faulty"], monkeypatch)
        request = wait_until(fleets["healthy"].receive_message, 30)
        time.sleep(0.5)
        fleets["healthy"].send_reply(create_reply(request, 1))
        replies = future.result()
    assert replies["healthy"][0].content["arrays"]["flat"].numpy().tolist() == [1] * 9
    assert replies["healthy"][1] < 5
    assert replies["faulty"][0].error.code == Failure.LATE


@pytest.mark.parametrize("recovery", ["upload completes", "upload expires", "site restarts"])
def test_interrupted_upload_recovers(deployment, fleets, monkeypatch, recovery):
    with ThreadPoolExecutor() as executor:
        future = executor.submit(exchange_messages, deployment, timeout=40)
        complete_upload = send_partial_reply(fleets["faulty"], monkeypatch)
        fleets["healthy"].send_reply(create_reply(wait_until(fleets["healthy"].receive_message, 30), 1))
        time.sleep(0.5)
        if recovery == "site restarts":
            fleets["faulty"].close()
            fleets["faulty"] = connection.create_fleet_client(*load_credentials(deployment, "faulty"))
            fleets["faulty"].activate_node(0)
        if recovery == "upload completes":
            complete_upload()
        else:
            fleets["faulty"].send_reply(create_reply(wait_until(fleets["faulty"].receive_message, 30), 2))
        assert future.result()["faulty"][0].content["arrays"]["flat"].numpy().tolist() == [2] * 9


def test_status_reports_stale_node_id(deployment):
    with closing(connection.create_fleet_client(*load_credentials(deployment))) as fleet:
        fleet._node.node_id = 12345
        with pytest.raises(httpx.HTTPStatusError, match="401"):
            fleet.receive_message()
        assert str(fetch_status(deployment)) == "reconnecting"
        fleet.activate_node(12345)
        assert str(fetch_status(deployment)) == "connected"
    assert str(fetch_status(deployment)).startswith("not connected")


@pytest.mark.parametrize(("offset_seconds", "expected"), [(60, "clock is ahead of"), (-600, "clock is behind")])
def test_status_reports_clock_skew(deployment, monkeypatch, offset_seconds, expected):
    monkeypatch.setattr(
        node_auth_http_interceptor, "now", lambda: datetime.now(UTC) + timedelta(seconds=offset_seconds)
    )
    assert connection.probe_server(*load_credentials(deployment)).status_code == 401
    assert expected in str(fetch_status(deployment))


def test_invalid_signature_does_not_update_last_seen(deployment, monkeypatch):
    last_seen, sign_message = fetch_status(deployment).last_seen, node_auth_http_interceptor.sign_message
    other_key = ec.generate_private_key(ec.SECP384R1())
    monkeypatch.setattr(node_auth_http_interceptor, "sign_message", lambda _, data: sign_message(other_key, data))
    assert connection.probe_server(*load_credentials(deployment)).status_code == 401
    assert "invalid signature" in str(fetch_status(deployment))
    assert fetch_status(deployment).last_seen == last_seen


@pytest.fixture
def proxy():
    """A mock proxy that records each request line, and rejects the request."""

    class Handler(socketserver.StreamRequestHandler):
        def handle(self):
            server.request_lines.append(self.rfile.readline().decode())
            self.wfile.write(b"HTTP/1.1 403 Forbidden\r\n\r\n")

    with socketserver.TCPServer(("127.0.0.1", 0), Handler) as server:
        server.request_lines, server.address = [], f"127.0.0.1:{server.server_address[1]}"
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        yield server
        server.shutdown()


@pytest.mark.parametrize(
    ("variables", "uses_proxy"),
    [
        ({"NO_PROXY": "localhost,[::1]"}, False),
        ({"NO_PROXY": "fd00::/8"}, False),
        ({"HTTP_PROXY": "socks://{proxy}"}, False),
        ({"ALL_PROXY": "socks5://{proxy}", "NO_PROXY": "[::1], 127.0.0.1"}, False),
        ({"HTTPS_PROXY": "http://{proxy}", "NO_PROXY": "fd00::/8,127.0.0.0/8"}, False),
        ({"HTTPS_PROXY": "http://{proxy}", "no_proxy": "localhost,*"}, False),
        ({"HTTPS_PROXY": "http://{proxy}", "NO_PROXY": "127.0.0.1:{port}"}, False),
        ({"HTTPS_PROXY": "http://{proxy}", "NO_PROXY": "[::1],fd00::/8,127.0.0.1:1,"}, True),
        ({"HTTPS_PROXY": "http://{proxy}", "ALL_PROXY": "socks://{proxy}"}, True),
        ({"all_proxy": "{proxy}"}, True),
    ],
)
def test_proxy_variable_selection(deployment, proxy, monkeypatch, variables, uses_proxy):
    for name, value in variables.items():
        monkeypatch.setenv(name, value.format(proxy=proxy.address, port=deployment.port))
    result = next(preflight.check_server(*load_credentials(deployment)))
    assert result.passed != uses_proxy
    assert proxy.request_lines == [f"CONNECT 127.0.0.1:{deployment.port} HTTP/1.1\r\n"] * uses_proxy
    endpoint, _ = fetch_site_statuses(deployment.coordinator_directory)
    SuperLinkRun(endpoint.url, endpoint.create_client).stop_run()
    assert len(proxy.request_lines) == uses_proxy


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("ALL_PROXY", "socks5://user:secret@{proxy}"),
        ("all_proxy", "socks://user:secret@{proxy}"),
        ("HTTPS_PROXY", "http://user:secret@127.0.0.1:port"),
        ("HTTPS_PROXY", "http://user:secret@127.0.0.1:99999"),
    ],
)
def test_invalid_proxy_error_omits_password(deployment, proxy, monkeypatch, name, value):
    monkeypatch.setenv(name, value.format(proxy=proxy.address))
    with pytest.raises(GlaucofedError, match=f"^{name} is not") as error:
        connection.create_fleet_client(*load_credentials(deployment))
    assert "secret" not in str(error.value)
    assert list(preflight.check_server(*load_credentials(deployment))) == [
        preflight.CheckResult("connection", False, str(error.value))
    ]
