"""Typed requests to the sites, and their replies, over a Flower Grid."""

from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Literal, Self

from flwr.app import Message, RecordDict
from flwr.serverapp import Grid

from glaucofed_common.core.errors import GlaucofedError, format_list
from glaucofed_common.core.schema import ImmutableModel
from glaucofed_common.models.card import RunContext
from glaucofed_common.settings.trials import Trial
from glaucofed_common.wire.replies import Description, Failure
from glaucofed_common.wire.requests import Describe, Request
from glaucofed_common.wire.serialization import VersionMismatchError, deserialize_body, serialize_body
from glaucofed_server.federation.membership import Membership
from glaucofed_server.runs.costs import CostTracker


@dataclass(frozen=True)
class Rejection:
    """The result of a request without a valid reply: the site rejected the request, or the server the reply."""

    reason: str
    """Completes the phrase "the site gave"."""
    failure: Failure | None = None

    @classmethod
    def from_failure(cls, failure: Failure) -> Self:
        """Return the rejection for an error code.

        Args:
            failure: The code from the site or from the Grid.
        """
        return cls(failure.description, failure)

    @property
    def is_transient(self) -> bool:
        return bool(self.failure and self.failure.is_transient)


MALFORMED_REPLY = Rejection("a malformed reply")


class _StoredDescriptions(ImmutableModel):
    format_version: Literal[1] = 1
    hospitals: Mapping[str, Description]


@dataclass(frozen=True)
class SitePool:
    """The sites of one trial. The pools from `select_sites` share their descriptions with this pool."""

    grid: Grid
    membership: Membership
    cost_tracker: CostTracker
    context: RunContext
    descriptions_path: Path
    """Stores `cached_descriptions`, so that a resumed study still waits for every site that has joined."""
    cached_descriptions: dict[str, Description] = field(default_factory=dict)
    """The description of every site that has joined, including sites that were removed later."""
    refreshed_names: set[str] = field(default_factory=set)
    """The sites that have sent their description since the study was started or resumed."""
    selected_names: Collection[str] | None = None
    """None selects all members."""
    includes_test_only: bool = True
    """If false, the pool loses a site as soon as that site describes itself as test-only."""
    trials: tuple[Trial, ...] = (Trial(),)
    """All trials of the run, in order. A site that is in a later trial has joined the first."""

    def __post_init__(self) -> None:
        if not self.cached_descriptions and self.descriptions_path.exists():
            self.cached_descriptions.update(_StoredDescriptions.load_json(self.descriptions_path).hospitals)

    @property
    def site_names(self) -> list[str]:
        """The selected sites that are currently members, sorted."""
        names = set(self.membership.get_node_ids())
        if not self.includes_test_only:
            names -= {name for name, description in self.cached_descriptions.items() if description.test_only}
        return sorted(name for name in names if self.selected_names is None or name in self.selected_names)

    @property
    def descriptions(self) -> dict[str, Description]:
        """The descriptions of those of `site_names` that have joined."""
        return {name: self.cached_descriptions[name] for name in self.site_names if name in self.cached_descriptions}

    def select_sites(self, site_names: Collection[str]) -> Self:
        """Return a pool that addresses only the given members.

        Args:
            site_names: Replaces any earlier selection.
        """
        return replace(self, selected_names=site_names)

    def exclude_test_only_sites(self) -> Self:
        """Return a pool that addresses only the selected sites that train."""
        return replace(self, includes_test_only=False)

    def inherit_synthetic_flag(self) -> Self:
        """Return a pool whose context is marked as synthetic if any site's data are, or those of its prior model."""
        prior_model = self.context.prior_model
        is_synthetic = self.context.synthetic or bool(prior_model and prior_model.provenance.synthetic)
        is_synthetic |= any(description.synthetic for description in self.cached_descriptions.values())
        return replace(self, context=self.context.model_copy(update={"synthetic": is_synthetic}))

    def fetch_decisions(self) -> dict[str, Rejection]:
        """Repeat `fetch_descriptions` until no site awaits its user's approval, and return the failures by name.

        Raises:
            GlaucofedError: If a site awaits approval, and the membership does not wait.
        """
        while True:
            rejections = self.fetch_descriptions()
            undecided = {name: item for name, item in rejections.items() if item.failure == Failure.AWAITING_APPROVAL}
            if not undecided:
                return rejections
            self.wait_for_retry("The study needs each hospital's decision to begin", undecided, len(undecided))

    def fetch_descriptions(self) -> dict[str, Rejection]:
        """Request the description of each site that is not in `refreshed_names`, and return the failures by name."""
        is_later_trial = self.context.trial in self.trials[1:]
        requests = {
            name: Describe(
                context=self.context, has_joined=is_later_trial or name in self.cached_descriptions, trials=self.trials
            )
            for name in self.site_names
            if name not in self.refreshed_names
        }
        rejections = {}
        for name, reply in self.send_requests(requests, Description):
            if isinstance(reply, Rejection):
                rejections[name] = reply
            else:
                self.refreshed_names.add(name)
                self.cached_descriptions[name] = reply.model_copy(update={"name": name})
                _StoredDescriptions(hospitals=self.cached_descriptions).save_json(self.descriptions_path, private=False)
        return rejections

    def send_requests[Reply: ImmutableModel](
        self, requests: Mapping[str, Request], reply_type: type[Reply], *, use_timeout: bool = True
    ) -> Iterator[tuple[str, Reply | Rejection]]:
        """Yield each site's name and result in order of arrival, so that the caller need not hold all replies.

        Args:
            requests: The request for each site, by name. Requests with weights must all have the same weights.
            reply_type: The expected class of the replies.
            use_timeout: Whether `membership.reply_timeout` applies.
        """
        node_ids, array_record, contents = self.membership.get_node_ids(), None, {}
        for name, request in requests.items():
            if name in node_ids:
                contents[name] = serialize_body(request, array_record)
                array_record = contents[name].array_records.get("arrays")
            else:
                yield name, Rejection.from_failure(Failure.OFFLINE)
        pending_names = {node_ids[name]: name for name in contents}
        messages = [Message(content, node_ids[name], requests[name].message_type) for name, content in contents.items()]
        timeout = self.membership.reply_timeout if use_timeout else None
        for reply in self.grid.send_and_receive(messages, timeout=timeout):
            name = pending_names.pop(reply.metadata.src_node_id)
            if reply.has_content():
                self.cost_tracker.record_transfer(_count_bytes(contents[name]), _count_bytes(reply.content))
            yield name, _parse_reply(reply, reply_type)

    def broadcast_request[Reply: ImmutableModel](self, request: Request, reply_type: type[Reply]) -> dict[str, Reply]:
        """Return the reply of every member that has joined, sorted by name. Transient failures are retried.

        Args:
            request: Sent to each site, without a timeout.
            reply_type: The expected class of the replies.

        Raises:
            GlaucofedError: If a member fails permanently, or all members have been removed.
        """
        replies: dict[str, Reply] = {}
        while requests := {name: request for name in self.descriptions if name not in replies}:
            rejections = {}
            for name, reply in self.send_requests(requests, reply_type, use_timeout=False):
                if isinstance(reply, Rejection):
                    rejections[name] = reply
                else:
                    replies[name] = reply
            # A site that was removed in the meantime is no longer required.
            if rejections := {name: rejection for name, rejection in rejections.items() if name in self.site_names}:
                requirement = f"The study needs every hospital for {request.message_type}"
                self.wait_for_retry(requirement, rejections, len(rejections))
        if not replies:
            raise GlaucofedError(
                f"No hospital is left for {request.message_type}. Register one, and start a new study."
            )
        return dict(sorted(replies.items()))

    def wait_for_retry(self, requirement: str, rejections: Mapping[str, Rejection], missing_count: int) -> None:
        """Block until the failed requests are worth repeating.

        Args:
            requirement: A sentence that states what the study needs.
            rejections: The failures, by site name.
            missing_count: The number of those sites that must recover.

        Raises:
            GlaucofedError: If fewer than `missing_count` failures are transient, or the membership does not wait.
        """
        reasons = {name: rejection.reason for name, rejection in sorted(rejections.items())}
        transient_count = sum(rejection.is_transient for rejection in rejections.values())
        if transient_count < missing_count or not self.membership.wait_for_sites(requirement, reasons):
            lines = (f"{name}: it gave {reason}" for name, reason in reasons.items())
            raise GlaucofedError(f"{requirement}:{format_list(lines)}\n{self.membership.recovery_hint}")


def _count_bytes(content: RecordDict) -> int:
    """Omit the small SecAgg+ record, since Flower cannot count its empty lists."""
    return sum(content[key].count_bytes() for key in ("body", "arrays") if key in content)


def _parse_reply[Reply: ImmutableModel](reply: Message, reply_type: type[Reply]) -> Reply | Rejection:
    if reply.has_error():
        code = reply.error.code
        return Rejection.from_failure(Failure(code)) if code in Failure else Rejection(f"Flower error {code}")
    try:
        return deserialize_body(reply_type, reply.content)
    except VersionMismatchError:
        return Rejection.from_failure(Failure.OTHER_VERSION)
    except ValueError:
        return MALFORMED_REPLY
