"""A site's decisions on the studies that it is asked to join."""

from dataclasses import dataclass
from datetime import UTC, datetime
from pathlib import Path
from typing import Literal

from glaucofed_client.federation.handlers import HANDLERS
from glaucofed_common.core.errors import GlaucofedError, format_list
from glaucofed_common.core.schema import ImmutableModel
from glaucofed_common.models.card import RunContext
from glaucofed_common.settings.trials import Trial
from glaucofed_common.wire.replies import Failure, RejectedError
from glaucofed_common.wire.requests import Describe, Request

Decision = Literal["approved", "declined"]


class Approval(ImmutableModel):
    """The settings in a run's first request, which never change, and the site's decision on them."""

    format_version: Literal[1] = 1
    context: RunContext
    trials: tuple[Trial, ...]
    """Empty if the first recorded request was not `Describe`, as when approval became required during the run."""
    status: Literal["pending"] | Decision = "pending"
    time: datetime
    """When `status` was set."""


@dataclass(frozen=True)
class ApprovalStore:
    """Holds one `Approval` for each run in `directory`. The client creates it, and another process changes it."""

    directory: Path

    def get_path(self, run_id: str) -> Path:
        """Return the path of a run's record, which may not exist.

        Args:
            run_id: A validated `RunContext.run`.
        """
        return self.directory / f"{run_id}.json"

    def load_approvals(self) -> list[Approval]:
        """Return all records, the oldest first."""
        return sorted(map(Approval.load_json, self.directory.glob("*.json")), key=lambda approval: approval.time)

    def check_request(self, request: Request, *, is_required: bool) -> None:
        """Check that a request belongs to an approved study. A new study is recorded as pending.

        Args:
            request: A request that the policy has admitted, as it was received.
            is_required: The policy's `require_approval`. A decision that was made applies in either case.

        Raises:
            RejectedError: If the study is pending or declined, or the request departs from the recorded settings.
        """
        # The server sets these two fields as the run proceeds.
        context = request.context.model_copy(update={"trial": Trial(), "synthetic": False})
        path = self.get_path(context.run)
        if not path.exists():
            if not is_required:
                return
            trials = request.trials if isinstance(request, Describe) else ()
            Approval(context=context, trials=trials, time=datetime.now(UTC)).save_json(path)
        approval = Approval.load_json(path)
        if approval.status == "declined":
            raise RejectedError(Failure.STUDY_DECLINED, f"`glaucofed client approve {context.run}` reverses that.")
        if violation := _find_violation(approval, context, request):
            raise RejectedError(Failure.BAD_REQUEST, f"The request does not match {path}: {violation}.")
        if approval.status == "pending" and is_required:
            raise RejectedError(Failure.AWAITING_APPROVAL)

    def record_decision(self, run_id: str | None, decision: Decision) -> Approval:
        """Store a decision, which replaces any earlier one, and return the record.

        Args:
            run_id: The run's id. None selects the only pending study.
            decision: The new status.

        Raises:
            GlaucofedError: If `run_id` has no record, or it is None and the number of pending studies is not 1.
        """
        approvals = self.load_approvals()
        if run_id is None:
            matches = [approval for approval in approvals if approval.status == "pending"]
        else:
            matches = [approval for approval in approvals if approval.context.run == run_id]
        if len(matches) > 1:
            lines = (format_study_title(approval.context) for approval in matches)
            raise GlaucofedError(f"{len(matches)} studies are pending. Give the id of one:{format_list(lines)}")
        if not matches:
            description = "pending study" if run_id is None else f"study with the id {run_id!r}"
            raise GlaucofedError(
                f"There is no {description} in {self.directory}. `glaucofed client approvals` lists the studies. "
                "Check that --state is the directory that the client runs with."
            )
        approval = matches[0].model_copy(update={"status": decision, "time": datetime.now(UTC)})
        approval.save_json(self.get_path(approval.context.run))
        return approval


def _find_violation(approval: Approval, context: RunContext, request: Request) -> str | None:
    federation = approval.context.study.federation
    if context != approval.context:
        return "its settings differ"
    if approval.trials and request.context.trial not in (Trial(), *approval.trials):
        return f"the study has no trial {request.context.trial.name!a}"
    if (round_number := getattr(request, "round", None) or 0) > federation.rounds:
        return f"round is {round_number}, and federation.rounds is {federation.rounds}"
    if federation.secure_aggregation and HANDLERS[type(request)].sends_unmasked_weights:
        return "it asks for an unmasked update, and federation.secure_aggregation is true"
    return None


def format_study_title(context: RunContext) -> str:
    """Return the run's id, followed by the study's name if it has one.

    Args:
        context: The run.
    """
    return f"Study {context.run}" + (f', "{context.study.name}"' if context.study.name else "")
