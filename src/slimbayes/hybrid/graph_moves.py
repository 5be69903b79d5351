"""The proposals of a `ProposalSchedule`, for the chains with sparse and with dense latents."""

from __future__ import annotations

import numpy as np

from slimbayes.dag.graph import Graph
from slimbayes.dag.moves import NEVER, ProposalSchedule, propose_random_move
from slimbayes.numerics.arrays import Ints
from slimbayes.numerics.jit import jit_internal, jit_kernel

# A move that is due is proposed with this probability, which keeps the chain aperiodic.
_MOVE_PROBABILITY = 0.8
# The largest probability with which a reversal reassigns each parent of its ends.
_MAX_REASSIGNMENT_PROBABILITY = 0.7


@jit_internal
def _propose_reversal(
    rng: np.random.Generator, graph: Graph, tail: int, head: int, edges: Ints
) -> int:
    """Reverse tail -> head, and give some parents of either end to one end or to both, uniformly.

    The proposal is symmetric. Fill `edges`, and return their number.
    """
    adjacency, count = graph.adjacency, 0
    probability = _MAX_REASSIGNMENT_PROBABILITY * (2 * rng.random() - 1)
    assignment = np.zeros(adjacency.shape[1], np.int64)
    for parent in range(len(assignment)):
        is_pooled = parent != tail and (adjacency[tail, parent] or adjacency[head, parent])
        if is_pooled and rng.random() < probability:
            assignment[parent] = 1 + int(3 * rng.random())
    for side in range(2):
        child = head if side else tail
        for parent in range(len(assignment)):
            is_parent = assignment[parent] >> side & 1 > 0
            is_changed = assignment[parent] > 0 and is_parent != adjacency[child, parent]
            if is_changed or parent == tail + head - child:
                edges[count, 0], edges[count, 1], count = child, parent, count + 1
    return count


@jit_internal
def count_graph_moves(schedule: ProposalSchedule, child: int) -> int:
    """Return the number of toggles, reversals and random moves in one update of `child`."""
    return int(schedule.toggle_period.shape[1] + child + schedule.random_move_counts[child])


@jit_kernel
def propose_graph_move(
    rng: np.random.Generator, graph: Graph, schedule: ProposalSchedule, sweep: int, child: int,
    move: int, edges: Ints,
) -> tuple[int, float]:  # fmt: skip
    """Fill `edges`; return their number, 0 if `move` is not due, and the log Hastings ratio.

    A reversal lists the edges of its tail first.
    """
    other = move - schedule.toggle_period.shape[1]
    if other < 0:
        period = schedule.toggle_period[child, move]
        edges[0, 0], edges[0, 1] = child, move
        is_due = period != NEVER and not (sweep + child) & period
        return int(is_due and rng.random() < _MOVE_PROBABILITY), 0.0
    if other >= child:
        return propose_random_move(rng, graph, schedule, child, edges)
    tail, head = (other, child) if graph.adjacency[child, other] else (child, other)
    is_due = not (sweep + child + other) & schedule.reversal_period[child, other]
    if is_due and graph.adjacency[head, tail] and rng.random() < _MOVE_PROBABILITY:
        return _propose_reversal(rng, graph, tail, head, edges), 0.0
    return 0, 0.0
