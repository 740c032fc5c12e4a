"""The HTML report of one study."""

from collections.abc import Mapping, Sequence

from glaucofed_common.core.enums import Arm
from glaucofed_common.core.templates import render_template
from glaucofed_server.analysis.contrasts import Contrast, find_large_sites
from glaucofed_server.analysis.gains import compute_gains, select_leading_arms
from glaucofed_server.analysis.results import Result, group_by_site
from glaucofed_server.analysis.ungradable import count_ungradable
from glaucofed_server.reporting.conclusions import QUESTIONS
from glaucofed_server.reporting.headline import SCOPE_PHRASES, generate_all_conclusions, generate_gain_notes
from glaucofed_server.reporting.notes import generate_notes
from glaucofed_server.runs.summary import Summary

_METRIC_TITLES = {
    "auc": "AUC",
    "sensitivity": "Sensitivity: the share of glaucoma that is found",
    "specificity": "Specificity: the share of normal eyes that are cleared",
    "accuracy": "Accuracy",
    "precision": "Precision: the share of flagged eyes that have glaucoma",
    "f1": "F1",
    "sensitivity_at_95_specificity": "Sensitivity at 95% specificity",
    "brier": "Brier score: the mean squared error of the probability; lower is better",
    "calibration_error": "Mean probability minus the share with glaucoma; 0 is best",
}
_ARM_DESCRIPTIONS = {
    Arm.LOCAL: "Each hospital trains alone.",
    Arm.CENTRALIZED: "One model, trained on the hospitals' photographs pooled in one place.",
    Arm.FEDERATED: "The core model, trained together with no photograph leaving its hospital.",
    Arm.CORE: "The core model, trained at one hospital only.",
    Arm.FINETUNED: "The core model, adapted by each hospital to its own photographs.",
    Arm.MERGED: "The core model, adapted to each hospital's photographs merged with the core hospital's.",
    Arm.SVM: "A support vector machine on the pixels of the pooled crops.",
    Arm.FOREST: "A random forest on the pixels of the pooled crops.",
}


def render_report(
    summary: Summary, results: Sequence[Result], contrasts: Sequence[Contrast], figures: Mapping[str, str]
) -> str:
    """Return a study's report as a self-contained HTML document.

    Args:
        summary: A finished study.
        results: The study's results.
        contrasts: The study's contrasts. The report lists those of the pairs in `QUESTIONS`, or else all.
        figures: The return value of `render_figures`.
    """
    gains = compute_gains(summary, contrasts)
    headline, *conclusions = generate_all_conclusions(summary, results, contrasts, gains)
    return render_template(
        __package__,
        "templates/report.html",
        summary=summary,
        study=summary.context.study,
        evaluated_model=summary.context.evaluated_model,
        synthetic=summary.context.synthetic,
        arms=summary.tested_arms,
        arm_descriptions=_ARM_DESCRIPTIONS,
        headline=headline,
        conclusions=conclusions,
        gains=gains,
        leading_gains=list(select_leading_arms(summary).items()),
        gain_notes=list(generate_gain_notes(summary)),
        scope_phrases=SCOPE_PHRASES,
        ungradable={site: count_ungradable(description) for site, description in summary.site_descriptions.items()},
        notes=list(generate_notes(summary)),
        contrasts=[contrast for contrast in contrasts if contrast.pair in QUESTIONS] or contrasts,
        test_count=sum(contrast.q_value is not None for contrast in contrasts),
        large_sites=find_large_sites(summary),
        tables={metric: (title, group_by_site(results, metric)) for metric, title in _METRIC_TITLES.items()},
        performances={arm: summary.get_performances(arm) for arm in summary.tested_arms},
        figures=figures,
    )
