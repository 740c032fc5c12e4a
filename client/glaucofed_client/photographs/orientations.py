"""Compare square patterns in the eight orientations that flips and 90-degree rotations give."""

import numpy as np
from numpy.typing import NDArray
from scipy.fft import dctn, idctn

Patterns = NDArray[np.float32]  # shape (pattern_count, side_length, side_length)

_MAX_FREQUENCY = 18


def normalize_patterns(patterns: Patterns) -> Patterns:
    """Return `patterns` low-pass filtered at `_MAX_FREQUENCY` and scaled to unit norm.

    Args:
        patterns: An array with shape (pattern_count, side_length, side_length).
    """
    coefficients = dctn(patterns, axes=(1, 2), norm="ortho") * _create_frequency_mask(patterns)
    norms = np.linalg.norm(coefficients, axis=(1, 2), keepdims=True)
    return np.asarray(idctn(coefficients / (norms + 1e-6), axes=(1, 2), norm="ortho"), dtype=np.float32)


def correlate_orientations(query: NDArray[np.float32], candidates: Patterns) -> NDArray[np.float32]:
    """Return the dot products of one `query` pattern with `candidates`, with shape (8, candidate_count).

    Row 0 is for the original orientation.

    Args:
        query: One result of `normalize_patterns`.
        candidates: Results of `normalize_patterns`.
    """
    orientations = np.stack(
        [np.rot90(view, rotation_count) for view in (query, query.T) for rotation_count in range(4)]
    )
    return np.asarray(np.tensordot(orientations, candidates, axes=((1, 2), (1, 2))), dtype=np.float32)


def compute_invariants(patterns: Patterns) -> NDArray[np.float32]:
    """Return vectors whose dot product is an upper bound on the patterns' dot product in all eight orientations.

    A flip negates the DCT coefficients of odd frequency, and a transposition swaps coefficient (u, v) with (v, u).
    If u and v have equal parity, the magnitudes of the pair's sum and difference are invariant. Otherwise the pair's
    sorted magnitudes are.

    Args:
        patterns: A result of `normalize_patterns`.
    """
    coefficients = dctn(patterns, axes=(1, 2), norm="ortho")
    is_retained = _create_frequency_mask(patterns)
    rows, columns = np.nonzero(np.triu(is_retained, 1))
    upper, lower = coefficients[:, rows, columns], coefficients[:, columns, rows]
    has_equal_parity = rows % 2 == columns % 2
    parts = [
        np.where(has_equal_parity, abs(upper + lower) * 0.5**0.5, np.maximum(abs(upper), abs(lower))),
        np.where(has_equal_parity, abs(upper - lower) * 0.5**0.5, np.minimum(abs(upper), abs(lower))),
        abs(coefficients[:, np.diag(is_retained.diagonal())]),
    ]
    return np.concatenate(parts, axis=1, dtype=np.float32)


def _create_frequency_mask(patterns: Patterns) -> NDArray[np.bool_]:
    return np.asarray(np.hypot(*np.indices(patterns.shape[1:])) <= _MAX_FREQUENCY)
