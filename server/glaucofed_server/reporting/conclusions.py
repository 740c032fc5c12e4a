"""The study's conclusions, worded for clinicians. Every comparison follows from the verdict of a contrast."""

from collections import Counter
from collections.abc import Container, Iterator, Mapping, Sequence
from dataclasses import dataclass

from glaucofed_common.core.enums import MEAN, MEAN_OF_EXTERNAL, MEAN_OF_LARGE, POOLED, Arm, Protocol
from glaucofed_common.statistics.diagnostics import REVERSED_LABELS_HINT
from glaucofed_common.wire.replies import Failure
from glaucofed_server.analysis.contrasts import Contrast, Verdict, find_large_sites
from glaucofed_server.analysis.results import Result, group_by_site
from glaucofed_server.analysis.reversed_labels import find_reversed_sites
from glaucofed_server.runs.summary import Summary

_NON_INFERIORITY_PAIR = Arm.FEDERATED, Arm.CENTRALIZED
QUESTIONS = {
    _NON_INFERIORITY_PAIR: "Did federation match pooling the photographs?",
    (Arm.FEDERATED, Arm.LOCAL): "Did the federated model beat training alone?",
    (Arm.CORE, Arm.CENTRALIZED): "Did one hospital's model match pooling the photographs?",
    (Arm.FINETUNED, Arm.LOCAL): "With fine-tuning, did joining beat training alone?",
    (Arm.FINETUNED, Arm.FEDERATED): "Did fine-tuning help?",
    (Arm.FINETUNED, Arm.CORE): "Did fine-tuning help?",
    (Arm.MERGED, Arm.FINETUNED): "Did adding the core hospital's photographs to the fine-tuning help?",
}
"""The pairs of arms that the report discusses, as (`Contrast.arm`, `Contrast.against`)."""
_DIRECTIONAL_VERDICTS = (Verdict.BETTER, Verdict.WORSE, Verdict.PERHAPS_BETTER, Verdict.PERHAPS_WORSE)
_SITE_SENTENCES = {
    Verdict.BETTER: "Better at {}.",
    Verdict.WORSE: "Worse at {}.",
    Verdict.PERHAPS_BETTER: "Perhaps better at {}; among so many comparisons that could be chance.",
    Verdict.PERHAPS_WORSE: "Perhaps worse at {}; among so many comparisons that could be chance.",
    Verdict.WITHIN_MARGIN: "No difference that matters at {}.",
    Verdict.SAME_MODEL: "The weights, and so the AUC, are the same at {}; a refitted threshold can still change "
    "the sensitivity and specificity.",
    Verdict.UNCLEAR: "The data are too few to say at {}.",
}
_MEAN_PHRASES = {
    Verdict.BETTER: "better",
    Verdict.WORSE: "worse",
    Verdict.PERHAPS_BETTER: "perhaps better",
    Verdict.PERHAPS_WORSE: "perhaps worse",
    Verdict.WITHIN_MARGIN: "no difference that matters",
    Verdict.SAME_MODEL: "the same AUC",
    Verdict.UNCLEAR: "not settled",
}


@dataclass(frozen=True)
class Conclusion:
    """A question about the study, and the text that answers it. A warning undermines the other conclusions."""

    question: str
    text: str
    is_warning: bool = False


def generate_conclusions(
    summary: Summary, results: Sequence[Result], contrasts: Sequence[Contrast]
) -> Iterator[Conclusion]:
    """Yield the mean AUCs, any warnings that undermine the comparisons, and then the comparisons.

    Args:
        summary: A finished study.
        results: The study's results.
        contrasts: The study's contrasts.
    """
    yield _describe_mean_aucs(summary, results)
    caveat = ""
    if reversed_sites := find_reversed_sites(summary):
        evidence = "; ".join(f"{site} ({description})" for site, description in reversed_sites.items())
        study = summary.context.study
        is_unprotected = study.core_arm == Arm.FEDERATED and study.federation.aggregator == "mean"
        has_hint = is_unprotected and len(summary.member_sites) > 2 and not summary.context.evaluated_model
        hint = ' Until then, federation.aggregator = "trimmed_mean" limits the harm to the other hospitals.'
        yield Conclusion(
            "Do the hospitals' labels agree?",
            f"Probably not. Ranked below chance: {evidence}. The labels there, or at all the other hospitals, may be "
            f"reversed. {REVERSED_LABELS_HINT} Then run the study again.{hint if has_hint else ''}",
            is_warning=True,
        )
        caveat = f"Unreliable until the labels at {', '.join(reversed_sites)} are checked. "
    if faulty_rounds := _count_faulty_rounds(summary):
        sites = ", ".join(f"{site} in {count} round{'s' * (count > 1)}" for site, count in faulty_rounds.items())
        yield Conclusion(
            "Did every hospital send sound updates?",
            f"No. Updates that were too large or not finite were left out of the core model: {sites}. Check the "
            "installation and the hardware there.",
            is_warning=True,
        )
    if failed_models := _find_failed_models(summary):
        yield Conclusion(
            "Is the comparison fair?",
            "Perhaps not. Training collapsed or stayed near chance on the validation patients for: "
            f"{', '.join(failed_models)}. Beating such a model shows little. Check the labels and the learning curves, "
            "or lower the learning rate.",
            is_warning=True,
        )
    for pair, question in QUESTIONS.items():
        contrasts_by_site = {contrast.site: contrast for contrast in contrasts if contrast.pair == pair}
        if MEAN in contrasts_by_site:
            yield Conclusion(question, caveat + " ".join(_describe_pair(summary, contrasts_by_site)))


def describe_sites_with_auc(summary: Summary) -> str | None:
    """Return a phrase that counts the members with a test AUC, or None if all have one.

    Args:
        summary: A finished study.
    """
    site_count = len(summary.member_sites)
    auc_count = sum(summary.findings[site].first_performance.auc is not None for site in summary.member_sites)
    return f"the {auc_count} of {site_count} hospitals with a test AUC" if auc_count < site_count else None


def _describe_mean_aucs(summary: Summary, results: Sequence[Result]) -> Conclusion:
    is_unseen = summary.context.study.protocol == Protocol.LEAVE_ONE_OUT
    population = "at a hospital that they never saw" if is_unseen else "on new patients"
    subject = "does the model" if summary.context.evaluated_model else "do the models"
    aucs, external_sites, sentences = group_by_site(results, "auc"), summary.external_sites, []
    if means := _format_aucs(aucs[MEAN]):
        scope = describe_sites_with_auc(summary) or ("the members" if external_sites else "hospitals")
        sentences.append(f"Mean AUC over {scope}, where 1 is perfect and 0.5 is chance: {means}.")
    if external_sites and (means := _format_aucs(aucs.get(MEAN_OF_EXTERNAL, aucs[external_sites[0]]))):
        sentences.append(f"In external validation at {', '.join(external_sites)}: {means}.")
    return Conclusion(
        f"How well {subject} tell glaucoma from normal {population}?",
        " ".join(sentences) or "It cannot be said: no hospital had enough test patients of both classes.",
    )


def _format_aucs(results: Sequence[Result]) -> str:
    return ", ".join(f"{result.arm} {result.value:.3f}" for result in results if result.value is not None)


def _count_faulty_rounds(summary: Summary) -> Counter[str]:
    reasons = Failure.UPDATE_EXCEEDS_BOUND.description, Failure.DIVERGED.description
    cores = [core for core in (*(record.core for record in summary.records), summary.final_model) if core]
    return Counter(absence.hospital for core in cores for absence in core.absences if absence.reason in reasons)


def _find_failed_models(summary: Summary) -> list[str]:
    labels = (
        arm if site == POOLED else f"{arm} at {site}"
        for arm in summary.context.study.arms
        for site, training in summary.iterate_trainings(arm)
        if training.has_failed
    )
    return list(dict.fromkeys(labels))


def _describe_pair(summary: Summary, contrasts_by_site: Mapping[str, Contrast]) -> list[str]:
    scopes = {
        MEAN: describe_sites_with_auc(summary) or ("all members" if summary.external_sites else "all hospitals"),
        MEAN_OF_LARGE: f"the larger hospitals ({', '.join(find_large_sites(summary))})",
    }
    means = [(contrasts_by_site[site], scope) for site, scope in scopes.items() if site in contrasts_by_site]
    if contrasts_by_site[MEAN].pair == _NON_INFERIORITY_PAIR:
        return [
            *(_describe_non_inferiority(contrast, scope) for contrast, scope in means),
            *_describe_sites(summary, contrasts_by_site, _DIRECTIONAL_VERDICTS),
        ]
    return [
        *_describe_sites(summary, contrasts_by_site, tuple(Verdict)),
        *(_describe_mean(contrast, scope) for contrast, scope in means),
    ]


def _describe_non_inferiority(contrast: Contrast, scope: str) -> str:
    if contrast.is_non_inferior:
        verdict = f"yes. Any loss is shown to be under the margin of {contrast.margin:g}"
    elif contrast.difference.to_estimate().high < -contrast.margin:
        verdict = f"no. Federation lost more than the margin of {contrast.margin:g}"
    elif contrast.verdict == Verdict.WORSE:
        verdict = f"federation did worse, perhaps by more than the margin of {contrast.margin:g}"
    else:
        verdict = f"the data are too few to say. A loss of {contrast.margin:g} or more cannot be ruled out"
    return f"Over {scope}: {verdict} ({_format_difference(contrast)})."


def _describe_mean(contrast: Contrast, scope: str) -> str:
    interval = "" if contrast.verdict == Verdict.SAME_MODEL else f" ({_format_difference(contrast)})"
    return f"Over {scope}: {_MEAN_PHRASES[contrast.verdict]}{interval}."


def _describe_sites(
    summary: Summary, contrasts_by_site: Mapping[str, Contrast], included_verdicts: Container[Verdict]
) -> Iterator[str]:
    verdicts = {
        site: contrasts_by_site[site].verdict if site in contrasts_by_site else Verdict.UNCLEAR
        for site in summary.member_sites
    }
    for verdict, sentence in _SITE_SENTENCES.items():
        labels = [site for site in verdicts if verdicts[site] == verdict]
        if verdict in _DIRECTIONAL_VERDICTS:
            labels = [f"{site} ({contrasts_by_site[site].difference.value:+.3f})" for site in labels]
        if labels and verdict in included_verdicts:
            yield sentence.format(", ".join(labels))


def _format_difference(contrast: Contrast) -> str:
    estimate = contrast.difference.to_estimate()
    return f"AUC {estimate.value:+.3f}, from {estimate.low:+.3f} to {estimate.high:+.3f}"
