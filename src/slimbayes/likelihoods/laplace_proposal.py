"""A Laplace approximation of a regression with mixture noise, as a Metropolis-Hastings proposal.

Given the mixture, a vector z of length (slopes + 2) maps to the slopes, the location and the log
sd, so that z is close to standard normal under the posterior. The map uses the mode and the
expected information. The most probable mixtures have their own modes. The others share the slopes
and two quantiles of the noise with the best one.
"""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from slimbayes.likelihoods.gaussian_mixture import (
    BINS,
    MixtureTable,
    count_at_knots,
    interpolate_log_likelihood,
    sum_over_knots,
)
from slimbayes.likelihoods.mixture_evidence import RegressionProblem, fill_gradients
from slimbayes.likelihoods.mixture_regression import (
    RegressionPrior,
    compute_dot_product,
    fill_residual,
)
from slimbayes.numerics.arrays import Floats, Ints, Singles
from slimbayes.numerics.jit import jit_internal, jit_no_refcount
from slimbayes.numerics.linalg import compute_dot, solve_lower, solve_upper

MAX_MODES = 8
# A mixture gets its own mode if, at that of the best one, it is behind by fewer nats than this.
_MAX_MODE_DEFICIT = 30.0
_MAX_SCORING_STEPS = 8
# Fisher scoring stops at a step of this squared length, in posterior standard deviations.
_SCORING_TOLERANCE = 0.15
# The probabilities of the mixtures are flattened, so that none is proposed far too rarely.
_FLATTENING_POWER = 0.85


class LaplaceApproximation(NamedTuple):
    """The approximation for one regression, and a workspace.

    Attributes
    ----------
    factor
        The Cholesky factor of the regressors' covariance.
    center : (regressors,)
        Their means.
    modes : (MAX_MODES, regressors + 2)
        The slopes. Then the midpoint, at `center`, and the half-width of the two matched quantiles.
    mode_index, probability : (mixtures,)
        Each mixture's row of `modes`, and its approximate posterior probability.
    workspace : (3, rows)
        Row 0 holds the residual of the last evaluation.
    """

    problem: RegressionProblem
    factor: Floats
    center: Floats
    modes: Floats
    mode_index: Ints
    probability: Floats
    workspace: Singles


@jit_no_refcount
def fill_coefficients(
    mixtures: MixtureTable, approximation: LaplaceApproximation, mixture_index: int, z: Floats,
    coef: Floats,
) -> float:  # fmt: skip
    """Fill `coef` with the slopes and the intercept at `z`, and return the sd."""
    problem, factor, center, modes, mode_index, _, _ = approximation
    size, root_count, mode = len(center), np.sqrt(problem.rows), modes[mode_index[mixture_index]]
    mode_sd = mode[size + 1] / mixtures.tail_spread[mixture_index]
    log_scale = z[size + 1] / (root_count * mixtures.scale_precision[mixture_index])
    sd = mode_sd * np.exp(log_scale)
    unit = sd / (root_count * np.sqrt(mixtures.information[mixture_index]))
    for a in range(size):
        coef[a] = unit * z[a]
    solve_upper(factor, coef, size)
    for a in range(size):
        coef[a] += mode[a]
    coef[size] = mode[size] - mode_sd * mixtures.tail_center[mixture_index] + unit * z[size]
    coef[size] += sd * log_scale * mixtures.location_slope[mixture_index]
    coef[size] -= compute_dot(coef, center, size)
    return sd


@jit_internal
def fill_coordinates(
    mixtures: MixtureTable, approximation: LaplaceApproximation, mixture_index: int, coef: Floats,
    sd: float, z: Floats,
) -> None:  # fmt: skip
    """Fill `z`; the inverse of `fill_coefficients`."""
    problem, factor, center, modes, mode_index, _, _ = approximation
    size, root_count, mode = len(center), np.sqrt(problem.rows), modes[mode_index[mixture_index]]
    mode_sd = mode[size + 1] / mixtures.tail_spread[mixture_index]
    log_scale = np.log(sd / mode_sd)
    unit = sd / (root_count * np.sqrt(mixtures.information[mixture_index]))
    for a in range(size):
        z[a] = 0.0
        for b in range(a, size):
            z[a] += factor[b, a] * (coef[b] - mode[b]) / unit
    location = coef[size] + compute_dot(coef, center, size) - mode[size]
    location += mode_sd * mixtures.tail_center[mixture_index]
    z[size] = (location - sd * log_scale * mixtures.location_slope[mixture_index]) / unit
    z[size + 1] = log_scale * root_count * mixtures.scale_precision[mixture_index]


@jit_no_refcount
def _compute_log_prior(
    mixtures: MixtureTable, prior: RegressionPrior, mixture_index: int, coef: Floats, sd: float
) -> float:
    """Return the log prior density of z, with the slab variances integrated out."""
    product = 1.0
    for a in range(len(coef)):
        product *= 1 + min((coef[a] / sd) ** 2 / (2 * prior.slab_rate), 1e12)
        product = min(product, 1e280)
    log_density = -(prior.slab_shape + 0.5) * np.log(product) - prior.noise_rate / sd**2
    log_density -= 2 * prior.noise_shape * np.log(sd)
    # The Jacobian's power of the sd cancels that of the coefficients' prior.
    log_density -= 0.5 * len(coef) * mixtures.log_information[mixture_index]
    return log_density - np.log(mixtures.scale_precision[mixture_index])


@jit_no_refcount
def compute_log_posterior(
    mixtures: MixtureTable, prior: RegressionPrior, approximation: LaplaceApproximation,
    mixture_index: int, coef: Floats, sd: float,
) -> float:  # fmt: skip
    """Return the log density of the z of `coef` and `sd`, without the prior of the mixture."""
    columns, indices, target, row_mask, row_count = approximation.problem
    residual, positions = approximation.workspace[0], approximation.workspace[1]
    fill_residual(columns, target, indices, coef, sd, residual)
    log_density = interpolate_log_likelihood(mixtures, mixture_index, residual, row_mask, positions)
    log_density += _compute_log_prior(mixtures, prior, mixture_index, coef, sd)
    return log_density - row_count * np.log(sd)


@jit_internal
def _find_mode(
    mixtures: MixtureTable, prior: RegressionPrior, approximation: LaplaceApproximation,
    mixture_index: int, coef: Floats, sd: float,
) -> float:  # fmt: skip
    """Set one mixture's mode by damped Fisher scoring from `coef`; return its log posterior."""
    problem, factor, center, modes, mode_index, _, workspace = approximation
    (columns, indices, _, row_mask, row_count), mode = problem, modes[mode_index[mixture_index]]
    size, step, step_size = len(center), np.zeros(len(center) + 2), 1.0
    residual, gradient, best = workspace[0], workspace[1], -np.inf
    for iteration in range(_MAX_SCORING_STEPS):
        value = compute_log_posterior(mixtures, prior, approximation, mixture_index, coef, sd)
        is_final = iteration > 0 and compute_dot(step, step, size + 2) < _SCORING_TOLERANCE
        if value > best or iteration == 0:
            best, mode[size + 1] = value, sd * mixtures.tail_spread[mixture_index]
            mode[size] = coef[size] + sd * mixtures.tail_center[mixture_index]
            for a in range(size):
                mode[a], mode[size] = coef[a], mode[size] + coef[a] * center[a]
            if is_final:
                break
            fill_gradients(mixtures, mixture_index, residual, row_mask, gradient, workspace[2])
            total = compute_dot_product(gradient, columns[indices[size]])
            unit = step_size / np.sqrt(row_count * mixtures.information[mixture_index])
            for a in range(size):
                step[a] = compute_dot_product(gradient, columns[indices[a]]) - total * center[a]
                step[a] *= unit
            solve_lower(factor, step, size)
            stretch = compute_dot_product(gradient, residual) - row_count
            stretch += total * mixtures.location_slope[mixture_index]
            stretch *= step_size / (np.sqrt(row_count) * mixtures.scale_precision[mixture_index])
            step[size], step[size + 1] = unit * total, min(stretch, np.sqrt(row_count))
        elif is_final:
            break
        else:
            step_size *= 0.5
            for a in range(size + 2):
                step[a] *= 0.5
        sd = fill_coefficients(mixtures, approximation, mixture_index, step, coef)
    return best


@jit_internal
def _fill_shared_evidence(mixtures: MixtureTable, approximation: LaplaceApproximation) -> None:
    """Fill `probability` with each mixture's log posterior at the first mode, on binned rows."""
    (columns, indices, target, row_mask, _), _, center, modes, _, out, workspace = approximation
    size, coef, counts = len(center), np.empty(len(center) + 1), np.empty(BINS)
    for a in range(size + 1):
        coef[a] = modes[0, a]
    coef[size] -= compute_dot(coef, center, size)
    fill_residual(columns, target, indices, coef, modes[0, size + 1], workspace[0])
    count_at_knots(workspace[0], row_mask, counts)
    sum_over_knots(mixtures.tail_log_density, counts, out)
    for k in range(len(out)):
        out[k] += mixtures.log_prior[k] - mixtures.log_occam_factor[k]
        out[k] -= 0.5 * size * mixtures.log_information[k]


@jit_internal
def fit_approximation(
    mixtures: MixtureTable, prior: RegressionPrior, approximation: LaplaceApproximation,
    best_index: int, coef: Floats, sd: float, mode_count: int,
) -> None:  # fmt: skip
    """Fit up to `mode_count` modes, starting from `coef` and `sd` under `best_index`.

    With a `mode_count` of 0, all probability goes to that mixture. `coef` is overwritten.
    """
    mode_index, probability = approximation.mode_index, approximation.probability
    index, offset, origin = best_index, 0.0, np.zeros(len(coef) + 1)
    for k in range(len(probability)):
        mode_index[k], probability[k] = 0, k == best_index
    for mode in range(max(mode_count, 1)):
        mode_index[index] = mode
        value = _find_mode(mixtures, prior, approximation, index, coef, sd)
        if mode_count == 0:
            return
        if mode == 0:
            _fill_shared_evidence(mixtures, approximation)
            offset = probability[index] - value - mixtures.log_prior[index]
        probability[index] = value + mixtures.log_prior[index] + offset
        index, largest = best_index, probability[best_index] - _MAX_MODE_DEFICIT
        for k in range(len(probability)):
            if mode_index[k] == 0 and k != best_index and probability[k] > largest:
                index, largest = k, probability[k]
        if index == best_index:
            break
        sd = fill_coefficients(mixtures, approximation, index, origin, coef)

    largest, total = -np.inf, 0.0
    for value in probability:
        largest = max(largest, value)
    for k in range(len(probability)):
        deficit = largest - probability[k]
        probability[k] = np.exp(-_FLATTENING_POWER * deficit) if deficit < 15 else 0.0
        total += probability[k]
    for k in range(len(probability)):
        probability[k] /= total
