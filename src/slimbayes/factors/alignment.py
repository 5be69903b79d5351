"""Resolution of the permutation and sign ambiguity of factors."""

from __future__ import annotations

from typing import Any

import numpy as np
from numpy.typing import NDArray
from scipy.optimize import linear_sum_assignment

from slimbayes.numerics.arrays import Floats, Ints


def match_factors(
    reference: NDArray[Any], loadings: NDArray[Any], n_named: int = 0
) -> tuple[Ints, Floats]:
    """Return the order and signs that bring ``loadings[:, order] * signs`` nearest to `reference`.

    Both have shape (variables, factors). The first `n_named` factors are not permuted.
    """
    overlap = reference.T @ loadings
    indices = np.arange(len(overlap))
    order = indices.copy()
    order[n_named:] = n_named + linear_sum_assignment(-np.abs(overlap[n_named:, n_named:]))[1]
    return order, np.where(overlap[indices, order] < 0, -1.0, 1.0)


def align_draws(loadings: NDArray[Any], passes: int = 3) -> tuple[Ints, Floats]:
    """Return orders and signs, each (chain, draw, factor), that undo label switching.

    `loadings` has shape (chain, draw, variable, factor). Each pass matches every draw to the mean
    of the previous pass; the first pass matches them to the draw with the largest norm.
    """
    flat = loadings.reshape(loadings.shape[0] * loadings.shape[1], *loadings.shape[2:])
    reference = flat[np.argmax(np.einsum("sij,sij->s", flat, flat))]
    for _ in range(passes):
        orders, signs = map(
            np.array, zip(*(match_factors(reference, a) for a in flat), strict=True)
        )
        reference = sum(a[:, o] * s for a, o, s in zip(flat, orders, signs, strict=True))
    shape = (*loadings.shape[:2], loadings.shape[3])
    return orders.reshape(shape), signs.reshape(shape)


def compute_canonical_form(loadings: Floats) -> tuple[Ints, Floats]:
    """Return the order by decreasing sum of squares, and the signs of the third moments."""
    order = np.argsort(-np.square(loadings).sum(0), kind="stable")
    return order, np.where((loadings[:, order] ** 3).sum(0) < 0, -1.0, 1.0)


def compute_cosines(first: NDArray[Any], second: NDArray[Any]) -> Floats:
    """Return the cosine between corresponding columns; 1 where both are zero."""
    norms = np.linalg.norm(first, axis=0) * np.linalg.norm(second, axis=0)
    both_empty = ~(first.any(axis=0) | second.any(axis=0))
    return (
        np.einsum("ij,ij->j", first, second) / np.maximum(norms, np.finfo(float).tiny) + both_empty
    )
