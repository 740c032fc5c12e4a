"""The client of Flower's Fleet API. Unlike a SuperNode, it never downloads an app bundle."""

import ssl
import threading
from collections.abc import Mapping
from contextlib import suppress
from typing import cast

import httpx
from cryptography.hazmat.primitives.asymmetric import ec
from flwr.app import Message
from flwr.app.message import remove_content_from_message
from flwr.common.constant import HEARTBEAT_MIN_INTERVAL, SYSTEM_TIME_TOLERANCE, TIMESTAMP_TOLERANCE
from flwr.common.serde import message_to_proto
from flwr.proto import fleet_pb2, heartbeat_pb2, message_pb2, node_pb2
from flwr.supercore.inflatable import inflatable_object, inflatable_utils
from flwr.supercore.inflatable.inflatable_protobuf_utils import (
    make_pull_object_fn_protobuf,
    make_push_object_fn_protobuf,
)
from flwr.supercore.primitives.asymmetric import public_key_to_bytes
from flwr.supernode.fleet_http_client import FleetHttpClient
from flwr.supernode.node_auth_http_interceptor import NodeAuthHttpInterceptor

from glaucofed_common.deployment.proxies import create_transport, ignore_proxy_variables
from glaucofed_common.flower.messages import assign_message_id, initialize_run

# The limits on the difference between a node's clock and the SuperLink's.
MAX_CLOCK_AHEAD_SECONDS = SYSTEM_TIME_TOLERANCE
MAX_CLOCK_BEHIND_SECONDS = TIMESTAMP_TOLERANCE
TRANSFER_ERRORS = (inflatable_utils.ObjectPullError, inflatable_utils.ObjectPushError)
_HEARTBEAT_INTERVAL_SECONDS = 3


class FleetClient:
    """A site's connection to the SuperLink. Every method but `close` raises `httpx.HTTPError` if a call fails.

    Args:
        url: The server's HTTPS URL.
        ca_certificate: The only certificate authority to trust, in PEM format.
        private_key: Signs every request.
        headers: Added to every request.

    Raises:
        ProxySettingError: If the proxy variable that applies to `url` is unusable.
    """

    def __init__(
        self, url: str, ca_certificate: str, private_key: ec.EllipticCurvePrivateKey, headers: Mapping[str, str]
    ) -> None:
        self._public_key = public_key_to_bytes(private_key.public_key())
        authentication = NodeAuthHttpInterceptor(private_key, private_key.public_key())
        transport = create_transport(url, ssl.create_default_context(cadata=ca_certificate))
        with ignore_proxy_variables():
            self._api = FleetHttpClient(url, interceptors=[authentication], verify=False)
        self._api._client = httpx.Client(transport=transport, headers=headers, timeout=httpx.Timeout(120, connect=15))
        self._node = node_pb2.Node()
        self._stop_event = threading.Event()
        self._cached_objects: dict[str, bytes] = {}

    def probe_server(self) -> None:
        """Make a call that the SuperLink authenticates and then always rejects, so it affects no running node."""
        self._api.RegisterNode(fleet_pb2.RegisterNodeFleetRequest(public_key=self._public_key))

    def activate_node(self, previous_node_id: int) -> int:
        """Go online, start the heartbeats, and return the node id.

        Args:
            previous_node_id: The id from the last activation, or 0. It is deactivated first, since a killed node
                otherwise blocks activation until its lease expires.
        """
        if previous_node_id:
            with suppress(httpx.HTTPStatusError):
                self._api.DeactivateNode(fleet_pb2.DeactivateNodeRequest(node_id=previous_node_id))
        request = fleet_pb2.ActivateNodeRequest(public_key=self._public_key, heartbeat_interval=HEARTBEAT_MIN_INTERVAL)
        self._node.node_id = self._api.ActivateNode(request).node_id
        threading.Thread(target=self._send_heartbeats, daemon=True).start()
        return self._node.node_id

    def close(self) -> None:
        """Stop the heartbeats, deactivate the node if the server is reachable, and close the connection."""
        self._stop_event.set()
        self._api._client.timeout = httpx.Timeout(3)
        if self._node.node_id:
            with suppress(httpx.HTTPError):
                self._api.DeactivateNode(fleet_pb2.DeactivateNodeRequest(node_id=self._node.node_id))
        self._api.close()

    def receive_message(self) -> Message | None:
        """Return the next message for this node, or None if there is none.

        Raises:
            ObjectPullError: If an object of the message is unavailable.
        """
        response = self._api.PullMessages(fleet_pb2.PullMessagesRequest(node=self._node))
        if not response.messages_list:
            return None
        run_id, tree = response.messages_list[0].metadata.run_id, response.message_object_trees[0]
        # An object's id is its hash, so weights that were just validated are not downloaded again for training.
        object_ids = {subtree.object_id for subtree in inflatable_object.iterate_object_tree(tree)}
        contents = {key: content for key, content in self._cached_objects.items() if key in object_ids}
        pull_object = make_pull_object_fn_protobuf(self._api.PullObject, self._node, run_id)
        missing_ids = list(object_ids - contents.keys())
        contents |= inflatable_utils.pull_objects(missing_ids, pull_object, initial_backoff=0.05, backoff_cap=1)
        self._api.ConfirmMessageReceived(
            message_pb2.ConfirmMessageReceivedRequest(node=self._node, run_id=run_id, message_object_id=tree.object_id)
        )
        message = cast(Message, inflatable_utils.inflate_object_from_contents(tree.object_id, dict(contents)))
        if not message.has_content() or message.content.array_records:
            self._cached_objects = contents
        initialize_run(run_id)
        assign_message_id(message, tree.object_id)
        return message

    def send_reply(self, reply: Message) -> None:
        """Upload a reply.

        Args:
            reply: The reply to a message from `receive_message`.

        Raises:
            ObjectPushError: If the SuperLink does not store an object of the reply.
        """
        with inflatable_object.no_object_id_recompute():
            assign_message_id(reply, reply.object_id)
            request = fleet_pb2.PushMessagesRequest(
                node=self._node,
                messages_list=[message_to_proto(remove_content_from_message(reply))],
                message_object_trees=[inflatable_object.get_object_tree(reply)],
            )
            response = self._api.PushMessages(request)
            inflatable_utils.push_objects(
                inflatable_object.get_all_nested_objects(reply),
                make_push_object_fn_protobuf(
                    self._api.PushObject, self._node, reply.metadata.run_id, response.session_id
                ),
                object_ids_to_push=set(response.objects_to_push),
            )

    def _send_heartbeats(self) -> None:
        request = heartbeat_pb2.SendNodeHeartbeatRequest(node=self._node, heartbeat_interval=HEARTBEAT_MIN_INTERVAL)
        while not self._stop_event.wait(_HEARTBEAT_INTERVAL_SECONDS):
            # httpx raises RuntimeError if `close` runs concurrently.
            with suppress(httpx.HTTPError, RuntimeError):
                self._api.SendNodeHeartbeat(request)


def compute_size_and_hash(message: Message) -> tuple[int, str]:
    """Return the total size of a message's objects in bytes, and Flower's object id: a SHA-256 that covers them all.

    Args:
        message: A request or a reply.
    """
    with inflatable_object.no_object_id_recompute():
        nested_objects = inflatable_object.get_all_nested_objects(message).values()
        return sum(len(nested_object.deflate()) for nested_object in nested_objects), message.object_id
