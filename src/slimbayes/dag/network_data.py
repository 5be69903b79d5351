"""The inputs of a network sampler: the design matrix, the edge prior and the missing cells."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from slimbayes.dag.design_matrix import (
    BASELINE,
    BINARY_KIND,
    CONTINUOUS_KIND,
    DISCRETE_KIND,
    GROUP,
    VARIABLE,
    DesignMatrix,
    build_design_matrix,
)
from slimbayes.dag.lag_prior import add_lag_classes
from slimbayes.dag.lagged_dataset import LaggedDataset
from slimbayes.dag.prior import EdgePrior, build_edge_prior
from slimbayes.data.schema import Dataset
from slimbayes.numerics.arrays import Floats, Ints, Mask

# Above this number of rows, the search and the screening economise on family scores.
LARGE_ROW_COUNT = 30_000


@dataclass(frozen=True)
class NetworkData:
    """The columns of `design` are the measured sources, then those of `shifted_groups`.

    Attributes
    ----------
    shifted_groups
        The groups that may shift intercepts: all but the reference group.
    missing_starts, missing_rows
        Variable j is missing in ``missing_rows[missing_starts[j]:missing_starts[j + 1]]``.
    variance_inflation
        As in `LaggedDataset`.
    """

    design: DesignMatrix
    edge_prior: EdgePrior
    shifted_groups: Ints
    missing_starts: Ints
    missing_rows: Ints
    variance_inflation: float = 1.0

    @property
    def variable_count(self) -> int:
        return len(self.design.pattern)

    @property
    def max_missing_count(self) -> int:
        """The largest number of missing cells in one column."""
        return int(np.diff(self.missing_starts).max())

    @property
    def measured_count(self) -> int:
        """The number of variables, lagged copies and baselines."""
        return int(np.count_nonzero(self.design.term < GROUP))

    def list_missing_rows(self) -> list[Ints]:
        """Return the rows in which each variable is missing, then those of each lagged copy."""
        by_variable = np.split(self.missing_rows, self.missing_starts[1:-1])
        return [
            rows[rows + lag < self.design.columns.shape[1]] + lag
            for lag in range(self.design.max_lag + 1)
            for rows in by_variable
        ]

    def split_batches(self, item_count: int, passes: int) -> list[tuple[int, int]]:
        """Split items that each read the rows `passes` times into quickly interruptible ranges."""
        size = max(1, 10**7 // (passes * (self.design.columns.shape[1] + 1000)))
        return [(start, min(start + size, item_count)) for start in range(0, item_count, size)]


def build_network_data(
    dataset: Dataset, is_binary: Mask, is_discrete: Mask, prior_probability: Floats,
    is_excluded: Mask | None = None,
) -> NetworkData:  # fmt: skip
    """`prior_probability` is that of `EdgeConstraints`.

    Missing cells are set to 0, or to the first estimate that a `LaggedDataset` has. The rows marked
    in `is_excluded` enter no equation.
    """
    shifted_groups = list_shifted_groups(dataset)
    row_count, variable_count = dataset.values.shape
    sources, term, inflation = dataset.values, np.full(variable_count, VARIABLE), 1.0
    if isinstance(dataset, LaggedDataset):
        sources, term, inflation = dataset.sources, dataset.term, dataset.variance_inflation
        is_excluded = ~dataset.has_history | (False if is_excluded is None else is_excluded)
    columns = np.ones((len(term) + len(shifted_groups) + 1, row_count), np.float32)
    columns[: len(term)] = sources.T
    columns[len(term) : -1] = dataset.group == shifted_groups[:, None]
    missing_columns, missing_rows = np.nonzero(np.isnan(dataset.values.T))
    columns[missing_columns, missing_rows] = np.nan_to_num(sources[missing_rows, missing_columns])

    term = np.append(term, np.full(len(shifted_groups), GROUP))
    kind = np.select([is_binary, is_discrete], [BINARY_KIND, DISCRETE_KIND], CONTINUOUS_KIND)
    kind = np.select(
        [term == GROUP, term == BASELINE],
        [BINARY_KIND, CONTINUOUS_KIND],
        np.resize(kind, len(term)),
    )
    is_masked = dataset.intervened
    if is_excluded is not None and is_excluded.any():
        is_masked = is_masked | is_excluded[:, None]
    design = build_design_matrix(columns, kind, is_masked, term)
    missing_starts = np.searchsorted(missing_columns, np.arange(variable_count + 1))
    edge_prior = build_edge_prior(design, prior_probability)
    if isinstance(dataset, LaggedDataset):
        edge_prior = add_lag_classes(edge_prior, design)
    return NetworkData(
        design, edge_prior, shifted_groups, missing_starts, missing_rows.copy(), inflation
    )


def list_shifted_groups(dataset: Dataset) -> Ints:
    """The reference is the largest group, among those without interventions if there are any."""
    if dataset.group.max() < 1:
        return np.zeros(0, np.int64)
    sizes = np.bincount(dataset.group)
    is_observational = np.bincount(dataset.group, dataset.intervened.any(axis=1)) == 0
    return np.delete(np.arange(len(sizes)), np.argmax(sizes + is_observational * sizes.max()))
