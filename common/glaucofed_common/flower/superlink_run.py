"""A run on a SuperLink, with this process as the ServerApp in place of a SuperExec's subprocess."""

import threading
from collections.abc import Callable, Collection
from contextlib import suppress
from dataclasses import dataclass, field
from typing import cast

import httpx
from flwr.app import Message
from flwr.cli.build import build_fab_from_files
from flwr.common.constant import SUPERLINK_NODE_ID, Status
from flwr.common.serde import run_from_proto
from flwr.proto import control_pb2, fab_pb2, message_pb2, node_pb2, recorddict_pb2, runtime_pb2
from flwr.supercore.constant import TaskType
from flwr.supercore.control import ControlHttpClient
from flwr.supercore.inflatable import inflatable_utils
from flwr.supercore.inflatable.inflatable_object import iterate_object_tree
from flwr.supercore.inflatable.inflatable_protobuf_utils import make_pull_object_fn_protobuf
from flwr.supercore.interceptors.http.flower_error import FlowerErrorHttpInterceptor
from flwr.supercore.protobuf.client import ProtobufClient
from flwr.supercore.runtime import RuntimeHttpClient
from flwr.superlink.grid import http_grid

from glaucofed_common.deployment.proxies import ignore_proxy_variables
from glaucofed_common.flower.messages import assign_message_id, initialize_run

_HEARTBEAT_INTERVAL_SECONDS = 10
# Flower requires an app bundle for each run. This bundle holds no code, and no site downloads it.
_EMPTY_APP = b"""
[project]
name = "glaucofed"
version = "1.0.0"
[tool.flwr.app]
publisher = "glaucofed"
components = {serverapp = "installed:app", clientapp = "installed:app"}
"""


@dataclass
class _Upload:
    tree: message_pb2.ObjectTree
    contents: dict[str, bytes] = field(default_factory=dict)


class ReplyReceiver:
    """Receives replies without blocking, and keeps the objects of incomplete replies between polls.

    A node announces a reply before it uploads the reply's objects. Flower's `Grid.pull_messages` blocks until that
    upload ends or expires, so one failed node would delay every other node's reply. It also drops an expired reply
    silently, so the request would not be repeated.
    """

    def __init__(self, runtime: RuntimeHttpClient, run_id: int) -> None:
        self._runtime, self._run_id = runtime, run_id
        self._node = node_pb2.Node(node_id=SUPERLINK_NODE_ID)
        self._pull_object = make_pull_object_fn_protobuf(runtime.PullObject, self._node, run_id)
        self._uploads: dict[str, _Upload] = {}

    def poll_replies(self, request_ids: Collection[str]) -> dict[str, Message | None]:
        """Return each complete reply by the id of its request, or None where the reply's upload has expired.

        Args:
            request_ids: All requests that await a reply. Incomplete replies to any other request are discarded.

        Raises:
            httpx.HTTPError: If a call to the SuperLink fails.
        """
        self._uploads = {key: upload for key, upload in self._uploads.items() if key in request_ids}
        if unanswered_ids := [key for key in request_ids if key not in self._uploads]:
            response = self._runtime.PullMessages(
                runtime_pb2.PullAppMessagesRequest(reply_to_message_ids=recorddict_pb2.StringList(vals=unanswered_ids))
            )
            for envelope, tree in zip(response.messages_list, response.message_object_trees, strict=True):
                self._uploads[envelope.metadata.reply_to_message_id] = _Upload(tree)
        replies: dict[str, Message | None] = {}
        for request_id in self._uploads.keys() & request_ids:
            try:
                replies[request_id] = self._download_reply(self._uploads[request_id])
            except inflatable_utils.ObjectUnavailableError:
                continue
            except inflatable_utils.ObjectPullError:
                replies[request_id] = None
            del self._uploads[request_id]
        return replies

    def _download_reply(self, upload: _Upload) -> Message:
        for subtree in iterate_object_tree(upload.tree):
            if subtree.object_id not in upload.contents:
                upload.contents[subtree.object_id] = self._pull_object(subtree.object_id)
        reply_id = upload.tree.object_id
        self._runtime.ConfirmMessageReceived(
            message_pb2.ConfirmMessageReceivedRequest(node=self._node, run_id=self._run_id, message_object_id=reply_id)
        )
        reply = cast(Message, inflatable_utils.inflate_object_from_contents(reply_id, upload.contents))
        assign_message_id(reply, reply_id)
        return reply


class SuperLinkRun:
    """Starts a run, and sends its heartbeats until `stop_run`. Any earlier run is stopped, with its messages.

    Send requests with `grid.push_messages`, and receive replies with `receiver`. Both raise httpx's errors.

    Args:
        url: The SuperLink's address for the Control and Runtime APIs.
        create_client: Returns a new HTTP client that is authorized for `url`.

    Raises:
        httpx.HTTPError: If a call to the SuperLink fails.
    """

    @ignore_proxy_variables()
    def __init__(self, url: str, create_client: Callable[[], httpx.Client]) -> None:
        self._control = _configure_client(ControlHttpClient(url, verify=False), create_client())
        for run in self._control.ListRuns(control_pb2.ListRunsRequest()).run_dict.values():
            if run.status.status != Status.FINISHED:
                self._control.StopRun(control_pb2.StopRunRequest(run_id=run.run_id))
        bundle = fab_pb2.Fab(content=build_fab_from_files({"pyproject.toml": _EMPTY_APP})[0])
        self._run_id = self._control.StartRun(control_pb2.StartRunRequest(fab=bundle)).run_id
        with _configure_client(RuntimeHttpClient(url, verify=False), create_client()) as runtime:
            task = runtime.AcquireTask(runtime_pb2.AcquireTaskRequest(supported_task_types=[TaskType.SERVER_APP]))
        self.grid = http_grid.HttpGrid(url.removeprefix("http://"), insecure=True, token=task.token)
        self._runtime = _configure_client(self.grid._runtime_client, create_client())
        task_input = self._runtime.PullTaskInput(runtime_pb2.PullTaskInputRequest())
        self.grid.set_run(run_from_proto(task_input.run))
        self.receiver = ReplyReceiver(self._runtime, self._run_id)
        initialize_run(self._run_id, task_input.task_id)
        self._stop_event = threading.Event()
        threading.Thread(target=self._send_heartbeats, daemon=True).start()

    def stop_run(self) -> None:
        """Stop the heartbeats and close the connections. The run is stopped too, if the SuperLink is reachable."""
        self._stop_event.set()
        with suppress(httpx.HTTPError), self._control, self._runtime:
            self._control.StopRun(control_pb2.StopRunRequest(run_id=self._run_id))

    def _send_heartbeats(self) -> None:
        while not self._stop_event.wait(_HEARTBEAT_INTERVAL_SECONDS):
            # httpx raises RuntimeError if `stop_run` closes the client concurrently.
            with suppress(httpx.HTTPError, RuntimeError):
                self._runtime.SendTaskHeartbeat(runtime_pb2.SendTaskHeartbeatRequest())


def _configure_client[Client: ProtobufClient](api_client: Client, http_client: httpx.Client) -> Client:
    """Route a Flower client through `http_client`, and make it raise httpx's errors, untranslated and without retry."""
    api_client._client.close()
    api_client._client = http_client
    api_client._retry_invoker = None
    api_client._interceptors = tuple(
        interceptor
        for interceptor in api_client._interceptors
        if not isinstance(interceptor, FlowerErrorHttpInterceptor)
    )
    return api_client
