"""`make bench-gpu`: the CUDA tests, the GPU rows and the `full` preset's study, with a Markdown table for the docs.

Usage: python -m benchmarks.gpu DATA WORK

The study in WORK resumes if the command is repeated, so delete WORK to time it again.
"""

import subprocess
import sys
import time
from pathlib import Path

import pandas as pd
import torch

import glaucofed

TARGETS = {"train": 6, "train-standard": 6, "train-tuned": 2, "time-to-auc": 10, "predict": 10}


def run_module(*arguments) -> None:
    subprocess.run([sys.executable, "-m", *arguments], check=True)


def main(data_directory: Path, work_directory: Path) -> None:
    if not torch.cuda.is_available():
        sys.exit("torch finds no CUDA device. Use `make bench` on this machine.")
    run_module("pytest", "-k", "cuda")
    rows_path = work_directory / "benchmarks.csv"
    run_module("benchmarks", data_directory, "train", "predict", "time-to-auc", "--out", rows_path)
    start_time = time.perf_counter()
    glaucofed.simulate(data_directory, work_directory / "full", preset="full")
    minutes = (time.perf_counter() - start_time) / 60
    lines = [
        f"On {torch.cuda.get_device_name()} with torch {torch.__version__}, the `full` study took {minutes:.0f} min.",
        "",
        "| Row | Unit | Baseline | glaucofed | Ratio | Target |",
        "|---|---|---|---|---|---|",
        *(
            f"| `{row.name}` | {row.unit} | {row.baseline:.1f} | {row.glaucofed:.1f} | {row.ratio:.1f} "
            f"| {TARGETS.get(row.name, '')} |"
            for row in pd.read_csv(rows_path).itertuples()
        ),
    ]
    (work_directory / "table.md").write_text("\n".join(lines) + "\n")
    print(*lines, f"\nWrote {work_directory}/table.md. The study's figures are in {work_directory}/full.", sep="\n")


if __name__ == "__main__":
    main(*map(Path, sys.argv[1:]))
