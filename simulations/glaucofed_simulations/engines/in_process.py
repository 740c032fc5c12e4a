"""A Grid that runs the ClientApp in this process."""

from collections.abc import Iterable, Iterator
from copy import deepcopy
from typing import override

from flwr.app import Context, Message, RecordDict
from flwr.clientapp import ClientApp

from glaucofed_common.flower.messages import BaseGrid, assign_message_id

FIRST_NODE_ID = 100


def assign_node_ids(site_names: Iterable[str]) -> dict[str, int]:
    """Return each site's node id in a simulated Grid.

    Args:
        site_names: In the order that `get_site_index` refers to.
    """
    return {name: node_id for node_id, name in enumerate(site_names, start=FIRST_NODE_ID)}


def get_site_index(node_context: Context) -> int:
    """Return the index of a node's site among the names that were passed to `assign_node_ids`.

    Args:
        node_context: The context that the ClientApp receives with a message.
    """
    return node_context.node_id - FIRST_NODE_ID


class InProcessGrid(BaseGrid):
    """Handles a message only when its reply is pulled, so one reply is in memory at a time.

    Args:
        client_app: Handles the messages of all nodes.
        node_count: The nodes have consecutive ids from `FIRST_NODE_ID`.
    """

    def __init__(self, client_app: ClientApp, node_count: int) -> None:
        super().__init__()
        self._client_app = client_app
        node_ids = range(FIRST_NODE_ID, FIRST_NODE_ID + node_count)
        self._contexts = {node_id: self.create_context(node_id) for node_id in node_ids}
        self._pending_messages: dict[str, Message] = {}

    def create_context(self, node_id: int) -> Context:
        """Return an empty Flower context.

        Args:
            node_id: A node of this Grid, or 0 for the ServerApp.
        """
        return Context(self._run.run_id, node_id, node_config={}, state=RecordDict(), run_config={})

    @override
    def get_node_ids(self) -> list[int]:
        return list(self._contexts)

    @override
    def push_messages(self, messages: Iterable[Message]) -> list[str]:
        new_messages = {assign_message_id(message): message for message in messages}
        self._pending_messages |= new_messages
        return list(new_messages)

    @override
    def pull_messages(
        self, reply_to_message_ids: Iterable[str] | None = None, *, message_ids: Iterable[str] | None = None
    ) -> Iterator[Message]:
        requested_ids = message_ids if reply_to_message_ids is None else reply_to_message_ids
        for message_id in list(self._pending_messages) if requested_ids is None else requested_ids:
            # Messages share their records, and a ClientApp's mods can modify them.
            message = deepcopy(self._pending_messages.pop(message_id))
            yield self._client_app(message, self._contexts[message.metadata.dst_node_id])

    @override
    def send_and_receive(self, messages: Iterable[Message], *, timeout: float | None = None) -> Iterator[Message]:
        for message in messages:
            yield from self.pull_messages(self.push_messages([message]))
