"""The privacy guarantee in a model card."""

import json

import pytest

from glaucofed_common.models.card import Adaptation, ModelCard, RunContext
from glaucofed_common.statistics.calibration import OperatingPoint
from support.studies import create_test_study


def test_card_has_weakest_unit_and_lowest_format_version():
    study = create_test_study(pretrained=True, arms=["federated"], privacy={"epsilon": 8})
    context = RunContext(run="0" * 16, study=study)
    plain_card = ModelCard.from_context(context, "federated", ("a", "b"), 1, OperatingPoint())
    assert plain_card.record_privacy(create_test_study(), [True, True]) == plain_card
    assert plain_card.inherit_privacy(plain_card) == plain_card
    private_card = plain_card.record_privacy(study, [True, False])
    assert json.loads(private_card.model_dump_json())["privacy"] == {"epsilon": 8, "delta": 1e-5, "unit": "photograph"}
    adapted_card = plain_card.with_adaptation(Adaptation(parents=private_card.lineage, photographs=9, recentred=False))
    grandchild_card = adapted_card.inherit_privacy(plain_card.inherit_privacy(private_card))
    assert ModelCard.model_validate_json(grandchild_card.model_dump_json()).ancestor_privacy == private_card.privacy
    with pytest.raises(ValueError, match="format_version is 1"):
        ModelCard.model_validate(private_card.model_dump() | {"format_version": 1})


def test_guarantee_includes_that_of_initial_model():
    study = create_test_study(pretrained=True, arms=["federated"], privacy={"epsilon": 8})
    plain_card = ModelCard.from_context(RunContext(run="0" * 16, study=study), "federated", ("a",), 1, OperatingPoint())
    private_card = plain_card.record_privacy(study, [False])
    guarantee = plain_card.record_privacy(study, [True], private_card).privacy
    assert (guarantee.epsilon, guarantee.delta, guarantee.unit) == (16, 2e-5, "photograph")
    assert plain_card.record_privacy(study, [True], plain_card).privacy is None
    descendant_card = plain_card.record_privacy(create_test_study(), [True], private_card)
    assert (descendant_card.privacy, descendant_card.ancestor_privacy) == (None, private_card.privacy)
