"""Assign roles to a table's columns, by `site.toml`, by their headings and by their values."""

import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import cache, cached_property
from pathlib import Path
from typing import Any

from glaucofed_client.labels.entries import Entry
from glaucofed_client.labels.file_index import FileIndex, has_image_suffix, split_file_names
from glaucofed_client.labels.layout import Layout
from glaucofed_client.labels.normalization import get_match_key, is_placeholder_id, normalize_id, normalize_name
from glaucofed_client.labels.sheets.headers import HEADINGS, Column, ParsedTable
from glaucofed_client.labels.terms import LEFT, RIGHT, find_eye, parse_eye, parse_split, remove_eye, split_words
from glaucofed_common.core.enums import Label, SplitName

_READER_HEADING = r"(reader|grader|rater|expert)\w*"
_RECORD_ID_HEADING = (
    r"id|uhid|(study|record|chart|nhs|medicalrecord|research)(id|no|nr|num|number|code)|hospital(no|nr|num|number)"
)
_ID_HEADING = r"(?!.*(camera|device|reader|grader|site|visit|image|eye))(\w*(id|no|nr|num|number|nummer|code|name))"
_EYE_NOUNS = {"eye", "laterality", "side", "seite", "auge", "ojo", "oeil", "olho", "occhio"}
_UNRELATED_EYE_WORDS = {
    "dominant",
    "dominance",
    "fellow",
    "other",
    "contralateral",
    "hand",
    "handedness",
    "dry",
    "drops",
}
_MAX_EYE_CODES = 3
_LABEL_HINT = r"g|types?|\w*(glau[ck]om|label|diagnos|cup|cdr)\w*"
_MAX_IMAGES_PER_PATIENT = 10  # on average; a column with fewer distinct values is a category


@dataclass(frozen=True)
class SiteFiles:
    """A site's settings and files, before its label sheet is read."""

    directory: Path
    layout: Layout
    entries: Sequence[Entry]
    is_unlabelled: bool = False  # only patients and eyes are read, so a sheet with no more than an eye column counts

    @cached_property
    def file_index(self) -> FileIndex:
        return FileIndex(entry.file for entry in self.entries)

    @cached_property
    def image_index(self) -> FileIndex:
        return FileIndex(entry.file for entry in self.entries if entry.is_image)

    @cached_property
    def patient_ids(self) -> set[str]:
        return {get_match_key(entry.patient) for entry in self.entries if entry.patient}

    def matches_image(self, cell: str) -> bool:
        """Return whether `cell` matches an existing image.

        Args:
            cell: The text of a label sheet's cell.
        """
        return any(map(self.image_index.find_by_name, split_file_names(cell)))

    def matches_patient(self, cell: str) -> bool:
        """Return whether `cell` matches a patient id from DICOM tags or `patient_pattern`.

        Args:
            cell: The text of a label sheet's cell.
        """
        return get_match_key(cell) in self.patient_ids

    def is_key(self, cell: str) -> bool:
        """Return whether `cell` can identify a row, as an image name or as a patient id.

        Args:
            cell: The text of a label sheet's cell.
        """
        return has_image_suffix(cell) or self.matches_image(cell) or self.matches_patient(cell)


@dataclass
class Roles:
    """The selected columns. `files` and `labels` hold one column, or one for each eye."""

    files: Sequence[Column] = ()
    labels: Sequence[Column] = ()
    patient: Column | None = None
    eye: Column | None = None
    split: Column | None = None
    fellow_eye: Column | None = None
    ambiguous: dict[str, Sequence[Column]] = field(default_factory=dict)  # candidates, by key of `[sheet]`
    notes: list[str] = field(default_factory=list)

    @property
    def selected(self) -> list[Column]:
        return [*self.files, *self.labels, *filter(None, (self.patient, self.eye, self.split, self.fellow_eye))]


class RoleResolver:
    """Selects the columns of one table.

    Args:
        table: The table.
        site: The declared columns, and the files and patient ids with which values are compared.
    """

    def __init__(self, table: ParsedTable, site: SiteFiles) -> None:
        self._columns, self._site = table.columns, site
        self._parse_label = cache(site.layout.labels.parse_label)
        self._roles = Roles()

    def resolve_roles(self, *, infer_labels: bool) -> Roles:
        """Return the roles. With `infer_labels`, a column under any heading can be the label column.

        Args:
            infer_labels: Whether to select a label column by its values.
        """
        roles = self._roles
        roles.fellow_eye = self._select_column("fellow_eye_column", self._find_fellow_eye_columns)
        roles.files = self._select_columns("file_column", self._find_file_columns, self._resolve_files)
        roles.patient = self._select_column("patient_column", self._find_patient_columns)
        roles.eye = self._select_column("eye_column", self._find_eye_columns)
        roles.labels = self._select_columns(
            "label_column", lambda: self._find_label_columns(infer_labels), self._resolve_labels
        )
        roles.split = self._select_column("split_column", self._find_split_columns)
        if roles.labels and not (roles.eye or self._has_file_names() or any(column.eye for column in roles.labels)):
            roles.eye = self._select_column("eye_column", self._find_eye_phrase_columns)
        if self._has_file_names() and not (self._site.patient_ids or self._is_declared("patient_column")):
            self._infer_patient_column()
        return roles

    def rank_candidates(self, role: str) -> list[Column]:
        """Return the unselected columns, the most plausible for `role` first.

        Args:
            role: The name of a column's role, such as `label_column`.
        """
        columns = [column for column in self._get_remaining() if column.values]
        if role == "label_column":
            return sorted(
                columns,
                key=lambda c: (
                    not self.has_labels(c),
                    not c.has_heading(_LABEL_HINT),
                    -len(c.values),
                    len({*c.values}),
                ),
            )
        return sorted(columns, key=lambda column: (not column.has_majority(self._site.is_key), -len({*column.values})))

    def has_labels(self, column: Column) -> bool:
        """Return whether most values of `column` are labels or label codes.

        Args:
            column: A column of the sheet.
        """
        return column.has_majority(self._parse_label)

    def has_label_words(self, column: Column) -> bool:
        """Return whether `column` names both classes with specific terms, unlike `positive`, `yes` and `1`.

        Args:
            column: A column of the sheet.
        """
        values = [value for value in set(column.values) if normalize_name(value) not in ("positive", "negative")]
        labels = {self._parse_label(value, allow_codes=False) for value in values}
        return set(Label) <= labels and not self.is_reader(column)

    def is_reader(self, column: Column) -> bool:
        """Return whether `column` holds a human reader's grades.

        Args:
            column: A column of the sheet.
        """
        return column.has_heading(_READER_HEADING) or normalize_name(column.title) in map(
            normalize_name, self._site.layout.readers or ()
        )

    def _is_declared(self, role: str) -> bool:
        return getattr(self._site.layout.sheet, role) is not None

    def _get_remaining(self) -> list[Column]:
        selected = self._roles.selected
        return [column for column in self._columns if column not in selected]

    def _match_headings(self, role: str) -> list[list[Column]]:
        return [[column for column in self._get_remaining() if column.has_heading(p)] for p in HEADINGS[role]]

    def _select_column(self, role: str, find_columns: Callable[[], list[Column]]) -> Column | None:
        return next(iter(self._select_columns(role, find_columns, None)), None)

    def _select_columns(
        self, role: str, find_columns: Callable[[], list[Column]], parse_cells: Callable[[Column], Any] | None
    ) -> list[Column]:
        """Record `role` as ambiguous if its candidates differ in content.

        `parse_cells` returns a column's parsed content. It is set for the roles that can have a column for each eye.
        """
        declared = getattr(self._site.layout.sheet, role)
        if declared == "":
            return []
        if isinstance(declared, dict):
            matches = {eye: self._find_declared(heading) for eye, heading in declared.items()}
            if all(len(columns) == 1 for columns in matches.values()):
                return [Column(c.index, c.title, c.name, eye, c.cells) for eye, (c,) in matches.items()]
            candidates = []
        elif declared is not None:
            candidates = self._find_declared(declared)
            if parse_cells and len(candidates) == 1 and candidates[0].eye:
                name, eye = remove_eye(candidates[0].name), candidates[0].eye
                candidates += [c for c in self._columns if c.eye not in ("", eye) and remove_eye(c.name) == name]
        else:
            candidates = find_columns()
        if parse_cells and sorted(column.eye for column in candidates) == [LEFT, RIGHT]:
            return candidates
        if len(candidates) == 1:
            return candidates
        contents = [
            (c.eye, parse_cells(c)) if parse_cells else ("", list(map(normalize_id, c.cells))) for c in candidates
        ]
        if any(content != contents[0] for content in contents) or (declared is not None and not candidates):
            self._roles.ambiguous[role] = candidates
        return candidates[:1]

    def _find_declared(self, heading: str | int) -> list[Column]:
        if isinstance(heading, int):
            return [column for column in self._columns if column.index + 1 == heading]
        return [column for column in self._columns if column.title == heading] or [
            column
            for column in self._columns
            if normalize_name(heading) in (normalize_name(column.title), normalize_name(column.name))
        ]

    def _resolve_files(self, column: Column) -> object:
        return [self._site.file_index.find_by_name(cell) or cell for cell in column.cells]

    def _resolve_labels(self, column: Column) -> object:
        return [self._parse_label(cell) or cell for cell in column.cells]

    def _has_file_names(self) -> bool:
        return any(any(map(self._site.matches_image, column.values)) for column in self._roles.files)

    def _find_fellow_eye_columns(self) -> list[Column]:
        (columns,) = self._match_headings("fellow_eye_column")
        return [column for column in columns if len(set(column.values)) * 2 > len(column.values)]

    def _find_file_columns(self) -> list[Column]:
        """Numbers count only under a known heading, since a row counter also matches `1.jpg`, `2.jpg` and so on."""
        site, tiers = self._site, self._match_headings("file_column")
        matching = [[column for column in tier if any(map(site.matches_image, column.values))] for tier in tiers]
        if any(not column.eye for column in matching[0]):
            return matching[0]
        patient_columns = [column for tier in self._match_headings("patient_column") for column in tier]
        columns = [column for column in self._get_remaining() if len(set(column.values)) > len(column.values) // 4]
        by_value = [
            column
            for column in columns
            if column.has_majority(lambda cell: not _is_number(cell))
            and any(map(site.matches_image, column.values))
            and column.has_majority(lambda cell: site.matches_image(cell) or has_image_suffix(cell))
        ]
        per_eye = [column for column in by_value if column.eye]
        by_patient = [c for c in columns if not patient_columns and c.has_majority(site.matches_patient)]
        options = [
            per_eye if len(per_eye) > 1 else [],
            matching[0],
            [column for column in by_value if column not in patient_columns],
            *matching[1:],
            *(tier for tier in tiers if not by_patient or set(tier) & set(by_patient)),
            [] if site.patient_ids else by_value,
            [column for column in by_patient if len(set(map(self._parse_label, column.values)) - {None}) < len(Label)],
        ]
        return next(filter(None, options), [])

    def _find_patient_columns(self) -> list[Column]:
        # One column can name both the patient and the file.
        tiers = ([c for c in self._columns if c.has_heading(pattern)] for pattern in HEADINGS["patient_column"])
        return next(filter(None, tiers), [])

    def _find_label_columns(self, infer_labels: bool) -> list[Column]:
        *tiers, last_tier = self._match_headings("label_column")
        remaining = self._get_remaining()
        tiers.append(last_tier if infer_labels or any(map(self.has_labels, last_tier)) else [])
        by_heading = next(filter(None, tiers), [])
        by_value = [c for c in remaining if infer_labels and self.has_label_words(c) and self.has_labels(c)]
        unnamed = [column for column in remaining if column.eye and not column.name and self.has_labels(column)]
        if len(self._roles.files) == 1 and self._has_file_names() and any(not c.eye for c in by_heading):
            return [column for column in by_heading if not column.eye]
        # A row that covers both eyes: each eye's own column takes precedence over one for the whole patient.
        for columns in (*tiers, by_value, [column for column in unnamed if self.has_label_words(column)]):
            if {column.eye for column in columns} >= {LEFT, RIGHT}:
                return [column for column in columns if column.eye]
        if by_heading and not self._has_file_names():
            fellow = [c for c in remaining if not self._roles.eye and self._may_label_fellow_eye(c, by_heading[0])]
            return unnamed + by_heading + fellow
        inferred = [] if by_heading else by_value or (unnamed if infer_labels else [])
        if inferred:
            self._roles.notes.append(
                f"Labels are read from the column {inferred[0].title!r}, which was identified by its values."
            )
        return by_heading or inferred

    def _may_label_fellow_eye(self, column: Column, label_column: Column) -> bool:
        is_under_same_heading = not column.title and column.index == label_column.index + 1
        is_named_fellow = column.has_heading(r"\w*(fellow|contralateral|othereye)\w*")
        return (is_under_same_heading or is_named_fellow) and self.has_labels(column)

    def _find_split_columns(self) -> list[Column]:
        (by_heading,) = self._match_headings("split_column")
        return by_heading or [
            column
            for column in self._get_remaining()
            if column.has_majority(parse_split)
            and (SplitName.TRAIN in map(parse_split, column.values) or column.has_heading(r"\w*(set|usage|fold|group)"))
        ]

    def _find_eye_columns(self) -> list[Column]:
        """A column of unknown codes under a heading such as `exam_eye` is selected, so that the codes are reported."""
        columns = [c for c in self._get_remaining() if not _UNRELATED_EYE_WORDS & set(split_words(c.title))]
        options = (
            [column for column in columns if re.fullmatch(HEADINGS["eye_column"][0], normalize_name(column.title))],
            [
                column
                for column in columns
                if any(map(parse_eye, column.values)) and column.has_majority(lambda c: parse_eye(c) is not None)
            ],
            list(filter(_has_eye_codes, columns)),
        )
        return next(filter(None, options), [])

    def _find_eye_phrase_columns(self) -> list[Column]:
        """Select columns of values such as `left side`. Ignoring one would apply each row's label to both eyes."""
        return [
            column
            for column in self._get_remaining()
            if not (_UNRELATED_EYE_WORDS & set(split_words(column.title)) or self.is_reader(column))
            and any(map(_mentions_eye, column.values))
            and column.has_majority(lambda c: _mentions_eye(c) or parse_eye(c) == "" or is_placeholder_id(c))
        ]

    def _infer_patient_column(self) -> None:
        roles = self._roles
        if roles.patient or roles.fellow_eye:
            return
        for column in sorted(self._get_remaining(), key=lambda column: not column.has_heading(_RECORD_ID_HEADING)):
            ids = [normalize_id(value) for value in column.values if not is_placeholder_id(value)]
            image_count, id_count = len(ids) * len(roles.files), len(set(ids))
            if not 1 < id_count < image_count <= id_count * _MAX_IMAGES_PER_PATIENT or self.has_label_words(column):
                continue
            if column.has_heading(_RECORD_ID_HEADING) and len(ids) == len(column.cells):
                roles.patient = column
                roles.notes.append(
                    f"Patient ids are read from the column {column.title!r}. If it holds no patient ids, set "
                    'patient_column under [sheet] in site.toml to another column, or to "".'
                )
                return
            if column.has_heading(_ID_HEADING) and len(roles.files) == 1:
                roles.notes.append(
                    f"The column {column.title!r} could hold patient ids. If it does, set "
                    f'patient_column = "{column.title}" under [sheet] in site.toml.'
                )
                return


def _is_number(cell: str) -> bool:
    return bool(re.fullmatch(r"[\d.,]+", cell))


def _mentions_eye(cell: str) -> bool:
    """Return whether `cell` contains an eye term other than an initial or an id prefix, as in `R. Smith` and `L12`."""
    return bool(parse_eye(cell) or find_eye(re.sub(r"(?i)\b[rl](\.\s*\w{2}|[-_ ]?\d)", "", cell)))


def _has_eye_codes(column: Column) -> bool:
    """Return whether the heading mentions the eye, and the values are a few short codes other than yes and no."""
    words, codes = set(split_words(column.title)), set(map(normalize_id, column.values))
    is_eye_heading = bool(_EYE_NOUNS & words) or {RIGHT, LEFT} <= set(map(parse_eye, words))
    is_eye_heading &= not column.has_heading(_LABEL_HINT)
    is_code = all(re.fullmatch(r"\d|(?!y$|no?$)[a-z]{1,2}", code) for code in codes)
    return is_eye_heading and (not column.eye or "=" in column.title) and is_code and 0 < len(codes) <= _MAX_EYE_CODES
