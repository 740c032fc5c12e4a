"""Flower's SuperLink as an ASGI app, with its state in memory and no SuperExec."""

from base64 import b64decode
from collections.abc import Collection, Mapping
from datetime import UTC, datetime

from flwr.common.constant import (
    NOOP_ACCOUNT_NAME,
    NOOP_FLWR_AID,
    SYSTEM_TIME_TOLERANCE,
    TIMESTAMP_HEADER,
    TIMESTAMP_TOLERANCE,
)
from flwr.supercore.constant import (
    FLEET_HTTP_PUBLIC_KEY_HEADER,
    FLEET_HTTP_SIGNATURE_HEADER,
    FLWR_IN_MEMORY_DB_NAME,
    NodeStatus,
)
from flwr.supercore.primitives.asymmetric import bytes_to_public_key, verify_signature
from flwr.superlink.cli.flower_superlink import SuperLinkLifespan
from flwr.superlink.config_loader import SuperLinkLifespanConfig, load_control_authn_plugin
from flwr.superlink.main import create_app

FLEET_API_ROUTE = "/v1/fleet/{call}"


class SuperLink:
    """Serve `app` to run it. Only the nodes whose keys are passed to `set_authorized_keys` can connect."""

    def __init__(self) -> None:
        config = SuperLinkLifespanConfig(
            enable_supernode_auth=True,
            database=FLWR_IN_MEMORY_DB_NAME,
            isolation="process",
            runtime_dependency_install=False,
            authn_plugin=load_control_authn_plugin(),
            insecure=False,
            simulation=False,
            enable_event_log=False,
            host="",
            port=0,
            certificates=None,
            superexec_auth_secret=None,
            event_log_plugin=None,
            fleet_event_log_plugin=None,
            artifact_provider=None,
            ssl_ca_certfile=None,
            ssl_certfile=None,
            ssl_keyfile=None,
        )
        self.app = create_app(config, SuperLinkLifespan)
        self._state = self.app.state.linkstate_factory.state()
        self._node_ids: dict[str, int] = {}

    def set_authorized_keys(self, public_keys: Collection[str]) -> None:
        """Create a node for each new key, and delete the nodes of all other keys.

        Args:
            public_keys: All authorized keys, in PEM format.
        """
        for key in self._node_ids.keys() - public_keys:
            self._state.delete_node(NOOP_FLWR_AID, self._node_ids.pop(key))
        for key in public_keys - self._node_ids.keys():
            self._node_ids[key] = self._state.create_node(NOOP_FLWR_AID, NOOP_ACCOUNT_NAME, key.encode(), 0)

    def get_connection(self, public_key: str) -> tuple[int, str] | None:
        """Return the node's id and the time of its last activation, or None if it is offline.

        Args:
            public_key: An authorized key, in PEM format.
        """
        online_nodes = self._state.get_node_info(node_ids=[self._node_ids[public_key]], statuses=[NodeStatus.ONLINE])
        return (online_nodes[0].node_id, online_nodes[0].last_activated_at) if online_nodes else None


def get_claimed_key(headers: Mapping[str, str]) -> str:
    """Return the public key in a request, or "" if it is malformed. The signature is not verified here.

    Args:
        headers: The headers of a request to the Fleet API.
    """
    try:
        return b64decode(headers.get(FLEET_HTTP_PUBLIC_KEY_HEADER, "")).decode()
    except ValueError:
        return ""


def find_signature_error(headers: Mapping[str, str]) -> str | None:
    """Return why a request's signed timestamp is invalid, or None if it is valid.

    The SuperLink answers 401 for these errors and for an unknown node id alike.

    Args:
        headers: The headers of a request to the Fleet API.
    """
    try:
        timestamp, signature = headers[TIMESTAMP_HEADER], b64decode(headers[FLEET_HTTP_SIGNATURE_HEADER])
        public_key = bytes_to_public_key(get_claimed_key(headers).encode())
        is_signed = verify_signature(public_key, timestamp.encode(), signature)
        age_seconds = (datetime.now(UTC) - datetime.fromisoformat(timestamp)).total_seconds()
    except (KeyError, ValueError, TypeError):
        is_signed = False
    if not is_signed:
        return "a request under its name has an invalid signature"
    if -SYSTEM_TIME_TOLERANCE < age_seconds < TIMESTAMP_TOLERANCE + SYSTEM_TIME_TOLERANCE:
        return None
    return f"its clock is {'behind' if age_seconds > 0 else 'ahead of'} the server's. Set both by NTP"
