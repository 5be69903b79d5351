"""Forest plots: estimates with their intervals."""

from __future__ import annotations

from typing import Any

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.lines import Line2D

from slimbayes.plotting import links, style
from slimbayes.plotting.canvas import Canvas, choose_column_count
from slimbayes.plotting.figures.selection import find_largest, select_edges, select_factors
from slimbayes.plotting.formatting import (
    format_count,
    format_interval,
    format_link,
    format_link_tooltip,
    format_number,
    truncate_name,
    truncate_names,
)
from slimbayes.plotting.tables import classify_models
from slimbayes.posterior import Posterior

_ROW_HEIGHT, _MAX_PANELS = 12.0, 24
_RESULT_COLORS = {
    "best": style.BLUE,
    "first choice": style.BLUE,
    "tied": style.ORANGE,
    "worse": style.GREY,
}


def draw_weights(
    posterior: Posterior,
    canvas: Canvas,
    *,
    min_probability: float = links.DEFAULT_THRESHOLD,
    source: Any = None,
    target: Any = None,
    top: int = 30,
    level: float = links.DEFAULT_LEVEL,
    standardise: bool = True,
) -> None:
    table = select_edges(
        posterior, links.list_edges(posterior, min_probability, level), source, target
    )
    _draw_largest_links(canvas, table, "weight", top, level, standardise)


def draw_effects(
    posterior: Posterior,
    canvas: Canvas,
    *,
    min_probability: float = links.DEFAULT_THRESHOLD,
    source: Any = None,
    target: Any = None,
    top: int = 30,
    level: float = links.DEFAULT_LEVEL,
    standardise: bool = True,
) -> None:
    table = links.list_total_effects(posterior, min_probability, level, source, target)
    _draw_largest_links(canvas, table, "total effect", top, level, standardise)


def _draw_largest_links(
    canvas: Canvas, table: pd.DataFrame, noun: str, top: int, level: float, standardise: bool
) -> None:
    if omitted_count := table["weight"].isna().sum():
        omitted = format_count(omitted_count, "pair")
        canvas.notes.append(f"Omitted: {omitted} with no single {noun}, such as categorical ones.")
    table = table[table["weight"].notna()]
    if table.empty:
        return canvas.draw_message(f"No {noun} is probable enough to show.")
    if len(table) > top:
        canvas.notes.append(f"The {top} largest of {len(table):,}.")
    table = _select_largest(table, top, standardise)
    ax = canvas.create_axes(250, _ROW_HEIGHT * (len(table) + 1))
    draw_forest(canvas, ax, table, [format_link(link) for link in table.itertuples()])
    style.label_axes(ax, f"{'standardised ' * standardise}{noun}, with {level:.0%} interval")


def draw_top_loadings(
    posterior: Posterior,
    canvas: Canvas,
    *,
    min_probability: float = links.DEFAULT_THRESHOLD,
    factors: Any = None,
    top: int = 10,
    level: float = links.DEFAULT_LEVEL,
    standardise: bool = True,
) -> None:
    selected = select_factors(posterior, canvas, factors, _MAX_PANELS)
    is_probable = posterior.summary["loading_probability"].to_numpy() >= min_probability
    magnitude = abs(posterior.summary["loading_mean"].to_numpy())
    tables = []
    for factor in selected[is_probable[:, selected].any(axis=0)]:
        variables = np.flatnonzero(is_probable[:, factor])
        variables = variables[find_largest(magnitude[variables, factor], top)]
        table = links.tabulate_loadings(
            posterior, variables, np.full_like(variables, factor), level
        )
        tables.append(_select_largest(table, top, standardise))
    if not tables:
        return canvas.draw_message("No loading is probable enough to show.")
    row_count, width = max(map(len, tables)), 100 if choose_column_count(len(tables)) == 4 else 120
    axes = canvas.create_grid(len(tables), width, _ROW_HEIGHT * (row_count + 1))
    for ax, table in zip(axes, tables, strict=True):
        names = truncate_names(table["target"]) + [""] * (row_count - len(table))
        draw_forest(canvas, ax, table, names)
        title = truncate_name(table["source"].iloc[0])
        style.label_axes(ax, f"{'standardised ' * standardise}loading", title=title)
    canvas.notes.append(f"Up to {top} variables for each factor, with {level:.0%} intervals.")


def _select_largest(table: pd.DataFrame, top: int, standardise: bool) -> pd.DataFrame:
    """Return the `top` rows by absolute standardised weight, sorted by decreasing weight."""
    table = table.iloc[find_largest(abs(table["weight"] * table["standardization"]).array, top)]
    multiplier = table["standardization"] if standardise else 1.0
    scaled = {name: table[name] * multiplier for name in ("weight", "lower", "upper")}
    return table.assign(**scaled).sort_values("weight", ascending=False)


def draw_forest(canvas: Canvas, ax: Axes, table: pd.DataFrame, names: list[str]) -> None:
    """Draw one interval for each row of a link table, with an open marker if it is uncertain."""
    label = f"probability below {links.HIGH_PROBABILITY}"
    if not table["direction_known"].all():
        label += ", or direction undecided"
    for y, link in enumerate(table.itertuples()):
        is_uncertain = link.probability < links.HIGH_PROBABILITY or not link.direction_known
        values, color = (link.lower, link.weight, link.upper), style.get_edge_color(link)
        line = _draw_interval(ax, values, y, color, is_uncertain)
        canvas.add_tooltip([line], f"{format_link_tooltip(link)}\n{format_interval(link)}")
        if is_uncertain:
            canvas.legend = [_create_open_handle(label)]
    if not table["has_sign"].all():
        label = "average of a slope with no single sign"
        canvas.legend.append(style.create_legend_handle(label, style.GREEN, marker="o"))
    _configure_forest_axes(ax, names)


def draw_comparison(table: pd.DataFrame, canvas: Canvas) -> None:
    """Draw each model's elpd difference from the highest, with two paired standard errors."""
    results = classify_models(table)
    ax = canvas.create_axes(300, 24 * len(table))
    names, is_flagged = [], table.get("status", pd.Series("ok", table.index)) != "ok"
    for y, (name, result) in enumerate(zip(table.index, results, strict=True)):
        names.append(truncate_name(name) + " (failed)" * (result == "failed"))
        if result != "failed":
            difference, margin = table["diff"].iloc[y], 2 * table["diff_se"].iloc[y]
            values = difference - margin, difference, difference + margin
            line = _draw_interval(ax, values, y, _RESULT_COLORS[result], is_flagged.iloc[y])
            tooltip = f"{name}\n{format_number(difference)} ± {format_number(margin)}"
            canvas.add_tooltip([line], tooltip)
    for result, color in _RESULT_COLORS.items():
        if result in results:
            canvas.legend.append(style.create_legend_handle(result, color, marker="o"))
    if (is_flagged & table["elpd"].notna()).any():
        canvas.legend.append(_create_open_handle("not converged"))
    _configure_forest_axes(ax, names)
    style.label_axes(ax, "elpd difference from the highest (± 2 standard errors)")


def _draw_interval(
    ax: Axes, values: tuple[float, float, float], y: int, color: str, is_open: bool
) -> Line2D:
    """Draw `values`, which are (lower, estimate, upper), with a marker at the estimate."""
    marker: dict[str, Any] = {"marker": "o", "ms": 4.5, "mfc": style.WHITE if is_open else color}
    line = Line2D(
        values, [y] * 3, color=color, lw=1.4, solid_capstyle="butt", markevery=[1], **marker
    )
    return ax.add_line(line)


def _configure_forest_axes(ax: Axes, names: list[str]) -> None:
    ax.axvline(0, **style.REFERENCE_LINE)
    ax.autoscale(axis="x")
    style.set_category_ticks(ax, "y", names)


def _create_open_handle(label: str) -> Line2D:
    properties = {"linestyle": "none", "marker": "o", "markerfacecolor": style.WHITE}
    return style.create_legend_handle(label, style.FOREGROUND, **properties)
