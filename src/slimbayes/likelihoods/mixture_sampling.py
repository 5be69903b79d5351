"""Store a mixture table in a posterior's summary, and sample from the stored table."""

from __future__ import annotations

from typing import Any

import numpy as np
import xarray as xr
from numpy.typing import NDArray

from slimbayes.likelihoods.gaussian_mixture import MixtureTable
from slimbayes.numerics.arrays import Floats


def serialize_mixtures(mixtures: MixtureTable) -> dict[str, tuple[tuple[str, str], Floats]]:
    """Return the summary variables that make a saved fit independent of `mixtures.csv`."""
    arrays = {"shape_weight": mixtures.weight, "shape_mean": mixtures.mean, "shape_sd": mixtures.sd}
    return {name: (("shape", "component"), values) for name, values in arrays.items()}


def draw_from_mixtures(
    rng: np.random.Generator, summary: xr.Dataset, mixture_indices: NDArray[Any]
) -> Floats:
    """Draw one value from each standardised mixture in `mixture_indices`."""
    bounds = summary["shape_weight"].to_numpy().cumsum(axis=1)
    uniform, component = rng.random(mixture_indices.shape), np.zeros(mixture_indices.shape, int)
    for bound in bounds.T[:-1]:
        component += uniform >= bound[mixture_indices]
    mean, sd = (
        summary[name].to_numpy()[mixture_indices, component] for name in ("shape_mean", "shape_sd")
    )
    values: Floats = mean + sd * rng.standard_normal(mixture_indices.shape)
    return values
