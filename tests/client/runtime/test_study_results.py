"""The validation of a delivered core model."""

import numpy as np
import pytest

from glaucofed_client.runtime.study_results import StudyResults
from glaucofed_common.core.enums import Arm
from glaucofed_common.models.card import ModelCard, RunContext
from glaucofed_common.models.classifier import Classifier
from glaucofed_common.models.model_file import read_weights
from glaucofed_common.models.weights import flatten_weights
from glaucofed_common.settings.trials import Trial
from glaucofed_common.statistics.calibration import OperatingPoint
from glaucofed_common.wire.delivery import StoreModel
from glaucofed_common.wire.replies import RejectedError
from support.studies import create_test_study

CONTEXT = RunContext(run="0" * 16, study=create_test_study())


def create_card(context=CONTEXT, arm=Arm.FEDERATED, site_name="north"):
    return ModelCard.from_context(context, arm, (site_name,), 1, OperatingPoint(source="default"))


@pytest.fixture(scope="module")
def valid_request():
    weights = flatten_weights(Classifier(CONTEXT.study.backbone, CONTEXT.study.input_size))
    return StoreModel(context=CONTEXT, array=weights, card=create_card())


@pytest.mark.parametrize(
    "create_changes",
    [
        lambda weights: {"array": weights[1:]},
        lambda weights: {"array": weights.astype(np.float64)},
        lambda weights: {"array": np.full_like(weights, np.nan)},
        lambda _: {"card": create_card(arm=Arm.FINETUNED)},
        lambda _: {"card": create_card(site_name="x" * 1_000_000)},
        lambda _: {"card": create_card(RunContext(run="1" * 16, study=CONTEXT.study))},
        lambda _: {"card": create_card(RunContext(run=CONTEXT.run, study=create_test_study(backbone="resnet18")))},
        lambda _: {"context": CONTEXT.with_trial(Trial(fold=7))},
    ],
)
def test_invalid_model_is_not_stored(valid_request, tmp_path, create_changes):
    request = valid_request.model_copy(update=create_changes(valid_request.array))
    with pytest.raises(RejectedError):
        StudyResults(tmp_path, CONTEXT.study).store_model(request)
    assert list(tmp_path.iterdir()) == []


def test_stored_model_is_not_replaced(valid_request, tmp_path):
    results = StudyResults(tmp_path, CONTEXT.study)
    results.store_model(valid_request)
    results.store_model(valid_request.model_copy(update={"array": valid_request.array * 0}))
    weights, card = read_weights(tmp_path / "core.safetensors")
    assert np.array_equal(weights, valid_request.array)
    assert card == valid_request.card
