"""A scale move for the noise variances, for models with few variables per factor.

There the residuals of a variable depend strongly on its current noise variance, and Gibbs sampling
mixes slowly. This move scales both, and changes the scores to compensate. It is the non-centred
half of an interweaving strategy (Yu and Meng 2011).
"""

from __future__ import annotations

import numpy as np

from slimbayes.factors.moves import draw_scale_multiplier
from slimbayes.factors.state import FactorData, FactorPrior, FactorState
from slimbayes.numerics.arrays import Floats
from slimbayes.numerics.jit import jit_internal
from slimbayes.numerics.linalg import compute_dot, factorize_cholesky, solve_lower, solve_upper


@jit_internal
def _compute_residuals(table: FactorData, state: FactorState) -> tuple[Floats, Floats]:
    """Return the residuals and weights of the cells: (variables, rows), both 0 where missing."""
    size = (len(state.loadings), len(table.group))
    residuals, weights = np.empty(size), np.empty(size)
    for i in range(len(residuals)):
        for row in range(len(table.group)):
            intercept = state.intercept[np.uint32(table.group[row]), i]
            residuals[i, row] = table.values[row, i] - intercept
            weights[i, row] = table.row_weight[row]
        for j in range(len(state.scores)):
            loading = state.loadings[i, j]
            for row in range(len(table.group) * (loading != 0)):
                residuals[i, row] -= loading * state.scores[j, row]
    for row in range(len(table.group)):
        for cell in range(table.missing_start[row], table.missing_start[row + 1]):
            i = table.missing_index[cell]
            residuals[i, row] = weights[i, row] = 0.0
    return residuals, weights


@jit_internal
def _factorize_score_precision(state: FactorState) -> Floats:
    """Return the Cholesky factor of P + A' diag(1 / psi) A; P = I for independent factors."""
    loadings, size = state.loadings, len(state.scores)
    precision = np.zeros((size, size))
    for a in range(size):
        precision[a, a] = 1.0
        for b in range(len(state.score_precision)):
            precision[a, b] = state.score_precision[a, b]
        for i in range(len(loadings)):
            if loadings[i, a] != 0:
                weight = loadings[i, a] / state.noise_variance[i]
                for b in range(a + 1):
                    precision[a, b] += weight * loadings[i, b]
    factorize_cholesky(precision, size)
    return precision


@jit_internal
def _expand_score_prior(
    state: FactorState, direction: Floats, residual: Floats
) -> tuple[float, float]:
    """Return the slope and curvature in c of the log prior of z + c direction residual'."""
    scores, weight, mean = state.scores, state.label_precision, state.label_mean
    slope, curvature, n_rows = 0.0, 0.0, len(residual)
    for j in range(len(direction)):
        quadratic, linear = 0.0, 0.0
        if len(state.score_precision):
            entry = compute_dot(state.score_precision[j], direction, len(direction))
            curvature += entry * direction[j] * compute_dot(residual, residual, n_rows)
            slope -= entry * compute_dot(scores[j], residual, n_rows)
            continue
        for row in range(n_rows):
            quadratic += weight[j, row] * residual[row] * residual[row]
            linear += weight[j, row] * residual[row] * (mean[j, row] - scores[j, row])
        slope += linear * direction[j]
        curvature += quadratic * direction[j] ** 2
    return slope, curvature


@jit_internal
def _rescale_variable_noise(
    rng: np.random.Generator,
    noise_shape: float,
    noise_rate: float,
    state: FactorState,
    i: int,
    direction: Floats,
    residuals: Floats,
    weights: Floats,
) -> None:
    """With e the residuals of variable i: e -> t e, psi -> t^2 psi, z += (1 - t) direction e'."""
    (n_variables, n_rows), n_factors = residuals.shape, len(direction)
    effect, residual = np.empty(n_variables), residuals[i].copy()
    slope, curvature = _expand_score_prior(state, direction, residual)
    power, rate = -2 * noise_shape, noise_rate
    for j in range(n_factors):
        power -= state.loadings[i, j] != 0
        rate += 0.5 * state.loadings[i, j] ** 2 / state.slab[i, j]
    for other in range(n_variables):
        effect[other] = compute_dot(state.loadings[other], direction, n_factors)
        quadratic, linear = 0.0, 0.0
        for row in range(n_rows * (other != i)):
            quadratic += weights[other, row] * residual[row] * residual[row]
            linear += weights[other, row] * residuals[other, row] * residual[row]
        curvature += quadratic * effect[other] ** 2 / state.noise_variance[other]
        slope += linear * effect[other] / state.noise_variance[other]
    rate /= state.noise_variance[i]
    t = draw_scale_multiplier(rng, power, curvature, curvature - slope, rate, n_rows)
    state.noise_variance[i] *= t * t
    for j in range(n_factors):
        change = (1 - t) * direction[j]
        for row in range(n_rows):
            state.scores[j, row] += change * residual[row]
    for other in range(n_variables):
        change = (1 - t) * effect[other]
        for row in range(n_rows):
            residuals[other, row] -= change * (weights[other, row] > 0) * residual[row]


@jit_internal
def rescale_noise(
    rng: np.random.Generator,
    table: FactorData,
    prior: FactorPrior,
    state: FactorState,
    min_conditional_variance: float,
) -> None:
    """Make the move for each variable whose fitted value the other variables leave uncertain.

    That is, its conditional variance exceeds `min_conditional_variance`. Neither this variance nor
    the direction of the move depends on the variable's own noise variance, so the move is valid.
    """
    size, cholesky = len(state.scores), _factorize_score_precision(state)
    direction, residuals, weights = np.empty(size), np.empty((0, 0)), np.empty((0, 0))
    for i in range(len(state.loadings)):
        for a in range(size):
            direction[a] = state.loadings[i, a]
        solve_lower(cholesky, direction, size)
        variance = compute_dot(direction, direction, size)
        if variance > min_conditional_variance * (1 - variance / state.noise_variance[i]):
            solve_upper(cholesky, direction, size)
            for a in range(size):
                direction[a] /= variance
            if not len(residuals):
                residuals, weights = _compute_residuals(table, state)
            shape = prior.noise_shape + table.extra_noise_shape[i]
            rate = prior.noise_rate + table.extra_noise_rate[i]
            _rescale_variable_noise(rng, shape, rate, state, i, direction, residuals, weights)
            cholesky = _factorize_score_precision(state)
