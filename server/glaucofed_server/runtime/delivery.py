"""Delivery of a finished study's core model and summary to the sites that took part in it."""

from collections.abc import Iterator, Sequence
from contextlib import closing
from typing import Literal

from glaucofed_common.core.enums import Arm
from glaucofed_common.core.errors import GlaucofedError, format_list
from glaucofed_common.core.progress import Progress
from glaucofed_common.core.schema import ImmutableModel
from glaucofed_common.models.model_file import read_weights
from glaucofed_common.settings.trials import Trial
from glaucofed_common.wire.delivery import StoreModel, StoreReport
from glaucofed_common.wire.replies import Done
from glaucofed_common.wire.requests import Request
from glaucofed_server.federation.site_pool import Rejection, SitePool
from glaucofed_server.reporting.shared_summary import serialize_shared_summary
from glaucofed_server.runs.costs import CostTracker
from glaucofed_server.runs.run_directory import RunDirectory
from glaucofed_server.runs.summary import Summary
from glaucofed_server.runtime.control import fetch_site_statuses
from glaucofed_server.runtime.coordinator_directory import CoordinatorDirectory
from glaucofed_server.runtime.grid import RegisteredMembership, SuperLinkGrid
from glaucofed_server.runtime.status import StudyProgress, acquire_study_lock

_RETRY_HINT = "The same command sends them again."


class _DeliveryRecord(ImmutableModel):
    """`delivered.json`: the sites that have stored the results."""

    format_version: Literal[1] = 1
    hospitals: tuple[str, ...] = ()


def deliver_results(
    coordinator_directory: CoordinatorDirectory,
    run_directory: RunDirectory,
    progress: Progress,
    reply_timeout: float,
    grace_seconds: float,
) -> None:
    """Send the results to each registered site of the study that lacks them. A failure is only reported.

    Args:
        coordinator_directory: The federation. The caller must not hold its study lock.
        run_directory: A finished study.
        progress: Receives the names of the sites that did or did not store the results.
        reply_timeout: The seconds to wait for each reply.
        grace_seconds: The seconds to wait for a site that is offline.
    """
    summary, record_path = Summary.load_json(run_directory.summary_path), run_directory.path / "delivered.json"
    delivered_names = _DeliveryRecord.load_json(record_path).hospitals if record_path.exists() else ()
    registered_names = coordinator_directory.load_registry().registered_keys
    names = [name for name in summary.findings if name in registered_names and name not in delivered_names]
    if not names:
        return
    try:
        requests = list(_generate_requests(summary, run_directory))
        fetch_site_statuses(coordinator_directory.path)  # Raises if the server is down.
        with acquire_study_lock(coordinator_directory.path):
            study_progress = StudyProgress(coordinator_directory, run_directory.path, progress)
            study_progress.stage("Sending the results to the hospitals.")
            membership = RegisteredMembership(coordinator_directory, study_progress, reply_timeout, names)
            with closing(SuperLinkGrid(coordinator_directory, membership, study_progress, grace_seconds)) as grid:
                cost_tracker = CostTracker(run_directory.costs_path)
                descriptions_path = run_directory.get_descriptions_path(Trial())
                sites = SitePool(grid, membership, cost_tracker, summary.context, descriptions_path)
                rejections = _send_in_order(sites, names, requests)
            if stored_names := [name for name in names if name not in rejections]:
                _DeliveryRecord(hospitals=(*delivered_names, *stored_names)).save_json(record_path, private=False)
                progress.note(f"The results are stored at {', '.join(stored_names)}.")
            lines = [f"{name}: it gave {rejection.reason}" for name, rejection in sorted(rejections.items())]
            failure = f"These hospitals lack the results:{format_list(lines)}\n{_RETRY_HINT}" if lines else ""
            study_progress.record_result(f"finished. {failure}".strip())
    except GlaucofedError as error:
        failure = f"The results were not sent to {', '.join(names)}. {error} {_RETRY_HINT}"
    if failure:
        progress.note(failure)


def _generate_requests(summary: Summary, run_directory: RunDirectory) -> Iterator[Request]:
    """Yield the study's final core model, or without one each trial's, and then the summary."""
    has_final_model = run_directory.get_model_path(Trial(), Arm.FEDERATED).exists()
    for trial in [Trial()] if has_final_model else [record.trial for record in summary.records]:
        if (path := run_directory.get_model_path(trial, Arm.FEDERATED)).exists():
            weights, card = read_weights(path)
            # A model that the study only evaluated is not one of its results.
            if card.provenance.run == summary.context.run:
                yield StoreModel(context=summary.context.with_trial(trial), array=weights, card=card)
    yield StoreReport(context=summary.context, summary_json=serialize_shared_summary(summary))


def _send_in_order(sites: SitePool, names: Sequence[str], requests: Sequence[Request]) -> dict[str, Rejection]:
    """Send each site the requests up to its first failure, and return the failures by site name."""
    rejections: dict[str, Rejection] = {}
    for request in requests:
        replies = sites.send_requests({name: request for name in names if name not in rejections}, Done)
        rejections |= {name: reply for name, reply in replies if isinstance(reply, Rejection)}
    return rejections
