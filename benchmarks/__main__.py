"""`make bench`: time glaucofed and a baseline in turn. Run nothing else meanwhile."""

import csv
import tempfile
from collections.abc import Iterator
from functools import cached_property
from pathlib import Path
from typing import Annotated

import typer

import glaucofed
from benchmarks import predict, prepare, training, upload
from glaucofed_common.core.storage import write_csv
from glaucofed_common.models.card import ModelCard, RunContext
from glaucofed_common.models.model_file import save_model
from glaucofed_common.models.pretrained import create_initial_model
from glaucofed_common.models.weights import flatten_weights
from glaucofed_common.statistics.calibration import OperatingPoint

Row = tuple[str, str, float, float]
"""The name, the unit, the baseline's value and glaucofed's value."""

JOBS = ("train", "host-feed", "predict", "prepare", "deployed-round", "secure-round", "upload", "time-to-auc")


class Benchmark:
    """Has one `measure_*` method for each of `JOBS`."""

    def __init__(self, data_directory: Path, work_directory: Path, timeout: float) -> None:
        self.data_directory, self.work_directory, self.timeout = data_directory, work_directory, timeout
        self.study = glaucofed.Study()

    @cached_property
    def splits(self):
        return training.write_crops(self.data_directory, self.work_directory)

    def measure_train(self) -> Iterator[Row]:
        split, directory = self.splits["kim"], self.work_directory / "crops"
        every_layer = {"input_size": 300, "training": {"frozen_share": 0, "train_depthwise": True}}
        stock, tuned, actual = training.measure_throughput(split, directory, glaucofed.Study(**every_layer))
        yield "train", "images/s", stock, actual
        yield "train-tuned", "images/s", tuned, actual
        stock, tuned, actual = training.measure_throughput(split, directory, self.study)
        yield "train-standard", "images/s", stock, actual
        yield "train-standard-tuned", "images/s", tuned, actual

    def measure_host_feed(self) -> Iterator[Row]:
        yield "host-feed", "crops/s", *training.measure_feed_rates(self.splits["kim"])

    def measure_time_to_auc(self) -> Iterator[Row]:
        assert self.splits
        yield "time-to-auc", "s", *training.measure_time_to_auc(self.data_directory, self.work_directory, self.timeout)

    def measure_predict(self) -> Iterator[Row]:
        context, model_path = RunContext(run="0" * 16, study=self.study), self.work_directory / "model.safetensors"
        card = ModelCard.from_context(context, "federated", (), 0, OperatingPoint())
        save_model(model_path, create_initial_model(self.study, None), card)
        yield "predict", "photographs/s", *predict.measure_rates(self.data_directory, model_path)

    def measure_prepare(self) -> Iterator[Row]:
        yield "prepare", "photographs/s", *prepare.measure_rates(self.data_directory)

    def measure_deployed_round(self) -> Iterator[Row]:
        from benchmarks import deployed

        stock = deployed.measure_stock_round(self.work_directory / "stock", secure=False, node_count=2, round_count=2)
        seconds = deployed.measure_glaucofed_round(self.work_directory / "plain", secure=False, node_count=2)
        yield "deployed-round", "s", stock["seconds"], seconds

    def measure_secure_round(self) -> Iterator[Row]:
        from benchmarks import deployed

        stock_directory, directory = self.work_directory / "stock-secure", self.work_directory / "secure"
        stock = deployed.measure_stock_round(stock_directory, secure=True, node_count=3, round_count=1)
        seconds = deployed.measure_glaucofed_round(directory, secure=True, node_count=3)
        yield "secure-round", "s", stock["seconds"], seconds
        sent_bytes = deployed.count_round_bytes(directory / "state-site0")
        yield "secure-upload", "MB a round", stock["upload"] / 1e6, sent_bytes / 1e6

    def measure_upload(self) -> Iterator[Row]:
        float32_bytes = self.study.federation.rounds * flatten_weights(create_initial_model(self.study, None)).nbytes
        megabytes, auc = upload.measure_upload(self.data_directory, self.work_directory / "compressed")
        yield "upload", "MB", float32_bytes / 1e6, megabytes
        _, baseline_auc = upload.measure_upload(self.data_directory, self.work_directory / "float32", compress=False)
        yield "upload-auc", "AUC", baseline_auc, auc


def main(
    data_directory: Annotated[Path, typer.Argument(metavar="DATA", help="The directory of the six hospitals.")],
    jobs: Annotated[list[str] | None, typer.Argument(help="Repeat only these jobs, and keep the other rows.")] = None,
    output_path: Annotated[Path, typer.Option("--out")] = Path("benchmarks.csv"),
    timeout: Annotated[float, typer.Option(help="Seconds after which the time-to-auc baseline is stopped.")] = 3600,
):
    if unknown_jobs := set(jobs or ()) - set(JOBS):
        raise typer.BadParameter(f"{', '.join(unknown_jobs)}: choose from {', '.join(JOBS)}")
    stored_lines = output_path.read_text().splitlines()[1:] if jobs and output_path.exists() else []
    rows = {row[0]: row for row in csv.reader(stored_lines)}
    with tempfile.TemporaryDirectory() as work_directory:
        benchmark = Benchmark(data_directory, Path(work_directory), timeout)
        for job in jobs or JOBS:
            for name, unit, baseline, actual in getattr(benchmark, f"measure_{job.replace('-', '_')}")():
                ratio = actual / baseline if unit.endswith("/s") or unit == "AUC" else baseline / actual
                rows[name] = name, unit, *(round(value, 3) for value in (baseline, actual, ratio))
                print(*rows[name], sep=",", flush=True)
                write_csv(output_path, ["name", "unit", "baseline", "glaucofed", "ratio"], rows.values())


if __name__ == "__main__":
    typer.run(main)
