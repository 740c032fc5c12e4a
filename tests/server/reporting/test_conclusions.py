import json

import pytest

import glaucofed
from glaucofed_common.statistics.comparisons import AucDifference
from glaucofed_server.analysis.contrasts import Contrast
from glaucofed_server.reporting.conclusions import generate_conclusions


@pytest.mark.parametrize(
    ("value", "standard_error", "q_value", "expected_text"),
    [
        (-0.002, 0.004, 0.7, "Over all hospitals: yes."),
        (-0.002, 0.04, 0.9, "Over all hospitals: the data are too few to say."),
        (-0.03, 0.01, 0.01, "federation did worse, perhaps by more than the margin"),
        (-0.08, 0.01, 0.001, "Over all hospitals: no."),
    ],
)
def test_non_inferiority_conclusion(finished_run, value, standard_error, q_value, expected_text):
    difference = AucDifference(value=value, variance=standard_error**2, least_variance=1e-9, n=100)
    contrasts = [Contrast("federated", "centralized", site, difference, q_value, 0.02) for site in ("north", "(mean)")]
    *_, conclusion = generate_conclusions(finished_run.summary, finished_run.results, contrasts)
    assert expected_text in conclusion.text
    assert ("Worse at north" in conclusion.text) == (q_value < 0.05)


def test_collapsed_baseline_warning_precedes_comparisons(finished_run, tmp_path):
    summary = json.loads((finished_run.directory / "summary.json").read_text())
    last_round = summary["records"][0]["trainings"]["centralized"]["(pooled)"]["rounds"][-1]
    for validation in last_round["validation"].values():
        validation["auc"] = 0.5
    (tmp_path / "summary.json").write_text(json.dumps(summary))
    page = glaucofed.report(tmp_path).read_text()
    assert page.index("on the validation patients for: centralized.") < page.index("Did federation match pooling")
    assert "Is the comparison fair?" not in (finished_run.directory / "report.html").read_text()
