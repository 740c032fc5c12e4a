"""The last request of a run, and the summary of its replies."""

from collections.abc import Sequence

from glaucofed_common.settings.trials import Trial
from glaucofed_common.wire.replies import EvaluationResults
from glaucofed_common.wire.requests import Summarize
from glaucofed_server.federation.site_pool import SitePool
from glaucofed_server.runs.run_directory import RunDirectory
from glaucofed_server.runs.summary import Summary, TrialRecord


def collect_summary(sites: SitePool, records: Sequence[TrialRecord], run_directory: RunDirectory) -> Summary:
    """Request the test results of the sites in the last trial.

    Args:
        sites: The pool of any trial.
        records: The record of each trial that tested patients.
        run_directory: Holds the run's manifest.

    Raises:
        GlaucofedError: As `SitePool.broadcast_request` does.
    """
    context, manifest = sites.context.with_trial(Trial()), run_directory.load_manifest()
    request = Summarize(context=context, trials=tuple(record.trial for record in records))
    results = sites.select_sites(records[-1].hospitals).broadcast_request(request, EvaluationResults)
    return Summary(
        context=context,
        data=manifest.data,
        versions=manifest.versions,
        device=manifest.device,
        records=tuple(record.select_sites(results) for record in records if record.trial.unseen in (None, *results)),
        findings=results,
        costs=sites.cost_tracker.stages,
    )
