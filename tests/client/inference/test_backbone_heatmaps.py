"""Grad-CAM for each backbone."""

import numpy as np
import pytest
import torch

import glaucofed
from glaucofed_client.inference.grad_cam import compute_grad_cam
from glaucofed_common.models.classifier import Classifier

DEFAULT_INPUT_SIZES = {
    "VGG16": 224,
    "VGG19": 224,
    "InceptionV3": 299,
    "ResNet-18": 224,
    "ResNet-34": 224,
    "ResNet-50": 224,
    "AlexNet": 224,
    "Xception": 299,
    "EfficientNet-B3": 160,
    "test_vit": 160,
    "test_convnext": 160,
}


def create_model_and_crop(backbone_name, input_size):
    torch.manual_seed(0)
    model = Classifier(backbone_name, input_size)
    torch.nn.init.normal_(model.head.weight)
    return model, np.random.default_rng(0).integers(0, 256, (input_size, input_size, 3), np.uint8)


@pytest.mark.parametrize(("backbone_name", "input_size"), DEFAULT_INPUT_SIZES.items())
def test_backbone_input_size_and_grad_cam(backbone_name, input_size):
    assert glaucofed.Study(backbone=backbone_name).input_size == input_size
    model, crop = create_model_and_crop(backbone_name, 128)
    heatmap = np.maximum(*(compute_grad_cam(model, backbone_name, crop, for_glaucoma=flag) for flag in (True, False)))
    assert heatmap.shape[0] == heatmap.shape[1] > 1
    assert heatmap.max() == pytest.approx(1, abs=0.01)


def test_grad_cam_equals_cam_under_average_pooling():
    model, crop = create_model_and_crop("resnet18", 96)
    activations = []
    model.backbone.layer4.register_forward_hook(lambda _, __, output: activations.append(output.detach()))
    for sign in (1, -1):
        heatmap = compute_grad_cam(model, "resnet18", crop, for_glaucoma=sign > 0)
        expected = torch.einsum("c,chw->hw", sign * model.head.weight[0].detach(), activations[0][0]).relu()
        assert heatmap * float(expected.max()) == pytest.approx(expected.numpy(), abs=1e-3)
