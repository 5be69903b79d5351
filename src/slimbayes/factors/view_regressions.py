"""The kernels that update each variable of the rotation-invariant model, given the scores.

All variables of a view share one posterior precision matrix. An overrelaxed draw has the stated
conditional correlation with the previous value (Adler 1981).
"""

from __future__ import annotations

import math
from typing import NamedTuple

import numpy as np

from slimbayes.factors.cell_updates import (
    BLOCK_VARIABLES,
    CellUpdate,
    Observations,
    copy_columns,
    draw_cells,
)
from slimbayes.factors.latent_scale_moves import ScaleMoves, rescale_variable
from slimbayes.factors.state import FactorData
from slimbayes.likelihoods.gaussian_mixture import accept_proposal, f32
from slimbayes.numerics.arrays import Floats, Ints, Singles
from slimbayes.numerics.jit import jit_internal, jit_kernel
from slimbayes.numerics.linalg import compute_dot, solve_lower, solve_upper
from slimbayes.numerics.references import pass_by_reference


@pass_by_reference
class ViewRegressions(NamedTuple):
    """The statistics of the scores over the rows that have each view, and the options."""

    weight: Singles  # (views, rows): w, or 0 if the row lacks the view
    weighted_scores: Singles  # (views, factors, rows): `weight` times the centred scores
    group_weight: Floats  # (views, groups); 1 if the group lacks the view; plus `mean_weight`
    score_mean: Floats  # (views, groups, factors)
    cholesky: Floats  # (views, factors, factors): of the posterior precision of the loadings
    noise_shape: Floats  # (views,): of the posterior of 1 / psi, without the extra terms
    noise_rate: float  # Of its prior.
    overrelaxation: Floats  # (variables,); its negative is the cells' reflection probability
    repeats: Ints  # (variables,): of the parameters and then the cells; 0 for the parameters only


@jit_internal
def overrelax_gamma(rng: np.random.Generator, shape: float, value: float, alpha: float) -> float:
    """Update a Gamma(`shape`, 1) variable by Metropolis-Hastings.

    The cube root of such a variable is nearly Gaussian (Wilson and Hilferty 1931). The proposal
    overrelaxes it by `alpha` under that approximation.
    """
    variance = 1 / (9 * shape)
    mean, old = 1 - variance, (value / shape) ** (1 / 3)
    noise = math.sqrt((1 - alpha * alpha) * variance) * rng.standard_normal()
    new = mean + alpha * (old - mean) + noise
    log_ratio = (3 * shape - 1) * np.log(new / old) - shape * (new * new * new - old * old * old)
    log_ratio += 0.5 * (new - old) * (new + old - 2 * mean) / variance
    return shape * new * new * new if accept_proposal(rng, log_ratio) else value


@jit_internal
def _multiply_rows(rows: Singles, vector: Singles, out: Floats) -> None:
    """Fill `out` with ``rows @ vector``, five rows in each pass."""
    last = len(out) - 1
    for j in range(0, len(out), 5):
        k, m, n, o = min(j + 1, last), min(j + 2, last), min(j + 3, last), min(j + 4, last)
        a = b = c = d = e = f32(0)
        for t in range(len(vector)):
            a += rows[j, t] * vector[t]
            b += rows[k, t] * vector[t]
            c += rows[m, t] * vector[t]
            d += rows[n, t] * vector[t]
            e += rows[o, t] * vector[t]
        out[j], out[k], out[m], out[n], out[o] = a, b, c, d, e


@jit_internal
def _sum_within_groups(group: Ints, weight: Singles, values: Singles, sums: Floats) -> float:
    """Fill `sums` with the weighted sum of each group; return the weighted sum of squares."""
    total, squares = 0.0, 0.0
    for row in range(len(values)):
        term = np.float64(weight[row] * values[row])
        total += term
        squares += term * values[row]
    for index in range(len(sums)):
        sums[index] = total if len(sums) == 1 else 0.0
    for row in range(len(values) if len(sums) > 1 else 0):
        sums[np.uint32(group[row])] += weight[row] * values[row]
    return squares


@jit_internal
def _update_regression(
    rng: np.random.Generator,
    observations: Observations,
    table: FactorData,
    update: CellUpdate,
    regressions: ViewRegressions,
    i: int,
    block: Floats,
    sums: Floats,
) -> None:
    """Draw psi with the loadings and intercepts integrated out, and then those given psi.

    `block` (factors,) and `sums` (groups,) are workspaces.
    """
    view, size, values = table.view_index[i], len(block), update.columns[i % BLOCK_VARIABLES]
    weight, group_weight = regressions.weight[view], regressions.group_weight[view]
    loadings, variance = update.loadings[i], update.noise_variance[i]
    start, stop = observations.missing_start[i], observations.missing_start[i + 1]
    for cell in range(start, stop):
        row = observations.missing_rows[cell]
        if weight[row] > 0:
            value = update.intercept[table.group[row], i]
            for j in range(size):
                value += loadings[j] * update.scores[j, row]
            values[row] = value + math.sqrt(variance / weight[row]) * rng.standard_normal()
    squares = _sum_within_groups(table.group, weight, values, sums)
    _multiply_rows(regressions.weighted_scores[view], values, block)
    for cell in range(start, stop):
        values[observations.missing_rows[cell]] = 0
    solve_lower(regressions.cholesky[view], block, size)
    for group in range(len(sums)):
        squares -= sums[group] * sums[group] / group_weight[group]
    squares = max(squares - compute_dot(block, block, size), 0.0)

    alpha, shape = regressions.overrelaxation[i], regressions.noise_shape[view]
    rate = regressions.noise_rate + table.extra_noise_rate[i] + 0.5 * squares
    gamma = overrelax_gamma(rng, shape + table.extra_noise_shape[i], rate / variance, alpha)
    update.noise_variance[i] = rate / gamma
    slope, sd = alpha * math.sqrt(rate / gamma / variance), math.sqrt((1 - alpha**2) * rate / gamma)
    score_mean = regressions.score_mean[view]
    for group in range(len(sums)):  # The fitted group means are independent of the loadings.
        mean = sums[group] / group_weight[group]
        old = update.intercept[group, i] + compute_dot(loadings, score_mean[group], size)
        noise = sd / math.sqrt(group_weight[group]) * rng.standard_normal()
        sums[group] = mean + slope * (old - mean) + noise
    for j in range(size):
        block[j] = (1 - slope) * block[j] + sd * rng.standard_normal()
    solve_upper(regressions.cholesky[view], block, size)
    for j in range(size):
        loadings[j] = slope * loadings[j] + block[j]
    for group in range(len(sums)):
        update.intercept[group, i] = sums[group] - compute_dot(loadings, score_mean[group], size)


@jit_kernel
def update_variables(
    rng: np.random.Generator,
    observations: Observations,
    table: FactorData,
    update: CellUpdate,
    regressions: ViewRegressions,
    moves: ScaleMoves,
) -> None:
    """Update the parameters and the cells of each variable alternately."""
    n_variables = len(update.noise_variance)
    block, sums = np.empty(len(update.scores)), np.empty(len(update.intercept))
    for start in range(0, n_variables, BLOCK_VARIABLES):
        copy_columns(table, update, start, False)
        for i in range(start, min(start + BLOCK_VARIABLES, n_variables)):
            for remaining in range(max(regressions.repeats[i], 1), 0, -1):
                _update_regression(rng, observations, table, update, regressions, i, block, sums)
                if regressions.repeats[i]:
                    is_stale = rescale_variable(rng, observations, table, update, moves, i)
                    reflection = 0.0 if is_stale else -regressions.overrelaxation[i]
                    draw_cells(rng, observations, table, update, i, reflection, remaining == 1)
        copy_columns(table, update, start, True)
