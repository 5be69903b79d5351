"""The posterior predictive density of new rows, and their mean factor scores and missing cells."""

from __future__ import annotations

from functools import partial

import numpy as np

from slimbayes.data.schema import Dataset
from slimbayes.gp.prediction import GPPredictor
from slimbayes.mcmc.parallel import check_cancelled, run_tasks
from slimbayes.numerics.arrays import Floats, Ints
from slimbayes.posterior import Posterior
from slimbayes.predictive.complete_rows import accumulate_complete_rows
from slimbayes.predictive.density_kernels import DensityAccumulator, Equations, accumulate_densities
from slimbayes.predictive.equations import (
    DrawEquations,
    compute_low_discrepancy_order,
    compute_retained_fraction,
)
from slimbayes.predictive.network_density import FactorPrior, compute_network_log_density

# Batches of draws are added until the standard error of a row's log density is below this.
_TOLERANCE = 0.02
_BATCH_SIZE, _MAX_BATCHES = 16, 32
# Operations allowed per row, which limits the batches of a large model. Mean scores converge
# faster than densities.
_DENSITY_OPERATIONS, _MEAN_OPERATIONS = 2**24, 2**21
_BLOCK_ROWS = 512
_OPERATIONS_PER_CALL = 2**25


def compute_log_density(
    posterior: Posterior, dataset: Dataset, n_jobs: int | None = 1
) -> tuple[Floats, Floats]:
    """Return each row's log density in the data's units, and its Monte Carlo standard error.

    Factors and missing cells are integrated out. Intervened cells are conditioned on, not scored.
    """
    if "curve" in posterior.draws and dataset.times is None:
        raise ValueError("The model was fitted with times, so new rows need `times` as well.")
    if posterior.has_mechanisms:
        build_prior = partial(build_factor_prior, posterior, DrawEquations(posterior))
        return compute_network_log_density(posterior, dataset, build_prior)
    accumulator, draw_count = _accumulate_draws(
        posterior, dataset, _DENSITY_OPERATIONS, with_cells=False, n_jobs=n_jobs
    )
    return accumulator.log_max + np.log(
        accumulator.total / draw_count
    ) + dataset.log_jacobian, _compute_standard_error(accumulator, draw_count)


def predict_scores_and_cells(posterior: Posterior, dataset: Dataset) -> tuple[Floats, Floats]:
    """Return each row's mean factor scores, and its values with missing cells at their means."""
    missing = np.isnan(dataset.values)
    accumulator, _ = _accumulate_draws(
        posterior, dataset, _MEAN_OPERATIONS, with_cells=bool(missing.any())
    )
    values = dataset.values.copy()
    if missing.any():
        np.divide(accumulator.cells, accumulator.total[:, None], out=values, where=missing)
    return accumulator.scores / accumulator.total[:, None], values


def _accumulate_draws(
    posterior: Posterior,
    dataset: Dataset,
    max_operations: int,
    with_cells: bool,
    n_jobs: int | None = 1,
) -> tuple[DensityAccumulator, Ints]:
    """Return the sums over draws, and the number of draws used for each row."""
    model, n = DrawEquations(posterior), len(dataset.values)
    batches = min(max(max_operations // _estimate_batch_operations(model), 1), _MAX_BATCHES)
    indices = np.resize(compute_low_discrepancy_order(posterior.n_draws), _BATCH_SIZE * batches)
    priors = build_factor_prior(posterior, model, indices)
    blocks = [slice(start, start + _BLOCK_ROWS) for start in range(0, n, _BLOCK_ROWS)]
    accumulate = partial(_accumulate_block, model, indices, priors, dataset, with_cells)
    accumulators, draw_counts = zip(
        *run_tasks(accumulate, blocks, n_jobs if len(blocks) > 1 else 1), strict=True
    )
    sums = map(np.concatenate, zip(*accumulators, strict=True))
    return DensityAccumulator(*sums), np.concatenate(draw_counts)


def _accumulate_block(
    model: DrawEquations, indices: Ints, build_priors: FactorPrior, dataset: Dataset,
    with_cells: bool, block: slice,
) -> tuple[DensityAccumulator, Ints]:  # fmt: skip
    (row_count, width), priors = dataset.values[block].shape, build_priors(dataset, block)
    accumulator = DensityAccumulator(
        log_max=np.full(row_count, -np.inf),
        total=np.zeros(row_count),
        squares=np.zeros(row_count),
        scores=np.zeros((row_count, model.n_factors)),
        cells=np.zeros((row_count, width * with_cells)),
    )
    draw_count = np.zeros(row_count, np.int64)
    data = dataset.values[block], dataset.intervened[block], dataset.group[block]
    active = np.arange(len(draw_count))
    has_latents = np.isnan(data[0]).any(axis=1) | (model.n_factors > 0)
    for start in range(0, len(indices), _BATCH_SIZE):
        batch = slice(start, start + _BATCH_SIZE)
        equations = model.build_batch(indices[batch])
        uniforms = _draw_stratified_uniforms(equations, start)
        for row_indices in np.array_split(
            active, 1 + len(active) * _estimate_batch_operations(model) // _OPERATIONS_PER_CALL
        ):
            check_cancelled()
            complete_rows = row_indices[~has_latents[row_indices]]
            accumulate_complete_rows(equations, complete_rows, *data, accumulator)
            if len(rows := row_indices[has_latents[row_indices]]):
                accumulate_densities(equations, uniforms, rows, *data, priors[batch], accumulator)
        draw_count[active] += _BATCH_SIZE
        active = active[_compute_standard_error(accumulator, draw_count)[active] > _TOLERANCE]
        if batch.stop >= len(model.scale):  # Repeating a draw helps only to integrate latents.
            active = active[has_latents[active]]
        if not len(active):
            break
    return accumulator, draw_count


def _estimate_batch_operations(model: DrawEquations) -> int:
    """Return the approximate number of multiplications for one row and one batch."""
    return _BATCH_SIZE * model.n_variables * (model.n_factors + 20)


def _draw_stratified_uniforms(equations: Equations, seed: int) -> Floats:
    """Draw one uniform for each mixture of each draw, stratified within the batch."""
    mixture_counts = (equations.mixture_index > 0).sum(axis=1) + (
        equations.factor_mixture_index > 0
    ).sum(axis=1)
    rng, shape = np.random.default_rng(seed), (_BATCH_SIZE, mixture_counts.max())
    return (rng.random(shape).argsort(axis=0) + rng.random(shape)) / _BATCH_SIZE


def _compute_standard_error(accumulator: DensityAccumulator, draw_count: Ints) -> Floats:
    """Return the relative standard error of the mean density, which is that of its logarithm."""
    return np.sqrt(
        (draw_count * accumulator.squares / accumulator.total**2 - 1).clip(0) / (draw_count - 1)
    )


def build_factor_prior(posterior: Posterior, model: DrawEquations, indices: Ints) -> FactorPrior:
    """Return a function for the factors' prior means and sds: (draws, rows or 1, factors, 2)."""
    center, scale = model.center[indices], model.scale[indices]
    marginal_prior = np.stack([-center / scale, 1 / scale], axis=2)[:, None]
    if "curve" not in posterior.draws or not model.n_factors:
        return lambda dataset, block: marginal_prior
    gp_predictor = GPPredictor(posterior, indices)
    information = np.diagonal(model.build_batch(indices[:_BATCH_SIZE]).gram, axis1=1, axis2=2).mean(
        axis=0
    )

    def predict_at_times(dataset: Dataset, block: slice | Ints) -> Floats:
        if dataset.times is None:
            return marginal_prior
        parts = [
            gp_predictor.predict(factor, dataset.times[block], dataset.series[block])
            for factor in range(model.n_factors)
        ]
        mean, variance = np.stack(parts, axis=3)
        return _smooth_predictions(mean, variance, information, model.allowed_variance)

    return predict_at_times


def _smooth_predictions(
    mean: Floats, variance: Floats, information: Floats, allowed_variance: float
) -> Floats:
    """Inflate each draw's GP prediction where a row's likelihood is far narrower than their spread.

    Otherwise no draw would overlap the likelihood. The mean and variance over draws are preserved.
    """
    center, between_variance = mean.mean(axis=0), mean.var(axis=0)
    within_variance = variance.mean(axis=0) + 1 / information.clip(1e-9)
    retained = compute_retained_fraction(
        (between_variance / within_variance).sum(axis=1) / allowed_variance
    )[:, None]
    sd = np.sqrt(variance + (1 - retained) * between_variance)
    return np.stack([center + np.sqrt(retained) * (mean - center), sd], axis=3)
