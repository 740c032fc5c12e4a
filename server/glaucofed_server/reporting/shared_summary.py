"""The summary that the sites of a deployed study receive, and from which each renders the study's report."""

from pydantic import ValidationError

from glaucofed_common.core.errors import GlaucofedError
from glaucofed_common.statistics.histograms import MAX_BIN_COUNT
from glaucofed_server.reporting.outcome import render_summary
from glaucofed_server.runs.summary import Summary

_MAX_JSON_LENGTH = 32_000_000
_MAX_SITE_COUNT = 255


def serialize_shared_summary(summary: Summary) -> str:
    """Return the JSON that is sent to the sites.

    Args:
        summary: A finished study.

    Raises:
        GlaucofedError: If `summary` has results that did not pass the sites' disclosure control.
    """
    _validate_disclosure(summary)
    return summary.model_dump_json()


def render_shared_summary(summary_json: str, run_id: str) -> str:
    """Validate a received summary, and return the study's report as HTML in which all received text is escaped.

    Args:
        summary_json: A result of `serialize_shared_summary`, which is not trusted.
        run_id: The run that the summary must belong to.

    Raises:
        GlaucofedError: If the summary is invalid, exceeds a size limit, or belongs to another run.
    """
    _validate_count("characters", len(summary_json), _MAX_JSON_LENGTH)
    try:
        summary = Summary.model_validate_json(summary_json)
    except ValidationError as error:
        # The error's text would quote the received keys, including any terminal control characters.
        raise GlaucofedError(f"The study's summary has {error.error_count()} invalid fields.") from error
    if summary.context.run != run_id:
        raise GlaucofedError(f"The study's summary belongs to run {summary.context.run}, not to run {run_id}.")
    _validate_disclosure(summary)
    # Each site adds panels to the figures, and the curves take quadratic time and memory in the bin count.
    site_names = {*summary.findings, *(name for record in summary.records for name in record.hospitals)}
    _validate_count("hospitals", len(site_names), _MAX_SITE_COUNT)
    for evaluation in summary.findings.values():
        for performance in evaluation.performance.values():
            bin_count = max(len(performance.histogram.glaucoma), len(performance.histogram.normal))
            _validate_count("bins for one class", bin_count, MAX_BIN_COUNT)
    return render_summary(summary)


def _validate_disclosure(summary: Summary) -> None:
    if summary.context.study.exact_report or summary.data or summary.matrix or summary.remote_differences:
        raise GlaucofedError(
            "The study's summary is a simulation's, which can hold results without disclosure control. Only the "
            "summary of `glaucofed server run` or `server evaluate` is shared with hospitals."
        )


def _validate_count(noun: str, count: int, max_count: int) -> None:
    if count > max_count:
        raise GlaucofedError(f"The study's summary has {count:,} {noun}, and the limit is {max_count:,}.")
