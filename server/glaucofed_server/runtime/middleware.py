"""Access control in front of the SuperLink: registered sites reach its Fleet API, and the coordinator every API."""

import secrets
from datetime import UTC, datetime
from http import HTTPStatus
from urllib.parse import unquote

from starlette.datastructures import Headers, MutableHeaders
from starlette.responses import Response
from starlette.routing import Route, Router
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from glaucofed_common.deployment.http import (
    PROTOCOL_HEADER,
    REJECTION_HEADER,
    SITE_HEADER,
    RejectionReason,
    describe_release,
)
from glaucofed_common.flower.superlink import FLEET_API_ROUTE, SuperLink, find_signature_error, get_claimed_key
from glaucofed_common.wire.protocol import RELEASE_HEADERS
from glaucofed_server.runtime.control import SECRET_HEADER, SITE_STATUS_ROUTE, SiteStatus, SiteStatusResponse
from glaucofed_server.runtime.coordinator_directory import CoordinatorDirectory, SiteRegistry


class FleetMiddleware:
    """Checks the key, site name and protocol version of each Fleet API request, and records the status of each site.

    It reads the site registry for every request, so that a revocation takes effect immediately.

    Args:
        coordinator_directory: The source of the site registry.
        superlink: Receives the accepted requests, and verifies their signatures.
    """

    def __init__(self, coordinator_directory: CoordinatorDirectory, superlink: SuperLink) -> None:
        self._coordinator_directory, self._superlink = coordinator_directory, superlink
        self._last_seen: dict[str, datetime] = {}
        self._rejection_reasons: dict[str, str] = {}
        self._has_stale_node_id: dict[str, bool] = {}

    def create_app(self) -> ASGIApp:
        """Return the app of the public port, which routes only POST requests to the Fleet API."""
        return Router([Route(FLEET_API_ROUTE, self, methods=["POST"])], redirect_slashes=False)

    def get_site_statuses(self) -> dict[str, SiteStatus]:
        """Return the status of each registered site, by name."""
        return {
            name: SiteStatus(
                connection=self._superlink.get_connection(key),
                last_seen=self._last_seen.get(name),
                rejection_reason=self._rejection_reasons.get(name),
                has_stale_node_id=self._has_stale_node_id.get(name, False),
            )
            for name, key in self._reload_registry().registered_keys.items()
        }

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        headers = Headers(scope=scope)
        site_name = unquote(headers.get(SITE_HEADER, ""))

        async def send_event(event: Message) -> None:
            if event["type"] == "http.response.start":
                MutableHeaders(scope=event).update(RELEASE_HEADERS)
                if not reason:
                    self._record_response(site_name, headers, event["status"])
            await send(event)

        app: ASGIApp = self._superlink.app
        if reason := self._find_rejection_reason(site_name, headers):
            app = Response(status_code=HTTPStatus.FORBIDDEN, headers={REJECTION_HEADER: reason})
        await app(scope, receive, send_event)

    def _reload_registry(self) -> SiteRegistry:
        """Read the site registry, and authorize exactly its keys on the SuperLink."""
        registry = self._coordinator_directory.load_registry()
        self._superlink.set_authorized_keys(set(registry.registered_keys.values()))
        return registry

    def _find_rejection_reason(self, site_name: str, headers: Headers) -> RejectionReason | None:
        registry, key = self._reload_registry(), get_claimed_key(headers)
        registered_keys = registry.registered_keys
        if key not in registered_keys.values():
            if site_name in registered_keys:
                self._rejection_reasons[site_name] = "a caller under its name has another key than the registered one"
            return RejectionReason.REVOKED_KEY if key in registry.revoked else RejectionReason.UNKNOWN_KEY
        if registered_keys.get(site_name) != key:
            return RejectionReason.OTHER_SITE
        if headers.get(PROTOCOL_HEADER) != RELEASE_HEADERS[PROTOCOL_HEADER]:
            self._rejection_reasons[site_name] = (
                f"it has {describe_release(headers)}, and the server {describe_release(RELEASE_HEADERS)}"
            )
            return RejectionReason.OTHER_VERSION
        return None

    def _record_response(self, site_name: str, request_headers: Headers, status_code: int) -> None:
        is_unauthorized = status_code == HTTPStatus.UNAUTHORIZED
        if is_unauthorized and (signature_error := find_signature_error(request_headers)):
            self._rejection_reasons[site_name] = signature_error
            return
        self._last_seen[site_name] = datetime.now(UTC)
        self._has_stale_node_id[site_name] = is_unauthorized
        self._rejection_reasons.pop(site_name, None)


def create_control_app(superlink: SuperLink, fleet_middleware: FleetMiddleware, secret: str) -> ASGIApp:
    """Return the app of the control endpoint.

    Flower's Control API has no authentication, and other users of the machine can reach a loopback port.

    Args:
        superlink: Serves every route but `SITE_STATUS_ROUTE`.
        fleet_middleware: The source of the site statuses.
        secret: The value that each request must send in `SECRET_HEADER`.
    """

    async def handle_request(scope: Scope, receive: Receive, send: Send) -> None:
        app: ASGIApp = superlink.app
        if not secrets.compare_digest(Headers(scope=scope).get(SECRET_HEADER, "").encode(), secret.encode()):
            app = Response(status_code=HTTPStatus.FORBIDDEN)
        elif scope["path"] == SITE_STATUS_ROUTE:
            app = Response(SiteStatusResponse(sites=fleet_middleware.get_site_statuses()).model_dump_json())
        await app(scope, receive, send)

    return handle_request
