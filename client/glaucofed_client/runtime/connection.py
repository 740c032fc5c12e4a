"""A site's connection to the coordinator, and the diagnosis of connection failures."""

import ssl
from contextlib import closing
from datetime import UTC, datetime
from email.utils import parsedate_to_datetime
from urllib.parse import quote

import httpx
from cryptography.hazmat.primitives.asymmetric import ec

from glaucofed_common.core.errors import GlaucofedError
from glaucofed_common.deployment.http import REJECTION_HEADER, SITE_HEADER, RejectionReason, describe_release
from glaucofed_common.deployment.kit import Kit
from glaucofed_common.flower.supernode import MAX_CLOCK_AHEAD_SECONDS, MAX_CLOCK_BEHIND_SECONDS, FleetClient
from glaucofed_common.wire.protocol import RELEASE_HEADERS

# OpenSSL's X509_V_ERR_* verification codes.
_CERTIFICATE_NOT_YET_VALID = 9
_CERTIFICATE_EXPIRED = 10
_HOSTNAME_MISMATCH = 62
_IP_ADDRESS_MISMATCH = 64


class UntrustedServerError(GlaucofedError):
    """The server cannot be authenticated as the kit's coordinator."""


class SiteRejectedError(GlaucofedError):
    """The coordinator rejects the site's key or protocol version."""


def create_fleet_client(kit: Kit, private_key: ec.EllipticCurvePrivateKey) -> FleetClient:
    """Return a client of the coordinator's Fleet API. The caller closes it.

    Args:
        kit: The coordinator's address and CA certificate, and the site's name.
        private_key: The key that signs the site's requests.

    Raises:
        ProxySettingError: If a proxy environment variable is invalid.
    """
    headers = RELEASE_HEADERS | {SITE_HEADER: quote(kit.site)}
    return FleetClient(f"https://{kit.address}", kit.authority, private_key, headers)


def probe_server(kit: Kit, private_key: ec.EllipticCurvePrivateKey) -> httpx.Response:
    """Send a request that a coordinator always rejects, and return the response, whose headers state its reason.

    Args:
        kit: The site's kit.
        private_key: The site's key.

    Raises:
        httpx.TransportError: If there is no response.
        UntrustedServerError: If the server accepts the request.
    """
    with closing(create_fleet_client(kit, private_key)) as fleet_client:
        try:
            fleet_client.probe_server()
        except httpx.HTTPStatusError as error:
            return error.response
    raise UntrustedServerError(
        f"{kit.address} lets any node register, so it is not a glaucofed coordinator. Check the kit's address."
    )


def raise_if_rejected(response: httpx.Response, kit: Kit) -> None:
    """Check a response for a rejection that retrying cannot resolve.

    Args:
        response: An error response from the coordinator.
        kit: The site's kit.

    Raises:
        SiteRejectedError: If the key is unknown, revoked or another site's, or the protocol versions differ.
    """
    messages = {
        RejectionReason.UNKNOWN_KEY: "The coordinator does not know this hospital's key. Send site.pub from the state "
        f"directory to the coordinator, who runs `glaucofed server register` for {kit.site}. If that was done, check "
        "--state.",
        RejectionReason.REVOKED_KEY: "The coordinator has revoked this hospital's key. To join again, delete site.key "
        "from the state directory, ask for a new kit, and enroll again.",
        RejectionReason.OTHER_SITE: f"This key is registered for another hospital than the kit's, {kit.site}. Check "
        "the kit and --state.",
        RejectionReason.OTHER_VERSION: "The protocol versions differ: the coordinator has "
        f"{describe_release(response.headers)}, and this hospital {describe_release(RELEASE_HEADERS)}. Upgrade the "
        "older of the two. Keys and state directories stay valid.",
    }
    if message := messages.get(response.headers.get(REJECTION_HEADER)):
        raise SiteRejectedError(message)


def raise_if_untrusted(error: BaseException, kit: Kit) -> None:
    """Check whether a connection error was caused by certificate verification.

    Args:
        error: The connection error.
        kit: The site's kit.

    Raises:
        UntrustedServerError: If the server's certificate failed verification.
    """
    cause: BaseException | None = error
    while cause and not isinstance(cause, ssl.SSLCertVerificationError):
        cause = cause.__cause__ or cause.__context__
    if not isinstance(cause, ssl.SSLCertVerificationError):
        return
    if cause.verify_code == _CERTIFICATE_EXPIRED:
        reason = "has expired. Ask the coordinator to run `glaucofed server renew`, and check this machine's date"
    elif cause.verify_code == _CERTIFICATE_NOT_YET_VALID:
        reason = "is not valid yet. Check this machine's date"
    elif cause.verify_code in (_HOSTNAME_MISMATCH, _IP_ADDRESS_MISMATCH):
        reason = f"is for another name than {kit.host}. Ask the coordinator for a new kit"
    else:
        reason = (
            "is not signed by this kit's certificate authority (CA). Either the kit is from another federation, or a "
            "proxy inspects TLS and must exempt that address"
        )
    raise UntrustedServerError(f"The certificate of {kit.address} {reason}.") from error


def describe_clock_skew(response: httpx.Response) -> str | None:
    """Return an error message if the local clock differs too much from the coordinator's, or else None.

    Args:
        response: A response from the coordinator.
    """
    if "date" not in response.headers:
        return None
    # The header is rounded down to the second, and can be one second old.
    skew_seconds = (datetime.now(UTC) - parsedate_to_datetime(response.headers["date"])).total_seconds() - 1
    if -MAX_CLOCK_BEHIND_SECONDS < skew_seconds < MAX_CLOCK_AHEAD_SECONDS - 1:
        return None
    direction = "ahead of" if skew_seconds > 0 else "behind"
    return (
        f"This machine's clock is {abs(skew_seconds):.0f} s {direction} the coordinator's. It may be "
        f"{MAX_CLOCK_AHEAD_SECONDS} s ahead or {MAX_CLOCK_BEHIND_SECONDS} s behind. Set both by NTP."
    )


def describe_connection_error(error: Exception, kit: Kit) -> str:
    """Return the message for an unreachable coordinator.

    Args:
        error: The transport error.
        kit: The site's kit.
    """
    return (
        f"Cannot reach the coordinator at {kit.address} ({error or type(error).__name__}). Check that it runs, and "
        "that the firewall lets this machine connect out to it. Behind a proxy, set HTTPS_PROXY."
    )
