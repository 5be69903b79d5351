"""Prediction of a Gaussian process factor at new times, from its draws at the training times."""

from __future__ import annotations

import numpy as np
from scipy.spatial import KDTree
from scipy.special import gammaincinv

from slimbayes.gp.covariance import CORRELATION, KERNELS
from slimbayes.numerics.arrays import Floats, Ints
from slimbayes.posterior import Posterior
from slimbayes.predictive.equations import get_score_units

# Offsets of the conditioning points on each side, in one dimension. The distant ones improve
# extrapolation and interpolation across gaps.
_OFFSETS = np.array([0, 1, 2, 3, 4, 6, 9, 14, 22, 35, 60, 110, 220])
_SPATIAL_NEIGHBORS = 32
# Covers the approximation error between a kernel's formula and the solvers' representations.
_JITTER = 1e-5
# Log length scales are rounded to this step to share weights. Periods are not: phases would drift.
_SCALE_STEP = 0.1
_BLOCK_POINTS = 256


def get_kernel_name(posterior: Posterior) -> str:
    return KERNELS[int(posterior.summary["curve_kernel"])]


class GPPredictor:
    """The Gaussian predictive distribution of a factor under each of the draws `indices`."""

    def __init__(self, posterior: Posterior, indices: Ints) -> None:
        self.posterior, self.indices, self.kernel = posterior, indices, get_kernel_name(posterior)
        self.points = posterior.summary["point_time"].to_numpy()
        series = posterior.summary["point_series"].to_numpy()
        self.series_start = np.searchsorted(series, np.arange(series[-1] + 2))

    def predict(self, factor: int, times: Floats, series: Ints) -> tuple[Floats, Floats]:
        """Return means and variances (draws, rows), in the units of the reported scores."""
        unique_points, inverse = np.unique(
            np.column_stack([series, times]), axis=0, return_inverse=True
        )
        series, times = unique_points[:, 0].astype(np.int64), unique_points[:, 1:]
        mean, variance = self._predict_process(factor, times, series)
        nugget, size = (
            self._get_draws("own_share", factor)[:, None],
            self._get_series_scale(factor, series),
        )
        center, scale = (
            unit[self.indices, factor, None] for unit in get_score_units(self.posterior)
        )
        mean = (size * np.sqrt(1 - nugget) * mean - center) / scale
        variance = (size / scale) ** 2 * ((1 - nugget) * variance + nugget)
        return mean[:, inverse.ravel()], variance[:, inverse.ravel()]

    def _get_draws(self, name: str, factor: int) -> Floats:
        return self.posterior.pooled(name)[self.indices, factor]

    def _get_series_scale(self, factor: int, series: Ints) -> Floats:
        """Return the t-process scales. An unseen series gets stratified quantiles of the prior."""
        if "series_scale" not in self.posterior.draws:
            return np.ones((1, 1))
        degrees_of_freedom = float(self.posterior.summary["curve_degrees"])
        level = (np.random.default_rng(factor).permutation(len(self.indices)) + 0.5) / len(
            self.indices
        )
        new_points = np.sqrt(
            (degrees_of_freedom / 2 - 1) / gammaincinv(degrees_of_freedom / 2, level)
        )
        scales = np.column_stack([self._get_draws("series_scale", factor), new_points])
        return scales[:, series.clip(max=scales.shape[1] - 1)]

    def _predict_process(self, factor: int, times: Floats, series: Ints) -> tuple[Floats, Floats]:
        """Return the moments of the unit-variance process, given the neighbouring points."""
        factor_state, scales = (
            self._get_draws("curve", factor),
            self._get_draws("length_scale", factor),
        )
        if self.kernel != "periodic":
            spacing = float(self.posterior.summary["point_spacing"])
            steps = np.rint(np.log(scales / spacing) / _SCALE_STEP)
            scales = spacing * np.exp(steps * _SCALE_STEP)
        mean, variance = (
            np.zeros((len(factor_state), len(times))),
            np.ones((len(factor_state), len(times))),
        )
        for layout, members in self._group_by_layout(times, series):
            new_points = times[members[0][1]]
            for block in np.array_split(
                np.arange(len(new_points)), 1 + len(new_points) // _BLOCK_POINTS
            ):
                neighbors = _find_neighbors(layout, new_points[block])
                geometry = _compute_distances(layout, neighbors, new_points[block])
                for scale in np.unique(scales):
                    draws = np.flatnonzero(scales == scale)[:, None]
                    weights, residual_variance = self._compute_weights(*geometry, scale)
                    for start, rows in members:
                        known = factor_state[draws[..., None], start + neighbors]
                        mean[draws, rows[block]] = np.einsum("spn,pn->sp", known, weights)
                        variance[draws, rows[block]] = residual_variance
        return mean, variance

    def _group_by_layout(
        self, times: Floats, series: Ints
    ) -> list[tuple[Floats, list[tuple[int, Ints]]]]:
        """Group known series with equal training and new times; members are (first point, rows)."""
        layouts: dict[tuple[bytes, bytes], tuple[Floats, list[tuple[int, Ints]]]] = {}
        for each in np.unique(series[series < len(self.series_start) - 1]):
            start, end = self.series_start[each : each + 2]
            training_points, rows = (
                self.points[start:end],
                np.arange(*np.searchsorted(series, [each, each + 1])),
            )
            key = training_points.tobytes(), times[rows].tobytes()
            layouts.setdefault(key, (training_points, []))[1].append((start, rows))
        return list(layouts.values())

    def _compute_weights(
        self, neighbor_distances: Floats, to_new: Floats, scale: float
    ) -> tuple[Floats, Floats]:
        """Return the kriging weights of each new point, and its conditional variance."""
        correlation = CORRELATION[self.kernel]
        matrix = correlation(neighbor_distances / scale) + _JITTER * np.eye(
            neighbor_distances.shape[-1]
        )
        cross = correlation(to_new / scale)
        if len(matrix) == 1:
            weights = np.linalg.solve(matrix[0], cross.T).T
        else:
            weights = np.linalg.solve(matrix, cross[..., None])[..., 0]
        return weights, (1 - (weights * cross).sum(axis=1)).clip(0) + _JITTER


def _find_neighbors(training_points: Floats, new_points: Floats) -> Ints:
    """Return indices (new points, neighbours) into `training_points`; all if there are few."""
    if len(training_points) <= 2 * _SPATIAL_NEIGHBORS:
        return np.arange(len(training_points))[None].repeat(len(new_points), axis=0)
    if training_points.shape[1] > 1:
        return np.asarray(KDTree(training_points).query(new_points, _SPATIAL_NEIGHBORS)[1])
    after = np.searchsorted(training_points[:, 0], new_points[:, 0])[:, None]
    return np.hstack([after - 1 - _OFFSETS, after + _OFFSETS]).clip(0, len(training_points) - 1)


def _compute_distances(
    training_points: Floats, neighbors: Ints, new_points: Floats
) -> tuple[Floats, Floats]:
    """Return distances among the neighbours (once, if shared) and from them to the new points."""
    shared = (
        training_points[neighbors[:1]]
        if neighbors.shape[1] == len(training_points)
        else training_points[neighbors]
    )
    neighbor_distances = np.linalg.norm(shared[:, :, None] - shared[:, None], axis=3)
    return neighbor_distances, np.linalg.norm(
        training_points[neighbors] - new_points[:, None], axis=2
    )
