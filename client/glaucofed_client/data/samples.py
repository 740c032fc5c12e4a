"""The usable labelled image, and operations on sequences of them."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import numpy as np
from scipy.cluster.hierarchy import DisjointSet

from glaucofed_client.labels.entries import Entry
from glaucofed_client.labels.normalization import normalize_id
from glaucofed_client.photographs.cache import CachedCrop
from glaucofed_common.core.enums import Label
from glaucofed_common.statistics.scores import Floats, Scores

# Ledgers store these prefixes, and they are hashed into the order of assignment. They must not change.
PATIENT_KEY_PREFIX = "patient:"
IMAGE_KEY_PREFIX = "photograph:"


@dataclass(frozen=True, slots=True)
class Sample:
    """A labelled image with a cached crop."""

    entry: Entry
    crop: CachedCrop
    group: int = 0
    """The patient's index within the site. Samples that a patient id or a duplicate image links have equal values."""

    @property
    def is_positive(self) -> bool:
        """Whether the label is glaucoma."""
        return self.entry.label == Label.GLAUCOMA

    @property
    def keys(self) -> tuple[str, ...]:
        """The keys of the sample in a ledger: the patient key, if there is a patient id, and then the image key."""
        image_key = IMAGE_KEY_PREFIX + self.crop.digest
        return (format_patient_key(self.entry.patient), image_key) if self.entry.patient else (image_key,)


def format_patient_key(patient_id: str) -> str:
    """Return the ledger key of a patient.

    Args:
        patient_id: The id in any spelling. It is normalized.
    """
    return PATIENT_KEY_PREFIX + normalize_id(patient_id)


def create_scores(samples: Sequence[Sample], logits: Floats) -> Scores:
    """Combine logits with the labels and patient indices of their samples.

    Args:
        samples: The samples that were scored.
        logits: One value for each sample.
    """
    labels = np.array([sample.is_positive for sample in samples], dtype=bool)
    return Scores(logits, labels, np.array([sample.group for sample in samples], dtype=np.intp))


def create_label_scores(samples: Sequence[Sample]) -> Scores:
    """Return scores with zero logits, for checks that need only the labels and the patients.

    Args:
        samples: The samples to describe.
    """
    return create_scores(samples, np.zeros(len(samples)))


def count_patients(samples: Iterable[Sample]) -> int:
    """Return the number of distinct `Sample.group` values.

    Args:
        samples: Samples of one site.
    """
    return len({sample.group for sample in samples})


def find_connected_digests(samples: Sequence[Sample], pairs: Iterable[tuple[str, str]]) -> dict[str, int]:
    """Return the index of the connected component of each image digest.

    Args:
        samples: The nodes of the graph. Components are numbered in order of their first sample.
        pairs: The edges, as digests of `samples`.
    """
    components = DisjointSet(sample.crop.digest for sample in samples)
    for first, second in pairs:
        components.merge(first, second)
    indices: dict[str, int] = {}
    return {digest: indices.setdefault(components[digest], len(indices)) for digest in list(components)}
