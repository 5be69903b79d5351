"""Independent searches for the best structure with sparse latents, and for its competitors."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import cached_property, partial
from itertools import product

import numpy as np

from slimbayes.dag.bitsets import list_members, merge_overlapping, to_bitset
from slimbayes.dag.design_matrix import DesignMatrix
from slimbayes.dag.graph import Graph, create_graph
from slimbayes.hybrid.block_score import BlockScores
from slimbayes.hybrid.jumps import MAX_SCORE_DEFICIT, JumpGains, add_jumps
from slimbayes.hybrid.prior import count_common_neighbors, find_forbidden_neighbors
from slimbayes.hybrid.slots import (
    copy_component,
    decode_structure,
    list_latents,
    replace_latents,
    split_difference,
)
from slimbayes.hybrid.sparse_search import Proposal, StochasticSearch, Visited, get_best
from slimbayes.hybrid.state import GibbsState, LatentModel
from slimbayes.mcmc.driver import Settings
from slimbayes.mcmc.parallel import run_tasks
from slimbayes.numerics.arrays import Mask

# Searches are added in batches until each part of the best structure was found twice.
_SEARCHES_PER_BATCH, _MAX_BATCHES = 4, 3
# The number of steps of one search per variable.
_FIRST_ROUND_STEPS, _LATER_ROUND_STEPS = 35, 15
_MAX_ROUNDS = 4
# A search continues while a round gains this many nats.
_MIN_ROUND_GAIN = 2.0
_GIBBS_SWEEPS = 10
_MAX_CLIQUE_SIZE = 8


@dataclass(frozen=True)
class Initialization:
    """The result of the searches.

    Attributes
    ----------
    starts
        The result of each search, with its clearly worse parts replaced by those of `best`.
    unreplicated
        The variables for which only one search came near `best`, so that all may have missed more.
    """

    scores: BlockScores
    visited: Visited
    starts: list[Mask]
    unreplicated: tuple[int, ...] = ()

    @property
    def model(self) -> LatentModel:
        return self.scores.model

    @cached_property
    def best(self) -> Mask:
        """The structure with the highest score. Its occupied slots come first."""
        best, first_slot = self._decode(get_best(self.visited)), self.scores.first_slot
        return replace_latents(best, first_slot, sorted(list_latents(best, first_slot)))

    @property
    def excludes_latents(self) -> bool:
        """Whether every visited structure with a latent is MAX_SCORE_DEFICIT below the best.

        With non-linear forms, which the sampler of `DAG` explores better, any deficit suffices.
        """
        deficit = 1e-6 if self.model.nonlinear_gain else MAX_SCORE_DEFICIT
        return not any(end[:, self.model.slots].any() for _, end in self._iter_moves(deficit))

    def continue_search(self, start: Mask) -> Initialization:
        """Return the result of one more search, from a better structure that a chain met."""
        changed = sum(split_difference(self.best, start, self.scores.first_slot))
        visited = find_mode(self.scores, list(list_members(changed)), (0.0, start)) | self.visited
        best = self._decode(get_best(visited))
        return replace(self, visited=visited, starts=[best] * len(self.starts))

    def build_jumps(self) -> JumpGains:
        """Return jumps from the best structure to each start, and to each visited structure.

        The Gaussian score often misjudges a loading within a block, so each of those gets one too.
        """
        ends = list(self.starts)
        for index in self.scores.list_blocks(self.best):
            for link in product(index.members, index.slots):
                ends.append(self.best.copy())
                ends[-1][link] ^= True
        jumps = add_jumps({}, self.scores, [(self.best, end) for end in ends])
        moves = self._iter_moves(3 * MAX_SCORE_DEFICIT)
        pairs = ((first, end) for origin, end in moves for first in (self.best, origin))
        return add_jumps(jumps, self.scores, pairs)

    def order_latents(self, structure: Mask) -> list[int]:
        """Return the latents in the order of their nearest latent of `best`."""
        reference = list_latents(self.best, self.scores.first_slot)

        def get_sort_key(latent: int) -> tuple[int, int, int]:
            overlaps = [(latent & each).bit_count() for each in reference] + [1.5]
            index = int(np.argmax(overlaps)) if latent not in reference else reference.index(latent)
            return index, latent not in reference, latent

        return sorted(list_latents(structure, self.scores.first_slot), key=get_sort_key)

    def create_gibbs_state(self, rng: np.random.Generator) -> tuple[GibbsState, Graph]:
        """Return the state after a few Gibbs sweeps under the best structure, and its graph."""
        gibbs_state = GibbsState(self.model, self.scores.design)
        for index in self.scores.list_blocks(self.best):
            equations = self.scores.get_posterior(self.best, index).get_equations()
            gibbs_state.set_block(index.members, *equations, index.slots - self.scores.first_slot)
        gibbs_state.draw_gaussian_latents(rng)
        gibbs_state.draw_latents(rng, gibbs_state.occupied_slots, 4)
        graph = create_graph(self.model.completed_data.edge_prior, self.best)
        gibbs_state.run_sweeps(rng, graph, _GIBBS_SWEEPS)
        return gibbs_state, graph

    def _decode(self, encoded: bytes) -> Mask:
        return decode_structure(encoded, self.scores.reference.shape)

    def _iter_moves(self, max_deficit: float) -> Iterator[tuple[Mask, Mask]]:
        """Yield the origin and the end of the visited structures near the best, best first."""
        ranked = sorted(self.visited.items(), key=lambda item: -item[1].score)
        for end, (score, origin) in ranked:
            if score > ranked[0][1].score - max_deficit:
                yield self._decode(origin), self._decode(end)


def find_initialization(
    rng: np.random.Generator, model: LatentModel, design: DesignMatrix, starts: list[Mask],
    is_searched: Mask, settings: Settings, is_final: Callable[[Initialization], bool] | None = None,
) -> Initialization:  # fmt: skip
    """Search from `starts`. The last one, after `_replace_cliques`, gives the graph's density.

    Every move begins at a variable that `is_searched` marks. A result is not replicated if
    `is_final` returns False for it.
    """
    scores, nodes = BlockScores(model, design, starts[-1]), np.flatnonzero(is_searched).tolist()
    if not np.array_equal(replaced := _replace_cliques(scores, starts[-1]), starts[-1]):
        scores, starts = BlockScores(model, design, replaced), [*starts, replaced]
    visited: Visited = {}
    modes: list[Mask] = []
    for batch in range(_MAX_BATCHES):
        settings.report("Looking for hidden causes", (batch + 1) / (_MAX_BATCHES + 1))
        tasks = [(rng.random(), starts[k % len(starts)]) for k in range(_SEARCHES_PER_BATCH)]
        for result in run_tasks(partial(find_mode, scores, nodes), tasks, settings.n_jobs):
            visited = result | visited
            modes.append(decode_structure(get_best(result), replaced.shape))
        best = max(modes, key=scores.score_structure)
        for mode in modes:
            best = _copy_components(scores, best, mode, 0.0)[0]
        search = _create_search(0.0, scores, best)
        search.visited |= visited
        search.move_to_best()
        search.refine_structure(MAX_SCORE_DEFICIT)
        visited, best = search.visited, search.structure
        copies = [_copy_components(scores, best, mode, -MAX_SCORE_DEFICIT) for mode in modes]
        found_counts = [sum(~missed >> j & 1 for _, missed in copies) for j in range(len(best))]
        unreplicated = tuple(np.flatnonzero(np.less(found_counts, 2)).tolist())
        initialization = Initialization(scores, visited, [each for each, _ in copies], unreplicated)
        if not unreplicated or (is_final and not is_final(initialization)):
            break
    return initialization


def find_mode(scores: BlockScores, nodes: list[int], task: tuple[float, Mask]) -> Visited:
    """Run one search from a seed and a start. Each round restarts from its best structure."""
    search, node_count = _create_search(task[0], scores, task[1]), max(len(nodes), 4)
    search.run(_FIRST_ROUND_STEPS * node_count, 0.0, nodes)
    for _ in range(1, _MAX_ROUNDS):
        previous = search.score
        search.run(_LATER_ROUND_STEPS * node_count, MAX_SCORE_DEFICIT, nodes)
        search.refine_structure(0.0)
        if search.score < previous + _MIN_ROUND_GAIN:
            break
    return search.visited


def _create_search(seed: float, scores: BlockScores, start: Mask) -> StochasticSearch:
    neighbors = find_forbidden_neighbors(scores.model.data.edge_prior, scores.design)
    return StochasticSearch(seed, scores, start, neighbors)


def _replace_cliques(scores: BlockScores, start: Mask) -> Mask:
    """Return `start` with a latent in place of each large clique, if that is competitive.

    The moves of a search add one child at a time, and rarely assemble such a latent.
    """
    counts = count_common_neighbors(start, scores.model.data.edge_prior, scores.design)
    for children in merge_overlapping(map(to_bitset, np.argwhere(counts >= 2))):
        members, latents = list_members(children), list_latents(start, scores.first_slot)
        if len(members) <= _MAX_CLIQUE_SIZE and len(latents) < scores.model.n_hidden:
            structure = replace_latents(start, scores.first_slot, [*latents, children])
            structure[np.ix_(members, members)] = False
            search = _create_search(0.0, scores, start)
            structure, gain = search.evaluate(Proposal(structure), -MAX_SCORE_DEFICIT, 0.0)
            start = structure if gain > -MAX_SCORE_DEFICIT else start
    return start


def _copy_components(
    scores: BlockScores, first: Mask, second: Mask, threshold: float
) -> tuple[Mask, int]:
    """Copy each part of `second` that gains more than `threshold` into `first`.

    Return the result, and the bitset of the variables in the other parts.
    """
    rejected = 0
    for component in list(split_difference(first, second, scores.first_slot)):
        other = copy_component(first, second, scores.first_slot, component)
        if other is not None and scores.compute_gain(first, other, threshold) > threshold:
            first = other
        else:
            rejected |= component
    return first, rejected
