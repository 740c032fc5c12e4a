"""The gains of a real study, checked against its model files and a patient bootstrap."""

from types import SimpleNamespace

import numpy as np
import pandas as pd
import pytest
from sklearn.metrics import roc_auc_score

import glaucofed
from glaucofed_common.core.enums import Arm
from glaucofed_common.statistics.scores import Scores
from glaucofed_server.analysis.gains import compute_gains
from glaucofed_server.analysis.results import group_by_site
from glaucofed_simulations.baselines.matrix import compare_with_local
from support.runs import compute_rank_auc, resample_patients
from support.scores import sample_binormal_scores
from support.studies import create_test_study

SITES = "north", "small", "south"

pytestmark = pytest.mark.filterwarnings("ignore:This model is uncalibrated")


def test_gains_match_the_model_files(finished_run, data_directory):
    def compute_auc(model_name, site):
        rows = pd.read_csv(finished_run.directory / "sites" / site / "splits.csv").query("split == 'test'")
        paths = [data_directory / site / name for name in rows["file"]]
        predictions = glaucofed.predict(finished_run.directory / f"{model_name}.safetensors", paths)
        return roc_auc_score(rows["label"] == "glaucoma", [row.probability for row in predictions])

    gains = pd.read_csv(finished_run.directory / "gains.csv").set_index(["arm", "tested_at", "site"])["value"]
    differences = {
        site: compute_auc("models/core", site) - compute_auc("sites/north/local", site) for site in ("north", "small")
    }
    matrix = pd.read_csv(finished_run.directory / "matrix.csv").set_index(["arm", "trained_at", "tested_at"])["value"]
    results = pd.read_csv(finished_run.directory / "results.csv").set_index(["arm", "site", "metric"])["value"]
    differences["south"] = results["federated", "south", "auc"] - matrix["local", "north", "south"]
    assert gains["federated", "home", "north"] == pytest.approx(differences.pop("north"), abs=1e-5)
    assert gains["federated", "other members", "north"] == pytest.approx(np.mean([*differences.values()]), abs=1e-5)
    for arm in ("federated", "finetuned"):
        site_gains = [gains[arm, "other members", site] for site in SITES]
        assert gains[arm, "other members", "(mean)"] == pytest.approx(np.mean(site_gains), abs=1e-5)
    expected = [matrix["finetuned", "small", site] - matrix["local", "small", site] for site in ("north", "south")]
    assert gains["finetuned", "other members", "small"] == pytest.approx(np.mean(expected), abs=1e-5)


def test_out_of_fold_gain_at_test_only_site_matches_the_model_files(data_directory, tmp_path):
    study = create_test_study(
        protocol="kfold", folds=2, arms=["local", "finetuned"], federation={"rounds": 1}, finetuning={"rounds": 0}
    )
    outcome = glaucofed.simulate(data_directory, tmp_path, study=study, test_only=["small"])
    rows = pd.read_csv(tmp_path / "sites/small/predictions.csv")

    def compute_auc(model_name):
        probabilities = []
        for trial, files in rows.groupby("trial")["file"]:
            paths = [data_directory / "small" / name for name in files]
            predictions = glaucofed.predict(tmp_path / "sites/north" / trial / model_name, paths)
            probabilities += [row.probability for row in predictions]
        return roc_auc_score(rows["label"] == "glaucoma", probabilities)

    gain = outcome.gains["external", "finetuned"]["north"].difference
    assert gain.n == len(rows)
    assert gain.value == pytest.approx(compute_auc("finetuned.safetensors") - compute_auc("local.safetensors"))
    assert list(group_by_site(outcome.results, "auc")) == ["north", "south", "(mean)", "(pooled)", "small"]


def test_intervals_on_other_cameras_match_patient_bootstrap():
    rng, shared_models, local_models, remote_differences = np.random.default_rng(0), {}, {}, []
    for site, patient_count in zip(SITES, (60, 40, 80), strict=True):
        common = sample_binormal_scores(rng, patient_count, patient_count, 0, 2)

        def sample_model(separation, common=common):
            logits = common.logits + rng.normal(0, 0.6, len(common)) + separation * common.is_positive
            return Scores(logits, common.is_positive, common.patient_indices)

        shared_models[site] = sample_model(2)
        local_models[site] = {
            name: sample_model(separation) for name, separation in zip(SITES, (1, 0.3, 1.5), strict=True)
        }
        scores = {Arm.LOCAL: local_models[site], Arm.FEDERATED: dict.fromkeys(SITES, shared_models[site])}
        remote_differences += compare_with_local(site, scores)
    context = SimpleNamespace(study=glaucofed.Study())
    summary = SimpleNamespace(remote_differences=remote_differences, external_sites=[], context=context)
    gains = compute_gains(summary, [])["other members", "federated"]

    def sample_gains():
        rows = {site: resample_patients(rng, shared_models[site].patient_indices) for site in SITES}

        def compute_auc(scores, site):
            return compute_rank_auc(scores.logits[rows[site]], scores.is_positive[rows[site]])

        site_gains = [
            np.mean(
                [compute_auc(shared_models[s], s) - compute_auc(local_models[s][name], s) for s in SITES if s != name]
            )
            for name in SITES
        ]
        return [*site_gains, np.mean(site_gains)]

    bounds = np.percentile([sample_gains() for _ in range(1000)], (2.5, 97.5), axis=0)
    for site, (low, high) in zip((*SITES, "(mean)"), bounds.T, strict=True):
        estimate = gains[site].difference.to_estimate()
        assert (estimate.low, estimate.high) == pytest.approx((low, high), abs=0.08 * (high - low))
