"""The kernel that adds one draw to the running moments of a chain."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from slimbayes.factors.state import FactorState
from slimbayes.numerics.arrays import Floats, Ints, Singles
from slimbayes.numerics.jit import jit_kernel
from slimbayes.numerics.linalg import compute_dot
from slimbayes.numerics.references import pass_by_reference

# Without exact zeros, a loading counts as present above this fraction of its variable's sd.
LOADING_THRESHOLD = 0.1


@pass_by_reference
class Sums(NamedTuple):
    """Sums over aligned draws whose scores have mean 0 and variance 1."""

    loading: Floats  # (factors, variables)
    loading_square: Floats
    inclusion: Floats
    present: Floats
    score: Floats  # (factors, rows)
    score_square: Floats
    correlation: Floats  # (factors, factors)
    noise_variance: Floats  # (variables,)
    row_noise_variance: Floats  # (rows,)


@pass_by_reference
class AlignedDraw(NamedTuple):
    """The factors of a state, put in `order` and transformed to ``(signs z - center) / scale``."""

    order: Ints
    signs: Floats
    center: Floats
    scale: Floats
    loadings: Singles  # (factors, variables)
    inclusion: Singles
    scores: Floats  # (factors, rows)
    intercept: Singles  # (groups, variables)


@jit_kernel
def accumulate_draw(
    state: FactorState, noise_variance: Floats, is_dense: bool, draw: AlignedDraw, sums: Sums
) -> None:
    """Fill `draw` from `state`, given its order and signs, and add it to `sums`."""
    (n_factors, n_rows), n_variables = state.scores.shape, len(noise_variance)
    variance = np.empty(n_variables)
    for i in range(n_variables):
        variance[i] = noise_variance[i]
        sums.noise_variance[i] += noise_variance[i]
        for group in range(len(state.intercept)):
            draw.intercept[group, i] = state.intercept[group, i]
    for j in range(n_factors):
        source, sign, scores, loadings = (
            draw.order[j],
            draw.signs[j],
            draw.scores[j],
            draw.loadings[j],
        )
        center = 0.0
        for row in range(n_rows):
            center += state.scores[source, row]
        center /= n_rows
        for row in range(n_rows):
            scores[row] = state.scores[source, row] - center
        scale = max(np.sqrt(compute_dot(scores, scores, n_rows) / n_rows), 1e-12)
        draw.center[j], draw.scale[j], multiplier = sign * center, scale, sign / scale
        for row in range(n_rows):
            scores[row] = score = multiplier * scores[row]
            sums.score[j, row] += score
            sums.score_square[j, row] += score * score
        for i in range(n_variables):
            loadings[i] = sign * scale * state.loadings[i, source]
            draw.inclusion[j, i] = state.inclusion_probability[i, source]
        for group in range(len(state.intercept)):
            for i in range(n_variables):
                draw.intercept[group, i] += center * multiplier * loadings[i]
        for other in range(j + 1):
            correlation = compute_dot(scores, draw.scores[other], n_rows) / n_rows
            sums.correlation[j, other] += correlation
            sums.correlation[other, j] = sums.correlation[j, other]
            for i in range(n_variables * is_dense):
                variance[i] += (
                    (1 + (other < j)) * correlation * loadings[i] * draw.loadings[other, i]
                )
    for j in range(n_factors):
        loadings, inclusion = draw.loadings[j], draw.inclusion[j]
        for i in range(n_variables * is_dense):
            inclusion[i] = loadings[i] * loadings[i] > LOADING_THRESHOLD**2 * variance[i]
        for i in range(n_variables):
            loading = np.float64(loadings[i])
            sums.loading[j, i] += loading
            sums.loading_square[j, i] += loading * loading
        for i in range(n_variables):
            sums.inclusion[j, i] += inclusion[i]
            sums.present[j, i] += loadings[i] != 0
