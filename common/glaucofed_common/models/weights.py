"""Conversion between a model and its flat weight array, and the selection of the layers to train."""

from collections.abc import Container, Sequence

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _BatchNorm

from glaucofed_common.core.state import Mask, ParameterMasks, Weights
from glaucofed_common.models.classifier import Classifier
from glaucofed_common.settings.study import TrainingSettings


def get_float_tensors(model: nn.Module) -> dict[str, Tensor]:
    """Return the floating-point entries of `model.state_dict()`, whose order defines the flat array.

    Integer buffers, such as BatchNorm's batch counter, do not affect the output, so they are not sent or stored.

    Args:
        model: A network on any device.
    """
    return {name: tensor for name, tensor in model.state_dict().items() if tensor.is_floating_point()}


def flatten_weights(model: nn.Module) -> Weights:
    """Return a copy of the floating-point parameters and buffers of `model`, as one array on the host.

    Args:
        model: A network on any device.
    """
    return flatten_tensors(list(get_float_tensors(model).values()))


def assign_weights(model: nn.Module, weights: Weights) -> None:
    """Overwrite the parameters and buffers of `model` in place with `weights`, a result of `flatten_weights`.

    Args:
        model: A network on any device.
        weights: The flat weights of a network with the same architecture.
    """
    assign_tensors(list(get_float_tensors(model).values()), weights)


def flatten_tensors(tensors: Sequence[Tensor]) -> Weights:
    """Concatenate `tensors` on their device, and copy the result to the host in one transfer.

    Args:
        tensors: Floating-point tensors on one device.
    """
    flat = torch.cat([tensor.reshape(-1) for tensor in tensors]).float()
    # Pinned memory is several times faster to fill and to upload again.
    return (torch.empty_like(flat, device="cpu", pin_memory=True).copy_(flat) if flat.is_cuda else flat.cpu()).numpy()


def assign_tensors(tensors: Sequence[Tensor], values: Weights) -> None:
    """Overwrite `tensors` in place with `values`, a result of `flatten_tensors`, in one transfer.

    Args:
        tensors: Floating-point tensors on one device.
        values: A flat array with as many elements as `tensors` have in total.
    """
    chunks = torch.tensor(values, device=tensors[0].device).split([tensor.numel() for tensor in tensors])
    for tensor, chunk in zip(tensors, chunks, strict=True):
        tensor.copy_(chunk.view(tensor.shape))


def is_depthwise(layer: nn.Module) -> bool:
    """Return whether `layer` is a depthwise convolution.

    Args:
        layer: Any layer of a backbone.
    """
    return isinstance(layer, nn.Conv2d) and layer.groups == layer.in_channels > 1


def get_batch_norm_layers(model: nn.Module) -> dict[str, nn.Module]:
    """Return the BatchNorm layers of `model`. They are matched by type, because names such as Xception's vary.

    Args:
        model: A network on any device.
    """
    return {name: layer for name, layer in model.named_modules() if isinstance(layer, _BatchNorm)}


def get_live_batch_norm_layers(model: nn.Module, training: TrainingSettings) -> dict[str, nn.Module]:
    """Return the BatchNorm layers that update their running statistics.

    Args:
        model: A classifier or its backbone, after `freeze_layers`.
        training: The result is empty unless `training.batch_norm` is "live".
    """
    layers = get_batch_norm_layers(model) if training.batch_norm == "live" else {}
    return {
        name: layer
        for name, layer in layers.items()
        if all(parameter.requires_grad for parameter in layer.parameters())
    }


def freeze_layers(model: Classifier, training: TrainingSettings) -> None:
    """Set `requires_grad` on every parameter of the backbone.

    Args:
        model: The model to modify. Its head is always trainable.
        training: Supplies `frozen_share` and `train_depthwise`.
    """
    layers = [layer for layer in model.backbone.modules() if list(layer.parameters(recurse=False))]
    frozen_count = round(training.frozen_share * len(layers))
    for index, layer in enumerate(layers):
        is_trainable = index >= frozen_count and (training.train_depthwise or not is_depthwise(layer))
        for parameter in layer.parameters(recurse=False):
            parameter.requires_grad_(is_trainable)


def create_parameter_masks(model: Classifier, training: TrainingSettings) -> ParameterMasks:
    """Apply `freeze_layers`, and return the masks over the model's flat weight array.

    Args:
        model: The model, whose `requires_grad` flags are modified.
        training: Supplies `frozen_share`, `train_depthwise` and `batch_norm`.
    """
    freeze_layers(model, training)
    tensors = get_float_tensors(model)

    def create_mask(tensor_names: Container[str]) -> Mask:
        return np.repeat([name in tensor_names for name in tensors], [tensor.numel() for tensor in tensors.values()])

    def create_layer_mask(layer_names: Container[str]) -> Mask:
        return create_mask({name for name in tensors if name.rpartition(".")[0] in layer_names})

    statistics = create_mask(dict(model.named_buffers()))
    return ParameterMasks(
        statistics=statistics,
        batch_norm=create_layer_mask(get_batch_norm_layers(model)),
        trainable=create_mask({name for name, parameter in model.named_parameters() if parameter.requires_grad}),
        learned_statistics=statistics & create_layer_mask(get_live_batch_norm_layers(model, training)),
    )
