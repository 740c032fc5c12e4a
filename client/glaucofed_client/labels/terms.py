"""Recognize terms in cells, headings and paths: eyes, splits, and diagnoses that are not labels."""

import re

from glaucofed_client.labels.normalization import normalize_text
from glaucofed_common.core.enums import Label, SplitName

RIGHT, LEFT = "right", "left"
_EYE_NAMES = {
    **dict.fromkeys(("r", "od", "re", RIGHT, "rt", "rechts", "derecho", "droit", "direito", "右", "右眼"), RIGHT),
    **dict.fromkeys(("l", "os", "le", LEFT, "lt", "links", "izquierdo", "gauche", "esquerdo", "左", "左眼"), LEFT),
    **dict.fromkeys(("oi", "og", "oe"), LEFT),
    **dict.fromkeys(("", "b", "ou", "be", "both", "bilateral"), ""),
}
_EYE_WORDS = ("eye", "eyes", "only")
_NOUN = "diagnosis|label|glaucoma|dx|class|fundus|image|eye"
_JOINED_EYE = re.compile(rf"({_NOUN})(?=(od|os|left|right)\b)|(?<![a-z])(od|os|left|right)(?={_NOUN})")
_WORD_BOUNDARY = re.compile(r"(?<=[a-z])(?=[A-Z])|(?<=[A-Z]{2})(?=[A-Z][a-z]{2})")

SPLIT_HEADING = r"(data|dataset)?(split|partition)(name)?"
_SPLIT_PATTERNS = {
    SplitName.TRAIN: r"train(ing)?",
    SplitName.VALIDATION: r"val(id|idate|idation|idating)?|dev(elopment)?|tun(e|ing)",
    SplitName.TEST: r"test(ing)?|h[eo]ld[ _-]?out",
}

# Patterns for `_contains_term`, which searches the lower-case words of a name.
_UNCERTAINTY = (
    r"\w*(suspect|suspic|sospech|suspeit|verdacht)\w*|sus|susp|borderline|possibl[ey]|probabl[ey]|(un)?likely|maybe"
    r"|doubt\w*|questionable|query|equivocal|ambiguous|un(certain|sure|clear|known|confirmed|decided|determined)"
    r"|un(grad|label|classif|read|usable)\w*|indeterminate|inconclusive|disputed|pending|review|(at|high) risk"
    r"|rule out|exclud\w*|reject\w*|discard\w*"
)
_OTHER_DISEASE = (
    r"[ck]atara[ck]t\w*|catarata|diabet\w*|\w*(pathy|pathies|itis|edema)|(?!\w*glau[ck]om)\w{4,}oma|hypertensi\w*"
    r"|myopi[ac]|drusen|macular?|degeneration|dystrophy|occlusion|detachment|atrophy|na?evus|ha?emorrhages?"
    r"|physiologic(al)?|^dr$|oht|ar?md|dme|n?pdr|[bc]?r[av]o|erm|n?aion|others?(?! eye)|retinal? diseases?"
)
_GLAUCOMA = r"\w*glau[ck]om\w*|p?oag|p?acg|ntg|pxg|pex|gon|(open|closed) angle|angle closure|normal (tension|pressure)"
_NORMAL = r"normals?(?! (tension|pressure))|healthy|controls?|negatives?|(no|non|not|without) ?glau[ck]om\w*|^no$"
_ZERO_GRADE = re.compile(r"(?i)(stage|grade|level|class|label|severity)[-_ =]*0+(?![\d.])|^0[-_ ]+no(ne)?$")
_STAGE = r"early|mild|moderate|advanced|severe|late|deep|stage|(pre)?perimetric|definite|confirmed|abnormal|positive"


def split_words(text: str) -> list[str]:
    """Return the words of `text` in lower case, split at punctuation, digits and camelCase.

    Args:
        text: Text from a label sheet or a file name.
    """
    undotted = re.sub(r"(?i)\b([orl])\.([dseu])\b", r"\1\2", normalize_text(text))
    text = _JOINED_EYE.sub(r" \g<0> ", _WORD_BOUNDARY.sub(" ", undotted).casefold())
    return re.findall(r"[^\W\d_]+", text)


def parse_eye(word: str) -> str | None:
    """Return `RIGHT` or `LEFT`, an empty string if `word` is empty or denotes both eyes, or None if it is unknown.

    Args:
        word: The text that may denote an eye.
    """
    eyes = {_EYE_NAMES.get(part) for part in split_words(word) if part not in _EYE_WORDS}
    if not word.strip() or eyes == {RIGHT, LEFT}:
        return ""
    return eyes.pop() if len(eyes) == 1 and not re.search(r"\d", word) else None


def find_eye(name: str) -> str:
    """Return the eye in a `name` such as `RET002OD` or `left eyes`, or an empty string unless it has exactly one.

    Args:
        name: A file name, directory name or heading.
    """
    eyes = {eye for word in split_words(name) if (eye := _EYE_NAMES.get(word))}
    return eyes.pop() if len(eyes) == 1 else ""


def remove_eye(heading: str) -> str:
    """Return the words of `heading` that remain without its eye: `diagnosis` for `Diagnosis (left eye)`.

    Args:
        heading: A column's heading.
    """
    return " ".join(word for word in split_words(heading) if not _EYE_NAMES.get(word) and word not in _EYE_WORDS)


def parse_split(value: str) -> SplitName | None:
    """Return the split that `value` names, in any case, or None if it names none.

    Args:
        value: A cell's text or a directory name.
    """
    name = re.sub(r"[ _-]?(set|data|split)$", "", normalize_text(value).strip().casefold())
    return next((split for split, pattern in _SPLIT_PATTERNS.items() if re.fullmatch(pattern, name)), None)


def contradicts_label(name: str, label: str) -> bool:
    """Return whether `name` expresses uncertainty, or mentions another disease or the opposite class.

    Args:
        name: A directory name or a cell.
        label: The label that its images would get.
    """
    if "?" in name or _contains_term(name, f"{_UNCERTAINTY}|{_OTHER_DISEASE}"):
        return True
    is_normal = _contains_term(name, _NORMAL) or bool(_ZERO_GRADE.search(name))
    return is_normal if label == Label.GLAUCOMA else _contains_term(name, _GLAUCOMA) and not is_normal


def describes_glaucoma(name: str) -> bool:
    """Return whether `name` mentions glaucoma, one of its types or one of its stages.

    Args:
        name: A diagnosis or a name that may contain one.
    """
    return _contains_term(name, f"{_GLAUCOMA}|{_STAGE}")


def _contains_term(name: str, pattern: str) -> bool:
    return bool(re.search(rf"\b({pattern})\b", " ".join(split_words(name))))
