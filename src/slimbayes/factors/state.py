"""The data, prior and state of the factor sampler, as tuples that kernels can read.

    x_ni = intercept[group_n, i] + sum_j a_ij z_jn + N(0, psi_i / w_n)
    a_ij = 0, or N(0, psi_i tau_ij) with probability alpha nu[view_i, j]
    1 / psi_i ~ Gamma;  1 / tau_ij ~ Gamma(slab_shape, r[view_i, j]);  nu ~ Beta;  flat intercepts
    r ~ Gamma(RATE_SHAPE, b);  b ~ Exponential(1), for each view and factor

The factors z_j are independent Gaussian mixtures, or jointly Gaussian with precision matrix
P ~ Wishart(factors + WISHART_EXTRA_DF, I / WISHART_SCALE).
"""

from __future__ import annotations

from typing import NamedTuple

from slimbayes.numerics.arrays import Floats, Ints, Singles
from slimbayes.numerics.references import pass_by_reference

RATE_SHAPE = 2.0
# The prior mean of the factors' covariance is I, and each correlation has density (1 - r^2)^1.5.
WISHART_EXTRA_DF, WISHART_SCALE = 4.0, 3.0


@pass_by_reference
class FactorData(NamedTuple):
    """A table of Gaussian cells, with 0 in the missing ones, and its weighted sums."""

    values: Singles  # x (rows, variables)
    row_weight: Floats  # w (rows,)
    squares: Floats  # (variables,): the sum of w x^2
    group: Ints  # (rows,)
    group_weight: Floats  # (groups,): the sum of w
    group_mean: Floats  # (groups, variables): the sum of w x, over `group_weight`
    missing_start: Ints  # Row n lacks missing_index[missing_start[n] : missing_start[n + 1]].
    missing_index: Ints
    view_index: Ints  # (variables,)
    extra_noise_shape: Floats  # (variables,): added to the shape of the prior on 1 / psi
    extra_noise_rate: Floats  # (variables,): added to its rate


@pass_by_reference
class FactorPrior(NamedTuple):
    """The hyperparameters. The first `n_fixed_odds` factors keep their initial prior odds."""

    noise_shape: float = 0.25
    noise_rate: float = 0.02
    slab_shape: float = 2.0
    max_inclusion: float = 0.5  # alpha
    sparsity_alpha: float = 1.0
    sparsity_beta: float = 1.0
    n_fixed_odds: int = 0


@pass_by_reference
class FactorState(NamedTuple):
    """The parameters of one chain. Rows are the last axis, so that loops over them vectorise."""

    scores: Floats  # z (factors, rows)
    loadings: Floats  # a (variables, factors)
    intercept: Floats  # (groups, variables)
    noise_variance: Floats  # psi (variables,)
    odds: Floats  # (variables, factors): the prior odds that a loading is not 0
    inclusion_probability: Singles  # (variables, factors): full conditional, in the last sweep
    sparsity: Floats  # nu (views, factors)
    slab: Floats  # tau (variables, factors)
    slab_rate: Floats  # r (views, factors)
    shape: Ints  # (factors,): indices into the `MixtureTable`
    label_precision: Singles  # (factors, rows): of the mixture component of each score
    label_mean: Singles  # (factors, rows)
    score_precision: Floats  # P (factors, factors); (0, 0) for independent factors


class Products(NamedTuple):
    """Weighted cross products of the imputed table and the scores, about their group means."""

    zz: Floats  # (factors, factors)
    xz: Floats  # (variables, factors)
    xx: Floats  # (variables,)
    group_mean: Floats  # (groups, variables): of the imputed table
