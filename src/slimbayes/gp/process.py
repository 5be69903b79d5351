"""Gaussian process factors: the design that all chains share, and the state of one chain."""

from __future__ import annotations

from dataclasses import dataclass
from itertools import pairwise, product
from typing import Any

import numpy as np
import xarray as xr
from numpy.typing import NDArray
from scipy.sparse import csr_array, vstack
from scipy.spatial import KDTree

from slimbayes.data.schema import Dataset
from slimbayes.gp.covariance import (
    KERNELS,
    build_empty_bases,
    build_spatial_bases,
    compute_kernel_terms,
)
from slimbayes.gp.updates import (
    ROUGHNESS,
    SCALE,
    GPFactor,
    Process,
    compute_log_evidence,
    update_factor,
)
from slimbayes.numerics.arrays import Floats, Ints

GP_PRIORS = ("gp", "tp")
T_DEGREES = 4.0
# Shape of the Gamma prior on 1 / length_scale^2, which is nearly flat in log(length_scale).
_SCALE_SHAPE = 0.1


@dataclass(frozen=True)
class GPDesign:
    """The distinct points at which rows were taken, sorted by series and time, and the prior.

    Attributes
    ----------
    points : (points, coordinates)
    rank : (points,)
        Each point's index in an order that keeps series, and nearby points within them, adjacent.
    spacing
        The median distance from a point to the nearest one of its series.
    """

    kernel: str
    points: Floats
    rank: Ints
    spacing: float
    process: Process

    def __deepcopy__(self, memo: dict[int, Any]) -> GPDesign:
        return self  # Immutable, and large for spatial inputs.

    def start(self, n_factors: int) -> GPState:
        return GPState(self, n_factors)

    def serialize_constants(self) -> xr.Dataset:
        """Return the constants that prediction from a saved fit needs."""
        return xr.Dataset(
            {
                "point_time": (("point", "coordinate"), self.points),
                "point_series": ("point", self.process.point_series),
                "row_point": ("row", self.process.row_point),
                "curve_kernel": KERNELS.index(self.kernel),
                "curve_degrees": self.process.degrees_of_freedom,
                "point_spacing": self.spacing,
            }
        )

    def build_pooling_matrix(self) -> csr_array:
        """Return a matrix (pools, rows) of single rows and of sums over 3, 9, ... adjacent rows.

        Each sum is divided by the square root of its length. White noise then has the same
        variance in every pool, while a smooth signal grows with the length.
        """
        in_order = np.argsort(self.rank[self.process.row_point], kind="stable")
        series = self.process.point_series[self.process.row_point[in_order]]
        position = np.arange(len(series)) - np.searchsorted(series, series)
        levels, length = [], 1
        while length == 1 or length <= position.max() / 3:
            pool = np.cumsum(position % length == 0) - 1
            levels.append(csr_array((np.bincount(pool)[pool] ** -0.5, (pool, in_order))))
            length *= 3
        return csr_array(vstack(levels))

    def compute_slow_rotation(self, scores: Floats) -> Floats:
        """Return the rotation that sorts whitened scores by smoothness (slow feature analysis)."""
        pooled = self.build_pooling_matrix() @ (scores - scores.mean(axis=0))
        return np.linalg.eigh(pooled.T @ pooled)[1]


def build_gp_design(rows: Dataset, prior: str, kernel: str) -> GPDesign:
    """Build the design of a Gaussian process (``"gp"``) or a t-process (``"tp"``)."""
    if kernel not in KERNELS:
        raise ValueError(f"kernel must be one of {', '.join(map(repr, KERNELS))}, not {kernel!r}.")
    if rows.times is None:
        raise ValueError(f"prior={prior!r} needs the time of each row: give `times`.")
    is_one_dimensional = rows.times.shape[1] == 1
    if kernel == "periodic" and not is_one_dimensional:
        raise ValueError("kernel='periodic' needs one time for each row, not points in the plane.")
    distinct, row_point, counts = np.unique(
        np.column_stack([rows.series, rows.times]), axis=0, return_inverse=True, return_counts=True
    )
    series, points = distinct[:, 0].astype(np.int64), np.ascontiguousarray(distinct[:, 1:])
    series_start = np.searchsorted(series, np.arange(series[-1] + 2))
    rank, spacing, span = _compute_geometry(points, series_start)
    # A period shorter than two spacings is aliased.
    min_scale = (2 if kernel == "periodic" else 0.25) * spacing
    # With several series, a nearly constant process still explains differences between them.
    max_scale = (8 if series[-1] and kernel != "periodic" else 2) * span + spacing
    process = Process(
        row_point=row_point.ravel(),
        point_series=series,
        times=points[:, 0] - points[series_start[series], 0] if is_one_dimensional else np.empty(0),
        terms=compute_kernel_terms(kernel),
        bases=build_empty_bases()
        if is_one_dimensional
        else build_spatial_bases(kernel, points, counts, series_start, min_scale, max_scale),
        shape=_SCALE_SHAPE,
        rate=spacing**2 / 4,
        min_scale=min_scale,
        max_scale=max_scale,
        min_step=len(points) ** (-1.5 if kernel == "periodic" else -0.4),
        degrees_of_freedom=T_DEGREES if prior == "tp" else 0.0,
    )
    return GPDesign(kernel, points, rank, spacing, process)


def _compute_geometry(points: Floats, series_start: Ints) -> tuple[Ints, float, float]:
    """Return each point's rank, the median nearest-neighbour distance and the largest extent."""
    rank, gaps, span = np.arange(len(points)), [], 0.0
    for first, end in pairwise(series_start):
        if end - first > 1:
            part = points[first:end]
            tree = KDTree(part, leafsize=1)
            rank[first + tree.indices] = np.arange(first, end)
            gaps.append(tree.query(part, k=[2])[0])
            span = max(span, float(np.linalg.norm(np.ptp(part, axis=0))))
    if span == 0:
        raise ValueError(
            "No series has rows at two different times, so there is no curve to learn. "
            "Check `times` and `series`, or use a prior that needs no times."
        )
    return rank, float(np.median(np.concatenate(gaps))), span


class GPState:
    """The hyperparameters and process values of all factors of one chain.

    The likelihood of a factor z is ``exp(sum(linear * z - precision * z**2 / 2))``, with one
    non-negative precision for each row.

    Attributes
    ----------
    dims
        For each name in `record`, its dimensions after the first, which is ``factor``.
    signed
        The recorded names that change sign with their factor.
    """

    signed = frozenset({"curve"})

    def __init__(self, design: GPDesign, n_factors: int) -> None:
        self.design = design
        self.hyper = np.tile([design.process.max_scale / 2, 0.5], (n_factors, 1))
        self.sigma = np.ones((n_factors, design.process.point_series[-1] + 1))
        self.values = np.zeros((n_factors, len(design.points)))
        self.is_initialized = np.zeros(n_factors, bool)
        self.dims = {"length_scale": (), "own_share": (), "curve": ("point",)}
        if design.process.degrees_of_freedom:
            self.dims["series_scale"] = ("series",)

    def draw(
        self,
        rng: np.random.Generator,
        factor: int,
        precision: Floats,
        linear: Floats,
        current: Floats,
    ) -> Floats:
        """Update one factor's hyperparameters, and return a new draw of its `current` scores."""
        p, b, z = np.array(precision, float), np.array(linear, float), np.array(current, float)
        self.initialize(factor, p, b)
        update_factor(rng, self.design.process, self._get_factor(factor), p, b, z)
        return z

    def initialize(self, factor: int, precision: Floats, linear: Floats) -> None:
        """On first use, set the factor's hyperparameters by a grid search of the evidence."""
        if self.is_initialized[factor] or not precision.any():
            return
        process, part = self.design.process, self._get_factor(factor)
        self.hyper[factor] = max(
            _build_hyperparameter_grid(self.design, linear),
            key=lambda hyper: compute_log_evidence(
                process, part._replace(hyper=hyper), precision, linear
            ),
        )
        self.is_initialized[factor] = True

    def compute_evidence(self, factor: int, precision: Floats, linear: Floats) -> float:
        """Return the log marginal likelihood under the factor's current hyperparameters."""
        p, b = np.array(precision, float), np.array(linear, float)
        self.initialize(factor, p, b)
        return compute_log_evidence(self.design.process, self._get_factor(factor), p, b)

    def record(self) -> dict[str, NDArray[Any]]:
        """Return copies of the variables that a draw stores."""
        scale, grid = self.hyper[:, SCALE].copy(), self.design.process.bases.scales
        if len(grid):
            scale = grid[np.searchsorted(np.sqrt(grid[:-1] * grid[1:]), scale, side="right")]
        kept = {
            "length_scale": scale,
            "own_share": self.hyper[:, ROUGHNESS].clip(0, 1) ** 2,
            "curve": self.values.astype(np.float32),
            "series_scale": self.sigma.copy(),
        }
        return {name: kept[name] for name in self.dims}

    def _get_factor(self, factor: int) -> GPFactor:
        return GPFactor(self.hyper[factor], self.sigma[factor], self.values[factor])


def _build_hyperparameter_grid(design: GPDesign, linear: Floats) -> Floats:
    """Return a coarse grid of (length scale, roughness)."""
    if design.kernel == "periodic":
        scales = _find_candidate_periods(design.process, linear)
    else:
        low, high = design.process.min_scale, design.process.max_scale
        scales = np.geomspace(low, high, int(np.log2(high / low)) + 3)[1:-1]
    return np.array([*product(scales, (0.0, 0.5)), (scales[0], 1.0)])


def _find_candidate_periods(process: Process, linear: Floats) -> Floats:
    """Return the highest periodogram peaks, and twice each in case a peak is a harmonic."""
    longest_series = np.bincount(process.point_series).max()
    step = max(process.min_scale / 8, process.max_scale / (64 * longest_series))
    size = 4 * int(process.max_scale / step)  # Zero-padded, for a finer frequency grid.
    slot = np.rint(process.times / step).astype(np.int64)[process.row_point]
    series = process.point_series[process.row_point]
    power = np.zeros(size // 2 + 1)
    for each in np.argsort(-np.bincount(series), kind="stable")[:20]:
        signal = linear[series == each] - linear[series == each].mean()
        power += np.abs(np.fft.rfft(np.bincount(slot[series == each], signal, size))) ** 2
    period = size * step / np.arange(len(power)).clip(0.5)
    power[period < process.min_scale] = 0
    peak = (power >= np.roll(power, 1)) & (power >= np.roll(power, -1))
    best = period[np.argsort(-power * peak, kind="stable")[:4]]
    return np.concatenate([best, 2 * best]).clip(process.min_scale, process.max_scale)
