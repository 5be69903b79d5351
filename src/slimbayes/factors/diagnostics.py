"""Matching of factors across chains, and convergence diagnostics for each factor."""

from __future__ import annotations

from dataclasses import dataclass, replace

import numpy as np

from slimbayes.factors.alignment import compute_cosines, match_factors
from slimbayes.factors.degeneracy import is_degenerate
from slimbayes.factors.running_moments import RunningMoments, TracePoint
from slimbayes.mcmc.diagnostics import (
    MAX_PROBABILITY_ERROR,
    MAX_RHAT,
    Diagnostics,
    compute_mixing,
    compute_probability_error,
    compute_worst_mixing,
)
from slimbayes.numerics.arrays import Floats, Ints

# Two chains found the same factor if the cosine between their mean loadings reaches this.
MIN_MATCHING_COSINE = 0.9


@dataclass(frozen=True)
class ChainAlignment:
    """The map from the factors of each chain to the reported ones.

    Attributes
    ----------
    orders, signs : (chains, factors)
        Degenerate factors are omitted.
    stability : (factors,)
        The smallest cosine between the mean loadings of two chains; NaN for a single chain.
    rhat : (factors,)
        The largest R-hat of each factor; NaN until `compute_diagnostics` sets it.
    """

    moments: list[RunningMoments]
    orders: Ints
    signs: Floats
    stability: Floats
    rhat: Floats

    def stack_means(self, name: str) -> Floats:
        """Return the aligned running mean `name` of each chain: (chains, factors, ...)."""
        aligned = []
        for moments, order, signs in zip(self.moments, self.orders, self.signs, strict=True):
            mean = moments.compute_mean(name)[order]
            if name == "correlation":
                mean = mean[:, order] * signs
            is_signed = name in ("loading", "score", "correlation")
            aligned.append(mean * signs[:, None] if is_signed else mean)
        return np.array(aligned)

    def pool_means(self, name: str) -> Floats:
        """Return the mean over all chains, with the factors as the last axis."""
        if name.endswith("noise_variance"):
            return np.mean([moments.compute_mean(name) for moments in self.moments], axis=0)
        return self.stack_means(name).mean(axis=0).T

    def select_factors(self, indices: Ints, signs: Floats | float = 1.0) -> ChainAlignment:
        """Return the alignment with the factors at `indices`, multiplied by `signs`."""
        return replace(
            self,
            orders=self.orders[:, indices],
            signs=self.signs[:, indices] * signs,
            stability=self.stability[indices],
            rhat=self.rhat[indices],
        )


def align_chains(moments: list[RunningMoments]) -> ChainAlignment:
    """Match the factors of all chains to those of the most central one, by their cosines."""
    n_regulators = moments[0].n_regulators
    directions = [each.compute_mean("loading").T for each in moments]
    directions = [each / np.linalg.norm(each, axis=0).clip(1e-300) for each in directions]
    candidates = []
    for reference in directions:
        matches = [match_factors(reference, each, n_regulators) for each in directions]
        matched = [
            each[:, order] * signs for each, (order, signs) in zip(directions, matches, strict=True)
        ]
        candidates.append((np.square(sum(matched)).sum(), matches, matched))
    _, matches, matched = max(candidates, key=lambda candidate: candidate[0])
    orders, signs = (np.array(part) for part in zip(*matches, strict=True))
    cosines = [compute_cosines(a, b) for index, a in enumerate(matched) for b in matched[:index]]
    stability = np.min(cosines, axis=0) if cosines else np.full(orders.shape[1], np.nan)
    alignment = ChainAlignment(moments, orders, signs, stability, np.full(len(stability), np.nan))
    is_omitted = is_degenerate(
        alignment.pool_means("score").T,
        alignment.pool_means("loading"),
        alignment.pool_means("noise_variance"),
        alignment.pool_means("inclusion") >= 0.5,
    )
    is_omitted[:n_regulators] = False
    return alignment.select_factors(np.flatnonzero(~is_omitted))


def compute_diagnostics(alignment: ChainAlignment) -> tuple[Diagnostics, ChainAlignment]:
    """Return the diagnostics of the whole fit, and `alignment` with the R-hat of each factor.

    Rank-normalised R-hat and the effective sample size cover the monitored quantities. The others
    have no trace, so they are covered by the variance between the means of the chains.
    """
    traces, inclusion = _stack_traces(alignment), alignment.stack_means("inclusion")
    is_reported = inclusion.mean(axis=0) >= 0.5
    is_monitored = is_reported[:, alignment.moments[0].monitored.variables]
    shared_rhat, ess = compute_worst_mixing(traces.shared)
    rhat = np.ones(len(is_reported))
    for draws, mask in (
        (traces.loadings, is_monitored),
        (traces.scores, np.ones(traces.scores.shape[2:], bool)),
        (traces.length_scales, np.ones(traces.length_scales.shape[2:], bool)),
    ):
        each_rhat, each_ess = compute_mixing(draws[..., mask], spiked=draws is traces.loadings)
        np.maximum.at(rhat, np.nonzero(mask)[0], each_rhat)
        ess = min(ess, each_ess.min(initial=np.inf))
    # A probability that hardly varies has a small error, however slowly it mixes.
    is_varying = traces.inclusion.std(axis=(0, 1)) > MAX_PROBABILITY_ERROR
    error = compute_probability_error(traces.inclusion[..., is_varying])
    if len(inclusion) > 1:
        loading_rhat = _compare_chain_means(alignment, "loading") * is_reported
        rhat = np.max(
            [rhat, *loading_rhat.T, _compare_chain_means(alignment, "score").max(axis=1)], 0
        )
        error = max(error, np.sqrt(inclusion.var(axis=0, ddof=1).max(initial=0) / len(inclusion)))
    disagreement = _describe_disagreement(alignment, rhat)
    max_rhat = float(rhat.max(initial=shared_rhat))
    diagnostics = Diagnostics(max_rhat, float(ess), float(error), disagreement)
    return diagnostics, replace(alignment, rhat=rhat)


def _stack_traces(alignment: ChainAlignment) -> TracePoint:
    """Return the aligned traces, each with the axes (chain, draw) in front."""
    first, (chain_count, n_factors) = alignment.moments[0], alignment.orders.shape
    size = chain_count, min(len(moments.trace) for moments in alignment.moments)
    shapes = [(n_factors, part.shape[1]) for part in first.trace[0][:-1]]
    shapes.append(first.trace[0].shared.shape)
    traces = TracePoint(*(np.empty((*size, *shape), np.float32) for shape in shapes))
    for chain, moments in enumerate(alignment.moments):
        *by_factor, shared = zip(*moments.trace[: size[1]], strict=True)
        traces.shared[chain] = shared
        for stacked, points in zip(traces[:-1], by_factor, strict=True):
            np.array(points).take(alignment.orders[chain], 1, stacked[chain], "clip")
    for signed in (traces.loadings, traces.scores):
        signed *= alignment.signs[:, None, :, None].astype(np.float32)
    return traces


def _compare_chain_means(alignment: ChainAlignment, name: str) -> Floats:
    """Return sqrt(1 + variance between chains / variance within chains), from running moments."""
    means = alignment.stack_means(name)
    within = (alignment.stack_means(f"{name}_square") - means**2).mean(axis=0)
    return np.sqrt(1 + means.var(axis=0, ddof=1) / np.maximum(within, 1e-12))


def _describe_disagreement(alignment: ChainAlignment, rhat: Floats) -> str:
    count = ((alignment.stability < MIN_MATCHING_COSINE) & (rhat > MAX_RHAT)).sum()
    if not count:
        return ""
    return (
        f"They are in different modes for {count} of the {len(rhat)} factors, and the result "
        "averages over these modes. factors() gives the stability and R-hat of each factor."
    )
