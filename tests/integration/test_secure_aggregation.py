import shutil
from dataclasses import replace

import numpy as np
import pytest
from safetensors.numpy import load_file

import glaucofed
from glaucofed import GlaucofedError
from glaucofed_client.federation import handlers
from glaucofed_client.federation.app import SiteProvider
from glaucofed_client.privacy.policy import SIMULATION_POLICY
from glaucofed_client.privacy.secure_aggregation import SecureAggregationClient
from glaucofed_client.training.local_rounds import LocalRounds
from glaucofed_common.flower.secaggplus import Key, Stage
from glaucofed_common.wire import requests
from glaucofed_simulations.synthetic.sites import SyntheticSite
from support.handlers import patch_handler
from support.machines import use_machine_directories
from support.progress import RecordingProgress
from support.studies import create_test_study


def simulate_study(data_directory, run_directory, progress=None, **federation):
    """Run the federated arm, by default under secure aggregation, and return the bytes of each core model tensor."""
    federation = {"rounds": 2, "secure_aggregation": True} | federation
    study = create_test_study(arms=["federated"], matrix=False, federation=federation)
    glaucofed.simulate(data_directory, run_directory, study=study, progress=progress or glaucofed.Progress())
    return {name: value.tobytes() for name, value in load_file(run_directory / "models/core.safetensors").items()}


def inject_failure(monkeypatch, site_name, stage):
    """Make one site fail in one stage of round 1."""

    def wrap_handler(handler):
        def handle_request(site, request):
            if (site.name, request.round, request.protocol_fields[Key.STAGE]) == (site_name, 1, stage):
                raise OSError
            return handler(site, request)

        return handle_request

    patch_handler(monkeypatch, requests.MaskingStage, wrap_handler(handlers.exchange_keys))
    patch_handler(monkeypatch, requests.TrainMasked, wrap_handler(handlers.train_masked))


def interrupt_first_round(data_directory, run_directory, monkeypatch):
    def raise_interrupt(*_):
        raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr("glaucofed_common.training.rounds.save_checkpoint", raise_interrupt)
        simulate_study(data_directory, run_directory, rounds=1)


@pytest.fixture(scope="module")
def template_directory(tmp_path_factory):
    """Holds `data` with the sites a to d, and `cache` with their crops."""
    directory = tmp_path_factory.mktemp("four-sites")
    for name in "abcd":
        SyntheticSite(name=name, patient_count=8).write_files(directory / "data")
    return directory


@pytest.fixture(scope="module")
def plain_models(template_directory):
    """The core models of plain aggregation, keyed by whether site b misses round 1."""

    def skip_first_round(site, request):
        if (site.name, request.round) == ("b", 1):
            raise OSError
        return handlers.train_round(site, request)

    data_directory = template_directory / "data"
    with use_machine_directories(template_directory), pytest.MonkeyPatch.context() as patch:
        complete_model = simulate_study(data_directory, template_directory / "complete", secure_aggregation=False)
        patch_handler(patch, requests.TrainRound, skip_first_round)
        dropout_model = simulate_study(data_directory, template_directory / "dropout", secure_aggregation=False)
    assert complete_model != dropout_model
    return {False: complete_model, True: dropout_model}


@pytest.fixture
def four_sites(template_directory, plain_models, machine_directory):
    shutil.copytree(template_directory / "cache", machine_directory / "cache", dirs_exist_ok=True)
    return template_directory / "data"


@pytest.fixture
def unsalted_batches(monkeypatch):
    """Give masked rounds the batches of plain rounds, so that only the aggregation differs."""
    compute_update = LocalRounds.compute_update
    monkeypatch.setattr(
        LocalRounds,
        "compute_update",
        lambda self, weights, round_number, _: compute_update(self, weights, round_number),
    )


@pytest.fixture
def masked_updates(monkeypatch):
    """Site a's normalized update in each masked round, with the names of the announced participants."""
    updates, mask_update = [], SecureAggregationClient.mask_update

    def record_update(client, integers):
        if client.site_name == "a":
            # Parameters come first. BatchNorm statistics, which hardly depend on the batches, come last.
            parameters = integers[: len(integers) // 2]
            updates.append(("".join(client.request.site_weights), parameters / np.linalg.norm(parameters)))
        return mask_update(client, integers)

    monkeypatch.setattr(SecureAggregationClient, "mask_update", record_update)
    return updates


@pytest.mark.usefixtures("unsalted_batches")
@pytest.mark.parametrize("strategy", ["fedavg", "fedprox", "fedadam"])
def test_secure_model_equals_plain_model(four_sites, tmp_path, strategy):
    secure_model = simulate_study(four_sites, tmp_path / "secure", strategy=strategy)
    assert secure_model == simulate_study(four_sites, tmp_path / "plain", strategy=strategy, secure_aggregation=False)


def test_unprotectable_study_is_rejected(small_site, tmp_path):
    federation = {"strategy": "fedbn", "secure_aggregation": True}
    with pytest.raises(GlaucofedError, match="fedbn cannot have secure aggregation"):
        glaucofed.simulate(small_site.parent, tmp_path / "run", federation=federation)
    with pytest.raises(GlaucofedError, match="reveals only their sum"):
        glaucofed.simulate(
            small_site.parent, tmp_path / "run", federation={"aggregator": "median", "secure_aggregation": True}
        )
    with pytest.raises(GlaucofedError, match="needs 3 to 255 hospitals"):
        simulate_study(small_site.parent, tmp_path / "run")


@pytest.mark.usefixtures("unsalted_batches")
@pytest.mark.parametrize("stage", Stage.all())
def test_round_survives_dropout(four_sites, plain_models, tmp_path, monkeypatch, stage):
    inject_failure(monkeypatch, "b", stage)
    progress, is_excluded = RecordingProgress(), stage != Stage.UNMASK
    assert simulate_study(four_sites, tmp_path, progress) == plain_models[is_excluded]
    assert any("Round 1: left out b" in line for line in progress.lines) == is_excluded


@pytest.mark.usefixtures("unsalted_batches")
def test_restarted_site_rejoins_same_round(four_sites, plain_models, tmp_path, monkeypatch):
    pending_restarts = ["b"]

    def restart_before_training(site, request):
        if site.name in pending_restarts:
            pending_restarts.clear()
            site.node_context.state.clear()
        return handlers.train_masked(site, request)

    patch_handler(monkeypatch, requests.TrainMasked, restart_before_training)
    assert simulate_study(four_sites, tmp_path) == plain_models[False]
    assert not pending_restarts


def test_resumed_round_repeats_seeded_update(four_sites, tmp_path, monkeypatch, masked_updates):
    interrupt_first_round(four_sites, tmp_path / "resumed", monkeypatch)
    resumed_model = simulate_study(four_sites, tmp_path / "resumed", rounds=1)
    assert resumed_model == simulate_study(four_sites, tmp_path / "uninterrupted", rounds=1)
    assert len(masked_updates) == 3
    assert len({update.tobytes() for _, update in masked_updates}) == 1


@pytest.mark.parametrize("stage", [Stage.SETUP, Stage.COLLECT_MASKED_VECTORS])
def test_changed_participants_get_different_update(four_sites, tmp_path, monkeypatch, masked_updates, stage):
    interrupt_first_round(four_sites, tmp_path, monkeypatch)
    inject_failure(monkeypatch, "d", stage)
    simulate_study(four_sites, tmp_path, rounds=1)
    (first_names, first_update), *_, (last_names, last_update) = masked_updates
    assert (first_names, last_names) == ("abcd", "abc")
    assert first_update @ last_update < 0.9


def test_second_study_with_fewer_sites_needs_policy_consent(four_sites, tmp_path, monkeypatch, masked_updates):
    simulate_study(four_sites, tmp_path / "first", rounds=1)
    three_sites = shutil.copytree(four_sites, tmp_path / "three", ignore=shutil.ignore_patterns("d"))
    policy = SIMULATION_POLICY

    def create_provider(name, _state_directory, progress, load_site):
        return SiteProvider(name, tmp_path / "first/sites" / name, progress, load_site, lambda: policy)

    monkeypatch.setattr("glaucofed_simulations.simulation.SiteProvider", create_provider)
    with pytest.raises(GlaucofedError, match="allow_participant_changes"):
        simulate_study(three_sites, tmp_path / "second")
    assert len(masked_updates) == 1

    policy = SIMULATION_POLICY.model_copy(update={"allow_participant_changes": True})
    simulate_study(three_sites, tmp_path / "second")
    assert masked_updates[0][1] @ masked_updates[1][1] < 0.9


def test_default_bound_leaves_sound_study_unchanged(four_sites, plain_models, tmp_path):
    assert simulate_study(four_sites, tmp_path, secure_aggregation=False, norm_bound_factor=1e9) == plain_models[False]


@pytest.mark.usefixtures("unsalted_batches")
@pytest.mark.parametrize("is_secure", [False, True])
def test_scaled_update_is_left_out_and_named(four_sites, plain_models, tmp_path, monkeypatch, is_secure):
    compute_update = LocalRounds.compute_update

    def compute_scaled_update(self, weights, round_number, salt):
        if (self.split.site_name, round_number) != ("b", 1):
            return compute_update(self, weights, round_number, salt)
        # The reference site misses the round, so it stores no optimizer state.
        return 100 * compute_update(
            replace(self, checkpoint_directory=tmp_path / "unused"), weights, round_number, salt
        )

    monkeypatch.setattr(LocalRounds, "compute_update", compute_scaled_update)
    assert simulate_study(four_sites, tmp_path, secure_aggregation=is_secure) == plain_models[True]
    assert "b was left out of round 1: it gave an update larger than" in (tmp_path / "report.html").read_text()


@pytest.mark.usefixtures("unsalted_batches")
def test_sum_above_total_bound_stops_study_until_fixed(four_sites, plain_models, tmp_path, monkeypatch):
    mask_update = SecureAggregationClient.mask_update

    def mask_scaled_update(client, integers):
        if (client.site_name, client.request.round) == ("b", 2):
            integers[: len(integers) // 2] *= 100
        return mask_update(client, integers)

    with monkeypatch.context() as patch, pytest.raises(GlaucofedError, match=r"Round 2: the sum .* exceeds"):
        patch.setattr(SecureAggregationClient, "mask_update", mask_scaled_update)
        simulate_study(four_sites, tmp_path)
    assert simulate_study(four_sites, tmp_path) == plain_models[False]
