"""Means, standard deviations and correlations over the complete rows."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from slimbayes.data.chunks import iter_chunks
from slimbayes.data.column_statistics import ColumnStatistics
from slimbayes.numerics.arrays import Floats, Ints, Mask


@dataclass(frozen=True)
class Moments:
    """Moments over the complete `rows`, of the `columns` that are not constant in them."""

    rows: Ints
    columns: Ints
    mean: Floats
    sd: Floats
    correlation: Floats

    def standardize(self, values: Floats) -> Floats:
        return (values.take(self.columns, axis=1) - self.mean) / self.sd

    def iter_standardized(self, values: Floats) -> Iterator[Floats]:
        """The complete rows, standardised, in blocks."""
        for part in iter_chunks(len(self.rows), values.shape[1]):
            yield self.standardize(values.take(self.rows[part], axis=0))


def compute_moments(
    values: Floats, statistics: ColumnStatistics, column_mask: Mask, min_rows: int
) -> Moments | None:
    """None if there are too few complete rows, or fewer than two columns to correlate."""
    center, scale = statistics.center[column_mask], statistics.scale[column_mask]
    complete = np.empty(len(values), dtype=bool)
    sums, products = np.zeros(len(center)), np.zeros((len(center), len(center)))
    for rows in iter_chunks(*values.shape):
        block = (np.compress(column_mask, values[rows], axis=1) - center) / scale
        complete[rows] = ~np.isnan(block).any(axis=1)
        block[~complete[rows]] = 0
        sums += block.sum(axis=0)
        products += block.T @ block
    count = max(complete.sum(), 1)
    mean = sums / count
    covariance = products / count - np.outer(mean, mean)
    varying = np.diag(covariance) > 1e-6
    if count < min_rows or varying.sum() < 2:
        return None
    sd = np.sqrt(np.diag(covariance)[varying])
    return Moments(
        np.flatnonzero(complete),
        np.flatnonzero(column_mask)[varying],
        (center + scale * mean)[varying],
        scale[varying] * sd,
        covariance[np.ix_(varying, varying)] / np.outer(sd, sd),
    )
