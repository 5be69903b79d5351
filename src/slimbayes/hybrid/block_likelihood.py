"""A block of variables that share latents, and its Gaussian likelihood.

Member a has one equation, with latents z and noise e of variance 1:

    w_a'x = t_a'z + e_a

x holds the columns of the design matrix, including the intercept, and w_a is 1 / sd at the member
itself. `theta` lists the free entries of W and T. Given x, the posterior mean of the sources (e, z)
is linear in the residuals Wx, so the likelihood and its derivatives need only the Gram matrix.
"""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from slimbayes.likelihoods.gaussian_mixture import HALF_LOG_TAU
from slimbayes.numerics.arrays import Floats, Ints, Singles
from slimbayes.numerics.jit import jit_internal
from slimbayes.numerics.linalg import compute_dot, factorize_cholesky, solve_lower, solve_upper

u64 = np.uint64


class Block(NamedTuple):
    """Parameters are listed by member. A regime is the rows with the same intervened members."""

    members: Ints
    n_hidden: int
    equation: Ints  # (parameters,): the index of its member
    column: Ints  # (parameters,): a design column, or the column count plus a latent's index
    gram: Floats  # (regimes, columns, columns): sums of products
    is_included: Floats  # (regimes, members): 0 if the member is intervened on, else 1


@jit_internal
def multiply_transposed(left: Floats, right: Floats) -> Floats:
    out = np.empty((len(left), len(right)))
    for a in range(len(left)):
        for b in range(len(right)):
            out[a, b] = compute_dot(left[a], right[b], left.shape[1])
    return out


@jit_internal
def compute_source_posterior(
    block: Block, theta: Floats, regime: int
) -> tuple[Floats, Floats, float]:
    """Return the Gaussian posterior of the sources as `mean @ residuals + root @ white noise`.

    The third value is the log determinant of the rows of `root` that belong to z.
    """
    m, k, width = len(block.members), block.n_hidden, block.gram.shape[1]
    root, factor = np.zeros((m + k, k)), np.zeros((k, k))
    for p in range(len(theta)):
        if block.column[p] >= width:
            a = block.equation[p]
            root[a, block.column[p] - width] = -theta[p] * block.is_included[regime, a]
    for h in range(k):
        root[m + h, h] = 1
    for s in range(m + k):
        for h in range(k):
            for g in range(k):
                factor[h, g] += root[s, h] * root[s, g]
    factorize_cholesky(factor, k)
    for s in range(m + k):
        solve_lower(factor, root[s], k)
    mean = np.empty((m + k, m))
    for s in range(m + k):
        for a in range(m):
            mean[s, a] = (block.is_included[regime, a] if s == a else 0.0) - compute_dot(
                root[s], root[a], k
            )
    log_determinant = 0.0
    for h in range(k):
        log_determinant -= np.log(factor[h, h])
    return mean, root, log_determinant


@jit_internal
def _compute_source_moments(
    block: Block, theta: Floats, regime: int, mean: Floats
) -> tuple[Floats, Floats]:
    """Return the cross products of the source means with the regressors (-x, z) and each other."""
    m, k, gram = len(block.members), block.n_hidden, block.gram[regime]
    width = len(gram)
    with_columns, with_residuals = np.zeros((m, width)), np.zeros((m, m))
    for p in range(len(theta)):
        if block.column[p] < width:
            sums, products = with_columns[block.equation[p]], gram[block.column[p]]
            for t in range(width):
                sums[t] += theta[p] * products[t]
    for p in range(len(theta)):
        if block.column[p] < width:
            sums, column = with_residuals[block.equation[p]], u64(block.column[p])
            for a in range(m):
                sums[a] += theta[p] * with_columns[a, column]
    sources = multiply_transposed(multiply_transposed(mean, with_residuals), mean)
    regressors = np.zeros((m + k, width + k))
    for s in range(m + k):
        for a in range(m):
            sums, weight, products = regressors[s], mean[s, a], with_columns[a]
            for t in range(width):
                sums[t] -= weight * products[t]
        for h in range(k):
            regressors[s, width + h] = sources[s, m + h]
    return regressors, sources


@jit_internal
def _add_information(
    block: Block, regime: int, regressors: Floats, sources: Floats, a: int, t: int, out: Floats
) -> float:
    """Add the start of the information matrix's row for parameter (a, t) to `out`.

    Return its diagonal term.
    """
    m, width = len(block.members), block.gram.shape[1]
    inverse_row_count = 1 / block.gram[regime, -1, -1]
    products = block.gram[regime, t] if t < width else regressors[m + t - width]
    own_sources, own_regressors, link = sources[a], regressors[a], u64(t)
    for p in range(len(out)):
        # Unsigned indices need no test for a negative value.
        b, u = u64(block.equation[p]), u64(block.column[p])
        product = products[u] if u < u64(width) else regressors[u + u64(m) - u64(width), link]
        out[p] += inverse_row_count * (
            own_sources[b] * product + own_regressors[u] * regressors[b, link]
        )
    return inverse_row_count * (sources[a, a] * products[t] + regressors[a, t] ** 2)


@jit_internal
def accumulate_gaussian_likelihood(
    block: Block, theta: Floats, gradient: Floats, information: Floats
) -> float:
    """Return the Gaussian log likelihood; add to `gradient` and to the lower `information`."""
    m, width, total = len(block.members), block.gram.shape[1], 0.0
    for regime in range(len(block.gram)):
        row_count = block.gram[regime, -1, -1]
        mean, _, log_determinant = compute_source_posterior(block, theta, regime)
        regressors, sources = _compute_source_moments(block, theta, regime, mean)
        total += row_count * log_determinant
        for s in range(len(sources)):
            total -= 0.5 * sources[s, s]
        for p in range(len(theta)):
            a, t = block.equation[p], block.column[p]
            gradient[p] += regressors[a, t]
            if t >= width:
                gradient[p] -= row_count * mean[m + t - width, a]
            elif t == block.members[a]:
                gradient[p] += block.is_included[regime, a] * row_count / theta[p]
                total += (
                    block.is_included[regime, a] * row_count * (np.log(theta[p]) - HALF_LOG_TAU)
                )
            _add_information(block, regime, regressors, sources, a, t, information[p][: p + 1])
    return total


@jit_internal
def fill_toggle_gains(
    block: Block,
    theta: Floats,
    factor: Floats,
    inverse_temperature: float,
    penalties: Floats,
    out: Singles,
) -> None:
    """Fill `out`, (members, columns + latents), with the Gaussian gain from toggling each link.

    The gains are score and Wald tests at the optimum `theta`, where the information has the
    Cholesky `factor`. `penalties` has the same columns, and a row for every variable.
    """
    m, width, size = len(block.members), block.gram.shape[1], len(theta)
    link_count = out.shape[1]
    cross_information = np.zeros((m * link_count, size))
    slope = np.zeros(out.shape)
    own_information = np.zeros(out.shape)
    for regime in range(len(block.gram)):
        mean, _, _ = compute_source_posterior(block, theta, regime)
        regressors, sources = _compute_source_moments(block, theta, regime, mean)
        for a in range(m):
            for t in range(link_count):
                row = cross_information[a * link_count + t]
                own_information[a, t] += _add_information(
                    block, regime, regressors, sources, a, t, row
                )
                slope[a, t] += regressors[a, t]
                if t >= width:
                    slope[a, t] -= block.gram[regime, -1, -1] * mean[m + t - width, a]
    for a in range(m):
        for t in range(link_count):
            row = cross_information[a * link_count + t]
            solve_lower(factor, row, size)
            # Along a ridge of equivalent models the test is 0 / 0.
            variance = (
                max(
                    own_information[a, t] - compute_dot(row, row, size),
                    2e-3 * own_information[a, t],
                )
                + 1e-9
            )
            out[a, t] = (
                0.5 * inverse_temperature * slope[a, t] ** 2 / variance
                - penalties[block.members[a], t]
            )
    for p in range(size):
        row = np.zeros(size)
        row[p] = 1
        solve_lower(factor, row, size)
        a, t = block.equation[p], block.column[p]
        if penalties[block.members[a], t] < np.inf:
            out[a, t] = (
                penalties[block.members[a], t]
                - inverse_temperature * theta[p] ** 2 / compute_dot(row, row, size) / 2
            )


@jit_internal
def _fit_least_squares(
    block: Block, first: int, last: int, theta: Floats, prior_precision: Floats
) -> float:
    """Fit `theta[first:last]`, the w of one member with its own entry last, without latents.

    `prior_precision` gets the information of one row. Return half its log determinant.
    """
    a, size, row_count = block.equation[first], last - first, 1e-9
    factor = np.zeros((size, size))
    for regime in range(len(block.gram)):
        row_count += block.is_included[regime, a] * block.gram[regime, -1, -1]
        for p in range(size):
            sums = block.gram[regime, block.column[first + p]]
            for q in range(size):
                factor[p, q] += block.is_included[regime, a] * sums[block.column[first + q]]
    for p in range(size):
        factor[p, p] += 1e-9 * row_count + 1e-6
        for q in range(size):
            factor[p, q] /= row_count
            prior_precision[first + p, first + q] = factor[p, q]
    factorize_cholesky(factor, size)
    theta[last - 1] = 1
    solve_upper(factor, theta[first:last], size)
    prior_precision[last - 1, last - 1] += factor[-1, -1] ** 2
    half_log_determinant = 0.5 * np.log(2.0)
    for p in range(size):
        half_log_determinant += np.log(factor[p, p])
    return half_log_determinant


@jit_internal
def _initialize_loadings(block: Block, theta: Floats, correlation: Floats, t: int) -> None:
    """Initialise the loadings of link t by power iteration on its children's residuals.

    `correlation` is deflated, so that the next latent starts from another direction.
    """
    m = len(block.members)
    child, direction = np.zeros(m), np.zeros((1, m))
    for p in range(len(theta)):
        if block.column[p] == t:
            child[block.equation[p]] = 1
            direction[0, block.equation[p]] = 1 + 0.37 * block.equation[p]
    eigenvalue = 0.0
    for _ in range(12):
        direction, eigenvalue = multiply_transposed(direction, correlation), 1e-300
        for a in range(m):
            eigenvalue += child[a] * direction[0, a] ** 2
        eigenvalue = np.sqrt(eigenvalue)
        for a in range(m):
            direction[0, a] *= child[a] / eigenvalue
    for p in range(len(theta)):
        if block.column[p] == t:
            theta[p] = 0.9 * np.sqrt(compute_dot(child, child, m)) * direction[0, block.equation[p]]
    deflation = max(eigenvalue - 0.7, 0.0)
    for a in range(m):
        for b in range(m):
            correlation[a, b] -= deflation * direction[0, a] * direction[0, b]


@jit_internal
def initialize_block(block: Block, theta: Floats, prior_precision: Floats) -> float:
    """Fill `theta` with a deterministic start, and `prior_precision` with W's prior precision.

    That is a unit-information prior. Return half the log determinant of its precision.
    """
    m, width, half_log_determinant, first = len(block.members), block.gram.shape[1], 0.0, 0
    for p in range(len(theta)):
        if block.column[p] >= width:
            first = p + 1
        elif block.column[p] == block.members[block.equation[p]]:
            half_log_determinant += _fit_least_squares(block, first, p + 1, theta, prior_precision)
            first = p + 1
    if block.n_hidden == 0:
        return half_log_determinant
    correlation, variance = np.zeros((m, m)), np.zeros(m)
    row_count = 0.0
    for regime in range(len(block.gram)):
        row_count += block.gram[regime, -1, -1]
    for regime in range(len(block.gram)):
        sources = _compute_source_moments(
            block, theta, regime, compute_source_posterior(block, theta, regime)[0]
        )[1]
        for a in range(m):
            for b in range(m):
                correlation[a, b] += sources[a, b] / row_count
    for h in range(block.n_hidden):
        _initialize_loadings(block, theta, correlation, width + h)
    for p in range(len(theta)):
        if block.column[p] >= width:
            variance[block.equation[p]] += theta[p] ** 2
    for p in range(len(theta)):
        if block.column[p] < width:
            theta[p] *= np.sqrt(1 + variance[block.equation[p]])
    return half_log_determinant
