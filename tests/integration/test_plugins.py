"""The package in `examples/plugin`, installed with pip, in studies whose processes are killed during a checkpoint."""

import re
import shutil
import signal
import subprocess
import sys
from contextlib import closing
from pathlib import Path

import numpy as np
import pytest
from flwr.app import ArrayRecord, Message, MetricRecord, RecordDict
from flwr.serverapp.strategy import FedYogi
from safetensors.numpy import load_file
from torch import nn

import glaucofed
from glaucofed.api.studies import load_settings
from glaucofed_client.federation import handlers
from glaucofed_client.training.step import TrainingStep
from glaucofed_common.core.schema import merge_nested
from glaucofed_common.flower.messages import initialize_run
from glaucofed_common.losses import LOSSES
from glaucofed_common.models.classifier import Classifier
from glaucofed_common.settings.backbones import PLUGIN_BACKBONES
from glaucofed_common.settings.sweeps import expand_sweep
from glaucofed_common.strategies import STRATEGIES, create_strategy
from glaucofed_simulations.synthetic.sites import SyntheticSite
from support.metrics import read_metrics_table, read_scalars
from support.processes import Deployment, ForkedProcess, wait_until
from support.studies import TEST_SETTINGS, create_test_study

ROOT_DIRECTORY = Path(__file__).parents[2]
EXAMPLE_DIRECTORY = ROOT_DIRECTORY / "examples/plugin"
SITE_NAMES = ("east", "north", "south")
PLUGIN_SETTINGS = merge_nested(
    TEST_SETTINGS,
    {
        "backbone": "small_cnn",
        "arms": ["federated", "finetuned"],
        "smallest_group": 1,
        "training": {"steps_per_round": 2, "loss": "smoothed", "loss_options": {"smoothed": {"smoothing": 0.2}}},
        "federation": {
            "rounds": 3,
            "secure_aggregation": True,
            "strategy": "fedyogi",
            "strategy_options": {"fedyogi": {"learning_rate": 0.02}},
        },
    },
)
# A forked process inherits this process's `sys.path`, but the fork server's list of entry points.
PLUGIN_PATCH = """
from glaucofed_common.strategies import STRATEGIES
vars(STRATEGIES).pop("_entry_points", None)
"""
NO_PLUGIN_PATCH = PLUGIN_PATCH + "import sys; sys.path.remove({directory!r})"
# Runs are compared with each other, so they need the same batch secret.
SECRET_PATCH = """
from glaucofed_client.federation import handlers
handlers.load_batch_secret = lambda _: bytes(32)
"""
# The checkpoint of round 2 is left incomplete, and the process is killed once `pattern` has `count` matches.
KILL_PATCH = """
import os, pathlib, signal
from glaucofed_common.training import rounds
from support.processes import wait_until
def save_checkpoint(path, history, arrays, save=rounds.save_checkpoint):
    if history.rounds[-1].number == 2:
        path.with_name(path.name + ".partial").write_bytes(b"incomplete")
        wait_until(lambda: len(list(pathlib.Path({directory!r}).glob({pattern!r}))) == {count})
        os.kill(os.getpid(), signal.SIGKILL)
    save(path, history, arrays)
rounds.save_checkpoint = save_checkpoint
"""
ROUND_MARKER_PATCH = """
from glaucofed_client.training.local_rounds import LocalRounds
def compute_update(self, weights, number, salt, compute=LocalRounds.compute_update):
    pathlib.Path({directory!r}, f"began-{{number}}").touch()
    return compute(self, weights, number, salt)
LocalRounds.compute_update = compute_update
"""


@pytest.fixture(scope="module")
def package_directory(tmp_path_factory):
    directory = tmp_path_factory.mktemp("site-packages")
    options = "--quiet", "--no-index", "--no-build-isolation", "--disable-pip-version-check", "--target", directory
    subprocess.run([sys.executable, "-m", "pip", "install", *options, EXAMPLE_DIRECTORY], check=True)
    return directory


@pytest.fixture
def isolated_registries(monkeypatch):
    """Undo this test's registrations afterwards, and list the entry points again."""
    for registry in (STRATEGIES, LOSSES, PLUGIN_BACKBONES):
        state = {name: value for name, value in vars(registry).items() if name != "_entry_points"}
        monkeypatch.setattr(registry, "__dict__", state | {"_entries": dict(registry._entries)})


@pytest.fixture
def plugin_study(package_directory, isolated_registries, monkeypatch):
    monkeypatch.syspath_prepend(package_directory)
    yield glaucofed.Study(**PLUGIN_SETTINGS)
    del sys.modules["glaucofed_example"]


@pytest.fixture(scope="module")
def sites_directory(tmp_path_factory):
    directory = tmp_path_factory.mktemp("three-sites")
    for name in SITE_NAMES:
        SyntheticSite(name=name, patient_count=12).write_files(directory)
    return directory


def load_weights(path):
    return np.concatenate([tensor.ravel() for _, tensor in sorted(load_file(path).items())])


def assert_equal_core_models(*run_directories):
    assert np.array_equal(*(load_weights(path / "models/core.safetensors") for path in run_directories))


def test_example_study_pairs_strategies_over_seeds(plugin_study):
    studies = expand_sweep(load_settings(EXAMPLE_DIRECTORY / "study.toml", {})).values()
    assert [(study.seed, study.federation.strategy) for study in studies] == [
        (seed, strategy) for seed in range(3) for strategy in ("fedavg", "fedyogi")
    ]
    assert {study.resolved_split_seed for study in studies} == {0}


def test_documented_strategy_receives_its_option(isolated_registries, monkeypatch):
    studies = []
    monkeypatch.setattr(glaucofed, "simulate", lambda *_, **settings: studies.extend(expand_sweep(settings).values()))
    exec(re.search(r"```python\n(.*?)```", (ROOT_DIRECTORY / "docs/plugins.md").read_text(), re.DOTALL)[1], {})
    strategy = create_strategy(studies[-1].federation)
    state = strategy.apply_update(glaucofed.TrainState(np.zeros(1, np.float32)), np.ones(1, np.float32), 1, 1)
    assert state.weights == pytest.approx([1.3])


def test_invalid_backbones_are_rejected(isolated_registries):
    with pytest.raises(ValueError, match="built in"):
        glaucofed.register_backbone("ResNet-18")
    for name, message in {"unpooled": "Pool and flatten", "resnet26": "name of a timm model"}.items():
        glaucofed.register_backbone(name)(lambda input_size, pretrained: nn.Conv2d(3, 4, 3))
        with pytest.raises(glaucofed.GlaucofedError, match=message):
            Classifier(name, 32)


def test_killed_simulation_resumes_with_same_model_and_metrics(
    plugin_study, package_directory, sites_directory, tmp_path, monkeypatch
):
    data_directory, expected_directory, run_directory = sites_directory, tmp_path / "expected", tmp_path / "run"
    losses, compute_loss = [], TrainingStep.compute_loss

    def record_loss(step, crops, targets, augmentation):
        logits = []
        with step._executor.network.head.register_forward_hook(lambda *arguments: logits.append(arguments[2])):
            outputs = compute_loss(step, crops, targets, augmentation)
        losses.append(nn.functional.binary_cross_entropy_with_logits(logits[0][:, 0], 0.1 + 0.8 * targets).item())
        return outputs

    with monkeypatch.context() as patch:
        patch.setattr(TrainingStep, "compute_loss", record_loss)
        summary = glaucofed.simulate(data_directory, expected_directory, study=plugin_study).summary
    table = read_metrics_table(expected_directory)
    federated = table.loc["federated"]
    assert federated["loss"].tolist() == pytest.approx(np.reshape(losses[:18], (9, 2)).mean(1), rel=1e-5)
    rounds = summary.records[0].core.training.rounds
    expected_aucs = [metrics.validation[name].auc for metrics in rounds for name in SITE_NAMES]
    assert federated["validation_auc"].tolist() == pytest.approx(expected_aucs, abs=1e-6)
    expected_rates = 0.01 * (1 + np.cos(np.pi * np.array([1, 3, 5]) / 6)) / 2
    assert federated.loc["north", "learning_rate"].tolist() == pytest.approx(expected_rates)

    arguments = "simulate", data_directory, "--out", run_directory, "--study", expected_directory / "study.toml"
    kill_patch = (KILL_PATCH + ROUND_MARKER_PATCH).format(directory=str(tmp_path), pattern="began-3", count=1)
    process = ForkedProcess(tmp_path / "killed.log", *arguments, "--tensorboard", patch=PLUGIN_PATCH + kill_patch)
    process.wait_for_exit(-signal.SIGKILL)
    glaucofed.simulate(data_directory, run_directory, study=plugin_study, tensorboard=True)
    assert_equal_core_models(run_directory, expected_directory)
    assert read_metrics_table(run_directory).equals(table)
    scalars = read_scalars(run_directory)
    for metric in ("loss", "validation_auc", "learning_rate"):
        steps, values = zip(*scalars["federated/north", metric], strict=True)
        assert (steps, values) == ((1, 2, 3), pytest.approx(tuple(federated.loc["north", metric]), rel=1e-5))

    report_path, patch = tmp_path / "without-plugin.html", NO_PLUGIN_PATCH.format(directory=str(package_directory))
    ForkedProcess(tmp_path / "report.log", "report", run_directory, "--out", report_path, patch=patch).wait_for_exit()
    assert "fedyogi" in report_path.read_text()


def test_deployment_needs_installed_plugin_and_keeps_loss_at_sites(
    plugin_study, package_directory, sites_directory, tmp_path, monkeypatch
):
    monkeypatch.setattr(handlers, "load_batch_secret", lambda _: bytes(32))
    glaucofed.simulate(sites_directory, tmp_path / "expected", study=plugin_study)
    patch = PLUGIN_PATCH + SECRET_PATCH
    with closing(Deployment(tmp_path, process_type=ForkedProcess)) as deployment:
        for name in SITE_NAMES:
            deployment.enroll_site(sites_directory / name, glaucofed.Machine().cache)
            (deployment.get_state_directory(name) / "policy.toml").write_text("smallest_group = 1")
        deployment.start_server()
        deployment.start_clients("east", "north", patch=patch)
        deployment.start_clients("south", patch=NO_PLUGIN_PATCH.format(directory=str(package_directory)))
        output = deployment.start_study("run", study=plugin_study, patch=patch).wait_for_exit(1)
        assert re.search("south: .*not installed there", output)
        assert "There is no strategy 'fedyogi'" in deployment.clients["south"].output
        deployment.clients["south"].kill_and_wait()
        deployment.start_clients("south", patch=patch)

        # Every site completes round 3, and must then repeat round 2 from its optimizer state of round 1.
        kill_patch = KILL_PATCH.format(directory=str(tmp_path), pattern="state-*/**/moments-00003.checkpoint", count=3)
        deployment.start_study("run", study=plugin_study, patch=patch + kill_patch).wait_for_exit(-signal.SIGKILL)
        deployment.start_study("run", "--tensorboard", study=plugin_study, patch=patch).wait_for_exit()
        assert_equal_core_models(tmp_path / "run", tmp_path / "expected")

        table, expected_table = read_metrics_table(tmp_path / "run"), read_metrics_table(tmp_path / "expected")
        assert table["loss"].isna().all()
        assert table.drop(columns="loss").equals(expected_table.drop(columns="loss").loc[["federated"]])
        assert {tag for _, tag in read_scalars(tmp_path / "run")} == {"validation_auc", "learning_rate"}
        (site_directory,) = deployment.get_state_directory("north").glob("runs/*")
        wait_until(lambda: read_metrics_table(site_directory).equals(expected_table.query("site == 'north'")))


def test_ditto_keeps_finetuned_model_near_core_model(small_site, run_template, machine_directory, tmp_path):
    shutil.copytree(run_template / "cache", machine_directory / "cache", dirs_exist_ok=True)

    def compute_distance(regularization):
        study = create_test_study(
            arms=["finetuned"],
            training={
                "optimizer": "sgd",
                "head_rate_factor": 1,
                "weight_decay": 0,
                "decay": "none",
                "batch_norm": "frozen",
            },
            federation={
                "rounds": 1,
                "strategy": "ditto",
                "strategy_options": {"ditto": {"regularization": regularization}},
            },
            finetuning={"rounds": 8, "cautious_rate_share": 1},
        )
        directory = glaucofed.simulate(small_site.parent, tmp_path / str(regularization), study=study).directory
        paths = directory / "models/core.safetensors", directory / "sites/small/finetuned.safetensors"
        return np.linalg.norm(np.subtract(*map(load_weights, paths)))

    assert 0 < compute_distance(20) < 0.25 * compute_distance(0)
    assert_equal_core_models(tmp_path / "20", tmp_path / "0")


def test_example_strategy_matches_flower(plugin_study):
    initialize_run(1)
    strategy, reference = create_strategy(plugin_study.federation), FedYogi(eta=0.02)
    state, rng = glaucofed.TrainState(np.zeros(6, np.float32)), np.random.default_rng(0)
    for round_number in (1, 2, 3):
        update = rng.normal(0, 0.1, 6).astype(np.float32)
        records = RecordDict({"a": ArrayRecord([state.weights + update]), "m": MetricRecord({"num-examples": 1})})
        reference.current_arrays = {"0": state.weights}
        arrays, _ = reference.aggregate_train(
            round_number, [Message(records, reply_to=Message(RecordDict(), 5, "train"))]
        )
        state = strategy.apply_update(state, update, round_number, 1)
        assert state.weights == pytest.approx(arrays.to_numpy_ndarrays()[0], abs=1e-5)
