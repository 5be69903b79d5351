"""Smooth factors as curves over time, or as maps over two coordinates."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd
from matplotlib import dates
from matplotlib.axes import Axes

from slimbayes.data.labels import find_indices
from slimbayes.data.times import TimeAxis
from slimbayes.numerics.arrays import Ints
from slimbayes.plotting import style
from slimbayes.plotting.canvas import Canvas, choose_column_count
from slimbayes.plotting.figures.selection import (
    NO_FACTOR_MESSAGE,
    select_factors,
    select_labels,
    subsample_rows,
)
from slimbayes.plotting.formatting import truncate_name, truncate_names
from slimbayes.plotting.links import DEFAULT_LEVEL, get_factor_names
from slimbayes.posterior import Posterior

_MAX_FACTORS, _MAX_SERIES, _MAX_BANDS = 24, 50, 4
_MAX_POINTS = 6000  # Summed over the panels.


def draw_trajectories(
    posterior: Posterior,
    canvas: Canvas,
    *,
    factors: Any = None,
    series: Any = None,
    times: Any = None,
    level: float = DEFAULT_LEVEL,
) -> None:
    names, time_axis = get_factor_names(posterior), posterior.schema.time_axis
    if names.empty or time_axis is None:
        return canvas.draw_message(NO_FACTOR_MESSAGE)
    selected = select_factors(posterior, canvas, factors, _MAX_FACTORS)
    is_map = len(time_axis.names) > 1
    requested = select_labels(posterior.schema.series, series, "series")
    series_indices = requested[: 1 if is_map else _MAX_SERIES]
    if len(series_indices) < len(requested):
        canvas.notes.append(f"The first {len(series_indices)} of {len(requested):,} series.")
    tables = _predict_trajectories(posterior, time_axis, selected, series_indices, times, level)

    count = len(selected)
    width = 300 if count == 1 else 120 if choose_column_count(count) == 4 else 160
    axes = canvas.create_grid(count, width, width if is_map else 0.62 * width)
    for ax, factor, table in zip(axes, selected, tables, strict=True):
        x_label = truncate_name(time_axis.names[0]) + " (days)" * (time_axis.unit == "duration")
        y_label = truncate_name(time_axis.names[-1]) if is_map else "activity"
        style.label_axes(ax, x_label, y_label, truncate_name(names[factor]))
        if is_map:
            rows = subsample_rows(table[["mean"]].to_numpy(), 3 * _MAX_POINTS // count)
            _draw_map(ax, table.iloc[rows])
        else:
            scores = _sample_scores(posterior, factor, series_indices, _MAX_POINTS // count)
            _draw_curves(ax, table, scores, time_axis)
    if is_map:
        return
    canvas.notes.append("Points are the scores of training rows.")
    if len(series_indices) > _MAX_BANDS:
        canvas.notes.append(f"Select up to {_MAX_BANDS} series to see their intervals.")
        return
    canvas.notes.append(f"Bands are pointwise {level:.0%} intervals.")
    labels = truncate_names(posterior.schema.series[series_indices])
    canvas.legend = list(map(style.create_legend_handle, labels, style.CATEGORY_COLORS))


def _predict_trajectories(
    posterior: Posterior, time_axis: TimeAxis, factors: Ints, series: Ints, times: Any, level: float
) -> list[pd.DataFrame]:
    """Return each factor's trajectory table, with numeric `x`, `y` and `series_index` columns."""
    # Deferred: it imports the Gaussian process kernels, which other figures do not need.
    from slimbayes.factors.trajectories import build_trajectory_table

    if times is None and len(series) > _MAX_BANDS:
        observed = posterior.summary["point_time"].to_numpy()
        times = time_axis.decode(np.linspace(observed.min(), observed.max(), 50)).iloc[:, 0]
    names, labels = posterior.labels["factor"][factors], posterior.schema.series[series]
    subset = replace(  # Prediction time is proportional to the number of factors.
        posterior,
        draws=posterior.draws.isel(factor=factors),
        summary=posterior.summary.isel(factor=factors),
        labels=posterior.labels | {"factor": names},
    )
    table = build_trajectory_table(subset, times, list(labels) or None, level)
    points = time_axis.encode(table.filter(regex="^time").set_axis(list(time_axis.names), axis=1))
    series_index = find_indices(labels, table["series"]) if len(labels) else 0
    table = table.assign(x=points[:, 0], y=points[:, -1], series_index=series_index)
    return [table[table["factor"].isin([name])] for name in names]


def _sample_scores(posterior: Posterior, factor: int, series: Ints, max_count: int) -> pd.DataFrame:
    """Return `x`, `mean` and `series_index` for a subsample of the rows in `series`."""
    summary = posterior.summary
    point = summary["row_point"].to_numpy()
    row_series = summary["point_series"].to_numpy()[point]
    scores = pd.DataFrame({
        "x": summary["point_time"].to_numpy()[point, 0],
        "mean": summary["score_mean"].to_numpy()[:, factor],
        "series_index": pd.Index(series if len(series) else [0]).get_indexer(row_series),
    })  # fmt: skip
    scores = scores[scores["series_index"] >= 0]
    return scores.iloc[subsample_rows(scores[["mean"]].to_numpy(), min(400, max_count))]


def _draw_curves(ax: Axes, table: pd.DataFrame, scores: pd.DataFrame, time_axis: TimeAxis) -> None:
    curves = [curve.sort_values("x") for _, curve in table.groupby("series_index")]
    tolerance = 0.05 * (table["x"].max() - table["x"].min())
    scores = scores[scores["x"].between(table["x"].min() - tolerance, table["x"].max() + tolerance)]
    ax.axhline(0, **style.REFERENCE_LINE)
    ax.update_datalim([(0, -1), (0, 1)], updatex=False)
    if len(curves) > _MAX_BANDS:
        ax.plot(scores["x"], scores["mean"], "o", color=style.FOREGROUND, ms=1.8, mew=0, alpha=0.5)
        for curve in curves:
            ax.plot(curve["x"], curve["mean"], color=style.BLUE, linewidth=0.7, alpha=0.4)
    else:
        for index, (curve, color) in enumerate(zip(curves, style.CATEGORY_COLORS, strict=False)):
            points = scores[scores["series_index"] == index]
            point_color = color if len(curves) > 1 else style.FOREGROUND
            style.draw_band(ax, curve["x"], curve["lower"], curve["upper"], color)
            ax.plot(points["x"], points["mean"], "o", color=point_color, ms=2.5, mew=0, alpha=0.7)
            ax.plot(curve["x"], curve["mean"], color=color, linewidth=1.4)
    if time_axis.unit == "date":
        locator = dates.AutoDateLocator(minticks=2, maxticks=5)
        ax.xaxis.set_major_locator(locator)
        ax.xaxis.set_major_formatter(dates.ConciseDateFormatter(locator))


def _draw_map(ax: Axes, table: pd.DataFrame) -> None:
    limit = max(float(table["mean"].abs().max()), 0.1)
    diameter = np.clip(1.05 * style.get_axes_size(ax)[0] / np.sqrt(len(table)), 2, 9)
    properties: dict[str, Any] = {"cmap": style.SIGNED_COLORMAP, "vmin": -limit, "vmax": limit}
    points = ax.scatter(table["x"], table["y"], diameter**2, table["mean"], lw=0, **properties)
    style.add_colorbar(ax, points, "activity")
