"""Kernels for a standard normal variable on an interval (lower, upper), which may be unbounded."""

from __future__ import annotations

import math

import numpy as np

from slimbayes.numerics.arrays import Floats
from slimbayes.numerics.jit import jit_internal, jit_kernel

_HALF_LOG_TAU = 0.5 * math.log(2 * math.pi)
_SQRT_HALF = math.sqrt(0.5)
# From this lower bound on, an exponential proposal is more efficient than a half-normal one.
_TAIL_START = 0.45
# Past this value, erfc is close to underflow and the asymptotic series is exact to 1e-10.
_ASYMPTOTIC_START = 30.0
# Below this width, a difference of tail probabilities is less accurate than the midpoint rule.
_MIN_WIDTH = 1e-6


@jit_kernel
def draw_truncated_normal(rng: np.random.Generator, lower: float, upper: float) -> float:
    """Draw a standard normal value in (`lower`, `upper`) by rejection (Robert 1995).

    An empty interval, or one with a NaN bound, gives `lower`.
    """
    if not lower < upper:
        return lower
    sign = 1.0
    if -lower > upper:
        sign, lower, upper = -1.0, -upper, -lower
    width = upper - lower
    if lower < _TAIL_START and width > 2:
        while True:
            value = rng.standard_normal()
            value = abs(value) if lower >= 0 else value
            if lower < value < upper:
                return sign * value
    rate = 0.5 * (lower + math.sqrt(lower * lower + 4))
    if lower < _TAIL_START or width * rate < 1:
        mode = max(lower, 0.0)
        while True:
            value = lower + width * rng.random()
            if 2 * rng.standard_exponential() > (value - mode) * (value + mode):
                return sign * value
    while True:
        value = lower + rng.standard_exponential() / rate
        if value < upper and 2 * rng.standard_exponential() > (value - rate) ** 2:
            return sign * value


@jit_internal
def _compute_log_survival(value: float) -> float:
    if value < _ASYMPTOTIC_START:
        return math.log(0.5 * math.erfc(value * _SQRT_HALF))
    inverse = 1 / (value * value)
    series = 1 - inverse * (1 - 3 * inverse * (1 - 5 * inverse))
    return -0.5 * value * value - _HALF_LOG_TAU + math.log(series / value)


@jit_kernel
def compute_log_interval_probability(lower: float, upper: float) -> float:
    """Return log(Phi(`upper`) - Phi(`lower`)), accurately also far in the tails."""
    if -lower > upper:
        lower, upper = -upper, -lower
    if upper == np.inf:
        return -np.inf if lower == np.inf else _compute_log_survival(lower)
    if upper - lower < _MIN_WIDTH:
        return math.log(upper - lower) - 0.125 * (lower + upper) ** 2 - _HALF_LOG_TAU
    if lower < _ASYMPTOTIC_START:
        return math.log(0.5 * (math.erfc(lower * _SQRT_HALF) - math.erfc(upper * _SQRT_HALF)))
    log_survival = _compute_log_survival(lower)
    return log_survival + math.log(-math.expm1(_compute_log_survival(upper) - log_survival))


@jit_kernel
def compute_truncated_moments(lower: float, upper: float) -> tuple[float, float]:
    """Return the mean and variance of a standard normal variable in (`lower`, `upper`)."""
    if upper - lower < _MIN_WIDTH:
        return lower, 0.0
    log_normalizer = compute_log_interval_probability(lower, upper) + _HALF_LOG_TAU
    mean, second_moment = 0.0, 1.0
    if lower > -np.inf:
        density = math.exp(-0.5 * lower * lower - log_normalizer)
        mean, second_moment = density, second_moment + lower * density
    if upper < np.inf:
        density = math.exp(-0.5 * upper * upper - log_normalizer)
        mean, second_moment = mean - density, second_moment - upper * density
    return mean, min(max(second_moment - mean * mean, 0.0), 1.0)


@jit_internal
def compute_scale_derivatives(lower: float, upper: float) -> tuple[float, float]:
    """Return the derivative of the log probability in the log scale, and minus the second one."""
    if upper - lower < _MIN_WIDTH:
        return lower * lower - 1, 2 * lower * lower
    log_normalizer = compute_log_interval_probability(lower, upper) + _HALF_LOG_TAU
    linear, cubic = 0.0, 0.0
    if lower > -np.inf:
        linear = lower * math.exp(-0.5 * lower * lower - log_normalizer)
        cubic = linear * lower * lower
    if upper < np.inf:
        term = upper * math.exp(-0.5 * upper * upper - log_normalizer)
        linear, cubic = linear - term, cubic - term * upper * upper
    return linear, linear * (1 + linear) - cubic


@jit_kernel
def fill_log_probabilities(lower: Floats, upper: Floats, out: Floats) -> None:
    """Fill `out` with each interval's log probability, or the log density where it is a point."""
    for index in range(len(out)):
        if lower[index] == upper[index]:
            out[index] = -0.5 * lower[index] ** 2 - _HALF_LOG_TAU
        else:
            out[index] = compute_log_interval_probability(lower[index], upper[index])


@jit_kernel
def fill_truncated_moments(lower: Floats, upper: Floats, mean: Floats, variance: Floats) -> None:
    for index in range(len(mean)):
        mean[index], variance[index] = compute_truncated_moments(lower[index], upper[index])


@jit_kernel
def fill_truncated_draws(
    rng: np.random.Generator, lower: Floats, upper: Floats, out: Floats
) -> None:
    for index in range(len(out)):
        out[index] = draw_truncated_normal(rng, lower[index], upper[index])
