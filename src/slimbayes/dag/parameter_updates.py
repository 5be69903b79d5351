"""The parameters of the linear families, and the update of missing cells given them."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from slimbayes.dag.design_matrix import DesignMatrix
from slimbayes.likelihoods.gaussian_mixture import (
    MixtureTable,
    accept_proposal,
    draw_noise,
    interpolate_log_density,
)
from slimbayes.likelihoods.mixture_regression import RegressionPrior, fill_residual
from slimbayes.numerics.arrays import Floats, Ints
from slimbayes.numerics.jit import jit_kernel
from slimbayes.numerics.references import pass_by_reference

# The prior on the noise variance is nearly scale-free. A weight divided by the noise sd is
# Student t with 2 degrees of freedom.
REGRESSION_PRIOR = RegressionPrior(noise_shape=0.5, noise_rate=1e-10, slab_shape=1.0, slab_rate=1.0)
_PROPOSALS_PER_CELL = 2


@pass_by_reference
class Weights(NamedTuple):
    """The parameters of all equations. Matrices are [child, column]; the last is the intercept."""

    coef: Floats  # exactly 0 for an absent edge
    sd: Floats  # of the noise; 0 marks a family that must be reinitialised
    mixture_index: Ints  # of the noise distribution in the `MixtureTable`


def create_weights(variable_count: int, column_count: int) -> Weights:
    """Return uninitialised parameters. `column_count` excludes the intercept."""
    shape = variable_count, column_count + 1
    sd, mixture_index = np.zeros(variable_count), np.zeros(variable_count, np.int64)
    return Weights(np.zeros(shape), sd, mixture_index)


@jit_kernel
def impute_cells(
    rng: np.random.Generator, design: DesignMatrix, mixtures: MixtureTable, weights: Weights,
    missing_starts: Ints, missing_rows: Ints,
) -> None:  # fmt: skip
    """Update the missing cells of `design.columns` in place; see `NetworkData` for their layout.

    A cell enters its own equation and each child's, in its row and in the next `design.max_lag`
    rows. Metropolis-Hastings redraws the noise of one of them, solves for the cell, and accepts by
    the others. Equations are chosen by their precision for the cell.
    """
    columns, variable_count = design.columns, len(weights.sd)
    row_count, indices = columns.shape[1], np.empty(len(columns), np.int64)
    residual, slopes = np.empty((variable_count, row_count), np.float32), np.empty(len(columns))
    equations, lags = np.empty(len(columns), np.int64), np.empty(len(columns), np.int64)
    for column in range(len(columns)):
        indices[column] = column
    for j in range(variable_count):
        fill_residual(columns, columns[j], indices, weights.coef[j], weights.sd[j], residual[j])
    for j in range(variable_count):
        size = 0
        for lag in range(design.max_lag + 1):
            column = lag * variable_count + j
            for child in range(variable_count):
                slope = (child == column) - weights.coef[child, column]
                if slope != 0:
                    equations[size], lags[size] = child, lag
                    slopes[size], size = slope / weights.sd[child], size + 1
        for i in missing_rows[missing_starts[j] : missing_starts[j + 1]]:
            # The rows ascend, so no later cell has these terms either.
            while i + lags[size - 1] >= row_count:
                size -= 1
            # A cell set by an intervention has no equation; its prior is the standard normal.
            prior_precision = total = 1.0 - design.row_mask[design.pattern[j], i]
            for a in range(size):
                total += design.row_mask[design.pattern[equations[a]], i + lags[a]] * slopes[a] ** 2
            for _ in range(_PROPOSALS_PER_CELL):
                chosen, remainder = -1, total * rng.random() - prior_precision
                while remainder >= 0 and chosen < size - 1:
                    chosen += 1
                    mask = design.row_mask[design.pattern[equations[chosen]], i + lags[chosen]]
                    remainder -= mask * slopes[chosen] ** 2
                if chosen < 0:
                    change, log_ratio = rng.standard_normal() - columns[j, i], 0.0
                else:
                    noise = draw_noise(rng, mixtures, weights.mixture_index[equations[chosen]])
                    change = (noise - residual[equations[chosen], i + lags[chosen]]) / slopes[
                        chosen
                    ]
                    log_ratio = -prior_precision * change * (columns[j, i] + 0.5 * change)
                for a in range(size):
                    child, row = equations[a], i + lags[a]
                    if a != chosen and design.row_mask[design.pattern[child], row]:
                        index, value = weights.mixture_index[child], residual[child, row]
                        log_ratio -= interpolate_log_density(mixtures, index, value)
                        value = np.float32(value + slopes[a] * change)
                        log_ratio += interpolate_log_density(mixtures, index, value)
                if accept_proposal(rng, log_ratio):
                    for lag in range(min(design.max_lag + 1, row_count - i)):
                        columns[lag * variable_count + j, i + lag] += change
                    for a in range(size):
                        residual[equations[a], i + lags[a]] += slopes[a] * change
