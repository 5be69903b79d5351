"""The exact Gibbs update of instantiated latents, which are columns of the design matrix."""

from __future__ import annotations

import numpy as np

from slimbayes.dag.design_matrix import DesignMatrix
from slimbayes.dag.parameter_updates import Weights
from slimbayes.likelihoods.gaussian_mixture import MixtureTable, draw_labels
from slimbayes.likelihoods.mixture_regression import fill_residual
from slimbayes.numerics.arrays import Floats, Ints
from slimbayes.numerics.jit import jit_kernel


@jit_kernel
def accumulate_child_likelihood(
    rng: np.random.Generator,
    design: DesignMatrix,
    mixtures: MixtureTable,
    weights: Weights,
    column: int,
    out: Floats,
) -> None:
    """Draw the mixture labels of a latent's children, and sum their likelihood for each row's z.

    The likelihood is exp(out[1] * z - out[0] * z^2 / 2). Intervened cells contribute nothing.
    """
    columns, row_count = design.columns, design.columns.shape[1]
    precision, linear_term, latent = out[0], out[1], columns[column]
    indices, workspace = np.arange(len(columns)), np.empty((3, row_count), np.float32)
    residual, label_precision, label_mean = workspace[0], workspace[1], workspace[2]
    for i in range(row_count):
        precision[i], linear_term[i] = 0.0, 0.0
    for child in range(len(weights.sd)):
        if weights.coef[child, column] == 0:
            continue
        fill_residual(
            columns, columns[child], indices, weights.coef[child], weights.sd[child], residual
        )
        draw_labels(
            rng, mixtures, weights.mixture_index[child], residual, label_precision, label_mean
        )
        row_mask = design.row_mask[design.pattern[child]]
        slope = weights.coef[child, column] / weights.sd[child]
        for i in range(row_count):
            precision[i] += row_mask[i] * label_precision[i] * slope * slope
            linear_term[i] += (
                row_mask[i]
                * label_precision[i]
                * slope
                * (residual[i] - label_mean[i] + slope * latent[i])
            )


@jit_kernel
def draw_latents(
    rng: np.random.Generator, design: DesignMatrix, mixtures: MixtureTable, weights: Weights,
    latent_mixtures: MixtureTable, columns: Ints, mixture_indices: Ints, sweep_count: int,
) -> None:  # fmt: skip
    """Draw the latents in `columns` from their Gaussian full conditionals given the labels."""
    row_count = design.columns.shape[1]
    natural_parameters = np.empty((2, row_count))
    prior_parameters = np.empty((2, row_count), np.float32)
    for _ in range(sweep_count):
        for h in range(len(columns)):
            accumulate_child_likelihood(
                rng, design, mixtures, weights, columns[h], natural_parameters
            )
            latent = design.columns[columns[h]]
            draw_labels(
                rng,
                latent_mixtures,
                mixture_indices[h],
                latent,
                prior_parameters[0],
                prior_parameters[1],
            )
            for i in range(row_count):
                variance = 1 / (natural_parameters[0, i] + prior_parameters[0, i])
                mean = variance * (
                    natural_parameters[1, i] + prior_parameters[0, i] * prior_parameters[1, i]
                )
                latent[i] = mean + np.sqrt(variance) * rng.standard_normal()
