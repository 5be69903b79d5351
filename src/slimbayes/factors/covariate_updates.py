"""Gibbs updates of the effects of covariates on the variables."""

from __future__ import annotations

import numpy as np

from slimbayes.data.chunks import iter_chunks
from slimbayes.factors.state import FactorData, FactorState
from slimbayes.factors.tables import compute_fitted_values, get_missing_cells
from slimbayes.numerics.arrays import Floats

# The prior variance of the effect of a standardised covariate on a standardised variable.
EFFECT_VARIANCE = 4.0


def update_covariate_effects(
    rng: np.random.Generator,
    table: FactorData,
    state: FactorState,
    covariates: Floats,
    effect: Floats,
    has_independent_rows: bool,
) -> None:
    """Redraw `effect` (covariates, variables), and adjust ``table.values``, which is net of it.

    The intercepts change with it, such that the fitted mean of each group stays the same.
    """
    sums = np.array([np.bincount(table.group, column) for column in covariates.T])
    group_mean = (sums / np.bincount(table.group)).T
    centered = covariates - group_mean[table.group]
    previous = effect.copy()
    _draw_effects(rng, table, state, centered, effect)
    if has_independent_rows:
        _shift_scores(rng, state, centered, effect)
    change = effect - previous
    state.intercept[:] -= group_mean @ change
    for rows in iter_chunks(*table.values.shape):
        table.values[rows] -= covariates[rows].astype(np.float32) @ change.astype(np.float32)
    table.values[get_missing_cells(table)] = 0


def _draw_effects(
    rng: np.random.Generator,
    table: FactorData,
    state: FactorState,
    centered: Floats,
    effect: Floats,
) -> None:
    weighted = centered.T * table.row_weight
    gram = weighted @ centered
    linear = gram @ effect
    missing_rows, missing_columns = get_missing_cells(table)
    for rows in iter_chunks(*table.values.shape):
        residuals = table.values[rows] - compute_fitted_values(table, state, rows)
        part = slice(*table.missing_start[[rows.start, rows.start + len(residuals)]])
        row, column = missing_rows[part], missing_columns[part]
        sd = np.sqrt(state.noise_variance[column] / table.row_weight[row])
        residuals[row - rows.start, column] = rng.normal(0, sd)
        linear += weighted[:, rows] @ residuals
    eigenvalues, axes = np.linalg.eigh(gram)
    precision = eigenvalues[:, None] / state.noise_variance + 1 / EFFECT_VARIANCE
    noise = np.sqrt(precision) * rng.standard_normal(effect.shape)
    effect[:] = axes @ ((axes.T @ linear / state.noise_variance + noise) / precision)


def _shift_scores(
    rng: np.random.Generator, state: FactorState, centered: Floats, effect: Floats
) -> None:
    """Add a combination of the covariates to each factor, and take it off their effects.

    The fitted values do not change, so the combination is drawn from the priors alone.
    """
    for j, loadings in enumerate(state.loadings.T):
        if len(state.score_precision):
            weight, gradient = state.score_precision[j, j], -state.score_precision[j] @ state.scores
        else:
            weight = state.label_precision[j]
            gradient = weight * (state.label_mean[j] - state.scores[j])
        precision = (centered.T * weight) @ centered
        precision += loadings @ loadings / EFFECT_VARIANCE * np.eye(len(effect))
        linear = gradient @ centered + effect @ loadings / EFFECT_VARIANCE
        noise = np.linalg.cholesky(precision) @ rng.standard_normal(len(effect))
        shift = np.linalg.solve(precision, linear + noise)
        state.scores[j] += centered @ shift
        effect -= np.outer(shift, loadings)
