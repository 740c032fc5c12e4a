"""Studies and sweeps across the registered sites of a deployed federation."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

from flwr.app import Context, RecordDict
from flwr.serverapp import Grid

from glaucofed_common.core.enums import Arm, Protocol
from glaucofed_common.core.errors import GlaucofedError
from glaucofed_common.core.progress import Progress
from glaucofed_common.core.schema import merge_nested
from glaucofed_common.models.card import RunContext
from glaucofed_common.models.classifier import resolve_model_name
from glaucofed_common.models.starting_point import StartingPoint
from glaucofed_common.settings.migrations import describe_differences, resolve_stored_study
from glaucofed_common.settings.study import Study
from glaucofed_common.settings.sweeps import expand_sweep
from glaucofed_common.settings.trials import create_trials
from glaucofed_server.federation.app import Coordinator
from glaucofed_server.federation.feasibility import check_feasibility
from glaucofed_server.federation.membership import Membership
from glaucofed_server.federation.secure_aggregation import MIN_PARTICIPANTS, validate_site_count
from glaucofed_server.reporting.outcome import Outcome, Sweep
from glaucofed_server.runs.run_directory import RunDirectory
from glaucofed_server.runtime.deployed_run import Federation, initialize_deployed_run

_DEPLOYABLE_ARMS = (Arm.LOCAL, Arm.FEDERATED, Arm.FINETUNED)


@dataclass(frozen=True)
class DeployedStudy:
    """Runs the ServerApp in `federation`, with every arm starting from `starting_point`."""

    federation: Federation
    starting_point: StartingPoint

    def run_studies(self, output_directory: Path, settings: Mapping[str, Any]) -> Outcome | Sweep:
        """Start or resume a study or a sweep, and write its outputs. For a finished one, only write them again.

        Args:
            output_directory: The run directory. In a sweep, it receives one run directory for each study.
            settings: The study settings that the user specified, as nested tables.

        Raises:
            GlaucofedError: If the settings cannot be deployed, the run directory holds another study, the server is
                down, another study is running, no site could report an AUC, or the sites reject a request that the
                study needs.
        """
        directory = RunDirectory(output_directory)
        studies = self._create_studies(directory, settings)
        for name, study in studies.items():
            self._validate_study(study)
            self._reset_if_changed(RunDirectory(output_directory / name), study)
        if "" in studies:
            return self._run_study(directory, studies[""])
        outcomes = {
            name: self._run_study(run_directory, studies[name])
            for name, run_directory in directory.iterate_sweep(studies, self.federation.progress)
        }
        return Sweep(output_directory, outcomes).write_outputs()

    def _create_studies(self, directory: RunDirectory, settings: Mapping[str, Any]) -> dict[str, Study]:
        arms = (Arm.FEDERATED,) if settings.get("protocol") == Protocol.LEAVE_ONE_OUT else _DEPLOYABLE_ARMS
        settings = merge_nested({**self.starting_point.get_default_settings(), "arms": arms}, settings)
        settings = merge_nested(settings, {"exact_report": False, "matrix": False})
        requested_names = next(iter(expand_sweep(settings).values())).hospitals
        is_secure_by_default = len(self.federation.list_site_names(requested_names)) >= MIN_PARTICIPANTS
        first_run = RunDirectory(directory.list_run_paths()[0])
        if first_run.manifest_path.exists() and not first_run.is_untrained_deployed_run:
            # Sites may have been added or removed since the run started.
            is_secure_by_default = first_run.load_manifest().study.federation.secure_aggregation
        return expand_sweep(merge_nested({"federation": {"secure_aggregation": is_secure_by_default}}, settings))

    def _validate_study(self, study: Study) -> None:
        if study.protocol == Protocol.TRANSFER or not set(study.arms) <= set(_DEPLOYABLE_ARMS):
            raise GlaucofedError(
                f"A deployed study is holdout, kfold or leave-one-out, with arms among {', '.join(_DEPLOYABLE_ARMS)}, "
                f"but protocol is {study.protocol} and arms are {', '.join(study.arms)}. Other protocols and arms need "
                "`glaucofed simulate`. Remove them from the study file."
            )
        resolve_model_name(study.backbone)
        self.starting_point.validate_study(study)

    def _list_fixed_sites(self, study: Study) -> list[str]:
        """Return the sites that a new study of several trials is restricted to. A holdout has none."""
        return [] if study.protocol == Protocol.HOLDOUT else self.federation.list_site_names(study.hospitals)

    def _reset_if_changed(self, run_directory: RunDirectory, study: Study) -> None:
        """A run that stopped before training starts again if its settings, initial model or fixed sites differ."""
        if not run_directory.is_untrained_deployed_run:
            return
        manifest = run_directory.load_manifest()
        if resolve_stored_study(study, manifest.study) != manifest.study:
            change = f"other settings: {describe_differences(study, manifest.study)}"
        elif manifest.prior_model != self.starting_point.card:
            change = "other initial weights"
        elif list(manifest.hospitals) != self._list_fixed_sites(manifest.study):
            change = "other hospitals"
        else:
            return
        run_directory.reset_untrained_run()
        self.federation.progress.note(f"The study restarts with {change}.")

    def _run_study(self, run_directory: RunDirectory, study: Study) -> Outcome:
        run_directory.validate_prior_model(self.starting_point.card)
        study = run_directory.resolve_study(study, self.federation.progress)
        is_new = not run_directory.manifest_path.exists()
        fixed_names = self._list_fixed_sites(study) if is_new else run_directory.load_manifest().hospitals
        site_names = fixed_names or study.hospitals
        if not run_directory.summary_path.exists():
            site_count = len(self.federation.list_site_names(site_names))
            validate_site_count(study, site_count - (study.protocol == Protocol.LEAVE_ONE_OUT))
        execute_run = partial(self._run_server_app, run_directory, study, fixed_names)
        return self.federation.complete_run(run_directory, site_names, execute_run)

    def _run_server_app(
        self,
        run_directory: RunDirectory,
        study: Study,
        fixed_names: Sequence[str],
        grid: Grid,
        membership: Membership,
        progress: Progress,
    ) -> None:
        trials = create_trials(study, fixed_names)
        initial_weights, initial_card = self.starting_point.create_weights(study), self.starting_point.card
        run_id = initialize_deployed_run(run_directory, study, initial_weights, initial_card, fixed_names)
        title = f"{run_id} ({study.name})" if study.name else run_id
        site_names = ", ".join(sorted(membership.get_node_ids()))
        secure_state = "on" if study.federation.secure_aggregation else "off"
        progress.note(f"Study {title} with {site_names}. Secure aggregation is {secure_state}.")
        is_untrained = run_directory.is_untrained_deployed_run
        coordinator = Coordinator(
            context=RunContext(run=run_id, study=study, initial_model=initial_card),
            trials=trials,
            membership=membership,
            initial_weights=initial_weights,
            run_directory=run_directory,
            progress=progress,
            check_sites=lambda sites: check_feasibility(sites, progress) if is_untrained else None,
            on_finish=lambda summary: summary.save_json(run_directory.summary_path),
        )
        coordinator.create_server_app()(grid, Context(0, 0, {}, RecordDict(), {}))
