"""Generated fundus images."""

import numpy as np
from PIL import Image

from glaucofed_simulations.synthetic.eyes import Camera, draw_eye


def write_eye_image(path, seed, *, glaucoma=False, camera=None):
    eye = draw_eye(np.random.default_rng(seed), camera or Camera(), glaucoma=glaucoma)
    path.parent.mkdir(parents=True, exist_ok=True)
    Image.fromarray(eye.pixels).save(path)
    return eye
