"""A site's SuperNode: one long-lived process that runs the installed ClientApp and listens on no port."""

import json
import os
import shlex
import time
from contextlib import closing, suppress
from dataclasses import dataclass, field
from datetime import UTC, datetime
from functools import partial
from pathlib import Path
from typing import Literal, NoReturn

import httpx
from flwr.app import Context, Message, RecordDict

from glaucofed_client.data.roles import SiteRole
from glaucofed_client.data.site import Site
from glaucofed_client.federation.app import SiteProvider, classify_error, create_client_app, create_error_reply
from glaucofed_client.federation.context import SiteContext
from glaucofed_client.privacy.policy import Policy
from glaucofed_client.runtime import connection
from glaucofed_client.runtime.approval_text import format_approval
from glaucofed_client.runtime.approvals import Approval, format_study_title
from glaucofed_client.runtime.state_directory import StateDirectory
from glaucofed_client.runtime.study_results import ReportRenderer, StudyResults
from glaucofed_common.core.enums import Protocol
from glaucofed_common.core.progress import Progress
from glaucofed_common.core.schema import ImmutableModel
from glaucofed_common.core.storage import open_private_log
from glaucofed_common.deployment.http import get_polling_interval
from glaucofed_common.deployment.kit import Kit
from glaucofed_common.flower.supernode import TRANSFER_ERRORS, FleetClient, compute_size_and_hash
from glaucofed_common.models.card import RunContext
from glaucofed_common.settings.study import Study
from glaucofed_common.training.monitoring import monitor_runs
from glaucofed_common.wire.delivery import StoreModel, StoreReport
from glaucofed_common.wire.replies import Done, Failure, RejectedError
from glaucofed_common.wire.requests import Describe, Request
from glaucofed_common.wire.serialization import deserialize_body, serialize_body

_RETRY_INTERVAL_SECONDS = 2
_DELIVERY_TYPES: dict[str, type[StoreModel | StoreReport]] = {
    request_type.message_type: request_type for request_type in (StoreModel, StoreReport)
}


class _JoinRecord(ImmutableModel):
    """The settings and data with which the site joined a run. Neither may change within the run."""

    format_version: Literal[1] = 1
    study: Study
    data: str  # the partition's fingerprint


@dataclass
class Node:
    """Polls the coordinator for requests, and replies to each.

    Args:
        kit: The coordinator's address and CA certificate, and the site's name.
        site: The site's data directory and machine settings.
        state_directory: The site's key, policy, logs and runs.
        progress: Receives status messages and progress updates.
        render_report: Renders a finished study's report. It belongs to the server package, so the caller supplies it.
    """

    kit: Kit
    site: Site
    state_directory: StateDirectory
    progress: Progress
    render_report: ReportRenderer
    _shown_run_ids: set[str] = field(default_factory=set, init=False)
    _cached_site: tuple[RunContext, SiteContext] | None = field(default=None, init=False)
    _last_status: str = field(default="", init=False)
    _node_context: Context = field(default_factory=lambda: Context(0, 0, {}, RecordDict(), {}), init=False)

    def serve_requests(self, *, use_tensorboard: bool = False) -> NoReturn:
        """Handle requests, and reconnect after any outage.

        Args:
            use_tensorboard: Whether each run's metrics are also written for TensorBoard.

        Raises:
            GlaucofedError: If the state directory is locked, the policy, the data or a proxy variable is invalid, the
                coordinator is untrusted, or it rejects the site.
        """
        private_key = self.state_directory.create_missing_files()
        list_runs = partial(self.state_directory.runs_directory.glob, "*/")
        with self.state_directory.acquire_lock(), monitor_runs(list_runs, use_tensorboard=use_tensorboard):
            # Validate the policy and the data, and fill the crop cache, before connecting.
            self.state_directory.load_policy()
            self.site.load_dataset(Study(), self.progress)
            while True:
                try:
                    with closing(connection.create_fleet_client(self.kit, private_key)) as fleet_client:
                        self._poll_requests(fleet_client)
                except httpx.HTTPStatusError as error:
                    connection.raise_if_rejected(error.response, self.kit)
                    clock_error = connection.describe_clock_skew(error.response)
                    self._report_status(clock_error or "Joining the coordinator again.")
                except (httpx.HTTPError, *TRANSFER_ERRORS) as error:
                    connection.raise_if_untrusted(error, self.kit)
                    self._report_status(f"{connection.describe_connection_error(error, self.kit)} Retrying.")
                except OSError as error:
                    self._report_status(
                        f"Nothing is sent while the audit log cannot be written: {error}. Free some disk space."
                    )
                time.sleep(_RETRY_INTERVAL_SECONDS)

    def handle_message(self, message: Message) -> Message:
        """Run the ClientApp, and return its reply or an error code.

        Args:
            message: A request from the coordinator.
        """
        provider = SiteProvider(
            self.kit.site,
            self.state_directory.path,
            self.progress,
            partial(self._get_site_context, message),
            self.state_directory.load_policy,
            self._check_approval,
        )
        # A delivery reads no patient data and sends none, so it bypasses the ClientApp, which loads the dataset.
        if request_type := _DELIVERY_TYPES.get(message.metadata.message_type):
            try:
                self._store_result(deserialize_body(request_type, message.content))
            except Exception as error:
                provider.log_error(error)
                return create_error_reply(message, classify_error(error, Failure.BAD_REQUEST))
            return Message(serialize_body(Done()), reply_to=message)
        try:
            return create_client_app(lambda _: provider)(message, self._node_context)
        except ValueError as error:
            provider.log_error(error)
            return create_error_reply(message, Failure.BAD_REQUEST)

    def _check_approval(self, request: Request, policy: Policy) -> None:
        """Apply the site's decision to a request. A pending study is shown once after each start of the client."""
        approvals, run_id = self.state_directory.approvals, request.context.run
        try:
            approvals.check_request(request, is_required=policy.require_approval)
        except RejectedError as error:
            if error.failure == Failure.AWAITING_APPROVAL and run_id not in self._shown_run_ids:
                text = format_approval(Approval.load_json(approvals.get_path(run_id)), self.state_directory)
                arguments = shlex.join([run_id, "--state", str(self.state_directory.path.resolve())])
                self._report_status(
                    f"{text}\nWaiting for one of:\n  glaucofed client approve {arguments}\n"
                    f"  glaucofed client decline {arguments}"
                )
                self._shown_run_ids.add(run_id)
            raise

    def _store_result(self, request: StoreModel | StoreReport) -> None:
        record_path = self.state_directory.runs_directory / request.context.run / "joined.json"
        if not record_path.exists():
            raise RejectedError(Failure.STATE_LOST, f"{record_path} is missing.")
        results = StudyResults(record_path.parent, _JoinRecord.load_json(record_path).study)
        if isinstance(request, StoreModel):
            results.store_model(request)
        else:
            results.store_report(request, self.render_report)
            self._report_status(f"{format_study_title(request.context)} has finished.\n{results.format_paths()}")

    def _poll_requests(self, fleet_client: FleetClient) -> NoReturn:
        node_id_path = self.state_directory.node_id_path
        previous_node_id = node_id_path.read_text() if node_id_path.exists() else ""
        node_id = fleet_client.activate_node(int(previous_node_id or 0))
        with suppress(OSError):
            node_id_path.write_text(str(node_id))
        self._report_status(f"Connected to {self.kit.address} as {self.kit.site}. Waiting for work.")
        idle_since = time.monotonic()
        while True:
            if not (message := fleet_client.receive_message()):
                time.sleep(get_polling_interval(time.monotonic() - idle_since))
                continue
            reply = self.handle_message(message)
            # The entry is written first, so that no reply is sent without one.
            self._write_audit_entry(reply)
            fleet_client.send_reply(reply)
            idle_since = time.monotonic()

    def _write_audit_entry(self, reply: Message) -> None:
        size, digest = compute_size_and_hash(reply)
        timestamp, message_type = datetime.now(UTC).isoformat(timespec="seconds"), reply.metadata.message_type
        entry = {"time": timestamp, "kind": message_type, "size": size, "sha256": digest}
        if reply.has_error():
            entry["error"] = reply.error.reason
        with open_private_log(self.state_directory.audit_log_path) as log_file:
            log_file.write(json.dumps(entry) + "\n")
            log_file.flush()
            os.fsync(log_file.fileno())
        # The server repeats its request until the site decides, and a line for each would hide the study's text.
        if reply.has_error() and reply.error.code == Failure.AWAITING_APPROVAL:
            return
        suffix = ", an error code" if reply.has_error() else ""
        self._report_status(f"{timestamp} sent {message_type}, {size:,} bytes{suffix}")

    def _get_site_context(self, message: Message, context: RunContext) -> SiteContext:
        if context.study.protocol == Protocol.TRANSFER and not context.evaluated_model:
            raise RejectedError(Failure.BAD_REQUEST, "The transfer protocol is only for simulations.")
        role = SiteRole.from_context(context, is_test_only=self.state_directory.load_policy().test_only)
        # The policy may change `smallest_group` within a run, so the comparisons below exclude it.
        context = RunContext(run=context.run, study=context.study.model_copy(update={"smallest_group": 1}))
        record_path = self.state_directory.runs_directory / context.run / "joined.json"
        if not record_path.exists():
            self._cached_site = None
            is_describe_request = message.metadata.message_type == Describe.message_type
            if not is_describe_request or deserialize_body(Describe, message.content).has_joined:
                raise RejectedError(Failure.STATE_LOST, f"{record_path} is missing.")
        if not self._cached_site or self._cached_site[0] != context or self._cached_site[1].role != role:
            self._cached_site = None  # releases the previous run's data before the next is loaded
            self._cached_site = context, self._join_run(context.study, role, record_path)
        return self._cached_site[1]

    def _join_run(self, study: Study, role: SiteRole, record_path: Path) -> SiteContext:
        """Load the site's data. Write the join record of a new run, or compare with the record of a resumed one."""
        run_directory = record_path.parent
        stored_record = _JoinRecord.load_json(record_path) if record_path.exists() else None
        site_context = SiteContext.from_dataset(
            self.site.load_dataset(study, self.progress),
            study,
            run_directory,
            self.progress,
            expected_fingerprint=stored_record.data if stored_record else None,
            role=role,
        )
        record = _JoinRecord(study=study, data=site_context.partition.compute_fingerprint())
        if not stored_record:
            record.save_json(record_path)
            self._report_status(f"Joined a study. This hospital's models and results will be in {run_directory}")
        elif stored_record.study != record.study:
            raise RejectedError(
                Failure.BAD_REQUEST, f"The study's settings changed within a run: they differ from {record_path}."
            )
        elif stored_record.data != record.data:
            raise RejectedError(
                Failure.DATA_CHANGED,
                f"The data, their split or test_only differ from those in {record_path}. Restore "
                f"{self.site.data_directory} and {self.state_directory.path}, or ask for a new study.",
            )
        return site_context

    def _report_status(self, status: str) -> None:
        """Skip a repeated status, and ignore a failure to write it."""
        if status != self._last_status:
            self._last_status = status
            with suppress(OSError):
                self.progress.note(status)
