"""A site's HTML report. It shows patients' images, so it stays in the site's run directory."""

from collections.abc import Mapping, Sequence
from pathlib import PurePosixPath

from scipy.special import expit

from glaucofed_client.data.samples import Sample
from glaucofed_client.evaluation.examples import EXAMPLES_PER_OUTCOME, Example, sort_by_confidence
from glaucofed_client.evaluation.exclusions import is_ungradable
from glaucofed_client.evaluation.score_store import REPORT_FILE, ScoreStore
from glaucofed_client.labels.entries import Entry
from glaucofed_common.core.storage import write_atomically
from glaucofed_common.core.templates import render_template
from glaucofed_common.models.card import RunContext
from glaucofed_common.settings.trials import Trial
from glaucofed_common.statistics.diagnostics import get_evaluation_warnings
from glaucofed_common.statistics.evaluation import EvaluationResults, Predictions

# The label and the decision of each gallery.
_OUTCOMES_BY_TITLE = {
    "Wrong: glaucoma missed": (True, False),
    "Wrong: normal eyes flagged": (False, True),
    "Right: glaucoma found": (True, True),
    "Right: normal eyes cleared": (False, False),
}


def write_site_report(
    site_name: str,
    context: RunContext,
    score_store: ScoreStore,
    trials: Sequence[Trial],
    results: EvaluationResults,
    reader_names: Sequence[str],
) -> None:
    """Write the report into the directory of `score_store`.

    Args:
        site_name: The site's name.
        context: The run. The galleries show the study's leading arm.
        score_store: The site's predictions.
        trials: The trials to report together.
        results: The site's results, with no group withheld.
        reader_names: The names of the human readers, in the order in which the study's report numbers them.
    """
    arm, samples = context.study.leading_arm, score_store.get_test_samples(trials)
    predictions = {model_arm: score_store.load_predictions(trials, model_arm) for model_arm in results.performance}
    thresholds = {model_arm: score_store.load_thresholds(trials, model_arm) for model_arm in predictions}
    examples = score_store.load_examples(trials, arm)
    warnings = [
        (model_arm, message)
        for model_arm, performance in results.performance.items()
        for message in get_evaluation_warnings(performance.auc, performance.get_confusion_counts())
    ]
    html = render_template(
        __package__,
        "site_report.html",
        site_name=site_name,
        synthetic=context.synthetic,
        arm=arm,
        results=results,
        warnings=warnings,
        study_name=context.study.name,
        trial_count=sum(bool(score_store.get_test_samples([trial])) for trial in trials),
        thresholds=thresholds,
        errors={name: _list_errors(samples, predictions[name], thresholds[name]) for name in predictions},
        galleries=_create_galleries(samples, predictions[arm], examples) if examples else {},
        ungradable_entries=list(filter(is_ungradable, score_store.partition.get_split(trials[0]).exclusions)),
        reader_names=reader_names,
    )
    write_atomically(score_store.directory / REPORT_FILE, html)


def _list_errors(
    samples: Sequence[Sample], predictions: Predictions, thresholds: Sequence[float | None]
) -> list[tuple[Entry, float, float | None]]:
    """Return the entry, probability and threshold of each false negative and then each false positive, worst first."""
    return [
        (samples[index].entry, expit(predictions.scores.logits[index]), thresholds[index])
        for is_positive in (True, False)
        for index in sort_by_confidence(predictions, is_positive=is_positive, decision=not is_positive)
    ]


def _create_galleries(
    samples: Sequence[Sample], predictions: Predictions, examples: Mapping[int, Example]
) -> dict[str, tuple[list[tuple[PurePosixPath, float, Example]], int]]:
    """Return, by title, the file, probability and thumbnails of each example, and the outcome's number of images."""
    galleries = {}
    for title, (is_positive, decision) in _OUTCOMES_BY_TITLE.items():
        indices = sort_by_confidence(predictions, is_positive=is_positive, decision=decision)
        gallery = [
            (samples[index].entry.file, expit(predictions.scores.logits[index]), examples[index])
            for index in indices[:EXAMPLES_PER_OUTCOME]
            if index in examples
        ]
        galleries[title] = gallery, len(indices)
    return galleries
