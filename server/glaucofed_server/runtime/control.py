"""The control endpoint: the loopback port through which the coordinator's commands reach its running server.

Every request must carry the secret that the server stores in the coordinator's directory.
"""

from collections.abc import Mapping
from datetime import UTC, datetime
from pathlib import Path

import httpx

from glaucofed_common.core.errors import GlaucofedError
from glaucofed_common.core.schema import ImmutableModel

CONTROL_FILE = "control.json"
SECRET_HEADER = "glaucofed-secret"
SITE_STATUS_ROUTE = "/glaucofed/site-statuses"
_RECONNECT_TIMEOUT_SECONDS = 30

Connection = tuple[int, str]
"""A node's id and the time of its activation. It changes whenever the site or the server restarts."""


class SiteStatus(ImmutableModel):
    """What the running server has observed of one registered site."""

    connection: Connection | None = None
    """None unless the site is online."""
    last_seen: datetime | None = None
    """The time of its last authenticated request."""
    rejection_reason: str | None = None
    """The reason for rejecting a request under the site's name, unless a later request was authenticated."""
    has_stale_node_id: bool = False
    """Whether its last request was validly signed, but used a node id from before a restart of the server."""

    @property
    def seconds_since_last_seen(self) -> float:
        return (datetime.now(UTC) - self.last_seen).total_seconds() if self.last_seen else float("inf")

    def __str__(self) -> str:
        if self.connection:
            return "connected"
        if self.rejection_reason:
            return f"turned away: {self.rejection_reason}"
        if self.has_stale_node_id and self.seconds_since_last_seen < _RECONNECT_TIMEOUT_SECONDS:
            return "reconnecting"
        if self.last_seen:
            return f"not connected; last heard at {self.last_seen:%Y-%m-%d %H:%M:%S} UTC"
        return "has not connected since the server started"


class SiteStatusResponse(ImmutableModel):
    """The response body of `SITE_STATUS_ROUTE`."""

    sites: Mapping[str, SiteStatus]


class ControlEndpoint(ImmutableModel):
    """The contents of `CONTROL_FILE`. Each start of the server generates a new secret."""

    url: str
    secret: str

    def create_client(self) -> httpx.Client:
        """Return an HTTP client that sends the secret and ignores proxy variables."""
        # The endpoint is plain HTTP on loopback, so `verify=False` only avoids loading the CA bundle.
        return httpx.Client(headers={SECRET_HEADER: self.secret}, trust_env=False, verify=False, timeout=120)


class ServerDownError(GlaucofedError):
    """The server of the coordinator's directory is not reachable."""

    def __init__(self, directory: Path) -> None:
        super().__init__(f"The server is not running. Start it with `glaucofed server start {directory}`.")


def fetch_site_statuses(directory: Path) -> tuple[ControlEndpoint, Mapping[str, SiteStatus]]:
    """Return the running server's endpoint, and the status of each registered site by name.

    Args:
        directory: The coordinator's directory.

    Raises:
        ServerDownError: If `CONTROL_FILE` is missing, or the request fails.
    """
    try:
        endpoint = ControlEndpoint.load_json(directory / CONTROL_FILE)
        with endpoint.create_client() as client:
            response = client.get(endpoint.url + SITE_STATUS_ROUTE, timeout=30).raise_for_status()
        return endpoint, SiteStatusResponse.model_validate_json(response.content).sites
    except (FileNotFoundError, httpx.HTTPError, ValueError) as error:
        raise ServerDownError(directory) from error
