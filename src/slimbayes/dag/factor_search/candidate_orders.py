"""Candidate causal orders from a square sparse factor model (Winther 2009).

A linear DAG is a factor model whose loadings are triangular once variables and factors are put in
causal order. So sample the factor model, and for each of its draws sample the permutations under
which a triangular mask loses little likelihood. The mask does not feed back into the loadings, so
how often an order is visited ranks candidates, and is not a posterior probability.
"""

from __future__ import annotations

from dataclasses import dataclass, replace
from graphlib import TopologicalSorter

import numpy as np
from scipy.optimize import linear_sum_assignment
from scipy.sparse.csgraph import shortest_path

from slimbayes.dag.factor_search.permutations import VARIABLES, update_ranks
from slimbayes.factors.model import FactorChain, FactorModel, center_within_groups
from slimbayes.factors.rotations import compute_ica_rotation, project_to_orthonormal
from slimbayes.factors.state import FactorData, FactorState
from slimbayes.likelihoods.gaussian_mixture import MixtureTable
from slimbayes.mcmc.diagnostics import Diagnostics
from slimbayes.mcmc.driver import Draw, Sampler, Settings, run_chains, stack_draws
from slimbayes.mcmc.parallel import check_cancelled
from slimbayes.numerics.arrays import Floats, Ints, Mask

_DRAWS_PER_CHAIN = 20
_PROPOSALS_PER_VARIABLE = 30  # in each sweep


def sample_candidate_orders(
    values: Floats, group: Ints, mixtures: MixtureTable, precedes: Mask, settings: Settings
) -> tuple[Ints, Ints]:
    """Return the visited orders, most frequent first, and their counts.

    An order lists the variables topologically, with a before b wherever `precedes[a, b]`. Ties in
    the count are broken by the log likelihood that the mask loses.
    """
    _, group = np.unique(group, return_inverse=True)  # a group may have no row here
    model = FactorModel(
        center_within_groups(values, group), mixtures, link_odds=np.zeros((values.shape[1], 0))
    )
    run = run_chains(
        _PermutationSampler(model, precedes), replace(settings, draws=_DRAWS_PER_CHAIN)
    )
    if run.diagnostics.partial:
        raise KeyboardInterrupt  # there is no network to keep yet
    visited = stack_draws(run.draws, "order").reshape(-1, len(precedes))
    orders, inverse, counts = np.unique(visited, axis=0, return_inverse=True, return_counts=True)
    loss = np.bincount(inverse.ravel(), stack_draws(run.draws, "loss").ravel())
    ranking = np.lexsort((loss, -counts))
    return orders[ranking], counts[ranking]


def compute_precedence(probability: Floats) -> Mask:
    """Return the pairs [a, b] for which putting a before b excludes no allowed graph.

    Those are the required edges, and the pairs with allowed paths in one direction only.
    """
    reaches = np.isfinite(shortest_path(probability != 0, unweighted=True))
    precedes: Mask = (probability == 1) | (reaches & ~reaches.T)
    return precedes


@dataclass
class _PermutationState:
    chain: FactorChain
    ranks: Ints
    loss: float = 0.0


class _PermutationSampler(Sampler[_PermutationState]):
    def __init__(self, model: FactorModel, precedes: Mask) -> None:
        self.model, self.precedes = model, precedes
        self.warm_up = (max(10, 2 * len(precedes) - 10),)

    def start(self, rng: np.random.Generator) -> _PermutationState:
        """Start from independent components, matched to the variables by linear assignment."""
        size, values = len(self.precedes), self.model.table.values.astype(float)
        whitened = np.sqrt(len(values)) * project_to_orthonormal(values)
        rotation = project_to_orthonormal(rng.standard_normal((size, size)))
        for _ in range(1 + size // 10):  # many components need more rounds than one call makes
            check_cancelled()
            rotation = compute_ica_rotation(whitened, rotation)
        scores = whitened @ rotation
        unmixing = np.linalg.pinv(scores.T @ values)
        _, assignment = linear_sum_assignment(np.log(np.abs(unmixing) + 1e-300), maximize=True)
        predecessors = {b: np.flatnonzero(self.precedes[:, b]) for b in rng.permutation(size)}
        rank = np.argsort(list(TopologicalSorter(predecessors).static_order()))
        return _PermutationState(
            self.model.create_chain(rng, scores.T[assignment]), np.array([rank, rank])
        )

    def step(self, rng: np.random.Generator, state: _PermutationState) -> None:
        self.model.advance(rng, state.chain, 1)
        sums = _compute_sufficient_statistics(self.model.table, state.chain.state)
        state.loss = update_ranks(
            rng, *sums, self.precedes, state.ranks, _PROPOSALS_PER_VARIABLE * len(self.precedes)
        )

    def record(self, state: _PermutationState) -> Draw:
        return {"order": np.argsort(state.ranks[VARIABLES]), "loss": np.array(state.loss)}

    def diagnose(self, states: list[_PermutationState], draws: list[list[Draw]]) -> Diagnostics:
        """Convergence is not required, since the chains only propose candidates."""
        return Diagnostics()


def _compute_sufficient_statistics(
    table: FactorData, state: FactorState
) -> tuple[Floats, Floats, Floats]:
    """Return the arguments of `update_ranks`. A missing cell has a residual of 0."""
    residuals = table.values - state.intercept[table.group] - state.scores.T @ state.loadings.T
    residuals[
        np.repeat(np.arange(len(residuals)), np.diff(table.missing_start)), table.missing_index
    ] = 0
    sd = np.sqrt(state.noise_variance)[:, None]
    return state.loadings / sd, state.scores @ state.scores.T, residuals.T @ state.scores.T / sd
