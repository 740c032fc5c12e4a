"""The settings of a deployed run that is started again before any training."""

import numpy as np
import pytest

from glaucofed import GlaucofedError
from glaucofed_client.runtime.state_directory import StateDirectory
from glaucofed_common.models.starting_point import StartingPoint
from glaucofed_server.runs.run_directory import RunDirectory
from glaucofed_server.runtime.coordinator_directory import CoordinatorDirectory
from glaucofed_server.runtime.deployed_run import Federation
from glaucofed_server.runtime.deployed_study import DeployedStudy
from support.progress import RecordingProgress


@pytest.mark.parametrize(
    ("settings", "expected_note"),
    [({}, "keeps its own settings"), ({"privacy": {"epsilon": 4}}, "restarts with other settings")],
)
def test_untrained_run_changes_only_on_request(tmp_path, settings, expected_note):
    coordinator, state_directory = CoordinatorDirectory(tmp_path / "coordinator"), StateDirectory(tmp_path / "state")
    coordinator.initialize_federation("127.0.0.1", 18443)
    coordinator.add_site("north", tmp_path / "north.kit")
    state_directory.create_missing_files()
    coordinator.register_key("north", state_directory.public_key_path)
    run_directory, progress = RunDirectory(tmp_path / "run"), RecordingProgress()
    deployed_study = DeployedStudy(Federation(coordinator, 1, 1, progress), StartingPoint())
    private_study = deployed_study._create_studies(run_directory, {"privacy": {"epsilon": 8}})[""]
    run_directory.initialize_run(private_study, {}, np.zeros(1, np.float32), "cpu")
    with pytest.raises(GlaucofedError, match="not running"):
        deployed_study.run_studies(run_directory.path, settings)
    (note,) = progress.lines
    assert expected_note in note
    assert f"privacy.epsilon = {4.0 if settings else 8.0}" in note
    assert run_directory.manifest_path.exists() == (not settings)
