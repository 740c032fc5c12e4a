"""Simulated studies with a test-only site, with an initial model, and with the final model of `kfold`."""

import shutil

import numpy as np
import pandas as pd
import pytest
from safetensors.numpy import load_file
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import roc_auc_score

import glaucofed
from glaucofed import GlaucofedError, Machine
from glaucofed_client.training.trainer import Trainer
from glaucofed_common.models.model_file import read_card, read_weights
from glaucofed_server.reporting.outcome import Outcome
from support.split_sites import get_core_model_path, read_files_by_split, read_sheet, read_split_table, write_sheet
from support.studies import create_test_study

SHORT_TRAINING = {"federation": {"rounds": 1}, "training": {"steps_per_round": 1}, "matrix": False}


@pytest.fixture
def without_reports(monkeypatch, run_template):
    """Rendering the figures takes longer than these studies' training."""
    monkeypatch.setattr(Outcome, "write_outputs", lambda outcome: outcome)


def copy_sites(source_directory, directory, *names):
    for name in names:
        shutil.copytree(source_directory / name, directory / name)
    return directory


def read_predictions(outcome, site_name):
    return pd.read_csv(outcome.directory / "sites" / site_name / "predictions.csv")


def test_test_only_site_tests_all_patients_and_affects_no_model(data_directory, tmp_path, monkeypatch):
    directory = copy_sites(data_directory, tmp_path / "data", "north", "small")
    sheet = read_sheet(directory / "north")
    # The column even puts some patients in two splits, which stops a site that trains.
    write_sheet(directory / "north", sheet.assign(split=np.resize(["train", "validation"], len(sheet))))
    study = create_test_study(**SHORT_TRAINING | {"matrix": True})
    outcome = glaucofed.simulate(directory, tmp_path / "external", study=study, test_only=["north"])
    monkeypatch.setattr(Outcome, "write_outputs", lambda outcome: outcome)
    reference = glaucofed.simulate(directory, tmp_path / "alone", study=study, hospitals=["small"])

    for name in ("core", "centralized"):
        paths = [run.directory / f"models/{name}.safetensors" for run in (outcome, reference)]
        (actual_weights, card), (expected_weights, expected_card) = map(read_weights, paths)
        assert np.array_equal(actual_weights, expected_weights)
        assert (card.provenance.hospitals, card.operating_point) == (("small",), expected_card.operating_point)
    assert not list((outcome.directory / "sites/north").rglob("*.safetensors"))
    aucs = {row.arm: row for row in outcome.results if (row.site, row.metric) == ("north", "auc")}
    assert aucs.keys() == {"centralized", "federated"}
    for arm, rows in read_predictions(outcome, "north").groupby("arm"):
        assert aucs[arm].n == len(rows) == len(sheet)
        assert aucs[arm].value == pytest.approx(roc_auc_score(rows["label"] == "glaucoma", rows["logit"]))
    assert not glaucofed.patients_seen(get_core_model_path(outcome), directory / "north")


@pytest.mark.parametrize("settings", [{"protocol": "kfold", "folds": 2}, {"protocol": "leave-one-out"}])
def test_test_only_site_never_trains_in_any_trial(data_directory, tmp_path, settings):
    study = create_test_study(arms=["federated"], **SHORT_TRAINING, **settings)
    outcome = glaucofed.simulate(data_directory, tmp_path, study=study, test_only="small")
    assert all("small" not in read_card(path).provenance.hospitals for path in tmp_path.rglob("*.safetensors"))
    expected_files = [str(path.relative_to(data_directory / "small")) for path in data_directory.glob("small/*/*.jpg")]
    assert sorted(read_predictions(outcome, "small")["file"]) == sorted(expected_files)
    with pytest.raises(GlaucofedError, match="--test-only differ"):
        glaucofed.simulate(data_directory, tmp_path, study=study)


@pytest.mark.parametrize(
    ("test_only", "settings", "message"),
    [
        (["east"], {}, "Choose from: north, small, south"),
        (["north", "small", "south"], {}, "none is left to train"),
        (["north"], {"arms": ["local"]}, "arms has only local"),
        (["north"], {"protocol": "transfer", "core_hospital": "north"}, "which is test-only"),
    ],
)
def test_invalid_test_only_error_names_cause(data_directory, tmp_path, test_only, settings, message):
    with pytest.raises(GlaucofedError, match=message):
        glaucofed.simulate(data_directory, tmp_path, study=create_test_study(**settings), test_only=test_only)


@pytest.mark.usefixtures("without_reports")
def test_every_arm_starts_from_initial_model(data_directory, finished_run, tmp_path, monkeypatch):
    parent_path, first_round_weights = get_core_model_path(finished_run), []
    train_round = Trainer.train_round

    def record_weights(trainer, state, splits, schedule, round_number, **options):
        if round_number == 1:
            first_round_weights.append(state.weights.copy())
        return train_round(trainer, state, splits, schedule, round_number, **options)

    monkeypatch.setattr(Trainer, "train_round", record_weights)
    # The data directory has moved, the seed differs, and the backbone comes from the model.
    directory = copy_sites(data_directory, tmp_path / "moved", "north")
    settings = {"seed": 5, "split": [2, 1, 1], "finetuning": {"rounds": 1}, **SHORT_TRAINING}
    outcome = glaucofed.simulate(directory, tmp_path / "run", machine=Machine(initial_model=parent_path), **settings)

    parent_weights, parent_card = read_weights(parent_path)
    assert len(first_round_weights) == len(("federated", "local", "centralized"))
    assert all(np.array_equal(weights, parent_weights) for weights in first_round_weights)
    cards = list(map(read_card, outcome.directory.rglob("*.safetensors")))
    assert [card.lineage[:-1] for card in cards] == [parent_card.lineage] * 4
    assert read_files_by_split(outcome, "north") == read_files_by_split(finished_run, "north")
    with pytest.raises(GlaucofedError, match="began from other weights"):
        glaucofed.simulate(directory, tmp_path / "run", **settings)


@pytest.mark.usefixtures("without_reports")
def test_no_patient_of_any_ancestor_is_tested(data_directory, finished_run, tmp_path):
    directory, model_path = copy_sites(data_directory, tmp_path / "data", "north"), get_core_model_path(finished_run)
    first_files = read_files_by_split(finished_run, "north")
    seen_files, trained_files = first_files["train"] | first_files["validation"], first_files["train"]
    for split_seed in (1, 2):
        study = create_test_study(arms=["federated"], split_seed=split_seed, split=[1, 1, 4], **SHORT_TRAINING)
        machine = Machine(initial_model=model_path)
        outcome = glaucofed.simulate(directory, tmp_path / str(split_seed), study=study, machine=machine)
        files, model_path = read_files_by_split(outcome, "north"), get_core_model_path(outcome)
        assert files["test"]
        assert files["test"].isdisjoint(seen_files)
        assert files["validation"].isdisjoint(trained_files)
        assert read_split_table(outcome, "north")["status"].str.contains("earlier model has seen").any()
        seen_files, trained_files = seen_files | files["train"] | files["validation"], trained_files | files["train"]
    assert len(read_card(model_path).lineage) == 3
    assert (
        set(glaucofed.evaluate(model_path, directory / "north").files)
        == set().union(*first_files.values()) - seen_files
    )


def test_invalid_initial_model_error_names_cause(data_directory, finished_run, tmp_path):
    model_path, study = get_core_model_path(finished_run), create_test_study()
    for machine_settings, settings, message in (
        ({"state": tmp_path / "empty"}, {}, "no record of which patients it saw"),
        ({"weights": model_path}, {}, "Remove one of the two"),
        ({}, {"input_size": 64}, "input_size is 64, but that of --initial-model is 32"),
    ):
        machine = Machine(initial_model=model_path, **machine_settings)
        with pytest.raises(GlaucofedError, match=message):
            glaucofed.simulate(data_directory, tmp_path / "run", study=study, machine=machine, **settings)


@pytest.mark.usefixtures("without_reports")
def test_final_model_trains_on_all_patients_and_uses_out_of_fold_scores(data_directory, tmp_path):
    directory = copy_sites(data_directory, tmp_path / "data", "north")
    study = create_test_study(
        protocol="kfold", folds=2, split=[1, 1, 1], arms=["federated"], smallest_group=1, federation={"rounds": 2}
    )
    outcome = glaucofed.simulate(directory, tmp_path / "run", study=study)
    model_path, predictions = get_core_model_path(outcome), read_predictions(outcome, "north")
    assert read_files_by_split(outcome, "north")["train"] == set(predictions["file"])
    assert glaucofed.patients_seen(model_path, directory / "north") == set(predictions["patient"])
    fold_cards = {name: read_card(get_core_model_path(outcome, name)) for name in ("fold-1", "fold-2")}
    card = read_card(model_path)
    assert card.provenance.round == max(fold_card.provenance.round for fold_card in fold_cards.values())
    assert load_file(model_path)["head.weight"].any()

    calibrations = [fold_cards[name].operating_point.calibration for name in predictions["trial"]]
    assert len(set(calibrations)) == 2
    raw_logits = [
        (logit - entry.intercept) / entry.slope for logit, entry in zip(predictions["logit"], calibrations, strict=True)
    ]
    is_positive = (predictions["label"] == "glaucoma").to_numpy()
    positive_count, negative_count = is_positive.sum(), (~is_positive).sum()
    platt_targets = np.where(is_positive, (positive_count + 1) / (positive_count + 2), 1 / (negative_count + 2))
    regression = LogisticRegression(alpha=1e-9, tol=1e-8).fit(
        np.tile(raw_logits, 2)[:, None],
        np.repeat([1, 0], len(is_positive)),
        np.concatenate([platt_targets, 1 - platt_targets]),
    )
    calibration = card.operating_point.calibration
    assert (calibration.slope, calibration.intercept) == pytest.approx(
        (regression.coef_.item(), regression.intercept_.item()), abs=0.02
    )
    assert card.operating_point.threshold == pytest.approx(is_positive.mean())
