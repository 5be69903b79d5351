"""Detection of duplicate columns, and of columns that are linear combinations of others."""

from __future__ import annotations

from functools import cache
from typing import NoReturn

import numpy as np
import pandas as pd
from scipy.linalg import cho_solve, lapack

from slimbayes.data.chunks import iter_chunks
from slimbayes.data.column_statistics import ColumnStatistics
from slimbayes.data.labels import format_label, format_labels
from slimbayes.data.moments import Moments, compute_moments
from slimbayes.numerics.arrays import Floats, Ints, Mask

# Fractions of a column's variance that regression on others leaves. The first covers rounding to
# single precision, and is far below the residual of the tightest causal chains.
_EXACT_RESIDUAL = 1e-10
_ROUNDED_TOTAL_RESIDUAL = 1e-3
_ROUNDED_DUPLICATE_RESIDUAL = 0.02
_MAX_CORRELATED_COLUMNS = 2_000
_MIN_ROWS_FOR_ROUNDING = 20
_MIN_VALUES_FOR_ROUNDING = 10
_MIN_NON_MODAL_CELLS = 10


def check_collinearity(
    values: Floats, statistics: ColumnStatistics, usable: Mask, names: pd.Index, is_wide: bool
) -> None:
    """Raise if a `usable` column duplicates another, in any unit, or is a weighted sum of others.

    If `is_wide`, sparse columns are exempt, since some of them are equal by chance.
    """
    if is_wide:
        non_modal_count = statistics.observed_count - statistics.mode_count
        usable = usable & (non_modal_count >= min(_MIN_NON_MODAL_CELLS, len(values) - 1))
    _check_exact_duplicates(values, statistics, usable, names)
    min_rows = min(int(usable.sum()) + 3, _MIN_ROWS_FOR_ROUNDING)
    if usable.sum() > _MAX_CORRELATED_COLUMNS or len(values) < min_rows:
        return
    moments = compute_moments(values, statistics, usable, min_rows)
    if moments is not None and len(moments.rows) >= usable.sum() + 3:
        _check_totals(values, moments, names)
    if moments is not None and len(moments.rows) >= _MIN_ROWS_FOR_ROUNDING:
        _check_rounded_duplicates(values, statistics, moments, names)


def _check_exact_duplicates(
    values: Floats, statistics: ColumnStatistics, usable: Mask, names: pd.Index
) -> None:
    """Duplicates have equal random projections, so sorting by one makes them adjacent."""
    candidates = np.flatnonzero(usable)
    projections = np.zeros((len(candidates), 3))
    rng = np.random.default_rng(0)
    for rows in iter_chunks(*values.shape):
        block = _standardize_columns(values[rows], statistics, candidates)
        projections += block.T @ rng.standard_normal((len(block), 3))
    sizes = abs(projections) / np.sqrt(len(values))
    order = np.argsort(sizes[:, 0], kind="stable")
    for lag in (1, 2, 3):
        differences = abs(sizes[order[lag:]] - sizes[order[:-lag]]).max(axis=1)
        for index in np.flatnonzero(differences < 5 * _EXACT_RESIDUAL**0.5):
            pair = np.sort(candidates[order[[index, index + lag]]])
            first, second = _standardize_columns(values, statistics, pair).T
            correlation = first @ second / statistics.observed_count[pair].max()
            if 1 - abs(correlation) < _EXACT_RESIDUAL / 2:
                _raise_dependence(names, pair[1], pair[:1])


def _standardize_columns(values: Floats, statistics: ColumnStatistics, indices: Ints) -> Floats:
    block = (values.take(indices, axis=1) - statistics.center[indices]) / statistics.scale[indices]
    block[np.isnan(block)] = 0
    return block


def _check_rounded_duplicates(
    values: Floats, statistics: ColumnStatistics, moments: Moments, names: pd.Index
) -> None:
    """Raise if two columns are linearly related up to the decimals that each was rounded to."""

    @cache
    def get_relative_step(index: int) -> float:
        column = values[moments.rows, moments.columns[index]]
        return _infer_rounding_step(column) / float(moments.sd[index])

    residual_variance = 1 - moments.correlation**2
    has_resolution = statistics.distinct_count[moments.columns] >= _MIN_VALUES_FOR_ROUNDING
    is_close = residual_variance < _ROUNDED_DUPLICATE_RESIDUAL
    for pair in np.argwhere(np.triu(is_close & np.outer(has_resolution, has_resolution), 1)):
        i, j = pair.tolist()
        tolerance = 1.25 * (get_relative_step(i) + get_relative_step(j))  # allows for slope error
        if residual_variance[i, j] <= tolerance**2 / 4:
            first, second = (
                values[np.ix_(moments.rows, moments.columns[pair])] / moments.sd[pair]
            ).T
            if np.ptp(second - moments.correlation[i, j] * first) <= tolerance:
                _raise_dependence(names, moments.columns[j], moments.columns[[i]])


def _infer_rounding_step(column: Floats) -> float:
    """The largest of 1, 0.1, ..., 1e-8 that divides every value; 0 if none does."""
    for decimals in range(9):
        if np.allclose(column, column.round(decimals), rtol=1e-14, atol=0):
            return 10.0**-decimals
    return 0.0


def _check_totals(values: Floats, moments: Moments, names: pd.Index) -> None:
    cholesky, failed_order = lapack.dpotrf(moments.correlation, lower=True)
    residuals = np.diag(cholesky)[: failed_order - 1 if failed_order else None] ** 2
    is_candidate = np.append(residuals, 0 if failed_order else 1) < _ROUNDED_TOTAL_RESIDUAL
    for index in np.flatnonzero(is_candidate):
        weights = cho_solve((cholesky[:index, :index], True), moments.correlation[:index, index])
        is_exact = index == len(residuals) or residuals[index] < _EXACT_RESIDUAL
        parts = np.flatnonzero(abs(weights) > (1e-4 if is_exact else 1e-2))
        slopes = weights[parts] * moments.sd[index] / moments.sd[parts]
        if is_exact or _is_rounded_total(values, moments.columns[[*parts, index]], slopes):
            _raise_dependence(names, moments.columns[index], moments.columns[parts])


def _is_rounded_total(values: Floats, indices: Ints, slopes: Floats) -> bool:
    """Whether the last column is a signed sum of the others, up to rounding."""
    if len(slopes) < 2 or not np.allclose(abs(slopes), 1, atol=0.02):
        return False
    cells = values.take(indices, axis=1)
    cells = cells[~np.isnan(cells).any(axis=1)]
    steps = [np.diff(np.unique(column)).min() for column in cells.T]
    return bool(np.ptp(cells @ np.append(np.sign(slopes), -1)) <= 1.001 * sum(steps))


def _raise_dependence(names: pd.Index, dependent: int, others: Ints) -> NoReturn:
    listed = format_labels(names[others])
    relation = (
        f"a duplicate of {listed}, up to its unit and rounding"
        if len(others) == 1
        else f"an exact linear combination of {listed} (a total, or fractions that sum to 1)"
    )
    raise ValueError(
        f"Column {format_label(names[dependent])} is {relation}, so their effects are not "
        "identifiable. Leave one of these columns out (--ignore)."
    )
