"""ORIGA: 650 full-field images, 168 with glaucoma. On request only.

`OrigaList.csv` or `glaucoma.csv` gives the labels. There are no patient ids.
"""

from glaucofed_client.datasets.dataset import Dataset, Variant
from glaucofed_client.labels.layout import Layout, SheetColumns


def _create_variant(sheet: str, *required_patterns: str) -> Variant:
    derived_directories = ("Images_Cropped", "Images_Square", "Masks", "Masks_Cropped", "Masks_Square")
    layout = Layout(sheet=SheetColumns(file=sheet), ignore=derived_directories, one_photograph_per_patient=True)
    return Variant(
        required_patterns=(sheet.replace(".", r"\."), *required_patterns),
        forbidden_patterns=(r"651\.jpg",),
        image_pattern=r"(^|/)\d+[._]",
        layout=layout,
    )


ORIGA = Dataset(
    name="origa",
    contents="650 full-field photographs",
    glaucoma=168,
    normal=482,
    terms="On request only",
    citation="ORIGA. Singapore Eye Research Institute",
    source="Ask the Singapore Eye Research Institute for ORIGA",
    variants=(_create_variant("OrigaList.csv"), _create_variant("glaucoma.csv", r"0*1\.jpg", r"650\.jpg")),
)
