"""The images that each site rejected as ungradable, which no test result includes."""

from dataclasses import dataclass

from glaucofed_common.core.enums import UNGRADABLE, UNGRADABLE_CLASS_WITHHELD
from glaucofed_common.wire.replies import Description

UNGRADABLE_REASON_PREFIXES = (UNGRADABLE, "no disc found", "not a fundus photograph")
_GRADABLE_REASON_PREFIXES = ("kept out of testing", "reserved for", "linked to a patient")


@dataclass(frozen=True)
class UngradableCounts:
    """The rejected images of one site, in all splits.

    Attributes:
        glaucoma: The number of rejected images with that label, and the number of rejected and gradable ones together.
        normal: The same for that label.
        withheld_count: The number of rejected images whose labels the site withheld.
    """

    glaucoma: tuple[int, int]
    normal: tuple[int, int]
    withheld_count: int

    @property
    def rejected_count(self) -> int:
        return self.glaucoma[0] + self.normal[0] + self.withheld_count


def count_ungradable(description: Description) -> UngradableCounts:
    """Sum a site's exclusions over all causes of an ungradable image.

    Args:
        description: The site's description in any trial.
    """
    excluded = description.excluded
    unused = (counts for reason, counts in excluded.items() if reason.startswith(_GRADABLE_REASON_PREFIXES))
    gradable = [description.included_counts, *unused]
    rejected = [counts for reason, counts in excluded.items() if reason.startswith(UNGRADABLE_REASON_PREFIXES)]
    positive_count = sum(counts.glaucoma for counts in rejected)
    negative_count = sum(counts.normal for counts in rejected)
    return UngradableCounts(
        glaucoma=(positive_count, positive_count + sum(counts.glaucoma for counts in gradable)),
        normal=(negative_count, negative_count + sum(counts.normal for counts in gradable)),
        withheld_count=excluded[UNGRADABLE_CLASS_WITHHELD].total if UNGRADABLE_CLASS_WITHHELD in excluded else 0,
    )
