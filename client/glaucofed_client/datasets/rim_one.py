"""RIM-ONE: disc crops from three Spanish hospitals, without patient ids.

Release 2 labels suspects as glaucoma. RIM-ONE DL overlaps releases 1 to 3, and holds each of its crops twice, in
two partitions, of which one is read.
"""

from glaucofed_client.datasets.dataset import Dataset, Variant
from glaucofed_client.labels.layout import LabelValues, Layout

RIM_ONE_R2 = Dataset(
    name="rim-one-r2",
    contents="455 disc crops; glaucoma includes suspects",
    glaucoma=200,
    normal=255,
    terms="As the University of La Laguna sets them",
    citation="RIM-ONE r2. University of La Laguna",
    source="Get release 2 from the University of La Laguna",
    variants=(
        Variant(
            required_patterns=(r"Glaucoma and glaucoma suspicious/[^/]+",),
            layout=Layout(
                labels=LabelValues(glaucoma=("Glaucoma and glaucoma suspicious",)),
                one_photograph_per_patient=True,
            ),
        ),
    ),
)

RIM_ONE_DL = Dataset(
    name="rim-one-dl",
    contents="485 disc crops, which overlap rim-one-r2",
    glaucoma=172,
    normal=313,
    terms="Research and education only. No copying, redistribution or unauthorised commercial use. Its authors ask "
    "that published results use its own partitions and no other training data",
    citation="RIM-ONE DL. Fumero Batista et al. 2020, doi:10.5566/ias.2346",
    source="Download the images through https://github.com/miag-ull/rim-one-dl",
    variants=(
        Variant(
            required_patterns=(r"partitioned_randomly/\w+_set/.+",),
            layout=Layout(ignore=("partitioned_by_hospital",), one_photograph_per_patient=True),
        ),
        Variant(
            required_patterns=(r"partitioned_by_hospital/\w+_set/.+",), layout=Layout(one_photograph_per_patient=True)
        ),
    ),
)
