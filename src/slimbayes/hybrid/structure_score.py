"""The change in log posterior between structures, from cached block scores.

Every cached value is a pure function of its block, so threads share one lock-free hash table.
"""

from __future__ import annotations

from typing import Any, NamedTuple

import numba
import numpy as np

from slimbayes.dag.design_matrix import DesignMatrix
from slimbayes.dag.graph import Graph, has_cycle_through, toggle_edges
from slimbayes.dag.moves import compute_log_prior_ratio
from slimbayes.dag.prior import EdgePrior
from slimbayes.dag.score_cache import read_score, write_score
from slimbayes.hybrid.blocks import BlockData, BlockIndex, find_block, fit_gaussian
from slimbayes.numerics.arrays import Floats, Ints, Mask
from slimbayes.numerics.jit import jit_internal, jit_kernel, jit_with_python
from slimbayes.numerics.references import pass_by_reference

# The offsets of a block's cache entries from its key. Those from `TOGGLES` on are pairs of a
# predicted gain and a flat index into `GaussianFit.gains`, in descending order of the gain.
_FULL_SCORE, _FINAL_BOUND, _EARLY_BOUND, GAUSSIAN_SCORE, TOGGLES = range(5)
MAX_TOGGLES = 24


@pass_by_reference
class ScoreTables(NamedTuple):
    """An instance must have the method `score_block` of `BlockScores`, for cache misses."""

    design: DesignMatrix
    edge_prior: EdgePrior  # with the slots
    size_penalty: Floats
    data: BlockData
    cache: Ints


def _score_in_python(tables: Any, structure: Mask, variable: int, threshold: float) -> Any:
    return tables.score_block(structure, variable, threshold)


@jit_with_python
def _call_python(
    tables: ScoreTables, structure: Mask, variable: int, threshold: float
) -> tuple[float, float]:
    owned = structure.copy()
    with numba.objmode(score="float64", upper_bound="float64"):
        score, upper_bound = _score_in_python(tables, owned, variable, threshold)
    return score, upper_bound


@jit_kernel
def get_gaussian_entry(
    tables: ScoreTables, structure: Mask, index: BlockIndex, offset: int
) -> float:
    """Return the cache entry of a block at `offset`, from `GAUSSIAN_SCORE` on."""
    result = read_score(tables.cache, index.key + offset)
    if result == result:
        return result
    gaussian = fit_gaussian(tables.data, structure, index, offset >= TOGGLES)
    gains, value, best = gaussian.gains.ravel(), max(-np.inf, gaussian.score), 0
    for entry in range(GAUSSIAN_SCORE, TOGGLES + 2 * MAX_TOGGLES * (offset >= TOGGLES)):
        is_gain = (entry - TOGGLES) % 2 == 0
        if is_gain:
            value = 0.0
            for link in range(len(gains)):
                if gains[link] > value:
                    value, best = gains[link], link
            gains[best] = 0
        elif entry > TOGGLES:
            value = best
        write_score(tables.cache, index.key + entry, value)
        result = value if entry == offset else result
        if is_gain and value == 0:
            break
    return result


@jit_internal
def _get_full_score(
    tables: ScoreTables, structure: Mask, index: BlockIndex, threshold: float
) -> float:
    """Return the block's score, or -inf if its estimated upper bound is below `threshold`."""
    cache, key = tables.cache, index.key
    score, upper_bound = read_score(cache, key + _FULL_SCORE), read_score(cache, key + _FINAL_BOUND)
    if score != score or upper_bound != upper_bound:
        if read_score(cache, key + _EARLY_BOUND) < threshold:
            return -np.inf
        score, upper_bound = _call_python(tables, structure, index.members[0], threshold)
        write_score(cache, key + _FULL_SCORE, score)
        write_score(cache, key + (_FINAL_BOUND if score == score else _EARLY_BOUND), upper_bound)
    return score if upper_bound >= threshold and score == score else -np.inf


@jit_kernel
def _sum_block_scores(
    tables: ScoreTables, structure: Mask, is_changed: Mask, use_mixtures: bool, threshold: float
) -> float:
    """Sum over the blocks of the changed variables. The fit of the largest one may stop early."""
    is_pending, total, largest, max_size = is_changed.copy(), 0.0, -1, 0
    for step in range(len(is_pending) + 1):
        is_last = step == len(is_pending)
        if not (largest >= 0 if is_last else is_pending[step]):
            continue
        index = find_block(tables.data, structure, largest if is_last else step)
        for member in index.members:
            is_pending[member] = False
        if not index.key:
            return -np.inf
        if not use_mixtures:
            total += get_gaussian_entry(tables, structure, index, GAUSSIAN_SCORE)
            continue
        if not is_last and len(index.members) > max_size:
            previous, largest, max_size = largest, step, len(index.members)
            if previous < 0:
                continue
            index = find_block(tables.data, structure, previous)
        total += _get_full_score(
            tables, structure, index, threshold - total if is_last else -np.inf
        )
    return total


@jit_kernel
def compute_gain(
    tables: ScoreTables, graph: Graph, edges: Ints, use_mixtures: bool, threshold: float
) -> float:
    """Return the change in log posterior from toggling `edges`, which may repeat or enter slots.

    It is -inf if the prior excludes the result, or if an estimated bound is below `threshold`.
    Without `use_mixtures`, all sources are Gaussian. `graph` is left as it was.
    """
    structure, first_slot = graph.adjacency, len(tables.design.kind)
    is_changed, gain = np.zeros(len(structure), np.bool_), 0.0
    for e in range(len(edges)):
        child, parent, size = edges[e, 0], edges[e, 1], 0
        is_changed[child] = True
        if parent >= first_slot:
            for sibling in range(len(structure)):
                is_changed[sibling] |= structure[sibling, parent]
                size += structure[sibling, parent]
            new_size = size - 1 if structure[child, parent] else size + 1
            gain += tables.size_penalty[size] - tables.size_penalty[new_size]
        gain += compute_log_prior_ratio(tables.design, tables.edge_prior, graph, edges[e : e + 1])
        toggle_edges(graph, edges[e : e + 1])
    is_allowed = gain > -1e8 and not has_cycle_through(graph, edges)
    toggle_edges(graph, edges)
    if not is_allowed:
        return -np.inf
    gain -= _sum_block_scores(tables, structure, is_changed, use_mixtures, -np.inf)
    toggle_edges(graph, edges)
    gain += _sum_block_scores(tables, structure, is_changed, use_mixtures, threshold - gain)
    toggle_edges(graph, edges)
    return gain
