"""Random numbers for loops that must vectorise: one draw of the generator keys a hashed counter."""

from __future__ import annotations

import numpy as np

from slimbayes.factors.normal_approximations import approximate_quantile
from slimbayes.likelihoods.gaussian_mixture import hash_to_uniform
from slimbayes.numerics.arrays import Singles
from slimbayes.numerics.jit import jit_internal, jit_kernel


@jit_internal
def draw_key(rng: np.random.Generator) -> np.uint32:
    return np.uint32(rng.random() * 2.0**32)


@jit_kernel
def fill_standard_normal(key: np.uint32, out: Singles) -> None:
    """Fill `out` by inversion of 23-bit uniform values, which bounds it at 5.3 in magnitude."""
    for index in range(len(out)):
        out[index] = approximate_quantile(hash_to_uniform(key, index))
