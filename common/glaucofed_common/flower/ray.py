"""Flower's pool of Ray actors, configured to make no external network request."""

import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import TYPE_CHECKING, Any, cast
from unittest.mock import patch

from flwr.clientapp import ClientApp
from flwr.common.constant import PARTITION_ID_KEY

if TYPE_CHECKING:
    from flwr.server.superlink.fleet.vce.backend.raybackend import RayBackend

NODE_CONFIG = {PARTITION_ID_KEY: 0}


@contextmanager
def start_actor_pool(
    get_client_app: Callable[[], ClientApp], max_actor_count: int, *, thread_count: int, use_gpus: bool
) -> Iterator["RayBackend"]:
    """Yield a backend with running actors, on the cluster at `RAY_ADDRESS` or else on a new one on loopback.

    Args:
        get_client_app: Must be picklable. An actor calls it for every message.
        max_actor_count: The pool is smaller if the cluster lacks the resources.
        thread_count: The CPUs to reserve for each actor without a GPU.
        use_gpus: Whether each actor gets one GPU, if the cluster has any.

    Raises:
        ConnectionError: If the cluster at `RAY_ADDRESS` is unreachable.
    """
    with TemporaryDirectory() as home_directory:
        # Without this file, Ray queries cloud metadata addresses, even with usage statistics disabled.
        Path(home_directory, "ray_bootstrap_config.yaml").write_text("{}")
        environment = {"HOME": home_directory, "RAY_USAGE_STATS_ENABLED": "0"}
        if not os.environ.get("RAY_ADDRESS"):
            # Otherwise Ray finds its own address by connecting a socket to a public DNS server.
            environment["RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER"] = "0"
        with patch.dict(os.environ, environment):
            import ray
            from flwr.server.superlink.fleet.vce.backend.raybackend import RayBackend
            from flwr.simulation.ray_transport.ray_actor import BasicActorPool, ClientAppActor

            address = os.environ.get("RAY_ADDRESS") or "local"
            init_args: dict[str, Any] = {"address": address, "logging_level": "ERROR"}
            backend = RayBackend({"init_args": init_args})
        try:
            nodes = [node["Resources"] for node in cast(Any, ray).nodes() if node["Alive"]]
            resources = {"num_cpus": min(thread_count, max(node.get("CPU", 0) for node in nodes)), "num_gpus": 0.0}
            if use_gpus and any(node.get("GPU") for node in nodes):
                resources = {"num_cpus": 1, "num_gpus": 1.0}
            backend.pool = BasicActorPool(ClientAppActor, resources, {})
            backend.pool.add_actors_to_pool(min(max_actor_count, backend.pool.actors_capacity))
            backend.app_fn = get_client_app
            yield backend
        finally:
            backend.terminate()
