"""AlexNet, which comes from torchvision instead of timm."""

import torch
import torchvision

import glaucofed
from glaucofed_common.models.pretrained import create_initial_model


def test_alexnet_loads_torchvision_weights(tmp_path):
    expected = {name: value for name, value in torchvision.models.alexnet().state_dict().items() if "features" in name}
    torch.save(expected, tmp_path / "alexnet.pth")
    model = create_initial_model(glaucofed.Study(backbone="alexnet"), tmp_path / "alexnet.pth")
    torch.testing.assert_close(dict(model.backbone.state_dict()), expected)
