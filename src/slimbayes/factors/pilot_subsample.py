"""A pilot on a subsample of the rows, for large tables of counts or levels.

The table has minor factors if the subsample has, or if all rows show more factors than it does.
The pilot on all rows, which would take as long as the chains, is then not needed. Zeros are taken
as approximate, since a subsample does not resolve small loadings.
"""

from __future__ import annotations

from dataclasses import replace

import numpy as np

from slimbayes.data.schema import Dataset
from slimbayes.factors.cells import CellModel
from slimbayes.factors.major_factors import MajorFactorModel
from slimbayes.factors.model import FactorModel
from slimbayes.factors.parallel_analysis import count_major_components
from slimbayes.factors.structure import Structure, allows_minor_factors

_PILOT_ROWS, _MIN_ROWS, _MIN_LATENT_CELLS = 1_000, 2_500, 2_000_000
# Each group, and each variable's observed cells, need this many rows of the subsample.
_MIN_COUNT = 5


def draw_pilot_rows(rng: np.random.Generator, model: FactorModel, rows: Dataset) -> Dataset | None:
    """Return the values, groups and covariates of a subsample; None if it would not suffice."""
    n_rows = len(rows.values)
    if not model.cells or model.design or model.n_regulators:
        return None
    is_large = n_rows >= _MIN_ROWS and model.cells.observations.lower.size >= _MIN_LATENT_CELLS
    if not is_large or not allows_minor_factors(model):
        return None
    indices = np.sort(rng.choice(n_rows, _PILOT_ROWS, replace=False))
    values = rows.values[indices]
    group_sizes = np.bincount(model.table.group[indices], minlength=len(model.table.group_weight))
    if min(group_sizes.min(), np.isfinite(values).sum(axis=0).min()) < _MIN_COUNT:
        return None
    covariates = None if rows.covariates is None else rows.covariates.iloc[indices]
    return replace(rows, values=values, group=rows.group[indices], covariates=covariates)


def extend_structure(
    pilot: Structure, model: FactorModel, cells: CellModel, max_factors: int
) -> Structure | None:
    """Return the structure for all rows; None if neither table shows a tail of weak factors."""
    if not (pilot.n_factors and pilot.model.cells and allows_minor_factors(pilot.model)):
        return None
    count = max(pilot.n_factors, count_major_components(cells, max_factors))
    if count == pilot.n_factors and not isinstance(pilot.model, MajorFactorModel):
        return None
    model = replace(model, cells=replace(cells, is_robust=pilot.model.cells.is_robust))
    return replace(pilot, model=MajorFactorModel.from_model(model, cells, count))
