"""Graph proposals that follow the screening score, with their exact Hastings ratios."""

from __future__ import annotations

import numpy as np

from slimbayes.dag.graph import Graph, find_descendants, toggle_parent
from slimbayes.dag.linear_score import factorize_family
from slimbayes.dag.local_score import is_linear_family
from slimbayes.dag.order_moves import compute_parent_gain, fill_parent_gains, fill_partial_r_squared
from slimbayes.dag.prior import EdgePrior, compute_edge_penalty
from slimbayes.dag.score_cache import LocalScore
from slimbayes.numerics.arrays import Floats, Ints
from slimbayes.numerics.jit import jit_internal

_MIN_ASSIGNMENT_PROBABILITY = 0.03
# A replacement is drawn with its screening odds to this power, which allows for their error.
_REPLACEMENT_POWER = 0.85
# Candidates that trail the best one by more than this, in tempered nats, are not proposed.
_MAX_REPLACEMENT_DEFICIT = 12.0


@jit_internal
def propose_replacement(
    rng: np.random.Generator, local_score: LocalScore, edge_prior: EdgePrior, graph: Graph,
    child: int, edges: Ints,
) -> tuple[int, float]:  # fmt: skip
    """Remove one parent or none, then add one non-descendant or none, by its screening odds.

    The move and its reverse choose from the same distribution, since they keep the same parents.
    Fill `edges`, and return their number, which is 0 for a null move, and the log Hastings ratio.
    """
    in_degree, width = graph.in_degree[child], graph.adjacency.shape[1]
    removed_index, kept, size = int((in_degree + 1) * rng.random()), np.empty(width, np.int64), 0
    old = width  # the index `width` stands for no parent
    for a in range(in_degree):
        if a == removed_index:
            old = graph.parents[child, a]
        else:
            kept[size], size = graph.parents[child, a], size + 1
    weights, is_descendant = np.empty(width + 1), find_descendants(graph, child)
    odds = graph.neg_log_prior_odds
    fill_parent_gains(local_score, edge_prior, odds, child, kept[:size], weights[:width])
    weights[width], largest, total = 0.0, 0.0, 0.0
    for c in range(width):
        if is_descendant[c] or (graph.adjacency[child, c] and c != old):
            weights[c] = -np.inf
        largest = weights[c] if weights[c] > largest else largest
    for c in range(width + 1):
        deficit = _REPLACEMENT_POWER * (largest - weights[c])
        weights[c] = np.exp(-deficit) if deficit < _MAX_REPLACEMENT_DEFICIT else 0.0
        total += weights[c]
    new, remainder, count = 0, total * rng.random(), 0
    while new < width and remainder >= weights[new]:
        new, remainder = new + 1, remainder - weights[new]
    if new == old or weights[old] == 0 or weights[new] == 0:
        return 0, 0.0
    for parent in (old, new):
        if parent < width:
            edges[count, 0], edges[count, 1], count = child, parent, count + 1
    new_in_degree = size + (new < width)
    return count, np.log(weights[old] / weights[new] * (in_degree + 1) / (new_in_degree + 1))


@jit_internal
def _fill_inclusion_probabilities(
    local_score: LocalScore, edge_prior: EdgePrior, graph: Graph, child: int, pool: Ints, size: int,
    out: Floats,
) -> None:  # fmt: skip
    """Fill `out` with the approximate probability that each of `pool[:size]` is a parent."""
    design, is_linear = local_score.design, is_linear_family(local_score, child, pool[:size])
    pattern, ordered = design.pattern[child], np.empty(size, np.int64)
    if is_linear:
        factor = factorize_family(design.covariance[pattern], pool[:size], child)
        fill_partial_r_squared(factor, out)
    for a in range(size):
        toggle_parent(ordered, a, pool[a])
    for a in range(size):
        if is_linear:
            gain = design.row_count[pattern] * out[a] / (2 - out[a]) if out[a] >= 0 else 0.0
        else:
            gain = compute_parent_gain(local_score, child, ordered, pool[a])
        penalty = compute_edge_penalty(edge_prior, graph.neg_log_prior_odds, child, pool[a])
        out[a] = 1 / (1 + np.exp(penalty - edge_prior.inverse_temperature * gain))
        if abs(penalty) < 1e8:  # neither required nor forbidden
            out[a] = _MIN_ASSIGNMENT_PROBABILITY + (1 - 2 * _MIN_ASSIGNMENT_PROBABILITY) * out[a]


@jit_internal
def propose_reassignment(
    rng: np.random.Generator, local_score: LocalScore, edge_prior: EdgePrior, graph: Graph,
    tail: int, head: int, edges: Ints,
) -> tuple[int, float]:  # fmt: skip
    """Reverse tail -> head, and assign each other parent of either end to one end or to both.

    The move leaves the pool of those parents unchanged, so the reverse proposal probability is
    exact. Fill `edges`, and return their number and the log Hastings ratio.
    """
    pool, size = np.empty(graph.in_degree[tail] + graph.in_degree[head] + 1, np.int64), 0
    for end in (tail, head):
        for a in range(graph.in_degree[end]):
            parent = graph.parents[end, a]
            if parent != tail and (end == tail or not graph.adjacency[tail, parent]):
                size = toggle_parent(pool, size, parent)
    inclusion = np.empty((4, size + 1))  # tail and head before the reversal, then after it
    for row in range(4):
        child, pool[size] = (head, tail) if row % 2 else (tail, head)
        pool_size = size + (row == 1 or row == 2)
        _fill_inclusion_probabilities(
            local_score, edge_prior, graph, child, pool, pool_size, inclusion[row]
        )

    assigned, log_hastings = np.empty((2, size), np.bool_), 0.0
    for a in range(size):
        to_tail, to_head = inclusion[2, a], inclusion[3, a]
        to_either = to_tail + to_head - to_tail * to_head
        assigned[0, a] = rng.random() * to_either < to_tail
        assigned[1, a] = not assigned[0, a] or rng.random() < to_head
        for row in range(4):
            child = head if row % 2 else tail
            is_parent = graph.adjacency[child, pool[a]] if row < 2 else assigned[row - 2, a]
            probability = inclusion[row, a] if is_parent else 1 - inclusion[row, a]
            log_hastings += np.log(probability) if row < 2 else -np.log(probability)
        log_hastings += np.log(to_either)
        log_hastings -= np.log(
            inclusion[0, a] + inclusion[1, a] - inclusion[0, a] * inclusion[1, a]
        )
    edge_count = 0
    for side in range(2):
        child, pool[size] = (head, tail) if side else (tail, head)
        for a in range(size + 1):
            if a == size or assigned[side, a] != graph.adjacency[child, pool[a]]:
                edges[edge_count, 0], edges[edge_count, 1] = child, pool[a]
                edge_count += 1
    return edge_count, log_hastings
