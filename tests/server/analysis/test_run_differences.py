"""Comparisons of runs, checked against a patient bootstrap, SciPy and pandas."""

import json
import shutil
from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
from scipy.stats import ttest_rel

import glaucofed
from glaucofed_server.analysis.run_differences import compare_run_groups
from glaucofed_server.analysis.run_groups import Run, RunGroup, group_for_comparison
from glaucofed_server.reporting.outcome import Outcome
from glaucofed_server.runs.summary import Summary
from support.runs import compute_rank_auc, resample_patients, write_run
from support.scores import sample_binormal_scores

PAIR = "federated", "federated"
SITES = "north", "south"


@pytest.fixture(scope="module")
def template(run_template):
    return Summary.load_json(run_template / "run/summary.json")


def sample_site_scores(model_seed, separation, split_seed=None):
    """Models share their patients' noise. With `split_seed`, 60 of the 100 patients are tested."""
    scores_by_site = {}
    for index, site in enumerate(SITES):
        shared, noise = (
            sample_binormal_scores(np.random.default_rng(seed), 50, 50, 0, 2) for seed in (index, [index, model_seed])
        )
        scores = replace(shared, logits=0.8 * shared.logits + 0.6 * noise.logits + separation * shared.is_positive)
        if split_seed is not None:
            patients = np.random.default_rng(split_seed).permutation(100)[:60]
            scores = scores.select_rows(np.isin(scores.patient_indices, patients))
        scores_by_site[site] = scores
    return scores_by_site


def load_run(directory, source=None):
    outcome = Outcome.from_directory(directory)
    return Run(directory.name, source or directory.name, directory, outcome.summary, outcome.results)


def compare_directories(directories, baseline_directories):
    return compare_run_groups(
        *(RunGroup("", list(map(load_run, side))) for side in (directories, baseline_directories))
    )


def compute_mean_auc(models, site, patient_counts):
    aucs = []
    for scores in (model[site] for model in models):
        rows = np.repeat(np.arange(len(scores)), patient_counts[scores.patient_indices])
        aucs.append(compute_rank_auc(scores.logits[rows], scores.is_positive[rows]))
    return np.mean(aucs)


@pytest.mark.parametrize("split_seeds", [[None], [None] * 3, [0, 1, 2]], ids=["one", "fixed split", "varied split"])
def test_difference_matches_patient_bootstrap_and_paired_t_test(template, tmp_path, split_seeds):
    sides = [
        [sample_site_scores(offset + seed, separation, split_seed) for seed, split_seed in enumerate(split_seeds)]
        for offset, separation in ((10, 1.6), (20, 1.1))
    ]
    directories = [
        [
            write_run(tmp_path / f"{side}-{seed}", template, scores, seed=seed, split_seed=split_seeds[seed] or 0)
            for seed, scores in enumerate(models)
        ]
        for side, models in enumerate(sides)
    ]
    difference = compare_directories(*directories).differences["(mean)"][PAIR]

    def compute_difference(models, baselines, get_counts):
        counts = {site: get_counts() for site in SITES}
        return np.mean(
            [compute_mean_auc(models, s, counts[s]) - compute_mean_auc(baselines, s, counts[s]) for s in SITES]
        )

    rng, estimate = np.random.default_rng(0), difference.over_patients
    resamples = [
        compute_difference(*sides, lambda: np.bincount(resample_patients(rng, np.arange(100)), minlength=100))
        for _ in range(400)
    ]
    assert estimate.value == pytest.approx(compute_difference(*sides, lambda: np.ones(100, int)), abs=1e-4)
    assert estimate.high - estimate.value == pytest.approx(1.96 * np.std(resamples), rel=0.12)
    if len(split_seeds) == 1:
        assert difference.over_seeds is None
        return
    aucs = [
        [np.mean([compute_mean_auc([run], site, np.ones(100, int)) for site in SITES]) for run in side]
        for side in sides
    ]
    seed_margin = np.ptp(ttest_rel(*aucs).confidence_interval()) / 2
    expected_margin = np.hypot(estimate.high - estimate.value, seed_margin)
    assert difference.over_seeds.high - estimate.value == pytest.approx(expected_margin)


def test_pairing_follows_image_content_at_each_site(template, tmp_path):
    scores = sample_site_scores(1, 1.5)
    baseline = write_run(tmp_path / "baseline", template, sample_site_scores(2, 1))
    expected = compare_directories([write_run(tmp_path / "same", template, scores)], [baseline])
    renamed = write_run(tmp_path / "renamed", template, scores, file_prefix="new/")
    assert compare_directories([renamed], [baseline]).differences == expected.differences

    other_images = write_run(tmp_path / "other", template, scores, digest_prefix="x")
    page = glaucofed.report([baseline, other_images], out=tmp_path / "other.html").read_text()
    assert "not tested on the same patients" in page
    assert "minus that of" not in page

    mixed = write_run(tmp_path / "mixed", template, scores | {"south": sample_site_scores(1, 1.5, 0)["south"]})
    comparison = compare_directories([mixed], [baseline])
    assert comparison.get_sites("DIFFERENT_PATIENTS") == ["south"]
    assert comparison.differences == dict.fromkeys(("north", "(mean)"), expected.differences["north"])


def test_missing_edited_or_withheld_scores_give_no_difference(template, tmp_path):
    scores = sample_site_scores(1, 1.5)
    baseline, run = (write_run(tmp_path / name, template, scores) for name in ("baseline", "run"))
    shutil.rmtree(run / "sites/north")
    table_path = run / "sites/south/predictions.csv"
    table_path.write_text(table_path.read_text().replace("glaucoma", "normal", 1))
    page = glaucofed.report([baseline, run], out=tmp_path / "comparison.html").read_text()
    assert "No difference is computed at north, south" in page
    assert "tested on the same patients" not in page
    withheld = write_run(tmp_path / "withheld", template, scores, min_group_size=51)
    assert not any(compare_directories([withheld], [baseline]).differences.values())


def write_sweep(directory, template, separation, **settings):
    names = [f"seed={seed}" for seed in range(3)]
    for seed, name in enumerate(names):
        scores = sample_site_scores(seed + int(10 * separation), separation)
        write_run(directory / name, template, scores, seed=seed, split_seed=0, **settings)
    (directory / "sweep.json").write_text(json.dumps({"runs": names}))
    return directory


def test_sweeps_report_seed_statistics_and_are_compared_as_groups(template, tmp_path):
    first, second = write_sweep(tmp_path / "first", template, 1), write_sweep(tmp_path / "second", template, 2)
    assert "3 seeds" in glaucofed.report(first).read_text()
    results = pd.read_csv(first / "results.csv")
    assert list(results)[-4:] == ["seed_mean", "seed_sd", "seed_count", "run"]
    values = results.groupby(["arm", "site", "metric"])["value"]
    for column, statistic in (("seed_mean", "mean"), ("seed_sd", "std"), ("seed_count", "count")):
        assert results[column].tolist() == pytest.approx(values.transform(statistic).tolist(), abs=1e-5)

    page = glaucofed.report([first, second], out=tmp_path / "comparison.html").read_text()
    difference = compare_directories(sorted(second.glob("seed=*")), sorted(first.glob("seed=*"))).differences["(mean)"]
    assert "second (3 seeds) against first (3 seeds)" in page
    assert "{0.value:+.3f} <small>({0.low:+.3f} to {0.high:+.3f})".format(difference[PAIR].over_seeds) in page


def test_separate_runs_are_grouped_by_settings(template, tmp_path):
    scores = sample_site_scores(1, 1)
    runs = [
        load_run(write_run(tmp_path / f"{margin}-{seed}", template, scores, margin=margin, seed=seed))
        for margin in (0.1, 0.2)
        for seed in (0, 1)
    ]
    assert [group.runs for group in group_for_comparison(runs)] == [runs[:2], runs[2:]]
    assert [group.runs for group in group_for_comparison(runs[:2])] == [runs[:1], runs[1:2]]
