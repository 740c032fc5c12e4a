"""The coordinator's server process: one SuperLink behind a public TLS port and a loopback control port."""

import asyncio
import logging
import secrets
import socket
from collections.abc import Mapping
from logging.handlers import RotatingFileHandler
from pathlib import Path
from typing import Any

import uvicorn
from starlette.types import ASGIApp

from glaucofed_common.core.errors import GlaucofedError
from glaucofed_common.core.progress import Progress
from glaucofed_common.core.storage import acquire_exclusive_lock, create_private_directory, write_atomically
from glaucofed_common.deployment.keys import load_or_create_private_key
from glaucofed_common.flower.superlink import SuperLink
from glaucofed_server.runtime.control import CONTROL_FILE, ControlEndpoint
from glaucofed_server.runtime.coordinator_directory import CoordinatorDirectory
from glaucofed_server.runtime.middleware import FleetMiddleware, create_control_app

_LOOPBACK_HOSTS = ("localhost", "127.0.0.1", "::1")


def run_server(coordinator_directory: CoordinatorDirectory, listen_address: str | None, progress: Progress) -> None:
    """Serve until a signal arrives. A study can repeat everything that the server holds, so it is safe to kill.

    Args:
        coordinator_directory: The federation to serve.
        listen_address: The address of the public port. By default it is the registry's host if that is loopback, and
            otherwise every interface.
        progress: Receives each change in a site's status.

    Raises:
        GlaucofedError: If a server is already running on the directory, or the port cannot be bound.
    """
    registry = coordinator_directory.load_registry()
    directory = create_private_directory(coordinator_directory.path)
    # Restricts the key file to its owner, and rejects a corrupt one before the TLS library reads it.
    load_or_create_private_key(coordinator_directory.key_path)
    with acquire_exclusive_lock(directory / ".server.lock", f"A server is already running on {directory}."):
        _redirect_logs(directory / "server.log")
        wildcard_address = "::" if ":" in registry.host else "0.0.0.0"
        address = listen_address or (registry.host if registry.host in _LOOPBACK_HOSTS else wildcard_address)
        public_socket, control_socket = _bind_socket(address, registry.port), _bind_socket("127.0.0.1", 0)
        endpoint = ControlEndpoint(
            url=f"http://127.0.0.1:{control_socket.getsockname()[1]}", secret=secrets.token_hex(32)
        )
        superlink = SuperLink()
        middleware = FleetMiddleware(coordinator_directory, superlink)
        public_server = _create_server(
            middleware.create_app(),
            ssl_certfile=coordinator_directory.certificate_path,
            ssl_keyfile=coordinator_directory.key_path,
        )
        control_server = _create_server(create_control_app(superlink, middleware, endpoint.secret))
        sockets = {public_server: public_socket, control_server: control_socket}
        write_atomically(directory / CONTROL_FILE, endpoint.model_dump_json(), private=True)
        expiry = coordinator_directory.describe_expiry()
        progress.note(f"Serving hospitals at {registry.host}:{registry.port}, on {address}. {expiry}")
        try:
            asyncio.run(_serve_and_monitor(sockets, middleware, progress))
        finally:
            (directory / CONTROL_FILE).unlink(missing_ok=True)


def _bind_socket(address: str, port: int) -> socket.socket:
    try:
        listener = socket.create_server((address, port), family=socket.AF_INET6 if ":" in address else socket.AF_INET)
    except OSError as error:
        raise GlaucofedError(
            f"Cannot listen on {address}, port {port}: {error.strerror}. Check --listen, and free that port."
        ) from error
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return listener


def _create_server(app: ASGIApp, **tls_options: Any) -> uvicorn.Server:
    config = uvicorn.Config(
        app,
        log_config=None,
        timeout_keep_alive=30,
        timeout_graceful_shutdown=2,
        lifespan="off",
        ws="none",
        proxy_headers=False,
        server_header=False,
        **tls_options,
    )
    return uvicorn.Server(config)


async def _serve_and_monitor(
    sockets: Mapping[uvicorn.Server, socket.socket], middleware: FleetMiddleware, progress: Progress
) -> None:
    tasks = {asyncio.create_task(server.serve([listener])) for server, listener in sockets.items()}
    reported_states: dict[str, str] = {}
    while tasks := (await asyncio.wait(tasks, timeout=1))[1]:
        for name, status in middleware.get_site_statuses().items():
            # The timestamp after the semicolon is not a change of state.
            state = str(status).partition(";")[0]
            if state != reported_states.get(name) and (status.last_seen or status.rejection_reason):
                progress.note(f"{name}: {state}")
                reported_states[name] = state


def _redirect_logs(log_path: Path) -> None:
    handler = RotatingFileHandler(log_path, maxBytes=10_000_000, backupCount=2)
    handler.setFormatter(logging.Formatter("%(asctime)s %(name)s %(message)s"))
    for name in ("flwr", "uvicorn", "asyncio"):
        logger = logging.getLogger(name)
        logger.handlers, logger.propagate = [handler], False
        logger.setLevel(logging.WARNING)
