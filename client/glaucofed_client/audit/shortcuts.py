"""Measure how well an image's size, mean colour or padding alone predicts its label."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from glaucofed_client.data.samples import Sample, create_scores
from glaucofed_common.statistics.auc import estimate_auc
from glaucofed_common.statistics.estimates import Estimate

_FEATURE_NAMES = ("width", "height", "mean red", "mean green", "mean blue", "padding")
_MIN_PREDICTIVE_AUC = 0.65


@dataclass(frozen=True)
class Shortcut:
    """A feature that is unrelated to the disease, and its AUC."""

    name: str
    auc: Estimate
    """The AUC of the feature or of its negation, whichever is higher."""
    higher_in_glaucoma: bool

    @property
    def is_predictive(self) -> bool:
        """Whether the AUC is high enough for a warning, and its interval excludes 0.5."""
        return self.auc.value >= _MIN_PREDICTIVE_AUC and self.auc.low > 0.5


def measure_shortcuts(samples: Sequence[Sample]) -> list[Shortcut]:
    """Return each feature's result, in descending order of AUC.

    Args:
        samples: The samples of one site. The result is empty unless they have both classes.
    """
    features = np.array([(*sample.crop.appearance, sample.crop.padding) for sample in samples])
    shortcuts = []
    for name, values in zip(_FEATURE_NAMES, features.reshape(-1, len(_FEATURE_NAMES)).T, strict=True):
        auc, negated_auc = estimate_auc(create_scores(samples, values)), estimate_auc(create_scores(samples, -values))
        if auc and negated_auc:
            is_higher = auc.value >= 0.5
            shortcuts.append(Shortcut(name, auc if is_higher else negated_auc, higher_in_glaucoma=is_higher))
    return sorted(shortcuts, key=lambda shortcut: -shortcut.auc.value)
