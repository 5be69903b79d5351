"""Measures of dependence: mutual information of ranks, and serial correlation.

Arrays have shape (variables, rows), with NaN for a missing value.
"""

from __future__ import annotations

import numpy as np
from numpy.typing import NDArray
from scipy.special import ndtri, xlogy

from slimbayes.numerics.arrays import Floats, Ints

Codes = NDArray[np.uint8]

FALSE_POSITIVE_RATE = 0.004  # family-wise, for each kind of discrepancy
_MIN_SERIAL_CORRELATION = 0.2
# Long enough for most serial correlation to decay, and too short for the trend of a sorted table.
_REFERENCE_LAG = 16


def compute_critical_z(n_tests: int) -> float:
    """Return the Bonferroni critical z for `n_tests` two-sided tests at `FALSE_POSITIVE_RATE`."""
    return float(-ndtri(FALSE_POSITIVE_RATE / (2 * max(n_tests, 1))))


def compute_quantiles(values: Floats, levels: Floats) -> Floats:
    """Return the (variables, levels) empirical quantiles of the observed values."""
    observed_count = np.count_nonzero(values == values, axis=1)
    indices = (observed_count[:, None] * levels).astype(np.int64).clip(max=values.shape[1] - 1)
    return np.take_along_axis(np.sort(values, axis=1), indices, axis=1)


def bin_ranks(values: Floats, n_bins: int = 4) -> Codes:
    """Return quantile bin indices from 0. Ties share a bin, and NaN gets the index `n_bins`."""
    codes = np.isnan(values).view(np.uint8) * np.uint8(n_bins)
    for threshold in compute_quantiles(values, np.arange(1, n_bins) / n_bins).T:
        codes += values >= threshold[:, None]
    return codes


def tabulate_ranks(first: Codes, second: Codes) -> Ints:
    """Return the 4 x 4 contingency table of each pair of series of quartile indices."""
    cells = 5 * first + second + 25 * np.arange(len(first))[:, None]
    return np.bincount(cells.ravel(), minlength=25 * len(first)).reshape(-1, 5, 5)[:, :4, :4]


def compute_mutual_information(tables: Ints) -> Floats:
    """Return the mutual information of each contingency table, in nats.

    Under independence, 2n times this is asymptotically chi-squared with at most 9 degrees of
    freedom (the G-test).
    """
    joint = tables / tables.sum(axis=(1, 2), keepdims=True).clip(min=1)
    independent = joint.sum(axis=1, keepdims=True) * joint.sum(axis=2, keepdims=True)
    information: Floats = (xlogy(joint, joint) - xlogy(joint, independent)).sum(axis=(1, 2))
    return information


def estimate_serial_correlation(residuals: Floats, values: Floats) -> Floats:
    """Return 1 - g(1) / g(16) for each series, where g is the variogram of standardised residuals.

    For a stationary series this approximates the lag-1 autocorrelation; for independent rows its
    standard error is at most sqrt(2 / rows). Sorting a table by a column adds a slow trend that
    affects both lags equally. A series with nearly monotonic `values` is a sort key and gets 0.
    """
    lag = min(_REFERENCE_LAG, residuals.shape[1] // 5)
    if lag < 2:
        return np.zeros(len(residuals))
    clipped = residuals.clip(-3, 3)
    at_lag_one, at_reference_lag = (
        _compute_mean_square_difference(clipped, 1),
        _compute_mean_square_difference(clipped, lag),
    )
    differences = np.diff(values, axis=1)
    rises, falls = (differences > 0).sum(axis=1), (differences < 0).sum(axis=1)
    # The 10:1 ratio admits a secondary sort key, which restarts at each value of the primary.
    is_sort_key = 10 * np.minimum(rises, falls) <= np.maximum(rises, falls)
    is_valid = ~is_sort_key & (at_lag_one > 0) & (at_reference_lag > 0)
    return np.where(is_valid, 1 - at_lag_one / np.where(is_valid, at_reference_lag, 1.0), 0.0)


def detect_serial_correlation(residuals: Floats, values: Floats) -> Floats:
    """Return each series' serial correlation if it is significant and above 0.2, and 0 otherwise.

    `residuals` are standardised and in row order; `values` are the variables that they belong to.
    """
    correlation = estimate_serial_correlation(residuals, values)
    pair_count = np.count_nonzero(~np.isnan(np.diff(residuals, axis=1)), axis=1)
    is_significant = correlation * np.sqrt(pair_count / 2) > compute_critical_z(len(correlation))
    return np.where(is_significant & (correlation > _MIN_SERIAL_CORRELATION), correlation, 0.0)


def compute_effective_sample_fraction(correlation: Floats) -> Floats:
    """Return effective rows / rows for a regression between AR(1) series of this `correlation`."""
    square = correlation.clip(0, 0.99) ** 2
    return (1 - square) / (1 + square)


def _compute_mean_square_difference(values: Floats, lag: int) -> Floats:
    differences = values[:, lag:] - values[:, :-lag]
    is_missing = np.isnan(differences)
    differences[is_missing] = 0
    observed_count = differences.shape[1] - np.count_nonzero(is_missing, axis=1)
    mean: Floats = np.einsum("ij,ij->i", differences, differences) / observed_count.clip(min=1)
    return mean
