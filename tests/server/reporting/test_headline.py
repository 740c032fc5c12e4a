import pytest

from glaucofed_common.core.enums import Arm, Protocol
from glaucofed_common.statistics.comparisons import AucDifference
from glaucofed_server.analysis.contrasts import Contrast
from glaucofed_server.analysis.gains import Scope
from glaucofed_server.reporting.headline import describe_worth, generate_gain_notes
from glaucofed_server.runs.summary import Summary
from support.runs import update_study

BETTER, WORSE, EQUAL, UNCLEAR = (0.1, 0.01, 1e-6), (-0.1, 0.01, 1e-6), (0, 0.001, 1), (0.01, 0.1, 0.9)


@pytest.fixture(scope="module")
def summary(run_template):
    return Summary.load_json(run_template / "run/summary.json")


def create_gains(*results):
    gains = {}
    for (scope, arm), (value, standard_error, q_value) in zip(
        [(Scope.HOME, Arm.FINETUNED), (Scope.OTHER_MEMBERS, Arm.FEDERATED)], results, strict=False
    ):
        difference = AucDifference(value=value, variance=standard_error**2, least_variance=1e-9, n=100)
        gains[scope, arm] = {"(mean)": Contrast(arm, Arm.LOCAL, "(mean)", difference, q_value, 0.02)}
    return gains


@pytest.mark.parametrize(
    ("results", "answer", "expected_text"),
    [
        ((BETTER, BETTER), "Yes", "higher at home (+0.100, from +0.080 to +0.120) and higher on other"),
        ((UNCLEAR, BETTER), "In part", "not shown to differ at home"),
        ((WORSE, BETTER), "In part", "lower at home"),
        ((WORSE, UNCLEAR), "No", "lower at home"),
        ((EQUAL, EQUAL), "No", "about the same at home"),
        ((EQUAL, UNCLEAR), "The data are too few to say", "not shown to differ on other"),
        ((BETTER,), "Yes", "not measured on other hospitals' cameras"),
    ],
)
def test_answer_follows_the_verdicts(summary, results, answer, expected_text):
    text = describe_worth(summary, create_gains(*results)).text
    assert text.startswith(f"{answer}: ")
    assert expected_text in text
    assert ". " not in text


@pytest.mark.parametrize(
    ("settings", "expected_text"),
    [
        ({"arms": (Arm.FEDERATED,)}, "the local arm was not run"),
        ({"arms": (Arm.LOCAL, Arm.CENTRALIZED)}, "the federated arm was not run"),
        ({"arms": (Arm.SVM,)}, "the local and federated arms were not run"),
        ({"protocol": Protocol.LEAVE_ONE_OUT}, "has no local arm"),
    ],
)
def test_answer_names_the_missing_arm(summary, settings, expected_text):
    assert expected_text in describe_worth(update_study(summary, **settings), {}).text


def test_notes_state_where_the_shared_model_trained_or_why_no_gain_was_measured(summary):
    assert "was trained at the other hospitals" in next(generate_gain_notes(summary))
    summary = summary.model_copy(update={"remote_differences": ()})
    for changed_summary, expected_text in [
        (update_study(summary, matrix=False), "matrix = false"),
        (summary.model_copy(update={"data": {}}), "deployed study"),
        (summary.model_copy(update={"format_version": 2}), "repeat its command"),
    ]:
        (note,) = generate_gain_notes(changed_summary)
        assert expected_text in note
