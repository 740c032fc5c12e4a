"""The default localizer: propose candidates on the whole image, then score and measure each in a close-up.

A close-up shows a full-field image and an already cropped one at the same scale, so both get the same diameter. If the
confidence is low, overlapping tiles of the image are searched too.
"""

from collections.abc import Callable, Sequence
from dataclasses import astuple, replace
from itertools import product
from pathlib import Path

import cv2
import numpy as np
import torch
from safetensors.torch import load_file
from torch import Tensor

from glaucofed_client.discs.batching import BatchedNetwork
from glaucofed_client.discs.disc import Disc
from glaucofed_client.discs.fundus import CLOSE_UP_DIAMETERS, CLOSE_UP_SIZE, get_rejection_reason
from glaucofed_client.discs.network import VIEW_SIZE, CellPredictions, DiscNetwork
from glaucofed_client.imaging.errors import ImageRejectedError, ImageRejection
from glaucofed_client.imaging.geometry import Window, find_foreground_window, remove_border
from glaucofed_client.imaging.pixels import Pixels

DEFAULT_WEIGHTS_PATH = Path(__file__).with_name("localizer.safetensors")
MIN_CONFIDENCE = 0.15
_MIN_CONFIDENCE_WITHOUT_TILES = 0.9
_MIN_REFINEMENT_CONFIDENCE = 0.3
_MAX_REFINEMENTS = 2
_MAX_INLIER_DISTANCE = 0.3  # in disc diameters
MAX_DISC_FRACTION_OF_FIELD = 0.3  # A larger disc means that the image is already cropped.
_TILE_OFFSETS = tuple(product((-0.22, 0, 0.22), (-0.15, 0.15)))  # fractions of the field's side length
_MAX_PROPOSALS = 3
_MIN_RELATIVE_CONFIDENCE = 0.03  # of a further candidate, as a fraction of the first candidate's
_MIN_SECOND_DISC_DISTANCE = 1.1  # in disc diameters
_MIN_SECOND_PROPOSAL_CONFIDENCE, _MIN_SECOND_DISC_CONFIDENCE = 0.2, 0.9
_MAX_DIAMETER_RATIO = 1.6  # between two discs in one image
CPU = torch.device("cpu")


class NetworkLocalizer:
    """Runs `DiscNetwork` in float32, so that devices differ only by rounding.

    Args:
        weights_path: A safetensors file, as `train_localizer` writes it.
        device: Runs the network. On an accelerator, the calls of concurrent threads share batches.
    """

    def __init__(self, weights_path: Path = DEFAULT_WEIGHTS_PATH, device: torch.device = CPU) -> None:
        network = DiscNetwork()
        network.load_state_dict(load_file(weights_path))
        self._network: Callable[[Tensor], CellPredictions] = network.optimize_for_inference().to(device)
        if device != CPU:
            # The flag is process-wide, so a context manager would race with the threads that run other networks.
            torch.backends.cudnn.allow_tf32 = False
            self._network = BatchedNetwork(self._network, device)

    def locate_disc(self, pixels: Pixels) -> Disc:
        """Implement `Localizer.locate_disc`."""
        return self.search_image(pixels)[0]

    def search_image(self, pixels: Pixels) -> tuple[Disc, bool]:
        """Return the most probable disc, and whether the image shows a second one.

        Args:
            pixels: The upright image.

        Raises:
            ImageRejectedError: If the image shows no disc or no fundus.
        """
        pixels, left, top = remove_border(pixels)
        field = find_foreground_window(pixels)
        cells = self._predict_cells(pixels, field)
        proposals = _cluster_cells(cells, field, _MAX_PROPOSALS)
        if proposals[0].diameter > MAX_DISC_FRACTION_OF_FIELD * field.side_length:
            disc = self._locate_in_crop(pixels, field, proposals[0])
        else:
            disc = self._locate_in_field(pixels, field, proposals)
        if disc.confidence < MIN_CONFIDENCE:
            raise ImageRejectedError(ImageRejection.NO_DISC)
        if reason := _verify_colours(pixels, disc):
            raise ImageRejectedError(reason)
        return disc.translate_by(left, top), self._has_second_disc(pixels, field, cells, disc)

    def _has_second_disc(self, pixels: Pixels, field: Window, cells: CellPredictions, disc: Disc) -> bool:
        """The cells compete in a softmax, so a second disc becomes probable once those of the first are masked."""
        centre = torch.tensor([disc.x - field.x, disc.y - field.y]) / field.side_length + 0.5
        is_near = (cells.centres - centre).norm(dim=2) < disc.diameter / field.side_length
        logits = cells.logits.masked_fill(torch.nn.functional.pad(is_near, (0, 1)), -torch.inf)
        (proposal,) = _cluster_cells(cells._replace(logits=logits), field, 1)
        if proposal.confidence < _MIN_SECOND_PROPOSAL_CONFIDENCE:
            return False
        second_disc = self._detect_best_candidate(pixels, _create_close_up_window(proposal))
        return (
            second_disc.confidence >= _MIN_SECOND_DISC_CONFIDENCE
            and disc.compute_relative_distance(second_disc) >= _MIN_SECOND_DISC_DISTANCE
            and 1 / _MAX_DIAMETER_RATIO <= second_disc.diameter / disc.diameter <= _MAX_DIAMETER_RATIO
            and not _verify_colours(pixels, second_disc)
        )

    def _locate_in_crop(self, pixels: Pixels, field: Window, proposal: Disc) -> Disc:
        """Measure a disc that fills its image in a window that is larger than the image."""
        disc = self._detect_best_candidate(pixels, replace(field, side_length=1.5 * field.side_length))
        return replace(disc, confidence=proposal.confidence * disc.confidence)

    def _locate_in_field(self, pixels: Pixels, field: Window, proposals: Sequence[Disc]) -> Disc:
        candidates = [self._refine_proposal(pixels, proposals[0])]
        # The proposals' confidences sum to at most 1, so no other proposal can exceed a confident first one.
        if candidates[0].confidence < _MIN_CONFIDENCE_WITHOUT_TILES:
            candidates += [self._refine_proposal(pixels, proposal) for proposal in proposals[1:]]
        best = max(candidates, key=lambda disc: disc.confidence)
        if best.confidence >= _MIN_CONFIDENCE_WITHOUT_TILES:
            return best
        length = field.side_length
        tiles = [Window(field.x + x * length, field.y + y * length, 0.6 * length) for x, y in _TILE_OFFSETS]
        candidates += [self._refine_proposal(pixels, self._detect_best_candidate(pixels, tile)) for tile in tiles]
        best = max(candidates, key=lambda disc: _sum_inlier_confidence(disc, candidates) + disc.confidence / 100)
        # Normalize by the number of windows that could detect the disc: the whole field and the tiles that contain it.
        window_count = 1 + sum(_contains_disc(tile, best) for tile in tiles)
        confidence = max(
            _sum_inlier_confidence(best, candidates) / max(window_count, 2), _sum_inlier_confidence(best, proposals) / 2
        )
        inliers = np.array([astuple(disc) for disc in _select_inliers(best, candidates)])
        x, y, diameter, _ = np.average(inliers, axis=0, weights=inliers[:, -1] ** 2).tolist()
        return Disc(x, y, diameter, min(1.0, confidence))

    def _refine_proposal(self, pixels: Pixels, proposal: Disc) -> Disc:
        """Detect again in close-ups, each centred on the last estimate. A low-confidence result moves no estimate."""
        estimate = proposal
        for _ in range(_MAX_REFINEMENTS):
            detection = self._detect_best_candidate(pixels, _create_close_up_window(estimate))
            has_converged = (
                detection.compute_relative_distance(estimate) < 0.1
                and abs(detection.diameter / estimate.diameter - 1) < 0.1
            )
            if detection.confidence < _MIN_REFINEMENT_CONFIDENCE:
                break
            estimate = detection
            if has_converged:
                break
        return replace(estimate, confidence=(proposal.confidence * detection.confidence) ** 0.5)

    def _detect_best_candidate(self, pixels: Pixels, window: Window) -> Disc:
        return _cluster_cells(self._predict_cells(pixels, window), window, 1)[0]

    @torch.inference_mode()
    def _predict_cells(self, pixels: Pixels, window: Window) -> CellPredictions:
        """Predict from `window` and its three flips. All centres are in the coordinates of the unflipped view."""
        view = window.extract_pixels(pixels, VIEW_SIZE)
        cells = self._network(torch.from_numpy(np.stack([view, *(cv2.flip(view, code) for code in (1, 0, -1))])))
        cells.centres[1::2, :, 0] = 1 - cells.centres[1::2, :, 0]
        cells.centres[2:, :, 1] = 1 - cells.centres[2:, :, 1]
        return cells


def _cluster_cells(cells: CellPredictions, window: Window, max_count: int) -> list[Disc]:
    """Cluster the cell predictions greedily around the most probable remaining cell. The result is never empty."""
    probabilities = (cells.logits.softmax(1)[:, :-1].clamp(min=1e-12) / len(cells.logits)).flatten()
    centres, log_diameters = cells.centres.flatten(0, 1), cells.log_diameters.flatten()
    candidates: list[Disc] = []
    while len(candidates) < max_count:
        peak_index = probabilities.argmax()
        radius = max(float(log_diameters[peak_index].exp()) / 2, 0.04)
        weights = probabilities * ((centres - centres[peak_index]).norm(dim=1) < radius)
        confidence = float(weights.sum())
        if candidates and confidence <= _MIN_RELATIVE_CONFIDENCE * candidates[0].confidence:
            break
        x, y = ((weights @ centres / confidence - 0.5) * window.side_length).tolist()
        diameter = float((weights @ log_diameters / confidence).exp()) * window.side_length
        candidates.append(Disc(window.x + x, window.y + y, diameter, min(confidence, 1.0)))
        probabilities = probabilities - weights
    return candidates


def _verify_colours(pixels: Pixels, disc: Disc) -> ImageRejection | None:
    return get_rejection_reason(_create_close_up_window(disc).extract_pixels(pixels, CLOSE_UP_SIZE), disc.confidence)


def _create_close_up_window(disc: Disc) -> Window:
    return Window(disc.x, disc.y, CLOSE_UP_DIAMETERS * disc.diameter)


def _contains_disc(window: Window, disc: Disc) -> bool:
    return max(abs(disc.x - window.x), abs(disc.y - window.y)) < (window.side_length - disc.diameter) / 2


def _select_inliers(disc: Disc, candidates: Sequence[Disc]) -> list[Disc]:
    return [candidate for candidate in candidates if disc.compute_relative_distance(candidate) < _MAX_INLIER_DISTANCE]


def _sum_inlier_confidence(disc: Disc, candidates: Sequence[Disc]) -> float:
    return sum(inlier.confidence for inlier in _select_inliers(disc, candidates))
