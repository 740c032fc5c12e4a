"""A Grid that runs the ClientApp on Flower's Ray actors, for several sites in parallel."""

from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import FIRST_COMPLETED, Future, ThreadPoolExecutor, wait
from contextlib import contextmanager
from functools import partial
from importlib.util import find_spec
from itertools import islice
from typing import override
from uuid import uuid4

import torch
from flwr.app import Context, Message
from flwr.clientapp import ClientApp

from glaucofed_common.core.errors import GlaucofedError
from glaucofed_common.flower.messages import assign_message_id, initialize_run
from glaucofed_common.flower.ray import NODE_CONFIG, start_actor_pool
from glaucofed_simulations.engines.in_process import InProcessGrid

MessageProcessor = Callable[[Message, Context], tuple[Message, Context]]

# In an actor's process: the ClientApp by the id of its grid.
_cached_client_apps: dict[str, ClientApp] = {}


class RayGrid(InProcessGrid):
    """Has at most `actor_count` messages in progress, which bounds the number of replies in memory.

    Args:
        process_message: Runs a message on a free actor, and returns the reply and the node's new context.
        actor_count: The size of the actor pool.
        node_count: The number of sites.
    """

    def __init__(self, process_message: MessageProcessor, actor_count: int, node_count: int) -> None:
        super().__init__(ClientApp(), node_count)
        self._process_message, self._actor_count = process_message, actor_count

    @override
    def send_and_receive(self, messages: Iterable[Message], *, timeout: float | None = None) -> Iterator[Message]:
        queue = iter(messages)
        running: set[Future[Message]] = set()
        executor = ThreadPoolExecutor(self._actor_count)
        try:
            while True:
                next_messages = islice(queue, self._actor_count - len(running))
                running |= {executor.submit(self._send_request, message) for message in next_messages}
                if not running:
                    return
                completed, running = wait(running, return_when=FIRST_COMPLETED)
                yield from (future.result() for future in completed)
        finally:
            executor.shutdown(wait=False)

    def _send_request(self, message: Message) -> Message:
        assign_message_id(message)
        context = self._contexts[message.metadata.dst_node_id]
        context.node_config = dict(NODE_CONFIG)
        reply, self._contexts[context.node_id] = self._process_message(message, context)
        return reply


def require_ray() -> None:
    """Check that Ray is installed.

    Raises:
        GlaucofedError: If it is not.
    """
    if not find_spec("ray"):
        raise GlaucofedError(
            "--engine ray needs Ray, which needs Python 3.14. In the project's directory, run: pip install '.[ray]'"
        )


@contextmanager
def open_ray_grid(create_client_app: Callable[[], ClientApp], node_count: int, *, cpu_only: bool) -> Iterator[RayGrid]:
    """Start the actors, and yield their Grid.

    Each actor has one GPU if the cluster has any. It uses this process's thread count, so that results on a CPU equal
    those of `InProcessGrid`.

    Args:
        create_client_app: Must be picklable. Each actor calls it once, and can receive the messages of any node.
        node_count: The number of sites.
        cpu_only: Whether to leave the cluster's GPUs unused.

    Raises:
        GlaucofedError: If the cluster at `RAY_ADDRESS` is unreachable.
    """
    thread_count = torch.get_num_threads()
    get_client_app = partial(_get_client_app, uuid4().hex, create_client_app, thread_count)
    try:
        with start_actor_pool(get_client_app, node_count, thread_count=thread_count, use_gpus=not cpu_only) as backend:
            yield RayGrid(backend.process_message, backend.num_workers, node_count)
    except ConnectionError as error:
        raise GlaucofedError(f"Cannot reach the Ray cluster. Check RAY_ADDRESS, or unset it. ({error})") from error


def _get_client_app(grid_id: str, create_client_app: Callable[[], ClientApp], thread_count: int) -> ClientApp:
    """Run in an actor for every message. `create_client_app` is unpickled each time, so it cannot be the cache key."""
    torch.set_num_threads(thread_count)
    initialize_run(1)
    if grid_id not in _cached_client_apps:
        _cached_client_apps[grid_id] = create_client_app()
    return _cached_client_apps[grid_id]
