"""Degradations of a fundus image, for measuring and testing the check of gradability."""

from collections.abc import Callable
from dataclasses import replace

import cv2
import numpy as np

from glaucofed_client.imaging.pixels import Pixels, compute_foreground_mask
from glaucofed_simulations.synthetic.eyes import Eye

_WIDE_FIELD_DIAMETERS = 24


def blur_image(eye: Eye, sigma: float) -> Pixels:
    """Apply a Gaussian blur with the standard deviation `sigma`, in pixels."""
    return _convert_to_pixels(cv2.GaussianBlur(eye.pixels, (0, 0), sigma))


def apply_motion_blur(eye: Eye, diameters: float) -> Pixels:
    """Average along a horizontal line whose length is `diameters` disc diameters."""
    return _convert_to_pixels(cv2.blur(eye.pixels, (round(diameters * eye.diameter), 1)))


def add_haze(eye: Eye, opacity: float) -> Pixels:
    """Blend the field with a pale colour. `opacity` is from 0 to 1."""
    veil = compute_foreground_mask(eye.pixels, 0.08)[..., None] * np.array([190, 160, 140], np.float32)
    return _convert_to_pixels((1 - opacity) * eye.pixels + opacity * veil)


def scale_exposure(eye: Eye, gain: float) -> Pixels:
    """Multiply every level by `gain`, and clip."""
    return _convert_to_pixels(eye.pixels * np.float32(gain))


def resize_eye(eye: Eye, scale: float) -> Eye:
    """Resize the image and its disc by the factor `scale`."""
    pixels = cv2.resize(eye.pixels, None, fx=scale, fy=scale, interpolation=cv2.INTER_AREA)
    return Eye(_convert_to_pixels(pixels), scale * eye.x, scale * eye.y, scale * eye.diameter)


def cut_disc(eye: Eye, fraction: float) -> Pixels:
    """Move the field's edge so that it hides `fraction` of the disc's width, on the side of the nearer edge."""
    width = eye.pixels.shape[1]
    direction = 1 if eye.x < width / 2 else -1
    centre_x = eye.x + direction * ((fraction - 0.5) * eye.diameter + width / 2)
    return _convert_to_pixels(eye.pixels * (_compute_distances(eye, centre_x) < width / 2))


def join_eyes(eye: Eye) -> Pixels:
    """Put a darker mirror image beside the image, as in an export of both eyes."""
    return np.hstack([eye.pixels, scale_exposure(eye, 0.8)[:, ::-1]])


def replace_disc_with_reflex(eye: Eye) -> Pixels:
    """Blur the disc into the retina, and draw a bright spot of its size there."""
    distances = _compute_distances(eye, eye.x) / eye.diameter
    retina_opacity, reflex_opacity = np.clip(4 - 4 * distances, 0, 1), 0.5 * np.clip(5 - 10 * distances, 0, 1)
    colour = np.median(eye.pixels[abs(distances[..., 0] - 0.75) < 0.1], axis=0)
    retina = eye.pixels + retina_opacity * (colour - eye.pixels)
    return _convert_to_pixels(retina + reflex_opacity * (235 - retina))


def widen_field(eye: Eye) -> Pixels:
    """Surround the image with plain retina, so that the field is `_WIDE_FIELD_DIAMETERS` disc diameters wide."""
    eye = resize_eye(eye, 44 / eye.diameter)
    size = round(_WIDE_FIELD_DIAMETERS * eye.diameter)
    colour = np.median(eye.pixels[compute_foreground_mask(eye.pixels, 0.15)], axis=0).tolist()
    canvas = np.zeros((size, size, 3), np.uint8)
    cv2.circle(canvas, (size // 2, size // 2), size // 2, colour, -1)
    return _paste_field(eye, canvas, size // 2, size // 2).pixels


def create_phone_picture(eye: Eye) -> Eye:
    """Put the field inside the dark ring of a handheld lens, before a cluttered face. The disc stays gradable."""
    eye = resize_eye(eye, 400 / max(eye.pixels.shape))
    rng = np.random.default_rng(round(eye.x))
    shading = cv2.resize(rng.uniform(0.3, 1, (8, 6)), (1200, 1600), interpolation=cv2.INTER_CUBIC)
    canvas = _convert_to_pixels(shading[..., None] * np.array([205, 155, 130]))
    for x, y in rng.integers(0, 1200, (8, 2)).tolist():
        cv2.rectangle(canvas, (x, y), (x + 150, y + 300), rng.integers(0, 256, 3).tolist(), -1)
    x, y = rng.integers(400, 800, 2).tolist()
    cv2.circle(canvas, (x, y), 300, (18, 18, 20), -1)
    return _paste_field(eye, canvas, x, y)


DAMAGES: dict[str, Callable[[Eye], Pixels]] = {
    "blur, 2% of the width": lambda eye: blur_image(eye, 0.02 * eye.pixels.shape[1]),
    "blur, 5% of the disc": lambda eye: blur_image(eye, 0.05 * eye.diameter),
    "motion, 25% of the disc": lambda eye: apply_motion_blur(eye, 0.25),
    "haze": lambda eye: add_haze(eye, 0.8),
    "exposure x 0.1": lambda eye: scale_exposure(eye, 0.1),
    "exposure x 2.5": lambda eye: scale_exposure(eye, 2.5),
    "exposure x 4": lambda eye: scale_exposure(eye, 4),
    "64 pixels": lambda eye: resize_eye(eye, 64 / min(eye.pixels.shape[:2])).pixels,
    "quarter of the disc cut": lambda eye: cut_disc(eye, 0.25),
    "half of the disc cut": lambda eye: cut_disc(eye, 0.5),
    "two discs": join_eyes,
    "reflex": replace_disc_with_reflex,
    "ultra-wide": widen_field,
}


def _paste_field(eye: Eye, canvas: Pixels, x: int, y: int) -> Eye:
    height, width = eye.pixels.shape[:2]
    left, top, mask = x - width // 2, y - height // 2, compute_foreground_mask(eye.pixels, 0.1)
    canvas[top : top + height, left : left + width][mask] = eye.pixels[mask]
    return replace(eye, pixels=canvas, x=eye.x + left, y=eye.y + top)


def _compute_distances(eye: Eye, x: float) -> np.typing.NDArray[np.floating]:
    """Return each pixel's distance from (`x`, `eye.y`), with shape (height, width, 1)."""
    rows, columns = np.ogrid[: eye.pixels.shape[0], : eye.pixels.shape[1]]
    return np.asarray(np.hypot(columns - x, rows - eye.y), dtype=np.float32)[..., None]


def _convert_to_pixels(levels: np.typing.ArrayLike) -> Pixels:
    return np.asarray(np.clip(np.asarray(levels), 0, 255), dtype=np.uint8)
