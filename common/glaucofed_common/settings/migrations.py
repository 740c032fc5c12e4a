"""Rules that let a stored run resume after the defaults have changed."""

import json

from glaucofed_common.core.schema import flatten_nested
from glaucofed_common.settings.study import Study

IMPLIED_BY_VERSION_1 = {"federation": {"compress": False, "server_step": 1}, "augmentation": {"channel_mixing": False}}
"""The settings that runs of format version 1 do not store, and whose behaviour then differs from the default now."""


def resolve_stored_study(requested: Study, stored: Study) -> Study:
    """Apply the rule that a stored run takes its unspecified settings from its own `run.json`.

    Args:
        requested: The study of the current command. Only the settings that the user specified are compared.
        stored: The study in the run directory's `run.json`.

    Returns:
        `stored` if every specified setting equals the stored one. Otherwise `requested`, which the caller must reject
        as a different study.
    """
    specified_values = flatten_nested(requested.model_dump(mode="json", exclude_unset=True))
    stored_values = flatten_nested(stored.model_dump(mode="json"))
    return stored if specified_values.items() <= stored_values.items() else requested


def describe_differences(study: Study, other: Study) -> str:
    """List the settings of `study` whose values differ in `other`, as in a study file.

    Args:
        study: The study whose values are listed.
        other: The study to compare it with.
    """
    values, other_values = (flatten_nested(each.model_dump(mode="json")) for each in (study, other))
    return ", ".join(f"{key} = {json.dumps(value)}" for key, value in values.items() if value != other_values.get(key))
