"""Hillel Yaffe: 747 full-field images of 288 patients, 548 with glaucoma. ODC-By.

`Labels.csv` gives labels and patients. Some images appear under two patient ids.
"""

from glaucofed_client.datasets.dataset import Dataset, Download, Variant
from glaucofed_client.labels.layout import Layout

_PROJECT_URL = "https://physionet.org/content/hillel-yaffe-glaucoma-dataset"
_VERSION = "1.1.0"

HYGD = Dataset(
    name="hygd",
    contents="747 full-field photographs of 288 patients, 118 MB",
    glaucoma=548,
    normal=199,
    terms="ODC-By",
    citation=f"Hillel Yaffe Glaucoma Dataset, version {_VERSION}. Abramovich et al. 2026, doi:10.13026/m92s-0z95",
    source=f"Download the zip file from {_PROJECT_URL}/{_VERSION}/",
    download=Download(f"{_PROJECT_URL}/get-zip/{_VERSION}/"),
    variants=(
        Variant(
            required_patterns=(r"Labels\.csv", r"Images/0_0\.jpg", r"Images/1_0\.jpg"),
            required_heading=b"Quality Score",
            layout=Layout(subgroups=("Quality Score",)),
        ),
    ),
)
