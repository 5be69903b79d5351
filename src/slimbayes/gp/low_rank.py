"""A Gaussian process over two or more coordinates, with a low-rank basis for each length scale.

Within a series ``f = basis' w`` with standard normal w. The likelihood is
``exp(b f - p f**2 / 2)``, where p must be proportional to the number of rows at each point.
The posterior precision of w is then diagonal: ``1 + sum(p) * spectrum``.
"""

import math
from typing import NamedTuple

import numpy as np

from slimbayes.numerics.arrays import Floats, Ints, Singles
from slimbayes.numerics.jit import jit_internal


class Bases(NamedTuple):
    """The concatenated basis vectors of every length scale and series.

    Attributes
    ----------
    scales : (scales,)
        Ascending; empty for one-dimensional inputs.
    series_start : (series + 1,)
        The index of the first point of each series.
    offsets : (scales, series, 3)
        The offset into `vectors`, the offset into `spectrum`, and the rank.
    """

    scales: Floats
    series_start: Ints
    offsets: Ints
    vectors: Singles
    spectrum: Floats


@jit_internal
def find_nearest_scale(bases: Bases, scale: float) -> int:
    """Return the index of the grid's length scale that is nearest on the log scale."""
    level = 0
    while level + 1 < len(bases.scales):
        if scale * scale < bases.scales[level] * bases.scales[level + 1]:
            break
        level += 1
    return level


@jit_internal
def _project_on_basis(vector: Singles, b: Floats) -> float:
    total = 0.0
    for n in range(len(b)):
        total += vector[n] * b[n]
    return total


@jit_internal
def _compute_weight_posterior(
    bases: Bases, level: int, series: int, p: Floats, b: Floats
) -> tuple[Floats, Floats]:
    """Return the posterior precision and linear term of the basis weights of one series."""
    first, end = bases.series_start[series], bases.series_start[series + 1]
    start, rank = bases.offsets[level, series, 0], bases.offsets[level, series, 2]
    total = 0.0
    for n in range(first, end):
        total += p[n]
    precision, linear = np.empty(rank), np.empty(rank)
    for k in range(rank):
        precision[k] = 1.0 + total * bases.spectrum[bases.offsets[level, series, 1] + k]
        linear[k] = _project_on_basis(bases.vectors[start + k * (end - first) :], b[first:end])
    return precision, linear


@jit_internal
def add_low_rank_evidence(bases: Bases, scale: float, p: Floats, b: Floats, out: Floats) -> None:
    """Add the log marginal likelihood of each series to `out`."""
    level = find_nearest_scale(bases, scale)
    for series in range(len(out)):
        precision, linear = _compute_weight_posterior(bases, level, series, p, b)
        for k in range(len(linear)):
            out[series] += 0.5 * (linear[k] * linear[k] / precision[k] - math.log(precision[k]))


@jit_internal
def draw_low_rank_values(
    rng: np.random.Generator, bases: Bases, scale: float, p: Floats, b: Floats
) -> Floats:
    """Draw f from its posterior."""
    level, f = find_nearest_scale(bases, scale), np.zeros(len(p))
    for series in range(len(bases.series_start) - 1):
        precision, linear = _compute_weight_posterior(bases, level, series, p, b)
        part = f[bases.series_start[series] : bases.series_start[series + 1]]
        for k in range(len(linear)):
            weight = (linear[k] + math.sqrt(precision[k]) * rng.standard_normal()) / precision[k]
            vector = bases.vectors[bases.offsets[level, series, 0] + k * len(part) :]
            for n in range(len(part)):
                part[n] += weight * vector[n]
    return f
