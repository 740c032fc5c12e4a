"""Initial weights from a local file."""

import pytest
import timm
from safetensors.torch import save_file

from glaucofed import GlaucofedError, Study
from glaucofed_common.models.pretrained import create_initial_model


@pytest.mark.parametrize("content", ["missing", "text", "another model", "half the layers"])
def test_invalid_weights_file_is_rejected(tmp_path, content):
    path = tmp_path / "weights.safetensors"
    if content == "text":
        path.write_text("<html>")
    elif content != "missing":
        state_dict = timm.create_model("test_vit" if content == "another model" else "test_resnet").state_dict()
        save_file(dict(list(state_dict.items())[:30]), path)
    with pytest.raises(GlaucofedError, match="--weights FILE"):
        create_initial_model(Study(backbone="test_resnet"), path)
