import shutil

import glaucofed


def test_rebuild_needs_only_summary(finished_run, tmp_path):
    shutil.copy(finished_run.directory / "summary.json", tmp_path)
    assert glaucofed.report(tmp_path).read_text() == (finished_run.directory / "report.html").read_text()
    assert (tmp_path / "results.csv").read_text() == (finished_run.directory / "results.csv").read_text()
