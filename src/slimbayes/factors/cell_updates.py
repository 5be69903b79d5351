"""The kernels that turn observed cells into the Gaussian cells that a sweep conditions on.

An interval cell gets a draw of its latent value. An exact cell may be an outlier: its noise has
variance kappa psi / w for some kappa > 1. That noise is the sum of the usual noise and an offset
of variance (kappa - 1) psi / w, which is drawn and subtracted. Given the scores, the variables are
independent, so they are updated one at a time, in loops over the rows.
"""

from __future__ import annotations

import math
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from slimbayes.factors.normal_approximations import approximate_cdf, approximate_quantile
from slimbayes.factors.random_numbers import draw_key
from slimbayes.factors.state import FactorData
from slimbayes.likelihoods.gaussian_mixture import approximate_exp, f32, hash_to_uniform
from slimbayes.likelihoods.truncated_normal import draw_truncated_normal
from slimbayes.numerics.arrays import Floats, Ints, Mask, Singles
from slimbayes.numerics.jit import jit_internal, jit_kernel
from slimbayes.numerics.references import pass_by_reference

# Columns of the table that are copied together: one cache line of each row.
BLOCK_VARIABLES = 16
# An interval that lies farther than this from the mean, in standard deviations, is drawn by
# rejection, because the relative error of `approximate_cdf` increases in the tails.
_MAX_INVERSION_DISTANCE = 3.5


@pass_by_reference
class Observations(NamedTuple):
    """The observed cells, in the units of the centred table."""

    is_exact: Mask  # (variables,)
    position: Ints  # (variables,): the index into `values`, or else into `lower` and `upper`
    values: Singles  # (exact variables, rows)
    lower: Singles  # (other variables, rows)
    upper: Singles
    missing_start: Ints  # Variable i lacks missing_rows[missing_start[i] : missing_start[i + 1]].
    missing_rows: Ints


@pass_by_reference
class CellUpdate(NamedTuple):
    """The parameters that the cells depend on, and the workspace of one pass over the variables."""

    scores: Singles  # (factors, rows)
    loadings: Floats
    intercept: Floats
    noise_variance: Floats
    covariates: Singles  # (covariates, rows)
    covariate_effect: Floats
    component_probability: Floats  # (variables, 3)
    component_prior: Floats  # (3,); empty without outliers
    component_variance: Floats  # (3,): kappa
    fixed_noise_shape: Floats  # (variables,): the extra noise shape and rate without outliers
    root_weight: Singles  # (rows,): sqrt(w)
    columns: Singles  # (BLOCK_VARIABLES, rows)
    mean: Singles  # (rows,)
    squares: Singles  # (rows,): the squared standardised residuals of one variable
    labels: NDArray[np.int32]  # (rows,): the noise components of one variable
    row_squares: Floats  # (rows,): the sum of `squares` over the variables
    outlier_start: Ints  # (variables + 1,): as `missing_start`, for the next two fields
    outlier_rows: NDArray[np.int32]
    outlier_squares: Singles  # offset^2 / (kappa - 1)


@jit_internal
def _add_combination(coefficients: Floats, rows: Singles, out: Singles) -> None:
    """Add ``coefficients @ rows`` to `out`, four rows in each pass."""
    size = len(coefficients)
    for j in range(0, size - 3, 4):
        a, b = f32(coefficients[j]), f32(coefficients[j + 1])
        c, d = f32(coefficients[j + 2]), f32(coefficients[j + 3])
        for t in range(len(out)):
            out[t] += a * rows[j, t] + b * rows[j + 1, t] + c * rows[j + 2, t] + d * rows[j + 3, t]
    for j in range(size - size % 4, size):
        a = f32(coefficients[j])
        for t in range(len(out)):
            out[t] += a * rows[j, t]


@jit_internal
def _add_covariate_effects(update: CellUpdate, i: int, sign: float, out: Singles) -> None:
    for covariate in range(len(update.covariates)):
        effect = f32(sign * update.covariate_effect[covariate, i])
        for row in range(len(out)):
            out[row] += effect * update.covariates[covariate, row]


@jit_kernel
def fill_fitted_values(table: FactorData, update: CellUpdate, i: int) -> None:
    """Set `update.mean` to the fitted values of variable i, with the covariate effects."""
    mean, intercept = update.mean, f32(update.intercept[0, i])
    for row in range(len(mean)):
        mean[row] = intercept
    for row in range(len(mean) if len(update.intercept) > 1 else 0):
        mean[row] = update.intercept[np.uint32(table.group[row]), i]
    _add_combination(update.loadings[i], update.scores, mean)
    _add_covariate_effects(update, i, 1.0, mean)


@jit_internal
def _draw_latent_values(
    rng: np.random.Generator,
    update: CellUpdate,
    lower: Singles,
    upper: Singles,
    i: int,
    reflection_probability: float,
    out: Singles,
) -> None:
    """Replace the latent values in `out` with truncated normal draws, by inversion.

    With `reflection_probability`, a value at quantile u of its conditional distribution moves to
    quantile 1 - u instead. That is overrelaxation, and preserves the distribution too.
    """
    mean, levels, root_weight = update.mean, update.squares, update.root_weight
    inverse_sd, key, other_key = f32(update.noise_variance[i] ** -0.5), draw_key(rng), draw_key(rng)
    reflection_level, tail_count = f32(reflection_probability), 0
    # Where high > -low, the interval is mirrored, since the lower tail is more precise.
    for t in range(len(out) if reflection_probability > 0 else 0):
        scale = root_weight[t] * inverse_sd
        low, high = (lower[t] - mean[t]) * scale, (upper[t] - mean[t]) * scale
        levels[t] = approximate_cdf((mean[t] - out[t] if high > -low else out[t] - mean[t]) * scale)
    for t in range(len(out)):
        scale = root_weight[t] * inverse_sd
        low, high = (lower[t] - mean[t]) * scale, (upper[t] - mean[t]) * scale
        low_level, high_level = approximate_cdf(min(low, -high)), approximate_cdf(min(high, -low))
        level = low_level + hash_to_uniform(key, t) * (high_level - low_level)
        reflected = low_level + high_level - levels[t]
        levels[t] = reflected if hash_to_uniform(other_key, t) < reflection_level else level
    for t in range(len(out)):
        scale = root_weight[t] * inverse_sd
        low, high = (lower[t] - mean[t]) * scale, (upper[t] - mean[t]) * scale
        quantile = approximate_quantile(levels[t])
        residual = min(max(-quantile if high > -low else quantile, low), high)
        out[t], levels[t] = mean[t] + residual / scale, residual * residual
        tail_count += min(high, -low) < f32(-_MAX_INVERSION_DISTANCE)
    for t in range(len(out) if tail_count else 0):
        scale = root_weight[t] * inverse_sd
        low, high = (lower[t] - mean[t]) * scale, (upper[t] - mean[t]) * scale
        if min(high, -low) < f32(-_MAX_INVERSION_DISTANCE):
            exact = draw_truncated_normal(rng, np.float64(low), np.float64(high))
            out[t], levels[t] = mean[t] + exact / scale, exact * exact


@jit_internal
def _draw_components(rng: np.random.Generator, update: CellUpdate, i: int, values: Singles) -> None:
    """Draw the noise component of each exact cell."""
    mean, squares, labels, key = update.mean, update.squares, update.labels, draw_key(rng)
    kappa, probability = update.component_variance, update.component_probability[i]
    narrow, middle = f32(probability[0]), f32(probability[1] / math.sqrt(kappa[1]))
    wide, precision = f32(probability[2] / math.sqrt(kappa[2])), f32(1 / update.noise_variance[i])
    narrow_rate, middle_rate = f32(0.5 / kappa[2] - 0.5), f32(0.5 / kappa[2] - 0.5 / kappa[1])
    for t in range(len(values)):
        residual = (values[t] - mean[t]) * update.root_weight[t]
        squares[t] = precision * residual * residual
    for t in range(len(values)):
        outlier = wide + middle * approximate_exp(middle_rate * squares[t])
        total = outlier + narrow * approximate_exp(narrow_rate * squares[t])
        level = hash_to_uniform(key, t) * total
        labels[t] = np.int32(level <= wide) + np.int32(level <= outlier)


@jit_internal
def _subtract_outlier_offsets(
    rng: np.random.Generator,
    table: FactorData,
    update: CellUpdate,
    i: int,
    observed_count: int,
    values: Singles,
) -> None:
    """Draw and record the offsets, and then draw the probabilities of the components."""
    first = end = update.outlier_start[i]
    for row in range(len(values)):
        update.outlier_rows[end] = row
        end += update.labels[row] > 0
    noise_variance, wide_count = update.noise_variance[i], 0
    for index in range(first, end):
        row = update.outlier_rows[index]
        kappa, weight = update.component_variance[update.labels[row]], table.row_weight[row]
        fraction, residual = 1 - 1 / kappa, values[row] - update.mean[row]
        sd = math.sqrt(fraction * noise_variance / weight)
        offset = fraction * residual + sd * rng.standard_normal()
        values[row] -= offset
        update.outlier_squares[index] = square = offset * offset / (kappa - 1)
        update.squares[row] = weight * ((residual - offset) ** 2 + square) / noise_variance
        table.extra_noise_shape[i] += 0.5
        table.extra_noise_rate[i] += 0.5 * weight * square
        wide_count += update.labels[row] - 1
    update.outlier_start[i + 1], prior = end, update.component_prior
    narrow = rng.standard_gamma(prior[0] + observed_count - (end - first))
    middle = rng.standard_gamma(prior[1] + end - first - wide_count)
    wide = rng.standard_gamma(prior[2] + wide_count)
    probability, total = update.component_probability[i], narrow + middle + wide
    probability[0], probability[1], probability[2] = narrow / total, middle / total, wide / total


@jit_kernel
def draw_cells(
    rng: np.random.Generator,
    observations: Observations,
    table: FactorData,
    update: CellUpdate,
    i: int,
    reflection_probability: float,
    is_last: bool,
) -> None:
    """Redraw the Gaussian cells of variable i in `update.columns`, and its extra noise terms.

    Variables must be visited in order. `is_last` marks the last visit to this one in a pass.
    """
    values, position = update.columns[i % BLOCK_VARIABLES], observations.position[i]
    has_outliers = observations.is_exact[i] and len(update.component_prior) > 0
    table.extra_noise_shape[i] = table.extra_noise_rate[i] = update.fixed_noise_shape[i]
    update.outlier_start[i + 1] = update.outlier_start[i]
    fill_fitted_values(table, update, i)
    if observations.is_exact[i]:
        for row in range(len(values)):
            values[row] = observations.values[position, row]
    else:
        _add_covariate_effects(update, i, 1.0, values)
        lower, upper = observations.lower[position], observations.upper[position]
        _draw_latent_values(rng, update, lower, upper, i, reflection_probability, values)
    start, stop = observations.missing_start[i], observations.missing_start[i + 1]
    if has_outliers:
        _draw_components(rng, update, i, values)
        for cell in range(start, stop):
            update.labels[observations.missing_rows[cell]] = 0
        _subtract_outlier_offsets(rng, table, update, i, len(values) - (stop - start), values)
    _add_covariate_effects(update, i, -1.0, values)
    for cell in range(start, stop):
        row = observations.missing_rows[cell]
        values[row] = update.squares[row] = 0
    for row in range(len(update.row_squares) if is_last else 0):
        update.row_squares[row] += update.squares[row]


@jit_kernel
def copy_columns(table: FactorData, update: CellUpdate, start: int, is_stored: bool) -> None:
    """Load a block of the table from variable `start` on into `update.columns`, or store it."""
    columns, width = update.columns, min(BLOCK_VARIABLES, len(update.noise_variance) - start)
    for first in range(0, columns.shape[1], 64):
        for column in range(width):
            cells, i = columns[column, first : first + 64], np.uint32(start + column)
            for t in range(len(cells) if is_stored else 0):
                table.values[np.uint32(first + t), i] = cells[t]
            for t in range(0 if is_stored else len(cells)):
                cells[t] = table.values[np.uint32(first + t), i]


@jit_kernel
def update_cells(
    rng: np.random.Generator, observations: Observations, table: FactorData, update: CellUpdate
) -> None:
    """Redraw all values of `table`, without reflection."""
    n_variables = len(update.noise_variance)
    for start in range(0, n_variables, BLOCK_VARIABLES):
        for i in range(start, min(start + BLOCK_VARIABLES, n_variables)):
            draw_cells(rng, observations, table, update, i, 0.0, True)
        copy_columns(table, update, start, True)


@jit_kernel
def refresh_sums(table: FactorData) -> None:
    """Recompute the weighted sums of `table` from its values and row weights."""
    table.squares[:], table.group_weight[:], table.group_mean[:] = 0.0, 0.0, 0.0
    for row in range(len(table.group)):
        weight, values = table.row_weight[row], table.values[row]
        sums = table.group_mean[table.group[row]]
        table.group_weight[table.group[row]] += weight
        for i in range(len(values)):
            sums[i] += weight * values[i]
            table.squares[i] += weight * values[i] * values[i]
    for group in range(len(table.group_weight)):
        for i in range(len(table.squares)):
            table.group_mean[group, i] /= table.group_weight[group]
