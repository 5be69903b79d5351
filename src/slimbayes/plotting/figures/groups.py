"""The networks of two groups, side by side on one layout."""

from __future__ import annotations

from typing import Any

import numpy as np
import pandas as pd

from slimbayes.experiments.summaries import (
    compare_groups,
    get_change_codes,
    locate_group_pair,
    select_distant_groups,
)
from slimbayes.numerics.arrays import Ints, Mask
from slimbayes.plotting import links, style
from slimbayes.plotting.canvas import Canvas
from slimbayes.plotting.figures.network import (
    choose_layout,
    configure_graph_axes,
    draw_links,
    draw_nodes,
)
from slimbayes.plotting.figures.selection import select_labels
from slimbayes.plotting.formatting import (
    format_number,
    format_probability,
    truncate_name,
    truncate_names,
)
from slimbayes.posterior import Posterior

_MAX_LINKS = 150
_CHANGED_FILL = "#fde3b0"


def draw_groups(
    posterior: Posterior,
    canvas: Canvas,
    *,
    a: Any = None,
    b: Any = None,
    min_probability: float = links.DEFAULT_THRESHOLD,
    variables: Any = None,
) -> None:
    """Draw the edges in groups `a` and `b`; by default, in the two that differ most."""
    names, labels = posterior.schema.names, select_distant_groups(posterior, a, b)
    table = links.add_probability_columns(compare_groups(posterior, *labels, min_probability))
    table, selected = links.add_index_columns(posterior, table), select_labels(names, variables)
    table = table[table["source_index"].isin(selected) | table["target_index"].isin(selected)]
    if len(table) > _MAX_LINKS:
        canvas.notes.append(f"The {_MAX_LINKS} of {len(table):,} edges that most probably differ.")
        table = table[:_MAX_LINKS]
    groups = locate_group_pair(posterior.schema, *labels)
    is_changed: Mask = (get_change_codes(posterior)[:, groups] > 0).mean(axis=0) >= 0.5
    endpoints = table[["source_index", "target_index"]].to_numpy(int)
    changed = selected[is_changed[:, selected].any(axis=0)]
    nodes: Ints = np.union1d(endpoints, changed[:_MAX_LINKS])
    if not len(nodes):
        return canvas.draw_message("No edge is probable, and neither group changes a variable.")

    texts = truncate_names(names[nodes])
    layout = choose_layout(texts, np.searchsorted(nodes, endpoints).tolist(), None, None)
    axes = canvas.create_grid(2, *layout.extent)
    for ax, label, column, is_filled in zip(axes, labels, "ab", is_changed, strict=True):
        ax.set_title(
            truncate_name(label), size=style.FONT_SIZE, weight="bold", **style.LITERAL_TEXT
        )
        zoom = configure_graph_axes(ax, layout)
        draw_links(canvas, ax, _describe_links(table, f"weight_{column}"), layout.routes, zoom)
        boxes = draw_nodes(canvas, ax, layout, list(names[nodes]), texts, zoom)
        for index in np.flatnonzero(is_filled[nodes]):
            boxes[index].set_facecolor(_CHANGED_FILL)
    _add_legend(canvas, table)


def _describe_links(table: pd.DataFrame, column: str) -> pd.DataFrame:
    """An edge that differs has its weight as a label, and the colour of its sign."""
    weight, differs = table[column], table["difference_probability"] >= 0.5
    texts = weight.map(format_number).mask(weight.isna(), "by level")
    probabilities = table["difference_probability"].map(format_probability)
    return table.assign(
        color=np.select([~differs, weight < 0], [style.GREY, style.VERMILION], style.BLUE),
        sign=np.where(weight.where(differs, table["weight_a"]) < 0, -1, 1) * weight.notna(),
        is_hidden=False,
        label=texts.where(differs, ""),
        description="weight " + texts.astype(str) + ", differs with " + probabilities.astype(str),
    )


def _add_legend(canvas: Canvas, table: pd.DataFrame) -> None:
    canvas.legend += [
        style.create_legend_handle("same weight", style.GREY, marker=">"),
        style.create_legend_handle("differs: positive", style.BLUE, marker=">"),
        style.create_legend_handle("differs: negative", style.VERMILION, marker="|"),
        style.create_legend_handle("changed variable", _CHANGED_FILL, linewidth=7),
    ]
    if not table["direction_known"].all():
        canvas.legend.append(
            style.create_legend_handle("direction undecided", style.GREY, linestyle=style.DASHED)
        )
    canvas.notes.append("A number is a weight. A variable is changed relative to the reference.")
