"""The rule that turns the results of a patient's images into one recommendation."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from enum import StrEnum

from glaucofed_client.imaging.errors import ImageRejection
from glaucofed_client.labels.entries import Entry
from glaucofed_client.labels.terms import LEFT, RIGHT
from glaucofed_common.core.enums import Label


class Recommendation(StrEnum):
    """What a clinic should do next, in order of urgency."""

    REFER = "refer"
    RETAKE = "retake"
    NO_REFERRAL = "no referral"

    @classmethod
    def from_decision(cls, decision: Label) -> "Recommendation":
        """Return the recommendation for a single image that has a score.

        Args:
            decision: The model's decision.
        """
        return cls.REFER if decision == Label.GLAUCOMA else cls.NO_REFERRAL


@dataclass(frozen=True)
class ImageResult:
    """The result of one file. Without a `probability`, `entry.problem` is the reason."""

    entry: Entry
    patient: str
    probability: float | None = None
    decision: Label | None = None
    vertical_cdr: float | None = None

    @property
    def is_failed_image(self) -> bool:
        """Whether the file has no score although it should be a fundus image, unlike a scan or a report."""
        return self.decision is None and self.entry.problem != ImageRejection.OTHER_DICOM


def group_by_patient(results: Iterable[ImageResult]) -> dict[str, list[ImageResult]]:
    """Return the results by `ImageResult.patient`.

    Args:
        results: The results of one data directory.
    """
    results_by_patient = defaultdict(list)
    for result in results:
        results_by_patient[result.patient].append(result)
    return results_by_patient


def find_failed_eyes(results: Sequence[ImageResult]) -> set[str]:
    """Return the eyes that were photographed and have no score.

    A failed image of an unknown eye can be the only image of an eye, unless both eyes have a score. The result then
    contains an empty string.

    Args:
        results: The results of one patient.
    """
    scored_eyes = {result.entry.eye for result in results if result.decision} - {""}
    if scored_eyes == {LEFT, RIGHT}:
        return set()
    return {result.entry.eye for result in results if result.is_failed_image} - scored_eyes


def recommend_action(results: Sequence[ImageResult]) -> Recommendation:
    """Refer a patient if any image is classified as glaucoma. Otherwise, an eye without a score needs a retake.

    Args:
        results: The results of one patient.
    """
    decisions = {result.decision for result in results}
    if Label.GLAUCOMA in decisions:
        return Recommendation.REFER
    is_complete = Label.NORMAL in decisions and not find_failed_eyes(results)
    return Recommendation.NO_REFERRAL if is_complete else Recommendation.RETAKE
