"""The score test that admits a block of columns to a fit (Goeman et al. 2006)."""

from __future__ import annotations

import numpy as np

from slimbayes.mechanisms.basis import fill_products
from slimbayes.numerics.arrays import Floats, Ints, Singles
from slimbayes.numerics.jit import jit_kernel

# A block is admitted if its statistic is this many standard deviations above its null mean.
_MIN_Z = 2.5
_MAX_NOISE = 3.0


@jit_kernel
def passes_score_test(
    features: Singles, pairs: Ints, rows: Ints, residual: Floats, scale: Floats, for_scale: bool
) -> bool:
    """Test the columns of `pairs` by the sum of their squared scores, for the mean or the scale."""
    row_count = len(rows)
    gradient, center, variance = np.empty(row_count), 0.0, 0.0
    for i in range(row_count):
        noise = min(max(residual[i] / scale[i], -_MAX_NOISE), _MAX_NOISE)
        gradient[i] = abs(noise) if for_scale else noise
        center += gradient[i] / row_count
    for i in range(row_count):
        gradient[i] -= center
        variance += gradient[i] ** 2 / row_count
    column, statistic, null_variance = np.empty((1, row_count)), 0.0, 0.0
    for a in range(len(pairs)):
        fill_products(features, pairs[a : a + 1], rows, column)
        total, square, score = 0.0, 0.0, 0.0
        for i in range(row_count):
            total += column[0, i]
            square += column[0, i] ** 2
            score += column[0, i] * gradient[i]
        expected = variance * (square - total * total / row_count)
        statistic += score * score - expected
        null_variance += 2 * expected * expected
    return statistic > _MIN_Z * np.sqrt(null_variance)
