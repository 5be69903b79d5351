"""Shear moves z_j += c z_k, with column k of the loadings and its indicators integrated out.

Shears generate the linear transformations of the factors. Conditional on the indicators, the zero
loadings would prevent them.
"""

from __future__ import annotations

import numpy as np

from slimbayes.factors.state import WISHART_SCALE, FactorState, Products
from slimbayes.likelihoods.gaussian_mixture import accept_proposal
from slimbayes.numerics.arrays import Floats
from slimbayes.numerics.jit import jit_internal
from slimbayes.numerics.proposals import draw_symmetric_step

# The fields of `column`, for each variable. With b the least-squares ESTIMATE of its loading, its
# marginal likelihood is exp(-SLAB_RATE b^2) MIXTURE, where MIXTURE = SLAB + SPIKE exp(-SPIKE_RATE
# b^2). PROPOSED is MIXTURE after the last proposed shear.
ESTIMATE, SLAB_RATE, SPIKE_RATE, SLAB, SPIKE, MIXTURE, PROPOSED, COLUMN_FIELDS = range(8)


@jit_internal
def _compute_mixture_term(column: Floats, i: int, estimate: float) -> float:
    exponent = column[i, SPIKE_RATE] * estimate * estimate
    if exponent > 50:
        return column[i, SLAB]
    return column[i, SLAB] + column[i, SPIKE] * np.exp(-exponent)


@jit_internal
def fill_column(state: FactorState, products: Products, k: int, column: Floats) -> None:
    """Set the loadings on factor k to 0, and store their marginal likelihood terms in `column`."""
    loadings, zz = state.loadings, products.zz
    for i in range(len(loadings)):
        loadings[i, k], total = 0.0, products.xz[i, k]
        for j in range(len(zz)):
            total -= zz[k, j] * loadings[i, j]
        odds, rate = state.odds[i, k], 0.5 * zz[k, k] / state.noise_variance[i]
        shrinkage = 1.0 if odds == 0 else 1 / (1 + state.slab[i, k] * zz[k, k])
        column[i, ESTIMATE] = total / zz[k, k]
        column[i, SLAB_RATE], column[i, SPIKE_RATE] = rate * shrinkage, rate * (1 - shrinkage)
        column[i, SLAB], column[i, SPIKE] = np.sqrt(shrinkage), 0.0 if odds == 0 else 1 / odds
        column[i, MIXTURE] = _compute_mixture_term(column, i, column[i, ESTIMATE])


@jit_internal
def compute_shear_log_ratio(state: FactorState, j: int, c: float, column: Floats) -> float:
    """Return the change in log marginal likelihood if the estimates decrease by c a_j."""
    log_ratio, ratio = 0.0, 1.0
    for i in range(len(column)):
        if state.loadings[i, j] != 0:
            old = column[i, ESTIMATE]
            new = old - c * state.loadings[i, j]
            column[i, PROPOSED] = _compute_mixture_term(column, i, new)
            log_ratio -= column[i, SLAB_RATE] * (new * new - old * old)
            ratio *= column[i, PROPOSED] / column[i, MIXTURE]
            if not 1e-100 < ratio < 1e100:
                log_ratio, ratio = log_ratio + np.log(ratio), 1.0
    return log_ratio + np.log(ratio)


@jit_internal
def apply_shear(state: FactorState, j: int, c: float, column: Floats) -> None:
    """Apply to `column` the shear that `compute_shear_log_ratio` evaluated last."""
    for i in range(len(column)):
        if state.loadings[i, j] != 0:
            column[i, ESTIMATE] -= c * state.loadings[i, j]
            column[i, MIXTURE] = column[i, PROPOSED]


@jit_internal
def _shear_symmetric_matrix(matrix: Floats, j: int, k: int, c: float) -> None:
    """Add c times row k to row j, and then c times column k to column j."""
    for other in range(len(matrix)):
        matrix[j, other] += c * matrix[k, other]
    for other in range(len(matrix)):
        matrix[other, j] += c * matrix[other, k]


@jit_internal
def _try_shear(
    rng: np.random.Generator,
    state: FactorState,
    products: Products,
    j: int,
    k: int,
    column: Floats,
) -> None:
    """Make a Metropolis step z_j += c z_k. The log prior changes by slope c - curvature c^2 / 2.

    The precision matrix of correlated factors is transformed too, so only its own prior changes.
    """
    scores, weight, mean = state.scores, state.label_precision, state.label_mean
    curvature, slope, spike_curvature = 0.0, 0.0, 0.0
    if len(state.score_precision):
        curvature = WISHART_SCALE * state.score_precision[j, j]
        slope = WISHART_SCALE * state.score_precision[j, k]
    else:
        for row in range(scores.shape[1]):
            curvature += weight[j, row] * scores[k, row] * scores[k, row]
            slope += weight[j, row] * scores[k, row] * (mean[j, row] - scores[j, row])
    for i in range(len(column)):
        rate = column[i, SLAB_RATE] + column[i, SPIKE_RATE]
        spike_curvature += 2 * rate * state.loadings[i, j] * state.loadings[i, j]
    min_scale, max_scale = 1 / np.sqrt(curvature + 0.3 * spike_curvature), 1 / np.sqrt(curvature)
    c = 2.5 * draw_symmetric_step(rng, min_scale, min(max_scale, 20 * min_scale))
    log_ratio = c * slope - 0.5 * c * c * curvature + compute_shear_log_ratio(state, j, c, column)
    if not accept_proposal(rng, log_ratio):
        return
    apply_shear(state, j, c, column)
    for i in range(len(column)):
        products.xz[i, j] += c * products.xz[i, k]
    for row in range(scores.shape[1]):
        scores[j, row] += c * scores[k, row]
    _shear_symmetric_matrix(products.zz, j, k, c)
    _shear_symmetric_matrix(state.score_precision, k, j, -c)


@jit_internal
def draw_column(
    rng: np.random.Generator, state: FactorState, products: Products, k: int, column: Floats
) -> None:
    """Draw the loadings on factor k, which `fill_column` set to 0."""
    for i in range(len(column)):
        if state.odds[i, k] > 0 and rng.random() * column[i, MIXTURE] <= column[i, SLAB]:
            fraction = 1 - column[i, SLAB] ** 2
            sd = np.sqrt(fraction * state.noise_variance[i] / products.zz[k, k])
            state.loadings[i, k] = fraction * column[i, ESTIMATE] + sd * rng.standard_normal()


@jit_internal
def apply_shear_moves(
    rng: np.random.Generator, state: FactorState, products: Products, k: int
) -> None:
    """Shear every other factor along factor k, and redraw the loadings on k."""
    column = np.empty((len(state.loadings), COLUMN_FIELDS))
    fill_column(state, products, k, column)
    for j in range(len(state.scores)):
        if j != k:
            _try_shear(rng, state, products, j, k, column)
    draw_column(rng, state, products, k, column)
