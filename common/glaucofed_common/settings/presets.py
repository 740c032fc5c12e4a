"""The defaults that depend on the backbone and the preset. The field defaults are EfficientNet-B3's `standard`."""

from typing import Any

from glaucofed_common.core.enums import Preset
from glaucofed_common.core.schema import merge_nested
from glaucofed_common.settings.backbones import BACKBONES, get_backbone

_FULL_DEFAULTS = {
    "training": {"batch_size": 32, "frozen_share": 0.0, "train_depthwise": True},
    "federation": {"rounds": 48},
    "finetuning": {"rounds": 16},
}
_TRANSFORMER_DEFAULTS = {
    "training": {"learning_rate": 5e-5, "head_rate_factor": 20},
    "federation": {"server_step": 1.0},
}
_FULL_INPUT_SIZES = {BACKBONES["efficientnet_b3"]: 300, BACKBONES["dinov2_small"]: 224}


def get_preset_defaults(backbone_name: str, preset: Preset) -> dict[str, Any]:
    """Return the nested settings that replace the field defaults of `Study`.

    Args:
        backbone_name: The value of the `backbone` setting.
        preset: The value of the `preset` setting.
    """
    backbone = get_backbone(backbone_name)
    defaults: dict[str, Any] = {"input_size": backbone.input_size}
    if preset == Preset.FULL:
        defaults = {**_FULL_DEFAULTS, "input_size": _FULL_INPUT_SIZES.get(backbone, max(224, backbone.input_size))}
    return merge_nested(defaults, _TRANSFORMER_DEFAULTS) if backbone == BACKBONES["dinov2_small"] else defaults
