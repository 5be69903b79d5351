"""Conversion of a `Dataset` with times or series to the lagged rows that a network is fitted to."""

from __future__ import annotations

from dataclasses import replace

import numpy as np
import pandas as pd

from slimbayes.dag.lagged_dataset import LaggedDataset
from slimbayes.data import limits
from slimbayes.data.column_types import CONTINUOUS
from slimbayes.data.schema import Dataset, Schema
from slimbayes.mechanisms.columns import Logarithm
from slimbayes.numerics.arrays import Floats, Mask
from slimbayes.temporal import findings
from slimbayes.temporal.autoregression import Autoregression, fit_autoregression, select_max_lag
from slimbayes.temporal.baseline import (
    Baseline,
    BaselineFit,
    find_multiplicative_columns,
    fit_baseline,
)
from slimbayes.temporal.drivers import Drivers, find_drivers
from slimbayes.temporal.encoding import Encoding
from slimbayes.temporal.held_values import estimate_sandwich_ratio, find_held_series
from slimbayes.temporal.term_regression import TermRegression
from slimbayes.temporal.time_model import Dynamics, Estimation, TimeModel
from slimbayes.temporal.timeline import Timeline, build_timeline, infer_grid, stack_lags

_MIN_ROWS = 10
# Trends and seasons are tested beside at least and at most this many own lags.
_MIN_TEST_ORDER, _MAX_TEST_ORDER = 4, 12
# Short gaps are imputed if the rows after them, which lack a history, are more than this fraction.
_MAX_LOST_FRACTION = 0.15
# Rows with a missing cell in their window are left out if they are at most this fraction, since
# each imputation invalidates every cached fit.
_MAX_INCOMPLETE_FRACTION = 0.01
# A smaller variance inflation is ignored, so that the noise distribution still sharpens weights.
_MIN_INFLATION = 1.1
_MAX_MISSING_FOR_DRIVERS = 0.05
# A variable with a smaller sd around its baseline, relative to its own, is a function of time.
_MIN_REMAINDER_SD = 1e-4


def prepare_lagged_dataset(
    schema: Schema,
    dataset: Dataset,
    max_lag: int | None,
    has_trends: bool = True,
    is_dag: bool = False,
) -> tuple[Schema, LaggedDataset]:
    """Sort the rows, remove levels, trends and seasons, and add the lagged copies.

    A `max_lag` of None is learned if the rows have times, and is otherwise 0. The scale of a
    continuous variable in the returned schema is its sd around its baseline. With `is_dag`,
    baselines include any hidden drivers that act on most series, and held values are detected.
    """
    max_lag = 0 if max_lag is None and dataset.times is None else max_lag
    limits.check_lagged_size(len(dataset.values), len(schema.names), max_lag or 0)
    grid = infer_grid(schema, dataset)
    timeline = build_timeline(schema, dataset, grid, max_lag != 0)
    timeline = _fill_short_gaps(timeline, 1 if max_lag is None else max_lag)
    _check_history(timeline, 1 if max_lag is None else max_lag)
    dataset = _arrange_rows(dataset, timeline)
    is_ordered = has_trends and (max_lag != 0 or dataset.times is not None)
    order = timeline.limit_lag(int(np.clip(max_lag or 0, _MIN_TEST_ORDER, _MAX_TEST_ORDER)))
    encoding, regression = _select_encoding(schema, dataset, timeline, order * is_ordered)
    coordinates, width = regression.values, regression.values.shape[1]
    fit = BaselineFit(Baseline.create_empty(width), np.zeros(width, np.int64), [])
    if is_ordered:
        periods = grid.list_calendar_periods(schema.time_axis)
        fit = fit_baseline(regression, encoding.is_continuous, periods)
    baselines, is_reference = fit.baseline.evaluate(timeline.positions), regression.is_included
    group_mean, centered = _remove_group_means(schema, dataset, regression, baselines)
    tested_lag = None
    if max_lag is None:
        max_lag, tested_lag = select_max_lag(timeline, centered, is_reference)
    autoregression = fit_autoregression(timeline, centered, is_reference, max_lag)
    baselines, has_history = stack_lags(baselines, max_lag), timeline.history_length >= max_lag
    loadings = np.zeros((0, width))
    if is_dag and max_lag and _can_find_drivers(dataset, autoregression):
        drivers = _find_drivers(timeline, centered, encoding.is_continuous, autoregression)
        if len(loadings := drivers.loadings):
            common = drivers.scores @ loadings
            baselines += stack_lags(common, max_lag)
            centered = np.hstack([centered - common, drivers.scores])
            group_mean = np.pad(group_mean, ((0, 0), (0, len(loadings))))
            autoregression = fit_autoregression(timeline, centered, is_reference, max_lag)
    is_panel, noise_ratio = timeline.series_count > 1, 1.0
    if is_panel:
        baselines += (stack_lags(centered, max_lag) - autoregression.deviations)[..., :width]
        sizes = np.bincount(timeline.series, has_history & is_reference)
        has_history &= sizes[timeline.series] > 1
        noise_ratio = np.sqrt(sizes[sizes > 1].sum() / (sizes[sizes > 1] - 1).sum())

    positions = timeline.positions[has_history]
    leverage = min(fit.term_count.mean() / len(positions), 0.5)
    noise_ratio /= np.sqrt(1 - leverage)
    model = TimeModel(
        max_lag, grid, encoding, fit.baseline,
        ~encoding.is_continuous & (is_panel | (fit.term_count > 0)),
        _summarize_dynamics(timeline, centered, has_history, autoregression, group_mean, loadings),
        Estimation(noise_ratio, leverage, positions.mean(), positions.var() * len(positions)),
    )  # fmt: skip
    windows = stack_lags(coordinates, max_lag)
    unit = model.build_sources(windows[has_history, :1], baselines[has_history, :1]).std(axis=0)
    has_baseline = (is_panel or len(loadings) > 0) | (
        np.bincount(encoding.variable, fit.term_count) > 0
    )
    unit = np.where(
        has_baseline & (schema.column_types == CONTINUOUS), unit[: len(has_baseline)], 1
    )
    findings.check_remainders(schema, unit < _MIN_REMAINDER_SD)
    schema = replace(schema, scale=schema.scale * unit)
    model = replace(model, encoding=replace(encoding, schema=schema, unit=unit))
    sources = model.build_sources(windows, baselines)
    inflation = (autoregression.variance_inflation if is_panel else 1) / (1 - leverage)
    notes = [*findings.describe_time_model(model, fit, timeline, dataset, has_history, tested_lag)]
    sandwich_ratio = None
    if is_dag and max_lag and (is_held := find_held_series(schema, timeline, dataset.values)).any():
        sandwich_ratio = estimate_sandwich_ratio(autoregression, has_history)
        notes.append(findings.describe_held_series(schema, is_held))
    is_missing = np.isnan(dataset.values)
    is_incomplete = has_history & stack_lags(is_missing, max_lag).any(axis=(1, 2))
    if max_lag and is_incomplete.sum() <= _MAX_INCOMPLETE_FRACTION * has_history.sum():
        has_history, is_missing[:] = has_history & ~is_incomplete, False
    values = np.where(is_missing, np.nan, sources[:, : len(unit)])
    return schema, LaggedDataset(
        **vars(replace(dataset, values=values, schema=schema)),
        sources=sources, has_history=has_history, rows=timeline.rows, time_model=model,
        variance_inflation=inflation if inflation > _MIN_INFLATION else 1.0,
        sandwich_ratio=sandwich_ratio, findings=tuple(notes),
    )  # fmt: skip


def _fill_short_gaps(timeline: Timeline, max_lag: int) -> Timeline:
    filled = timeline.fill_gaps(max(max_lag, 2) if max_lag else 0)
    usable_count = int(np.sum((filled.history_length >= max_lag) & (filled.rows >= 0)))
    lost_count = usable_count - int(np.sum(timeline.history_length >= max_lag))
    return filled if lost_count > _MAX_LOST_FRACTION * usable_count else timeline


def _check_history(timeline: Timeline, max_lag: int) -> None:
    sizes = np.bincount(timeline.series, timeline.history_length >= max_lag)
    count = int((sizes - int(len(sizes) > 1)).clip(min=0).sum())
    if count < _MIN_ROWS:
        remedy = "Lower max_lag (--max-lag)" if max_lag else "Leave out times and series"
        levels = ", less one for the level of each series" * (len(sizes) > 1)
        raise ValueError(
            f"A fit over time needs {_MIN_ROWS} rows that follow {max_lag} consecutive step(s) of "
            f"their series{levels}, and there are {count}. {remedy}, or give longer series."
        )


def _arrange_rows(dataset: Dataset, timeline: Timeline) -> Dataset:
    """Sort the rows. One that fills a gap is empty, and has the group of the next row."""
    is_gap = timeline.rows < 0
    index = np.where(is_gap, len(is_gap), np.arange(len(is_gap)))
    rows = timeline.rows[np.minimum.accumulate(index[::-1])[::-1]]
    return replace(
        dataset,
        values=np.where(is_gap[:, None], np.nan, dataset.values[rows]),
        group=dataset.group[rows],
        intervened=dataset.intervened[rows] & ~is_gap[:, None],
        log_jacobian=dataset.log_jacobian[rows] * ~is_gap,
        index=dataset.index[rows],
        times=None if dataset.times is None else dataset.times[rows],
        series=dataset.series[rows],
    )


def _select_encoding(
    schema: Schema, dataset: Dataset, timeline: Timeline, order: int
) -> tuple[Encoding, TermRegression]:
    """Return the encoding, and the regression of its coordinates on `order` own lags."""
    is_reference = _find_reference_rows(timeline, dataset)
    indicators = 1.0 * (dataset.group[:, None] == np.arange(1, len(schema.groups)))

    def create_regression(encoding: Encoding) -> TermRegression:
        coordinates = _fill_missing(timeline, encoding, dataset.values)
        return TermRegression(timeline, coordinates, indicators, is_reference, order)

    identity = Encoding.create_identity(schema)
    regression = create_regression(identity)
    encoding = _add_logarithms(identity, regression, dataset.values)
    return encoding, regression if encoding is identity else create_regression(encoding)


def _remove_group_means(
    schema: Schema, dataset: Dataset, regression: TermRegression, baselines: Floats
) -> tuple[Floats, Floats]:
    """Return `Dynamics.group_mean`, and the coordinates less `baselines` and those means."""
    indicators, values = regression.covariates, regression.values - baselines
    remainders = TermRegression(
        regression.timeline, values, indicators[:, :0], regression.is_included, 0
    )
    group_mean = np.pad(remainders.fit_terms(indicators), ((1, 1), (0, 0)))
    group_mean = group_mean[: len(schema.groups) + 1]
    centered = values - group_mean[dataset.group]
    return group_mean + centered.mean(axis=0), centered - centered.mean(axis=0)


def _find_reference_rows(timeline: Timeline, dataset: Dataset) -> Mask:
    """Return the rows without interventions, and all rows of a series that has few of those."""
    is_observational = ~dataset.intervened.any(axis=1)
    fraction = np.bincount(timeline.series, is_observational) / np.bincount(timeline.series)
    return np.asarray(is_observational | (fraction[timeline.series] < 0.5))


def _fill_missing(timeline: Timeline, encoding: Encoding, values: Floats) -> Floats:
    """Return the coordinates, with missing cells interpolated within their series."""
    coordinates = encoding.encode(values)
    is_missing = np.isnan(coordinates)
    if not is_missing.any():
        return coordinates
    index = np.arange(len(values), dtype=float)[:, None]
    cells = pd.DataFrame(np.hstack([coordinates, np.where(is_missing, np.nan, index)]))
    by_series = cells.groupby(timeline.series)
    before, after = by_series.ffill(), by_series.bfill()
    (first, start), (last, end) = (
        np.hsplit(each.fillna(other).to_numpy(), 2)
        for each, other in ((before, after), (after, before))
    )
    filled = first + (last - first) * (index - start) / (end - start).clip(min=1)
    filled = np.where(np.isnan(filled), np.nanmean(coordinates, axis=0), filled)
    return np.where(is_missing, encoding.encode(encoding.decode(filled)), coordinates)


def _add_logarithms(encoding: Encoding, regression: TermRegression, values: Floats) -> Encoding:
    schema = encoding.schema
    offset = np.where(schema.is_logged, -np.inf, schema.center / schema.scale)
    coordinate_offset = np.where(encoding.is_continuous, offset[encoding.variable], -np.inf)
    logged = encoding.variable[find_multiplicative_columns(regression, coordinate_offset)]
    if not len(logged):
        return encoding
    logarithms = encoding.logarithms.copy()
    logarithms[logged] = [Logarithm.fit(values[:, j], offset[j]) for j in logged]
    # A trend leaves the training range, where the tangent would replace the logarithm.
    logarithms[logged, -2:] *= 1e-6, 1e6
    return replace(encoding, logarithms=logarithms)


def _can_find_drivers(dataset: Dataset, autoregression: Autoregression) -> bool:
    """Their model has no terms for experiments, missing cells or the bias of short series."""
    is_complete = np.isnan(dataset.values).mean() <= _MAX_MISSING_FOR_DRIVERS
    is_long = autoregression.variance_inflation <= _MIN_INFLATION
    return bool(is_complete and is_long and not dataset.intervened.any())


def _find_drivers(
    timeline: Timeline, centered: Floats, is_continuous: Mask, autoregression: Autoregression
) -> Drivers:
    """Only continuous coordinates get loadings."""
    max_lag = autoregression.deviations.shape[1] - 1
    has_history = timeline.history_length >= max_lag
    windows = autoregression.deviations[has_history]
    innovations = (
        windows[:, 0] - windows[:, 1:].reshape(len(windows), -1) @ autoregression.coefficients
    )
    values = timeline.center_by_series(centered[:, is_continuous], has_history)
    drivers = find_drivers(values, innovations[:, is_continuous], has_history, max_lag)
    return drivers._replace(loadings=drivers.loadings @ np.eye(len(is_continuous))[is_continuous])


def _summarize_dynamics(
    timeline: Timeline, centered: Floats, has_history: Mask, autoregression: Autoregression,
    group_mean: Floats, loadings: Floats,
) -> Dynamics:  # fmt: skip
    """Each covariance is shrunk towards its diagonal, as if by a few more rows."""

    def shrink_covariance(covariance: Floats, count: int) -> Floats:
        weight = (2 + 0.1 * len(covariance)) / (2 + 0.1 * len(covariance) + count)
        return (1 - weight) * covariance + np.diag(weight * np.diagonal(covariance) + 1e-9)

    within = timeline.center_by_series(centered, np.ones(len(centered), bool))
    level_covariance, count = np.zeros_like(autoregression.covariance), timeline.series_count
    if count > 1:
        levels = (centered - within)[timeline.spacing == 0]
        level_covariance = shrink_covariance(np.cov(levels.T) * (1 + 1 / count), count)
    lag_count = autoregression.deviations.shape[1] - 1
    windows = stack_lags(within, lag_count)[has_history].reshape(has_history.sum(), -1)
    return Dynamics(
        autoregression.coefficients,
        shrink_covariance(autoregression.covariance, len(windows)),
        level_covariance,
        shrink_covariance(windows.T @ windows / len(windows), len(windows)),
        group_mean,
        loadings,
    )
