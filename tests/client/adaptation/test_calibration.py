"""`calibrate`, and the results of `evaluate` by patient."""

import shutil

import numpy as np
import pandas as pd
import pytest
from scipy.special import expit, ndtr
from scipy.stats import binomtest
from typer.testing import CliRunner

import glaucofed
from glaucofed.cli import app
from glaucofed_client.adaptation.operating_points import estimate_fraction, fit_target_operating_point, project_workload
from glaucofed_common.models.card import CalibrationTarget
from glaucofed_common.models.model_file import read_card, read_weights
from glaucofed_common.statistics.scores import Scores
from support.split_sites import read_sheet, read_split_table, set_split_column, write_sheet

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")


def create_normal_scores(rng, class_size):
    """The logits of the two classes are N(1, 1) and N(-1, 1)."""
    is_positive = np.arange(2 * class_size) < class_size
    return Scores(rng.normal(np.where(is_positive, 1, -1)), is_positive, np.arange(2 * class_size))


@pytest.mark.parametrize("metric", ["sensitivity", "specificity"])
def test_threshold_meets_target_on_new_patients(metric):
    rng, target, values = np.random.default_rng(0), CalibrationTarget(metric=metric, value=0.9, prevalence=0.03), []
    for _ in range(100):
        point = fit_target_operating_point(create_normal_scores(rng, 20), target)
        boundary = (
            np.log(point.threshold / (1 - point.threshold)) - point.calibration.intercept
        ) / point.calibration.slope
        values.append(ndtr(1 - boundary if metric == "sensitivity" else 1 + boundary))
    assert 0.885 < np.mean(values) < 0.93


def test_probabilities_follow_prevalence():
    scores = create_normal_scores(np.random.default_rng(0), 2000)
    point = fit_target_operating_point(scores, CalibrationTarget(metric="sensitivity", value=0.9, prevalence=0.03))
    probabilities = expit(point.calibrate_logits(scores.logits))
    assert np.average(probabilities, weights=np.where(scores.is_positive, 0.03, 0.97)) == pytest.approx(0.03, rel=0.1)


def test_workload_intervals_cover_population_values():
    rng, covered_counts = np.random.default_rng(0), np.zeros(2)
    for _ in range(500):
        workload = project_workload(*(estimate_fraction(rng.random(n) < p) for n, p in ((40, 0.9), (80, 0.8))), 0.1)
        covered_counts += [e.low <= x <= e.high for e, x in ((workload.referrals, 270), (workload.missed_cases, 10))]
    assert np.all(abs(covered_counts / 500 - 0.95) < 0.03)


def test_command_sets_threshold_and_records_patients(core_path, new_site, tmp_path):
    site, output_path = shutil.copytree(new_site, tmp_path / "site"), tmp_path / "calibrated.safetensors"
    set_split_column(site, test=4)
    arguments = ["calibrate", core_path, site, "--out", output_path, "--specificity", "0.75", "--prevalence", "0.03"]
    output = CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False).output
    assert np.array_equal(read_weights(core_path)[0], read_weights(output_path)[0])
    assert read_card(output_path).lineage[0] == read_card(core_path).provenance
    sheet = read_sheet(site).set_index("patient")[4:]
    sheet["is_referred"] = pd.Series(
        {r.patient: r.recommendation == "refer" for r in glaucofed.refer(output_path, site)}
    )
    rates = sheet.groupby("label")["is_referred"].mean()
    assert rates["normal"] == 1 / 8
    printed = {line[:31].strip(): line[31:].split()[0] for line in output.splitlines() if line.endswith(")")}
    assert float(printed["referrals"]) == pytest.approx(30 * rates["glaucoma"] + 970 / 8, abs=0.06)
    assert float(printed["missed cases"]) == pytest.approx(30 * (1 - rates["glaucoma"]), abs=0.06)
    assert glaucofed.patients_seen(output_path, site) == set(sheet.index)
    assert glaucofed.evaluate(output_path, new_site).files == ("0.jpg", "1.jpg", "2.jpg", "3.jpg")
    with pytest.raises(glaucofed.GlaucofedError, match="not a model file that finetune wrote"):
        glaucofed.finetune(core_path, site, output_path)


def test_training_patients_are_not_used(data_directory, finished_run, core_path, tmp_path):
    result = glaucofed.calibrate(core_path, data_directory / "north", tmp_path / "calibrated.safetensors")
    expected_count = (
        read_split_table(finished_run, "north").query("split in ['validation', 'test']")["patient"].nunique()
    )
    assert result.sensitivity.n + result.specificity.n == expected_count
    assert result.sensitivity.value >= 0.9
    with pytest.raises(glaucofed.GlaucofedError, match="calibrated the model, so none can test it"):
        glaucofed.evaluate(tmp_path / "calibrated.safetensors", data_directory / "north")


def test_invalid_input_writes_no_model(core_path, new_site, tmp_path):
    site, output_path = shutil.copytree(new_site, tmp_path / "site"), tmp_path / "calibrated.safetensors"
    write_sheet(site, read_sheet(site).replace({"label": {"glaucoma": "normal", "normal": "glaucoma"}}))
    for options, message in (
        ({"sensitivity": 0.9, "specificity": 0.9}, "not both"),
        ({"sensitivity": 90}, "--sensitivity is 90"),
        ({"prevalence": 0}, "--prevalence is 0"),
        ({}, "may be reversed"),
    ):
        with pytest.raises(glaucofed.GlaucofedError, match=message):
            glaucofed.calibrate(core_path, site, output_path, **options)
    assert not output_path.exists()


def test_evaluate_matches_refer_and_writes_tables(core_path, new_site, tmp_path):
    site = shutil.copytree(new_site, tmp_path / "site")
    # Each of the first eight patients has two images of one class.
    sheet = read_sheet(site).assign(patient=[f"Q{i % 8 if i < 16 else i}" for i in range(20)])
    sheet = sheet.assign(eye=["OD"] * 8 + ["OS"] * 12)
    sheet.loc[10, "label"] = "glaucoma"
    write_sheet(site, sheet)
    for index in (8, 10):
        (site / f"{index}.jpg").write_bytes(b"")
    arguments = ["evaluate", core_path, site, "--out", tmp_path / "results"]
    output = CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False).output
    metrics = pd.read_csv(tmp_path / "results/metrics.csv", index_col="metric")
    actions = pd.Series({row.patient: row.recommendation for row in glaucofed.refer(core_path, site)})
    is_positive = sheet["label"].eq("glaucoma").groupby(sheet["patient"]).any()
    is_correct = actions.eq("refer").eq(is_positive)
    for name, outcomes in (("sensitivity", is_correct[is_positive]), ("specificity", is_correct[~is_positive])):
        interval = binomtest(int(outcomes.sum()), len(outcomes)).proportion_ci(method="wilson")
        assert list(metrics.loc[f"patient_{name}"]) == pytest.approx([outcomes.mean(), *interval, len(outcomes)])
        assert f"patient {name}" in output
    assert metrics["value"].filter(like="retake").sum() == actions.eq("retake").sum() > 0
    scores = pd.read_csv(tmp_path / "results/scores.csv", index_col="file")
    for row in glaucofed.predict(core_path, [site / name for name in ("0.jpg", "1.jpg", "8.jpg")]):
        score = scores.loc[row.file.rpartition("/")[2]]
        assert (score["status"], score["probability"]) == (
            row.status,
            pytest.approx(row.probability or np.nan, abs=1e-4, nan_ok=True),
        )
    assert glaucofed.calibrate(core_path, site, tmp_path / "calibrated").sensitivity.n == is_positive.sum() - 1
    glaucofed.evaluate(core_path, site, out=tmp_path / "a.csv")
    assert (tmp_path / "a-metrics.csv").read_text() == (tmp_path / "results/metrics.csv").read_text()
    with pytest.raises(glaucofed.GlaucofedError, match="inside the data directory"):
        glaucofed.evaluate(core_path, site, out=site / "results")
