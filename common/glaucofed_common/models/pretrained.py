"""A study's initial weights. timm does not require a weights file to match the backbone, so it is validated here."""

import logging
import re
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from pathlib import Path

import timm
import torch
import torchvision
from safetensors import SafetensorError, safe_open
from torch import nn

from glaucofed_common.core.errors import GlaucofedError
from glaucofed_common.models.classifier import Classifier, resolve_model_name
from glaucofed_common.models.model_file import CARD_KEY
from glaucofed_common.models.weights import get_float_tensors
from glaucofed_common.settings.backbones import ALEXNET, get_backbone
from glaucofed_common.settings.study import Study

_MAX_LISTED_NAMES = 2


def create_initial_model(study: Study, weights_path: Path | None) -> Classifier:
    """Return the classifier that every arm starts from. A failure to load never falls back to random weights.

    Args:
        study: Supplies `backbone`, `input_size`, `pretrained` and `seed`.
        weights_path: The backbone's pretrained weights. If None and `study.pretrained` is true, they are downloaded.

    Raises:
        GlaucofedError: If the pretrained weights cannot be loaded or do not match the backbone, or if `weights_path`
            is set and `study.pretrained` is false.
    """
    if weights_path and not study.pretrained:
        raise GlaucofedError(
            f"--weights is {weights_path}, but the study asks for random weights (pretrained = false). "
            "Remove one of the two."
        )
    if weights_path:
        _reject_model_file(weights_path)
    random_model = _create_seeded_model(study)
    if not study.pretrained:
        return random_model
    try:
        with _suppress_key_warnings():
            model = _create_seeded_model(study, pretrained=True, weights_path=weights_path)
        if weights_path:
            is_truncated = get_backbone(study.backbone).stage_count is not None
            _check_loaded_weights(model.backbone, random_model.backbone, weights_path, is_truncated=is_truncated)
    except Exception as error:  # The hub client and each file format have their own exception types.
        cause = " ".join(str(error).split())[:200]
        model_name = resolve_model_name(study.backbone)
        raise GlaucofedError(
            f"Cannot load pretrained weights for {study.backbone} from {weights_path or 'the internet'} ({cause}).\n"
            f"Get the weights of {model_name}{_format_download_hint(model_name)} on any machine, and pass "
            "the file with --weights FILE. To train from random weights, which is much worse, pass --random-weights."
        ) from error
    return model


def _create_seeded_model(study: Study, *, pretrained: bool = False, weights_path: Path | None = None) -> Classifier:
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(study.seed)
        return Classifier(study.backbone, study.input_size, pretrained=pretrained, weights_path=weights_path)


def _format_download_hint(model_name: str) -> str:
    if model_name == ALEXNET:
        return f" ({torchvision.models.AlexNet_Weights.DEFAULT.url})"
    config = timm.models.get_pretrained_cfg(model_name)
    if config and config.hf_hub_id:
        return f" (model.safetensors at https://huggingface.co/{config.hf_hub_id})"
    return f" ({config.url})" if config and config.url else ""


def _reject_model_file(weights_path: Path) -> None:
    """Raise `GlaucofedError` if `weights_path` is a trained glaucofed model."""
    try:
        with safe_open(weights_path, "np") as file:
            metadata = file.metadata() or {}
    except (SafetensorError, OSError):
        return
    if CARD_KEY in metadata:
        raise GlaucofedError(
            f"{weights_path} is a glaucofed model, but --weights takes a backbone's pretrained weights. "
            "To start a study from this model, pass it with --initial-model instead."
        )


@contextmanager
def _suppress_key_warnings() -> Iterator[None]:
    """Drop timm's list of every unexpected key. `_check_loaded_weights` reports the keys that matter."""

    def is_other_message(record: logging.LogRecord) -> bool:
        return not record.getMessage().startswith("Unexpected keys")

    logger = logging.getLogger("timm.models._builder")
    logger.addFilter(is_other_message)
    try:
        yield
    finally:
        logger.removeFilter(is_other_message)


def _check_loaded_weights(loaded: nn.Module, initial: nn.Module, weights_path: Path, *, is_truncated: bool) -> None:
    """Check that a file supplied every parameter and buffer of a backbone, and no further blocks.

    Args:
        loaded: The backbone after loading the file.
        initial: The same backbone from the same seed, without loading.
        weights_path: The file.
        is_truncated: Whether the backbone omits the last blocks of its architecture by design.

    Raises:
        ValueError: If a tensor is missing or not finite, or the file is for a deeper architecture.
    """
    file_names = timm.models.load_state_dict(str(weights_path)).keys()
    initial_tensors = initial.state_dict()
    tensors = get_float_tensors(loaded)
    # timm renames the tensors of some file layouts, so a name alone does not show that a tensor is missing.
    renamed_or_missing = [name for name in tensors if name not in file_names]
    if missing_names := [name for name in renamed_or_missing if tensors[name].equal(initial_tensors[name])]:
        raise ValueError(f"it lacks {_describe_tensors(missing_names)}")
    if non_finite_names := [name for name, tensor in tensors.items() if not tensor.isfinite().all()]:
        raise ValueError(f"it has NaN or infinite values in {_describe_tensors(non_finite_names)}")
    if is_truncated or renamed_or_missing:
        return
    patterns = set(map(_remove_indices, tensors))
    if extra_names := [name for name in file_names if name not in tensors and _remove_indices(name) in patterns]:
        raise ValueError(f"it is for a deeper network: the backbone does not use {_describe_tensors(extra_names)}")


def _remove_indices(name: str) -> str:
    return re.sub(r"\.\d+\.", "..", name)


def _describe_tensors(names: Collection[str]) -> str:
    examples = " and ".join(list(names)[:_MAX_LISTED_NAMES])
    return f"{len(names)} tensors, such as {examples}" if len(names) > _MAX_LISTED_NAMES else examples
