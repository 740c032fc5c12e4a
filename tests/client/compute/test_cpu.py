"""The CPU-optimized layers, compared with timm's."""

from contextlib import contextmanager

import pytest
import torch
from timm.models._efficientnet_blocks import InvertedResidual, SqueezeExcite

from glaucofed_client.compute.cpu.blocks import FusedBlock
from glaucofed_client.compute.cpu.depthwise import FastDepthwise
from glaucofed_client.compute.cpu.threads import launch_kernel
from glaucofed_client.compute.device import Device
from glaucofed_client.compute.executor import NetworkExecutor
from glaucofed_client.imaging.transforms import convert_to_tensor, normalize_images
from glaucofed_common.models.classifier import Classifier
from glaucofed_common.models.weights import (
    assign_weights,
    flatten_weights,
    freeze_layers,
    get_batch_norm_layers,
    get_live_batch_norm_layers,
)
from glaucofed_common.settings.study import Study

CPU = Device(torch.device("cpu"), torch.float32)


@contextmanager
def use_thread_count(thread_count):
    original_count = torch.get_num_threads()
    torch.set_num_threads(thread_count)
    try:
        yield
    finally:
        torch.set_num_threads(original_count)


def compute_backbone_gradient(network, features, grad_features):
    parameters = [parameter for parameter in network.backbone.parameters() if parameter.requires_grad]
    return torch.cat([gradient.flatten() for gradient in torch.autograd.grad(features, parameters, grad_features)])


@pytest.mark.parametrize(
    ("backbone", "input_size", "batch_size", "training", "expected_types"),
    [
        ("efficientnet_b3", 66, 6, {}, {FusedBlock}),
        ("efficientnet_b0", 45, 5, {"frozen_share": 0, "train_depthwise": True}, {FusedBlock}),
        ("efficientnet_b0", 96, 16, {"frozen_share": 0, "train_depthwise": True}, {FusedBlock}),
        ("efficientnet_b0", 64, 6, {"batch_norm": "live"}, {FusedBlock, FastDepthwise}),
        ("tf_efficientnet_b0", 64, 6, {"train_depthwise": True}, {FusedBlock}),
        ("tf_efficientnet_lite0", 64, 6, {"train_depthwise": True}, {FastDepthwise}),
        ("test_convnext", 64, 6, {"train_depthwise": True}, {FastDepthwise}),
        ("xception", 71, 6, {"frozen_share": 0.5, "train_depthwise": True}, {FastDepthwise}),
    ],
)
def test_optimized_backbone_matches_timm(backbone, input_size, batch_size, training, expected_types):
    torch.manual_seed(0)
    training, images = Study(training=training).training, torch.rand(batch_size, 3, input_size, input_size)
    reference, network = Classifier(backbone, input_size), Classifier(backbone, input_size)
    for layer in get_batch_norm_layers(reference).values():
        layer.momentum = 0.7
        torch.nn.init.uniform_(layer.weight, 0.5, 1)
        torch.nn.init.normal_(layer.bias, 0, 0.3)
    with torch.no_grad():
        reference.train()(normalize_images(images))
    freeze_layers(reference, training)
    freeze_layers(network, training)
    executor = NetworkExecutor(network, CPU, tuple(get_live_batch_norm_layers(network.backbone, training)))
    executor.compute_features(images)  # Nothing from this call may outlive the change of weights.
    assign_weights(network, flatten_weights(reference))
    executor.set_mode(is_training=True)
    live_layers = get_live_batch_norm_layers(reference, training)
    for name, layer in get_batch_norm_layers(reference).items():
        layer.train(name in live_layers)

    executed_types = set()
    with torch.nn.modules.module.register_module_forward_hook(lambda module, *_: executed_types.add(type(module))):
        actual = executor.compute_features(images)
    assert executed_types & {FusedBlock, FastDepthwise} == expected_types
    expected = reference.backbone(normalize_images(images))
    assert (actual - expected).norm() < 1e-3 * expected.norm()
    grad_features = torch.randn_like(expected)
    expected_gradient = compute_backbone_gradient(reference, expected, grad_features)
    actual_gradient = compute_backbone_gradient(network, actual, grad_features)
    assert (actual_gradient - expected_gradient).norm() < 1e-2 * expected_gradient.norm()


@pytest.mark.parametrize(("precision", "tolerance"), [(torch.float32, 1e-4), (torch.bfloat16, 0.03)])
@pytest.mark.parametrize(("kernel_size", "stride", "batch_size"), [(3, 1, 1), (3, 2, 16), (5, 1, 16), (5, 2, 3)])
def test_fused_block_matches_timm(precision, tolerance, kernel_size, stride, batch_size):
    torch.manual_seed(0)
    block = InvertedResidual(8, 8, kernel_size, stride, exp_ratio=5, act_layer=torch.nn.SiLU, se_layer=SqueezeExcite)
    for norm in get_batch_norm_layers(block.eval()).values():
        for values in (norm.weight, norm.bias, norm.running_mean, norm.running_var):
            torch.nn.init.uniform_(values, 0.3, 2)
    maps = (4 * torch.randn(batch_size, 8, 11, 14)).requires_grad_()
    expected_output, inputs = block(maps), [maps, *block.parameters()]
    grad_output = torch.randn_like(expected_output)
    assert FusedBlock.can_replace(block)
    with use_thread_count(3):
        with Device(torch.device("cpu"), precision).autocast():
            actual_output = FusedBlock(block)(maps).float()
        actual_tensors, expected_tensors = (
            [output, *torch.autograd.grad(output, inputs, grad_output)] for output in (actual_output, expected_output)
        )
    for actual, expected in zip(actual_tensors, expected_tensors, strict=True):
        assert (actual - expected).norm() <= tolerance * expected.norm()


def test_fused_block_propagates_nan():
    block = InvertedResidual(8, 16, exp_ratio=2, act_layer=torch.nn.SiLU, se_layer=SqueezeExcite).eval()
    with Device(torch.device("cpu"), torch.bfloat16).autocast():
        assert FusedBlock(block)(torch.full((2, 8, 4, 4), torch.nan)).isnan().all()


def test_launch_kernel_divides_channels_and_propagates_errors():
    channel_ranges = []
    with use_thread_count(3):
        launch_kernel(lambda start, stop: channel_ranges.append((start, stop)), 10)
        with pytest.raises(ZeroDivisionError):
            launch_kernel(lambda start, stop: 1 / (stop - 10), 10)
    assert sorted(channel_ranges) == [(0, 3), (3, 6), (6, 10)]


def test_activation_cache_is_invalidated_by_frozen_weights():
    torch.manual_seed(0)
    network, crops = Classifier("efficientnet_b0", 64), torch.randint(255, (3, 64, 64, 3), dtype=torch.uint8)
    freeze_layers(network, Study().training)
    executor, frozen_layer_calls = NetworkExecutor(network, CPU), []
    executor._frozen_layers.register_forward_hook(lambda *_: frozen_layer_calls.append(1))
    for layer, expected_count in ((network.head, 1), (network.backbone.conv_head, 1), (network.backbone.conv_stem, 2)):
        torch.nn.init.normal_(layer.weight)
        executor.set_mode(is_training=False)
        actual = executor.compute_logits(crops, full_precision=False, cache_key="batch").numpy()
        expected = network(normalize_images(convert_to_tensor(crops, CPU.torch_device))).detach().numpy()
        assert actual == pytest.approx(expected, rel=1e-3, abs=0)
        assert len(frozen_layer_calls) == expected_count
