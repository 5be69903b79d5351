"""The curve of each edge, with its band."""

from __future__ import annotations

from typing import Any

import numpy as np
from matplotlib.axes import Axes

from slimbayes.data.column_types import BINARY, CATEGORICAL, COUNT, ORDINAL, REAL_TYPES
from slimbayes.data.levels import are_numeric
from slimbayes.data.schema import Schema
from slimbayes.numerics.arrays import Floats
from slimbayes.plotting import links, style
from slimbayes.plotting.canvas import Canvas, choose_curve_width
from slimbayes.plotting.edge_curves import FORM_THRESHOLD, LINEAR, get_edge_curves
from slimbayes.plotting.figures.selection import find_largest, select_edges
from slimbayes.plotting.formatting import format_link, format_link_tooltip, truncate_name
from slimbayes.posterior import Posterior

_DRAW_COUNT, _SPREAD_DRAW_COUNT, _ROW_COUNT, _POINT_COUNT = 60, 10, 40, 25
_MAX_LABEL_LENGTH = 14


def draw_mechanisms(
    posterior: Posterior,
    canvas: Canvas,
    *,
    min_probability: float = links.DEFAULT_THRESHOLD,
    source: Any = None,
    target: Any = None,
    top: int = 12,
    level: float = links.DEFAULT_LEVEL,
) -> None:
    """Draw the `top` edges; those that a weight does not describe come first."""
    table = select_edges(posterior, links.list_edges(posterior, min_probability), source, target)
    posterior = posterior.unrolled
    table = table.loc[_is_sampled(posterior, table)]
    if table.empty:
        return canvas.draw_message("No edge is probable enough to show.")
    is_plain = (table["shape"] == LINEAR) & (table["heteroscedastic_probability"] <= FORM_THRESHOLD)
    if len(table) > top:
        canvas.notes.append(f"{top} of {len(table):,} edges, the non-linear ones first.")
    table = table.iloc[np.argsort(is_plain.to_numpy(), kind="stable")[:top]]
    width = choose_curve_width(len(table))
    axes = canvas.create_grid(len(table), width, 0.7 * width)
    for ax, edge in zip(axes, table.itertuples(), strict=True):
        _draw_edge(posterior, canvas, ax, edge, level)
    canvas.notes.append(f"Bands and bars are pointwise {level:.0%} intervals.")
    if posterior.schema.is_logged[table["target_index"]].any():
        canvas.notes.append("For a logged target, the mean is that of its logarithm, mapped back.")


def _is_sampled(posterior: Posterior, table: Any) -> list[bool]:
    """Whether each edge is in a kept draw; any other has no curve."""
    ends = (posterior.summary[end].values.tolist() for end in ("edge_source", "edge_target"))
    sampled = set(zip(*ends, strict=True))
    return [pair in sampled for pair in zip(table.source_index, table.target_index, strict=True)]


def _draw_edge(posterior: Posterior, canvas: Canvas, ax: Axes, edge: Any, level: float) -> None:
    schema, curves = posterior.schema, get_edge_curves(posterior)
    source, target = edge.source_index, edge.target_index
    grid = curves.create_grid(source, _POINT_COUNT)
    has_levels = len(schema.levels[source]) > 0
    x = np.arange(len(grid), dtype=float) if has_levels else _to_data_units(schema, source, grid)
    means = curves.compute_means(source, target, grid, _DRAW_COUNT, _ROW_COUNT)
    bounds = np.quantile(means, [(1 - level) / 2, (1 + level) / 2], axis=0, method="weibull")
    estimates = _convert_means(schema, target, np.stack([means.mean(axis=0), *bounds], axis=1))
    is_categorical = schema.column_types[target] == CATEGORICAL
    # Only as many levels as there are colours can be told apart, so the most frequent are drawn.
    outputs = find_largest(estimates[:, 0].mean(axis=1), len(style.CATEGORY_COLORS))
    if len(outputs) < len(estimates):
        name = truncate_name(edge.target)
        canvas.notes.append(f"The {len(outputs)} most frequent levels of {name}.")
    handles = []
    for index, output in enumerate(outputs):
        mean, lower, upper = estimates[output]
        color = style.CATEGORY_COLORS[index] if is_categorical else style.get_edge_color(edge)
        if has_levels:
            positions = x + 0.08 * (index - (len(outputs) - 1) / 2)
            ax.vlines(positions, lower, upper, color=color, linewidth=1.4)
            linestyle = "solid" if schema.column_types[source] == ORDINAL else "none"
            [line] = ax.plot(positions, mean, "o", color=color, ms=4, linestyle=linestyle, lw=0.8)
        else:
            style.draw_band(ax, x, lower, upper, color)
            [line] = ax.plot(x, mean, color=color, linewidth=1.5)
        canvas.add_tooltip([line], f"{format_link_tooltip(edge)}\n{edge.shape}")
        handles.append(line)
    if is_categorical:
        _add_level_legend(ax, handles, schema.levels[target][outputs])
    is_real = schema.column_types[target] in REAL_TYPES
    if is_real and edge.heteroscedastic_probability > FORM_THRESHOLD:
        spread = curves.compute_spread(source, target, grid, _SPREAD_DRAW_COUNT, _ROW_COUNT)
        properties: dict[str, Any] = {"linestyle": style.DOTTED, "linewidth": 1.1}
        ax.plot(x, _to_data_units(schema, target, spread).T, color=style.GREY, **properties)
        label = "mean ± 1 sd of the noise, where it varies"
        canvas.legend = [style.create_legend_handle(label, style.GREY, **properties)]
    _label_panel(schema, ax, edge)


def _to_data_units(schema: Schema, variable: int, values: Floats) -> Floats:
    """Non-numeric levels become their codes 0, 1, ..."""
    cells: Floats = values * schema.scale[variable] + schema.center[variable]
    return np.exp(cells) - (schema.log_offset or 0.0) if schema.is_logged[variable] else cells


def _convert_means(schema: Schema, target: int, means: Floats) -> Floats:
    """Return probabilities for a binary or categorical target, and the data's units otherwise."""
    if schema.column_types[target] == BINARY:
        first, second = schema.level_values[target]
        return (means - first) / (second - first)
    is_categorical = schema.column_types[target] == CATEGORICAL
    return means if is_categorical else _to_data_units(schema, target, means)


def _add_level_legend(ax: Axes, handles: list[Any], levels: Any) -> None:
    """The legend gets space of its own above the probabilities, so that it covers no curve."""
    row_count = -(-len(handles) // 3)
    ax.set_yticks([0, 0.5, 1])
    ax.set_ylim(-0.03, 1.05 + 0.2 * row_count)
    style.add_literal_legend(
        ax,
        handles,
        [truncate_name(label, 8) for label in levels],
        ncols=3,
        fontsize=7,
        borderpad=0,
        labelspacing=0.2,
        handlelength=0.8,
        handletextpad=0.3,
        columnspacing=0.6,
    )


def _label_panel(schema: Schema, ax: Axes, edge: Any) -> None:
    source, target = edge.source_index, edge.target_index
    levels, y_label = schema.levels[target], truncate_name(edge.target, 18)
    if schema.column_types[target] == BINARY:
        y_label = f"P({truncate_name(edge.target, 12)} = {truncate_name(levels[1], 8)})"
    elif schema.column_types[target] == CATEGORICAL:
        y_label = f"P({y_label})"
    elif len(levels) and not are_numeric(levels):
        names = [truncate_name(label, _MAX_LABEL_LENGTH) for label in levels]
        ax.set_yticks(range(len(levels)), names, **style.LITERAL_TEXT)
    if len(schema.levels[source]):
        names = [truncate_name(label, _MAX_LABEL_LENGTH) for label in schema.levels[source]]
        style.set_category_ticks(ax, "x", names)
    else:
        ax.locator_params(axis="x", nbins=3, integer=schema.column_types[source] == COUNT)
    style.label_axes(ax, truncate_name(edge.source, 22), y_label, format_link(edge, 12))
