"""Random-walk proposals for Metropolis steps."""

from __future__ import annotations

import numpy as np

from slimbayes.numerics.jit import jit_internal


@jit_internal
def draw_symmetric_step(rng: np.random.Generator, min_scale: float, max_scale: float) -> float:
    """Draw a Gaussian step whose standard deviation is log-uniform between the two scales."""
    return rng.standard_normal() * min_scale * np.exp(rng.random() * np.log(max_scale / min_scale))
