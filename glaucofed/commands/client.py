"""The `glaucofed client` commands, which a deployed site runs."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer
from typer import Argument, Option

from glaucofed.commands.options import DeviceOption, TensorBoardOption
from glaucofed.commands.signals import exit_on_interrupt
from glaucofed.terminal import TerminalProgress
from glaucofed_common.core.errors import GlaucofedError
from glaucofed_common.core.output_guards import check_outside_data
from glaucofed_common.settings.machine import Machine

if TYPE_CHECKING:
    from glaucofed_client.data.site import Site
    from glaucofed_client.runtime.approvals import Decision
    from glaucofed_client.runtime.state_directory import StateDirectory
    from glaucofed_common.deployment.kit import Kit

app = typer.Typer(no_args_is_help=True, help="Take part in a real federation, as a hospital.")

KitArgument = Annotated[Path, Argument(metavar="KIT", help="The file from the coordinator.")]
DataOption = Annotated[
    Path, Option("--data", metavar="SITE", help="This hospital's photographs and labels. It is only read.")
]
StateOption = Annotated[
    Path | None, Option("--state", metavar="DIR", help="The directory for the key, policy, crops, models and logs.")
]
RunIdArgument = Annotated[
    str | None, Argument(metavar="[ID]", help="The study's id. It may be omitted if only one study is pending.")
]

_CHECK_STATUSES = {True: "ok", False: "FAILED", None: "-"}


@app.command("enroll")
def enroll_site(kit_path: KitArgument, state_path: StateOption = None) -> None:
    """Create this hospital's key and policy file, and show the public key to send to the coordinator."""
    from glaucofed_common.deployment.keys import compute_fingerprint
    from glaucofed_common.deployment.kit import Kit

    kit, state_directory = Kit.read_file(kit_path), _get_state_directory(state_path)
    if state_directory.public_key_path.exists():
        print(f"{state_directory.path} has a key already, and keeps it. Another hospital needs its own --state.")
    key_fingerprint = compute_fingerprint(state_directory.create_missing_files().public_key())
    print(
        f"{kit.site}, in the federation at {kit.address}, whose authority is {kit.fingerprint}.\n"
        f"Send {state_directory.public_key_path} to the coordinator. Its fingerprint is {key_fingerprint}.\n"
        f"Confirm both fingerprints by telephone, and read {state_directory.policy_path}."
    )


@app.command("check")
def check_client(
    kit_path: KitArgument, data_directory: DataOption, state_path: StateOption = None, device: DeviceOption = "auto"
) -> None:
    """Test the data, device, policy, connection, certificate, clock and key."""
    from glaucofed_client.runtime.preflight import run_preflight_checks

    terminal = TerminalProgress()
    kit, site, state_directory = _load_configuration(kit_path, data_directory, state_path, device)
    failed_subjects = []
    for result in run_preflight_checks(kit, site, state_directory, terminal):
        terminal.note(f"{result.subject:12}{_CHECK_STATUSES[result.passed]:8}{result.message}")
        if result.passed is False:
            failed_subjects.append(result.subject)
    if failed_subjects:
        raise GlaucofedError(f"Failed checks: {', '.join(failed_subjects)}. The lines above state each cause and fix.")
    terminal.note("Ready for `glaucofed client start`.")


@app.command("start")
def start_client(
    kit_path: KitArgument,
    data_directory: DataOption,
    state_path: StateOption = None,
    device: DeviceOption = "auto",
    use_tensorboard: TensorBoardOption = False,
) -> None:
    """Connect to the coordinator, and take part in its studies until stopped."""
    with exit_on_interrupt("The client has stopped.", exit_code=0), TerminalProgress() as terminal:
        from glaucofed_client.runtime.node import Node
        from glaucofed_client.runtime.preflight import require_data_directory
        from glaucofed_server.reporting.shared_summary import render_shared_summary

        kit, site, state_directory = _load_configuration(kit_path, data_directory, state_path, device)
        require_data_directory(site)
        Node(kit, site, state_directory, terminal, render_shared_summary).serve_requests(
            use_tensorboard=use_tensorboard
        )


@app.command("approvals")
def list_approvals(state_path: StateOption = None) -> None:
    """List this hospital's decisions, and show what each pending study would train, send and spend."""
    from glaucofed_client.runtime.approval_text import format_approval, format_approval_status

    terminal, state_directory = TerminalProgress(), _get_state_directory(state_path)
    state_directory.check_exists()
    if not (approvals := state_directory.approvals.load_approvals()):
        terminal.note(f"No study has needed approval. See require_approval in {state_directory.policy_path}.")
    for approval in approvals:
        is_pending = approval.status == "pending"
        terminal.note(format_approval(approval, state_directory) if is_pending else format_approval_status(approval))


@app.command("approve")
def approve_study(run_id: RunIdArgument = None, state_path: StateOption = None) -> None:
    """Take part in a study, with exactly the settings that the client has shown."""
    _record_decision(run_id, state_path, "approved")


@app.command("decline")
def decline_study(run_id: RunIdArgument = None, state_path: StateOption = None) -> None:
    """Reject a pending study, or withdraw an approval."""
    _record_decision(run_id, state_path, "declined")


@app.command("purge")
def purge_patient_data(state_path: StateOption = None) -> None:
    """Delete the crops and `finetune` checkpoints, which are patient data. Keys, splits, models and logs stay."""
    byte_count = _get_state_directory(state_path).purge_patient_data()
    print(f"Deleted {byte_count / 1e6:.1f} MB of crops and checkpoints, and the pages that showed crops.")


def _record_decision(run_id: str | None, state_path: Path | None, decision: "Decision") -> None:
    from glaucofed_client.runtime.approval_text import format_approval

    state_directory = _get_state_directory(state_path)
    state_directory.check_exists()
    state_directory.load_policy()  # The text needs the policy, so an invalid one must fail before the decision.
    approval = state_directory.approvals.record_decision(run_id, decision)
    TerminalProgress().note(format_approval(approval, state_directory))


def _get_state_directory(state_path: Path | None) -> "StateDirectory":
    from glaucofed_client.runtime.state_directory import StateDirectory

    return StateDirectory(state_path or Machine().state)


def _load_configuration(
    kit_path: Path, data_directory: Path, state_path: Path | None, device: str
) -> tuple["Kit", "Site", "StateDirectory"]:
    from glaucofed_client.data.site import Site
    from glaucofed_common.deployment.kit import Kit

    kit, state_directory = Kit.read_file(kit_path), _get_state_directory(state_path)
    check_outside_data(state_directory.path, [data_directory], "--state")
    machine = Machine(device=device, cache=state_directory.path, state=state_directory.path)
    return kit, Site(kit.site, data_directory, machine), state_directory
