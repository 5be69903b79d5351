"""Load the noise mixtures of a named family, with their prior and lookup tables."""

from __future__ import annotations

import csv
from functools import cache
from pathlib import Path

import numpy as np

from slimbayes.likelihoods.gaussian_mixture import (
    BINS,
    FINE_BINS,
    HALF_LOG_TAU,
    KNOT_LIMIT,
    MOVE_TAIL_PROBABILITY,
    TAIL_PROBABILITY,
    MixtureTable,
)
from slimbayes.numerics.arrays import Floats, Ints, Singles

FAMILIES = ("adaptive", "laplace", "student", "gaussian")
_GAUSSIAN_PRIOR_PROBABILITY = 0.5
_KNOTS, _FINE_KNOTS = (
    2 * compressed / (1 - np.abs(compressed))
    for compressed in (np.linspace(-KNOT_LIMIT, KNOT_LIMIT, count) for count in (BINS, FINE_BINS))
)


@cache
def load_mixture_table(family: str) -> MixtureTable:
    """Return the mixtures of `family`. Index 0 is the Gaussian, even where its prior is 0."""
    if family not in FAMILIES:
        raise ValueError(f"Unknown distribution {family!r}; expected one of {', '.join(FAMILIES)}.")
    weight, mean, sd = _standardize_mixtures(_read_mixtures(family))
    non_gaussian_count = len(weight) - 1
    gaussian_probability = {"adaptive": _GAUSSIAN_PRIOR_PROBABILITY, "gaussian": 1.0}.get(
        family, 0.0
    )
    with np.errstate(divide="ignore"):
        log_prior = np.log(
            [
                gaussian_probability,
                *np.full(
                    non_gaussian_count, (1 - gaussian_probability) / max(non_gaussian_count, 1)
                ),
            ]
        )
    return tabulate_mixtures(weight, mean, sd, log_prior)


def tabulate_mixtures(weight: Floats, mean: Floats, sd: Floats, log_prior: Floats) -> MixtureTable:
    """Compute the kernels' lookup tables from parameters of shape (mixtures, components)."""
    mixture, knots = (weight, mean, sd), _KNOTS[:, None]
    log_density, responsibility = _evaluate_mixtures(knots, *mixture)
    slope = (responsibility * (knots[..., None] - mean) / sd**2).sum(axis=2)
    mass = np.exp(log_density) * np.gradient(knots, axis=0)
    mass /= mass.sum(axis=0)
    scale_score = slope * knots - 1
    location_information, scale_information, cross_information = (
        (mass * f).sum(axis=0) for f in (slope**2, scale_score**2, slope * scale_score)
    )

    # Working weight: the expected component precision, times the observed information fraction.
    missing_fraction = np.maximum(1 - location_information / (weight / sd**2).sum(axis=1), 0)
    curvature = (responsibility / sd**2).sum(axis=2) * (1 - missing_fraction)
    cdf = mass.cumsum(axis=0) - mass / 2
    center, spread, matched_log_density = _match_quantiles(mixture, cdf, TAIL_PROBABILITY)
    tail_center, tail_spread, tail_log_density = _match_quantiles(
        mixture, cdf, MOVE_TAIL_PROBABILITY
    )
    fine_log_density = _evaluate_mixtures(_FINE_KNOTS[:, None], *mixture)[0]
    return MixtureTable(
        weight=np.ascontiguousarray(weight),
        mean=np.ascontiguousarray(mean),
        sd=np.ascontiguousarray(sd),
        log_prior=np.ascontiguousarray(log_prior),
        table=_correct_interpolation_bias(log_density),
        slope=np.ascontiguousarray(slope.T, np.float32),
        curvature=np.ascontiguousarray(curvature.T, np.float32),
        scale_information=np.maximum(
            scale_information - (mass * curvature * knots**2).sum(axis=0), 0.2
        ),
        quantile_center=center,
        quantile_spread=spread,
        matched_log_density=matched_log_density,
        information=location_information,
        mirror=_find_mirror_images(log_density),
        log_occam_factor=0.5
        * np.log((location_information * scale_information - cross_information**2) / 2),
        tail_center=tail_center,
        tail_spread=tail_spread,
        tail_log_density=tail_log_density,
        log_information=np.log(location_information),
        scale_precision=np.sqrt(scale_information - cross_information**2 / location_information),
        location_slope=-cross_information / location_information,
        fine_log_density=_correct_interpolation_bias(fine_log_density).T.copy(),
        tail_precision=np.where(weight > 0, sd, 0).max(axis=1) ** -2.0,
    )


def tabulate_log_densities(weight: Floats, mean: Floats, sd: Floats) -> Singles:
    """Return only the field `table` of `tabulate_mixtures`."""
    return _correct_interpolation_bias(_evaluate_mixtures(_KNOTS[:, None], weight, mean, sd)[0])


def _find_mirror_images(log_density: Floats) -> Ints:
    """Return, for each mixture, the one whose reflected log density is nearest to its own."""
    squared_norms = (log_density**2).sum(axis=0)
    return np.asarray((squared_norms - 2 * log_density.T @ log_density[::-1]).argmin(axis=1))


def _match_quantiles(
    mixture: tuple[Floats, Floats, Floats], cdf: Floats, level: float
) -> tuple[Floats, Floats, Singles]:
    """Return the centre and half-width of two quantiles, and the log density in those units."""
    low, high = np.transpose([np.interp((level, 1 - level), column, _KNOTS) for column in cdf.T])
    center, spread = (high + low) / 2, (high - low) / 2
    log_density = _evaluate_mixtures(center + spread * _KNOTS[:, None], *mixture)[0]
    return center, spread, _correct_interpolation_bias(log_density + np.log(spread))


def _evaluate_mixtures(
    values: Floats, weight: Floats, mean: Floats, sd: Floats
) -> tuple[Floats, Floats]:
    """Return the log density and the component responsibilities at (knots, mixtures) `values`."""
    # The components are the first axis, since NumPy reduces a short last axis slowly.
    weight, mean, sd = (np.ascontiguousarray(each.T)[:, None] for each in (weight, mean, sd))
    terms = np.square((values - mean) / sd)
    terms *= -0.5
    with np.errstate(divide="ignore"):
        terms += np.log(weight / sd) - HALF_LOG_TAU
    maximum = terms.max(axis=0)
    terms -= maximum
    total = np.exp(terms, out=terms).sum(axis=0)
    terms /= total
    return maximum + np.log(total), np.moveaxis(terms, 0, 2)


def _correct_interpolation_bias(log_density: Floats) -> Singles:
    """Subtract the mean error of linear interpolation, a twelfth of the second difference."""
    second_difference = np.pad(np.diff(log_density, 2, axis=0), ((1, 1), (0, 0)))
    return np.ascontiguousarray(log_density - second_difference / 12, np.float32)


def _read_mixtures(family: str) -> Floats:
    """Return the weights, means and sds of `family`, with shape (mixtures, 3, components)."""
    with Path(__file__).with_name("mixtures.csv").open(encoding="utf-8") as file:
        header, *rows = csv.reader(file)
    gaussian = np.zeros((3, (len(header) - 2) // 3))
    gaussian[0, 0], gaussian[2] = 1, 1
    mixtures = [gaussian]
    for row_family, _, *numbers in rows:
        if family in ("adaptive", row_family):
            mixtures.append(np.array(numbers, float).reshape(3, -1))
            if row_family == "skewed":
                mixtures.append(mixtures[-1] * [[1], [-1], [1]])
    return np.array(mixtures)


def _standardize_mixtures(mixtures: Floats) -> tuple[Floats, Floats, Floats]:
    weight, mean, sd = mixtures.transpose(1, 0, 2)
    weight = weight / weight.sum(axis=1, keepdims=True)
    mean = mean - (weight * mean).sum(axis=1, keepdims=True)
    total_sd = np.sqrt((weight * (mean**2 + sd**2)).sum(axis=1, keepdims=True))
    return weight, mean / total_sd, sd / total_sd
