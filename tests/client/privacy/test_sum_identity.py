"""Every stage of a secure sum must have the run, trial, round and site weights of its setup stage."""

import pytest
from flwr.app import Context, RecordDict

from glaucofed_client.privacy.policy import Policy
from glaucofed_client.privacy.secure_aggregation import SecureAggregationClient
from glaucofed_common.flower.messages import initialize_run
from glaucofed_common.flower.secaggplus import Key, Stage, get_setup_parameters
from glaucofed_common.models.card import RunContext
from glaucofed_common.settings.trials import Trial
from glaucofed_common.wire.replies import Failure, RejectedError
from glaucofed_common.wire.requests import MaskingStage
from support.studies import create_test_study

CONTEXT = RunContext(run="0" * 16, study=create_test_study())


@pytest.mark.parametrize(
    "overrides",
    [
        {"context": RunContext(run="1" * 16, study=CONTEXT.study)},
        {"context": CONTEXT.with_trial(Trial(fold=1))},
        {"round": 2},
        {"site_weights": {"a": 0.5, "b": 0.25, "c": 0.25}},
        {"site_weights": dict.fromkeys("abd", 0.25)},
    ],
    ids=["run", "trial", "round", "weights", "names"],
)
def test_stage_of_another_sum_is_rejected(tmp_path, overrides):
    initialize_run(1)
    node_context = Context(1, 1, {}, RecordDict(), {})

    def run_stage(protocol_fields, **fields):
        fields = {"context": CONTEXT, "round": 1, "site_weights": dict.fromkeys("abc", 0.25)} | fields
        request = MaskingStage(protocol_fields=protocol_fields, **fields)
        return SecureAggregationClient("a", request, Policy(), tmp_path, node_context).exchange_keys()

    assert run_stage({**get_setup_parameters(3), Key.THRESHOLD: 3})
    with pytest.raises(RejectedError) as raised:
        run_stage({Key.STAGE: Stage.SHARE_KEYS, "1": [], "2": [], "3": []}, **overrides)
    assert raised.value.failure == Failure.MASKING_INTERRUPTED
