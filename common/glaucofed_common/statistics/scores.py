"""Per-image model outputs. They never leave a site."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np
from numpy.typing import NDArray

from glaucofed_common.core.state import Mask

Floats = NDArray[np.float64]
Indices = NDArray[np.intp]


@dataclass(frozen=True)
class Scores:
    """Parallel arrays with one row for each image."""

    logits: Floats
    is_positive: Mask
    """The ground truth: True for glaucoma."""
    patient_indices: Indices
    """Images of the same patient have the same index."""

    @classmethod
    def concatenate(cls, parts: Sequence[Self]) -> Self:
        """Return the rows of all `parts`, in order.

        Args:
            parts: At least one set of scores, whose patient indices have the same meaning.
        """
        return cls(
            np.concatenate([part.logits for part in parts]),
            np.concatenate([part.is_positive for part in parts]),
            np.concatenate([part.patient_indices for part in parts]),
        )

    def __len__(self) -> int:
        return len(self.logits)

    @property
    def has_both_classes(self) -> bool:
        return bool(self.is_positive.any() and not self.is_positive.all())

    def select_rows(self, rows: Mask | Indices) -> Self:
        """Return the subset that `rows`, a boolean mask or an array of indices, selects.

        Args:
            rows: The rows to keep.
        """
        return type(self)(self.logits[rows], self.is_positive[rows], self.patient_indices[rows])

    def split_by_class(self) -> tuple[Self, Self]:
        """Return the positive rows and the negative rows."""
        return self.select_rows(self.is_positive), self.select_rows(~self.is_positive)

    def count_patients(self) -> int:
        """Return the number of distinct patients."""
        return len(np.unique(self.patient_indices))

    def count_patients_by_class(self) -> tuple[int, int]:
        """Return the numbers of patients with a positive image and with a negative image. A patient can be in both."""
        positives, negatives = self.split_by_class()
        return positives.count_patients(), negatives.count_patients()
