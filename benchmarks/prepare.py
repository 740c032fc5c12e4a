"""Full-size photographs per second, from file to cached crop: python -m benchmarks.prepare DATA [--cpu-time]

With --cpu-time, the rates are per second of CPU time, so they show no gain from using several cores.
"""

import shutil
import sys
import time
from collections.abc import Callable
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
from PIL import Image

from glaucofed_client.discs.localizer import NetworkLocalizer
from glaucofed_client.photographs.cache import CachedCrop, CropCache
from glaucofed_common.core.progress import SILENT
from glaucofed_common.settings.study import Study

_REPEAT_COUNT = 3


def measure_rates(data_directory: Path, clock: Callable[[], float] = time.perf_counter) -> tuple[float, float]:
    """Return the baseline's rate and glaucofed's on HRF's 8-megapixel files, each from an empty cache."""
    files = _list_files(data_directory)
    seconds = [
        [_time_call(prepare, files, clock) for prepare in (_prepare_sequentially, _prepare_with_cache)]
        for _ in range(_REPEAT_COUNT)
    ]
    baseline, actual = len(files) / np.median(seconds, axis=0)
    return float(baseline), float(actual)


def measure_moved_rate(data_directory: Path, clock: Callable[[], float]) -> float:
    """Return glaucofed's rate on files that it has cached under other paths."""
    files = _list_files(data_directory)
    with TemporaryDirectory() as directory:
        _prepare_with_cache(files, Path(directory))
        copies = [Path(shutil.copy(file, directory)) for file in files]
        start = clock()
        _prepare_with_cache(copies, Path(directory))
        return len(files) / (clock() - start)


def _list_files(data_directory: Path) -> list[Path]:
    return sorted((data_directory / "hrf").rglob("*.[jJ][pP][gG]"))


def _prepare_sequentially(files: list[Path], cache_directory: Path) -> None:
    """A full decode and the same localizer. It computes neither the digest nor the signature, as glaucofed does."""
    localizer, diameters = NetworkLocalizer(), Study().crop_diameters
    for file in files:
        with Image.open(file) as image:
            disc = localizer.locate_disc(np.asarray(image))
            half = diameters * disc.diameter / 2
            crop = image.crop((disc.x - half, disc.y - half, disc.x + half, disc.y + half))
            crop.resize((320, 320)).save(cache_directory / file.name, quality=96, subsampling=0)


def _prepare_with_cache(files: list[Path], cache_directory: Path) -> None:
    study = Study()
    crops = CropCache(cache_directory, study.crop_diameters, study.localizer).prepare_crops(
        files, SILENT, keep_ungradable=True
    )
    assert all(isinstance(crop, CachedCrop) for crop in crops)


def _time_call(prepare: Callable[[list[Path], Path], None], files: list[Path], clock: Callable[[], float]) -> float:
    with TemporaryDirectory() as cache_directory:
        start = clock()
        prepare(files, Path(cache_directory))
        return clock() - start


if __name__ == "__main__":
    clock = time.process_time if "--cpu-time" in sys.argv else time.perf_counter
    baseline, actual = measure_rates(Path(sys.argv[1]), clock)
    print(f"photographs per second: baseline {baseline:.1f}, glaucofed {actual:.1f}, ratio {actual / baseline:.2f}")
    print(f"moved files per second: {measure_moved_rate(Path(sys.argv[1]), clock):.0f}")
