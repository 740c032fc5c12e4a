"""Sweeps: settings with lists of values expand into one study for each combination."""

from collections.abc import Mapping, Sequence
from itertools import product
from math import prod
from typing import Any

from glaucofed_common.core.errors import GlaucofedError
from glaucofed_common.core.schema import flatten_nested, merge_nested
from glaucofed_common.settings.study import Study

MAX_STUDY_COUNT = 500
# One value of these settings is itself a list, so only a list of lists sweeps them.
_LIST_VALUED_KEYS = ("arms", "split", "hospitals")

# Their values are free text, which would become a directory name.
_UNSWEPT_KEYS = ("name", "hospitals", "core_hospital")


def expand_sweep(settings: Mapping[str, Any]) -> dict[str, Study]:
    """Return the study for each combination of listed values.

    Args:
        settings: The nested settings, as in a study file.

    Returns:
        The studies by name, such as `seed=1,federation.rounds=5`. Without a list, the only study has the name "".

    Raises:
        GlaucofedError: If a setting is invalid or cannot be swept, or the number of combinations is 0 or exceeds
            `MAX_STUDY_COUNT`.
    """
    swept_values = {key: value for key, value in flatten_nested(settings).items() if _is_swept(key, value)}
    study_count = prod(map(len, swept_values.values()))
    if not 1 <= study_count <= MAX_STUDY_COUNT:
        raise GlaucofedError(
            f"The lists in {', '.join(swept_values)} have {study_count} combinations, but must make between 1 and "
            f"{MAX_STUDY_COUNT} studies. Change their lengths."
        )
    studies = {}
    for combination in product(*swept_values.values()):
        study_settings = settings
        for key, value in zip(swept_values, combination, strict=True):
            for name in reversed(key.split(".")):
                value = {name: value}
            study_settings = merge_nested(study_settings, value)
        study = Study.from_mapping(study_settings, "the study's settings")
        studies[format_study_name(study, list(swept_values))] = study
    return studies


def format_study_name(study: Study, keys: Sequence[str]) -> str:
    """Return the name of a study in a sweep, which is also the name of its directory.

    Args:
        study: The study.
        keys: The dotted keys of the swept settings.

    Raises:
        GlaucofedError: If a key is a table, `name`, `hospitals` or `core_hospital`, which cannot be swept.
    """
    values = flatten_nested(study.model_dump(mode="json"))
    if unsupported_keys := [key for key in keys if key not in values or key in _UNSWEPT_KEYS]:
        raise GlaucofedError(f"{', '.join(unsupported_keys)} cannot list several values. Run a study for each.")
    texts = {key: "-".join(map(str, values[key])) if key in _LIST_VALUED_KEYS else values[key] for key in keys}
    return ",".join(f"{key}={text}" for key, text in texts.items())


def _is_swept(key: str, value: object) -> bool:
    if not isinstance(value, list | tuple):
        return False
    return key not in _LIST_VALUED_KEYS or (bool(value) and isinstance(value[0], list | tuple))
