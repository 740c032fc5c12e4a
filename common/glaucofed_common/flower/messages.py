"""The run identity and message metadata that Flower's runtime would set, for glaucofed's own runtimes."""

import logging
from typing import override
from uuid import uuid4

from flwr.app import Message, RecordDict
from flwr.common.constant import SUPERLINK_NODE_ID
from flwr.serverapp import Grid
from flwr.supercore.run import Run
from flwr.supercore.task_identity import TaskIdentity

__all__ = ["BaseGrid", "Run", "assign_message_id", "initialize_run", "set_source_node"]

# glaucofed reports the events that concern a user in its own messages.
logging.getLogger("flwr").setLevel(logging.CRITICAL)


def initialize_run(run_id: int, task_id: int = 1) -> Run:
    """Set the process-wide identity that the constructor of `Message` requires, and return an empty run.

    Args:
        run_id: Flower's id of the run.
        task_id: Flower's id of the ServerApp task.
    """
    TaskIdentity.run_id, TaskIdentity.task_id, TaskIdentity.node_id = run_id, task_id, SUPERLINK_NODE_ID
    return Run.create_empty(run_id)


def assign_message_id(message: Message, message_id: str | None = None) -> str:
    """Set and return the id of a message, as a SuperLink would. A reply can only refer to a message with an id.

    Args:
        message: Modified in place.
        message_id: By default, a random id.
    """
    message.metadata.__dict__["_message_id"] = message_id or uuid4().hex
    return message.metadata.message_id


def set_source_node(reply: Message, node_id: int) -> Message:
    """Set the sender of a reply, and return the reply.

    Args:
        reply: Modified in place.
        node_id: The sender's id in the Grid.
    """
    reply.metadata.__dict__["_src_node_id"] = node_id
    return reply


class BaseGrid(Grid):
    """The methods of a Grid that do not depend on its transport."""

    def __init__(self) -> None:
        self._run = initialize_run(1)

    @override
    def set_run(self, run: Run) -> None:
        self._run = run

    @property
    @override
    def run(self) -> Run:
        return self._run

    @override
    def create_message(
        self, content: RecordDict, message_type: str, dst_node_id: int, group_id: str, ttl: float | None = None
    ) -> Message:
        return Message(content, dst_node_id, message_type, group_id=group_id, ttl=ttl)
