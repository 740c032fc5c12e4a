"""The sentence that opens a study's report, and the text that explains its table of gains."""

from collections.abc import Collection, Iterator, Sequence

from glaucofed_common.core.enums import MEAN, Arm, Protocol
from glaucofed_server.analysis.contrasts import Contrast, Verdict
from glaucofed_server.analysis.gains import Gains, Scope, select_leading_arms
from glaucofed_server.analysis.results import Result
from glaucofed_server.analysis.reversed_labels import find_reversed_sites
from glaucofed_server.reporting.conclusions import Conclusion, describe_sites_with_auc, generate_conclusions
from glaucofed_server.runs.summary import Summary

SCOPE_PHRASES = {
    Scope.HOME: "at home",
    Scope.OTHER_MEMBERS: "on other hospitals' cameras",
    Scope.EXTERNAL: "at external hospitals",
}
_VERDICT_PHRASES = {
    Verdict.BETTER: "higher",
    Verdict.WORSE: "lower",
    Verdict.PERHAPS_BETTER: "perhaps higher",
    Verdict.PERHAPS_WORSE: "perhaps lower",
    Verdict.WITHIN_MARGIN: "about the same",
    Verdict.SAME_MODEL: "the same",
    Verdict.UNCLEAR: "not shown to differ",
}


def generate_all_conclusions(
    summary: Summary, results: Sequence[Result], contrasts: Sequence[Contrast], gains: Gains
) -> Iterator[Conclusion]:
    """Yield the answer to whether joining was worth it, unless the run trained nothing, and then the conclusions.

    Args:
        summary: A finished study.
        results: The study's results.
        contrasts: The study's contrasts.
        gains: The study's gains.
    """
    if not summary.context.evaluated_model:
        yield describe_worth(summary, gains)
    yield from generate_conclusions(summary, results, contrasts)


def describe_worth(summary: Summary, gains: Gains) -> Conclusion:
    """Return one sentence on whether joining beat training alone, or on why the study cannot say.

    Args:
        summary: A finished study.
        gains: The study's gains.
    """
    is_transfer = summary.context.study.protocol == Protocol.TRANSFER
    question = "Was sharing a model worth it?" if is_transfer else "Was federating worth it?"
    if reason := _get_unanswerable_reason(summary, gains):
        return Conclusion(question, f"It cannot be said, because {reason}.")
    verdicts, clauses = set(), []
    for scope, arm in select_leading_arms(summary).items():
        if contrast := gains.get((scope, arm), {}).get(MEAN):
            estimate = contrast.difference.to_estimate()
            interval = f"{estimate.value:+.3f}, from {estimate.low:+.3f} to {estimate.high:+.3f}"
            clauses.append(f"{_VERDICT_PHRASES[contrast.verdict]} {SCOPE_PHRASES[scope]} ({interval})")
            verdicts.add(contrast.verdict)
        else:
            clauses.append(f"not measured {SCOPE_PHRASES[scope]}")
    subset = f" over {sites}" if (sites := describe_sites_with_auc(summary)) else ""
    comparison = f"compared with training alone, the mean AUC{subset} is {', '.join(clauses[:-1])} and {clauses[-1]}"
    return Conclusion(question, f"{_get_answer(verdicts)}: {comparison}.")


def generate_gain_notes(summary: Summary) -> Iterator[str]:
    """Yield what the gains away from home show, or why they were not measured.

    Args:
        summary: A finished study with a local arm and an arm to compare with it.
    """
    if not summary.remote_differences:
        yield f"The gain on other hospitals' cameras was not measured, because {_get_missing_matrix_reason(summary)}."
        return
    core_site = summary.records[0].trial.core
    yield (
        f"The core model was trained at {core_site}, so that hospital's camera is not new to it."
        if core_site
        else "The shared model was trained at the other hospitals, on other patients, and a hospital's own model was "
        "not. The gain there is therefore for a partner's camera, and may overstate that on a new camera."
    )
    if summary.external_sites:
        yield f"The external hospitals took no part in this study's training: {', '.join(summary.external_sites)}."
    elif not core_site:
        yield "A test-only hospital would measure that."


def _get_answer(verdicts: Collection[Verdict]) -> str:
    if Verdict.BETTER in verdicts:
        return "Yes" if len(verdicts) == 1 else "In part"
    if Verdict.WORSE in verdicts or all(verdict in (Verdict.WITHIN_MARGIN, Verdict.SAME_MODEL) for verdict in verdicts):
        return "No"
    return "The data are too few to say"


def _get_unanswerable_reason(summary: Summary, gains: Gains) -> str | None:
    study = summary.context.study
    if study.protocol == Protocol.LEAVE_ONE_OUT:
        return "the leave-one-out protocol has no local arm to compare with: run holdout or kfold for that"
    if not select_leading_arms(summary):
        joint_arm = Arm.CORE if study.protocol == Protocol.TRANSFER else Arm.FEDERATED
        missing_arms = [Arm.LOCAL] * (Arm.LOCAL not in study.arms) + [joint_arm] * (not study.core_arm)
        subject = f"{' and '.join(missing_arms)} {'arms were' if len(missing_arms) > 1 else 'arm was'}"
        return f"the {subject} not run"
    if len(summary.member_sites) < 2:
        return "only one hospital trained"
    if reversed_sites := find_reversed_sites(summary):
        return f"the labels at {', '.join(reversed_sites)} may be reversed"
    return None if gains else "no hospital had enough test patients of both classes"


def _get_missing_matrix_reason(summary: Summary) -> str:
    if not summary.data:
        return "a hospital's own model never leaves it in a deployed study"
    if not summary.context.study.matrix:
        return "the study has matrix = false"
    if summary.format_version < 3:
        return "an earlier release ran this study: repeat its command, which trains nothing again"
    return "no other hospital has a test AUC"
