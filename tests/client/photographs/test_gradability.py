"""Damaged copies of a generated eye get the status that names the damage, in every command."""

import shutil
from io import BytesIO
from math import dist

import numpy as np
import pillow_heif
import pytest
from PIL import ExifTags, Image

import glaucofed
from glaucofed_client.discs.disc import Disc
from glaucofed_client.imaging.errors import ImageRejectedError, ImageRejection
from glaucofed_client.imaging.geometry import Window
from glaucofed_client.imaging.reader import read_pixels
from glaucofed_client.photographs import crops, detection
from glaucofed_client.photographs.gradability import find_defect
from glaucofed_client.photographs.preprocessor import Preprocessor
from glaucofed_common.settings.trials import Trial
from glaucofed_simulations.synthetic import damage
from glaucofed_simulations.synthetic.eyes import Camera, draw_eye
from support.image_files import encode_image
from support.images import write_eye_image
from support.split_sites import append_row, create_site, get_files_by_split, load_dataset

EYE = draw_eye(np.random.default_rng(3), Camera(), glaucoma=True)
EXPECTED_REJECTIONS = {
    "blur, 2% of the width": ImageRejection.BLURRED,
    "blur, 5% of the disc": ImageRejection.BLURRED,
    "motion, 25% of the disc": ImageRejection.BLURRED,
    "haze": ImageRejection.HAZY,
    "exposure x 0.1": ImageRejection.UNDEREXPOSED,
    "exposure x 2.5": ImageRejection.OVEREXPOSED,
    "exposure x 4": ImageRejection.OVEREXPOSED,
    "64 pixels": ImageRejection.LOW_RESOLUTION,
    "two discs": ImageRejection.MULTIPLE_DISCS,
    "reflex": ImageRejection.REFLEX,
    "ultra-wide": ImageRejection.ULTRA_WIDE_FIELD,
}
GRADABLE_IMAGES = {
    "slight blur": lambda: damage.blur_image(EYE, 0.6),
    "dim": lambda: damage.scale_exposure(EYE, 0.35),
    "disc near the edge": lambda: damage.cut_disc(EYE, -0.1),
    "tight crop": lambda: Window(EYE.x, EYE.y, 1.15 * EYE.diameter).extract_pixels(EYE.pixels, 200),
    "small field in a dark frame": lambda: np.pad(EYE.pixels, ((900, 500), (300, 600), (0, 0))),
}


@pytest.fixture(scope="module")
def preprocessor():
    return Preprocessor(1.4, "network")


def get_rejection(preprocessor, pixels):
    try:
        preprocessor.process_image(BytesIO(encode_image(pixels, "JPEG", quality=92)))
    except ImageRejectedError as error:
        return error.reason
    return None


def write_heic(path, pixels):
    pillow_heif.from_pillow(Image.fromarray(pixels)).save(path, quality=90, enc_params={"preset": "ultrafast"})


@pytest.mark.parametrize("name", EXPECTED_REJECTIONS)
def test_damage_is_named(preprocessor, name):
    reason = get_rejection(preprocessor, damage.DAMAGES[name](EYE))
    assert reason == EXPECTED_REJECTIONS[name]
    assert reason.retake_hint


@pytest.mark.parametrize("fraction", [0.25, 0.5])
def test_cut_disc_is_rejected(preprocessor, fraction):
    pixels = damage.cut_disc(EYE, fraction)
    assert get_rejection(preprocessor, pixels).is_ungradable
    assert find_defect(pixels, Disc(EYE.x, EYE.y, EYE.diameter, 1)) == ImageRejection.DISC_CUT_OFF


@pytest.mark.parametrize("name", GRADABLE_IMAGES)
def test_gradable_image_is_kept(preprocessor, name):
    assert get_rejection(preprocessor, GRADABLE_IMAGES[name]()) is None


def test_black_image_is_underexposed(preprocessor):
    assert get_rejection(preprocessor, damage.scale_exposure(EYE, 0.02)) == ImageRejection.UNDEREXPOSED


def test_orange_gradient_is_rejected(preprocessor):
    row = np.linspace([120, 40, 20], [255, 220, 150], 512).astype(np.uint8)
    assert get_rejection(preprocessor, np.tile(row, (512, 1, 1))).is_ungradable


def test_rotated_phone_picture_is_located(preprocessor):
    eye, exif = damage.create_phone_picture(EYE), Image.Exif()
    exif[ExifTags.Base.Orientation] = 6
    disc = preprocessor.process_image(BytesIO(encode_image(np.rot90(eye.pixels), "JPEG", exif=exif, quality=92))).disc
    assert dist((disc.x, disc.y), (eye.x, eye.y)) < 0.15 * eye.diameter
    assert disc.diameter == pytest.approx(eye.diameter, rel=0.2)


def test_heic_is_decoded_upright(tmp_path):
    image, exif = Image.fromarray(np.rot90(EYE.pixels[:300])), Image.Exif()
    exif[ExifTags.Base.Orientation] = 6
    pillow_heif.from_bytes("RGB", image.size, image.tobytes()).save(tmp_path / "eye.heic", exif=exif.tobytes())
    assert np.abs(read_pixels(tmp_path / "eye.heic") - EYE.pixels[:300].astype(int)).mean() < 3


def test_commands_agree_and_give_no_probability(finished_run, tmp_path):
    write_eye_image(tmp_path / "site/normal/sharp.png", 1)
    (tmp_path / "site/glaucoma").mkdir()
    Image.fromarray(damage.blur_image(EYE, 4)).save(tmp_path / "site/glaucoma/blurred.png")
    blurred, sharp = glaucofed.predict(finished_run.directory / "models/core.safetensors", tmp_path / "site")
    assert (blurred.status, blurred.probability, blurred.decision) == (ImageRejection.BLURRED, None, None)
    assert sharp.probability is not None
    for _ in ("uncached", "cached"):
        assert [file.status for file in glaucofed.check(tmp_path / "site").files] == [blurred.status, "ok"]


def test_earlier_run_keeps_its_samples_and_new_run_keeps_the_split(tmp_path, machine_directory, monkeypatch):
    site, study = tmp_path / "site", glaucofed.Study()
    create_site(site, 8)
    Image.fromarray(damage.blur_image(EYE, 4)).save(site / "blurred.png")
    append_row(site, image="blurred.png", patient="P8", label="glaucoma")
    with monkeypatch.context() as patch:  # Version 0.2.0 had no check, and did not read the files added below.
        patch.setattr(detection, "find_defect", lambda *_: None)
        earlier_partition = load_dataset(site).create_partition(study)
    shutil.rmtree(machine_directory / "cache")
    expected = get_files_by_split(earlier_partition)

    shutil.rmtree(machine_directory / "state")
    partition = load_dataset(site).create_partition(study)
    assert get_files_by_split(partition) == {name: files - {"blurred.png"} for name, files in expected.items()}
    (exclusion,) = partition.get_split(Trial()).exclusions
    assert (exclusion.label, exclusion.problem) == ("glaucoma", ImageRejection.BLURRED)

    write_heic(site / "new.heic", draw_eye(np.random.default_rng(4), Camera(), glaucoma=False).pixels)
    append_row(site, image="new.heic", patient="P9", label="normal")
    dataset, fingerprint = load_dataset(site), earlier_partition.compute_fingerprint()
    assert "new.heic" in {sample.entry.file.name for sample in dataset.samples}
    resumed_partition = dataset.create_partition(study, expected_fingerprint=fingerprint)
    assert resumed_partition.compute_fingerprint() == fingerprint
    assert get_files_by_split(resumed_partition) == expected


def test_moved_file_is_not_decoded_again(tmp_path, monkeypatch):
    create_site(tmp_path / "site", 2)
    expected = [sample.crop for sample in load_dataset(tmp_path / "site").samples]
    moved_site = shutil.copytree(tmp_path / "site", tmp_path / "moved")
    with monkeypatch.context() as patch:
        patch.delattr(crops, "read_image")
        assert [sample.crop for sample in load_dataset(moved_site).samples] == expected
    write_eye_image(moved_site / "0.jpg", 5)
    assert len({sample.crop for sample in load_dataset(moved_site).samples} - set(expected)) == 1
