"""Detect duplicates by their vessel pattern: re-encoded copies of an image, and repeat images of the same eye.

A copy also matches after a flip or a rotation by a multiple of 90 degrees. The pattern around the disc is compared
only in the original orientation, because its threshold is low and a mirrored left eye resembles a right eye.
"""

from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

import cv2
import numpy as np
from numpy.typing import NDArray
from scipy.fft import dctn

from glaucofed_client.discs.disc import Disc
from glaucofed_client.imaging.geometry import Window
from glaucofed_client.imaging.pixels import Pixels
from glaucofed_client.photographs.orientations import (
    Patterns,
    compute_invariants,
    correlate_orientations,
    normalize_patterns,
)

_MIN_COPY_SIMILARITY = 0.95
_MIN_SAME_EYE_SIMILARITY = 0.72
# On public datasets, rescaled and re-encoded copies score at least 0.85, and different eyes below 0.6.
_MIN_NORMALIZED_SIMILARITY = 0.8
_ROUNDING_TOLERANCE = 1e-3
_PATTERN_SIZE = 40
_CENTRE_COEFFICIENT_COUNT, _DISC_COEFFICIENT_COUNT = 95, 223
_PATTERN_INDICES = np.indices((_PATTERN_SIZE, _PATTERN_SIZE))
_FREQUENCY_ORDER = np.argsort(np.hypot(*_PATTERN_INDICES), axis=None, kind="stable")
_CIRCULAR_MASK = np.hypot(*(_PATTERN_INDICES - (_PATTERN_SIZE - 1) / 2)) <= _PATTERN_SIZE / 2

Vectors = NDArray[np.float32]
PairMask = NDArray[np.bool_]  # shape (query_count, candidate_count)
SignatureLoader = Callable[[list[int]], Sequence[bytes]]


class DuplicatePair(NamedTuple):
    """The keys of two images of one eye. `is_copy` is true if they derive from the same exposure."""

    first: str
    second: str
    is_copy: bool


def compute_signature(pixels: Pixels, disc: Disc) -> bytes:
    """Return two vessel patterns: of the image's centre, which a copy preserves, and of the area around the disc.

    A repeat image of the eye preserves only the second. Sites store these bytes in their state directory, so the
    format must not change.

    Args:
        pixels: The image without its border.
        disc: The disc, in the coordinates of `pixels`.
    """
    height, width = pixels.shape[:2]
    windows = Window(width / 2, height / 2, 0.7 * min(height, width)), Window(disc.x, disc.y, 1.6 * disc.diameter)
    patterns = [_compute_vessel_pattern(window.extract_pixels(pixels, 3 * _PATTERN_SIZE)) for window in windows]
    return np.stack(patterns).astype(np.float16).tobytes()


def compute_sketches(signatures: Sequence[bytes]) -> Vectors:
    """Return one short vector for each of `signatures`, for `select_candidates`.

    A sketch has each pattern's low-frequency DCT coefficients and the norm of the remaining ones, followed by the
    orientation invariants of the centre pattern. By the Cauchy-Schwarz inequality, the dot product of two sketches is
    an upper bound on that of their patterns. Filtering by sketches therefore loses no pair, at a tenth of the cost.

    Args:
        signatures: One signature for each image.
    """
    patterns = _decode_signatures(signatures).reshape(-1, 2, _PATTERN_SIZE, _PATTERN_SIZE)
    coefficients = dctn(patterns, axes=(2, 3), norm="ortho").reshape(-1, 2, _PATTERN_SIZE**2)[..., _FREQUENCY_ORDER]
    parts = []
    for index, count in enumerate((_CENTRE_COEFFICIENT_COUNT, _DISC_COEFFICIENT_COUNT)):
        parts += [coefficients[:, index, :count], np.linalg.norm(coefficients[:, index, count:], axis=1, keepdims=True)]
    parts.append(compute_invariants(_normalize_centre_patterns(signatures)))
    return np.concatenate(parts, axis=1, dtype=np.float32)


def select_candidates(query_sketches: Vectors, candidate_sketches: Vectors) -> PairMask:
    """Return the mask of the pairs whose upper bound reaches a similarity threshold.

    Args:
        query_sketches: A result of `compute_sketches`, for the rows.
        candidate_sketches: A result of `compute_sketches`, for the columns.
    """
    boundaries = np.cumsum([_CENTRE_COEFFICIENT_COUNT + 1, _DISC_COEFFICIENT_COUNT + 1])
    thresholds = _MIN_COPY_SIMILARITY, _MIN_SAME_EYE_SIMILARITY, _MIN_NORMALIZED_SIMILARITY
    is_candidate = np.zeros((len(query_sketches), len(candidate_sketches)), dtype=bool)
    parts = zip(
        np.hsplit(query_sketches, boundaries), np.hsplit(candidate_sketches, boundaries), thresholds, strict=True
    )
    for queries, candidates, threshold in parts:
        is_candidate |= queries @ candidates.T >= threshold - _ROUNDING_TOLERANCE
    return is_candidate


def compare_signatures(
    queries: Sequence[bytes], candidates: Sequence[bytes], is_candidate: PairMask
) -> tuple[PairMask, PairMask]:
    """Compare full signatures.

    Args:
        queries: The signatures of the rows.
        candidates: The signatures of the columns.
        is_candidate: The pairs to compare. All others are false in the result.

    Returns:
        The mask of the pairs that show the same eye, and the mask of those among them that are copies.
    """
    is_similar, is_copy = np.zeros((2, len(queries), len(candidates)), dtype=bool)
    query_patterns, candidate_patterns = _decode_signatures(queries), _decode_signatures(candidates)
    query_centres, candidate_centres = _normalize_centre_patterns(queries), _normalize_centre_patterns(candidates)
    for row, mask in enumerate(is_candidate):
        centre_similarities, disc_similarities = np.vecdot(query_patterns[row], candidate_patterns[mask]).T
        matches = correlate_orientations(query_centres[row], candidate_centres[mask]) >= _MIN_NORMALIZED_SIMILARITY
        is_copy[row, mask] = (centre_similarities >= _MIN_COPY_SIMILARITY) | matches[1:].any(axis=0)
        # In the original orientation, a repeat image of the eye can also reach the normalized threshold.
        is_similar[row, mask] = (disc_similarities >= _MIN_SAME_EYE_SIMILARITY) | matches[0]
    return is_similar | is_copy, is_copy


def find_similar_pairs(queries: Mapping[str, bytes], candidates: Mapping[str, bytes]) -> list[DuplicatePair]:
    """Find the copies, in any orientation, and the repeat images of one eye.

    Args:
        queries: Signatures by key. Memory grows with `len(queries) * len(candidates)`.
        candidates: Signatures by key, to search among.

    Returns:
        A `DuplicatePair(query_key, candidate_key, is_copy)` for each match.
    """
    query_keys, query_signatures = list(queries), list(queries.values())
    candidate_keys, candidate_signatures = list(candidates), list(candidates.values())
    is_candidate = select_candidates(compute_sketches(query_signatures), compute_sketches(candidate_signatures))
    matches = verify_candidates(
        is_candidate,
        lambda rows: [query_signatures[row] for row in rows],
        lambda columns: [candidate_signatures[column] for column in columns],
    )
    return [DuplicatePair(query_keys[row], candidate_keys[column], is_copy) for row, column, is_copy in matches]


def verify_candidates(
    is_candidate: PairMask, load_queries: SignatureLoader, load_candidates: SignatureLoader
) -> list[tuple[int, int, bool]]:
    """Compare the full signatures of the pairs whose sketches match.

    Args:
        is_candidate: The result of `select_candidates`.
        load_queries: Returns the signatures at a list of row indices.
        load_candidates: Returns the signatures at a list of column indices.

    Returns:
        The row index, the column index and `is_copy` of each similar pair.
    """
    rows, columns = (np.flatnonzero(is_candidate.any(axis=axis)).tolist() for axis in (1, 0))
    is_similar, is_copy = compare_signatures(
        load_queries(rows), load_candidates(columns), is_candidate[np.ix_(rows, columns)]
    )
    return [(rows[row], columns[column], bool(is_copy[row, column])) for row, column in np.argwhere(is_similar)]


def _compute_vessel_pattern(view: Pixels) -> NDArray[np.float32]:
    """Extract thin dark lines away from the background. The outlines of the disc and the field identify no eye."""
    kernel = cv2.getStructuringElement(cv2.MORPH_ELLIPSE, (11, 11))
    green = cv2.GaussianBlur(view[..., 1].astype(np.float32), (0, 0), 1)
    foreground = cv2.erode((view[..., 0] > 0.4 * np.median(view[..., 0])).astype(np.uint8), kernel, iterations=2)
    vessels = np.multiply(cv2.morphologyEx(green, cv2.MORPH_BLACKHAT, kernel), foreground)
    downscaled = cv2.resize(vessels, (_PATTERN_SIZE, _PATTERN_SIZE), interpolation=cv2.INTER_AREA)
    pattern = np.subtract(cv2.GaussianBlur(downscaled, (0, 0), 0.7), cv2.GaussianBlur(downscaled, (0, 0), 2.5))
    return np.asarray(pattern / (np.linalg.norm(pattern) + 1e-6), dtype=np.float32)


def _normalize_centre_patterns(signatures: Sequence[bytes]) -> Patterns:
    """Mask the corners and compress the amplitudes, so that glare at the field's edge cannot dominate a pattern."""
    patterns = _decode_signatures(signatures)[:, 0].reshape(-1, _PATTERN_SIZE, _PATTERN_SIZE) * _CIRCULAR_MASK
    return normalize_patterns(np.copysign(np.sqrt(abs(patterns)), patterns))


def _decode_signatures(signatures: Sequence[bytes]) -> Vectors:
    return np.frombuffer(b"".join(signatures), np.float16).reshape(-1, 2, _PATTERN_SIZE**2).astype(np.float32)
