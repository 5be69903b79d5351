"""A block's marginal likelihood, by Laplace's method. See `block_likelihood` for the symbols."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from slimbayes.hybrid.block_likelihood import Block, accumulate_gaussian_likelihood
from slimbayes.hybrid.quadrature import accumulate_mixture_likelihood
from slimbayes.hybrid.sources import Integrand, choose_mixtures
from slimbayes.likelihoods.gaussian_mixture import GAUSSIAN, HALF_LOG_TAU
from slimbayes.numerics.arrays import Floats, Ints
from slimbayes.numerics.jit import jit_internal, jit_kernel
from slimbayes.numerics.linalg import compute_dot, factorize_cholesky, solve_lower, solve_upper

# A loading t has the non-local prior (Johnson and Rossell 2010)
# (1 + (|t| - 1)^2)^(-3/2) exp(-_NONLOCAL_SCALE / t^2) / _LOADING_NORMALIZER.
_NONLOCAL_SCALE, _LOADING_NORMALIZER = 0.03, 3.13
# If one child contributes this many times more precision about a latent than all other terms, the
# latent is nearly equivalent to edges from that child. The excess ratio is penalised, in nats.
_MAX_PRECISION_RATIO = 3.0
_TOLERANCE, _MAX_STEPS, _MIN_STEP_LENGTH = 0.25, 10, 0.1
# A Gaussian step is cheap, and far from the optimum only a very short one may gain.
_MAX_GAUSSIAN_STEPS = 60
# Added to the information's diagonal, in relative terms, so that it exceeds the rounding error.
_JITTER = 1e-9
# Mixtures are reselected in the first steps only, so that the final objective is smooth.
_MIXTURE_SELECTION_STEPS = 3
# With latents, the Gaussian optimum may lie on a ridge, where the gradient underestimates the gain.
# The upper bound allows this many nats per row, multiplied by the decay at each step.
_RIDGE_ALLOWANCE, _RIDGE_DECAY = 0.05, 0.6


class BlockFit(NamedTuple):
    """The result of `fit_block`, which fills it in place."""

    theta: Floats
    prior_precision: Floats  # the prior precision of W
    factor: Floats  # the Cholesky factor of the posterior precision
    mixture_indices: Ints  # (sources,)


@jit_internal
def _compute_nonlocal_log_prior(block: Block, theta: Floats, gradient: Floats) -> float:
    """Return the terms of the loadings' log prior that the optimisation omits, with constants.

    Their derivatives are added to `gradient`.
    """
    total = 0.0
    for column in range(block.gram.shape[1], block.gram.shape[1] + block.n_hidden):
        precision, largest = 1.0, 0.0
        for p in range(len(theta)):
            if block.column[p] == column:
                precision, largest = precision + theta[p] ** 2, max(largest, theta[p] ** 2)
        ratio = largest / (precision - largest)
        total -= max(ratio - _MAX_PRECISION_RATIO, 0.0)
        for p in range(len(theta)):
            if block.column[p] == column:
                square = theta[p] ** 2
                total += HALF_LOG_TAU - np.log(_LOADING_NORMALIZER)
                total -= _NONLOCAL_SCALE / (square + 1e-3)
                slope = _NONLOCAL_SCALE / (square + 1e-3) ** 2
                if ratio > _MAX_PRECISION_RATIO:
                    slope += (-1 if square == largest else ratio) / (precision - largest)
                gradient[p] += 2 * theta[p] * slope
    return total


@jit_kernel
def _compute_objective(
    block: Block,
    integrand: Integrand,
    fit: BlockFit,
    theta: Floats,
    gradient: Floats,
    information: Floats,
) -> float:
    """Return the log posterior without the non-local terms, which would prevent sign changes."""
    total, is_gaussian = 0.0, True
    for p in range(len(theta)):
        gradient[p] = 0
        for q in range(p + 1):
            information[p, q] = fit.prior_precision[p, q]
        if block.column[p] >= block.gram.shape[1]:
            deviation = theta[p] - (1 if theta[p] > 0 else -1)
            information[p, p] = 3 / (1 + deviation * deviation)
            gradient[p] = -deviation * information[p, p]
            total -= 1.5 * np.log(1 + deviation * deviation)
        elif block.column[p] == block.members[block.equation[p]] and not theta[p] > 0:
            return -np.inf
    for mixture_index in fit.mixture_indices:
        is_gaussian = is_gaussian and mixture_index == GAUSSIAN
    if is_gaussian:
        return total + accumulate_gaussian_likelihood(block, theta, gradient, information)
    return total + accumulate_mixture_likelihood(
        block, integrand, theta, fit.mixture_indices, gradient, information
    )


@jit_kernel
def compute_log_posterior(
    block: Block, integrand: Integrand, fit: BlockFit, theta: Floats, gradient: Floats
) -> float:
    """Return the log posterior density at `theta` under the mixtures of `fit`, up to a constant.

    `gradient` gets its approximate gradient.
    """
    information = np.empty((len(theta), len(theta)))
    value = _compute_objective(block, integrand, fit, theta, gradient, information)
    return value + _compute_nonlocal_log_prior(block, theta, gradient)


@jit_kernel
def fit_block(
    block: Block, integrand: Integrand, fit: BlockFit, use_mixtures: bool, threshold: float
) -> tuple[float, float]:
    """Maximise by Fisher scoring from `fit.theta`. Return the log evidence and its upper bound.

    The normaliser of W's prior is omitted. Without `use_mixtures`, all sources are Gaussian. The
    upper bound is heuristic; once it is below `threshold`, the fit stops and the evidence is NaN.
    """
    size = len(fit.theta)
    trial, step, gradient = np.empty(size), np.zeros(size), np.empty(size)
    information = np.empty((size, size))
    best, upper_bound, step_length = -np.inf, np.inf, 1.0
    predicted_gain = laplace_term = log_occam_factor = 0.0
    allowance = _RIDGE_ALLOWANCE * integrand.columns.shape[1] if block.n_hidden else 0.0
    for iteration in range(_MAX_STEPS if use_mixtures else _MAX_GAUSSIAN_STEPS):
        for p in range(size):
            trial[p] = fit.theta[p] + step_length * step[p]
        if use_mixtures and iteration < _MIXTURE_SELECTION_STEPS:
            log_occam_factor = choose_mixtures(block, integrand, trial, fit.mixture_indices)
        value = log_occam_factor + _compute_objective(
            block, integrand, fit, trial, gradient, information
        )
        for p in range(size):
            information[p, p] *= 1 + _JITTER
        # Laplace's method is undefined where the information is not positive definite.
        if value > best and factorize_cholesky(information, size):
            best, step_length = value, min(1.0, 2 * step_length)
            laplace_term = _compute_nonlocal_log_prior(block, trial, step)  # overwritten below
            for p in range(size):
                fit.theta[p], step[p] = trial[p], gradient[p]
                for q in range(p + 1):
                    fit.factor[p, q] = information[p, q]
                laplace_term -= np.log(information[p, p])
            solve_lower(fit.factor, step, size)
            predicted_gain = 0.5 * compute_dot(step, step, size)
            solve_upper(fit.factor, step, size)
            upper_bound = min(
                upper_bound, best + laplace_term + 2.5 * predicted_gain + 3 + allowance
            )
            if upper_bound < threshold:
                return np.nan, upper_bound
        else:
            step_length *= 0.4
        allowance *= _RIDGE_DECAY
        is_stalled = use_mixtures and step_length < _MIN_STEP_LENGTH
        if predicted_gain * step_length < _TOLERANCE or is_stalled:
            break
    return best + laplace_term + min(predicted_gain, _TOLERANCE), upper_bound
