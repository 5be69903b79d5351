"""Metropolis-Hastings over a graph, its dense confounders and all their parameters.

Every move changes the links of one or two families, and redraws all parameters of those families
with the latents integrated out. So edges and loadings change together. The graph moves and their
schedule are those of `DAG`.
"""

from __future__ import annotations

from typing import NamedTuple

import numba
import numpy as np

from slimbayes.dag.design_matrix import DesignMatrix
from slimbayes.dag.graph import Graph, has_cycle_through, toggle_edges
from slimbayes.dag.moves import (
    ProposalSchedule,
    ProposalStatistics,
    compute_log_prior_ratio,
    finalize_sweep,
)
from slimbayes.dag.prior import EdgePrior
from slimbayes.dag.score_cache import LocalScore, read_score, write_score
from slimbayes.hybrid.dense_likelihood import (
    Cavity,
    DenseData,
    DenseParameters,
    accumulate_family,
    compute_family_log_weight,
)
from slimbayes.hybrid.graph_moves import count_graph_moves, propose_graph_move
from slimbayes.likelihoods.gaussian_mixture import accept_proposal
from slimbayes.numerics.arrays import Floats, Ints
from slimbayes.numerics.jit import jit_internal, jit_kernel, jit_with_python
from slimbayes.numerics.references import pass_by_reference

# The first stage of delayed acceptance shrinks the Gaussian log ratio towards 0 by this many nats.
_FIRST_STAGE_TOLERANCE = 3.0
# The fraction of the edge toggles that also redraw the parameters of the parent.
_PARENT_REDRAW_PROBABILITY = 0.3


@pass_by_reference
class FamilyGains(NamedTuple):
    """What the local score of `DAG` adds to the Gaussian score of each family, with its cache."""

    local_score: LocalScore
    inverse_temperature: float  # for the rows of `local_score`; 0 turns the gains off
    sources: Ints  # for each column and then each latent, its column in `local_score`
    keys: Ints  # (2, sources): Zobrist keys of each as a child and as a parent
    cache: Ints


@pass_by_reference
class DenseChain(NamedTuple):
    """What `update_families` reads, and then what it updates in place."""

    design: DesignMatrix
    edge_prior: EdgePrior
    data: DenseData
    graph: Graph
    parameters: DenseParameters


def _compute_gain_in_python(gains: FamilyGains, child: int, terms: Ints) -> float:
    from slimbayes.hybrid.dense_model import compute_family_gain

    return compute_family_gain(gains, child, terms)


@jit_with_python
def _call_python(gains: FamilyGains, child: int, terms: Ints) -> float:
    owned = terms.copy()
    with numba.objmode(gain="float64"):
        gain = _compute_gain_in_python(gains, child, owned)
    return gain


@jit_internal
def _get_gain(chain: DenseChain, gains: FamilyGains, child: int) -> float:
    if not gains.inverse_temperature:
        return 0.0
    width, is_child = chain.graph.adjacency.shape[1], chain.parameters.is_child[child]
    terms, size, key = np.empty(len(gains.sources), np.int64), 0, gains.keys[0, child]
    for term in range(len(terms)):
        if chain.graph.adjacency[child, term] if term < width else is_child[term - width]:
            terms[size], size, key = term, size + 1, key ^ gains.keys[1, term]
    gain = read_score(gains.cache, key)
    if gain != gain:
        gain = _call_python(gains, child, terms[:size])
        write_score(gains.cache, key, gain)
    return gain


@jit_internal
def _toggle_links(chain: DenseChain, edges: Ints, child: int, group: int) -> float:
    """Toggle `edges`, and the link from a `group` of latents; return its log prior ratio."""
    toggle_edges(chain.graph, edges)
    is_child, log_ratio = chain.parameters.is_child, 0.0
    for h in range(is_child.shape[1]):
        if chain.data.latent_group[h] == group:
            size = 0
            for variable in range(len(is_child)):
                size += is_child[variable, h]
            is_child[child, h] = not is_child[child, h]
            penalty = chain.data.size_penalty
            log_ratio = penalty[size] - penalty[size + (1 if is_child[child, h] else -1)]
    return log_ratio


@jit_internal
def _sum_family_log_weights(
    rng: np.random.Generator, chain: DenseChain, cavity: Cavity, first: int, second: int,
    redraw: bool | np.bool_,
) -> float:  # fmt: skip
    """Return the log weight of `first`, and of `second` given it. A `first` of -1 is none."""
    data, graph, parameters, total = chain.data, chain.graph, chain.parameters, 0.0
    for index in range(int(first < 0), 2):
        child = second if index else first
        parents = graph.parents[child][: graph.in_degree[child]]
        weight = compute_family_log_weight(rng, data, parameters, cavity, child, parents, redraw)
        if not index and not weight > -np.inf:
            return -np.inf
        if first >= 0:
            accumulate_family(data, parameters, cavity, first, -1.0 if index else 1.0)
        total += weight
    return total


@jit_internal
def _copy_family(parameters: DenseParameters, child: int, out: Floats, restore: np.bool_) -> None:
    coef, loading = parameters.coef[child], parameters.loading[child]
    for a in range(len(coef)):
        coef[a] = out[a] = out[a] if restore else coef[a]
    for h in range(len(loading)):
        loading[h] = out[-2 - h] = out[-2 - h] if restore else loading[h]
    parameters.variance[child] = out[-1] = out[-1] if restore else parameters.variance[child]


@jit_internal
def _run_metropolis_step(
    rng: np.random.Generator, chain: DenseChain, gains: FamilyGains, cavity: Cavity, edges: Ints,
    group: int, first: int, second: int, log_hastings: float, saved: Floats,
) -> float:  # fmt: skip
    """Propose `_toggle_links` with new parameters for `first`, then for `second` given those.

    Return the log ratio without `log_hastings`; -inf if the prior excludes the proposal.
    """
    graph, parameters, no, yes = chain.graph, chain.parameters, np.bool_(False), np.bool_(True)
    log_ratio = compute_log_prior_ratio(chain.design, chain.edge_prior, graph, edges)
    log_ratio += _toggle_links(chain, edges, second, group)
    is_allowed = log_ratio > -1e8 and not has_cycle_through(graph, edges)
    _toggle_links(chain, edges, second, group)
    if not is_allowed:
        return -np.inf
    for index in range(int(first < 0), 2):
        child = second if index else first
        accumulate_family(chain.data, parameters, cavity, child, -1.0)
        _copy_family(parameters, child, saved[index], no)
    # A reversal also reverses the order of the two draws, so that the tail is always first.
    is_reversal = first >= 0 and len(edges) > 1
    old_first, old_second = (second, first) if is_reversal else (first, second)
    log_ratio -= _sum_family_log_weights(rng, chain, cavity, old_first, old_second, no)
    _toggle_links(chain, edges, second, group)
    log_ratio += _sum_family_log_weights(rng, chain, cavity, first, second, yes)

    tolerance = _FIRST_STAGE_TOLERANCE
    first_stage = log_ratio + log_hastings
    first_stage -= min(max(first_stage, -tolerance), tolerance)
    is_accepted = accept_proposal(rng, first_stage)
    if is_accepted:
        gain = 0.0
        for sign in (1.0, -1.0):
            for index in range(int(not is_reversal), 2):
                gain += sign * _get_gain(chain, gains, second if index else first)
            _toggle_links(chain, edges, second, group)
        remainder = min(max(log_ratio + log_hastings, -tolerance), tolerance)
        is_accepted, log_ratio = accept_proposal(rng, remainder + gain), log_ratio + gain
    if not is_accepted:
        _toggle_links(chain, edges, second, group)
    for index in range(int(first < 0), 2):
        child = second if index else first
        _copy_family(parameters, child, saved[index], np.bool_(not is_accepted))
        accumulate_family(chain.data, parameters, cavity, child, 1.0)
    return log_ratio


@jit_kernel
def update_families(
    rng: np.random.Generator, chain: DenseChain, gains: FamilyGains, schedule: ProposalSchedule,
    statistics: ProposalStatistics, edge_counts: Ints, start: int, stop: int,
) -> None:  # fmt: skip
    """Run node updates `start` to `stop` - 1, as `dag.moves.update_nodes` does."""
    data, graph, parameters = chain.data, chain.graph, chain.parameters
    (variable_count, width), latent_count = graph.adjacency.shape, len(data.latent_group)
    shape = len(data.gram), latent_count, width + 1
    cavity = Cavity(np.zeros((*shape[:2], latent_count)), np.zeros(shape), np.zeros(shape))
    row_count = chain.design.row_count
    for child in range(variable_count):
        accumulate_family(data, parameters, cavity, child, 1.0)
    edges, saved = np.empty((2 * width, 2), np.int64), np.empty((2, width + latent_count + 2))
    for update in range(start, stop):
        sweep, child = update // variable_count, update % variable_count
        # One call site serves all moves: those of the graph, one of a latent, and a redraw.
        move_count = count_graph_moves(schedule, child) + 2
        for move in range(move_count if row_count[chain.design.pattern[child]] else 0):
            count, group, first, second, log_hastings = 0, -1, -1, child, 0.0
            if move < move_count - 2:
                count, log_hastings = propose_graph_move(
                    rng, graph, schedule, sweep, child, move, edges
                )
                if not count:
                    continue
                if edges[0, 0] != edges[count - 1, 0]:
                    first, second = edges[count - 1, 0], edges[0, 0]
                elif move < variable_count and rng.random() < _PARENT_REDRAW_PROBABILITY:
                    first = move if row_count[chain.design.pattern[move]] else -1
            elif move < move_count - 1 and latent_count:
                latent = int(latent_count * rng.random())
                group = -1 if data.is_required[child, latent] else data.latent_group[latent]
            log_ratio = _run_metropolis_step(
                rng, chain, gains, cavity, edges[:count], group, first, second, log_hastings, saved
            )
            if count == 1:
                parent = edges[0, 1]
                minimum = min(statistics.toggle[child, parent], abs(log_ratio))
                statistics.toggle[child, parent] = minimum
        if child == variable_count - 1:
            finalize_sweep(rng, chain.edge_prior, graph, edge_counts)
