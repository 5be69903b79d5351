"""The score update for Gaussian process factors. A score has likelihood exp(b z - p z^2 / 2)."""

import math

import numpy as np

from slimbayes.factors.gp_moves import (
    center_factor,
    choose_shear_factor,
    draw_intercept_shift,
    draw_sheared_loadings,
    fit_shift_quadratic,
    rescale_gp_factor,
    shift_likelihood,
)
from slimbayes.factors.state import FactorData, FactorState, Products
from slimbayes.gp.updates import GPFactor, Process, draw_values, update_hyperparameters
from slimbayes.numerics.arrays import Floats, Singles
from slimbayes.numerics.jit import jit_internal, jit_kernel
from slimbayes.numerics.refcounts import strip_refcounts

# The probability of the intercept shift in a sweep. That direction mixes fast.
_SHIFT_PROBABILITY = 0.3
# Below this curvature the factor has no loadings, and the shift and shear are undefined.
_MIN_CURVATURE = 1e-6


@jit_kernel
def fill_score_likelihood(
    table: FactorData, state: FactorState, j: int, precision: Floats, linear: Floats
) -> None:
    """Fill `precision` (p) and `linear` (b) of factor j, given the other factors."""
    loadings, expected = state.loadings, np.zeros(len(state.intercept))
    weights, overlap = np.zeros(len(loadings), np.float32), np.zeros(len(state.scores))
    for i in range(len(loadings)):
        if loadings[i, j] != 0.0:
            weights[i] = weight = loadings[i, j] / state.noise_variance[i]
            for other in range(len(overlap)):
                overlap[other] += weight * loadings[i, other]
            for group in range(len(expected)):
                expected[group] += weight * state.intercept[group, i]
    own, overlap[j] = overlap[j], 0.0
    for row in range(len(linear)):
        linear_term = np.float32(0.0)
        for i in range(len(weights)):
            linear_term += weights[i] * table.values[row, i]
        precision[row], linear[row] = own, linear_term - expected[table.group[row]]
    for other in range(len(overlap)):
        for row in range(len(linear)):
            linear[row] -= overlap[other] * state.scores[other, row]
    for row in range(len(linear)):  # a missing cell was counted above as a 0
        for cell in range(table.missing_start[row], table.missing_start[row + 1]):
            i = table.missing_index[cell]
            if loadings[i, j] != 0.0:
                weight = loadings[i, j] / state.noise_variance[i]
                linear[row] += weight * (
                    _compute_fitted_value(table, state, row, i)
                    - loadings[i, j] * state.scores[j, row]
                )
                precision[row] = max(precision[row] - weight * loadings[i, j], 0.0)
        precision[row] *= table.row_weight[row]
        linear[row] *= table.row_weight[row]


@jit_internal
def _compute_fitted_value(table: FactorData, state: FactorState, row: int, i: int) -> float:
    value = state.intercept[table.group[row], i]
    for j in range(len(state.scores)):
        value += state.loadings[i, j] * state.scores[j, row]
    return value


@jit_kernel
def impute_missing_cells(
    rng: np.random.Generator, table: FactorData, state: FactorState, values: Singles
) -> None:
    """Draw the missing cells into `values`, a copy of ``table.values``."""
    for row in range(len(table.group)):
        for cell in range(table.missing_start[row], table.missing_start[row + 1]):
            i = table.missing_index[cell]
            noise = (
                math.sqrt(state.noise_variance[i] / table.row_weight[row]) * rng.standard_normal()
            )
            values[row, i] = _compute_fitted_value(table, state, row, i) + noise


@jit_kernel
def update_gp_factors(
    rng: np.random.Generator, table: FactorData, state: FactorState, process: Process, gp: GPFactor
) -> None:
    """Update each factor. The first axis of the arrays in `gp` is the factor.

    Shear moves are made only if `table` has no missing cell.
    """
    process, gp = strip_refcounts((process, gp))
    (n_factors, n_rows), means = state.scores.shape, np.empty(len(table.group_weight))
    zz, xz = np.empty((n_factors, n_factors)), np.empty(state.loadings.shape)
    products, ones = (
        Products(zz, xz, means, zz),
        np.empty(n_rows),
    )  # The last two fields are unused.
    for row in range(n_rows):
        ones[row] = 1.0
    for j in range(n_factors):
        factor_state = GPFactor(gp.hyper[j], gp.sigma[j], gp.values[j])
        p, b = np.empty(n_rows), np.empty(n_rows)
        fill_score_likelihood(table, state, j, p, b)
        features, evidence = update_hyperparameters(
            rng, process, factor_state, p, b, state.scores[j]
        )
        for move in range(1 + (rng.random() < _SHIFT_PROBABILITY)):
            k, shears = choose_shear_factor(rng, state, j), move == 0
            if shears and (k == j or len(table.missing_index)):
                continue
            direction = center_factor(table, state.scores, k, products, means) if shears else ones
            slope, curvature = fit_shift_quadratic(
                process, features, factor_state, p, b, direction, evidence
            )
            if curvature < _MIN_CURVATURE:
                continue
            if shears:
                amount = draw_sheared_loadings(rng, state, products, means, j, k, slope, curvature)
            else:
                amount = draw_intercept_shift(rng, state, j, slope, curvature)
            b, offset = shift_likelihood(p, b, direction, amount)
            evidence += amount * (slope - 0.5 * curvature * amount) - offset
        p, b = rescale_gp_factor(rng, process, features, factor_state, state, j, p, b, evidence)
        draw_values(rng, process, features, factor_state, p, b, state.scores[j])
