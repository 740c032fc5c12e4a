"""Infer patient ids from paths that name an eye, such as `P17_OD_2.jpg` and `P17/left.jpg`."""

import re
from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping
from pathlib import PurePosixPath

from glaucofed_client.labels.layout import LabelValues
from glaucofed_client.labels.terms import parse_eye, parse_split

_GENERIC_WORD = (
    r"(?<![a-z])(im(g|age)?s?|photo(graph)?s?|pic(ture)?s?|fundus|retina|dscn?|scan|export|eyes?|dis[ck]|macula"
    r"|colou?r|copy|retake|repeat|patients?|report)(?![a-z])"
)
_DATE = r"(?<!\d)(19|20)\d\d[-_.]?[01]\d[-_.]?[0-3]\d"
_TIME = r"[-_ t]?[0-2]\d[-_.]?[0-5]\d([-_.]?[0-5]\d)?"
_TIMESTAMP = rf"{_DATE}({_TIME})?(?!\d)"
_SEPARATORS = "-_ ./(),"
_MAX_IMAGES_PER_PATIENT = 16


def infer_patient_ids(files: Collection[PurePosixPath]) -> dict[PurePosixPath, str]:
    """Return an id for each file whose path names an eye: the path without that eye.

    Joining two people would hide one of them. So the text after the eye is dropped only if it is a counter, a time or
    a camera's file name, and the text before the eye is more than that.

    Args:
        files: Paths relative to the data directory.
    """
    paths = {file: _remove_class_directories(file) for file in files}
    if len(set(paths.values())) < len(paths):
        paths = {file: file for file in files}
    groups: dict[str, dict[PurePosixPath, tuple[str, str]]] = defaultdict(dict)
    for file, path in paths.items():
        text = str(path.parent / path.stem)
        eye_matches = [match for match in re.finditer(r"[^\W\d_]+", text) if parse_eye(match[0])]
        if len({parse_eye(match[0]) for match in eye_matches}) == 1:
            directories = (part for part in text[: eye_matches[-1].start()].split("/") if not parse_eye(part))
            prefix = "/".join(dict.fromkeys(part.strip(_SEPARATORS) for part in directories)).strip("/")
            groups[_remove_capture_time(prefix)][file] = prefix, text[eye_matches[-1].end() :].strip(_SEPARATORS)
    ids = {}
    for group_id, parts in groups.items():
        is_complete = _is_complete_id(group_id, [suffix for _, suffix in parts.values()])
        for file, (prefix, suffix) in parts.items():
            if patient_id := group_id if is_complete else f"{prefix}/{suffix}".strip("/"):
                ids[file] = patient_id
    return _remove_common_parts(ids)


def count_exposures(names: Iterable[str]) -> int:
    """Count the distinct camera counters and timestamps, which are numbers of three or more digits.

    Args:
        names: File names, or parts of them.
    """
    return len({tuple(re.findall(r"\d{3,}", name)) for name in names})


def _get_specific_name(prefix: str) -> str:
    """Return the last component of `prefix` without generic words and timestamps."""
    return re.sub(f"(?i){_GENERIC_WORD}|{_TIMESTAMP}", "", prefix.rpartition("/")[2])


def _remove_capture_time(prefix: str) -> str:
    """Remove each date with a time from `prefix`, if the remainder ends in an id with a digit."""
    remainder = re.sub(rf"(?i)[-_ ./]?{_DATE}{_TIME}(?!\d)", "", prefix).strip(_SEPARATORS)
    return remainder if remainder != prefix.strip(_SEPARATORS) and _has_number(remainder) else prefix


def _has_number(prefix: str) -> bool:
    return any(map(str.isdigit, _get_specific_name(prefix)))


def _remove_class_directories(file: PurePosixPath) -> PurePosixPath:
    """The two eyes of one patient can be in different class directories."""
    parse_label = LabelValues().parse_label
    directories = [name for name in file.parts[:-1] if not (parse_label(name, allow_codes=False) or parse_split(name))]
    return PurePosixPath(*directories, file.name)


def _is_complete_id(prefix: str, suffixes: Collection[str]) -> bool:
    """A name without a digit, such as `monday`, identifies a patient only with at most two exposures."""
    remainders = re.sub(rf"(?i){_TIMESTAMP}|{_GENERIC_WORD}[-_ ]?\d*", "", "/".join(suffixes))
    return (
        any(map(str.isalnum, _get_specific_name(prefix)))
        and (_has_number(prefix) or count_exposures(suffixes) <= 2)
        and len(suffixes) <= _MAX_IMAGES_PER_PATIENT
        and all(word.isdecimal() and int(word) <= len(suffixes) + 1 for word in re.findall(r"[^\W_]+", remainders))
    )


def _remove_common_parts(ids: Mapping[PurePosixPath, str]) -> dict[PurePosixPath, str]:
    parts = {file: patient_id.split("/") for file, patient_id in ids.items()}
    while len({names[0] for names in parts.values()}) == 1 and min(map(len, parts.values())) > 1:
        parts = {file: names[1:] for file, names in parts.items()}
    return {file: "/".join(names) for file, names in parts.items()}
