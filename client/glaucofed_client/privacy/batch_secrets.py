"""The secret that seeds a site's batch sampling in a run's masked rounds."""

import hashlib
import secrets
from pathlib import Path
from typing import Literal

from pydantic import Field

from glaucofed_common.core.schema import ImmutableModel

BATCH_SECRET_FILE = "batch-secret.json"


class _BatchSecret(ImmutableModel):
    format_version: Literal[1] = 1
    secret: str = Field(pattern=r"^[0-9a-f]{64}$")


def load_batch_secret(run_directory: Path) -> bytes:
    """Return the run's secret, which the first call draws from the operating system and stores.

    Args:
        run_directory: The site's directory for one run.

    Raises:
        GlaucofedError: If the stored file is corrupt.
    """
    path = run_directory / BATCH_SECRET_FILE
    if not path.exists():
        _BatchSecret(secret=secrets.token_hex(32)).save_json(path)
    return bytes.fromhex(_BatchSecret.load_json(path).secret)


def store_seeded_batch_secret(run_directory: Path, seed: int) -> None:
    """Store a secret derived from `seed`, which makes a simulation reproducible. A real site never calls this.

    Args:
        run_directory: The simulated site's directory. A secret that it already holds is kept.
        seed: The study's seed.
    """
    if not (path := run_directory / BATCH_SECRET_FILE).exists():
        _BatchSecret(secret=hashlib.sha256(f"batch secret {seed}".encode()).hexdigest()).save_json(path)
