"""Downloads from a loopback HTTP server."""

import hashlib
import threading
from dataclasses import replace
from functools import partial
from http.server import HTTPServer, SimpleHTTPRequestHandler
from zipfile import ZipFile

import pytest

from glaucofed_client.datasets.catalog import select_datasets
from glaucofed_client.datasets.dataset import Download
from glaucofed_client.datasets.downloads import fetch_datasets
from glaucofed_common import VERSION
from glaucofed_common.core.errors import GlaucofedError
from support.progress import RecordingProgress
from support.public_datasets import DATASET_FILES


@pytest.fixture
def serve_dataset(tmp_path, monkeypatch):
    """Yield a function that serves `files` as a zip archive on loopback, and returns HRF with that URL."""
    monkeypatch.setenv("NO_PROXY", "127.0.0.1")
    with HTTPServer(("127.0.0.1", 0), partial(SimpleHTTPRequestHandler, directory=tmp_path)) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()

        def serve_archive(files=DATASET_FILES["hrf"], name="all.zip", checksum=None):
            with ZipFile(tmp_path / "all.zip", "w") as archive:
                for file in files:
                    archive.writestr(file, "")
            checksum = checksum or f"md5:{hashlib.md5((tmp_path / 'all.zip').read_bytes()).hexdigest()}"
            download = Download(f"http://127.0.0.1:{server.server_port}/{name}", checksum if name else None)
            return replace(*select_datasets(["HRF"]), download=download)

        yield serve_archive
        server.shutdown()


def test_fetch_sends_user_agent(tmp_path, serve_dataset, monkeypatch):
    user_agents = []
    monkeypatch.setattr(
        SimpleHTTPRequestHandler, "log_request", lambda handler, *_: user_agents.append(handler.headers["User-Agent"])
    )
    fetch_datasets([serve_dataset()], tmp_path / "data", RecordingProgress())
    assert user_agents == [f"glaucofed/{VERSION}"]


def test_fetch_extracts_once_and_reports_manual_datasets(tmp_path, serve_dataset):
    data_directory, progress, updates = tmp_path / "data", RecordingProgress(), []
    progress.update = lambda *update: updates.append(update)
    with pytest.raises(
        GlaucofedError, match=r"origa: It has no open, direct link\. Ask .* Unpack the files into .*origa"
    ):
        fetch_datasets([*select_datasets(["origa"]), serve_dataset()], data_directory, progress)
    assert [path.name for path in data_directory.iterdir()] == ["hrf"]
    assert "15 glaucoma and 15 normal" in progress.lines[0]
    assert updates == [("hrf: downloading, in MB", 1, 1)]
    assert fetch_datasets([serve_dataset(name="gone.zip")], data_directory, progress) == [data_directory / "hrf"]
    (data_directory / "hrf/images/01_g.jpg").unlink()
    with pytest.raises(GlaucofedError, match=r"(?s)has 14 glaucoma.*was not modified"):
        fetch_datasets([serve_dataset()], data_directory, progress)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"name": "gone.zip"}, "404"),
        ({"name": ""}, "not a zip file"),
        ({"checksum": f"md5:{32 * '0'}"}, "does not match"),
        ({"files": list(DATASET_FILES["hrf"])[1:]}, "14 glaucoma and 15 normal photographs, where 15 and 15"),
        ({"files": ["readme.txt"]}, "not in the published layout"),
    ],
)
def test_failed_download_leaves_no_files(tmp_path, serve_dataset, arguments, message):
    with pytest.raises(GlaucofedError, match=f"(?s){message}.*manually"):
        fetch_datasets([serve_dataset(**arguments)], tmp_path / "data", RecordingProgress())
    assert not any((tmp_path / "data").iterdir())
