"""The statements of `client check` and of the hospital's guide about a deployment."""

from configparser import ConfigParser
from itertools import islice

import pytest

from glaucofed import Machine
from glaucofed_client.data.site import Site
from glaucofed_client.runtime import preflight
from glaucofed_client.runtime.state_directory import StateDirectory
from glaucofed_common.core.progress import SILENT
from support.images import write_eye_image


@pytest.mark.parametrize("smallest_group", [1, 25])
def test_check_reports_policy_limit_without_assuming_split(tmp_path, monkeypatch, smallest_group):
    for seed, label in enumerate(["glaucoma", "normal"]):
        write_eye_image(tmp_path / "data" / label / f"{seed}.jpg", seed)
    state_directory = StateDirectory(tmp_path / "state")
    state_directory.create_missing_files()
    state_directory.policy_path.write_text(f"smallest_group = {smallest_group}")
    monkeypatch.setattr(preflight, "_check_device", lambda _: "cpu")
    site = Site("site", tmp_path / "data", Machine())
    data_result, _, policy_result = islice(preflight.run_preflight_checks(None, site, state_directory, SILENT), 3)
    assert data_result.passed
    assert "figures" not in data_result.message
    assert f"{smallest_group} or more test patients" in policy_result.message
    assert "depends on the study's split" in policy_result.message


def test_systemd_unit_activates_its_dependencies(pytestconfig):
    guide = (pytestconfig.rootpath / "docs/hospital.md").read_text()
    unit = ConfigParser()
    unit.read_string(guide.split("```ini")[1].split("```")[0])
    assert unit["Unit"]["Wants"] == unit["Unit"]["After"] == "network-online.target time-sync.target"
