"""The Flower ClientApp. It sends an error code instead of an exception's text, which can name a patient's file."""

import sqlite3
import traceback
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field, replace
from datetime import UTC, datetime
from pathlib import Path

from flwr.app import Context, Error, Message
from flwr.clientapp import ClientApp
from pydantic import ValidationError

from glaucofed_client.compute.device import STUDY_MEMORY_HINT, OutOfMemoryError, translate_memory_errors
from glaucofed_client.data.exposure import MissingRecordError
from glaucofed_client.federation.context import SiteContext
from glaucofed_client.federation.handlers import HANDLERS, admit_request
from glaucofed_client.privacy.policy import SIMULATION_POLICY, Policy
from glaucofed_client.training.trainer import DivergedError
from glaucofed_common.core.errors import GlaucofedError
from glaucofed_common.core.progress import Progress
from glaucofed_common.core.registry import UnknownNameError
from glaucofed_common.core.storage import open_private_log
from glaucofed_common.models.card import RunContext
from glaucofed_common.training.deferred_writes import defer_writes
from glaucofed_common.wire.replies import Failure, RejectedError
from glaucofed_common.wire.requests import Request
from glaucofed_common.wire.serialization import VersionMismatchError, deserialize_body, serialize_body
from glaucofed_common.wire.updates import InvalidUpdateError

# The first matching type applies, so subclasses precede GlaucofedError.
_FAILURE_BY_ERROR_TYPE = {
    VersionMismatchError: Failure.OTHER_VERSION,
    DivergedError: Failure.DIVERGED,
    InvalidUpdateError: Failure.DIVERGED,
    OutOfMemoryError: Failure.OUT_OF_MEMORY,
    MemoryError: Failure.OUT_OF_MEMORY,
    OSError: Failure.DISK,
    sqlite3.Error: Failure.DISK,
    MissingRecordError: Failure.NO_TRAINING_RECORD,
    UnknownNameError: Failure.MISSING_PLUGIN,
    GlaucofedError: Failure.DATA,
}


@dataclass
class SiteProvider:
    """What the ClientApp needs before a request is admitted, and so before any data is read.

    Attributes:
        name: The site's name.
        state_directory: Holds the error log, the records of masked submissions and the privacy ledger.
        progress: Receives a note for each error.
        load_site: Returns the site's context for a run. It is called only for an admitted request.
        load_policy: Returns the current policy. It is called for every message.
        check_approval: Raises `RejectedError` for an admitted request that the site has not approved. It receives the
            request without the policy's restrictions.
    """

    name: str
    state_directory: Path
    progress: Progress
    load_site: Callable[[RunContext], SiteContext]
    load_policy: Callable[[], Policy] = field(default=lambda: SIMULATION_POLICY)
    check_approval: Callable[[Request, Policy], None] = field(default=lambda *_: None)

    def log_error(self, error: Exception) -> None:
        """Show an error to the site's user, and append it to `errors.log`. A failure to write is ignored.

        Args:
            error: Its traceback is logged too, unless it is a `RejectedError`.
        """
        if isinstance(error, RejectedError) and error.failure == Failure.AWAITING_APPROVAL:
            return  # The server repeats the request until the site decides.
        path = self.state_directory / "errors.log"
        with suppress(OSError):
            self.progress.note(f"{self.name}: {error} (see {path})")
            with open_private_log(path) as log:
                log.write(f"{datetime.now(UTC).isoformat(timespec='seconds')} {error}\n")
                if not isinstance(error, RejectedError):
                    traceback.print_exception(error, file=log)


def create_client_app(get_provider: Callable[[Context], SiteProvider]) -> ClientApp:
    """Create a ClientApp that serves every request type in `HANDLERS`.

    Args:
        get_provider: Returns the provider for the node that a message is addressed to.
    """
    app = ClientApp()

    def add_route(request_type: type[Request]) -> None:
        def handle_message(message: Message, node_context: Context) -> Message:
            return _dispatch_request(request_type, message, node_context, get_provider(node_context))

        category, action = request_type.message_type.split(".")
        getattr(app, category)(action)(handle_message)

    for request_type in HANDLERS:
        add_route(request_type)
    return app


def create_error_reply(message: Message, failure: Failure) -> Message:
    """Return a reply that contains only an error code and its name.

    Args:
        message: The request to reply to.
        failure: The error code.
    """
    return Message(Error(failure.value, failure.name), reply_to=message)


def _dispatch_request(
    request_type: type[Request], message: Message, node_context: Context, provider: SiteProvider
) -> Message:
    default_failure = Failure.BAD_REQUEST
    try:
        request, policy = deserialize_body(request_type, message.content), provider.load_policy()
        received_request, request = request, admit_request(policy, request)
        default_failure = Failure.UNEXPECTED
        provider.check_approval(received_request, policy)
        site = provider.load_site(request.context)
        site = replace(site, policy=policy, state_directory=provider.state_directory, node_context=node_context)
        with translate_memory_errors(STUDY_MEMORY_HINT), defer_writes():
            return Message(serialize_body(HANDLERS[request_type].function(site, request)), reply_to=message)
    except Exception as error:
        provider.log_error(error)
        return create_error_reply(message, classify_error(error, default_failure))


def classify_error(error: Exception, default_failure: Failure) -> Failure:
    """Return the code that the server receives for an exception.

    Args:
        error: The exception of a handler.
        default_failure: The code for an exception type that has none of its own.
    """
    if isinstance(error, RejectedError):
        return error.failure
    if isinstance(error, ValidationError):  # pydantic wraps a validator's exception
        error = error.errors()[0].get("ctx", {}).get("error", error)
    matches = (failure for error_type, failure in _FAILURE_BY_ERROR_TYPE.items() if isinstance(error, error_type))
    return next(matches, default_failure)
