"""The approximate log marginal likelihood of a linear family (a child and its parents).

The score is the Gaussian log likelihood at the least-squares fit, plus the log Bayes factor of the
other noise mixtures, for which the weights are refitted. Edge penalties are in `prior`. The score
is a pure function of the family, so all chains can share one cache.
"""

from __future__ import annotations

import numpy as np

from slimbayes.dag.design_matrix import CONTINUOUS_KIND, DesignMatrix, append_intercept
from slimbayes.likelihoods.gaussian_mixture import GAUSSIAN, MixtureTable
from slimbayes.likelihoods.mixture_evidence import RegressionProblem, fit_mixture
from slimbayes.numerics.arrays import Floats, Ints
from slimbayes.numerics.jit import jit_internal
from slimbayes.numerics.linalg import compute_dot, factorize_cholesky, solve_lower, solve_upper

# Columns are float32, so a smaller residual variance would be rounding error.
MIN_VARIANCE = 1e-12


@jit_internal
def factorize_family(covariance: Floats, parents: Ints, child: int) -> Floats:
    """Return the Cholesky factor over [parents, child].

    Its last entry is the residual sd, or NaN if the parents are collinear.
    """
    size = len(parents)
    factor = np.empty((size + 1, size + 1))
    for a in range(size):
        for b in range(a + 1):
            factor[a, b] = covariance[parents[a], parents[b]]
        factor[size, a] = covariance[child, parents[a]]
    is_full_rank = factorize_cholesky(factor, size)
    solve_lower(factor, factor[size], size)
    residual_variance = covariance[child, child] - compute_dot(factor[size], factor[size], size)
    factor[size, size] = np.sqrt(max(residual_variance, MIN_VARIANCE)) if is_full_rank else np.nan
    return factor


@jit_internal
def compute_gaussian_score(
    covariance: Floats, row_count: float, parents: Ints, child: int
) -> float:
    """Return the maximised Gaussian log likelihood of a family, up to a constant."""
    sd = factorize_family(covariance, parents, child)[len(parents), len(parents)]
    return -row_count * np.log(sd) if sd > 0 else -np.inf


@jit_internal
def _fit_least_squares(
    design: DesignMatrix, pattern: int, parents: Ints, child: int, coef: Floats
) -> float:
    """Fill `coef` with the weights and then the intercept. Return the residual sd."""
    size, center = len(parents), design.center[pattern]
    factor = factorize_family(design.covariance[pattern], parents, child)
    for a in range(size):
        coef[a] = factor[size, a]
    solve_upper(factor, coef, size)
    coef[size] = center[child]
    for a in range(size):
        coef[size] -= coef[a] * center[parents[a]]
    return factor[size, size]


@jit_internal
def fit_family(
    design: DesignMatrix, mixtures: MixtureTable, child: int, parents: Ints, coef: Floats
) -> tuple[float, float, int]:
    """Return the score, noise sd and mixture index. `coef` gets the weights, then the intercept."""
    pattern = design.pattern[child]
    row_count = design.row_count[pattern]
    sd = _fit_least_squares(design, pattern, parents, child, coef)
    if not sd > 0:
        return -np.inf, 1.0, GAUSSIAN
    if len(mixtures.log_prior) == 1 or row_count == 0 or design.kind[child] != CONTINUOUS_KIND:
        return -row_count * np.log(sd), sd, GAUSSIAN
    columns, row_mask = design.columns, design.row_mask[pattern]
    indices = append_intercept(columns, parents)
    problem = RegressionProblem(columns, indices, columns[child], row_mask, row_count)
    gain, mixture_sd, mixture_index = fit_mixture(mixtures, problem, coef, sd)
    if mixture_index == GAUSSIAN:
        mixture_sd = _fit_least_squares(design, pattern, parents, child, coef)
    return gain - row_count * np.log(sd), mixture_sd, mixture_index
