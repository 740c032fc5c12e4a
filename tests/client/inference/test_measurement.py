"""The `measure` function."""

import pandas as pd
import pytest
from PIL import Image

import glaucofed
from support.images import write_eye_image


def test_measure_writes_a_row_and_an_overlay_for_each_photograph(tmp_path):
    eyes = [write_eye_image(tmp_path / f"eyes/{seed}.png", seed, glaucoma=seed > 2) for seed in range(6)]
    (tmp_path / "eyes/notes.txt").write_text("not an image")
    rows = glaucofed.measure(tmp_path / "eyes", out=tmp_path / "measures.csv", overlays=tmp_path / "overlays")
    table = pd.read_csv(tmp_path / "measures.csv")
    assert list(table)[:2] == ["file", "vertical_cdr"]
    assert (table["status"] == "ok").tolist() == table["overlay"].notna().tolist() == [*6 * [True], False]
    expected = pd.Series([eye.cup_to_disc_ratio for eye in eyes])
    assert (table["vertical_cdr"] - expected).abs().mean() < 0.08
    assert table["vertical_cdr"].corr(expected) > 0.8
    for row in rows[:6]:
        assert row.superior_rim + row.vertical_cdr + row.inferior_rim == pytest.approx(1, abs=0.05)
        assert Image.open(row.overlay).size == (896, 448)
