"""The model card, which is the metadata in a model file, and the context of the run that trains a model."""

from collections.abc import Iterable
from typing import Any, Literal, Self

from pydantic import Field, SerializerFunctionWrapHandler, model_serializer, model_validator

from glaucofed_common import VERSION
from glaucofed_common.core.enums import Arm, LocalizerMethod
from glaucofed_common.core.schema import ImmutableModel
from glaucofed_common.settings.scoring import NETWORK_ONLY, ScoringSettings
from glaucofed_common.settings.study import BackboneName, CropDiameters, InputSize, Study
from glaucofed_common.settings.trials import Trial
from glaucofed_common.statistics.calibration import OperatingPoint


class Preprocessing(ImmutableModel):
    """How an image is converted into the model's input."""

    input_size: InputSize
    crop_diameters: CropDiameters
    localizer: LocalizerMethod
    padding: Literal["mirror"] = "mirror"
    normalization: Literal["per-image"] = "per-image"


class Provenance(ImmutableModel):
    """The training that produced a model. `round` is the selected round, and `glaucofed` the package version."""

    run: str
    trial: str
    arm: Arm
    hospitals: tuple[str, ...]
    round: int
    pretrained: bool
    synthetic: bool
    glaucofed: str


class Adaptation(ImmutableModel):
    """The record that the `finetune` command adds to a card."""

    parents: tuple[Provenance, ...] = Field(min_length=1)
    """The models that this one descends from, the oldest first."""
    photographs: int
    """The number of images that the command used."""
    recentred: bool
    """Whether the site had too few patients for a validation split, so that all trained it and set its threshold."""


class PrivacyGuarantee(ImmutableModel):
    """The differential privacy of one study's updates to its core model."""

    epsilon: float = Field(gt=0)
    delta: float = Field(gt=0, lt=1)
    unit: Literal["patient", "photograph"]
    """The unit by which neighbouring datasets differ. It is `photograph` if any site had no patient ids."""


class CalibrationTarget(ImmutableModel):
    """What the `calibrate` command set an operating point for. Each value is a fraction of patients."""

    metric: Literal["sensitivity", "specificity"]
    value: float = Field(gt=0, le=1)
    prevalence: float = Field(gt=0, lt=1)


class ModelCard(ImmutableModel):
    """The metadata that is needed to apply a model and to trace its origin."""

    format_version: Literal[1, 2, 3, 4] = 1
    """The lowest version that has the card's fields.

    Version 2 adds `adaptation`; 3 `privacy` and `ancestor_privacy`; 4 `ancestors`, `scoring` and `calibration_target`.
    """
    backbone: BackboneName
    preprocessing: Preprocessing
    operating_point: OperatingPoint
    provenance: Provenance
    adaptation: Adaptation | None = None
    privacy: PrivacyGuarantee | None = None
    """The guarantee of this model's weights."""
    ancestor_privacy: PrivacyGuarantee | None = None
    """The guarantee of the core model that this one descends from. It does not cover the later training's patients."""
    ancestors: tuple[Provenance, ...] | None = None
    """The lineage of the study's initial model. With `adaptation`, `Adaptation.parents` holds the lineage instead."""
    scoring: ScoringSettings | None = None
    """None means `NETWORK_ONLY`."""
    calibration_target: CalibrationTarget | None = None
    """Set if `calibrate` wrote the file. The weights are then those of the last of `adaptation.parents`."""

    @model_validator(mode="after")
    def _validate_format_version(self) -> Self:
        if self.format_version != (expected := self._get_required_version()):
            raise ValueError(f"format_version is {self.format_version}, but the card's fields are those of {expected}")
        if self.privacy and (self.ancestor_privacy or self.adaptation):
            raise ValueError("a card with adaptation or ancestor_privacy cannot have privacy")
        return self

    def _get_required_version(self) -> int:
        if self.ancestors or self.scoring or self.calibration_target:
            return 4
        return 3 if self.privacy or self.ancestor_privacy else 2 if self.adaptation else 1

    def _replace_fields(self, **fields: object) -> Self:
        card = self.model_copy(update=fields)
        return card.model_copy(update={"format_version": card._get_required_version()})

    @model_serializer(mode="wrap")
    def _omit_absent_fields(self, handler: SerializerFunctionWrapHandler) -> dict[str, Any]:
        # A release that supports only this `format_version` would reject the keys of later versions.
        return {name: value for name, value in handler(self).items() if value is not None}

    @property
    def lineage(self) -> tuple[Provenance, ...]:
        """The provenance of this model's ancestors, oldest first, and then its own."""
        return (*(self.adaptation.parents if self.adaptation else self.ancestors or ()), self.provenance)

    def get_scoring(self) -> ScoringSettings:
        """Return the settings that compute a crop's score from the network's logit."""
        return self.scoring or NETWORK_ONLY

    def get_study_settings(self) -> dict[str, Any]:
        """Return the settings that give a study this model's network and preprocessing."""
        preprocessing = self.preprocessing.model_dump(include={"input_size", "crop_diameters", "localizer"})
        return {"backbone": self.backbone, "pretrained": self.provenance.pretrained, **preprocessing}

    def with_calibration_target(self, target: CalibrationTarget) -> Self:
        """Return a copy that records `target`, with the `format_version` that this requires.

        Args:
            target: What the operating point was set for.
        """
        return self._replace_fields(calibration_target=target)

    def with_adaptation(self, adaptation: Adaptation) -> Self:
        """Return a copy that records `adaptation`, with the `format_version` that this requires.

        Args:
            adaptation: The record of a fine-tuning run.
        """
        return self._replace_fields(adaptation=adaptation, ancestors=None)

    def record_privacy(self, study: Study, has_patient_ids: Iterable[bool], parent: "ModelCard | None" = None) -> Self:
        """Return the card of a core model with the guarantee that its weights have, if any.

        The guarantees of `parent` and `study` add up. If `parent` has none, the weights have none either.

        Args:
            study: The study that trained the model.
            has_patient_ids: One value for each site that trained the model.
            parent: The card of the study's initial model, if it had one.
        """
        epsilon, delta, is_by_patient = study.privacy.epsilon, study.privacy.delta, all(has_patient_ids)
        if not epsilon:
            return self.inherit_privacy(parent)
        if parent:
            if not parent.privacy or parent.privacy.delta + delta >= 1:
                return self.inherit_privacy(parent)
            epsilon, delta = epsilon + parent.privacy.epsilon, delta + parent.privacy.delta
            is_by_patient &= parent.privacy.unit == "patient"
        unit: Literal["patient", "photograph"] = "patient" if is_by_patient else "photograph"
        return self._replace_fields(privacy=PrivacyGuarantee(epsilon=epsilon, delta=delta, unit=unit))

    def inherit_privacy(self, parent: "ModelCard | None") -> Self:
        """Return the card of a model that was trained further, without differential privacy.

        Args:
            parent: The card of the starting weights, or None for the initial weights.
        """
        guarantee = (parent.privacy or parent.ancestor_privacy) if parent else None
        return self._replace_fields(privacy=None, ancestor_privacy=guarantee)

    @classmethod
    def from_context(
        cls,
        context: "RunContext",
        arm: Arm,
        site_names: tuple[str, ...],
        round_number: int,
        operating_point: OperatingPoint,
    ) -> Self:
        """Return the card of a newly trained model.

        Args:
            context: The run and trial that trained the model.
            arm: The model's arm.
            site_names: The sites whose images trained the model.
            round_number: The selected round.
            operating_point: The model's calibration and threshold.
        """
        study, parent = context.study, context.initial_model
        card = cls(
            backbone=study.backbone,
            preprocessing=Preprocessing(
                input_size=study.input_size, crop_diameters=study.crop_diameters, localizer=study.localizer
            ),
            operating_point=operating_point,
            provenance=Provenance(
                run=context.run,
                trial=context.trial.name,
                arm=arm,
                hospitals=site_names,
                round=round_number,
                pretrained=parent.provenance.pretrained if parent else study.pretrained,
                synthetic=context.synthetic,
                glaucofed=VERSION,
            ),
        )
        return card._replace_fields(
            ancestors=parent.lineage if parent else None,
            scoring=None if study.scoring == NETWORK_ONLY else study.scoring,
        )


class RunContext(ImmutableModel):
    """The run that a job or a model belongs to."""

    run: str = Field(pattern=r"^[0-9a-f]{16}$")
    study: Study
    trial: Trial = Trial()
    synthetic: bool = False
    initial_model: ModelCard | None = None
    """The card of the model that every arm starts from. None means the backbone's pretrained or random weights."""
    evaluated_model: ModelCard | None = None
    """The card of the model that `server evaluate` tests. Such a run trains nothing, whatever the study's arms."""

    @property
    def prior_model(self) -> ModelCard | None:
        """The card of the model whose training and validation patients this run must not test."""
        return self.evaluated_model or self.initial_model

    def with_trial(self, trial: Trial) -> Self:
        """Return a copy of this context for `trial`.

        Args:
            trial: One of the study's trials.
        """
        return self.model_copy(update={"trial": trial})
