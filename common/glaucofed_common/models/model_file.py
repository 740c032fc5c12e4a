"""The model file: one safetensors file, with the model card as JSON in its metadata."""

from pathlib import Path

import torch

from glaucofed_common.core.enums import Arm
from glaucofed_common.core.errors import GlaucofedError
from glaucofed_common.core.state import Weights
from glaucofed_common.core.storage import write_atomically
from glaucofed_common.models.card import ModelCard
from glaucofed_common.models.classifier import Classifier
from glaucofed_common.models.tensor_files import CorruptFileError, read_tensors, serialize_tensors
from glaucofed_common.models.weights import flatten_weights, get_float_tensors

CARD_KEY = "glaucofed"


def is_site_model(card: ModelCard) -> bool:
    """Return whether a model stays at the site whose patients trained it, so that its files get mode 0600.

    Args:
        card: The model's card.
    """
    return card.provenance.arm in (Arm.LOCAL, Arm.FINETUNED, Arm.MERGED)


def save_model(path: Path, model: Classifier, card: ModelCard) -> None:
    """Write a model file atomically. The model of an arm that stays at its site gets mode 0600.

    Args:
        path: The file to write.
        model: The classifier, on any device.
        card: Its metadata.
    """
    tensors = {name: tensor.cpu().numpy() for name, tensor in get_float_tensors(model).items()}
    write_atomically(path, serialize_tensors(tensors, CARD_KEY, card.model_dump_json()), private=is_site_model(card))


def load_model(path: Path) -> tuple[Classifier, ModelCard]:
    """Return the classifier, on the CPU, and its card.

    Args:
        path: The model file.

    Raises:
        GlaucofedError: If the file is missing, corrupt or from a newer version, or its tensors do not match its card.
    """
    card, tensors = _read_model_file(path)
    model = Classifier(card.backbone, card.preprocessing.input_size)
    try:
        model.load_state_dict({name: torch.from_numpy(tensor) for name, tensor in tensors.items()})
    except RuntimeError as error:
        raise GlaucofedError(
            f"The weights in {path} do not fit its backbone, {card.backbone}. Copy it again from the run directory."
        ) from error
    return model, card


def read_card(path: Path) -> ModelCard:
    """Return the card of a model file, without building the classifier.

    Args:
        path: The model file.

    Raises:
        GlaucofedError: If the file is missing, corrupt or from a newer version.
    """
    return _read_model_file(path)[0]


def read_weights(path: Path) -> tuple[Weights, ModelCard]:
    """Return the flat weight array and the card of a model file.

    Args:
        path: The model file.

    Raises:
        GlaucofedError: As in `load_model`.
    """
    model, card = load_model(path)
    return flatten_weights(model), card


def _read_model_file(path: Path) -> tuple[ModelCard, dict[str, Weights]]:
    if not path.is_file():
        raise GlaucofedError(f"There is no model file {path}. A study writes one as RUN/models/core.safetensors.")
    try:
        card_json, tensors = read_tensors(path, CARD_KEY)
        return ModelCard.model_validate_json(card_json), tensors
    except CorruptFileError as error:
        raise GlaucofedError(
            f"{path} is not a whole glaucofed model ({error}). Copy it again from the run directory."
        ) from error
    except ValueError as error:
        raise GlaucofedError(
            f"{path} has a model card that this version of glaucofed does not support. Upgrade glaucofed."
        ) from error
