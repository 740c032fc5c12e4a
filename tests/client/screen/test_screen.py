"""The screening page and its server."""

import base64
import hashlib
import os
import re
import shutil
import signal
import socket
import subprocess
import sys
from contextlib import closing
from http.client import HTTPConnection
from types import SimpleNamespace

import pandas as pd
import pytest
from PIL import Image
from playwright.sync_api import expect, sync_playwright

import glaucofed
from glaucofed_client.imaging.errors import ImageRejection
from glaucofed_client.screen.app import MAX_UPLOAD_BYTES
from support.images import write_eye_image

MARKUP_FILE_NAME = '=<b>"é", & 1.jpg'
DROP_FILE_SCRIPT = """([name, content]) => {
    const dataTransfer = new DataTransfer();
    dataTransfer.items.add(new File([Uint8Array.from(atob(content), (character) => character.charCodeAt(0))], name));
    document.querySelector("#drop").dispatchEvent(new DragEvent("drop", { dataTransfer, bubbles: true }));
}"""


@pytest.fixture(scope="module")
def model_path(run_template):
    return run_template / "run/models/core.safetensors"


@pytest.fixture(scope="module")
def server(model_path, tmp_path_factory):
    """A `glaucofed screen` process. On teardown it must exit cleanly on SIGINT, and must have written no file."""
    home_directory = tmp_path_factory.mktemp("home")
    environment = dict.fromkeys(("HOME", "TMPDIR", "GLAUCOFED_CACHE", "GLAUCOFED_STATE"), str(home_directory))
    arguments = [sys.executable, "-m", "glaucofed", "screen", model_path]
    pipe_options = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    with subprocess.Popen(arguments, cwd=home_directory, env=os.environ | environment, **pipe_options) as process:
        try:
            match = next(filter(None, (re.search(r"http://127\.0\.0\.1:(\d+)/", line) for line in process.stdout)))
            yield SimpleNamespace(url=match[0], port=int(match[1]))
            process.send_signal(signal.SIGINT)
            assert (process.communicate(timeout=30)[1], process.returncode) == ("The page is no longer served.\n", 0)
        finally:
            process.kill()
    assert not [path for path in home_directory.rglob("*") if path.is_file()]


def post_upload(server, headers, body=b"not an image"):
    """Return the status code of the response."""
    with closing(HTTPConnection("127.0.0.1", server.port, timeout=60)) as connection:
        connection.request("POST", "/score", body, headers)
        return connection.getresponse().status


@pytest.fixture(scope="module")
def browser():
    browser_path = shutil.which("chromium") or shutil.which("chromium-browser") or shutil.which("google-chrome")
    if not browser_path:
        pytest.skip("no Chromium on PATH")
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=browser_path, args=["--disable-quic"])


def test_page_matches_predict(server, browser, model_path, tmp_path):
    dropped_path, selected_path, blue_path = tmp_path / "a.png", tmp_path / MARKUP_FILE_NAME, tmp_path / "b.jpg"
    write_eye_image(dropped_path, 1, glaucoma=True)
    write_eye_image(selected_path, 2)
    Image.new("RGB", (400, 400), (30, 90, 200)).save(blue_path)
    *rows, rejected_row = glaucofed.predict(model_path, [dropped_path, selected_path, blue_path])
    recommendations = [*({"glaucoma": "refer", "normal": "no referral"}[row.decision] for row in rows), "retake"]
    page, requested_urls = browser.new_page(viewport={"width": 600, "height": 960}, has_touch=True), []
    page.on("request", lambda request: requested_urls.append(request.url))
    assert "default-src 'none'" in page.goto(server.url).headers["content-security-policy"]
    page.set_input_files("input", [selected_path, blue_path])
    page.evaluate(DROP_FILE_SCRIPT, [dropped_path.name, base64.b64encode(dropped_path.read_bytes()).decode()])
    expect(page.locator("#download")).to_be_enabled(timeout=120_000)
    expect(page.locator("section h2")).to_contain_text(["Upload 2: 1 file", "Upload 1: 2 files"])
    assert page.locator("h3").all_inner_texts() == [dropped_path.name, MARKUP_FILE_NAME, blue_path.name]
    assert page.locator(".recommendation").all_text_contents() == recommendations
    *details, reason = page.locator(".details").all_text_contents()
    for text, row in zip(details, rows, strict=True):
        assert float(re.search(r"([\d.]+)%", text)[1]) == pytest.approx(100 * row.probability, abs=0.11)
        assert f"ratio: {row.vertical_cdr:.2f}" in text
    assert reason == f"{rejected_row.status}. {ImageRejection(rejected_row.status).retake_hint}"
    expect(page.locator("article img").first).to_have_js_property("naturalHeight", 448)
    assert page.evaluate("document.documentElement.scrollWidth") <= 600

    with page.expect_download() as download:
        page.tap("#download")
    table = pd.read_csv(download.value.path()).iloc[[2, 0, 1]]
    assert list(table["file"]) == [dropped_path.name, f"'{MARKUP_FILE_NAME}", blue_path.name]
    assert list(table["recommendation"]) == recommendations
    assert list(table["probability"][:2]) == pytest.approx([row.probability for row in rows], abs=1e-4)

    page.emulate_media(media="print")
    printed_text = page.inner_text("body")
    assert re.search(r"Printed \d{4}-\d\d-\d\d \d\d:\d\d", printed_text)
    assert hashlib.sha256(model_path.read_bytes()).hexdigest()[:12] in printed_text
    assert "This is not a diagnosis" in printed_text
    assert "Clear" not in printed_text
    assert all(url.startswith((server.url, "data:", "blob:")) for url in requested_urls)


def test_keyboard_uploads_and_clears(server, browser, tmp_path):
    (tmp_path / "a.jpg").write_bytes(b"not an image")
    page = browser.new_page()
    page.goto(server.url)
    with page.expect_file_chooser() as chooser:
        page.keyboard.press("Tab")
        page.keyboard.press("Space")
    chooser.value.set_files(tmp_path / "a.jpg")
    expect(page.get_by_role("status")).to_have_text("1 retake", timeout=120_000)
    for key in ("Tab", "Tab", "Tab", "Enter"):
        page.keyboard.press(key)
    expect(page.locator("section")).to_have_count(0)
    expect(page.locator("input")).to_be_focused()
    expect(page.locator("#download")).to_be_disabled()


def test_invalid_image_is_rejected(server):
    assert post_upload(server, {"Origin": server.url.rstrip("/")}) == 422
    assert post_upload(server, {}, b"") == 422


def test_foreign_host_and_origin_are_rejected(server):
    assert post_upload(server, {"Host": f"other.invalid:{server.port}"}) == 403
    assert post_upload(server, {"Origin": "http://other.invalid"}) == 403
    assert post_upload(server, {"Origin": "null"}) == 403


def test_oversized_upload_is_rejected(server):
    assert post_upload(server, {"Content-Length": str(MAX_UPLOAD_BYTES + 1)}) == 413
    assert post_upload(server, {}, (bytes(10**6) for _ in range(MAX_UPLOAD_BYTES // 10**6 + 1))) == 413


def test_port_in_use_raises_error(model_path):
    with socket.create_server(("127.0.0.1", 0)) as listener, pytest.raises(glaucofed.GlaucofedError, match="--port"):
        glaucofed.screen(model_path, port=listener.getsockname()[1])
