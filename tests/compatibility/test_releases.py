"""Files that released versions wrote still open whole. See README.md."""

import csv
import hashlib
import json
import os
import re
import tarfile
import tomllib
from contextlib import ExitStack
from pathlib import Path

import pytest

import glaucofed
from glaucofed.cli import app
from glaucofed_client.discs.methods import FINDERS
from glaucofed_client.photographs.crops import make_crop
from support.processes import ForkedProcess, find_free_port

ARCHIVE_DIRECTORY = Path(__file__).parent
SITE_DIRECTORIES = {"north": "hospitals/north", "south": "hospitals/south", "west": "west"}
CORE_MODEL = "finished/models/core.safetensors"
PROBABILITY_TOLERANCE = 1e-3

all_releases = pytest.mark.parametrize("release", ["0.1.0", "0.2.0"], indirect=True)
latest_release = pytest.mark.parametrize("release", ["0.2.0"], indirect=True)


class Release:
    """The files of one release, extracted into `path`, with the inputs that they were made from in `path/inputs`."""

    def __init__(self, version, path):
        self.path, self.inputs = path, path / "inputs"
        for name, directory in ((version, self.path), ("inputs", self.inputs)):
            with tarfile.open(ARCHIVE_DIRECTORY / f"{name}.tar.xz") as archive:
                archive.extractall(directory, filter="tar")
        # The releases name a site's record directory by a hash of the absolute path of its data directory.
        for records in list(path.glob("state*/hospitals/*")):
            data_directory = (self.inputs / SITE_DIRECTORIES[records.name]).resolve()
            records.rename(records.with_name(hashlib.sha256(os.fsencode(data_directory)).hexdigest()[:16]))
        self.expected = json.loads((path / "expected.json").read_text())
        self.machine = glaucofed.Machine(state=path / "state", weights=self.inputs / "weights.safetensors")

    def run_simulation(self, run_name, **settings):
        study = self.inputs / "simulated.toml"
        return glaucofed.simulate(
            self.inputs / "hospitals", self.path / run_name, study=study, machine=self.machine, **settings
        )

    def read_json(self, name):
        return json.loads((self.path / name).read_text())

    def read_csv(self, name, columns=None):
        with (self.path / name).open(encoding="utf-8-sig") as file:
            return [{column: row[column] for column in columns or row} for row in csv.DictReader(file)]

    def predict_images(self, model):
        rows = glaucofed.predict(self.path / model, self.inputs / "images", machine=self.machine)
        return {Path(row.file).name: row for row in rows}


class RoundRecorder(glaucofed.Progress):
    def __init__(self):
        self.completed_rounds = []

    def update(self, task, done, total):
        if task.endswith("core model"):
            self.completed_rounds.append(done)


@pytest.fixture
def release(request, tmp_path):
    return Release(request.param, tmp_path)


def assert_rows_preserved(release, name, released_rows):
    """Later versions may add rows and columns to a table."""
    rows = release.read_csv(name, columns=released_rows[0])
    assert released_rows
    assert [row for row in released_rows if row not in rows] == []


@all_releases
def test_every_model_gives_the_released_predictions(release):
    assert len(release.expected["predictions"]) >= 6
    for model, expected in release.expected["predictions"].items():
        rows = release.predict_images(model)
        for name, (probability, decision) in expected.items():
            assert rows[name].probability == pytest.approx(probability, abs=PROBABILITY_TOLERANCE), (model, name)
            assert rows[name].decision == decision, (model, name)


@all_releases
def test_image_digests_are_unchanged(release):
    study, expected = glaucofed.Study(), release.expected["digests"]
    localizer = FINDERS[study.localizer]()
    crops = {name: make_crop(release.inputs / "images" / name, localizer, study.crop_diameters) for name in expected}
    assert len(expected) >= 6
    assert {name: crop.digest for name, crop in crops.items()} == expected


@all_releases
def test_new_run_has_the_released_split(release):
    """The releases used ungradable images. The tests that resume their runs check the data fingerprints."""
    release.run_simulation("new", arms=["federated"], federation={"rounds": 1})
    for site in ("north", "south"):
        table, released_rows = f"new/sites/{site}/splits.csv", release.read_csv(f"finished/sites/{site}/splits.csv")
        ungradable_files = {row["file"] for row in release.read_csv(table) if row["status"].startswith("ungradable")}
        assert len(ungradable_files) < 0.2 * len(released_rows)
        assert_rows_preserved(release, table, [row for row in released_rows if row["file"] not in ungradable_files])


@all_releases
def test_site_records_still_exclude_the_patients_that_a_model_saw(release):
    model, site = release.path / CORE_MODEL, release.inputs / "hospitals/north"
    assert sorted(glaucofed.patients_seen(model, site, machine=release.machine)) == release.expected["patients_seen"]


@all_releases
def test_finished_run_keeps_its_results_and_models(release):
    results = release.read_csv("finished/results.csv")
    models = {path: path.read_bytes() for path in (release.path / "finished").rglob("*.safetensors")}
    for rebuild in (lambda: glaucofed.report(release.path / "finished"), lambda: release.run_simulation("finished")):
        (release.path / "finished/results.csv").unlink()
        rebuild()
        assert_rows_preserved(release, "finished/results.csv", results)
    assert [path for path, content in models.items() if path.read_bytes() != content] == []


@all_releases
def test_interrupted_run_resumes_under_its_original_settings(release):
    settings = tomllib.loads((release.path / "interrupted/study.toml").read_text())
    with pytest.raises(glaucofed.GlaucofedError, match="seed"):
        release.run_simulation("interrupted", seed=1)
    recorder = RoundRecorder()
    outcome = release.run_simulation("interrupted", progress=recorder)
    assert recorder.completed_rounds == [1, 2, 3]
    assert {result.arm for result in outcome.results} == {"local", "centralized", "federated", "finetuned"}
    resumed_settings = tomllib.loads((release.path / "interrupted/study.toml").read_text())
    for key, value in settings.items():
        assert (
            value.items() <= resumed_settings[key].items()
            if isinstance(value, dict)
            else value == resumed_settings[key]
        )
    assert {row.status for row in release.predict_images("interrupted/models/core.safetensors").values()} == {"ok"}


@latest_release
def test_finished_deployed_run_keeps_its_results(release):
    results = release.read_csv("deployed-finished/results.csv")
    (release.path / "deployed-finished/results.csv").unlink()
    glaucofed.report(release.path / "deployed-finished")
    assert_rows_preserved(release, "deployed-finished/results.csv", results)


@latest_release
def test_deployment_resumes_and_its_spent_privacy_budget_still_counts(release):
    path, port = release.path, find_free_port()
    coordinator = path / "coordinator"
    # The server's certificate lasts 397 days, and the released port may be in use.
    app(["server", "renew", str(coordinator), "--port", str(port)], standalone_mode=False)
    for kit in path.glob("*.kit"):
        kit.write_text(re.sub(r"(?m)^port = \d+$", f"port = {port}", kit.read_text()))
    with pytest.raises(glaucofed.GlaucofedError, match="revoked"):
        app(["server", "register", str(coordinator), "north", f"{path}/state-revoked/site.pub"], standalone_mode=False)

    with ExitStack() as stack:

        def start_process(name, *arguments):
            process = ForkedProcess(path / f"{name}.log", *arguments)
            stack.callback(process.kill_and_wait)
            return process

        def start_client(job, site):
            options = "--data", release.inputs / SITE_DIRECTORIES[site], "--state", path / f"state-{site}"
            return start_process(f"{job}-{site}", "client", job, path / f"{site}.kit", *options)

        def start_study(name):
            options = "--study", release.inputs / "private.toml", "--weights", release.machine.weights
            return start_process(name, "server", "run", coordinator, "--out", path / name, *options)

        start_process("server", "server", "start", coordinator, "--listen", "127.0.0.1").wait_for_output("Serving")
        assert (
            f"epsilon {release.expected['epsilon_spent']['north']:.2f} spent"
            in start_client("check", "north").wait_for_exit()
        )
        for site in SITE_DIRECTORIES:
            start_client("start", site)
        start_study("deployed-interrupted").wait_for_exit()
        assert {
            row.status for row in release.predict_images("deployed-interrupted/models/core.safetensors").values()
        } == {"ok"}

        # A third study, at epsilon 4, would fit the epsilon_limit of 7 if the released charges were lost.
        assert "privacy budget" in start_study("refused").wait_for_exit(exit_code=1)
        assert not (path / "refused/models/core.safetensors").exists()
