"""The version of the wire protocol. A client and a server accept each other if their values are equal."""

from glaucofed_common import VERSION
from glaucofed_common.deployment.http import PROTOCOL_HEADER, VERSION_HEADER

PROTOCOL_VERSION = 1
"""Increment it when a released message, `Study`, `ModelCard` or `Summary` changes its fields or their meaning."""

RELEASE_HEADERS = {VERSION_HEADER: VERSION, PROTOCOL_HEADER: str(PROTOCOL_VERSION)}
"""Sent with every request and response of the Fleet API. The release is used only in error messages."""
