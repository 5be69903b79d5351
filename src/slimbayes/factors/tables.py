"""Operations on the table of Gaussian cells that the factor sampler conditions on."""

from __future__ import annotations

from copy import deepcopy
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from slimbayes.factors.cell_updates import refresh_sums
from slimbayes.factors.state import FactorData, FactorState
from slimbayes.numerics.arrays import Floats, Ints, Singles


@dataclass(frozen=True)
class CenteredData:
    """A table whose cells are ``(value - center[group]) / scale``.

    Attributes
    ----------
    center, observed_count : (groups, variables)
    """

    table: FactorData
    center: Floats
    scale: Floats
    observed_count: Floats

    @cached_property
    def observed_weight(self) -> Floats:
        """(groups, variables): the sum of the row weights over the observed cells."""
        weight = np.tile(self.table.group_weight[:, None], len(self.scale))
        rows, columns = get_missing_cells(self.table)
        np.subtract.at(weight, (self.table.group[rows], columns), self.table.row_weight[rows])
        return np.where(self.observed_count > 0, weight, 0.0)

    def with_table(self, table: FactorData) -> CenteredData:
        """Return the data with a copy of `table`, centred again and without extra noise priors."""
        data = replace(self, table=deepcopy(table))
        copy = data.table
        sums = copy.group_mean * copy.group_weight[:, None]
        mean = sums / np.where(self.observed_count > 0, data.observed_weight, 1.0)
        copy.values[:] -= mean.astype(np.float32)[copy.group if len(mean) > 1 else 0]
        copy.values[get_missing_cells(copy)] = 0
        copy.extra_noise_shape[:] = copy.extra_noise_rate[:] = 0
        refresh_sums(copy)
        return data


def get_missing_cells(table: FactorData) -> tuple[Ints, Ints]:
    """Return the row and column indices of the missing cells."""
    return np.repeat(np.arange(len(table.group)), np.diff(table.missing_start)), table.missing_index


def compute_fitted_values(table: FactorData, state: FactorState, rows: slice) -> Singles:
    """Return intercept + loadings @ scores for `rows`, with shape (rows, variables)."""
    fitted = state.scores[:, rows].T.astype(np.float32) @ state.loadings.T.astype(np.float32)
    fitted += state.intercept.astype(np.float32)[
        table.group[rows] if len(state.intercept) > 1 else 0
    ]
    return fitted
