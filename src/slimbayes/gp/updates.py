"""The MCMC update of one Gaussian process factor.

In a row, ``z = sigma (sqrt(1 - nugget) f + sqrt(nugget) e)``, where f is a Gaussian process of
variance 1 at the row's point, e is an independent standard normal, and sigma is the scale of the
row's series (1 unless the prior is a t-process). The likelihood of a row is
``exp(b z - p z**2 / 2)``. The hyperparameters depend strongly on z, so every move integrates z out.
"""

import math
from typing import NamedTuple

import numpy as np

from slimbayes.gp.low_rank import Bases, add_low_rank_evidence, draw_low_rank_values
from slimbayes.gp.state_space import (
    add_state_space_evidence,
    build_state_features,
    draw_state_space_values,
)
from slimbayes.likelihoods.gaussian_mixture import accept_proposal
from slimbayes.numerics.arrays import Floats, Ints
from slimbayes.numerics.jit import jit_internal, jit_kernel
from slimbayes.numerics.proposals import draw_symmetric_step

# Indices of a factor's hyperparameters. Roughness has a uniform prior, and the nugget fraction is
# the square of it clipped to [0, 1], which puts point masses at 0 and 1.
SCALE, ROUGHNESS = range(2)
MIN_ROUGHNESS, MAX_ROUGHNESS = -1.0, 1.5


class Process(NamedTuple):
    """The input points of the rows, and the prior of the process.

    Attributes
    ----------
    times, terms
        The arguments of `build_state_features`. `times` is empty for spatial inputs.
    shape, rate, min_scale, max_scale
        1 / length_scale^2 is Gamma(shape, rate), truncated to this range of length scales.
    min_step
        The smallest scale of a random-walk proposal for log(length_scale).
    degrees_of_freedom
        Of the t-process; 0 for a Gaussian process.
    """

    row_point: Ints
    point_series: Ints
    times: Floats
    terms: Floats
    bases: Bases
    shape: float
    rate: float
    min_scale: float
    max_scale: float
    min_step: float
    degrees_of_freedom: float


class GPFactor(NamedTuple):
    """The state of one factor: its hyperparameters, the scale of each series, and f."""

    hyper: Floats
    sigma: Floats
    values: Floats


@jit_internal
def compute_nugget_fraction(roughness: float) -> float:
    return min(max(roughness, 0.0), 1.0) ** 2


@jit_internal
def _pool_rows(
    process: Process, nugget: float, sigma: Floats, p: Floats, b: Floats
) -> tuple[Floats, Floats, Floats]:
    """Integrate e out. Return p and b of f at each point, and each series' log likelihood at 0."""
    point_p, point_b = np.zeros(len(process.point_series)), np.zeros(len(process.point_series))
    evidence, shared = np.zeros(len(sigma)), math.sqrt(1.0 - nugget)
    for row in range(len(p)):
        point = process.row_point[row]
        series = process.point_series[point]
        spread, shrink = sigma[series] * shared, 1.0
        if nugget > 0.0:
            variance = nugget * sigma[series] ** 2
            shrink = 1.0 / (1.0 + p[row] * variance)
            evidence[series] += 0.5 * (b[row] * b[row] * variance * shrink + math.log(shrink))
        point_p[point] += p[row] * shrink * spread * spread
        point_b[point] += b[row] * shrink * spread
    return point_p, point_b, evidence


@jit_internal
def sum_values(values: Floats) -> float:
    result = 0.0
    for value in values:
        result += value
    return result


@jit_internal
def _build_features(process: Process, scale: float) -> Floats:
    return build_state_features(process.times, process.point_series, process.terms, scale)


@jit_internal
def compute_series_evidence(
    process: Process, features: Floats, factor_state: GPFactor, p: Floats, b: Floats
) -> Floats:
    """Return the log marginal likelihood of each series."""
    nugget = compute_nugget_fraction(factor_state.hyper[ROUGHNESS])
    point_p, point_b, evidence = _pool_rows(process, nugget, factor_state.sigma, p, b)
    if sum_values(point_p) == 0.0:
        return evidence
    if len(features):
        add_state_space_evidence(features, process.point_series, point_p, point_b, evidence)
    else:
        add_low_rank_evidence(process.bases, factor_state.hyper[SCALE], point_p, point_b, evidence)
    return evidence


@jit_kernel
def compute_log_evidence(process: Process, factor_state: GPFactor, p: Floats, b: Floats) -> float:
    """Return the log marginal likelihood under the hyperparameters of `factor_state`."""
    return sum_values(
        compute_series_evidence(
            process, _build_features(process, factor_state.hyper[SCALE]), factor_state, p, b
        )
    )


@jit_internal
def _pad_precisions(rng: np.random.Generator, z: Floats, p: Floats, b: Floats) -> None:
    """Add pseudo-observations of z until all p are equal, as the low-rank solver requires."""
    largest = 0.0
    for value in p:
        largest = max(largest, value)
    for row in range(len(p)):
        extra = largest - p[row]
        b[row] += extra * z[row] + math.sqrt(extra) * rng.standard_normal()
        p[row] = largest


@jit_internal
def _compute_scale_log_prior(process: Process, scale: float) -> float:
    """Return the log prior density of log(`scale`)."""
    return -2.0 * process.shape * math.log(scale) - process.rate / (scale * scale)


@jit_internal
def _compute_sigma_log_prior(process: Process, sigma: float) -> float:
    """Return the log prior density of log(`sigma`); sigma^2 is inverse gamma with mean 1."""
    return -process.degrees_of_freedom * math.log(sigma) - 0.5 * (
        process.degrees_of_freedom - 2.0
    ) / (sigma * sigma)


@jit_internal
def _propose_scale(rng: np.random.Generator, process: Process, old: float) -> float:
    """Propose a length scale, symmetrically on the log scale; `old` if it is out of range."""
    new = old * math.exp(draw_symmetric_step(rng, process.min_step, 2.0))
    if rng.random() < 0.1:  # The modes of a period differ by factors of 2.
        new = old * (2.0 if rng.random() < 0.5 else 0.5)
    return new if process.min_scale <= new <= process.max_scale else old


@jit_internal
def _propose_roughness(rng: np.random.Generator, old: float, n_rows: int) -> float:
    new = old + draw_symmetric_step(rng, 1.0 / math.sqrt(n_rows), 1.5)
    return new if MIN_ROUGHNESS <= new <= MAX_ROUGHNESS else old


@jit_internal
def update_hyperparameters(
    rng: np.random.Generator,
    process: Process,
    factor_state: GPFactor,
    p: Floats,
    b: Floats,
    z: Floats,
) -> tuple[Floats, float]:
    """Make one Metropolis step each for the length scale, the roughness and the series' scales.

    Returns the resulting features and log marginal likelihood. For spatial inputs, it overwrites
    `p` and `b`.
    """
    if not len(process.times):
        _pad_precisions(rng, z, p, b)
    hyper, sigma = factor_state.hyper, factor_state.sigma
    features = _build_features(process, hyper[SCALE])
    evidence = compute_series_evidence(process, features, factor_state, p, b)

    old, hyper[SCALE] = hyper[SCALE], _propose_scale(rng, process, hyper[SCALE])
    new_features = _build_features(process, hyper[SCALE])
    new = compute_series_evidence(process, new_features, factor_state, p, b)
    prior = _compute_scale_log_prior(process, hyper[SCALE]) - _compute_scale_log_prior(process, old)
    if accept_proposal(rng, prior + sum_values(new) - sum_values(evidence)):
        features, evidence = new_features, new
    else:
        hyper[SCALE] = old

    old, hyper[ROUGHNESS] = hyper[ROUGHNESS], _propose_roughness(rng, hyper[ROUGHNESS], len(p))
    if compute_nugget_fraction(hyper[ROUGHNESS]) != compute_nugget_fraction(old):
        new = compute_series_evidence(process, features, factor_state, p, b)
        if accept_proposal(rng, sum_values(new) - sum_values(evidence)):
            evidence = new
        else:
            hyper[ROUGHNESS] = old

    if process.degrees_of_freedom > 0.0:  # Series are independent: one pass evaluates all.
        trial = np.empty(len(sigma))
        for index in range(len(sigma)):
            trial[index] = sigma[index] * math.exp(draw_symmetric_step(rng, 0.1, 1.0))
        new = compute_series_evidence(
            process, features, GPFactor(hyper, trial, factor_state.values), p, b
        )
        for index in range(len(sigma)):
            prior = _compute_sigma_log_prior(process, trial[index]) - _compute_sigma_log_prior(
                process, sigma[index]
            )
            if accept_proposal(rng, prior + new[index] - evidence[index]):
                sigma[index], evidence[index] = trial[index], new[index]
    return features, sum_values(evidence)


@jit_internal
def draw_values(
    rng: np.random.Generator,
    process: Process,
    features: Floats,
    factor_state: GPFactor,
    p: Floats,
    b: Floats,
    z: Floats,
) -> None:
    """Draw f with e integrated out, and then z."""
    nugget = compute_nugget_fraction(factor_state.hyper[ROUGHNESS])
    point_p, point_b, _ = _pool_rows(process, nugget, factor_state.sigma, p, b)
    if len(features):
        f = draw_state_space_values(rng, features, point_p, point_b)
    else:
        f = draw_low_rank_values(rng, process.bases, factor_state.hyper[SCALE], point_p, point_b)
    for point in range(len(f)):
        factor_state.values[point] = f[point]
    for row in range(len(z)):
        point = process.row_point[row]
        size = factor_state.sigma[process.point_series[point]]
        z[row] = size * math.sqrt(1.0 - nugget) * f[point]
        if nugget > 0.0:
            variance = 1.0 / (p[row] + 1.0 / (nugget * size * size))
            z[row] += variance * (b[row] - p[row] * z[row])
            z[row] += math.sqrt(variance) * rng.standard_normal()


@jit_kernel
def update_factor(
    rng: np.random.Generator,
    process: Process,
    factor_state: GPFactor,
    p: Floats,
    b: Floats,
    z: Floats,
) -> None:
    """Update `factor_state` and `z` in place. `p` and `b` may be overwritten."""
    features, _ = update_hyperparameters(rng, process, factor_state, p, b, z)
    draw_values(rng, process, features, factor_state, p, b, z)
