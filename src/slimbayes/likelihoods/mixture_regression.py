"""The prior of a regression, and its residuals and weighted cross products.

`columns` is a (columns, rows) float32 array and `indices` selects the regressors; an intercept is
a column of ones.
"""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from slimbayes.numerics.arrays import Floats, Ints, Singles
from slimbayes.numerics.jit import jit_internal, jit_no_refcount

_BLOCK = 1024


class RegressionPrior(NamedTuple):
    """Gamma priors, by shape and rate, on 1 / sd^2 and on 1 / slab; a weight is N(0, sd^2 slab)."""

    noise_shape: float
    noise_rate: float
    slab_shape: float
    slab_rate: float


@jit_no_refcount
def fill_residual(
    columns: Singles, target: Singles, indices: Ints, coef: Floats, sd: float, out: Singles
) -> None:
    """Fill `out` with (target - coef' columns[indices]) / sd."""
    for start in range(0, len(out), _BLOCK):
        block, source = out[start : start + _BLOCK], target[start:]
        inverse_sd = np.float32(1 / sd)
        for i in range(len(block)):
            block[i] = inverse_sd * source[i]
        for a in range(len(indices)):
            if coef[a] != 0:
                source, scaled_coef = (
                    columns[indices[a]][start:],
                    np.float32(coef[a] / sd),
                )
                for i in range(len(block)):
                    block[i] -= scaled_coef * source[i]


@jit_internal
def compute_dot_product(first: Singles, second: Singles) -> np.float32:
    total = np.float32(0)
    for i in range(len(first)):
        total += first[i] * second[i]
    return total


@jit_internal
def compute_weighted_sums(
    columns: Singles, indices: Ints, extra_column: Singles, weight: Singles, linear_term: Singles
) -> Floats:
    """Return the lower triangle of V' diag(weight) V, with V' linear_term as an extra last row.

    V has the columns `columns[indices]` and `extra_column`.
    """
    sums = np.zeros((len(indices) + 2, len(indices) + 1))
    size, scaled = len(indices) + 1, np.empty(_BLOCK, np.float32)
    is_zero = np.zeros(size, np.bool_)  # a group's indicator is all 0 in most blocks
    for start in range(0, len(extra_column), _BLOCK):
        weights = weight[start : start + _BLOCK]
        block = scaled[: len(weights)]
        for a in range(size):
            source = columns[indices[a]][start:] if a < len(indices) else extra_column[start:]
            square, linear_terms = np.float32(0), linear_term[start:]
            cross = np.float32(0)
            for i in range(len(block)):
                block[i] = weights[i] * source[i]
                square += block[i] * source[i]
                cross += linear_terms[i] * source[i]
            sums[a, a] += square
            sums[size, a] += cross
            is_zero[a] = square == 0
            for b in range(0 if is_zero[a] else a):
                if not is_zero[b]:
                    sums[a, b] += compute_dot_product(block, columns[indices[b]][start:])
    return sums
