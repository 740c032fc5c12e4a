"""HTTP clients that read only the proxy variables that apply to their URL.

httpx parses every proxy variable in its constructor, and raises on values that other programs accept.
"""

import os
import ssl
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from ipaddress import ip_address, ip_network
from unittest.mock import patch
from urllib.request import getproxies

import httpx

from glaucofed_common.core.errors import GlaucofedError

_MAX_PORT = 65535


class ProxySettingError(GlaucofedError):
    """The proxy variable that applies to a URL has an unusable value."""


@contextmanager
def ignore_proxy_variables() -> Iterator[None]:
    """Disable proxies for the default httpx client that each Flower client constructs, and that is then replaced."""
    with patch.dict(os.environ, no_proxy="*"):
        yield


def create_transport(url: str, ssl_context: ssl.SSLContext) -> httpx.HTTPTransport:
    """Create a transport that uses `HTTPS_PROXY`, or else `ALL_PROXY`, unless `NO_PROXY` matches `url`.

    Args:
        url: The HTTPS URL of the server.
        ssl_context: Verifies the server's certificate.

    Raises:
        ProxySettingError: If the selected variable is unusable. The message omits its value, which can hold a password.
    """
    proxies = getproxies()
    scheme = "https" if "https" in proxies else "all"
    value, server_url = proxies.get(scheme), httpx.URL(url)
    if not value or any(_matches_url(pattern, server_url) for pattern in proxies.get("no", "").split(",")):
        return httpx.HTTPTransport(verify=ssl_context)
    try:
        return httpx.HTTPTransport(verify=ssl_context, proxy=_parse_proxy_url(value))
    except (ImportError, ValueError, httpx.InvalidURL):
        variable = f"{scheme}_proxy" if f"{scheme}_proxy" in os.environ else f"{scheme}_proxy".upper()
        raise ProxySettingError(
            f"{variable} is not the URL of an HTTP proxy. Set it to http://HOST:PORT, or add {server_url.host} to "
            "NO_PROXY to connect directly."
        ) from None


def _parse_proxy_url(value: str) -> httpx.URL:
    url = httpx.URL(value if "://" in value else f"http://{value}")
    # The socket layer encodes the host in the same way, and raises UnicodeError for an empty or overlong label.
    if not url.host.encode("idna") or not 0 <= (url.port or 0) <= _MAX_PORT:
        raise ValueError("The proxy URL has no host, or its port is out of range.")
    return url


def _matches_url(pattern: str, url: httpx.URL) -> bool:
    """Match one `NO_PROXY` entry: `*`, an IP address, a CIDR range, or a domain with an optional port."""
    pattern = pattern.strip().lower().rpartition("://")[2].rstrip("/")
    with suppress(ValueError):
        return ip_address(url.host) in ip_network(pattern.strip("[]"), strict=False)
    names = (url.host, url.netloc.decode(), f"{url.host}:{url.port or 443}")
    return pattern == "*" or any(f".{name}".endswith(f".{pattern.lstrip('*.')}") for name in names)
