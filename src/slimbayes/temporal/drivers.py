"""Hidden drivers that act on most series at once, such as a market on its stocks.

The series are x = f Λ + y, where the drivers f follow a dense autoregression and y a sparse one.
Subtracting the mean of f would leave y correlated, so one draw from its posterior is subtracted.
"""

from __future__ import annotations

from typing import NamedTuple

import numpy as np
from scipy.linalg import cho_solve_banded, cholesky_banded

from slimbayes.dag.design_matrix import CONTINUOUS_KIND, build_design_matrix
from slimbayes.dag.network_data import NetworkData
from slimbayes.dag.prior import build_edge_prior
from slimbayes.dag.score_cache import create_local_score
from slimbayes.dag.search import HillClimber
from slimbayes.likelihoods.mixture_table import load_mixture_table
from slimbayes.mcmc.parallel import check_cancelled
from slimbayes.numerics.arrays import Floats, Mask
from slimbayes.temporal.timeline import stack_lags

_MIN_SERIES, _MAX_SERIES, _MAX_DRIVERS, _MIN_ROWS_PER_COLUMN = 8, 200, 6, 3
# Drivers are looked for if the first principal component has this fraction of the innovations.
_MIN_VARIANCE_FRACTION = 0.25
# The participation ratio of a driver's loadings is at least this number, and this fraction.
_MIN_CHILDREN, _MIN_CHILD_FRACTION = 4, 0.15
# A series with less variance of its own is itself the driver.
_MIN_UNIQUENESS = 0.01
_FACTOR_ITERATIONS, _SWEEPS = 100, 40
# In the first half of the sweeps, lags cost this multiple and instantaneous edges are excluded.
_INITIAL_PENALTY_FACTOR = 4.0


class Drivers(NamedTuple):
    scores: Floats  # (rows, drivers)
    loadings: Floats  # (drivers, series)


def find_drivers(values: Floats, innovations: Floats, has_history: Mask, max_lag: int) -> Drivers:
    """Return the drivers of the centred (rows, series) `values`; most tables have none.

    `innovations` are the residuals of the dense autoregression in the rows with a history.
    """
    row_count, count = innovations.shape
    no_drivers = Drivers(values[:, :0], np.zeros((0, count)))
    has_rows = row_count >= _MIN_ROWS_PER_COLUMN * count * (max_lag + 1)
    if not (_MIN_SERIES <= count <= _MAX_SERIES and has_rows):
        return no_drivers
    scale = innovations.std(axis=0) + 1e-12
    correlation = np.cov((innovations / scale).T)
    if np.linalg.eigvalsh(correlation)[-1] < _MIN_VARIANCE_FRACTION * count:
        return no_drivers
    score, loadings = _select_factors(correlation, row_count)
    if not len(loadings):
        return no_drivers
    # Drivers must beat a graph alone. They may be accompanied by edges among the remainders.
    remainders = _draw_remainders(innovations / scale, loadings)
    if score + _score_best_graph(remainders) <= _score_best_graph(innovations / scale):
        return no_drivers
    return _sample_drivers(values, loadings * scale, has_history, max_lag)


def _select_factors(correlation: Floats, row_count: int) -> tuple[float, Floats]:
    """Return the BIC score and the loadings of the best model with only pervasive factors."""
    count = len(correlation)
    best = -np.inf, np.zeros((0, count))
    for rank in range(1, min(_MAX_DRIVERS, count // 4) + 1):
        uniqueness = 1 / np.diagonal(np.linalg.inv(correlation + 1e-9 * np.eye(count)))
        for _ in range(_FACTOR_ITERATIONS):
            sd = np.sqrt(uniqueness)
            eigenvalues, vectors = np.linalg.eigh(correlation / sd / sd[:, None])
            loadings = (vectors[:, -rank:] * np.sqrt((eigenvalues[-rank:] - 1).clip(0))).T * sd
            uniqueness = (1 - np.square(loadings).sum(axis=0)).clip(_MIN_UNIQUENESS)
        covariance = loadings.T @ loadings + np.diag(uniqueness)
        misfit = np.trace(np.linalg.solve(covariance, correlation)) - count
        score = -0.5 * row_count * (np.linalg.slogdet(covariance)[1] + misfit)
        score -= 0.5 * np.log(row_count) * rank * (count - (rank - 1) / 2)
        child_count = 1 / np.sum(vectors[:, -rank:] ** 4, axis=0).max()
        is_pervasive = child_count >= max(_MIN_CHILDREN, _MIN_CHILD_FRACTION * count)
        if score <= best[0] or not is_pervasive or uniqueness.min() <= _MIN_UNIQUENESS:
            break
        best = float(score), loadings
    return best


def _draw_remainders(innovations: Floats, loadings: Floats) -> Floats:
    """Subtract a posterior draw of the factors from standardised rows, and standardise again."""
    weighted = loadings / (1 - np.square(loadings).sum(axis=0))
    covariance = np.linalg.inv(np.eye(len(loadings)) + weighted @ loadings.T)
    normal = np.random.default_rng(0).standard_normal((len(innovations), len(loadings)))
    scores = innovations @ weighted.T @ covariance + normal @ np.linalg.cholesky(covariance).T
    remainders = innovations - scores @ loadings
    standardized: Floats = remainders / remainders.std(axis=0)
    return standardized


def _score_best_graph(innovations: Floats) -> float:
    """Return the penalised Gaussian score of the best acyclic graph that a search finds."""
    row_count, count = innovations.shape
    columns = np.vstack([innovations.T, np.ones(row_count)]).astype(np.float32, order="C")
    design = build_design_matrix(
        columns, np.full(count, CONTINUOUS_KIND), np.zeros(innovations.shape, bool)
    )
    edge_prior = build_edge_prior(design, np.where(np.eye(count), 0, np.nan))
    empty = np.zeros(0, np.int64)
    data = NetworkData(design, edge_prior, empty, np.zeros(count + 1, np.int64), empty)
    local_score = create_local_score(design, load_mixture_table("gaussian"))
    climber = HillClimber(data, local_score, edge_prior, np.arange(count))
    return climber.optimize(np.random.default_rng(0), use_full_score=False).penalized_score


def _sample_drivers(values: Floats, loadings: Floats, has_history: Mask, max_lag: int) -> Drivers:
    """Alternate between the two autoregressions, the loadings and a draw of the scores."""
    rng, (rank, count), row_count = np.random.default_rng(0), loadings.shape, has_history.sum()

    def stack_windows(columns: Floats) -> Floats:
        return stack_lags(columns, max_lag)[has_history].reshape(row_count, -1)

    windows, scores = stack_windows(values), values @ np.linalg.pinv(loadings)
    remainders = values - scores @ loadings
    remainders += 0.3 * remainders.std(axis=0) * rng.standard_normal(values.shape)
    for sweep in range(_SWEEPS):
        check_cancelled()
        # Each filter turns a window into independent standard normal residuals.
        series_filter = _fit_sparse_filter(stack_windows(remainders), count, 2 * sweep < _SWEEPS)
        residuals, by_lag = windows @ series_filter, series_filter.reshape(-1, count, count)
        driver_filter = _fit_dense_filter(stack_windows(scores), rank)
        response = (loadings @ by_lag).reshape(-1, count)
        precision = response @ response.T + driver_filter @ driver_filter.T
        scores = _draw_scores(rng, precision, residuals @ response.T, has_history, rank)
        loadings = _fit_loadings(stack_windows(scores), residuals, by_lag)
        remainders = values - scores @ loadings
    scale = scores.std(axis=0)
    return Drivers((scores - scores.mean(axis=0)) / scale, loadings * scale[:, None])


def _fit_sparse_filter(windows: Floats, count: int, is_initial: bool) -> Floats:
    """Regress each series, by forward selection, on the lags and on the series before it."""
    covariance, (row_count, width) = windows.T @ windows / len(windows), windows.shape
    penalty = np.log(np.sqrt(row_count) * width) * (_INITIAL_PENALTY_FACTOR if is_initial else 1)
    result = np.eye(width, count)
    for child in range(count):
        is_candidate = (np.arange(width) >= count) | (np.arange(width) < child * (not is_initial))
        parents: list[int] = []
        while True:
            projection = np.linalg.solve(covariance[np.ix_(parents, parents)], covariance[parents])
            variance = np.diagonal(covariance) - (projection * covariance[parents]).sum(axis=0)
            cross = covariance[child] - covariance[child, parents] @ projection
            r_squared = np.square(cross) / variance.clip(1e-9) / variance[child].clip(1e-9)
            best = int(np.argmax(r_squared * is_candidate))
            if not is_candidate[best] or row_count * r_squared[best] < 2 * penalty:
                break
            parents.append(best)
            is_candidate[best] = False
        result[parents, child] = -projection[:, child]
        result[:, child] /= np.sqrt(variance[child].clip(1e-9))
    return result


def _fit_dense_filter(windows: Floats, rank: int) -> Floats:
    precision = np.linalg.inv(windows.T @ windows / len(windows) + 1e-9 * np.eye(windows.shape[1]))
    return precision[:, :rank] @ np.linalg.inv(np.linalg.cholesky(precision[:rank, :rank])).T


def _draw_scores(
    rng: np.random.Generator, precision: Floats, moments: Floats, has_history: Mask, rank: int
) -> Floats:
    """Draw (rows, drivers), given each window's natural parameters. The precision is banded."""
    size, rows = len(has_history) * rank, np.flatnonzero(has_history)
    lag, driver = np.divmod(np.arange(len(precision)), rank)
    offsets = driver - rank * lag
    bands, linear_term = np.zeros((len(precision), size)), np.zeros(size)
    bands[0] = np.repeat(~has_history, rank)
    for a, offset in enumerate(offsets):
        linear_term[rank * rows + offset] += moments[:, a]
        for b in np.flatnonzero(offsets >= offset):
            bands[offsets[b] - offset, rank * rows + offset] += precision[a, b]
    factor, normal = cholesky_banded(bands, lower=True), rng.standard_normal(size)
    for k, band in enumerate(factor):
        linear_term[k:] += (band * normal)[: size - k]
    scores: Floats = cho_solve_banded((factor, True), linear_term).reshape(-1, rank)
    return scores


def _fit_loadings(score_windows: Floats, residuals: Floats, by_lag: Floats) -> Floats:
    """Generalised least squares; `by_lag` is the series' filter, (lags + 1, series, series)."""
    lag_count, count, _ = by_lag.shape
    rank = score_windows.shape[1] // lag_count
    gram = (score_windows.T @ score_windows).reshape(lag_count, rank, lag_count, rank)
    information = np.einsum("lkmc,lji,mai->kjca", gram, by_lag, by_lag, optimize=True)
    moments = np.einsum(
        "lki,lji->kj", (score_windows.T @ residuals).reshape(lag_count, rank, -1), by_lag
    )
    return np.linalg.solve(information.reshape(rank * count, -1), moments.ravel()).reshape(rank, -1)
