"""The demo study: synthetic sites, and a small network that needs no download."""

from pathlib import Path

from glaucofed_common.core.progress import Progress
from glaucofed_common.settings.machine import Machine
from glaucofed_common.settings.study import Study
from glaucofed_server.reporting.outcome import Outcome
from glaucofed_server.runs.run_directory import RunDirectory
from glaucofed_simulations.simulation import Simulation
from glaucofed_simulations.synthetic.eyes import Camera
from glaucofed_simulations.synthetic.sites import SyntheticSite

DEMO_SITES = (
    SyntheticSite(name="synthetic-a", patient_count=200),
    SyntheticSite(
        name="synthetic-b",
        patient_count=180,
        prevalence=0.4,
        camera=Camera(tint=(0.85, 1.15, 1.7), gamma=1.2, blur=1.2, disc_fraction=0.2),
        layout="named directories",
    ),
    SyntheticSite(
        name="synthetic-c",
        patient_count=200,
        prevalence=0.6,
        camera=Camera(tint=(1.15, 1.1, 0.5), gamma=0.85, disc_fraction=0.22, crops_to_disc=True),
        layout="anonymous directories",
    ),
    SyntheticSite(
        name="synthetic-d", patient_count=36, camera=Camera(tint=(0.7, 0.6, 0.8), noise_std=0.015, disc_fraction=0.13)
    ),
)
DEMO_SETTINGS = {
    "backbone": "resnet10t",
    "pretrained": False,
    "input_size": 64,
    "training": {"steps_per_round": 10, "most_passes_per_round": 1.5, "learning_rate": 1e-3},
    "federation": {"rounds": 8},
    "finetuning": {"rounds": 2},
}


def run_demo(output_directory: Path, machine: Machine, progress: Progress) -> Outcome:
    """Generate the demo sites, and run or resume the study on them.

    Args:
        output_directory: The run directory. The generated data are written into it.
        machine: The device, cache and state settings.
        progress: Receives notes and progress updates.

    Raises:
        GlaucofedError: If `output_directory` holds other files or another study, or is locked.
    """
    study, run_directory = Study.model_validate(DEMO_SETTINGS), RunDirectory(output_directory)
    run_directory.resolve_study(study)  # rejects an unsuitable directory before any data are written
    data_directory = run_directory.generated_data_directory
    with run_directory.acquire_lock():
        for site in DEMO_SITES:
            site.write_files(data_directory, progress)
    return Simulation(data_directory, machine, progress).run_study(output_directory, study)
