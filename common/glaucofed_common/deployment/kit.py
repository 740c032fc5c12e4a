"""The connection kit: a file with the server's address and CA certificate, for one site. It holds no secret."""

from pathlib import Path
from typing import Annotated, Literal, Self

import tomli_w
from cryptography import x509
from pydantic import Field, field_validator

from glaucofed_common.core.schema import ImmutableModel, read_toml
from glaucofed_common.core.storage import write_atomically
from glaucofed_common.deployment.keys import compute_fingerprint

KitSiteName = Annotated[str, Field(pattern=r"^\w([\w .'&-]*\w)?$", max_length=60)]
Host = Annotated[str, Field(pattern=r"^([A-Za-z0-9_][A-Za-z0-9_.-]*|[0-9A-Fa-f]*:[0-9A-Fa-f]*:[0-9A-Fa-f:]*)$")]
Port = Annotated[int, Field(ge=1, le=65535)]


class Kit(ImmutableModel):
    """The content of a kit file."""

    format_version: Literal[1] = 1
    site: KitSiteName
    host: Host
    port: Port
    authority: str
    """The federation's CA certificate, in PEM format."""

    @field_validator("authority")
    @classmethod
    def _validate_certificate(cls, pem: str) -> str:
        try:
            x509.load_pem_x509_certificate(pem.encode())
        except ValueError as error:
            raise ValueError("the value is not a PEM certificate; ask the coordinator for the kit again") from error
        return pem

    @classmethod
    def read_file(cls, path: Path) -> Self:
        """Read and validate a kit.

        Args:
            path: The kit's TOML file.

        Raises:
            GlaucofedError: If the file is unreadable or invalid.
        """
        return cls.from_mapping(read_toml(path), f"the kit {path}, or ask the coordinator for it again")

    def write_file(self, path: Path) -> None:
        """Write the kit as TOML.

        Args:
            path: The file to create or replace.
        """
        write_atomically(path, tomli_w.dumps(self.model_dump(), multiline_strings=True), private=False)

    @property
    def address(self) -> str:
        return f"[{self.host}]:{self.port}" if ":" in self.host else f"{self.host}:{self.port}"

    @property
    def certificate(self) -> x509.Certificate:
        return x509.load_pem_x509_certificate(self.authority.encode())

    @property
    def fingerprint(self) -> str:
        return compute_fingerprint(self.certificate.public_key())
