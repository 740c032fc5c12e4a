import csv
import json
import shutil
import signal
import subprocess
import sys
import time
from collections import Counter
from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
from safetensors.numpy import load_file
from sklearn.metrics import accuracy_score, recall_score, roc_auc_score
from torch.optim.optimizer import register_optimizer_step_post_hook

import glaucofed
from glaucofed import GlaucofedError
from glaucofed_client.data.partition import Partition
from glaucofed_client.federation import handlers
from glaucofed_common.core.state import TrainState
from glaucofed_common.models.model_file import read_card, read_weights
from glaucofed_common.strategies import STRATEGIES, Strategy, register_strategy
from glaucofed_common.wire import requests
from glaucofed_common.wire.replies import Update
from glaucofed_simulations.engines.in_process import InProcessGrid
from support.cli import run_command
from support.handlers import patch_handler
from support.images import write_eye_image
from support.progress import RecordingProgress
from support.studies import create_test_study

SITE_NAMES = ("north", "small", "south")


def read_files(directory, pattern="*.safetensors"):
    return {path.relative_to(directory): path.read_bytes() for path in directory.rglob(pattern) if path.is_file()}


def read_predictions(run_directory, site_name):
    return pd.read_csv(run_directory / "sites" / site_name / "predictions.csv")


def iterate_leaves(value, key=None):
    """Yield each scalar in a JSON value, with the key of the nearest enclosing object."""
    if isinstance(value, dict | list):
        for child_key, child in value.items() if isinstance(value, dict) else ((key, item) for item in value):
            yield from iterate_leaves(child, child_key)
    else:
        yield key, value


def replace_last_value_with_nan(payload):
    return np.concatenate([payload[:-4], np.frombuffer(np.float32("nan").tobytes(), np.uint8)])


@pytest.fixture
def site_replies(monkeypatch):
    """Every message that leaves a site."""
    replies, pull_messages = [], InProcessGrid.pull_messages

    def record_replies(grid, message_ids):
        for reply in pull_messages(grid, message_ids):
            replies.append(reply)
            yield reply

    monkeypatch.setattr(InProcessGrid, "pull_messages", record_replies)
    return replies


def test_results_match_scikit_learn(finished_run):
    results = pd.read_csv(finished_run.directory / "results.csv")
    assert list(results) == ["protocol", "arm", "site", "metric", "value", "low", "high", "n"]
    values = results.set_index(["arm", "site", "metric"])["value"]
    tables = {site: read_predictions(finished_run.directory, site) for site in SITE_NAMES}
    for site, table in {**tables, "(pooled)": pd.concat(tables.values())}.items():
        assert table.groupby("arm")["file"].agg(tuple).nunique() == 1
        for arm, rows in table.groupby("arm"):
            labels, decisions = rows["label"] == "glaucoma", rows["decision"] == "glaucoma"
            tolerance = 0.002 if site == "(pooled)" else 1e-6
            assert values[arm, site, "auc"] == pytest.approx(roc_auc_score(labels, rows["logit"]), abs=tolerance)
            assert values[arm, site, "sensitivity"] == pytest.approx(recall_score(labels, decisions), abs=1e-6)
            assert values[arm, site, "specificity"] == pytest.approx(recall_score(~labels, ~decisions), abs=1e-6)
            assert values[arm, site, "accuracy"] == pytest.approx(accuracy_score(labels, decisions), abs=1e-6)
    mean_auc = np.mean([values["federated", site, "auc"] for site in SITE_NAMES])
    assert values["federated", "(mean)", "auc"] == pytest.approx(mean_auc, abs=1e-5)
    assert mean_auc > 0.8


def test_arms_take_equal_optimizer_steps(data_directory, tmp_path):
    class StepCounter(glaucofed.Progress):
        """Attributes each optimizer step to the task of the next progress update."""

        def __init__(self):
            self.counts, self.pending_count = Counter(), 0

        def record_step(self, *_):
            self.pending_count += 1

        def update(self, task, done, total):
            self.counts[task] += self.pending_count
            self.pending_count = 0

    counter = StepCounter()
    study = create_test_study(federation={"rounds": 2}, training={"steps_per_round": 4}, matrix=False)
    with register_optimizer_step_post_hook(counter.record_step):
        summary = glaucofed.simulate(data_directory, tmp_path, study=study, progress=counter).summary
    local, finetuned = (
        np.array([counter.counts[f"{site}: {arm} model"] for site in SITE_NAMES]) for arm in ("local", "finetuned")
    )
    counts = {
        "local": local.sum(),
        "finetuned": finetuned.sum(),
        "federated": counter.counts["core model"],
        "centralized": counter.counts["centralized model"],
    }
    assert counts["local"] == counts["federated"] + counts["finetuned"] == counts["centralized"]
    assert local.tolist() == (3 * finetuned).tolist()
    # The small site reaches `most_passes_per_round` before `steps_per_round`.
    assert 0 < local.min() < local.max() == 12
    assert {arm: summary.count_steps(arm) for arm in counts} == counts


def test_small_site_keeps_core_threshold(finished_run):
    core, small, north = (
        read_card(finished_run.directory / f"{name}.safetensors").operating_point
        for name in ("models/core", "sites/small/finetuned", "sites/north/finetuned")
    )
    assert (small.threshold, small.calibration) == (core.threshold, core.calibration)
    assert core.source == north.source == "validation"
    assert north.calibration != core.calibration
    report = (finished_run.directory / "report.html").read_text()
    assert "small: fewer than 10 validation patients" in report
    assert "south: split by photograph" in report
    assert "are synthetic" in report


def test_harmful_finetuning_keeps_core_weights(data_directory, tmp_path):
    study = create_test_study(finetuning={"rate_share": 30}, arms=["finetuned"])
    outcome = glaucofed.simulate(data_directory, tmp_path, study=study)
    core, north = (load_file(tmp_path / f"{name}.safetensors") for name in ("models/core", "sites/north/finetuned"))
    assert outcome.summary.records[0].get_training("finetuned", "north").chosen == 0
    assert all(np.array_equal(core[name], north[name]) for name in core)


def test_models_are_independent_of_test_split(data_directory, finished_run, tmp_path, monkeypatch):
    get_split = Partition.get_split

    def replace_test_samples(partition, trial):
        split = get_split(partition, trial)
        return replace(split, test=split.train[:5])

    monkeypatch.setattr(Partition, "get_split", replace_test_samples)
    assert glaucofed.simulate(data_directory, tmp_path, study=create_test_study()).results != finished_run.results
    assert read_files(tmp_path) == read_files(finished_run.directory)


def test_offline_predict_matches_study(data_directory, finished_run, tmp_path):
    model_path = shutil.copy(finished_run.directory / "sites/north/finetuned.safetensors", tmp_path / "model")
    expected = read_predictions(finished_run.directory, "north").query("arm == 'finetuned'")
    input_paths = [data_directory / "north" / name for name in (*expected["file"], "labels.csv")]
    arguments = ["predict", model_path, *input_paths, "--out", tmp_path / "scores.csv"]
    process = run_command(*arguments, HF_HUB_OFFLINE="1", HF_HOME=str(tmp_path / "empty"))
    assert "synthetic" in process.stdout
    scores = pd.read_csv(tmp_path / "scores.csv")
    assert list(scores) == ["file", "probability", "decision", "status", "vertical_cdr"]
    assert scores["probability"][:-1].tolist() == pytest.approx(expected["probability"].tolist(), abs=1e-4)
    assert scores["decision"][:-1].tolist() == expected["decision"].tolist()
    assert scores.iloc[-1].dropna().tolist()[1:] == ["not a supported image file"]


def test_patients_seen_matches_split(data_directory, finished_run):
    run_directory = finished_run.directory
    core_path, north_directory = run_directory / "models/core.safetensors", data_directory / "north"
    expected = set(pd.read_csv(run_directory / "sites/north/splits.csv").query("split != 'test'")["patient"])
    assert glaucofed.patients_seen(core_path, north_directory) == expected
    assert glaucofed.patients_seen(run_directory / "sites/south/local.safetensors", north_directory) == set()
    for site, message in (("north", "not the path"), (data_directory / "south", "no patient ids")):
        with pytest.raises(GlaucofedError, match=message):
            glaucofed.patients_seen(core_path, site)


@pytest.mark.parametrize("strategy", ["fedprox", "fedadam", "fedbn"])
def test_strategy_trains_valid_core_model(data_directory, finished_run, tmp_path, strategy):
    study = create_test_study(federation={"strategy": strategy, "server_learning_rate": 0.03}, arms=["federated"])
    outcome = glaucofed.simulate(data_directory, tmp_path, study=study)
    core, default_core = (load_file(path / "models/core.safetensors") for path in (tmp_path, finished_run.directory))
    variances = np.concatenate([value for name, value in core.items() if name.endswith("running_var")])
    assert (variances > 0).all()
    assert (variances != 1).all()
    assert outcome.summary.records[0].core.validation["north"].auc > 0.8
    assert not np.array_equal(core["head.weight"], default_core["head.weight"])


def test_registered_strategy_runs_at_sites_and_server(small_site, tmp_path, monkeypatch):
    monkeypatch.setattr(STRATEGIES, "_entries", dict(STRATEGIES._entries))
    gradient_calls = []

    @register_strategy("round-counter")
    class RoundCounter(Strategy):
        """Sets every parameter to 0.01 times a count that is kept in the server's optimizer state."""

        def adjust_gradients(self, parameters, global_parameters):
            gradient_calls.append(len(parameters) == len(global_parameters))

        def apply_update(self, state, mean_update, round_number, effective_site_count):
            count = state.optimizer_state.get("count", np.zeros(1, np.float32)) + 1
            return TrainState(np.full_like(state.weights, 0.01) * count, {"count": count})

    study = create_test_study(federation={"strategy": "round-counter", "rounds": 2}, arms=["federated", "local"])
    summary = glaucofed.simulate(small_site.parent, tmp_path / "run", study=study).summary
    assert gradient_calls == [True] * summary.count_steps("federated")
    assert read_weights(tmp_path / "run/models/core.safetensors")[0][-1] == pytest.approx(0.02)


def test_killed_study_resumes_to_same_result(data_directory, finished_run, tmp_path):
    study_path, run_directory = tmp_path / "study.toml", tmp_path / "run"
    study_path.write_text(create_test_study().to_toml())
    arguments = ["simulate", data_directory, "--out", run_directory, "--study", study_path]
    patterns = "sites/north/rounds/moments-00003*", "sites/south/local.checkpoint", "models/centralized.checkpoint*"
    for pattern in patterns:
        with subprocess.Popen([sys.executable, "-m", "glaucofed", *arguments], stdout=subprocess.DEVNULL) as process:
            while process.poll() is None and not any(run_directory.glob(pattern)):
                time.sleep(0.002)
            process.kill()
        assert process.returncode == -signal.SIGKILL
    final_process = run_command(*arguments)
    assert final_process.returncode == 0, final_process.stderr
    assert "core model: " not in final_process.stdout
    assert read_files(run_directory) == read_files(finished_run.directory)
    assert (run_directory / "results.csv").read_bytes() == (finished_run.directory / "results.csv").read_bytes()
    assert not [*run_directory.rglob("*.checkpoint"), *run_directory.rglob("*.partial")]


def test_different_study_does_not_overwrite_run(small_site, tmp_path):
    data_directory, run_directory, study = small_site.parent, tmp_path / "run", create_test_study()
    results = glaucofed.simulate(data_directory, run_directory, study=study).results
    original_files = read_files(run_directory, "*")
    assert glaucofed.simulate(data_directory, run_directory, study=run_directory / "study.toml").results == results
    with pytest.raises(GlaucofedError, match="seed is 0 there, and 1 here"):
        glaucofed.simulate(data_directory, run_directory, study=study, seed=1)
    with pytest.raises(GlaucofedError, match="different study"):
        glaucofed.demo(run_directory)
    write_eye_image(small_site / "normal/P99_OD.jpg", 0)
    with pytest.raises(GlaucofedError, match="small changed"):
        glaucofed.simulate(data_directory, run_directory, study=study)
    assert read_files(run_directory, "*") == original_files


@pytest.mark.parametrize(
    ("corrupt_payload", "reason"), [(replace_last_value_with_nan, "NaN"), (lambda payload: payload[1:], "wrong shape")]
)
def test_invalid_updates_are_reported_and_break_quorum(data_directory, tmp_path, monkeypatch, corrupt_payload, reason):
    faulty_sites = {"small", "south"}

    def train_round(site, request):
        update = handlers.train_round(site, request)
        is_faulty = site.name in faulty_sites and request.round == 2
        return Update(array=corrupt_payload(update.array)) if is_faulty else update

    patch_handler(monkeypatch, requests.TrainRound, train_round)
    study, progress = create_test_study(arms=["federated"], federation={"rounds": 3}), RecordingProgress()
    with pytest.raises(GlaucofedError, match=f"(?s)Round 2 needs updates from 2 of 3.*small: .*{reason}.*south"):
        glaucofed.simulate(data_directory, tmp_path, study=study)
    faulty_sites.remove("south")
    glaucofed.simulate(data_directory, tmp_path, study=study, progress=progress)
    assert any("left out small" in line and reason in line for line in progress.lines)
    assert "small was left out of round 2" in (tmp_path / "report.html").read_text()
    assert all(np.isfinite(value).all() for value in load_file(tmp_path / "models/core.safetensors").values())


def test_replies_hold_no_file_name_or_per_image_value(data_directory, tmp_path, site_replies):
    glaucofed.simulate(data_directory, tmp_path, study=create_test_study())
    weight_count = sum(value.size for value in load_file(tmp_path / "models/core.safetensors").values())
    bodies = []
    for reply in site_replies:
        assert set(reply.content) <= {"body", "arrays"}
        assert set(reply.content["body"]) == {"json", "version"}
        assert all(
            weight_count <= array.shape[0] < 1.5 * weight_count and array.dtype == "uint8"
            for array in reply.content.get("arrays", {}).values()
        )
        bodies.append(reply.content["body"]["json"])
    forbidden_texts = ".jpg", "p00", "_od", str(data_directory).lower()
    assert not any(text in body.lower() for body in bodies for text in forbidden_texts)
    leaves = [leaf for body in bodies for leaf in iterate_leaves(json.loads(body))]
    assert min(value for key, value in leaves if key == "count") >= 10
    numbers = np.array([value for _, value in leaves if isinstance(value, float)])
    logits = np.concatenate([read_predictions(tmp_path, site)["logit"] for site in SITE_NAMES])
    assert np.abs(numbers[:, None] - logits).min() > 1e-6


def test_exception_text_stays_at_site(small_site, tmp_path, site_replies, monkeypatch):
    def raise_error(site, request):
        raise ValueError("cannot read P0003_OD.jpg")

    patch_handler(monkeypatch, requests.TrainLocal, raise_error)
    with pytest.raises(GlaucofedError, match="small: it gave an error") as error:
        glaucofed.simulate(small_site.parent, tmp_path / "run", study=create_test_study(arms=["local"]))
    assert site_replies[-1].error.reason == "UNEXPECTED"
    assert "P0003" not in str(error.value)
    assert "P0003" in (tmp_path / "run/sites/small/errors.log").read_text()


def test_single_class_metrics_are_undefined_and_names_are_escaped(small_site, tmp_path):
    name, run_directory = "=<b>&$1+1$", tmp_path / "run"
    shutil.copytree(small_site / "normal", small_site.parent / name / "normal")
    write_eye_image(small_site.parent / "single image/glaucoma/a.jpg", 0)
    glaucofed.simulate(small_site.parent, run_directory, study=create_test_study())
    with (run_directory / "results.csv").open() as file:
        rows = {(row["site"], row["metric"]): row for row in csv.DictReader(file) if row["arm"] == "local"}
    for key in [(f"'{name}", "auc"), (f"'{name}", "sensitivity"), ("single image", "accuracy")]:
        assert [rows[key][column] for column in ("value", "low", "high")] == ["undefined", "", ""]
    assert rows["(mean)", "auc"]["value"] == rows["small", "auc"]["value"]
    report = (run_directory / "report.html").read_text()
    assert "<b>" not in report
    assert "=&lt;b&gt;&amp;$1+1$" in report
