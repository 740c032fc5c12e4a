"""Kim's Eye Hospital: 1,544 disc crops, 756 with early or advanced glaucoma. CC0.

There are no patient ids, four images appear with both labels, and colour alone predicts the label.
"""

from glaucofed_client.datasets.dataset import Dataset, Download, Variant
from glaucofed_client.labels.layout import LabelValues, Layout

KIM = Dataset(
    name="kim",
    contents="1,544 disc crops",
    glaucoma=756,
    normal=788,
    terms="CC0",
    citation="Kim's Eye Hospital. Ahn et al. 2018, doi:10.7910/DVN/1YRRAC",
    source="Download processed_data.zip from https://doi.org/10.7910/DVN/1YRRAC",
    download=Download(
        "https://dataverse.harvard.edu/api/access/datafile/:persistentId?persistentId=doi:10.7910/DVN/1YRRAC/OGRSQO",
        "md5:305f29a31a7db2c9bd5536b9c077a09e",
    ),
    variants=(
        Variant(
            required_patterns=(r"early_glaucoma/[^/]+", r"advanced_glaucoma/[^/]+", r"normal_control/[^/]+"),
            layout=Layout(
                labels=LabelValues(glaucoma=("early_glaucoma", "advanced_glaucoma"), normal=("normal_control",)),
                subgroups=("folder",),
                one_photograph_per_patient=True,
            ),
        ),
    ),
)
