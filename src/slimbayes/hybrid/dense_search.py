"""The search for dense confounders, which affect many variables, such as a batch effect.

Local moves do not reach them. So this search replaces the cliques of the best graph by principal
components, and alternates between sampling the Gaussian model and optimising the graph given a draw
of the latents. It chooses their number, and which of them share their children.
"""

from __future__ import annotations

from dataclasses import dataclass, replace
from functools import reduce
from typing import NamedTuple

import numpy as np

from slimbayes.dag.bitsets import merge_overlapping, to_bitset
from slimbayes.dag.design_matrix import DesignMatrix, recompute_moments
from slimbayes.dag.graph import Graph, create_graph
from slimbayes.dag.misspecification import compute_reachability
from slimbayes.dag.moves import NEVER
from slimbayes.dag.prior import REQUIRED, EdgePrior, temper_likelihood
from slimbayes.dag.schedule import create_schedule, create_statistics
from slimbayes.dag.score_cache import create_local_score
from slimbayes.dag.search import HillClimber
from slimbayes.factors.rotations import compute_sparse_rotation
from slimbayes.hybrid import dense_model
from slimbayes.hybrid.dense_moves import DenseChain
from slimbayes.hybrid.prior import count_common_neighbors
from slimbayes.hybrid.state import GibbsState, LatentModel
from slimbayes.mcmc.parallel import run_tasks
from slimbayes.numerics.arrays import Floats, Ints, Mask

# Latents are dense if those with this many children each are connected over this many variables.
_MIN_CHILDREN, _MIN_CONNECTED_CHILDREN = 4, 6
# A loading is clear above the first z-score, or under a temperature above the second.
_MIN_LOADING_Z, _MIN_TEMPERED_LOADING_Z = 3.0, 2.0
# From this z-score on, a variable is a child of its latents in every draw.
_MIN_REQUIRED_Z = 5.0
_MAX_ALTERNATIONS, _GAUSSIAN_SWEEPS, _GIBBS_SWEEPS, _RELAXED_SWEEPS = 6, 50, 4, 30
# From this mean number of neighbours on, one more start is optimised without annealing.
_MIN_SATURATED_DEGREE = 4.5
_START_COUNT, _MAX_REFINED_STARTS, _FURTHER_SEARCHES = 3, 2, 4
# Annealing starts at this effective number of rows, and multiplies it by the factor at each stage.
_INITIAL_ROW_COUNT, _ANNEALING_FACTOR = 100, 3
# The draws of the latents that estimate the likelihood of each row, by importance sampling.
_IMPORTANCE_DRAWS = 12
# A candidate is dropped if its Gaussian score is this many nats below that of the best one.
_GAUSSIAN_MARGIN = 10.0
# A further latent, or a further set of children, must gain this many nats.
_MIN_GAIN = 3.0
# A dense candidate is preferred to a sparse one unless it is this many nats behind, since scores
# are noisy, and the sparse chain is slow on a table that either describes.
_MAX_DENSE_DEFICIT = 10.0
# Below this inverse temperature, whether a loading is clear varies from one search to the next.
_MIN_PLAIN_FRACTION = 0.5


class DenseCandidate(NamedTuple):
    """`score` is the BIC approximation to the log posterior, under the sources' mixtures."""

    score: float
    chain: DenseChain
    latents: Floats  # (latents, rows): one draw


def is_dense(is_child: Mask) -> bool:
    sets = [to_bitset(np.flatnonzero(column)) for column in is_child.T]
    unions = merge_overlapping(each for each in sets if each.bit_count() >= _MIN_CHILDREN)
    return any(union.bit_count() >= _MIN_CONNECTED_CHILDREN for union in unions)


@dataclass(frozen=True)
class DenseSearch:
    """`design` is a completion of `model.data`, and `mode` is its best graph without latents."""

    rng: np.random.Generator
    model: LatentModel
    design: DesignMatrix
    mode: HillClimber

    def replicate_search(
        self, candidates: list[DenseCandidate], n_jobs: int | None
    ) -> DenseCandidate | None:
        """Return the best dense candidate; None if sparse latents or none are clearly better.

        `candidates` are those of `run_search`. One search may stop at too few latents, and under a
        temperature it may miss that loadings are clear, so independent ones follow.
        """
        if select_dense(candidates) or (candidates and _is_tempered(self.model.data.edge_prior)):
            searches = [replace(self, rng=rng) for rng in self.rng.spawn(_FURTHER_SEARCHES)]
            for result in run_tasks(DenseSearch.run_search, searches, n_jobs):
                candidates = candidates + result
        dense = sorted(select_dense(candidates), key=lambda each: (len(each.latents), -each.score))
        # Latents with the same children mix faster, since their rotation is free.
        dense = [each for each in dense if not each.chain.data.latent_group.any()] or dense
        return reduce(_choose_candidate, dense) if dense else None

    def run_search(self, earlier: DenseCandidate | None = None) -> list[DenseCandidate]:
        """Return the visited candidates that beat the graph without latents.

        `earlier` is a result at another temperature.
        """
        adjacency, edge_prior = self.mode.graph.adjacency, self.model.data.edge_prior
        common_neighbors = count_common_neighbors(adjacency, edge_prior, self.design)
        is_member = (common_neighbors >= 0).sum(axis=1) >= 2
        is_member &= self.design.row_count[self.design.pattern] > 0
        if is_member.sum() < _MIN_CONNECTED_CHILDREN:
            return []
        # A start keeps the edges whose ends have few common neighbours, and the required ones.
        is_optional = edge_prior.fixed_penalty > REQUIRED / 2
        padded = np.pad(
            common_neighbors, ((0, 0), (0, adjacency.shape[1] - len(adjacency))), constant_values=-1
        )
        starts = [
            self.create_chain(adjacency & ~(is_optional & (padded >= limit)))
            for limit in range(_START_COUNT)
        ]
        baseline_score = self._run_gaussian_sweeps(self.create_chain(adjacency))
        best = baseline = self.score_chain(self.create_chain(adjacency))
        visited: list[DenseCandidate] = []
        threshold, previous = baseline_score - _GAUSSIAN_MARGIN, -np.inf
        for rank in range(1, min(self.model.n_hidden, int(is_member.sum()) // 2) + 1):
            chains = [self._add_principal_components(start, is_member, rank) for start in starts]
            scores, old_best = [self._anneal_chain(chain) for chain in chains], best
            for index in np.argsort(scores)[::-1][:_MAX_REFINED_STARTS]:
                is_child = chains[index].parameters.is_child
                if best is old_best and scores[index] > threshold and is_dense(is_child):
                    best = _choose_candidate(best, self._refine_chain(chains[index], visited))
            if best is old_best and max(scores) < previous + _MIN_GAIN:
                break
            previous = max(scores)
            threshold = max(threshold, baseline_score + _MIN_GAIN, previous - _GAUSSIAN_MARGIN)
        # Annealing is guided by the covariance, which says little if the graph is nearly complete.
        if (common_neighbors >= 0).sum() >= _MIN_SATURATED_DEGREE * is_member.sum():
            chain = self._add_principal_components(starts[0], is_member, max(len(best.latents), 1))
            visited.append(self.alternate_updates(chain))
            best = _choose_candidate(best, visited[-1])
        if earlier:
            chain = earlier.chain
            links = chain.graph.adjacency, chain.parameters.is_child
            chain = self.create_chain(*links, earlier.latents, chain.data.latent_group)
            visited.append(self.alternate_updates(chain))
            best = _choose_candidate(best, visited[-1])
        # Surplus latents help to find the graph, which then needs fewer of them.
        while (rank := len(best.latents)) > 1:
            chain = self._add_principal_components(best.chain, is_member, rank - 1)
            self._run_gaussian_sweeps(chain)
            candidate = self._refine_chain(chain, visited)
            if candidate.score < best.score - _MIN_GAIN:
                break
            best = candidate
        return [each for each in visited if each.score > baseline.score + _MIN_GAIN]

    def create_chain(
        self, adjacency: Mask, is_child: Mask | None = None, latents: Floats | None = None,
        groups: Ints | None = None,
    ) -> DenseChain:  # fmt: skip
        """By default the chain has no latent. A group is numbered by its first latent."""
        if is_child is None or latents is None or groups is None:
            is_child, groups = adjacency[:, :0], np.zeros(0, np.int64)
            latents = np.zeros((0, self.design.columns.shape[1]))
        network = replace(self.model.data, design=self.design)
        inverse_temperature = network.edge_prior.inverse_temperature
        data = dense_model.build_dense_data(self.design, inverse_temperature, groups)
        return dense_model.create_chain(network, data, adjacency, is_child, latents)

    def score_chain(self, chain: DenseChain, latents: Floats | None = None) -> DenseCandidate:
        """Redraw the chain's parameters under non-Gaussian sources, starting from `latents`."""
        gibbs_state, graph = self._create_gibbs_state(chain)
        columns, slots = gibbs_state.design.columns, gibbs_state.model.slots
        columns[slots] = columns[slots] if latents is None else latents
        gibbs_state.run_sweeps(self.rng, graph, _GIBBS_SWEEPS)
        dense_model.read_equations(chain, gibbs_state)
        latents, gains = columns[slots].astype(float), []
        for _ in range(_IMPORTANCE_DRAWS if len(slots) else 1):
            gibbs_state.draw_gaussian_latents(self.rng)
            gains.append(gibbs_state.compute_mixture_gains())
        gain = np.sum(np.logaddexp.reduce(gains) - np.log(len(gains)), dtype=float)
        score = dense_model.compute_gaussian_score(chain)
        return DenseCandidate(score + chain.edge_prior.inverse_temperature * gain, chain, latents)

    def _refine_chain(self, chain: DenseChain, visited: list[DenseCandidate]) -> DenseCandidate:
        """Fit the latents with the same children, and each with its own. Return the better fit."""
        fits = [self.alternate_updates(chain)]
        if len(fits[0].latents) > 1:
            fits.append(self.alternate_updates(self._separate_latents(fits[0].chain)))
        visited += fits
        return reduce(_choose_candidate, fits)

    def _anneal_chain(self, chain: DenseChain) -> float:
        """Sample the Gaussian model at falling temperatures. Return its last score."""
        fraction = _INITIAL_ROW_COUNT / chain.data.gram[:, -1, -1].sum()
        while fraction < 0.7:
            inverse_temperature = fraction * chain.edge_prior.inverse_temperature
            edge_prior = temper_likelihood(chain.edge_prior, float(inverse_temperature))
            data = chain.data._replace(gram=fraction * chain.data.gram)
            self._run_gaussian_sweeps(chain._replace(edge_prior=edge_prior, data=data))
            fraction *= _ANNEALING_FACTOR
        return self._run_gaussian_sweeps(chain)

    def alternate_updates(self, chain: DenseChain) -> DenseCandidate:
        """Optimise the graph given a Gaussian draw of the latents, and then given relaxed draws."""
        gibbs_state = self._create_gibbs_state(chain)[0]
        latents = gibbs_state.design.columns[gibbs_state.model.slots].astype(float)
        best = self.score_chain(self._optimize_graph(chain, latents), latents)
        for _ in range(_MAX_ALTERNATIONS):
            latents = self._relax_latents(best)
            candidate = self.score_chain(self._optimize_graph(best.chain, latents), latents)
            previous, best = best, max(best, candidate, key=lambda each: each.score)
            if best.score < previous.score + _MIN_GAIN:
                break
        return best

    def _relax_latents(self, candidate: DenseCandidate) -> Floats:
        """Return a draw of the latents under more edges, where only non-Gaussianity fixes them.

        The added edges are those of the graph without latents, in the candidate's order.
        """
        chain, count = candidate.chain, self.model.data.variable_count
        adjacency, pairs = chain.graph.adjacency.copy(), self.mode.graph.adjacency[:, :count]
        depth = compute_reachability(adjacency[:, :count]).sum(axis=1)
        is_allowed = np.isfinite(chain.edge_prior.fixed_penalty[:, :count])
        adjacency[:, :count] |= (pairs | pairs.T) & (depth[:, None] > depth) & is_allowed
        links = chain.parameters.is_child, candidate.latents, chain.data.latent_group
        gibbs_state, graph = self._create_gibbs_state(self.create_chain(adjacency, *links))
        gibbs_state.design.columns[gibbs_state.model.slots] = candidate.latents
        gibbs_state.run_sweeps(self.rng, graph, _RELAXED_SWEEPS)
        return gibbs_state.design.columns[gibbs_state.model.slots].astype(float)

    def _run_gaussian_sweeps(self, chain: DenseChain) -> float:
        """Update `chain` in place. Return its Gaussian score, averaged over the last sweeps."""
        schedule, adjacency = create_schedule(self.design), chain.graph.adjacency
        is_toggled = adjacency.copy()
        is_toggled[:, : len(adjacency)] |= adjacency[:, : len(adjacency)].T
        schedule = schedule._replace(
            toggle_period=np.where(is_toggled, 0, NEVER).astype(np.uint8),
            random_move_counts=3 * schedule.random_move_counts,
        )
        no_gains = dense_model.create_gains(self.mode.local_score, 0.0, np.zeros(0, np.int64))
        arguments, scores = (self.rng, chain, no_gains, schedule, create_statistics(schedule)), []
        for sweep_count in (_GAUSSIAN_SWEEPS - 6, 2, 2, 2):
            dense_model.run_sweeps(*arguments, range(sweep_count))
            scores.append(dense_model.compute_gaussian_score(chain))
        return float(np.mean(scores))

    def _create_gibbs_state(self, chain: DenseChain) -> tuple[GibbsState, Graph]:
        """Return a state with the chain's equations and a Gaussian draw of its latents."""
        model = self._get_model(len(chain.data.latent_group))
        gibbs_state = GibbsState(model, self.design)
        adjacency = dense_model.copy_equations(chain, gibbs_state)
        gibbs_state.draw_gaussian_latents(self.rng)
        return gibbs_state, create_graph(model.completed_data.edge_prior, adjacency)

    def _get_model(self, rank: int) -> LatentModel:
        """Return the model with `rank` slots, in which the cells of `design` count as observed."""
        data = self.model.data
        data = replace(
            data, design=self.design, missing_starts=0 * data.missing_starts,
            missing_rows=data.missing_rows[:0],
        )  # fmt: skip
        return replace(self.model, data=data, n_hidden=rank, gp_design=None)

    def _optimize_graph(self, chain: DenseChain, latents: Floats) -> DenseChain:
        """Return a chain with the best graph given `latents`, by the search of `DAG`."""
        model, is_child = self._get_model(len(latents)), chain.parameters.is_child
        data, slots = model.completed_data, model.slots
        data.design.columns[slots] = latents
        # Any variable may use the latents here, and those that do join their group.
        row_count = chain.data.gram[:, -1, -1] @ chain.data.is_included
        penalty = np.where(row_count > 0, 0.5 * np.log(row_count.clip(min=1)) + 2, np.inf)
        data.edge_prior.fixed_penalty[:, slots] = np.where(is_child, 0.0, penalty[:, None])
        mixtures = self.mode.local_score.mixtures
        local_score = create_local_score(recompute_moments(data.design), mixtures)
        climber = HillClimber(data, local_score, data.edge_prior, self.mode.search.order)
        climber.optimize(self.rng, use_full_score=False).optimize(self.rng, use_full_score=True)
        adjacency, groups = climber.graph.adjacency, chain.data.latent_group
        is_child = is_child | adjacency[:, slots] @ (groups[:, None] == groups)
        return self.create_chain(adjacency[:, : slots[0]], is_child, latents, groups)

    def _add_principal_components(
        self, chain: DenseChain, is_member: Mask, rank: int
    ) -> DenseChain:
        """Give the members `rank` latents, drawn from the probabilistic PCA of their residuals."""
        coef, loading, variance, _ = chain.parameters
        residuals = (np.eye(*coef.shape) - coef)[is_member] @ self.design.columns
        residuals *= self.design.row_mask[self.design.pattern[is_member]]
        residuals /= np.sqrt(variance + (loading**2).sum(axis=1))[is_member, None]
        values, vectors = np.linalg.eigh(residuals @ residuals.T / residuals.shape[1])
        values, noise = values[-rank:, None].clip(min=1e-9), values[:-rank].mean().clip(min=1e-9)
        latents = vectors[:, -rank:].T @ residuals * np.sqrt((values - noise).clip(min=0)) / values
        latents += np.sqrt(noise / values) * self.rng.standard_normal(latents.shape)
        is_child = np.repeat(is_member[:, None], rank, axis=1)
        return self.create_chain(chain.graph.adjacency, is_child, latents, np.zeros(rank, np.int64))

    def _separate_latents(self, chain: DenseChain) -> DenseChain:
        """Rotate to sparse loadings, and let each latent have its own children."""
        chain = dense_model.copy_chain(chain)
        chain.parameters.loading[:] = compute_sparse_loadings(chain)
        groups = np.arange(len(chain.data.latent_group))
        chain = chain._replace(data=chain.data._replace(latent_group=groups))
        self._run_gaussian_sweeps(chain)
        return chain


def _choose_candidate(simpler: DenseCandidate, other: DenseCandidate) -> DenseCandidate:
    return other if other.score > simpler.score + _MIN_GAIN else simpler


def select_dense(candidates: list[DenseCandidate]) -> list[DenseCandidate]:
    """Return the candidates near the best one whose clear loadings are dense."""
    threshold = max((each.score for each in candidates), default=0.0) - _MAX_DENSE_DEFICIT
    leading = [each for each in candidates if each.score > threshold]
    return [each for each in leading if is_dense(_find_clear_loadings(each.chain))]


def _find_clear_loadings(chain: DenseChain) -> Mask:
    """Return the loadings that differ from 0 in the sparsest rotation.

    Sparse latents in one group have all its variables as children, yet few such loadings.
    """
    threshold = _MIN_TEMPERED_LOADING_Z if _is_tempered(chain.edge_prior) else _MIN_LOADING_Z
    return _compute_squared_z_scores(chain) > threshold**2


def find_required_links(chain: DenseChain) -> Mask:
    """Return the (variables, latents) links that make the latents dense.

    If a chain could remove them, it would also sample sparse latents, which it scores poorly.
    """
    groups = chain.data.latent_group
    squares = _compute_squared_z_scores(chain) @ (groups[:, None] == groups)
    return np.asarray(squares > _MIN_REQUIRED_Z**2)


def _compute_squared_z_scores(chain: DenseChain) -> Floats:
    loading = compute_sparse_loadings(chain)
    variance = chain.parameters.variance + (loading**2).sum(axis=1)
    return np.asarray(chain.data.gram[:, -1, -1].sum() * loading**2 / variance[:, None])


def _is_tempered(edge_prior: EdgePrior) -> bool:
    return edge_prior.inverse_temperature < _MIN_PLAIN_FRACTION


def compute_sparse_loadings(chain: DenseChain) -> Floats:
    """Return the loadings, with each group of latents rotated to simple structure."""
    loading, groups = chain.parameters.loading.copy(), chain.data.latent_group
    scale = np.sqrt(chain.parameters.variance + (loading**2).sum(axis=1))[:, None]
    error = float(chain.data.gram[:, -1, -1].sum() ** -0.5)
    for group in np.unique(groups):
        own = loading[:, groups == group]
        start = np.linalg.svd(own / scale, full_matrices=False)[2].T
        loading[:, groups == group] = own @ compute_sparse_rotation(own / scale, [start], error)
    return loading
