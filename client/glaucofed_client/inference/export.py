"""ONNX export of a model, as a graph from crops to probabilities and decisions."""

import logging
import os
import warnings
from importlib.util import find_spec
from pathlib import Path

import numpy as np
import torch
from torch import Tensor, nn

from glaucofed_client.discs.fusion import compute_scores
from glaucofed_client.discs.segmenter import Segmenter, compute_vertical_ratio
from glaucofed_client.imaging.transforms import convert_to_tensor, normalize_images
from glaucofed_client.inference.predictor import create_corrupt_weights_error, report_model_warnings
from glaucofed_common.core.errors import GlaucofedError
from glaucofed_common.core.output_guards import check_overwrite
from glaucofed_common.core.progress import Progress
from glaucofed_common.core.storage import write_atomically
from glaucofed_common.models.card import ModelCard
from glaucofed_common.models.classifier import Classifier
from glaucofed_common.models.model_file import CARD_KEY, is_site_model, load_model

_OPSET_VERSION = 18
_PROBABILITY_TOLERANCE = 1e-3


class _CalibratedClassifier(nn.Module):
    def __init__(self, network: Classifier, card: ModelCard) -> None:
        super().__init__()
        self.network, self.card = network, card
        self.segmenter = Segmenter() if card.get_scoring().cdr_weight else nn.Identity()

    def forward(self, crops: Tensor) -> tuple[Tensor, Tensor]:
        operating_point = self.card.operating_point
        scores = compute_scores(crops, self.card.get_scoring(), self._compute_logits, self._compute_ratios)
        probability = torch.sigmoid(operating_point.calibration.slope * scores + operating_point.calibration.intercept)
        return probability, probability >= operating_point.threshold

    def _compute_logits(self, crops: Tensor) -> Tensor:
        logits: Tensor = self.network(normalize_images(convert_to_tensor(crops, crops.device)))
        return logits

    def _compute_ratios(self, crops: Tensor) -> Tensor:
        return compute_vertical_ratio(self.segmenter(crops, self.card.preprocessing.crop_diameters))


def export_model(model_path: Path, output_path: Path, progress: Progress) -> None:
    """Write a model as an ONNX file, after checking that onnxruntime reproduces its probabilities.

    Args:
        model_path: The model file.
        output_path: The ONNX file to write. Only an earlier export is overwritten.
        progress: Receives the model's warnings and the result.

    Raises:
        GlaucofedError: If the onnx extra is missing, the model is invalid or cannot be exported, or `output_path` is
            another kind of file.
    """
    if not all(map(find_spec, ("onnx", "onnxruntime", "onnxscript"))):
        raise GlaucofedError(
            "Export needs the onnx extra, which needs Python 3.14. "
            "In the project's directory, run: pip install '.[onnx]'"
        )
    network, card = load_model(model_path)
    check_overwrite(output_path, "a file that this command wrote", _is_exported_model)
    report_model_warnings(card, progress)
    progress.note(f"Exporting {card.backbone}.")
    classifier = _CalibratedClassifier(network, card).eval()
    crops = _create_random_crops(card.preprocessing.input_size)
    with torch.no_grad():
        expected = classifier(crops)[0].numpy()
    if not np.isfinite(expected).all():
        raise create_corrupt_weights_error(model_path)
    content = _serialize_classifier(classifier, crops[:2], card.model_dump_json())
    max_error = float(np.abs(_run_onnx_model(content, crops) - expected).max())
    if not max_error <= _PROBABILITY_TOLERANCE:  # also true for NaN
        raise GlaucofedError(
            f"The probabilities of the ONNX graph of {card.backbone} differ from the model's by {max_error:.2g}, and "
            f"the limit is {_PROBABILITY_TOLERANCE:g}. {output_path} was not written. Use `glaucofed predict` instead."
        )
    write_atomically(output_path, content, private=is_site_model(card))
    progress.note(
        f"Wrote {output_path}. On random crops, onnxruntime's probabilities lie within {max_error:.0e} of the model's."
    )


def _is_exported_model(path: Path) -> bool:
    import onnx

    return any(entry.key == CARD_KEY for entry in onnx.load_from_string(path.read_bytes()).metadata_props)


def _create_random_crops(input_size: int) -> Tensor:
    """Return three crops of smooth, seeded noise."""
    noise = torch.rand(3, 3, 6, 6, generator=torch.Generator().manual_seed(0))
    return (255 * nn.functional.interpolate(noise, input_size, mode="bilinear")).byte().permute(0, 2, 3, 1).contiguous()


def _serialize_classifier(classifier: _CalibratedClassifier, example_crops: Tensor, card_json: str) -> bytes:
    logging.getLogger("torch.onnx").setLevel(logging.ERROR)
    try:
        with warnings.catch_warnings(action="ignore"):
            program = torch.onnx.export(
                classifier,
                (example_crops,),
                input_names=["crops"],
                output_names=["probability", "glaucoma"],
                dynamic_shapes=({0: torch.export.Dim("batch")},),
                opset_version=_OPSET_VERSION,
                verbose=False,
            )
    except torch.onnx.OnnxExporterError as error:
        raise GlaucofedError(
            f"This backbone cannot be written as ONNX: {error.__cause__ or error}\n"
            "Use `glaucofed predict` with the model file, or train with another `backbone`."
        ) from error
    assert program
    proto = program.model_proto
    # Each node's metadata holds a stack trace, which includes local file paths.
    for node in proto.graph.node:
        node.ClearField("metadata_props")
    proto.metadata_props.add(key=CARD_KEY, value=card_json)
    return bytes(proto.SerializeToString())


def _run_onnx_model(content: bytes, crops: Tensor) -> np.ndarray:
    """Return the probabilities that onnxruntime computes."""
    # onnxruntime sends telemetry to Microsoft unless this variable is set before it is imported.
    os.environ["ORT_DISABLE_TELEMETRY"] = "1"
    import onnxruntime

    onnxruntime.disable_telemetry_events()
    session = onnxruntime.InferenceSession(content, providers=["CPUExecutionProvider"])
    return np.asarray(session.run(["probability"], {"crops": crops.numpy()})[0])
