"""Federated rounds with differential privacy: only the head is trained, on the frozen backbone's features."""

import hashlib
import secrets
from collections import defaultdict
from dataclasses import dataclass
from functools import cached_property, lru_cache, partial
from pathlib import Path
from typing import Literal

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from glaucofed_client.data.splits import Split
from glaucofed_client.privacy.accountant import PrivacyPlan
from glaucofed_client.privacy.dp_sgd import GaussianMechanism, clamp_to_finite
from glaucofed_client.training.trainer import Trainer
from glaucofed_common.core.schema import ImmutableModel
from glaucofed_common.core.state import ParameterMasks, Weights
from glaucofed_common.models.classifier import Classifier
from glaucofed_common.models.weights import create_parameter_masks
from glaucofed_common.settings.study import Study
from glaucofed_common.training.checkpoints import load_checkpoint, save_checkpoint
from glaucofed_common.training.schedule import Schedule

# At a small site the mean gradient is mostly noise, so the sum is divided by at least this many patients.
_MIN_DIVISOR = 200


class _ReleaseRecord(ImmutableModel):
    format_version: Literal[1, 2] = 1
    charge_id: str | None = None
    """The key in the ledger. Version 1 used the hash of the values, which two rounds can have in common."""


@dataclass(frozen=True)
class PrivateRounds:
    """Computes one site's updates to the head with DP-SGD.

    Attributes:
        plan: The study's noise and number of steps, and the site's ledger.
        trainer: Computes the backbone's features.
        split: The site's samples.
        checkpoint_directory: Holds the features and every released value.
    """

    plan: PrivacyPlan
    trainer: Trainer
    split: Split
    checkpoint_directory: Path

    @property
    def masks(self) -> ParameterMasks:
        """The masks of `Study.core_training`, in which only the head is trainable."""
        return _create_core_masks(self.plan.context.study)

    def compute_update(self, weights: Weights, round_number: int, salt: str) -> Weights:
        """Train one round, charge the ledger, and return the difference from `weights`.

        The result is stored, so a repeated request is not charged again. It is zero if the plan has too few steps left.
        It is finite and within the range of its `UpdateCodec` for any data, settings and `weights`. Clamping it is
        post-processing, which costs no privacy.

        Args:
            weights: The global weights. They end with the head's weight vector and bias.
            round_number: The round, from 1.
            salt: Identifies the participant set. Another salt gives a new, separately charged result.

        Raises:
            RejectedError: If the charge would exceed the policy's `epsilon_limit`.
        """
        step_count = self.plan.context.study.training.steps_per_round
        head_size = self.trainer.network.head.in_features + 1
        path = self.checkpoint_directory / f"private-{round_number:05}-{_hash_array(weights)}{salt}.checkpoint"
        update, global_head = np.zeros_like(weights), clamp_to_finite(torch.tensor(weights[-head_size:]))
        if not path.exists():
            mechanism = self._create_mechanism(weights, head_size)
            centre = self._estimate_centre(mechanism)
            if step_count > self.plan.count_remaining_steps():
                return update
            head_weight = self._train_head(mechanism, global_head[:-1], centre, round_number)
            _save_release(path, "head", torch.cat([head_weight, -(head_weight @ centre)[None]]))
        update[-head_size:] = clamp_to_finite(self._charge_release(path, "head", step_count) - global_head).numpy()
        return update

    @cached_property
    def _patient_rows(self) -> list[list[int]]:
        rows_by_group = defaultdict(list)
        for row, sample in enumerate(self.split.train):
            rows_by_group[sample.group].append(row)
        return list(rows_by_group.values())

    @property
    def _divisor(self) -> float:
        return max(self.plan.sample_rate * len(self._patient_rows), _MIN_DIVISOR)

    def _charge_release(self, path: Path, key: str, step_count: int) -> Tensor:
        """Return the values that `_save_release` stored, after the ledger is charged once for them."""
        record, arrays = load_checkpoint(path, _ReleaseRecord)
        charge_id = record.charge_id or _hash_array(arrays[key])
        self.plan.ledger.record_charge(charge_id, self.plan.create_charge(step_count))
        return torch.from_numpy(arrays[key])

    def _create_mechanism(self, weights: Weights, head_size: int) -> GaussianMechanism:
        path = self.checkpoint_directory / f"features-{_hash_array(weights[:-head_size])}"
        if not path.exists():
            features = self.trainer.extract_features(weights, self.split, self.split.train)
            save_checkpoint(path, ImmutableModel(), {"features": features})
        labels = torch.tensor([float(sample.is_positive) for sample in self.split.train])
        features = load_checkpoint(path, ImmutableModel)[1]["features"]
        return GaussianMechanism(
            torch.from_numpy(features), labels, self._patient_rows, self.plan.sample_rate, self.plan.noise_multiplier
        )

    def _estimate_centre(self, mechanism: GaussianMechanism) -> Tensor:
        """Estimate the features' mean privately. Without centring, the mean would take up most of the clipping norm."""
        path, origin = self.checkpoint_directory / "centre.checkpoint", torch.zeros(mechanism.features.shape[1])
        if not path.exists():
            clipping_norm = 2 * self.plan.context.study.privacy.feature_norm
            centre = origin
            for step in range(1, self.plan.centring_step_count + 1):
                # The gradient of the logit is the centred feature vector.
                residual_sum = mechanism.compute_noisy_gradient(origin, centre, lambda logits, _: logits, clipping_norm)
                centre = clamp_to_finite(centre + residual_sum / (self._divisor * step))
            _save_release(path, "centre", centre)
        return self._charge_release(path, "centre", self.plan.centring_step_count)

    def _train_head(self, mechanism: GaussianMechanism, weight: Tensor, centre: Tensor, round_number: int) -> Tensor:
        study = self.plan.context.study
        privacy, step_count = study.privacy, study.training.steps_per_round
        # Two divisions, since the square of an extreme feature_norm raises OverflowError or underflows to 0.
        peak_rate = privacy.learning_rate * (privacy.epsilon or 1) ** 0.5 / privacy.feature_norm / privacy.feature_norm
        schedule = Schedule(1, study.federation.rounds, peak_rate)
        loss_function = partial(functional.binary_cross_entropy_with_logits, reduction="none")
        clipping_norm = privacy.largest_gradient * privacy.feature_norm
        for step in range(step_count):
            gradient = mechanism.compute_noisy_gradient(weight, centre, loss_function, clipping_norm)
            learning_rate = schedule.get_learning_rate(round_number, (step + 0.5) / step_count, study.training.decay)
            weight = clamp_to_finite(weight - learning_rate * gradient / self._divisor)
        return weight


@lru_cache(maxsize=1)
def _create_core_masks(study: Study) -> ParameterMasks:
    """Use a new network, because `create_parameter_masks` would freeze the layers of the trainer's."""
    return create_parameter_masks(Classifier(study.backbone, study.input_size), study.core_training)


def _save_release(path: Path, key: str, values: Tensor) -> None:
    save_checkpoint(path, _ReleaseRecord(format_version=2, charge_id=secrets.token_hex(16)), {key: values.numpy()})


def _hash_array(values: Weights) -> str:
    return hashlib.sha256(values.data).hexdigest()[:32]
