"""What the samplers of sparse and of dense confounders share.

Each has its own Markov chain over the structure and the equations with a latent parent, with the
latents integrated out. The latents, the missing cells and the other equations are drawn given that
chain, and never feed back into it.
"""

from __future__ import annotations

from abc import abstractmethod
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from typing import TypeVar

import numpy as np

from slimbayes.dag.base_sampler import MAX_FREQUENCY_RANGE, NetworkSampler, NetworkState
from slimbayes.dag.design_matrix import DesignMatrix
from slimbayes.dag.graph import Graph, create_graph, list_edges, toggle_edges
from slimbayes.dag.moves import ProposalSchedule, ProposalStatistics
from slimbayes.dag.schedule import adapt_schedule, create_schedule, create_statistics
from slimbayes.dag.target import Target
from slimbayes.dag.working_data import WorkingData
from slimbayes.data.schema import Dataset, Schema
from slimbayes.hybrid.diagnostics import diagnose_latents
from slimbayes.hybrid.equations import HybridEquationSampler
from slimbayes.hybrid.posterior import ScoreSums, add_latents
from slimbayes.hybrid.state import GibbsState, LatentModel
from slimbayes.likelihoods.mixture_table import load_mixture_table
from slimbayes.mcmc.diagnostics import Diagnostics
from slimbayes.mcmc.driver import Draw, Run
from slimbayes.mcmc.parallel import check_cancelled
from slimbayes.numerics.arrays import Floats, Mask
from slimbayes.posterior import Posterior

# If a column has a larger missing fraction, the target is a mixture over several imputations.
_MAX_SINGLY_IMPUTED_FRACTION = 0.01
_IMPUTATION_COUNT, _SWEEPS_PER_IMPUTATION = 4, 5
_MAX_SWEEP_GROWTH, _NODE_UPDATES_PER_CALL = 8, 200


@dataclass(frozen=True)
class LatentTarget:
    """`model.data.edge_prior` includes the temperature.

    Attributes
    ----------
    designs
        Completions of the table. The target is the equal mixture of their posteriors.
    working
        All rows, under linear forms.
    observed
        The forms of the families without a latent parent, the temperature, and the test of the
        linear model given the latents.
    """

    model: LatentModel
    designs: list[DesignMatrix]
    working: WorkingData
    observed: Target


def draw_completions(
    rng: np.random.Generator, design: DesignMatrix, gibbs_state: GibbsState, graph: Graph
) -> list[DesignMatrix]:
    """Return `design`, or several imputations under `graph` if many cells are missing."""
    missing_count = gibbs_state.model.data.max_missing_count
    if missing_count <= _MAX_SINGLY_IMPUTED_FRACTION * design.columns.shape[1]:
        return [design]
    designs = []
    for _ in range(_IMPUTATION_COUNT):
        gibbs_state.run_sweeps(rng, graph, _SWEEPS_PER_IMPUTATION)
        designs.append(gibbs_state.copy_observed_design())
    return designs


def split_sweeps(sweeps: range, variable_count: int) -> Iterator[tuple[int, int]]:
    """Yield the start and stop of the node updates in each kernel call."""
    stop = sweeps.stop * variable_count
    for start in range(sweeps.start * variable_count, stop, _NODE_UPDATES_PER_CALL):
        check_cancelled()
        yield start, min(start + _NODE_UPDATES_PER_CALL, stop)


@dataclass(kw_only=True)
class HybridState(NetworkState):
    """`latent_identifiers` has, for each occupied slot, the latent's key in `score_sums`."""

    rng: np.random.Generator
    gibbs_state: GibbsState
    statistics: ProposalStatistics
    latent_identifiers: list[int] = field(default_factory=list)
    score_sums: ScoreSums = field(default_factory=dict)

    def reset_counts(self) -> None:
        super().reset_counts()
        self.score_sums.clear()


State = TypeVar("State", bound=HybridState)


class HybridSampler(NetworkSampler[State]):
    """A subclass provides the chain over structures. It keeps one for each completion."""

    min_steps = 50
    max_steps = 800
    max_kept = 500

    def __init__(self, target: LatentTarget) -> None:
        self.target, self.model, observed = target, target.model, target.observed
        super().__init__(
            self.model.completed_data, load_mixture_table(self.model.noise), observed.temperature,
            observed.autocorrelation_time,
        )  # fmt: skip
        self.equations = HybridEquationSampler(self.data, target.working, observed)
        self.schedule = create_schedule(self.model.data.design)
        self.warm_up = tuple(steps * len(target.designs) for steps in self.warm_up)

    @abstractmethod
    def run_sweeps(
        self, rng: np.random.Generator, state: State, completion: int, schedule: ProposalSchedule,
        sweeps: range,
    ) -> None:  # fmt: skip
        """Advance the chain of one completion by the `sweeps` of `schedule`."""

    @abstractmethod
    def export_structure(self, rng: np.random.Generator, state: State, completion: int) -> Mask:
        """Return the adjacency matrix, with the slots, of the chain of one completion.

        It sets `latent_identifiers`, and the equations with a latent parent in `gibbs_state`.
        """

    def create_hybrid_state(self, rng: np.random.Generator) -> HybridState:
        gibbs_state = GibbsState(self.model, self.target.designs[0])
        base = self.create_state(create_graph(self.edge_prior))
        base.weights = gibbs_state.weights
        statistics = create_statistics(self.schedule)
        return HybridState(**vars(base), rng=rng, gibbs_state=gibbs_state, statistics=statistics)

    def step(self, rng: np.random.Generator, state: State) -> None:
        graph, completion = state.graph, int(rng.integers(len(self.target.designs)))
        sweeps = range(state.total_sweep_count, state.total_sweep_count + self.sweeps_per_step)
        self.run_sweeps(rng, state, completion, self.schedule, sweeps)
        adjacency, state.total_sweep_count = (
            self.export_structure(rng, state, completion),
            sweeps.stop,
        )
        toggle_edges(graph, list_edges(graph.adjacency ^ adjacency))
        state.gibbs_state.complete_rows(rng, graph)
        state.edge_counts += adjacency
        state.sweep_count += 1
        for latent, column in zip(state.latent_identifiers, self.model.slots, strict=False):
            z = state.gibbs_state.design.columns[column]
            z = (z - z.mean()) / z.std()
            sums = state.score_sums.setdefault(latent, np.zeros((3, len(z)), np.float32))
            sums += np.ones_like(z), z, z * z

    def adapt_after_stage(self, states: list[State], stage: int) -> None:
        self._update_schedule(states)
        for state in states:
            state.reset_counts()

    def adapt_proposals(
        self, states: list[State], diagnostics: Diagnostics, frequency_range: Floats
    ) -> None:
        """Sweeps cost little beside a draw of the latents, so a shortfall lengthens the steps."""
        self._update_schedule(states)
        growth = max(round(min(self.estimate_sweep_shortfall(diagnostics), _MAX_SWEEP_GROWTH)), 1)
        self.sweeps_per_step = min(growth * self.sweeps_per_step, self.max_sweeps_per_step)

    def estimate_sweep_shortfall(self, diagnostics: Diagnostics) -> float:
        """Return the factor by which the sweeps of a step should grow."""
        return diagnostics.shortfall

    def should_restart(self, diagnostics: Diagnostics, frequency_range: Floats) -> bool:
        return bool(frequency_range[:, : self.data.variable_count].max() > MAX_FREQUENCY_RANGE)

    def record(self, state: State) -> Draw:
        gibbs_state, slots = state.gibbs_state, self.model.slots
        equations = self.equations.draw_equations(state.rng, gibbs_state.design, state.graph)
        draw = self.record_equations(state, equations)
        child, source = np.divmod(draw["edge_indices"], len(self.data.design.kind))
        is_latent, loading = source >= slots[0], np.zeros((self.data.variable_count, len(slots)))
        loading[child[is_latent], source[is_latent] - slots[0]] = draw["weights"][is_latent]
        for name in ("edge_indices", "weights", "nonlinear", "heteroscedastic"):
            draw[name] = draw[name][~is_latent]
        values, latents = gibbs_state.design.columns[slots], np.zeros(len(slots), object)
        latents[: len(state.latent_identifiers)] = state.latent_identifiers
        return draw | (gibbs_state.gp_state.record() if gibbs_state.gp_state else {}) | {
            "loading": loading,
            "factor_shape": gibbs_state.draw_predictive_mixtures(state.rng),
            "score_center": values.mean(axis=1),
            "score_scale": np.where(latents != 0, values.std(axis=1), 1.0),
            "latent_identifier": latents,
        }  # fmt: skip

    def diagnose(self, states: list[State], draws: list[list[Draw]]) -> Diagnostics:
        # A slot holds different latents over time, so its edge counts are not monitored.
        is_observed = np.arange(len(self.data.design.kind)) < self.model.slots[0]
        observed = [replace(each, edge_counts=each.edge_counts * is_observed) for each in states]
        edges = super().diagnose(observed, draws)
        sums = [state.score_sums for state in states]
        latents = diagnose_latents(draws, states[0].gibbs_state, sums)
        return Diagnostics(
            float(np.maximum(edges.rhat, latents.rhat)),
            min(edges.ess, latents.ess),
            max(edges.probability_error, latents.probability_error),
            sweeps=edges.sweeps,
        )

    def to_posterior(
        self, run: Run[State], schema: Schema, dataset: Dataset, seed: int
    ) -> Posterior:
        network = super().to_posterior(run, schema, dataset, seed)
        sums = [state.score_sums for state in run.states]
        gibbs_state = run.states[0].gibbs_state
        return add_latents(network, self.target.observed, dataset, run.draws, gibbs_state, sums)

    def _update_schedule(self, states: list[State]) -> None:
        adapted = adapt_schedule(self.schedule, [state.statistics for state in states])
        self.schedule = adapted._replace(random_move_counts=2 + states[0].graph.in_degree // 3)
