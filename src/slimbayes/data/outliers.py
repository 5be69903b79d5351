"""Detection of outlying cells and rows, which would dominate a fit.

Distance in standard deviations is no criterion, since heavy tails produce large distances too. An
outlier lies beyond a spacing that the tail of the other rows, in its direction, does not explain.
"""

from __future__ import annotations

from collections.abc import Callable

import numpy as np
import pandas as pd

from slimbayes.data.chunks import iter_chunks
from slimbayes.data.column_statistics import ColumnStatistics, compute_column_statistics
from slimbayes.data.labels import format_labels, format_row
from slimbayes.data.moments import compute_moments
from slimbayes.data.tails import MAX_OUTLIERS, count_tail_outliers, find_tail_outliers
from slimbayes.exceptions import Finding
from slimbayes.numerics.arrays import Floats, Ints, Mask

# Significance levels of the tests.
_CELL_LEVEL = 0.003  # divided by the number of columns
_NORM_LEVEL = 0.002
_MAHALANOBIS_LEVEL = 0.01
_PROJECTION_LEVEL = 0.0005
_MIN_COLUMNS_FOR_NORM = 3
_MIN_ROWS_PER_COLUMN = 3
_MAX_PRODUCTS = 2e10  # rows x variables², above which the covariance takes seconds
_RIDGE = 1e-9
_MAX_LISTED_ROWS = 5

#: {row: its outlying columns, or None for the whole row}.
Outliers = dict[int, list[int] | None]


def mask_outliers(
    values: Floats, is_maskable: Mask, group: Ints, intervened: Mask
) -> tuple[Outliers, ColumnStatistics]:
    """Set outliers in the `is_maskable` columns to NaN; return them and the new statistics."""
    outliers: Outliers = {}
    statistics = compute_column_statistics(values)
    detectors: list[Callable[[], Outliers]] = [
        lambda: _detect_by_column(values, statistics, is_maskable),
        lambda: _detect_by_norm(values, statistics, is_maskable, outliers),
        lambda: _detect_by_mahalanobis(values, statistics, is_maskable),
    ]
    for detect in detectors:
        detected = _drop_design_effects(detect(), group, intervened)
        for row, columns in detected.items():
            earlier = outliers.get(row, [])
            outliers[row] = None if columns is None or earlier is None else [*earlier, *columns]
            values[row, is_maskable if columns is None else columns] = np.nan
        if detected:
            statistics = compute_column_statistics(values)
    return outliers, statistics


def _drop_design_effects(outliers: Outliers, group: Ints, intervened: Mask) -> Outliers:
    """Exempt the rows of a group or intervention so small that its effect resembles an error."""
    if not outliers:
        return outliers
    sizes = np.bincount(group + 1)
    is_shifted = 2 * np.bincount(group[list(outliers)] + 1, minlength=len(sizes)) > sizes
    is_rare_target = intervened.sum(axis=0) <= 2 * MAX_OUTLIERS
    return {
        row: columns
        for row, columns in outliers.items()
        if not is_shifted[group[row] + 1] and not (intervened[row] & is_rare_target).any()
    }


def _detect_by_column(values: Floats, statistics: ColumnStatistics, is_maskable: Mask) -> Outliers:
    counts = _count_outliers(statistics, _CELL_LEVEL / values.shape[1]) * is_maskable
    outliers: dict[int, list[int]] = {}
    for column in np.flatnonzero(counts):
        distance = abs(values[:, column] - statistics.median[column])
        for row in np.flatnonzero(distance > statistics.largest_distances[column, counts[column]]):
            outliers.setdefault(int(row), []).append(int(column))
    max_cells = max(2, values.shape[1] // 10)
    return {row: None if len(cells) > max_cells else cells for row, cells in outliers.items()}


def _count_outliers(statistics: ColumnStatistics, level: float) -> Ints:
    return count_tail_outliers(
        statistics.largest_distances, statistics.quartile_range, statistics.observed_count, level
    )


def _detect_by_norm(
    values: Floats, statistics: ColumnStatistics, is_maskable: Mask, known: Outliers
) -> Outliers:
    """Rows that are extreme in many columns together, though not significantly in any one."""
    usable = is_maskable & ~statistics.is_discrete & ~statistics.is_constant
    usable &= statistics.quartile_range > 0
    if usable.sum() < _MIN_COLUMNS_FOR_NORM:
        return {}

    def standardize_rows(rows: slice | Ints) -> Floats:
        block = np.compress(usable, values[rows], axis=1) - statistics.median[usable]
        block /= statistics.quartile_range[usable]
        block[np.isnan(block)] = 0
        return block

    chunks = list(iter_chunks(*values.shape))
    norms = np.concatenate([np.linalg.norm(standardize_rows(chunk), axis=1) for chunk in chunks])
    candidates = find_tail_outliers(norms, _NORM_LEVEL)
    max_inlier_norm = np.delete(norms, [*candidates, *known]).max(initial=0)
    # A row with one outlying cell, whose other cells also have the largest norm, is masked whole.
    outliers: Outliers = {row: None for row in known if norms[row] > max_inlier_norm}
    # In a wide table no single cause dominates a row's norm, so the norm alone is sufficient.
    is_wide = len(values) < _MIN_ROWS_PER_COLUMN * values.shape[1]
    for row, cells in zip(candidates, standardize_rows(candidates), strict=True):
        if is_wide or _is_isolated([standardize_rows(chunk) @ cells for chunk in chunks]):
            is_one_cell = norms[row] ** 2 - (cells**2).max() <= max_inlier_norm**2
            column = np.flatnonzero(usable)[abs(cells).argmax()]
            outliers[int(row)] = [column] if is_one_cell else None
    return outliers


def _detect_by_mahalanobis(
    values: Floats, statistics: ColumnStatistics, is_maskable: Mask
) -> Outliers:
    """Complete rows with an outlying Mahalanobis distance, or the one cell that causes it."""
    row_count, column_count = values.shape
    min_rows = _MIN_ROWS_PER_COLUMN * column_count
    if row_count < min_rows or row_count * column_count**2 > _MAX_PRODUCTS:
        return {}
    usable = is_maskable & ~statistics.is_discrete & ~statistics.is_constant
    moments = compute_moments(values, statistics, usable, min_rows)
    if moments is None:
        return {}
    precision = np.linalg.inv(moments.correlation + _RIDGE * np.eye(len(moments.columns)))
    blocks = moments.iter_standardized(values)
    squares = np.concatenate([((block @ precision) * block).sum(axis=1) for block in blocks])
    distance = _compute_leave_one_out_distance(squares, len(squares))
    candidates = find_tail_outliers(distance, _MAHALANOBIS_LEVEL)
    outliers: Outliers = {}
    for index, row in zip(candidates, moments.rows[candidates].tolist(), strict=True):
        gradient = moments.standardize(values[[row]])[0] @ precision
        if _is_isolated([block @ gradient for block in moments.iter_standardized(values)]):
            reduced = squares[index] - gradient**2 / np.diag(precision)  # each column omitted
            reduced = _compute_leave_one_out_distance(reduced, len(squares))
            is_one_cell = reduced.min() <= np.delete(distance, candidates).max()
            outliers[row] = [moments.columns[reduced.argmin()]] if is_one_cell else None
    return outliers


def _compute_leave_one_out_distance(squares: Floats, row_count: int) -> Floats:
    """Mahalanobis distances under the covariance of the other rows, which prevents masking."""
    squares = np.maximum(squares, 0)
    return np.sqrt(squares / np.maximum(1 - squares / (row_count - 1), 1e-12))


def _is_isolated(projections: list[Floats]) -> bool:
    """Test all rows projected on one row's direction, which a heavy-tailed cause would share."""
    statistics = compute_column_statistics(np.concatenate(projections)[:, None])
    return bool(_count_outliers(statistics, _PROJECTION_LEVEL)[0])


def report_outliers(outliers: Outliers, names: pd.Index, index: pd.Index) -> list[Finding]:
    if not outliers:
        return []
    locations = [
        f"all of {format_row(index, row)}"
        if columns is None
        else f"{format_labels(names[columns], 3)} in {format_row(index, row)}"
        for row, columns in sorted(outliers.items())[:_MAX_LISTED_ROWS]
    ]
    if len(outliers) > _MAX_LISTED_ROWS:
        locations.append(f"and cells of {len(outliers) - _MAX_LISTED_ROWS:,} more rows")
    message = (
        f"Outliers were treated as missing: {'; '.join(locations)}. Check them for a typing "
        "error, a wrong unit or a missing-value code."
    )
    return [Finding("wild_values", message)]
