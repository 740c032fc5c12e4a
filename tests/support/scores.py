"""Generated scores with a known AUC."""

import numpy as np

from glaucofed_common.statistics.scores import Scores

# (positive patients, negative patients, images per patient)
SAMPLE_SIZES = [(60, 60, 1), (35, 25, 3), (8, 4, 1)]


def sample_binormal_scores(rng, positive_count, negative_count, separation=1.5, images_per_patient=1):
    """The true AUC is ndtr(separation / √2). The logits of one patient have a correlation of 0.7."""
    patient_count = positive_count + negative_count
    patient_indices = np.repeat(np.arange(patient_count), images_per_patient)
    patient_noise = rng.normal(size=patient_count)[patient_indices]
    noise = 0.7**0.5 * patient_noise + 0.3**0.5 * rng.normal(size=len(patient_indices))
    is_positive = patient_indices < positive_count
    return Scores(noise + separation * is_positive, is_positive, patient_indices)


def create_independent_scores(logits, labels):
    """Each image has its own patient."""
    return Scores(np.array(logits, dtype=float), np.array(labels, dtype=bool), np.arange(len(labels)))


def compute_coverage(estimates, ground_truth):
    """Return the fraction of the intervals that contain `ground_truth`."""
    return np.mean([estimate.low <= ground_truth <= estimate.high for estimate in estimates])
