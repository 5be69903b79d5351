"""Variance explained by the factors, and the factor scores of the training rows."""

from __future__ import annotations

from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from matplotlib.axes import Axes

from slimbayes.numerics.arrays import Floats, Ints
from slimbayes.plotting import style
from slimbayes.plotting.canvas import Canvas
from slimbayes.plotting.figures.selection import (
    NO_FACTOR_MESSAGE,
    find_largest,
    select_factors,
    subsample_rows,
)
from slimbayes.plotting.formatting import format_number, truncate_name, truncate_names
from slimbayes.plotting.links import compute_variance_fractions, get_factor_names
from slimbayes.posterior import Posterior

_MAX_ROWS, _MAX_GROUPS, _MAX_BARS = 1500, 20, 40
_MAX_SCATTER_FACTORS, _MAX_STRIP_FACTORS = 6, 12


class _GroupStyle(NamedTuple):
    label: str
    color: str
    marker: str = "o"


def draw_variance(posterior: Posterior, canvas: Canvas) -> None:
    names = get_factor_names(posterior)
    if names.empty:
        return canvas.draw_message(NO_FACTOR_MESSAGE)
    percent = 100 * compute_variance_fractions(posterior)
    order = np.argsort(-percent, kind="stable")[:_MAX_BARS]
    ax = canvas.create_axes(250, (16 if len(order) <= 12 else 11) * len(order))
    bars = ax.barh(range(len(order)), percent[order], 0.7, color=style.BLUE)
    for bar, index in zip(bars, order, strict=True):
        canvas.add_tooltip([bar], f"{names[index]}: {percent[index]:.1f}%")
    ax.set_xlim(0, max(1.05 * percent.max(), 1))
    style.set_category_ticks(ax, "y", truncate_names(names[order]))
    style.label_axes(ax, "variance explained (%)")
    if len(order) < len(names):
        canvas.notes.append(f"The {len(order)} largest of {len(names):,} factors.")


def draw_scores(
    posterior: Posterior, canvas: Canvas, *, factors: Any = None, groups: Any = None
) -> None:
    """Draw a scatter plot of each consecutive pair of factors, or a strip plot of a single one."""
    names = get_factor_names(posterior)
    selected = select_factors(posterior, canvas, factors, _MAX_SCATTER_FACTORS)
    if len(selected) < 2:
        return draw_scores_by_group(posterior, canvas, factors=factors, groups=groups)
    codes, group_styles = _assign_group_styles(posterior, groups)
    scores = posterior.summary["score_mean"].to_numpy()
    rows = _subsample_rows(canvas, scores[:, selected], _MAX_ROWS)
    pairs = [selected[min(start, len(selected) - 2) :][:2] for start in range(0, len(selected), 2)]
    side = 240 if len(pairs) == 1 else 150
    for ax, (x, y) in zip(canvas.create_grid(len(pairs), side, side), pairs, strict=True):
        _draw_points(ax, scores[rows, x], scores[rows, y], codes[rows], group_styles)
        style.label_axes(ax, truncate_name(names[x]), truncate_name(names[y]))
    if len(group_styles) > 1:
        canvas.legend = [
            style.create_legend_handle(label, color, marker=marker, linestyle="none")
            for label, color, marker in group_styles
        ]


def draw_scores_by_group(
    posterior: Posterior, canvas: Canvas, *, factors: Any = None, groups: Any = None
) -> None:
    """Draw a strip plot of each factor, with each group's median over all its rows."""
    names = get_factor_names(posterior)
    if names.empty:
        return canvas.draw_message(NO_FACTOR_MESSAGE)
    selected = select_factors(posterior, canvas, factors, _MAX_STRIP_FACTORS)
    codes, group_styles = _assign_group_styles(posterior, groups)
    scores = posterior.summary["score_mean"].to_numpy()
    rows = _subsample_rows(canvas, scores[:, selected], _MAX_ROWS * 3 // max(len(selected), 3))
    y = codes[rows] + np.random.default_rng(0).uniform(-0.28, 0.28, len(rows))
    axes = canvas.create_grid(len(selected), 125, max(18 * len(group_styles), 70))
    for ax, factor in zip(axes, selected, strict=True):
        ax.axvline(0, **style.REFERENCE_LINE)
        _draw_points(ax, scores[rows, factor], y, codes[rows], group_styles)
        medians = pd.Series(scores[:, factor]).groupby(codes).median()
        ends = medians.index - 0.4, medians.index + 0.4
        ax.vlines(medians, *ends, color=style.FOREGROUND, linewidth=1.4, zorder=3)
        style.set_category_ticks(ax, "y", [each.label for each in group_styles])
        style.label_axes(ax, "score", title=truncate_name(names[factor]))


def _subsample_rows(canvas: Canvas, scores: Floats, max_count: int) -> Ints:
    if len(scores) > max_count:
        canvas.notes.append(
            f"{max_count:,} of {len(scores):,} rows: the most extreme, and a random sample."
        )
    return subsample_rows(scores, max_count)


def _assign_group_styles(posterior: Posterior, groups: Any) -> tuple[Ints, list[_GroupStyle]]:
    """Return each row's style index, and the styles. Small and missing groups share the last."""
    codes, labels = _encode_groups(posterior, groups)
    largest = find_largest(np.bincount(codes[codes >= 0], minlength=len(labels)), _MAX_GROUPS)
    is_binned = isinstance(labels, pd.IntervalIndex)
    colors = style.ORDERED_COLORS if is_binned else style.CATEGORY_COLORS
    markers = style.CATEGORY_MARKERS
    if is_binned:
        labels = pd.Index([f"{format_number(b.left)} to {format_number(b.right)}" for b in labels])
    group_styles = [
        _GroupStyle(
            truncate_name(label), colors[index % len(colors)], markers[index % len(markers)]
        )
        for index, label in enumerate(labels[largest])
    ]
    indices = np.where(np.isin(codes, largest), np.searchsorted(largest, codes), len(largest))
    if not group_styles:
        group_styles.append(_GroupStyle("all rows", style.BLUE))
    elif (indices == len(largest)).any():
        group_styles.append(_GroupStyle("other", style.LIGHT_GREY))
    return indices, group_styles


def _encode_groups(posterior: Posterior, groups: Any) -> tuple[Ints, pd.Index]:
    """Return each row's code (-1 if missing) and the labels; by default, the fit's own.

    A numeric column with many values is divided at its quantiles.
    """
    schema, summary = posterior.schema, posterior.summary
    row_count = summary.sizes["row"]
    if groups is None:
        if len(schema.groups):
            return summary["row_group"].to_numpy(), schema.groups
        if len(schema.series) and "row_point" in summary:
            return summary["point_series"].to_numpy()[summary["row_point"]], schema.series
        return np.full(row_count, -1), schema.groups
    rows = posterior.labels["row"]
    if isinstance(groups, pd.Series) and groups.index.is_unique and rows.isin(groups.index).all():
        groups = groups.loc[rows]
    if np.shape(groups) != (row_count,):
        raise ValueError(f"groups needs one label for each of the {row_count:,} training rows.")
    values = pd.Series(groups)
    if values.dtype.kind in "iuf" and values.nunique() > _MAX_GROUPS:
        quantiles = np.linspace(0, 1, len(style.ORDERED_COLORS) + 1)
        breaks = np.unique(np.nanquantile(values.astype(float), quantiles))
        bins = pd.cut(values.astype(float), breaks, labels=False, include_lowest=True)
        return bins.fillna(-1).to_numpy(np.int64), pd.IntervalIndex.from_breaks(breaks)
    codes, labels = pd.factorize(values, sort=True)
    return codes, labels


def _draw_points(
    ax: Axes, x: Floats, y: Floats, codes: Ints, group_styles: list[_GroupStyle]
) -> None:
    """Draw the largest group first, so that it does not cover the small ones."""
    size, alpha = (5.0, 0.85) if len(x) <= 300 else (3.0, 0.6)
    for code in np.argsort(-np.bincount(codes), kind="stable"):
        _, color, marker = group_styles[code]
        ax.plot(
            x[codes == code], y[codes == code], marker, color=color, ms=size, mew=0, alpha=alpha
        )
