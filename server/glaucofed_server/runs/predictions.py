"""The per-image test scores in a simulated run's site directories. A deployed run has none."""

import csv
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from pydantic import BaseModel, FiniteFloat, ValidationError

from glaucofed_common.core.enums import Arm, Label
from glaucofed_common.core.storage import is_edited
from glaucofed_common.statistics.scores import Scores
from glaucofed_server.runs.run_directory import RunDirectory

TestSet = tuple[tuple[str, Label], ...]
"""The identifier and the label of each test image, sorted."""


class _Row(BaseModel):
    """The columns of `predictions.csv` that a comparison reads. Version 0.2.0 and earlier wrote no `digest`."""

    file: str
    label: Label
    arm: Arm
    logit: FiniteFloat
    group: int
    digest: str = ""

    def get_key(self, *, by_digest: bool) -> tuple[str, Label]:
        return self.digest if by_digest else self.file, self.label


@dataclass(frozen=True)
class SitePredictions:
    """One site's `predictions.csv`, by arm."""

    rows_by_arm: Mapping[Arm, list[_Row]]

    @property
    def has_digests(self) -> bool:
        return all(row.digest for rows in self.rows_by_arm.values() for row in rows)

    def get_test_set(self, *, by_digest: bool) -> TestSet:
        """Return the test images, which are the same in every arm.

        Args:
            by_digest: Identify an image by its content instead of its file name.
        """
        rows = next(iter(self.rows_by_arm.values()), [])
        return tuple(sorted(row.get_key(by_digest=by_digest) for row in rows))

    def create_scores(self, arm: Arm, patient_indices: dict[str, int], *, by_digest: bool) -> Scores:
        """Return an arm's calibrated scores, in the order of `get_test_set`.

        Args:
            arm: An arm of the run.
            patient_indices: The index of each patient, by the lowest identifier among the patient's images. New
                patients are added, so runs that share this mapping get the same indices.
            by_digest: As in `get_test_set`.
        """
        rows = sorted(self.rows_by_arm[arm], key=lambda row: row.get_key(by_digest=by_digest))
        patient_keys = {row.group: row.get_key(by_digest=by_digest)[0] for row in reversed(rows)}
        return Scores(
            np.array([row.logit for row in rows]),
            np.array([row.label == Label.GLAUCOMA for row in rows]),
            np.array([patient_indices.setdefault(patient_keys[row.group], len(patient_indices)) for row in rows]),
        )


def load_site_predictions(run_path: Path, site_name: str) -> SitePredictions | None:
    """Read a site's `predictions.csv`, or return None if it is missing, edited or invalid.

    Args:
        run_path: The run directory.
        site_name: A site of the run.
    """
    path = RunDirectory(run_path).get_site_directory(site_name) / "predictions.csv"
    if not path.is_file() or is_edited(path):
        return None
    rows_by_arm = defaultdict(list)
    try:
        with path.open(encoding="utf-8", newline="") as file:
            for row in map(_Row.model_validate, csv.DictReader(file)):
                rows_by_arm[row.arm].append(row)
    except (ValidationError, UnicodeDecodeError, csv.Error):
        return None
    return SitePredictions(rows_by_arm)
