"""A directed graph that is updated in place, one edge at a time."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from slimbayes.dag.prior import EDGE, GIVEN, SHIFT, EdgePrior
from slimbayes.numerics.arrays import Floats, Ints, Mask
from slimbayes.numerics.jit import jit_internal, jit_kernel_no_refcount, jit_no_refcount
from slimbayes.numerics.references import pass_by_reference


@pass_by_reference
class Graph(NamedTuple):
    """One chain's graph. Matrices are [child, parent]; a family is a child and its parents."""

    adjacency: Mask
    parents: Ints  # the first `in_degree` entries of each row, in ascending order
    in_degree: Ints
    score: Floats  # the local score of each family, without edge penalties
    proposed_score: Floats  # the same under the last proposal
    neg_log_prior_odds: Floats  # of each edge class; 0 for GIVEN


def create_graph(edge_prior: EdgePrior, adjacency: Mask | None = None) -> Graph:
    """Return a graph with the edges in `adjacency`, or an empty one. All scores are 0."""
    shape = variable_count, _ = edge_prior.fixed_penalty.shape
    # The initial odds correspond to two parents per variable among the variables, one in each
    # further class, and a shift probability of 1/5.
    inverse_odds = np.maximum(edge_prior.class_sizes / variable_count, 1)
    inverse_odds[[GIVEN, EDGE, SHIFT]] = 1, max(1, inverse_odds[EDGE] / 2), 4
    graph = Graph(
        adjacency=np.zeros(shape, bool),
        parents=np.zeros(shape, np.int64),
        in_degree=np.zeros(variable_count, np.int64),
        score=np.zeros(variable_count),
        proposed_score=np.zeros(variable_count),
        neg_log_prior_odds=np.log(inverse_odds),
    )
    if adjacency is not None:
        toggle_edges(graph, list_edges(adjacency))
    return graph


def list_edges(adjacency: Mask) -> Ints:
    """Return the (child, parent) pairs of an adjacency matrix, grouped by child."""
    return np.ascontiguousarray(np.argwhere(adjacency))


@jit_internal
def toggle_parent(parents: Ints, size: int, parent: int) -> int:
    """Insert `parent` into the sorted `parents[:size]`, or remove it. Return the new size."""
    index = 0
    while index < size and parents[index] < parent:
        index += 1
    if index < size and parents[index] == parent:
        for later in range(index + 1, size):
            parents[later - 1] = parents[later]
        return size - 1
    for later in range(size, index, -1):
        parents[later] = parents[later - 1]
    parents[index] = parent
    return size + 1


@jit_kernel_no_refcount
def toggle_edges(graph: Graph, edges: Ints) -> None:
    """Toggle each (child, parent). The operation is an involution and does not update scores."""
    for e in range(len(edges)):
        child, parent = edges[e, 0], edges[e, 1]
        graph.adjacency[child, parent] = not graph.adjacency[child, parent]
        graph.in_degree[child] = toggle_parent(graph.parents[child], graph.in_degree[child], parent)


@jit_internal
def is_descendant(graph: Graph, node: int, ancestor: int) -> bool:
    """Return whether a directed path, possibly of length 0, leads from `ancestor` to `node`."""
    variable_count = len(graph.in_degree)
    if node >= variable_count or node == ancestor:
        return node == ancestor
    visited, stack = np.zeros(variable_count, np.bool_), np.empty(variable_count + 1, np.int64)
    stack[0], depth = node, 1
    while depth:
        depth -= 1
        node = stack[depth]
        for a in range(graph.in_degree[node]):
            parent = graph.parents[node, a]
            if parent == ancestor:
                return True
            if parent < variable_count and not visited[parent]:
                visited[parent], stack[depth] = True, parent
                depth += 1
    return False


@jit_internal
def find_descendants(graph: Graph, ancestor: int) -> Mask:
    """Return the columns to which a directed path, possibly of length 0, leads from `ancestor`."""
    variable_count, width = graph.adjacency.shape
    is_reached, has_grown = np.empty(width, np.bool_), True
    for column in range(width):
        is_reached[column] = column == ancestor
    while has_grown:
        has_grown = False
        for child in range(variable_count):
            for a in range(0 if is_reached[child] else graph.in_degree[child]):
                if is_reached[graph.parents[child, a]]:
                    is_reached[child] = has_grown = True
    return is_reached


@jit_no_refcount
def has_cycle_through(graph: Graph, edges: Ints) -> bool:
    """Return whether any of `edges` is present in the graph and lies on a cycle."""
    for e in range(len(edges)):
        child, parent = edges[e, 0], edges[e, 1]
        if graph.adjacency[child, parent] and is_descendant(graph, parent, child):
            return True
    return False
