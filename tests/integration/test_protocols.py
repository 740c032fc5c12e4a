"""Simulated studies with each protocol, with the classical arms, and as sweeps."""

import shutil

import numpy as np
import pandas as pd
import pytest
from scipy.stats import false_discovery_control
from sklearn.metrics import roc_auc_score

import glaucofed
from glaucofed import GlaucofedError
from glaucofed_client.federation import handlers
from glaucofed_common.models.model_file import read_card
from glaucofed_common.wire import requests
from support.cli import run_command
from support.handlers import patch_handler
from support.studies import create_test_study

SITE_NAMES = ("north", "small", "south")
SHORT_TRAINING = {"federation": {"rounds": 2}, "training": {"steps_per_round": 2}}


def get_auc_result(outcome, arm, site_name):
    return next(row for row in outcome.results if (row.arm, row.site, row.metric) == (arm, site_name, "auc"))


def read_splits(outcome, site_name, trial_name=""):
    return pd.read_csv(outcome.directory / "sites" / site_name / trial_name / "splits.csv").query("status == 'ok'")


def read_predictions(outcome, site_name):
    return pd.read_csv(outcome.directory / "sites" / site_name / "predictions.csv")


def read_model_files(directory):
    return {path.relative_to(directory): path.read_bytes() for path in directory.rglob("*.safetensors")}


def test_kfold_tests_each_patient_once_and_resumes(data_directory, tmp_path, monkeypatch):
    study = create_test_study(protocol="kfold", folds=3, arms=["federated", "finetuned"], **SHORT_TRAINING)
    outcome = glaucofed.simulate(data_directory, tmp_path / "uninterrupted", study=study)
    predictions = read_predictions(outcome, "north").query("arm == 'federated'")
    assert sorted(predictions["file"]) == sorted(read_splits(outcome, "north", "fold-1")["file"])
    for fold_name, fold_predictions in predictions.groupby("trial"):
        splits = read_splits(outcome, "north", fold_name)
        assert (splits.groupby("patient")["split"].nunique() == 1).all()
        assert set(splits.query("split == 'test'")["file"]) == set(fold_predictions["file"])
        model_path = outcome.directory / "models" / fold_name / "core.safetensors"
        expected_ids = set(predictions["patient"]) - set(fold_predictions["patient"])
        assert glaucofed.patients_seen(model_path, data_directory / "north") == expected_ids
    expected_auc = roc_auc_score(predictions["label"] == "glaucoma", predictions["logit"])
    assert get_auc_result(outcome, "federated", "north").value == pytest.approx(expected_auc)

    def interrupt_second_fold(site, request):
        if (site.name, request.context.trial.fold) == ("south", 2):
            raise KeyboardInterrupt
        return handlers.finetune_model(site, request)

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch_handler(patch, requests.Finetune, interrupt_second_fold)
        glaucofed.simulate(data_directory, tmp_path / "resumed", study=study)
    with pytest.raises(GlaucofedError, match="not finished"):
        glaucofed.report(tmp_path / "resumed")
    assert glaucofed.simulate(data_directory, tmp_path / "resumed", study=study).results == outcome.results
    assert read_model_files(tmp_path / "resumed") == read_model_files(outcome.directory)


def test_held_out_site_does_not_affect_models(data_directory, tmp_path):
    study = create_test_study(protocol="leave-one-out", **SHORT_TRAINING)
    outcome = glaucofed.simulate(data_directory, tmp_path / "original", study=study)
    assert {result.arm for result in outcome.results} == {"centralized", "federated"}
    assert get_auc_result(outcome, "federated", "north").n == len(read_splits(outcome, "north", "without-south"))

    modified_data_directory = tmp_path / "data"
    for site_name in ("north", "south"):
        shutil.copytree(data_directory / site_name, modified_data_directory / site_name)
    shutil.copytree(data_directory / "small/normal", modified_data_directory / "small/glaucoma")
    glaucofed.simulate(modified_data_directory, tmp_path / "modified", study=study)
    for model_name in ("core", "centralized"):
        paths = [tmp_path / run / f"models/without-small/{model_name}.safetensors" for run in ("original", "modified")]
        expected, actual = (glaucofed.predict(path, data_directory / "small") for path in paths)
        assert actual == expected
        assert read_card(paths[0]).provenance.hospitals == ("north", "south")


def test_transfer_trains_core_at_single_site(data_directory, tmp_path):
    study = create_test_study(protocol="transfer", core_hospital="south", **SHORT_TRAINING)
    outcome = glaucofed.simulate(data_directory, tmp_path, study=study)
    assert {result.arm for result in outcome.results} == {"local", "centralized", "core", "finetuned", "merged"}
    assert read_card(tmp_path / "models/core.safetensors").provenance.hospitals == ("south",)
    trainings = outcome.summary.records[0].trainings
    finetuned_steps, merged_steps = (
        {name: trainings[arm][name].rounds[-1].steps for name in SITE_NAMES} for arm in ("finetuned", "merged")
    )
    assert merged_steps["small"] == finetuned_steps["small"] + finetuned_steps["south"]
    assert merged_steps["south"] == finetuned_steps["south"]
    assert trainings["merged"]["small"].operating_point.source == "core"


def test_matrix_scores_each_model_at_each_site(data_directory, finished_run):
    matrix = pd.read_csv(finished_run.directory / "matrix.csv").set_index(["arm", "trained_at", "tested_at"])["value"]
    assert len(matrix) == 2 * 3 * 3
    for name in SITE_NAMES:
        assert matrix["local", name, name] == pytest.approx(get_auc_result(finished_run, "local", name).value)
    test_rows = read_splits(finished_run, "south").query("split == 'test'")
    image_paths = [data_directory / "south" / name for name in test_rows["file"]]
    predictions = glaucofed.predict(finished_run.directory / "sites/small/local.safetensors", image_paths)
    expected = roc_auc_score(test_rows["label"] == "glaucoma", [row.probability for row in predictions])
    assert matrix["local", "small", "south"] == pytest.approx(expected)


def test_comparisons_are_paired_and_jointly_corrected(finished_run):
    comparisons = pd.read_csv(finished_run.directory / "comparisons.csv")
    for row in comparisons.query("site != '(mean of large)'").itertuples():
        auc, baseline_auc = (get_auc_result(finished_run, arm, row.site).value for arm in (row.arm, row.against))
        assert row.value == pytest.approx(auc - baseline_auc, abs=1e-6)
    rows_with_p_value = comparisons.dropna(subset="p")
    assert rows_with_p_value["q"].tolist() == pytest.approx(false_discovery_control(rows_with_p_value["p"]), rel=1e-5)


def test_disclosure_control_withholds_small_site_and_bounds_auc_error(data_directory, finished_run, tmp_path):
    study = create_test_study(exact_report=False, arms=["federated"])
    outcome = glaucofed.simulate(data_directory, tmp_path, study=study)
    assert get_auc_result(outcome, "federated", "small").value is None
    assert get_auc_result(outcome, "federated", "north") == get_auc_result(finished_run, "federated", "north")
    predictions = pd.concat(read_predictions(outcome, name) for name in ("north", "south"))
    error_bound = next(result.value for result in outcome.results if result.metric == "auc_error_bound")
    exact_auc = roc_auc_score(predictions["label"] == "glaucoma", predictions["logit"])
    assert abs(get_auc_result(outcome, "federated", "(pooled)").value - exact_auc) <= error_bound
    assert "fewer than 10 patients are withheld" in (tmp_path / "report.html").read_text()


def test_classical_arms_with_subgroups_and_readers(data_directory, tmp_path):
    site_directory = shutil.copytree(data_directory / "north", tmp_path / "data/north")
    sheet, rng = pd.read_csv(site_directory / "labels.csv"), np.random.default_rng(0)
    is_positive, row_count = sheet["label"] == "glaucoma", len(sheet)
    sheet["Reader Smith"] = np.where(is_positive ^ (rng.random(row_count) < 0.2), "yes", "no")
    is_ungraded = rng.random(row_count) < 0.2
    sheet["grader 2"] = np.where(is_ungraded, "", (2 * is_positive + rng.integers(1, 4, row_count)).astype(str))
    sheet["Age"], sheet["Surname"] = rng.integers(40, 90, row_count), "private"
    sheet.to_csv(site_directory / "labels.csv", index=False)
    study = create_test_study(arms=["svm", "forest"], forest_trees=50)
    outcome = glaucofed.simulate(site_directory.parent, tmp_path / "run", study=study, subgroups=["age"])
    assert min(get_auc_result(outcome, arm, "north").value for arm in ("svm", "forest")) > 0.75

    predictions = read_predictions(outcome, "north").query("arm == 'svm'")
    predictions = predictions.assign(
        image=predictions["file"].str.removeprefix("images/"), is_positive=predictions["label"] == "glaucoma"
    ).merge(sheet, on="image")
    readers = pd.read_csv(outcome.directory / "readers.csv").set_index(["reader", "arm", "metric"])["value"]
    expected_sensitivity = (predictions.query("is_positive")["Reader Smith"] == "yes").mean()
    assert readers[1, "reader", "sensitivity"] == pytest.approx(expected_sensitivity)
    graded_rows = predictions[predictions["grader 2"] != ""]
    reader_auc = roc_auc_score(graded_rows["is_positive"], graded_rows["grader 2"].astype(int))
    model_auc = roc_auc_score(graded_rows["is_positive"], graded_rows["logit"])
    assert readers[2, "svm", "auc_minus_reader"] == pytest.approx(model_auc - reader_auc, abs=1e-6)
    subgroups = pd.read_csv(outcome.directory / "subgroups.csv").query("arm == 'svm' and metric == 'accuracy'")
    assert (set(subgroups["column"]), len(subgroups), subgroups["n"].sum()) == ({"Age"}, 2, len(predictions))
    shared_outputs = "".join(path.read_text() for path in outcome.directory.glob("*.*"))
    assert "Smith" not in shared_outputs
    assert "private" not in shared_outputs
    with pytest.raises(GlaucofedError, match="No hospital has the column 'sex'"):
        glaucofed.simulate(site_directory.parent, tmp_path / "run", study=study, subgroups=["sex"])


def test_sweep_expands_lists_and_can_be_extended(small_site, tmp_path):
    data_directory, study_path, sweep_directory = small_site.parent, tmp_path / "study.toml", tmp_path / "sweep"
    study = create_test_study(arms=["federated"], training={"steps_per_round": 2})
    study_path.write_text(study.to_toml().replace("rounds = 4", "rounds = [1, 2]"))
    assert len(glaucofed.simulate(data_directory, sweep_directory, study=study_path, seed=[0]).outcomes) == 2
    process = run_command("simulate", data_directory, "--out", sweep_directory, "--study", study_path, "--seed", "0,1")
    assert process.returncode == 0, process.stderr
    expected_names = {f"seed={seed},federation.rounds={rounds}" for seed in (0, 1) for rounds in (1, 2)}
    assert set(pd.read_csv(sweep_directory / "results.csv")["run"]) == expected_names
    assert "rounds = 2" in (sweep_directory / "seed=1,federation.rounds=2/study.toml").read_text()
    report_html = (sweep_directory / "report.html").read_text()
    assert "2 seeds" in report_html
    assert glaucofed.report(sweep_directory).read_text() == report_html
    for seeds in ([0, 2], 0):
        with pytest.raises(GlaucofedError, match="different sweep"):
            glaucofed.simulate(data_directory, sweep_directory, study=study_path, seed=seeds)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"protocol": "leave-one-out", "arms": ["local"]}, "has no arm local"),
        ({"protocol": "transfer", "core_hospital": "east"}, "Choose from: north"),
        ({"protocol": "kfold", "folds": 100}, "for 100 folds"),
        ({"seed": []}, "between 1 and"),
    ],
)
def test_invalid_protocol_error_names_cause(data_directory, tmp_path, settings, message):
    with pytest.raises(GlaucofedError, match=message):
        glaucofed.simulate(data_directory, tmp_path, study=create_test_study(), **settings)
