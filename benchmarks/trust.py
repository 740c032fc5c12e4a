"""How stable a model's probabilities are, and how faithful its heat maps.

Usage: python -m benchmarks.trust MODEL RUN DATA [COUNT]

It uses COUNT validation photographs from each hospital of the holdout study RUN.
"""

import sys
from io import BytesIO
from pathlib import Path

import cv2
import numpy as np
import pandas as pd
from PIL import Image
from scipy.stats import bootstrap

import glaucofed
from glaucofed_client.imaging.errors import ImageRejectedError
from glaucofed_client.inference.predictor import Predictor
from glaucofed_client.photographs.crops import crop_pixels

HIDDEN_FRACTION = 0.2
VARIANTS = {
    "re-saved": (lambda image: image, "JPEG"),
    "scaled by 0.7": (lambda image: image.resize([round(0.7 * length) for length in image.size]), "PNG"),
    "mirrored": (lambda image: image.transpose(Image.Transpose.FLIP_LEFT_RIGHT), "PNG"),
}


def classify_source(predictor: Predictor, source):
    try:
        crop = predictor.preprocessor.process_image(source)
    except ImageRejectedError:
        return None, None
    return crop, predictor.classify_crops([crop])[0]


def measure_stability(predictor: Predictor, path: Path, probability: float) -> dict[str, float]:
    """Return the change of probability under each variant, or NaN if the variant is rejected."""
    changes = {}
    for name, (transform, file_format) in VARIANTS.items():
        content = BytesIO()
        transform(Image.open(path).convert("RGB")).save(content, file_format, quality=85, compress_level=0)
        _, result = classify_source(predictor, BytesIO(content.getvalue()))
        changes[name] = abs(result.probability - probability) if result else np.nan
    return changes


def measure_faithfulness(predictor: Predictor, crop, decision, rng) -> tuple[dict[str, float], np.ndarray]:
    """Hide the hottest fifth, and a fifth at random. The random region is as smooth as a heat map."""
    size = predictor.card.preprocessing.input_size
    pixels, heatmap = crop_pixels(crop.encoded, size), predictor.compute_heatmap(crop, decision)
    maps = [cv2.resize(each, (size, size), interpolation=cv2.INTER_CUBIC) for each in (heatmap, rng.random((5, 5)))]
    mean_colour = pixels.mean((0, 1)).astype(np.uint8)
    hidden = [
        np.where((each >= np.quantile(each, 1 - HIDDEN_FRACTION))[..., None], mean_colour, pixels) for each in maps
    ]
    logits = predictor.predict_logits(np.stack([pixels, *hidden]))
    hottest_change, random_change = np.abs(logits[1:] - logits[0])
    coarse_heatmap = cv2.resize(maps[0], (5, 5), interpolation=cv2.INTER_AREA)
    return {"hottest": hottest_change, "random": random_change}, coarse_heatmap


def format_statistic(values, statistic) -> str:
    low, high = bootstrap([values], statistic, method="percentile", n_resamples=2000, rng=0).confidence_interval
    return f"{statistic(values):.3f} ({low:.3f} to {high:.3f})"


def main(model_path: Path, run_directory: Path, data_directory: Path, count: int) -> None:
    predictor, rng, rows, heatmaps = Predictor(model_path, glaucofed.Machine()), np.random.default_rng(0), [], []
    for splits_path in sorted(run_directory.glob("sites/*/splits.csv")):
        files = pd.read_csv(splits_path).query("split == 'validation'")["file"]
        for file in files.sample(min(count, len(files)), random_state=0):
            path = data_directory / splits_path.parent.name / file
            crop, result = classify_source(predictor, path)
            if result:
                changes, heatmap = measure_faithfulness(predictor, crop, result.decision, rng)
                rows.append(measure_stability(predictor, path, result.probability) | changes)
                heatmaps.append(heatmap)
    table, mean_heatmap = pd.DataFrame(rows), np.mean(heatmaps, 0)
    print(f"{len(table)} photographs")
    for name in VARIANTS:
        percentile = format_statistic(table[name].dropna(), lambda values: np.quantile(values, 0.95))
        print(f"{name}: 95th percentile of the change in probability {percentile}; {table[name].isna().sum()} rejected")
    for name, values in {"hottest": table["hottest"], "random": table["random"]}.items():
        print(f"Change of the score with the {name} fifth hidden: {format_statistic(values, np.mean)}")
    print(f"Difference: {format_statistic(table['hottest'] - table['random'], np.mean)}")
    print(f"Hottest corner over the mean, in the mean map: {mean_heatmap[::4, ::4].max() / mean_heatmap.mean():.2f}")


if __name__ == "__main__":
    main(*map(Path, sys.argv[1:4]), int(sys.argv[4]) if sys.argv[4:] else 30)
