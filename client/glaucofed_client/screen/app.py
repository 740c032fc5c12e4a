"""The ASGI application of the screening page."""

import asyncio
import base64
import io
from importlib.resources import files

from starlette.applications import Starlette
from starlette.concurrency import run_in_threadpool
from starlette.middleware import Middleware
from starlette.middleware.base import BaseHTTPMiddleware, RequestResponseEndpoint
from starlette.requests import ClientDisconnect, Request
from starlette.responses import JSONResponse, PlainTextResponse, Response
from starlette.routing import Route

from glaucofed_client.imaging.errors import ImageRejectedError
from glaucofed_client.imaging.reader import read_pixels
from glaucofed_client.inference.heatmaps import render_heatmap_image
from glaucofed_client.inference.predictor import Predictor, get_model_warnings
from glaucofed_client.inference.recommendations import Recommendation
from glaucofed_common.core.enums import OK
from glaucofed_common.core.errors import GlaucofedError
from glaucofed_common.core.templates import render_template

MAX_UPLOAD_BYTES = 200_000_000
_TOO_LARGE_STATUS = f"over {MAX_UPLOAD_BYTES // 10**6} MB"
_SECURITY_HEADERS = {
    "Content-Security-Policy": "default-src 'none'; script-src 'self'; style-src 'self'; connect-src 'self'; "
    "img-src data:; base-uri 'none'; form-action 'none'; frame-ancestors 'none'",
    "Cache-Control": "no-store",
    "X-Content-Type-Options": "nosniff",
}


def create_screen_app(predictor: Predictor, model_identity: str, port: int) -> Starlette:
    """Return the application that serves the page and its `/score` endpoint.

    Args:
        predictor: Scores the uploads, one at a time.
        model_identity: The text that identifies the model on the page, in print and in the CSV file.
        port: The port that the server listens on. A request whose Host header has another port is rejected.
    """
    # Browsers omit the default port from the Host header.
    port_suffixes = (f":{port}", "") if port == 80 else (f":{port}",)
    allowed_hosts = {host + suffix for host in ("127.0.0.1", "localhost") for suffix in port_suffixes}
    inference_lock = asyncio.Lock()

    async def check_origin(request: Request, call_next: RequestResponseEndpoint) -> Response:
        """Any website open in the browser can send requests here, cross-origin or through DNS rebinding."""
        host = request.headers.get("host")
        is_allowed = host in allowed_hosts and request.headers.get("origin") in (None, f"http://{host}")
        response = await call_next(request) if is_allowed else PlainTextResponse(f"Open http://127.0.0.1:{port}/", 403)
        response.headers.update(_SECURITY_HEADERS)
        return response

    async def handle_upload(request: Request) -> Response:
        try:
            upload = await _read_body(request)
        except ClientDisconnect:
            return Response(status_code=400)
        if upload is None:
            return JSONResponse({"status": _TOO_LARGE_STATUS}, 413)
        try:
            async with inference_lock:
                return JSONResponse(await run_in_threadpool(_score_upload, predictor, upload))
        except ImageRejectedError as error:
            reason = error.reason
            return JSONResponse(
                {"status": reason, "recommendation": Recommendation.RETAKE, "hint": reason.retake_hint}, 422
            )
        except GlaucofedError as error:
            return JSONResponse({"status": str(error)}, 500)

    page = render_template(
        __package__,
        "screen.html",
        model_identity=model_identity.encode(errors="replace").decode(),
        card=predictor.card,
        warnings=get_model_warnings(predictor.card),
        max_upload_bytes=MAX_UPLOAD_BYTES,
        too_large_status=_TOO_LARGE_STATUS,
    )
    routes = [
        _create_static_route("/", page, "text/html"),
        _create_static_route("/screen.js", (files(__package__) / "screen.js").read_text("utf-8"), "text/javascript"),
        _create_static_route("/screen.css", (files(__package__) / "screen.css").read_text("utf-8"), "text/css"),
        Route("/score", handle_upload, methods=["POST"]),
    ]
    return Starlette(routes=routes, middleware=[Middleware(BaseHTTPMiddleware, dispatch=check_origin)])


def _create_static_route(path: str, content: str, media_type: str) -> Route:
    async def send_content(_: Request) -> Response:
        return Response(content, media_type=media_type)

    return Route(path, send_content)


async def _read_body(request: Request) -> io.BytesIO | None:
    """Return None if the body exceeds `MAX_UPLOAD_BYTES`."""
    if int(request.headers.get("content-length", 0)) > MAX_UPLOAD_BYTES:
        return None
    body = io.BytesIO()
    async for chunk in request.stream():
        if body.tell() + len(chunk) > MAX_UPLOAD_BYTES:
            return None
        body.write(chunk)
    return body


def _score_upload(predictor: Predictor, upload: io.BytesIO) -> dict[str, object]:
    crop = predictor.preprocessor.process_image(upload)
    ((probability, decision, segmentation),) = predictor.classify_crops([crop])
    image = render_heatmap_image(read_pixels(upload), crop, predictor.compute_heatmap(crop, decision), segmentation)
    return {
        "status": OK,
        "recommendation": Recommendation.from_decision(decision),
        "probability": probability,
        "vertical_cdr": segmentation.vertical_cdr,
        "image": base64.b64encode(image).decode(),
    }
