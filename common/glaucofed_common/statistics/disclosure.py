"""Disclosure control: no statistic that leaves a site may describe fewer patients than the minimum group size."""

from collections.abc import Mapping
from dataclasses import dataclass
from itertools import groupby

import numpy as np

from glaucofed_common.core.state import Mask
from glaucofed_common.statistics.histograms import MAX_BIN_COUNT, Bin, Histogram
from glaucofed_common.statistics.scores import Scores


@dataclass
class DisclosureControl:
    """Makes every decision to send or withhold a statistic."""

    min_group_size: int
    """The minimum number of patients, from the `smallest_group` setting."""
    has_withheld: bool = False
    """Whether this instance has rejected any group."""

    def allows_group(self, scores: Scores) -> bool:
        """Return whether a statistic of `scores` may be sent. An empty group discloses nothing, and is allowed.

        Args:
            scores: A model's outputs, with the label and patient of each image.
        """
        return self.allows_patient_count(scores.count_patients())

    def allows_patient_count(self, patient_count: int) -> bool:
        """Apply `allows_group` to a group that has no scores.

        Args:
            patient_count: The number of patients in the group.
        """
        is_allowed = self._has_enough_patients(patient_count)
        self.has_withheld |= not is_allowed
        return is_allowed

    def allows_each_class(self, scores: Scores) -> bool:
        """Apply `allows_group` to each class of `scores`.

        Statistics that separate the classes need this: a sensitivity or AUC on one patient is that patient's result.

        Args:
            scores: A model's outputs, with the label and patient of each image.
        """
        return all(map(self.allows_group, scores.split_by_class()))

    def create_histogram(self, scores: Scores) -> Histogram:
        """Bin `scores` so that each bin has `min_group_size` patients or more. A smaller class gets no bins.

        Args:
            scores: A model's outputs, with the label and patient of each image.
        """
        positive_bins, negative_bins = (
            self._create_bins(class_scores) if self.allows_group(class_scores) else ()
            for class_scores in scores.split_by_class()
        )
        return Histogram(glaucoma=positive_bins, normal=negative_bins)

    def filter_subgroups(self, scores: Scores, groups: Mapping[str, Mask]) -> dict[str, Mask]:
        """Return the non-empty groups that pass `allows_each_class`.

        The images outside the returned groups must pass too, because their statistics follow by subtraction from the
        totals. The smallest groups are withheld until they do.

        Args:
            scores: All test images.
            groups: The mask of each subgroup, by name.
        """

        def allows_mask(mask: Mask) -> bool:
            return self.allows_each_class(scores.select_rows(mask))

        allowed_groups = {name: mask for name, mask in groups.items() if mask.any() and allows_mask(mask)}
        while allowed_groups and not allows_mask(~np.logical_or.reduce(list(allowed_groups.values()))):
            del allowed_groups[min(allowed_groups, key=lambda name: allowed_groups[name].sum())]
        return allowed_groups

    def _has_enough_patients(self, patient_count: int) -> bool:
        return not 0 < patient_count < self.min_group_size

    def _create_bins(self, scores: Scores) -> tuple[Bin, ...]:
        bin_indices: list[list[int]] = []
        pending_indices: list[int] = []
        for _, tied_indices in groupby(np.argsort(scores.logits).tolist(), key=lambda index: scores.logits[index]):
            pending_indices += tied_indices
            has_enough_images = len(pending_indices) * MAX_BIN_COUNT >= len(scores)
            if has_enough_images and self._has_enough_patients(len(set(scores.patient_indices[pending_indices]))):
                bin_indices.append(pending_indices)
                pending_indices = []
        if bin_indices:
            bin_indices[-1] += pending_indices
        groups = (scores.logits[indices] for indices in bin_indices)
        return tuple(Bin(count=len(group), mean=float(group.mean()), spread=float(group.std())) for group in groups)
