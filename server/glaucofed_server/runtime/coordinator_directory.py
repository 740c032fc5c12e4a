"""The coordinator's directory, which holds the federation's certificates and its site registry."""

from collections.abc import Collection, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from datetime import UTC, datetime
from pathlib import Path
from typing import Any, Literal

from cryptography import x509
from filelock import FileLock

from glaucofed_common.core.errors import GlaucofedError
from glaucofed_common.core.output_guards import check_overwrite
from glaucofed_common.core.schema import ImmutableModel
from glaucofed_common.core.storage import create_private_directory, write_atomically
from glaucofed_common.deployment.keys import (
    compute_fingerprint,
    load_or_create_private_key,
    read_public_key,
    serialize_public_key,
)
from glaucofed_common.deployment.kit import Host, Kit, KitSiteName, Port
from glaucofed_common.settings.site_selection import select_site_names
from glaucofed_server.runtime.certificates import create_authority_certificate, create_server_certificate

_EXPIRY_WARNING_DAYS = 30


class SiteRegistry(ImmutableModel):
    """`federation.json`: the server's public address, and the sites that may connect to it."""

    format_version: Literal[1] = 1
    host: Host
    port: Port
    sites: Mapping[KitSiteName, str | None] = {}
    """Each site's public key in PEM, or None until it is registered."""
    revoked: Mapping[str, KitSiteName] = {}
    """The former owner of each revoked key, by the key in PEM."""

    @property
    def registered_keys(self) -> dict[str, str]:
        """The public key in PEM by site name, for the sites that have one."""
        return {name: key for name, key in self.sites.items() if key}

    def select_site_names(self, requested_names: Collection[str] | None) -> list[str]:
        """Return the sorted names of the registered sites that take part in a study.

        Args:
            requested_names: The value of `Study.hospitals`.

        Raises:
            GlaucofedError: If a requested site has never been registered.
        """
        return select_site_names(requested_names, self.registered_keys, self.revoked.values())


@dataclass(frozen=True)
class CoordinatorDirectory:
    """The persistent state of a federation's coordinator.

    Every method that uses the site registry raises `GlaucofedError` if the directory was never initialized.
    """

    path: Path

    @property
    def certificate_path(self) -> Path:
        return self.path / "server.pem"

    @property
    def key_path(self) -> Path:
        return self.path / "server.key"

    @property
    def authority_certificate_path(self) -> Path:
        return self.path / "authority.pem"

    @property
    def authority_key_path(self) -> Path:
        return self.path / "authority.key"

    @property
    def registry_path(self) -> Path:
        return self.path / "federation.json"

    def load_registry(self) -> SiteRegistry:
        """Read the site registry. It is never cached, because other processes change it."""
        if not self.registry_path.is_file():
            raise GlaucofedError(
                f"{self.path} is not a coordinator's directory. Create one with `glaucofed server init`."
            )
        return SiteRegistry.load_json(self.registry_path)

    def initialize_federation(self, host: str, port: int) -> None:
        """Create the certificate authority, the server certificate and an empty site registry.

        Args:
            host: The DNS name or IP address that the sites connect to.
            port: The port that they connect to.

        Raises:
            GlaucofedError: If `host` or `port` is invalid, or the directory is not empty.
        """
        registry = SiteRegistry.from_mapping(
            {"host": host, "port": port}, "--host, a name or address without a port, or --port"
        )
        if self.path.is_file() or any(entry.name != "lost+found" for entry in self.path.glob("*")):
            raise GlaucofedError(
                f"{self.path} is not empty. A new certificate authority would invalidate every kit; choose another "
                "directory."
            )
        create_private_directory(self.path)
        authority_key = load_or_create_private_key(self.authority_key_path)
        write_atomically(self.authority_certificate_path, create_authority_certificate(authority_key), private=False)
        self._issue_certificate(host)
        registry.save_json(self.registry_path)

    def renew_certificate(self, host: str | None, port: int | None) -> None:
        """Issue a new server certificate from the same certificate authority.

        Args:
            host: A new DNS name or IP address, or None to keep the current one.
            port: A new port, or None to keep the current one.

        Raises:
            GlaucofedError: If `host` or `port` is invalid, or `authority.key` is missing.
        """
        with self._edit_registry() as registry:
            registry |= {"host": host or registry["host"], "port": port or registry["port"]}
            self._issue_certificate(SiteRegistry.from_mapping(registry, "--host or --port").host)

    def add_site(self, name: str, kit_path: Path) -> Kit:
        """Add a site without a key, and write its kit. For an existing site, only write the kit again.

        Args:
            name: The site's name.
            kit_path: The file to write.

        Raises:
            GlaucofedError: If `name` is invalid or differs only in case from another site's, or if `kit_path` exists
                and is not this site's kit.
        """
        with self._edit_registry() as registry:
            authority = self.authority_certificate_path.read_text()
            values = {"site": name, "host": registry["host"], "port": registry["port"], "authority": authority}
            kit = Kit.from_mapping(values, "the name: up to 60 letters, digits, spaces and . ' & - _")
            for existing_name in registry["sites"]:
                if existing_name != name and existing_name.casefold() == name.casefold():
                    raise GlaucofedError(
                        f"There is a hospital {existing_name} already. Choose a name that differs in more than case."
                    )
            check_overwrite(kit_path, "this hospital's kit", lambda path: Kit.read_file(path).site == name)
            kit.write_file(kit_path)
            registry["sites"].setdefault(name, None)
        return kit

    def register_key(self, name: str, key_path: Path) -> str:
        """Register a site's public key, revoke any key that it had before, and return the new key's fingerprint.

        Args:
            name: A site that was added.
            key_path: The site's `site.pub`.

        Raises:
            GlaucofedError: If the site is unknown, or the file is not a public key, was revoked or is another site's.
        """
        public_key = read_public_key(key_path)
        pem = serialize_public_key(public_key)
        with self._edit_registry(required_site=name) as registry:
            keys = registry["sites"]
            if pem in registry["revoked"]:
                raise GlaucofedError(f"{key_path} was revoked. The hospital must delete its site.key and enroll again.")
            if owners := [site for site in keys if keys[site] == pem and site != name]:
                raise GlaucofedError(
                    f"{key_path} is the key of {owners[0]}. Each hospital needs its own state directory and key."
                )
            if keys[name] not in (None, pem):
                registry["revoked"][keys[name]] = name
            keys[name] = pem
        return compute_fingerprint(public_key)

    def remove_site(self, name: str) -> None:
        """Remove a site from the registry, and revoke its key.

        Args:
            name: A site that was added.

        Raises:
            GlaucofedError: If the site is unknown.
        """
        with self._edit_registry(required_site=name) as registry:
            if key := registry["sites"].pop(name):
                registry["revoked"][key] = name

    def describe_expiry(self) -> str:
        """Return a sentence with the server certificate's expiry date, and a reminder to renew it if that is near."""
        expiry_time = x509.load_pem_x509_certificate(self.certificate_path.read_bytes()).not_valid_after_utc
        needs_renewal = (expiry_time - datetime.now(UTC)).days < _EXPIRY_WARNING_DAYS
        reminder = " Run `glaucofed server renew` now." if needs_renewal else ""
        return f"The certificate lasts until {expiry_time:%Y-%m-%d}.{reminder}"

    def _issue_certificate(self, host: str) -> None:
        if not self.authority_key_path.exists():
            raise GlaucofedError(
                f"{self.authority_key_path} is missing. Restore it first: only that key can sign a certificate that "
                "the kits trust."
            )
        server_key = load_or_create_private_key(self.key_path)
        authority_key = load_or_create_private_key(self.authority_key_path)
        write_atomically(self.certificate_path, create_server_certificate(host, server_key, authority_key))

    @contextmanager
    def _edit_registry(self, required_site: str | None = None) -> Iterator[dict[str, Any]]:
        """Yield the registry as a mutable dict under a lock, and save it unless the body raises."""
        site_names = self.load_registry().sites
        if required_site is not None and required_site not in site_names:
            raise GlaucofedError(
                f"There is no hospital {required_site!r}. There are: {', '.join(site_names) or 'none'}. See add-site."
            )
        with FileLock(self.path / ".register.lock"):
            registry = self.load_registry().model_dump()
            yield registry
            SiteRegistry.model_validate(registry).save_json(self.registry_path)
