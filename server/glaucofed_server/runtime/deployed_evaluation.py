"""The test of a model file at the registered sites of a deployed federation."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from flwr.serverapp import Grid

from glaucofed_common.core.enums import Arm, Protocol
from glaucofed_common.core.progress import Progress
from glaucofed_common.core.schema import merge_nested
from glaucofed_common.models.card import ModelCard, RunContext
from glaucofed_common.models.starting_point import read_finite_weights
from glaucofed_common.settings.study import Study
from glaucofed_server.federation.evaluation import ModelEvaluation
from glaucofed_server.federation.membership import Membership
from glaucofed_server.reporting.outcome import Outcome
from glaucofed_server.runs.run_directory import RunDirectory
from glaucofed_server.runtime.deployed_run import Federation, initialize_deployed_run


def run_evaluation(
    federation: Federation, model_path: Path, output_directory: Path, settings: Mapping[str, Any]
) -> Outcome:
    """Start or resume an evaluation, and write its outputs. For a finished one, only write them again.

    Args:
        federation: The federation whose sites test the model.
        model_path: The model file.
        output_directory: The run directory.
        settings: The values of `name`, `hospitals` and `smallest_group`. Those that are None take their defaults.

    Raises:
        GlaucofedError: If the model file or a setting is invalid, the directory holds another run, the server is down,
            or no site can test the model.
    """
    weights, card = read_finite_weights(model_path)
    run_directory = RunDirectory(output_directory)
    study = run_directory.resolve_study(_create_study(card, settings), federation.progress)
    run_directory.validate_prior_model(card)
    federation.list_site_names(study.hospitals)

    def execute_run(grid: Grid, membership: Membership, progress: Progress) -> None:
        run_id = initialize_deployed_run(run_directory, study, weights, card)
        evaluation = ModelEvaluation(
            context=RunContext(run=run_id, study=study, evaluated_model=card),
            card=card,
            weights=weights,
            membership=membership,
            run_directory=run_directory,
            progress=progress,
        )
        evaluation.collect_results(grid).save_json(run_directory.summary_path)

    return federation.complete_run(run_directory, study.hospitals, execute_run)


def _create_study(card: ModelCard, settings: Mapping[str, Any]) -> Study:
    """Return a study with the model's network, preprocessing and scoring, and with its arm as the only one."""
    arm = card.provenance.arm
    model_settings = {
        **card.get_study_settings(),
        "scoring": card.get_scoring().model_dump(),
        "arms": [arm],
        "protocol": Protocol.TRANSFER if arm in (Arm.CORE, Arm.MERGED) else Protocol.HOLDOUT,
        "exact_report": False,
        "matrix": False,
    }
    return Study.from_mapping(merge_nested(model_settings, settings), "the evaluation's settings")
