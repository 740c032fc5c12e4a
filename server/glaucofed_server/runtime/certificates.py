"""The federation's private certificate authority, and the server certificate that it signs."""

from collections.abc import Sequence
from datetime import UTC, datetime, timedelta
from ipaddress import ip_address

from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec
from cryptography.x509.oid import ExtendedKeyUsageOID, NameOID

AUTHORITY_VALIDITY_DAYS = 3650
SERVER_VALIDITY_DAYS = 397
_AUTHORITY_NAME = x509.Name([x509.NameAttribute(NameOID.COMMON_NAME, "glaucofed federation authority")])
_SERVER_NAME = x509.Name([x509.NameAttribute(NameOID.COMMON_NAME, "glaucofed coordinator")])


def create_authority_certificate(authority_key: ec.EllipticCurvePrivateKey) -> bytes:
    """Return a self-signed root certificate in PEM.

    Args:
        authority_key: The private key of the certificate authority.
    """
    return _sign_certificate(_AUTHORITY_NAME, authority_key, authority_key, AUTHORITY_VALIDITY_DAYS, [])


def create_server_certificate(
    host: str,
    server_key: ec.EllipticCurvePrivateKey,
    authority_key: ec.EllipticCurvePrivateKey,
    validity_days: int = SERVER_VALIDITY_DAYS,
) -> bytes:
    """Return a TLS server certificate in PEM.

    Args:
        host: The DNS name or IP address that the sites connect to.
        server_key: The key to certify.
        authority_key: The key that signs the certificate.
        validity_days: The number of days until the certificate expires.
    """
    name: x509.GeneralName
    try:
        name = x509.IPAddress(ip_address(host))
    except ValueError:
        name = x509.DNSName(host)
    extensions = [x509.SubjectAlternativeName([name]), x509.ExtendedKeyUsage([ExtendedKeyUsageOID.SERVER_AUTH])]
    return _sign_certificate(_SERVER_NAME, server_key, authority_key, validity_days, extensions)


def _sign_certificate(
    subject: x509.Name,
    subject_key: ec.EllipticCurvePrivateKey,
    authority_key: ec.EllipticCurvePrivateKey,
    validity_days: int,
    extensions: Sequence[x509.ExtensionType],
) -> bytes:
    current_time, is_authority = datetime.now(UTC), subject_key is authority_key
    key_usage = x509.KeyUsage(
        digital_signature=True,
        content_commitment=False,
        key_encipherment=False,
        data_encipherment=False,
        key_agreement=False,
        key_cert_sign=is_authority,
        crl_sign=is_authority,
        encipher_only=False,
        decipher_only=False,
    )
    builder = (
        x509.CertificateBuilder(_AUTHORITY_NAME, subject, subject_key.public_key(), x509.random_serial_number())
        .not_valid_before(current_time - timedelta(days=2))
        .not_valid_after(current_time + timedelta(days=validity_days))
        .add_extension(x509.BasicConstraints(ca=is_authority, path_length=0 if is_authority else None), critical=True)
        .add_extension(key_usage, critical=True)
        .add_extension(x509.SubjectKeyIdentifier.from_public_key(subject_key.public_key()), critical=False)
        .add_extension(x509.AuthorityKeyIdentifier.from_issuer_public_key(authority_key.public_key()), critical=False)
    )
    for extension in extensions:
        builder = builder.add_extension(extension, critical=False)
    return builder.sign(authority_key, hashes.SHA384()).public_bytes(serialization.Encoding.PEM)
