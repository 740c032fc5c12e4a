import pytest

from glaucofed_common.settings.migrations import resolve_stored_study
from glaucofed_common.settings.study import Study

STORED_STUDY = Study(seed=3, backbone="resnet18", input_size=64, split=(2, 1, 1), federation={"rounds": 5})


@pytest.mark.parametrize(
    "settings",
    [{}, {"seed": 3, "split": [2, 1, 1]}, {"backbone": "resnet18"}, {"federation": {"strategy": "fedavg"}}],
)
def test_unspecified_settings_come_from_stored_study(settings):
    assert resolve_stored_study(Study(**settings), STORED_STUDY) is STORED_STUDY


@pytest.mark.parametrize(
    "settings",
    [{"seed": 0}, {"federation": {"rounds": 16}}, {"protocol": "transfer"}, {"privacy": {"epsilon": 8}}],
)
def test_conflicting_setting_keeps_requested_study(settings):
    requested = Study(**settings)
    assert resolve_stored_study(requested, STORED_STUDY) is requested
