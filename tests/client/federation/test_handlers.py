"""The handler table, as the policy applies it."""

import pytest

from glaucofed_client.federation.context import SiteContext
from glaucofed_client.federation.handlers import HANDLERS, admit_request, summarize_trials
from glaucofed_client.privacy.policy import SIMULATION_POLICY, Policy
from glaucofed_common.core.progress import SILENT
from glaucofed_common.models.card import ModelCard, RunContext
from glaucofed_common.settings.trials import Trial
from glaucofed_common.statistics.calibration import OperatingPoint
from glaucofed_common.wire import requests
from glaucofed_common.wire.replies import Failure, RejectedError
from support.split_sites import create_site, load_dataset
from support.studies import create_test_study

EVALUATION_TYPES = {requests.Describe, requests.ScoreTestSet, requests.FinishTrial, requests.Summarize}


class UnlistedRequest(requests.Request):
    message_type = "query.unlisted"


class UnlistedSubclass(requests.Describe):
    pass


def get_failure(policy, request_type, arms, **fields):
    request = request_type.model_construct(
        context=RunContext(run="0" * 16, study=create_test_study(arms=arms), **fields)
    )
    try:
        admit_request(policy, request)
    except RejectedError as error:
        return error.failure
    return None


def test_every_request_type_has_handler():
    assert set(HANDLERS) == {value for value in vars(requests).values() if hasattr(value, "message_type")}


@pytest.mark.parametrize("request_type", [UnlistedRequest, UnlistedSubclass])
def test_type_without_handler_is_rejected(request_type):
    assert get_failure(SIMULATION_POLICY, request_type, ["federated"]) == Failure.BAD_REQUEST


@pytest.mark.parametrize("arms", [["centralized"], ["local"]])
def test_policy_without_jobs_rejects_every_type(arms):
    assert {get_failure(Policy(jobs=()), request_type, arms) for request_type in HANDLERS} == {Failure.JOB_DECLINED}


@pytest.mark.parametrize(
    ("job", "arm", "training_types"), [("local", "local", {requests.TrainLocal}), ("evaluation", "centralized", set())]
)
def test_job_admits_only_its_types_and_evaluation(job, arm, training_types):
    admitted = {request_type for request_type in HANDLERS if not get_failure(Policy(jobs=(job,)), request_type, [arm])}
    assert admitted == EVALUATION_TYPES | training_types


def test_epsilon_limit_rejects_study_without_privacy():
    request = requests.Describe(context=RunContext(run="0" * 16, study=create_test_study()))
    with pytest.raises(RejectedError, match="requires differential privacy"):
        admit_request(Policy(epsilon_limit=8, require_secure_aggregation=False), request)


@pytest.mark.parametrize(
    ("policy", "is_evaluation", "expected_types"),
    [
        (Policy(test_only=True, jobs=("federated", "local")), False, EVALUATION_TYPES),
        (Policy(epsilon_limit=1), True, EVALUATION_TYPES),
        (Policy(jobs=("federated", "local")), True, set()),
    ],
)
def test_test_only_site_and_evaluation_admit_no_training(policy, is_evaluation, expected_types):
    context = RunContext(run="1" * 16, study=create_test_study())
    card = ModelCard.from_context(context, "federated", ("a",), 1, OperatingPoint()) if is_evaluation else None
    failures = {key: get_failure(policy, key, ["local", "federated"], evaluated_model=card) for key in HANDLERS}
    assert {request_type for request_type, failure in failures.items() if not failure} == expected_types


@pytest.mark.parametrize("trial", [Trial(fold=1), Trial(unseen="north"), Trial(core="north")])
def test_trial_of_another_protocol_is_rejected(trial):
    assert get_failure(SIMULATION_POLICY, requests.Describe, ["federated"], trial=trial) == Failure.BAD_REQUEST


def test_summary_needs_each_fold_once(tmp_path):
    create_site(tmp_path / "site", 4)
    context = RunContext(run="0" * 16, study=create_test_study(protocol="kfold", folds=2))
    site = SiteContext.from_dataset(load_dataset(tmp_path / "site"), context.study, tmp_path / "run", SILENT)
    for folds in ([1], [1, 2, 2]):
        request = requests.Summarize(context=context, trials=[Trial(fold=fold) for fold in folds])
        with pytest.raises(RejectedError, match="each test patient once"):
            summarize_trials(site, request)
