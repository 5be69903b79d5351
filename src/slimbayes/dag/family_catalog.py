"""The families that the chains have visited, from which block moves are proposed."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Iterable
from typing import NamedTuple

import numpy as np

from slimbayes.dag.design_matrix import DesignMatrix
from slimbayes.dag.graph import Graph
from slimbayes.numerics.arrays import Floats, Ints
from slimbayes.numerics.references import pass_by_reference

# A child keeps this many parent sets, the most visited ones.
_MAX_FAMILIES_PER_CHILD = 400
# A block grows along a sure edge with this weight, and along one of probability 1/2 with 1 more.
_SURE_EDGE_WEIGHT = 0.3
_MIN_WEIGHT = 1e-6


class Snapshot(NamedTuple):
    """A graph, as the flat indices of its [child, parent] edges, and its family scores."""

    edge_indices: Ints
    score: Floats


@pass_by_reference
class FamilyCatalog(NamedTuple):
    """Child c owns the families `starts[c]:starts[c + 1]`.

    Family f has the parents `parents[parent_starts[f]:parent_starts[f + 1]]`.
    """

    starts: Ints
    parent_starts: Ints
    parents: Ints
    score: Floats  # with missing cells, under the imputation of the family's last visit
    seed_weights: Floats  # (variables,): the weight of starting a block at each
    link_weights: Floats  # (variables, variables): the weight of adding one to a block of the other


def create_snapshot(graph: Graph) -> Snapshot:
    return Snapshot(graph.adjacency.ravel().nonzero()[0], graph.score.copy())


class BlockSchedule:
    """The visits to each family so far, and the `catalog` of them; None before block moves start.

    `moves_per_sweep` block moves take about as long as the sweep does.
    """

    def __init__(self, design: DesignMatrix, is_linear: bool) -> None:
        variable_count, self._width = len(design.pattern), len(design.kind)
        moves_per_variable = 0.25 if is_linear else min(variable_count / 20, 2)
        self.moves_per_sweep = math.ceil(moves_per_variable * variable_count)
        self.catalog: FamilyCatalog | None = None
        self._counts: list[Counter[tuple[int, ...]]] = [Counter() for _ in range(variable_count)]
        self._scores: list[dict[tuple[int, ...], float]] = [{} for _ in range(variable_count)]

    def add_snapshots(self, snapshots: Iterable[Snapshot]) -> None:
        row_starts = self._width * np.arange(len(self._counts) + 1)
        for edge_indices, scores in snapshots:
            bounds = edge_indices.searchsorted(row_starts).tolist()
            parents = (edge_indices % self._width).tolist()
            for child, score in enumerate(scores.tolist()):
                family = tuple(parents[bounds[child] : bounds[child + 1]])
                self._counts[child][family] += 1
                self._scores[child][family] = score

    def update_catalog(self, chain_frequencies: Floats) -> None:
        """Start blocks where the (chain, child, parent) frequencies of the edges differ most."""
        kept = [
            [family for family, _ in counts.most_common(_MAX_FAMILIES_PER_CHILD)]
            for counts in self._counts
        ]
        families = [(child, family) for child, own in enumerate(kept) for family in own]
        frequencies = chain_frequencies.mean(axis=0)[:, : len(kept)]
        variance = chain_frequencies.var(axis=0) + _MIN_WEIGHT
        weights = frequencies * (_SURE_EDGE_WEIGHT + 4 * (1 - frequencies))
        self.catalog = FamilyCatalog(
            starts=np.cumsum([0, *map(len, kept)]),
            parent_starts=np.cumsum([0, *(len(family) for _, family in families)]),
            parents=np.array([parent for _, family in families for parent in family], np.int64),
            score=np.array([self._scores[child][family] for child, family in families]),
            seed_weights=variance.sum(axis=1),
            link_weights=np.ascontiguousarray(weights + weights.T + _MIN_WEIGHT),
        )
