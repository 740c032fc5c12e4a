"""Commands for simulated studies."""

from pathlib import Path
from typing import Annotated

import typer
from typer import Argument, Option

from glaucofed.api import studies as api
from glaucofed.commands.options import (
    BackboneOption,
    DeviceOption,
    FoldsOption,
    HospitalsOption,
    InitialModelOption,
    NameOption,
    PresetOption,
    ProtocolOption,
    RoundsOption,
    RunDirectoryOption,
    SeedsOption,
    StudyOption,
    TensorBoardOption,
    WeightsOption,
    convert_protocol_options,
)
from glaucofed.commands.signals import RESUME_HINT, exit_on_interrupt
from glaucofed.terminal import TerminalProgress
from glaucofed_common.core.enums import Arm, Engine
from glaucofed_common.core.errors import GlaucofedError
from glaucofed_common.settings.machine import Machine
from glaucofed_common.strategies import DEFAULT_STRATEGY, STRATEGIES

app = typer.Typer()


@app.command("demo")
def run_demo(output_directory: RunDirectoryOption = Path("runs/demo"), device: DeviceOption = "auto") -> None:
    """Run the whole study on synthetic hospitals, with no download."""
    with exit_on_interrupt(RESUME_HINT, exit_code=130), TerminalProgress() as terminal:
        terminal.note("This demo draws synthetic eyes, and trains a small network on them from random weights.")
        terminal.show_outcome(api.demo(output_directory, machine=Machine(device=device), progress=terminal))
        terminal.note(
            "For real data, with one directory for each hospital in DATA:\n  glaucofed simulate DATA --out runs/first"
        )


@app.command("simulate")
def simulate_study(
    data_directory: Annotated[Path, Argument(metavar="DATA", help="Holds one directory for each hospital.")],
    output_directory: RunDirectoryOption,
    study_path: StudyOption = None,
    preset: PresetOption = None,
    backbone: BackboneOption = None,
    protocol: ProtocolOption = None,
    fold_count: FoldsOption = None,
    arms: Annotated[
        str | None, Option(metavar="A,...", help=f"Those of {', '.join(Arm)} that the protocol supports.")
    ] = None,
    strategy: Annotated[
        str | None, Option(help=f"One of {', '.join(STRATEGIES.names)}; {DEFAULT_STRATEGY} by default.")
    ] = None,
    round_count: RoundsOption = None,
    seeds: SeedsOption = None,
    name: NameOption = None,
    site_names: HospitalsOption = None,
    test_only_names: Annotated[
        list[str] | None,
        Option(
            "--test-only", metavar="SITE", help="This hospital never trains, and tests all its patients; repeatable."
        ),
    ] = None,
    subgroups: Annotated[
        list[str] | None, Option("--subgroup", metavar="COLUMN", help="Report by this column; repeatable.")
    ] = None,
    weights_path: WeightsOption = None,
    initial_model_path: InitialModelOption = None,
    use_random_weights: Annotated[bool, Option("--random-weights", help="Start without pretrained weights.")] = False,
    device: DeviceOption = "auto",
    engine: Annotated[
        Engine, Option(help="ray runs the hospitals in parallel, locally or at RAY_ADDRESS.")
    ] = Engine.IN_PROCESS,
    use_tensorboard: TensorBoardOption = False,
) -> None:
    """Compare local, centralized, federated and fine-tuned models. Repeat the command to resume."""
    with exit_on_interrupt(RESUME_HINT, exit_code=130), TerminalProgress() as terminal:
        if use_random_weights and initial_model_path:
            raise GlaucofedError(
                "--random-weights and --initial-model both set the initial weights. Remove one of the two."
            )
        outcome = api.simulate(
            data_directory,
            output_directory,
            study=study_path,
            machine=Machine(device=device, weights=weights_path, initial_model=initial_model_path),
            progress=terminal,
            engine=engine,
            tensorboard=use_tensorboard,
            preset=preset,
            backbone=backbone,
            arms=None if arms is None else [arm.strip() for arm in arms.split(",")],
            name=name,
            hospitals=site_names or None,
            test_only=test_only_names or (),
            subgroups=subgroups or (),
            pretrained=False if use_random_weights else None,
            federation={"rounds": round_count, "strategy": strategy},
            **convert_protocol_options(protocol, fold_count, seeds),
        )
        terminal.show_outcome(outcome)


@app.command("report")
def rebuild_report(
    run_directories: Annotated[list[Path], Argument(metavar="RUN...", help="The directories of finished runs.")],
    output_path: Annotated[
        Path | None, Option("--out", metavar="FILE", help="By default RUN/report.html, or comparison.html.")
    ] = None,
) -> None:
    """Rebuild a run's report, or compare several runs."""
    TerminalProgress().note(f"Wrote {api.report(run_directories, out=output_path)}")
