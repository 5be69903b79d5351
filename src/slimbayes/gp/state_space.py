"""A Gaussian process over one coordinate, in time linear in the number of points.

The covariance is a sum of damped cosines, so a Kalman filter with two states per term solves it
exactly (the semiseparable form of Foreman-Mackey et al. 2017). Points are sorted by series and
time. The likelihood at each point is ``exp(b f - p f**2 / 2)``, where p may be 0.

``features[n]`` holds the vectors u, v and d, such that for m <= n the covariance of f_n and f_m
is ``sum(u_n * d_n * ... * d_(m+1) * v_m)``. At the first point of a series d is 0.
"""

import math

import numpy as np

from slimbayes.numerics.arrays import Floats, Ints
from slimbayes.numerics.jit import jit_internal

# Independent variance at each point, without which close points make the covariance singular.
JITTER = 1e-6
U, V, DECAY = range(3)


@jit_internal
def build_state_features(times: Floats, series: Ints, terms: Floats, scale: float) -> Floats:
    """Return the features of the kernel at x = time difference / `scale`.

    A row (a, b, rate, frequency) of `terms` is
    ``exp(-rate x) (a cos(frequency x) + b sin(frequency x))``.
    """
    features = np.empty((len(times), 3, 2 * len(terms)))
    for n in range(len(times)):
        continues = n > 0 and series[n] == series[n - 1]
        for k in range(len(terms)):
            a, b, phase = terms[k, 0], terms[k, 1], terms[k, 3] * times[n] / scale
            cos, sin = math.cos(phase), math.sin(phase)
            log_decay = terms[k, 2] * (times[n] - times[n - 1]) / scale
            decay = (
                math.exp(-log_decay) if continues and log_decay < 40.0 else 0.0
            )  # denormals are slow
            features[n, U, 2 * k] = a * cos + b * sin
            features[n, U, 2 * k + 1] = a * sin - b * cos
            features[n, V, 2 * k] = cos
            features[n, V, 2 * k + 1] = sin
            features[n, DECAY, 2 * k] = decay
            features[n, DECAY, 2 * k + 1] = decay
    return features


@jit_internal
def _filter_variances(features: Floats, p: Floats) -> tuple[Floats, Floats]:
    """Return each f's covariance with the state and its variance, given earlier observations."""
    count, _, width = features.shape
    gain, variance = np.empty((count, width)), np.empty(count)
    explained = np.zeros((width, width))  # symmetric: only the lower half is kept
    weight = 0.0
    for n in range(count):
        last = max(n - 1, 0)
        previous = weight if n else 0.0
        total = 0.0
        for i in range(width):
            u, decay = features[n, U, i], features[n, DECAY, i]
            scaled = previous * gain[last, i] if n else 0.0
            row = 0.0
            for j in range(i):
                cell = explained[i, j] + (scaled * gain[last, j] if n else 0.0)
                cell *= decay * features[n, DECAY, j]
                explained[i, j] = cell
                row += cell * features[n, U, j]
                gain[n, j] -= cell * u
            cell = (explained[i, i] + (scaled * gain[last, i] if n else 0.0)) * decay * decay
            explained[i, i] = cell
            gain[n, i] = features[n, V, i] - row - cell * u
        for i in range(width):
            total += features[n, U, i] * gain[n, i]
        variance[n] = max(total, 0.0) + JITTER
        weight = 1.0 / (variance[n] + 1.0 / p[n])
    return gain, variance


@jit_internal
def _filter_means(features: Floats, gain: Floats, variance: Floats, p: Floats, b: Floats) -> Floats:
    """Return the mean of each f given earlier observations."""
    state, mean = np.zeros(features.shape[2]), np.empty(len(p))
    for n in range(len(p)):
        total = 0.0
        for i in range(len(state)):
            state[i] *= features[n, DECAY, i]
            total += features[n, U, i] * state[i]
        mean[n] = total
        innovation = (b[n] - p[n] * total) / (1.0 + p[n] * variance[n])
        for i in range(len(state)):
            state[i] += innovation * gain[n, i]
    return mean


@jit_internal
def add_state_space_evidence(
    features: Floats, series: Ints, p: Floats, b: Floats, out: Floats
) -> None:
    """Add the log marginal likelihood of each series to `out`."""
    gain, variance = _filter_variances(features, p)
    mean = _filter_means(features, gain, variance, p, b)
    for n in range(len(p)):
        m, spread = mean[n], 1.0 + p[n] * variance[n]
        fit = (2.0 * b[n] * m - p[n] * m * m + b[n] * b[n] * variance[n]) / spread
        out[series[n]] += 0.5 * (fit - math.log(spread))


@jit_internal
def _draw_prior(rng: np.random.Generator, features: Floats) -> Floats:
    """Draw f from the prior, by running the filter on its own noiseless draws."""
    f = np.empty(len(features))
    for n in range(len(f)):
        f[n] = np.inf
    gain, variance = _filter_variances(features, f)
    state = np.zeros(features.shape[2])
    for n in range(len(f)):
        innovation = rng.standard_normal() / math.sqrt(variance[n])
        total = innovation * variance[n]
        for i in range(len(state)):
            state[i] *= features[n, DECAY, i]
            total += features[n, U, i] * state[i]
            state[i] += innovation * gain[n, i]
        f[n] = total
    return f


@jit_internal
def add_posterior_mean(features: Floats, p: Floats, b: Floats, out: Floats) -> None:
    """Add the posterior mean of f to `out`, by a forward filter and a backward pass."""
    gain, variance = _filter_variances(features, p)
    mean = _filter_means(features, gain, variance, p, b)
    linear_term = np.zeros(features.shape[2])  # The contribution of later observations.
    for n in range(len(p) - 1, -1, -1):
        later = 0.0
        for i in range(len(linear_term)):
            later += gain[n, i] * linear_term[i]
        residual = (b[n] - p[n] * (mean[n] + later)) / (1.0 + p[n] * variance[n])
        out[n] += mean[n] + later + variance[n] * residual
        for i in range(len(linear_term)):
            linear_term[i] = (linear_term[i] + features[n, U, i] * residual) * features[n, DECAY, i]


@jit_internal
def draw_state_space_values(
    rng: np.random.Generator, features: Floats, p: Floats, b: Floats
) -> Floats:
    """Draw f from its posterior, as a prior draw plus a correction (Matheron's rule)."""
    f = _draw_prior(rng, features)
    residual = np.empty(len(p))
    for n in range(len(p)):
        residual[n] = b[n] - p[n] * f[n] - math.sqrt(p[n]) * rng.standard_normal()
    add_posterior_mean(features, p, residual, f)
    return f
