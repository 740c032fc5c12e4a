"""Measure whether padding leaks the label: pad validation crops that had no padding, and compare the scores.

Usage: python -m benchmarks.padding RUN DATA HOSPITAL
"""

import sys
from pathlib import Path

import numpy as np
import pandas as pd
from sklearn.metrics import roc_auc_score

import glaucofed
from glaucofed_client.compute.device import select_device
from glaucofed_client.compute.executor import NetworkExecutor
from glaucofed_client.photographs.cache import CropCache
from glaucofed_common.models.model_file import load_model

PADDED_FRACTION = 0.1


def main(run_directory: Path, data_directory: Path, site_name: Path) -> None:
    network, card = load_model(run_directory / "models/core.safetensors")
    machine, preprocessing = glaucofed.Machine(device="cpu"), card.preprocessing
    cache = CropCache(machine.cache, preprocessing.crop_diameters, preprocessing.localizer)
    table = pd.read_csv(run_directory / "sites" / site_name / "splits.csv").query("split == 'validation'")
    crops = [cache.prepare_crop(data_directory / site_name / file) for file in table["file"]]
    unpadded = np.array([crop.padding == 0 for crop in crops])
    is_positive = (table["label"] == "glaucoma").to_numpy()[unpadded]
    original = cache.load_pixels([crop.digest for crop in crops], preprocessing.input_size)[unpadded]
    row_count = round(PADDED_FRACTION * preprocessing.input_size)
    padded = np.pad(original[:, :-row_count], ((0, 0), (0, row_count), (0, 0), (0, 0)), mode="symmetric")
    executor = NetworkExecutor(network, select_device(machine))
    before, after = (
        card.operating_point.calibrate_logits(executor.predict_logits(pixels, full_precision=True))
        for pixels in (original, padded)
    )
    shift = after - before
    print(f"{len(original)} crops without padding: AUC {roc_auc_score(is_positive, before):.3f}")
    print(f"The classes lie {before[is_positive].mean() - before[~is_positive].mean():.2f} logits apart.")
    print(f"Padding moves a score by {shift.mean():+.2f} ± {1.96 * shift.std() / len(shift) ** 0.5:.2f} logits.")


if __name__ == "__main__":
    main(*map(Path, sys.argv[1:]))
