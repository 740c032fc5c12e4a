"""The commands' overwrite guards."""

import shutil

import pytest

import glaucofed
from glaucofed import GlaucofedError
from glaucofed_client.discs.methods import WEIGHTS_PATHS
from glaucofed_common.core.enums import LocalizerMethod
from support.images import write_eye_image
from support.progress import RecordingProgress


@pytest.fixture
def site_directory(tmp_path):
    for seed, label in enumerate(["normal", "glaucoma"]):
        write_eye_image(tmp_path / f"site/{label}/{seed}.jpg", seed)
    return tmp_path / "site"


@pytest.mark.parametrize(
    "edit_lines",
    [
        pytest.param(lambda lines: [f"{line},note" for line in lines], id="column added"),
        pytest.param(lambda lines: [*lines, lines[-1]], id="row added"),
        pytest.param(lambda lines: lines[:-1], id="row removed"),
        pytest.param(lambda lines: [*lines[:-1], lines[-1].replace(",", ",1", 1)], id="cell changed"),
    ],
)
def test_edited_table_is_not_replaced(site_directory, tmp_path, edit_lines):
    output_path = tmp_path / "discs.csv"
    glaucofed.locate(site_directory, out=output_path)
    edited_text = "\n".join(edit_lines(output_path.read_text().splitlines())) + "\n"
    output_path.write_text(edited_text)
    with pytest.raises(GlaucofedError, match="choose another --out"):
        glaucofed.locate(site_directory, out=output_path)
    assert output_path.read_text() == edited_text


def test_unedited_table_is_replaced_without_backup(site_directory, tmp_path):
    output_path = tmp_path / "discs.csv"
    glaucofed.locate(site_directory, out=output_path)
    glaucofed.locate(site_directory / "normal", out=output_path)
    assert len(output_path.read_text().splitlines()) == 2
    assert not list(tmp_path.glob("*.bak"))


def test_table_without_checksum_is_backed_up(site_directory, tmp_path):
    output_path, progress = tmp_path / "discs.csv", RecordingProgress()
    output_path.write_text(old_text := "file,x,y,diameter,confidence,status\na.jpg,1,2,30,1,ok\n")
    glaucofed.locate(site_directory, out=output_path, progress=progress)
    assert (tmp_path / "discs.csv.1.bak").read_text() == old_text
    assert "discs.csv.1.bak" in progress.lines[-1]


def test_train_localizer_replaces_only_weights_of_its_method(site_directory, tmp_path):
    (site_directory / "discs.csv").write_text("file,x,y,diameter,source\nnormal/0.jpg,200,200,60,a\n")
    output_path = shutil.copyfile(WEIGHTS_PATHS[LocalizerMethod.SALIENCY_CNN], tmp_path / "weights.safetensors")
    with pytest.raises(GlaucofedError, match="is not a weights file"):
        glaucofed.train_localizer(site_directory, output_path, steps=1)
    assert output_path.read_bytes() == WEIGHTS_PATHS[LocalizerMethod.SALIENCY_CNN].read_bytes()
    shutil.copyfile(WEIGHTS_PATHS[LocalizerMethod.NETWORK], output_path)
    glaucofed.train_localizer(site_directory, output_path, steps=2)
    assert output_path.read_bytes() != WEIGHTS_PATHS[LocalizerMethod.NETWORK].read_bytes()
