"""Figures of a network over time: the unrolled graph, and impulse responses."""

from __future__ import annotations

from typing import Any

import numpy as np
from scipy.spatial.distance import cdist

from slimbayes.dag.summaries import compute_causal_order
from slimbayes.numerics.arrays import Floats
from slimbayes.plotting import links, style
from slimbayes.plotting.canvas import Canvas, choose_curve_width
from slimbayes.plotting.figures.network import add_legend, add_sign_columns, draw_links
from slimbayes.plotting.figures.selection import find_largest, select_labels
from slimbayes.plotting.formatting import truncate_name, truncate_names
from slimbayes.posterior import Posterior
from slimbayes.temporal.responses import build_response_table

_MAX_UNROLLED_VARIABLES = 30
_ROW_GAP, _COLUMN_GAP, _NODE_RADIUS, _MAX_WIDTH = 34.0, 105.0, 5.0, 520.0


def draw_unrolled(
    posterior: Posterior,
    canvas: Canvas,
    *,
    min_probability: float = links.DEFAULT_THRESHOLD,
    variables: Any = None,
) -> None:
    """Draw a row for each variable and a column for each lag, with the edges into step t."""
    names, table = posterior.schema.names, links.list_edges(posterior, min_probability)
    shown = select_labels(
        names, compute_causal_order(posterior) if variables is None else variables
    )
    if len(shown) > _MAX_UNROLLED_VARIABLES:
        degree = np.bincount([*table["source_variable"], *table["target_index"]], None, len(names))
        canvas.notes.append(
            f"The {_MAX_UNROLLED_VARIABLES} most connected of {len(shown):,} variables."
        )
        shown = shown[find_largest(degree[shown], _MAX_UNROLLED_VARIABLES)]
    table = table[table["source_variable"].isin(shown) & table["target_index"].isin(shown)]
    table = add_sign_columns(table).assign(is_hidden=False)
    add_legend(canvas, table, has_reference=False)

    lags, row = np.union1d(table["lag"], [0, 1])[::-1], np.zeros(len(names))
    row[shown] = _ROW_GAP * (np.arange(len(shown)) + 0.5)
    gap = min(_COLUMN_GAP, _MAX_WIDTH / len(lags))
    column = dict(zip(lags, 12 + gap * np.arange(len(lags)), strict=True))
    nodes = np.stack(np.meshgrid([*column.values()], row[shown]), axis=2).reshape(-1, 2)
    routes = [
        _route_edge(np.array([column[lag], row[source]]), np.array([column[0], row[target]]), nodes)
        for lag, source, target in table[["lag", "source_variable", "target_index"]].to_numpy(int)
    ]
    width = max([column[0], *(route[:, 0].max() for route in routes)]) + 12
    ax = canvas.create_axes(width, _ROW_GAP * len(shown))
    ax.set(xlim=(0, width), ylim=(_ROW_GAP * len(shown), 0), aspect="equal")
    ax.spines[:].set_visible(False)
    ax.tick_params(length=0, labeltop=True, labelbottom=False, labelsize=style.FONT_SIZE)
    ax.set_xticks([*column.values()], [f"t−{lag}" if lag else "t" for lag in lags])
    ax.set_yticks(row[shown], truncate_names(names[shown]), **style.LITERAL_TEXT)
    draw_links(canvas, ax, table, routes, min(1, style.get_axes_size(ax)[0] / width))
    x, y = nodes.T
    ax.scatter(
        x,
        y,
        (2 * _NODE_RADIUS) ** 2,
        style.WHITE,
        edgecolors=style.FOREGROUND,
        linewidths=0.8,
        zorder=3,
    )
    canvas.notes.append("The same edges repeat at every step.")


def _route_edge(start: Floats, end: Floats, nodes: Floats) -> Floats:
    """Return the cubic Bézier curve that bends least, among those that clear the other nodes."""
    chord, t = end - start, np.linspace(0, 1, 60)[:, None]
    others = nodes[(nodes != start).any(axis=1) & (nodes != end).any(axis=1)]
    bends = np.outer([0, -0.3, 0.3, -0.6, 0.6, -0.8], [0, _ROW_GAP])
    if chord[0] == 0:
        bends = np.array([[12 + 0.3 * min(abs(chord[1]), 6 * _ROW_GAP), 0.0]])
    curves = start + t * chord + 3 * t * (1 - t) * bends[:, None]
    clearance = [cdist(curve, others).min(initial=2.4 * _NODE_RADIUS) for curve in curves]
    bend = bends[np.argmax(clearance)]
    first, second = start + chord / 3 + bend, end - chord / 3 + bend

    def leave_node(center: Floats, control: Floats) -> Floats:
        return center + (_NODE_RADIUS + 1) * (control - center) / np.hypot(*(control - center))

    return np.array([leave_node(start, first), first, second, leave_node(end, second)])


def draw_responses(
    posterior: Posterior,
    canvas: Canvas,
    *,
    n_steps: int = 12,
    min_probability: float = links.DEFAULT_THRESHOLD,
    source: Any = None,
    target: Any = None,
    top: int = 9,
    level: float = links.DEFAULT_LEVEL,
    cumulative: bool = False,
) -> None:
    """Draw the `top` largest responses to a shock of one sd; a variable's own comes last."""
    table = build_response_table(
        posterior, n_steps, min_probability, level, source, target, "sd", cumulative
    )
    estimates = table[["response", "lower", "upper"]].to_numpy(float).reshape(-1, n_steps + 1, 3)
    sources, targets = (
        posterior.schema.get_indices(table[end][:: n_steps + 1]) for end in ("source", "target")
    )
    peak = np.abs(estimates[..., 0]).max(axis=1) / posterior.schema.scale[targets]
    order = np.lexsort((-peak, sources == targets))
    order = order[np.isfinite(peak[order])]
    if not len(order):
        return canvas.draw_message("No response is probable enough to show.")
    if len(order) > top:
        canvas.notes.append(f"The {top} largest of {len(order):,} responses.")
    order, steps, names = order[:top], np.arange(n_steps + 1), posterior.schema.names
    width = choose_curve_width(len(order))
    for ax, index in zip(canvas.create_grid(len(order), width, 0.6 * width), order, strict=True):
        mean, lower, upper = estimates[index].T
        color = style.get_sign_color(mean[np.abs(mean).argmax()])
        ax.axhline(0, **style.REFERENCE_LINE)
        style.draw_band(ax, steps, lower, upper, color)
        [line] = ax.plot(steps, mean, color=color, linewidth=1.5)
        ax.margins(x=0)
        ax.locator_params(axis="x", integer=True)
        ends = names[sources[index]], names[targets[index]]
        title = " → ".join(truncate_name(name, 12) for name in ends)
        canvas.add_tooltip([line], " → ".join(map(str, ends)))
        style.label_axes(ax, "steps after the shock", truncate_name(ends[1], 18), title)
    canvas.notes.append(
        f"{'Cumulative responses' if cumulative else 'Responses'} to a shock of one noise sd, in "
        f"the target's units, with pointwise {level:.0%} intervals."
    )
