"""Federated training of the core model: the server's round function, and the steps after the last round."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property
from math import ceil
from pathlib import Path

from glaucofed_common.core.enums import Arm, SplitName
from glaucofed_common.core.progress import Progress
from glaucofed_common.core.state import ParameterMasks, TrainState, Weights
from glaucofed_common.models.card import ModelCard, RunContext
from glaucofed_common.models.classifier import Classifier
from glaucofed_common.models.model_file import save_model
from glaucofed_common.models.weights import assign_weights, create_parameter_masks, flatten_weights
from glaucofed_common.settings.study import Study
from glaucofed_common.statistics.calibration import OperatingPoint
from glaucofed_common.statistics.diagnostics import is_validation_below_chance
from glaucofed_common.statistics.selection import ValidationResult, select_operating_point
from glaucofed_common.strategies import Strategy, create_strategy
from glaucofed_common.training.callbacks import Callback, ProgressCallback
from glaucofed_common.training.rounds import Absence, RoundOutput, TrainingResult, run_rounds
from glaucofed_common.wire.bounds import UpdateBound
from glaucofed_common.wire.replies import Trained, Update, Validated
from glaucofed_common.wire.requests import TrainRound, UploadLocalParameters, Validate
from glaucofed_common.wire.updates import UpdateCodec
from glaucofed_server.federation.aggregation import (
    WeightedSum,
    create_update_sum,
    normalize_weights,
    update_global_state,
)
from glaucofed_server.federation.secure_aggregation import MIN_PARTICIPANTS, SecureRound
from glaucofed_server.federation.site_pool import SitePool
from glaucofed_server.runs.run_directory import RunDirectory
from glaucofed_server.runs.summary import CoreRecord

_MISSING_VALIDATION = ValidationResult(auc=None, trusted=False)


def compute_quorum(study: Study, site_count: int) -> int:
    """Return the minimum number of updates in a round.

    Args:
        study: Sets the fraction `federation.quorum`, and whether aggregation is secure.
        site_count: The number of members that train the core model.
    """
    min_count = MIN_PARTICIPANTS if study.core_arm and study.federation.secure_aggregation else 1
    # Without `round`, a floating-point error could raise an integer product to the next integer.
    return max(ceil(round(study.federation.quorum * site_count, 6)), min_count)


def fit_core_operating_point(replies: Iterable[Validated]) -> OperatingPoint:
    """Return the operating point from the sites' replies, without any site whose labels appear to be reversed.

    Args:
        replies: Each site's validation of the final weights.
    """
    sound_replies = [reply for reply in replies if not is_validation_below_chance(reply.validation)]
    histograms = [reply.histogram for reply in sound_replies if reply.histogram]
    return select_operating_point((reply.validation for reply in sound_replies), histograms)


@dataclass(frozen=True)
class FederatedTraining:
    """The training of one trial's core model on `sites`."""

    context: RunContext
    arm: Arm
    sites: SitePool
    run_directory: RunDirectory
    progress: Progress
    callbacks: Sequence[Callback] = ()
    round_count: int | None = None
    """Stops training after this round. The learning rate schedule still spans `federation.rounds`."""
    operating_point: OperatingPoint | None = None
    """Replaces the operating point that the validation patients would determine."""

    def train_core_model(self, initial_weights: Weights) -> CoreRecord:
        """Write the core model and return its record. An interrupted training resumes; a finished one is not repeated.

        Args:
            initial_weights: The global weights before round 1.

        Raises:
            GlaucofedError: If too few sites reply, or the checkpoint is corrupt.
        """
        record_path = self._models_directory / "core.json"
        if not record_path.exists():
            self._finalize_model(self._run_rounds(initial_weights)).save_json(record_path, private=False)
        self._checkpoint_path.unlink(missing_ok=True)
        return CoreRecord.load_json(record_path)

    @property
    def _models_directory(self) -> Path:
        return self.run_directory.get_models_directory(self.context.trial)

    @property
    def _checkpoint_path(self) -> Path:
        return self._models_directory / "core.checkpoint"

    @cached_property
    def _strategy(self) -> Strategy:
        return create_strategy(self.context.study.federation)

    @cached_property
    def _model(self) -> Classifier:
        return Classifier(self.context.study.backbone, self.context.study.input_size)

    @cached_property
    def _masks(self) -> ParameterMasks:
        return create_parameter_masks(self._model, self.context.study.core_training)

    def _run_rounds(self, initial_weights: Weights) -> TrainingResult:
        return run_rounds(
            TrainState(initial_weights),
            self.round_count or self.context.study.federation.rounds,
            self._execute_round,
            self._checkpoint_path,
            [ProgressCallback(self.progress, "core model"), *self.callbacks],
            context=self.context,
            arm=self.arm,
        )

    def _execute_round(self, state: TrainState, round_number: int) -> RoundOutput:
        study = self.context.study
        request = TrainRound(context=self.context, round=round_number, array=state.weights)
        update_sum, absences = self._collect_updates(request, UpdateCodec.from_study(study, self._masks, round_number))
        state = update_global_state(self._strategy, state, update_sum, round_number)
        step_count = sum(study.count_core_steps(self._count_training_images(name)) for name in update_sum.contributors)
        validation = self._validate_weights(state.weights, round_number, update_sum.contributors)
        return RoundOutput(state, step_count, validation, absences)

    def _finalize_model(self, result: TrainingResult) -> CoreRecord:
        """Average any local parameters into the best weights, fit the operating point, and save the model."""
        weights, absences = result.best_weights, result.absences
        if self._strategy.has_local_parameters():
            request = UploadLocalParameters(context=self.context, round=result.best_round_number, array=weights)
            update_sum, final_absences = self._collect_updates(request, UpdateCodec(self._masks, step_size=None))
            weights, absences = weights + update_sum.compute_mean(), (*absences, *final_absences)
        replies = self.sites.broadcast_request(Validate(context=self.context, round=None, array=weights), Validated)
        validation = {name: reply.validation for name, reply in replies.items()}
        operating_point = self.operating_point or fit_core_operating_point(replies.values())
        assign_weights(self._model, weights)
        model_path = self.run_directory.get_model_path(self.context.trial, self.arm)
        save_model(model_path, self._model, self._create_card(result, operating_point))
        training = Trained(rounds=result.rounds, chosen=result.best_round_number, operating_point=operating_point)
        return CoreRecord(training=training, validation=validation, absences=absences)

    def _create_card(self, result: TrainingResult, operating_point: OperatingPoint) -> ModelCard:
        """The card also names the sites that contributed to a round and were then removed."""
        contributors = (name for metrics in result.rounds for name in metrics.validation)
        site_names = tuple(sorted({*self.sites.descriptions, *contributors}))
        card = ModelCard.from_context(self.context, self.arm, site_names, result.best_round_number, operating_point)
        has_patient_ids = (self.sites.cached_descriptions[name].by_patient for name in site_names)
        return card.record_privacy(self.context.study, has_patient_ids, self.context.initial_model)

    def _collect_updates(
        self, request: TrainRound | UploadLocalParameters, codec: UpdateCodec
    ) -> tuple[WeightedSum, list[Absence]]:
        """Repeat `request` until a quorum contributes to one sum. Sites can join or leave before each attempt."""
        federation, sites = self.context.study.federation, self.sites
        head_size = flatten_weights(self._model.head).size
        # Local parameters accumulate the steps of all rounds.
        round_numbers = range(request.round if isinstance(request, TrainRound) else 1, request.round + 1)
        while True:
            rejections, site_count = sites.fetch_descriptions(), len(sites.site_names)
            quorum = compute_quorum(self.context.study, site_count)
            image_counts = {name: self._count_training_images(name) for name in sites.descriptions}
            all_weights = normalize_weights(
                {name: size**federation.size_exponent for name, size in image_counts.items()}
            )
            site_weights = {name: weight for name, weight in all_weights.items() if name not in rejections}
            bound = UpdateBound(self.context.study, codec, request.array, head_size, round_numbers, image_counts)
            update_sum = create_update_sum(bound, site_weights)
            update_sum.rejections.update(rejections)
            if federation.secure_aggregation and isinstance(request, TrainRound):
                SecureRound(sites, request, update_sum, bound, quorum).collect_updates()
            elif len(site_weights) >= quorum:
                for name, reply in sites.send_requests(dict.fromkeys(site_weights, request), Update):
                    update_sum.add_reply(name, reply)
            if len(update_sum.contributors) >= quorum:
                return update_sum, self._report_absences(request.round, update_sum)
            requirement = f"Round {request.round} needs updates from {quorum} of {site_count} hospitals"
            missing_count = max(1, quorum - site_count + len(update_sum.rejections))
            sites.wait_for_retry(requirement, update_sum.rejections, missing_count)

    def _report_absences(self, round_number: int, update_sum: WeightedSum) -> list[Absence]:
        absences = []
        for name, rejection in sorted(update_sum.rejections.items()):
            self.progress.note(f"Round {round_number}: left out {name}, which gave {rejection.reason}.")
            absences.append(Absence(round=round_number, hospital=name, reason=rejection.reason))
        return absences

    def _validate_weights(
        self, weights: Weights, round_number: int, site_names: Iterable[str]
    ) -> dict[str, ValidationResult]:
        request = Validate(context=self.context, round=round_number, array=weights)
        replies = dict(self.sites.send_requests(dict.fromkeys(site_names, request), Validated))
        return {
            name: reply.validation if isinstance(reply, Validated) else _MISSING_VALIDATION
            for name, reply in sorted(replies.items())
        }

    def _count_training_images(self, site_name: str) -> int:
        return self.sites.cached_descriptions[site_name].photographs[SplitName.TRAIN].total
