"""Test statistics of the residuals, compared with their posterior predictive distributions.

A discrepancy must be significant after a multiplicity correction and also exceed a minimum effect
size, because with many rows every model is rejected.
"""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np
from scipy.special import chdtrc, ndtr, ndtri

from slimbayes.numerics.arrays import Floats, Ints, Mask
from slimbayes.posterior import Posterior
from slimbayes.predictive.dependence import (
    bin_ranks,
    compute_critical_z,
    compute_mutual_information,
    compute_quantiles,
    tabulate_ranks,
)
from slimbayes.predictive.residuals import Residuals

LEVELS = np.array([1, 2.5, 5, 10, 20, 30, 40, 50, 60, 70, 80, 90, 95, 97.5, 99]) / 100
N_BINS = 8

_MIN_ROWS = 40
_MIN_MUTUAL_INFORMATION = 0.01  # nats, as for a correlation of 0.14
_MIN_CORRELATION = 0.1
_MIN_CDF_DISTANCE = 0.15  # in units of sqrt(p (1 - p)): 7.5 points at the median, 1.5 at the 99th
_MIN_QUANTILE_DISTANCE = 0.25  # noise standard deviations
_GRID = np.sinh(np.linspace(-3.2, 3.2, 161))


@dataclass(frozen=True)
class EdgeDiscrepancies:
    """The dependence of residuals on a predictor: a parent, or (index -1) all factor terms."""

    predictor: Ints
    variable: Ints
    z: Floats
    is_nonlinear: Mask
    is_heteroscedastic: Mask


def compute_tolerated_information(posterior: Posterior) -> float:
    """Return the dependence, in nats per row, that tempering is expected to leave in residuals.

    It is the penalty of one edge in a sparse graph, divided by the tempered row count. A tempered
    draw may omit or reverse an edge that explains less. Without tempering the result is 0.
    """
    temperature = float(posterior.summary.get("temperature", 1.0))
    if temperature <= float(posterior.summary.get("autocorrelation_time", 1.0)):
        return 0.0
    row_count = max(posterior.n_rows / temperature, 1.0)
    return float(np.log(np.sqrt(row_count) * len(posterior.schema.names)) / row_count)


def compute_edge_discrepancies(
    residuals: Residuals, n_effective: Floats, tolerated_information: float
) -> EdgeDiscrepancies:
    """Apply the G-test to each edge or, in a graph without edges, to each fitted value."""
    if len(residuals.child):
        predictor, variable = residuals.parent, residuals.child
        predictor_bins = bin_ranks(residuals.values)[predictor]
    else:
        variable = np.flatnonzero(residuals.has_predictor)
        predictor, predictor_bins = (
            np.full(len(variable), -1),
            bin_ranks(residuals.fitted[variable]),
        )
    tables = tabulate_ranks(predictor_bins, bin_ranks(residuals.noise)[variable])
    information, count = compute_mutual_information(tables), n_effective[variable]
    is_testable = residuals.follows_noise_distribution[variable] & (count >= _MIN_ROWS)
    # Small expected counts inflate the statistic; Williams' correction for 4 x 4 tables is 25 / 6n.
    statistic = 2 * count * information.clip(min=0) / (1 + 4.2 / count.clip(min=1))
    z = np.where(is_testable, -ndtri(chdtrc(9, statistic).clip(min=1e-300) / 2), 0.0)
    min_information = max(_MIN_MUTUAL_INFORMATION, tolerated_information)
    is_discrepant = (z > compute_critical_z(len(z))) & (information > min_information)
    location_variation, scale_variation = (
        _compute_contrast_variation(tables, np.array(contrast))
        for contrast in ([-3, -1, 1, 3], [1, -1, -1, 1])
    )
    # 5 and 1 are the variances of the two contrasts. The mean of a variable with levels determines
    # its variance, so any misfit of it is one of the mean.
    is_nonlinear = (location_variation / 5 > scale_variation) | residuals.has_levels[variable]
    return EdgeDiscrepancies(
        predictor, variable, z, is_discrepant & is_nonlinear, is_discrepant & ~is_nonlinear
    )


def _compute_contrast_variation(tables: Ints, contrast: Ints) -> Floats:
    """Return the sum of squares of a residual-quartile `contrast` between predictor quartiles."""
    sums, counts = tables @ contrast, tables.sum(axis=2).clip(min=1)
    variation: Floats = (sums**2 / counts).sum(axis=1) - sums.sum(axis=1) ** 2 / counts.sum(axis=1)
    return variation


@dataclass(frozen=True)
class PairDiscrepancies:
    """The most dependent pairs of residuals in descending order, and how many are discrepant."""

    first: Ints
    second: Ints
    correlation: Floats
    n_discrepant: int


def compute_pair_discrepancies(
    residuals: Residuals, sample_fraction: Floats, include_magnitudes: bool,
    tolerated_information: float, n_kept: int = 20,
) -> PairDiscrepancies:  # fmt: skip
    """Test the correlations of the residuals and, optionally, of their absolute values.

    A network absorbs a latent confounder into extra edges, which leave the residuals uncorrelated.
    Unless all noise is Gaussian, their magnitudes remain dependent.
    """
    size = len(sample_fraction)
    clipped = residuals.noise.astype(np.float32).clip(-3, 3)
    is_observed = ~np.isnan(clipped)
    features = _standardize_series(clipped, is_observed)
    if include_magnitudes:
        magnitudes = (
            _standardize_series(np.abs(clipped), is_observed)
            * residuals.follows_noise_distribution[:, None]
        )
        features = np.vstack([features, magnitudes])
    counts = is_observed.astype(np.float32)
    pair_count = (
        counts @ counts.T if not is_observed.all() else counts[:1].sum(keepdims=True)
    ).clip(min=1)
    blocks = (
        (features @ features.T)
        .reshape(1 + include_magnitudes, size, 1 + include_magnitudes, size)
        .swapaxes(1, 2)
    )
    blocks = blocks.reshape(-1, size, size) / pair_count
    if include_magnitudes:
        blocks[1:] *= np.outer(
            residuals.follows_noise_distribution, residuals.follows_noise_distribution
        )
    strength = np.abs(blocks).max(axis=0)
    n_effective = pair_count * np.sqrt(np.outer(sample_fraction, sample_fraction))
    z = np.triu(strength * np.sqrt(n_effective), 1)
    critical_z = compute_critical_z(len(blocks) * size * (size - 1) // 2)
    # The mean of a product of skewed values has a long tail (Cornish-Fisher, skewness 2).
    is_discrepant = z > critical_z + critical_z**2 / (3 * np.sqrt(n_effective))
    is_discrepant &= strength > max(
        _MIN_CORRELATION, np.sqrt(-np.expm1(-2 * tolerated_information))
    )
    rank = (z + 1e3 * is_discrepant).ravel()
    n_kept = min(n_kept, int(np.count_nonzero(rank)))
    strongest = np.argpartition(-rank, n_kept)[:n_kept]
    first, second = np.divmod(strongest[np.argsort(-rank[strongest])], size)
    return PairDiscrepancies(
        first, second, blocks[0, first, second].astype(float), int(is_discrepant.sum())
    )


def _standardize_series(values: np.ndarray, is_observed: Mask) -> np.ndarray:
    """Scale each series to mean 0 and variance 1 over its observed cells; set the others to 0."""
    count = is_observed.sum(axis=1, keepdims=True, dtype=np.float32).clip(min=1)
    filled = np.where(is_observed, values, 0)
    filled -= is_observed * (filled.sum(axis=1, keepdims=True) / count)
    return filled / np.sqrt(np.square(filled).sum(axis=1, keepdims=True) / count + 1e-8)


@dataclass(frozen=True)
class NoiseDiscrepancies:
    """Each residual's quantiles at `LEVELS`, and those of its fitted noise distribution."""

    observed: Floats
    expected: Floats
    lower: Floats
    upper: Floats
    z: Floats
    is_discrepant: Mask
    is_gaussian: Mask


def compute_noise_discrepancies(
    posterior: Posterior, residuals: Residuals, n_effective: Floats
) -> NoiseDiscrepancies:
    """Compare each residual's quantiles with their 95% posterior predictive band."""
    observed = compute_quantiles(residuals.noise, LEVELS)
    binomial_sd, sqrt_n = np.sqrt(LEVELS * (1 - LEVELS)), np.sqrt(n_effective.clip(min=1))
    band = LEVELS + np.array([0, -1.96, 1.96])[:, None, None] * binomial_sd / sqrt_n[:, None]
    predicted, probabilities = np.empty(band.shape), np.empty(observed.shape)
    mixture_indices, inverse = np.unique(residuals.mixture_index, return_inverse=True)
    cdfs, band = _tabulate_cdfs(posterior, mixture_indices), band.clip(1e-4, 1 - 1e-4)
    for index, cumulative in enumerate(cdfs):
        predicted[:, inverse == index] = np.interp(band[:, inverse == index], cumulative, _GRID)
    aligned = _align_quantiles(observed, predicted[0])
    for index, cumulative in enumerate(cdfs):
        probabilities[inverse == index] = np.interp(aligned[inverse == index], _GRID, cumulative)
    # Where the density is steep, a small error in a quantile is a large one in probability.
    distance = np.minimum(np.abs(observed - predicted[0]), np.abs(aligned - predicted[0]))
    cdf_distance = _compute_cdf_distance(
        np.where(distance > _MIN_QUANTILE_DISTANCE, probabilities, LEVELS)
    )
    z = np.where(
        residuals.follows_noise_distribution & (n_effective >= _MIN_ROWS),
        cdf_distance * sqrt_n,
        0.0,
    )
    is_discrepant = (z > compute_critical_z(observed.size)) & (cdf_distance > _MIN_CDF_DISTANCE)
    is_gaussian = _compute_cdf_distance(ndtr(aligned)) * sqrt_n < compute_critical_z(len(LEVELS))
    return NoiseDiscrepancies(
        observed, predicted[0], predicted[1], predicted[2], z, is_discrepant, is_gaussian
    )


def _align_quantiles(observed: Floats, expected: Floats) -> Floats:
    """Match location and scale to `expected`, removing the draw's sampling error in those two."""
    deciles = np.searchsorted(LEVELS, [0.1, 0.9])
    rescaled = observed * np.diff(expected[:, deciles]) / np.diff(observed[:, deciles]).clip(1e-9)
    aligned: Floats = rescaled - np.median(rescaled - expected, axis=1, keepdims=True)
    return aligned


def _compute_cdf_distance(probabilities: Floats) -> Floats:
    """Return max |probabilities - LEVELS| on the arcsine scale (standard error 1 / sqrt(n))."""
    cdf_distance: Floats = 2 * np.abs(
        np.arcsin(np.sqrt(probabilities)) - np.arcsin(np.sqrt(LEVELS))
    ).max(axis=1)
    return cdf_distance


def _tabulate_cdfs(posterior: Posterior, mixture_indices: Ints) -> Floats:
    if not mixture_indices.any():
        return np.asarray(ndtr(_GRID))[None]
    weight, mean, sd = (
        posterior.summary.variables[f"shape_{part}"].values[mixture_indices, :, None]
        for part in ("weight", "mean", "sd")
    )
    cumulative: Floats = (weight * ndtr((_GRID - mean) / sd.clip(min=1e-9))).sum(axis=1)
    return cumulative


def bin_residuals(residuals: Residuals) -> tuple[Floats, Floats, Floats]:
    """Return the mean fitted value and the residual mean and sd, in bins of the fitted value."""
    fitted = np.where(np.isnan(residuals.noise), np.nan, residuals.fitted)
    size = len(fitted)
    cells = (bin_ranks(fitted, N_BINS) + (N_BINS + 1) * np.arange(size)[:, None]).ravel()

    def sum_by_bin(values: Floats | None) -> Floats:
        sums = np.bincount(cells, None if values is None else values.ravel(), size * (N_BINS + 1))
        return sums.reshape(size, -1)[:, :N_BINS].astype(float)

    count = sum_by_bin(None)
    count[(count == 0) | ~residuals.has_predictor[:, None]] = np.nan
    mean = sum_by_bin(residuals.noise) / count
    variance = sum_by_bin(residuals.noise**2) / count - mean**2
    return sum_by_bin(fitted) / count, mean, np.sqrt(variance.clip(min=0))
