"""Adaptation of the proposal schedule: which graph moves are proposed, and with what period."""

from __future__ import annotations

from collections.abc import Iterable, Iterator

import numpy as np
from numpy.typing import NDArray

from slimbayes.dag.bitsets import list_members, merge_overlapping, to_bitset
from slimbayes.dag.design_matrix import DesignMatrix
from slimbayes.dag.graph import Graph, list_edges
from slimbayes.dag.moves import BLOCKED, NEVER, ProposalSchedule, ProposalStatistics, update_nodes
from slimbayes.dag.network_data import LARGE_ROW_COUNT, NetworkData
from slimbayes.dag.order_moves import fill_parent_gains
from slimbayes.dag.prior import EdgePrior
from slimbayes.dag.score_cache import LocalScore, get_family_fit
from slimbayes.dag.screening import fill_score_test_gains
from slimbayes.dag.search import rescore_graph
from slimbayes.mcmc.parallel import check_cancelled
from slimbayes.numerics.arrays import Floats, Ints, Mask, Singles

_CANDIDATES_PER_COLUMN = 6
# A reversal or jump is proposed in every sweep if its smallest absolute log posterior ratio is
# below the first threshold, and in every fourth sweep if it is below the second.
_FREQUENT_THRESHOLD, _OCCASIONAL_THRESHOLD = 5.0, 9.0
_MIN_TOGGLE_THRESHOLD = 5.0
# Up to this number of variables every edge passes the screening, if all families are linear or not.
_MAX_UNSCREENED_LINEAR, _MAX_UNSCREENED_NONLINEAR = 30, 12
# The allowance, in nats, for the error of the score test.
_SCREENING_MARGIN = 0.7
# A family with a larger shortfall is updated more often in each sweep, within these limits.
_TARGET_SHORTFALL, _MAX_REPEAT_GROWTH, _MAX_REPEATS, _MAX_MEAN_REPEATS = 0.6, 12, 48, 2.5
# A family gets replacement moves if the variances of its edge indicators sum to more than this.
_MIN_UNCERTAINTY = 0.4
_SHORT_CHAIN_ROUNDS, _SWEEPS_PER_ROUND = 3, 6


def create_schedule(design: DesignMatrix) -> ProposalSchedule:
    """Return the initial schedule: all reversals and the random moves, but no toggles or jumps."""
    variable_count, width = len(design.pattern), len(design.kind)
    covariance = design.covariance[design.row_count.argmax()]
    sd = np.sqrt(np.diagonal(covariance).clip(min=1e-12))
    correlation = np.abs(covariance) / sd / sd[:, None]
    np.fill_diagonal(correlation, -1)
    nearest = np.argsort(-correlation, axis=1)[:, : min(_CANDIDATES_PER_COLUMN, width - 1)]
    is_candidate = np.zeros((width, width), bool)
    np.put_along_axis(is_candidate, nearest, True, 1)
    is_candidate |= is_candidate.T
    return ProposalSchedule(
        toggle_period=np.full((variable_count, width), NEVER, np.uint8),
        is_likely=np.zeros((variable_count, width), bool),
        reversal_period=np.zeros((variable_count, variable_count), np.uint8),
        repeat_counts=np.ones(variable_count, np.int64),
        random_move_counts=np.ones(variable_count, np.int64),
        replacement_counts=np.zeros(variable_count, np.int64),
        candidate_starts=np.append(0, is_candidate.sum(axis=1).cumsum()),
        correlated_candidates=np.nonzero(is_candidate)[1].copy(),
        jump_starts=np.zeros(1, np.int64),
        jump_edges=np.zeros((0, 2), np.int64),
        jump_period=np.zeros(0, np.uint8),
    )


def create_statistics(schedule: ProposalSchedule) -> ProposalStatistics:
    """Return the statistics of a chain that has not yet evaluated any move."""
    periods = schedule.toggle_period, schedule.reversal_period, schedule.jump_period
    return ProposalStatistics(*(np.full(period.shape, np.inf, np.float32) for period in periods))


def build_screening_schedule(
    schedule: ProposalSchedule, local_score: LocalScore, edge_prior: EdgePrior, graph: Graph,
    is_candidate: Mask,
) -> ProposalSchedule:  # fmt: skip
    """Return a schedule that toggles each edge that passes a score test, or `is_candidate`."""
    design, is_linear = local_score.design, not local_score.features.features.size
    gains, screening = np.zeros(graph.adjacency.shape), np.full(graph.adjacency.shape, -np.inf)
    for child, in_degree in enumerate(graph.in_degree):
        check_cancelled()
        parents, coef = graph.parents[child, :in_degree], np.empty(in_degree + 1)
        if not local_score.features.change_key:  # the score test ignores the groups
            _, sd, mixture_index = get_family_fit(local_score, child, parents, coef)
            fill_score_test_gains(
                design, local_score.mixtures, child, parents, coef, sd, mixture_index, gains[child]
            )
        if not is_linear:
            odds = graph.neg_log_prior_odds
            fill_parent_gains(local_score, edge_prior, odds, child, parents, screening[child])
    log_odds = edge_prior.inverse_temperature * gains - edge_prior.fixed_penalty
    log_odds = np.fmax(log_odds - graph.neg_log_prior_odds[edge_prior.edge_class], screening)
    passes = log_odds > -np.log(len(design.kind)) - _SCREENING_MARGIN
    passes |= graph.adjacency | is_candidate
    max_unscreened = _MAX_UNSCREENED_LINEAR if is_linear else _MAX_UNSCREENED_NONLINEAR
    passes |= len(gains) <= max_unscreened and design.columns.shape[1] <= LARGE_ROW_COUNT
    is_scheduled = np.isfinite(edge_prior.fixed_penalty) & passes
    periods = np.where(is_scheduled, 0, NEVER).astype(np.uint8)
    return schedule._replace(toggle_period=periods, is_likely=graph.adjacency.copy())


def run_short_chain(
    rng: np.random.Generator, data: NetworkData, local_score: LocalScore, edge_prior: EdgePrior,
    graph: Graph,
) -> None:  # fmt: skip
    """Move `graph` by a few rounds of screened sweeps, which leave most poor local optima."""
    schedule, counts = create_schedule(data.design), np.zeros(graph.adjacency.shape, np.int64)
    statistics, no_candidates = create_statistics(schedule), np.zeros_like(graph.adjacency)
    rescore_graph(local_score, graph)
    for _ in range(_SHORT_CHAIN_ROUNDS):
        screening = build_screening_schedule(
            schedule, local_score, edge_prior, graph, no_candidates
        )
        for start, stop in data.split_batches(_SWEEPS_PER_ROUND * data.variable_count, 5):
            check_cancelled()
            update_nodes(
                rng, local_score, edge_prior, graph, screening, statistics, counts, start, stop
            )


def adapt_schedule(
    schedule: ProposalSchedule, statistics: list[ProposalStatistics]
) -> ProposalSchedule:
    """Set the period of each move from its smallest absolute log posterior ratio in any chain."""
    toggle, reversal, jump = (np.minimum.reduce(parts) for parts in zip(*statistics, strict=True))
    # Reversals and jumps that have never been evaluated get the shortest period.
    reversal[np.isinf(reversal)] = 0
    reversal[reversal > BLOCKED / 2] = _FREQUENT_THRESHOLD
    jump[np.isinf(jump)] = 0
    # Random births and deaths suffice for an edge whose odds are below 1 / (number of columns).
    toggle_threshold = max(np.log(schedule.toggle_period.shape[1]), _MIN_TOGGLE_THRESHOLD)
    return schedule._replace(
        toggle_period=_choose_periods(toggle, 2.0, toggle_threshold, NEVER),
        reversal_period=_choose_periods(reversal, _FREQUENT_THRESHOLD, _OCCASIONAL_THRESHOLD, 31),
        jump_period=_choose_periods(jump, _FREQUENT_THRESHOLD, _OCCASIONAL_THRESHOLD, 63),
    )


def add_replacements(schedule: ProposalSchedule, frequencies: Floats) -> ProposalSchedule:
    """Propose replacements in the families whose [child, parent] `frequencies` are uncertain."""
    is_uncertain = (frequencies * (1 - frequencies)).sum(axis=1) > _MIN_UNCERTAINTY
    counts = np.ceil(frequencies.sum(axis=1) / 3).astype(np.int64)
    return schedule._replace(replacement_counts=counts * is_uncertain)


def compute_growth(shortfalls: Floats) -> Floats:
    """Return the factor by which the updates of each family should grow."""
    return np.clip(shortfalls / _TARGET_SHORTFALL, 1, _MAX_REPEAT_GROWTH)


def repeat_slow_families(
    schedule: ProposalSchedule, frequencies: Floats, shortfalls: Floats
) -> ProposalSchedule | None:
    """Update each family in proportion to its shortfall; None if too many families are slow."""
    count, frequencies = len(shortfalls), frequencies[:, : len(shortfalls)]
    # Either end may be the one that proposes the reversal of an edge.
    is_linked = (np.minimum(frequencies, frequencies.T) > 0.01) | np.eye(count, dtype=bool)
    growth = compute_growth(np.where(is_linked, shortfalls, 0).max(axis=1))
    repeats = (schedule.repeat_counts * growth).round().astype(np.int64).clip(max=_MAX_REPEATS)
    is_focused = schedule.repeat_counts.mean() < repeats.mean() <= _MAX_MEAN_REPEATS
    return schedule._replace(repeat_counts=repeats) if is_focused else None


def add_jumps(schedule: ProposalSchedule, pairs: Iterable[tuple[Mask, Mask]]) -> ProposalSchedule:
    """Add moves between each pair of graphs: the whole difference, and each of its components.

    Toggling a fixed set of edges is an involution, so these proposals are symmetric.
    """
    existing = np.split(schedule.jump_edges, schedule.jump_starts[1:])
    jumps = {jump.tobytes(): jump for jump in existing}
    for first, second in pairs:
        jumps |= {jump.tobytes(): jump for jump in _split_difference(first ^ second)}
    kept = [jump for jump in jumps.values() if len(jump) > 1]
    return schedule._replace(
        jump_starts=np.cumsum([0, *map(len, kept)]),
        jump_edges=np.concatenate([schedule.jump_edges[:0], *kept]),
        jump_period=np.pad(schedule.jump_period, (0, len(kept) - len(schedule.jump_period))),
    )


def _split_difference(difference: Mask) -> Iterator[Ints]:
    """Yield all differing edges, then each component. The score is additive over components."""
    edges = list_edges(difference)
    yield edges
    if len(edges) > 2:
        children = set(edges[:, 0])
        components = merge_overlapping(to_bitset(children.intersection(edge)) for edge in edges)
        for members in sorted(map(list_members, components)):
            yield edges[np.isin(edges[:, 0], members)]


def _choose_periods(
    log_ratio: Singles, frequent: float, occasional: float, longest_period: int
) -> NDArray[np.uint8]:
    periods = np.full(log_ratio.shape, longest_period, np.uint8)
    periods[log_ratio < occasional] = 3
    periods[log_ratio < frequent] = 0
    return periods
