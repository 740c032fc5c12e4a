"""What an approval covers, and the text on which it is given."""

import numpy as np
import pytest

from glaucofed import GlaucofedError
from glaucofed_client.runtime.approval_text import format_approval
from glaucofed_client.runtime.state_directory import StateDirectory
from glaucofed_common.core.enums import Arm
from glaucofed_common.models.card import ModelCard, RunContext
from glaucofed_common.settings.trials import Trial
from glaucofed_common.statistics.calibration import OperatingPoint
from glaucofed_common.wire.replies import Failure, RejectedError
from glaucofed_common.wire.requests import Describe, TrainRound, Validate
from support.studies import create_test_study

RUN_ID, OTHER_RUN_ID = "0" * 16, "1" * 16
TRIALS = (Trial(fold=1), Trial(fold=2), Trial())
WEIGHTS = np.zeros(1, np.float32)
SETTINGS = {"name": "Trial A", "protocol": "kfold", "folds": 2, "federation": {"secure_aggregation": True}}
CONTEXT = RunContext(run=RUN_ID, study=create_test_study(**SETTINGS))
CARD = ModelCard.from_context(CONTEXT, Arm.FEDERATED, ("north",), 1, OperatingPoint(source="default"))


@pytest.fixture
def state_directory(tmp_path):
    directory = StateDirectory(tmp_path)
    directory.create_missing_files()
    return directory


def create_request(**context_fields):
    return Describe(context=CONTEXT.model_copy(update=context_fields), trials=TRIALS)


def get_failure(state_directory, request, *, is_required=True):
    try:
        state_directory.approvals.check_request(request, is_required=is_required)
    except RejectedError as error:
        return error.failure
    return None


@pytest.mark.parametrize(
    ("later_request", "expected"),
    [
        (create_request(trial=Trial(fold=2), synthetic=True), None),
        (Validate(context=CONTEXT, array=WEIGHTS, round=4), None),
        (create_request(run=OTHER_RUN_ID), Failure.AWAITING_APPROVAL),
        (create_request(study=create_test_study(**SETTINGS, smallest_group=9)), Failure.BAD_REQUEST),
        (create_request(study=create_test_study(**SETTINGS, training={"dropout": 0.1})), Failure.BAD_REQUEST),
        (create_request(initial_model=CARD), Failure.BAD_REQUEST),
        (create_request(trial=Trial(fold=3)), Failure.BAD_REQUEST),
        (Validate(context=CONTEXT, array=WEIGHTS, round=5), Failure.BAD_REQUEST),
        (TrainRound(context=CONTEXT, array=WEIGHTS, round=1), Failure.BAD_REQUEST),
    ],
)
def test_approval_covers_only_recorded_settings(state_directory, later_request, expected):
    assert get_failure(state_directory, create_request()) == Failure.AWAITING_APPROVAL
    state_directory.approvals.record_decision(None, "approved")
    assert get_failure(state_directory, later_request) == expected


def test_pending_settings_cannot_be_replaced(state_directory):
    get_failure(state_directory, create_request())
    assert get_failure(state_directory, create_request(study=create_test_study())) == Failure.BAD_REQUEST
    assert state_directory.approvals.record_decision(RUN_ID, "approved").context == CONTEXT


def test_decision_needs_unambiguous_study(state_directory):
    approvals = state_directory.approvals
    with pytest.raises(GlaucofedError, match="no pending study"):
        approvals.record_decision(None, "approved")
    for run_id in (RUN_ID, OTHER_RUN_ID):
        get_failure(state_directory, create_request(run=run_id))
    with pytest.raises(GlaucofedError, match=rf"(?s)2 studies are pending.*{RUN_ID}.*{OTHER_RUN_ID}"):
        approvals.record_decision(None, "approved")
    with pytest.raises(GlaucofedError, match="no study with the id"):
        approvals.record_decision("../policy", "approved")
    assert [approval.status for approval in approvals.load_approvals()] == ["pending", "pending"]


def test_only_decline_applies_without_require_approval(state_directory):
    assert get_failure(state_directory, create_request(), is_required=False) is None
    assert state_directory.approvals.load_approvals() == []
    get_failure(state_directory, create_request())
    assert get_failure(state_directory, create_request(), is_required=False) is None
    state_directory.approvals.record_decision(RUN_ID, "declined")
    assert get_failure(state_directory, create_request(), is_required=False) == Failure.STUDY_DECLINED


PRIVATE_STUDY = create_test_study(**SETTINGS, pretrained=True, privacy={"epsilon": 2.5})


@pytest.mark.parametrize(
    ("policy_text", "context_fields", "expected_texts", "absent_text"),
    [
        ("smallest_group = 12", {}, ["hospitals: 4 rounds", "a masked update", "12 patients", "2 folds"], "unmasked"),
        ("", {"study": create_test_study()}, ["an unmasked update", "no differential privacy"], "folds"),
        ("epsilon_limit = 9", {"study": PRIVATE_STUDY}, ["2.5 at delta 1e-05", "7.5 in all 3", "0.00 of 9"], "random"),
        ("", {"initial_model": CARD}, [f"from the federated model of run '{RUN_ID}'"], "random"),
        ("test_only = true", {"study": PRIVATE_STUDY}, ["nothing; it tests", "no privacy budget"], "update"),
        ("", {"evaluated_model": CARD}, ["nothing; it tests the federated model"], "update"),
    ],
)
def test_text_states_effects_at_site(state_directory, policy_text, context_fields, expected_texts, absent_text):
    state_directory.policy_path.write_text(policy_text)
    get_failure(state_directory, create_request(**context_fields))
    text = format_approval(*state_directory.approvals.load_approvals(), state_directory).partition("Settings")[0]
    assert [expected for expected in expected_texts if expected not in text] == []
    assert absent_text not in text


@pytest.mark.parametrize("name", ["", "a\nb", "\x1b[2J", "x" * 101])
def test_study_name_is_one_printable_line(name):
    with pytest.raises(ValueError, match="name"):
        create_test_study(name=name)
