"""A Flower `Grid` over the deployed SuperLink that survives restarts of the sites and of the SuperLink."""

import hashlib
import time
from collections.abc import Collection, Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import override

import httpx
from flwr.app import Error, Message

from glaucofed_common.deployment.http import get_polling_interval
from glaucofed_common.flower.messages import BaseGrid, assign_message_id, set_source_node
from glaucofed_common.flower.superlink_run import SuperLinkRun
from glaucofed_common.flower.supernode import TRANSFER_ERRORS
from glaucofed_common.wire.replies import Failure
from glaucofed_server.federation.membership import Membership
from glaucofed_server.runtime.control import (
    Connection,
    ControlEndpoint,
    ServerDownError,
    SiteStatus,
    fetch_site_statuses,
)
from glaucofed_server.runtime.coordinator_directory import CoordinatorDirectory
from glaucofed_server.runtime.status import StudyProgress

_DEFAULT_TIMEOUT_SECONDS = 90 * 86400
_RETRY_INTERVAL_SECONDS = 15
_SLOW_REPLY_SECONDS = 30
_UNSUPPORTED_MESSAGE = "Use send_and_receive, which sends a message again if a restart has lost it."


class RegisteredMembership(Membership):
    """The selected sites that are currently in the site registry.

    The SuperLink assigns new node ids at each start, so the grid's node ids are hashes of the site names instead.

    Args:
        coordinator_directory: The source of the site registry.
        progress: Receives the reason for each wait.
        reply_timeout: The seconds to wait for a reply that a round can do without.
        selected_names: The value of `Study.hospitals`.
    """

    can_start_with_quorum = True
    recovery_hint = (
        "Finished work is saved, and the same command continues once that is fixed. `server remove-site` removes a "
        "hospital permanently."
    )

    def __init__(
        self,
        coordinator_directory: CoordinatorDirectory,
        progress: StudyProgress,
        reply_timeout: float,
        selected_names: Collection[str] | None = None,
    ) -> None:
        self._coordinator_directory, self._progress, self.reply_timeout = coordinator_directory, progress, reply_timeout
        self._selected_names = selected_names

    @override
    def get_node_ids(self) -> Mapping[str, int]:
        names = self._coordinator_directory.load_registry().select_site_names(self._selected_names)
        return {name: int.from_bytes(hashlib.sha256(name.encode()).digest()[:7]) for name in names}

    @override
    def wait_for_sites(self, requirement: str, reasons: Mapping[str, str]) -> bool:
        """Block until an offline site connects or the registry changes, and return True.

        If any site in `reasons` failed while online, the wait also ends after `_RETRY_INTERVAL_SECONDS`.
        """
        self._progress.report_pending_sites(
            {name: f"it gave {reason}" for name, reason in reasons.items()}, requirement
        )
        offline_sites = {name for name, reason in reasons.items() if reason == Failure.OFFLINE.description}
        site_names, start_time = self.get_node_ids().keys(), time.monotonic()
        while len(offline_sites) == len(reasons) or time.monotonic() - start_time < _RETRY_INTERVAL_SECONDS:
            time.sleep(1)
            try:
                _, statuses = fetch_site_statuses(self._coordinator_directory.path)
            except ServerDownError:
                continue
            if self.get_node_ids().keys() != site_names:
                break
            if any(name not in statuses or statuses[name].connection for name in offline_sites):
                break
        return True


@dataclass(frozen=True)
class _Delivery:
    """The connection that a request was pushed to, and the request's id on the SuperLink."""

    connection: Connection
    message_id: str


@dataclass
class _PendingRequest:
    message: Message
    delivery: _Delivery | None = None


class SuperLinkGrid(BaseGrid):
    """Returns exactly one reply for each message. If the site sent none, it is an error with a `Failure` code.

    Args:
        coordinator_directory: Locates the running server.
        membership: Maps the grid's node ids to site names.
        progress: Receives the reason for each wait.
        grace_seconds: How long a site may be offline before its pending request fails.
    """

    def __init__(
        self,
        coordinator_directory: CoordinatorDirectory,
        membership: RegisteredMembership,
        progress: StudyProgress,
        grace_seconds: float,
    ) -> None:
        super().__init__()
        self._directory, self._membership = coordinator_directory.path, membership
        self._progress, self._grace_seconds = progress, grace_seconds
        self._superlink_run: SuperLinkRun | None = None
        self._endpoint: ControlEndpoint | None = None
        self._connect_time = 0.0

    @override
    def get_node_ids(self) -> list[int]:
        return list(self._membership.get_node_ids().values())

    @override
    def push_messages(self, messages: Iterable[Message]) -> Iterable[str]:
        raise NotImplementedError(_UNSUPPORTED_MESSAGE)

    @override
    def pull_messages(
        self, reply_to_message_ids: Iterable[str] | None = None, *, message_ids: Iterable[str] | None = None
    ) -> Iterable[Message]:
        raise NotImplementedError(_UNSUPPORTED_MESSAGE)

    @override
    def send_and_receive(self, messages: Iterable[Message], *, timeout: float | None = None) -> Iterator[Message]:
        """Send messages and yield the replies as they arrive. While the server is down, wait for it indefinitely.

        Args:
            messages: At most one message for each site.
            timeout: The seconds after which a pending request fails. The timer restarts when the server does.
        """
        site_names = {node_id: name for name, node_id in self._membership.get_node_ids().items()}
        # A message to a removed site gets a key that is no site's name, so it fails as offline.
        pending = {
            site_names.get(message.metadata.dst_node_id, str(id(message))): _PendingRequest(message)
            for message in messages
        }
        start_time = last_reply_time = time.monotonic()
        while pending:
            try:
                superlink_run, statuses = self._ensure_connected()
                elapsed_seconds = time.monotonic() - max(start_time, self._connect_time)
                remaining_seconds = (timeout or _DEFAULT_TIMEOUT_SECONDS) - elapsed_seconds
                replies = self._poll_sites(superlink_run, statuses, pending, remaining_seconds)
            except (ServerDownError, httpx.HTTPError, *TRANSFER_ERRORS):
                self.close()
                for request in pending.values():
                    request.delivery = None
                self._progress.report_wait(str(ServerDownError(self._directory)))
                time.sleep(1)
                continue
            for name, reply in replies.items():
                yield set_source_node(reply, pending.pop(name).message.metadata.dst_node_id)
                last_reply_time = time.monotonic()
            idle_seconds = time.monotonic() - last_reply_time
            self._report_pending_sites({name: statuses[name] for name in pending}, idle_seconds)
            if pending:
                time.sleep(get_polling_interval(idle_seconds))

    def close(self) -> None:
        """Stop the run on the SuperLink. The next message starts a new one."""
        if self._superlink_run:
            self._superlink_run.stop_run()
        self._superlink_run = None

    def _ensure_connected(self) -> tuple[SuperLinkRun, Mapping[str, SiteStatus]]:
        endpoint, statuses = fetch_site_statuses(self._directory)
        if not self._superlink_run:
            self._superlink_run = SuperLinkRun(endpoint.url, endpoint.create_client)
            self._endpoint, self._connect_time = endpoint, time.monotonic()
        elif endpoint != self._endpoint:
            # The server restarted between two polls, and has lost the run and its messages.
            raise ServerDownError(self._directory)
        return self._superlink_run, statuses

    def _poll_sites(
        self,
        superlink_run: SuperLinkRun,
        statuses: Mapping[str, SiteStatus],
        pending: Mapping[str, _PendingRequest],
        remaining_seconds: float,
    ) -> dict[str, Message]:
        """Return the new replies and failures by site name, and push each request that its site has not received."""
        replies = _collect_replies(superlink_run, statuses, pending)
        connections = {}
        for name in pending.keys() - replies.keys():
            request, status = pending[name], statuses.get(name)
            if not status or not (status.connection or self._is_within_grace_period(status)):
                replies[name] = _create_failure_reply(request.message, Failure.OFFLINE)
            elif remaining_seconds <= 0:
                failure = Failure.LATE if status.connection else Failure.OFFLINE
                replies[name] = _create_failure_reply(request.message, failure)
            elif status.connection and (not request.delivery or request.delivery.connection != status.connection):
                connections[name] = status.connection
        if connections:
            _push_requests(superlink_run, connections, pending, remaining_seconds)
        return replies

    def _is_within_grace_period(self, status: SiteStatus) -> bool:
        """For a site that the server has never seen, the period starts when the grid connects to the server."""
        offline_seconds = status.seconds_since_last_seen if status.last_seen else time.monotonic() - self._connect_time
        return offline_seconds < self._grace_seconds

    def _report_pending_sites(self, statuses: Mapping[str, SiteStatus], idle_seconds: float) -> None:
        self._progress.report_pending_sites(
            {
                name: "connected, no reply yet" if status.connection else str(status)
                for name, status in statuses.items()
                if idle_seconds > _SLOW_REPLY_SECONDS or not status.connection
            }
        )


def _collect_replies(
    superlink_run: SuperLinkRun, statuses: Mapping[str, SiteStatus], pending: Mapping[str, _PendingRequest]
) -> dict[str, Message]:
    site_names = {request.delivery.message_id: name for name, request in pending.items() if request.delivery}
    replies = {}
    for message_id, reply in superlink_run.receiver.poll_replies(site_names).items():
        if (name := site_names[message_id]) in statuses:
            # `reply` is None if its upload expired, and an error without a `Failure` code comes from Flower and not
            # from the site. In both cases the request stays pending, and is pushed again.
            if reply and (reply.has_content() or reply.error.code in list(Failure)):
                replies[name] = reply
            pending[name].delivery = None
    return replies


def _push_requests(
    superlink_run: SuperLinkRun,
    connections: Mapping[str, Connection],
    pending: Mapping[str, _PendingRequest],
    ttl_seconds: float,
) -> None:
    messages = [
        Message(pending[name].message.content, node_id, pending[name].message.metadata.message_type, ttl=ttl_seconds)
        for name, (node_id, _) in connections.items()
    ]
    for name, message_id in zip(connections, superlink_run.grid.push_messages(messages), strict=True):
        pending[name].delivery = _Delivery(connections[name], message_id) if message_id else None


def _create_failure_reply(request: Message, failure: Failure) -> Message:
    assign_message_id(request)
    return Message(Error(failure.value, failure.name), reply_to=request)
