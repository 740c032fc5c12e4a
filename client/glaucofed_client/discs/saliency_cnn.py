"""A localizer in which saliency proposes regions, and a shallow network accepts the first that contains a disc."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np
import torch
from safetensors.torch import load_file
from torch import Tensor, nn

from glaucofed_client.discs.annotations import DiscAnnotation
from glaucofed_client.discs.classical import find_salient_regions
from glaucofed_client.discs.disc import Disc
from glaucofed_client.imaging.augmentation import apply_augmentation, sample_augmentation
from glaucofed_client.imaging.errors import ImageRejectedError, ImageRejection
from glaucofed_client.imaging.geometry import Window
from glaucofed_client.imaging.pixels import Pixels
from glaucofed_client.imaging.transforms import convert_to_tensor, normalize_images
from glaucofed_common.core.progress import Progress
from glaucofed_common.settings.study import AugmentationSettings

DEFAULT_WEIGHTS_PATH = Path(__file__).with_name("saliency_cnn.safetensors")
_MAX_REGIONS = 12
_PATCH_SIZE = 48
_PATCHES_PER_CLASS = 16  # in one training batch
_CPU = torch.device("cpu")


class SaliencyCnnLocalizer:
    """Classifies the salient regions in descending order of saliency, on the CPU.

    Args:
        weights_path: A safetensors file, as `train_localizer` writes it.
    """

    def __init__(self, weights_path: Path = DEFAULT_WEIGHTS_PATH) -> None:
        self._network = _create_patch_classifier().eval()
        self._network.load_state_dict(load_file(weights_path))

    @torch.inference_mode()
    def locate_disc(self, pixels: Pixels) -> Disc:
        """Implement `Localizer.locate_disc`."""
        for region in find_salient_regions(pixels, _MAX_REGIONS):
            images = convert_to_tensor(_extract_patch(pixels, region)[None], _CPU)
            logit: Tensor = self._network(normalize_images(images))
            if logit > 0:
                return replace(region, confidence=float(logit.sigmoid()))
        raise ImageRejectedError(ImageRejection.NO_DISC)


def train_patch_classifier(annotations: Sequence[DiscAnnotation], step_count: int, progress: Progress) -> nn.Module:
    """Train the network of `SaliencyCnnLocalizer` on jittered annotations and on the regions that saliency proposes.

    Args:
        annotations: The training images.
        step_count: The number of optimizer steps.
        progress: Receives the progress of reading and of training.

    Raises:
        GlaucofedError: If an annotated image is rejected.
    """
    rng = np.random.default_rng(0)
    positives: list[Pixels] = []
    negatives: list[Pixels] = []
    for annotation in progress.track("Reading annotated photographs", annotations):
        pixels = annotation.read_pixels()
        centres = rng.normal([annotation.x, annotation.y], 0.15 * annotation.diameter, (3, 2))
        jittered = [Disc(x, y, annotation.diameter * rng.uniform(0.8, 1.4), 1) for x, y in centres]
        for region in [*jittered, *find_salient_regions(pixels, _MAX_REGIONS)]:
            is_positive = annotation.compute_centre_error(region) < 0.5
            (positives if is_positive else negatives).append(_extract_patch(pixels, region))
    torch.manual_seed(0)
    network = _create_patch_classifier()
    optimizer = torch.optim.AdamW(network.parameters(), weight_decay=0.05)
    scheduler = torch.optim.lr_scheduler.OneCycleLR(optimizer, 3e-3, total_steps=step_count + 1)
    targets = torch.tensor([1.0, 0.0]).repeat_interleave(_PATCHES_PER_CLASS)
    augmentation = AugmentationSettings(rotation=30, shift=0.03, vertical_flip=True, channel_mixing=False)
    for _ in progress.track("Training the shallow network", range(step_count)):
        batch = [
            patches[index]
            for patches in (positives, negatives)
            for index in rng.integers(len(patches), size=_PATCHES_PER_CLASS)
        ]
        parameters = sample_augmentation(len(batch), augmentation)
        images = apply_augmentation(convert_to_tensor(np.stack(batch), _CPU), parameters, augmentation)
        logits = network(normalize_images(images))
        optimizer.zero_grad()
        nn.functional.binary_cross_entropy_with_logits(logits, targets).backward()
        optimizer.step()
        scheduler.step()
    return network


def _create_patch_classifier() -> nn.Module:
    """The order of the layers determines the keys of the weights file."""
    blocks = [
        nn.Sequential(
            nn.Conv2d(in_channels, out_channels, 3, padding=1), nn.BatchNorm2d(out_channels), nn.ReLU(), nn.MaxPool2d(2)
        )
        for in_channels, out_channels in ((3, 12), (12, 24), (24, 48))
    ]
    head = [nn.Flatten(), nn.Linear(48 * (_PATCH_SIZE // 8) ** 2, 32), nn.ReLU(), nn.Linear(32, 1), nn.Flatten(0)]
    return nn.Sequential(*blocks, *head)


def _extract_patch(pixels: Pixels, region: Disc) -> Pixels:
    return Window(region.x, region.y, 2.2 * region.diameter).extract_pixels(pixels, _PATCH_SIZE, mirror=True)
