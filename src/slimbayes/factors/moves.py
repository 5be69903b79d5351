"""Shift and scale moves that leave the fitted values unchanged (Liu and Sabatti 2000).

Scores and loadings are strongly dependent, so Gibbs sampling moves slowly in these directions.
The moves are conditional on the mixture component of each score.
"""

from __future__ import annotations

import numpy as np

from slimbayes.factors.correlation_updates import set_conditional_prior
from slimbayes.factors.loading_updates import draw_rate_term
from slimbayes.factors.state import (
    RATE_SHAPE,
    WISHART_EXTRA_DF,
    WISHART_SCALE,
    FactorData,
    FactorState,
)
from slimbayes.likelihoods.gaussian_mixture import accept_proposal
from slimbayes.numerics.jit import jit_internal
from slimbayes.numerics.proposals import draw_symmetric_step


@jit_internal
def draw_scale_multiplier(
    rng: np.random.Generator,
    power: float,
    quadratic: float,
    linear: float,
    inverse_quadratic: float,
    n_rows: int,
) -> float:
    """Return t after five Metropolis steps from t = 1.

    The density of log t is t^power exp(linear t - quadratic t^2 / 2 - inverse_quadratic / t^2).
    """
    t = 1.0
    for _ in range(5):
        step = draw_symmetric_step(rng, 1 / np.sqrt(n_rows), 1.5)
        new = t * np.exp(step)
        log_ratio = power * step + linear * (new - t) - 0.5 * quadratic * (new * new - t * t)
        if accept_proposal(rng, log_ratio - inverse_quadratic * (1 / (new * new) - 1 / (t * t))):
            t = new
    return t


@jit_internal
def shift_scores(rng: np.random.Generator, table: FactorData, state: FactorState) -> None:
    """Shift each factor within each group, with the intercepts integrated out."""
    scores, weight, mean = state.scores, state.label_precision, state.label_mean
    for j in range(len(scores)):
        if len(state.score_precision):
            set_conditional_prior(state, j)
        precision, shift = np.zeros(len(table.group_weight)), np.zeros(len(table.group_weight))
        if len(shift) == 1:  # This loop vectorises.
            total, linear = 0.0, 0.0
            for row in range(scores.shape[1]):
                total += weight[j, row]
                linear += weight[j, row] * (mean[j, row] - scores[j, row])
            precision[0], shift[0] = total, linear
        else:
            for row in range(scores.shape[1]):
                precision[table.group[row]] += weight[j, row]
                shift[table.group[row]] += weight[j, row] * (mean[j, row] - scores[j, row])
        for group in range(len(shift)):
            shift[group] += np.sqrt(precision[group]) * rng.standard_normal()
            shift[group] /= precision[group]
        for row in range(scores.shape[1]):
            scores[j, row] += shift[np.uint32(table.group[row])]


@jit_internal
def rescale_factors(rng: np.random.Generator, state: FactorState) -> None:
    """Multiply each factor's scores by t, its loadings by 1 / t and its slab variances by 1 / t^2.

    For correlated factors, row and column j of their precision matrix are divided by t as well.
    """
    scores, weight, mean = state.scores, state.label_precision, state.label_mean
    (n_factors, n_rows), precision = scores.shape, state.score_precision
    for j in range(n_factors):
        power, quadratic, linear = -2 * RATE_SHAPE * len(state.slab_rate), 0.0, 0.0
        inverse_quadratic = draw_rate_term(rng, state, j)
        if len(precision):
            power -= n_factors + WISHART_EXTRA_DF
            inverse_quadratic += 0.5 * WISHART_SCALE * precision[j, j]
        else:
            power += n_rows
            for row in range(n_rows):
                quadratic += weight[j, row] * scores[j, row] * scores[j, row]
                linear += weight[j, row] * scores[j, row] * mean[j, row]
        t = draw_scale_multiplier(rng, power, quadratic, linear, inverse_quadratic, n_rows)
        for row in range(n_rows):
            scores[j, row] *= t
        for i in range(len(state.loadings)):
            state.loadings[i, j] /= t
            state.slab[i, j] /= t * t
        for view in range(len(state.slab_rate)):
            state.slab_rate[view, j] /= t * t
        for other in range(len(precision)):
            precision[j, other] /= t
            precision[other, j] /= t
