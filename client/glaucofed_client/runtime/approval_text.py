"""The text on which a site decides: what a study will train, send and spend."""

from collections.abc import Iterator

from glaucofed_client.privacy.policy import Policy
from glaucofed_client.runtime.approvals import Approval, format_study_title
from glaucofed_client.runtime.state_directory import StateDirectory
from glaucofed_common.core.enums import Arm, Protocol
from glaucofed_common.models.card import ModelCard, RunContext
from glaucofed_common.settings.migrations import describe_differences
from glaucofed_common.settings.study import Study


def format_approval(approval: Approval, state_directory: StateDirectory) -> str:
    """Return a study's status and its effects at this site under the current policy.

    Args:
        approval: The study's record.
        state_directory: Holds the policy and the privacy ledger.

    Raises:
        GlaucofedError: If the policy is invalid.
    """
    context, policy = approval.context, state_directory.load_policy()
    study, is_training = context.study, not (policy.test_only or context.evaluated_model)
    lines_by_heading = {
        "Trains": list(_describe_training(context)) if is_training else [_describe_testing(context)],
        "Sends": list(_describe_replies(study, policy, is_training=is_training)),
        "Spends": [
            _describe_privacy(approval) if is_training and study.core_arm else "no privacy budget",
            f"epsilon so far: {state_directory.compute_spent_epsilon() or 0:.2f}"
            + (f" of {policy.epsilon_limit:g}" if policy.epsilon_limit else ""),
        ],
        "Settings": [
            describe_differences(study, Study()),
            f"the rest are the defaults; all are in {state_directory.approvals.get_path(context.run)}",
        ],
    }
    rows = (
        f"  {'' if index else heading:10}{line}"
        for heading, lines in lines_by_heading.items()
        for index, line in enumerate(lines)
    )
    return "\n".join([format_approval_status(approval), *rows])


def format_approval_status(approval: Approval) -> str:
    """Return one line with a study's id, name and status.

    Args:
        approval: The study's record.
    """
    return f"{format_study_title(approval.context)}: {approval.status} since {approval.time:%Y-%m-%d %H:%M} UTC"


def _describe_training(context: RunContext) -> Iterator[str]:
    study = context.study
    start = f"{'pretrained' if study.pretrained else 'random'} weights"
    if context.initial_model:
        start = _describe_model(context.initial_model)
    yield f"{study.backbone} at {study.input_size} pixels, from {start}"
    if study.core_arm:
        yield f"the core model with the other hospitals: {_format_rounds(study.federation.rounds)}"
    if Arm.FINETUNED in study.arms:
        yield f"a fine-tuned model, which stays here: {_format_rounds(study.finetuning.rounds)}"
    if Arm.LOCAL in study.arms:
        yield f"a local model, which stays here: {_format_rounds(study.baseline_rounds)}"
    yield f"a round is at most {study.training.steps_per_round} steps"
    if study.protocol == Protocol.KFOLD:
        yield f"one trial for each of {study.folds} folds, and one for a final core model"
    elif study.protocol == Protocol.LEAVE_ONE_OUT:
        yield "one trial for each hospital, which is then tested on all its patients and does not train"


def _format_rounds(round_count: int) -> str:
    return "1 round" if round_count == 1 else f"{round_count} rounds"


def _describe_testing(context: RunContext) -> str:
    model = _describe_model(context.evaluated_model) if context.evaluated_model else "the study's core model"
    return f"nothing; it tests {model} on the patients here that the model has not seen"


def _describe_model(card: ModelCard) -> str:
    # The card's run id is unvalidated text from the server.
    return f"the {card.provenance.arm} model of run {card.provenance.run[:16]!a}"


def _describe_replies(study: Study, policy: Policy, *, is_training: bool) -> Iterator[str]:
    if is_training and study.core_arm:
        yield (
            "a masked update in each round: the coordinator sees only the sum over hospitals"
            if study.federation.secure_aggregation
            else "an unmasked update in each round: the coordinator sees this hospital's own"
        )
    yield "counts of photographs and patients, by split and label"
    yield (
        f"{'validation and ' if is_training else ''}test statistics and score histograms, on groups of "
        f"{max(study.smallest_group, policy.smallest_group)} patients or more"
    )
    yield "the study's other hospitals receive these counts and statistics in its report"


def _describe_privacy(approval: Approval) -> str:
    privacy, trial_count = approval.context.study.privacy, len(approval.trials)
    if not privacy.epsilon:
        return "an unbounded privacy loss, which is not counted: the updates have no differential privacy"
    total = f", at most {privacy.epsilon * trial_count:g} in all {trial_count}" if trial_count > 1 else ""
    return f"epsilon {privacy.epsilon:g} at delta {privacy.delta:g} in each trial{total}"
