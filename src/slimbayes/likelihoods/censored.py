"""Columns with detection limits: the tobit likelihood."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np
from numpy.typing import ArrayLike

from slimbayes.likelihoods.intervals import Likelihood
from slimbayes.numerics.arrays import Floats

# A cell this close to a limit, in standard deviations, is censored. It covers rounding errors.
_LIMIT_TOLERANCE = 1e-9


@dataclass(frozen=True)
class CensoredLikelihood(Likelihood):
    """A cell is its latent value, clipped to the limits. An absent limit is infinite."""

    lower_limit: float
    upper_limit: float

    def _compute_bounds(self, values: Floats, depth: Floats) -> tuple[Floats, Floats]:
        clipped = self.decode(values)
        return (
            np.where(values <= self.lower_limit + _LIMIT_TOLERANCE, -np.inf, clipped),
            np.where(values >= self.upper_limit - _LIMIT_TOLERANCE, np.inf, clipped),
        )

    def decode(self, latent: Floats, depth: ArrayLike = 1.0) -> Floats:
        return np.clip(latent, self.lower_limit, self.upper_limit)
