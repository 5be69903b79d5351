"""The prior over graphs, expressed as a penalty in nats for each edge."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from slimbayes.dag.design_matrix import GROUP, DesignMatrix
from slimbayes.numerics.arrays import Floats, Ints
from slimbayes.numerics.jit import jit_force_inline, jit_kernel, jit_no_refcount
from slimbayes.numerics.references import pass_by_reference

# The penalty of a required edge: it exceeds any log likelihood, yet sums keep their precision.
REQUIRED = -1e9
# Edge classes. A GIVEN edge has a fixed prior probability; the other two have a learned density.
GIVEN, EDGE, SHIFT = 0, 1, 2


@pass_by_reference
class EdgePrior(NamedTuple):
    """An edge's penalty is `fixed_penalty` plus the negative log prior odds of its class.

    `fixed_penalty` includes half the log of the row count, the BIC term of the edge's weight.
    Matrices are [child, parent].
    """

    fixed_penalty: Floats  # infinite if the edge is forbidden, REQUIRED if it is required
    edge_class: NDArray[np.int8]
    class_sizes: Floats  # the number of possible edges in each class
    typical_penalty: float  # the total penalty of an edge in a sparse graph
    inverse_temperature: float  # the factor on the log likelihood


def build_edge_prior(design: DesignMatrix, prior_probability: Floats) -> EdgePrior:
    """`prior_probability` is [measured source, target], and NaN where the density is learned."""
    variable_count, column_count = len(design.pattern), len(design.kind)
    probability = np.full((variable_count, column_count), np.nan)
    probability[:, : len(prior_probability)] = prior_probability.T
    # An edge is estimable only if both ends vary over the rows of the child's equation.
    varies = np.diagonal(design.covariance, axis1=1, axis2=2)[design.pattern] > 1e-9
    probability[~(varies & np.diagonal(varies)[:, None]) & (probability != 1)] = 0

    is_learned = np.isnan(probability)
    edge_class = np.where(design.term == GROUP, SHIFT, EDGE) * is_learned
    with np.errstate(divide="ignore"):
        penalty = np.log1p(-probability) - np.log(probability)
    penalty[is_learned] = 0
    penalty += 0.5 * np.log(np.maximum(design.row_count[design.pattern], 1))[:, None]
    penalty[probability == 1] = REQUIRED
    class_sizes = np.bincount(edge_class.ravel(), minlength=3).astype(float)
    typical_penalty = float(np.log(np.sqrt(design.columns.shape[1]) * max(1, variable_count / 2)))
    return EdgePrior(penalty, edge_class.astype(np.int8), class_sizes, typical_penalty, 1.0)


def temper_likelihood(edge_prior: EdgePrior, inverse_temperature: float) -> EdgePrior:
    """Return the prior under which each row counts as `inverse_temperature` rows."""
    change = 0.5 * np.log(inverse_temperature / edge_prior.inverse_temperature)
    return edge_prior._replace(
        fixed_penalty=edge_prior.fixed_penalty + change, inverse_temperature=inverse_temperature
    )


@jit_force_inline
def compute_edge_penalty(
    edge_prior: EdgePrior, neg_log_prior_odds: Floats, child: int, parent: int
) -> float:
    """Return the penalty of one edge, without the in-degree term."""
    class_penalty = neg_log_prior_odds[edge_prior.edge_class[child, parent]]
    penalty: float = edge_prior.fixed_penalty[child, parent] + class_penalty
    return penalty


@jit_force_inline
def compute_in_degree_penalty(edge_prior: EdgePrior, row_count: float, in_degree: int) -> float:
    """Return the small-sample penalty of the parent that raises a family to `in_degree`.

    It depends on the in-degree alone, so Markov-equivalent graphs have equal penalties.
    """
    degrees_of_freedom = row_count - in_degree - 1
    if degrees_of_freedom > 0:
        return edge_prior.typical_penalty * (in_degree + 1) / degrees_of_freedom
    return 1e6


@jit_no_refcount
def compute_penalized_score(
    edge_prior: EdgePrior, neg_log_prior_odds: Floats, row_count: float, child: int, parents: Ints,
    score: float,
) -> float:  # fmt: skip
    """Return the term of the log posterior of a family whose local score is `score`."""
    score *= edge_prior.inverse_temperature
    for a in range(len(parents)):
        score -= compute_edge_penalty(edge_prior, neg_log_prior_odds, child, parents[a])
        score -= compute_in_degree_penalty(edge_prior, row_count, a + 1)
    return score


@jit_kernel
def draw_class_odds(
    rng: np.random.Generator, class_sizes: Floats, edge_counts: Ints, neg_log_prior_odds: Floats
) -> None:
    """Draw each class's density from its Beta posterior, and store its negative log odds."""
    for c in range(1, len(class_sizes)):
        absent = rng.standard_gamma(1 + class_sizes[c] - edge_counts[c])
        neg_log_prior_odds[c] = np.log(absent / rng.standard_gamma(1 + edge_counts[c]))
