"""The completion of a proposed structure, by greedy ascent on the Gaussian score."""

from __future__ import annotations

import numpy as np

from slimbayes.dag.graph import Graph, is_descendant, toggle_edges
from slimbayes.dag.prior import REQUIRED
from slimbayes.hybrid.blocks import find_block
from slimbayes.hybrid.slots import clear_invalid_slots
from slimbayes.hybrid.structure_score import (
    MAX_TOGGLES,
    TOGGLES,
    ScoreTables,
    compute_gain,
    get_gaussian_entry,
)
from slimbayes.numerics.arrays import Ints, Mask
from slimbayes.numerics.jit import jit_internal, jit_kernel

# The greedy search stops after this many toggles whose predicted gain was not confirmed.
_MAX_FAILURES = 3


@jit_internal
def _find_best_toggle(
    tables: ScoreTables, graph: Graph, is_changed: Mask, is_excluded: Mask
) -> tuple[int, int]:
    """Return the (child, parent) with the largest predicted gain; (-1, -1) if none is positive."""
    structure, width = graph.adjacency, tables.data.gram.shape[1]
    is_pending, best, best_gain = is_changed.copy(), (-1, -1), 0.0
    for variable in range(len(structure)):
        if not is_pending[variable]:
            continue
        index = find_block(tables.data, structure, variable)
        for member in index.members:
            is_changed[member], is_pending[member] = True, False
        for offset in range(TOGGLES, TOGGLES + 2 * MAX_TOGGLES, 2):
            gain = get_gaussian_entry(tables, structure, index, offset)
            if not gain > best_gain:
                break
            flat_index = int(get_gaussian_entry(tables, structure, index, offset + 1))
            child = index.members[flat_index // (width + len(index.slots))]
            link = flat_index % (width + len(index.slots))
            parent = link if link < width else index.slots[link - width]
            if not is_excluded[child, parent] and not is_descendant(graph, parent, child):
                best, best_gain = (child, parent), gain
    return best


@jit_internal
def _run_greedy_search(
    tables: ScoreTables, graph: Graph, toggled: Ints, keep_latents: bool
) -> None:
    """Toggle links while the Gaussian score rises, in the blocks that `toggled` has changed."""
    structure, first_slot = graph.adjacency, len(tables.design.kind)
    is_changed = np.zeros(len(structure), np.bool_)
    is_excluded = np.zeros(structure.shape, np.bool_)
    for child in range(len(structure)):
        for e in range(len(toggled)):
            is_sibling = toggled[e, 1] >= first_slot and structure[child, toggled[e, 1]]
            is_changed[child] |= is_sibling or toggled[e, 0] == child
        for slot in range(first_slot, structure.shape[1]):
            is_excluded[child, slot] = keep_latents
    edges, failure_count = np.empty((len(structure) + 1, 2), np.int64), 0
    while failure_count < _MAX_FAILURES:
        child, parent = _find_best_toggle(tables, graph, is_changed, is_excluded)
        if child < 0:
            break
        edges[0, 0], edges[0, 1], count = child, parent, 1
        for sibling in range(len(structure) if parent >= first_slot else 0):
            if structure[sibling, parent] and sibling != child:
                edges[count, 0], edges[count, 1], count = sibling, parent, count + 1
        count = count if count == 2 else 1  # a latent that is left with one child is removed
        if compute_gain(tables, graph, edges[:count], False, -np.inf) > 1e-3:
            toggle_edges(graph, edges[:count])
        else:
            is_excluded[child, parent], failure_count = True, failure_count + 1


@jit_internal
def _list_differences(first: Mask, second: Mask) -> Ints:
    edges, count = np.empty((first.size, 2), np.int64), 0
    for child in range(len(first)):
        for parent in range(first.shape[1]):
            if first[child, parent] != second[child, parent]:
                edges[count, 0], edges[count, 1], count = child, parent, count + 1
    return edges[:count]


@jit_kernel
def complete_proposal(
    tables: ScoreTables, graph: Graph, new: Mask, search_count: int, keep_latents: bool,
    min_gaussian_gain: float, threshold: float,
) -> float:  # fmt: skip
    """Make `new` obey the constraints, and improve it by `search_count` greedy searches, in place.

    `keep_latents` applies to the first search. Return `compute_gain` over `graph` at `threshold`,
    or -inf if nothing changes or the Gaussian gain is below `min_gaussian_gain`.
    """
    penalty = tables.edge_prior.fixed_penalty
    for child in range(len(new)):
        for parent in range(new.shape[1]):
            is_kept = new[child, parent] and penalty[child, parent] < np.inf
            new[child, parent] = is_kept or penalty[child, parent] < REQUIRED / 2
    clear_invalid_slots(new, len(tables.design.kind))
    edges = _list_differences(graph.adjacency, new)
    gain = compute_gain(tables, graph, edges, False, -np.inf)
    if search_count and gain > -np.inf:
        old = graph.adjacency.copy()
        toggle_edges(graph, edges)
        for index in range(search_count):
            _run_greedy_search(tables, graph, edges, keep_latents and index == 0)
        for child in range(len(new)):
            for parent in range(new.shape[1]):
                new[child, parent] = graph.adjacency[child, parent]
        edges = _list_differences(old, new)
        toggle_edges(graph, edges)
        gain = compute_gain(tables, graph, edges, False, -np.inf)
    if not len(edges) or gain < min_gaussian_gain:
        return -np.inf
    return compute_gain(tables, graph, edges, True, threshold)
