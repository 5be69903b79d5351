"""An approximate log marginal likelihood, to select the number of factors and starting points.

It is the likelihood with the scores integrated out, less the Kullback-Leibler divergence of the
loadings' posterior from their prior. It would be a variational bound, except that the
non-Gaussianity of the factors is credited one factor at a time. No reported quantity uses it.
All functions need a model without an observation model; see `FactorModel.condition_on`.
"""

from __future__ import annotations

from dataclasses import dataclass, replace

import numpy as np
from scipy.linalg import eigh
from scipy.special import rel_entr

from slimbayes.factors.mixture_updates import MIN_PRECISION, draw_collapsed_labels
from slimbayes.factors.model import FactorChain, FactorModel
from slimbayes.factors.score_updates import compute_score_statistics, gather_block_likelihood
from slimbayes.factors.state import WISHART_EXTRA_DF, FactorData, FactorState
from slimbayes.numerics.arrays import Floats

# The penalty for the hyperparameters of a factor, in nats. It is small, since the bound already
# underestimates the evidence of weak factors.
_FACTOR_PENALTY = 1.0
# Above this lower bound on a log Bayes factor, in nats, the exact value is not computed.
_SUFFICIENT_BOUND = 20.0


@dataclass(frozen=True)
class EvidenceEstimate:
    """A chain, its evidence with a Monte Carlo error, and the means of its last few states."""

    chain: FactorChain
    evidence: float
    error: float
    scores: Floats
    loadings: Floats
    inclusion: Floats


def estimate_evidence(
    rng: np.random.Generator, model: FactorModel, chain: FactorChain, count: int, spacing: int
) -> EvidenceEstimate:
    """Advance `chain`, and average over `count` states that are `spacing` sweeps apart."""
    state, log_likelihoods = chain.state, []
    scores, (loadings, inclusion) = np.zeros(state.scores.shape), np.zeros((2, *state.odds.shape))
    for _ in range(count):
        model.advance(rng, chain, spacing)
        log_likelihoods.append(compute_log_likelihood(model, chain)[0])
        scores += state.scores / count
        loadings += state.loadings / count
        inclusion += state.inclusion_probability / count
    evidence = np.mean(log_likelihoods) - _compute_divergence(model, chain, inclusion).sum()
    error = np.std(log_likelihoods) / np.sqrt(max(count - 1, 1))
    return EvidenceEstimate(chain, float(evidence), float(error), scores, loadings, inclusion)


def compute_log_bayes_factors(model: FactorModel, fit: EvidenceEstimate) -> Floats:
    """Return the evidence that each factor adds, or a lower bound if that is large.

    Both terms of each difference come from one state, so it varies far less than the evidence.
    """
    state = fit.chain.state
    total, gains = compute_log_likelihood(model, fit.chain)
    divergence = _compute_divergence(model, fit.chain, fit.inclusion)
    # Without a factor, the noise variances would increase and recover about half of this term.
    ratio = state.loadings**2 * state.scores.var(axis=1) / state.noise_variance[:, None]
    values = gains - divergence - model.data.observed_count.sum(axis=0) @ (ratio - np.log1p(ratio))
    for j in model.n_regulators + np.flatnonzero(values[model.n_regulators :] < _SUFFICIENT_BOUND):
        loadings = state.loadings[:, j]
        reduced = state._replace(
            loadings=state.loadings * (np.arange(len(values)) != j),
            intercept=state.intercept + np.outer(compute_score_means(model, state)[j], loadings),
            noise_variance=state.noise_variance + loadings**2 * state.scores[j].var(),
        )
        loss = total - compute_log_likelihood(model, replace(fit.chain, state=reduced))[0]
        values[j] = min(loss, gains[j]) - divergence[j]
    return values


def compute_log_likelihood(model: FactorModel, chain: FactorChain) -> tuple[float, Floats]:
    """Return the log likelihood, up to a constant, and its decrease without each factor.

    Scores and intercepts are integrated out. This is exact for Gaussian factors and a complete
    table with equal row weights.
    """
    table, count = model.table, model.data.observed_count
    score_means = compute_score_means(model, chain.state)
    # The group means of the imputed table, which are 0 where no cell is missing.
    means = chain.state.intercept + (chain.state.loadings @ score_means).T
    means *= count < np.bincount(table.group)[:, None]
    state = chain.state._replace(intercept=np.ascontiguousarray(means))
    squares = table.squares + (model.data.observed_weight * means**2).sum(axis=0)
    residual_df = (count - (count > 0)).sum(axis=0)
    total = (
        -0.5 * (squares / state.noise_variance + residual_df * np.log(state.noise_variance)).sum()
    )
    if not chain.n_factors:
        return float(total), np.empty(0)

    prior_precision = state.score_precision if model.is_correlated else np.eye(chain.n_factors)
    linear, mean, variance, log_det = _compute_score_posterior(table, state, prior_precision)
    row_df = len(table.group) - len(means)
    total += 0.5 * ((mean * linear).sum() - row_df * log_det)

    # Savage-Dickey ratios, with the other factors integrated out as Gaussians.
    natural_mean = mean / variance
    variance_ratio = variance / np.linalg.inv(prior_precision).diagonal()[:, None]
    gains = 0.5 * ((natural_mean * mean).sum(axis=1) + row_df * np.log(variance_ratio).mean(axis=1))
    if not (model.has_mixtures or chain.gp):
        return float(total), gains
    precision = np.maximum(1 / variance - 1, 0)
    natural_mean += precision * score_means[:, table.group]
    excess = np.array(
        [
            _integrate_factor(model, chain, j, precision[j], natural_mean[j])
            for j in range(len(mean))
        ]
    )
    excess -= 0.5 * (natural_mean**2 * variance + np.log(variance)).sum(axis=1)
    return float(total + excess.sum()), gains + excess


def compute_score_means(model: FactorModel, state: FactorState) -> Floats:
    """Return the weighted mean scores, with shape (factors, groups)."""
    table = model.table
    sums = [np.bincount(table.group, table.row_weight * scores) for scores in state.scores]
    return np.reshape(sums, (-1, len(state.intercept))) / table.group_weight


def _compute_score_posterior(
    table: FactorData, state: FactorState, prior_precision: Floats
) -> tuple[Floats, Floats, Floats, float]:
    """Return the linear term, mean and marginal variance (factors, rows) of Gaussian scores.

    The last value is the mean over rows of log det(posterior precision / prior precision).
    """
    size, n_rows = state.scores.shape
    gram, linear = np.zeros((size, size)), np.zeros((size, n_rows))
    compute_score_statistics(table, state, gram, linear)
    if not len(table.missing_index):
        eigenvalues, axes = eigh(gram, prior_precision)
        shrinkage = 1 / (1 + np.outer(eigenvalues, table.row_weight))
        linear *= table.row_weight
        mean = axes @ (shrinkage * (axes.T @ linear))
        return linear, mean, axes**2 @ shrinkage, float(-np.log(shrinkage).sum() / n_rows)
    lower, target = np.zeros((size, size, n_rows)), np.empty((size, n_rows))
    gather_block_likelihood(table, state, gram, linear, 0, 0, lower, target)
    lower = lower.transpose(2, 0, 1)
    precision = lower + np.tril(lower, -1).transpose(0, 2, 1) + prior_precision
    covariance = np.linalg.inv(precision)
    log_det = np.linalg.slogdet(precision)[1].mean() - np.linalg.slogdet(prior_precision)[1]
    mean = (covariance @ target.T[..., None])[..., 0].T
    return target, mean, np.einsum("naa->an", covariance), float(log_det)


def _integrate_factor(
    model: FactorModel, chain: FactorChain, j: int, precision: Floats, linear: Floats
) -> float:
    """Return log E exp(sum(linear z - precision z^2 / 2)) under the prior of factor j."""
    if chain.gp is not None:
        return chain.gp.compute_evidence(j, precision, linear)
    precision = np.maximum(precision, MIN_PRECISION)
    estimate, labels = linear / precision, np.empty(len(linear), np.int32)
    singles = precision.astype(np.float32), estimate.astype(np.float32)
    shape = chain.state.shape[j]
    log_integral = draw_collapsed_labels(np.uint32(0), model.mixtures, shape, *singles, labels)
    return log_integral + 0.5 * float(linear @ estimate)


def _compute_divergence(model: FactorModel, chain: FactorChain, inclusion: Floats) -> Floats:
    """Return for each factor the divergence of its parameters' posterior from their prior."""
    inclusion, view, state = np.minimum(inclusion, 1.0), model.table.view_index, chain.state
    view_means = np.array([inclusion[view == each].mean(axis=0) for each in range(view.max() + 1)])
    expected = np.minimum(view_means, model.prior.max_inclusion)[view]
    with np.errstate(divide="ignore"):
        expected[:, : model.n_regulators] = 1 / (1 + 1 / model.link_odds)
    expected = np.clip(expected, 1e-12, 1 - 1e-12)
    indicators = rel_entr(inclusion, expected) + rel_entr(1 - inclusion, 1 - expected)
    n_rows, typical_slab = len(model.table.group), state.slab_rate / model.prior.slab_shape
    magnitudes = 0.5 * (np.log1p(n_rows * typical_slab)[view] * inclusion).sum(axis=0)
    divergence: Floats = indicators.sum(axis=0) + magnitudes + _FACTOR_PENALTY * len(view_means)
    if model.is_correlated:
        divergence += 0.25 * (chain.n_factors - 1) * np.log1p(n_rows / (WISHART_EXTRA_DF + 2))
    return divergence
