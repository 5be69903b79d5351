"""A move that scales the mean and noise of a variable with its latent cells integrated out.

The latent cells of a rare count determine its noise variance far more precisely than the counts do,
so Gibbs sampling changes it slowly. This move multiplies the noise sd, and the distance of the
fitted values from a pivot, by c. With the pivot at the typical threshold, the likelihood hardly
depends on c.
"""

from __future__ import annotations

import math
from typing import NamedTuple

import numpy as np

from slimbayes.factors.cell_updates import CellUpdate, Observations, fill_fitted_values
from slimbayes.factors.normal_approximations import approximate_cdf, approximate_log
from slimbayes.factors.state import FactorData
from slimbayes.likelihoods.gaussian_mixture import HALF_LOG_TAU, accept_proposal, f32
from slimbayes.numerics.arrays import Floats, Mask, Singles
from slimbayes.numerics.jit import jit_internal
from slimbayes.numerics.references import pass_by_reference

# A move redraws the latent cells, which interrupts their overrelaxation, so few updates make one.
_MOVE_PROBABILITY, _STEP_COUNT = 0.15, 3
# The probability of an interval that is narrower is taken at its midpoint.
_MIN_WIDTH, _MIN_PROBABILITY = 0.01, 1e-30


@pass_by_reference
class ScaleMoves(NamedTuple):
    """The options of the move, and the prior that it needs."""

    is_observed: Mask  # (groups, variables): the intercepts that the move scales
    step: Floats  # (variables,): the typical change of log c; 0 for no move
    pivot: Floats  # (variables,)
    mean_weight: Floats  # (views,): see `ViewLayout`
    noise_shape: float
    noise_rate: float
    effect_variance: float


@jit_internal
def _compute_log_likelihood(
    update: CellUpdate, lower: Singles, upper: Singles, sd: float, pivot: float, c: float
) -> float:
    slope, shift, inverse_sd = f32(1 / c), f32(pivot - pivot / c), f32(1 / sd)
    terms, log_slope, total = update.squares, f32(-math.log(c)), 0.0
    for t in range(len(terms)):
        scale, offset = update.root_weight[t] * inverse_sd, shift - update.mean[t]
        low, high = (slope * lower[t] + offset) * scale, (slope * upper[t] + offset) * scale
        probability = approximate_cdf(min(high, -low)) - approximate_cdf(min(low, -high))
        density = log_slope - f32(0.125) * (low + high) * (low + high) - f32(HALF_LOG_TAU)
        log_probability = approximate_log(max(probability, f32(_MIN_PROBABILITY)))
        terms[t] = density if upper[t] - lower[t] < f32(_MIN_WIDTH) else log_probability
    for t in range(len(terms)):
        total += terms[t]
    return total


@jit_internal
def rescale_variable(
    rng: np.random.Generator,
    observations: Observations,
    table: FactorData,
    update: CellUpdate,
    moves: ScaleMoves,
    i: int,
) -> bool:
    """Make Metropolis steps in log c. Return True if the latent cells must be redrawn."""
    if moves.step[i] == 0 or rng.random() >= _MOVE_PROBABILITY:
        return False
    fill_fitted_values(table, update, i)
    lower, upper = (
        observations.lower[observations.position[i]],
        observations.upper[observations.position[i]],
    )
    variance, pivot, effect = update.noise_variance[i], moves.pivot[i], update.covariate_effect
    power, effect_term = len(effect) - 2 * moves.noise_shape, 0.0
    for group in range(len(update.intercept)):
        power += moves.is_observed[group, i]
    for covariate in range(len(effect)):
        effect_term += 0.5 * effect[covariate, i] ** 2 / moves.effect_variance
    weight, mean = moves.mean_weight[table.view_index[i]], 0.0
    for row in range(len(update.mean) if weight > 0 else 0):
        mean += update.mean[row] / len(update.mean)
    power -= weight > 0
    c, proposal, current = 1.0, 1.0, 0.0
    for index in range(_STEP_COUNT + 1):
        density = _compute_log_likelihood(
            update, lower, upper, math.sqrt(variance), pivot, proposal
        )
        density += power * math.log(proposal) - effect_term * proposal * proposal
        density -= moves.noise_rate / (variance * proposal * proposal)
        density -= 0.5 * weight * (mean - pivot + pivot / proposal) ** 2 / variance
        if index == 0 or accept_proposal(rng, density - current):
            c, current = proposal, density
        # Steps near 0 would be accepted but useless, so the proposal has two modes.
        sign = 1.0 if rng.random() < 0.5 else -1.0
        proposal = c * math.exp(moves.step[i] * (sign + 0.3 * rng.standard_normal()))
    update.noise_variance[i] *= c * c
    for j in range(len(update.scores)):
        update.loadings[i, j] *= c
    for group in range(len(update.intercept)):
        if moves.is_observed[group, i]:
            update.intercept[group, i] = pivot + c * (update.intercept[group, i] - pivot)
    for covariate in range(len(effect)):
        effect[covariate, i] *= c
    return c != 1
