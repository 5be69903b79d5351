"""The predictive density of new rows under non-linear or discrete equations."""

from __future__ import annotations

from collections.abc import Callable

import numpy as np
from scipy.special import logsumexp

from slimbayes.data.chunks import iter_chunks
from slimbayes.data.column_types import CENSORED, CONTINUOUS
from slimbayes.data.schema import Dataset, Schema
from slimbayes.mcmc.parallel import check_cancelled
from slimbayes.mechanisms.equation import Equation
from slimbayes.mechanisms.space import SourceSpace
from slimbayes.numerics.arrays import Floats, Ints, Mask
from slimbayes.posterior import Posterior, Predictors
from slimbayes.predictive.equations import compute_low_discrepancy_order, get_score_units
from slimbayes.predictive.latent_proposal import propose_latents

# The draws for a complete row, and the draws and particles for one with missing cells or latents.
_DRAW_COUNT, _INCOMPLETE_DRAW_COUNT, _PARTICLE_COUNT = 64, 24, 48

#: Maps some rows of a dataset to the scores' prior means and sds: (draws, rows or 1, factors, 2).
FactorPrior = Callable[[Dataset, slice | Ints], Floats]


def compute_network_log_density(
    posterior: Posterior, dataset: Dataset, build_prior: Callable[[Ints], FactorPrior]
) -> tuple[Floats, Floats]:
    """Return each row's log density in the data's units, and its Monte Carlo standard error.

    `build_prior` returns the prior of the latent confounders under some pooled draws.
    """
    space, variable_count = posterior.space, dataset.values.shape[1]
    draws = np.resize(compute_low_discrepancy_order(posterior.n_draws), _DRAW_COUNT).tolist()
    networks = [
        [
            (j, posterior.get_equation(draw, j))
            for part in posterior.iter_generations(draw)
            for j in part
        ]
        for draw in draws
    ]
    log_density, error = np.empty((2, len(dataset.values)))
    is_complete = ~np.isnan(dataset.values).any(axis=1) & (not len(posterior.latent_sources))
    rng, subset = np.random.default_rng(posterior.seed), draws[:_INCOMPLETE_DRAW_COUNT]
    prior = build_prior(np.array(subset))
    for is_selected, copies in ((is_complete, 1), (~is_complete, _PARTICLE_COUNT)):
        selected = np.flatnonzero(is_selected)
        for chunk in iter_chunks(len(selected), copies * (variable_count + 200)):
            rows = selected[chunk]
            block = dataset.values[rows], dataset.intervened[rows], dataset.group[rows]
            if copies == 1:
                by_draw = _score_complete_rows(space, networks, *block)
            else:
                by_draw = np.array([
                    _filter_particles(rng, posterior, *each, *block)
                    for each in zip(subset, networks, prior(dataset, rows), strict=False)
                ])  # fmt: skip
            ratio = np.exp(by_draw - by_draw.max(axis=0))
            log_density[rows] = by_draw.max(axis=0) + np.log(ratio.mean(axis=0))
            error[rows] = ratio.std(axis=0, ddof=1) / ratio.mean(axis=0) / np.sqrt(len(ratio))
    return log_density + compute_continuous_log_jacobian(posterior.schema, dataset), error


def compute_continuous_log_jacobian(schema: Schema, dataset: Dataset) -> Floats:
    """Return `dataset.log_jacobian` without the cells that have a probability and no density."""
    log_jacobian = dataset.log_jacobian.copy()
    for j in np.flatnonzero(schema.column_types != CONTINUOUS):
        values = dataset.values[:, j]
        is_atom = ~np.isnan(values) & ~dataset.intervened[:, j]
        if schema.column_types[j] == CENSORED:
            is_atom &= (values <= schema.limits[j, 0] + 1e-9) | (
                values >= schema.limits[j, 1] - 1e-9
            )
        logarithm = schema.is_logged[j] * (values * schema.scale[j] + schema.center[j])
        log_jacobian[is_atom] += (np.log(schema.scale[j]) + logarithm)[is_atom]
    return log_jacobian


def _score_complete_rows(
    space: SourceSpace, networks: list[list[tuple[int, Equation]]], values: Floats,
    intervened: Mask, groups: Ints,
) -> Floats:  # fmt: skip
    features = space.compute_features(values, groups, np.arange(len(space.feature_map.knots)))
    by_draw = np.zeros((len(networks), len(values)))
    for total, equations in zip(by_draw, networks, strict=True):
        check_cancelled()
        for j, equation in equations:
            density = equation.compute_log_density(features, values[:, j])
            total += np.where(intervened[:, j], 0, density)
    return by_draw


def _filter_particles(
    rng: np.random.Generator, posterior: Posterior, draw: int,
    equations: list[tuple[int, Equation]], prior: Floats, values: Floats, intervened: Mask,
    groups: Ints,
) -> Floats:  # fmt: skip
    """Return the log of an unbiased estimate of each row's density, by sequential Monte Carlo.

    `equations` are in topological order. A missing cell is drawn from its equation, and an observed
    one weights the row's particles, which are then resampled. The latents are proposed given the
    whole row, so the weights of their children are carried to the end without resampling.
    """
    check_cancelled()
    (row_count, width), latent_sources = values.shape, posterior.latent_sources
    is_missing, total = np.isnan(values), np.zeros(row_count)
    is_scored = ~is_missing & ~intervened
    # A particle holds the variables, the latents and the carried log weight.
    particles = np.zeros((row_count, _PARTICLE_COUNT, width + len(latent_sources) + 1))
    particles[..., :width] = values[:, None]
    if len(latent_sources):
        center, scale = (unit[draw] for unit in get_score_units(posterior))
        mean, sd = np.broadcast_to(prior, (row_count, *prior.shape[1:])).transpose(2, 0, 1) * scale
        particles[..., width:-1], particles[..., -1] = propose_latents(
            rng, posterior, draw, equations, Predictors(values, groups, center + mean), is_scored,
            sd, _PARTICLE_COUNT,
        )  # fmt: skip
    for j, equation in equations:
        sources, column = equation.mechanism.sources, equation.column
        has_latent = np.isin(sources, latent_sources).any()
        is_uncertain = is_missing[:, sources[sources < width]].any(axis=1) | has_latent
        if len(rows := np.flatnonzero(is_scored[:, j] & ~is_uncertain)):
            features = posterior.compute_features(Predictors(values[rows], groups[rows]), sources)
            total[rows] += equation.compute_log_density(features, values[rows, j])
        if not len(rows := np.flatnonzero(is_missing[:, j] | (is_scored[:, j] & is_uncertain))):
            continue
        selected = particles[rows]
        flat, repeated = selected.reshape(-1, selected.shape[2]), rows.repeat(_PARTICLE_COUNT)
        predictors = Predictors(flat[:, :width], groups[repeated], flat[:, width:-1])
        features = posterior.compute_features(predictors, sources)
        if is_missing[:, j].any():
            drawn, is_set = equation.draw_values(rng, features), intervened[repeated, j]
            # A cell that was set to an unrecorded value is spread as its column is.
            drawn[is_set] = column.from_working(column.round_working(rng.normal(size=is_set.sum())))
            flat[:, j] = np.where(is_missing[repeated, j], drawn, flat[:, j])
        log_weight = equation.compute_log_density(features, flat[:, j]).reshape(len(rows), -1)
        log_weight[is_missing[rows, j]] = 0
        if has_latent:
            selected[..., -1] += log_weight
        else:
            log_mean = _compute_log_mean(log_weight)
            total[rows] += log_mean
            ancestors = _resample_systematically(rng, np.exp(log_weight - log_mean[:, None]))
            selected = selected[np.arange(len(rows))[:, None], ancestors]
        particles[rows] = selected
    return total + _compute_log_mean(particles[..., -1])


def _compute_log_mean(log_weight: Floats) -> Floats:
    """Return the log of each row's mean weight."""
    log_sum: Floats = logsumexp(log_weight, axis=1)
    return log_sum - np.log(log_weight.shape[1])


def _resample_systematically(rng: np.random.Generator, weight: Floats) -> Ints:
    """Return the ancestor of each particle, for (rows, particles) weights."""
    row_count, count = weight.shape
    offset = np.arange(row_count)[:, None]
    cumulative = weight.cumsum(axis=1) / weight.sum(axis=1, keepdims=True) + offset
    points = (np.arange(count) + rng.random((row_count, 1))) / count + offset
    ancestors: Ints = np.searchsorted(cumulative.ravel(), points) - offset * count
    return ancestors.clip(0, count - 1)
