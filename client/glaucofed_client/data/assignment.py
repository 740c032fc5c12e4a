"""Seeded, stratified assignment of patients to splits. A stored assignment is never changed."""

import hashlib
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass

import numpy as np

_UNASSIGNED = -1


@dataclass(frozen=True)
class PatientGroup:
    """Samples that must be in the same split."""

    keys: frozenset[str]
    """The patient keys and image keys of all its samples."""
    is_positive: bool
    """Whether any of its samples is labelled glaucoma."""


def find_reassigned_keys(sample_keys: Iterable[Sequence[str]], stored_splits: Mapping[str, int]) -> set[str]:
    """Return the patient keys whose stored split is that of none of the patient's stored images.

    Such an id was reassigned to another patient, so only the images determine the split.

    Args:
        sample_keys: `Sample.keys` of each sample.
        stored_splits: The split index of each key that was assigned before.
    """
    splits_by_patient = defaultdict(set)
    for *patient_keys, image_key in sample_keys:
        for patient_key in patient_keys:
            if patient_key in stored_splits and image_key in stored_splits:
                splits_by_patient[patient_key].add(stored_splits[image_key])
    return {key for key, splits in splits_by_patient.items() if stored_splits[key] not in splits}


def assign_groups(
    groups: Sequence[PatientGroup], ratio: Sequence[int], seed: int, stored_splits: Mapping[str, int]
) -> list[int]:
    """Return the split index of each group.

    A group with stored keys gets their lowest split index. Each remaining group, in a seeded order, goes to the split
    that is furthest below its target count for the group's class. The last such split wins a tie.

    Args:
        groups: The groups to assign. Their order does not affect the result.
        ratio: The relative size of each split.
        seed: The seed of the order.
        stored_splits: The split index of each key that was assigned before.
    """
    fractions = np.array(ratio) / sum(ratio)
    counts = np.zeros((2, len(ratio)))
    split_indices = [
        min((stored_splits[key] for key in group.keys if key in stored_splits), default=_UNASSIGNED) for group in groups
    ]
    for group, split_index in zip(groups, split_indices, strict=True):
        if split_index >= 0:
            counts[int(group.is_positive), split_index] += 1
    unassigned_indices = [index for index, split_index in enumerate(split_indices) if split_index < 0]
    for index in sorted(unassigned_indices, key=lambda index: _hash_group(groups[index], seed)):
        class_counts = counts[int(groups[index].is_positive)]
        deficits = np.round(fractions * (class_counts.sum() + 1) - class_counts, 9)
        split_indices[index] = int(np.flatnonzero(deficits == deficits.max())[-1])
        class_counts[split_indices[index]] += 1
    return split_indices


def _hash_group(group: PatientGroup, seed: int) -> bytes:
    return hashlib.sha256(ascii((seed, min(group.keys))).encode()).digest()
