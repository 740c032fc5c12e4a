"""Measure each localization method on each source of annotated photographs.

A trainable method is trained without the source that it is measured on. Weights are kept in WORK, so an
interrupted measurement continues.

    python -m benchmarks.localizers DISCS WORK
"""

import sys
import time
from pathlib import Path

import glaucofed
from glaucofed_client.discs.annotations import read_annotations
from glaucofed_client.discs.methods import FINDERS, WEIGHTS_PATHS
from glaucofed_client.discs.training import evaluate_localizer
from glaucofed_common.core.enums import LocalizerMethod


def main(annotation_directory: Path, work_directory: Path) -> None:
    annotations = read_annotations(annotation_directory)
    for method in LocalizerMethod:
        for source in sorted({disc.source for disc in annotations}):
            weights_path = work_directory / f"{method}-without-{source}.safetensors"
            if method in WEIGHTS_PATHS and not weights_path.exists():
                glaucofed.train_localizer(annotation_directory, weights_path, method=method, hold_out=source)
            localizer = FINDERS[method](weights_path) if method in WEIGHTS_PATHS else FINDERS[method]()
            start_time = time.perf_counter()
            score = evaluate_localizer(localizer, [disc for disc in annotations if disc.source == source])
            milliseconds = 1000 * (time.perf_counter() - start_time) / score.photographs
            print(f"{method}, {source}: {score}; {milliseconds:.0f} ms each")


if __name__ == "__main__":
    main(*map(Path, sys.argv[1:]))
