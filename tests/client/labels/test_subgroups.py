"""Parsing of a label sheet's additional columns."""

from pathlib import PurePosixPath

from glaucofed_client.labels.entries import Entry
from glaucofed_client.labels.layout import Layout
from glaucofed_client.labels.subgroups import SampleMetadata


def test_full_width_digits_are_numeric():
    entries = [Entry(PurePosixPath("a.jpg"), details={"age": age}) for age in ("\uff16\uff15", "70", "71")]
    assert list(SampleMetadata.from_entries(entries, Layout(subgroups=("age",))).numbers["age"]) == [65, 70, 71]
