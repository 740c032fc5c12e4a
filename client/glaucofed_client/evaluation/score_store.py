"""A site's stored test predictions, by trial and arm."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

import numpy as np
from scipy.special import expit

from glaucofed_client.data.partition import Partition
from glaucofed_client.data.samples import Sample, create_scores
from glaucofed_client.evaluation.examples import Example
from glaucofed_common.core.enums import Arm, Label
from glaucofed_common.core.schema import ImmutableModel
from glaucofed_common.core.storage import write_csv
from glaucofed_common.models.model_file import read_card
from glaucofed_common.settings.trials import Trial
from glaucofed_common.statistics.evaluation import Predictions

REPORT_FILE = "report.html"
_PREDICTION_COLUMNS = (
    "file",
    "label",
    "patient",
    "arm",
    "probability",
    "decision",
    "logit",
    "group",
    "trial",
    "digest",
)


class _StoredPredictions(ImmutableModel):
    """The format of `scores/<arm>.json`. Values are in the order of the trial's test samples."""

    format_version: Literal[1, 2] = 2
    calibrated: tuple[float, ...]
    """The calibrated logits."""
    decisions: tuple[bool, ...]
    examples: tuple[Example, ...]
    threshold: float | None = None
    """Absent from version 1."""


def remove_example_images(directory: Path) -> None:
    """Remove the stored example crops, and the report that shows them.

    Args:
        directory: A site's run directory, or one trial's directory in it.
    """
    (directory / REPORT_FILE).unlink(missing_ok=True)
    for path in directory.glob("scores/*.json"):
        _StoredPredictions.load_json(path).model_copy(update={"examples": ()}).save_json(path)


@dataclass(frozen=True)
class ScoreStore:
    """The predictions for a site's test samples.

    Attributes:
        directory: The site's run directory.
        partition: Determines the test samples.
        remote_site: If set, the store holds the predictions of that simulated site's models instead.
    """

    directory: Path
    partition: Partition
    remote_site: str | None = None

    def has_predictions(self, trial: Trial, arm: Arm) -> bool:
        """Return whether a model's predictions are stored.

        Args:
            trial: The model's trial.
            arm: The model's arm.
        """
        return self._get_path(trial, arm).exists()

    def save_predictions(
        self, trial: Trial, arm: Arm, predictions: Predictions, examples: Sequence[Example] = ()
    ) -> None:
        """Store a model's predictions.

        Args:
            trial: The model's trial.
            arm: The model's arm.
            predictions: One prediction for each test sample of `trial`.
            examples: The thumbnails for the site's report.
        """
        _StoredPredictions(
            calibrated=tuple(predictions.scores.logits),
            decisions=tuple(map(bool, predictions.decisions)),
            examples=tuple(examples),
            threshold=predictions.threshold,
        ).save_json(self._get_path(trial, arm))

    def get_test_samples(self, trials: Sequence[Trial]) -> list[Sample]:
        """Return the concatenated test samples. No patient is tested in two trials.

        Args:
            trials: The trials, in the order of the result.
        """
        return [sample for trial in trials for sample in self.partition.get_split(trial).test]

    def load_predictions(self, trials: Sequence[Trial], arm: Arm) -> Predictions:
        """Return the predictions for `get_test_samples(trials)`. For several folds, they are out-of-fold predictions.

        Args:
            trials: The trials to concatenate.
            arm: The arm to load.
        """
        records = self._load_records(trials, arm)
        logits = np.array([logit for record in records for logit in record.calibrated])
        decisions = np.array([decision for record in records for decision in record.decisions], dtype=bool)
        return Predictions(create_scores(self.get_test_samples(trials), logits), decisions)

    def load_thresholds(self, trials: Sequence[Trial], arm: Arm) -> list[float | None]:
        """Return the threshold for each of `get_test_samples(trials)`.

        Version 1 of the store has none. It is then read from the site's own model, and is None for a shared model.

        Args:
            trials: The trials to concatenate.
            arm: The arm to load.
        """
        thresholds: list[float | None] = []
        for trial in trials:
            for record in self._load_records([trial], arm):
                threshold, model_path = record.threshold, self.directory / trial.name / f"{arm}.safetensors"
                if threshold is None and model_path.exists():
                    threshold = read_card(model_path).operating_point.threshold
                thresholds += [threshold] * len(record.decisions)
        return thresholds

    def load_examples(self, trials: Sequence[Trial], arm: Arm) -> dict[int, Example]:
        """Return the examples by their index in `get_test_samples(trials)`.

        Args:
            trials: The trials to concatenate.
            arm: The arm to load.
        """
        examples: dict[int, Example] = {}
        offset = 0
        for record in self._load_records(trials, arm):
            examples |= {offset + example.index: example for example in record.examples}
            offset += len(record.decisions)
        return examples

    def write_predictions_table(self, trials: Sequence[Trial], arms: Sequence[Arm]) -> None:
        """Write `predictions.csv`, with a row for each arm and test sample.

        Args:
            trials: The trials to include.
            arms: The arms to include.
        """
        rows = []
        for arm in arms:
            for trial in trials:
                samples, predictions = self.get_test_samples([trial]), self.load_predictions([trial], arm)
                for sample, logit, decision in zip(
                    samples, predictions.scores.logits, predictions.decisions, strict=True
                ):
                    entry, output = sample.entry, (expit(logit), Label.from_bool(decision), logit)
                    identifiers = sample.group, trial.name, sample.crop.digest
                    rows.append((str(entry.file), entry.label, entry.patient, arm, *output, *identifiers))
        write_csv(self.directory / "predictions.csv", _PREDICTION_COLUMNS, rows)

    def _load_records(self, trials: Sequence[Trial], arm: Arm) -> list[_StoredPredictions]:
        tested_trials = (trial for trial in trials if self.get_test_samples([trial]))
        return [_StoredPredictions.load_json(self._get_path(trial, arm)) for trial in tested_trials]

    def _get_path(self, trial: Trial, arm: Arm) -> Path:
        directory = self.directory / trial.name / "scores"
        return (directory / "remote" / self.remote_site if self.remote_site else directory) / f"{arm}.json"
