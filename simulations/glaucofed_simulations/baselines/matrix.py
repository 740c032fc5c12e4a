"""Each site's own models on every site's test set, paired with the shared models. Only a simulation can do this."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from itertools import product

from glaucofed_client.evaluation.score_store import ScoreStore
from glaucofed_client.federation.context import SiteContext
from glaucofed_common.core.enums import MEAN, Arm
from glaucofed_common.core.progress import Progress
from glaucofed_common.models.card import RunContext
from glaucofed_common.models.model_file import read_weights
from glaucofed_common.settings.trials import SITE_MODEL_ARMS
from glaucofed_common.statistics.auc import estimate_auc
from glaucofed_common.statistics.comparisons import compute_mean_auc_difference
from glaucofed_common.statistics.estimates import Estimate
from glaucofed_common.statistics.scores import Scores
from glaucofed_server.runs.summary import MatrixCell, RemoteDifference, Summary

_SHARED_MODEL_ARMS = (Arm.FEDERATED, Arm.CORE)


def add_matrix(summary: Summary, sites: Sequence[SiteContext], progress: Progress) -> Summary:
    """Return `summary` with its `matrix` and `remote_differences`, unless the study has `matrix = false`.

    Predictions are stored at the tested site, so an interrupted call resumes. Under `kfold`, each fold's models score
    that fold's patients.

    Args:
        summary: A finished study with its final `findings`. A site without a test AUC there gets none here.
        sites: Every simulated site.
        progress: Receives the number of finished models.
    """
    study, trials = summary.context.study, [record.trial for record in summary.records]
    site_arms = [arm for arm in study.arms if arm in SITE_MODEL_ARMS]
    if not (study.matrix and site_arms and len(sites) > 1):
        return summary
    members = [site for site in sites if site.name in summary.member_sites]
    test_sites = [site for site in sites if summary.findings[site.name].first_performance.auc]
    models = list(product(trials, site_arms, members))
    for trial, arm, member in progress.track("each model at every hospital", models):
        _score_model(summary.context.with_trial(trial), arm, member, test_sites)

    aucs: dict[tuple[Arm, str, str], Estimate | None] = {}
    differences: list[RemoteDifference] = []
    for site in test_sites:
        scores = {
            arm: {member.name: _get_store(site, member).load_predictions(trials, arm).scores for member in members}
            for arm in site_arms
        }
        aucs |= {(arm, name, site.name): estimate_auc(scores[arm][name]) for arm in scores for name in scores[arm]}
        for arm in (arm for arm in study.arms if arm in _SHARED_MODEL_ARMS):
            shared_scores = site.score_store.load_predictions(trials, arm).scores
            scores[arm] = {member.name: shared_scores for member in members}
        if Arm.LOCAL in scores:
            differences += compare_with_local(site.name, scores)
    cells = tuple(
        MatrixCell(arm=arm, trained_at=member.name, tested_at=site.name, auc=aucs.get((arm, member.name, site.name)))
        for arm, member, site in product(site_arms, members, sites)
    )
    return summary.model_copy(update={"matrix": cells, "remote_differences": tuple(differences)})


def _get_store(test_site: SiteContext, training_site: SiteContext) -> ScoreStore:
    return replace(test_site.score_store, remote_site=None if training_site is test_site else training_site.name)


def _score_model(context: RunContext, arm: Arm, training_site: SiteContext, test_sites: Sequence[SiteContext]) -> None:
    trial = context.trial
    if pending_sites := [
        site for site in test_sites if not _get_store(site, training_site).has_predictions(trial, arm)
    ]:
        weights, card = read_weights(training_site.get_model_path(trial, arm))
        for site in pending_sites:
            _get_store(site, training_site).save_predictions(trial, arm, site.predict_test_set(context, weights, card))


def compare_with_local(tested_at: str, scores: Mapping[Arm, Mapping[str, Scores]]) -> Iterator[RemoteDifference]:
    """Yield each arm's difference from the local arm for every other site's models, and for their mean.

    Args:
        tested_at: The site whose test samples were scored.
        scores: The scores by arm, and then by the site that uses the model.
    """
    if not (remote_names := [name for name in scores[Arm.LOCAL] if name != tested_at]):
        return
    for arm in (arm for arm in scores if arm != Arm.LOCAL):
        for label, names in ({name: [name] for name in remote_names} | {MEAN: remote_names}).items():
            models, baselines = ([scores[key][name] for name in names] for key in (arm, Arm.LOCAL))
            if difference := compute_mean_auc_difference(models, baselines):
                yield RemoteDifference(arm=arm, trained_at=label, tested_at=tested_at, difference=difference)
