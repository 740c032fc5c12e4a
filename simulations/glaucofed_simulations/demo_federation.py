"""The setup script of `docker/demo.yaml`. It performs the enrollment steps that are manual in a real federation."""

from dataclasses import replace
from pathlib import Path

import tomli_w
import typer

from glaucofed_client.runtime.state_directory import StateDirectory
from glaucofed_common.core.schema import merge_nested
from glaucofed_common.core.storage import write_atomically
from glaucofed_server.runtime.coordinator_directory import CoordinatorDirectory
from glaucofed_simulations.demo import DEMO_SETTINGS, DEMO_SITES

_PATIENT_COUNT = 60
# A deployed hospital reports an AUC only with ten test patients in each class.
_SETTING_OVERRIDES = {"split": [2, 1, 2], "federation": {"rounds": 4}, "finetuning": {"rounds": 1}}


def create_demo_federation(
    coordinator_path: Path, exchange_directory: Path, host: str, port: int, state_paths: list[Path]
) -> None:
    """Initialize the coordinator, and generate, enroll and register the sites.

    Args:
        coordinator_path: The coordinator's directory.
        exchange_directory: Receives the study file, and each site's data and kit.
        host: The coordinator's host name.
        port: The coordinator's port.
        state_paths: One state directory for each site.
    """
    coordinator_directory = CoordinatorDirectory(coordinator_path)
    if not coordinator_directory.registry_path.exists():
        coordinator_directory.initialize_federation(host, port)
    for site, state_directory in zip(DEMO_SITES, map(StateDirectory, state_paths), strict=False):
        replace(site, patient_count=_PATIENT_COUNT).write_files(exchange_directory)
        coordinator_directory.add_site(site.name, exchange_directory / f"{site.name}.kit")
        state_directory.create_missing_files()
        coordinator_directory.register_key(site.name, state_directory.public_key_path)
    write_atomically(exchange_directory / "study.toml", tomli_w.dumps(merge_nested(DEMO_SETTINGS, _SETTING_OVERRIDES)))


if __name__ == "__main__":
    typer.run(create_demo_federation)
