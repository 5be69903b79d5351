"""Stochastic search for modes: large moves, each followed by greedy search on the Gaussian score.

This is an optimiser, not a sampler. It provides the chains' initial structure and their jumps.
"""

from __future__ import annotations

import math
import random
from collections.abc import Iterator
from itertools import chain, combinations, permutations, product
from typing import NamedTuple

import numpy as np

from slimbayes.dag.confounding import compute_dependence
from slimbayes.dag.graph import list_edges, toggle_edges
from slimbayes.hybrid.block_score import BlockScores
from slimbayes.hybrid.greedy_search import complete_proposal
from slimbayes.hybrid.slots import decode_structure, encode_structure
from slimbayes.mcmc.parallel import check_cancelled
from slimbayes.numerics.arrays import Mask

# A proposal gets its full score unless its Gaussian gain is this many nats below the threshold.
_GAUSSIAN_MARGIN = 12.0
_TEMPERATURE = 3.0
# `refine_structure` considers the latents with at most this many children.
_MAX_REFINED_CHILDREN = 5
# It also tries a latent at the pairs with the smallest p-values, up to these limits.
_MAX_DEPENDENT_PAIRS, _MAX_P_VALUE = 4, 0.05

# Relative frequencies of: reversal, detachment, birth, death, change of child, edge in a block.
_MOVE_WEIGHTS = (3, 1, 5, 0.5, 2, 2)
# Relative frequencies of a birth with 2, 3 and 4 children.
_BIRTH_SIZE_WEIGHTS = (15, 73, 12)

# The probabilities of the options of each move. They affect only the efficiency of the search.
_SECOND_GREEDY_SEARCH = 0.5  # one that may change latents, after one that may not
_REVERSAL_POOLS_PARENTS = 0.7
_DETACHMENT_INCLUDES_NEIGHBOR = 0.5
_BIRTH_PREFERS_COMMON_NEIGHBOR = 0.55
_BIRTH_REPLACES_OVERLAPPING_LATENT = 0.35
_BIRTH_IS_PARTIAL = 0.6  # it removes some of the edges among the children, not all
_PARTIAL_BIRTH_REMOVES_EDGE = 0.6
_PARTIAL_BIRTH_INSERTS_MEDIATOR = 0.4
_PARTIAL_BIRTH_RUNS_GREEDY_SEARCH = 0.7
_FULL_BIRTH_REMOVES_ALL_PARENTS = 0.3
_FULL_BIRTH_REMOVES_OUTGOING_EDGES = 0.25
_FULL_BIRTH_KEEPS_LATENTS = 0.5
_NEW_CHILD_REPLACES_NODE = 0.6
_NEW_CHILD_LOSES_SIBLING_EDGE = 0.7
_NEW_CHILD_LOSES_ALL_PARENTS = 0.3
_BLOCK_EDGE_IS_MEDIATOR = 0.25
_BLOCK_EDGE_RUNS_GREEDY_SEARCH = 0.3


class Proposal(NamedTuple):
    structure: Mask
    run_greedy: bool = True
    keep_latents: bool = False  # during the greedy search


class Candidate(NamedTuple):
    """The score of a visited structure, and the encoded structure from which it was proposed."""

    score: float
    origin: bytes


#: Each encoded structure that got its full score.
Visited = dict[bytes, Candidate]


def get_best(visited: Visited) -> bytes:
    return max(visited, key=lambda structure: visited[structure].score)


class StochasticSearch:
    """A tempered random walk over structures.

    `extra_neighbors` marks further pairs of neighbours, between which an edge is forbidden.
    """

    def __init__(
        self, seed: float, scores: BlockScores, start: Mask, extra_neighbors: Mask
    ) -> None:
        self.rng, self.scores, self.extra_neighbors = random.Random(seed), scores, extra_neighbors
        self.graph, self.first_slot = scores.create_graph(start), scores.first_slot
        self._move_to(start, scores.score_structure(start))
        self.visited = {self.encoded: Candidate(self.score, self.encoded)}

    def run(self, step_count: int, max_deficit: float, nodes: list[int]) -> None:
        """Make `step_count` proposals at `nodes`, and record those that lose under `max_deficit`.

        Nodes in triangles are favoured, since a graph that omits a latent has them.
        """
        moves = (
            self._propose_reversal, self._propose_detachment, self._propose_birth,
            self._propose_death, self._propose_new_child, self._propose_block_edge,
        )  # fmt: skip
        neighbors = self.neighbors.astype(np.float32)
        weights = 1 + ((neighbors @ neighbors) * neighbors).sum(axis=1).clip(max=2)
        for node in self.rng.choices(nodes, weights[nodes].tolist(), k=step_count):
            [move] = self.rng.choices(moves, _MOVE_WEIGHTS)
            if proposal := move(self.structure.copy(), node):
                threshold = -_TEMPERATURE * self.rng.expovariate(1)
                structure, gain = self.evaluate(proposal, threshold, max_deficit)
                if gain > threshold:
                    self._move_to(structure, self.score + gain)
        self.move_to_best()

    def move_to_best(self) -> None:
        best = get_best(self.visited)
        self._move_to(decode_structure(best, self.structure.shape), self.visited[best].score)

    def refine_structure(self, max_deficit: float) -> None:
        """Score every small change to a latent, with and without a toggled edge among its children.

        These structures have nearly equal Gaussian scores, so the greedy search misses them. The
        scan is repeated until it finds no better structure.
        """
        previous = -math.inf
        while self.score > previous + 1e-3:
            previous = self.score
            for variant, children in chain(
                self._enumerate_latent_variants(), self._enumerate_births()
            ):
                pairs = [None, *permutations(np.flatnonzero(children).tolist(), 2)]
                for pair, run_greedy in product(pairs, (False, True)):
                    new = _toggle_edge(variant.copy(), *pair) if pair else variant.copy()
                    self.evaluate(Proposal(new, run_greedy, True), -_TEMPERATURE, max_deficit)
            self.move_to_best()

    def evaluate(
        self, proposal: Proposal, threshold: float, max_deficit: float
    ) -> tuple[Mask, float]:
        """Complete `proposal` in place and record it. Return it with its gain; -inf if too low."""
        check_cancelled()
        new, search_count = proposal.structure, int(proposal.run_greedy)
        if search_count and proposal.keep_latents:
            search_count += self._draw_bernoulli(_SECOND_GREEDY_SEARCH)
        min_gain = min(threshold, -max_deficit)
        gain = complete_proposal(
            self.scores.tables, self.graph, new, search_count, proposal.keep_latents,
            threshold - _GAUSSIAN_MARGIN, min_gain,
        )  # fmt: skip
        if gain > min_gain:
            candidate = Candidate(self.score + gain, self.encoded)
            self.visited.setdefault(encode_structure(new), candidate)
        return new, gain

    def _move_to(self, structure: Mask, score: float) -> None:
        toggle_edges(self.graph, list_edges(self.graph.adjacency ^ structure))
        self.structure, self.score, self.encoded = structure, score, encode_structure(structure)
        edges = structure[:, : len(structure)]
        loadings = structure[:, self.first_slot :].astype(np.float32)
        self.neighbors = edges | edges.T | (loadings @ loadings.T > 0) | self.extra_neighbors
        np.fill_diagonal(self.neighbors, False)

    def _enumerate_latent_variants(self) -> Iterator[tuple[Mask, Mask]]:
        """Yield each small latent unchanged, with a child toggled, and merged with another."""
        old, sizes = self.structure, self.structure.sum(axis=0)
        slots = range(self.first_slot, len(sizes))
        small = [slot for slot in slots if 0 < sizes[slot] <= _MAX_REFINED_CHILDREN]
        for slot in small:
            yield old, old[:, slot]
            toggled = old[:, slot] & (sizes[slot] > 3)
            if (
                sizes[slot] == 2
            ):  # a third child may be two steps away, if an edge cancels the latent
                nearby = old[:, slot] | self._get_boundary(old[:, slot])
                toggled = (nearby | self._get_boundary(nearby)) & ~old[:, slot]
            for child in np.flatnonzero(toggled):
                new = old.copy()
                new[child, slot] ^= True
                yield new, new[:, slot]
        for first, second in combinations(small, 2):
            new = old.copy()
            new[:, first], new[:, second] = old[:, first] | old[:, second], False
            if new[:, first].sum() <= min(_MAX_REFINED_CHILDREN, sizes[first] + sizes[second] - 1):
                yield new, new[:, first]

    def _enumerate_births(self) -> Iterator[tuple[Mask, Mask]]:
        """Yield latents at the pairs whose residuals are dependent, though they share no latent.

        Edges can absorb or cancel all the covariance from a latent, and so hide it from the moves.
        """
        old, time = self.structure, self.scores.model.autocorrelation_time
        p_values = compute_dependence(self.scores.compute_residuals(old), time)[0]
        loadings = old[:, self.first_slot :]
        p_values[np.tri(len(old), dtype=bool) | (loadings @ loadings.T)] = 1
        ranked = np.argsort(p_values, axis=None)[:_MAX_DEPENDENT_PAIRS]
        for flat_index in ranked[p_values.flat[ranked] < _MAX_P_VALUE]:
            pair = np.isin(np.arange(len(old)), divmod(flat_index, len(old)))
            thirds = np.flatnonzero(self._get_boundary(pair)).tolist()
            slots = np.flatnonzero(loadings[pair].any(axis=0)).tolist()
            options: list[tuple[int, list[int]]] = [(slot, []) for slot in slots]
            for slot in np.flatnonzero(~loadings.any(axis=0))[:1]:
                options += [(slot, []), *((slot, [third]) for third in thirds)]
            for slot, third in options:
                new = old.copy()
                children = new[:, self.first_slot + slot]
                children[pair] = children[third] = True
                if children.sum() <= _MAX_REFINED_CHILDREN:
                    yield new, children

    def _propose_reversal(self, new: Mask, node: int) -> Proposal | None:
        """Reverse an edge into `node`, and the last edge of every parallel path."""
        edges = new[:, : len(new)]
        if (source := self._choose(edges[node])) is None:
            return None
        is_reversed = edges[node] & _find_reachable(edges.T, source)
        edges[node, is_reversed], edges[is_reversed, node] = False, True
        if self._draw_bernoulli(_REVERSAL_POOLS_PARENTS):
            parents = new[:, : self.first_slot]
            parents[node] = parents[source] = parents[node] | parents[source]
        return Proposal(new)

    def _propose_detachment(self, new: Mask, node: int) -> Proposal:
        """Remove all edges of one or two variables, for the greedy search to reconnect."""
        neighbor = self._choose(self.neighbors[node])
        is_pair = neighbor is not None and self._draw_bernoulli(_DETACHMENT_INCLUDES_NEIGHBOR)
        for each in (node, neighbor) if is_pair else (node,):
            new[each, : self.first_slot] = new[:, each] = False
        return Proposal(new)

    def _propose_birth(self, new: Mask, node: int) -> Proposal | None:
        """Replace edges among `node` and some neighbours, and possibly a latent, by a latent."""
        children, draw = np.arange(len(new)) == node, self._draw_bernoulli
        for _ in range(self.rng.choices((1, 2, 3), _BIRTH_SIZE_WEIGHTS)[0]):
            common = self.neighbors[children].all(axis=0) & draw(_BIRTH_PREFERS_COMMON_NEIGHBOR)
            if (child := self._choose(common, self._get_boundary(children))) is None:
                break
            children[child] = True
        if len(members := np.flatnonzero(children).tolist()) < 2:
            return None
        loadings = new[:, self.first_slot :]
        overlapping = loadings[children].any(axis=0) & draw(_BIRTH_REPLACES_OVERLAPPING_LATENT)
        is_occupied = np.asarray(loadings.any(axis=0))
        loadings[:, self._choose(overlapping, ~is_occupied, is_occupied)] = children
        if draw(_BIRTH_IS_PARTIAL):
            for edge in permutations(members, 2):
                new[edge] &= not draw(_PARTIAL_BIRTH_REMOVES_EDGE)
            if draw(_PARTIAL_BIRTH_INSERTS_MEDIATOR):
                self._insert_mediator(new, *self.rng.sample(members, 2))
            return Proposal(new, draw(_PARTIAL_BIRTH_RUNS_GREEDY_SEARCH), keep_latents=True)
        new[:, members] &= ~children[:, None]
        if draw(_FULL_BIRTH_REMOVES_ALL_PARENTS):
            new[children, : self.first_slot] = False
        if draw(_FULL_BIRTH_REMOVES_OUTGOING_EDGES):
            new[:, members] = False
        return Proposal(new, keep_latents=draw(_FULL_BIRTH_KEEPS_LATENTS))

    def _propose_death(self, new: Mask, node: int) -> Proposal | None:
        """Replace a latent of `node` by edges from `node` to its other children."""
        if (children := self._choose_latent(new, node)) is None:
            return None
        new[children & ~_find_reachable(new[:, : len(new)], node), node] = True
        children[:] = False
        return Proposal(new)

    def _propose_new_child(self, new: Mask, node: int) -> Proposal | None:
        """Add a child to a latent of `node`, possibly in place of `node`."""
        if (children := self._choose_latent(new, node)) is None:
            return None
        child = self._choose(self.neighbors[node] & ~children, self._get_boundary(children))
        if child is None:
            return None
        for sibling in np.flatnonzero(children).tolist():
            if self._draw_bernoulli(_NEW_CHILD_LOSES_SIBLING_EDGE):
                new[sibling, child] = new[child, sibling] = False
        if self._draw_bernoulli(_NEW_CHILD_LOSES_ALL_PARENTS):
            new[child, : self.first_slot] = False
        children[node], children[child] = not self._draw_bernoulli(_NEW_CHILD_REPLACES_NODE), True
        return Proposal(new, keep_latents=True)

    def _propose_block_edge(self, new: Mask, node: int) -> Proposal | None:
        """Toggle an edge between children of a latent, which the Gaussian score often ignores."""
        children = self._choose_latent(new, node)
        if children is None or (sibling := self._choose(children & self.neighbors[node])) is None:
            return None
        if self._draw_bernoulli(_BLOCK_EDGE_IS_MEDIATOR):
            self._insert_mediator(new, sibling, node)
            return Proposal(new, keep_latents=True)
        run_greedy = self._draw_bernoulli(_BLOCK_EDGE_RUNS_GREEDY_SEARCH)
        return Proposal(_toggle_edge(new, sibling, node), run_greedy)

    def _insert_mediator(self, new: Mask, source: int, target: int) -> None:
        """Add source -> target, replacing its reverse and the edges from the source's parents."""
        new[source, target] = False
        new[target, : self.first_slot] &= ~new[source, : self.first_slot]
        new[target, source] = True

    def _get_boundary(self, nodes: Mask) -> Mask:
        """Return the neighbours of `nodes` that are not in `nodes`."""
        boundary: Mask = self.neighbors[nodes].any(axis=0) & ~nodes
        return boundary

    def _choose_latent(self, structure: Mask, node: int) -> Mask | None:
        """Return a view of the column of a random latent of `node`, if it has one."""
        index = self._choose(structure[node, self.first_slot :])
        return None if index is None else structure[:, self.first_slot + index]

    def _choose(self, *masks: Mask) -> int | None:
        """Return a random index that is true in the first of `masks` that has one."""
        for mask in masks:
            if indices := mask.nonzero()[0].tolist():
                return int(self.rng.choice(indices))
        return None

    def _draw_bernoulli(self, probability: float) -> bool:
        return self.rng.random() < probability


def _toggle_edge(structure: Mask, source: int, target: int) -> Mask:
    """Toggle source -> target in place, and remove its reverse."""
    structure[target, source], structure[source, target] = not structure[target, source], False
    return structure


def _find_reachable(edges: Mask, node: int) -> Mask:
    """Return `node` and its ancestors in the [child, parent] matrix `edges`."""
    frontier = reached = np.arange(len(edges)) == node
    while (frontier := edges[frontier].any(axis=0) & ~reached).any():
        reached = reached | frontier
    return reached
