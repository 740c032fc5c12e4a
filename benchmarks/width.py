"""Seconds for each command on few and many photographs, through the command line and through Python.

Usage: python -m benchmarks.width DATA RUN WORK [COUNT...]

RUN is a finished study. The photographs are HYGD's, each with a unique corner so that none is a copy of another file.
Every measurement starts from an empty cache. Python's time excludes the imports, which a first call has made.
"""

import os
import re
import subprocess
import sys
import tempfile
import time
from itertools import cycle, islice
from pathlib import Path

import cv2
import httpx
import pandas as pd

import glaucofed

MIN_FINETUNING_COUNT = 20


def write_site(data_directory: Path, directory: Path, count: int) -> Path:
    paths = {path.name: path for path in (data_directory / "hygd").rglob("*.jpg")}
    labels = pd.read_csv(next((data_directory / "hygd").rglob("Labels.csv")), index_col=False)
    rows = labels.sample(frac=1, random_state=0)[["Image Name", "Label"]].itertuples(index=False)
    for index, (name, label) in enumerate(islice(cycle(rows), count)):
        path = directory / ("glaucoma" if label == "GON+" else "normal") / f"{index}.jpg"
        if not path.exists():
            path.parent.mkdir(parents=True, exist_ok=True)
            cv2.imwrite(path, cv2.putText(cv2.imread(paths[name]), str(index), (0, 12), 0, 0.4, (12, 12, 12)))
    return directory


def time_call(function, work_directory: Path) -> float:
    with tempfile.TemporaryDirectory(dir=work_directory) as directory:
        os.environ.update(GLAUCOFED_CACHE=f"{directory}/cache", GLAUCOFED_STATE=f"{directory}/state")
        start_time = time.perf_counter()
        function(Path(directory) / "output")
        return time.perf_counter() - start_time


def time_command(name: str, inputs: list[Path], work_directory: Path) -> tuple[float, float]:
    def run_command(output_path: Path) -> None:
        command = [sys.executable, "-m", "glaucofed", name, *inputs, "--out", output_path]
        subprocess.run(command, check=True, capture_output=True)

    def call_function(output_path: Path) -> None:
        getattr(glaucofed, name)(*inputs, out=output_path)

    return time_call(run_command, work_directory), time_call(call_function, work_directory)


def time_screen(model_path: Path, site: Path) -> float:
    """Return the seconds to start the page's server and to upload every photograph."""
    start_time = time.perf_counter()
    command = [sys.executable, "-u", "-m", "glaucofed", "screen", model_path]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True) as process:
        url = next(match[0] for line in process.stdout if (match := re.search(r"http://\S+", line)))
        with httpx.Client(trust_env=False, timeout=60) as client:
            for path in site.rglob("*.jpg"):
                client.post(f"{url}score", content=path.read_bytes())
        process.terminate()
    return time.perf_counter() - start_time


def main(data_directory: Path, run_directory: Path, work_directory: Path, counts: list[int]) -> None:
    model_path = run_directory / "models/core.safetensors"
    glaucofed.predict(model_path, write_site(data_directory, work_directory / "1", 1))
    print("command,photographs,command line,Python")
    print("report,", *(f"{value:.1f}" for value in time_command("report", [run_directory], work_directory)), sep=",")
    for count in counts:
        site = write_site(data_directory, work_directory / str(count), count)
        commands = {name: [site] for name in ("check", "measure")}
        commands |= {name: [model_path, site] for name in ("predict", "refer", "evaluate")}
        commands |= {"finetune": [model_path, site]} if count >= MIN_FINETUNING_COUNT else {}
        for name, inputs in commands.items():
            seconds = time_command(name, inputs, work_directory)
            print(name, count, *(f"{value:.1f}" for value in seconds), sep=",", flush=True)
        print(f"screen,{count},{time_screen(model_path, site):.1f},", flush=True)


if __name__ == "__main__":
    main(*map(Path, sys.argv[1:4]), list(map(int, sys.argv[4:])) or [1, 100, 10_000])
