"""Studies with differential privacy and secure aggregation: numeric range, budget, report and model card."""

import math
import shutil
from functools import partial

import numpy as np
import pytest
import timm
import torch
from safetensors.numpy import load_file

import glaucofed
from glaucofed import GlaucofedError, Machine
from glaucofed_client.federation.app import SiteProvider
from glaucofed_client.privacy.accountant import PrivacyLedger, compute_epsilon
from glaucofed_client.privacy.policy import PRIVACY_LEDGER_FILE, SIMULATION_POLICY
from glaucofed_client.training.trainer import Trainer
from glaucofed_common.models.card import PrivacyGuarantee
from glaucofed_common.models.model_file import read_card
from glaucofed_simulations.synthetic.sites import SyntheticSite
from support.studies import create_test_study

SITE_NAMES = "abc"
GUARANTEE = PrivacyGuarantee(epsilon=8, delta=1e-5, unit="patient")


@pytest.fixture(scope="module")
def small_data_directory(tmp_path_factory):
    directory = tmp_path_factory.mktemp("private-sites")
    for name in SITE_NAMES:
        SyntheticSite(name=name, patient_count=12).write_files(directory)
    return directory


@pytest.fixture(scope="module")
def weights_path(tmp_path_factory):
    path = tmp_path_factory.mktemp("weights") / "weights.pth"
    torch.manual_seed(0)
    torch.save(timm.create_model("test_resnet", zero_init_last=False).state_dict(), path)
    return path


@pytest.fixture(scope="module")
def cache_directory(tmp_path_factory):
    """Crops depend only on the image, so the tests share them."""
    return tmp_path_factory.mktemp("private-cache")


@pytest.fixture
def machine(weights_path, cache_directory):
    return Machine(weights=weights_path, cache=cache_directory)


def create_study(arms=("federated",), round_count=3, **privacy):
    return create_test_study(
        pretrained=True,
        arms=arms,
        matrix=False,
        training={"steps_per_round": 2},
        federation={"rounds": round_count, "secure_aggregation": True},
        privacy={"epsilon": 8} | privacy,
    )


def load_charges(run_directory, site_name):
    return PrivacyLedger(run_directory / "sites" / site_name / PRIVACY_LEDGER_FILE, SIMULATION_POLICY).load_charges()


def compute_spent_epsilons(run_directory, site_names=SITE_NAMES):
    return [compute_epsilon(load_charges(run_directory, name).values(), 1e-5) for name in site_names]


def interrupt_first_round(*arguments, **keywords):
    """Run `simulate` until the sites have sent their first updates, before the server saves its checkpoint."""

    def raise_interrupt(*_):
        raise KeyboardInterrupt

    with pytest.MonkeyPatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr("glaucofed_common.training.rounds._log_round", raise_interrupt)
        glaucofed.simulate(*arguments, **keywords)


def test_private_study_trains_only_head_and_charges_resumed_round_once(data_directory, weights_path, tmp_path):
    data_directory, machine = shutil.copytree(data_directory, tmp_path / "data"), Machine(weights=weights_path)
    settings = {
        "pretrained": True,
        "arms": ["federated"],
        "training": {"batch_norm": "live"},
        "privacy": {"epsilon": 8, "patients_per_step": 30},
    }
    with pytest.raises(GlaucofedError, match=r"south: .*one_photograph_per_patient"):
        glaucofed.simulate(data_directory, tmp_path / "rejected", study=create_test_study(**settings), machine=machine)
    (data_directory / "south/site.toml").write_text("one_photograph_per_patient = true")

    study, run_directory = create_test_study(**settings, federation={"secure_aggregation": True}), tmp_path / "run"
    for _ in range(2):
        interrupt_first_round(data_directory, run_directory, study=study, machine=machine)
        assert len(load_charges(run_directory, "north")) == 2
    glaucofed.simulate(data_directory, run_directory, study=study, machine=machine)
    assert all(7.9 < epsilon <= 8 for epsilon in compute_spent_epsilons(run_directory, ("north", "south", "small")))
    core_weights, initial_weights = load_file(run_directory / "models/core.safetensors"), torch.load(weights_path)
    assert core_weights["head.weight"].any()
    for name, values in core_weights.items():
        if name.startswith("backbone."):
            assert np.array_equal(values, initial_weights[name.removeprefix("backbone.")]), name
    report = (run_directory / "report.html").read_text()
    assert "does not cover counts" in report
    assert "Rényi accountant" in report
    assert "south: without patient ids, that guarantee is for each photograph" in report
    assert (run_directory / "sites").stat().st_mode & 0o777 == 0o700


@pytest.mark.parametrize(
    ("feature_scale", "settings"),
    [
        (1e3, {"round_count": 16}),
        (math.inf, {}),
        (1, {"learning_rate": 1e300}),
        (1, {"learning_rate": 1e-300}),
        (1, {"feature_norm": 1e-200}),
        (1, {"feature_norm": 1e200, "largest_gradient": 1e200}),
    ],
)
def test_private_study_finishes_for_extreme_inputs(
    small_data_directory, machine, tmp_path, monkeypatch, feature_scale, settings
):
    extract_features = Trainer.extract_features
    monkeypatch.setattr(
        Trainer, "extract_features", lambda *arguments: (extract_features(*arguments) + 1) * feature_scale
    )
    glaucofed.simulate(small_data_directory, tmp_path, study=create_study(**settings), machine=machine)
    assert all(np.isfinite(values).all() for values in load_file(tmp_path / "models/core.safetensors").values())
    assert all(7.9 < epsilon <= 8 for epsilon in compute_spent_epsilons(tmp_path))


def test_study_over_limit_is_rejected_before_any_charge(small_data_directory, machine, tmp_path, monkeypatch):
    policy = SIMULATION_POLICY.model_copy(update={"epsilon_limit": 4})

    def create_provider(name, _, progress, load_site):
        return SiteProvider(name, tmp_path / "sites" / name, progress, load_site, lambda: policy)

    def run_study(name, epsilon, simulate=glaucofed.simulate):
        simulate(small_data_directory, tmp_path / name, study=create_study(epsilon=epsilon), machine=machine)

    monkeypatch.setattr("glaucofed_simulations.simulation.SiteProvider", create_provider)
    with pytest.raises(GlaucofedError, match=r"(?s)to begin.*privacy budget"):
        run_study("too-large", 8)
    # The limit covers two trials at this epsilon, but not the final model too.
    with pytest.raises(GlaucofedError, match=r"(?s)to begin.*privacy budget"):
        run_study("too-many-trials", 2.5, partial(glaucofed.simulate, protocol="kfold", folds=2))
    assert not list(tmp_path.rglob(PRIVACY_LEDGER_FILE))

    run_study("at-limit", 4, interrupt_first_round)
    run_study("at-limit", 4)
    spent_epsilons = compute_spent_epsilons(tmp_path)
    assert all(3.9 < epsilon <= 4 for epsilon in spent_epsilons)
    with pytest.raises(GlaucofedError, match=r"(?s)to begin.*privacy budget"):
        run_study("second-study", 1)
    assert compute_spent_epsilons(tmp_path) == spent_epsilons


def test_cards_of_private_study_and_descendants(small_data_directory, machine, tmp_path):
    run_directory, study = tmp_path / "run", create_study(arms=("local", "federated", "finetuned"))
    glaucofed.simulate(small_data_directory, run_directory, study=study, machine=machine)
    site_directory = SyntheticSite(name="new", patient_count=14).write_files(tmp_path)
    glaucofed.finetune(run_directory / "models/core.safetensors", site_directory, tmp_path / "tuned.safetensors")
    expected_fields = {
        "run/models/core": (3, GUARANTEE, None),
        "run/sites/a/finetuned": (3, None, GUARANTEE),
        "tuned": (3, None, GUARANTEE),
        "run/sites/a/local": (1, None, None),
    }
    for name, expected in expected_fields.items():
        card = read_card(tmp_path / f"{name}.safetensors")
        assert (card.format_version, card.privacy, card.ancestor_privacy) == expected, name
