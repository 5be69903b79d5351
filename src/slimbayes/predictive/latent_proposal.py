"""Importance sampling of a network's latent confounders, given the observed cells of new rows."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from slimbayes.likelihoods.gaussian_mixture import HALF_LOG_TAU
from slimbayes.mechanisms.columns import Column
from slimbayes.mechanisms.equation import CONSTANT_BASIS, ContinuousEquation, Equation, Mechanism
from slimbayes.numerics.arrays import Floats, Mask, Singles
from slimbayes.posterior import Posterior, Predictors

# The proposal is a defensive mixture (Hesterberg 1995) of the prior, with this weight, and of a
# Gaussian approximation of the posterior, whose sd is inflated by this factor.
_PRIOR_WEIGHT, _SD_INFLATION = 0.25, 1.3


def propose_latents(
    rng: np.random.Generator, posterior: Posterior, draw: int,
    equations: Sequence[tuple[int, Equation]], predictors: Predictors, is_scored: Mask,
    prior_sd: Floats, count: int,
) -> tuple[Floats, Floats]:  # fmt: skip
    """Return (rows, count, latents) particles, and the log of their prior over their proposal.

    `predictors.scores` and `prior_sd` are the (rows, latents) moments of the latents' prior, and
    `is_scored` marks the cells that have a likelihood.
    """
    prior_mean = predictors.scores
    assert prior_mean is not None
    gradient, precision = _expand_likelihood(posterior, equations, predictors, is_scored)
    precision = precision * prior_sd[:, None] * prior_sd[..., None] + np.eye(prior_sd.shape[1])
    mode = np.linalg.solve(precision, (gradient * prior_sd)[..., None]).swapaxes(1, 2)
    factor = np.linalg.cholesky(precision) / _SD_INFLATION

    particles = mode + rng.standard_normal((len(mode), count, mode.shape[2])) @ np.linalg.inv(
        factor
    )
    prior_count, log_prior = round(_PRIOR_WEIGHT * count), np.zeros(particles.shape[:2])
    constant = np.ones((1, log_prior.size), np.float32)
    for latent in range(mode.shape[2]):
        prior, values = _create_prior(posterior, draw, latent), particles[..., latent]
        drawn = prior.draw_values(rng, np.ones((1, len(mode) * prior_count), np.float32))
        values[:, :prior_count] = drawn.reshape(-1, prior_count)
        log_prior += prior.compute_log_density(constant, values.ravel()).reshape(-1, count)
    log_gaussian = -(0.5 * np.square((particles - mode) @ factor) + HALF_LOG_TAU).sum(axis=2)
    log_gaussian += np.log(np.diagonal(factor, axis1=1, axis2=2)).sum(axis=1, keepdims=True)
    log_weight = -np.logaddexp(
        np.log(prior_count / count), np.log1p(-prior_count / count) + log_gaussian - log_prior
    )
    return prior_mean[:, None] + prior_sd[:, None] * particles, log_weight


def _create_prior(posterior: Posterior, draw: int, latent: int) -> Equation:
    """Return the distribution of a standardised latent, which is Gaussian under a GP prior."""
    has_mixture = "factor_shape" in posterior.draws
    index = posterior.get_draw("factor_shape", draw)[latent] if has_mixture else 0
    mechanism = Mechanism(np.zeros(0, np.int64), CONSTANT_BASIS)
    return ContinuousEquation(Column(), mechanism, np.zeros(2), posterior.get_mixture(index))


def _expand_likelihood(
    posterior: Posterior, equations: Sequence[tuple[int, Equation]], predictors: Predictors,
    is_scored: Mask,
) -> tuple[Floats, Floats]:  # fmt: skip
    """Return each row's gradient and information in the latents, with any noise taken as Gaussian.

    A cell with a missing parent is skipped.
    """
    sources = np.arange(len(posterior.space.feature_map.knots))
    features, count = posterior.compute_features(predictors, sources), len(posterior.latent_sources)
    gradient, information = (
        np.zeros((len(is_scored), count)),
        np.zeros((len(is_scored), count, count)),
    )
    for j, equation in equations:
        latents = equation.mechanism.mean_basis.pairs[:, 0] - (len(features) - count)
        if len(terms := np.flatnonzero(latents >= 0)):
            loading = np.bincount(latents[terms], equation.coefficients[terms], count)
            rows = is_scored[:, j] & np.isfinite(equation.compute_predictors(features)[0])
            slope, precision = _differentiate_log_density(
                equation, features.compress(rows, axis=1), predictors.values[rows, j]
            )
            gradient[rows] += slope[:, None] * loading
            information[rows] += precision[:, None, None] * np.outer(loading, loading)
    return gradient, information


def _differentiate_log_density(
    equation: Equation, features: Singles, values: Floats
) -> tuple[Floats, Floats]:
    """Return the first derivative in the predictor, and minus the second."""
    if isinstance(equation, ContinuousEquation):
        location, scale = equation.compute_location_scale(features)
        return (equation.column.to_working(values) - location) / scale**2, scale**-2.0
    gradient, precision = equation.column.compute_intervals(values).compute_gradient(
        equation.compute_predictors(features)[0], np.exp(equation.coefficients[-1])
    )
    return gradient, precision.clip(min=0)
