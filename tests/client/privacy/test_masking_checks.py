"""A site's checks of the server's requests under secure aggregation."""

import numpy as np
import pytest
from flwr.app import Context, RecordDict

from glaucofed_client.federation.handlers import admit_request
from glaucofed_client.privacy.policy import Policy
from glaucofed_client.privacy.secure_aggregation import SecureAggregationClient
from glaucofed_common.flower.messages import initialize_run
from glaucofed_common.flower.secaggplus import Key, Stage, get_setup_parameters
from glaucofed_common.models.card import RunContext
from glaucofed_common.wire import requests
from glaucofed_common.wire.replies import Failure, RejectedError
from support.studies import create_test_study

CONTEXT = RunContext(run="0" * 16, study=create_test_study(federation={"secure_aggregation": True}))


@pytest.fixture
def exchange_keys(tmp_path):
    """Run a stage as site `a`, which keeps its protocol state between calls."""
    initialize_run(1)
    node_context = Context(1, 1, {}, RecordDict(), {})

    def run_stage(site_names, fields, **policy_settings):
        site_weights = dict.fromkeys(site_names, 1 / len(site_names))
        request = requests.MaskingStage(context=CONTEXT, round=1, site_weights=site_weights, protocol_fields=fields)
        return SecureAggregationClient("a", request, Policy(**policy_settings), tmp_path, node_context).exchange_keys()

    return run_stage


@pytest.mark.parametrize(
    ("site_names", "overrides", "policy_settings"),
    [
        ("ab", {Key.THRESHOLD: 2}, {}),
        ("abc", {Key.THRESHOLD: 2}, {}),
        ("abcdefg", {Key.THRESHOLD: 3}, {}),
        ("abcd", {Key.THRESHOLD: 3}, {"fewest_participants": 4}),
        ("abcd", {Key.THRESHOLD: 3, Key.SHARE_NUMBER: 3}, {}),
        ("abc", {Key.THRESHOLD: 3, Key.MOD_RANGE: 2}, {}),
        ("abc", {Key.THRESHOLD: 3, Key.CLIPPING_RANGE: 8.0}, {}),
    ],
)
def test_weak_parameters_are_rejected(exchange_keys, site_names, overrides, policy_settings):
    with pytest.raises(RejectedError) as error:
        exchange_keys(site_names, get_setup_parameters(len(site_names)) | overrides, **policy_settings)
    assert error.value.failure == Failure.WEAK_MASKING


@pytest.mark.parametrize(
    ("active_indices", "dropped_indices"), [([1, 2], [3, 4]), ([1, 2, 3, 4], [4]), ([2, 3, 4], [1]), ([1, 2, 3], [])]
)
def test_unsafe_unmasking_is_rejected(exchange_keys, active_indices, dropped_indices):
    assert exchange_keys("abcd", get_setup_parameters(4) | {Key.THRESHOLD: 3})
    fields = {Key.STAGE: Stage.UNMASK, Key.ACTIVE_NODE_ID_LIST: active_indices, Key.DEAD_NODE_ID_LIST: dropped_indices}
    with pytest.raises(RejectedError) as error:
        exchange_keys("abcd", fields)
    assert error.value.failure == Failure.WEAK_MASKING


@pytest.mark.parametrize("request_type", [requests.TrainRound, requests.UploadLocalParameters])
def test_default_policy_rejects_unmasked_request_in_secure_study(request_type):
    request = request_type(context=CONTEXT, round=1, array=np.zeros(1, np.float32))
    with pytest.raises(RejectedError, match="requires secure aggregation"):
        admit_request(Policy(), request)
    assert admit_request(Policy(require_secure_aggregation=False), request).round == 1
