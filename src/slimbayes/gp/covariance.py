"""Covariance kernels: their formulas, and the representations that the two solvers use."""

from __future__ import annotations

from collections.abc import Callable

import numpy as np
from scipy.spatial.distance import cdist
from scipy.special import ive

from slimbayes.gp.low_rank import Bases
from slimbayes.numerics.arrays import Floats, Ints

# Correlation at distance x, in length scales. For "periodic", the length scale is the period.
CORRELATION: dict[str, Callable[[Floats], Floats]] = {
    "rbf": lambda x: np.exp(-0.5 * x**2),
    "matern12": lambda x: np.exp(-x),
    "matern32": lambda x: (1 + 3**0.5 * x) * np.exp(-(3**0.5) * x),
    "matern52": lambda x: (1 + 5**0.5 * x + 5 / 3 * x**2) * np.exp(-(5**0.5) * x),
    "periodic": lambda x: np.exp(-2 * np.sin(np.pi * x) ** 2),
}
KERNELS = tuple(CORRELATION)

# Poles of each kernel's spectrum, one of each conjugate pair. A Matérn kernel repeats one pole,
# which is split slightly here; those of the RBF are a least-squares fit to its formula.
# The absolute error of every correlation is below 0.0003.
_POLES = {
    "rbf": (1.425 + 0.4899j, 1.3681 + 1.5018j, 1.2216 + 2.65j),
    "matern12": (1.0,),
    "matern32": (3**0.5 + 0.02j,),
    "matern52": (5**0.5, 5**0.5 + 0.04j),
}
_HARMONICS = 4
MAX_BASIS, MAX_SPATIAL_POINTS = 400, 20_000
_GRID_RATIO = 1.25
_NEGLIGIBLE_VARIANCE = 1e-6


def compute_kernel_terms(kernel: str) -> Floats:
    """Return the kernel as a sum of damped cosines, with rows (a, b, rate, frequency)."""
    if kernel == "periodic":
        harmonic = np.arange(_HARMONICS + 1)
        poles, size = 2j * np.pi * harmonic, ive(harmonic, 1.0)
    else:
        poles = np.array(_POLES[kernel], complex)
        all_poles = np.concatenate([poles, poles[poles.imag > 0].conj()])
        size = np.array([1 / (c * np.prod(all_poles[all_poles != c] ** 2 - c**2)) for c in poles])
    size = size * np.where(poles.imag > 0, 2, 1)
    size /= size.real.sum()
    return np.column_stack([size.real, size.imag, poles.real, poles.imag])


def build_spatial_bases(
    kernel: str,
    points: Floats,
    counts: Ints,
    series_start: Ints,
    min_scale: float,
    max_scale: float,
) -> Bases:
    """Diagonalise the kernel on a grid of length scales. Series with equal points share a basis."""
    if len(points) > MAX_SPATIAL_POINTS:
        raise ValueError(
            f"The rows lie at {len(points):,} points in the plane, and the limit is "
            f"{MAX_SPATIAL_POINTS:,}. Round the coordinates, so that near rows share a point."
        )
    steps = int(np.ceil(np.log(max_scale / min_scale) / np.log(_GRID_RATIO)))
    scales = np.geomspace(min_scale, max_scale, min(steps, 30) + 1)
    offsets = np.zeros((len(scales), len(series_start) - 1, 3), np.int64)
    vectors, spectra = [], []
    first_with_layout: dict[bytes, int] = {}
    next_offset = np.zeros(2, np.int64)
    for series, part in enumerate(map(slice, series_start[:-1], series_start[1:])):
        first_equal = first_with_layout.setdefault(
            points[part].tobytes() + counts[part].tobytes(), series
        )
        if first_equal != series or not len(points[part]):
            offsets[:, series] = offsets[:, first_equal]
            continue
        inducing = _select_inducing_points(points[part])
        distance = cdist(points[part], points[part][inducing])
        for level, scale in enumerate(scales):
            basis, spectrum = _compute_nystrom_basis(
                CORRELATION[kernel](distance / scale), inducing, counts[part]
            )
            offsets[level, series] = *next_offset, len(spectrum)
            next_offset += basis.size, len(spectrum)
            vectors.append(basis.astype(np.float32).ravel())
            spectra.append(spectrum)
    return Bases(scales, series_start, offsets, np.concatenate(vectors), np.concatenate(spectra))


def build_empty_bases() -> Bases:
    """Return the placeholder `Bases` of a process with one-dimensional inputs."""
    integers = np.empty(0, np.int64)
    floats = np.empty(0)
    return Bases(floats, integers, integers.reshape(0, 0, 3), floats.astype(np.float32), floats)


def _select_inducing_points(points: Floats) -> Ints:
    """Select up to `MAX_BASIS` points by farthest-point sampling."""
    chosen, distance = [0], np.full(len(points), np.inf)
    while len(chosen) < min(MAX_BASIS, len(points)):
        distance = np.minimum(distance, np.linalg.norm(points - points[chosen[-1]], axis=1))
        chosen.append(int(distance.argmax()))
    return np.array(chosen)


def _compute_nystrom_basis(
    correlation: Floats, inducing: Ints, counts: Ints
) -> tuple[Floats, Floats]:
    """Return Nyström basis vectors, orthogonal over rows, and their mean squares.

    `correlation` has shape (points, inducing points).
    """
    variance, axes = np.linalg.eigh(correlation[inducing])
    keep = variance > _NEGLIGIBLE_VARIANCE
    root = correlation @ (axes[:, keep] / np.sqrt(variance[keep]))
    spectrum, rotation = np.linalg.eigh((root.T * counts) @ root / counts.sum())
    return (root @ rotation).T, spectrum.clip(0)
