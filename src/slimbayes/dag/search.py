"""The search for the local optima from which the chains start."""

from __future__ import annotations

from dataclasses import replace

import numpy as np

from slimbayes.dag.design_matrix import DesignMatrix, recompute_moments
from slimbayes.dag.graph import Graph, create_graph
from slimbayes.dag.lag_search import (
    build_innovation_design,
    find_significant_parents,
    has_dense_fit,
)
from slimbayes.dag.local_score import score_family
from slimbayes.dag.network_data import LARGE_ROW_COUNT, NetworkData
from slimbayes.dag.order_moves import OrderSearchState, update_order
from slimbayes.dag.prior import REQUIRED, EdgePrior
from slimbayes.dag.score_cache import LocalScore, create_local_score
from slimbayes.mcmc.parallel import check_cancelled
from slimbayes.numerics.arrays import Ints

_MAX_SWEEPS = 30
# From perturbed orders; a score costs several times more with a model of change.
_RESTARTS, _RESTARTS_WITH_CHANGES = 6, 2
# With more than LARGE_ROW_COUNT rows, the order is searched on a subsample of this size.
_SUBSAMPLE_ROW_COUNT = 15_000
# The approximate number of families that are scored to move one variable.
_FAMILIES_PER_MOVE = 20
_MAX_IMPUTED_FRACTION, _MIN_COMPLETE_ROWS, _SEARCHED_FRACTION = 0.3, 100, 0.9


class HillClimber:
    """Greedy optimisation of an order together with a graph that is consistent with it.

    Methods compare graphs by the screening score, or with `use_full_score` by the local score.
    """

    def __init__(
        self, data: NetworkData, local_score: LocalScore, edge_prior: EdgePrior, order: Ints
    ) -> None:
        self.data, self.local_score, self.edge_prior = data, local_score, edge_prior
        design, start = local_score.design, None
        if has_dense_fit(design):
            start = find_significant_parents(design, edge_prior, order)
        self.graph = create_graph(edge_prior, start)
        variable_count, width = edge_prior.fixed_penalty.shape
        rank = np.full(width, -1.0)
        rank[order] = np.arange(variable_count)
        scores, gains = np.zeros(variable_count), np.zeros((variable_count, width))
        self.search = OrderSearchState(order.copy(), rank, scores, gains)

    @property
    def penalized_score(self) -> float:
        return float(self.search.penalized_score.sum())

    def select_parents(self, use_full_score: bool) -> HillClimber:
        """Select every variable's parents among its predecessors."""
        self._update_order(self.search.order, use_full_score, may_move=False)
        return self

    def optimize(self, rng: np.random.Generator, use_full_score: bool) -> HillClimber:
        """Move variables until a sweep over all of them gains less than 1 nat."""
        self.select_parents(use_full_score)
        for _ in range(_MAX_SWEEPS):
            previous_score = self.penalized_score
            self._update_order(rng.permutation(self.search.order), use_full_score, may_move=True)
            if self.penalized_score < previous_score + 1:
                break
        return self

    def _update_order(self, nodes: Ints, use_full_score: bool, may_move: bool) -> None:
        arguments = self.local_score, self.edge_prior, self.graph, self.search
        for start, stop in self.data.split_batches(len(nodes), _FAMILIES_PER_MOVE):
            check_cancelled()
            update_order(*arguments, use_full_score, nodes[start:stop], may_move)


def find_modes(
    rng: np.random.Generator, data: NetworkData, local_score: LocalScore, edge_prior: EdgePrior
) -> list[HillClimber]:
    """Return local optima, best first, by iterated local search from a random order."""

    def create_climber(order: Ints) -> HillClimber:
        return HillClimber(data, local_score, edge_prior, _enforce_constraints(edge_prior, order))

    variable_count = data.variable_count
    if _has_total_order(edge_prior):
        return [create_climber(np.arange(variable_count)).select_parents(use_full_score=True)]
    is_linear = not local_score.features.features.size
    if is_linear and (rows := _select_search_rows(rng, data)) is not None:
        order = _order_subsample(rng, data, local_score, edge_prior, rows)
        return [HillClimber(data, local_score, edge_prior, order).select_parents(True)]
    if has_dense_fit(local_score.design):
        first = create_climber(_order_innovations(rng, data, local_score, edge_prior))
    else:
        first = create_climber(rng.permutation(variable_count)).optimize(rng, use_full_score=False)
    modes = [first.optimize(rng, use_full_score=True)]
    perturbed_count = min(variable_count, 2 + 2 * int(np.log(variable_count)))
    for _ in range(_count_restarts(local_score)):
        order = modes[0].search.order.copy()
        perturbed = rng.choice(variable_count, perturbed_count, replace=False)
        order[perturbed] = order[np.roll(perturbed, 1)]
        modes.append(create_climber(order).optimize(rng, use_full_score=True))
        modes.sort(key=lambda climber: -climber.penalized_score)
    return modes


def rescore_graph(local_score: LocalScore, graph: Graph) -> None:
    """Recompute `graph.score` for every family."""
    for child, in_degree in enumerate(graph.in_degree):
        check_cancelled()
        graph.score[child] = score_family(local_score, child, graph.parents[child, :in_degree])


def _count_restarts(local_score: LocalScore) -> int:
    """Return the number of searches from perturbed orders."""
    design, features = local_score.design, local_score.features
    if features.features.size and has_dense_fit(design):
        return 0  # the order of the innovations had them, at a fraction of the cost
    limit = _RESTARTS_WITH_CHANGES if features.change_key else _RESTARTS
    return min(limit, len(design.pattern) - 1, 90 // len(design.pattern))


def _order_subsample(
    rng: np.random.Generator, data: NetworkData, local_score: LocalScore, edge_prior: EdgePrior,
    rows: Ints,
) -> Ints:  # fmt: skip
    """Return the best order on `rows`, whose cells count as observed."""
    design = _take_rows(local_score.design, rows)
    data = replace(
        data, design=design, missing_starts=0 * data.missing_starts, missing_rows=rows[:0]
    )
    local_score = create_local_score(design, local_score.mixtures)
    return find_modes(rng, data, local_score, edge_prior)[0].search.order


def _order_innovations(
    rng: np.random.Generator, data: NetworkData, local_score: LocalScore, edge_prior: EdgePrior
) -> Ints:
    """Return the best order of what the past does not predict (Hyvarinen et al. 2010)."""
    design, count = build_innovation_design(local_score.design), data.variable_count
    edge_prior = edge_prior._replace(
        fixed_penalty=edge_prior.fixed_penalty[:, :count].copy(),
        edge_class=edge_prior.edge_class[:, :count].copy(),
    )
    local_score = create_local_score(design, local_score.mixtures)
    return find_modes(rng, replace(data, design=design), local_score, edge_prior)[0].search.order


def _select_search_rows(rng: np.random.Generator, data: NetworkData) -> Ints | None:
    """Return the rows on which to search the order, or None for all of them.

    A column that is mostly imputed confirms whichever direction it was imputed under, so such a
    table is searched on its complete rows. Each search omits some, so that ties stay ties.
    """
    rows = np.arange(data.design.columns.shape[1])
    count = _SUBSAMPLE_ROW_COUNT if len(rows) > LARGE_ROW_COUNT else len(rows)
    if data.max_missing_count > _MAX_IMPUTED_FRACTION * len(rows):
        complete = np.setdiff1d(rows, data.missing_rows)
        if len(complete) >= _MIN_COMPLETE_ROWS and not data.design.max_lag:
            rows, count = complete, min(count, int(_SEARCHED_FRACTION * len(complete)))
    is_whole = count == data.design.columns.shape[1]
    return None if is_whole else np.sort(rng.choice(rows, count, replace=False))


def _take_rows(design: DesignMatrix, rows: Ints) -> DesignMatrix:
    columns, row_mask = design.columns.take(rows, axis=1), design.row_mask.take(rows, axis=1)
    return recompute_moments(design._replace(columns=columns, row_mask=row_mask))


def _has_total_order(edge_prior: EdgePrior) -> bool:
    """Return whether the allowed edges are exactly those that follow one order."""
    variable_count = len(edge_prior.fixed_penalty)
    predecessor_counts = np.isfinite(edge_prior.fixed_penalty[:, :variable_count]).sum(axis=1)
    order = np.argsort(predecessor_counts)
    is_allowed = np.isfinite(edge_prior.fixed_penalty[np.ix_(order, order)])
    return np.array_equal(is_allowed, np.tri(variable_count, k=-1, dtype=bool))


def _enforce_constraints(edge_prior: EdgePrior, order: Ints) -> Ints:
    """Return `order`, changed so that required edges point forward and tiers are in sequence."""
    is_allowed = np.isfinite(edge_prior.fixed_penalty[:, : len(order)])
    depth = (is_allowed & ~is_allowed.T).sum(axis=1)[order].astype(float)
    rank = np.argsort(order[np.argsort(depth, kind="stable")]).astype(float)
    children, parents = np.nonzero(edge_prior.fixed_penalty[:, : len(order)] < REQUIRED / 2)
    while (rank[children] <= rank[parents]).any():
        np.maximum.at(rank, children, rank[parents] + 0.5)
    return np.argsort(rank, kind="stable")
