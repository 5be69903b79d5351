"""Rotations of principal components, used to initialise chains."""

from __future__ import annotations

from collections.abc import Callable

import numpy as np

from slimbayes.numerics.arrays import Floats


def project_to_orthonormal(matrix: Floats) -> Floats:
    left, _, right = np.linalg.svd(matrix, full_matrices=False)
    return left @ right


def _iterate_rotation(
    matrix: Floats,
    rotation: Floats,
    ascent: Callable[[Floats, Floats], Floats],
    max_iterations: int,
) -> Floats:
    """Repeatedly set R to the orthonormal matrix nearest to ``ascent(matrix @ R, R)``."""
    for _ in range(max_iterations):
        rotation, last = project_to_orthonormal(ascent(matrix @ rotation, rotation)), rotation
        if np.abs(np.einsum("ij,ij->j", rotation, last)).min() > 1 - 1e-6:
            break
    return rotation


def _compute_varimax_rotation(loadings: Floats, starts: list[Floats], error: float) -> Floats:
    """Return the best varimax rotation from `starts`, with Kaiser normalisation above `error`."""

    def compute_gradient(rotated: Floats, _: Floats) -> Floats:
        squares = rotated * rotated
        return normalized.T @ (rotated * (squares - 0.9 * squares.mean(axis=0)))

    normalized = loadings / np.hypot(np.linalg.norm(loadings, axis=1, keepdims=True), 5 * error)

    def compute_criterion(rotation: Floats) -> float:
        return float(np.sum(rotation * compute_gradient(normalized @ rotation, rotation)))

    return max(
        (_iterate_rotation(normalized, each, compute_gradient, 100) for each in starts),
        key=compute_criterion,
    )


def compute_sparse_rotation(loadings: Floats, starts: list[Floats], error: float) -> Floats:
    """Return a rotation that puts many `loadings` (variables, factors) within `error` of zero.

    Varimax gives a first solution, which is biased by chance overlap between the factors. With many
    rows that bias would appear as false loadings, so a decreasing hard threshold then refines it.
    """
    rotation = _compute_varimax_rotation(loadings, starts, error)
    for threshold in np.geomspace(max(0.3, 2.5 * error), 2.5 * error, 4):

        def compute_target(rotated: Floats, current: Floats, limit: float = threshold) -> Floats:
            return loadings.T @ np.where(np.abs(rotated) > limit, rotated, 0.0) + 1e-6 * current

        rotation = _iterate_rotation(loadings, rotation, compute_target, 8)
    return rotation


def compute_promax_transform(loadings: Floats, starts: list[Floats], error: float) -> Floats:
    """Return the matrix that turns whitened scores into the correlated scores of promax.

    Promax (Hendrickson and White 1964) regresses the cubed varimax loadings on `loadings`.
    """
    varimax = loadings @ _compute_varimax_rotation(loadings, starts, error)
    pattern_transform = np.linalg.lstsq(loadings, varimax**3)[0]
    transform = np.linalg.pinv(pattern_transform).T
    return transform / np.maximum(np.linalg.norm(transform, axis=0), 1e-12)


def compute_ica_rotation(scores: Floats, start: Floats) -> Floats:
    """Return the rotation that maximises the non-Gaussianity of whitened `scores` (rows, factors).

    This is symmetric FastICA (Hyvärinen 1999). scikit-learn's `fastica` warns when it does not
    converge, as with Gaussian factors, and warnings cannot be suppressed safely in threads.
    """

    def compute_newton_step(rotated: Floats, rotation: Floats) -> Floats:
        transformed = np.tanh(rotated)
        derivative_sum = len(scores) - np.einsum("ij,ij->j", transformed, transformed)
        return scores.T @ transformed - rotation * derivative_sum

    return _iterate_rotation(scores, start, compute_newton_step, 30)
