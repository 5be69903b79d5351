"""The log Bayes factor of a regression with mixture noise against one with Gaussian noise.

It uses Laplace's approximation at the mode in (mixture, scale, coefficients), with the
likelihood evaluated on binned residuals.
"""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from slimbayes.likelihoods.gaussian_mixture import (
    BINS,
    GAUSSIAN,
    HALF_LOG_TAU,
    TAIL_PROBABILITY,
    MixtureTable,
    approximate_exp,
    compute_bin_position,
    compute_knot_value,
    count_at_knots,
    sum_over_knots,
)
from slimbayes.likelihoods.mixture_regression import compute_weighted_sums, fill_residual
from slimbayes.numerics.arrays import Floats, Ints, Singles
from slimbayes.numerics.jit import jit_internal, jit_kernel
from slimbayes.numerics.linalg import compute_dot, factorize_cholesky, solve_lower, solve_upper

_MAX_NEWTON_STEPS, _MAX_MODES = 30, 5
# Below this absolute log likelihood ratio to the Gaussian, the least-squares fit is kept.
_MIN_REFIT_LOG_RATIO = 3.0
# Below this ratio of quantile spread to sd, outliers dominate least squares: try a second start.
_MIN_SPREAD_RATIO = 0.35


class RegressionProblem(NamedTuple):
    """The regression of `target` on `columns[indices]`; `rows` is the sum of `row_mask`."""

    columns: Singles
    indices: Ints  # the last is the intercept's column
    target: Singles
    row_mask: Singles
    rows: float


@jit_internal
def fill_gradients(
    mixtures: MixtureTable,
    mixture_index: int,
    residual: Singles,
    row_mask: Singles,
    gradient: Singles,
    curvature: Singles,
) -> None:
    """Fill in the `gradient` of each row's negative log density, and its Newton `curvature`."""
    knot_gradients, knot_curvatures = (
        mixtures.slope[mixture_index],
        mixtures.curvature[mixture_index],
    )
    for i in range(len(residual)):
        gradient[i] = compute_bin_position(residual[i])
    for i in range(len(residual)):
        knot = np.uint32(gradient[i]) & np.uint32(BINS - 1)
        increment = knot_gradients[knot + np.uint32(1)] - knot_gradients[knot]
        gradient[i] = row_mask[i] * (
            knot_gradients[knot] + increment * (gradient[i] - np.float32(knot))
        )
        curvature[i] = row_mask[i] * knot_curvatures[knot]


@jit_internal
def _solve_newton_step(
    sums: Floats, row_count: float, scale_information: float, step: Floats
) -> float:
    """Fill `step` in (coefficients, inverse scale); return the predicted log likelihood gain."""
    size = len(step)
    for a in range(size):
        step[a] = sums[size, a]
    sums[size - 1, size - 1] += row_count * scale_information
    step[size - 1] -= row_count
    factorize_cholesky(sums, size)
    solve_lower(sums, step, size)
    predicted_gain = 0.5 * compute_dot(step, step, size)
    solve_upper(sums, step, size)
    return predicted_gain


@jit_internal
def _select_mixture(mixtures: MixtureTable, log_likelihoods: Floats) -> tuple[int, float]:
    """Return the most probable non-Gaussian mixture and the log evidence summed over them."""
    log_prior, best, maximum, total = mixtures.log_prior, 1, -np.inf, np.float32(0)
    for k in range(1, len(log_prior)):
        if log_likelihoods[k] + log_prior[k] > maximum:
            best, maximum = k, log_likelihoods[k] + log_prior[k]
    likelihoods, priors = log_likelihoods[1:], log_prior[1:]
    for k in range(len(priors)):
        total += approximate_exp(np.float32(likelihoods[k] + priors[k] - maximum))
    return best, maximum + np.log(total)


@jit_internal
def _maximize_evidence(
    mixtures: MixtureTable,
    problem: RegressionProblem,
    coef: Floats,
    sd: float,
    counts: Floats,
    log_likelihoods: Floats,
) -> tuple[float, float, int]:
    """Find a local mode by damped Newton steps; return its log evidence, sd and mixture index.

    Updates `coef` in place. On return, `counts` holds the binned residuals at the mode and
    `log_likelihoods` their log likelihood under each mixture.
    """
    columns, indices, target, row_mask, row_count = problem
    size, total_rows = len(indices), len(target)
    residual, gradient = np.empty(total_rows, np.float32), np.empty(total_rows, np.float32)
    curvature, trial_coef, step = (
        np.empty(total_rows, np.float32),
        np.empty(size),
        np.zeros(size + 1),
    )
    log_evidence, mixture_index, step_size, predicted_gain = -np.inf, 1, 1.0, 0.0
    for iteration in range(_MAX_NEWTON_STEPS):
        trial_sd = sd / (1 - step_size * step[size])
        for a in range(size):
            trial_coef[a] = coef[a] + trial_sd * step_size * step[a]
        fill_residual(columns, target, indices, trial_coef, trial_sd, residual)
        count_at_knots(residual, row_mask, counts)
        sum_over_knots(mixtures.table, counts, log_likelihoods)
        trial_index, trial_log_evidence = _select_mixture(mixtures, log_likelihoods)
        trial_log_evidence -= row_count * np.log(trial_sd)
        if step_size > 0 and not trial_log_evidence > log_evidence:
            step_size = 0.35 * step_size if step_size > 0.1 else 0.0  # 0 restores the best point
            continue
        log_evidence, mixture_index, sd = trial_log_evidence, trial_index, trial_sd
        for a in range(size):
            coef[a] = trial_coef[a]
        log_ratio = log_likelihoods[mixture_index] + row_count * (HALF_LOG_TAU + 0.5)
        if (
            iteration == 0
            and mixtures.information[mixture_index] < 1.2
            and abs(log_ratio) < _MIN_REFIT_LOG_RATIO
        ):
            return log_evidence, sd, mixture_index
        if step_size == 0:
            break
        fill_gradients(mixtures, mixture_index, residual, row_mask, gradient, curvature)
        sums = compute_weighted_sums(columns, indices, residual, curvature, gradient)
        predicted_gain = _solve_newton_step(
            sums, row_count, mixtures.scale_information[mixture_index], step
        )
        # The tolerance grows with the iterations: slow convergence indicates a rough likelihood.
        if predicted_gain < max(0.7, iteration * iteration / 8):
            log_evidence += predicted_gain
            break
        step_size = min(1.0, 0.4 / abs(step[size]))
    log_occam_factor = mixtures.log_occam_factor[mixture_index] + 0.5 * (size - 1) * np.log(
        mixtures.information[mixture_index]
    )
    return log_evidence - log_occam_factor, sd, mixture_index


@jit_internal
def _compute_binned_quantile(counts: Floats, rank: float) -> float:
    """Return the value below which the binned `counts` sum to `rank`."""
    knot = 0
    while knot < BINS - 1 and counts[knot] < rank:
        rank -= counts[knot]
        knot += 1
    return compute_knot_value(knot - 0.5 + min(rank / counts[knot], 1.0))


@jit_internal
def _find_alternative_mode(
    mixtures: MixtureTable,
    counts: Floats,
    row_count: float,
    log_likelihoods: Floats,
    mixture_index: int,
) -> tuple[bool, float, float]:
    """Return whether another mixture may fit better, and its location shift and scale ratio.

    At the optimal scale of one mixture the others fit poorly, so Newton steps cannot reach their
    modes. Here each mixture is compared at the location and scale that match its quantiles to
    those of the residuals.
    """
    low, high = (
        _compute_binned_quantile(counts, TAIL_PROBABILITY * row_count),
        _compute_binned_quantile(counts, (1 - TAIL_PROBABILITY) * row_count),
    )
    center, spread = (high + low) / 2, (high - low) / 2
    matched_counts, matched = np.zeros(BINS), np.empty(len(log_likelihoods))
    for knot in range(BINS):
        if counts[knot] == 0:
            continue
        position = compute_bin_position(
            np.float32((compute_knot_value(knot + 0.0) - center) / spread)
        )
        lower_knot = int(position) & (BINS - 1)
        matched_counts[lower_knot] += counts[knot] * (lower_knot + 1 - position)
        matched_counts[min(lower_knot + 1, BINS - 1)] += counts[knot] * (position - lower_knot)
    sum_over_knots(mixtures.matched_log_density, matched_counts, matched)
    best, maximum = (
        mixture_index,
        matched[mixture_index] - 2 * min(mixtures.information[mixture_index] - 1, 10.0),
    )
    for candidate in range(1, len(log_likelihoods)):
        is_distant = (
            log_likelihoods[candidate] < log_likelihoods[mixture_index] - 5
            and mixtures.log_prior[candidate] > -np.inf
        )
        if is_distant and matched[candidate] > maximum:
            best, maximum = candidate, matched[candidate]
    scale_ratio = spread / mixtures.quantile_spread[best]
    return best != mixture_index, center - scale_ratio * mixtures.quantile_center[best], scale_ratio


@jit_kernel
def fit_mixture(
    mixtures: MixtureTable, problem: RegressionProblem, coef: Floats, sd: float
) -> tuple[float, float, int]:
    """Optimise the mixture, scale and `coef` (in place), starting from the least-squares fit.

    Returns the log Bayes factor against the Gaussian fit, the sd and the mixture index.
    """
    size, row_count, gaussian_sd = len(problem.indices), problem.rows, sd
    counts, log_likelihoods, trial_coef = (
        np.empty(BINS),
        np.empty(len(mixtures.log_prior)),
        np.empty(size),
    )
    log_evidence, mixture_index = -np.inf, 1
    for start in range(2):
        for a in range(size):  # the second start has all coefficients at 0
            trial_coef[a] = coef[a] if start == 0 else 0.0
        previous, trial_sd = -np.inf, gaussian_sd if start == 0 else 1.0
        for _ in range(_MAX_MODES):
            trial_log_evidence, trial_sd, trial_index = _maximize_evidence(
                mixtures, problem, trial_coef, trial_sd, counts, log_likelihoods
            )
            if trial_log_evidence > log_evidence:
                log_evidence, sd, mixture_index = trial_log_evidence, trial_sd, trial_index
                for a in range(size):
                    coef[a] = trial_coef[a]
            if not trial_log_evidence > previous + 0.5:
                break
            previous = trial_log_evidence
            found, shift, scale_ratio = _find_alternative_mode(
                mixtures, counts, row_count, log_likelihoods, trial_index
            )
            if not found:
                break
            trial_coef[size - 1] += trial_sd * shift
            trial_sd *= scale_ratio
        if (
            size == 1
            or sd * mixtures.quantile_spread[mixture_index] > _MIN_SPREAD_RATIO * gaussian_sd
        ):
            break
    log_evidence += row_count * (HALF_LOG_TAU + 0.5 + np.log(gaussian_sd))
    gaussian_log_prior = mixtures.log_prior[GAUSSIAN]
    total = max(log_evidence, gaussian_log_prior) + np.log1p(
        np.exp(-abs(log_evidence - gaussian_log_prior))
    )
    return total, sd, mixture_index if log_evidence > gaussian_log_prior else GAUSSIAN
