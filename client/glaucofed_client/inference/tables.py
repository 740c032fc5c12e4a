"""The CSV output of the commands that write one row for each input file or patient."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path

from glaucofed_common.core.output_guards import check_overwrite
from glaucofed_common.core.progress import Progress
from glaucofed_common.core.storage import write_csv

_MAX_HEADER_LENGTH = 1000


@dataclass(frozen=True)
class OutputTable:
    """A CSV file to write. Create it before processing, so that an invalid `output_path` fails early.

    Args:
        output_path: The file to write. With None, nothing is written.
        columns: The names of the row attributes to write.
        optional_columns: Further attributes, which `write_rows` appends on request.
        earlier_columns: The `columns` of an earlier release, whose table may be replaced too.

    Raises:
        GlaucofedError: If `output_path` exists, and has another header or was edited.
    """

    output_path: Path | None
    columns: Sequence[str]
    optional_columns: Sequence[str] = ()
    earlier_columns: Sequence[str] = ()

    def __post_init__(self) -> None:
        if self.output_path:
            check_overwrite(self.output_path, "a table that this command wrote", self._has_expected_header)

    def write_rows(self, rows: Iterable[object], progress: Progress, *, include_optional: bool = False) -> None:
        """Write the table.

        Args:
            rows: Objects with an attribute for each column. The items of a tuple share one cell.
            progress: Receives a note if the previous file is backed up.
            include_optional: Whether to write `optional_columns` too.
        """
        if not self.output_path:
            return
        columns = [*self.columns, *(self.optional_columns if include_optional else ())]
        cells = ([_join_items(getattr(row, column)) for column in columns] for row in rows)
        if backup_path := write_csv(self.output_path, columns, cells):
            progress.note(f"The previous {self.output_path} may have been edited, so it is kept as {backup_path}.")

    def _has_expected_header(self, path: Path) -> bool:
        with path.open(encoding="utf-8-sig", errors="replace") as file:
            header = file.readline(_MAX_HEADER_LENGTH).rstrip("\n").split(",")
        return any(
            header in (list(columns), [*columns, *self.optional_columns])
            for columns in (self.columns, self.earlier_columns or self.columns)
        )


def _join_items(value: object) -> object:
    return "; ".join(value) if isinstance(value, tuple) else value
