"""Noise distributions and table helpers shared by the simulators."""

from __future__ import annotations

from collections.abc import Callable

import numpy as np
import pandas as pd
from numpy.random import Generator

from slimbayes.numerics.arrays import Floats

Seed = int | Generator | None


def _draw_power_noise(rng: Generator, n: int) -> Floats:
    """Draw a signed power of a Gaussian, with lighter or heavier tails (Shimizu et al. 2006)."""
    normal = rng.standard_normal(n)
    low, high = [(0.5, 0.8), (1.2, 2.0)][rng.integers(2)]
    return np.copysign(np.abs(normal) ** rng.uniform(low, high), normal)


_NOISE: dict[str, Callable[[Generator, int], Floats]] = {
    "gaussian": lambda rng, n: rng.standard_normal(n),
    "laplace": lambda rng, n: rng.laplace(size=n),
    "student": lambda rng, n: rng.standard_t(5, n),
    "uniform": lambda rng, n: rng.random(n),
    "gumbel": lambda rng, n: rng.gumbel(size=n),
    "exponential": lambda rng, n: rng.standard_exponential(n),
    "bimodal": lambda rng, n: rng.normal(4.0 * rng.integers(2, size=n)),
    "power": _draw_power_noise,
}


def draw_noise(rng: Generator, distribution: str, n_rows: int, count: int) -> Floats:
    """Draw `count` independent standardised columns, each multiplied by a random sign."""
    names = list(_NOISE)
    check_argument(
        distribution in [*names, "mixed"],
        f"Unknown distribution {distribution!r}; expected one of mixed, {', '.join(names)}",
    )
    check_argument(n_rows >= 2, "n_rows must be at least 2")
    columns = np.zeros((n_rows, count))
    for column in columns.T:
        column[:] = _NOISE[
            names[rng.integers(len(names))] if distribution == "mixed" else distribution
        ](rng, n_rows)
    return standardize_columns(columns) * draw_signs(rng, count)


def mask_cells(rng: Generator, table: pd.DataFrame, probability: float) -> pd.DataFrame:
    check_argument(
        0 <= probability < 1, f"missing must be at least 0 and below 1, not {probability}"
    )
    return table.mask(rng.random(table.shape) < probability) if probability else table


def build_edge_list(matrix: pd.DataFrame) -> pd.DataFrame:
    source, target = np.nonzero(matrix.to_numpy())
    ends = {"source": matrix.index[source], "target": matrix.columns[target]}
    return pd.DataFrame({**ends, "weight": matrix.to_numpy()[source, target]})


def standardize_columns(values: Floats) -> Floats:
    centered = values - values.mean(axis=0)
    centered /= np.sqrt(np.einsum("ij,ij->j", centered, centered) / len(centered))
    return centered


def draw_signs(rng: Generator, shape: int | tuple[int, ...]) -> Floats:
    return 2.0 * rng.integers(2, size=shape) - 1.0


def draw_signed_uniform(
    rng: Generator, low: float, high: float, shape: int | tuple[int, ...]
) -> Floats:
    return draw_signs(rng, shape) * rng.uniform(low, high, shape)


def create_names(prefix: str, count: int) -> pd.Index:
    return pd.Index([f"{prefix}{number}" for number in range(1, count + 1)])


def check_argument(condition: bool, message: str) -> None:
    if not condition:
        raise ValueError(message)
