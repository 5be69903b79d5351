"""Rebuild src/slimbayes/likelihoods/mixtures.csv: a Gaussian mixture for each noise distribution.

    uv run python tools/fit_mixtures.py

Left-skewed distributions are not listed, since the package mirrors the right-skewed ones.
"""

from __future__ import annotations

import csv
from collections.abc import Callable, Iterator
from pathlib import Path

import numpy as np
from scipy import stats

from slimbayes.numerics.arrays import Floats

Density = Callable[[Floats], Floats]
Mixture = tuple[Floats, Floats, Floats]

COMPONENTS = 8
# A wide, rare component keeps one outlier from excluding a light-tailed distribution.
OUTLIER_WEIGHT, OUTLIER_SD = 5e-4, 3.0
GRID = np.sinh(np.linspace(-7, 7, 28001)) / 4
PATH = Path(__file__).parents[1] / "src/slimbayes/likelihoods/mixtures.csv"


def build_two_piece_density(density: Density, skew: float) -> Density:
    return lambda x: density(np.where(x > 0, x / skew, x * skew) * skew**0.5)


def iter_target_densities() -> Iterator[tuple[str, str, Density]]:
    """Yield (family, name, unnormalised density)."""
    yield "laplace", "laplace", stats.laplace.pdf
    for degrees in (2.5, 3, 4, 5, 7, 10, 15, 30):
        yield "student", f"student {degrees}", stats.t(degrees).pdf
    for power in (0.5, 0.65, 0.8, 1.2, 1.5, 2.4, 3, 4, 6, 10, 30):
        yield "symmetric", f"power {power}", stats.gennorm(power).pdf
    for skew in (1.15, 1.35, 1.7, 2.4):
        for power in (0.65, 1, 1.4, 2, 3.5):
            yield (
                "skewed",
                f"power {power} skew {skew}",
                build_two_piece_density(stats.gennorm(power).pdf, skew),
            )
        for degrees in (2.5, 4, 8):
            yield (
                "skewed",
                f"student {degrees} skew {skew}",
                build_two_piece_density(stats.t(degrees).pdf, skew),
            )
    for shape in (1, 1.4, 2, 3, 5, 10, 25):
        yield "skewed", f"gamma {shape}", stats.gamma(shape).pdf
    for log_sd in (0.35, 0.5, 0.7, 0.9, 1.2, 1.5):
        yield "skewed", f"log-normal {log_sd}", stats.lognorm(log_sd).pdf
    for a, b in ((1, 1.5), (1, 2), (1, 4), (2, 4)):
        yield "skewed", f"beta {a} {b}", stats.beta(a, b, scale=4).pdf
    for offset in (1.2, 1.6, 2.2, 3.2):
        for weight in (0.5, 0.3, 0.12):
            family = "symmetric" if weight == 0.5 else "skewed"
            yield (
                family,
                f"two modes {offset} share {weight}",
                build_bimodal_density(offset, weight),
            )
    for notch in (0.25, 0.6):
        yield "symmetric", f"notch {notch}", lambda x, a=notch: abs(x) ** a * stats.norm.pdf(x)


def build_bimodal_density(offset: float, weight: float) -> Density:
    return lambda x: weight * stats.norm.pdf(x - offset) + (1 - weight) * stats.norm.pdf(x + offset)


def discretize_density(density: Density) -> tuple[Floats, Floats]:
    """Return the distribution as weighted points of mean 0 and variance 1."""
    mass = density(GRID) * np.gradient(GRID)
    mass /= mass.sum()
    centred = GRID - mass @ GRID
    points = centred / np.sqrt(mass @ centred**2)
    cell = np.round(np.arcsinh(4 * points) * 50).astype(int)
    pooled = np.bincount(cell - cell.min(), mass)
    is_kept = pooled > 1e-12
    return np.bincount(cell - cell.min(), mass * points)[is_kept] / pooled[is_kept], pooled[is_kept]


def run_em(points: Floats, mass: Floats, start: Mixture, min_sd: float) -> tuple[float, Mixture]:
    """Run expectation-maximisation; return the mean log density and the mixture."""
    weight, mean, sd = start
    for _ in range(600):
        joint = weight / sd * np.exp(-0.5 * ((points[:, None] - mean) / sd) ** 2) + 1e-300
        responsibility = joint * (mass / joint.sum(1))[:, None]
        weight = responsibility.sum(0)
        mean = points @ responsibility / weight
        sd = np.sqrt(np.maximum(points**2 @ responsibility / weight - mean**2, min_sd**2))
    return mass @ np.log(joint.sum(1)), (weight, mean, sd)


def fit_mixture(family: str, density: Density) -> Mixture:
    points, mass = discretize_density(density)
    has_outlier_component = family not in ("laplace", "student")
    size = COMPONENTS - has_outlier_component
    quartiles = np.interp([0.25, 0.5, 0.75], mass.cumsum(), points)
    equal_weights = np.full(size, 1 / size)
    quantile_means = np.interp(stats.norm.cdf(np.linspace(-1.7, 1.7, size)), mass.cumsum(), points)
    starts = [
        (
            equal_weights,
            np.full(size, quartiles[1] * (family == "skewed")),
            np.geomspace(0.15, 8, size),
        )
    ]
    if has_outlier_component:
        starts.append((equal_weights, quantile_means, np.abs(np.gradient(quantile_means)) + 0.1))
    # Narrower components would slow the Gibbs sampler and fall between the bins.
    min_sd = (
        0.07 * (quartiles[2] - quartiles[0])
        + 0.1 * min(abs(quartiles[0]), 0.5) * has_outlier_component
    )
    weight, mean, sd = max((run_em(points, mass, s, min_sd) for s in starts), key=lambda f: f[0])[1]
    if family != "skewed":  # exact symmetry, so that a column's sign never matters
        mirror = np.arange(size)[::-1] if np.ptp(mean) > 0.2 else np.arange(size)
        weight, sd = (weight + weight[mirror]) / 2, (sd + sd[mirror]) / 2
        mean = (mean - mean[mirror]) / 2
    if has_outlier_component:
        weight = np.append(weight * (1 - OUTLIER_WEIGHT), OUTLIER_WEIGHT)
        mean, sd = np.append(mean, 0), np.append(sd, OUTLIER_SD)
    return weight, mean, sd


if __name__ == "__main__":
    with PATH.open("w", newline="") as file:
        writer = csv.writer(file, lineterminator="\n")
        parts = [f"{part}{c}" for part in ("weight", "mean", "sd") for c in range(COMPONENTS)]
        writer.writerow(["family", "name", *parts])
        for family, name, density in iter_target_densities():
            numbers = np.concatenate(fit_mixture(family, density))
            writer.writerow([family, name, *(f"{number:.5g}" for number in numbers)])
