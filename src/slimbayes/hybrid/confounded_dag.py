"""The default posterior of `DAG` on a table that has failed the test of confounding."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

import numpy as np

from slimbayes.dag.bitsets import list_members, merge_overlapping, to_bitset
from slimbayes.data.labels import format_labels
from slimbayes.exceptions import Finding
from slimbayes.hybrid.dense_target import (
    convert_to_dense_sampler,
    create_dense_sampler,
    find_dense_fit,
)
from slimbayes.hybrid.pilot import LatentPilot
from slimbayes.hybrid.sparse_target import create_sparse_sampler
from slimbayes.mcmc.driver import run_chains
from slimbayes.numerics.arrays import Mask
from slimbayes.posterior import Posterior

# A pair is named if it shares a latent with at least this probability.
_MIN_NAMED_PROBABILITY = 0.1
_MAX_NAMED_SETS, _MAX_NAMES = 3, 6


def sample_with_latents(
    pilot: LatentPilot, is_searched: Mask, must_fit: bool = False
) -> Posterior | None:
    """Return None if no latent is competitive. Sparse ones are searched for at `is_searched`.

    With `must_fit`, also return None if the linear model fails its test given the latents.
    """
    if not is_searched.any():
        return None
    dense = find_dense_fit(pilot, must_fit)
    if must_fit and dense and dense.augmented.dependence.is_rejected:
        return None
    sampler: Any = dense and create_dense_sampler(pilot, dense)
    if sampler is None and (sparse := create_sparse_sampler(pilot, is_searched, must_fit)):
        sampler = convert_to_dense_sampler(pilot, sparse) or sparse
    if sampler is None or (must_fit and sampler.target.observed.dependence.is_rejected):
        return None
    run = run_chains(sampler, pilot.settings)
    posterior: Posterior = sampler.to_posterior(
        run, pilot.schema, pilot.dataset, pilot.settings.seed
    )
    return posterior


def describe_confounding(posterior: Posterior) -> Posterior:
    """Add a finding that names the variables with a latent, and offers `Hybrid`."""
    probability = posterior.summary["confounding_probability"].to_numpy()
    if probability.max() < _MIN_NAMED_PROBABILITY:
        return posterior
    is_probable = probability.max() >= 0.5
    pairs = np.argwhere(probability >= (0.5 if is_probable else _MIN_NAMED_PROBABILITY))
    sets = [list(list_members(each)) for each in merge_overlapping(map(to_bitset, pairs))]
    sets.sort(key=lambda members: -probability[members].max())
    named = "; and of ".join(
        f"{format_labels(posterior.schema.names[members], _MAX_NAMES)} (probability "
        f"{probability[members].max():.2f})"
        for members in sets[:_MAX_NAMED_SETS]
    )
    verb = "probably accounts" if is_probable else "may account"
    message = (
        f"A hidden common cause, or an error of measurement, {verb} for the dependence of {named}. "
        "The edge probabilities and weights allow for that. "
        "`Hybrid` (`slimbayes hybrid`) searches all variables, and gives loadings and scores."
    )
    finding = Finding("hidden_cause", message, "warning" if is_probable else "note")
    return replace(posterior, findings=(finding, *posterior.findings))
