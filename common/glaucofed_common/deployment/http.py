"""The HTTP headers that the server and the sites add to Flower's Fleet API, and their polling interval."""

from collections.abc import Mapping
from enum import StrEnum

VERSION_HEADER = "glaucofed-version"
PROTOCOL_HEADER = "glaucofed-protocol"
SITE_HEADER = "glaucofed-site"
REJECTION_HEADER = "glaucofed-refusal"


class RejectionReason(StrEnum):
    """The values of `REJECTION_HEADER`."""

    UNKNOWN_KEY = "unknown-key"
    REVOKED_KEY = "revoked-key"
    OTHER_SITE = "other-site"
    OTHER_VERSION = "other-version"


def describe_release(headers: Mapping[str, str]) -> str:
    """Return the release and the protocol version in the headers of a request or a response, for an error message.

    Args:
        headers: Untrusted values, which are escaped and truncated. Early releases send no `PROTOCOL_HEADER`.
    """
    release, protocol = (ascii(headers.get(name, "none"))[1:-1][:20] for name in (VERSION_HEADER, PROTOCOL_HEADER))
    return f"glaucofed {release} (protocol version {protocol})"


def get_polling_interval(idle_seconds: float) -> float:
    """Return the seconds until the next poll. The interval is short just after a message, when another is likely.

    Args:
        idle_seconds: The time since the last message.
    """
    return min(2.0, max(0.03, idle_seconds / 25))
