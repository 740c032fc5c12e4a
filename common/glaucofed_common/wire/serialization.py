"""Conversion between message bodies and Flower's records: JSON, at most one flat array, and any SecAgg+ fields."""

import json

from flwr.app import Array, ArrayRecord, ConfigRecord, RecordDict

from glaucofed_common.core.schema import ImmutableModel
from glaucofed_common.wire.bodies import ArrayBody, SecureAggregationBody
from glaucofed_common.wire.protocol import PROTOCOL_VERSION


class VersionMismatchError(ValueError):
    """The sender of a message uses another protocol version."""


def serialize_body(body: ImmutableModel, array_record: ArrayRecord | None = None) -> RecordDict:
    """Return the content of a Flower message.

    Args:
        body: A request or a reply.
        array_record: `body.array`, if it is already serialized. Messages can share one record to save memory.
    """
    records = RecordDict({"body": ConfigRecord({"json": body.model_dump_json(), "version": PROTOCOL_VERSION})})
    if isinstance(body, ArrayBody):
        records["arrays"] = array_record or ArrayRecord({"flat": Array(body.array)})
    if isinstance(body, SecureAggregationBody):
        records["secaggplus"] = ConfigRecord(dict(body.protocol_fields))
    return records


def deserialize_body[Body: ImmutableModel](body_type: type[Body], records: RecordDict) -> Body:
    """Return the validated body of a Flower message.

    Args:
        body_type: The expected class of the request or reply.
        records: The content of the message.

    Raises:
        VersionMismatchError: If `records` has another protocol version.
        ValueError: If `records` is not a valid `body_type`.
    """
    try:
        if records.config_records["body"]["version"] != PROTOCOL_VERSION:
            raise VersionMismatchError(
                f"The message is not of protocol version {PROTOCOL_VERSION}. Install a release with the coordinator's "
                "protocol version."
            )
        values = json.loads(str(records.config_records["body"]["json"]))
        if issubclass(body_type, ArrayBody):
            values["array"] = records.array_records["arrays"]["flat"].numpy()
        if issubclass(body_type, SecureAggregationBody):
            values["protocol_fields"] = dict(records.config_records["secaggplus"])
    except (KeyError, TypeError, EOFError) as error:
        raise ValueError(f"The message is not a valid {body_type.__name__}.") from error
    return body_type.model_validate(values)
