import re

import numpy as np
import pytest
from PIL import Image

from glaucofed import GlaucofedError, Study, check, locate
from glaucofed_simulations.synthetic.damage import join_eyes
from support.images import write_eye_image
from support.split_sites import load_dataset


@pytest.fixture
def site(tmp_path):
    for index, label in enumerate(["glaucoma", "normal", "normal"]):
        write_eye_image(tmp_path / "site" / label / f"{index}.png", index)
    return tmp_path / "site"


def load_crops(directory):
    """Return the digest and the pixels of each crop by file name, and the partition's fingerprint."""
    dataset = load_dataset(directory)
    digests = {sample.entry.file.name: sample.crop.digest for sample in dataset.samples}
    pixels = {name: dataset.cache.load_pixels([digest], 60)[0] for name, digest in digests.items()}
    return digests, pixels, dataset.create_partition(Study()).compute_fingerprint()


def test_edited_locate_table_corrects_crops(site):
    eye = write_eye_image(site / "normal" / "both.png", 3)
    Image.fromarray(join_eyes(eye)).save(site / "normal" / "both.png")
    corrected_eye = write_eye_image(site / "normal" / "1.png", 1)
    digests, pixels, fingerprint = load_crops(site)
    table_path = site / "disc_corrections.csv"
    locate(site, out=table_path)
    assert load_crops(site)[2] == fingerprint
    unchanged_rows = [line for line in table_path.read_text().splitlines() if not re.search(r"(1|both)\.png", line)]
    x, y = round(corrected_eye.x), round(corrected_eye.y)
    corrected_rows = [f"1,{x},{y},42.857", f"normal\\both.png,{eye.x},{eye.y},{eye.diameter}"]
    table_path.write_text("\n".join([*unchanged_rows, *corrected_rows]))
    corrected_digests, corrected_pixels, corrected_fingerprint = load_crops(site)
    expected = np.asarray(Image.open(site / "normal/1.png"), float)[y - 30 : y + 30, x - 30 : x + 30]
    assert np.abs(corrected_pixels["1.png"] - expected).mean() < 2 < np.abs(pixels["1.png"] - expected).mean()
    assert corrected_digests["1.png"] == digests["1.png"]
    assert np.array_equal(corrected_pixels["2.png"], pixels["2.png"])
    assert "both.png" in corrected_digests.keys() - digests.keys()
    assert corrected_fingerprint != fingerprint
    table_path.unlink()
    assert load_crops(site)[2] == fingerprint


def test_invalid_rows_are_reported_together(site):
    (site / "disc_corrections.csv").write_text("File;X;Y;Diameter\n0.png;1;2\nnone.png;1;2;30\n1;1,5;2;30\n1;9;2;30\n")
    with pytest.raises(GlaucofedError, match=r"(?s)row 2: x, y and.*row 3: there is no file.*row 5: an earlier row"):
        check(site)


def test_disc_outside_image_excludes_file(site):
    (site / "disc_corrections.csv").write_text("file,x,y,diameter\n0.png,5000,2,30\n")
    assert check(site).files[0].status == "the corrected disc does not fit the photograph"
