"""Data augmentation for linear families: missing cells and parameters are drawn in turn."""

from __future__ import annotations

from itertools import pairwise

import numpy as np

from slimbayes.dag.design_matrix import CONTINUOUS_KIND
from slimbayes.dag.graph import Graph
from slimbayes.dag.network_data import NetworkData
from slimbayes.dag.parameter_updates import REGRESSION_PRIOR, Weights, impute_cells
from slimbayes.dag.schedule import compute_growth
from slimbayes.dag.score_cache import LocalScore
from slimbayes.dag.weight_sampler import ProposalCache, draw_weights
from slimbayes.likelihoods.gaussian_mixture import GAUSSIAN
from slimbayes.likelihoods.mixture_evidence import RegressionProblem, fit_mixture
from slimbayes.mcmc.parallel import check_cancelled
from slimbayes.numerics.arrays import Floats, Ints

_ITERATIONS_PER_FRACTION, _MAX_ITERATIONS = 15, 12
# The limits on the iterations of one family and of all, relative to their initial counts.
_MAX_GROWTH, _MAX_MEAN_GROWTH = 24, 5
_MIN_COMPLETE_ROWS_PER_WEIGHT, _INITIAL_IMPUTATIONS = 20, 8


def count_augmentation_iterations(data: NetworkData) -> Ints:
    """Return each family's initial count, which grows with the largest missing fraction."""
    fraction = data.max_missing_count / data.design.columns.shape[1]
    count = int(np.clip(_ITERATIONS_PER_FRACTION * fraction, 1, _MAX_ITERATIONS))
    return np.full(data.variable_count, count)


def increase_iterations(data: NetworkData, iteration_counts: Ints, shortfalls: Floats) -> Ints:
    """Multiply each family's count by its growth, unless that costs too much in total."""
    initial = count_augmentation_iterations(data)
    increased = np.minimum(iteration_counts * compute_growth(shortfalls), _MAX_GROWTH * initial)
    is_affordable = increased.sum() <= _MAX_MEAN_GROWTH * initial.sum()
    return increased.round().astype(np.int64) if is_affordable else iteration_counts


def initialize_from_complete_rows(
    rng: np.random.Generator, data: NetworkData, local_score: LocalScore, graph: Graph,
    weights: Weights,
) -> None:  # fmt: skip
    """Refit each family to its complete rows, and impute under those `weights`.

    Imputed cells confirm the noise shape that they were drawn under, so a chain that starts from
    Gaussian imputations takes hundreds of steps to reach a shape with a sharp edge.
    """
    design, mixtures, missing_rows = (
        local_score.design,
        local_score.mixtures,
        data.list_missing_rows(),
    )
    is_refitted = (design.kind[: data.variable_count] == CONTINUOUS_KIND) & (
        len(mixtures.log_prior) > 1
    )
    for child in np.flatnonzero(is_refitted).tolist():
        check_cancelled()
        indices = np.flatnonzero(np.append(graph.adjacency[child], True))
        row_mask = design.row_mask[design.pattern[child]].copy()
        for column in (child, *indices[indices < len(missing_rows)]):
            row_mask[missing_rows[column]] = 0
        rows = np.flatnonzero(row_mask)
        if len(rows) < _MIN_COMPLETE_ROWS_PER_WEIGHT * len(indices):
            continue
        regressors, target = design.columns[np.ix_(indices, rows)].T, design.columns[child]
        coef = np.linalg.lstsq(regressors.astype(float), target[rows])[0]
        sd = max(float(np.std(target[rows] - regressors @ coef)), 1e-6)
        problem = RegressionProblem(design.columns, indices, target, row_mask, float(len(rows)))
        _, sd, mixture_index = fit_mixture(mixtures, problem, coef, sd)
        if mixture_index != GAUSSIAN:
            weights.coef[child, indices], weights.sd[child] = coef, sd
            weights.mixture_index[child] = mixture_index
    for _ in range(_INITIAL_IMPUTATIONS):
        check_cancelled()
        impute_cells(rng, design, mixtures, weights, data.missing_starts, data.missing_rows)


def run_data_augmentation(
    rng: np.random.Generator, data: NetworkData, local_score: LocalScore, graph: Graph,
    weights: Weights, cache: ProposalCache, iteration_counts: Ints,
) -> None:  # fmt: skip
    """Impute `local_score.design` in place, and redraw `weights` between the imputations.

    Each family has its own number of iterations, which cover the cells of its child and parents. No
    score is recomputed, so an iteration costs far less than a sweep over the graph.
    """
    cell_counts = np.diff(data.missing_starts)
    for start, stop in pairwise([0, *np.unique(iteration_counts)]):
        is_child = iteration_counts >= stop
        is_imputed = is_child | graph.adjacency[is_child, : data.variable_count].any(axis=0)
        children, starts = np.flatnonzero(is_child), np.append(0, cell_counts * is_imputed).cumsum()
        rows = data.missing_rows[is_imputed.repeat(cell_counts)]
        for iteration in range(start, stop):
            check_cancelled()
            if iteration:
                cache.visit_counts[children] = 0  # the modes have moved
                draw_weights(rng, local_score, REGRESSION_PRIOR, graph, weights, cache, children)
            impute_cells(rng, local_score.design, local_score.mixtures, weights, starts, rows)
