"""Node positions, edge routes and edge label positions of a directed graph, in points."""

from __future__ import annotations

from dataclasses import dataclass

import networkx as nx
import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from scipy.spatial.distance import cdist

from slimbayes.numerics.arrays import Floats, Ints
from slimbayes.plotting.layers import (
    NODE_GAP,
    Edges,
    LayeredGraph,
    assign_coordinates,
    assign_layers,
    insert_dummy_vertices,
    reduce_crossings,
)

_LAYER_GAP, _PORT_GAP, _COMPONENT_GAP = 38.0, 6.5, 14.0
_PAGE_ASPECT_RATIO = 1.25  # Width over height.


@dataclass(frozen=True)
class Layout:
    """A drawing in which x increases to the right and y downwards.

    Attributes
    ----------
    centers, sizes : (nodes, 2)
        A node may be larger than requested, to fit the ports of its edges.
    routes
        For each edge, the control points of a cubic Bézier spline from its source to its target.
    extent : (2,)
        The width and height of the drawing.
    """

    centers: Floats
    sizes: Floats
    routes: list[Floats]
    extent: Floats


def compute_layout(sizes: Floats, edges: Edges, sideways: bool | None = None) -> Layout:
    """Lay out each connected component in layers, and pack the components, isolated nodes last.

    Edges point right if `sideways` and down otherwise. None chooses what fits a page better.
    """
    graph = nx.empty_graph(len(sizes))
    graph.add_edges_from(edges)
    components = sorted(map(sorted, nx.connected_components(graph)), key=lambda nodes: -len(nodes))
    depth = assign_layers(len(sizes), edges)
    if sideways is None:
        sideways = _is_sideways_smaller(sizes[components[0]], depth[components[0]])
    axis_order = slice(None, None, -1 if sideways else 1)

    component_index, local_index = np.zeros((2, len(sizes)), np.int64)
    for index, nodes in enumerate(components):
        component_index[nodes], local_index[nodes] = index, range(len(nodes))
    endpoints = np.array(edges, np.int64).reshape(-1, 2)
    edge_component = component_index[endpoints[:, 0]]
    layouts = []
    for index, nodes in enumerate(components):
        local_edges = local_index[endpoints[edge_component == index]].tolist()
        levels = np.unique(depth[nodes], return_inverse=True)[1]
        layouts.append(_compute_component_layout(sizes[nodes][:, axis_order], levels, local_edges))

    extents = np.array([layout.extent[axis_order] for layout in layouts])
    origins = _pack_components(extents, len(np.unique(edge_component)))
    centers, final_sizes = np.zeros_like(sizes), np.zeros_like(sizes)
    for nodes, layout, origin in zip(components, layouts, origins, strict=True):
        centers[nodes] = layout.centers[:, axis_order] + origin
        final_sizes[nodes] = layout.sizes[:, axis_order]
    local_routes = [iter(layout.routes) for layout in layouts]
    routes = [next(local_routes[index])[:, axis_order] + origins[index] for index in edge_component]
    return Layout(centers, final_sizes, routes, (origins + extents).max(axis=0) + 1)


def _is_sideways_smaller(sizes: Floats, depth: Ints) -> bool:
    widths = [sizes[depth == level, 0] for level in np.unique(depth)]
    height = sizes[:, 1].max()
    downwards = max(
        max((layer + NODE_GAP).sum() for layer in widths) / _PAGE_ASPECT_RATIO,
        len(widths) * (height + _LAYER_GAP),
    )
    sideways = max(
        sum(layer.max() + _LAYER_GAP for layer in widths) / _PAGE_ASPECT_RATIO,
        max(map(len, widths)) * (height + NODE_GAP),
    )
    return bool(max(sideways, 330) < downwards)


def _pack_components(extents: Floats, connected_count: int) -> Floats:
    """Return top left corners by shelf packing. Isolated nodes start a new shelf, without gaps."""
    area = (extents[1:] + _COMPONENT_GAP).prod(axis=1).sum()
    max_width = max(extents[:, 0].max(), np.sqrt(1.6 * area), 320)
    shelves: list[list[int]] = []
    shelf_width = np.inf
    for index, extent in enumerate(extents):
        if shelf_width + extent[0] > max_width or index == connected_count:
            shelves.append([])
            shelf_width = 0.0
        shelves[-1].append(index)
        shelf_width += extent[0] + _COMPONENT_GAP * (index < connected_count)
    origins, top = np.zeros_like(extents), 2.0
    for shelf in shelves:
        gap = _COMPONENT_GAP * (shelf[0] < connected_count)
        right = np.cumsum(extents[shelf, 0] + gap)
        origins[shelf, 0] = right - extents[shelf, 0] - (right[-1] + gap) / 2
        origins[shelf, 1] = top
        top += extents[shelf, 1].max() + gap
    return origins - [origins[:, 0].min() - 2, 0]


def _compute_component_layout(sizes: Floats, depth: Ints, edges: Edges) -> Layout:
    """Lay out one connected component from top to bottom."""
    if not edges:
        return Layout(sizes / 2 + 3, sizes, [], sizes[0] + 6)
    graph = insert_dummy_vertices(depth, edges)
    endpoints = np.array([(path[0], path[-1]) for path in graph.paths])
    port_count = np.maximum(*(np.bincount(side, minlength=len(sizes)) for side in endpoints.T))
    sizes = np.c_[np.maximum(sizes[:, 0], np.minimum(port_count * _PORT_GAP, 120)), sizes[:, 1]]
    x = assign_coordinates(graph, reduce_crossings(graph), sizes[:, 0])

    heights = np.array([sizes[depth == level, 1].max() for level in range(depth.max() + 1)])
    # Nearly horizontal edges overlap, so the gap grows with the largest horizontal span.
    span = np.array([np.ptp(x[segments], axis=1).max() for segments in graph.segments])
    gaps = np.r_[2, np.clip(0.15 * span + 22, _LAYER_GAP, max(80, 500 / len(span)))]
    y = np.cumsum(gaps + heights) - heights / 2

    routes = []
    for edge, path, ports in zip(edges, graph.paths, _assign_ports(graph, x, sizes), strict=True):
        levels, path_x = graph.depth[path], np.r_[ports[0], x[path[1:-1]], ports[1]]
        node_heights = sizes[[path[0], path[-1]], 1]
        route = _route_edge(path_x, y[levels], heights[levels] / 2, node_heights / 2)
        routes.append(route if path[0] == edge[0] else route[::-1])
    centers = np.c_[x[: len(sizes)], y[depth]]
    right = max(x.max() + 3, (centers[:, 0] + sizes[:, 0] / 2).max() + NODE_GAP / 2)
    return Layout(centers, sizes, routes, np.array([right, y[-1] + heights[-1] / 2 + 2]))


def _assign_ports(graph: LayeredGraph, x: Floats, sizes: Floats) -> Floats:
    """Return (edges, 2): the x at which each edge meets its nodes, ordered to avoid crossings."""
    ports = np.zeros((len(graph.paths), 2))
    for side, (end, adjacent) in enumerate([(0, 1), (-1, -2)]):
        node, neighbor = np.array([(path[end], path[adjacent]) for path in graph.paths]).T
        order = np.lexsort((x[neighbor], node))
        node = node[order]
        count = np.bincount(node)[node]
        rank = np.arange(len(node)) - np.searchsorted(node, node)
        spacing = np.minimum((sizes[node, 0] - 3) / count, 11)
        ports[order, side] = x[node] + (rank - (count - 1) / 2) * spacing
    return ports


def _route_edge(
    x: Floats, y: Floats, layer_half_height: Floats, node_half_height: Floats
) -> Floats:
    """Interpolate (x, y) by a spline that is nearly vertical within layers, to avoid nodes."""
    top, bottom = y - layer_half_height, y + layer_half_height
    secant = np.diff(x) / (top[1:] - bottom[:-1])
    minmod = np.where(
        secant[:-1] * secant[1:] > 0, np.minimum(abs(secant[:-1]), abs(secant[1:])), 0
    )
    inner_slope = np.sign(secant[1:]) * np.minimum(0.6 * minmod, 5 / layer_half_height[1:-1])
    # From a node that is lower than its layer, the edge runs vertically to the layer's boundary.
    fills_layer = layer_half_height[[0, -1]] - node_half_height < 1
    end_slope = np.clip(0.5 * secant[[0, -1]], -0.8, 0.8) * fills_layer
    slope = np.r_[end_slope[0], inner_slope, end_slope[1]]
    shift = np.r_[0, inner_slope * layer_half_height[1:-1], 0]
    knots = np.stack([x - shift, top, slope, x + shift, bottom, slope], axis=1).reshape(-1, 3)
    knots[0, 1], knots[-1, 1] = y[0] + node_half_height[0], y[-1] - node_half_height[1]
    knots = knots[int(fills_layer[0]) : len(knots) - int(fills_layer[1])]
    points, tangent = knots[:, :2], np.c_[knots[:, 2], np.ones(len(knots))]
    length = 0.42 * np.diff(points[:, 1])[:, None]
    controls = [points[:-1] + length * tangent[:-1], points[1:] - length * tangent[1:], points[1:]]
    return np.r_[points[:1], np.stack(controls, axis=1).reshape(-1, 2)]


def compute_label_positions(routes: list[Floats], edge_indices: list[int]) -> dict[int, Floats]:
    """Choose a point near the middle of each listed route, far from other edges and labels."""
    t = np.linspace(0, 1, 12, endpoint=False)[:, None]
    bernstein = np.hstack([(1 - t) ** 3, 3 * t * (1 - t) ** 2, 3 * t**2 * (1 - t), t**3])
    controls = (sliding_window_view(route, 4, axis=0)[::3] for route in routes)
    curves = [np.einsum("tc,pxc->ptx", bernstein, each).reshape(-1, 2) for each in controls]
    endpoints = [route[[0, -1]] for route in routes]
    label_aspect = np.array([1.6, 1])
    positions: dict[int, Floats] = {}
    for index in edge_indices:
        curve, labels = curves[index], np.reshape(list(positions.values()), (-1, 2))
        obstacles = np.concatenate([*curves[:index], *curves[index + 1 :], *endpoints])
        clearance = np.minimum.reduce([
            cdist(curve / label_aspect, obstacles / label_aspect).min(axis=1),
            cdist(curve, labels).min(axis=1, initial=np.inf) - 12,
            cdist(curve, endpoints[index]).min(axis=1) - 10,
        ])  # fmt: skip
        distance_from_middle = abs(np.linspace(-1, 1, len(curve)))
        positions[index] = curve[(np.minimum(clearance, 10) - distance_from_middle).argmax()]
    return positions
