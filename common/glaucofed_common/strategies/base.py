"""The interface of a federated learning algorithm, and the registry of algorithms."""

from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, ClassVar, Protocol

import numpy as np

from glaucofed_common.core.plugins import PluginRegistry
from glaucofed_common.core.schema import ImmutableModel
from glaucofed_common.core.state import Mask, ParameterMasks, TrainState, Weights

if TYPE_CHECKING:
    from torch import Tensor


class Strategy(ImmutableModel):
    """A federated learning algorithm. The base class is plain local training and averaging.

    A subclass overrides any of `adjust_gradients`, `get_local_mask` and `create_finetuning_strategy`, which run at each
    site, and `apply_update`, which runs at the server. Its fields are its hyperparameters, which
    `[federation.strategy_options.NAME]` sets. A field without a default takes the `[federation]` setting of the same
    name. An instance is immutable: state between rounds belongs in `TrainState.optimizer_state`.
    """

    requires_live_batch_norm: ClassVar[bool] = False
    """Whether the strategy needs `training.batch_norm = "live"`, which then becomes the default."""
    supports_differential_privacy: ClassVar[bool] = False
    """Whether a study can combine the strategy with `privacy.epsilon`. Private rounds call only `apply_update`."""

    server_step: float = 1
    """The maximum factor by which the default `apply_update` scales the mean update: `federation.server_step`."""

    def adjust_gradients(self, parameters: Sequence["Tensor"], global_parameters: Sequence["Tensor"]) -> None:
        """Modify gradients in place at a site, after each backward pass and before gradient clipping.

        The call can be captured in a CUDA graph, so it must not synchronize with the host, as `Tensor.item` does.

        Args:
            parameters: The trainable parameters. The `grad` of a parameter that the loss does not use is None.
            global_parameters: Their values at the start of the round or, in fine-tuning, in the core model.
        """

    def get_local_mask(self, masks: ParameterMasks) -> Mask:
        """Return the entries of the flat weights that each site keeps between rounds and omits from its updates.

        The server averages these entries once, without secure aggregation, to complete the core model.

        Args:
            masks: The kinds of entries in the flat weights.
        """
        return np.zeros_like(masks.trainable)

    def create_finetuning_strategy(self) -> "Strategy | None":
        """Return a strategy whose `adjust_gradients` applies while a site fine-tunes the core model, or None."""
        return None

    def apply_update(
        self, state: TrainState, mean_update: Weights, round_number: int, effective_site_count: float
    ) -> TrainState:
        """Return the server's state after a round. The server checkpoints it, and passes it to the next call.

        The server then sets the BatchNorm statistics to their plain mean, so no strategy can make a variance negative.
        By default, the mean update is scaled by the factor by which averaging has reduced its noise.

        Args:
            state: The global weights before the round, and the `optimizer_state` of the previous call, which is empty
                in round 1. The keys `weights` and `best` are reserved. Do not modify the arrays in place.
            mean_update: The weighted mean over the sites of their trained weights minus the global weights.
            round_number: The round, from 1.
            effective_site_count: The number of equally weighted sites whose mean would have the same variance.
        """
        scale = np.float32(min(self.server_step, effective_site_count**0.5))
        return TrainState(state.weights + scale * mean_update, state.optimizer_state)

    @classmethod
    def adjusts_gradients(cls) -> bool:
        """Return whether `adjust_gradients` is overridden. If not, a site needs no copy of the global parameters."""
        return cls.adjust_gradients is not Strategy.adjust_gradients

    @classmethod
    def has_local_parameters(cls) -> bool:
        """Return whether `get_local_mask` is overridden."""
        return cls.get_local_mask is not Strategy.get_local_mask


class StrategySettings(Protocol):
    """Settings that name a strategy, and have its hyperparameters as attributes."""

    @property
    def strategy(self) -> str: ...

    @property
    def strategy_options(self) -> Mapping[str, Mapping[str, Any]]: ...


STRATEGIES = PluginRegistry("strategy", "glaucofed.strategies", Strategy)


def register_strategy[StrategyType: type[Strategy]](name: str) -> Callable[[StrategyType], StrategyType]:
    """Return a class decorator that registers a subclass of `Strategy`.

    Args:
        name: The value of `federation.strategy` that selects the class.

    Raises:
        TypeError: From the decorator, if the class is not a subclass of `Strategy`.
        ValueError: From the decorator, if `name` is invalid or already registered.
    """
    return STRATEGIES.create_decorator(name)


def create_strategy(settings: StrategySettings, name: str | None = None) -> Strategy:
    """Create the strategy of a study.

    Args:
        settings: `Study.federation`.
        name: The strategy to create instead of `settings.strategy`.

    Raises:
        UnknownNameError: If the strategy is not registered.
        ValueError: If its options are invalid.
    """
    name = name or settings.strategy
    shared_options = {
        key: getattr(settings, key)
        for key, field in STRATEGIES.get_entry(name).model_fields.items()
        if hasattr(settings, key) and (field.is_required() or key in Strategy.model_fields)
    }
    return STRATEGIES.create_plugin(name, {**shared_options, **settings.strategy_options.get(name, {})})


def validate_strategy(name: str, *, batch_norm: str, secure_aggregation: bool, differential_privacy: bool) -> None:
    """Check that a strategy is compatible with the other settings of a study.

    Args:
        name: The value of `federation.strategy`.
        batch_norm: The value of `training.batch_norm`.
        secure_aggregation: The value of `federation.secure_aggregation`.
        differential_privacy: Whether `privacy.epsilon` is set.

    Raises:
        ValueError: If `name` is not registered, or conflicts with another argument.
    """
    strategy_class = STRATEGIES.get_entry(name)
    if strategy_class.requires_live_batch_norm and batch_norm != "live":
        raise ValueError(
            f'{name} learns BatchNorm statistics at each site, but training.batch_norm is "{batch_norm}": '
            'set training.batch_norm = "live"'
        )
    if secure_aggregation and strategy_class.has_local_parameters():
        raise ValueError(
            f"{name} cannot have secure aggregation: its last step sends the same local parameters for any set of "
            "participants, so a repeated sum would reveal them. Choose another federation.strategy"
        )
    if differential_privacy and not strategy_class.supports_differential_privacy:
        raise ValueError(
            "differential privacy trains one layer on pretrained weights, by fedavg, but "
            f'federation.strategy is "{name}": change it, or remove privacy.epsilon'
        )
