"""DRIONS-DB: images whose disc two experts outlined. Research use.

It has no normal eyes, so it cannot be a site. `train-localizer` reads its directory.
"""

from glaucofed_client.datasets.dataset import Dataset

DRIONS = Dataset(
    name="drions-db",
    contents="110 outlined discs, for train-localizer only",
    glaucoma=0,
    normal=0,
    terms="Research use",
    citation="DRIONS-DB. UNED",
    source="Get DRIONS-DB from UNED, Spain's distance-learning university",
    variants=(),
)
