"""Metropolis-Hastings over directed acyclic graphs.

Every move is a list of (child, parent) edges to toggle, grouped by child. A fixed schedule gives
the period of each move, so that moves with a low acceptance rate take little time.
"""

from __future__ import annotations

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from slimbayes.dag.design_matrix import DesignMatrix
from slimbayes.dag.graph import Graph, has_cycle_through, toggle_edges
from slimbayes.dag.informed_proposals import propose_reassignment, propose_replacement
from slimbayes.dag.local_score import get_family_score, get_screening_score
from slimbayes.dag.prior import (
    EdgePrior,
    compute_edge_penalty,
    compute_in_degree_penalty,
    draw_class_odds,
)
from slimbayes.dag.score_cache import LocalScore
from slimbayes.likelihoods.gaussian_mixture import accept_proposal
from slimbayes.numerics.arrays import Ints, Mask, Singles
from slimbayes.numerics.jit import jit_internal, jit_kernel, jit_no_refcount
from slimbayes.numerics.references import pass_by_reference

NEVER = 255
# The statistic of a reversal whose every proposal closed a cycle or violated a constraint.
BLOCKED = 1e30
# The first stage of delayed acceptance is tempered, so that it rarely rejects a good move.
_FIRST_STAGE_WEIGHT = 0.7
# A move that is due is proposed with these probabilities, which keeps the chain aperiodic.
_TOGGLE_PROBABILITY, _REVERSAL_PROBABILITY, _JUMP_PROBABILITY = 0.8, 0.9, 0.8
# The probability of a toggle away from the likelier state, unless it is due in every sweep.
_RARE_TOGGLE_PROBABILITY = 0.04
# For the edges that are neither likely nor scheduled: all their births, and the death of each.
_DEFAULT_BIRTHS_PER_UPDATE, _DEFAULT_DEATH_PROBABILITY = 0.15, 0.4
# The fraction of reversals that also reassign the parents of both ends.
_REASSIGNMENT_PROBABILITY = 0.5
# The fraction that exchange all edges of the two ends, unless every family is linear.
_EXCHANGE_PROBABILITY = 0.2


@pass_by_reference
class ProposalSchedule(NamedTuple):
    """The moves of a sweep. A period of 2^k sweeps is stored as the bit mask 2^k - 1."""

    toggle_period: NDArray[np.uint8]  # [child, parent]; NEVER disables the move
    is_likely: Mask  # [child, parent]: the edge is expected to be present
    reversal_period: NDArray[np.uint8]  # [higher, lower] variable index
    repeat_counts: Ints  # (variables,): node updates per sweep
    random_move_counts: Ints  # (variables,): births, deaths and swaps per node update
    replacement_counts: Ints  # (variables,): `propose_replacement` per node update
    # Parent i may be swapped for correlated_candidates[candidate_starts[i]:candidate_starts[i + 1]]
    candidate_starts: Ints
    correlated_candidates: Ints  # the relation is symmetric
    jump_starts: Ints  # jump k toggles jump_edges[jump_starts[k]:jump_starts[k + 1]]
    jump_edges: Ints
    jump_period: NDArray[np.uint8]


@pass_by_reference
class ProposalStatistics(NamedTuple):
    """The smallest absolute change in log posterior observed for each scheduled move."""

    toggle: Singles
    reversal: Singles
    jump: Singles


@jit_no_refcount
def compute_log_prior_ratio(
    design: DesignMatrix, edge_prior: EdgePrior, graph: Graph, edges: Ints
) -> float:
    log_ratio, in_degree = 0.0, 0
    for e in range(len(edges)):
        child, parent = edges[e, 0], edges[e, 1]
        if e == 0 or child != edges[e - 1, 0]:
            in_degree = graph.in_degree[child]
        penalty = compute_edge_penalty(edge_prior, graph.neg_log_prior_odds, child, parent)
        row_count = design.row_count[design.pattern[child]]
        if graph.adjacency[child, parent]:
            log_ratio += penalty + compute_in_degree_penalty(edge_prior, row_count, in_degree)
            in_degree -= 1
        else:
            in_degree += 1
            log_ratio -= penalty + compute_in_degree_penalty(edge_prior, row_count, in_degree)
    return log_ratio


@jit_no_refcount
def _sum_screening_scores(local_score: LocalScore, graph: Graph, edges: Ints) -> float:
    total = 0.0
    for e in range(len(edges)):
        child = edges[e, 0]
        if e == 0 or child != edges[e - 1, 0]:
            parents = graph.parents[child][: graph.in_degree[child]]
            total += get_screening_score(local_score, child, parents)
    return total


@jit_no_refcount
def run_metropolis_step(
    rng: np.random.Generator, local_score: LocalScore, edge_prior: EdgePrior, graph: Graph,
    edges: Ints, log_hastings: float, is_delayed: bool | np.bool_,
) -> float:  # fmt: skip
    """Toggle `edges` if Metropolis-Hastings accepts. Return the proposed change in log posterior.

    With `is_delayed`, the move must first pass on the screening score (delayed acceptance,
    Christen and Fox 2005). The result is -inf if the move was rejected before its local score
    was computed.
    """
    design, inverse_temperature = local_score.design, edge_prior.inverse_temperature
    log_ratio, first_stage = compute_log_prior_ratio(design, edge_prior, graph, edges), 0.0
    if not log_ratio > -1e8:
        return -np.inf
    old_score = _sum_screening_scores(local_score, graph, edges) if is_delayed else 0.0
    toggle_edges(graph, edges)
    if is_delayed:
        gain = inverse_temperature * (_sum_screening_scores(local_score, graph, edges) - old_score)
        first_stage = _FIRST_STAGE_WEIGHT * (gain + log_ratio + log_hastings)
        if len(edges) == 1:  # the first stage rejects births only, so deaths get the full score
            is_birth = graph.adjacency[edges[0, 0], edges[0, 1]]
            first_stage = min(first_stage, 0.0) if is_birth else max(first_stage, 0.0)
    if not accept_proposal(rng, first_stage) or has_cycle_through(graph, edges):
        toggle_edges(graph, edges)
        return -np.inf
    for e in range(len(edges)):
        child = edges[e, 0]
        if e == 0 or child != edges[e - 1, 0]:
            parents, empty = graph.parents[child][: graph.in_degree[child]], graph.score[:0]
            graph.proposed_score[child] = get_family_score(local_score, child, parents, empty)
            log_ratio += inverse_temperature * (graph.proposed_score[child] - graph.score[child])
    if accept_proposal(rng, log_ratio + log_hastings - first_stage):
        for e in range(len(edges)):
            graph.score[edges[e, 0]] = graph.proposed_score[edges[e, 0]]
    else:
        toggle_edges(graph, edges)
    return log_ratio


@jit_no_refcount
def _propose_exchange(graph: Graph, first: int, second: int, edges: Ints) -> int:
    """Swap the labels of two variables, an involution that suits nearly equal variables.

    Fill `edges`, and return their number.
    """
    adjacency, count = graph.adjacency, 0
    for child in range(adjacency.shape[0]):
        if child in (first, second):
            other = first + second - child
            for parent in range(adjacency.shape[1]):
                image = first + second - parent if parent in (first, second) else parent
                if adjacency[child, parent] != adjacency[other, image]:
                    edges[count, 0], edges[count, 1], count = child, parent, count + 1
        elif adjacency[child, first] != adjacency[child, second]:
            edges[count, 0], edges[count, 1] = child, first
            edges[count + 1, 0], edges[count + 1, 1], count = child, second, count + 2
    return count


@jit_no_refcount
def propose_random_move(
    rng: np.random.Generator, graph: Graph, schedule: ProposalSchedule, child: int, edges: Ints
) -> tuple[int, float]:
    """Propose the birth of a parent, its death, or its swap for a correlated column.

    Fill `edges`, and return their number, which is 0 for a null move, and the log Hastings ratio.
    """
    in_degree, width, move = graph.in_degree[child], graph.adjacency.shape[1], int(3 * rng.random())
    edges[0, 0] = edges[1, 0] = child
    if move == 0:
        edges[0, 1] = int(width * rng.random())
        return int(not graph.adjacency[child, edges[0, 1]]), np.log(width / (in_degree + 1))
    if in_degree == 0:
        return 0, 0.0
    old = edges[0, 1] = graph.parents[child, int(in_degree * rng.random())]
    if move == 1:
        return 1, np.log(in_degree / width)
    starts = schedule.candidate_starts
    candidate_count = starts[old + 1] - starts[old]
    if candidate_count == 0:
        return 0, 0.0
    new = schedule.correlated_candidates[starts[old] + int(candidate_count * rng.random())]
    edges[1, 1] = new
    log_hastings = np.log(candidate_count / (starts[new + 1] - starts[new]))
    return 0 if graph.adjacency[child, new] else 2, log_hastings


@jit_internal
def finalize_sweep(
    rng: np.random.Generator, edge_prior: EdgePrior, graph: Graph, edge_counts: Ints
) -> None:
    class_counts = np.zeros(len(edge_prior.class_sizes), np.int64)
    for child in range(len(graph.in_degree)):
        for a in range(graph.in_degree[child]):
            class_counts[edge_prior.edge_class[child, graph.parents[child, a]]] += 1
            edge_counts[child, graph.parents[child, a]] += 1
    draw_class_odds(rng, edge_prior.class_sizes, class_counts, graph.neg_log_prior_odds)


@jit_internal
def _draw_skip_count(rng: np.random.Generator, probability: float) -> int:
    """Draw the number of failures before the first success."""
    return int(np.log1p(-rng.random()) / np.log1p(-probability))


@jit_internal
def _update_node(
    rng: np.random.Generator, local_score: LocalScore, edge_prior: EdgePrior, graph: Graph,
    schedule: ProposalSchedule, statistics: ProposalStatistics, child: int, phase: int, edges: Ints,
) -> None:  # fmt: skip
    """Propose the moves of `child` that are due at `phase`. `edges` is a workspace.

    An edge is toggled towards its likelier state often, and away from it rarely, so that both
    proposals are mostly accepted (Griffin et al. 2021).
    """
    # Numba would compile a separate `run_metropolis_step` for each boolean literal.
    direct, delayed = np.bool_(False), np.bool_(True)
    periods, toggle_minima = schedule.toggle_period[child], statistics.toggle[child]
    is_likely, is_parent = schedule.is_likely[child], graph.adjacency[child]
    default_rate = _DEFAULT_BIRTHS_PER_UPDATE / len(periods)
    skip_count = _draw_skip_count(rng, default_rate)
    for parent in range(len(periods)):
        is_default = periods[parent] == NEVER and not is_likely[parent]
        if is_default and not is_parent[parent]:  # the common case needs no random number
            skip_count -= 1
            if skip_count >= 0:
                continue
            skip_count = _draw_skip_count(rng, default_rate)
        away_rate = _RARE_TOGGLE_PROBABILITY if periods[parent] else _TOGGLE_PROBABILITY
        away_rate = default_rate if is_default else away_rate
        return_rate = _DEFAULT_DEATH_PROBABILITY if is_default else _TOGGLE_PROBABILITY
        is_away = is_parent[parent] == is_likely[parent]
        rate = away_rate if is_away else return_rate
        if (is_default and is_away) or rng.random() < rate:
            edges[0, 0], edges[0, 1] = child, parent
            log_hastings = np.log(away_rate * return_rate / rate**2)
            log_ratio = run_metropolis_step(
                rng, local_score, edge_prior, graph, edges[:1], log_hastings, np.bool_(is_default)
            )
            toggle_minima[parent] = min(toggle_minima[parent], abs(log_ratio))
    for _ in range(schedule.random_move_counts[child]):
        count, log_hastings = propose_random_move(rng, graph, schedule, child, edges)
        if count:
            log_ratio = run_metropolis_step(
                rng, local_score, edge_prior, graph, edges[:count], log_hastings, delayed
            )
            parent = edges[0, 1]
            if count == 1:
                toggle_minima[parent] = min(toggle_minima[parent], abs(log_ratio))
    for _ in range(schedule.replacement_counts[child]):
        count, log_hastings = propose_replacement(rng, local_score, edge_prior, graph, child, edges)
        if count:
            run_metropolis_step(
                rng, local_score, edge_prior, graph, edges[:count], log_hastings, direct
            )
    for other in range(child):
        if (phase + child + other) & schedule.reversal_period[child, other]:
            continue
        is_adjacent = graph.adjacency[child, other] or graph.adjacency[other, child]
        if is_adjacent and rng.random() < _REVERSAL_PROBABILITY:
            tail, head = (other, child) if graph.adjacency[child, other] else (child, other)
            count, log_hastings = 2, 0.0
            edges[0, 0], edges[0, 1], edges[1, 0], edges[1, 1] = tail, head, head, tail
            choice = rng.random()
            if choice < _EXCHANGE_PROBABILITY and local_score.features.features.size:
                count = _propose_exchange(graph, tail, head, edges)
            elif choice > 1 - _REASSIGNMENT_PROBABILITY:
                count, log_hastings = propose_reassignment(
                    rng, local_score, edge_prior, graph, tail, head, edges
                )
            log_ratio = run_metropolis_step(
                rng, local_score, edge_prior, graph, edges[:count], log_hastings, direct
            )
            minimum = min(statistics.reversal[child, other], abs(log_ratio), BLOCKED)
            statistics.reversal[child, other] = minimum


@jit_kernel
def update_nodes(
    rng: np.random.Generator, local_score: LocalScore, edge_prior: EdgePrior, graph: Graph,
    schedule: ProposalSchedule, statistics: ProposalStatistics, edge_counts: Ints, start: int,
    stop: int,
) -> None:  # fmt: skip
    """Run the visits `start` to `stop` - 1. Each updates one child `repeat_counts` times.

    A sweep visits every child once. It ends by drawing the edge densities and adding the graph to
    `edge_counts`.
    """
    variable_count, width = graph.adjacency.shape
    edges = np.empty((8 * width, 2), np.int64)
    for visit in range(start, stop):
        sweep, child = visit // variable_count, visit % variable_count
        repeat_count = schedule.repeat_counts[child]
        for phase in range(sweep * repeat_count, (sweep + 1) * repeat_count):
            _update_node(
                rng, local_score, edge_prior, graph, schedule, statistics, child, phase, edges
            )
        for k in range(child, len(schedule.jump_period), variable_count):
            if (sweep + k) & schedule.jump_period[k] == 0 and rng.random() < _JUMP_PROBABILITY:
                jump = schedule.jump_edges[schedule.jump_starts[k] : schedule.jump_starts[k + 1]]
                log_ratio = run_metropolis_step(
                    rng, local_score, edge_prior, graph, jump, 0.0, np.bool_(False)
                )
                statistics.jump[k] = min(statistics.jump[k], abs(log_ratio))
        if child == variable_count - 1:
            finalize_sweep(rng, edge_prior, graph, edge_counts)
