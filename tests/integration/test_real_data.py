"""Tests on the public datasets, in the `hospitals` and `discs` subdirectories of GLAUCOFED_TEST_DATA."""

import math

import pandas as pd
import pytest
from PIL import Image

import glaucofed
from glaucofed_client.discs.annotations import read_annotations
from support.machines import use_machine_directories


@pytest.fixture(scope="module")
def short_study(real_data_directory, tmp_path_factory):
    directory = tmp_path_factory.mktemp("real")
    settings = {"input_size": 96, "arms": ["federated"], "matrix": False, "training": {"steps_per_round": 6}}
    with use_machine_directories(directory):
        return glaucofed.simulate(
            real_data_directory / "hospitals", directory / "run", federation={"rounds": 4}, **settings
        )


def read_splits(outcome, site):
    return pd.read_csv(outcome.directory / "sites" / site / "splits.csv")


def test_short_study_learns(short_study):
    validation = short_study.summary.records[0].core.validation
    assert sum(validation[site].auc for site in ("acrima", "kim", "hygd")) / 3 > 0.8
    assert all(result.value is not None for result in short_study.results if result.metric == "auc")


@pytest.mark.parametrize(
    ("site", "glaucoma", "normal", "unlabelled", "by_patient"),
    [
        ("acrima", 396, 309, 0, False),
        ("kim", 756, 788, 0, False),
        ("hygd", 548, 199, 0, True),
        ("drishti", 70, 31, 202, True),
        ("hrf", 15, 15, 15, False),
        ("papila", 87, 333, 2020, True),
    ],
)
def test_every_file_is_accounted_for(short_study, site, glaucoma, normal, unlabelled, by_patient):
    table = read_splits(short_study, site)
    labels = table["label"].fillna("other").tolist()
    assert [labels.count(label) for label in ("glaucoma", "normal", "other")] == [glaucoma, normal, unlabelled]
    statuses = table.loc[table["label"].notna(), "status"]
    assert (statuses == "no disc found").mean() < 0.01
    assert statuses.str.startswith(("no disc found", "ungradable")).sum() <= math.ceil(0.03 * len(statuses))
    assert short_study.summary.site_descriptions[site].by_patient == by_patient
    assert (table.groupby("patient")["split"].nunique() <= 1).all()


def test_known_duplicates_are_grouped_or_excluded(short_study):
    conflicting = read_splits(short_study, "kim").query("status == 'duplicate with the opposite label'")["file"]
    assert set(conflicting) == {
        *(f"early_glaucoma/{number}.jpg" for number in (193, 194, 271, 272)),
        *(f"normal_control/{number}.jpg" for number in (706, 707, 781, 782)),
    }
    hygd = read_splits(short_study, "hygd")
    for patients in ([65, 81, 110, 180], [187, 197], [239, 257]):
        assert hygd[hygd["patient"].isin(patients)]["group"].nunique() == 1


def test_precropped_image_gets_full_field_framing(real_data_directory, tmp_path):
    for annotation in [row for row in read_annotations(real_data_directory / "discs") if row.source == "drishti"][:10]:
        half_side = round(0.9 * annotation.diameter)
        left, top = round(annotation.x) - half_side, round(annotation.y) - half_side
        Image.open(annotation.path).crop((left, top, left + 2 * half_side, top + 2 * half_side)).save(
            tmp_path / "crop.png"
        )
        full, crop = glaucofed.locate([annotation.path, tmp_path / "crop.png"])
        assert (crop.x + left, crop.y + top, crop.diameter) == pytest.approx(
            (full.x, full.y, full.diameter), abs=0.08 * full.diameter
        )
