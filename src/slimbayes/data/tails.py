"""A spacings test of whether the largest distances are outliers from the tail of the others.

Distances are compared on the scale log(distance + spread), on which light and heavy tails alike
decay about exponentially. There, k times the spacing below the k-th largest is exponential with
one mean for all k (Rényi's representation), so the lower spacings calibrate the top ones.
"""

from __future__ import annotations

import numpy as np

from slimbayes.numerics.arrays import Floats, Ints

MAX_OUTLIERS = 3  # more extreme values than this are treated as part of the distribution
_MIN_VALUES = 12
_VALUES_PER_OUTLIER = 20
_MAX_TAIL_LENGTH = 40
_MIN_MEAN_SPACING = 0.1  # about the Gaussian's; keeps ties from shortening the tail
_MIN_RATIO = 2.5


def get_tail_length(value_count: int) -> int:
    """How many of the largest distances `count_tail_outliers` needs."""
    return min(_MAX_TAIL_LENGTH, value_count // 2) + MAX_OUTLIERS + 1


def count_tail_outliers(largest: Floats, spread: Floats, value_count: Ints, level: float) -> Ints:
    """For each row of descending distances, the number above a spacing significant at `level`."""
    # In a column that is nearly all one value, the few others are the only measure of spread.
    spread = np.where(largest[:, -1] > 0, spread, largest[:, MAX_OUTLIERS])
    usable = (value_count >= _MIN_VALUES) & (largest[:, MAX_OUTLIERS] > 0)
    spacings = -np.diff(np.log(np.where(usable[:, None], largest + spread[:, None], 1.0)), axis=1)
    ranks = np.arange(1, spacings.shape[1] + 1)
    spacing_count = np.clip(value_count // 2, 1, spacings.shape[1] - MAX_OUTLIERS)[:, None]
    scaled = np.where(ranks <= spacing_count + MAX_OUTLIERS, ranks * spacings, 0.0)
    below = scaled.sum(axis=1, keepdims=True) - scaled[:, :MAX_OUTLIERS].cumsum(axis=1)
    lower_count = spacing_count + MAX_OUTLIERS - ranks[:MAX_OUTLIERS]
    below = np.maximum(below, _MIN_MEAN_SPACING * lower_count)
    is_outlier = (1 + spacings[:, :MAX_OUTLIERS] / below) ** -lower_count < level
    is_outlier &= largest[:, :MAX_OUTLIERS] > _MIN_RATIO * largest[:, 1 : MAX_OUTLIERS + 1]
    is_outlier &= ranks[:MAX_OUTLIERS] <= np.maximum(1, value_count // _VALUES_PER_OUTLIER)[:, None]
    counts: Ints = (is_outlier * ranks[:MAX_OUTLIERS]).max(axis=1)
    return counts


def find_tail_outliers(distance: Floats, level: float) -> Ints:
    """The indices of the distances that `count_tail_outliers` counts."""
    if len(distance) < _MIN_VALUES:
        return np.empty(0, np.int64)
    length = get_tail_length(len(distance))
    top = np.argpartition(-distance, length)[:length]
    top = top[np.argsort(-distance[top])]
    [count] = count_tail_outliers(
        distance[None, top], np.zeros(1), np.array([len(distance)]), level
    )
    return top[:count]
