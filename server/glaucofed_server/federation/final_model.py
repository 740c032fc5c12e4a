"""The core model that a `kfold` study trains on all patients, after its folds."""

from collections.abc import Sequence
from dataclasses import replace
from statistics import median_high

from glaucofed_common.core.state import Weights
from glaucofed_common.statistics.selection import select_operating_point
from glaucofed_common.wire.replies import Done, Validated
from glaucofed_common.wire.requests import FinishTrial, ValidateOutOfFold
from glaucofed_server.federation.rounds import FederatedTraining
from glaucofed_server.runs.summary import CoreRecord


def train_final_model(
    training: FederatedTraining, fold_records: Sequence[CoreRecord], initial_weights: Weights
) -> CoreRecord:
    """Train for the median of the folds' selected rounds, with the operating point of the out-of-fold scores.

    Args:
        training: The training of the final trial, which has no validation patients.
        fold_records: The record of each fold's core model, in order of fold.
        initial_weights: The weights that the folds started from.

    Raises:
        GlaucofedError: As `FederatedTraining.train_core_model` does.
    """
    context, sites = training.context, training.sites
    calibrations = tuple(record.training.operating_point.calibration for record in fold_records)
    replies = sites.broadcast_request(ValidateOutOfFold(context=context, calibrations=calibrations), Validated)
    validation = {name: reply.validation for name, reply in replies.items()}
    histograms = [reply.histogram for reply in replies.values() if reply.histogram]
    record = replace(
        training,
        round_count=median_high(record.training.chosen for record in fold_records),
        operating_point=select_operating_point(validation.values(), histograms),
    ).train_core_model(initial_weights)
    sites.broadcast_request(FinishTrial(context=context), Done)
    return record.model_copy(update={"validation": validation})
