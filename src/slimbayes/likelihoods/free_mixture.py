"""Gaussian mixtures with free weights, means and variances, fitted by EM to binned residuals.

A mixture is an array (3, components) of weights, means and standard deviations. The number of
components is chosen by the log likelihood less log(n) for each component after the first.
"""

from __future__ import annotations

import numpy as np

from slimbayes.likelihoods.gaussian_mixture import (
    BINS,
    HALF_LOG_TAU,
    approximate_exp,
    compute_bin_position,
    f32,
)
from slimbayes.numerics.arrays import Floats, Singles
from slimbayes.numerics.jit import jit_internal, jit_kernel

MAX_COMPONENTS = 6
_MAX_EM_ITERATIONS, _EM_CHECK_PERIOD, _EM_TOLERANCE = 48, 4, 0.15
# The smallest standard deviation of a component, as a fraction of the residuals' robust spread.
_MIN_RELATIVE_SD = 0.06


@jit_internal
def _compute_robust_moments(values: Floats) -> tuple[float, float]:
    """Return a Winsorised mean and mean absolute deviation."""
    center, spread = 0.0, np.inf
    for _ in range(3):
        total, deviation = 0.0, 0.0
        for i in range(len(values)):
            total += min(max(values[i] - center, -3 * spread), 3 * spread)
        center += total / len(values)
        for i in range(len(values)):
            deviation += min(abs(values[i] - center), 3 * spread)
        spread = max(deviation / len(values), 1e-9)
    return center, spread


@jit_internal
def _bin_values(values: Floats, center: float, spread: float) -> Singles:
    """Return the count, mean and variance of each bin of the standardised values."""
    sums = np.zeros((BINS // 2, 3))
    for i in range(len(values)):
        value = (values[i] - center) / spread
        bin_index = (np.uint32(compute_bin_position(f32(value))) & np.uint32(BINS - 1)) >> 1
        sums[bin_index, 0] += 1
        sums[bin_index, 1] += value
        sums[bin_index, 2] += value * value
    bins = np.zeros((3, len(sums)), np.float32)
    for index in range(len(sums)):
        if sums[index, 0] > 0:
            mean = sums[index, 1] / sums[index, 0]
            bins[0, index], bins[1, index] = sums[index, 0], mean
            bins[2, index] = max(sums[index, 2] / sums[index, 0] - mean * mean, 0.0)
    return bins


@jit_internal
def _compute_responsibilities(
    mixture: Floats, mean: Singles, variance: Singles, responsibility: Singles, with_log: bool
) -> Singles:
    """Fill in the posterior probability of each component for values of this mean and variance.

    With `with_log`, return the expected log density of each value.
    """
    size = len(mean)
    peak, total = np.full(size, f32(-1e30)), np.zeros(size, np.float32)
    for component in range(mixture.shape[1]):
        row, location = responsibility[component], f32(mixture[1, component])
        log_height = f32(np.log(mixture[0, component] / mixture[2, component]) - HALF_LOG_TAU)
        half_precision = f32(0.5 / mixture[2, component] ** 2)
        for i in range(size):
            deviation = mean[i] - location
            row[i] = log_height - half_precision * (deviation * deviation + variance[i])
            peak[i] = max(peak[i], row[i])
    for component in range(mixture.shape[1]):
        row = responsibility[component]
        for i in range(size):
            row[i] = approximate_exp(row[i] - peak[i])
            total[i] += row[i]
    for component in range(mixture.shape[1]):
        row = responsibility[component]
        for i in range(size):
            row[i] /= total[i]
    for i in range(size if with_log else 0):
        peak[i] += np.log(total[i])
    return peak


@jit_internal
def _run_em(bins: Singles, row_count: int, mixture: Floats) -> float:
    """Update `mixture` in place until its log likelihood of the bins converges; return that."""
    count, mean, variance = bins[0], bins[1], bins[2]
    responsibility = np.empty((mixture.shape[1], len(count)), np.float32)
    log_likelihood = -np.inf
    for iteration in range(_MAX_EM_ITERATIONS + 1):
        is_check = iteration % _EM_CHECK_PERIOD == 0
        log_density = _compute_responsibilities(mixture, mean, variance, responsibility, is_check)
        if is_check:
            previous, log_likelihood = log_likelihood, 0.0
            for i in range(len(count)):
                log_likelihood += count[i] * log_density[i]
            if log_likelihood < previous + _EM_TOLERANCE or iteration == _MAX_EM_ITERATIONS:
                break
        for component in range(mixture.shape[1]):
            row, location = responsibility[component], f32(mixture[1, component])
            mass, first, second = f32(1e-4), f32(0), f32(0)
            for i in range(len(count)):
                weight, deviation = count[i] * row[i], mean[i] - location
                mass += weight
                first += weight * deviation
                second += weight * (deviation * deviation + variance[i])
            step = first / mass
            mixture[0, component], mixture[1, component] = mass / row_count, location + step
            spread = float(second / mass - step * step)
            mixture[2, component] = np.sqrt(max(spread, _MIN_RELATIVE_SD**2))
    return log_likelihood


@jit_internal
def _split_component(mixture: Floats, index: int, by_location: bool) -> Floats:
    """Replace one component by two that differ in their means, or else in their variances."""
    size = mixture.shape[1]
    result = np.empty((3, size + 1))
    for row in range(3):
        for component in range(size):
            result[row, component] = mixture[row, component]
    weight, mean, sd = mixture[0, index] / 2, mixture[1, index], mixture[2, index]
    offset, first_sd, second_sd = (0.75 * sd, 0.65, 0.65) if by_location else (0.0, 0.5, 1.35)
    result[0, index], result[1, index], result[2, index] = weight, mean - offset, first_sd * sd
    result[0, size], result[1, size], result[2, size] = weight, mean + offset, second_sd * sd
    return result


@jit_kernel
def fit_free_mixture(values: Floats, max_components: int) -> Floats:
    """Add components one at a time, by splitting one, and return the best penalised fit."""
    row_count = len(values)
    center, spread = _compute_robust_moments(values)
    bins = _bin_values(values, center, spread)
    current = np.ones((3, 1))
    best, best_score = current, _run_em(bins, row_count, current)
    penalty = np.log(row_count)
    for size in range(2, max_components + 1):
        index = 0
        for component in range(size - 1):
            if current[0, component] ** 2 * current[2, component] > (
                current[0, index] ** 2 * current[2, index]
            ):
                index = component
        parent, score = current, -np.inf
        for by_location in range(2):
            candidate = _split_component(parent, index, by_location == 1)
            candidate_score = _run_em(bins, row_count, candidate) - (size - 1) * penalty
            if candidate_score > score:
                current, score = candidate, candidate_score
        if score > best_score:
            best, best_score = current, score
        elif size > best.shape[1] + 1 or score < best_score - 0.7 * penalty:
            break
    for component in range(best.shape[1]):
        best[1, component] = center + spread * best[1, component]
        best[2, component] *= spread
    return best


@jit_kernel
def evaluate_free_mixture(
    mixture: Floats, values: Floats, precision: Floats, gradient: Floats
) -> float:
    """Return the log likelihood of `values`, and fill in the E step for each value.

    `precision` is the expected precision of a value's component, and `gradient` is minus the
    derivative of the log density.
    """
    size, singles = len(values), np.empty(len(values), np.float32)
    for i in range(size):
        singles[i], precision[i], gradient[i] = values[i], 0.0, 0.0
    responsibility = np.empty((mixture.shape[1], size), np.float32)
    log_density = _compute_responsibilities(
        mixture, singles, np.zeros(size, np.float32), responsibility, mixture.shape[1] > 1
    )
    for component in range(mixture.shape[1]):
        row, location = responsibility[component], mixture[1, component]
        component_precision = 1 / mixture[2, component] ** 2
        for i in range(size):
            precision[i] += row[i] * component_precision
            gradient[i] += row[i] * component_precision * (values[i] - location)
    total = 0.0
    for i in range(size):
        total += log_density[i]
    return total
