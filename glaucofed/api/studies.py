"""Simulated studies and their reports."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from glaucofed.api.paths import StrPath, convert_to_paths
from glaucofed_common.core.enums import Engine
from glaucofed_common.core.errors import GlaucofedError
from glaucofed_common.core.progress import SILENT, Progress
from glaucofed_common.core.schema import merge_nested, read_toml
from glaucofed_common.settings.machine import Machine
from glaucofed_common.settings.study import Study
from glaucofed_common.settings.sweeps import expand_sweep

if TYPE_CHECKING:
    from glaucofed_server.reporting.outcome import Outcome, Sweep


def simulate(
    data: StrPath,
    out: StrPath,
    *,
    study: Study | StrPath | None = None,
    subgroups: Sequence[str] = (),
    test_only: Sequence[str] = (),
    engine: str = Engine.IN_PROCESS,
    tensorboard: bool = False,
    machine: Machine | None = None,
    progress: Progress = SILENT,
    **settings: Any,
) -> Outcome | Sweep:
    """Run or resume a simulated study.

    Args:
        data: Holds one directory for each site.
        out: The run directory.
        study: A `Study`, or a TOML file of settings.
        subgroups: The label-sheet columns to report results by.
        test_only: The sites for external validation. They never train, and all their patients are tested.
        engine: Runs the sites in this process, or on Ray actors.
        tensorboard: Also write each round's metrics for TensorBoard.
        machine: The device, initial weights or model, cache and state settings.
        progress: Receives notes and progress updates.
        **settings: Overrides of `study`, such as `seed=1` or `federation={"rounds": 5}`.

    Returns:
        An `Outcome`, or a `Sweep` of outcomes if any setting lists several values, as in `seed=[0, 1, 2]`.

    Raises:
        GlaucofedError: If the data or the settings are invalid, `out` holds other files or another study, or training
            fails.
    """
    machine, specified_settings = machine or Machine(), load_settings(study, settings)
    if machine.initial_model:
        from glaucofed_common.models.model_file import read_card

        specified_settings = merge_nested(read_card(machine.initial_model).get_study_settings(), specified_settings)
    studies = expand_sweep(specified_settings)
    if engine not in list(Engine):
        raise GlaucofedError(f"There is no engine {engine!r}. Choose from: {', '.join(Engine)}.")
    from glaucofed_simulations.simulation import Simulation

    columns = [subgroups] if isinstance(subgroups, str) else subgroups
    test_only_names = [test_only] if isinstance(test_only, str) else test_only
    simulation = Simulation(Path(data), machine, progress, columns, Engine(engine), test_only_names, tensorboard)
    # Settings without a list of values expand to one study, whose name is empty.
    return simulation.run_study(Path(out), studies[""]) if "" in studies else simulation.run_sweep(Path(out), studies)


def report(runs: StrPath | Iterable[StrPath], *, out: StrPath | None = None) -> Path:
    """Rebuild the report of one run, or compare several runs, and return the path of the HTML file.

    Args:
        runs: The directories of finished runs.
        out: The file to write. The default is the run's `report.html`, or `comparison.html` for several runs.

    Raises:
        GlaucofedError: If a directory holds no finished run, or `out` may not be overwritten.
    """
    from glaucofed_server.reporting.outcome import rebuild_report

    return rebuild_report(convert_to_paths(runs), Path(out) if out else None)


def demo(out: StrPath = "runs/demo", *, machine: Machine | None = None, progress: Progress = SILENT) -> Outcome:
    """Run or resume a study on synthetic sites.

    Args:
        out: The run directory. The synthetic data are written into it.
        machine: The device, cache and state settings.
        progress: Receives notes and progress updates.

    Raises:
        GlaucofedError: If `out` holds other files or another study.
    """
    from glaucofed_simulations.demo import run_demo

    return run_demo(Path(out), machine or Machine(), progress)


def load_settings(study: Study | StrPath | None, overrides: Mapping[str, Any]) -> dict[str, Any]:
    """Return the explicitly specified settings, as nested dictionaries that are not yet validated.

    Args:
        study: A `Study`, a TOML file, or None for no settings.
        overrides: Values that replace those of `study`. Those that are None are ignored.

    Raises:
        GlaucofedError: If the file is not valid TOML.
    """
    if isinstance(study, Study):
        return merge_nested(study.model_dump(exclude_unset=True), overrides)
    return merge_nested(read_toml(Path(study)) if study else {}, overrides)
