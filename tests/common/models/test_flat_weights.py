import numpy as np
import torch

from glaucofed import Study
from glaucofed_common.models.classifier import Classifier
from glaucofed_common.models.weights import assign_weights, create_parameter_masks, flatten_weights


def test_batch_norm_mask_uses_layer_type():
    """Most BatchNorm layers of Xception have no "bn" in their names."""
    model = Classifier("xception", 71)
    channel_count = sum(layer.num_features for layer in model.modules() if isinstance(layer, torch.nn.BatchNorm2d))
    masks = create_parameter_masks(model, Study().training)
    assert (masks.batch_norm.sum(), masks.statistics.sum()) == (4 * channel_count, 2 * channel_count)


def test_flat_weights_ignore_memory_format():
    source, target = Classifier("test_resnet", 32), Classifier("test_resnet", 32).to(memory_format=torch.channels_last)
    assign_weights(target, flatten_weights(source))
    assert all(value.equal(target.state_dict()[name]) for name, value in source.state_dict().items())
    assert np.array_equal(flatten_weights(target), flatten_weights(source))
