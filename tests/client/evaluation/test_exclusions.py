from pathlib import PurePosixPath

import pytest

from glaucofed_client.data.samples import Sample
from glaucofed_client.data.splits import Split
from glaucofed_client.evaluation.exclusions import count_exclusions
from glaucofed_client.imaging.errors import ImageRejection
from glaucofed_client.labels.entries import Entry
from glaucofed_common.core.enums import Label
from glaucofed_common.statistics.disclosure import DisclosureControl
from glaucofed_common.wire.replies import Counts

BLURRED, HAZY, CORRUPT = ImageRejection.BLURRED, ImageRejection.HAZY, ImageRejection.CORRUPT


def create_entries(label, image_count, problem=None, patient=None):
    return [Entry(PurePosixPath(f"{label}-{problem}-{index}"), label, patient, problem) for index in range(image_count)]


@pytest.mark.parametrize(
    ("min_group_size", "expected"),
    [
        (1, {BLURRED: Counts(normal=3), HAZY: Counts(glaucoma=4)}),
        (3, {BLURRED: Counts(normal=3), "ungradable": Counts(glaucoma=4)}),
        (6, {"ungradable": Counts(glaucoma=4, normal=3)}),
        (7, {"ungradable, class withheld": Counts(unlabelled=7)}),
    ],
)
def test_causes_and_classes_need_enough_patients(min_group_size, expected):
    samples = [Sample(entry, None) for label in Label for entry in create_entries(label, 5)]
    exclusions = [
        *create_entries(Label.NORMAL, 3, BLURRED),
        *create_entries(Label.GLAUCOMA, 4, HAZY, patient="7"),
        *create_entries(Label.NORMAL, 1, CORRUPT),
    ]
    split = Split("north", None, samples, (), (), exclusions)
    assert count_exclusions(split, DisclosureControl(min_group_size)) == expected | {CORRUPT: Counts(normal=1)}
