"""The backbones that have a short name, and plug-ins. Any other timm model is available under its timm name."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from glaucofed_common.core.registry import Registry

NetworkFactory = Callable[[int, bool], Any]
"""Creates a plug-in's `torch.nn.Module`, given the input size and whether to load its pretrained weights."""


@dataclass(frozen=True)
class Backbone:
    """The architecture and defaults behind a backbone name."""

    model_name: str
    """A timm model name, optionally with a pretrained tag, or `ALEXNET`, which comes from torchvision."""
    input_size: int = 160
    """The default of the `input_size` setting."""
    grad_cam_layer: str | None = None
    """The name of the module whose activations Grad-CAM uses."""
    grad_cam_elementwise: bool = False
    """Weight each activation by its own gradient, which suits a layer that is not the last before pooling."""
    stage_count: int | None = None
    """If set, an EfficientNet keeps only this many stages, and drops its head convolution."""
    create_network: NetworkFactory | None = None
    """Set only for a plug-in, whose `model_name` is empty."""


ALEXNET = "alexnet"
BACKBONES = {
    # Grad-CAM skips the last two stages, whose activation gathers in the corners whatever image region caused it.
    "efficientnet_b3": Backbone("efficientnet_b3.ra2_in1k", 160, "blocks.4", grad_cam_elementwise=True),
    "efficientnet_b3_trunk": Backbone("efficientnet_b3.ra2_in1k", 224, "blocks.4", stage_count=5),
    "dinov2_small": Backbone("vit_small_patch14_dinov2.lvd142m", 126),
    "xception": Backbone("legacy_xception.tf_in1k", 299, "act4"),
    "inception_v3": Backbone("inception_v3.tv_in1k", 299, "Mixed_7c"),
    "vgg16": Backbone("vgg16.tv_in1k", 224, "features.29"),
    "vgg19": Backbone("vgg19.tv_in1k", 224, "features.35"),
    "resnet18": Backbone("resnet18.a1_in1k", 224, "layer4"),
    "resnet34": Backbone("resnet34.a1_in1k", 224, "layer4"),
    "resnet50": Backbone("resnet50.a1_in1k", 224, "layer4"),
    "alexnet": Backbone(ALEXNET, 224, "features.11"),
}


def _create_plugin_entry(value: object) -> Backbone:
    if isinstance(value, Backbone):
        return value
    if not callable(value):
        raise TypeError(f"A backbone must be a function of input_size and pretrained, not {value}.")
    return Backbone("", create_network=value)


PLUGIN_BACKBONES = Registry("backbone", "glaucofed.backbones", _create_plugin_entry)


def register_backbone[Factory: NetworkFactory](
    name: str, *, input_size: int = 160, grad_cam_layer: str | None = None
) -> Callable[[Factory], Factory]:
    """Return a decorator that registers a function of `input_size` and `pretrained` as a backbone.

    The function returns a `torch.nn.Module` that maps images of shape (batch, 3, input_size, input_size) to features
    of shape (batch, feature_count). If `pretrained` is true, it must load its pretrained weights or raise an exception.

    Args:
        name: The value of the `backbone` setting that selects the function.
        input_size: The default of the `input_size` setting.
        grad_cam_layer: The name of the module that heat maps use. By default it is the last with a feature map.

    Raises:
        ValueError: If `name` is invalid, built in or already registered.
    """
    if _find_built_in_backbone(name):
        raise ValueError(f"The backbone {name!r} is built in. Choose another name.")

    def register_factory(factory: Factory) -> Factory:
        PLUGIN_BACKBONES.add_entry(name, Backbone("", input_size, grad_cam_layer, create_network=factory))
        return factory

    return register_factory


def get_backbone(name: str) -> Backbone:
    """Return the built-in or plug-in entry for `name`, or else a default entry that treats it as a timm model name.

    Args:
        name: The backbone name. Short names match regardless of case, "-" and "_", as in ResNet-18 or InceptionV3.

    Raises:
        UnknownNameError: If the entry point of a plug-in cannot be loaded.
    """
    if backbone := _find_built_in_backbone(name):
        return backbone
    return PLUGIN_BACKBONES.get_entry(name) if name in PLUGIN_BACKBONES else Backbone(name)


def _find_built_in_backbone(name: str) -> Backbone | None:
    backbones = {_normalize_name(short_name): backbone for short_name, backbone in BACKBONES.items()}
    return backbones.get(_normalize_name(name))


def _normalize_name(name: str) -> str:
    return name.lower().replace("-", "").replace("_", "")
