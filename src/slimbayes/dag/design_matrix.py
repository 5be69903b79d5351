"""The standardised data and its moments, in the layout that the kernels read."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from slimbayes.numerics.arrays import Floats, Ints, Mask, Singles
from slimbayes.numerics.jit import jit_internal
from slimbayes.numerics.references import pass_by_reference

CONTINUOUS_KIND, DISCRETE_KIND, BINARY_KIND = 0, 1, 2
#: What a column stands for, in the order of the columns. Those before GROUP are measured sources.
VARIABLE, LAG, BASELINE, GROUP, LATENT = range(5)
_MAX_MOMENT_BYTES = 2 * 2**30
_CELLS_PER_BLOCK = 2**21


@pass_by_reference
class DesignMatrix(NamedTuple):
    """The variables, followed by the columns that can only be parents.

    A row in which an intervention set a variable is excluded from that variable's equation.
    Variables with the same included rows share a pattern, and each pattern has its own moments.

    Column ``lag * variables + j`` is variable j delayed by `lag` rows, for lags up to `max_lag`.
    """

    columns: Singles  # (columns + 1, rows); the last is the intercept column of ones
    kind: Ints  # (columns,): CONTINUOUS_KIND, DISCRETE_KIND or BINARY_KIND
    term: Ints  # (columns,): VARIABLE, LAG, BASELINE, GROUP or LATENT
    max_lag: int
    pattern: Ints  # (variables,): the index of each variable's pattern
    row_mask: Singles  # (patterns, rows): 1 for an included row, else 0
    row_count: Floats  # (patterns,)
    center: Floats  # (patterns, columns)
    covariance: Floats  # (patterns, columns, columns)


def build_design_matrix(
    columns: Singles, kind: Ints, intervened: Mask, term: Ints | None = None
) -> DesignMatrix:
    """Group the variables by their column of `intervened`, (rows, variables), and add moments.

    By default every column is a variable.
    """
    term = np.full(len(kind), VARIABLE) if term is None else term
    max_lag = int(np.count_nonzero(term == LAG)) // intervened.shape[1]
    pattern_indices: dict[bytes, int] = {}
    packed = np.packbits(intervened, axis=0).T
    pattern = np.array(
        [pattern_indices.setdefault(column.tobytes(), len(pattern_indices)) for column in packed]
    )
    if len(pattern_indices) * len(kind) ** 2 * 8 > _MAX_MOMENT_BYTES:
        raise ValueError(
            f"Experiments on {len(pattern_indices) - 1:,} of {intervened.shape[1]:,} variables "
            f"need over {_MAX_MOMENT_BYTES // 2**30} GB. Keep fewer variables, or fewer "
            "experiments."
        )
    _, representatives = np.unique(pattern, return_index=True)
    row_mask = np.array(~intervened[:, representatives].T, np.float32, order="C")
    moments = compute_moments(columns, row_mask)
    return DesignMatrix(columns, kind, term, max_lag, pattern, row_mask, *moments)


def recompute_moments(design: DesignMatrix) -> DesignMatrix:
    """Return `design` with the moments of its current `columns` and `row_mask`."""
    row_count, center, covariance = compute_moments(design.columns, design.row_mask)
    return design._replace(row_count=row_count, center=center, covariance=covariance)


def compute_moments(columns: Singles, row_mask: Singles) -> tuple[Floats, Floats, Floats]:
    """Return the row count, the means and the covariance matrix of each pattern."""
    full_gram = _compute_gram_matrix(columns)
    grams = np.array([
        full_gram - _compute_gram_matrix(columns[:, mask == 0]) if mask.mean() > 0.5
        else _compute_gram_matrix(columns[:, mask == 1])
        for mask in row_mask
    ])  # fmt: skip
    row_count = grams[:, -1, -1].copy()
    grams /= np.maximum(row_count, 1)[:, None, None]
    center = grams[:, -1, :-1].copy()
    return row_count, center, grams[:, :-1, :-1] - center[:, :, None] * center[:, None]


def _compute_gram_matrix(columns: Singles) -> Floats:
    """Accumulate in float64, converting one block of rows at a time to limit memory."""
    gram, block_size = np.zeros((len(columns),) * 2), max(_CELLS_PER_BLOCK // len(columns), 1)
    for start in range(0, columns.shape[1], block_size):
        block = columns[:, start : start + block_size].astype(np.float64)
        gram += block @ block.T
    return gram


@jit_internal
def append_intercept(columns: Singles, parents: Ints) -> Ints:
    """Return the indices in `parents`, followed by the index of the intercept column."""
    indices = np.empty(len(parents) + 1, np.int64)
    for a in range(len(parents)):
        indices[a] = parents[a]
    indices[len(parents)] = len(columns) - 1
    return indices
