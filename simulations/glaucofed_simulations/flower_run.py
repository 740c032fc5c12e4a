"""A simulation on the Grid and the nodes of Flower's own runtime, which `flwr run` starts."""

import time
from collections.abc import Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from functools import cache
from typing import override

from flwr.app import ConfigRecord, Context, Message, RecordDict
from flwr.clientapp import ClientApp
from flwr.serverapp import Grid
from pydantic import TypeAdapter

from glaucofed_client.federation.app import SiteProvider, create_client_app
from glaucofed_client.federation.context import SiteContext
from glaucofed_common.core.errors import GlaucofedError
from glaucofed_common.core.progress import SILENT
from glaucofed_common.flower.messages import initialize_run, set_source_node
from glaucofed_simulations.engines.in_process import FIRST_NODE_ID, InProcessGrid
from glaucofed_simulations.simulation import Simulation
from glaucofed_simulations.sites import SiteLoader

_NODE_TIMEOUT_SECONDS = 30
_SITE_KEY = "site"
_LOADER_ADAPTER = TypeAdapter(SiteLoader)


class _MappedGrid(InProcessGrid):
    """Translates between the simulation's consecutive node ids and the random ids of Flower's nodes."""

    def __init__(self, grid: Grid, node_ids: Sequence[int]) -> None:
        # The base class's constructor would replace the run identity that Flower's runtime has set.
        self._grid, self._node_ids, self._run = grid, node_ids, grid.run

    @override
    def send_and_receive(self, messages: Iterable[Message], *, timeout: float | None = None) -> Iterator[Message]:
        requests = [
            Message(message.content, self._get_flower_node_id(message), message.metadata.message_type)
            for message in messages
        ]
        for reply in self._grid.send_and_receive(requests, timeout=timeout):
            yield set_source_node(reply, FIRST_NODE_ID + self._node_ids.index(reply.metadata.src_node_id))

    def _get_flower_node_id(self, message: Message) -> int:
        return self._node_ids[message.metadata.dst_node_id - FIRST_NODE_ID]


@dataclass(frozen=True, kw_only=True)
class FlowerSimulation(Simulation):
    """Assigns each site to one node of `grid`. The nodes must run the app of `create_simulated_client_app`."""

    grid: Grid

    @override
    def _open_grid(
        self, sites: Sequence[SiteContext], site_loaders: Sequence[SiteLoader]
    ) -> AbstractContextManager[InProcessGrid]:
        node_ids = self._wait_for_nodes(len(sites))
        records = (ConfigRecord({"json": _LOADER_ADAPTER.dump_json(loader).decode()}) for loader in site_loaders)
        messages = [
            Message(RecordDict({_SITE_KEY: record}), node_id, "query.assign")
            for record, node_id in zip(records, node_ids, strict=True)
        ]
        for reply in self.grid.send_and_receive(messages):
            if reply.has_error():
                raise GlaucofedError(f"A simulated node failed to start: {reply.error.reason}")
        return nullcontext(_MappedGrid(self.grid, node_ids))

    def _wait_for_nodes(self, site_count: int) -> list[int]:
        deadline = time.monotonic() + _NODE_TIMEOUT_SECONDS
        while len(node_ids := sorted(self.grid.get_node_ids())) < site_count:
            if time.monotonic() > deadline:
                raise GlaucofedError(
                    f"The study has {site_count} hospitals, but Flower simulates {len(node_ids)} nodes. Pass "
                    f"--federation-config num-supernodes={site_count} to `flwr run`."
                )
            time.sleep(0.1)
        return node_ids[:site_count]


def create_simulated_client_app() -> ClientApp:
    """Return the sites' ClientApp, with one more request type that tells a node which site's directory to read.

    It must never serve a deployed site, whose paths and policy are not the server's to choose.
    """

    def get_provider(node_context: Context) -> SiteProvider:
        # Flower's actors have no run identity, which the messages of secure aggregation need.
        initialize_run(node_context.run_id)
        return _create_provider(str(node_context.state[_SITE_KEY]["json"]))

    app = create_client_app(get_provider)

    @app.query("assign")
    def assign_site(message: Message, node_context: Context) -> Message:
        node_context.state[_SITE_KEY] = message.content[_SITE_KEY]
        return Message(RecordDict(), reply_to=message)

    return app


@cache
def _create_provider(loader_json: str) -> SiteProvider:
    """An actor can receive any node's messages, so it loads each site once, on first use."""
    loader = _LOADER_ADAPTER.validate_json(loader_json)
    get_context = cache(loader.load_context)
    return SiteProvider(loader.site.name, loader.run_directory, SILENT, lambda _: get_context())
