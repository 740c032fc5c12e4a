"""PAPILA: both eyes of 244 patients; 87 with glaucoma, 333 healthy, and 68 suspects that are excluded.

Each eye has its own workbook, whose rows are patients: `#002` in the one for OD is `RET002OD.jpg`.
"""

import re

from glaucofed_client.datasets.dataset import Dataset, Download, Variant
from glaucofed_client.labels.layout import LabelValues, Layout, SheetColumns

PAPILA = Dataset(
    name="papila",
    contents="488 full-field photographs of 244 patients, 68 of them suspects; 591 MB",
    glaucoma=87,
    normal=333,
    terms="GPL 3.0 or later",
    citation="PAPILA. Kovalyk et al. 2022, doi:10.6084/m9.figshare.14798004",
    source="Download PAPILA.zip from https://doi.org/10.6084/m9.figshare.14798004",
    download=Download(
        "https://ndownloader.figshare.com/files/35013982",
        "sha256:15b053dff496bc8e53eb8a8d0707ef73ba3d56c988eea92b65832c9c82852a7d",
    ),
    variants=(
        Variant(
            required_patterns=(r"patient_data_o[ds]\.xlsx", r"RET\d+O[DS]\.\w+"),
            image_pattern=r"RET\d+O[DS]",
            layout=Layout(
                patient_pattern=re.compile(r"(?i)^RET(\d+)O[DS]\."),
                ignore=("ExpertsSegmentations", "HelpCode"),
                labels=LabelValues(exclude=("2",)),
                sheet=SheetColumns(file="patient_data_o?.xlsx"),
            ),
        ),
    ),
)
