"""Starting points and moves for families with lagged parents.

The lags of a persistent series are nearly collinear. An effect of its changes needs two of them at
once, with opposite signs, so a search that adds one parent at a time would miss it.
"""

from __future__ import annotations

from collections.abc import Iterator
from itertools import combinations

import numpy as np

from slimbayes.dag.design_matrix import CONTINUOUS_KIND, LAG, DesignMatrix, recompute_moments
from slimbayes.dag.prior import EdgePrior
from slimbayes.numerics.arrays import Floats, Ints, Mask

_MIN_ROWS_PER_COLUMN, _MIN_SEED_T, _MIN_PAIR_CORRELATION = 2, 3.0, 0.7
_RIDGE = 1e-8


def has_dense_fit(design: DesignMatrix) -> bool:
    """Return whether there are lags, and enough rows to regress on all columns at once."""
    return design.max_lag > 0 and float(design.row_count.max()) > _MIN_ROWS_PER_COLUMN * len(
        design.kind
    )


def build_innovation_design(design: DesignMatrix) -> DesignMatrix:
    """Return the design of the variables' residuals on all other columns."""
    count, covariance = len(design.pattern), _get_covariance(design)
    coefficients = np.linalg.solve(covariance[count:, count:], covariance[count:, :count])
    columns = np.vstack([design.columns[:count], design.columns[-1]])
    columns[:count] -= coefficients.T @ design.columns[count:-1]
    columns[:count] /= columns[:count, design.row_mask.any(axis=0)].std(axis=1)[:, None] + 1e-12
    kind, term = np.full(count, CONTINUOUS_KIND), design.term[:count]
    return recompute_moments(design._replace(columns=columns, kind=kind, term=term, max_lag=0))


def find_significant_parents(design: DesignMatrix, edge_prior: EdgePrior, order: Ints) -> Mask:
    """Return [child, parent]: the large t statistics of each regression on all earlier columns."""
    count, width = edge_prior.fixed_penalty.shape
    columns = np.concatenate([np.arange(count, width), order])
    inverse = np.linalg.inv(np.linalg.cholesky(_get_covariance(design)[np.ix_(columns, columns)]))
    # Row k of the inverse holds column k's regression coefficients over its residual sd.
    squares = np.square(np.tril(inverse))
    precision = squares.cumsum(axis=0)[-count - 1 : -1]
    row_count = edge_prior.inverse_temperature * (design.row_count.max() - width)
    is_significant = np.zeros((count, width), bool)
    is_significant[np.ix_(order, columns)] = (
        row_count * squares[-count:] > _MIN_SEED_T**2 * precision
    ) & (precision > 0)
    return is_significant & np.isfinite(edge_prior.fixed_penalty) & (design.term <= LAG)


def iter_lag_pairs(design: DesignMatrix, adjacency: Mask) -> Iterator[tuple[Mask, Mask]]:
    """Yield `adjacency` with and without each pair of correlated lags of one source in a family."""
    count, covariance = len(adjacency), _get_covariance(design)
    sd = np.sqrt(np.diagonal(covariance))
    for child, row in enumerate(adjacency[:, : count * (design.max_lag + 1)]):
        for first, second in combinations(np.flatnonzero(row).tolist(), 2):
            is_correlated = (
                covariance[first, second] > _MIN_PAIR_CORRELATION * sd[first] * sd[second]
            )
            if (second - first) % count == 0 and is_correlated:
                reduced = adjacency.copy()
                reduced[child, [first, second]] = False
                yield adjacency, reduced


def _get_covariance(design: DesignMatrix) -> Floats:
    covariance: Floats = design.covariance[design.row_count.argmax()]
    return covariance + _RIDGE * np.eye(len(covariance))
