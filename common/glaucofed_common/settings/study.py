"""The settings of a study. They are sent to sites, so none is a path, a URL or a hub name.

The docstrings of the classes and fields are also the text of `docs/settings.md`.
"""

from collections.abc import Mapping
from math import ceil
from typing import Annotated, Any, Literal, Self

import tomli_w
from pydantic import Field, ModelWrapValidatorHandler, PositiveInt, ValidationInfo, field_validator, model_validator

from glaucofed_common.core.enums import Arm, LocalizerMethod, Preset, Protocol
from glaucofed_common.core.plugins import OptionTables
from glaucofed_common.core.schema import ImmutableModel, is_stored_record, merge_nested, restrict_fields_set
from glaucofed_common.losses import DEFAULT_LOSS, LOSSES, Loss
from glaucofed_common.settings.presets import get_preset_defaults
from glaucofed_common.settings.scoring import MIN_PIXELS_PER_DIAMETER, NETWORK_ONLY, ScoringSettings, can_measure_ratio
from glaucofed_common.strategies import DEFAULT_STRATEGY, STRATEGIES, create_strategy, validate_strategy

BackboneName = Annotated[str, Field(pattern=r"^[A-Za-z0-9_-]+(\.[A-Za-z0-9_-]+)?$", max_length=100)]
SiteName = Annotated[str, Field(pattern=r"^[^./][^/]*$", max_length=255)]
InputSize = Annotated[int, Field(ge=32, le=1024)]
CropDiameters = Annotated[float, Field(ge=1, le=4)]

DEFAULT_BACKBONE = "efficientnet_b3"
_PRIVATE_BACKBONE = "efficientnet_b3_trunk"
_PRIVATE_DEFAULTS = {"backbone": _PRIVATE_BACKBONE, "federation": {"size_exponent": 1.0, "server_step": 1.0}}
_RANDOM_WEIGHTS_DEFAULTS = {"training": {"frozen_share": 0.0, "train_depthwise": True, "batch_norm": "live"}}
# A stored study has every setting of its version. These values apply where that version lacked the setting.
_EARLIER_BEHAVIOUR = {"scoring": NETWORK_ONLY.model_dump()}
_DEFAULT_ARMS = {
    Protocol.HOLDOUT: (Arm.LOCAL, Arm.CENTRALIZED, Arm.FEDERATED, Arm.FINETUNED),
    Protocol.KFOLD: (Arm.LOCAL, Arm.CENTRALIZED, Arm.FEDERATED, Arm.FINETUNED),
    Protocol.LEAVE_ONE_OUT: (Arm.CENTRALIZED, Arm.FEDERATED),
    Protocol.TRANSFER: (Arm.LOCAL, Arm.CENTRALIZED, Arm.CORE, Arm.FINETUNED, Arm.MERGED),
}


class AugmentationSettings(ImmutableModel):
    """Random transforms of each training crop. A horizontal flip with probability 0.5 is always applied."""

    rotation: float = Field(15, ge=0, le=180)
    """The maximum rotation, in degrees."""
    zoom: float = Field(0.13, ge=0, le=0.7)
    """The maximum change of scale, as a fraction."""
    shift: float = Field(0.06, ge=0, le=0.5)
    """The maximum translation, as a fraction of the crop's side length."""
    vertical_flip: bool = False
    """Flip vertically, with probability 0.5."""
    tone: bool = True
    """Vary each channel's gain and gamma."""
    channel_mixing: bool = True
    """Mix the colour channels, to simulate another camera's filters. The default is the value of `tone`."""
    sharpness: bool = True
    """Blur or sharpen."""
    luminance_stretch: bool = False
    """With probability 0.5, stretch intensity levels 100 to 190 over the full range."""

    @model_validator(mode="before")
    @classmethod
    def _derive_channel_mixing(cls, values: Any) -> Any:
        return {"channel_mixing": values.get("tone", True), **values} if isinstance(values, dict) else values

    @model_validator(mode="wrap")
    @classmethod
    def _unset_derived_defaults(cls, values: Any, handler: ModelWrapValidatorHandler[Self]) -> Self:
        return restrict_fields_set(handler(values), values)


class TrainingSettings(ImmutableModel):
    """The training settings, which apply to every arm."""

    batch_size: int = Field(16, ge=2, le=4096)
    """Images in each optimizer step, sampled equally from both classes."""
    steps_per_round: PositiveInt = 10
    """Optimizer steps at each hospital in each round."""
    most_passes_per_round: float = Field(2, gt=0)
    """The maximum number of epochs in a round. It reduces `steps_per_round` at a small hospital."""
    optimizer: Literal["adamw", "adam", "sgd"] = "adamw"
    """`sgd` has a momentum of 0.9."""
    learning_rate: float = Field(3e-4, gt=0)
    """The peak learning rate, reached after a warm-up over the first 5% of steps."""
    head_rate_factor: float = Field(10, gt=0)
    """The multiplier of the learning rate for the last layer, which is initialized to zero."""
    decay: Literal["cosine", "exponential", "none"] = "cosine"
    """The learning rate schedule over all rounds. `exponential` ends at 1% of the peak."""
    weight_decay: float = Field(0.01, ge=0)
    """The optimizer's weight decay."""
    feature_penalty: float = Field(0.1, ge=0)
    """The loss weight of the features' mean square. It applies under frozen BatchNorm, to bound the activations."""
    dropout: float = Field(0, ge=0, lt=1)
    """The dropout probability before the last layer."""
    frozen_share: float = Field(0.3, ge=0, le=1)
    """Tuning depth: the fraction of the backbone's layers, from the input, that keep their pretrained weights."""
    train_depthwise: bool = False
    """Train depthwise convolutions too. They hold few weights, and their gradients are slow on a CPU."""
    batch_norm: Literal["frozen", "live"] = "frozen"
    """`frozen` keeps the pretrained statistics; `live` learns them, and the server averages them."""
    loss: str = DEFAULT_LOSS
    """`bce` (binary cross-entropy), `focal`, or a [plug-in](plugins.md)."""
    loss_options: OptionTables = Field(default_factory=dict)
    """A table of hyperparameters for each loss, such as `[training.loss_options.focal]` with `gamma = 2`."""

    @field_validator("loss")
    @classmethod
    def _validate_loss_name(cls, name: str, info: ValidationInfo) -> str:
        if not is_stored_record(info):
            LOSSES.get_entry(name)
        return name

    def create_loss(self, name: str | None = None) -> Loss:
        """Return the loss, with its options.

        Args:
            name: The loss to create instead of `loss`.

        Raises:
            ValueError: If the loss is not registered, or its options are invalid.
        """
        name = name or self.loss
        return LOSSES.create_plugin(name, self.loss_options.get(name, {}))

    def count_steps(self, image_count: int) -> int:
        """Return the optimizer steps in one round, for a site with `image_count` training images.

        Args:
            image_count: The size of the site's training split.
        """
        return min(self.steps_per_round, ceil(self.most_passes_per_round * image_count / self.batch_size))


class FederationSettings(ImmutableModel):
    """Federated training of the core model."""

    strategy: str = DEFAULT_STRATEGY
    """`fedavg`, `fedavgm`, `fedprox`, `fedadam`, `fedbn`, `ditto`, or a [plug-in](plugins.md)."""
    strategy_options: OptionTables = Field(default_factory=dict)
    """A table of hyperparameters for each strategy, such as `[federation.strategy_options.fedavgm]`."""
    rounds: int = Field(16, ge=1, le=10_000)
    """Rounds of training and aggregation."""
    size_exponent: float = Field(0.5, ge=0, le=1)
    """A hospital's aggregation weight is its training image count to this power: 0 is equal, 1 is proportional."""
    quorum: float = Field(0.6, gt=0, le=1)
    """The fraction of hospitals whose updates a round needs, rounded up."""
    proximal_mu: float = Field(0.1, ge=0)
    """The coefficient of FedProx's proximal term, which penalizes the distance from the global model."""
    server_learning_rate: float = Field(5e-3, gt=0)
    """FedAdam's learning rate at the server."""
    server_step: float = Field(2, ge=1, le=10)
    """The maximum factor by which averaging strategies scale the mean update. Few or unequal hospitals lower it."""
    compress: bool = True
    """Quantize updates to about one byte for each trained weight, instead of four."""
    secure_aggregation: bool = False
    """Show the server only the sum of the updates. A deployment of three hospitals or more turns it on."""
    aggregator: Literal["mean", "median", "trimmed_mean"] = "mean"
    """`median` and `trimmed_mean` resist a faulty hospital. They need unmasked updates and weight hospitals equally."""
    trim_fraction: float = Field(0.2, gt=0, lt=0.5)
    """The fraction of updates that `trimmed_mean` drops at each end of each coordinate, rounded down, at least one."""
    norm_bound_factor: float = Field(1, ge=1, le=1e12)
    """An update is left out if its norm exceeds this multiple of the largest that the optimizer can produce."""

    @field_validator("strategy")
    @classmethod
    def _validate_strategy_name(cls, name: str, info: ValidationInfo) -> str:
        if not is_stored_record(info):
            STRATEGIES.get_entry(name)
        return name


class PrivacySettings(ImmutableModel):
    """Patient-level differential privacy for the updates to the core model. It is disabled without `epsilon`."""

    epsilon: float | None = Field(None, ge=0.05, le=1000)
    """The privacy budget of the whole study at each hospital. Setting it selects the defaults for private training."""
    delta: float = Field(1e-5, gt=0, lt=1)
    """The δ of the (ε, δ) guarantee. Keep it far below 1/n, where n is a hospital's number of patients."""
    patients_per_step: PositiveInt = 1024
    """The expected batch size, with each patient sampled independently. A smaller hospital uses all its patients."""
    feature_norm: float = Field(20, gt=0)
    """The typical distance of the backbone's features from their mean. It is the unit of the next two settings."""
    largest_gradient: float = Field(0.25, gt=0)
    """The norm to which each patient's gradient is clipped."""
    learning_rate: float = Field(15, gt=0)
    """Multiplied by the square root of `epsilon`, the peak learning rate of gradient descent on the last layer."""


class FinetuningSettings(ImmutableModel):
    """Fine-tuning of the core model at each hospital."""

    rounds: int = Field(8, ge=0, le=10_000)
    """Rounds at each hospital. The local and centralized arms train for these plus `federation.rounds`."""
    rate_share: float = Field(1, gt=0)
    """The learning rate, as a fraction of `training.learning_rate`."""
    cautious_rate_share: float = Field(0.02, gt=0)
    """Replaces `rate_share` at a hospital with too few validation patients to select a checkpoint."""


class Study(ImmutableModel):
    """The protocol, arms, backbone and preprocessing of a study."""

    name: Annotated[str, Field(pattern=r"^\P{C}+$", max_length=100)] | None = None
    """The study's name, which the hospitals and the report show."""
    hospitals: Annotated[tuple[SiteName, ...], Field(min_length=1, max_length=1000)] | None = None
    """The names of the hospitals that take part; by default all."""
    preset: Preset = Preset.STANDARD
    """`standard` suits a CPU. `full` trains every layer, on larger inputs for more rounds, and suits a GPU."""
    seed: int = Field(0, ge=0, lt=2**32)
    """Seeds the initial weights, the batches and the augmentation. Secure aggregation adds a secret."""
    split_seed: int | None = Field(None, ge=0, lt=2**32)
    """Seeds the splits and folds; by default it is `seed`. Set it to test several seeds on the same patients."""
    protocol: Protocol = Protocol.HOLDOUT
    """`holdout`, `kfold`, `leave-one-out` or `transfer`."""
    arms: tuple[Arm, ...] = Field(_DEFAULT_ARMS[Protocol.HOLDOUT], min_length=1)
    """The models to test. The default is the protocol's own; `svm` and `forest` can be added to any."""
    folds: int = Field(5, ge=2, le=1000)
    """The k of `kfold`."""
    core_hospital: SiteName | None = None
    """The hospital that trains the core model in `transfer`; by default the largest."""
    margin: float = Field(0.02, gt=0, lt=1)
    """Federated is non-inferior if its mean AUC is shown to be less than this below centralized."""
    matrix: bool = True
    """In a simulation, test each hospital's own models at every hospital, for its gain on other cameras."""
    split: tuple[PositiveInt, PositiveInt, PositiveInt] = (4, 1, 1)
    """Patients for training, validation and testing, as a ratio."""
    backbone: BackboneName = DEFAULT_BACKBONE
    """A short name such as `efficientnet_b3`, `dinov2_small` or `xception`, any timm model, or a plug-in."""
    pretrained: bool = True
    """False starts from random weights; then, unless you set otherwise, every layer is trained."""
    input_size: InputSize = 160
    """The side length of the model's input, in pixels. The default is the backbone's."""
    localizer: LocalizerMethod = LocalizerMethod.NETWORK
    """The disc localizer: `network`, `hough`, `saliency` or `saliency-cnn`."""
    crop_diameters: CropDiameters = 1.4
    """The side length of the crop, in disc diameters."""
    smallest_group: PositiveInt = 10
    """The minimum number of patients in any statistic, histogram bin or subgroup that a hospital sends."""
    exact_report: bool = True
    """Simulation only: compute the results from the hospitals' directories, with `smallest_group` = 1."""
    forest_trees: PositiveInt = 500
    """Trees in the `forest` arm."""
    training: TrainingSettings = TrainingSettings()
    augmentation: AugmentationSettings = AugmentationSettings()
    federation: FederationSettings = FederationSettings()
    finetuning: FinetuningSettings = FinetuningSettings()
    privacy: PrivacySettings = PrivacySettings()
    scoring: ScoringSettings = ScoringSettings()

    @model_validator(mode="before")
    @classmethod
    def _apply_derived_defaults(cls, values: Any, info: ValidationInfo) -> Any:
        if not isinstance(values, dict):
            return values
        return merge_nested(_EARLIER_BEHAVIOUR if is_stored_record(info) else _derive_defaults(values), values)

    @model_validator(mode="wrap")
    @classmethod
    def _unset_derived_defaults(cls, values: Any, handler: ModelWrapValidatorHandler[Self]) -> Self:
        """Defined after `_apply_derived_defaults`, so that it wraps that validator and receives the caller's values."""
        return restrict_fields_set(handler(values), values)

    @field_validator("arms")
    @classmethod
    def _sort_arms(cls, arms: tuple[Arm, ...]) -> tuple[Arm, ...]:
        return tuple(arm for arm in Arm if arm in arms)

    @field_validator("hospitals")
    @classmethod
    def _sort_hospitals(cls, names: tuple[str, ...] | None) -> tuple[str, ...] | None:
        return names and tuple(sorted(set(names)))

    @model_validator(mode="wrap")
    @classmethod
    def _validate_plugins(cls, values: Any, handler: ModelWrapValidatorHandler[Self], info: ValidationInfo) -> Self:
        """A stored study is not checked, also as an instance inside another model, so a report needs no plug-in."""
        study = handler(values)
        if isinstance(values, Study) or is_stored_record(info):
            return study
        federation, training = study.federation, study.training
        validate_strategy(
            federation.strategy,
            batch_norm=training.batch_norm,
            secure_aggregation=federation.secure_aggregation,
            differential_privacy=bool(study.privacy.epsilon),
        )
        for name in (federation.strategy, *federation.strategy_options):
            create_strategy(federation, name)
        for name in (training.loss, *training.loss_options):
            training.create_loss(name)
        return study

    @model_validator(mode="after")
    def _validate_scoring(self) -> Self:
        if self.scoring.cdr_weight and not can_measure_ratio(self.input_size, self.crop_diameters):
            raise ValueError(
                f"scoring.cdr_weight is {self.scoring.cdr_weight:g}, but input_size / crop_diameters is "
                f"{self.input_size} / {self.crop_diameters:g}, below the {MIN_PIXELS_PER_DIAMETER} pixels for each "
                "disc diameter that the cup-to-disc ratio needs: raise input_size, or set scoring.cdr_weight = 0"
            )
        return self

    @model_validator(mode="after")
    def _validate_privacy(self) -> Self:
        if self.federation.secure_aggregation and self.federation.aggregator != "mean":
            raise ValueError(
                f'federation.aggregator is "{self.federation.aggregator}", which needs each hospital\'s update, but '
                "secure aggregation reveals only their sum: set federation.secure_aggregation = false, and in a "
                "deployment require_secure_aggregation = false in each hospital's policy.toml"
            )
        if self.privacy.epsilon and self.training.loss != DEFAULT_LOSS:
            raise ValueError(
                f'training.loss is "{self.training.loss}", but differential privacy trains with {DEFAULT_LOSS}: '
                "remove training.loss or privacy.epsilon"
            )
        if self.federation.secure_aggregation and not self.federation.compress:
            raise ValueError(
                "federation.compress is false, but secure aggregation sums quantized updates: "
                "set federation.compress = true"
            )
        if self.privacy.epsilon and not self.pretrained:
            raise ValueError(
                "pretrained is false, but differential privacy trains one layer on pretrained weights: "
                "set pretrained = true, or remove privacy.epsilon"
            )
        return self

    @model_validator(mode="after")
    def _validate_arms(self) -> Self:
        valid_arms = (*_DEFAULT_ARMS[self.protocol], Arm.SVM, Arm.FOREST)
        if invalid_arms := [arm for arm in self.arms if arm not in valid_arms]:
            raise ValueError(
                f"{self.protocol} has no arm {', '.join(invalid_arms)}; choose from {', '.join(valid_arms)}"
            )
        return self

    @property
    def resolved_split_seed(self) -> int:
        """The seed of the splits and folds: `split_seed`, or `seed` if that is None."""
        return self.seed if self.split_seed is None else self.split_seed

    @property
    def baseline_rounds(self) -> int:
        """The round count of the local and centralized arms: that of federation and fine-tuning together."""
        return self.federation.rounds + self.finetuning.rounds

    @property
    def core_training(self) -> TrainingSettings:
        """The core model's training settings. Differential privacy freezes the backbone and its statistics."""
        overrides = {"frozen_share": 1, "batch_norm": "frozen"}
        return self.training.model_copy(update=overrides) if self.privacy.epsilon else self.training

    @property
    def core_arm(self) -> Arm | None:
        """The arm of the core model, or None if no arm of this study needs a core model."""
        arm = Arm.CORE if self.protocol == Protocol.TRANSFER else Arm.FEDERATED
        return arm if {arm, Arm.FINETUNED, Arm.MERGED} & set(self.arms) else None

    @property
    def leading_arm(self) -> Arm:
        """The arm whose model a site would deploy."""
        preferred_arms = (Arm.FINETUNED, Arm.FEDERATED, Arm.MERGED, Arm.CENTRALIZED, Arm.CORE, *self.arms)
        return next(arm for arm in preferred_arms if arm in self.arms)

    def count_core_steps(self, image_count: int) -> int:
        """Return a site's optimizer steps in one round of the core model.

        Args:
            image_count: The site's number of training images. It has no effect under differential privacy.
        """
        return self.training.steps_per_round if self.privacy.epsilon else self.training.count_steps(image_count)

    def to_toml(self) -> str:
        """Return all resolved settings as the text of a study file."""
        return tomli_w.dumps(self.model_dump(mode="json", exclude_none=True))


def _derive_defaults(values: Mapping[str, Any]) -> dict[str, Any]:
    """Return the defaults that depend on `values`. Invalid values are ignored here, and fail field validation."""
    is_private = bool(_get_nested_value(values, "privacy", "epsilon"))
    backbone = values.get("backbone", _PRIVATE_BACKBONE if is_private else DEFAULT_BACKBONE)
    preset = values.get("preset", Preset.STANDARD)
    defaults: dict[str, Any] = {}
    if isinstance(backbone, str) and preset in list(Preset):
        defaults = get_preset_defaults(backbone, Preset(preset))
    if values.get("pretrained") is False:
        defaults = merge_nested(defaults, _RANDOM_WEIGHTS_DEFAULTS)
    if (protocol := values.get("protocol")) in list(Protocol):
        defaults["arms"] = _DEFAULT_ARMS[Protocol(protocol)]
    crop_diameters = values.get("crop_diameters", Study.model_fields["crop_diameters"].default)
    if not can_measure_ratio(values.get("input_size", defaults.get("input_size")), crop_diameters):
        defaults = merge_nested(defaults, {"scoring": {"cdr_weight": 0}})
    defaults = merge_nested(defaults, _derive_plugin_defaults(values))
    return merge_nested(defaults, _PRIVATE_DEFAULTS) if is_private else defaults


def _derive_plugin_defaults(values: Mapping[str, Any]) -> dict[str, Any]:
    """The study records each hyperparameter, so that every site and every resumption uses the same value."""
    federation: dict[str, Any] = {}
    training: dict[str, Any] = {}
    if (name := _get_nested_value(values, "federation", "strategy")) in STRATEGIES:
        if options := STRATEGIES.get_default_options(name):
            federation["strategy_options"] = {name: options}
        if STRATEGIES.get_entry(name).requires_live_batch_norm:
            training["batch_norm"] = "live"
    name = _get_nested_value(values, "training", "loss")
    if name in LOSSES and (options := LOSSES.get_default_options(name)):
        training["loss_options"] = {name: options}
    return {"federation": federation, "training": training}


def _get_nested_value(values: Mapping[str, Any], table_name: str, key: str) -> Any:
    table = values.get(table_name)
    return table.get(key) if isinstance(table, dict) else getattr(table, key, None)
