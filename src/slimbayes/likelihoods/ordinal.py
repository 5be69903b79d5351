"""Binary and ordinal columns: the ordered probit likelihood."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np
from numpy.typing import ArrayLike
from scipy.special import ndtri

from slimbayes.likelihoods.intervals import Likelihood
from slimbayes.numerics.arrays import Floats, Ints

# Added to the count of each level, so that a level without rows has positive probability.
_PSEUDOCOUNT = 0.5


@dataclass(frozen=True)
class OrdinalLikelihood(Likelihood):
    """A cell is at level k if its latent value is between thresholds k - 1 and k.

    With two levels the latent scale is not identified, and the caller must fix it.

    Attributes
    ----------
    level_values : (levels,)
        Ascending, in the units of the cells.
    thresholds : (levels - 1,)
        Ascending.
    """

    level_values: Floats
    thresholds: Floats

    @classmethod
    def fit(cls, values: Floats, level_values: Floats) -> OrdinalLikelihood:
        """Set the thresholds so that a standard normal variable has the observed frequencies."""
        codes = _find_levels(level_values, values[~np.isnan(values)])
        counts = np.bincount(codes, minlength=len(level_values)) + _PSEUDOCOUNT
        return cls(level_values, ndtri(counts.cumsum()[:-1] / counts.sum()))

    def _compute_bounds(self, values: Floats, depth: Floats) -> tuple[Floats, Floats]:
        bounds = np.concatenate([[-np.inf], self.thresholds, [np.inf]])
        codes = _find_levels(self.level_values, values)
        return bounds[codes], bounds[codes + 1]

    def decode(self, latent: Floats, depth: ArrayLike = 1.0) -> Floats:
        return self.level_values[np.searchsorted(self.thresholds, latent)]


def _find_levels(level_values: Floats, values: Floats) -> Ints:
    """Return the index of the nearest level."""
    return np.searchsorted((level_values[1:] + level_values[:-1]) / 2, values)
