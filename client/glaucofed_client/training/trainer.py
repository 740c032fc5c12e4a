"""The training loop of every arm. A round depends only on the weights, the optimizer state, the data and the seed."""

import hashlib
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, lru_cache, partial

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from glaucofed_client.compute.device import Device
from glaucofed_client.compute.executor import INFERENCE_BATCH_SIZE, NetworkExecutor
from glaucofed_client.compute.graphs import TensorFunction
from glaucofed_client.data.crop_loader import CropLoader
from glaucofed_client.data.ratio_cache import RatioCache
from glaucofed_client.data.samples import Sample, create_scores
from glaucofed_client.data.splits import Split
from glaucofed_client.discs.fusion import compute_scores
from glaucofed_client.imaging.augmentation import sample_augmentation
from glaucofed_client.imaging.transforms import convert_to_tensor
from glaucofed_client.training.sampler import sample_batches
from glaucofed_client.training.step import TrainingStep
from glaucofed_common.core.errors import GlaucofedError
from glaucofed_common.core.state import TrainState, Weights
from glaucofed_common.models.classifier import Classifier
from glaucofed_common.models.weights import (
    assign_weights,
    create_parameter_masks,
    flatten_weights,
    get_live_batch_norm_layers,
)
from glaucofed_common.settings.scoring import NETWORK_ONLY
from glaucofed_common.settings.study import Study
from glaucofed_common.statistics.scores import Scores
from glaucofed_common.strategies import Strategy
from glaucofed_common.training.metrics_log import Metric
from glaucofed_common.training.schedule import Schedule

# A round has diverged if the mean square of the features grows by this factor. The network then performs no better
# than chance and does not recover.
_MAX_FEATURE_GROWTH = 10
_MAX_RATE_HALVINGS = 5


class DivergedError(GlaucofedError):
    """The weights or logits are not finite, or the features grew past the limit at every learning rate tried."""

    def __init__(self) -> None:
        super().__init__("Training diverged; lower training.learning_rate.")


@dataclass(frozen=True, kw_only=True)
class TrainedState(TrainState):
    """The state after a round."""

    metrics: Mapping[Metric, float]
    """The mean classification loss of the round's steps, and the backbone's learning rate at the round's midpoint."""


class Trainer:
    """Trains and evaluates one network. Each method first loads the weights that it receives.

    Args:
        study: The backbone, and the training and augmentation settings.
        device: The device and precision of all computation.

    Attributes:
        network: The network, which holds the weights of the latest call.
        masks: Which entries of the flat weights are trainable, buffers or part of a BatchNorm layer.
    """

    def __init__(self, study: Study, device: Device) -> None:
        self.study, self.device = study, device
        self.network = Classifier(study.backbone, study.input_size)
        self.network.dropout.p = study.training.dropout
        self.masks = create_parameter_masks(self.network, study.training)
        live_layer_names = tuple(get_live_batch_norm_layers(self.network.backbone, study.training))
        self._executor = NetworkExecutor(self.network, device, live_layer_names)
        self._loader = CropLoader(study.input_size, device.torch_device)
        self._ratio_cache = RatioCache(study.crop_diameters)
        self._step_functions: dict[Strategy | None, TensorFunction] = {}

    @cached_property
    def step(self) -> TrainingStep:
        """The optimizer step. It is built on first use, so a trainer that only evaluates allocates no optimizer."""
        return TrainingStep(self._executor, self.study)

    def get_step_function(self, strategy: Strategy | None = None) -> TensorFunction:
        """Return the step function for a strategy. The first call may overwrite the weights and the optimizer state.

        Args:
            strategy: Supplies the gradient hook. Equal strategies share one function, and so one CUDA graph, as do
                all strategies that have no hook.
        """
        key = strategy if strategy is not None and strategy.adjusts_gradients() else None
        if key not in self._step_functions:
            self._executor.set_mode(is_training=True)
            self._step_functions[key] = self.step.create_function(None if key is None else key.adjust_gradients)
        return self._step_functions[key]

    def load_weights(self, weights: Weights, *, is_training: bool = False) -> Classifier:
        """Copy weights into the network, and return the network.

        Args:
            weights: The flat weights.
            is_training: Whether to set training mode instead of evaluation mode.
        """
        assign_weights(self.network, weights)
        self._executor.set_mode(is_training=is_training)
        return self.network

    def train_round(
        self,
        state: TrainState,
        splits: Sequence[Split],
        schedule: Schedule,
        round_number: int,
        *,
        strategy: Strategy | None = None,
        reference_weights: Weights | None = None,
        salt: str = "",
    ) -> TrainedState:
        """Train for one round. A round that diverges is repeated from `state` at half the learning rate.

        Args:
            state: The starting weights and optimizer state. It is not modified.
            splits: The split of each site whose training samples are used.
            schedule: The learning rate schedule.
            round_number: The round's position in `schedule`. It is also part of the seed.
            strategy: The federated algorithm, which may adjust the gradients.
            reference_weights: Supplies the strategy's `global_parameters`, instead of the starting weights.
            salt: Text that is added to the seed, which selects other batches and augmentation.

        Raises:
            DivergedError: If the round still diverges after `_MAX_RATE_HALVINGS` halvings.
        """
        seed_text = ascii((self.study.seed, [split.site_name for split in splits], round_number)) + salt
        seed = int.from_bytes(hashlib.sha256(seed_text.encode()).digest()[:7])
        step_function = self.get_step_function(strategy)
        for halving_count in range(_MAX_RATE_HALVINGS + 1):
            self.load_weights(state.weights if reference_weights is None else reference_weights, is_training=True)
            self.step.load_state(state.optimizer_state)
            if reference_weights is not None:
                self.load_weights(state.weights, is_training=True)
            scaled_schedule = replace(schedule, peak_rate=schedule.peak_rate / 2**halving_count)
            loss = self._run_steps(step_function, splits, scaled_schedule, round_number, seed)
            if np.isfinite(loss) and np.isfinite(weights := flatten_weights(self.network)).all():
                rate = scaled_schedule.get_learning_rate(round_number, 0.5, self.study.training.decay)
                return TrainedState(weights, self.step.export_state(), metrics={"learning_rate": rate, "loss": loss})
        raise DivergedError

    def predict_scores(
        self, weights: Weights, split: Split, samples: Sequence[Sample], *, full_precision: bool = False
    ) -> Scores:
        """Return the logits of samples, together with their labels and patients.

        Args:
            weights: The flat weights to evaluate.
            split: The split whose crop cache holds `samples`.
            samples: The samples to score.
            full_precision: Whether to compute the final score of `Study.scoring` in float32, as prediction does.
                Thresholds and test scores need this. Otherwise the score is the network's logit.

        Raises:
            DivergedError: If a logit is not finite.
        """
        self.load_weights(weights)
        scoring = self.study.scoring if full_precision else NETWORK_ONLY
        batch_logits = [torch.empty(0, device=self.device.torch_device)]
        for batch, crops in self._load_batches(split, samples):
            cache_key = tuple(sample.crop for sample in batch)
            compute_logits = partial(self._executor.compute_logits, full_precision=full_precision, cache_key=cache_key)
            compute_ratios = partial(self._ratio_cache.get_ratios, cache_key)
            batch_logits.append(compute_scores(crops, scoring, compute_logits, compute_ratios))
        logits = np.asarray(torch.cat(batch_logits).cpu(), dtype=np.float64)
        if not np.isfinite(logits).all():
            raise DivergedError
        return create_scores(samples, logits)

    @torch.no_grad()
    def extract_features(self, weights: Weights, split: Split, samples: Sequence[Sample]) -> NDArray[np.float32]:
        """Return the backbone's pooled features, one row for each sample.

        Args:
            weights: The flat weights to evaluate.
            split: The split whose crop cache holds `samples`.
            samples: At least one sample.
        """
        self.load_weights(weights)
        batches = (convert_to_tensor(crops, crops.device) for _, crops in self._load_batches(split, samples))
        with self.device.configure_kernels():
            return np.concatenate([self._executor.compute_features(images).cpu().numpy() for images in batches])

    def _load_batches(self, split: Split, samples: Sequence[Sample]) -> Iterator[tuple[Sequence[Sample], Tensor]]:
        starts = range(0, len(samples), INFERENCE_BATCH_SIZE)
        batches = [samples[start : start + INFERENCE_BATCH_SIZE] for start in starts]
        references = ([(split.cache, sample.crop) for sample in batch] for batch in batches)
        return zip(batches, self._loader.load_batches(references), strict=True)

    def _run_steps(
        self, step_function: TensorFunction, splits: Sequence[Split], schedule: Schedule, round_number: int, seed: int
    ) -> float:
        """Run the optimizer steps of one round. Return their mean loss, or NaN if the features grew past the limit."""
        training, device = self.study.training, self.device.torch_device
        batches = sample_batches(splits, training, np.random.default_rng(seed))
        learning_rates = [
            schedule.get_learning_rate(round_number, (index + 0.5) / len(batches), training.decay)
            for index in range(len(batches))
        ]
        references = ([(split.cache, sample.crop) for split, sample in batch] for batch in batches)
        with torch.random.fork_rng(devices=[]):
            torch.manual_seed(seed)
            step_inputs = zip(
                self._loader.load_batches(references),
                torch.tensor([[float(sample.is_positive) for _, sample in batch] for batch in batches], device=device),
                torch.stack([sample_augmentation(len(batch), self.study.augmentation) for batch in batches]).to(device),
                torch.tensor(
                    [(rate, rate * training.head_rate_factor) for rate in learning_rates],
                    dtype=self.step.rate_dtype,
                    device=device,
                ),
                strict=True,
            )
            losses, mean_squares = torch.stack([step_function(*inputs) for inputs in step_inputs]).cpu().unbind(1)
        is_stable = mean_squares.max() < _MAX_FEATURE_GROWTH * mean_squares[0].clamp(min=1)
        return float(losses.mean()) if is_stable else np.nan


@lru_cache(maxsize=1)
def get_shared_trainer(study: Study, device: Device) -> Trainer:
    """Return the process's one trainer. Simulated sites share it, so memory use does not grow with their number.

    Args:
        study: A different study replaces the cached trainer.
        device: A different device also replaces it.
    """
    return Trainer(study, device)
