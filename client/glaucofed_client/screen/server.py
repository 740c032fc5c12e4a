"""The HTTP server of the screening page."""

import hashlib
import socket
from pathlib import Path

import uvicorn

from glaucofed_client.inference.predictor import Predictor, report_model_warnings
from glaucofed_client.screen.app import create_screen_app
from glaucofed_common.core.errors import GlaucofedError
from glaucofed_common.core.progress import Progress
from glaucofed_common.settings.machine import Machine


def serve_screen(model_path: Path, port: int, machine: Machine, progress: Progress) -> None:
    """Serve the page on 127.0.0.1 until the process receives SIGINT or SIGTERM.

    Args:
        model_path: The model file.
        port: The port to listen on; 0 selects a free one.
        machine: Selects the device.
        progress: Receives the model's warnings and the page's URL.

    Raises:
        GlaucofedError: If the model is invalid, or the port is unavailable.
    """
    predictor = Predictor(model_path, machine)
    report_model_warnings(predictor.card, progress)
    model_identity = f"{model_path.name} (SHA-256 {hashlib.sha256(model_path.read_bytes()).hexdigest()[:12]})"
    try:
        listener = socket.create_server(("127.0.0.1", port))
    except (OSError, OverflowError) as error:
        raise GlaucofedError(f"Cannot listen on port {port} ({error}). Choose another --port, or omit it.") from error
    with listener:
        port = listener.getsockname()[1]
        app = create_screen_app(predictor, model_identity, port)
        config = uvicorn.Config(
            app, log_config=None, access_log=False, lifespan="off", ws="none", timeout_graceful_shutdown=5
        )
        progress.note(f"Open http://127.0.0.1:{port}/ in a browser on this machine. Ctrl-C stops the server.")
        uvicorn.Server(config).run([listener])
