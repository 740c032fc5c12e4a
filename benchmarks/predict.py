"""Images per second, from file to probability, against a sequential loop with the same localizer, networks and fusion.

Usage: python -m benchmarks.predict DATA MODEL

Both read all of HYGD in float32, on the same device and cores, and both times include loading the model.
"""

import sys
import time
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import torch
from PIL import Image
from scipy.special import expit

import glaucofed
from glaucofed_client.compute.device import select_device
from glaucofed_client.discs.fusion import compute_scores
from glaucofed_client.discs.methods import FINDERS
from glaucofed_client.discs.segmenter import Segmenter, compute_vertical_ratio
from glaucofed_client.imaging.errors import ImageRejectedError
from glaucofed_client.imaging.geometry import Window
from glaucofed_client.imaging.transforms import convert_to_tensor, normalize_images
from glaucofed_common.models.model_file import load_model

_WARM_UP_COUNT = 16


@torch.no_grad()
def predict_sequentially(model_path: Path, files: Sequence[Path]) -> list[float | None]:
    network, card = load_model(model_path)
    preprocessing, device = card.preprocessing, select_device(glaucofed.Machine()).torch_device
    localizer, probabilities = FINDERS[preprocessing.localizer](), []
    network.to(device).eval()
    segmenter = Segmenter().to(device)

    def compute_logits(crops):
        return network(normalize_images(convert_to_tensor(crops, device)))

    def compute_ratios(crops):
        return compute_vertical_ratio(segmenter(crops, preprocessing.crop_diameters))

    for file in files:
        pixels = np.asarray(Image.open(file).convert("RGB"))
        try:
            disc = localizer.locate_disc(pixels)
        except ImageRejectedError:
            probabilities.append(None)
            continue
        window = Window(disc.x, disc.y, preprocessing.crop_diameters * disc.diameter)
        crop = window.extract_pixels(pixels, preprocessing.input_size, mirror=True)
        crops = torch.tensor(crop[None], device=device)
        logit = compute_scores(crops, card.get_scoring(), compute_logits, compute_ratios).item()
        probabilities.append(float(expit(card.operating_point.calibrate_logits(logit))))
    return probabilities


def predict_with_glaucofed(model_path: Path, files: Sequence[Path]) -> list[float | None]:
    return [row.probability for row in glaucofed.predict(model_path, files)]


def measure_rates(data_directory: Path, model_path: Path) -> tuple[float, float]:
    """Return the baseline's rate and glaucofed's. `data_directory` contains the sites."""
    files = sorted((data_directory / "hygd").rglob("*.jpg"))
    for file in files:
        file.read_bytes()  # so that neither pays for a cold disk
    rates, outputs = [], []
    for predict in (predict_sequentially, predict_with_glaucofed):
        predict(model_path, files[:_WARM_UP_COUNT])
        start_time = time.perf_counter()
        outputs.append(np.array(predict(model_path, files), dtype=float))
        rates.append(len(files) / (time.perf_counter() - start_time))
    # The baseline's crop is scaled once and never stored as a JPEG, so the probabilities differ slightly.
    if not (difference := np.nanmean(np.abs(outputs[0] - outputs[1]))) < 0.05:
        raise RuntimeError(f"The mean probability difference from the baseline is {difference:.3f}, not below 0.05.")
    return rates[0], rates[1]


if __name__ == "__main__":
    baseline, actual = measure_rates(*map(Path, sys.argv[1:]))
    print(f"Plain loop {baseline:.1f}, glaucofed {actual:.1f} photographs per second: {actual / baseline:.2f}x")
