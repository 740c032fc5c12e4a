"""Class-balanced batch sampling."""

from collections.abc import Sequence

import numpy as np
from numpy.random import Generator

from glaucofed_client.data.samples import Sample
from glaucofed_client.data.splits import Split
from glaucofed_common.settings.study import TrainingSettings

Batch = list[tuple[Split, Sample]]


def sample_batches(splits: Sequence[Split], training: TrainingSettings, rng: Generator) -> list[Batch]:
    """Sample the batches of one round. The first half of each batch is positive, and the second half negative.

    Each site contributes as many samples as it would if it trained alone, half from each class. Balancing within each
    site prevents a pooled model from inferring prevalence from the camera. A site that lacks a class fills that half
    from all its training samples.

    Args:
        splits: The split of each site. Only training samples are drawn.
        training: The batch size and the number of steps.
        rng: The source of the permutations.
    """
    step_counts = [training.count_steps(len(split.train)) for split in splits]
    half_batches = []
    for is_positive, half_size in ((True, training.batch_size // 2), (False, (training.batch_size + 1) // 2)):
        class_samples: Batch = []
        for split, step_count in zip(splits, step_counts, strict=True):
            candidates = [sample for sample in split.train if sample.is_positive == is_positive] or split.train
            indices = np.resize(rng.permutation(len(candidates)), step_count * half_size).tolist()
            class_samples += [(split, candidates[index]) for index in indices]
        index_rows = rng.permutation(len(class_samples)).reshape(-1, half_size)
        half_batches.append([[class_samples[index] for index in row] for row in index_rows])
    return [positives + negatives for positives, negatives in zip(*half_batches, strict=True)]
