"""The network as a layered graph."""

from __future__ import annotations

from typing import Any

import numpy as np
import pandas as pd
from matplotlib.artist import Artist
from matplotlib.axes import Axes
from matplotlib.backend_bases import RendererBase
from matplotlib.patches import FancyBboxPatch, PathPatch, Polygon
from matplotlib.path import Path
from matplotlib.text import Text

from slimbayes.dag.reference import compare_with_reference
from slimbayes.numerics.arrays import Floats, Mask
from slimbayes.plotting import links, style
from slimbayes.plotting.canvas import Canvas
from slimbayes.plotting.edge_curves import BY_LEVEL, LINEAR
from slimbayes.plotting.figures.selection import select_labels
from slimbayes.plotting.formatting import (
    estimate_text_width,
    format_interval,
    format_link_tooltip,
    format_name,
    format_probability,
    truncate_names,
)
from slimbayes.plotting.graph_layout import Layout, compute_label_positions, compute_layout
from slimbayes.posterior import Posterior

_MAX_LINKS, _MAX_ISOLATED_NODES, _MAX_LABELLED_LINKS = 1200, 60, 40
_NODE_HEIGHT = 19.0
_OUTCOME_COLORS = {
    "right": style.BLUE,
    "reversed": style.ORANGE,
    "undecided": style.GREEN,
    "false": style.PURPLE,
    "missed": style.FOREGROUND,
}
# Vertices as (along, across) the edge, relative to its end, and the length cut from the line.
_ARROWHEAD = np.array([(-0.4, 0.0), (-6.8, 2.9), (-6.8, -2.9)]), 6.5
_BAR_HEAD = np.array([(-1.5, 3.4), (-3.2, 3.4), (-3.2, -3.4), (-1.5, -3.4)]), 3.2
_DIAMOND_HEAD = np.array([(-0.4, 0.0), (-4.4, 3.1), (-8.4, 0.0), (-4.4, -3.1)]), 7.5


def draw_network(
    posterior: Posterior,
    canvas: Canvas,
    *,
    min_probability: float = links.DEFAULT_THRESHOLD,
    variables: Any = None,
    reference: Any = None,
    sideways: bool | None = None,
) -> None:
    """Draw the links that reach `min_probability` and are incident to `variables`."""
    selected = select_labels(posterior.schema.names, variables)
    table = _list_links(posterior, min_probability, reference)
    table = table[
        table.get("source_variable", table["source_index"]).isin(selected)
        | table["target_index"].isin(selected)
    ]
    own_lags: dict[int, str] = {}
    if posterior.max_lag and reference is None:
        table, own_lags = _merge_lags(posterior, table)
        canvas.notes.append(
            "A label lists the lags of a link, and ↺ those of a variable's own past."
        )
    add_legend(canvas, table, has_reference=reference is not None)
    if len(table) > _MAX_LINKS:
        canvas.notes.append(f"The {_MAX_LINKS:,} most probable of {len(table):,} links.")
    table = table.sort_values("displayed_probability", ascending=False, kind="stable")[:_MAX_LINKS]
    endpoints = table[["source_index", "target_index"]].to_numpy(int)
    nodes, empty_message = np.union1d(endpoints, selected), ""
    if table.empty and not own_lags:
        empty_message = f"No link reaches a probability of {min_probability:g}."
        canvas.notes.append(empty_message)
    if (isolated_count := len(np.setdiff1d(selected, endpoints))) > _MAX_ISOLATED_NODES:
        nodes = np.unique(endpoints)
        canvas.notes.append(f"{isolated_count:,} variables without a drawn link are omitted.")
    if not len(nodes):
        canvas.notes.clear()
        return canvas.draw_message(empty_message)

    labels = list(links.get_node_names(posterior)[nodes])
    texts = [
        text + own_lags.get(node, "")
        for node, text in zip(nodes, truncate_names(labels), strict=True)
    ]
    edges = np.searchsorted(nodes, endpoints).tolist()
    layout = choose_layout(texts, edges, sideways, canvas.get_available_size())
    ax = canvas.create_axes(*layout.extent)
    zoom = configure_graph_axes(ax, layout)
    draw_links(canvas, ax, table, layout.routes, zoom)
    boxes = draw_nodes(
        canvas, ax, layout, labels, texts, zoom, len(posterior.schema.names) <= nodes
    )
    for index in np.flatnonzero(~np.isin(nodes, endpoints)):
        boxes[index].set_edgecolor(style.LIGHT_GREY)


def configure_graph_axes(ax: Axes, layout: Layout) -> float:
    """Give `ax` the coordinates of `layout`, and return the factor by which it shrinks them."""
    ax.set(xlim=(0, layout.extent[0]), ylim=(layout.extent[1], 0), aspect="equal")
    ax.set_axis_off()
    return float(min(1, *(style.get_axes_size(ax) / layout.extent)))


def draw_nodes(
    canvas: Canvas, ax: Axes, layout: Layout, labels: list[Any], texts: list[str], zoom: float,
    is_hidden: Mask | None = None,
) -> list[FancyBboxPatch]:  # fmt: skip
    """Draw a box with each of `texts`, and return the boxes."""
    boxes = []
    for index, label in enumerate(labels):
        center = layout.centers[index]
        box = _create_node_box(
            center, layout.sizes[index], is_hidden is not None and is_hidden[index]
        )
        box.set(edgecolor=style.FOREGROUND, linewidth=0.8 * zoom)
        text, name = _DataScaledText(center, texts[index], style.FONT_SIZE), format_name(label)
        canvas.add_tooltip(_add_artists(ax, [box, text]), name, name=name)
        boxes.append(box)
    return boxes


def _list_links(posterior: Posterior, min_probability: float, reference: Any) -> pd.DataFrame:
    """Return edges and loadings, with `color`, `sign`, `is_hidden` and `description`."""
    parts = []
    if reference is not None:
        parts.append(_list_outcomes(posterior, min_probability, reference))
    elif posterior.has_edges:
        parts.append(add_sign_columns(links.list_edges(posterior, min_probability)))
    parts = [part.assign(is_hidden=False) for part in parts]
    if posterior.has_factors:
        loadings = add_sign_columns(links.list_loadings(posterior, min_probability))
        if reference is not None:  # Colours then encode outcomes, not signs.
            loadings = loadings.assign(color=style.GREY, sign=1)
        parts.append(loadings.assign(is_hidden=posterior.has_edges))
    return links.concatenate_links(parts)


def _merge_lags(posterior: Posterior, table: pd.DataFrame) -> tuple[pd.DataFrame, dict[int, str]]:
    """Return a link for each pair, with its `lags` as text, and a suffix for each own past."""
    keys = ["source_variable", "target_index", "direction_known"]
    by_pair = table.sort_values("lag").groupby(keys)
    lags = by_pair["lag"].transform(lambda each: " & ".join(map(str, each)))
    is_mixed = by_pair["sign"].transform("nunique") > 1
    descriptions = table["description"].radd(table["lag"].map("lag {}: ".format)).sort_index()
    names = links.get_node_names(posterior)
    merged = table.assign(
        lags=lags,
        sign=table["sign"].mask(is_mixed, 0),
        color=table["color"].mask(is_mixed, style.GREEN),
        description=descriptions.groupby([table[key] for key in keys]).transform("\n".join),
        source=names[table["source_variable"]],
        source_index=table["source_variable"],
    ).drop_duplicates(keys)
    own = merged[merged["source_index"] == merged["target_index"]]
    suffixes = {link.target_index: f" ↺{link.lags}" for link in own.itertuples()}
    return merged.drop(own.index), suffixes


def add_sign_columns(table: pd.DataFrame) -> pd.DataFrame:
    return table.assign(
        color=[style.get_edge_color(link) for link in table.itertuples()],
        sign=np.where(table["weight"] < 0, -1, 1) * table["has_sign"],
        description=[_describe_weight(link) for link in table.itertuples()],
    )


def _describe_weight(link: Any) -> str:
    if link.shape == BY_LEVEL:
        return "differs by level"
    noun = "weight" if link.shape == LINEAR else f"{link.shape}; average slope"
    return f"{noun} {format_interval(link)}"


def _list_outcomes(posterior: Posterior, min_probability: float, reference: Any) -> pd.DataFrame:
    links.require_edges(posterior)
    table = compare_with_reference(posterior, reference, min_probability).edges
    table = links.add_index_columns(posterior, links.add_probability_columns(table))
    is_missed = table["outcome"] == "missed"
    return table.assign(
        color=table["outcome"].map(_OUTCOME_COLORS),
        sign=1,
        description=table["outcome"],
        direction_known=table["direction_known"] | is_missed,
        displayed_probability=table["displayed_probability"].mask(is_missed, 0.0),
    )


def add_legend(canvas: Canvas, table: pd.DataFrame, has_reference: bool) -> None:
    def add_entry(label: str, color: str, probability: float = 1, **properties: Any) -> None:
        properties |= _get_line_properties(probability)
        canvas.legend.append(style.create_legend_handle(label, color, **properties))

    if has_reference:
        for outcome, color in _OUTCOME_COLORS.items():
            if (count := (table["description"] == outcome).sum()) or outcome != "undecided":
                add_entry(f"{outcome} ({count})", color, outcome != "missed", marker=">")
    else:
        if (table["sign"] > 0).any():
            add_entry("positive", style.BLUE, marker=">")
        if (table["sign"] < 0).any():
            add_entry("negative", style.VERMILION, marker="|", markersize=7, markeredgewidth=1.8)
        if (table["sign"] == 0).any():
            add_entry("no single sign", style.GREEN, marker="D")
    if not table["direction_known"].all():
        add_entry("direction undecided", style.GREY, linestyle=style.DASHED)
    if table["is_hidden"].any():
        add_entry("from a hidden cause", style.GREY, linestyle=style.DOTTED)
    if table["displayed_probability"].between(0, links.HIGH_PROBABILITY, "neither").any():
        add_entry("less probable", style.BLUE, 0.5)


def _get_line_properties(probability: float) -> dict[str, Any]:
    return {"linewidth": 0.6 + 1.1 * probability**2, "alpha": 0.45 + 0.55 * probability**2}


def choose_layout(
    texts: list[str], edges: Any, sideways: bool | None, available_size: Floats | None
) -> Layout:
    """If `sideways` is None and the size is fixed, choose the orientation that shrinks less."""
    widths = [max(estimate_text_width(text, style.FONT_SIZE) + 12, 30) for text in texts]
    sizes = np.array([(width, _NODE_HEIGHT) for width in widths])
    if sideways is not None or available_size is None:
        return compute_layout(sizes, edges, sideways)
    layouts = [compute_layout(sizes, edges, orientation) for orientation in (False, True)]
    return max(layouts, key=lambda layout: min(1, *(available_size / layout.extent)))


def draw_links(
    canvas: Canvas, ax: Axes, table: pd.DataFrame, routes: list[Floats], zoom: float
) -> None:
    """Draw in table order, most probable first, so that certain links cover no label."""
    width_scale = zoom * float(np.interp(len(table), [60, 300], [1, 0.5]))
    is_labelled = table["displayed_probability"].between(0, 0.945, "neither")
    texts = table["displayed_probability"].map(format_probability)
    if "lags" in table:
        texts = [
            f"{lags} ({text})" if is_uncertain else lags
            for lags, text, is_uncertain in zip(table["lags"], texts, is_labelled, strict=True)
        ]
        is_labelled[:] = True
    if "label" in table:
        texts, is_labelled = table["label"], table["label"] != ""
    positions = {}
    if len(table) <= _MAX_LABELLED_LINKS:
        positions = compute_label_positions(routes, np.flatnonzero(is_labelled).tolist())
    for index, link in enumerate(table.itertuples()):
        artists = _add_artists(ax, _create_arrow(link, routes[index], width_scale))
        if index in positions:
            label = _DataScaledText(positions[index], list(texts)[index], 7)
            label.set_bbox({"boxstyle": "round,pad=0.1", "fc": style.WHITE, "lw": 0, "alpha": 0.9})
            artists += _add_artists(ax, [label])
            label.set(clip_on=False, in_layout=True)
            canvas.edge_labels.append(label)
        tooltip = format_link_tooltip(link)
        if link.reverse_probability >= 0.005:
            tooltip += f", reverse {format_probability(link.reverse_probability)}"
        canvas.add_tooltip(
            artists,
            f"{tooltip}\n{link.description}",
            source=format_name(link.source),
            target=format_name(link.target),
            probability=format_probability(link.link_probability),
        )


def _create_arrow(link: Any, route: Floats, width_scale: float) -> list[Artist]:
    """End in an arrowhead, a bar or a diamond, by `link.sign`, so that signs survive greyscale."""
    properties = _get_line_properties(link.displayed_probability)
    properties["linewidth"] *= width_scale
    heads: list[Artist] = []
    if link.direction_known:
        properties["linestyle"] = style.DOTTED if link.is_hidden else "solid"
        tangent = (route[-1] - route[-2]) / np.hypot(*(route[-1] - route[-2]))
        outline, length = {1: _ARROWHEAD, -1: _BAR_HEAD, 0: _DIAMOND_HEAD}[link.sign]
        vertices = route[-1] + outline @ [tangent, [-tangent[1], tangent[0]]]
        heads = [Polygon(vertices, facecolor=link.color, linewidth=0, alpha=properties["alpha"])]
        route = np.r_[route[:-2], route[-2:] - length * tangent]
        if len(route) > 4 and (route[-1] - route[-4]) @ tangent < 0:
            route = np.r_[route[:-4], route[-1:]]  # The head is longer than the last segment.
    else:
        properties["linestyle"] = style.DASHED
    path = Path(route, [Path.MOVETO] + [Path.CURVE4] * (len(route) - 1))
    return [PathPatch(path, fill=False, edgecolor=link.color, **properties), *heads]


def _create_node_box(center: Floats, size: Floats, is_hidden: bool) -> FancyBboxPatch:
    shape = f"round,pad=0,rounding_size={_NODE_HEIGHT / 2 if is_hidden else 3}"
    fill, linestyle = ("#e4e7eb", style.DASHED) if is_hidden else (style.WHITE, "solid")
    x, y = center - size / 2
    return FancyBboxPatch((x, y), size[0], size[1], shape, facecolor=fill, linestyle=linestyle)


def _add_artists(ax: Axes, artists: list[Artist]) -> list[Artist]:
    for artist in artists:
        artist.set_zorder(2)  # With equal z-orders, artists are drawn in the order of insertion.
        artist.set_in_layout(False)
        ax.add_artist(artist)
    return artists


class _DataScaledText(Text):
    """Centred text whose font size is in data units, so that it fits its box at any axes size."""

    def __init__(self, position: Floats, text: str, data_size: float) -> None:
        properties: dict[str, Any] = {"ha": "center", "va": "center_baseline", **style.LITERAL_TEXT}
        x, y = position
        super().__init__(x, y, text, color=style.FOREGROUND, size=data_size, **properties)
        self._data_size = data_size

    def draw(self, renderer: RendererBase) -> None:
        pixels_per_unit = self.get_transform().get_affine().get_matrix()[0, 0]
        points_per_unit = pixels_per_unit / renderer.points_to_pixels(1.0)
        self.set_fontsize(max(1, round(self._data_size * points_per_unit, 2)))
        super().draw(renderer)
