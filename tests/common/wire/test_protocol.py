"""The wire schema changes only together with `PROTOCOL_VERSION`. Run this file as a script to record the schema."""

import hashlib
import json
from importlib.metadata import version
from pathlib import Path

import pytest
from pydantic import BaseModel, Field, create_model
from pydantic.json_schema import GenerateJsonSchema

from glaucofed_common.deployment.http import RejectionReason
from glaucofed_common.wire import delivery, replies, requests
from glaucofed_common.wire.protocol import PROTOCOL_VERSION
from glaucofed_server.runs.summary import Summary

RECORD_PATH = Path(__file__).with_name("protocol.json")
# Every message carries all its values, so a default has no effect on the receiver.
IGNORED_KEYWORDS = ("title", "description", "default")


class ArrayTolerantGenerator(GenerateJsonSchema):
    def handle_invalid_for_json_schema(self, schema, error_info):
        return {"type": "ndarray"}


def compute_schema_digest(model):
    schema = model.model_json_schema(schema_generator=ArrayTolerantGenerator)
    definitions = schema.pop("$defs", {})

    def normalize_node(node):
        """Inline the definitions, so that the names of classes have no effect."""
        if isinstance(node, list):
            return [normalize_node(element) for element in node]
        if not isinstance(node, dict):
            return node
        if "$ref" in node:
            return normalize_node(definitions[node["$ref"].rpartition("/")[2]])
        normalized = {key: normalize_node(value) for key, value in node.items() if key not in IGNORED_KEYWORDS}
        properties = {name: normalize_node(value) for name, value in node.get("properties", {}).items()}
        return normalized | {"properties": properties, "required": sorted(node.get("required", ()))}

    return hashlib.sha256(json.dumps(normalize_node(schema), sort_keys=True).encode()).hexdigest()[:16]


def describe_protocol():
    members = [*vars(requests).values(), *vars(delivery).values()]
    models = {member.message_type: member for member in members if hasattr(member, "message_type")}
    models |= {name: getattr(replies, name) for name in replies.__all__} | {"Summary": Summary}
    return {
        "PROTOCOL_VERSION": PROTOCOL_VERSION,
        "flwr": version("flwr"),
        "Failure": " ".join(f"{failure.value}={failure.name}" for failure in sorted(replies.Failure)),
        "RejectionReason": " ".join(sorted(RejectionReason)),
    } | {name: compute_schema_digest(model) for name, model in sorted(models.items()) if issubclass(model, BaseModel)}


def test_schema_matches_protocol_version():
    assert describe_protocol() == json.loads(RECORD_PATH.read_text()), (
        f"The wire schema differs from the recorded one. If protocol version {PROTOCOL_VERSION} has been released, "
        "increment PROTOCOL_VERSION. Then run: python tests/common/wire/test_protocol.py"
    )


@pytest.mark.parametrize(
    ("fields", "is_equal"),
    [
        ({"count": (int, Field(2, description="Another text."))}, True),
        ({"count": (float, 1)}, False),
        ({"count": (int, ...)}, False),
        ({"count": (int, Field(1, gt=0))}, False),
        ({"count": (int, 1), "title": (str, "")}, False),
    ],
)
def test_digest_depends_on_nested_fields_only(fields, is_equal):
    original = create_model("Message", body=(create_model("Body", count=(int, 1)), ...))
    changed = create_model("Renamed", body=(create_model("RenamedBody", **fields), ...))
    assert (compute_schema_digest(original) == compute_schema_digest(changed)) == is_equal


if __name__ == "__main__":
    RECORD_PATH.write_text(json.dumps(describe_protocol(), indent=1) + "\n")
