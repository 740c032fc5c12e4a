"""What a study and an evaluation have in common in a deployment: the locks, the grid and the outputs."""

import secrets
from collections.abc import Callable, Collection, Sequence
from contextlib import closing
from dataclasses import dataclass

from flwr.serverapp import Grid

from glaucofed_common.core.errors import GlaucofedError
from glaucofed_common.core.progress import Progress
from glaucofed_common.core.state import Weights
from glaucofed_common.models.card import ModelCard
from glaucofed_common.settings.study import Study
from glaucofed_common.training.monitoring import monitor_runs
from glaucofed_server.federation.feasibility import InfeasibleStudyError
from glaucofed_server.federation.membership import Membership
from glaucofed_server.reporting.outcome import Outcome
from glaucofed_server.runs.run_directory import RunDirectory
from glaucofed_server.runtime.control import fetch_site_statuses
from glaucofed_server.runtime.coordinator_directory import CoordinatorDirectory
from glaucofed_server.runtime.delivery import deliver_results
from glaucofed_server.runtime.grid import RegisteredMembership, SuperLinkGrid
from glaucofed_server.runtime.status import StudyProgress, acquire_study_lock

type RunFunction = Callable[[Grid, Membership, Progress], None]
"""Exchanges a run's messages with the sites, and saves its summary."""


@dataclass(frozen=True)
class Federation:
    """Runs the server's side of a run in this process, against the running server of a federation.

    Attributes:
        coordinator_directory: The federation's certificates and site registry.
        reply_timeout: The seconds that a round waits for a site's reply.
        grace_seconds: The seconds that it waits for a site that is offline.
        progress: Receives the run's progress.
        use_tensorboard: Whether each round's metrics are written for TensorBoard too.
    """

    coordinator_directory: CoordinatorDirectory
    reply_timeout: float
    grace_seconds: float
    progress: Progress
    use_tensorboard: bool = False

    def list_site_names(self, requested_names: Collection[str] | None) -> list[str]:
        """Return the sorted names of the registered sites that take part in a run.

        Args:
            requested_names: The value of `Study.hospitals`.

        Raises:
            GlaucofedError: If there is no such site, or a requested site has never been registered.
        """
        if not (site_names := self.coordinator_directory.load_registry().select_site_names(requested_names)):
            raise GlaucofedError("No hospital is registered. See `glaucofed server add-site` and `server register`.")
        return site_names

    def complete_run(
        self, run_directory: RunDirectory, site_names: Collection[str] | None, execute_run: RunFunction
    ) -> Outcome:
        """Execute a run unless it has finished, write its outputs, and send the results to the sites that lack them.

        Args:
            run_directory: The run's output directory.
            site_names: The sites that may take part. None admits every registered site.
            execute_run: Called while this process holds the locks of the federation and of `run_directory`.

        Raises:
            GlaucofedError: If the server is down, another run is in progress, or `execute_run` raises it.
        """
        if not run_directory.summary_path.exists():
            self._execute_exclusively(run_directory, site_names, execute_run)
        outcome = Outcome.from_directory(run_directory.path).write_outputs()
        deliver_results(
            self.coordinator_directory, run_directory, self.progress, self.reply_timeout, self.grace_seconds
        )
        return outcome

    def _execute_exclusively(
        self, run_directory: RunDirectory, site_names: Collection[str] | None, execute_run: RunFunction
    ) -> None:
        directory = self.coordinator_directory.path
        fetch_site_statuses(directory)  # Raises if the server is down, for which the grid would wait indefinitely.
        with acquire_study_lock(directory):
            progress = StudyProgress(self.coordinator_directory, run_directory.path, self.progress)
            membership = RegisteredMembership(self.coordinator_directory, progress, self.reply_timeout, site_names)
            grid = SuperLinkGrid(self.coordinator_directory, membership, progress, self.grace_seconds)
            try:
                with (
                    run_directory.acquire_lock(),
                    closing(grid),
                    monitor_runs(lambda: [run_directory.path], use_tensorboard=self.use_tensorboard),
                ):
                    execute_run(grid, membership, progress)
            except (GlaucofedError, OSError) as error:
                progress.record_result(f"failed. {error}")
                # A site rejects changed data or a changed role within a run, so the next attempt needs a new run id.
                if isinstance(error, InfeasibleStudyError) and run_directory.is_untrained_deployed_run:
                    run_directory.reset_untrained_run()
                raise
            progress.record_result("finished.")


def initialize_deployed_run(
    run_directory: RunDirectory,
    study: Study,
    weights: Weights,
    prior_model: ModelCard | None,
    site_names: Sequence[str] = (),
) -> str:
    """Call `RunDirectory.initialize_run` for a run without local data, and return the run's id.

    Args:
        run_directory: The run's output directory.
        study: The run's settings.
        weights: The initial weights, or those of the evaluated model.
        prior_model: The card of the initial or evaluated model.
        site_names: The value of `Manifest.hospitals` in a new run.

    Raises:
        GlaucofedError: If the directory holds unrelated files, or a run with other settings or weights.
    """
    # Sites store their state by run id, so the id is random: two runs of the same settings must not share it.
    device, run_id = "the hospitals' own devices", secrets.token_hex(8)
    return run_directory.initialize_run(
        study, {}, weights, device, run_id, prior_model=prior_model, site_names=site_names
    )
