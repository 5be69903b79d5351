"""Moves that redraw the parents of several linked variables at once, from a `FamilyCatalog`.

Outside the block the graph is fixed. So a family matters to acyclicity only through its *ancestor
set*: the members of the block from which its parents descend. The proposal draws an order of the
block by dynamic programming over these sets, and then a family for each member. It overweights a
graph by its number of consistent orders, which the Hastings ratio corrects (Eaton and Murphy 2007).

A set of members is a bit mask, and a table has one entry for each set.
"""

from __future__ import annotations

import numpy as np

from slimbayes.dag.family_catalog import FamilyCatalog
from slimbayes.dag.graph import Graph
from slimbayes.dag.moves import run_metropolis_step
from slimbayes.dag.prior import EdgePrior, compute_penalized_score
from slimbayes.dag.score_cache import LocalScore
from slimbayes.numerics.arrays import Floats, Ints
from slimbayes.numerics.jit import jit_force_inline, jit_internal, jit_kernel

_MIN_BLOCK_SIZE, _MAX_BLOCK_SIZE = 3, 8
# A term that is this many nats below another does not change their sum.
_NEGLIGIBLE_NATS = 20.0


@jit_force_inline
def _add_logs(first: float, second: float) -> float:
    high, low = max(first, second), min(first, second)
    return high + np.log(1 + np.exp(low - high)) if low > high - _NEGLIGIBLE_NATS else high


@jit_internal
def _draw_index(rng: np.random.Generator, weights: Floats) -> int:
    total = 0.0
    for weight in weights:
        total += weight
    remainder, choice = total * rng.random(), 0
    for index in range(len(weights)):
        if weights[index] > 0 and remainder >= 0:
            choice, remainder = index, remainder - weights[index]
    return choice


@jit_internal
def _find_family(catalog: FamilyCatalog, graph: Graph, child: int) -> int:
    """Return the catalog's index of the current family of `child`, or -1."""
    for family in range(catalog.starts[child], catalog.starts[child + 1]):
        entry, stop = catalog.parent_starts[family], catalog.parent_starts[family + 1]
        if stop - entry == graph.in_degree[child]:
            while entry < stop and graph.adjacency[child, catalog.parents[entry]]:
                entry += 1
            if entry == stop:
                return family
    return -1


@jit_internal
def _draw_block(
    rng: np.random.Generator, catalog: FamilyCatalog, graph: Graph, members: Ints, current: Ints
) -> int:
    """Fill in linked variables and their current families, and return their number.

    A variable whose family is not in the catalog is left out. No block move changes which those
    are, so the reverse move draws the same block with the same probability.
    """
    variable_count, size = len(graph.in_degree), 0
    weights, member = np.zeros(variable_count), _draw_index(rng, catalog.seed_weights)
    draw_count = _MIN_BLOCK_SIZE + int((_MAX_BLOCK_SIZE - _MIN_BLOCK_SIZE + 1) * rng.random())
    for _ in range(min(draw_count, variable_count)):
        members[size], current[size] = member, _find_family(catalog, graph, member)
        size += current[size] >= 0
        weights[member] = -np.inf
        for other in range(variable_count):
            weights[other] += catalog.link_weights[member, other]
        member = _draw_index(rng, np.maximum(weights, 0.0))
    return size


@jit_internal
def _label_descendants(graph: Graph, members: Ints) -> Ints:
    """Return each column's set of members from which it descends, if members had no parents."""
    labels, is_member = np.zeros(graph.adjacency.shape[1], np.int64), np.zeros_like(graph.in_degree)
    for index in range(len(members)):
        labels[members[index]], is_member[members[index]] = 1 << index, 1
    has_grown = True
    while has_grown:
        has_grown = False
        for child in range(len(is_member)):
            label = labels[child]
            for a in range(0 if is_member[child] else graph.in_degree[child]):
                label |= labels[graph.parents[child, a]]
            has_grown |= label != labels[child]
            labels[child] = label
    return labels


@jit_internal
def _sum_families(
    catalog: FamilyCatalog, log_weights: Floats, members: Ints, labels: Ints, ancestors: Ints
) -> Floats:
    """Return each member's table of the log weight of its families with ancestors within a set.

    The ancestor sets of those families are stored in `ancestors`.
    """
    size = len(members)
    sums = np.full((size, 1 << size), -np.inf)
    for index in range(size):
        table = sums[index]
        for family in range(catalog.starts[members[index]], catalog.starts[members[index] + 1]):
            subset = 0
            for entry in range(catalog.parent_starts[family], catalog.parent_starts[family + 1]):
                subset |= labels[catalog.parents[entry]]
            ancestors[family] = subset
            if not subset >> index & 1:
                table[subset] = _add_logs(table[subset], log_weights[family])
        for other in range(size):
            for subset in range(1 << size if other != index else 0):
                if subset >> other & 1 and not subset >> index & 1:
                    table[subset] = _add_logs(table[subset], table[subset ^ 1 << other])
    return sums


@jit_internal
def _draw_families(
    rng: np.random.Generator, catalog: FamilyCatalog, log_weights: Floats, members: Ints,
    ancestors: Ints, sums: Floats, proposed: Ints,
) -> None:  # fmt: skip
    """Draw an order of the members, from the last one on, and a family for each."""
    size = len(members)
    totals, weights = np.full(1 << size, -np.inf), np.empty(size)  # over the orders of each set
    totals[0] = 0.0
    for subset in range(1, 1 << size):
        for last in range(size):
            if subset >> last & 1:
                earlier = subset ^ 1 << last
                totals[subset] = _add_logs(totals[subset], totals[earlier] + sums[last, earlier])
    subset = (1 << size) - 1
    while subset:
        for last in range(size):
            earlier = subset ^ 1 << last
            log_weight = totals[earlier] + sums[last, earlier] - totals[subset]
            weights[last] = np.exp(log_weight) if subset >> last & 1 else 0.0
        last = _draw_index(rng, weights)
        subset, remainder = subset ^ 1 << last, rng.random()
        for family in range(catalog.starts[members[last]], catalog.starts[members[last] + 1]):
            if remainder >= 0 and not ancestors[family] & ~subset:
                proposed[last] = family
                remainder -= np.exp(log_weights[family] - sums[last, subset])


@jit_internal
def _compute_log_proposal(log_weights: Floats, ancestors: Ints, families: Ints) -> float:
    """Return the log probability of proposing `families`, up to a constant of the block."""
    size, total = len(families), 0.0
    order_counts = np.zeros(1 << size)
    order_counts[0] = 1
    for subset in range(1 << size):
        for index in range(size if order_counts[subset] else 0):
            if not (subset >> index & 1 or ancestors[families[index]] & ~subset):
                order_counts[subset | 1 << index] += order_counts[subset]
    for family in families:
        total += log_weights[family]
    return total + np.log(order_counts[-1])


@jit_internal
def _list_changes(
    catalog: FamilyCatalog, graph: Graph, members: Ints, proposed: Ints, edges: Ints
) -> int:
    """Fill `edges` with the toggles that lead to the `proposed` families. Return their number."""
    count = 0
    for index in range(len(members)):
        child, family = members[index], proposed[index]
        entry, stop = catalog.parent_starts[family], catalog.parent_starts[family + 1]
        for parent in range(graph.adjacency.shape[1]):
            is_proposed = entry < stop and catalog.parents[entry] == parent
            entry += is_proposed
            if is_proposed != graph.adjacency[child, parent]:
                edges[count, 0], edges[count, 1], count = child, parent, count + 1
    return count


@jit_internal
def _compute_log_weights(
    local_score: LocalScore, edge_prior: EdgePrior, graph: Graph, catalog: FamilyCatalog
) -> Floats:
    """Return each family's term of the log posterior, at the current edge densities."""
    log_weights, odds = np.empty(len(catalog.score)), graph.neg_log_prior_odds
    for child in range(len(graph.in_degree)):
        row_count = local_score.design.row_count[local_score.design.pattern[child]]
        for family in range(catalog.starts[child], catalog.starts[child + 1]):
            first, stop = catalog.parent_starts[family], catalog.parent_starts[family + 1]
            parents, score = catalog.parents[first:stop], catalog.score[family]
            log_weights[family] = compute_penalized_score(
                edge_prior, odds, row_count, child, parents, score
            )
    return log_weights


@jit_kernel
def update_blocks(
    rng: np.random.Generator, local_score: LocalScore, edge_prior: EdgePrior, graph: Graph,
    catalog: FamilyCatalog, move_count: int,
) -> None:  # fmt: skip
    """Propose `move_count` block moves. The local score decides, so the catalog's may be stale."""
    log_weights = _compute_log_weights(local_score, edge_prior, graph, catalog)
    block, ancestors = (
        np.empty((3, _MAX_BLOCK_SIZE), np.int64),
        np.empty(len(log_weights), np.int64),
    )
    edges = np.empty((_MAX_BLOCK_SIZE * graph.adjacency.shape[1], 2), np.int64)
    for _ in range(move_count):
        size = _draw_block(rng, catalog, graph, block[0], block[1])
        members, current, proposed = block[0][:size], block[1][:size], block[2][:size]
        labels = _label_descendants(graph, members)
        sums = _sum_families(catalog, log_weights, members, labels, ancestors)
        _draw_families(rng, catalog, log_weights, members, ancestors, sums, proposed)
        count = _list_changes(catalog, graph, members, proposed, edges)
        if count:
            log_hastings = _compute_log_proposal(log_weights, ancestors, current)
            log_hastings -= _compute_log_proposal(log_weights, ancestors, proposed)
            run_metropolis_step(
                rng, local_score, edge_prior, graph, edges[:count], log_hastings, np.bool_(False)
            )
