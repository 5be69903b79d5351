"""The posterior over graphs: a search for modes, then Metropolis-Hastings in and between them."""

from __future__ import annotations

from collections import deque
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import combinations

import numpy as np

from slimbayes.dag.adjustment import summarize_moments
from slimbayes.dag.base_sampler import (
    MAX_FREQUENCY_RANGE,
    NetworkSampler,
    NetworkState,
    compute_chain_edge_frequencies,
)
from slimbayes.dag.block_moves import update_blocks
from slimbayes.dag.data_augmentation import (
    count_augmentation_iterations,
    increase_iterations,
    initialize_from_complete_rows,
    run_data_augmentation,
)
from slimbayes.dag.equation_posterior import add_equations
from slimbayes.dag.equation_sampler import EquationSampler
from slimbayes.dag.family_catalog import BlockSchedule, Snapshot, create_snapshot
from slimbayes.dag.graph import create_graph
from slimbayes.dag.imputation import impute_by_metropolis, refresh_local_score
from slimbayes.dag.lag_search import iter_lag_pairs
from slimbayes.dag.moves import ProposalSchedule, ProposalStatistics, update_nodes
from slimbayes.dag.multimodality import (
    describe_distant_modes,
    find_distant_modes,
    has_many_disputed_edges,
)
from slimbayes.dag.network_data import NetworkData
from slimbayes.dag.parameter_updates import REGRESSION_PRIOR
from slimbayes.dag.schedule import (
    adapt_schedule,
    add_jumps,
    add_replacements,
    build_screening_schedule,
    create_schedule,
    create_statistics,
    repeat_slow_families,
)
from slimbayes.dag.score_cache import LocalScore
from slimbayes.dag.search import find_modes, rescore_graph
from slimbayes.dag.target import Target
from slimbayes.dag.weight_sampler import ProposalCache, create_proposal_cache, draw_weights
from slimbayes.dag.working_data import create_completed_score
from slimbayes.data.schema import Dataset, Schema
from slimbayes.experiments.change_posterior import add_changes
from slimbayes.experiments.change_sampler import ChangeSampler
from slimbayes.mcmc.diagnostics import MAX_PROBABILITY_ERROR, Diagnostics
from slimbayes.mcmc.driver import Draw, Run
from slimbayes.mcmc.parallel import check_cancelled
from slimbayes.numerics.arrays import Floats, Mask
from slimbayes.posterior import Posterior

_BURN_IN = 2  # the stage of the warm-up after the search and the screening
# The steps of the stages that follow while the chains disagree on many edges.
_EXTRA_WARM_UP = 6, 12, 24
# Unless all families are linear and continuous, a sweep costs about ten times as much.
_MAX_NONLINEAR_NODE_UPDATES, _MIN_NONLINEAR_SWEEP_LIMIT = 240, 4
_MAX_SNAPSHOTS = 500
# An edge whose frequency ranges more than this over the chains is proposed in every sweep.
_SLOW_EDGE_RANGE = 0.15
# Imputation invalidates the score caches, so it waits longer if few cells are missing.
_MISSING_FRACTION_PER_STEP, _MAX_STEPS_PER_IMPUTATION = 0.02, 25
_MIN_STEPS_PER_METROPOLIS_IMPUTATION, _INITIAL_IMPUTATIONS = 4, 4
# Under other than linear forms it also refits every equation, so it waits until the column with the
# most missing cells has gathered this fraction.
_COLUMN_FRACTION_PER_STEP, _MAX_STEPS_PER_METROPOLIS_IMPUTATION = 0.5, 50
_WARM_UP_SWEEPS, _MAX_SMALL_GRAPH = 4, 15
# A larger R-hat indicates that the warm-up was not over.
_RESTART_RHAT = 1.4
# Draws with a larger shortfall only dilute those of block moves, or of more data augmentation.
_RESTART_SHORTFALL = 3.0
# Block moves start if a probability's error exceeds its limit by this factor.
_MIN_BLOCK_ERROR = 1.4


@dataclass
class GraphState(NetworkState):
    """`modes` are the local optima of this chain's search, best first.

    `local_score` reads this chain's completed data if cells are missing, and is otherwise None.
    """

    rng: np.random.Generator = field(kw_only=True)
    local_score: LocalScore | None = None
    modes: list[Mask] = field(default_factory=list)
    statistics: ProposalStatistics = field(kw_only=True)
    proposals: ProposalCache = field(kw_only=True)
    snapshots: deque[Snapshot] = field(default_factory=partial(deque, maxlen=_MAX_SNAPSHOTS))
    step_count: int = 0


def _count_steps_per_imputation(data: NetworkData, is_linear: bool) -> int:
    fraction = max(len(data.missing_rows), 1) / data.design.columns.size
    steps = int(np.clip(_MISSING_FRACTION_PER_STEP / fraction, 1, _MAX_STEPS_PER_IMPUTATION))
    if is_linear:
        return steps
    fraction = max(data.max_missing_count, 1) / data.design.columns.shape[1]
    bounds = _MIN_STEPS_PER_METROPOLIS_IMPUTATION, _MAX_STEPS_PER_METROPOLIS_IMPUTATION
    return max(steps, int(np.clip(_COLUMN_FRACTION_PER_STEP / fraction, *bounds)))


class GraphSampler(NetworkSampler[GraphState]):
    """Graphs are sampled on the local score, and equations given the graph."""

    warm_up: tuple[int, ...] = (0, 4, 6)
    min_steps = 100
    max_steps = 2000
    max_kept = 500

    def __init__(self, target: Target) -> None:
        data, self.target = target.working.data, target
        mixtures = target.working.local_score.mixtures
        super().__init__(data, mixtures, target.temperature, target.autocorrelation_time)
        self.equations = (ChangeSampler if target.working.forms.changes else EquationSampler)(
            target
        )
        self.schedule = create_schedule(data.design)
        self.sweeps_per_step = 4 if data.variable_count <= _MAX_SMALL_GRAPH else 2
        is_linear = not target.working.local_score.features.features.size
        self.steps_per_imputation = _count_steps_per_imputation(data, is_linear)
        self.is_augmented = is_linear and self.steps_per_imputation == 1
        self.iteration_counts = count_augmentation_iterations(data)
        self._has_faster_moves = False  # than the draws so far had
        self.blocks = BlockSchedule(data.design, is_linear)
        self.is_linear = is_linear
        if not is_linear:
            self.max_node_updates_per_step = _MAX_NONLINEAR_NODE_UPDATES
            self.min_sweep_limit = _MIN_NONLINEAR_SWEEP_LIMIT

    def get_local_score(self, state: GraphState) -> LocalScore:
        return state.local_score or self.target.working.local_score

    def start(self, rng: np.random.Generator) -> GraphState:
        base, working = self.create_state(create_graph(self.edge_prior)), self.target.working
        state = GraphState(
            **vars(base), rng=rng, statistics=create_statistics(self.schedule),
            proposals=create_proposal_cache(base.graph, self.mixtures),
        )  # fmt: skip
        if len(self.data.missing_rows):
            local_score = create_completed_score(
                rng, self.data, working.space, working.forms, self.mixtures
            )
            # The chains share the cache of equations, whose keys must tell imputations apart.
            keys = rng.integers(1, 2**63, local_score.keys.shape)
            state.local_score = local_score._replace(keys=keys)
        self._search_modes(rng, state)
        has_few_missing = self.steps_per_imputation > _MAX_STEPS_PER_IMPUTATION
        imputation_count = 1 if has_few_missing else _INITIAL_IMPUTATIONS
        for _ in range(imputation_count if state.local_score else 0):
            self._update_linear_families(rng, state)
            self._impute(rng, state, is_initial=True)
        if state.local_score and working.forms.is_flexible.any():
            self._search_modes(rng, state)
        return state

    def warm(self, rng: np.random.Generator, state: GraphState, stage: int) -> None:
        if not state.sweep_count:  # once per stage, since the gains depend on the current graph
            screening = build_screening_schedule(
                self.schedule, self.get_local_score(state), self.edge_prior, state.graph,
                self.target.dependence.is_flagged,
            )  # fmt: skip
            self.run_sweeps(rng, state, screening, 3)
            if state.local_score:
                self._update_linear_families(rng, state)
                self._impute(rng, state, is_initial=True)
        schedule = adapt_schedule(self.schedule, [state.statistics])
        schedule = schedule._replace(is_likely=state.graph.adjacency.copy())
        self.run_sweeps(rng, state, schedule, _WARM_UP_SWEEPS)
        if stage >= _BURN_IN or state.local_score:
            self._update_parameters(rng, state)

    def adapt_after_stage(self, states: list[GraphState], stage: int) -> None:
        self._update_schedule(states)
        if stage >= _BURN_IN:
            is_slow = has_many_disputed_edges(compute_chain_edge_frequencies(states))
            if is_slow or self.blocks.catalog:
                self._update_blocks(states)
            if is_slow:
                self.warm_up += _EXTRA_WARM_UP[stage - _BURN_IN :][:1]
        for state in states:
            state.reset_counts()

    def step(self, rng: np.random.Generator, state: GraphState) -> None:
        self.run_sweeps(rng, state, self.schedule, self.sweeps_per_step)
        self._update_parameters(rng, state)

    def record(self, state: GraphState) -> Draw:
        """The equations outside `state.weights` are drawn here, since only kept draws need them."""
        draws = self.equations.draw_equations(state.rng, self.get_local_score(state), state.graph)
        return self.record_equations(state, draws)

    def to_posterior(
        self, run: Run[GraphState], schema: Schema, dataset: Dataset, seed: int
    ) -> Posterior:
        if run.diagnostics.equivalent_draws >= self.min_steps:  # a shorter run shows little
            message = describe_distant_modes(schema, compute_chain_edge_frequencies(run.states))
            run = replace(run, diagnostics=replace(run.diagnostics, disagreement=message))
        posterior = super().to_posterior(run, schema, dataset, seed)
        completed = [state.local_score.design for state in run.states if state.local_score]
        summary = posterior.summary.assign(summarize_moments(self.target, dataset, completed))
        posterior = add_equations(replace(posterior, summary=summary), self.target, run.draws)
        return add_changes(posterior, self.target.working.forms.changes, run.draws)

    def compute_step_limit(self, states: list[GraphState], diagnostics: Diagnostics) -> int:
        """Chains that the extra warm-up has left in distant modes rarely meet later."""
        is_last_attempt = not self.is_linear or self.restart_count == self.max_restarts
        if is_last_attempt and find_distant_modes(compute_chain_edge_frequencies(states)).any():
            return 0
        return super().compute_step_limit(states, diagnostics)

    def adapt_proposals(
        self, states: list[GraphState], diagnostics: Diagnostics, frequency_range: Floats
    ) -> None:
        """Propose slowly mixing edges more often, add jumps, and lengthen the steps."""
        is_slow_edge, variable_count = frequency_range > _SLOW_EDGE_RANGE, self.data.variable_count
        is_slow_pair = is_slow_edge[:, :variable_count] | is_slow_edge[:, :variable_count].T
        for state in states:
            state.statistics.toggle[is_slow_edge] = 0
            state.statistics.reversal[is_slow_pair] = 0
        self._has_faster_moves = False
        if len(self.data.missing_rows):
            counts, shortfalls = self.iteration_counts, self.family_shortfalls
            self.iteration_counts = increase_iterations(self.data, counts, shortfalls)
            self._has_faster_moves = self.is_augmented and any(self.iteration_counts > counts)
        # A large shortfall with precise probabilities is due to the parameters, not the graph.
        error = diagnostics.probability_error / MAX_PROBABILITY_ERROR
        is_slow = error > 1 or (diagnostics.shortfall > 2 and error > 0.7)
        self._update_schedule(states)
        frequencies = compute_chain_edge_frequencies(states).mean(axis=0)
        if error > _MIN_BLOCK_ERROR or self.blocks.catalog:
            self._has_faster_moves |= not self.blocks.catalog
            self._update_blocks(states)
        if is_slow and (
            focused := repeat_slow_families(self.schedule, frequencies, self.family_shortfalls)
        ):
            self.schedule = focused
        elif is_slow:
            growth = round(min(diagnostics.shortfall, 3))
            self.sweeps_per_step = min(growth * self.sweeps_per_step, self.max_sweeps_per_step)

    def should_restart(self, diagnostics: Diagnostics, frequency_range: Floats) -> bool:
        if self._has_faster_moves and diagnostics.shortfall > _RESTART_SHORTFALL:
            return True
        return bool(frequency_range.max() > MAX_FREQUENCY_RANGE or diagnostics.rhat > _RESTART_RHAT)

    def run_sweeps(
        self, rng: np.random.Generator, state: GraphState, schedule: ProposalSchedule, count: int
    ) -> None:
        """Update the graph by `count` sweeps of `schedule`, each followed by the block moves."""
        variable_count, local_score = self.data.variable_count, self.get_local_score(state)
        arguments = rng, local_score, self.edge_prior, state.graph
        catalog = self.blocks.catalog
        for sweep_count in [1] * count if catalog else [count]:
            offset = state.total_sweep_count * variable_count
            for start, stop in self.data.split_batches(sweep_count * variable_count, 5):
                check_cancelled()
                update_nodes(
                    *arguments, schedule, state.statistics, state.edge_counts, offset + start,
                    offset + stop,
                )  # fmt: skip
                state.sweep_count += stop // variable_count - start // variable_count
            state.total_sweep_count += sweep_count
            state.snapshots.append(create_snapshot(state.graph))
            if catalog:
                update_blocks(*arguments, catalog, self.blocks.moves_per_sweep)

    def _search_modes(self, rng: np.random.Generator, state: GraphState) -> None:
        modes = find_modes(rng, self.data, self.get_local_score(state), self.edge_prior)
        state.graph = modes[0].graph
        state.modes = [*(mode.graph.adjacency.copy() for mode in modes), self.target.pilot_mode]
        rescore_graph(self.get_local_score(state), state.graph)

    def _update_parameters(self, rng: np.random.Generator, state: GraphState) -> None:
        self._update_linear_families(rng, state)
        state.step_count += 1
        if state.local_score and state.step_count % self.steps_per_imputation == 0:
            self._impute(rng, state)

    def _update_linear_families(self, rng: np.random.Generator, state: GraphState) -> None:
        children = self.equations.find_linear_children(state.graph).nonzero()[0]
        arguments = self.get_local_score(state), REGRESSION_PRIOR, state.graph, state.weights
        for start, stop in self.data.split_batches(len(children), 2):
            check_cancelled()
            draw_weights(rng, *arguments, state.proposals, children[start:stop])

    def _impute(
        self, rng: np.random.Generator, state: GraphState, is_initial: bool = False
    ) -> None:
        """Draw the missing cells given the equations; with `is_initial`, given estimates."""
        local_score, working, data = self.get_local_score(state), self.target.working, self.data
        if draws := self.equations.draw_equations(rng, local_score, state.graph):
            equations = self.equations.list_equations(
                local_score, state.graph, state.weights, draws
            )
            impute_by_metropolis(rng, data, working.space, local_score.design, equations)
        else:
            arguments = rng, data, local_score, state.graph, state.weights
            if is_initial:
                initialize_from_complete_rows(*arguments)
            else:
                run_data_augmentation(*arguments, state.proposals, self.iteration_counts)
        state.local_score = refresh_local_score(rng, local_score, working.forms)
        rescore_graph(state.local_score, state.graph)

    def _update_blocks(self, states: list[GraphState]) -> None:
        for state in states:
            self.blocks.add_snapshots(state.snapshots)
            state.snapshots.clear()
        self.blocks.update_catalog(compute_chain_edge_frequencies(states))

    def _update_schedule(self, states: list[GraphState]) -> None:
        """Adapt the periods to the statistics of all chains, and add jumps between their graphs."""
        schedule = adapt_schedule(self.schedule, [state.statistics for state in states])
        schedule = add_replacements(schedule, compute_chain_edge_frequencies(states).mean(axis=0))
        mode_pairs = [(state.modes[0], mode) for state in states for mode in state.modes[1:]]
        median_graphs = [
            2 * state.edge_counts > state.sweep_count
            if state.sweep_count
            else state.graph.adjacency
            for state in states[:8]
        ]
        schedule = schedule._replace(is_likely=np.asarray(np.mean(median_graphs, axis=0) > 0.5))
        self.schedule = add_jumps(schedule, [*mode_pairs, *combinations(median_graphs, 2)])
        for graph in median_graphs if self.data.design.max_lag else ():
            self.schedule = add_jumps(self.schedule, iter_lag_pairs(self.data.design, graph))
        for state in states:
            jump = np.full(len(self.schedule.jump_period), np.inf, np.float32)
            jump[: len(state.statistics.jump)] = state.statistics.jump
            state.statistics, state.modes = state.statistics._replace(jump=jump), state.modes[:1]
