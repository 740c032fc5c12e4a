"""Score a labelled dataset's samples with a model file, by image and by patient."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import PurePosixPath
from typing import Self

import numpy as np

from glaucofed_client.compute.executor import INFERENCE_BATCH_SIZE
from glaucofed_client.data.samples import Sample, create_scores
from glaucofed_client.data.site import SiteDataset
from glaucofed_client.imaging.errors import ImageRejection
from glaucofed_client.inference.predictor import Predictor
from glaucofed_client.labels.entries import Entry, Excluded
from glaucofed_client.labels.patient_lists import identify_patients
from glaucofed_common.core.enums import Label
from glaucofed_common.core.progress import Progress
from glaucofed_common.statistics.scores import Floats, Scores


def score_samples(predictor: Predictor, dataset: SiteDataset, samples: Sequence[Sample], progress: Progress) -> Scores:
    """Return the uncalibrated scores of samples.

    Args:
        predictor: The model.
        dataset: The dataset, loaded with the model's preprocessing.
        samples: At least one of its samples.
        progress: Receives the progress of scoring.
    """
    input_size, digests = predictor.card.preprocessing.input_size, [sample.crop.digest for sample in samples]
    logits = [
        predictor.predict_logits(dataset.cache.load_pixels(digests[start : start + INFERENCE_BATCH_SIZE], input_size))
        for start in progress.track("Scoring batches", range(0, len(samples), INFERENCE_BATCH_SIZE))
    ]
    return create_scores(samples, np.concatenate(logits))


@dataclass(frozen=True)
class LabelledImages:
    """A dataset's patients as `refer` identifies them, including their labelled images that give no crop."""

    patients: Mapping[PurePosixPath, str]
    failed_entries: Sequence[Entry]
    positive_patients: frozenset[str]
    """The patients with a glaucoma label on any image."""

    @classmethod
    def from_dataset(cls, dataset: SiteDataset, progress: Progress) -> Self:
        """Identify the patients.

        Args:
            dataset: A labelled dataset.
            progress: Receives notes on patient ids that are merged or read from paths.
        """
        failed_entries = [
            entry
            for entry in dataset.exclusions
            if entry.label and (isinstance(entry.problem, ImageRejection) or entry.problem == Excluded.MISSING)
            if str(entry.file) != entry.patient
            or entry.problem != Excluded.MISSING  # A row of a patient names no file.
        ]
        entries = [*(sample.entry for sample in dataset.samples), *failed_entries]
        patient_list = identify_patients(entries)
        patients = patient_list.names
        if dataset.has_patient_ids or len(set(patients.values())) < len(patients):
            for note in patient_list.notes:
                progress.note(f"For results by patient: {note}")
        positive_patients = frozenset(patients[entry.file] for entry in entries if entry.label == Label.GLAUCOMA)
        return cls(patients, failed_entries, positive_patients)

    def get_patient_scores(self, samples: Sequence[Sample], logits: Floats) -> Scores:
        """Return each patient's highest logit, which decides whether the patient is referred.

        A patient whose images with glaucoma all failed is omitted: the other eye's score would lower the threshold.

        Args:
            samples: Samples of the dataset.
            logits: One value for each sample.
        """
        names, indices = np.unique([self.patients[sample.entry.file] for sample in samples], return_inverse=True)
        max_logits = np.full(len(names), -np.inf)
        np.maximum.at(max_logits, indices, logits)
        is_positive = np.bincount(indices, [sample.is_positive for sample in samples]) > 0
        scores = Scores(max_logits, is_positive, np.arange(len(names)))
        return scores.select_rows(is_positive == np.isin(names, list(self.positive_patients)))
