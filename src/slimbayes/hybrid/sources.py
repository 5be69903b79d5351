"""Linear estimates of a block's sources, and the choice of their mixture distributions."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from slimbayes.hybrid.block_likelihood import Block, compute_source_posterior, multiply_transposed
from slimbayes.likelihoods.gaussian_mixture import BINS, GAUSSIAN, compute_bin_position
from slimbayes.numerics.arrays import Floats, Ints, Singles
from slimbayes.numerics.jit import jit_internal
from slimbayes.numerics.references import pass_by_reference

# Level l of the density tables has no mixture component narrower than l * WIDTH_STEP.
WIDTH_STEP = 0.07

f32 = np.float32


@pass_by_reference
class Integrand(NamedTuple):
    """The rows of a block, with the lattice and the density tables of `lattices`."""

    columns: Singles  # (columns, rows), the rows sorted by regime
    starts: Ints  # (regimes + 1,)
    log_prior: Floats  # (sources, mixtures)
    nodes: Floats  # (nodes, latents)
    log_node_weight: float
    offsets: Singles  # (latents, period): the lattice's offset in each row, cyclically
    resolution: float  # the narrowest peak that the lattice can integrate
    density: Singles  # (levels * mixtures, grid points)
    slope: Singles  # like density: minus the derivative of its log
    convolved_density: Singles  # (noise levels, knots, mixtures): logs, Gaussian noise added


@jit_internal
def add_scaled(out: Singles, factor: float, source: Singles) -> None:
    scale = f32(factor)
    for i in range(len(out)):
        out[i] += scale * source[i]


@jit_internal
def estimate_sources(
    block: Block, integrand: Integrand, theta: Floats, mean: Floats, regime: int
) -> Singles:
    """Return the Gaussian posterior mean of each source in the rows of one regime."""
    first, count = integrand.starts[regime], integrand.starts[regime + 1] - integrand.starts[regime]
    residuals = np.zeros((len(block.members), count), np.float32)
    for p in range(len(theta)):
        if block.column[p] < len(integrand.columns):
            add_scaled(
                residuals[block.equation[p]], theta[p], integrand.columns[block.column[p]][first:]
            )
    sources = np.zeros((len(mean), count), np.float32)
    for s in range(len(sources)):
        for a in range(len(residuals)):
            add_scaled(sources[s], mean[s, a], residuals[a])
    return sources


@jit_internal
def _add_evidence(
    convolved_density: Singles, values: Singles, covariance: Floats, s: int, out: Floats
) -> None:
    """Add each mixture's log likelihood for the estimates of source s. Overwrites `values`.

    `covariance` is its posterior covariance with each source. An estimate mixes all sources, so the
    density is convolved with the Gaussian that matches its kurtosis under equal distributions.
    """
    variance, kurtosis_fraction = 1 - covariance[s], 0.0
    for other in range(len(covariance)):
        fraction = (variance if other == s else covariance[other]) ** 2 / variance
        kurtosis_fraction += fraction * fraction
    noise_level = np.sqrt(max(0.0, 1 - np.sqrt(kurtosis_fraction)))
    scale, counts = f32(1 / np.sqrt(variance)), np.zeros(BINS + 1)
    for i in range(len(values)):
        values[i] = compute_bin_position(scale * values[i])
    for i in range(len(values)):
        knot = np.uint32(values[i]) & np.uint32(BINS - 1)
        counts[knot] += f32(1) - (values[i] - f32(knot))
        counts[knot + np.uint32(1)] += values[i] - f32(knot)
    table = convolved_density[
        min(int(noise_level * len(convolved_density) + 0.5), len(convolved_density) - 1)
    ]
    for index in range(BINS):
        if counts[index] > 0:
            row, count = table[index], counts[index]
            for mixture in range(len(out)):
                out[mixture] += count * row[mixture]


@jit_internal
def _select_mixture(prior: Floats, likelihood: Floats) -> tuple[int, float]:
    """Return a representative mixture, and the log ratio of the evidence to its likelihood."""
    best, total = -1, 0.0
    for mixture in range(len(prior)):
        if prior[mixture] > -np.inf and (best < 0 or likelihood[mixture] > likelihood[best]):
            best = mixture
    for mixture in range(len(prior)):
        if likelihood[mixture] + prior[mixture] > likelihood[best] - 16:
            total += np.exp(likelihood[mixture] + prior[mixture] - likelihood[best])
    evidence = likelihood[best] + np.log(total)
    if likelihood[GAUSSIAN] + prior[GAUSSIAN] > evidence - np.log(2.0):
        best = GAUSSIAN
    return best, evidence - likelihood[best]


@jit_internal
def choose_mixtures(
    block: Block, integrand: Integrand, theta: Floats, mixture_indices: Ints
) -> float:
    """Assign each source a row of the density tables, from the marginal of its own estimates.

    Return the log Occam factor: the average over mixtures relative to the chosen ones.
    """
    evidence, min_width = np.zeros(integrand.log_prior.shape), np.zeros(len(mixture_indices))
    for regime in range(len(block.gram)):
        mean, root, _ = compute_source_posterior(block, theta, regime)
        sources = estimate_sources(block, integrand, theta, mean, regime)
        covariance = multiply_transposed(root, root)
        for s in range(len(mixture_indices)):
            min_width[s] = max(min_width[s], integrand.resolution * np.sqrt(covariance[s, s]))
            if covariance[s, s] < 0.99 and (
                s >= len(block.members) or block.is_included[regime, s] > 0
            ):
                _add_evidence(
                    integrand.convolved_density, sources[s], covariance[s], s, evidence[s]
                )
    total, count = 0.0, integrand.log_prior.shape[1]
    for s in range(len(mixture_indices)):
        mixture, log_occam_factor = _select_mixture(integrand.log_prior[s], evidence[s])
        level = min(int(min_width[s] / WIDTH_STEP + 0.5), len(integrand.density) // count - 1)
        mixture_indices[s] = mixture if mixture == GAUSSIAN else mixture + level * count
        total += log_occam_factor
    return total
