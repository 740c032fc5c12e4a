"""One optimizer step, with fixed shapes and no host synchronization, so that a CUDA graph can replay it."""

from collections.abc import Callable, Mapping, Sequence
from functools import partial

import numpy as np
import torch
from torch import Tensor, nn

from glaucofed_client.compute.executor import NetworkExecutor
from glaucofed_client.compute.graphs import TensorFunction, capture_graph
from glaucofed_client.imaging.augmentation import apply_augmentation, sample_augmentation
from glaucofed_client.imaging.transforms import convert_to_tensor
from glaucofed_common.core.state import Weights
from glaucofed_common.models.weights import assign_tensors, flatten_tensors, get_batch_norm_layers
from glaucofed_common.settings.study import Study

OptimizerState = Mapping[str, Weights]
"""Arrays by `<parameter index>.<name>`. An empty mapping is the state of a new optimizer."""

GradientHook = Callable[[Sequence[Tensor], Sequence[Tensor]], None]
"""Modifies gradients in place, given the trainable parameters and their values at the start of the round."""

_MAX_GRADIENT_NORM = 2.0
_INITIAL_LOSS_SCALE = 256.0


class TrainingStep:
    """Owns the optimizer, which is built once. Its state is overwritten in place at the start of each round.

    Args:
        executor: The network to train, with its frozen parameters already marked.
        study: The training and augmentation settings.
        use_compiler: Whether to pass the forward and backward passes through `torch.compile` on CUDA.
    """

    def __init__(self, executor: NetworkExecutor, study: Study, *, use_compiler: bool = False) -> None:
        self._executor, self._study, self._use_compiler = executor, study, use_compiler
        self._device = executor.device.torch_device
        self._parameters: list[Tensor] = [
            parameter for parameter in executor.network.parameters() if parameter.requires_grad
        ]
        is_unnormalized = study.training.batch_norm == "frozen" and get_batch_norm_layers(executor.network)
        self._feature_penalty = study.training.feature_penalty if is_unnormalized else 0
        self._loss = study.training.create_loss()
        self._global_parameters: list[Tensor] = []
        # The CUDA kernels read a float32 learning rate, and the CPU kernels a double.
        self.rate_dtype = torch.float64 if self._device.type == "cpu" else torch.float32
        self.optimizer = self._create_optimizer()
        self._state = {
            f"{index}.{name}": tensor
            for index, parameter in enumerate(self._parameters)
            for name, tensor in self.optimizer.state[parameter].items()
        }
        is_float16 = executor.device.precision == torch.float16
        self._scaler = torch.GradScaler(
            self._device.type, _INITIAL_LOSS_SCALE, growth_interval=2**30, enabled=is_float16
        )
        self._scaler.scale(torch.zeros((), device=self._device))  # allocates the scale, which `load_state` resets

    def create_function(self, gradient_hook: GradientHook | None = None) -> TensorFunction:
        """Build the step. On CUDA this captures a graph, which overwrites the weights and the optimizer's state.

        Args:
            gradient_hook: Runs after unscaling and before clipping. It is part of the graph, so it must have fixed
                shapes and no host synchronization.

        Returns:
            A function of crops, targets, augmentation parameters and the learning rates of the backbone and the head.
            It returns the classification loss and the mean square of the features, as one tensor.
        """
        if gradient_hook is not None and not self._global_parameters:
            self._global_parameters = [parameter.detach().clone() for parameter in self._parameters]
        loss_functions: list[TensorFunction] = [self.compute_loss]
        if self._use_compiler:
            loss_functions.insert(0, torch.compile(self.compute_loss, fullgraph=True, dynamic=False))
        steps = [partial(self._update_parameters, function, gradient_hook) for function in loss_functions]
        return capture_graph(steps, self._create_example_inputs())

    @torch.no_grad()
    def load_state(self, state: OptimizerState) -> None:
        """Begin a round from the network's current weights.

        Args:
            state: A result of `export_state`, or an empty mapping for a new optimizer.
        """
        self.optimizer.zero_grad()
        self._scaler.update(_INITIAL_LOSS_SCALE)
        torch._foreach_zero_(list(self._state.values()))
        if state:
            values = np.concatenate([array.ravel() for array in state.values()])
            assign_tensors([self._state[key] for key in state], values)
        if self._global_parameters:
            torch._foreach_copy_(self._global_parameters, self._parameters)

    def export_state(self) -> OptimizerState:
        """Copy the optimizer's state to the host."""
        tensors = list(self._state.values())
        parts = np.split(flatten_tensors(tensors), np.cumsum([tensor.numel() for tensor in tensors])[:-1])
        return {key: part.reshape(tensor.shape) for (key, tensor), part in zip(self._state.items(), parts, strict=True)}

    def compute_loss(self, crops: Tensor, targets: Tensor, augmentation: Tensor) -> Tensor:
        """Return the penalized loss, the classification loss and the mean square of the features, as one tensor.

        Args:
            crops: uint8 values on the device, as image, row, column, channel.
            targets: 1.0 for each positive sample and 0.0 for each negative one.
            augmentation: The result of `sample_augmentation`, on the device.
        """
        images = apply_augmentation(convert_to_tensor(crops, self._device), augmentation, self._study.augmentation)
        features = self._executor.compute_features(images)
        logits = self._executor.network.classify_features(features)
        loss = self._loss.compute_loss(logits, targets)
        mean_square = features.square().mean()
        return torch.stack([loss + self._feature_penalty * mean_square, loss.detach(), mean_square.detach()])

    def _update_parameters(
        self,
        compute_loss: TensorFunction,
        gradient_hook: GradientHook | None,
        crops: Tensor,
        targets: Tensor,
        augmentation: Tensor,
        learning_rates: Tensor,
    ) -> Tensor:
        for group, learning_rate in zip(self.optimizer.param_groups, learning_rates, strict=True):
            group["lr"].copy_(learning_rate)
        self.optimizer.zero_grad()
        with self._executor.device.configure_kernels():
            outputs = compute_loss(crops, targets, augmentation)
            self._scaler.scale(outputs[0]).backward()
        self._scaler.unscale_(self.optimizer)
        if gradient_hook is not None:
            gradient_hook(self._parameters, self._global_parameters)
        nn.utils.clip_grad_norm_(self._parameters, _MAX_GRADIENT_NORM)
        self._scaler.step(self.optimizer)
        self._scaler.update()
        return outputs.detach()[1:]

    def _create_optimizer(self) -> torch.optim.Optimizer:
        """The state is allocated here: fused SGD leaves its own uninitialized if float16 skips the first step."""
        training, head_count = self._study.training, len(list(self._executor.network.head.parameters()))
        groups = [
            {"params": parameters, "lr": torch.zeros((), dtype=self.rate_dtype, device=self._device)}
            for parameters in (self._parameters[:-head_count], self._parameters[-head_count:])
        ]
        optimizer: torch.optim.Optimizer
        if training.optimizer == "sgd":
            optimizer = torch.optim.SGD(groups, momentum=0.9, weight_decay=training.weight_decay, fused=True)
            for parameter in self._parameters:
                optimizer.state[parameter]["momentum_buffer"] = torch.zeros_like(parameter)
            return optimizer
        optimizer = (torch.optim.AdamW if training.optimizer == "adamw" else torch.optim.Adam)(
            groups, weight_decay=training.weight_decay, fused=True, capturable=self._device.type == "cuda"
        )
        for parameter in self._parameters:
            optimizer.state[parameter].update(
                step=torch.zeros((), device=self._device),
                exp_avg=torch.zeros_like(parameter),
                exp_avg_sq=torch.zeros_like(parameter),
            )
        return optimizer

    def _create_example_inputs(self) -> list[Tensor]:
        batch_size, input_size = self._study.training.batch_size, self._study.input_size
        with torch.random.fork_rng(devices=[]):
            inputs = [
                torch.randint(256, (batch_size, input_size, input_size, 3), dtype=torch.uint8),
                torch.zeros(batch_size),
                sample_augmentation(batch_size, self._study.augmentation),
                torch.zeros(2, dtype=self.rate_dtype),
            ]
        return [tensor.to(self._device) for tensor in inputs]
