"""The `svm` and `forest` arms: scikit-learn classifiers on the pixels of all sites' crops."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from scipy.special import logit
from sklearn.ensemble import RandomForestClassifier
from sklearn.svm import SVC

from glaucofed_client.data.samples import Sample, create_scores
from glaucofed_client.data.splits import Split
from glaucofed_client.federation.context import SiteContext
from glaucofed_client.imaging.transforms import convert_to_tensor, normalize_images
from glaucofed_common.core.enums import Arm
from glaucofed_common.models.card import RunContext
from glaucofed_common.settings.study import Study
from glaucofed_common.statistics.evaluation import Predictions
from glaucofed_common.statistics.scores import Scores
from glaucofed_common.statistics.selection import (
    RoundMetrics,
    ValidationResult,
    compute_operating_point,
    select_best_round,
)
from glaucofed_common.wire.replies import Trained

_INPUT_SIZE = 32
_BATCH_SIZE = 256
# The cost of fitting an RBF kernel is quadratic in the sample count.
_MAX_TRAINING_SAMPLES = 10_000


def run_classical_arm(context: RunContext, arm: Arm, sites: Sequence[SiteContext]) -> Trained:
    """Fit the arm's candidate classifiers, select one on the validation sets, and store its test predictions.

    Each candidate is recorded as one round, so the selection rule is the same as for a network. No model is saved.

    Args:
        context: The study and the trial.
        arm: `Arm.SVM` or `Arm.FOREST`.
        sites: Every site. Those with training samples in the trial supply the training and validation data.
    """
    study, trial = context.study, context.trial
    splits = [split for site in sites if (split := site.get_split(trial)).train]
    pooled_samples = [(split, sample) for split in splits for sample in split.train]
    indices = np.random.default_rng(study.seed).permutation(len(pooled_samples))[:_MAX_TRAINING_SAMPLES]
    selected_samples = [pooled_samples[index] for index in indices]
    features = np.concatenate([_load_features(split, [sample]) for split, sample in selected_samples])
    labels = [sample.is_positive for _, sample in selected_samples]
    classifiers = [classifier.fit(features, labels) for classifier in _create_candidates(arm, study)]
    validation_scores = [
        {split.site_name: _predict_scores(classifier, split, split.validation) for split in splits}
        for classifier in classifiers
    ]
    rounds = tuple(
        RoundMetrics(
            number=number,
            steps=0,
            validation={name: ValidationResult.from_scores(scores) for name, scores in scores_by_site.items()},
        )
        for number, scores_by_site in enumerate(validation_scores, start=1)
    )
    best_number = select_best_round(rounds).number
    operating_point = compute_operating_point(list(validation_scores[best_number - 1].values()))
    for site in sites:
        test_samples = site.score_store.get_test_samples([trial])
        scores = _predict_scores(classifiers[best_number - 1], site.get_split(trial), test_samples)
        site.score_store.save_predictions(trial, arm, Predictions.from_scores(operating_point, scores))
    return Trained(rounds=rounds, chosen=best_number, operating_point=operating_point)


def _create_candidates(arm: Arm, study: Study) -> list[Any]:
    """The last candidate is selected if the validation sets are too small to compare them."""
    if arm == Arm.SVM:
        return [SVC(C=penalty, kernel="rbf", class_weight="balanced") for penalty in (10, 1)]
    return [RandomForestClassifier(study.forest_trees, class_weight="balanced", random_state=study.seed, n_jobs=-1)]


def _load_features(split: Split, samples: Sequence[Sample]) -> NDArray[np.float32]:
    images = convert_to_tensor(split.load_pixels(samples, _INPUT_SIZE), torch.device("cpu"))
    return normalize_images(images).flatten(1).numpy()


def _predict_scores(classifier: Any, split: Split, samples: Sequence[Sample]) -> Scores:
    logits = np.empty(len(samples))
    for start in range(0, len(samples), _BATCH_SIZE):
        batch = slice(start, start + _BATCH_SIZE)
        features = _load_features(split, samples[batch])
        if isinstance(classifier, SVC):
            logits[batch] = classifier.decision_function(features)
        else:
            # The forest's threads sum the trees' outputs in any order. Rounding makes the result deterministic.
            probabilities = classifier.predict_proba(features)[:, 1].round(9)
            logits[batch] = logit(np.clip(probabilities, 1e-4, 1 - 1e-4))
    return create_scores(samples, logits)
