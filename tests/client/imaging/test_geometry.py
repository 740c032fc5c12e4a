"""Windows and foreground masks."""

import cv2
import numpy as np

from glaucofed_client.imaging.geometry import Window
from glaucofed_client.imaging.pixels import compute_foreground_mask


def test_window_outside_image_is_padded():
    pixels = np.arange(48, dtype=np.uint8).reshape(4, 4, 3) + 1
    window = Window(1, 2, 4)
    assert np.array_equal(window.extract_pixels(pixels, 4), np.pad(pixels[:, :3], ((0, 0), (1, 0), (0, 0))))
    assert np.array_equal(window.extract_pixels(pixels, 4, mirror=True), pixels[:, [0, 0, 1, 2]])
    assert window.compute_outside_fraction(pixels) == 0.25
    assert window.shift_inside(pixels, 0.125) == Window(1.5, 2, 4)


def test_large_downscale_matches_opencv():
    pixels = np.random.default_rng(0).integers(0, 256, (700, 700, 3), np.uint8)
    expected = cv2.resize(pixels, (33, 33), interpolation=cv2.INTER_AREA)
    assert cv2.absdiff(Window(350, 350, 700).extract_pixels(pixels, 33), expected).max() <= 1


def test_foreground_threshold_boundary():
    pixels = np.array([[[49, 0, 0], [0, 50, 0], [0, 0, 200], [200, 0, 0]]], np.uint8)
    assert compute_foreground_mask(pixels, 0.25).tolist() == [[False, False, True, True]]
    assert compute_foreground_mask(pixels, 0.25, inclusive=True).tolist() == [[False, True, True, True]]
