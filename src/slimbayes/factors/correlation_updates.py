"""Updates for jointly Gaussian factors, whose precision matrix P has a Wishart prior."""

from __future__ import annotations

import numpy as np

from slimbayes.factors.state import WISHART_EXTRA_DF, WISHART_SCALE, FactorState
from slimbayes.numerics.jit import jit_internal
from slimbayes.numerics.linalg import compute_dot, factorize_cholesky, solve_upper


@jit_internal
def update_score_precision(rng: np.random.Generator, state: FactorState) -> None:
    """Draw P from its Wishart full conditional, by Bartlett's decomposition."""
    scores, (size, n_rows) = state.scores, state.scores.shape
    scatter, column = np.empty((size, size)), np.empty(size)
    for a in range(size):
        for b in range(a + 1):
            scatter[a, b] = compute_dot(scores[a], scores[b], n_rows) + WISHART_SCALE * (a == b)
    factorize_cholesky(scatter, size)
    state.score_precision[:] = 0.0
    for k in range(size):
        for a in range(size):
            column[a] = rng.standard_normal() if a > k else 0.0
        column[k] = np.sqrt(2 * rng.standard_gamma(0.5 * (size + WISHART_EXTRA_DF + n_rows - k)))
        solve_upper(scatter, column, size)
        for a in range(size):
            for b in range(size):
                state.score_precision[a, b] += column[a] * column[b]


@jit_internal
def set_conditional_prior(state: FactorState, j: int) -> None:
    """Store the prior of factor j given the other factors as its label precision and mean."""
    precision, mean = state.score_precision[j], state.label_mean[j]
    state.label_precision[j], mean[:] = precision[j], 0.0
    for other in range(len(precision)):
        if other != j:
            slope, scores = -precision[other] / precision[j], state.scores[other]
            for row in range(len(mean)):
                mean[row] += slope * scores[row]
