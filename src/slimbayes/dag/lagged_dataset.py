"""Training rows in time order, with the lagged copies and baselines that may be their parents."""

from __future__ import annotations

from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING

import numpy as np

from slimbayes.dag.design_matrix import BASELINE, LAG, VARIABLE
from slimbayes.data.schema import Dataset
from slimbayes.exceptions import Finding
from slimbayes.numerics.arrays import Floats, Ints, Mask

if TYPE_CHECKING:
    from slimbayes.temporal.time_model import TimeModel

# A subsample consists of blocks of this many times the length of a lag window.
_WINDOWS_PER_BLOCK = 25


@dataclass(frozen=True, kw_only=True)
class LaggedDataset(Dataset):
    """Rows sorted by series and time. Continuous `values` are deviations from their baselines.

    Attributes
    ----------
    sources : (rows, measured sources)
        The variables, their lags and the baselines of discrete variables, as in `DesignMatrix`.
        Missing cells and their copies hold a first estimate.
    has_history : (rows,)
        The rows that enter the equations. The others are only conditioned on.
    rows : (rows,)
        The index of each row in the `Dataset` that it came from; -1 if it fills a gap.
    variance_inflation
        The factor by which the estimation of the series' levels raises sampling variances.
    sandwich_ratio
        None unless most series have held values. All are then scored as Gaussian, and this factor
        on the temperature allows for their varying variance.
    """

    sources: Floats
    has_history: Mask
    rows: Ints
    variance_inflation: float
    sandwich_ratio: float | None
    time_model: TimeModel = field(repr=False)
    findings: tuple[Finding, ...]

    @property
    def max_lag(self) -> int:
        return self.time_model.max_lag

    @property
    def term(self) -> Ints:
        """The `DesignMatrix.term` of each measured source."""
        count = self.values.shape[1]
        counts = count, count * self.max_lag, self.sources.shape[1] - count * (self.max_lag + 1)
        return np.repeat([VARIABLE, LAG, BASELINE], counts)

    def mask_missing_sources(self) -> Floats:
        """Return `sources` with NaN for each missing cell and for its copies."""
        sources, (rows, variables) = self.sources.copy(), np.nonzero(np.isnan(self.values))
        sources[list_copies(rows, variables, self.values.shape, self.max_lag)] = np.nan
        return sources

    def select_blocks(self, row_count: int) -> LaggedDataset:
        """Return `row_count` rows in evenly spaced blocks, whose first rows have no history."""
        length, index = _WINDOWS_PER_BLOCK * (self.max_lag + 1), np.arange(row_count)
        skipped = (len(self.values) - row_count) // -(-row_count // length)
        rows = index + index // length * skipped
        return replace(
            self,
            values=self.values[rows],
            group=self.group[rows],
            intervened=self.intervened[rows],
            sources=self.sources[rows],
            has_history=self.has_history[rows] & (index % length >= self.max_lag),
        )


def list_copies(
    rows: Ints, variables: Ints, shape: tuple[int, ...], max_lag: int
) -> tuple[Ints, Ints]:
    """Return the row and the column of cells and of their lagged copies.

    `shape` is that of the variables, (rows, variables).
    """
    lags = np.arange(max_lag + 1)[:, None]
    is_inside = rows + lags < shape[0]
    return (rows + lags)[is_inside], (variables + lags * shape[1])[is_inside]


def get_sandwich_ratio(dataset: Dataset) -> float | None:
    return dataset.sandwich_ratio if isinstance(dataset, LaggedDataset) else None
