"""The exact posterior over small graphs, written from the formula in docs/dag.md."""

from functools import cache
from itertools import combinations, product

import networkx as nx
import numpy as np
from scipy import special


@cache
def enumerate_graphs(variable_count):
    """Return every DAG, as (graphs, child, parent)."""
    pairs, graphs = list(combinations(range(variable_count), 2)), []
    for orientations in product(range(3), repeat=len(pairs)):
        adjacency = np.zeros((variable_count, variable_count), bool)
        for (i, j), orientation in zip(pairs, orientations, strict=True):
            adjacency[i, j], adjacency[j, i] = orientation == 1, orientation == 2
        if nx.is_directed_acyclic_graph(nx.DiGraph(adjacency)):
            graphs.append(adjacency)
    return np.array(graphs)


def create_least_squares_score(values):
    """Return the maximised Gaussian log likelihood of a family, as a function."""

    def compute_score(child, parents):
        design = np.column_stack([values[:, parents], np.ones(len(values))])
        residual = values[:, child] - design @ np.linalg.lstsq(design, values[:, child])[0]
        return -len(values) * np.log(residual.std())

    return compute_score


def compute_exact_posterior(shape, compute_score, temperature=1.0, is_allowed=None):
    """Return the graphs whose edges `is_allowed` [child, parent] admits, and their probabilities.

    `shape` is that of the table, and `compute_score(child, parents)` is the local score.
    """
    row_count, variable_count = shape
    is_allowed = ~np.eye(variable_count, dtype=bool) if is_allowed is None else is_allowed
    graphs = enumerate_graphs(variable_count)
    graphs = graphs[~(graphs & ~is_allowed).any(axis=(1, 2))]
    typical_penalty = np.log(row_count**0.5 * variable_count / 2)

    @cache
    def compute_family_term(child, parents):
        k = np.arange(1, len(parents) + 1)
        penalty = 0.5 * np.log(row_count / temperature)
        penalty += typical_penalty * (k + 1) / (row_count - k - 1)
        return compute_score(child, np.array(parents, np.int64)) / temperature - penalty.sum()

    edge_counts = graphs.sum(axis=(1, 2))
    log_posterior = special.betaln(1 + edge_counts, 1 + is_allowed.sum() - edge_counts)
    log_posterior += [
        sum(compute_family_term(j, tuple(np.flatnonzero(row))) for j, row in enumerate(graph))
        for graph in graphs
    ]
    return graphs, special.softmax(log_posterior)
