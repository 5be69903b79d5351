"""Heat maps."""

from __future__ import annotations

from typing import Any

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.collections import LineCollection, PolyCollection
from matplotlib.colors import Normalize

from slimbayes.dag.summaries import compute_causal_order
from slimbayes.data.column_types import CATEGORICAL
from slimbayes.plotting import style
from slimbayes.plotting.canvas import Canvas
from slimbayes.plotting.figures.selection import (
    NO_FACTOR_MESSAGE,
    find_largest,
    select_factors,
    select_labels,
)
from slimbayes.plotting.formatting import format_name, format_number, truncate_names
from slimbayes.plotting.links import get_factor_names
from slimbayes.posterior import Posterior
from slimbayes.temporal.summaries import collapse_lags

_MAX_MATRIX_VARIABLES, _MAX_FACTORS, _MAX_CELLS = 200, 40, 6000
_MIN_HEIGHT = 110.0  # Points, to fit the colour bar's label.
_MIN_INTENSITY = 0.02  # Cells below this fraction of the colour limit look white and are skipped.
_MIN_LOADING = 0.05
_UNIT_SQUARE = np.array([(-0.5, -0.5), (0.5, -0.5), (0.5, 0.5), (-0.5, 0.5)])


def draw_probability(posterior: Posterior, canvas: Canvas, *, variables: Any = None) -> None:
    """Draw edge probabilities in causal order, which puts known directions above the diagonal."""
    table = _select_submatrix(collapse_lags(posterior), canvas, "edge_probability", variables)
    if posterior.max_lag:
        canvas.notes.append("The probability of an edge at any lag; own lags are omitted.")
    ax = draw_heatmap(canvas, table, "edge probability", " → ", is_signed=False)
    style.label_axes(ax, "target", "source")


def draw_confounding(posterior: Posterior, canvas: Canvas, *, variables: Any = None) -> None:
    """Draw the probability that a pair shares a hidden cause, by default for variables with one."""
    table = _select_submatrix(posterior, canvas, "confounding_probability", variables)
    is_confounded = table.to_numpy().max(axis=0) >= _MIN_INTENSITY
    if variables is None and is_confounded.any() and not is_confounded.all():
        canvas.notes.append(f"Variables with no probability above {_MIN_INTENSITY} are omitted.")
        table = table.iloc[is_confounded, is_confounded]
    draw_heatmap(canvas, table, "shared hidden cause", " and ", is_signed=False)


def _select_submatrix(
    posterior: Posterior, canvas: Canvas, summary_name: str, variables: Any
) -> pd.DataFrame:
    names, values = posterior.schema.names, posterior.summary[summary_name].to_numpy()
    indices = select_labels(names, variables)
    if variables is None:
        indices = select_labels(names, compute_causal_order(posterior))
        if len(indices) > _MAX_MATRIX_VARIABLES:
            note = f"The {_MAX_MATRIX_VARIABLES} most connected of {len(names):,} variables."
            canvas.notes.append(note)
            degree = values.sum(axis=0) + values.sum(axis=1)
            indices = indices[find_largest(degree[indices], _MAX_MATRIX_VARIABLES)]
    return pd.DataFrame(values[np.ix_(indices, indices)], names[indices], names[indices])


def draw_loadings(
    posterior: Posterior,
    canvas: Canvas,
    *,
    variables: Any = None,
    factors: Any = None,
    top: int = 50,
) -> None:
    """Draw the mean loadings of `top` variables, grouped by their dominant factor."""
    names, factor_names = posterior.schema.names, get_factor_names(posterior)
    if factor_names.empty:
        return canvas.draw_message(NO_FACTOR_MESSAGE)
    columns = select_factors(posterior, canvas, factors, _MAX_FACTORS)
    values = posterior.summary["loading_mean"].to_numpy()[:, columns]
    rows = select_labels(names, variables)
    if variables is None:
        # Ranking within each factor gives a weak factor as many rows as a strong one.
        is_negligible = abs(values) < _MIN_LOADING
        rank = (-abs(values)).argsort(axis=0).argsort(axis=0) + len(values) * is_negligible
        relevant_count = int((~is_negligible).any(axis=1).sum())
        rows = find_largest(-rank.min(axis=1), min(top, relevant_count or top))
        dominant = abs(values[rows]).argmax(axis=1)
        rows = rows[np.lexsort((-values[rows, dominant], dominant))]
        if len(rows) < len(names):
            note = f"The {len(rows)} of {len(names):,} variables with the largest loadings."
            canvas.notes.append(note)
    table = pd.DataFrame(values[rows], names[rows], factor_names[columns])
    draw_heatmap(canvas, table, "standardised loading", " in ", is_signed=True)


def draw_shifts(
    posterior: Posterior, canvas: Canvas, *, variables: Any = None, top: int = 50
) -> None:
    """Draw the mean shift of each variable's intercept in each group."""
    names, groups = posterior.schema.names, posterior.schema.groups
    values = posterior.pooled("shift").mean(axis=0).T
    rows = select_labels(names, variables)
    if variables is None:
        rows = find_largest(np.ptp(values, axis=1), top)
    is_categorical = posterior.schema.column_types[rows] == CATEGORICAL
    if is_categorical.all():
        return canvas.draw_message("A categorical variable has no single shift.")
    if is_categorical.any():
        canvas.notes.append("Categorical variables, which have no single shift, are omitted.")
        rows = rows[~is_categorical]
    columns = find_largest(abs(values).max(axis=0), top)
    table = pd.DataFrame(values[np.ix_(rows, columns)], names[rows], groups[columns])
    if abs(table.to_numpy()).max() < 0.01:
        return canvas.draw_message("No group shifts a variable.")
    if len(columns) < len(groups) or (variables is None and top < len(names)):
        note = f"The largest shifts among {len(names):,} variables and {len(groups):,} groups."
        canvas.notes.append(note)
    draw_heatmap(canvas, table, "standardised shift", " in ", is_signed=True)


def draw_heatmap(
    canvas: Canvas,
    table: pd.DataFrame,
    label: str,
    separator: str,
    *,
    is_signed: bool,
    limit: float = 1.0,
) -> Axes:
    """Draw `table` on a diverging scale if `is_signed`, and on [0, `limit`] otherwise.

    `label` is that of the colour bar. `separator` joins the row and column labels in tooltips.
    """
    shape, matrix = np.array(table.shape[::-1]), table.to_numpy()
    if is_signed:
        limit = max(float(abs(matrix).max()), 0.5)
        norm, colormap = Normalize(-limit, limit), style.SIGNED_COLORMAP
    else:
        norm, colormap = Normalize(0, limit), style.PROBABILITY_COLORMAP
    if is_signed or shape[0] != shape[1]:
        size = shape * np.clip([380, 300] / shape, [9, 8.5], [44, 22])
        size[1] = max(size[1], _MIN_HEIGHT)
    else:
        size = np.maximum(
            shape * np.clip(330 / shape, 8 if len(table) <= 70 else 5.5, 26), _MIN_HEIGHT
        )
    ax = canvas.create_axes(*size)
    style.set_category_ticks(ax, "x", truncate_names(table.columns), for_export=canvas.for_export)
    style.set_category_ticks(ax, "y", truncate_names(table.index), for_export=canvas.for_export)

    intensity = abs(matrix) / limit
    visible = np.flatnonzero(intensity >= _MIN_INTENSITY)
    if len(visible) > _MAX_CELLS:
        canvas.notes.append(f"Only the {_MAX_CELLS:,} largest cells are coloured.")
    rows, columns = np.divmod(visible[find_largest(intensity.flat[visible], _MAX_CELLS)], shape[0])
    values = matrix[rows, columns]
    vertices: Any = np.c_[columns, rows][:, None] + _UNIT_SQUARE
    cells = PolyCollection(vertices, array=values, cmap=colormap, norm=norm, linewidth=0)
    ax.add_collection(cells, autolim=False)
    style.add_colorbar(ax, cells, label)
    if len(values):
        entries = zip(table.index[rows], table.columns[columns], values, strict=True)
        canvas.element_tooltips[cells] = [
            f"{format_name(row)}{separator}{format_name(column)}: {format_number(value)}"
            for row, column, value in entries
        ]
    cell_size = style.get_axes_size(ax) / shape
    _draw_grid(ax, table.shape, 1 if cell_size.min() > 8 else 5)
    font_size = min(7, *(cell_size / [3.3 if is_signed else 2.7, 1.8]))  # Ems that a value needs.
    if font_size >= 6 and limit < 10_000:
        decimals = 2 if limit <= (10 if is_signed else 1) else 1 if limit <= 100 else 0
        for row, column, value in zip(rows, columns, values, strict=True):
            color = style.WHITE if intensity[row, column] > 0.62 else style.FOREGROUND
            text = f"{value:.{decimals}f}".replace("-", "−")
            ax.text(
                column, row, text, size=font_size, color=color, ha="center", va="center_baseline"
            )
    return ax


def _draw_grid(ax: Axes, shape: tuple[int, int], step: int) -> None:
    bottom, right = shape[0] - 0.5, shape[1] - 0.5
    segments = [[(-0.5, y), (right, y)] for y in np.arange(step - 0.5, bottom, step)]
    segments += [[(x, -0.5), (x, bottom)] for x in np.arange(step - 0.5, right, step)]
    lines = LineCollection(segments, color=style.FOREGROUND, linewidth=0.4, alpha=0.14)
    ax.add_collection(lines, autolim=False)
