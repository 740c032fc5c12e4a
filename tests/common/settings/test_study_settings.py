"""Derived defaults and validation of `Study`."""

import json
import tomllib

import pytest

from glaucofed import GlaucofedError, Study
from glaucofed.api.studies import load_settings
from glaucofed_common.core.schema import merge_nested
from glaucofed_common.settings.scoring import NETWORK_ONLY
from glaucofed_common.settings.study import AugmentationSettings


@pytest.mark.parametrize(
    ("values", "overrides"),
    [
        ({"pretrained": False}, {"backbone": "resnet18"}),
        ({"pretrained": False}, {"pretrained": True}),
        ({}, {"preset": "full"}),
        ({}, {"privacy": {"epsilon": 8}}),
        ({"protocol": "transfer"}, {"protocol": "leave-one-out"}),
        ({"preset": "full", "training": {"dropout": 0.1}}, {"preset": "standard"}),
        ({"augmentation": {"zoom": 0.1}}, {"augmentation": {"tone": False}}),
        ({"input_size": 160}, {"backbone": "resnet18"}),
    ],
)
def test_overrides_recompute_derived_defaults(values, overrides):
    assert Study(**load_settings(Study(**values), overrides)) == Study(**merge_nested(values, overrides))


def test_preset_and_backbone_set_overridable_defaults():
    standard, full = Study(), Study(preset="full")
    assert standard.backbone == full.backbone == "efficientnet_b3"
    assert (full.input_size, full.training.frozen_share) == (300, 0)
    assert full.federation.rounds > standard.federation.rounds
    assert Study(preset="full", federation={"rounds": 2}, input_size=64).federation.rounds == 2
    for preset in ("standard", "full"):
        dino = Study(preset=preset, backbone="DINOv2-small")
        assert dino.input_size % 14 == 0
        assert dino.training.learning_rate < standard.training.learning_rate / 4


def test_strategy_sets_batch_norm_default():
    assert Study().training.batch_norm == "frozen"
    assert Study(federation={"strategy": "fedbn"}).training.batch_norm == "live"


@pytest.mark.parametrize(
    ("settings", "expected_message"),
    [
        ({"federation": {"strategy": "fedsgd"}}, r"federation\.strategy: There is no strategy 'fedsgd'.*fedavg"),
        ({"federation": {"strategy": {"name": "fedavg"}}}, r"federation\.strategy: .*string"),
        ({"federation": {"strategy": "fedbn"}, "training": {"batch_norm": "frozen"}}, r"training\.batch_norm"),
        ({"federation": {"secure_aggregation": True, "compress": False}}, r"federation\.compress = true"),
        ({"privacy": {"epsilon": 8}, "pretrained": False}, "pretrained = true"),
        ({"privacy": {"epsilon": 8}, "federation": {"strategy": "fedadam"}}, "fedadam"),
        ({"protocol": "transfer", "arms": ["federated"]}, "transfer has no arm federated"),
    ],
)
def test_invalid_settings_are_rejected(settings, expected_message):
    with pytest.raises(GlaucofedError, match=expected_message):
        Study.from_mapping(settings, "study.toml")


def test_overrides_recompute_defaults_of_nested_instance():
    study = Study(augmentation=AugmentationSettings(rotation=5))
    assert not Study(**load_settings(study, {"augmentation": {"tone": False}})).augmentation.channel_mixing


@pytest.mark.parametrize(
    ("settings", "expected_message"),
    [
        ({"federation": {"strategy_options": {"fedavgm": {"beta": 1}}}}, r"(?s)momentum.*beta: no such setting"),
        ({"federation": {"strategy_options": {"fedavgm": {"momentum": 1}}}}, "momentum: .*less than 1"),
        ({"federation": {"strategy_options": {"fedavgn": {}}}}, "no strategy 'fedavgn'"),
        ({"federation": {"strategy_options": {"ditto": {"regularization": "/etc"}}}}, "should match pattern"),
        ({"training": {"loss": "dice"}}, r"training\.loss: There is no loss 'dice'"),
        ({"training": {"loss": "focal"}, "privacy": {"epsilon": 8}}, "trains with bce"),
        ({"input_size": 64, "scoring": {"cdr_weight": 6}}, "raise input_size"),
    ],
)
def test_invalid_options_are_rejected(settings, expected_message):
    with pytest.raises(GlaucofedError, match=expected_message):
        Study.from_mapping(settings, "study.toml")


def test_study_file_records_default_options():
    study = Study(federation={"strategy": "fedavgm", "strategy_options": {"fedavgm": {"learning_rate": 2}}})
    values = tomllib.loads(study.to_toml())
    assert values["federation"]["strategy_options"] == {"fedavgm": {"momentum": 0.5, "learning_rate": 2}}
    assert {study: True}[Study(**values)]


def test_stored_study_keeps_earlier_behaviour(tmp_path):
    values = Study(seed=3).model_dump(mode="json", exclude={"scoring": True, "split_seed": True, "training": {"loss"}})
    (tmp_path / "study.json").write_text(json.dumps(values))
    study = Study.load_json(tmp_path / "study.json")
    assert (study.scoring, study.resolved_split_seed, study.training.loss) == (NETWORK_ONLY, 3, "bce")
    assert Study().scoring != NETWORK_ONLY
    assert Study(seed=3, split_seed=0).resolved_split_seed == 0
