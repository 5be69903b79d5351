"""How far a fitted graph's residuals are from independent, and the temperature that follows.

Arrays are (variables, rows), with NaN where a value is unknown.
"""

from __future__ import annotations

from typing import NamedTuple

import numpy as np
from scipy.special import chdtrc

from slimbayes.dag.design_matrix import CONTINUOUS_KIND, GROUP, LAG, DesignMatrix
from slimbayes.dag.family_scores import FamilyScorer
from slimbayes.dag.graph import Graph
from slimbayes.dag.network_data import NetworkData
from slimbayes.dag.score_cache import LocalScore, get_family_fit
from slimbayes.experiments.change_model import get_change_model
from slimbayes.experiments.change_score import fit_linear_residual
from slimbayes.experiments.family_changes import AdjustedResponse, create_group_regression
from slimbayes.mcmc.parallel import check_cancelled
from slimbayes.numerics.arrays import Floats, Ints, Mask, Singles
from slimbayes.predictive.dependence import (
    compute_effective_sample_fraction,
    detect_serial_correlation,
)

#: However badly the model fits, the rows count for this many, or for all of them if they are fewer.
BASE_ROW_COUNT = 60
#: The approximation error of a spline or kernel, as a fraction of what it gains in nats.
APPROXIMATION_ERROR = 0.005
#: The residual dependence, in nats per row, at which the effective row count is halved.
DEPENDENCE_SCALE = 0.05
#: The rows count for at least this multiple of the square root of their number.
ROOT_FACTOR = 1.5

_RESIDUAL_DEGREE, _SOURCE_DEGREE = 2, 4
_DEGREES_OF_FREEDOM = _RESIDUAL_DEGREE * _SOURCE_DEGREE - 1
_FALSE_ALARM_RATE = 0.004  # of each of four tests
_FLAG_LEVEL = 0.01
_MAX_CELLS, _MIN_TESTED_ROWS = 4_000_000, 20
_CHANCE_GAIN = 3.0  # nats


class Dependence(NamedTuple):
    """The test of whether each residual is independent of its variable's non-descendants.

    Attributes
    ----------
    is_rejected
        Whether the model fails the test.
    is_flagged : (variables, columns)
        The pairs that the test points at, if it is rejected.
    statistic : (variables, columns)
        Chi-squared under the model.
    per_row
        The mutual information of a family's residual and its parents, averaged over families.
    """

    is_rejected: bool
    is_flagged: Mask
    statistic: Floats
    per_row: float


class LinearDiagnostics(NamedTuple):
    dependence: Dependence
    autocorrelation_time: float


class AdaptiveDiagnostics(NamedTuple):
    """`misfit` and `dependence` are in nats per row.

    `needs_forms` is whether some family has a clear curve, interaction or varying scale.
    """

    misfit: float
    dependence: float
    needs_forms: bool


def compute_temperature(
    row_count: float, autocorrelation_time: float, misfit: float, dependence: float
) -> float:
    """Return the temperature of the coarsened posterior (Miller and Dunson 2019).

    `misfit` and `dependence` are in nats per row, and 0 if the model fits.
    """
    if misfit + dependence <= 0:
        return autocorrelation_time
    tolerated = (BASE_ROW_COUNT + 1 / (misfit + dependence)) / (1 + dependence / DEPENDENCE_SCALE)
    return autocorrelation_time + row_count / max(tolerated, ROOT_FACTOR * row_count**0.5)


def diagnose_linear_fit(
    data: NetworkData, local_score: LocalScore, graph: Graph
) -> LinearDiagnostics:
    """Test the residuals of the linear form of each family in `graph`."""
    values = get_observed_columns(data, local_score)
    design, residuals = local_score.design, np.full((data.variable_count, values.shape[1]), np.nan)
    for child, in_degree in enumerate(graph.in_degree):
        check_cancelled()
        parents, coef = graph.parents[child, :in_degree], np.empty(in_degree + 1)
        is_categorical = local_score.features.feature_map.is_categorical
        if local_score.features.change_key:
            residual = fit_linear_residual(local_score, child, parents)[0]
            rows = np.flatnonzero(_find_complete_rows(local_score, values, child, graph))
            if len(rows):
                residuals[child, rows] = residual[rows] / (residual[rows].std() + 1e-12)
        elif len(is_categorical) and is_categorical[parents].any():
            rows = np.flatnonzero(_find_complete_rows(local_score, values, child, graph))
            scorer = FamilyScorer(local_score, rows)
            if len(rows) >= _MIN_TESTED_ROWS:
                residual = scorer.fit_linear(scorer.get_column(child), parents.tolist())[1]
                residuals[child, rows] = residual / (residual.std() + 1e-12)
        else:
            sd = get_family_fit(local_score, child, parents, coef)[1]
            residuals[child] = (values[child] - coef[:-1] @ values[parents] - coef[-1]) / sd
    residuals[design.row_mask[design.pattern, : values.shape[1]] == 0] = np.nan
    correlation = detect_serial_correlation(residuals, values[: data.variable_count])
    autocorrelation_time = float(np.mean(1 / compute_effective_sample_fraction(correlation)))
    autocorrelation_time *= data.variance_inflation
    residuals[design.kind[: data.variable_count] != CONTINUOUS_KIND] = np.nan
    dependence = measure_dependence(values, residuals, graph.adjacency, autocorrelation_time)
    return LinearDiagnostics(dependence, autocorrelation_time)


def diagnose_adaptive_fit(
    data: NetworkData, local_score: LocalScore, graph: Graph, autocorrelation_time: float
) -> AdaptiveDiagnostics:
    """Test the best form of each family in `graph`.

    Two classes of model identify a direction by assumptions that the data can refute: a linear mean
    with any noise, and a non-linear mean with Gaussian noise of constant scale. A family's misfit
    is what its best form gains over both, plus a fraction of what it gains over the first.

    A variable's own past has a known direction, so what it leaves of either measure is not counted.
    """
    is_own_lag = _mask_own_lags(local_score.design)
    values = get_observed_columns(data, local_score)
    residuals, misfits = np.full((data.variable_count, values.shape[1]), np.nan), []
    is_continuous = local_score.design.kind[: data.variable_count] == CONTINUOUS_KIND
    max_block_log_odds = -np.inf
    has_parents = graph.adjacency[:, : data.measured_count].any(axis=1)
    for child in np.flatnonzero(is_continuous & has_parents).tolist():
        check_cancelled()
        rows = np.flatnonzero(_find_complete_rows(local_score, values, child, graph))
        if len(rows) < _MIN_TESTED_ROWS:
            continue
        scorer = FamilyScorer(local_score, rows, uses_groups=not local_score.features.change_key)
        target = scorer.get_column(child)
        parents = sorted({*np.flatnonzero(graph.adjacency[child]).tolist(), *scorer.groups})
        if not scorer.uses_groups:
            curved = parents if local_score.features.is_flexible[child] else []
            adjusted = _remove_changes(local_score, child, np.array(parents), curved)
            target = adjusted.values[rows].astype(float)
        linear, residuals[child, rows] = scorer.fit_linear(target, parents)
        misfits.append(0.0)
        if local_score.features.is_flexible[child]:
            fit = scorer.create_regression(target, parents).fit_adaptive()
            residuals[child, rows] = fit.best.state.residual / fit.best.state.scale
            for predictor in filter(None, (fit.best.mean, fit.best.log_scale)):
                max_block_log_odds = max([max_block_log_odds, *predictor.block_log_odds])
            chance = _CHANCE_GAIN * autocorrelation_time
            misfit = fit.score - max(linear, fit.gaussian_score) - chance
            if own_lags := [p for p in parents if is_own_lag[child, p]]:
                own = scorer.create_regression(target, own_lags).fit_adaptive()
                misfit -= max(
                    own.score - max(scorer.fit_linear(target, own_lags)[0], own.gaussian_score), 0
                )
            misfit = max(misfit, 0)
            misfit += APPROXIMATION_ERROR * max(fit.score - linear - chance, 0)
            misfits[-1] = misfit / len(rows)
    dependence = measure_dependence(
        values, residuals, graph.adjacency & ~is_own_lag, autocorrelation_time
    )
    misfit = float(np.mean(misfits or [0.0]))
    # A free noise mixture alone can gain over the table of shapes, and one block can by chance.
    needs_forms = misfit > 0 and max_block_log_odds > np.log(len(misfits))
    return AdaptiveDiagnostics(misfit, dependence.per_row, bool(needs_forms))


def _mask_own_lags(design: DesignMatrix) -> Mask:
    """Return [child, column]."""
    count, width = len(design.pattern), len(design.term)
    is_own_lag: Mask = (design.term == LAG) & (
        np.arange(width) % count == np.arange(count)[:, None]
    )
    return is_own_lag


def get_observed_columns(data: NetworkData, local_score: LocalScore) -> Floats:
    """Return the first rows of each column but the intercept, with NaN for a missing cell.

    With a model of change, the groups' indicators are left out too.
    """
    design = local_score.design
    count = np.count_nonzero((design.term < GROUP) | (not local_score.features.change_key))
    values = design.columns[:count, : _MAX_CELLS // (count + 1)].astype(float)
    for column, rows in zip(values, data.list_missing_rows(), strict=False):
        column[rows[rows < len(column)]] = np.nan
    return values


def _remove_changes(
    local_score: LocalScore, child: int, parents: Ints, curved: list[int]
) -> AdjustedResponse:
    model = get_change_model(local_score.features.change_key)
    return create_group_regression(local_score, model, child, parents, curved).remove_all_changes()


def _find_complete_rows(local_score: LocalScore, values: Floats, child: int, graph: Graph) -> Mask:
    design = local_score.design
    is_included = design.row_mask[design.pattern[child], : values.shape[1]] > 0
    parents = graph.parents[child, : graph.in_degree[child]]
    is_complete: Mask = ~np.isnan(values[child] + values[parents].sum(axis=0))
    return is_included & is_complete


def measure_dependence(
    values: Floats, residuals: Floats, adjacency: Mask, autocorrelation_time: float
) -> Dependence:
    """Correlate polynomials of the residuals' ranks with those of the sources' ranks.

    The linear term of each pair is left out, since a linear edge accounts for it. So are the
    columns of `adjacency` that `values` lacks.
    """
    padding, adjacency = (
        ((0, 0), (0, adjacency.shape[1] - len(values))),
        adjacency[:, : len(values)],
    )
    variable_count, column_count = adjacency.shape
    row_counts = np.count_nonzero(~np.isnan(residuals), axis=1)
    left = _compute_rank_polynomials(residuals, _RESIDUAL_DEGREE)
    right = _compute_rank_polynomials(values, _SOURCE_DEGREE)
    products = left.reshape(-1, left.shape[2]) @ right.reshape(-1, right.shape[2]).T
    squares = np.square(products).reshape(variable_count, _RESIDUAL_DEGREE, column_count, -1)
    squares[:, 0, :, 0] = 0
    null_variance = autocorrelation_time * row_counts.clip(min=1)
    statistic = squares.sum(axis=(1, 3), dtype=float) / null_variance[:, None]

    has_rows = (row_counts >= _MIN_TESTED_ROWS)[:, None]
    is_edge, is_other = adjacency & has_rows, ~adjacency & has_rows
    is_other[:, :variable_count] &= ~compute_reachability(adjacency[:, :variable_count]).T
    p_values = np.where(is_edge | is_other, chdtrc(_DEGREES_OF_FREEDOM, statistic), 1.0)
    edge_count, other_count = max(is_edge.sum(), 1), max(is_other.sum(), 1)
    total_p_value = chdtrc(_DEGREES_OF_FREEDOM * edge_count, statistic[is_edge].sum())
    interaction = _test_interactions(left[:, 0], right[:, 0], is_edge, null_variance)
    smallest_p_value = min(
        total_p_value,
        p_values[is_edge].min(initial=1) * edge_count,
        p_values[is_other].min(initial=1) * other_count,
        interaction.min() * variable_count,
    )
    is_rejected = smallest_p_value < _FALSE_ALARM_RATE
    is_flagged = is_edge & (np.minimum(p_values, interaction[:, None]) < _FLAG_LEVEL)
    is_flagged |= is_other & (p_values * other_count < 0.5)

    in_degree = is_edge.sum(axis=1)
    degrees = _DEGREES_OF_FREEDOM * in_degree
    excess = (statistic * is_edge).sum(axis=1) - degrees - 2 * np.sqrt(2 * degrees)
    per_row = (autocorrelation_time * excess.clip(min=0) / (2 * row_counts.clip(min=1)))[
        degrees > 0
    ]
    mean = float(per_row.mean()) if is_rejected and len(per_row) else 0.0
    is_flagged, statistic = np.pad(is_flagged & is_rejected, padding), np.pad(statistic, padding)
    return Dependence(bool(is_rejected), is_flagged, statistic, mean)


def compute_reachability(adjacency: Mask) -> Mask:
    """Return [descendant, ancestor] for an acyclic [child, parent] matrix; the diagonal is true."""
    reachability, is_pending = np.eye(len(adjacency), dtype=bool), np.ones(len(adjacency), bool)
    while is_pending.any():
        for child in np.flatnonzero(is_pending & ~adjacency[:, is_pending].any(axis=1)):
            reachability[child] |= reachability[adjacency[child]].any(axis=0)
            is_pending[child] = False
    return reachability


def _test_interactions(
    residuals: Singles, sources: Singles, is_edge: Mask, null_variance: Floats
) -> Floats:
    """Return each family's Bonferroni p-value for the products of two parents' ranks."""
    p_values = np.ones(len(residuals))
    for child in np.flatnonzero(is_edge.sum(axis=1) > 1):
        parents = sources[is_edge[child]]
        squares = np.square(parents)
        variance = (squares @ squares.T / parents.shape[1]).clip(min=1e-6) * null_variance[child]
        statistic = np.triu(np.square((parents * residuals[child]) @ parents.T) / variance, 1)
        p_values[child] = chdtrc(1, float(statistic.max())) * len(parents) * (len(parents) - 1) / 2
    return p_values


def _compute_rank_polynomials(values: Floats, degree: int) -> Singles:
    """Return (variables, degree, rows) orthonormal polynomials of the mid-ranks; 0 where NaN."""
    is_observed, row_count = ~np.isnan(values), values.shape[1]
    counts = is_observed.sum(axis=1, keepdims=True).clip(min=1).astype(np.float32)
    order = np.argsort(values, axis=1)
    ordered, index = np.take_along_axis(values, order, axis=1), np.arange(row_count, dtype=np.int32)
    is_first = np.diff(ordered, axis=1, prepend=-np.inf) != 0
    first = np.maximum.accumulate(np.where(is_first, index, 0), axis=1)
    is_last = np.roll(is_first, -1, axis=1)
    last = np.minimum.accumulate(np.where(is_last, index, row_count)[:, ::-1], axis=1)[:, ::-1]
    ranks = np.empty(values.shape, np.float32)
    np.put_along_axis(ranks, order, (first + last + 1) / counts - 1, axis=1)

    polynomials = np.empty((len(values), degree + 1, row_count), np.float32)
    polynomials[:, 0] = is_observed
    for k in range(1, degree + 1):
        current = ranks * polynomials[:, k - 1]
        for previous in polynomials[:, max(k - 2, 0) : k].swapaxes(0, 1):
            current -= previous * (np.einsum("ij,ij->i", current, previous)[:, None] / counts)
        variance = np.einsum("ij,ij->i", current, current)[:, None] / counts
        polynomials[:, k] = current * np.where(variance > 1e-6, (variance + 1e-12) ** -0.5, 0)
    return np.ascontiguousarray(polynomials[:, 1:])
