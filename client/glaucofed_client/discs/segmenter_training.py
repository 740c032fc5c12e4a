"""Train the segmenter from outlined photographs, and evaluate it on a source that was held out."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch
from safetensors.torch import save
from torch.nn import functional

from glaucofed_client.compute.device import Device
from glaucofed_client.compute.executor import INFERENCE_BATCH_SIZE
from glaucofed_client.discs.localizer import NetworkLocalizer
from glaucofed_client.discs.outlines import OutlinedImage, find_outlined_images
from glaucofed_client.discs.segmenter import Segmenter, compute_vertical_ratio
from glaucofed_client.discs.segmenter_fitting import CROP_DIAMETERS, CROP_SIZE, OutlinedCrops, fit_segmenter
from glaucofed_client.discs.segmenter_network import INPUT_DIAMETERS, quantize_weights
from glaucofed_client.imaging.errors import ImageRejection
from glaucofed_client.imaging.geometry import Window
from glaucofed_client.imaging.parallel import map_in_parallel
from glaucofed_client.imaging.pixels import Pixels
from glaucofed_client.imaging.reader import read_pixels
from glaucofed_common.core.errors import GlaucofedError
from glaucofed_common.core.output_guards import check_outside_data, check_overwrite
from glaucofed_common.core.progress import Progress
from glaucofed_common.core.storage import write_atomically


@dataclass(frozen=True)
class SegmenterScore:
    """A segmenter's agreement with the regions that at least half of the experts marked, for each image.

    Attributes:
        disc_dice: The Dice coefficient of the disc.
        cup_dice: The Dice coefficient of the cup.
        ratio_errors: The segmenter's vertical cup-to-disc ratio minus the experts'.
    """

    disc_dice: tuple[float, ...]
    cup_dice: tuple[float, ...]
    ratio_errors: tuple[float, ...]

    def __str__(self) -> str:
        return (
            f"{len(self.disc_dice)} photographs; mean Dice {np.mean(self.disc_dice):.3f} for the disc and "
            f"{np.mean(self.cup_dice):.3f} for the cup; mean absolute error of the ratio "
            f"{np.abs(self.ratio_errors).mean():.3f}, and mean error {np.mean(self.ratio_errors):+.3f}"
        )


def train_segmenter(
    directories: Sequence[Path],
    output_path: Path,
    *,
    held_out_directory: Path | None,
    step_count: int,
    device: Device,
    progress: Progress,
) -> SegmenterScore | None:
    """Train a segmenter, and save its weights.

    Args:
        directories: One directory of outlined photographs for each source.
        output_path: The safetensors file to write.
        held_out_directory: Another source, to evaluate on.
        step_count: The number of optimizer steps.
        device: The device and precision to train with.
        progress: Receives the progress of reading and of training.

    Returns:
        The score on `held_out_directory`, or None without one.

    Raises:
        GlaucofedError: If a directory has no outlines, a held-out photograph is also a training photograph, or
            `output_path` exists and is not a segmenter's weights file.
    """
    check_outside_data(output_path, [*directories, *filter(None, [held_out_directory])], "--out")
    check_overwrite(output_path, "a weights file of the segmenter", lambda path: bool(Segmenter(path)))
    sources = [find_outlined_images(directory) for directory in directories]
    test_images = find_outlined_images(held_out_directory) if held_out_directory else []
    training_paths = {image.path.resolve() for source in sources for image in source}
    if any(image.path.resolve() in training_paths for image in test_images):
        raise GlaucofedError(f"--hold-out {held_out_directory} has training photographs. Name another source.")
    network = fit_segmenter([load_crops(source, progress) for source in sources], step_count, device, progress)
    write_atomically(output_path, save(quantize_weights(network)), private=False)
    return evaluate_segmenter(Segmenter(output_path), load_crops(test_images, progress)) if test_images else None


def load_crops(images: Sequence[OutlinedImage], progress: Progress) -> OutlinedCrops:
    """Crop each photograph and its outlines around the localizer's disc, as `measure` does.

    Args:
        images: The photographs of one source.
        progress: Receives progress updates, and the number of photographs that are left out.

    Raises:
        GlaucofedError: If an outline is invalid, or no photograph has a disc.
    """
    localizer = NetworkLocalizer()

    def load_crop(image: OutlinedImage) -> Pixels:
        pixels = read_pixels(image.path)
        disc = localizer.locate_disc(pixels)
        window = Window(disc.x, disc.y, CROP_DIAMETERS * disc.diameter)
        masks = window.extract_pixels(image.load_masks(*pixels.shape[:2]), CROP_SIZE)
        return np.concatenate([window.extract_pixels(pixels, CROP_SIZE, mirror=True), masks], axis=2)

    results = zip(progress.track("Finding discs", images), map_in_parallel(load_crop, images), strict=True)
    if not (crops := [crop for _, crop in results if not isinstance(crop, ImageRejection)]):
        raise GlaucofedError(f"No optic disc was found in any of {len(images)} photographs, such as {images[0].path}.")
    if len(crops) < len(images):
        progress.note(f"{len(images) - len(crops)} of {len(images)} photographs have no disc found, and are left out.")
    return OutlinedCrops(*torch.from_numpy(np.stack(crops)).split(3, 3))


def evaluate_segmenter(segmenter: Segmenter, source: OutlinedCrops) -> SegmenterScore:
    """Compare a segmenter with the experts' outlines, at the resolution of `source`.

    Args:
        segmenter: A segmenter on the CPU.
        source: The test crops.
    """
    logits = torch.cat([segmenter(crops, CROP_DIAMETERS) for crops in source.crops.split(INFERENCE_BATCH_SIZE)])
    margin = round(CROP_SIZE * (1 - INPUT_DIAMETERS / CROP_DIAMETERS) / 2)
    predicted = functional.interpolate(logits, CROP_SIZE - 2 * margin, mode="bicubic") > 0
    predicted, expected = functional.pad(predicted, 4 * [margin]), source.masks.permute(0, 3, 1, 2) > 127
    dice = 2 * (predicted & expected).sum((2, 3)) / (predicted.sum((2, 3)) + expected.sum((2, 3))).clamp(min=1)
    disc_heights, cup_heights = expected.any(3).sum(2).unbind(1)
    ratio_errors = compute_vertical_ratio(logits) - cup_heights / disc_heights.clamp(min=1)
    return SegmenterScore(*(tuple(values.tolist()) for values in (*dice.unbind(1), ratio_errors)))
