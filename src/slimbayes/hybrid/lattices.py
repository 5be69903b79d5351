"""The lattice rules and density tables with which latents are integrated out."""

from __future__ import annotations

import itertools
from functools import cache
from typing import NamedTuple

import numpy as np

from slimbayes.hybrid.quadrature import TABLE_RANGE, TABLE_RESOLUTION
from slimbayes.hybrid.sources import WIDTH_STEP
from slimbayes.likelihoods.mixture_table import load_mixture_table, tabulate_log_densities
from slimbayes.numerics.arrays import Floats, Singles

_NOISE_LEVELS, _WIDTH_LEVELS, _OFFSET_COUNT = 16, 8, 256
# The narrowest peak that the rule resolves, as a fraction of the node spacing.
_RESOLUTION = 0.35
# For 1, 2 and 3 latents: a basis of the thinnest covering lattice, and the number of nodes.
# The nodes extend to about five standard deviations, as rows with an outlier require.
_LATTICES = {
    1: (0.66 * np.eye(1), 16),
    2: (1.15 * np.array([[1, 0], [0.5, 0.75**0.5]]), 64),
    3: (1.85 * np.array([[1, 0, 0], [0, 1, 0], [0.5, 0.5, 0.5]]), 160),
}


class Lattice(NamedTuple):
    """The fields of the same names in `Integrand`."""

    nodes: Floats
    log_node_weight: float
    offsets: Singles
    resolution: float


@cache
def build_lattice(latent_count: int) -> Lattice:
    """Return a rule that, averaged over its offsets, is exact for the standard Gaussian."""
    if latent_count == 0:
        return Lattice(np.zeros((1, 0)), 0.0, np.zeros((0, _OFFSET_COUNT), np.float32), 0.0)
    basis, count = _LATTICES[latent_count]
    # The rotation prevents the nodes from projecting onto a few values of any one source.
    basis = basis @ np.linalg.qr(np.eye(latent_count) + 0.3 * np.tri(latent_count, k=-1))[0]
    coordinates = range(-int(count ** (1 / latent_count)) - 1, int(count ** (1 / latent_count)) + 2)
    nodes = (np.array(list(itertools.product(coordinates, repeat=latent_count))) + 0.5) @ basis
    nodes = nodes[np.argsort(_compute_squared_norms(nodes).round(9), kind="stable")[:count]]
    offsets = (
        np.outer(np.arange(_OFFSET_COUNT), np.sqrt([2, 3, 5][:latent_count])) % 1 - 0.5
    ) @ basis
    mass = np.exp(-_compute_squared_norms(offsets[:, None] + nodes) / 2).sum(axis=1).mean()
    return Lattice(
        nodes,
        float(latent_count / 2 * np.log(2 * np.pi) - np.log(mass)),
        np.ascontiguousarray(offsets.T, np.float32),
        float(_RESOLUTION * abs(np.linalg.det(basis)) ** (1 / latent_count)),
    )


@cache
def build_source_tables(families: tuple[str, ...]) -> tuple[Singles, Singles, Singles]:
    """Return `density`, `slope` and `convolved_density` of an `Integrand` for `families`."""
    mixtures = [load_mixture_table(family) for family in families]
    weight, mean, sd = map(
        np.concatenate, zip(*((f.weight, f.mean, f.sd) for f in mixtures), strict=True)
    )
    levels = [
        _evaluate_on_grid(weight, mean, sd.clip(min=level * WIDTH_STEP))
        for level in range(_WIDTH_LEVELS)
    ]
    density, slope = map(np.concatenate, zip(*levels, strict=True))
    convolved = [
        tabulate_log_densities(
            weight,
            mean * signal_fraction**0.5,
            np.sqrt(1 + signal_fraction * (sd**2 - 1)),
        )
        for signal_fraction in 1 - (np.arange(_NOISE_LEVELS) / _NOISE_LEVELS) ** 2
    ]
    return np.ascontiguousarray(density), np.ascontiguousarray(slope), np.array(convolved)


def _evaluate_on_grid(weight: Floats, mean: Floats, sd: Floats) -> tuple[Singles, Singles]:
    """Return the mixture densities, rescaled to variance 1, and their negative log slopes."""
    total_sd = np.sqrt((weight * (mean**2 + sd**2)).sum(axis=1, keepdims=True))
    parts = weight, mean / total_sd, sd / total_sd
    weights, means, sds = (part.T[..., None].astype(np.float32, order="C") for part in parts)
    grid = (
        np.arange(
            -TABLE_RESOLUTION * TABLE_RANGE, TABLE_RESOLUTION * TABLE_RANGE + 1, dtype=np.float32
        )
        / TABLE_RESOLUTION
    )
    standardized = (grid - means) / sds
    densities = (
        weights
        / sds
        / (2 * np.pi) ** 0.5
        * np.exp(-np.minimum(standardized * standardized / 2, 60))
    )
    return densities.sum(axis=0), (densities * standardized / sds).sum(axis=0) / densities.sum(
        axis=0
    )


def _compute_squared_norms(points: Floats) -> Floats:
    squares: Floats = (points**2).sum(axis=-1)
    return squares
