"""Sugiyama's layered layout: layer assignment, crossing reduction and coordinate assignment.

An edge that spans several layers gets a dummy vertex in each intermediate layer. Dummy vertices
are ordered and spaced like nodes, so no edge passes through a node. Coordinates respect each
node's width; fast-sugiyama spaces all nodes equally, which makes large drawings much wider.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise

import networkx as nx
import numpy as np
from scipy.optimize import isotonic_regression

from slimbayes.numerics.arrays import Floats, Ints

NODE_GAP = 13.0
_SWEEP_COUNT = 6

Edges = Sequence[tuple[int, int]]


@dataclass(frozen=True)
class LayeredGraph:
    """A graph whose edges join adjacent layers. Dummy vertices are indexed after the nodes.

    Attributes
    ----------
    depth : (vertices,)
        The layer index of each vertex.
    layers
        The vertices of each layer.
    segments
        For each layer but the last, the (upper, lower) vertex pairs that join it to the next.
    paths
        For each original edge, its vertices from the upper endpoint to the lower.
    """

    depth: Ints
    layers: list[Ints]
    segments: list[Ints]
    paths: list[list[int]]


def assign_layers(node_count: int, edges: Edges) -> Ints:
    """Return each node's layer. An edge that closes a cycle with earlier edges is reversed."""
    graph = nx.empty_graph(node_count, nx.DiGraph)
    for source, target in edges:
        closes_cycle = nx.has_path(graph, target, source)
        graph.add_edge(*((target, source) if closes_cycle else (source, target)))
    depth = np.zeros(node_count, np.int64)
    generations = list(nx.topological_generations(graph))
    for level, nodes in enumerate(generations):
        depth[nodes] = level
    for node in (node for nodes in reversed(generations) for node in nodes):
        if graph.out_degree(node) > graph.in_degree(node):  # Moving it down reduces edge length.
            depth[node] = min(depth[child] for child in graph[node]) - 1
    return np.unique(depth, return_inverse=True)[1]


def insert_dummy_vertices(node_depth: Ints, edges: Edges) -> LayeredGraph:
    depths, paths = node_depth.tolist(), []
    for edge in edges:
        upper, lower = sorted(edge, key=depths.__getitem__)
        between = range(depths[upper] + 1, depths[lower])
        paths.append([upper, *range(len(depths), len(depths) + len(between)), lower])
        depths.extend(between)
    depth = np.array(depths)
    pairs = np.array([pair for path in paths for pair in pairwise(path)]).reshape(-1, 2)
    layers = [np.flatnonzero(depth == level) for level in range(depth.max() + 1)]
    segments = [pairs[depth[pairs[:, 0]] == level] for level in range(len(layers) - 1)]
    return LayeredGraph(depth, layers, segments, paths)


def reduce_crossings(graph: LayeredGraph) -> list[Ints]:
    """Order each layer by the barycentre heuristic, with seeded restarts for small graphs."""
    rng = np.random.default_rng(0)
    rank = np.zeros(len(graph.depth))
    best_layers, min_crossings = graph.layers, np.inf
    for _ in range(int(np.clip(400 // len(rank), 1, 8))):
        layers = [rng.permutation(layer) for layer in graph.layers]
        for layer in layers:
            rank[layer] = np.linspace(0, 1, len(layer) + 2)[1:-1]
        for sweep in range(_SWEEP_COUNT):
            _sort_by_barycenter(graph, layers, rank, downwards=sweep % 2 == 0)
            crossings = sum(_count_crossings(rank[segments]) for segments in graph.segments)
            if crossings < min_crossings:
                best_layers, min_crossings = list(layers), crossings
            if min_crossings == 0:
                return best_layers
    return best_layers


def _sort_by_barycenter(
    graph: LayeredGraph, layers: list[Ints], rank: Floats, *, downwards: bool
) -> None:
    """Run one sweep, updating `layers` and `rank` in place."""
    for level in range(1, len(layers)) if downwards else range(len(layers) - 2, -1, -1):
        fixed, free = graph.segments[level - 1].T if downwards else graph.segments[level].T[::-1]
        layer = layers[level]
        total = np.bincount(free, rank[fixed], len(rank))[layer] + 1e-3 * rank[layer]
        barycenter = total / (np.bincount(free, minlength=len(rank))[layer] + 1e-3)
        layers[level] = layer[np.argsort(barycenter, kind="stable")]
        rank[layers[level]] = np.linspace(0, 1, len(layer) + 2)[1:-1]


def _count_crossings(endpoint_ranks: Floats) -> int:
    upper, lower = endpoint_ranks.T
    return int(np.count_nonzero((upper[:, None] < upper) & (lower[:, None] > lower)))


def assign_coordinates(graph: LayeredGraph, layers: list[Ints], node_width: Floats) -> Floats:
    """Return each vertex's x: near the weighted mean of its neighbours, without overlap."""
    vertex_count, node_count = len(graph.depth), len(node_width)
    dummy_count = vertex_count - node_count
    dummy_width = np.interp(dummy_count, [40, 400], [7.0, 2.5])
    width = np.r_[node_width + NODE_GAP, np.full(dummy_count, dummy_width)]
    offsets = [np.cumsum(width[layer]) - width[layer] / 2 for layer in layers]
    x = np.zeros(vertex_count)
    for layer, offset in zip(layers, offsets, strict=True):
        x[layer] = offset - offset.mean()
    pairs = np.concatenate([*graph.segments, np.empty((0, 2), np.int64)])
    vertex, neighbor = np.r_[pairs, pairs[:, ::-1]].T
    # Segments between dummy vertices have the largest weight, which straightens long edges.
    weight = np.array([1.0, 1.5, 4.0])[
        (vertex >= node_count).astype(int) + (neighbor >= node_count)
    ]
    total_weight = np.bincount(vertex, weight, vertex_count) + 1e-9
    incident = [np.flatnonzero(graph.depth[vertex] == level) for level in range(len(layers))]
    for level in [*range(len(layers)), *range(len(layers) - 2, 0, -1)] * _SWEEP_COUNT:
        layer, rows = layers[level], incident[level]
        total = np.bincount(vertex[rows], weight[rows] * x[neighbor[rows]], vertex_count)[layer]
        # Least squares subject to the order and the minimum gaps is an isotonic regression.
        target = total / total_weight[layer] - offsets[level]
        x[layer] = isotonic_regression(target, weights=total_weight[layer]).x + offsets[level]
    return x - (x - width / 2).min()
