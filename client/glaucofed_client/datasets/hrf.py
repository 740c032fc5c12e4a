"""HRF: 45 full-field images; 15 with glaucoma, 15 healthy. CC BY 4.0.

The 15 with diabetic retinopathy have no glaucoma label and are excluded. The numbers are not patient ids.
"""

import re

from glaucofed_client.datasets.dataset import Dataset, Download, Variant
from glaucofed_client.labels.layout import LabelValues, Layout

HRF = Dataset(
    name="hrf",
    contents="45 full-field photographs, 15 of them of diabetic retinopathy",
    glaucoma=15,
    normal=15,
    terms="CC BY 4.0",
    citation="HRF. Budai et al. 2013, Int J Biomed Imaging 154860",
    source="Download the High-Resolution Fundus database from the University of Erlangen-Nuremberg",
    download=Download("https://www5.cs.fau.de/fileadmin/research/datasets/fundus-images/all.zip"),
    variants=(
        Variant(
            required_patterns=(r"\d\d_g\.jpg", r"\d\d_h\.jpg"),
            image_pattern=r"(?<!\d)\d\d_(g|h|dr)[._]",
            layout=Layout(
                fallback_label_pattern=re.compile(r"(?i)^\d\d_(g|h|dr)\.(?:jpe?g|png)$"),
                labels=LabelValues(glaucoma=("g",), normal=("h",), exclude=("dr",)),
                ignore=("mask", "manual1"),
                one_photograph_per_patient=True,
            ),
        ),
    ),
)
