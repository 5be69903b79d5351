"""The posterior over a graph and sparse latents, sampled on the block score."""

from __future__ import annotations

from collections import Counter
from dataclasses import dataclass, field, replace
from itertools import combinations

import numpy as np

from slimbayes.dag.graph import Graph, list_edges, toggle_edges
from slimbayes.dag.moves import ProposalSchedule
from slimbayes.dag.schedule import adapt_schedule, create_statistics
from slimbayes.data.labels import format_labels
from slimbayes.data.schema import Dataset, Schema
from slimbayes.hybrid.block_posterior import TRAJECTORIES, BlockDraw
from slimbayes.hybrid.block_score import BlockScores
from slimbayes.hybrid.initialization import Initialization
from slimbayes.hybrid.jumps import JumpGains, add_jumps, pack_jumps
from slimbayes.hybrid.sampler import HybridSampler, HybridState, LatentTarget, split_sweeps
from slimbayes.hybrid.slots import decode_structure, encode_structure, replace_latents
from slimbayes.hybrid.sparse_moves import update_structure
from slimbayes.mcmc.diagnostics import MAX_PROBABILITY_ERROR, Diagnostics
from slimbayes.mcmc.driver import Run
from slimbayes.numerics.arrays import Floats, Mask
from slimbayes.posterior import Posterior

_MIN_MODE_GAIN = 4.0  # nats
# The limit on the trajectories of a block in one step, and the rate above which one is added.
_MAX_TRAJECTORIES, _MAX_REJECTION_RATE = 3, 0.3


@dataclass(kw_only=True)
class SparseState(HybridState):
    """One graph for each completion, and the last draw of each block that they have had."""

    graphs: list[Graph]
    block_draws: dict[tuple[int, int], BlockDraw] = field(default_factory=dict)
    visit_counts: Counter[bytes] = field(default_factory=Counter)
    rejection_count: int = 0  # the updates in which a block's parameters did not move

    def reset_counts(self) -> None:
        super().reset_counts()
        self.rejection_count = 0


class SparseSampler(HybridSampler[SparseState]):
    """Each chain starts from the result of a search. All share the caches of block scores."""

    warm_up = (6,)
    min_steps = 70
    sweeps_per_step, max_node_updates_per_step = 3, 240

    def __init__(self, target: LatentTarget, initialization: Initialization) -> None:
        super().__init__(target)
        searched, self.trajectory_count = initialization.scores, 1
        self.scores = [
            searched
            if each is searched.design
            else BlockScores(self.model, each, searched.reference)
            for each in target.designs
        ]
        # A slot is no candidate for a swap.
        starts = np.pad(self.schedule.candidate_starts, (0, self.model.n_hidden), "edge")
        self.schedule = self.schedule._replace(candidate_starts=starts)
        self._set_initialization(initialization)

    def start(self, rng: np.random.Generator) -> SparseState:
        starts = self.initialization.starts
        graphs = [scores.create_graph(starts[rng.integers(len(starts))]) for scores in self.scores]
        state = SparseState(**vars(self.create_hybrid_state(rng)), graphs=graphs)
        state.statistics.toggle[:] = self._predicted.toggle
        return state

    def run_sweeps(
        self, rng: np.random.Generator, state: SparseState, completion: int,
        schedule: ProposalSchedule, sweeps: range,
    ) -> None:  # fmt: skip
        graph, tables = state.graphs[completion], self.scores[completion].tables
        arguments = rng, tables, graph, schedule, self.jumps, state.statistics
        for start, stop in split_sweeps(sweeps, len(graph.in_degree)):
            update_structure(*arguments, np.zeros(graph.adjacency.shape, np.int64), start, stop)

    def export_structure(
        self, rng: np.random.Generator, state: SparseState, completion: int
    ) -> Mask:
        scores, structure = self.scores[completion], state.graphs[completion].adjacency
        state.latent_identifiers = self.initialization.order_latents(structure)
        structure = replace_latents(structure, scores.first_slot, state.latent_identifiers)
        state.visit_counts[encode_structure(structure)] += 1
        state.gibbs_state.remove_loadings(np.asarray(~structure[:, self.model.slots].any(axis=1)))
        for index in scores.list_blocks(structure):
            posterior, key = scores.get_posterior(structure, index), (completion, index.key)
            # Under Gaussian sources an evaluation is cheap, and the posterior is often a ridge.
            count = (
                self.trajectory_count if posterior.fit.mixture_indices.any() else len(TRAJECTORIES)
            )
            draw = posterior.update_draw(rng, state.block_draws.get(key), count)
            state.rejection_count += draw is state.block_draws.get(key)
            state.block_draws[key], slots = draw, index.slots - scores.first_slot
            state.gibbs_state.set_block(index.members, *posterior.get_equations(draw), slots)
        return structure

    def adapt_after_stage(self, states: list[SparseState], stage: int) -> None:
        self._move_to_better_mode(states)
        self._add_jumps(states)
        super().adapt_after_stage(states, stage)

    def adapt_after_diagnostics(self, states: list[SparseState], diagnostics: Diagnostics) -> bool:
        if self.restart_count < self.max_restarts and self._move_to_better_mode(states):
            self.restart_count += 1
            return True
        return super().adapt_after_diagnostics(states, diagnostics)

    def adapt_proposals(
        self, states: list[SparseState], diagnostics: Diagnostics, frequency_range: Floats
    ) -> None:
        self._add_jumps(states)
        super().adapt_proposals(states, diagnostics, frequency_range)
        if any(each.rejection_count > _MAX_REJECTION_RATE * each.sweep_count for each in states):
            self.trajectory_count = min(self.trajectory_count + 1, _MAX_TRAJECTORIES)

    def estimate_sweep_shortfall(self, diagnostics: Diagnostics) -> float:
        """Sweeps cost more than in the dense chain, and help only if the structure mixes slowly."""
        error_ratio = diagnostics.probability_error / MAX_PROBABILITY_ERROR
        return max(error_ratio**2, 2.0 if diagnostics.shortfall > 3 else 1.0)

    def to_posterior(
        self, run: Run[SparseState], schema: Schema, dataset: Dataset, seed: int
    ) -> Posterior:
        if unreplicated := list(self.initialization.unreplicated):
            message = (
                f"Only one of {len(self.initialization.starts)} searches found the best structure "
                f"around {format_labels(schema.names[unreplicated])}, so a better one may exist."
            )
            run = replace(run, diagnostics=replace(run.diagnostics, disagreement=message))
        return super().to_posterior(run, schema, dataset, seed)

    def set_jumps(self, gains: JumpGains) -> None:
        self._jump_gains, self.jumps = gains, pack_jumps(gains, self.data.variable_count)

    def _set_initialization(self, initialization: Initialization) -> None:
        """Schedule the toggles by their predicted gains at the starts, and build the jumps."""
        self.initialization, self._predicted = initialization, create_statistics(self.schedule)
        gains = [initialization.scores.predict_toggle_gains(each) for each in initialization.starts]
        self._predicted.toggle[:] = np.abs(gains).min(axis=0)
        self.schedule = adapt_schedule(self.schedule, [self._predicted])
        self.set_jumps(initialization.build_jumps())

    def _list_frequent(self, states: list[SparseState], count: int) -> list[Mask]:
        visit_counts = sum((state.visit_counts for state in states), Counter[bytes]())
        shape = self.initialization.best.shape
        return [decode_structure(each, shape) for each, _ in visit_counts.most_common(count)]

    def _move_to_better_mode(self, states: list[SparseState]) -> bool:
        """If a chain has left the searches far behind, search on from there and restart all."""
        score = self.initialization.scores.score_structure
        frequent = [each for state in states for each in self._list_frequent([state], 20)]
        found = max(frequent, key=score)
        if score(found) < score(self.initialization.best) + _MIN_MODE_GAIN:
            return False
        self._set_initialization(self.initialization.continue_search(found))
        for state in states:
            for graph in state.graphs:
                toggle_edges(graph, list_edges(graph.adjacency ^ self.initialization.best))
            np.minimum(state.statistics.toggle, self._predicted.toggle, out=state.statistics.toggle)
            state.visit_counts.clear()
            state.reset_counts()
        return True

    def _add_jumps(self, states: list[SparseState]) -> None:
        """Add jumps between the best structure, the current ones and the most visited ones.

        The best may be one that a chain found after the search, which the other chains must reach.
        """
        frequent = self._list_frequent(states, 200)
        current = [graph.adjacency for state in states for graph in state.graphs][:8]
        best = max(
            [self.initialization.best, *current, *frequent[:20]], key=self.scores[0].score_structure
        )
        pairs = [(structure, best) for structure in current]
        pairs += [(best, structure) for structure in frequent]
        pairs += combinations(current, 2)
        self.set_jumps(add_jumps(self._jump_gains, self.scores[0], pairs))
