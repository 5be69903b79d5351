"""One sweep of the factor sampler over a table of Gaussian cells."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from slimbayes.factors.correlation_updates import update_score_precision
from slimbayes.factors.loading_updates import (
    draw_intercepts,
    sum_products,
    update_indicators,
    update_loadings,
    update_slab_variances,
    update_sparsity,
)
from slimbayes.factors.mixture_updates import update_factor
from slimbayes.factors.moves import rescale_factors, shift_scores
from slimbayes.factors.noise_updates import rescale_noise
from slimbayes.factors.score_updates import (
    compute_score_statistics,
    draw_scores,
    gather_block_likelihood,
)
from slimbayes.factors.shear_moves import apply_shear_moves
from slimbayes.factors.state import FactorData, FactorPrior, FactorState
from slimbayes.likelihoods.gaussian_mixture import MixtureTable
from slimbayes.numerics.arrays import Floats, Singles
from slimbayes.numerics.jit import jit_internal, jit_kernel
from slimbayes.numerics.references import pass_by_reference

# The probability that a sweep updates a factor's mixture, which is costly.
_MIXTURE_PROBABILITY = 0.34
# Below this `_compute_score_dependence`, only a proportion of the sweeps draws the scores jointly.
_STRONG_DEPENDENCE = 0.6


@pass_by_reference
class SweepOptions(NamedTuple):
    """The updates that a sweep makes in addition to the regressions on the scores."""

    update_scores: bool  # Draw the scores as independent across rows.
    shear_rounds: float  # The expected number of shear moves along each factor.
    slab_probability: float  # The probability of an update of the slab variances.
    min_conditional_variance: float  # See `rescale_noise`.
    noisy_densities: Singles  # See `tabulate_noisy_densities`.


@jit_internal
def _compute_score_dependence(gram: Floats) -> float:
    """Return the largest sum of squared partial correlations of a row's score with the others."""
    result = 0.0
    for j in range(len(gram)):
        total = 0.0
        for k in range(len(gram)):
            total += (j != k) * gram[j, k] * gram[j, k] / ((1 + gram[j, j]) * (1 + gram[k, k]))
        result = max(result, total)
    return result


@jit_internal
def _update_scores(
    rng: np.random.Generator,
    table: FactorData,
    mixtures: MixtureTable,
    state: FactorState,
    options: SweepOptions,
) -> None:
    """Update each factor with its mixture, and then all jointly if they are dependent."""
    n_factors, n_rows = state.scores.shape
    gram, linear = np.zeros((n_factors, n_factors)), np.zeros((n_factors, n_rows))
    compute_score_statistics(table, state, gram, linear)
    precision, target = np.empty((1, 1, n_rows)), np.empty((1, n_rows))
    has_mixtures = len(mixtures.log_prior) > 1
    for j in range(n_factors * has_mixtures):
        is_excluded = mixtures.log_prior[state.shape[j]] == -np.inf
        update_mixture = rng.random() < _MIXTURE_PROBABILITY or is_excluded
        # A literal 0 would compile a second copy of the kernel.
        gather_block_likelihood(table, state, gram, linear, j, 0 * j, precision, target)
        densities = options.noisy_densities
        update_factor(
            rng, mixtures, densities, state, j, precision[0, 0], target[0], update_mixture
        )
    if not has_mixtures or rng.random() * _STRONG_DEPENDENCE < _compute_score_dependence(gram):
        draw_scores(rng, table, state, gram, linear, 0.0)
    if len(state.score_precision):
        update_score_precision(rng, state)


@jit_kernel
def run_sweeps(
    rng: np.random.Generator,
    table: FactorData,
    prior: FactorPrior,
    mixtures: MixtureTable,
    state: FactorState,
    options: SweepOptions,
    count: int,
) -> None:
    """Make `count` sweeps, in place."""
    for _ in range(count):
        products = sum_products(rng, table, state)
        update_indicators(rng, state, products)
        update_loadings(rng, table, prior, state, products)
        update_sparsity(rng, table, prior, state)
        if rng.random() < options.slab_probability:
            update_slab_variances(rng, table, prior, state)
        if options.update_scores:
            for index in range(int(np.ceil(options.shear_rounds))):
                for k in range(len(state.scores)):
                    if index + rng.random() < options.shear_rounds:
                        apply_shear_moves(rng, state, products, k)
            shift_scores(rng, table, state)
            rescale_factors(rng, state)
        draw_intercepts(rng, table, state, products)
        if options.update_scores:
            _update_scores(rng, table, mixtures, state, options)
            if options.min_conditional_variance < np.inf:
                rescale_noise(rng, table, prior, state, options.min_conditional_variance)
