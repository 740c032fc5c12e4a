"""The classifier: a backbone with a linear head that outputs one logit."""

import difflib
from pathlib import Path
from typing import Any

import timm
import torch
import torchvision
from timm.models.vgg import VGG
from torch import Tensor, nn

from glaucofed_common.core.errors import GlaucofedError
from glaucofed_common.core.registry import UnknownNameError
from glaucofed_common.settings.backbones import ALEXNET, BACKBONES, PLUGIN_BACKBONES, get_backbone


class Classifier(nn.Module):
    """A binary image classifier whose head is initialized to zero.

    Args:
        backbone: A key of `BACKBONES`, the name of a plug-in, or a timm model name.
        input_size: The side length of the input images, in pixels.
        pretrained: Load pretrained weights into the backbone.
        weights_path: The file of pretrained weights. If None, they are downloaded.

    Raises:
        GlaucofedError: If `backbone` is unknown, or does not support `input_size`.
    """

    def __init__(
        self, backbone: str, input_size: int, *, pretrained: bool = False, weights_path: Path | None = None
    ) -> None:
        super().__init__()
        self.backbone = _create_backbone(backbone, input_size, pretrained, weights_path)
        if stage_count := get_backbone(backbone).stage_count:
            _truncate_efficientnet(self.backbone, stage_count)
        self.dropout = nn.Dropout(0)
        try:
            with torch.no_grad():
                features = self.backbone.eval()(torch.zeros(1, 3, input_size, input_size))
        except (RuntimeError, AssertionError) as error:
            raise GlaucofedError(
                f"The backbone {backbone} does not support input_size = {input_size}. Change input_size. ({error})"
            ) from error
        if not isinstance(features, Tensor) or features.dim() != 2:
            raise GlaucofedError(
                f"The backbone {backbone} must return one tensor of shape (batch, feature_count). Pool and flatten its "
                "feature maps."
            )
        self.head = nn.Linear(features.shape[1], 1)
        nn.init.zeros_(self.head.weight)
        nn.init.zeros_(self.head.bias)

    def forward(self, images: Tensor) -> Tensor:
        return self.classify_features(self.backbone(images))

    def classify_features(self, features: Tensor) -> Tensor:
        """Return one float32 logit for each row of `features`, the backbone's pooled output.

        Args:
            features: A tensor with shape (batch_size, feature_count).
        """
        # 16-bit logits would have ties, which distort the AUC.
        with torch.autocast(features.device.type, enabled=False):
            logits: Tensor = self.head(self.dropout(features.float()))
        return logits.squeeze(1)


class _PooledConvolutions(nn.Module):
    """VGG or AlexNet with global average pooling, without the dense layers that hold 90% of their weights."""

    def __init__(self, features: nn.Module) -> None:
        super().__init__()
        self.features = features

    def forward(self, images: Tensor) -> Tensor:
        feature_maps: Tensor = self.features(images)
        return feature_maps.mean((2, 3))


def resolve_model_name(backbone: str) -> str:
    """Return the timm model name of a backbone, `ALEXNET`, or the name of a plug-in.

    Args:
        backbone: The value of the `backbone` setting.

    Raises:
        GlaucofedError: If timm has no such model or pretrained tag, in which case the message suggests similar names,
            or if a plug-in has the name of a timm model.
    """
    if not (name := get_backbone(backbone).model_name):
        if timm.is_model(backbone):
            raise GlaucofedError(f"The plug-in backbone {backbone!r} has the name of a timm model. Rename the plug-in.")
        return backbone
    if name != ALEXNET and (not timm.is_model(name) or ("." in name and name not in timm.list_pretrained())):
        similar_names = difflib.get_close_matches(backbone, [*BACKBONES, *timm.list_models()])
        raise UnknownNameError(
            f"There is no backbone {backbone!r}. Use {', '.join([*BACKBONES, *PLUGIN_BACKBONES.names])} or the name of "
            "a timm model. For a plug-in, install the package that provides it."
            + (f" Close names: {', '.join(dict.fromkeys(similar_names))}." if similar_names else "")
        )
    return name


def _create_backbone(backbone: str, input_size: int, pretrained: bool, weights_path: Path | None) -> nn.Module:
    model_name = resolve_model_name(backbone)
    if create_network := get_backbone(backbone).create_network:
        network: nn.Module = create_network(input_size, pretrained and not weights_path)
        if weights_path:
            network.load_state_dict(timm.models.load_state_dict(str(weights_path)), strict=False)
        return network
    if model_name == ALEXNET:
        alexnet = torchvision.models.alexnet(weights="DEFAULT" if pretrained and not weights_path else None)
        if weights_path:
            alexnet.load_state_dict(timm.models.load_state_dict(str(weights_path)), strict=False)
        return _PooledConvolutions(alexnet.features)
    config = timm.models.get_pretrained_cfg(model_name)
    size_options: dict[str, Any] = {"img_size": input_size} if config and config.fixed_input_size else {}
    source = {"file": str(weights_path), "custom_load": False} if weights_path else None
    model = timm.create_model(model_name, pretrained, pretrained_cfg_overlay=source, num_classes=0, **size_options)
    return _PooledConvolutions(model.features) if isinstance(model, VGG) else model


def _truncate_efficientnet(efficientnet: Any, stage_count: int) -> None:
    efficientnet.blocks = efficientnet.blocks[:stage_count]
    efficientnet.conv_head, efficientnet.bn2 = nn.Identity(), nn.Identity()
