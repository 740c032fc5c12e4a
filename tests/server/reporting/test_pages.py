"""The HTML pages in a browser, for a study whose site, image and run names contain markup."""

import csv
import shutil
from xml.etree import ElementTree

import pandas as pd
import pytest
from playwright.sync_api import sync_playwright

import glaucofed
from glaucofed_common.models.model_file import read_card
from support.cli import run_command
from support.machines import use_machine_directories
from support.studies import create_test_study

MARKUP_NAME = "<b>&=1+1"


@pytest.fixture(scope="module")
def markup_run(shared_data_directory, run_template, tmp_path_factory):
    directory = tmp_path_factory.mktemp("markup")
    shutil.copytree(run_template / "cache", directory / "cache")
    shutil.copytree(shared_data_directory / "north", directory / "data/north")
    site_directory = shutil.copytree(shared_data_directory / "small", directory / "data" / MARKUP_NAME)
    for path in list(site_directory.glob("*/*.jpg")):
        path.rename(path.with_name(f"{path.stem}{MARKUP_NAME}.jpg"))
    with use_machine_directories(directory):
        return glaucofed.simulate(directory / "data", directory / MARKUP_NAME, study=create_test_study())


@pytest.fixture(scope="module")
def browser():
    executable = shutil.which("chromium") or shutil.which("chromium-browser") or shutil.which("google-chrome")
    if not executable:
        pytest.skip("no Chromium on PATH")
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=executable, args=["--disable-quic"])


def open_page(browser, path):
    """Also check that the page loads no other resource, logs no error, fits the viewport and escapes MARKUP_NAME."""
    page, events = browser.new_page(viewport={"width": 1000, "height": 900}, offline=True), []
    page.on("request", lambda request: events.append(request.url.partition(":")[0]))
    page.on("console", lambda message: events.append(message.text))
    page.goto(path.as_uri())
    assert [event for event in events if event != "data"] == ["file"]
    assert page.evaluate("document.documentElement.scrollWidth") <= 1000
    assert page.locator("b, script").count() == 0
    assert MARKUP_NAME in page.inner_text("body")
    return page


def test_report_renders(browser, markup_run):
    page = open_page(browser, markup_run.directory / "report.html")
    assert page.inner_text("#answer").startswith("Was federating worth it?")
    assert page.locator("#answer p").count() == 1
    assert "Did federation match pooling" in page.inner_text("#conclusions")
    gains = pd.read_csv(markup_run.directory / "gains.csv").set_index(["arm", "tested_at", "site"])["value"]
    _, *rows = page.locator("#gains tr").all()
    for row, site in zip(rows, (MARKUP_NAME, "north", "(mean)"), strict=True):
        expected = [f"{gains[*key, site]:+.3f}" for key in (("finetuned", "home"), ("federated", "other members"))]
        assert [text.split()[0] for text in row.locator("td").all_inner_texts()] == expected
    results = {
        result.metric: result.value
        for result in markup_run.results
        if (result.arm, result.site) == ("local", MARKUP_NAME)
    }
    assert (
        page.locator(".confusion").first.inner_text().split()
        == (
            "local Decision glaucoma normal True label glaucoma {true_positives} {false_negatives} "
            "normal {false_positives} {true_negatives}"
        )
        .format(**results)
        .split()
    )
    assert page.locator("#answer").bounding_box()["y"] < 250
    assert page.locator("img, image").count() == 0
    figures = page.locator("svg").all()
    assert len(figures) == 6
    assert all(figure.bounding_box()["height"] > 100 and MARKUP_NAME in figure.text_content() for figure in figures)
    assert ".jpg" not in page.content()
    assert page.pdf().startswith(b"%PDF")


def test_site_report_renders(browser, markup_run):
    page = open_page(browser, markup_run.directory / "sites" / MARKUP_NAME / "report.html")
    widths = page.evaluate("[...document.images].map(image => image.naturalWidth)")
    assert len(widths) >= 4
    assert set(widths) == {160}
    assert f"{MARKUP_NAME}.jpg" in page.inner_text("figcaption")


def test_site_report_lists_every_error_and_the_threshold(browser, markup_run):
    directory = markup_run.directory / "sites/north"
    page = browser.new_page(offline=True)
    page.goto((directory / "report.html").as_uri())
    errors = pd.read_csv(directory / "predictions.csv").query("label != decision")
    assert len(errors) > 0
    for arm, model_path in {"local": "local", "federated": "../../models/core", "finetuned": "finetuned"}.items():
        section = page.locator("section, details", has_text=f"Every error of the {arm} model")
        files = section.locator("td:first-child").all_text_contents()
        assert sorted(files) == sorted(errors[errors["arm"] == arm]["file"])
        threshold = read_card(directory / f"{model_path}.safetensors").operating_point.threshold
        assert page.locator("#models tr", has_text=arm).locator("td").nth(2).inner_text() == f"{threshold:.3f}"


def test_comparison_renders(browser, markup_run, finished_run, tmp_path):
    output_path = tmp_path / "comparison.html"
    assert run_command("report", markup_run.directory, finished_run.directory, "--out", output_path).returncode == 0
    text = open_page(browser, output_path).inner_text("body")
    assert "on the same patients at north, so the differences below are paired" in text
    assert f"not tested on the same patients at {MARKUP_NAME}, small, south" in text
    results = markup_run.results + finished_run.results
    assert all(f"{result.value:.3f}" in text for result in results if result.metric == "auc")


def test_tables_and_svg_files_preserve_site_name(markup_run):
    for table, column in [("results", "site"), ("comparisons", "site"), ("matrix", "tested_at")]:
        with (markup_run.directory / f"{table}.csv").open() as file:
            assert MARKUP_NAME in {row[column] for row in csv.DictReader(file)}
    figure_paths = list((markup_run.directory / "figures").glob("*.svg"))
    assert len(figure_paths) == 6
    assert all(MARKUP_NAME in "".join(ElementTree.parse(path).getroot().itertext()) for path in figure_paths)
