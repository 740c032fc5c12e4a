"""A site that loses its state directory either reproduces its split or rejects the run."""

import shutil

import pytest

import glaucofed
from glaucofed_client.data.site import Site
from glaucofed_client.runtime.node import Node
from glaucofed_client.runtime.state_directory import StateDirectory
from glaucofed_common.core.progress import SILENT
from glaucofed_common.core.storage import write_atomically
from glaucofed_common.deployment.kit import Kit
from glaucofed_common.models.card import RunContext
from glaucofed_common.settings.trials import Trial
from glaucofed_common.wire.replies import Done, Failure
from glaucofed_common.wire.requests import FinishTrial
from glaucofed_server.federation.membership import Membership
from glaucofed_server.federation.site_pool import SitePool
from glaucofed_server.reporting.shared_summary import render_shared_summary
from glaucofed_server.runs.costs import CostTracker
from glaucofed_server.runs.run_directory import RunDirectory
from glaucofed_simulations.engines.in_process import InProcessGrid, assign_node_ids
from glaucofed_simulations.synthetic.eyes import Camera
from glaucofed_simulations.synthetic.sites import SyntheticSite
from support.studies import create_test_study

STUDY = create_test_study(arms=["local"], federation={"rounds": 1}, training={"steps_per_round": 1})
RUN_ID, OTHER_RUN_ID = "0" * 16, "1" * 16


class InProcessDeployment:
    """One site's node and a coordinator's site pool, connected in this process."""

    def __init__(self, directory):
        self.directory, self.state_directory = directory, StateDirectory(directory / "state")
        camera = Camera(disc_fraction=0.22, crops_to_disc=True)
        synthetic_site = SyntheticSite(name="site", patient_count=24, camera=camera, layout="anonymous directories")
        machine = glaucofed.Machine(device="cpu", state=self.state_directory.path)
        self.site = Site("site", synthetic_site.write_files(directory / "data"), machine)
        self.start_client()
        # The first split covers half of the images, so the stored split differs from a new split of all of them.
        moved_paths = {path: directory / path.name for path in sorted(self.site.data_directory.glob("*/*"))[::2]}
        for path, temporary_path in moved_paths.items():
            path.rename(temporary_path)
        self.site.load_dataset(STUDY).create_partition(STUDY)
        for path, temporary_path in moved_paths.items():
            temporary_path.rename(path)

    def start_client(self):
        self.state_directory.create_missing_files()
        self.node = Node(
            Kit.model_construct(site="site"), self.site, self.state_directory, SILENT, render_shared_summary
        )

    def create_site_pool(self, run_id=RUN_ID):
        grid = InProcessGrid(lambda message, _: self.node.handle_message(message), 1)
        run_directory = RunDirectory(self.directory / run_id)
        return SitePool(
            grid,
            Membership(assign_node_ids(["site"])),
            CostTracker(run_directory.costs_path),
            RunContext(run=run_id, study=STUDY),
            run_directory.get_descriptions_path(Trial()),
        )


@pytest.fixture
def deployment(tmp_path):
    return InProcessDeployment(tmp_path)


def finish_trial(site_pool):
    return dict(site_pool.send_requests({"site": FinishTrial(context=site_pool.context)}, Done))["site"]


@pytest.mark.parametrize(
    ("deleted_path", "expected"),
    [("", Failure.STATE_LOST), ("runs", Failure.STATE_LOST), ("hospitals", Failure.DATA_CHANGED)],
)
def test_run_is_rejected_until_state_is_restored(deployment, tmp_path, deleted_path, expected):
    site_pool, state_path = deployment.create_site_pool(), deployment.state_directory.path
    assert site_pool.fetch_descriptions() == {}
    backup_directory = shutil.copytree(state_path, tmp_path / "backup")
    shutil.rmtree(state_path / deleted_path)
    deployment.start_client()
    assert finish_trial(site_pool).failure == expected
    assert deployment.create_site_pool().fetch_descriptions()["site"].failure == expected
    assert deployment.create_site_pool(OTHER_RUN_ID).fetch_descriptions() == {}
    assert finish_trial(site_pool).failure == expected

    shutil.copytree(backup_directory, state_path, dirs_exist_ok=True)
    deployment.start_client()
    assert finish_trial(site_pool) == Done()
    assert deployment.create_site_pool().fetch_descriptions() == {}


def test_running_client_rejects_run_with_deleted_record(deployment):
    site_pool = deployment.create_site_pool()
    assert site_pool.fetch_descriptions() == {}
    shutil.rmtree(deployment.state_directory.runs_directory)
    assert finish_trial(site_pool).failure == Failure.STATE_LOST


def test_purge_deletes_checkpoints_and_keeps_run_resumable(deployment):
    assert deployment.create_site_pool().fetch_descriptions() == {}
    checkpoint_path = deployment.state_directory.path / "finetuning/job/finetuned.checkpoint"
    write_atomically(checkpoint_path, bytes(100))
    assert list(deployment.state_directory.path.rglob("signatures-*"))
    assert deployment.state_directory.purge_patient_data() == 100
    assert not list(deployment.state_directory.path.rglob("*.sqlite"))
    assert not checkpoint_path.exists()
    deployment.start_client()
    assert deployment.create_site_pool().fetch_descriptions() == {}


def test_simulation_resumes_only_with_same_split(deployment, tmp_path):
    def read_split_table(run_name):
        return (tmp_path / run_name / "sites/site/splits.csv").read_text()

    def simulate_and_read_split(run_name):
        glaucofed.simulate(tmp_path / "data", tmp_path / run_name, study=STUDY, machine=deployment.site.machine)
        return read_split_table(run_name)

    original_split = simulate_and_read_split("before")
    shutil.rmtree(deployment.state_directory.path)
    with pytest.raises(glaucofed.GlaucofedError, match=r"site changed.*state directory was lost"):
        simulate_and_read_split("before")
    assert read_split_table("before") == original_split

    new_split = simulate_and_read_split("after")
    shutil.rmtree(deployment.state_directory.path)
    assert simulate_and_read_split("after") == new_split != original_split
