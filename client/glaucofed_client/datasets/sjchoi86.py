"""sjchoi86-HRF: full-field images; 101 with glaucoma, 300 normal. No licence is stated.

Two directories of other diseases are excluded. There are no patient ids.
"""

from glaucofed_client.datasets.dataset import Dataset, Variant
from glaucofed_client.labels.layout import LabelValues, Layout

SJCHOI86 = Dataset(
    name="sjchoi86-hrf",
    contents="401 full-field photographs, and more of other diseases",
    glaucoma=101,
    normal=300,
    terms="No licence stated",
    citation="sjchoi86-HRF. github.com/yiweichen04/retina_dataset",
    source="Download the repository https://github.com/yiweichen04/retina_dataset",
    variants=(
        Variant(
            required_patterns=(r"dataset/1_normal/[^/]+", r"dataset/2_glaucoma/[^/]+"),
            layout=Layout(
                labels=LabelValues(
                    glaucoma=("2_glaucoma",), normal=("1_normal",), exclude=("2_cataract", "3_retina_disease")
                ),
                one_photograph_per_patient=True,
            ),
        ),
    ),
)
