"""Approval, site selection, protocol versions and the delivery of results, in one deployment of real processes."""

import csv
import json
from contextlib import closing

import pytest

from glaucofed import GlaucofedError
from glaucofed_server.reporting.shared_summary import render_shared_summary, serialize_shared_summary
from support.processes import Deployment, ForkedProcess, wait_until
from support.studies import create_test_study

STUDY_NAME = "<script>Pilot</script>"
SETTINGS = {
    "arms": ["federated", "finetuned"],
    "training": {"steps_per_round": 2},
    "federation": {"rounds": 1, "quorum": 0.5, "secure_aggregation": False},
}
FAST_RETRY_PATCH = "from glaucofed_server.runtime import grid\ngrid._RETRY_INTERVAL_SECONDS = 1"
HEADER_PATCH = "from glaucofed_common.wire.protocol import RELEASE_HEADERS\nRELEASE_HEADERS[{!r}] = {!r}\n"
OTHER_RELEASE_PATCH = HEADER_PATCH.format("glaucofed-version", "0.0.1")
FULL_DISK_PATCH = """
from glaucofed_client.runtime.study_results import StudyResults
def raise_disk_error(*_):
    raise OSError(28, "No space left on device")
StudyResults.store_model = raise_disk_error
"""


@pytest.fixture(scope="module")
def deployment(shared_data_directory, run_template, tmp_path_factory):
    with closing(Deployment(tmp_path_factory.mktemp("governance"), process_type=ForkedProcess)) as deployment:
        for name, rules in {"north": {"require_approval": True}, "south": {}, "small": {"test_only": True}}.items():
            deployment.enroll_site(shared_data_directory / name, run_template / "cache")
            deployment.edit_policy(name, require_secure_aggregation=False, **rules)
        deployment.start_server()
        deployment.start_clients("north", "small")
        deployment.start_clients("south", patch=OTHER_RELEASE_PATCH)
        yield deployment


def start_study(deployment, run_name, *arguments, **settings):
    study = create_test_study(**SETTINGS | settings)
    return deployment.start_study(run_name, *arguments, study=study, patch=FAST_RETRY_PATCH)


def restart_client(deployment, name, **options):
    deployment.clients[name].kill_and_wait()
    deployment.start_clients(name, **options)
    return deployment.clients[name]


def run_at_north(deployment, *arguments):
    state_path = deployment.get_state_directory("north")
    return deployment.start_command("client", *arguments, "--state", state_path).wait_for_exit()


def read_run_id(run_directory):
    return json.loads((run_directory / "run.json").read_text())["run"]


def get_site_run_directory(deployment, name, run_directory):
    return deployment.get_state_directory(name) / "runs" / read_run_id(run_directory)


@pytest.fixture(scope="module")
def approved_run(deployment):
    """A study of north and south, which south alone would give a quorum. North restarts before and after approving."""
    run_directory = deployment.directory / "pilot"
    study = start_study(deployment, "pilot", name=STUDY_NAME, hospitals=["north", "south"])
    study.wait_for_output("north: it gave no approval yet")
    run_id = read_run_id(run_directory)
    assert "north: it gave no approval yet" in deployment.get_status()
    output = restart_client(deployment, "north").wait_for_output(f"glaucofed client decline {run_id}").output
    assert f'Study {run_id}, "{STUDY_NAME}": pending' in output
    assert "an unmasked update in each round" in output
    assert "an unmasked update in each round" in run_at_north(deployment, "approvals")
    state_path = deployment.get_state_directory("north")
    assert not get_site_run_directory(deployment, "north", run_directory).exists()
    assert not (state_path / "errors.log").exists()
    assert not (run_directory / "costs.json").exists()

    deployment.clients["north"].kill_and_wait()
    assert "approved since" in run_at_north(deployment, "approve", run_id)
    deployment.start_clients("north")
    assert "The results are stored at north, south." in study.wait_for_exit()
    return run_directory


@pytest.fixture(scope="module")
def summary_json(approved_run):
    return (approved_run / "summary.json").read_text()


@pytest.mark.parametrize("name", ["north", "south"])
def test_site_keeps_models_and_report(deployment, approved_run, name):
    directory = get_site_run_directory(deployment, name, approved_run)
    assert (directory / "core.safetensors").read_bytes() == (approved_run / "models/core.safetensors").read_bytes()
    report = (directory / "study-report.html").read_text()
    assert report == (approved_run / "report.html").read_text()
    assert STUDY_NAME not in report
    output = "".join(process.output for process in deployment.processes)
    for file_name in ("core.safetensors", "finetuned.safetensors", "study-report.html", "report.html"):
        assert f": {directory / file_name}\n" in output
        assert (directory / file_name).is_file()


def read_metric(directory, column):
    if not (path := directory / "metrics.csv").exists():
        return []
    return [row[column] for row in csv.DictReader(path.read_text().splitlines()) if row["arm"] == "federated"]


def test_loss_stays_at_site(deployment, approved_run):
    wait_until(lambda: any(read_metric(get_site_run_directory(deployment, "north", approved_run), "loss")), timeout=30)
    assert any(read_metric(approved_run, "validation_auc"))
    assert not any(read_metric(approved_run, "loss"))


def test_unselected_site_receives_nothing(deployment, approved_run, summary_json):
    assert list(json.loads(summary_json)["findings"]) == ["north", "south"]
    assert not get_site_run_directory(deployment, "small", approved_run).exists()


def test_unknown_hospital_is_rejected(deployment):
    output = start_study(deployment, "unknown", hospitals=["nort"]).wait_for_exit(1)
    assert "hospitals lists 'nort'. Choose from: north, small, south." in output


def test_declined_study_fails(deployment):
    study = start_study(deployment, "declined", hospitals=["north"]).wait_for_output("no approval yet")
    assert "declined since" in run_at_north(deployment, "decline")
    assert "north: it gave a rejection, since it has declined" in study.wait_for_exit(1)


def test_other_protocol_version_is_rejected(deployment):
    deployment.clients["small"].kill_and_wait()
    try:
        client = deployment.start_client_command("start", "small", patch=HEADER_PATCH.format("glaucofed-protocol", "0"))
        assert "The protocol versions differ" in client.wait_for_exit(1)
    finally:
        deployment.start_clients("small")


def test_repeated_command_delivers_missing_results(deployment):
    restart_client(deployment, "south", patch=FULL_DISK_PATCH)
    output = start_study(deployment, "late", hospitals=["south"]).wait_for_exit()
    assert "lack the results:\n  south: it gave a file error" in output
    assert "lack the results" in deployment.get_status()
    directory = get_site_run_directory(deployment, "south", deployment.directory / "late")
    assert not (directory / "study-report.html").exists()

    try:
        # Other data than the study's do not prevent the delivery.
        restart_client(deployment, "south", data_directory=deployment.data_directories["small"])
        assert "results are stored at south" in start_study(deployment, "late", hospitals=["south"]).wait_for_exit()
    finally:
        restart_client(deployment, "south", patch=OTHER_RELEASE_PATCH)
    assert (directory / "core.safetensors").exists()
    assert (directory / "study-report.html").exists()


def test_kfold_delivers_final_model_for_each_seed(deployment):
    study_path, sweep_directory = deployment.directory / "kfold.toml", deployment.directory / "kfold"
    study = create_test_study(**SETTINGS, hospitals=["small", "south"], protocol="kfold", folds=2)
    study_path.write_text(study.to_toml().replace("\nseed = 0\n", "\nseed = [0, 1]\n"))
    deployment.start_server_command("run", "--out", sweep_directory, "--study", study_path).wait_for_exit()
    for run_directory in (sweep_directory / "seed=0", sweep_directory / "seed=1"):
        for name in ("small", "south"):
            directory = get_site_run_directory(deployment, name, run_directory)
            (core_path,) = directory.rglob("core.safetensors")
            assert core_path.read_bytes() == (run_directory / "models/core.safetensors").read_bytes()
            assert (directory / "study-report.html").read_text() == (run_directory / "report.html").read_text()
    assert "fine-tuned" not in deployment.clients["small"].output
    assert "This hospital's fine-tuned model" in deployment.clients["south"].output


def test_evaluation_delivers_only_report(deployment, approved_run):
    run_directory = deployment.directory / "evaluation"
    arguments = approved_run / "models/core.safetensors", "--out", run_directory, "--hospital", "small"
    deployment.start_server_command("evaluate", *arguments).wait_for_exit()
    directory = get_site_run_directory(deployment, "small", run_directory)
    assert (directory / "study-report.html").read_text() == (run_directory / "report.html").read_text()
    assert list(directory.rglob("*.safetensors")) == []


def test_received_text_is_escaped(approved_run, summary_json):
    markup = "<img src=x onerror=alert(1)>"
    report = render_shared_summary(summary_json.replace('"south"', f'"{markup}"'), read_run_id(approved_run))
    assert "&lt;img src=x" in report
    assert "<img src=x" not in report


def repeat_bins(values):
    values["findings"]["north"]["performance"]["federated"]["histogram"]["normal"] *= 601


def repeat_sites(values):
    values["findings"] = dict.fromkeys(map(str, range(256)), values["findings"]["north"])


@pytest.mark.parametrize(
    ("edit_values", "expected_message"),
    [
        (lambda values: values.update(html="<p>"), "1 invalid fields"),
        (lambda values: values.update(device="x" * 32_000_000), "characters, and the limit"),
        (lambda values: values["context"].update(run="0" * 16), "belongs to run"),
        (lambda values: values["context"]["study"].update(exact_report=True), "without disclosure control"),
        (repeat_bins, "bins for one class, and the limit is 600"),
        (repeat_sites, "hospitals, and the limit is 255"),
    ],
)
def test_invalid_summary_is_rejected(approved_run, summary_json, edit_values, expected_message):
    values = json.loads(summary_json)
    edit_values(values)
    with pytest.raises(GlaucofedError, match=expected_message):
        render_shared_summary(json.dumps(values), read_run_id(approved_run))


def test_simulated_summary_is_not_shared(finished_run):
    with pytest.raises(GlaucofedError, match="without disclosure control"):
        serialize_shared_summary(finished_run.summary)
