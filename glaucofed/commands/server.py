"""The `glaucofed server` commands. Each imports the server package when it runs, to keep `--help` fast."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer
from typer import Argument, Option

from glaucofed.api.studies import load_settings
from glaucofed.commands.options import (
    BackboneOption,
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

if TYPE_CHECKING:
    from glaucofed_server.runtime.coordinator_directory import CoordinatorDirectory

app = typer.Typer(no_args_is_help=True, help="Coordinate a real federation.")

DirectoryArgument = Annotated[Path, Argument(metavar="DIR", help="The coordinator's directory.")]
SiteNameArgument = Annotated[str, Argument(help="The hospital's name, as the report will show it.")]
DeadlineOption = Annotated[
    float, Option("--deadline", min=1, metavar="SECONDS", help="How long a round waits for a reply.")
]
GraceOption = Annotated[
    float, Option("--grace", min=0, metavar="SECONDS", help="How long it waits for a hospital that is offline.")
]


def _open_directory(directory: Path) -> "CoordinatorDirectory":
    from glaucofed_server.runtime.coordinator_directory import CoordinatorDirectory

    return CoordinatorDirectory(directory)


@app.command("init")
def initialize_federation(
    directory: DirectoryArgument,
    host: Annotated[str, Option(metavar="NAME", help="The name or address at which hospitals reach this machine.")],
    port: Annotated[int, Option(help="The one port that they connect to.")] = 8443,
) -> None:
    """Create the certificate authority and the server's certificate."""
    coordinator_directory = _open_directory(directory)
    coordinator_directory.initialize_federation(host, port)
    print(
        f"Made {directory}. {coordinator_directory.describe_expiry()}\n"
        f"Next: glaucofed server add-site {directory} NAME --out KIT"
    )


@app.command("add-site")
def add_site(
    directory: DirectoryArgument,
    name: SiteNameArgument,
    kit_path: Annotated[Path, Option("--out", metavar="KIT", help="The file to write.")],
) -> None:
    """Write a hospital's kit, which holds no secret."""
    kit = _open_directory(directory).add_site(name, kit_path)
    print(
        f"Wrote {kit_path}, for the authority {kit.fingerprint}.\nSend it to {name}, which runs "
        "`glaucofed client enroll` and sends back site.pub for `glaucofed server register`."
    )


@app.command("register")
def register_key(
    directory: DirectoryArgument,
    name: SiteNameArgument,
    key_path: Annotated[Path, Argument(metavar="KEY", help="The hospital's site.pub.")],
) -> None:
    """Admit a hospital by its public key."""
    fingerprint = _open_directory(directory).register_key(name, key_path)
    print(f"Registered the key {fingerprint} for {name}. Confirm that by telephone.")


@app.command("remove-site")
def remove_site(directory: DirectoryArgument, name: SiteNameArgument) -> None:
    """Revoke a hospital's key immediately. A running study continues without it."""
    _open_directory(directory).remove_site(name)
    print(f"Removed {name}.")


@app.command("renew")
def renew_certificate(
    directory: DirectoryArgument,
    host: Annotated[str | None, Option(metavar="NAME", help="A new name or address.")] = None,
    port: Annotated[int | None, Option(help="A new port.")] = None,
) -> None:
    """Issue a new server certificate. Kits stay valid unless the host or port changes."""
    coordinator_directory = _open_directory(directory)
    coordinator_directory.renew_certificate(host, port)
    kit_hint = " Send each hospital a new kit from add-site; its key stays registered." if host or port else ""
    print(f"{coordinator_directory.describe_expiry()} Restart `glaucofed server start` to use it.{kit_hint}")


@app.command("start")
def start_server(
    directory: DirectoryArgument,
    listen_address: Annotated[
        str | None, Option("--listen", metavar="ADDRESS", help="Listen on this address only.")
    ] = None,
) -> None:
    """Serve the hospitals until stopped."""
    with exit_on_interrupt("The server has stopped.", exit_code=0):
        from glaucofed_server.runtime.server import run_server

        run_server(_open_directory(directory), listen_address, TerminalProgress())


@app.command("run")
def run_study(
    directory: DirectoryArgument,
    output_directory: RunDirectoryOption,
    study: StudyOption = None,
    preset: PresetOption = None,
    backbone: BackboneOption = None,
    protocol: ProtocolOption = None,
    fold_count: FoldsOption = None,
    rounds: RoundsOption = None,
    seeds: SeedsOption = None,
    name: NameOption = None,
    site_names: HospitalsOption = None,
    weights: WeightsOption = None,
    initial_model_path: InitialModelOption = None,
    reply_timeout: DeadlineOption = 1800,
    grace_seconds: GraceOption = 120,
    use_tensorboard: TensorBoardOption = False,
) -> None:
    """Run a study across the registered hospitals. Running the same command again resumes it."""
    with exit_on_interrupt(RESUME_HINT, exit_code=130), TerminalProgress() as progress:
        from glaucofed_common.models.starting_point import StartingPoint
        from glaucofed_server.runtime.deployed_run import Federation
        from glaucofed_server.runtime.deployed_study import DeployedStudy

        federation = Federation(_open_directory(directory), reply_timeout, grace_seconds, progress, use_tensorboard)
        deployed_study = DeployedStudy(federation, StartingPoint.from_paths(weights, initial_model_path))
        overrides = {
            "preset": preset,
            "backbone": backbone,
            "name": name,
            "hospitals": site_names or None,
            "federation": {"rounds": rounds},
            **convert_protocol_options(protocol, fold_count, seeds),
        }
        progress.show_outcome(deployed_study.run_studies(output_directory, load_settings(study, overrides)))


@app.command("evaluate")
def evaluate_model(
    directory: DirectoryArgument,
    model_path: Annotated[Path, Argument(metavar="MODEL", help="The model file to test.")],
    output_directory: RunDirectoryOption,
    name: NameOption = None,
    site_names: HospitalsOption = None,
    min_group_size: Annotated[
        int | None,
        Option(
            "--smallest-group",
            metavar="N",
            help="The fewest patients in a statistic; 10 by default. A policy can raise it.",
        ),
    ] = None,
    reply_timeout: DeadlineOption = 1800,
    grace_seconds: GraceOption = 120,
) -> None:
    """Test a model at the connected hospitals, on the patients that it has not seen. Nothing is trained."""
    with exit_on_interrupt(RESUME_HINT, exit_code=130), TerminalProgress() as progress:
        from glaucofed_server.runtime.deployed_evaluation import run_evaluation
        from glaucofed_server.runtime.deployed_run import Federation

        federation = Federation(_open_directory(directory), reply_timeout, grace_seconds, progress)
        settings = {"name": name, "hospitals": site_names or None, "smallest_group": min_group_size}
        progress.show_outcome(run_evaluation(federation, model_path, output_directory, settings))


@app.command("status")
def show_status(directory: DirectoryArgument) -> None:
    """Show which hospitals are connected, the round, and why any is missing. It fails if the server is down."""
    from glaucofed_server.runtime.status import generate_status_lines

    for line in generate_status_lines(_open_directory(directory)):
        print(line, flush=True)
