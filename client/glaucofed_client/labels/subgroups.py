"""Parse the additional columns of a label sheet: subgroups, measurements and human readers' grades."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np
import pandas as pd

from glaucofed_client.labels.entries import Entry
from glaucofed_client.labels.layout import EXCLUDE, SITE_FILE, Layout
from glaucofed_client.labels.normalization import normalize_name, normalize_text
from glaucofed_common.core.enums import Label
from glaucofed_common.core.errors import GlaucofedError, format_list
from glaucofed_common.core.state import Mask
from glaucofed_common.statistics.evaluation import CategoricalColumn
from glaucofed_common.statistics.scores import Floats

_MAX_CATEGORY_COUNT = 12
_READER_HEADING = r"(reader|grader|rater)\w*"


@dataclass(frozen=True)
class SampleMetadata:
    """The columns that a site has selected for reporting, by heading. Each column has a value for each sample.

    Attributes:
        categories: The subgroup columns.
        numbers: The subgroup columns that are numeric.
        grades: The readers' columns.
    """

    categories: dict[str, CategoricalColumn]
    numbers: dict[str, Floats]
    grades: dict[str, Floats]

    @classmethod
    def from_entries(cls, entries: Sequence[Entry], layout: Layout) -> Self:
        """Parse the columns that `layout.subgroups` and `layout.readers` select.

        Args:
            entries: All labelled entries of the site, so that categories do not depend on the split.
            layout: The site's settings.

        Raises:
            GlaucofedError: If a selected column does not exist, or a reader's grades are neither labels nor numbers.
        """
        headings = list(dict.fromkeys(heading for entry in entries for heading in entry.details))

        def get_cells(heading: str) -> list[str]:
            return [entry.details.get(heading, "") for entry in entries]

        def find_heading(requested: str) -> str:
            for heading in headings:
                if normalize_name(heading) == normalize_name(requested):
                    return heading
            raise GlaucofedError(
                f"{SITE_FILE} names a column {requested!r}, which does not exist. Set subgroups and readers to "
                f"columns among: {', '.join(headings)}."
            )

        columns = {heading: get_cells(heading) for heading in map(find_heading, layout.subgroups if entries else ())}
        readers = [heading for heading in headings if re.fullmatch(_READER_HEADING, normalize_name(heading))]
        if layout.readers is not None and entries:
            readers = list(map(find_heading, layout.readers))
        is_positive = np.array([entry.label == Label.GLAUCOMA for entry in entries], dtype=bool)
        return cls(
            categories={heading: _parse_categories(cells, is_positive) for heading, cells in columns.items()},
            numbers={
                heading: values for heading in columns if (values := _parse_numbers(columns[heading])) is not None
            },
            grades={heading: _parse_grades(heading, get_cells(heading), entries, layout) for heading in readers},
        )

    def select_rows(self, indices: Sequence[int]) -> Self:
        """Return a subset with the same categories and column types.

        Args:
            indices: Positions in the entries from which this instance was created.
        """
        rows = np.array(indices, dtype=np.intp)
        return type(self)(
            categories={
                heading: CategoricalColumn(
                    {value: mask[rows] for value, mask in column.masks.items()}, column.is_positive_only
                )
                for heading, column in self.categories.items()
            },
            numbers={heading: values[rows] for heading, values in self.numbers.items()},
            grades={heading: values[rows] for heading, values in self.grades.items()},
        )


def _parse_categories(cells: Sequence[str], is_positive: Mask) -> CategoricalColumn:
    """Create a category for each distinct value.

    Above `_MAX_CATEGORY_COUNT` values, a numeric column is divided in two at its rounded median, and a text column,
    such as one of names, has no categories. If no category has both classes, the column holds disease stages.
    """
    masks: dict[str, Mask] = {}
    cells = list(map(normalize_text, cells))
    if len(distinct_values := sorted(set(cells) - {""})) <= _MAX_CATEGORY_COUNT:
        masks = {value: np.array(cells) == value for value in distinct_values}
    elif (numbers := _parse_numbers(cells)) is not None:
        threshold = float(f"{np.nanmedian(numbers):.2g}")
        masks = {f"under {threshold:g}": numbers < threshold, f"{threshold:g} or more": numbers >= threshold}
    if any(0 < is_positive[mask].sum() < mask.sum() for mask in masks.values()):
        return CategoricalColumn(masks, is_positive_only=False)
    positive_masks = {value: mask for value, mask in masks.items() if is_positive[mask].any()}
    return CategoricalColumn(positive_masks, is_positive_only=True)


def _parse_numbers(cells: Sequence[str]) -> Floats | None:
    """Return None unless most non-empty cells are numbers. Any other cell, such as "n/a", becomes NaN."""
    series = pd.Series(list(map(normalize_text, cells)), dtype=str).str.replace(",", ".")
    numbers = pd.to_numeric(series, errors="coerce").to_numpy(dtype=float)
    is_finite = np.isfinite(numbers)
    return np.where(is_finite, numbers, np.nan) if is_finite.sum() > (series != "").sum() / 2 else None


def _parse_grades(heading: str, cells: Sequence[str], entries: Sequence[Entry], layout: Layout) -> Floats:
    """Return 1 for glaucoma and 0 for normal, or a numeric scale that increases with the likelihood of glaucoma."""
    labels = {cell: layout.labels.parse_label(cell) if cell else EXCLUDE for cell in set(cells)}
    if None not in labels.values():
        return np.array([np.nan if labels[c] == EXCLUDE else labels[c] == Label.GLAUCOMA for c in cells], float)
    if (numbers := _parse_numbers(cells)) is not None:
        return numbers
    unknown = (f"{entry.file}: {cell!r}" for entry, cell in zip(entries, cells, strict=True) if not labels[cell])
    raise GlaucofedError(
        f"The reader's column {heading!r} has grades that are neither labels nor numbers:{format_list(unknown)}\n"
        f"Map or exclude them under [labels] in {SITE_FILE}, or set readers = [] there."
    )
