"""Drishti-GS1: 101 full-field images of 68 patients, 70 with glaucoma. Free to use, with citation.

Some patients are in both the official Training and Test directories, so those are not used as a split.
`GT` holds masks.
"""

from glaucofed_client.datasets.dataset import Dataset, Variant
from glaucofed_client.labels.layout import Layout, SheetColumns

_IMAGE_PATTERN = r"drishtiGS_\d+\.\w+"
_MASK_DIRECTORIES = ("GT", "Test_GT")
_OFFICIAL_SHEET = SheetColumns(file="Drishti-GS1_diagnosis.xlsx", file_column="Drishti-GS File", label_column="Total")

DRISHTI = Dataset(
    name="drishti",
    contents="101 full-field photographs of 68 patients",
    glaucoma=70,
    normal=31,
    terms="Free to use, with citation",
    citation="Drishti-GS1. Sivaswamy et al. 2014, doi:10.1109/ISBI.2014.6867807",
    source="Get Drishti-GS1 from the authors of https://doi.org/10.1109/ISBI.2014.6867807",
    variants=(
        Variant(
            required_patterns=(_IMAGE_PATTERN, r"Drishti-GS1_diagnosis\.xlsx"),
            image_pattern=_IMAGE_PATTERN,
            forbidden_patterns=(r"labels\.\w+",),
            layout=Layout(ignore=_MASK_DIRECTORIES, sheet=_OFFICIAL_SHEET),
        ),
        Variant(
            required_patterns=(_IMAGE_PATTERN,), image_pattern=_IMAGE_PATTERN, layout=Layout(ignore=_MASK_DIRECTORIES)
        ),
    ),
)
