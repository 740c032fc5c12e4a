"""The segmenter, the measures of its outlines, and its training."""

import hashlib

import numpy as np
import pytest
import torch

import glaucofed
from glaucofed import GlaucofedError
from glaucofed_client.discs.segmentation import create_segmentations
from glaucofed_client.discs.segmenter import NEUTRAL_RATIO, WEIGHTS_PATH, Segmenter, compute_vertical_ratio
from glaucofed_client.discs.segmenter_network import SegmentationNetwork, quantize_weights, restore_network
from glaucofed_client.imaging.geometry import Window
from glaucofed_simulations.synthetic.eyes import Camera, draw_eye
from support.images import write_eye_image

SHIPPED_WEIGHTS_DIGEST = "ecfd43798adc116714b887a842cd722bad755238640c45c053594e57ae4d8479"


def create_ellipse_logits(x, y, horizontal_radius, vertical_radius):
    rows, columns = np.indices((63, 63))
    return 2 * vertical_radius * (1 - np.hypot((columns - x) / horizontal_radius, (rows - y) / vertical_radius))


def segment_ellipses(disc, cup):
    logits = torch.tensor(np.stack([create_ellipse_logits(*disc), create_ellipse_logits(*cup)]), dtype=torch.float32)
    return create_segmentations(logits[None], 1.4)[0]


def create_crops(diameters, size):
    eyes = [draw_eye(np.random.default_rng(seed), Camera(), glaucoma=seed % 2 == 1) for seed in range(4)]
    crops = [Window(eye.x, eye.y, diameters * eye.diameter).extract_pixels(eye.pixels, size) for eye in eyes]
    return torch.from_numpy(np.stack(crops))


def write_outlined_images(directory, seeds):
    circle = np.stack([function(np.linspace(0, 2 * np.pi, 60)) for function in (np.cos, np.sin)], 1)
    for seed in seeds:
        eye = write_eye_image(directory / f"eye{seed}.jpg", seed)
        for part, fraction in (("disc", 1), ("cup", 0.4)):
            np.savetxt(directory / f"eye{seed}_{part}_exp1.txt", (eye.x, eye.y) + fraction * eye.diameter / 2 * circle)
    return directory


def test_shipped_weights_are_those_that_stored_models_were_calibrated_for():
    content = WEIGHTS_PATH.read_bytes()
    assert hashlib.sha256(content).hexdigest() == SHIPPED_WEIGHTS_DIGEST
    assert len(content) < 10_000_000


def test_measures_match_ellipse_geometry():
    segmentation = segment_ellipses((31, 31, 20, 24), (31, 35, 8, 12))
    half_chord = 20 * np.sqrt(1 - (4 / 24) ** 2)
    side_rim = (half_chord - 8) / (2 * half_chord)
    assert segmentation.vertical_cdr == pytest.approx(12 / 24, abs=0.005)
    expected = 8 * 12 / (20 * 24), 8 / 48, 16 / 48, 8 / 48, side_rim, side_rim
    assert segmentation.measure_rim() == pytest.approx(expected, abs=0.012)
    shifted = segment_ellipses((31, 31, 20, 20), (25, 31, 10, 10)).measure_rim()
    assert (shifted.left_rim, shifted.right_rim) == pytest.approx((4 / 40, 16 / 40), abs=0.012)


def test_absent_cup_and_absent_disc():
    without_cup = segment_ellipses((31, 31, 20, 20), (-99, 31, 5, 5))
    assert (without_cup.vertical_cdr, without_cup.measure_rim().area_ratio) == (0, 0)
    logits = torch.full((1, 2, 63, 63), -99.0)
    assert create_segmentations(logits, 1.4)[0].vertical_cdr is None
    assert compute_vertical_ratio(logits).item() == NEUTRAL_RATIO


@pytest.mark.parametrize("crop_diameters", [1.4, 2.8])
def test_outline_is_drawn_on_the_disc_edge(crop_diameters):
    logits = torch.tensor(np.stack(2 * [create_ellipse_logits(31, 31, 22.5, 22.5)]), dtype=torch.float32)
    image = create_segmentations(logits[None], crop_diameters)[0].draw_outlines(np.zeros((280, 280, 3), np.uint8))
    radii = np.hypot(*(np.argwhere(image[..., 2] > 200) - 139.5).T)
    assert radii.mean() == pytest.approx(140 / crop_diameters, abs=1)


def test_ratio_is_independent_of_mirroring_and_crop_width():
    segmenter, crops = Segmenter(), create_crops(1.4, 160)
    expected = compute_vertical_ratio(segmenter(crops, 1.4))
    assert compute_vertical_ratio(segmenter(crops.flip(2), 1.4)) == pytest.approx(expected, abs=1e-4)
    for diameters in (1.2, 2):
        actual = compute_vertical_ratio(segmenter(create_crops(diameters, 200), diameters))
        assert actual == pytest.approx(expected, abs=0.05)


@pytest.mark.skipif(not torch.cuda.is_available(), reason="no CUDA device")
def test_cuda_matches_cpu():
    crops = create_crops(1.4, 160)
    assert Segmenter().cuda()(crops.cuda(), 1.4).cpu() == pytest.approx(Segmenter()(crops, 1.4), abs=1e-2)


def test_stored_network_gives_the_mean_of_the_cup_outputs():
    torch.manual_seed(0)
    network, images = SegmentationNetwork(cup_count=3).eval().requires_grad_(False), torch.randn(1, 3, 126, 126)
    network.encoder.init_weights()
    logits = network(images)
    network.average_cup_outputs()
    expected = torch.stack([logits[:, 0], logits[:, 1:].mean(1)], 1)
    assert (restore_network(quantize_weights(network))(images) - expected).abs().max() < 0.05 * expected.abs().max()


def test_trained_weights_serve_measure(tmp_path):
    training_directory = write_outlined_images(tmp_path / "a", range(3))
    test_directory, weights_path = write_outlined_images(tmp_path / "b", range(3, 5)), tmp_path / "weights.safetensors"
    with pytest.raises(GlaucofedError, match="has training photographs"):
        glaucofed.train_segmenter(training_directory, weights_path, hold_out=training_directory)
    score = glaucofed.train_segmenter(training_directory, weights_path, hold_out=test_directory, steps=14)
    assert min(score.disc_dice) > 0.8
    rows = glaucofed.measure(sorted(test_directory.glob("*.jpg")), weights=weights_path)
    assert [row.vertical_cdr - 0.4 for row in rows] == pytest.approx(score.ratio_errors, abs=0.08)
    with pytest.raises(GlaucofedError, match="not a weights file"):
        glaucofed.measure(test_directory, weights=test_directory / "eye3.jpg")
    with pytest.raises(GlaucofedError, match="has no photograph"):
        glaucofed.train_segmenter(tmp_path / "missing", weights_path)
