"""Notes on the sites whose images trained a shipped component."""

import re
from collections.abc import Iterator

from glaucofed_common.core.enums import LocalizerMethod
from glaucofed_server.runs.summary import Summary

# Matched against `Description.credit`. Image digests would not match a resized or re-encoded copy of a dataset.
_LOCALIZER_DATASETS = re.compile(r"\b(Drishti|IDRiD|PALM)\b")
_SEGMENTER_DATASETS = re.compile(r"\b(Drishti|PAPILA)\b")
_GRADABILITY_DATASETS = re.compile(r"\b(ACRIMA|DeepDRiD|Drishti|Hillel Yaffe|HRF\. Budai|Kim's Eye Hospital|PAPILA)\b")


def generate_component_notes(summary: Summary) -> Iterator[str]:
    """Yield a note for each shipped component that the study uses and that some site's dataset trained.

    Args:
        summary: A finished study.
    """
    study, card = summary.context.study, summary.context.evaluated_model
    localizer = (card.preprocessing if card else study).localizer
    scoring = card.get_scoring() if card else study.scoring
    is_localizer_learned = localizer in (LocalizerMethod.NETWORK, LocalizerMethod.SALIENCY_CNN)
    if is_localizer_learned and (site_names := _find_sites(summary, _LOCALIZER_DATASETS)):
        yield (
            f"{site_names}: these photographs, test patients included, trained the shipped disc localizer, without "
            "their diagnoses. Discs may be found more exactly there than at a new hospital."
        )
    if scoring.cdr_weight and (site_names := _find_sites(summary, _SEGMENTER_DATASETS)):
        yield (
            f"{site_names}: these photographs, test patients included, trained the shipped disc and cup segmenter with "
            "experts' outlines. Its cup-to-disc ratio is part of the score, so the results there, and the means that "
            "include them, may be optimistic. scoring.cdr_weight = 0 leaves the ratio out."
        )
    # Summaries before version 3 come from releases that did not assess gradability.
    if summary.format_version >= 3 and (site_names := _find_sites(summary, _GRADABILITY_DATASETS)):
        yield (
            f"{site_names}: some of these photographs helped to set the shipped thresholds of gradability, so a new "
            "camera may have more of its photographs rejected."
        )


def _find_sites(summary: Summary, datasets: re.Pattern[str]) -> str:
    return ", ".join(site for site, entry in summary.site_descriptions.items() if datasets.search(entry.credit))
