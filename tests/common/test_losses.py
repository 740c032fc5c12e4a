import pytest
import torch
from torchvision.ops import sigmoid_focal_loss

import glaucofed

LOGITS, TARGETS = torch.tensor([-3.0, 0.2, 1.5, 200.0, -200.0]), torch.tensor([0.0, 1.0, 0.0, 1.0, 1.0])


def create_focal_loss(gamma):
    return glaucofed.Study(
        training={"loss": "focal", "loss_options": {"focal": {"gamma": gamma}}}
    ).training.create_loss()


@pytest.mark.parametrize("gamma", [0, 0.5, 2])
def test_focal_loss_matches_torchvision(gamma):
    logits = LOGITS.clone().requires_grad_()
    loss = create_focal_loss(gamma).compute_loss(logits, TARGETS)
    torch.testing.assert_close(loss, sigmoid_focal_loss(LOGITS, TARGETS, alpha=-1, gamma=gamma, reduction="mean"))
    assert torch.autograd.grad(loss, logits)[0].isfinite().all()


def test_registration_errors_name_the_fix():
    with pytest.raises(TypeError, match=r"subclass of glaucofed\.Loss"):
        glaucofed.register_loss("function")(lambda logits, targets: logits.mean())
    with pytest.raises(TypeError, match=r'@register_loss\("name"\)'):
        glaucofed.register_loss(glaucofed.Loss)
