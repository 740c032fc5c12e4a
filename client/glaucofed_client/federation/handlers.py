"""One handler for each request type. The table drives both dispatch and the policy, so any other type is rejected."""

import shutil
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from importlib.util import find_spec
from typing import TYPE_CHECKING, Any

import numpy as np

from glaucofed_client.data.samples import count_patients
from glaucofed_client.evaluation.site_report import write_site_report
from glaucofed_client.federation.context import SiteContext
from glaucofed_client.privacy.batch_secrets import load_batch_secret
from glaucofed_client.privacy.policy import PRIVACY_LEDGER_FILE, Job, Policy
from glaucofed_client.privacy.secure_aggregation import SecureAggregationClient
from glaucofed_common.core.enums import Arm, Protocol
from glaucofed_common.core.schema import ImmutableModel
from glaucofed_common.core.state import Weights
from glaucofed_common.models.card import RunContext
from glaucofed_common.models.classifier import resolve_model_name
from glaucofed_common.models.model_file import read_weights
from glaucofed_common.settings.trials import Trial, is_valid_trial
from glaucofed_common.statistics.calibration import OperatingPoint
from glaucofed_common.statistics.disclosure import DisclosureControl
from glaucofed_common.statistics.evaluation import EvaluationResults
from glaucofed_common.statistics.selection import ValidationResult
from glaucofed_common.wire import replies, requests
from glaucofed_common.wire.replies import Failure, RejectedError
from glaucofed_common.wire.updates import UpdateCodec, validate_update

if TYPE_CHECKING:
    from glaucofed_client.privacy.accountant import PrivacyPlan

type HandlerFunction[RequestType] = Callable[[SiteContext, RequestType], ImmutableModel]


@dataclass(frozen=True)
class Handler:
    """An entry of `HANDLERS`. `register_handler` describes the fields."""

    function: HandlerFunction[Any]
    job: Job
    sends_unmasked_weights: bool


HANDLERS: dict[type[requests.Request], Handler] = {}


def register_handler[RequestType: requests.Request](
    request_type: type[RequestType], *, job: Job, sends_unmasked_weights: bool = False
) -> Callable[[HandlerFunction[RequestType]], HandlerFunction[RequestType]]:
    """Return a decorator that adds a function to `HANDLERS`.

    Args:
        request_type: The exact type that the function handles. A subclass needs its own entry.
        job: The job that the study must have for the request to be admitted. Every study has `evaluation`.
        sends_unmasked_weights: Whether `require_secure_aggregation` rejects the request.
    """

    def add_entry(function: HandlerFunction[RequestType]) -> HandlerFunction[RequestType]:
        HANDLERS[request_type] = Handler(function, job, sends_unmasked_weights)
        return function

    return add_entry


def admit_request[RequestType: requests.Request](policy: Policy, request: RequestType) -> RequestType:
    """Check a request against the policy, and return it with the policy's restrictions applied.

    Args:
        policy: The site's current policy.
        request: A request from the server.

    Raises:
        RejectedError: If the request's type has no handler, or the request or its study violates a rule.
    """
    if not (handler := HANDLERS.get(type(request))):
        raise RejectedError(Failure.BAD_REQUEST, f"The request type {type(request).__name__} has no handler.")
    context = request.context
    if not is_valid_trial(context.study, context.trial):
        raise RejectedError(Failure.BAD_REQUEST, f"A {context.study.protocol} study has no trial {context.trial!r}.")
    policy.check_request(
        context.study,
        handler.job,
        sends_unmasked_weights=handler.sends_unmasked_weights,
        is_evaluation=context.evaluated_model is not None,
    )
    return policy.restrict_request(request)


@register_handler(requests.Describe, job="evaluation")
def describe_site(site: SiteContext, request: requests.Describe) -> replies.Description:
    """Store the trial's split, and return its counts. A private study that cannot finish is rejected first.

    Args:
        site: The context of the site that serves the request.
        request: Holds the study and the trial.
    """
    context, min_group_size = request.context, request.context.study.smallest_group
    resolve_model_name(context.study.backbone)
    _check_total_budget(site, context, request.trials or [context.trial])
    split = site.get_split(context.trial)
    split.write_table(site.get_trial_directory(context.trial) / "splits.csv")
    # The partition's study has the split seed that the site inherited from an initial model.
    split_context = context.model_copy(update={"study": site.partition.study})
    site.dataset.site.ledger.record_split(split_context, site.name, split.train, split.validation)
    description = site.create_description(context.trial, DisclosureControl(min_group_size))
    return description.model_copy(update={"smallest_group": min_group_size})


@register_handler(requests.TrainRound, job="federated", sends_unmasked_weights=True)
def train_round(site: SiteContext, request: requests.TrainRound) -> replies.Update:
    """Train one round from the global weights, and return the update.

    Args:
        site: The context of the site that serves the request.
        request: Holds the global weights and the round number.
    """
    codec, values = _compute_update(site, request.context, request.array, request.round)
    return replies.Update(array=codec.to_bytes(values))


@register_handler(requests.UploadLocalParameters, job="federated", sends_unmasked_weights=True)
def upload_local_parameters(site: SiteContext, request: requests.UploadLocalParameters) -> replies.Update:
    """Return the difference between the site's local parameters at one round and the global weights.

    Args:
        site: The context of the site that serves the request.
        request: Holds the global weights and the number of the selected round.
    """
    local_rounds = site.create_local_rounds(request.context)
    codec = UpdateCodec(local_rounds.trainer.masks, step_size=None)
    local_weights = local_rounds.restore_local_parameters(request.array, request.round)
    return replies.Update(array=codec.to_bytes(codec.quantize_update(local_weights - request.array)))


@register_handler(requests.MaskingStage, job="federated")
def exchange_keys(site: SiteContext, request: requests.MaskingStage) -> replies.Keys:
    """Run a stage of SecAgg+ that exchanges keys or key shares.

    Args:
        site: The context of the site that serves the request.
        request: Holds Flower's fields for the stage.
    """
    return replies.Keys(protocol_fields=_create_aggregation_client(site, request).exchange_keys())


@register_handler(requests.TrainMasked, job="federated")
def train_masked(site: SiteContext, request: requests.TrainMasked) -> replies.MaskedUpdate:
    """Train one round on batches that the server cannot derive, and return the weighted, masked update.

    Args:
        site: The context of the site that serves the request.
        request: Holds the global weights and Flower's fields for the masking stage.
    """
    client = _create_aggregation_client(site, request)
    client.check_before_training(request.array)
    salt = client.select_salt(load_batch_secret(site.run_directory))
    codec, values = _compute_update(site, request.context, request.array, request.round, salt)
    local_rounds = site.create_local_rounds(request.context)
    return replies.MaskedUpdate(array=client.encode_update(codec, values, local_rounds))


@register_handler(requests.Validate, job="federated")
def validate_weights(site: SiteContext, request: requests.Validate) -> replies.Validated:
    """Score the validation samples, if each class is large enough to disclose. The final model gets a histogram.

    Args:
        site: The context of the site that serves the request.
        request: Holds the weights to validate.
    """
    context, weights, is_final = request.context, request.array, request.round is None
    split, disclosure_control = site.get_split(context.trial), DisclosureControl(context.study.smallest_group)
    if request.round is not None:
        weights = site.create_local_rounds(context).restore_local_parameters(weights, request.round)
    samples = split.validation if disclosure_control.allows_each_class(split.validation_labels) else ()
    scores = site.get_trainer(context).predict_scores(weights, split, samples, full_precision=is_final)
    validation = ValidationResult.from_scores(scores)
    if request.round is not None:
        site.create_local_rounds(context).record_validation(request.round, validation)
    return replies.Validated(
        validation=validation, histogram=disclosure_control.create_histogram(scores) if is_final else None
    )


@register_handler(requests.ValidateOutOfFold, job="federated")
def validate_out_of_fold(site: SiteContext, request: requests.ValidateOutOfFold) -> replies.Validated:
    """Summarize the out-of-fold scores, if each class is large enough to disclose.

    Args:
        site: The context of the site that serves the request.
        request: Holds the calibration of each fold's core model.
    """
    study = request.context.study
    if study.protocol != Protocol.KFOLD:
        raise RejectedError(Failure.BAD_REQUEST, f"A {study.protocol} study has no out-of-fold scores.")
    scores = site.load_out_of_fold_scores(study, request.calibrations)
    disclosure_control = DisclosureControl(study.smallest_group)
    scores = scores.select_rows(np.full(len(scores), disclosure_control.allows_each_class(scores)))
    return replies.Validated(
        validation=ValidationResult.from_scores(scores), histogram=disclosure_control.create_histogram(scores)
    )


@register_handler(requests.TrainLocal, job="local")
def train_local(site: SiteContext, request: requests.TrainLocal) -> replies.Trained:
    """Train a model on the site's data only, and return its validation history.

    Args:
        site: The context of the site that serves the request.
        request: Holds the initial weights.
    """
    trained = site.create_standalone_training(request.context, Arm.LOCAL).train_from_initial(request.array)
    return _apply_disclosure_control(site, request.context, trained)


@register_handler(requests.Finetune, job="finetuned")
def finetune_model(site: SiteContext, request: requests.Finetune) -> replies.Trained:
    """Fine-tune the core model on the site's data, and return its validation history.

    Args:
        site: The context of the site that serves the request.
        request: Holds the core model's weights.
    """
    training = site.create_standalone_training(request.context, Arm.FINETUNED)
    return _apply_disclosure_control(site, request.context, training.finetune_model(request.array, request.card))


@register_handler(requests.ScoreTestSet, job="evaluation")
def score_test_set(site: SiteContext, request: requests.ScoreTestSet) -> replies.Done:
    """Store the test predictions of one of the server's models.

    Args:
        site: The context of the site that serves the request.
        request: Holds the model to test.
    """
    site.evaluate_model(request.context, request.array, request.card)
    return replies.Done()


@register_handler(requests.FinishTrial, job="evaluation")
def finish_trial(site: SiteContext, request: requests.FinishTrial) -> replies.Done:
    """Store the test predictions of the site's own models, and delete the trial's round checkpoints.

    Args:
        site: The context of the site that serves the request.
        request: Identifies the trial.
    """
    context = request.context
    for arm in context.study.arms:
        if (model_path := site.get_model_path(context.trial, arm)).exists():
            site.evaluate_model(context, *read_weights(model_path))
    shutil.rmtree(site.get_checkpoint_directory(context.trial), ignore_errors=True)
    return replies.Done()


@register_handler(requests.Summarize, job="evaluation")
def summarize_trials(site: SiteContext, request: requests.Summarize) -> EvaluationResults:
    """Write the site's own complete report, and return the statistics that pass disclosure control.

    Args:
        site: The context of the site that serves the request.
        request: Identifies the trials to summarize.
    """
    study = site.restrict_arms(request.context.study)
    context, trials, arms = request.context.model_copy(update={"study": study}), request.trials, study.arms
    # With a subset of the folds, or a repeated trial, two replies could differ by fewer patients than `smallest_group`.
    if site.score_store.get_test_samples(trials) != site.partition.list_test_samples():
        raise RejectedError(Failure.BAD_REQUEST, "The trials to summarize must include each test patient once.")
    site.score_store.write_predictions_table(trials, arms)
    reader_names = list(site.create_test_metadata(trials).grades)
    complete_results = site.compute_results(trials, arms, smallest_group=1)
    write_site_report(site.name, context, site.score_store, trials, complete_results, reader_names)
    return site.compute_results(trials, arms, context.study.smallest_group)


def _create_aggregation_client(site: SiteContext, request: requests.MaskingStage) -> SecureAggregationClient:
    assert site.state_directory is not None and site.node_context is not None
    return SecureAggregationClient(site.name, request, site.policy, site.state_directory / "masked", site.node_context)


def _compute_update(
    site: SiteContext, context: RunContext, weights: Weights, round_number: int, salt: str = ""
) -> tuple[UpdateCodec, Weights]:
    """Train one round, with differential privacy if the study has it. Return the codec and the quantized update."""
    local_rounds = site.create_local_rounds(context)
    if plan := _create_privacy_plan(site, context):
        from glaucofed_client.privacy.private_rounds import PrivateRounds

        private_rounds = PrivateRounds(
            plan, local_rounds.trainer, local_rounds.split, local_rounds.checkpoint_directory
        )
        update, masks = private_rounds.compute_update(weights, round_number, salt), private_rounds.masks
    else:
        update, masks = local_rounds.compute_update(weights, round_number, salt), local_rounds.trainer.masks
    codec = UpdateCodec.from_study(context.study, masks, round_number)
    values = codec.quantize_update(update)
    validate_update(values)
    return codec, values


def _check_total_budget(site: SiteContext, context: RunContext, trials: Sequence[Trial]) -> None:
    """Raise `RejectedError` unless the privacy budget covers all the trials in which the site trains."""
    training_contexts = (context.with_trial(trial) for trial in trials if site.get_split(trial).train)
    plans = [plan for trial_context in training_contexts if (plan := _create_privacy_plan(site, trial_context))]
    remaining_steps = ((plan, plan.count_remaining_steps()) for plan in plans if context.study.core_arm)
    if charges := [plan.create_charge(step_count) for plan, step_count in remaining_steps if step_count > 0]:
        plans[0].ledger.check_limit(*charges)


def _create_privacy_plan(site: SiteContext, context: RunContext) -> "PrivacyPlan | None":
    """Return None for a study without differential privacy.

    Raises:
        RejectedError: If Opacus or patient ids are missing, or the rest of the study would exceed the budget.
    """
    if not context.study.privacy.epsilon:
        return None
    if not find_spec("opacus"):
        raise RejectedError(Failure.MISSING_EXTRA)
    samples = site.get_split(context.trial).train
    if not (site.dataset.layout.one_photograph_per_patient or all(sample.entry.patient for sample in samples)):
        raise RejectedError(Failure.NO_PATIENT_IDS)
    # Opacus is optional, so the modules that import it are loaded only for a private study.
    from glaucofed_client.privacy.accountant import PrivacyLedger, PrivacyPlan

    assert site.state_directory is not None
    ledger = PrivacyLedger(site.state_directory / PRIVACY_LEDGER_FILE, site.policy)
    plan = PrivacyPlan(context, count_patients(samples), ledger)
    if context.study.core_arm:
        plan.check_budget()
    return plan


def _apply_disclosure_control(site: SiteContext, context: RunContext, trained: replies.Trained) -> replies.Trained:
    """Remove the validation results and the operating point if a validation class is below `smallest_group`."""
    validation_labels = site.get_split(context.trial).validation_labels
    if DisclosureControl(context.study.smallest_group).allows_each_class(validation_labels):
        return trained
    withheld_fields = {"validation": {site.name: ValidationResult(auc=None, trusted=False)}}
    rounds = tuple(metrics.model_copy(update=withheld_fields) for metrics in trained.rounds)
    operating_point = OperatingPoint(source=trained.operating_point.source)
    return trained.model_copy(update={"rounds": rounds, "operating_point": operating_point})
