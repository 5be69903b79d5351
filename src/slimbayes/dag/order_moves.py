"""Greedy search over causal orders: move each variable to the rank that maximises the score.

Parents are selected among predecessors by grow-shrink on the screening score, as in BOSS (Andrews
et al. 2023). Ranks are compared by that score, or with `use_full_score` by the local score.
"""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from slimbayes.dag.design_matrix import DesignMatrix
from slimbayes.dag.graph import Graph, toggle_parent
from slimbayes.dag.linear_score import factorize_family
from slimbayes.dag.local_score import get_family_score, get_screening_score, is_linear_family
from slimbayes.dag.prior import (
    REQUIRED,
    EdgePrior,
    compute_edge_penalty,
    compute_in_degree_penalty,
    compute_penalized_score,
)
from slimbayes.dag.score_cache import LocalScore
from slimbayes.numerics.arrays import Floats, Ints
from slimbayes.numerics.jit import jit_internal, jit_kernel, jit_no_refcount
from slimbayes.numerics.linalg import compute_dot, solve_lower
from slimbayes.numerics.references import pass_by_reference


@pass_by_reference
class OrderSearchState(NamedTuple):
    """An order, and the scores of the families that are currently fitted to it."""

    order: Ints
    rank: Floats  # (columns,): the index in `order`; -1 for a column that is not a variable
    penalized_score: Floats  # (variables,): each family's score minus its edge penalties
    gains: Floats  # (variables, columns): the output of `fill_parent_gains` for each family


@jit_internal
def fill_partial_r_squared(factor: Floats, out: Floats) -> None:
    """Fill `out` with the squared partial correlation of the child with each parent."""
    size = len(factor) - 1
    column = np.empty(size)
    for a in range(size):
        for b in range(size):
            column[b] = a == b
        solve_lower(factor, column, size)
        explained = compute_dot(column, factor[size], size) ** 2 / compute_dot(column, column, size)
        out[a] = explained / (explained + factor[size, size] ** 2)


@jit_internal
def project_out_parents(
    covariance: Floats, factor: Floats, parents: Ints, cross_covariance: Floats
) -> Floats:
    """Replace a vector of covariances with each column by partial covariances given `parents`.

    Return the residual variance of each column given `parents`.
    """
    size, width = len(parents), len(cross_covariance)
    basis, row, residual_variance = np.empty((size, width)), np.empty(width), np.empty(width)
    for c in range(width):
        residual_variance[c] = covariance[c, c]
    for a in range(size):
        vector, inverse = covariance[parents[a]], 1 / factor[a, a]
        coefficient = cross_covariance[parents[a]] * inverse
        for c in range(width):
            row[c] = vector[c]
        for b in range(a):
            vector, overlap = basis[b], factor[a, b]
            for c in range(width):
                row[c] -= overlap * vector[c]
        vector = basis[a]
        for c in range(width):
            component = row[c] * inverse
            vector[c] = component
            cross_covariance[c] -= coefficient * component
            residual_variance[c] -= component * component
    return residual_variance


@jit_internal
def _fill_linear_gains(
    design: DesignMatrix, edge_prior: EdgePrior, neg_log_prior_odds: Floats, child: int,
    parents: Ints, out: Floats,
) -> None:  # fmt: skip
    """Fill `out` with the approximate Gaussian log posterior odds of each column as a parent."""
    pattern = design.pattern[child]
    covariance, row_count = design.covariance[pattern], design.row_count[pattern]
    size, width = len(parents), len(out)
    factor = factorize_family(covariance, parents, child)
    for c in range(width):
        out[c] = covariance[child, c]
    variances = project_out_parents(covariance, factor, parents, out)
    child_variance = factor[size, size] ** 2
    for c in range(width):
        r_squared = min(out[c] * out[c] / (variances[c] * child_variance), 1.0)
        out[c] = r_squared if variances[c] > 1e-9 else 0.0
    parent_r_squared = variances  # reuses the buffer
    fill_partial_r_squared(factor, parent_r_squared)
    for a in range(size):
        out[parents[a]] = parent_r_squared[a]
    effective_rows = edge_prior.inverse_temperature * row_count
    next_penalty = compute_in_degree_penalty(edge_prior, row_count, size + 1)
    for c in range(width):  # r^2 / (2 - r^2) is the Pade approximant of -log(1 - r^2) / 2
        penalty = compute_edge_penalty(edge_prior, neg_log_prior_odds, child, c) + next_penalty
        out[c] = effective_rows * out[c] / (2 - out[c]) - penalty
    for a in range(size):
        out[parents[a]] += next_penalty - compute_in_degree_penalty(edge_prior, row_count, size)


@jit_internal
def compute_parent_gain(local_score: LocalScore, child: int, parents: Ints, column: int) -> float:
    """Return the screening score with `column` among the sorted `parents`, less that without."""
    toggled = np.empty(len(parents) + 1, np.int64)
    for a in range(len(parents)):
        toggled[a] = parents[a]
    size = toggle_parent(toggled, len(parents), column)
    change = get_screening_score(local_score, child, toggled[:size])
    change -= get_screening_score(local_score, child, parents)
    return change if size > len(parents) else -change


@jit_kernel
def fill_parent_gains(
    local_score: LocalScore, edge_prior: EdgePrior, neg_log_prior_odds: Floats, child: int,
    parents: Ints, out: Floats,
) -> None:  # fmt: skip
    """Fill `out` with the log posterior odds of each column as a parent, by the screening score."""
    design, size = local_score.design, len(parents)
    is_linear = is_linear_family(local_score, child, parents)
    if is_linear:
        _fill_linear_gains(design, edge_prior, neg_log_prior_odds, child, parents, out)
    row_count = design.row_count[design.pattern[child]]
    for c in range(len(out) if local_score.features.features.size else 0):
        if not is_linear or local_score.features.feature_map.is_categorical[c]:
            in_degree = size + 1 - _has_parent(parents, size, c)
            out[c] = -compute_edge_penalty(edge_prior, neg_log_prior_odds, child, c)
            out[c] -= compute_in_degree_penalty(edge_prior, row_count, in_degree)
            if out[c] > -np.inf:
                gain = compute_parent_gain(local_score, child, parents, c)
                out[c] += edge_prior.inverse_temperature * gain


@jit_internal
def _run_grow_shrink(
    local_score: LocalScore, edge_prior: EdgePrior, neg_log_prior_odds: Floats, rank: Floats,
    child: int, parents: Ints, size: int, gains: Floats,
) -> int:  # fmt: skip
    """Select parents among the child's predecessors, from `parents[:size]`. Return their number."""
    for _ in range(2 * len(gains)):
        fill_parent_gains(local_score, edge_prior, neg_log_prior_odds, child, parents[:size], gains)
        choice, best_gain, parent_index = -1, 1e-6, 0
        for a in range(size):
            if -gains[parents[a]] > best_gain:
                choice, best_gain = parents[a], -gains[parents[a]]
        for c in range(len(gains) if choice < 0 else 0):
            if parent_index < size and parents[parent_index] == c:
                parent_index += 1
            elif gains[c] > best_gain and rank[c] < rank[child]:
                choice, best_gain = c, gains[c]
        if choice < 0:
            break
        size = toggle_parent(parents, size, choice)
    return size


@jit_no_refcount
def _refit_family(
    local_score: LocalScore, edge_prior: EdgePrior, graph: Graph, search: OrderSearchState,
    use_full_score: bool, child: int, parents: Ints, size: int, gains: Floats,
) -> tuple[int, float]:  # fmt: skip
    """Update `parents[:size]` for the current ranks. Return the size and the penalised score."""
    design, rank, odds, kept_count = local_score.design, search.rank, graph.neg_log_prior_odds, 0
    for a in range(size):
        if rank[parents[a]] < rank[child]:
            parents[kept_count] = parents[a]
            kept_count += 1
    size = _run_grow_shrink(local_score, edge_prior, odds, rank, child, parents, kept_count, gains)
    row_count = design.row_count[design.pattern[child]]
    if use_full_score:
        score = get_family_score(local_score, child, parents[:size], gains[:0])
    else:
        score = get_screening_score(local_score, child, parents[:size])
    return size, compute_penalized_score(edge_prior, odds, row_count, child, parents[:size], score)


@jit_no_refcount
def _copy_parents(graph: Graph, child: int, out: Ints) -> int:
    for a in range(graph.in_degree[child]):
        out[a] = graph.parents[child, a]
    return graph.in_degree[child]


@jit_internal
def _has_parent(parents: Ints, size: int, column: int) -> bool:
    is_found = False
    for a in range(size):
        is_found |= parents[a] == column
    return is_found


@jit_internal
def _find_best_rank(
    local_score: LocalScore, edge_prior: EdgePrior, graph: Graph, search: OrderSearchState,
    use_full_score: bool, node: int,
) -> int:  # fmt: skip
    """Score `node` at every admissible rank. Only `search.rank[node]` is left modified."""
    order, rank, width = search.order, search.rank, len(search.rank)
    parents, other_parents = np.empty(width, np.int64), np.empty(width, np.int64)
    new_gains, other_gains = np.empty(width), np.empty(width)
    old_rank = int(rank[node])
    best_rank, best_score = old_rank, search.penalized_score[node] + 1e-4
    for step in range(-1, 2, 2):
        size, score = _copy_parents(graph, node, parents), search.penalized_score[node]
        gains, other_change = search.gains[node], 0.0
        for index in range(old_rank + step, len(order) if step > 0 else -1, step):
            other = order[index]
            later, earlier = (node, other) if step < 0 else (other, node)
            if edge_prior.fixed_penalty[later, earlier] < REQUIRED / 2:
                break
            rank[node] = index + 0.5 * step
            if gains[other] > 0 if step > 0 else _has_parent(parents, size, other):
                gains = new_gains
                size, score = _refit_family(
                    local_score, edge_prior, graph, search, use_full_score, node, parents, size,
                    gains,
                )  # fmt: skip
            if graph.adjacency[other, node] if step > 0 else search.gains[other, node] > 0:
                other_size = _copy_parents(graph, other, other_parents)
                _, other_score = _refit_family(
                    local_score, edge_prior, graph, search, use_full_score, other, other_parents,
                    other_size, other_gains,
                )  # fmt: skip
                other_change += other_score - search.penalized_score[other]
            if other_change + score > best_score:
                best_rank, best_score = index, other_change + score + 1e-4
    return best_rank


@jit_kernel
def update_order(
    local_score: LocalScore, edge_prior: EdgePrior, graph: Graph, search: OrderSearchState,
    use_full_score: bool, nodes: Ints, may_move: bool,
) -> None:  # fmt: skip
    """Fit the family of each of `nodes` to the order; with `may_move`, at the node's best rank."""
    order, rank, stale = search.order, search.rank, np.empty(len(search.order), np.int64)
    for node in nodes:
        old_rank = new_rank = int(rank[node])
        if may_move:
            new_rank = _find_best_rank(local_score, edge_prior, graph, search, use_full_score, node)
        stale[0], stale_count = node, int(new_rank != old_rank or not may_move)
        step = 1 if new_rank > old_rank else -1
        for index in range(old_rank, new_rank, step):
            other = order[index + step]
            order[index], rank[other] = other, index
            if search.gains[other, node] > 0 or graph.adjacency[other, node]:
                stale[stale_count] = other
                stale_count += 1
        order[new_rank], rank[node] = node, new_rank
        for child in stale[:stale_count]:
            parents, size, gains = graph.parents[child], graph.in_degree[child], search.gains[child]
            for a in range(size):
                graph.adjacency[child, parents[a]] = False
            size, search.penalized_score[child] = _refit_family(
                local_score, edge_prior, graph, search, use_full_score, child, parents, size, gains
            )
            graph.in_degree[child] = size
            for a in range(size):
                graph.adjacency[child, parents[a]] = True
