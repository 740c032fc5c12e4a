"""Checks, from the sites' descriptions, that a deployed study can train and can report a result."""

from glaucofed_common.core.errors import GlaucofedError
from glaucofed_common.core.progress import Progress
from glaucofed_server.federation.secure_aggregation import validate_site_count
from glaucofed_server.federation.site_pool import SitePool


class InfeasibleStudyError(GlaucofedError):
    """The sites cannot train or test a model, or none could report the result. Nothing has been trained."""


def report_small_sites(sites: SitePool, progress: Progress) -> None:
    """Note each site that will withhold its AUC.

    Args:
        sites: The sites, with their descriptions.
        progress: Receives the notes.
    """
    for name, description in sites.descriptions.items():
        if not description.can_report_auc:
            progress.note(
                f"{name} is too small to report an AUC: it has fewer than {description.smallest_group} test patients "
                "(smallest_group) with glaucoma, or without."
            )


def check_feasibility(sites: SitePool, progress: Progress) -> None:
    """Note the test-only and the small sites, and check that the study is worth training.

    Args:
        sites: The pool of the first trial, with the descriptions of the sites that have joined.
        progress: Receives the notes.

    Raises:
        InfeasibleStudyError: If a trial has too few training sites, or no site that has joined can report an AUC.
    """
    descriptions = sites.descriptions
    if test_only_names := [name for name, description in descriptions.items() if description.test_only]:
        progress.note(f"Test only, for external validation: {', '.join(test_only_names)}.")
    report_small_sites(sites, progress)
    training_names = sites.exclude_test_only_sites().site_names
    if not (site_count := min(len(trial.get_training_sites(training_names)) for trial in sites.trials)):
        raise InfeasibleStudyError(
            "No hospital is left to train, since the others are test-only. Add a hospital that trains. To test an "
            "existing model, use `glaucofed server evaluate`."
        )
    try:
        validate_site_count(sites.context.study, site_count)
    except GlaucofedError as error:
        raise InfeasibleStudyError(str(error)) from error
    if not any(description.can_report_auc for description in descriptions.values()):
        absent_names = ", ".join(name for name in sites.site_names if name not in descriptions)
        raise InfeasibleStudyError(
            "No hospital can report an AUC, so nothing was trained. Test more patients with --protocol kfold or with "
            "a larger test part in `split`, or add patients or a larger hospital."
            + (f" These hospitals have not joined: {absent_names}." if absent_names else "")
        )
