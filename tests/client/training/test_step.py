"""Training on the device. These tests need no Flower, conftest.py or image files, so they run on a bare GPU machine."""

import logging
from types import SimpleNamespace

import cv2
import numpy as np
import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from glaucofed_client.compute import device as device_module
from glaucofed_client.compute import executor, graphs
from glaucofed_client.compute.device import Device, select_device
from glaucofed_client.data.crop_loader import CropLoader
from glaucofed_client.data.splits import Split
from glaucofed_client.photographs.crops import crop_pixels
from glaucofed_client.training import step
from glaucofed_client.training.trainer import Trainer
from glaucofed_common.core.errors import GlaucofedError
from glaucofed_common.core.state import TrainState
from glaucofed_common.models.pretrained import create_initial_model
from glaucofed_common.models.weights import flatten_weights
from glaucofed_common.settings.machine import Machine
from glaucofed_common.settings.study import Study
from glaucofed_common.strategies import Strategy
from glaucofed_common.strategies.fedprox import FedProx
from glaucofed_common.training.schedule import Schedule

requires_cuda = pytest.mark.skipif(not torch.cuda.is_available(), reason="no CUDA device")
DEVICES = ["cpu", pytest.param("cuda", marks=requires_cuda)]
SCHEDULE = Schedule(1, 2, 1e-3)


class FakeCrop:
    def __init__(self, digest):
        self.digest = digest


class FakeCache:
    """Smooth random crops, which are brighter in the centre for an odd digest."""

    def __init__(self):
        self.read_count = 0

    def load_encoded(self, digests):
        self.read_count += len(digests)
        return [encode_crop(digest) for digest in digests]


def encode_crop(digest):
    pixels = cv2.resize(np.random.default_rng(digest).integers(0, 160, (8, 8, 3), np.uint8), (320, 320))
    pixels[110:210, 110:210] += np.uint8(90 * (digest % 2))
    return cv2.imencode(".jpg", pixels)[1].tobytes()


def create_split(sample_count=37):
    samples = [SimpleNamespace(crop=FakeCrop(i), is_positive=bool(i % 2), group=i) for i in range(sample_count)]
    return Split("site", FakeCache(), samples, samples)


def create_trainer(device, precision=torch.float32, backbone="test_resnet", **training):
    training = {"steps_per_round": 3, "batch_size": 8} | training
    study = Study(backbone=backbone, pretrained=False, input_size=32, training=training)
    return Trainer(study, Device(torch.device(device), precision)), flatten_weights(create_initial_model(study, None))


def train_two_rounds(trainer, weights, strategy=None):
    split, state = create_split(), TrainState(weights)
    for round_number in (1, 2):
        state = trainer.train_round(state, [split], SCHEDULE, round_number, strategy=strategy)
        logits = trainer.predict_scores(state.weights, split, split.validation).logits
    return state.weights, logits


def disable_graphs(monkeypatch):
    for module in (step, executor):
        monkeypatch.setattr(module, "capture_graph", lambda functions, _: functions[-1])


def get_relative_error(actual, expected):
    return np.linalg.norm(actual - expected) / np.linalg.norm(expected)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize(("resident_count", "expected_reads"), [(0, 20), (5, 15), (20, 0)])
def test_loader_matches_decoding_within_capacity(device, resident_count, expected_reads):
    cache, crops = FakeCache(), [FakeCrop(index) for index in range(20)]
    batches = [[(cache, crop) for crop in crops[start : start + 3]] for start in range(0, 20, 3)]
    loader = CropLoader(48, torch.device(device), capacity_bytes=resident_count * 3 * 48**2)
    expected = np.stack([crop_pixels(encode_crop(crop.digest), 48) for crop in crops])
    for _ in range(2):
        cache.read_count = 0
        assert np.array_equal(torch.cat(list(loader.load_batches(batches))).cpu(), expected)
    assert cache.read_count == expected_reads
    assert loader.resident_bytes == resident_count * 3 * 48**2


def test_step_has_fixed_shapes_and_no_host_read():
    class OperatorRecorder(TorchDispatchMode):
        def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
            calls[-1].append((str(operator), [tuple(arg.shape) for arg in args if isinstance(arg, torch.Tensor)]))
            return operator(*args, **(kwargs or {}))

    trainer, _ = create_trainer("cpu")
    function, calls = trainer.get_step_function(FedProx(proximal_mu=0.1)), []
    for seed in (0, 1):
        torch.manual_seed(seed)
        inputs = trainer.step._create_example_inputs()
        calls.append([])
        with OperatorRecorder():
            function(*inputs)
    assert calls[0] == calls[1]
    operators = {name.split(".")[1] for name, _ in calls[0]}
    assert {"convolution_backward", "_fused_adamw_"} <= operators
    assert not operators & {"_local_scalar_dense", "item", "nonzero", "equal", "is_nonzero"}


def test_equal_strategies_share_step_function():
    trainer, _ = create_trainer("cpu")
    first, equal, different = (trainer.get_step_function(FedProx(proximal_mu=mu)) for mu in (0.1, 0.1, 0.2))
    assert first is equal
    assert first is not different
    assert trainer.get_step_function(Strategy()) is trainer.get_step_function() is not first


def test_loss_traces_without_graph_breaks():
    trainer, _ = create_trainer("cpu")
    inputs = trainer.step._create_example_inputs()[:3]
    traced = torch.compile(trainer.step.compute_loss, fullgraph=True, backend="eager")
    torch.testing.assert_close(traced(*inputs), trainer.step.compute_loss(*inputs))


@pytest.mark.parametrize("device", DEVICES)
def test_sgd_skips_float16_overflow_in_first_step(device):
    trainer, weights = create_trainer(device, torch.float16, optimizer="sgd")
    function = trainer.get_step_function()
    trainer.load_weights(weights)
    trainer.step.load_state({})
    crops, targets, augmentation, rates = trainer.step._create_example_inputs()
    function(crops, targets + torch.inf, augmentation, rates + 0.1)
    assert np.array_equal(flatten_weights(trainer.network), weights)
    assert not any(array.any() for array in trainer.step.export_state().values())
    function(crops, targets, augmentation, rates + 0.1)
    assert 0 < np.abs(flatten_weights(trainer.network) - weights).max() < 10


def test_gpu_without_kernels_is_skipped_or_rejected(monkeypatch, caplog):
    def create_ones(*shape, device):
        if device.startswith("cuda"):
            raise RuntimeError("CUDA error: no kernel image is available for execution on the device\nmore")
        return torch.zeros(*shape)

    monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
    monkeypatch.setattr(torch, "ones", create_ones)
    monkeypatch.setattr(device_module, "_select_working_device", device_module._select_working_device.__wrapped__)
    assert select_device(Machine()).torch_device.type != "cuda"
    assert "cannot use cuda:0" in caplog.text
    with pytest.raises(GlaucofedError, match=r"no kernel image.*--device cpu"):
        select_device(Machine(device="cuda"))


def test_cuda_kernels_are_configured_without_tf32():
    with Device(torch.device("cuda"), torch.float32).configure_kernels():
        assert (torch.backends.cudnn.allow_tf32, torch.backends.cudnn.deterministic) == (False, True)
    assert not torch.backends.cudnn.deterministic


@requires_cuda
@pytest.mark.parametrize(
    ("precision", "strategy", "training"),
    [
        (torch.float32, None, {}),
        (torch.bfloat16, FedProx(proximal_mu=0.5), {"batch_norm": "frozen", "dropout": 0.2}),
        (torch.float16, None, {"optimizer": "sgd"}),
        (torch.bfloat16, None, {"backbone": "test_efficientnet", "optimizer": "adam"}),
    ],
)
def test_graph_replay_equals_eager_step(monkeypatch, caplog, precision, strategy, training):
    trainer, weights = create_trainer("cuda", precision, **training)
    actual, repeated = (train_two_rounds(trainer, weights, strategy) for _ in range(2))
    assert isinstance(trainer.get_step_function(strategy), graphs._CapturedFunction)
    assert not caplog.records
    disable_graphs(monkeypatch)
    expected = train_two_rounds(*create_trainer("cuda", precision, **training), strategy)
    for index in (0, 1):
        assert np.array_equal(actual[index], repeated[index])
        assert np.array_equal(actual[index], expected[index])


@requires_cuda
def test_cuda_matches_cpu_in_float32():
    (cpu, weights), (cuda, _) = (create_trainer(device, optimizer="sgd") for device in ("cpu", "cuda"))
    expected, actual, split = train_two_rounds(cpu, weights)[0], train_two_rounds(cuda, weights)[0], create_split()
    assert get_relative_error(actual - weights, expected - weights) < 1e-3
    cpu_logits, cuda_logits = (
        trainer.predict_scores(expected, split, split.train, full_precision=True).logits for trainer in (cpu, cuda)
    )
    assert get_relative_error(cuda_logits, cpu_logits) < 2e-5


@requires_cuda
def test_failed_capture_falls_back_and_is_logged(caplog):
    expected, _ = train_two_rounds(*create_trainer("cuda"))
    trainer, weights = create_trainer("cuda")
    trainer.network.head.register_forward_hook(lambda _module, _inputs, output: output + 0 * output.sum().item())
    with caplog.at_level(logging.WARNING):
        assert np.array_equal(train_two_rounds(trainer, weights)[0], expected)
    assert "A CUDA graph failed" in caplog.text
