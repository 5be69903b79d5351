"""Draws the weights, noise sd and noise mixture of linear families, given the graph.

Metropolis-Hastings proposes from each family's Laplace approximation, so successive draws are
nearly independent, and one proposal costs one pass over the rows.
"""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from slimbayes.dag.design_matrix import CONTINUOUS_KIND, append_intercept
from slimbayes.dag.graph import Graph
from slimbayes.dag.linear_score import factorize_family
from slimbayes.dag.parameter_updates import Weights
from slimbayes.dag.score_cache import LocalScore, get_family_fit, hash_family
from slimbayes.likelihoods.gaussian_mixture import MixtureTable, accept_proposal
from slimbayes.likelihoods.laplace_proposal import (
    MAX_MODES,
    LaplaceApproximation,
    compute_log_posterior,
    fill_coefficients,
    fill_coordinates,
    fit_approximation,
)
from slimbayes.likelihoods.mixture_evidence import RegressionProblem
from slimbayes.likelihoods.mixture_regression import RegressionPrior
from slimbayes.numerics.arrays import Floats, Ints
from slimbayes.numerics.jit import jit_internal, jit_kernel
from slimbayes.numerics.linalg import compute_dot
from slimbayes.numerics.references import pass_by_reference

#: From this many rows on, the Laplace approximation is sampled without a correction.
MIN_UNCORRECTED_ROWS = 50_000
# z is proposed from a Student t with these degrees of freedom.
_PROPOSAL_DEGREES = 12.0
# An update makes enough proposals for this many acceptances on average, up to the limit.
_EXPECTED_ACCEPTANCES, _MAX_PROPOSALS = 2.0, 32
# Below this acceptance rate, every second proposal is correlated with the current z.
_MIN_INDEPENDENT_RATE = 0.3
_CORRELATIONS = (0.0, 0.8, 0.0, 0.95)
# This fraction of the proposals draws the mixture uniformly.
_UNIFORM_FRACTION = 0.005
_MAX_CACHED_PARENTS = 64


@pass_by_reference
class ProposalCache(NamedTuple):
    """One chain's approximations for the last two families of each child.

    Many families are visited once, so a family gets more than one mode only on its second visit.
    """

    keys: Ints  # (variables, 2): the hash of each family
    visit_counts: Ints  # (variables, 2)
    latest: Ints  # (variables,): the slot that was used last
    modes: Floats  # (variables, 2, MAX_MODES, columns + 2)
    mode_index: Ints  # (variables, 2, mixtures)
    probability: Floats  # (variables, 2, mixtures)
    counts: Floats  # (variables, 2): accepted and all independent proposals, with a prior count


def create_proposal_cache(graph: Graph, mixtures: MixtureTable) -> ProposalCache:
    (count, width), mixture_count = graph.adjacency.shape, len(mixtures.log_prior)
    return ProposalCache(
        np.zeros((count, 2), np.int64),
        np.zeros((count, 2), np.int64),
        np.zeros(count, np.int64),
        np.zeros((count, 2, MAX_MODES, min(width, _MAX_CACHED_PARENTS) + 2)),
        np.zeros((count, 2, mixture_count), np.int64),
        np.zeros((count, 2, mixture_count)),
        np.tile([2.0, 4.0], (count, 1)),
    )


@jit_internal
def _draw_mixture(rng: np.random.Generator, probability: Floats, uniform_fraction: float) -> int:
    remainder, index = (rng.random() - uniform_fraction) / (1 - uniform_fraction), 0
    if remainder < 0:
        return int(rng.random() * len(probability))
    while index < len(probability) - 1 and remainder >= probability[index]:
        remainder, index = remainder - probability[index], index + 1
    return index


@jit_internal
def _run_proposals(
    rng: np.random.Generator, mixtures: MixtureTable, prior: RegressionPrior,
    approximation: LaplaceApproximation, counts: Floats, z: Floats, coef: Floats,
    mixture_index: int, is_new: bool, has_mixtures: bool,
) -> int:  # fmt: skip
    """Update `z` in place, and return the mixture index. `coef` is a workspace.

    Given its latent scale, the t distribution is Gaussian, so a Crank-Nicolson step with any
    correlation is reversible for it. A new family accepts its first proposal.
    """
    rate, size, proposal = counts[0] / counts[1], len(z), np.empty(len(z))
    count = min(int(_EXPECTED_ACCEPTANCES * (1 + 0.5 * is_new) / rate + 0.5), _MAX_PROPOSALS)
    log_weight, candidate, probability = -np.inf, mixture_index, approximation.probability
    for a in range(size):
        proposal[a] = z[a]
    for attempt in range(count + 1):  # attempt 0 evaluates the starting point
        correlation = _CORRELATIONS[attempt % 4] if rate < _MIN_INDEPENDENT_RATE else 0.0
        if attempt or is_new:
            candidate = _draw_mixture(rng, probability, _UNIFORM_FRACTION * has_mixtures)
            candidate = mixture_index if correlation else candidate
            square = compute_dot(z, z, size) if correlation else 0.0
            shape = 0.5 * (_PROPOSAL_DEGREES + (size if correlation else 0))
            variance = 0.5 * (_PROPOSAL_DEGREES + square) / rng.standard_gamma(shape)
            spread = np.sqrt((1 - correlation**2) * variance)
            for a in range(size):
                proposal[a] = correlation * z[a] + spread * rng.standard_normal()
        sd = fill_coefficients(mixtures, approximation, candidate, proposal, coef)
        weight = compute_log_posterior(mixtures, prior, approximation, candidate, coef, sd)
        if has_mixtures:
            floor = _UNIFORM_FRACTION / (1 - _UNIFORM_FRACTION) / len(probability)
            weight += mixtures.log_prior[candidate] - np.log(probability[candidate] + floor)
        square = compute_dot(proposal, proposal, size)
        weight += 0.5 * (_PROPOSAL_DEGREES + size) * np.log(_PROPOSAL_DEGREES + square)
        is_accepted = accept_proposal(rng, weight - log_weight)
        if is_accepted:
            log_weight, mixture_index = weight, candidate
            for a in range(size):
                z[a] = proposal[a]
        if attempt and not correlation:
            counts[0], counts[1] = counts[0] + is_accepted, counts[1] + 1
    return mixture_index


@jit_kernel
def draw_weights(
    rng: np.random.Generator, local_score: LocalScore, prior: RegressionPrior, graph: Graph,
    weights: Weights, cache: ProposalCache, children: Ints,
) -> None:  # fmt: skip
    """Update the parameters of `children`, given their parents in `graph`.

    The target is the posterior on the current `design.columns`. The moments and cached fits only
    shape the proposal, so they may be those of an earlier imputation.
    """
    design, mixtures = local_score.design, local_score.mixtures
    workspace = np.empty((3, design.columns.shape[1]), np.float32)
    for child in children:
        parents, row = graph.parents[child][: graph.in_degree[child]], weights.coef[child]
        pattern, size, is_parent = design.pattern[child], len(parents), graph.adjacency[child]
        row_count, indices = design.row_count[pattern], append_intercept(design.columns, parents)
        is_new = weights.sd[child] == 0
        for column in range(len(is_parent)):
            is_new |= is_parent[column] != (row[column] != 0)
        coef, center, z = np.empty(size + 1), np.empty(size), np.zeros(size + 2)
        for a in range(size):
            center[a] = design.center[pattern, parents[a]]
        key, slot = hash_family(local_score.keys, child, parents), cache.latest[child]
        slot = cache.latest[child] = slot if cache.keys[child, slot] == key else 1 - slot
        problem = RegressionProblem(
            design.columns, indices, design.columns[child], design.row_mask[pattern], row_count
        )
        factor = factorize_family(design.covariance[pattern], parents, child)
        modes, probability = cache.modes[child, slot], cache.probability[child, slot]
        if size + 2 > modes.shape[1]:
            modes, key = np.empty((MAX_MODES, size + 2)), 0
        visit_count = cache.visit_counts[child, slot] if cache.keys[child, slot] == key != 0 else 0
        cache.keys[child, slot], cache.visit_counts[child, slot] = key, visit_count + 1
        approximation = LaplaceApproximation(
            problem, factor, center, modes, cache.mode_index[child, slot], probability, workspace
        )
        mixture_index = weights.mixture_index[child]
        if row_count < size + 2:  # too few rows for a mode
            _, sd, mixture_index = get_family_fit(local_score, child, parents, coef)
            sd = 1.0
        else:
            has_mixtures = design.kind[child] == CONTINUOUS_KIND and len(probability) > 1
            if visit_count <= has_mixtures:
                _, sd, best_index = get_family_fit(local_score, child, parents, coef)
                mode_count = has_mixtures * (MAX_MODES if visit_count else 1)
                fit_approximation(mixtures, prior, approximation, best_index, coef, sd, mode_count)
            if row_count >= MIN_UNCORRECTED_ROWS:
                mixture_index = _draw_mixture(rng, probability, 0.0)
                for a in range(size + 2):
                    z[a] = rng.standard_normal()
            else:
                if not is_new:
                    for a in range(size + 1):
                        coef[a] = row[indices[a]]
                    sd = weights.sd[child]
                    fill_coordinates(mixtures, approximation, mixture_index, coef, sd, z)
                mixture_index = _run_proposals(
                    rng, mixtures, prior, approximation, cache.counts[child], z, coef,
                    mixture_index, is_new, has_mixtures,
                )  # fmt: skip
            sd = fill_coefficients(mixtures, approximation, mixture_index, z, coef)
        for column in range(len(row) if is_new else 0):
            row[column] = 0.0
        for a in range(size + 1):
            row[indices[a]] = coef[a]
        weights.sd[child], weights.mixture_index[child] = sd, mixture_index
