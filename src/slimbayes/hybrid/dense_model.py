"""A chain over networks with dense confounders: its construction, its score and its rotation."""

from __future__ import annotations

import math

import numpy as np
from scipy.special import betaln

from slimbayes.dag.design_matrix import DesignMatrix
from slimbayes.dag.graph import Graph, create_graph
from slimbayes.dag.linear_score import MIN_VARIANCE
from slimbayes.dag.local_score import score_family
from slimbayes.dag.moves import ProposalSchedule, ProposalStatistics
from slimbayes.dag.network_data import NetworkData
from slimbayes.dag.prior import REQUIRED
from slimbayes.dag.score_cache import LocalScore
from slimbayes.factors.rotations import project_to_orthonormal
from slimbayes.hybrid.dense_likelihood import DenseData, DenseParameters
from slimbayes.hybrid.dense_moves import DenseChain, FamilyGains, update_families
from slimbayes.hybrid.prior import compute_size_penalties
from slimbayes.hybrid.sampler import split_sweeps
from slimbayes.hybrid.state import GibbsState, compute_regime_grams
from slimbayes.numerics.arrays import Floats, Ints, Mask

_GAIN_CACHE_SIZE = 2**18
# Noise variances start at this fraction of the column's or more, clear of Heywood cases.
_MIN_INITIAL_VARIANCE = 1e-6


def build_dense_data(design: DesignMatrix, inverse_temperature: float, groups: Ints) -> DenseData:
    gram, is_included = compute_regime_grams(design)
    penalties = compute_size_penalties(len(design.pattern))
    is_required = np.zeros((len(design.pattern), len(groups)), bool)
    return DenseData(inverse_temperature * gram, is_included, groups, penalties, is_required)


def create_chain(
    network: NetworkData, data: DenseData, adjacency: Mask, is_child: Mask, latents: Floats
) -> DenseChain:
    """Start from least squares, given the (latents, rows) values. `network` has no missing cell."""
    design, (count, width) = network.design, adjacency.shape
    columns = np.vstack([design.columns, latents])
    coef = np.zeros((count, width + 1 + len(latents)))
    variance, is_term = np.ones(count), np.column_stack([adjacency, [True] * count, is_child])
    for child in np.flatnonzero(design.row_count[design.pattern]):
        rows = design.row_mask[design.pattern[child]] > 0
        regressors, response = columns[is_term[child]][:, rows].T, columns[child, rows]
        gram = regressors.T @ regressors + 1e-9 * np.eye(regressors.shape[1])
        coef[child, is_term[child]] = fitted = np.linalg.solve(gram, response @ regressors)
        variance[child] = max(np.mean((response - regressors @ fitted) ** 2), _MIN_INITIAL_VARIANCE)
    parameters = DenseParameters(
        coef[:, : width + 1].copy(), coef[:, width + 1 :].copy(), variance, is_child.copy()
    )
    graph = create_graph(network.edge_prior, adjacency)
    return DenseChain(design, network.edge_prior, data, graph, parameters)


def copy_chain(chain: DenseChain) -> DenseChain:
    graph, parameters = (map(np.copy, part) for part in (chain.graph, chain.parameters))
    return chain._replace(graph=Graph._make(graph), parameters=DenseParameters._make(parameters))


def run_sweeps(
    rng: np.random.Generator, chain: DenseChain, gains: FamilyGains, schedule: ProposalSchedule,
    statistics: ProposalStatistics, sweeps: range,
) -> Ints:  # fmt: skip
    """Run the `sweeps` of `schedule`. Return the sum of the adjacency matrices over them."""
    count, edge_counts = len(chain.graph.in_degree), np.zeros(chain.graph.adjacency.shape, np.int64)
    for start, stop in split_sweeps(sweeps, count):
        update_families(rng, chain, gains, schedule, statistics, edge_counts, start, stop)
    return edge_counts


def create_gains(local_score: LocalScore, inverse_temperature: float, sources: Ints) -> FamilyGains:
    keys = np.random.default_rng(0).integers(1, 2**63, (2, len(sources)))
    cache = np.zeros((_GAIN_CACHE_SIZE if inverse_temperature else 1, 2), np.int64)
    return FamilyGains(local_score, float(inverse_temperature), sources, keys, cache)


def compute_family_gain(gains: FamilyGains, child: int, terms: Ints) -> float:
    """Return the tempered local score of a family, minus its Gaussian score."""
    design, child = gains.local_score.design, int(gains.sources[child])
    parents, pattern = np.sort(gains.sources[terms]), design.pattern[child]
    covariance = design.covariance[pattern]
    cross = covariance[child, parents]
    explained = cross @ np.linalg.lstsq(covariance[np.ix_(parents, parents)], cross)[0]
    log_variance = math.log(max(covariance[child, child] - explained, MIN_VARIANCE))
    gain = score_family(gains.local_score, child, parents)
    gain += 0.5 * design.row_count[pattern] * log_variance
    return float(gains.inverse_temperature * gain) if math.isfinite(gain) else 0.0


def compute_gaussian_score(chain: DenseChain) -> float:
    """Return the Gaussian log likelihood at the chain's draw, plus the BIC and prior terms."""
    (coef, loading, variance, is_child), data = chain.parameters, chain.data
    edge_prior, adjacency = chain.edge_prior, chain.graph.adjacency
    weights, score = np.eye(*coef.shape) - coef, 0.0
    for gram, is_included in zip(data.gram, data.is_included, strict=True):
        own = loading[is_included]
        covariance = own @ own.T + np.diag(variance[is_included])
        products = weights[is_included] @ gram @ weights[is_included].T
        score -= 0.5 * gram[-1, -1] * np.linalg.slogdet(covariance)[1]
        score -= 0.5 * np.trace(np.linalg.solve(covariance, products))
    penalties, sizes = edge_prior.fixed_penalty[adjacency], edge_prior.class_sizes[1:]
    counts = np.bincount(edge_prior.edge_class[adjacency], minlength=len(sizes) + 1)[1:]
    score += betaln(1 + counts, 1 + sizes - counts).sum()
    score -= penalties[penalties > REQUIRED / 2].sum()
    loading_penalty = 0.5 * math.log(data.gram[:, -1, -1].sum())
    for group in np.unique(data.latent_group):
        child_count, rank = is_child[:, group].sum(), np.count_nonzero(data.latent_group == group)
        score -= loading_penalty * rank * (child_count - (rank - 1) / 2)
        score -= data.size_penalty[child_count]
    return float(score)


def align_rotation(chain: DenseChain, reference: Floats) -> None:
    """Rotate each group of latents towards the `reference` loadings. The target is invariant."""
    loading, groups = chain.parameters.loading, chain.data.latent_group
    for group in np.unique(groups):
        own = loading[:, groups == group]
        loading[:, groups == group] = own @ project_to_orthonormal(
            own.T @ reference[:, groups == group]
        )


def copy_equations(chain: DenseChain, gibbs_state: GibbsState) -> Mask:
    """Set the equations with a latent parent. Return the adjacency matrix with the slots."""
    coef, loading, variance, is_child = chain.parameters
    members = np.flatnonzero(is_child.any(axis=1))
    gibbs_state.remove_loadings(np.asarray(~is_child.any(axis=1)))
    gibbs_state.set_equations(members, coef[members], loading[members], np.sqrt(variance[members]))
    return np.column_stack([chain.graph.adjacency, is_child])


def read_equations(chain: DenseChain, gibbs_state: GibbsState) -> None:
    """Set the chain's parameters to those of `gibbs_state`, which has the same links."""
    coef, loading, variance, _ = chain.parameters
    coef[:] = np.delete(gibbs_state.weights.coef, gibbs_state.model.slots, axis=1)
    loading[:], variance[:] = gibbs_state.loadings, gibbs_state.weights.sd**2
