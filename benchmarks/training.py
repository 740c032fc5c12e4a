"""The `train`, `host-feed` and `time-to-auc` rows."""

import time
from contextlib import suppress
from functools import partial
from itertools import chain, islice, repeat
from pathlib import Path
from statistics import fmean, median
from unittest.mock import patch

import numpy as np
import torch
from PIL import Image

import glaucofed
from benchmarks import stock, tuned
from glaucofed_client.compute.device import select_device
from glaucofed_client.data.crop_loader import CropLoader
from glaucofed_client.training.sampler import sample_batches
from glaucofed_client.training.trainer import Trainer
from glaucofed_common.core.progress import SILENT
from glaucofed_common.core.state import TrainState
from glaucofed_common.models.pretrained import create_initial_model
from glaucofed_common.models.weights import flatten_weights, get_batch_norm_layers
from glaucofed_common.settings.trials import Trial
from glaucofed_common.training import rounds
from glaucofed_common.training.schedule import Schedule
from glaucofed_server.runs.run_directory import RunDirectory
from glaucofed_simulations.sites import discover_sites, load_sites

TARGET_AUC = 0.92
_REPEAT_COUNT = 3
_FULL_INPUT_SIZE = 300


def write_crops(data_directory: Path, work_directory: Path):
    """Write the default split's training and validation crops as files for the baselines, and return the splits."""
    layouts = discover_sites(data_directory, ())
    sites, _ = load_sites(layouts, glaucofed.Study(), RunDirectory(work_directory), glaucofed.Machine(), SILENT)
    splits = {site.name: site.get_split(Trial()) for site in sites}
    for name, split in splits.items():
        for split_name, samples in {"train": split.train, "validation": split.validation}.items():
            for index, sample in enumerate(samples):
                path = work_directory / "crops" / name / split_name / str(int(sample.is_positive)) / f"{index}.jpg"
                path.parent.mkdir(parents=True, exist_ok=True)
                Image.fromarray(split.load_pixels([sample], _FULL_INPUT_SIZE)[0]).save(path, quality=95)
    return splits


def measure_throughput(split, crop_directory: Path, study) -> tuple[float, ...]:
    """Return the images per second of the stock loop, the tuned loop and glaucofed, over rounds of the study's length.

    All three train the same layers, with frozen BatchNorm statistics. glaucofed's time includes loading and
    exporting the weights and the optimizer's state, as in every round.
    """
    device, step_count = select_device(glaucofed.Machine()), study.training.steps_per_round
    trainer, schedule = Trainer(study, device), Schedule(1, 10, 1e-4)
    state = trainer.train_round(TrainState(flatten_weights(create_initial_model(study, None))), [split], schedule, 1)
    trainable = {name: value.requires_grad for name, value in trainer.network.backbone.named_parameters()}

    def create_baseline_model():
        model = stock.create_model().train()
        for name, parameter in model.named_parameters():
            parameter.requires_grad_(trainable.get(name, True))
        for layer in get_batch_norm_layers(model).values():
            layer.eval()
        return model

    directory = crop_directory / split.site_name / "train"
    stock_model, tuned_loop = create_baseline_model(), tuned.TunedLoop(create_baseline_model(), device)
    stock_batches = chain.from_iterable(repeat(stock.create_loader(directory, is_training=True, size=study.input_size)))
    tuned_batches = chain.from_iterable(repeat(tuned.create_loader(directory, study.input_size, device)))
    stock.train_model(stock_model, islice(stock_batches, 2))
    tuned_loop.train_model(islice(tuned_batches, 2))
    seconds = [
        (
            _time_call(partial(stock.train_model, stock_model, islice(stock_batches, step_count))),
            _time_call(partial(tuned_loop.train_model, islice(tuned_batches, step_count))),
            _time_call(partial(trainer.train_round, state, [split], schedule, 2 + index)),
        )
        for index in range(_REPEAT_COUNT)
    ]
    return tuple(step_count * study.training.batch_size / median(column) for column in zip(*seconds, strict=True))


def measure_feed_rates(split) -> tuple[float, float]:
    """Return the crops per second that reach the step at 300 px: decoded each time, and through the crop loader.

    The loader starts empty, and both supply the batches of all rounds of a local model under the `full` preset.
    """
    study, rng = glaucofed.Study(preset="full"), np.random.default_rng(0)
    device = select_device(glaucofed.Machine()).torch_device
    batches = [batch for _ in range(study.baseline_rounds) for batch in sample_batches([split], study.training, rng)]
    baseline_batches = batches[:50]

    def decode_batches():
        for batch in baseline_batches:
            torch.from_numpy(split.load_pixels([sample for _, sample in batch], _FULL_INPUT_SIZE)).to(device)

    def load_batches():
        references = ([(split.cache, sample.crop) for _, sample in batch] for batch in batches)
        for _ in CropLoader(_FULL_INPUT_SIZE, device).load_batches(references):
            pass

    batch_size = study.training.batch_size
    return batch_size * len(baseline_batches) / _time_call(decode_batches), batch_size * len(batches) / _time_call(
        load_batches
    )


def _time_call(function) -> float:
    start_time = time.perf_counter()
    function()
    if torch.cuda.is_available():
        torch.cuda.synchronize()
    return time.perf_counter() - start_time


class _EarlyStop(BaseException):
    pass


def record_validation_curve(
    data_directory: Path, output_directory: Path, *, target_auc: float = 2, **settings
) -> list[tuple[float, float]]:
    """Return the seconds and the mean validation AUC after each round of the core model. No test patient is scored."""
    start_time, curve, save_checkpoint = time.perf_counter(), [], rounds.save_checkpoint
    round_count = glaucofed.Study(**settings).federation.rounds

    def record_round(path, history, arrays):
        save_checkpoint(path, history, arrays)
        validation = history.rounds[-1].validation
        curve.append((time.perf_counter() - start_time, fmean(validation[site].auc for site in stock.LARGE_SITES)))
        if curve[-1][1] >= target_auc or len(history.rounds) == round_count:
            raise _EarlyStop

    with patch.object(rounds, "save_checkpoint", record_round), suppress(_EarlyStop):
        glaucofed.simulate(data_directory, output_directory, arms=["federated"], **settings)
    return curve


def measure_time_to_auc(data_directory: Path, work_directory: Path, timeout: float) -> tuple[float, float]:
    """Return the seconds from cached crops to `TARGET_AUC`: baseline (a lower bound on timeout), then glaucofed."""
    seconds, auc = record_validation_curve(data_directory, work_directory / "time-to-auc", target_auc=TARGET_AUC)[-1]
    print(f"  glaucofed: AUC {auc:.3f} at {seconds:.0f} s", flush=True)
    baseline_seconds, history = stock.measure_time_to_auc(work_directory / "crops", TARGET_AUC, timeout)
    if (best_auc := max(history, default=0.5)) < TARGET_AUC:
        print(f"  The baseline was stopped at AUC {best_auc:.3f}, so the ratio is a lower bound.")
    return baseline_seconds, seconds if auc >= TARGET_AUC else float("inf")
