"""Convergence diagnostics of the exported quantities that depend on the latents."""

from __future__ import annotations

import numpy as np

from slimbayes.dag.base_sampler import MIN_MONITORED_PROBABILITY
from slimbayes.hybrid.posterior import (
    AlignedLatents,
    ScoreSums,
    align_latents,
    compute_confounding_probability,
    compute_score_moments,
    find_probable_latents,
)
from slimbayes.hybrid.state import GibbsState
from slimbayes.mcmc.diagnostics import Diagnostics, compute_probability_error, compute_worst_mixing
from slimbayes.mcmc.driver import Draw, stack_draws


def diagnose_latents(
    draws: list[list[Draw]], gibbs_state: GibbsState, sums: list[ScoreSums]
) -> Diagnostics:
    """Return the worst diagnostics of the aligned latents, the noise sds and the intercepts.

    All probabilities are monitored; loadings, scores and length scales only if they are probable.
    """
    latents = align_latents(draws, gibbs_state)
    loading = (latents.draws["loading"] * latents.draws["score_scale"]).to_numpy()
    probability = (loading != 0).mean(axis=(0, 1))
    is_probable = find_probable_latents(probability)
    traces = [
        loading[..., probability >= 0.5],
        latents.draws["noise_sd"].to_numpy(),
        stack_draws(draws, "intercept"),
    ]
    if "length_scale" in latents.draws:
        traces.append(latents.draws["length_scale"].to_numpy()[..., is_probable])
    rhat, ess = compute_worst_mixing(np.concatenate(traces, axis=2), spiked=True)
    score_rhats = [
        _compute_score_rhat(latents, sums, k) for k in np.flatnonzero(is_probable).tolist()
    ]

    is_child = stack_draws(draws, "loading") != 0
    is_monitored = compute_confounding_probability(is_child) > MIN_MONITORED_PROBABILITY
    first, second = np.nonzero(np.triu(is_monitored, 1))
    indicators = [
        (is_child[:, :, first] & is_child[:, :, second]).any(axis=3),
        loading[..., probability > MIN_MONITORED_PROBABILITY] != 0,
    ]
    error = compute_probability_error(np.concatenate(indicators, axis=2))
    return Diagnostics(float(np.max([rhat, *score_rhats])), ess, error)


def _compute_score_rhat(latents: AlignedLatents, sums: list[ScoreSums], factor: int) -> float:
    """Return R-hat of a latent's scores, from the chains' running moments pooled over rows."""
    chains = zip(sums, latents.identifiers[..., factor], latents.signs[..., factor], strict=True)
    moments = np.array([
        compute_score_moments([chain_sums], identifiers, signs)
        for chain_sums, identifiers, signs in chains
        if (identifiers != 0).any()
    ])  # fmt: skip
    if len(moments) < 2:
        return 1.0
    between, within = moments[:, 0].var(axis=0, ddof=1).mean(), moments[:, 1].mean()
    return float(np.sqrt(1 + between / max(within, 1e-12)))
