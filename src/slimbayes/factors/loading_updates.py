"""Gibbs updates of the loadings, noise variances, sparsity and intercepts, given the scores."""

from __future__ import annotations

import numpy as np

from slimbayes.factors.random_numbers import draw_key
from slimbayes.factors.state import RATE_SHAPE, FactorData, FactorPrior, FactorState, Products
from slimbayes.likelihoods.gaussian_mixture import approximate_exp, f32, hash_to_uniform
from slimbayes.numerics.arrays import Floats, Ints
from slimbayes.numerics.jit import jit_force_inline, jit_internal
from slimbayes.numerics.linalg import compute_dot, factorize_cholesky, solve_lower, solve_upper


@jit_internal
def _compute_group_means(table: FactorData, scores: Floats) -> Floats:
    """Return the weighted mean scores, with shape (factors, groups)."""
    means, weight = np.zeros((len(scores), len(table.group_weight))), table.row_weight
    for j in range(len(scores)):
        if len(table.group_weight) == 1:  # This loop vectorises.
            total = 0.0
            for row in range(scores.shape[1]):
                total += weight[row] * scores[j, row]
            means[j, 0] = total
        else:
            for row in range(scores.shape[1]):
                means[j, table.group[row]] += weight[row] * scores[j, row]
        for group in range(len(table.group_weight)):
            means[j, group] /= table.group_weight[group]
    return means


@jit_internal
def _add_missing_cells(
    rng: np.random.Generator,
    table: FactorData,
    state: FactorState,
    means: Floats,
    products: Products,
) -> None:
    """Draw every missing cell from its full conditional, and add it to `products`."""
    loadings, xz, group_mean = state.loadings, products.xz, products.group_mean
    scores, weighted = np.empty(len(means)), np.empty(len(means))
    for row in range(len(table.group)):
        group, weight = table.group[row], table.row_weight[row]
        for j in range(len(scores)):
            scores[j] = state.scores[j, row]
            weighted[j] = weight * (scores[j] - means[j, group])
        for cell in range(table.missing_start[row], table.missing_start[row + 1]):
            i = table.missing_index[cell]
            value = state.intercept[group, i]
            for j in range(len(scores)):
                value += loadings[i, j] * scores[j]
            value += np.sqrt(state.noise_variance[i] / weight) * rng.standard_normal()
            for j in range(len(scores)):
                xz[i, j] += value * weighted[j]
            products.xx[i] += weight * value * value
            group_mean[group, i] += weight * value / table.group_weight[group]


@jit_internal
def sum_products(rng: np.random.Generator, table: FactorData, state: FactorState) -> Products:
    """Return the sufficient statistics of the regressions, after imputing the missing cells."""
    scores = state.scores
    n_variables, n_factors = state.loadings.shape
    means, weighted = _compute_group_means(table, scores), np.empty(scores.shape, np.float32)
    centered = np.empty(scores.shape[1])
    zz, xz = np.empty((n_factors, n_factors)), np.empty((n_variables, n_factors))
    for j in range(n_factors):
        for row in range(len(centered)):
            centered[row] = scores[j, row] - means[j, np.uint32(table.group[row])]
            weighted[j, row] = table.row_weight[row] * centered[row]
        for other in range(j + 1):
            total = 0.0
            for row in range(len(centered)):
                total += centered[row] * weighted[other, row]
            zz[j, other] = zz[other, j] = total
    product = np.dot(table.values.T, weighted.T)  # BLAS is fastest with few output columns.
    for i in range(n_variables):
        for j in range(n_factors):
            xz[i, j] = product[i, j]
    products = Products(zz, xz, table.squares.copy(), table.group_mean.copy())
    if len(table.missing_index):
        _add_missing_cells(rng, table, state, means, products)
    for group in range(len(table.group_weight)):
        for i in range(n_variables):
            products.xx[i] -= table.group_weight[group] * products.group_mean[group, i] ** 2
    return products


@jit_force_inline
def _compute_inclusion_probability(
    variance_ratio: np.float32, deviance: np.float32, odds: float
) -> np.float32:
    """`variance_ratio` is 1 + tau z'z, and `deviance` is tau (z'residual)^2 / psi."""
    exponent = f32(-0.5) * deviance / variance_ratio
    return f32(1) / (f32(1) + np.sqrt(variance_ratio) * approximate_exp(exponent) / f32(odds))


@jit_internal
def update_indicators(rng: np.random.Generator, state: FactorState, products: Products) -> None:
    """Draw whether each loading is 0, given the other loadings, and store that probability.

    A loading that stays in the model keeps its value. So most variables do not change, and their
    probabilities come from one vectorised pass.
    """
    loadings, zz, slab = state.loadings, products.zz, state.slab
    (n_variables, n_factors), probability = loadings.shape, state.inclusion_probability
    linear = np.empty((n_variables, n_factors))  # z_j'(the residual without factor j)
    ratios = np.empty(n_variables * n_factors, np.float32)
    for i in range(n_variables):
        for j in range(n_factors):
            linear[i, j] = products.xz[i, j] + loadings[i, j] * zz[j, j]
        for j in range(n_factors):
            loading = loadings[i, j]
            for other in range(n_factors if loading != 0 else 0):
                linear[i, other] -= loading * zz[j, other]
        precision = 1 / state.noise_variance[i]
        for j in range(n_factors):
            ratios[i * n_factors + j] = 1 + slab[i, j] * zz[j, j]
            probability[i, j] = precision * linear[i, j] * linear[i, j] * slab[i, j]
    flat, odds, key = probability.ravel(), state.odds.ravel(), draw_key(rng)
    for index in range(len(flat)):
        flat[index] = _compute_inclusion_probability(ratios[index], flat[index], odds[index])
    for i in range(n_variables):
        has_changed, noise_variance = False, state.noise_variance[i]
        for j in range(n_factors):
            index, old, new = i * n_factors + j, loadings[i, j], 0.0
            if has_changed:
                deviance = f32(linear[i, j] * linear[i, j] * slab[i, j] / noise_variance)
                flat[index] = _compute_inclusion_probability(ratios[index], deviance, odds[index])
            if (hash_to_uniform(key, index) < flat[index]) == (old != 0):
                continue
            if old == 0:
                variance = slab[i, j] / ratios[index]
                sd = np.sqrt(variance * noise_variance)
                new = variance * linear[i, j] + sd * rng.standard_normal()
            loadings[i, j], has_changed = new, True
            for other in range(n_factors):
                linear[i, other] -= (new - old) * zz[j, other]


@jit_internal
def update_loadings(
    rng: np.random.Generator,
    table: FactorData,
    prior: FactorPrior,
    state: FactorState,
    products: Products,
) -> None:
    """Draw psi with the intercepts and non-zero loadings integrated out, then those loadings."""
    loadings, (n_variables, n_factors) = state.loadings, state.loadings.shape
    shape = prior.noise_shape + 0.5 * (len(table.group) - len(table.group_weight))
    active: Ints = np.empty(n_factors, np.int64)
    cholesky, block = np.empty((n_factors, n_factors)), np.empty(n_factors)
    for i in range(n_variables):
        size = 0
        for j in range(n_factors):
            active[size] = j
            size += loadings[i, j] != 0
        for a in range(size):
            for b in range(a + 1):
                cholesky[a, b] = products.zz[active[a], active[b]]
            cholesky[a, a] += 1 / state.slab[i, active[a]]
            block[a] = products.xz[i, active[a]]
        factorize_cholesky(cholesky, size)
        solve_lower(cholesky, block, size)
        squares = max(products.xx[i] - compute_dot(block, block, size), 0.0)
        rate = prior.noise_rate + table.extra_noise_rate[i] + 0.5 * squares
        state.noise_variance[i] = rate / rng.standard_gamma(shape + table.extra_noise_shape[i])
        sd = np.sqrt(state.noise_variance[i])
        for a in range(size):
            block[a] += sd * rng.standard_normal()
        solve_upper(cholesky, block, size)
        for a in range(size):
            loadings[i, active[a]] = block[a]


@jit_internal
def draw_rate_prior(rng: np.random.Generator, slab_rate: float) -> float:
    """Draw b, the rate of the Gamma prior on `slab_rate`, from its full conditional."""
    return rng.standard_gamma(RATE_SHAPE + 1) / (1 + slab_rate)


@jit_internal
def update_sparsity(
    rng: np.random.Generator, table: FactorData, prior: FactorPrior, state: FactorState
) -> None:
    """Draw nu for each view and factor, and set the prior odds.

    A loading is not 0 if two indicators are both 1, with probabilities nu and alpha. Drawing the
    first of them for each zero loading makes the Beta prior conjugate.
    """
    n_variables, n_factors = state.loadings.shape
    alpha, n_views = prior.max_inclusion, len(state.sparsity)
    zero_counts, sizes = np.zeros((n_views, n_factors)), np.zeros(n_views)
    odds, first = np.empty((n_views, n_factors)), prior.n_fixed_odds
    for i in range(n_variables * (first < n_factors)):
        view = table.view_index[i]
        sizes[view] += 1
        for j in range(n_factors):
            zero_counts[view, j] += state.loadings[i, j] == 0
    for view in range(n_views):
        for j in range(first, n_factors):
            nu, key, off_count = state.sparsity[view, j], draw_key(rng), 0
            off_probability = f32((1 - nu) / (1 - nu * alpha))
            for index in range(int(zero_counts[view, j])):
                off_count += int(hash_to_uniform(key, index) < off_probability)
            on = rng.standard_gamma(prior.sparsity_alpha + sizes[view] - off_count)
            off = rng.standard_gamma(prior.sparsity_beta + off_count)
            state.sparsity[view, j] = nu = on / (on + off)
            odds[view, j] = alpha * nu / (1 - alpha * nu)
    for i in range(n_variables):
        for j in range(first, n_factors):
            state.odds[i, j] = odds[table.view_index[i], j]


@jit_internal
def update_slab_variances(
    rng: np.random.Generator, table: FactorData, prior: FactorPrior, state: FactorState
) -> None:
    """Draw the slab rate of each view and factor, and then the slab variances."""
    (n_variables, n_factors), n_views = state.loadings.shape, len(state.slab_rate)
    shape, rate = np.empty(n_views), np.empty(n_views)
    for j in range(n_factors):
        # The slab variances of zero loadings are integrated out, or the rate would mix slowly.
        for view in range(n_views):
            shape[view], rate[view] = RATE_SHAPE, draw_rate_prior(rng, state.slab_rate[view, j])
        for i in range(n_variables):
            if state.loadings[i, j] != 0:
                shape[table.view_index[i]] += prior.slab_shape
                rate[table.view_index[i]] += 1 / state.slab[i, j]
        for view in range(n_views):
            state.slab_rate[view, j] = rng.standard_gamma(shape[view]) / rate[view]
        for i in range(n_variables):
            square = state.loadings[i, j] ** 2 / state.noise_variance[i]
            scale = state.slab_rate[table.view_index[i], j] + 0.5 * square
            state.slab[i, j] = scale / rng.standard_gamma(prior.slab_shape + 0.5 * (square != 0))


@jit_internal
def draw_rate_term(rng: np.random.Generator, state: FactorState, j: int) -> float:
    """Return the sum over views of b times the slab rate of factor j, for a new draw of each b."""
    total = 0.0
    for view in range(len(state.slab_rate)):
        total += draw_rate_prior(rng, state.slab_rate[view, j]) * state.slab_rate[view, j]
    return total


@jit_internal
def draw_intercepts(
    rng: np.random.Generator, table: FactorData, state: FactorState, products: Products
) -> None:
    means = _compute_group_means(table, state.scores)
    for group in range(len(state.intercept)):
        for i in range(len(state.loadings)):
            value = products.group_mean[group, i]
            for j in range(len(means)):
                value -= state.loadings[i, j] * means[j, group]
            sd = np.sqrt(state.noise_variance[i] / table.group_weight[group])
            state.intercept[group, i] = value + sd * rng.standard_normal()
