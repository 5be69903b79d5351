"""Summaries of spike-and-slab draws, in which an exact 0 means that a coefficient is absent."""

from __future__ import annotations

import numbers
from typing import Any

import numpy as np
from numpy.typing import NDArray

from slimbayes.numerics.arrays import Floats


def check_probability(min_probability: Any, level: Any) -> None:
    """Raise ValueError unless `min_probability` is in [0, 1] and `level` is in (0, 1)."""
    if not isinstance(min_probability, numbers.Real) or not 0 <= float(min_probability) <= 1:
        raise ValueError(f"min_probability must be from 0 to 1, not {min_probability!r}.")
    if not isinstance(level, numbers.Real) or not 0 < float(level) < 1:
        raise ValueError(f"level must be between 0 and 1, such as 0.9, not {level!r}.")


def summarize_nonzero_draws(draws: NDArray[Any], level: float) -> tuple[Floats, Floats, Floats]:
    """Return the mean and central interval of each column's non-zero draws; NaN if it has none.

    The k-th smallest of n draws estimates the quantile k / (n + 1), so few draws do not make
    the interval too narrow.
    """
    count = np.count_nonzero(draws, axis=0)
    ordered = np.sort(np.where(draws == 0, np.nan, draws), axis=0)
    columns, last = np.arange(draws.shape[1]), np.maximum(count - 1, 0)

    def compute_quantile(probability: float) -> Floats:
        position = np.clip(probability * (count + 1) - 1, 0, last)
        below = position.astype(np.int64)
        low, high = ordered[below, columns], ordered[np.minimum(below + 1, last), columns]
        return low + (position - below) * (high - low)

    mean = draws.sum(axis=0, dtype=float) / np.where(count > 0, count, np.nan)
    return mean, compute_quantile((1 - level) / 2), compute_quantile((1 + level) / 2)
