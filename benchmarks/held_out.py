"""Run a command so that PAPILA and Drishti-GS1 are each tested with a segmenter that never saw their photographs.

Usage: python -m benchmarks.held_out DATA WORK simulate DATA --out RUN ...

The two segmenters are trained into WORK if they are not there. Their agreement with the held-out experts is printed.
"""

import sys
from functools import cache
from pathlib import Path
from unittest.mock import patch

import numpy as np
from scipy.stats import bootstrap

import glaucofed
from glaucofed import cli
from glaucofed_client.data import ratio_cache
from glaucofed_client.discs.segmenter import WEIGHTS_PATH, Segmenter
from glaucofed_client.training.trainer import Trainer

TRAINING_SITES = {"papila": "drishti", "drishti": "papila"}
STEP_COUNT = 600


def train_held_out_segmenter(data_directory: Path, site_name: str, output_path: Path) -> None:
    score = glaucofed.train_segmenter(
        data_directory / TRAINING_SITES[site_name], output_path, hold_out=data_directory / site_name, steps=STEP_COUNT
    )
    errors = np.array(score.ratio_errors)
    print(f"{site_name}: {score}")
    for name, values in {
        "disc Dice": score.disc_dice,
        "cup Dice": score.cup_dice,
        "absolute error of the ratio": np.abs(errors),
        "the same without the mean error": np.abs(errors - errors.mean()),
    }.items():
        low, high = bootstrap([values], np.mean, method="percentile", rng=0).confidence_interval
        print(f"  {name}: {np.mean(values):.3f} ({low:.3f} to {high:.3f})", flush=True)


def main(data_directory: Path, work_directory: Path, arguments: list[str]) -> None:
    weights_paths = {name: work_directory / f"without-{name}.safetensors" for name in TRAINING_SITES}
    for name, path in weights_paths.items():
        if not path.exists():
            train_held_out_segmenter(data_directory, name, path)
    load_segmenter, predict_scores = cache(lambda path, device: Segmenter(path).to(device)), Trainer.predict_scores

    def predict_held_out_scores(trainer, weights, split, samples, **options):
        path = weights_paths.get(split.site_name, WEIGHTS_PATH) if samples == split.test else WEIGHTS_PATH
        with patch.object(ratio_cache, "get_shared_segmenter", lambda device: load_segmenter(path, device)):
            return predict_scores(trainer, weights, split, samples, **options)

    if arguments:
        with patch.object(Trainer, "predict_scores", predict_held_out_scores):
            cli.app(arguments)


if __name__ == "__main__":
    main(Path(sys.argv[1]), Path(sys.argv[2]), sys.argv[3:])
