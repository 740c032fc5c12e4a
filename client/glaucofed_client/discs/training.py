"""Train a localizer, and evaluate it on annotated images."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch
from safetensors.torch import save
from torch import Tensor

from glaucofed_client.compute.device import Device
from glaucofed_client.discs.annotations import DiscAnnotation, read_annotations
from glaucofed_client.discs.disc import Localizer
from glaucofed_client.discs.methods import FINDERS, WEIGHTS_PATHS
from glaucofed_client.discs.network import CellPredictions, DiscNetwork, compute_cell_centres
from glaucofed_client.discs.saliency_cnn import train_patch_classifier
from glaucofed_client.discs.views import View, ViewSampler, generate_non_fundus_view
from glaucofed_client.imaging.errors import ImageRejectedError
from glaucofed_common.core.enums import LocalizerMethod
from glaucofed_common.core.errors import GlaucofedError
from glaucofed_common.core.output_guards import check_overwrite
from glaucofed_common.core.progress import Progress
from glaucofed_common.core.storage import write_atomically

_FUNDUS_VIEWS_PER_BATCH = 30
_NON_FUNDUS_VIEWS_PER_BATCH = 2


@dataclass(frozen=True)
class LocalizerScore:
    """A localizer's accuracy. The public `glaucofed.train_localizer` returns it, so its fields keep their names.

    Attributes:
        photographs: The number of annotated images.
        hits: The number of images whose predicted centre is inside the annotated disc.
        unanswered: The number of images that the localizer rejected.
        centre_error: The median distance between the centres over the hits, in annotated diameters.
        diameter_error: The median relative error of the diameter over the hits that have an outline.
    """

    photographs: int
    hits: int
    unanswered: int
    centre_error: float
    diameter_error: float

    def __str__(self) -> str:
        return (
            f"centre inside the disc in {self.hits} of {self.photographs} ({self.hits / self.photographs:.1%}), "
            f"no answer in {self.unanswered}; median error {self.centre_error:.1%} in the centre, "
            f"{self.diameter_error:.1%} in the diameter"
        )


def train_localizer(
    annotation_directory: Path,
    output_path: Path,
    *,
    method: LocalizerMethod,
    held_out_source: str | None,
    step_count: int,
    device: Device,
    progress: Progress,
) -> LocalizerScore | None:
    """Train a localizer from random weights, and save them in float16.

    Args:
        annotation_directory: The directory that `read_annotations` reads.
        output_path: The safetensors file to write.
        method: A method that has weights.
        held_out_source: The source to exclude from training and to evaluate on, if any.
        step_count: The number of optimizer steps.
        device: The device on which `LocalizerMethod.NETWORK` trains. The other method trains on the CPU.
        progress: Receives the progress of reading and of training.

    Returns:
        The score on `held_out_source`, or None without one.

    Raises:
        GlaucofedError: If the annotations are invalid, `held_out_source` is unknown or the only source, `method` has
            no weights, or `output_path` exists and is not a weights file of `method`.
    """
    annotations = read_annotations(annotation_directory)
    test_set = [annotation for annotation in annotations if annotation.source == held_out_source]
    training_set = [annotation for annotation in annotations if annotation.source != held_out_source]
    if held_out_source is not None and not (test_set and training_set):
        sources = ", ".join(sorted({annotation.source for annotation in annotations}))
        raise GlaucofedError(
            f"Cannot hold out {held_out_source!r}: --hold-out must name one of two or more sources. "
            f"The sources in {annotation_directory} are: {sources}."
        )
    if method not in WEIGHTS_PATHS:
        raise GlaucofedError(f"--method {method} has no weights to train. Choose {' or '.join(WEIGHTS_PATHS)}.")
    check_overwrite(output_path, f"a weights file of the {method} localizer", lambda path: bool(FINDERS[method](path)))
    network = (
        _train_disc_network(training_set, step_count, device, progress)
        if method == LocalizerMethod.NETWORK
        else train_patch_classifier(training_set, step_count, progress)
    )
    tensors = {name: value.half().contiguous().cpu() for name, value in network.state_dict().items()}
    write_atomically(output_path, save(tensors), private=False)
    return evaluate_localizer(FINDERS[method](output_path), test_set) if test_set else None


def evaluate_localizer(localizer: Localizer, annotations: Sequence[DiscAnnotation]) -> LocalizerScore:
    """Compare a localizer's discs with the ground truth.

    Args:
        localizer: The localizer to evaluate.
        annotations: The test images.

    Raises:
        GlaucofedError: If an annotated image cannot be decoded.
    """
    centre_errors, diameter_errors, rejected_count = [], [], 0
    for annotation in annotations:
        try:
            disc = localizer.locate_disc(annotation.read_pixels())
        except ImageRejectedError:
            rejected_count += 1
            continue
        if (centre_error := annotation.compute_centre_error(disc)) < 0.5:
            centre_errors.append(centre_error)
            if annotation.is_outlined:
                diameter_errors.append(abs(disc.diameter / annotation.diameter - 1))
    medians = (float(np.median(errors or [np.nan])) for errors in (centre_errors, diameter_errors))
    return LocalizerScore(len(annotations), len(centre_errors), rejected_count, *medians)


def _train_disc_network(
    annotations: Sequence[DiscAnnotation], step_count: int, device: Device, progress: Progress
) -> DiscNetwork:
    samplers = [ViewSampler(annotation) for annotation in progress.track("Reading annotated photographs", annotations)]
    # Each source is sampled in proportion to the square root of its size.
    source_sizes = Counter(annotation.source for annotation in annotations)
    sampling_weights = np.array([source_sizes[annotation.source] ** -0.5 for annotation in annotations])
    probabilities = sampling_weights / sampling_weights.sum()
    rng = np.random.default_rng(0)
    torch.manual_seed(0)
    network = DiscNetwork().to(device.torch_device)
    optimizer = torch.optim.AdamW(network.parameters(), weight_decay=0.05, fused=True)
    scheduler = torch.optim.lr_scheduler.OneCycleLR(optimizer, 4e-3, total_steps=step_count + 1, pct_start=0.15)
    for _ in progress.track("Training the localizer", range(step_count)):
        indices = rng.choice(len(samplers), _FUNDUS_VIEWS_PER_BATCH, p=probabilities)
        views = [samplers[index].sample_view(rng) for index in indices]
        views += [generate_non_fundus_view(rng) for _ in range(_NON_FUNDUS_VIEWS_PER_BATCH)]
        with device.autocast():
            predictions = network(torch.from_numpy(np.stack([view.pixels for view in views])).to(device.torch_device))
        optimizer.zero_grad()
        _compute_loss(CellPredictions(*(tensor.cpu() for tensor in predictions)), views).backward()
        optimizer.step()
        scheduler.step()
    return network


def _compute_loss(predictions: CellPredictions, views: Sequence[View]) -> Tensor:
    """Cross-entropy against a Gaussian over the cells, plus L1 losses on the centre and the log diameter."""
    centres = torch.tensor([(view.x, view.y) for view in views], dtype=torch.float32)[:, None]
    diameters = torch.tensor([view.diameter for view in views], dtype=torch.float32)[:, None]
    is_outlined = torch.tensor([view.is_outlined for view in views])[:, None]
    # A disc whose centre is near the view's edge is neither present nor absent, and contributes no loss.
    distance_outside = ((centres - 0.5).abs().amax(2) - 0.5) / diameters
    is_present, is_absent = distance_outside < -0.1, distance_outside > 0.3
    std = (0.12 * diameters).clamp(min=0.02)
    cell_targets = (-(compute_cell_centres() - centres).square().sum(2) / (2 * std**2)).softmax(1) * is_present
    cell_loss = -(torch.cat([cell_targets, is_absent], 1) * predictions.logits.log_softmax(1)).sum()
    centre_loss = (cell_targets * (predictions.centres - centres).abs().sum(2) / diameters).sum()
    diameter_errors = (predictions.log_diameters - diameters.log()).abs()
    diameter_loss = (cell_targets * diameter_errors * torch.where(is_outlined, 1, 0.25)).sum()
    return (cell_loss + 3 * centre_loss + 5 * diameter_loss) / len(views)
