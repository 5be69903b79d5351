"""Per-column statistics: counts, ties, location and scale."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from slimbayes.data.chunks import iter_chunks
from slimbayes.data.tails import get_tail_length
from slimbayes.numerics.arrays import Floats, Ints, Mask

_DISCRETE_TIE_FRACTION = 0.12
_MIN_TIES = 4  # rounded measurements tie two or three times by chance in a tiny table
_ROUNDING_ERROR = 8 * np.finfo(float).eps


@dataclass(frozen=True)
class ColumnStatistics:
    """One entry for each column, over its observed cells.

    Attributes
    ----------
    observed_count, mode_count, distinct_count
        The number of observed cells, of cells equal to the mode, and of distinct values.
    largest_distances : (columns, tail length)
        The largest distances from the median, descending.
    """

    median: Floats
    quartile_range: Floats
    largest_distances: Floats
    observed_count: Ints
    mode_count: Ints
    distinct_count: Ints
    center: Floats
    scale: Floats
    is_constant: Mask

    @property
    def tie_fraction(self) -> Floats:
        return self.mode_count / np.maximum(self.observed_count, 1)

    @property
    def is_binary(self) -> Mask:
        return self.distinct_count == 2

    @property
    def is_discrete(self) -> Mask:
        return self.is_binary | (
            (self.tie_fraction >= _DISCRETE_TIE_FRACTION) & (self.mode_count >= _MIN_TIES)
        )


def compute_column_statistics(values: Floats) -> ColumnStatistics:
    parts = [
        _summarize_sorted(_sort_columns(values, block))
        for block in iter_chunks(*values.shape[::-1])
    ]
    return ColumnStatistics(*(np.concatenate(field) for field in zip(*parts, strict=True)))


def _sort_columns(values: Floats, block: slice) -> Floats:
    """(columns, rows), each ascending with its NaN last."""
    ordered = values[:, block].T.copy()
    ordered.sort(axis=1)
    return ordered


def _summarize_sorted(ordered: Floats) -> tuple[NDArray[Any], ...]:
    missing = np.isnan(ordered)
    observed_count = ordered.shape[1] - np.count_nonzero(missing, axis=1)
    mode_count, distinct_count = _count_ties(ordered, observed_count)
    order_statistics = _compute_order_statistics(ordered, observed_count)
    low, high = ordered[:, 0].copy(), ordered[np.arange(len(ordered)), observed_count - 1]
    is_constant = ~(high - low > _ROUNDING_ERROR * np.maximum(abs(low), abs(high)))
    # Mapped to [0, 1] first, so that no unit overflows or loses digits when squared.
    width = np.where(is_constant, 1.0, high - low)
    ordered -= low[:, None]
    ordered /= width[:, None]
    ordered[missing] = 0
    mean = ordered.sum(axis=1) / np.maximum(observed_count, 1)
    ordered -= mean[:, None]
    ordered[missing] = 0
    sd = np.sqrt(np.einsum("ij,ij->i", ordered, ordered) / np.maximum(observed_count, 1))
    return (
        *order_statistics,
        observed_count,
        mode_count,
        distinct_count,
        low + mean * width,
        sd * width,
        is_constant,
    )


def _compute_order_statistics(
    ordered: Floats, observed_count: Ints
) -> tuple[Floats, Floats, Floats]:
    last = np.maximum(observed_count - 1, 0)[:, None]
    below = last * [1, 2] // 4
    # Taken from both ends, so that the result is the same for a column and its negative.
    quartile, middle = np.take_along_axis(ordered, below, axis=1).T
    upper_quartile, upper_middle = np.take_along_axis(ordered, last - below, axis=1).T
    median = middle / 2 + upper_middle / 2
    steps = np.arange(get_tail_length(ordered.shape[1]))
    lowest = np.take_along_axis(ordered, np.minimum(steps, last), axis=1)
    highest = np.take_along_axis(ordered, np.maximum(last - steps, 0), axis=1)
    distance = np.fmax(np.hstack([median[:, None] - lowest, highest - median[:, None]]), 0)
    return median, upper_quartile - quartile, -np.sort(-distance, axis=1)[:, : len(steps)]


def _count_ties(ordered: Floats, observed_count: Ints) -> tuple[Ints, Ints]:
    """The length of each column's longest run of one value, and its number of runs."""
    repeats = ordered[:, 1:] == ordered[:, :-1]
    repeat_count = np.count_nonzero(repeats, axis=1)
    mode_count = np.minimum(observed_count, 1)
    tied = np.flatnonzero(repeat_count)
    if len(tied):
        indices = np.arange(1, ordered.shape[1], dtype=np.int32)
        run_start = np.maximum.accumulate(np.where(repeats[tied], 0, indices), axis=1)
        mode_count[tied] = (indices - run_start).max(axis=1) + 1
    return mode_count, observed_count - repeat_count
