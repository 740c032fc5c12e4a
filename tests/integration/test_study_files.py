"""The study files in `simulations/`, which reproduce the methods of the source papers."""

from pathlib import Path

import pytest

import glaucofed
from glaucofed_common.core.schema import read_toml
from glaucofed_common.settings.sweeps import expand_sweep
from support.studies import create_test_study

STUDY_PATHS = sorted((Path(__file__).parents[2] / "simulations").glob("*.toml"))


def test_study_files_exist():
    assert STUDY_PATHS


@pytest.mark.parametrize("path", STUDY_PATHS, ids=lambda path: path.stem)
def test_study_file_settings_train(data_directory, tmp_path, path):
    full_study = next(iter(expand_sweep(read_toml(path)).values()))
    study = create_test_study(
        arms=["centralized"],
        localizer=full_study.localizer,
        augmentation=full_study.augmentation.model_dump(),
        training=full_study.training.model_dump(include={"optimizer", "decay", "dropout", "weight_decay"}),
    )
    outcome = glaucofed.simulate(data_directory, tmp_path / "run", study=study)
    assert outcome.summary.compute_validation_auc("centralized") > 0.6
    predictions_path = outcome.directory / "sites/small/predictions.csv"
    file, _, _, _, probability, *_ = predictions_path.read_text().splitlines()[1].split(",")
    model_path = outcome.directory / "models/centralized.safetensors"
    (prediction,) = glaucofed.predict(model_path, data_directory / "small" / file)
    assert prediction.probability == pytest.approx(float(probability), abs=1e-4)
