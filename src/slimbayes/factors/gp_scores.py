"""The Python entry point of the score update for Gaussian process factors."""

from __future__ import annotations

import numpy as np

from slimbayes.factors.gp_sweep import (
    fill_score_likelihood,
    impute_missing_cells,
    update_gp_factors,
)
from slimbayes.factors.state import FactorData, FactorState
from slimbayes.gp.process import GPState
from slimbayes.gp.updates import GPFactor


def update_gp_scores(
    rng: np.random.Generator, table: FactorData, state: FactorState, gp: GPState
) -> None:
    """Update each factor given the others, with its shift, scale and shear moves."""
    if not gp.is_initialized.all():
        precision, linear = np.empty((2, len(table.group)))
        for factor in np.flatnonzero(~gp.is_initialized).tolist():
            fill_score_likelihood(table, state, factor, precision, linear)
            gp.initialize(factor, precision, linear)
    # Shear moves need imputed cells, but scores inside a gap mix only with them integrated out.
    if len(table.missing_index) and rng.random() < 0.5:
        values = table.values.copy()
        impute_missing_cells(rng, table, state, values)
        table = table._replace(
            values=values,
            missing_start=0 * table.missing_start,
            missing_index=table.missing_index[:0],
        )
    factors = GPFactor(gp.hyper, gp.sigma, gp.values)
    update_gp_factors(rng, table, state, gp.design.process, factors)
