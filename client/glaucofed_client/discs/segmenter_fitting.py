"""The segmenter's training loop and its augmentation."""

from collections.abc import Sequence
from dataclasses import dataclass

import timm
import torch
from torch import Tensor, nn
from torch.nn import functional

from glaucofed_client.compute.device import Device
from glaucofed_client.discs.segmenter_network import INPUT_SIZE, SegmentationNetwork
from glaucofed_client.imaging.augmentation import sample_augmentation, transform_colours
from glaucofed_client.imaging.transforms import convert_to_tensor, normalize_images
from glaucofed_common.core.progress import Progress
from glaucofed_common.settings.backbones import BACKBONES
from glaucofed_common.settings.study import AugmentationSettings
from glaucofed_common.training.schedule import Schedule

CROP_SIZE = 256
CROP_DIAMETERS = 2.0

_BATCH_SIZE = 8
_ENCODER_RATE = 1e-4
_DECODER_RATE_FACTOR = 15
_COLOUR_SETTINGS = AugmentationSettings()


@dataclass(frozen=True)
class OutlinedCrops:
    """One source's crops, `CROP_DIAMETERS` wide at `CROP_SIZE`, as uint8: image, row, column, channel."""

    crops: Tensor
    masks: Tensor
    """The channels are disc and cup, and 255 means that every expert marked the pixel."""


def fit_segmenter(
    sources: Sequence[OutlinedCrops], step_count: int, device: Device, progress: Progress
) -> SegmentationNetwork:
    """Train a segmenter from DINOv2's weights, which are downloaded on first use.

    The experts of different sources draw cups of different sizes. With one cup output, the network would learn to
    recognize the camera. Each source therefore trains its own, and the result is their mean.

    Args:
        sources: The training crops. Each source is sampled in proportion to the fourth root of its size.
        step_count: The number of optimizer steps.
        device: The device and precision to train with.
        progress: Receives the step count.
    """
    torch.manual_seed(0)
    network = _create_pretrained_network(len(sources)).to(device.torch_device)
    crops, masks = torch.cat([source.crops for source in sources]), torch.cat([source.masks for source in sources])
    probabilities = torch.cat([torch.full((len(source.crops),), len(source.crops) ** -0.75) for source in sources])
    source_indices = torch.repeat_interleave(torch.tensor([len(source.crops) for source in sources]))
    decoder_parameters = [value for name, value in network.named_parameters() if not name.startswith("encoder")]
    groups = [{"params": list(network.encoder.parameters())}, {"params": decoder_parameters}]
    optimizer = torch.optim.AdamW(groups, weight_decay=0.05, fused=True)
    schedule = Schedule(1, 1, _ENCODER_RATE)
    for index in progress.track("Training the segmenter", range(step_count)):
        learning_rate = schedule.get_learning_rate(1, (index + 0.5) / step_count, "cosine")
        for group, factor in zip(optimizer.param_groups, (1, _DECODER_RATE_FACTOR), strict=True):
            group["lr"] = factor * learning_rate
        indices = torch.multinomial(probabilities, _BATCH_SIZE, replacement=True)
        images, targets = _distort_geometry(
            *(convert_to_tensor(part[indices], device.torch_device) for part in (crops, masks))
        )
        colour_parameters = sample_augmentation(_BATCH_SIZE, _COLOUR_SETTINGS).to(device.torch_device)
        images = transform_colours(_distort_optics(images), colour_parameters, _COLOUR_SETTINGS)
        with device.autocast():
            logits = network(normalize_images(images))
        logits = torch.stack([logits[:, 0], logits[range(_BATCH_SIZE), 1 + source_indices[indices]]], 1)
        optimizer.zero_grad()
        _compute_loss(logits, functional.avg_pool2d(targets, 2)).backward()
        nn.utils.clip_grad_norm_(network.parameters(), 1)
        optimizer.step()
    network.average_cup_outputs()
    return network.eval()


def _create_pretrained_network(cup_count: int) -> SegmentationNetwork:
    network = SegmentationNetwork(cup_count)
    pretrained = timm.create_model(BACKBONES["dinov2_small"].model_name, pretrained=True, img_size=INPUT_SIZE)
    network.encoder.load_state_dict(pretrained.state_dict(), strict=False)
    network.encoder.norm = nn.LayerNorm(network.encoder.embed_dim, eps=1e-6)  # The pretrained one fits block 12.
    return network


def _compute_loss(logits: Tensor, targets: Tensor) -> Tensor:
    """Cross-entropy plus each image's Dice loss, which gives a small cup the weight of a large one."""
    probabilities = logits.sigmoid()
    overlap, total = (probabilities * targets).sum((2, 3)), (probabilities.square() + targets.square()).sum((2, 3))
    dice = (2 * overlap + 2) / (total + 2)
    return 2 * functional.binary_cross_entropy_with_logits(logits, targets) + 1 - dice.mean()


def _distort_geometry(images: Tensor, masks: Tensor) -> tuple[Tensor, Tensor]:
    """Vary the pose, the cup's size within the disc, and how tightly the photograph was cropped."""
    count = len(images)

    def sample_uniform(low: float, high: float, channel_count: int = 1) -> Tensor:
        return low + (high - low) * torch.rand(count, 1, 1, channel_count, device=images.device)

    axis = (2 * torch.arange(INPUT_SIZE, device=images.device) + 1) / INPUT_SIZE - 1
    grid = torch.stack(torch.meshgrid(axis, axis, indexing="xy"), 2)
    scale = sample_uniform(1.15, 1.7) / CROP_DIAMETERS * sample_uniform(0.94, 1.06, 2) * sample_uniform(-1, 1, 2).sign()
    x, y = (scale * grid + sample_uniform(-0.07, 0.07, 2)).split(1, 3)
    angle = sample_uniform(-0.4, 0.4)
    grid = torch.cat([angle.cos() * x - angle.sin() * y, angle.sin() * x + angle.cos() * y], 3)
    radius = CROP_DIAMETERS * grid.norm(dim=3, keepdim=True)
    grid = grid * (1 + sample_uniform(-0.35, 0.3) * (-((radius / 0.85) ** 2)).exp())
    # A tight, ready-made crop is padded with its mirror image.
    edge = sample_uniform(1.15, 3, 2) / CROP_DIAMETERS
    mirrored_grid = torch.where(grid.abs() > edge, grid.sign() * 2 * edge - grid, grid)
    return (
        functional.grid_sample(images, mirrored_grid, padding_mode="reflection", align_corners=False),
        functional.grid_sample(masks, grid, align_corners=False),
    )


def _distort_optics(images: Tensor) -> Tensor:
    """Add uneven illumination, overexposure, a low resolution and sensor noise, each to half of the images."""
    count, size = len(images), images.shape[2:]

    def sample_strength() -> Tensor:
        return (2 * torch.rand(count, 1, 1, 1, device=images.device) - 1).clamp(min=0)

    illumination = functional.interpolate(torch.randn(count, 1, 3, 3, device=images.device), size, mode="bicubic")
    images = (images * (0.2 * sample_strength() * illumination + 0.35 * sample_strength()).exp()).clamp(max=1)
    blurred = functional.interpolate(functional.avg_pool2d(images, 3), size, mode="bicubic")
    noise = 0.02 * sample_strength() * torch.randn_like(images)
    return (torch.lerp(images, blurred, sample_strength()) + noise).clamp(0, 1)
