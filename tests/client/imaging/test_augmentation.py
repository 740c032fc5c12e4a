"""The optional augmentations."""

import torch

from glaucofed_client.imaging.augmentation import apply_augmentation, sample_augmentation
from glaucofed_common.settings.study import AugmentationSettings

DISABLED_TRANSFORMS = {"rotation": 0, "zoom": 0, "shift": 0, "tone": False, "sharpness": False}


def augment_images(images, **enabled_transforms):
    settings = AugmentationSettings(**DISABLED_TRANSFORMS, **enabled_transforms)
    torch.manual_seed(0)
    return apply_augmentation(images, sample_augmentation(len(images), settings), settings)


def test_luminance_stretch_and_vertical_flip():
    images = torch.full((40, 3, 32, 32), 90 / 255)
    images[:, :, :16] = 145 / 255
    augmented = augment_images(images, luminance_stretch=True, vertical_flip=True)
    levels = {(round(510 * float(image[0, 4, 16])), round(510 * float(image[0, 27, 16]))) for image in augmented}
    assert levels == {(290, 180), (180, 290), (255, 0), (0, 255)}


def test_channel_mixing_preserves_grey():
    grey, red = (
        augment_images(torch.tensor(colour)[:, None, None].expand(40, 3, 8, 8), channel_mixing=True)
        for colour in ([0.5] * 3, [1.0, 0, 0])
    )
    torch.testing.assert_close(grey, torch.full_like(grey, 0.5))
    assert 0.5 < (red[:, 1:] > 0).float().mean() < 0.9


def test_channel_mixing_defaults_to_tone():
    assert (AugmentationSettings().channel_mixing, AugmentationSettings(tone=False).channel_mixing) == (True, False)
