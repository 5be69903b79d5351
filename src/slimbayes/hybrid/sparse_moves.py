"""Metropolis-Hastings over structures: the graph moves of `DAG`, moves of latents, and jumps.

No proposal depends on the order of the slots, so the chain is one over sets of latents.
"""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from slimbayes.dag.graph import Graph, toggle_edges
from slimbayes.dag.moves import ProposalSchedule, ProposalStatistics, finalize_sweep
from slimbayes.hybrid.graph_moves import count_graph_moves, propose_graph_move
from slimbayes.hybrid.slots import find_slot
from slimbayes.hybrid.structure_score import ScoreTables, compute_gain
from slimbayes.numerics.arrays import Floats, Ints, Mask
from slimbayes.numerics.jit import jit_internal, jit_kernel
from slimbayes.numerics.references import pass_by_reference

# The first stage of delayed acceptance shrinks the Gaussian log ratio towards 0 by this many nats.
_FIRST_STAGE_TOLERANCE = 2.0
# The probability that a change to a latent swaps a child instead of toggling one.
_SWAP_PROBABILITY = 0.3
# The probability of proposing, for each linked pair, to exchange its edge with a latent.
_EXCHANGE_PROBABILITY = 0.25
# What a move with a gain of -inf contributes to `ProposalStatistics`.
_MAX_STATISTIC = 100.0


@pass_by_reference
class Jumps(NamedTuple):
    """Each jump exchanges two configurations, or *sides*, of a set of edges and latents."""

    starts: Ints  # jump k has the entries from starts[k] to starts[k + 1]
    entries: Ints  # child, parent and the side that has the edge; or -1 and a row of `latents`
    latents: Mask  # (latents, variables): their children
    probability: Floats  # (jumps, 2): that a sweep proposes it from each side


@jit_kernel
def _toggle_latent(graph: Graph, first_slot: int, children: Mask, edges: Ints, count: int) -> int:
    """Remove the latent with these `children`, or add it. Append the toggles to `edges[:count]`.

    Return their new number, which is `count` if no slot is empty.
    """
    slot, first = find_slot(graph.adjacency, first_slot, children), count
    if slot < 0:
        slot = find_slot(graph.adjacency, first_slot, np.zeros(len(children), np.bool_))
    for child in range(len(children) if slot >= 0 else 0):
        if children[child]:
            edges[count, 0], edges[count, 1], count = child, slot, count + 1
    toggle_edges(graph, edges[first:count])
    return count


@jit_internal
def _propose_pair(
    graph: Graph, first_slot: int, child: int, parent: int, is_exchange: bool, edges: Ints
) -> int:
    """Toggle the latent of two variables; with `is_exchange`, exchange it with their edge."""
    children = np.zeros(len(graph.in_degree), np.bool_)
    children[child] = children[parent] = True
    has_latent = find_slot(graph.adjacency, first_slot, children) >= 0
    if child == parent or (is_exchange and has_latent == graph.adjacency[child, parent]):
        return 0
    count = _toggle_latent(graph, first_slot, children, edges, 0)
    toggle_edges(graph, edges[:count])
    edges[count, 0], edges[count, 1] = child, parent
    return count + (is_exchange and count > 0)


@jit_internal
def _propose_child_change(rng: np.random.Generator, structure: Mask, slot: int, edges: Ints) -> int:
    """Toggle a random child of `slot`, or swap it for one of the current children."""
    child, size = int(len(structure) * rng.random()), 0
    edges[0, 0], edges[0, 1], edges[1, 1] = child, slot, slot
    if rng.random() > _SWAP_PROBABILITY:
        return 1
    for sibling in range(len(structure)):
        size += structure[sibling, slot]
        if structure[sibling, slot] and size * rng.random() < 1:
            edges[1, 0] = sibling
    return 2 if size and not structure[child, slot] else 0


@jit_internal
def _propose_jump(
    rng: np.random.Generator, graph: Graph, first_slot: int, jumps: Jumps, k: int, edges: Ints
) -> tuple[int, float]:
    """Propose jump k if the graph is on one of its sides. Return as `propose_graph_move` does."""
    entries, side = jumps.entries[jumps.starts[k] : jumps.starts[k + 1]], 0
    for e in range(len(entries)):
        if entries[e, 0] >= 0:
            is_present = graph.adjacency[entries[e, 0], entries[e, 1]]
        else:
            is_present = find_slot(graph.adjacency, first_slot, jumps.latents[entries[e, 1]]) >= 0
        if e and side != entries[e, 2] ^ (not is_present):
            return 0, 0.0
        side = entries[e, 2] ^ (not is_present)
    if rng.random() > jumps.probability[k, side]:
        return 0, 0.0
    count, is_complete = 0, True
    for step in range(2 * len(entries)):  # removals come first, since they empty slots
        e, previous = step % len(entries), count
        if (entries[e, 2] == side) != (step < len(entries)):
            continue
        if entries[e, 0] >= 0:
            edges[count, 0], edges[count, 1], count = entries[e, 0], entries[e, 1], count + 1
            toggle_edges(graph, edges[previous:count])
        else:
            count = _toggle_latent(graph, first_slot, jumps.latents[entries[e, 1]], edges, count)
            is_complete &= count > previous
    toggle_edges(graph, edges[:count])
    return count * is_complete, np.log(jumps.probability[k, 1 - side] / jumps.probability[k, side])


@jit_internal
def _run_metropolis_step(
    rng: np.random.Generator, tables: ScoreTables, graph: Graph, edges: Ints, log_hastings: float,
    tolerance: float,
) -> float:  # fmt: skip
    """Toggle `edges` by delayed acceptance (Christen and Fox 2005).

    Return the gain at the last stage that the move reached.
    """
    gain = compute_gain(tables, graph, edges, False, -np.inf)
    first_stage = gain + log_hastings
    first_stage -= min(max(first_stage, -tolerance), tolerance)
    if first_stage > np.log(rng.random()):
        threshold = first_stage - log_hastings + np.log(rng.random())
        gain = compute_gain(tables, graph, edges, True, threshold)
        if gain > threshold:
            toggle_edges(graph, edges)
    return gain


@jit_kernel
def update_structure(
    rng: np.random.Generator, tables: ScoreTables, graph: Graph, schedule: ProposalSchedule,
    jumps: Jumps, statistics: ProposalStatistics, edge_counts: Ints, start: int, stop: int,
) -> None:  # fmt: skip
    """Run node updates `start` to `stop` - 1, as `dag.moves.update_nodes` does.

    `schedule` has no toggle or swap that enters a slot.
    """
    structure, first_slot = graph.adjacency, len(tables.design.kind)
    variable_count, width = structure.shape
    edges = np.empty((2 * width + len(jumps.entries) + 2 * structure.size, 2), np.int64)
    for update in range(start, stop):
        sweep, child = update // variable_count, update % variable_count
        first_exchange = count_graph_moves(schedule, child)
        first_jump = first_exchange + variable_count + 2
        jump_count = (len(jumps.probability) - child + variable_count - 1) // variable_count
        for move in range(first_jump + jump_count):
            count, log_hastings, tolerance = 0, 0.0, _FIRST_STAGE_TOLERANCE
            if move < first_exchange:
                count, log_hastings = propose_graph_move(
                    rng, graph, schedule, sweep, child, move, edges
                )
            elif move < first_jump - 1:
                parent, is_exchange = move - first_exchange, move < first_jump - 2
                if rng.random() < _EXCHANGE_PROBABILITY:
                    parent = parent if is_exchange else int(variable_count * rng.random())
                    count = _propose_pair(graph, first_slot, child, parent, is_exchange, edges)
            elif move < first_jump:
                slot = first_slot + int((width - first_slot) * rng.random())
                count = _propose_child_change(rng, structure, slot, edges)
            else:  # the Gaussian score is a poor guide between modes
                k, tolerance = child + variable_count * (move - first_jump), 1e30
                count, log_hastings = _propose_jump(rng, graph, first_slot, jumps, k, edges)
            if count:
                gain = _run_metropolis_step(
                    rng, tables, graph, edges[:count], log_hastings, tolerance
                )
                other, distance = move - first_slot, min(abs(gain), _MAX_STATISTIC)
                if 0 <= other < child:
                    statistics.reversal[child, other] = min(
                        statistics.reversal[child, other], distance
                    )
                elif count == 1 and edges[0, 1] < first_slot:
                    minima = statistics.toggle[edges[0, 0]]
                    minima[edges[0, 1]] = min(minima[edges[0, 1]], distance)
        if child == variable_count - 1:
            finalize_sweep(rng, tables.edge_prior, graph, edge_counts)
