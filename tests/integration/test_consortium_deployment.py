"""One deployed federation with a test-only site: studies, an evaluation, an initial model and several trials."""

import shutil
from contextlib import closing

import numpy as np
import pandas as pd
import pytest
from sklearn.metrics import roc_auc_score

from glaucofed_common.models.model_file import read_card, read_weights
from glaucofed_server.reporting.outcome import Outcome
from glaucofed_server.runs.run_directory import RunDirectory
from support.processes import Deployment, ForkedProcess
from support.studies import create_test_study

TRAINING_SITES = ("north", "small", "south")
# Each site would render the report of every run.
NO_DELIVERY_PATCH = "import glaucofed_server.runtime.deployed_run as run\nrun.deliver_results = lambda *_: None"
NO_REPORT_PATCH = f"{NO_DELIVERY_PATCH}\nrun.Outcome.write_outputs = lambda outcome: outcome"


def create_study(*, is_secure=True, **settings):
    federation = {"rounds": 1, "secure_aggregation": is_secure}
    return create_test_study(
        arms=["federated"], federation=federation, training={"steps_per_round": 1}, exact_report=False, **settings
    )


@pytest.fixture(scope="module")
def deployment(shared_data_directory, run_template, tmp_path_factory):
    directory = tmp_path_factory.mktemp("consortium")
    with closing(Deployment(directory, process_type=ForkedProcess)) as deployment:
        external_site = shutil.copytree(shared_data_directory / "south", directory / "external")
        for path in (*(shared_data_directory / name for name in TRAINING_SITES), external_site):
            deployment.enroll_site(path, run_template / "cache")
        deployment.edit_policy("external", test_only=True)
        deployment.start_server()
        deployment.start_clients(*deployment.data_directories)
        for client in deployment.clients.values():
            client.wait_for_output("Connected")
        yield deployment


@pytest.fixture(scope="module")
def first_output(deployment):
    """The output of the study `first`, whose directory an infeasible study used before."""
    process = deployment.start_study("first", study=create_study(smallest_group=50))
    assert "No hospital can report an AUC" in process.wait_for_exit(1)
    assert [path.name for path in (deployment.directory / "first").iterdir() if path.name != ".lock"] == []
    return deployment.start_study("first", study=create_study(), patch=NO_REPORT_PATCH).wait_for_exit()


@pytest.fixture
def first_model_path(deployment, first_output):
    return deployment.directory / "first/models/core.safetensors"


def read_site_table(deployment, run_name, site_name, file_name):
    run_id = RunDirectory(deployment.directory / run_name).load_manifest().run
    return pd.read_csv(deployment.get_state_directory(site_name) / "runs" / run_id / file_name)


def read_tested_files(deployment, run_name, site_name):
    return set(read_site_table(deployment, run_name, site_name, "predictions.csv")["file"])


def read_aucs(run_directory):
    return {row.site: row for row in Outcome.from_directory(run_directory).results if row.metric == "auc"}


def test_test_only_site_only_tests(deployment, first_output, first_model_path):
    assert "small is too small to report an AUC" in first_output
    assert "north is too small" not in first_output
    assert read_card(first_model_path).provenance.hospitals == TRAINING_SITES
    predictions = read_site_table(deployment, "first", "external", "predictions.csv")
    auc = read_aucs(deployment.directory / "first")["external"]
    assert auc.n == len(list(deployment.data_directories["external"].rglob("*.jpg")))
    assert auc.value == pytest.approx(roc_auc_score(predictions["label"] == "glaucoma", predictions["logit"]))
    audit_log = pd.read_json(deployment.get_state_directory("external") / "audit.log", lines=True)
    assert not audit_log["kind"].str.contains("train|validate|out_of_fold").any()


def test_evaluation_omits_seen_patients_and_site_without_record(deployment, first_model_path, tmp_path):
    (record_directory,) = deployment.get_state_directory("small").glob("hospitals/*/seen")
    run_directory = deployment.directory / "evaluation"
    record_directory.rename(tmp_path / "seen")
    try:
        arguments = first_model_path, "--out", run_directory
        output = deployment.start_server_command("evaluate", *arguments, patch=NO_DELIVERY_PATCH).wait_for_exit()
    finally:
        shutil.copytree(tmp_path / "seen", record_directory, dirs_exist_ok=True)
    assert "small is left out" in output
    assert "has no record of which patients" in (run_directory / "report.html").read_text()
    assert not list(run_directory.rglob("*.safetensors"))
    actual, expected = read_aucs(run_directory), read_aucs(deployment.directory / "first")
    for name in ("external", "north", "south"):
        assert read_tested_files(deployment, "evaluation", name) == read_tested_files(deployment, "first", name)
        assert actual[name].value == pytest.approx(expected[name].value)


def test_second_study_tests_no_patient_of_initial_model(deployment, first_model_path):
    study = create_study(split_seed=1)
    arguments = "--initial-model", first_model_path
    deployment.start_study("second", *arguments, study=study, patch=NO_REPORT_PATCH).wait_for_exit()
    card = read_card(deployment.directory / "second/models/core.safetensors")
    assert card.ancestors == read_card(first_model_path).lineage
    first_files, second_files = (read_tested_files(deployment, name, "north") for name in ("first", "second"))
    assert set() < second_files < first_files
    assert "began from other weights" in deployment.start_study("second", study=study).wait_for_exit(1)


@pytest.mark.usefixtures("data_directory")
def test_kfold_equals_simulation(deployment, shared_data_directory, tmp_path):
    deployed_run, study = deployment.directory / "folds", create_study(protocol="kfold", folds=2)
    deployment.start_study("folds", study=study, patch=NO_REPORT_PATCH).wait_for_exit()
    arguments = shared_data_directory, "--out", tmp_path / "run", "--study", deployment.directory / "folds.toml"
    deployment.start_simulation_with_secrets(deployed_run, *arguments).wait_for_exit()
    for trial_name in ("fold-1", "fold-2", ""):
        paths = (run / "models" / trial_name / "core.safetensors" for run in (deployed_run, tmp_path / "run"))
        (actual_weights, actual_card), (expected_weights, expected_card) = map(read_weights, paths)
        assert np.array_equal(actual_weights, expected_weights)
        assert actual_card.operating_point == expected_card.operating_point
    assert actual_card.operating_point.is_calibrated
    actual, expected = read_aucs(deployed_run), read_aucs(tmp_path / "run")
    assert all(actual[name] == expected[name] for name in ("north", "south", "(mean)", "(pooled)"))
    assert actual["external"].n == actual["south"].n


def test_leave_one_out_needs_consent_and_runs_each_seed(deployment):
    process = deployment.start_study("refused", study=create_study(protocol="leave-one-out"))
    assert "allow_participant_changes = true" in process.wait_for_exit(1)

    study = create_study(protocol="leave-one-out", hospitals=["north", "small"], is_secure=False)
    try:
        for name in study.hospitals:
            deployment.edit_policy(name, require_secure_aggregation=False)
        deployment.start_study("seeds", "--seed", "0,1", study=study, patch=NO_REPORT_PATCH).wait_for_exit()
    finally:
        for name in study.hospitals:
            deployment.edit_policy(name, require_secure_aggregation=True)
    assert {"seed=0", "seed=1"} <= set(pd.read_csv(deployment.directory / "seeds/results.csv")["run"])
    for run_name in ("seeds/seed=0", "seeds/seed=1"):
        model_path = deployment.directory / run_name / "models/without-north/core.safetensors"
        assert read_card(model_path).provenance.hospitals == ("small",)
        image_count = len(list(deployment.data_directories["north"].rglob("*.jpg")))
        assert read_aucs(deployment.directory / run_name)["north"].n == image_count
