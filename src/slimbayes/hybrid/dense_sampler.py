"""The posterior over a graph and dense confounders, whose number and main children are fixed."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from slimbayes.dag.moves import NEVER, ProposalSchedule
from slimbayes.hybrid import dense_model
from slimbayes.hybrid.dense_moves import DenseChain, FamilyGains
from slimbayes.hybrid.dense_search import (
    DenseCandidate,
    compute_sparse_loadings,
    find_required_links,
)
from slimbayes.hybrid.sampler import HybridSampler, HybridState, LatentTarget
from slimbayes.numerics.arrays import Mask

_SCREENING_SWEEPS = 2


@dataclass(kw_only=True)
class DenseState(HybridState):
    """One chain for each completion."""

    chains: list[DenseChain]


class DenseSampler(HybridSampler[DenseState]):
    """Chains start from `candidate`, and share the cache of `gains`."""

    warm_up: tuple[int, ...] = (4, 8)
    sweeps_per_step, max_node_updates_per_step = 16, 4000

    def __init__(self, target: LatentTarget, candidate: DenseCandidate, gains: FamilyGains) -> None:
        super().__init__(target)
        self.candidate, self.gains = candidate, gains
        self.reference = compute_sparse_loadings(candidate.chain)
        network, groups = self.model.data, candidate.chain.data.latent_group
        inverse_temperature = network.edge_prior.inverse_temperature
        is_required, self.starts = find_required_links(candidate.chain), []
        for design in target.designs:
            data = dense_model.build_dense_data(design, inverse_temperature, groups)
            data.is_required[:] = is_required
            start = candidate.chain._replace(design=design, edge_prior=network.edge_prior)
            self.starts.append(start._replace(data=data))

    def start(self, rng: np.random.Generator) -> DenseState:
        chains = [dense_model.copy_chain(chain) for chain in self.starts]
        state = DenseState(**vars(self.create_hybrid_state(rng)), chains=chains)
        state.latent_identifiers = list(range(-1, -self.model.n_hidden - 1, -1))
        is_allowed = np.isfinite(self.model.data.edge_prior.fixed_penalty)
        periods = np.where(is_allowed, 0, NEVER).astype(np.uint8)
        screening = self.schedule._replace(toggle_period=periods)
        self.run_sweeps(rng, state, 0, screening, range(_SCREENING_SWEEPS))
        return state

    def run_sweeps(
        self, rng: np.random.Generator, state: DenseState, completion: int,
        schedule: ProposalSchedule, sweeps: range,
    ) -> None:  # fmt: skip
        chain = state.chains[completion]
        dense_model.run_sweeps(rng, chain, self.gains, schedule, state.statistics, sweeps)

    def export_structure(
        self, rng: np.random.Generator, state: DenseState, completion: int
    ) -> Mask:
        dense_model.align_rotation(state.chains[completion], self.reference)
        return dense_model.copy_equations(state.chains[completion], state.gibbs_state)
