"""ECDSA P-384 keys, which Flower requires for node authentication."""

import hashlib
from pathlib import Path

from cryptography.hazmat.primitives import serialization
from cryptography.hazmat.primitives.asymmetric import ec
from cryptography.hazmat.primitives.asymmetric.types import PublicKeyTypes

from glaucofed_common.core.errors import GlaucofedError
from glaucofed_common.core.storage import write_atomically

_PEM = serialization.Encoding.PEM


def load_or_create_private_key(path: Path) -> ec.EllipticCurvePrivateKey:
    """Return the private key in a file, and restrict the file's permissions to its owner.

    Args:
        path: A PEM file. If it does not exist, a new key is written to it.

    Raises:
        GlaucofedError: If the file is corrupt, or holds another type of key.
    """
    if not path.exists():
        new_key = ec.generate_private_key(ec.SECP384R1())
        pem = new_key.private_bytes(_PEM, serialization.PrivateFormat.PKCS8, serialization.NoEncryption())
        write_atomically(path, pem, private=True)
    path.chmod(0o600)
    try:
        key = serialization.load_pem_private_key(path.read_bytes(), None)
    except (ValueError, TypeError) as error:
        raise GlaucofedError(f"{path} is damaged. Restore it from a backup.") from error
    if not isinstance(key, ec.EllipticCurvePrivateKey):
        raise GlaucofedError(
            f"{path} is not an elliptic-curve key, so glaucofed did not create it. Restore it from a backup."
        )
    return key


def serialize_public_key(key: PublicKeyTypes) -> str:
    """Return a public key in PEM format.

    Args:
        key: The key to serialize.
    """
    return key.public_bytes(_PEM, serialization.PublicFormat.SubjectPublicKeyInfo).decode()


def read_public_key(path: Path) -> ec.EllipticCurvePublicKey:
    """Return the public key of a site.

    Args:
        path: The .pub file that `glaucofed client enroll` wrote.

    Raises:
        GlaucofedError: If the file holds a private key, or anything else than a P-384 public key.
    """
    content = path.read_bytes()
    if b"PRIVATE KEY" in content:
        raise GlaucofedError(
            f"{path} is a private key, which must never leave its hospital. The hospital should delete it, enroll "
            "again, and send the .pub file."
        )
    try:
        key = serialization.load_pem_public_key(content)
    except ValueError:
        key = None
    if not (isinstance(key, ec.EllipticCurvePublicKey) and isinstance(key.curve, ec.SECP384R1)):
        raise GlaucofedError(
            f"{path} is not the .pub file that `glaucofed client enroll` writes (a P-384 public key in PEM format). "
            "Ask the hospital for site.pub from its state directory."
        )
    return key


def compute_fingerprint(key: PublicKeyTypes) -> str:
    """Return a 128-bit hash in groups of four hexadecimal digits, which two people can compare by telephone.

    Args:
        key: The public key to hash.
    """
    return hashlib.sha256(serialize_public_key(key).encode()).digest()[:16].hex("-", 2)
