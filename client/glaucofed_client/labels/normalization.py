"""Normalize cells, headings, file names and patient ids for comparison."""

import re
import unicodedata
from functools import lru_cache

_PLACEHOLDER_ID = re.compile(
    r"[\W_]*|#[a-z/]+0?[!?]|#?n[/.]?a\.?|#nv|<na>|nan|none|null|nil|unknown|unk|missing|tbd|x{3,}|no ?id"
    r"|not (known|available|recorded)|anon(ym(ous|i[sz]ed)?)?([ _-]?(patient|id))?|de-?identified|redacted|removed"
)


def normalize_text(text: str) -> str:
    """Apply NFKC to `text`, convert digits and dashes of any script to ASCII, and remove invisible characters.

    Args:
        text: Text from a label sheet or a file name.
    """
    if text.isascii():
        return text
    characters = (c for c in unicodedata.normalize("NFKC", text) if unicodedata.category(c) != "Cf")
    return re.sub("[\u2010-\u2015\u2212]", "-", "".join(str(unicodedata.decimal(c, c)) for c in characters))


def normalize_name(name: str) -> str:
    """Return only the letters and digits of `name`, in lower case.

    Args:
        name: A heading, file name or directory name.
    """
    return re.sub(r"[\W_]", "", normalize_text(name).casefold())


@lru_cache(maxsize=2**16)
def normalize_id(identifier: str) -> str:
    """Return the form in which patient ids and file names are compared.

    Spreadsheets drop leading zeros and append `.0`, and systems differ in case, character width and the encoding of
    accents. Ledger keys contain ids in this form.

    Args:
        identifier: A patient id or a path component.
    """
    text = " ".join(normalize_text(identifier).casefold().split())
    number = re.fullmatch(r"""(?:'|=")?(\d+)(?:[.,]00?)?"?""", text)
    return (number[1].lstrip("0") or "0") if number else text


def remove_digit_grouping(text: str) -> str:
    """Convert a number such as `1,017` or `943 476 5919` to plain digits, and return any other `text` unchanged.

    Args:
        text: Text from a label sheet or a file name.
    """
    return re.sub(r"\D", "", text) if re.fullmatch(r"\d{1,3}([,. ']\d{3})+\d?", text) else text


def get_match_key(patient_id: str) -> str:
    """Return the form in which a sheet's `patient_id` is compared with a file's.

    Args:
        patient_id: An id from a label sheet, a file name or a DICOM tag.
    """
    return normalize_id(remove_digit_grouping(normalize_id(patient_id.removeprefix("#"))))


def get_spelling_key(patient_id: str) -> tuple[str, ...]:
    """Return a key that is equal for ids such as `P-017` and `P17`, or `1,017` and `1017`.

    Args:
        patient_id: An id from a label sheet, a file name or a DICOM tag.
    """
    text = remove_digit_grouping(normalize_id(patient_id))
    return tuple(part.lstrip("0") for part in re.findall(r"\d+|[^\W\d_]+", text))


def is_placeholder_id(patient_id: str) -> bool:
    """Return whether `patient_id` marks a missing value, as `unknown`, `ANON` and `#N/A` do.

    Args:
        patient_id: An id from a label sheet, a file name or a DICOM tag.
    """
    return bool(_PLACEHOLDER_ID.fullmatch(normalize_id(patient_id)))
