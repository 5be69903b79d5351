"""The Gaussian likelihood of a network with dense confounders, which are integrated out.

With r = (I - B)x, the residuals are N(0, AA' + diag(variance)). Given the residuals of all other
equations, the latents are Gaussian with a mean m that is linear in x, and a covariance V: their
*cavity distribution*. The likelihood of one family is then that of a regression on its parents and
m, with the residual variance ``variance + a'Va``. It needs only the Gram matrix.
"""

from __future__ import annotations

import math
from typing import NamedTuple

import numpy as np

from slimbayes.numerics.arrays import Floats, Ints, Mask
from slimbayes.numerics.jit import jit_internal
from slimbayes.numerics.linalg import compute_dot, factorize_cholesky, solve_lower, solve_upper
from slimbayes.numerics.references import pass_by_reference

# The proposal's ridge on a loading, in rows. It bounds a loading about which m says nothing.
_LOADING_RIDGE = 3.0


@pass_by_reference
class DenseData(NamedTuple):
    """A regime is the rows with the same intervened variables. The last column is the intercept."""

    gram: Floats  # (regimes, columns, columns): sums of products, divided by the temperature
    is_included: Mask  # (regimes, variables)
    latent_group: Ints  # (latents,): the latents of a group have the same children
    size_penalty: Floats  # (variables + 1,): the negative log prior of a set of that many children
    is_required: Mask  # (variables, latents): the links that no move removes


@pass_by_reference
class DenseParameters(NamedTuple):
    """The equations of all variables. An absent edge or loading is exactly 0."""

    coef: Floats  # (variables, columns)
    loading: Floats  # (variables, latents)
    variance: Floats  # (variables,)
    is_child: Mask  # (variables, latents)


class Cavity(NamedTuple):
    """Sums over families, by regime: V is inverse(precision), and m is V @ weights @ x."""

    precision: Floats  # (regimes, latents, latents), without the prior's identity matrix
    weights: Floats  # (regimes, latents, columns)
    cross: Floats  # weights @ gram


@jit_internal
def accumulate_family(
    data: DenseData, parameters: DenseParameters, cavity: Cavity, child: int, sign: float
) -> None:
    """Add the family of `child` to `cavity` if `sign` is 1, and remove it if `sign` is -1."""
    loading, coef = parameters.loading[child], parameters.coef[child]
    for regime in range(len(data.gram)):
        for h in range(len(loading) if data.is_included[regime, child] else 0):
            scale, cross = sign * loading[h] / parameters.variance[child], cavity.cross[regime, h]
            for g in range(len(loading)):
                cavity.precision[regime, h, g] += scale * loading[g]
            for column in range(len(coef) if scale != 0 else 0):
                weight = scale if column == child else -scale * coef[column]
                if weight != 0:
                    cavity.weights[regime, h, column] += weight
                    products = data.gram[regime, column]
                    for other in range(len(cross)):
                        cross[other] += weight * products[other]


@jit_internal
def _fill_moments(
    gram: Floats, cavity: Cavity, regime: int, terms: Ints, moments: Floats, covariance: Floats
) -> None:
    """Fill `moments` with the sums of products of `terms`, and `covariance` with V.

    A term is a column, or ``-1 - h`` for the cavity mean of latent h.
    """
    count, cross = len(covariance), cavity.cross[regime]
    factor, products = np.empty((count, count)), np.empty((count, count))
    for h in range(count):
        for g in range(count):
            factor[h, g], covariance[h, g] = cavity.precision[regime, h, g] + (h == g), h == g
            products[h, g] = compute_dot(cross[h], cavity.weights[regime, g], len(gram))
    factorize_cholesky(factor, count)
    for h in range(count):
        solve_lower(factor, covariance[h], count)
        solve_upper(factor, covariance[h], count)
    for a in range(len(terms)):
        for b in range(a + 1):
            low, high, total = min(terms[a], terms[b]), max(terms[a], terms[b]), 0.0
            if low >= 0:
                total = gram[low, high]
            for h in range(count if low < 0 else 0):
                if high >= 0:
                    total += covariance[-1 - low, h] * cross[h, high]
                else:
                    inner = compute_dot(products[h], covariance[-1 - high], count)
                    total += covariance[-1 - low, h] * inner
            moments[a, b] = moments[b, a] = total


@jit_internal
def _compute_quadratic_form(matrix: Floats, vector: Floats) -> float:
    total = 0.0
    for a in range(len(vector)):
        total += vector[a] * compute_dot(matrix[a], vector, len(vector))
    return total


@jit_internal
def compute_family_log_weight(
    rng: np.random.Generator, data: DenseData, parameters: DenseParameters, cavity: Cavity,
    child: int, parents: Ints, redraw: bool | np.bool_,
) -> float:  # fmt: skip
    """Return log(prior * likelihood / proposal) of a family that is not in `cavity`.

    With `redraw`, its parameters are first drawn from the proposal: the conjugate posterior of the
    regression on the cavity mean, pooled over regimes. With t^2 = variance + |a|^2, the prior is
    uniform in log(t) and in a / t on the unit ball. The weights have the density at 0 of a
    unit-information prior with scale t, without the BIC term that the edge penalty holds.
    """
    coef, loading = parameters.coef[child], parameters.loading[child]
    regime_count, latent_count, first_latent = len(data.gram), len(loading), len(parents) + 1
    terms, size = np.empty(first_latent + latent_count + 1, np.int64), first_latent
    terms[0] = len(coef) - 1
    for a in range(len(parents)):
        terms[a + 1] = parents[a]
    for h in range(latent_count):
        if parameters.is_child[child, h]:
            terms[size], size = -1 - h, size + 1
    terms[size], active_count = child, size - first_latent

    # The last entry of each is the sum over the regimes.
    moments = np.zeros((regime_count + 1, size + 1, size + 1))
    covariance = np.zeros((regime_count + 1, latent_count, latent_count))
    factor, pooled_covariance = moments[regime_count], covariance[regime_count]
    for regime in range(regime_count):
        if data.is_included[regime, child]:
            own, own_covariance = moments[regime], covariance[regime]
            _fill_moments(data.gram[regime], cavity, regime, terms[: size + 1], own, own_covariance)
            for a in range(size + 1):
                for b in range(a + 1):
                    factor[a, b] += own[a, b]
            for h in range(latent_count):
                for g in range(latent_count):
                    pooled_covariance[h, g] += own[0, 0] * own_covariance[h, g]
    row_count, projection = factor[0, 0], factor[size]
    for a in range(first_latent, size):
        factor[a, a] += _LOADING_RIDGE
    if not factorize_cholesky(factor, size):
        return -np.inf
    solve_lower(factor, projection, size)
    squares = max(projection[size] - compute_dot(projection, projection, size), 1e-12 * row_count)

    beta = np.empty(size + 1)
    if redraw:
        variance = 0.5 * squares / rng.standard_gamma(0.5 * row_count)
        for a in range(size):
            beta[a] = projection[a] + np.sqrt(variance) * rng.standard_normal()
        solve_upper(factor, beta, size)
        coef[:], loading[:] = 0.0, 0.0
        for a in range(size):
            if a < first_latent:
                coef[terms[a]] = beta[a]
            else:
                loading[-1 - terms[a]] = beta[a]
        shared = _compute_quadratic_form(pooled_covariance, loading) / row_count
        parameters.variance[child] = variance - shared
    noise_variance, beta[size] = parameters.variance[child], -1.0
    if not noise_variance > 0:
        return -np.inf
    for a in range(size):
        beta[a] = coef[terms[a]] if a < first_latent else loading[-1 - terms[a]]

    total_variance = noise_variance + compute_dot(loading, loading, latent_count)
    total = -(1 + 0.5 * (size - 1)) * np.log(total_variance) + math.lgamma(0.5 * active_count + 1)
    total -= 0.5 * active_count * np.log(np.pi) + 0.5 * len(parents) * np.log(2 * np.pi)
    for regime in range(regime_count):
        if data.is_included[regime, child]:
            variance = noise_variance + _compute_quadratic_form(covariance[regime], loading)
            total -= 0.5 * moments[regime, 0, 0] * np.log(variance)
            total -= 0.5 * _compute_quadratic_form(moments[regime], beta) / variance

    variance = noise_variance + _compute_quadratic_form(pooled_covariance, loading) / row_count
    total += np.log(variance) + 0.5 * row_count * np.log(variance / squares)
    total += 0.5 * size * np.log(2 * np.pi * variance) + 0.5 * squares / variance
    for a in range(size):
        deviation = -projection[a]
        for b in range(a, size):
            deviation += factor[b, a] * beta[b]
        total += 0.5 * deviation * deviation / variance
        if a >= first_latent:  # the other pivots cancel against the weights' prior
            total -= np.log(factor[a, a])
    return total
