"""The test of one model file at the sites, without training."""

from dataclasses import dataclass

from flwr.serverapp import Grid

from glaucofed_common.core.enums import SplitName
from glaucofed_common.core.errors import format_list
from glaucofed_common.core.progress import Progress
from glaucofed_common.core.state import Weights
from glaucofed_common.models.card import ModelCard, RunContext
from glaucofed_common.settings.trials import Trial
from glaucofed_common.wire.replies import Done
from glaucofed_common.wire.requests import ScoreTestSet
from glaucofed_server.federation.feasibility import InfeasibleStudyError, report_small_sites
from glaucofed_server.federation.membership import Membership
from glaucofed_server.federation.site_pool import SitePool
from glaucofed_server.federation.summaries import collect_summary
from glaucofed_server.runs.costs import CostTracker
from glaucofed_server.runs.run_directory import RunDirectory
from glaucofed_server.runs.summary import Summary, TrialRecord


@dataclass(frozen=True, kw_only=True)
class ModelEvaluation:
    """The server's side of `server evaluate`. `card` is `context.evaluated_model`, and `weights` are that model's."""

    context: RunContext
    card: ModelCard
    weights: Weights
    membership: Membership
    run_directory: RunDirectory
    progress: Progress

    def collect_results(self, grid: Grid) -> Summary:
        """Test the model at each site that accepts the request. The summary lists the remaining sites, with reasons.

        Args:
            grid: Carries the messages.

        Raises:
            GlaucofedError: If no site has a test patient, or a site fails permanently after it has accepted.
        """
        cost_tracker, trial = CostTracker(self.run_directory.costs_path), Trial()
        sites = SitePool(
            grid, self.membership, cost_tracker, self.context, self.run_directory.get_descriptions_path(trial)
        )
        reasons = {name: rejection.reason for name, rejection in sorted(sites.fetch_decisions().items())}
        sites = sites.select_sites(sites.descriptions.keys() - reasons.keys()).inherit_synthetic_flag()
        skipped_lines = [f"{name} is left out: it gave {reason}." for name, reason in reasons.items()]
        if not any(description.patients[SplitName.TEST] for description in sites.descriptions.values()):
            lines = [description.format_summary(include_splits=False) for description in sites.descriptions.values()]
            raise InfeasibleStudyError(
                f"No hospital can test this model:{format_list([*skipped_lines, *lines])}\nConnect a hospital that "
                "accepts the job `evaluation`, and has patients that the model has not seen."
            )
        for line in skipped_lines:
            self.progress.note(line)
        report_small_sites(sites, self.progress)
        self.progress.stage("Testing the model on the patients that it has not seen.")
        with cost_tracker.track_stage("testing"):
            sites.broadcast_request(ScoreTestSet(context=sites.context, array=self.weights, card=self.card), Done)
        record = TrialRecord(trial=trial, hospitals=sites.descriptions, core=None, trainings={})
        return collect_summary(sites, [record], self.run_directory).model_copy(update={"skipped_hospitals": reasons})
