"""The update of the scores given the loadings, with missing cells integrated out.

With W = diag(1 / psi), `gram` is A'WA and `linear` is A'W(x - intercept). Both treat missing cells
as observed zeros and ignore the row weights; `gather_block_likelihood` corrects for this.
"""

from __future__ import annotations

import numpy as np

from slimbayes.factors.random_numbers import draw_key, fill_standard_normal
from slimbayes.factors.state import FactorData, FactorState
from slimbayes.numerics.arrays import Floats
from slimbayes.numerics.jit import jit_internal, jit_kernel

BLOCK_FACTORS = 24  # Factors drawn jointly; the cost per row is cubic in it.
TILE_ROWS = 128  # Rows solved together.


@jit_kernel
def compute_score_statistics(
    table: FactorData, state: FactorState, gram: Floats, linear: Floats
) -> None:
    """Fill `gram` (factors, factors), which must be zero, and `linear` (factors, rows)."""
    loadings, intercept = state.loadings, state.intercept
    n_variables, n_factors = loadings.shape
    weights = np.zeros((n_factors, n_variables), np.float32)
    offset = np.zeros((n_factors, len(intercept)))
    for i in range(n_variables):
        for j in range(n_factors):
            if loadings[i, j] != 0.0:
                weight = loadings[i, j] / state.noise_variance[i]
                weights[j, i] = weight
                for other in range(n_factors):
                    gram[j, other] += weight * loadings[i, other]
                for group in range(len(intercept)):
                    offset[j, group] += weight * intercept[group, i]
    product = np.dot(table.values, weights.T)  # BLAS is fastest with few output columns.
    for j in range(n_factors):
        for row in range(len(table.group)):
            linear[j, row] = product[row, j] - offset[j, np.uint32(table.group[row])]


@jit_internal
def _has_same_pattern(table: FactorData, row: int, other: int) -> bool:
    """Return whether two rows have the same group and the same missing cells."""
    start, other_start = table.missing_start[row], table.missing_start[other]
    count = table.missing_start[row + 1] - start
    if table.missing_start[other + 1] - other_start != count:
        return False
    differences = 0
    for cell in range(count):
        differences += table.missing_index[start + cell] != table.missing_index[other_start + cell]
    return differences == 0 and table.group[row] == table.group[other]


@jit_internal
def _subtract_missing_cells(
    table: FactorData, state: FactorState, first: int, start: int, precision: Floats, target: Floats
) -> None:
    """Remove the terms of missing cells. Rows that lack the same view reuse one Gram matrix."""
    loadings, scores = state.loadings, state.scores
    (size, width), n_factors = target.shape, len(scores)
    gram, cached_row = np.empty((size, n_factors + 1)), -1  # The last column is the intercept's.
    for t in range(width):
        row = start + t
        if table.missing_start[row] == table.missing_start[row + 1]:
            continue
        if cached_row < 0 or not _has_same_pattern(table, row, cached_row):
            gram[:], cached_row = 0.0, row
            for cell in range(table.missing_start[row], table.missing_start[row + 1]):
                i = table.missing_index[cell]
                for a in range(size):
                    if loadings[i, first + a] != 0.0:
                        weight = loadings[i, first + a] / state.noise_variance[i]
                        gram[a, n_factors] += weight * state.intercept[table.group[row], i]
                        for j in range(n_factors):
                            gram[a, j] += weight * loadings[i, j]
        for a in range(size):
            total = gram[a, n_factors]
            for j in range(first):
                total += gram[a, j] * scores[j, row]
            for j in range(first + size, n_factors):
                total += gram[a, j] * scores[j, row]
            target[a, t] += total
            for b in range(a + 1):
                precision[a, b, t] -= gram[a, first + b]


@jit_kernel
def gather_block_likelihood(
    table: FactorData,
    state: FactorState,
    gram: Floats,
    linear: Floats,
    first: int,
    start: int,
    precision: Floats,
    target: Floats,
) -> None:
    """Fill the likelihood of the factors from `first` on, in the rows from `start` on.

    Given the other factors, a row's block z has the likelihood exp(target'z - z' precision z / 2).
    `precision` has shape (block, block, rows), and only its lower triangle is filled.
    """
    size, width = target.shape
    for a in range(size):
        source = linear[first + a, start:]
        for t in range(width):
            target[a, t] = source[t]
        for j in range(len(gram)):
            weight = gram[first + a, j]
            if weight != 0.0 and (j < first or j >= first + size):
                source = state.scores[j, start:]
                for t in range(width):
                    target[a, t] -= weight * source[t]
        for b in range(a + 1):
            weight = gram[first + a, first + b]
            for t in range(width):
                precision[a, b, t] = weight
    if len(table.missing_index):
        _subtract_missing_cells(table, state, first, start, precision, target)
    row_weight = table.row_weight[start:]
    for a in range(size):
        for t in range(width):
            target[a, t] *= row_weight[t]
        for b in range(a + 1):
            for t in range(width):
                precision[a, b, t] *= row_weight[t]


@jit_internal
def _draw_tile(rng: np.random.Generator, lower: Floats, target: Floats, alpha: float) -> None:
    """Set each column h of `target` to a draw from N((1 - alpha) C h, (1 - alpha^2) C), C = Q^-1.

    `lower` holds Q, and is overwritten with its Cholesky factor, with the diagonal inverted.
    """
    (size, width), sd = target.shape, np.sqrt(1 - alpha * alpha)
    for a in range(size):
        for b in range(a + 1):
            for c in range(b):
                for t in range(width):
                    lower[a, b, t] -= lower[a, c, t] * lower[b, c, t]
            if b < a:
                for t in range(width):
                    lower[a, b, t] *= lower[b, b, t]
                    target[a, t] -= lower[a, b, t] * target[b, t]
        for t in range(width):
            lower[a, a, t] = 1.0 / np.sqrt(lower[a, a, t])
            target[a, t] *= lower[a, a, t]
    noise = np.empty(width, np.float32)
    for a in range(size - 1, -1, -1):
        fill_standard_normal(draw_key(rng), noise)
        for t in range(width):
            target[a, t] = (1 - alpha) * target[a, t] + sd * noise[t]
        for b in range(a + 1, size):
            for t in range(width):
                target[a, t] -= lower[b, a, t] * target[b, t]
        for t in range(width):
            target[a, t] *= lower[a, a, t]


@jit_internal
def _add_block_prior(
    state: FactorState, first: int, start: int, precision: Floats, target: Floats
) -> None:
    """Add the prior of a block, given the component labels or the factors outside the block."""
    size, width = target.shape
    for a in range(size):
        if not len(state.score_precision):
            weight = state.label_precision[first + a, start:]
            mean = state.label_mean[first + a, start:]
            for t in range(width):
                precision[a, a, t] += weight[t]
                target[a, t] += weight[t] * mean[t]
        for j in range(len(state.score_precision)):
            entry, source = state.score_precision[first + a, j], state.scores[j, start:]
            if j < first or j >= first + size:
                for t in range(width):
                    target[a, t] -= entry * source[t]
            elif j <= first + a:
                for t in range(width):
                    precision[a, j - first, t] += entry


@jit_kernel
def draw_scores(
    rng: np.random.Generator,
    table: FactorData,
    state: FactorState,
    gram: Floats,
    linear: Floats,
    overrelaxation: float,
) -> None:
    """Draw the scores of each row jointly, in blocks of `BLOCK_FACTORS` factors.

    `overrelaxation` is their conditional correlation with the previous scores (Adler 1981).
    """
    n_factors, n_rows = state.scores.shape
    for first in range(0, n_factors, BLOCK_FACTORS):
        size = min(BLOCK_FACTORS, n_factors - first)
        for start in range(0, n_rows, TILE_ROWS):
            width = min(TILE_ROWS, n_rows - start)
            precision, target = np.empty((size, size, width)), np.empty((size, width))
            gather_block_likelihood(table, state, gram, linear, first, start, precision, target)
            _add_block_prior(state, first, start, precision, target)
            _draw_tile(rng, precision, target, overrelaxation)
            for a in range(size):
                drawn = state.scores[first + a, start:]
                for t in range(width):
                    drawn[t] = overrelaxation * drawn[t] + target[a, t]
