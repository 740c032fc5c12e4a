"""ACRIMA: 705 disc crops, 396 with glaucoma. CC BY 4.0.

`_g_` in a name means glaucoma. There are no patient ids, and image width alone predicts the label.
"""

import re

from glaucofed_client.datasets.dataset import Dataset, Download, Variant
from glaucofed_client.labels.layout import LabelValues, Layout

ACRIMA = Dataset(
    name="acrima",
    contents="705 disc crops, 24 MB",
    glaucoma=396,
    normal=309,
    terms="CC BY 4.0",
    citation="ACRIMA. Diaz-Pinto et al. 2019, doi:10.6084/m9.figshare.7613135",
    source="Download the database from https://doi.org/10.6084/m9.figshare.7613135",
    download=Download("https://ndownloader.figshare.com/files/14137700", "md5:75c39a5d731ea17374396589e3273c5f"),
    variants=(
        Variant(
            required_patterns=(r"Im\d+(_g)?_ACRIMA\.\w+",),
            image_pattern=r"Im\d+(_g)?_ACRIMA",
            layout=Layout(
                fallback_label_pattern=re.compile(r"(?i)Im\d+(_g_|_)ACRIMA"),
                labels=LabelValues(glaucoma=("_g_",), normal=("_",)),
                one_photograph_per_patient=True,
            ),
        ),
    ),
)
