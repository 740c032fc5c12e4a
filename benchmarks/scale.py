"""Time and peak memory as the image and site counts grow, on synthetic data. Usage: python -m benchmarks.scale WORK"""

import os
import subprocess
import sys
import time
import tracemalloc
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from unittest.mock import patch

import numpy as np
import tomli_w

import glaucofed
from glaucofed_client.federation.handlers import HANDLERS
from glaucofed_client.training.local_rounds import LocalRounds
from glaucofed_common.statistics.selection import ValidationResult
from glaucofed_common.wire import requests
from glaucofed_common.wire.replies import Validated
from glaucofed_server.federation.rounds import FederatedTraining
from glaucofed_simulations.synthetic.sites import SyntheticSite

# One epoch per round, so that the training time is proportional to the image count.
STUDY = {
    "backbone": "resnet10t",
    "pretrained": False,
    "input_size": 48,
    "matrix": False,
    "arms": ["federated"],
    "training": {"steps_per_round": 100_000, "most_passes_per_round": 1},
    "federation": {"rounds": 2},
}


def write_sites(directory: Path, site_count: int, image_count: int) -> Path:
    for number in range(site_count):
        SyntheticSite(name=f"site{number:02}", patient_count=image_count, layout="anonymous directories").write_files(
            directory
        )
    return directory


def measure_command(work_directory: Path, site_count: int, image_count: int) -> None:
    """Print the time and peak memory of `glaucofed simulate`, starting from an empty cache."""
    directory = work_directory / f"{site_count}x{image_count}"
    data, machine_directory = write_sites(directory / "data", site_count, image_count), str(directory / "machine")
    (directory / "study.toml").write_text(tomli_w.dumps(STUDY))
    command = (
        sys.executable,
        "-m",
        "glaucofed",
        "simulate",
        data,
        "--out",
        directory / "run",
        "--study",
        directory / "study.toml",
    )
    environment, start_time = (
        os.environ | {"GLAUCOFED_CACHE": machine_directory, "GLAUCOFED_STATE": machine_directory},
        time.perf_counter(),
    )
    _, status, usage = os.wait4(subprocess.Popen(command, env=environment, stdout=subprocess.DEVNULL).pid, 0)
    assert not status
    print(
        f"{site_count} hospitals of {image_count}: {time.perf_counter() - start_time:.0f} s, "
        f"{usage.ru_utime + usage.ru_stime:.0f} s of CPU, {usage.ru_maxrss / 1e6:.2f} GB",
        flush=True,
    )


class _StopError(BaseException):
    pass


def measure_server_memory(work_directory: Path, site_count: int, image_count: int) -> None:
    """Print the peak array memory of one B3 round, with sites that do not train."""
    directory, run_rounds = work_directory / f"{site_count}x{image_count}", FederatedTraining._run_rounds

    def trace_rounds(*arguments):
        tracemalloc.start()
        run_rounds(*arguments)
        print(f"{site_count} hospitals: {tracemalloc.get_traced_memory()[1] / 1e6:.0f} MB in a round of B3", flush=True)
        tracemalloc.stop()
        raise _StopError

    empty_reply = Validated(validation=ValidationResult(auc=None, trusted=False), histogram=None)
    machine = glaucofed.Machine(cache=directory / "machine", state=directory / "machine")
    with (
        patch.object(FederatedTraining, "_run_rounds", trace_rounds),
        patch.object(LocalRounds, "compute_update", lambda _, weights, *__: np.full_like(weights, 1e-4)),
        patch.dict(
            HANDLERS, {requests.Validate: replace(HANDLERS[requests.Validate], function=lambda *_: empty_reply)}
        ),
        suppress(_StopError),
    ):
        glaucofed.simulate(
            directory / "data", directory / "b3", machine=machine, arms=["federated"], federation={"rounds": 1}
        )


if __name__ == "__main__":
    for size in ((5, 40), (5, 400), (50, 40)):
        measure_command(Path(sys.argv[1]), *size)
    for site_count in (5, 50):
        measure_server_memory(Path(sys.argv[1]), site_count, 40)
