"""Criteria that exclude a factor which describes one variable or one row."""

from __future__ import annotations

import numpy as np

from slimbayes.numerics.arrays import Floats, Mask

# The largest fraction of a factor's explained variance in one variable, and of its sum of squared
# scores in one row.
MAX_VARIABLE_FRACTION, MAX_ROW_FRACTION = 0.75, 0.4
# In smaller tables, ordinary factors reach these fractions too.
_MIN_VARIABLES, _MIN_ROWS = 10, 30


def is_single_row(scores: Floats) -> Mask:
    """Return whether one row dominates each factor of `scores` (factors, rows)."""
    squares = np.square(scores - scores.mean(axis=1, keepdims=True))
    is_dominated = squares.max(axis=1) > MAX_ROW_FRACTION * squares.sum(axis=1)
    return is_dominated & (scores.shape[1] >= _MIN_ROWS)


def is_degenerate(
    scores: Floats, loadings: Floats, noise_variance: Floats, is_present: Mask
) -> Mask:
    """Return whether each factor has under two loadings, or is mostly one variable or one row.

    `loadings` and `is_present` have shape (variables, factors).
    """
    squares = loadings**2 * scores.var(axis=1)
    explained = squares / (squares.sum(axis=1) + noise_variance)[:, None]
    is_single_variable = explained.max(axis=0) > MAX_VARIABLE_FRACTION * explained.sum(axis=0)
    is_single_variable &= len(loadings) >= _MIN_VARIABLES
    result: Mask = (is_present.sum(axis=0) < 2) | is_single_variable | is_single_row(scores)
    return result
