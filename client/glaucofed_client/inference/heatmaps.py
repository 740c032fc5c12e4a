"""The heat map images of `predict` and `screen`."""

import cv2
import numpy as np
from numpy.typing import NDArray

from glaucofed_client.discs.segmentation import Segmentation
from glaucofed_client.imaging.geometry import Window, find_foreground_window
from glaucofed_client.imaging.pixels import Pixels
from glaucofed_client.inference.grad_cam import overlay_heatmap
from glaucofed_client.photographs.crops import Crop, crop_pixels

_PANEL_SIZE = 448
_DISC_OUTLINE_COLOUR = (0, 255, 255)


def render_heatmap_image(pixels: Pixels, crop: Crop, heatmap: NDArray[np.float32], segmentation: Segmentation) -> bytes:
    """Return a JPEG with three square panels: the image with its disc circled, the outlined crop, and the heat map.

    Args:
        pixels: The full image.
        crop: The crop of `pixels`.
        heatmap: The Grad-CAM heat map of `crop`.
        segmentation: The disc and cup of `crop`.
    """
    disc, foreground = crop.disc, find_foreground_window(pixels)
    window = Window(foreground.x, foreground.y, max(foreground.side_length, 1.1 * disc.diameter))
    image_panel, scale = window.extract_pixels(pixels, _PANEL_SIZE), _PANEL_SIZE / window.side_length
    centre = round(_PANEL_SIZE / 2 + (disc.x - window.x) * scale), round(_PANEL_SIZE / 2 + (disc.y - window.y) * scale)
    cv2.circle(image_panel, centre, round(disc.diameter * scale / 2), _DISC_OUTLINE_COLOUR, 2, cv2.LINE_AA)
    crop_panel = crop_pixels(crop.encoded, _PANEL_SIZE)
    panels = np.hstack([image_panel, segmentation.draw_outlines(crop_panel), overlay_heatmap(crop_panel, heatmap)])
    return cv2.imencode(".jpg", panels[..., ::-1])[1].tobytes()
