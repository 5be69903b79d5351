"""Shift, scale and shear moves for a Gaussian process factor.

Conditional on the scores, a smooth prior allows only very small steps. Each move therefore changes
intercepts or loadings with the factor's scores integrated out, and the scores are drawn last.
The likelihood of a score z is ``exp(b z - p z**2 / 2)``.
"""

import math

import numpy as np

from slimbayes.factors.loading_updates import draw_rate_term
from slimbayes.factors.shear_moves import (
    COLUMN_FIELDS,
    ESTIMATE,
    apply_shear,
    compute_shear_log_ratio,
    draw_column,
    fill_column,
)
from slimbayes.factors.state import RATE_SHAPE, FactorData, FactorState, Products
from slimbayes.gp.updates import (
    GPFactor,
    Process,
    compute_series_evidence,
    sum_values,
)
from slimbayes.likelihoods.gaussian_mixture import accept_proposal
from slimbayes.numerics.arrays import Floats
from slimbayes.numerics.jit import jit_internal
from slimbayes.numerics.proposals import draw_symmetric_step

_SHEAR_STEPS = 4


@jit_internal
def shift_likelihood(
    p: Floats, b: Floats, direction: Floats, amount: float
) -> tuple[Floats, float]:
    """Return b and the log likelihood at z = 0 after adding ``amount * direction`` to the data."""
    new, offset = np.empty(len(b)), 0.0
    for row in range(len(b)):
        change = amount * direction[row]
        new[row] = b[row] + p[row] * change
        offset -= change * (b[row] + 0.5 * p[row] * change)
    return new, offset


@jit_internal
def fit_shift_quadratic(
    process: Process,
    features: Floats,
    factor_state: GPFactor,
    p: Floats,
    b: Floats,
    direction: Floats,
    current: float,
) -> tuple[float, float]:
    """Return the slope and curvature of the log evidence, a quadratic in the amount of a shift."""
    slope, curvature = 0.0, 2.0 * current
    for side in range(-1, 2, 2):
        new_b, value = shift_likelihood(p, b, direction, float(side))
        value += sum_values(compute_series_evidence(process, features, factor_state, p, new_b))
        slope += 0.5 * side * value
        curvature -= value
    return slope, curvature


@jit_internal
def draw_intercept_shift(
    rng: np.random.Generator, state: FactorState, j: int, slope: float, curvature: float
) -> float:
    """Draw a multiple of the loadings of factor j, subtract it from the intercepts, return it."""
    amount = (slope + math.sqrt(curvature) * rng.standard_normal()) / curvature
    for group in range(len(state.intercept)):
        for i in range(len(state.loadings)):
            state.intercept[group, i] -= amount * state.loadings[i, j]
    return amount


@jit_internal
def _project_on_loadings(state: FactorState, j: int, vector: Floats) -> float:
    """Return the precision-weighted inner product of `vector` and the loadings of factor j."""
    result = 0.0
    for i in range(len(vector)):
        result += state.loadings[i, j] * vector[i] / state.noise_variance[i]
    return result


@jit_internal
def draw_sheared_loadings(
    rng: np.random.Generator,
    state: FactorState,
    products: Products,
    means: Floats,
    j: int,
    k: int,
    slope: float,
    curvature: float,
) -> float:
    """Redraw column k of the loadings, and return the multiple of column j that it lost.

    With z_j integrated out, the likelihood of column k is the conditional one convolved with a
    Gaussian shear c along column j. So c is drawn given the loadings, and then updated by
    Metropolis steps with the loadings integrated out.
    """
    loadings, column = state.loadings, np.empty((len(state.loadings), COLUMN_FIELDS))
    size, before = (
        _project_on_loadings(state, j, loadings[:, j]),
        _project_on_loadings(state, j, loadings[:, k]),
    )
    conditional_precision = products.zz[k, k] * size
    shear_variance = max(
        1.0 / curvature - 1.0 / conditional_precision, 1e-9 / conditional_precision
    )
    for group in range(len(means)):  # Hold the intercepts fixed at the mean of z_k.
        for i in range(len(loadings)):
            state.intercept[group, i] += means[group] * loadings[i, k]
    fill_column(state, products, k, column)
    variance_fraction = shear_variance * curvature
    c = (
        -variance_fraction * slope / curvature
        + math.sqrt(variance_fraction / conditional_precision) * rng.standard_normal()
    )
    step = (
        (_project_on_loadings(state, j, column[:, ESTIMATE]) - before) / size
        + slope / curvature
        + c
    )
    compute_shear_log_ratio(state, j, step, column)
    apply_shear(state, j, step, column)
    for _ in range(_SHEAR_STEPS):
        step = 2.0 * draw_symmetric_step(
            rng, math.sqrt(variance_fraction / conditional_precision), math.sqrt(shear_variance)
        )
        prior = -0.5 * step * (2.0 * c + step) / shear_variance
        if accept_proposal(rng, prior + compute_shear_log_ratio(state, j, step, column)):
            apply_shear(state, j, step, column)
            c += step
    draw_column(rng, state, products, k, column)
    for group in range(len(means)):
        for i in range(len(loadings)):
            state.intercept[group, i] -= means[group] * loadings[i, k]
    return (before - _project_on_loadings(state, j, loadings[:, k])) / size


@jit_internal
def center_factor(
    table: FactorData, scores: Floats, k: int, products: Products, means: Floats
) -> Floats:
    """Return the scores of factor k centred within groups; fill `means` and its cross products."""
    for group in range(len(means)):
        means[group] = 0.0
    for row in range(len(table.group)):
        means[table.group[row]] += (
            table.row_weight[row] * scores[k, row] / table.group_weight[table.group[row]]
        )
    centered, with_data = np.empty(len(table.group)), np.zeros(len(table.squares))
    for row in range(len(centered)):
        centered[row] = scores[k, row] - means[table.group[row]]
        value = table.row_weight[row] * centered[row]
        for i in range(len(with_data)):
            with_data[i] += value * table.values[row, i]
    for i in range(len(with_data)):
        products.xz[i, k] = with_data[i]
    for other in range(len(scores)):
        product = 0.0
        for row in range(len(centered)):
            product += table.row_weight[row] * centered[row] * scores[other, row]
        products.zz[k, other] = product
    return centered


@jit_internal
def choose_shear_factor(rng: np.random.Generator, state: FactorState, j: int) -> int:
    """Draw k != j in proportion to its prior overlap with j's variables; j if there is none."""
    overlap = np.zeros(len(state.scores))
    for i in range(len(state.loadings)):
        if state.loadings[i, j] != 0.0:
            for k in range(len(overlap)):
                overlap[k] += 1.0 - 1.0 / (1.0 + state.odds[i, k])
    overlap[j] = 0.0
    level = rng.random() * sum_values(overlap)
    for k in range(len(overlap)):
        level -= overlap[k]
        if level < 0.0:
            return k
    return j


@jit_internal
def rescale_gp_factor(
    rng: np.random.Generator,
    process: Process,
    features: Floats,
    factor_state: GPFactor,
    state: FactorState,
    j: int,
    p: Floats,
    b: Floats,
    current: float,
) -> tuple[Floats, Floats]:
    """Make a Metropolis step that scales the loadings of factor j with their slab variances."""
    multiplier = math.exp(draw_symmetric_step(rng, 1.0 / math.sqrt(len(p)), 1.0))
    new_p, new_b = np.empty(len(p)), np.empty(len(p))
    for row in range(len(p)):
        new_p[row], new_b[row] = multiplier * multiplier * p[row], multiplier * b[row]
    rate_term = draw_rate_term(rng, state, j)
    prior = (
        2.0 * RATE_SHAPE * len(state.slab_rate) * math.log(multiplier)
        - (multiplier * multiplier - 1.0) * rate_term
    )
    new = sum_values(compute_series_evidence(process, features, factor_state, new_p, new_b))
    if not accept_proposal(rng, prior + new - current):
        return p, b
    for i in range(len(state.loadings)):
        state.loadings[i, j] *= multiplier
        state.slab[i, j] *= multiplier * multiplier
    for view in range(len(state.slab_rate)):
        state.slab_rate[view, j] *= multiplier * multiplier
    return new_p, new_b
