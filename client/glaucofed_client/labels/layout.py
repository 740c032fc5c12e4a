"""The schema of `site.toml` and of the public datasets' layouts, and proposals of settings for error messages."""

import json
import re
from collections.abc import Mapping, Sequence
from functools import lru_cache
from pathlib import Path, PurePosixPath
from typing import Any, Literal, Self

from pydantic import ConfigDict, field_validator

from glaucofed_client.labels.normalization import normalize_text
from glaucofed_common.core.enums import Label
from glaucofed_common.core.schema import ImmutableModel, merge_nested, read_toml

SITE_FILE = "site.toml"
CORRECTIONS_FILE = "disc_corrections.csv"
EXCLUDE = "exclude"

_DEFAULT_WORDS = {
    Label.GLAUCOMA: "glaucoma, glaucomatous, gon+, positive, rg, referable glaucoma",
    Label.NORMAL: "normal, healthy, control, controls, gon-, negative, nrg, no glaucoma, non glaucoma, not glaucoma, "
    "nonglaucoma, non glaucomatous, normal fundus, no referable glaucoma",
}
_DEFAULT_CODES = {Label.GLAUCOMA: "1, yes, y, true, g", Label.NORMAL: "0, no, n, false"}


@lru_cache(maxsize=4096)
def _normalize_value(value: str) -> str:
    text = re.sub(r"(?<=\w)\.$", "", normalize_text(value).strip()).casefold()
    return re.sub(r"^(\d+)[.,]0+$", r"\1", re.sub(r"[\s_]+|-(?=\w)(?<=\w-)", " ", text))


class LabelValues(ImmutableModel):
    """Label values, in a sheet or as directory names. They extend and override the default values."""

    model_config = ConfigDict(coerce_numbers_to_str=True)
    glaucoma: tuple[str, ...] = ()
    normal: tuple[str, ...] = ()
    exclude: tuple[str, ...] = ()

    def parse_label(self, value: str, *, allow_codes: bool = True) -> str | None:
        """Return a `Label`, `EXCLUDE`, or None if the value is unknown.

        Args:
            value: A cell, a directory name or a part of a file name.
            allow_codes: Recognize the default codes, such as 1 and N. Declared values are always recognized.
        """
        declared = [(EXCLUDE, self.exclude), (Label.GLAUCOMA, self.glaucoma), (Label.NORMAL, self.normal)]
        defaults = [
            (label, f"{_DEFAULT_WORDS[label]}, {_DEFAULT_CODES[label]}" if allow_codes else _DEFAULT_WORDS[label])
            for label in Label
        ]
        choices = [*declared, *((label, words.split(", ")) for label, words in defaults)]
        return next(
            (label for label, values in choices if _normalize_value(value) in map(_normalize_value, values)), None
        )


class EyeValues(ImmutableModel):
    """Values of a sheet's eye column. They extend and override the default values."""

    model_config = ConfigDict(coerce_numbers_to_str=True)
    right: tuple[str, ...] = ()
    left: tuple[str, ...] = ()
    both: tuple[str, ...] = ()

    def translate_value(self, value: str) -> str:
        """Return the name of the field that lists `value`, or `value` itself if none does.

        Args:
            value: A cell of the eye column.
        """
        return next((eye for eye, values in self if _normalize_value(value) in map(_normalize_value, values)), value)


ColumnReference = str | int  # a heading, a position counted from 1, or "" for no column
EyeColumns = dict[Literal["right", "left"], ColumnReference]


class SheetColumns(ImmutableModel):
    """A column that is not declared is found by its heading or by its values."""

    file: str | None = None
    """A path, or a pattern such as `*.xlsx` for several sheets that are read as one."""
    file_column: ColumnReference | EyeColumns | None = None
    label_column: ColumnReference | EyeColumns | None = None
    patient_column: ColumnReference | None = None
    eye_column: ColumnReference | None = None
    split_column: ColumnReference | None = None
    fellow_eye_column: ColumnReference | None = None


class Layout(ImmutableModel):
    """How to read a site's data directory."""

    patient_pattern: re.Pattern[str] | None = None
    """Its first group, or else the whole match, is the patient id."""
    label_pattern: re.Pattern[str] | None = None
    """Its first group, or else the whole match, is the label."""
    fallback_label_pattern: re.Pattern[str] | None = None
    """Like `label_pattern`, but a label sheet or directories of both classes take precedence and must agree with it."""
    ignore: tuple[str, ...] = ()
    """Names of directories whose files are ignored, such as directories of masks."""
    subgroups: tuple[str, ...] = ()
    """Columns to report results by. `folder` is the name of an image's parent directory."""
    readers: tuple[str, ...] | None = None
    """Columns of human readers' grades; by default, those whose names start with reader, grader or rater."""
    credit: str = ""
    """A citation for the report."""
    synthetic: bool = False
    """The images are generated, which results and model cards then state."""
    one_photograph_per_patient: bool = False
    """Count each image as a patient, so that a site without patient ids can train with differential privacy."""
    require_patient_ids: bool = True
    """Where some images have a patient id, exclude those that have none."""
    labels: LabelValues = LabelValues()
    eyes: EyeValues = EyeValues()
    sheet: SheetColumns = SheetColumns()

    @field_validator("patient_pattern", "label_pattern", "fallback_label_pattern")
    @classmethod
    def _check_group_count(cls, pattern: re.Pattern[str] | None) -> re.Pattern[str] | None:
        if pattern and pattern.groups > 1:
            raise ValueError(
                f"{pattern.pattern!r} has {pattern.groups} groups; use at most one group, and write others as (?:...)"
            )
        return pattern

    def apply_site_file(self, directory: Path) -> Self:
        """Return this layout, overridden by the directory's `site.toml` if it has one.

        Args:
            directory: A site's data directory.

        Raises:
            GlaucofedError: If the file is unreadable or invalid.
        """
        path = directory / SITE_FILE
        if not path.exists():
            return self
        overrides = read_toml(path)
        # A public dataset's column settings do not apply if `site.toml` selects another sheet.
        declares_sheet = isinstance(overrides.get("sheet"), dict) and "file" in overrides["sheet"]
        return self.from_mapping(
            merge_nested(self.model_dump(exclude={"sheet"} if declares_sheet else None), overrides), path
        )


def extract_group(pattern: re.Pattern[str], file: PurePosixPath) -> str | None:
    """Return the pattern's group, or the whole match if it has no group, or None if it does not match.

    Args:
        pattern: Searched in the file's path if it contains a slash, and otherwise in the file's name.
        file: A path relative to the data directory.
    """
    match = pattern.search(str(file) if "/" in pattern.pattern else file.name)
    return (match[pattern.groups] or "") if match else None


def propose_settings(
    directory: Path,
    layout: Layout,
    overrides: Mapping[str, Any],
    alternatives: Mapping[str, Sequence[Any]] | None = None,
) -> str:
    """Return the end of an error message: a complete `site.toml` that can replace the current file.

    Args:
        directory: The site's data directory.
        layout: The current settings, which the proposal repeats.
        overrides: The proposed settings, nested as in `site.toml`.
        alternatives: Other values of a key, which are shown in a comment.
    """
    settings = merge_nested(layout.model_dump(mode="json", exclude_defaults=True), overrides)
    tables: dict[str, Any] = {name: settings.pop(name) for name in ("labels", "eyes", "sheet") if name in settings}
    lines = []
    for name, values in {"": settings, **tables}.items():
        lines += [f"[{name}]"] if name else []
        for key, value in values.items():
            other_values = " or ".join(map(_format_toml, (alternatives or {}).get(key, ())))
            lines.append(f"{key} = {_format_toml(value)}" + f"  # or {other_values}" * bool(other_values))
    return f"\nCheck these lines, and save them as {directory / SITE_FILE}:" + "".join(f"\n  {line}" for line in lines)


def _format_toml(value: object) -> str:
    """Format a string, number, boolean, list or mapping as an inline TOML value."""
    if isinstance(value, Mapping):
        return "{ " + ", ".join(f"{key} = {_format_toml(item)}" for key, item in value.items()) + " }"
    if isinstance(value, str) and "\\" in value and re.fullmatch(r"[ -&(-~]*", value):
        return f"'{value}'"
    return json.dumps(value, ensure_ascii=False)
