"""Forward selection of the number of factors, on a table of Gaussian cells.

A Gibbs sampler does not create a factor with many loadings. So a pilot chain adds components of
its residuals, rotates them, and keeps the factors whose log Bayes factor is positive.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from slimbayes.factors.candidates import compute_components, iter_candidates, rotate_scores
from slimbayes.factors.degeneracy import is_degenerate
from slimbayes.factors.evidence import (
    EvidenceEstimate,
    compute_log_bayes_factors,
    estimate_evidence,
)
from slimbayes.factors.model import MAX_NARROW_VARIABLES, FactorModel
from slimbayes.numerics.arrays import Floats, Mask

_BURN_IN_SWEEPS, _EVALUATION_COUNT = 12, 4
# A log Bayes factor that is smaller in absolute value is estimated again, up to _MAX_ESTIMATES.
_DECISIVE_LOG_BAYES_FACTOR, _MAX_ESTIMATES = 12.0, 4
# Past Ledermann's bound, a factor is identified only by non-Gaussianity, whose evidence a short
# chain underestimates. The threshold is lowered by this many nats.
_LEDERMANN_ALLOWANCE = 4.0
_MIN_INCLUSION = 0.8


@dataclass(frozen=True)
class Selection:
    """A fit, and the kind of rotation that led to it."""

    fit: EvidenceEstimate
    rotation: str


def select_factors(
    rng: np.random.Generator, model: FactorModel, scores: Floats, rotation: str, max_count: int
) -> Selection:
    """Drop the unsupported factors of `scores`, then add supported ones, up to `max_count`."""
    fit = prune_factors(rng, model, scores, 0)
    assert fit is not None
    current = Selection(fit, rotation)
    while (size := current.fit.chain.n_factors) < max_count:
        for candidate in _iter_extensions(rng, model, current.fit, max_count - size):
            trial = _select_best_trial(rng, model, current, candidate)
            if trial and _is_better(model, trial.fit, current.fit, model.is_narrow(len(candidate))):
                current = _extend_burn_in(rng, model, trial)
                break
        else:
            break
    return current


def prune_factors(
    rng: np.random.Generator, model: FactorModel, scores: Floats, min_count: int
) -> EvidenceEstimate | None:
    """Drop factors until all are supported. Return None if fewer than `min_count` would remain."""
    while len(scores) >= min_count:
        fit, values = _estimate_support(rng, model, scores)
        if (values > 0).all():
            return fit
        # Neither of two copies of a factor is supported, so only the worse half is dropped.
        scores = fit.scores[values > np.median(values[values <= 0])]
    return None


def run_short_chain(
    rng: np.random.Generator,
    model: FactorModel,
    scores: Floats,
    burn_in: int = _BURN_IN_SWEEPS,
    evaluation_count: int = _EVALUATION_COUNT,
) -> EvidenceEstimate:
    """Start a chain from `scores`, and estimate its evidence after `burn_in` sweeps."""
    chain = model.create_chain(rng, scores)
    model.advance(rng, chain, burn_in * (len(scores) > 0))
    spacing = 3 if model.is_narrow(len(scores)) and not model.design else 1
    count = evaluation_count if len(scores) else _EVALUATION_COUNT
    return estimate_evidence(rng, model, chain, count, spacing)


def find_degenerate_factors(model: FactorModel, fit: EvidenceEstimate) -> Mask:
    """Mark the unnamed factors that `is_degenerate` excludes."""
    noise_variance, is_present = fit.chain.state.noise_variance, fit.inclusion >= _MIN_INCLUSION
    result = is_degenerate(fit.scores, fit.loadings, noise_variance, is_present)
    result[: model.n_regulators] = False
    return result


def exceeds_ledermann_bound(variable_count: int, factor_count: int) -> bool:
    """Return whether that many dense factors have more parameters than the covariance has."""
    return max(variable_count - factor_count, 0) ** 2 < variable_count + factor_count


def _iter_extensions(
    rng: np.random.Generator, model: FactorModel, fit: EvidenceEstimate, max_new: int
) -> Iterator[Floats]:
    """Yield initial scores of fits with more factors."""
    for scores in iter_candidates(rng, model, fit, max_new):
        yield np.vstack([fit.scores, scores])
    # With few variables the noise can absorb a factor, which then leaves no residual correlation.
    size = fit.chain.n_factors
    if size and model.is_narrow(size + 1) and not model.n_regulators:
        yield compute_components(rng, model.table.values, size + 1)[0]


def _is_better(
    model: FactorModel, trial: EvidenceEstimate, fit: EvidenceEstimate, is_narrow: bool
) -> bool:
    gain, error = trial.evidence - fit.evidence, trial.error + fit.error
    if exceeds_ledermann_bound(*trial.loadings.shape) and model.has_mixtures:
        return gain > -_LEDERMANN_ALLOWANCE
    # With many variables the evidence is noisy, and the factors' Bayes factors are more reliable.
    return gain > (error if is_narrow or model.is_correlated else -4 * error)


def _select_best_trial(
    rng: np.random.Generator, model: FactorModel, current: Selection, scores: Floats
) -> Selection | None:
    """Fit each rotation of `scores`. Return the best that has more factors than `current`."""
    starts, size = {current.rotation: scores}, current.fit.chain.n_factors
    needs_rotation = model.is_narrow(len(scores)) or len(scores) > size + 1
    if needs_rotation and len(scores) - model.n_regulators > 1:
        kinds = ["oblique" if model.is_correlated else "sparse"]
        kinds += ["independent"] * model.has_mixtures
        starts = {kind: rotate_scores(model, current.fit, scores, kind) for kind in kinds}
    fits = {kind: prune_factors(rng, model, start, size + 1) for kind, start in starts.items()}
    trials = [Selection(fit, kind) for kind, fit in fits.items() if fit]
    return max(trials, key=lambda trial: trial.fit.evidence, default=None)


def _extend_burn_in(
    rng: np.random.Generator, model: FactorModel, selection: Selection
) -> Selection:
    """With few variables a chain converges slowly, which would favour the next, older trial."""
    if len(model.table.squares) > MAX_NARROW_VARIABLES:
        return selection
    model.advance(rng, selection.fit.chain, 3 * _BURN_IN_SWEEPS)
    fit = estimate_evidence(rng, model, selection.fit.chain, _EVALUATION_COUNT, 3)
    return Selection(fit, selection.rotation)


def _estimate_support(
    rng: np.random.Generator, model: FactorModel, scores: Floats
) -> tuple[EvidenceEstimate, Floats]:
    """Return a short chain from `scores`, and the log Bayes factor of each of its factors."""
    fit, estimates = run_short_chain(rng, model, scores), []
    while True:
        estimates.append(compute_log_bayes_factors(model, fit))
        values = np.mean(estimates[-3:], axis=0)
        values[find_degenerate_factors(model, fit)] = -np.inf
        values[: model.n_regulators] = np.inf
        if len(estimates) == _MAX_ESTIMATES or (np.abs(values) > _DECISIVE_LOG_BAYES_FACTOR).all():
            return fit, values
        fit = estimate_evidence(rng, model, fit.chain, _EVALUATION_COUNT, 3)
