"""DR HAGIS: 40 full-field images, of which the first ten have glaucoma. No redistribution.

The others have other diseases and are excluded, so there is no normal eye. Images 24 and 32 are duplicates.
"""

import re

from glaucofed_client.datasets.dataset import Dataset, Variant
from glaucofed_client.labels.layout import LabelValues, Layout

DR_HAGIS = Dataset(
    name="dr-hagis",
    contents="40 full-field photographs, 30 of them of other diseases",
    glaucoma=10,
    normal=0,
    terms="No redistribution",
    citation="DR HAGIS. University of Manchester",
    source="Get DR HAGIS from the University of Manchester",
    variants=(
        Variant(
            required_patterns=(r"Fundus_Images/1\.jpg", r"Fundus_Images/40\.jpg"),
            forbidden_patterns=(r"Fundus_Images/(0|41)\.jpg", r"[^/]+\.(csv|tsv|xls[xm]?|ods)"),
            image_pattern=r"(^|/)\d+[._]",
            layout=Layout(
                fallback_label_pattern=re.compile(r"(?i)Fundus_Images/(\d+)\.jpg$"),
                labels=LabelValues(glaucoma=tuple(map(str, range(1, 11))), exclude=tuple(map(str, range(11, 41)))),
                one_photograph_per_patient=True,
            ),
        ),
    ),
)
