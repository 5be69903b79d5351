"""Likelihoods in which a cell is an interval of a latent Gaussian variable N(mean, sd^2).

An exact value is an interval of width 0, and a missing cell is the whole line. Given the latent
values, every column is a linear Gaussian regression, so all columns share one Gram matrix.
"""

from __future__ import annotations

from abc import ABC, abstractmethod
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from slimbayes.likelihoods.truncated_normal import (
    fill_log_probabilities,
    fill_truncated_draws,
    fill_truncated_moments,
)
from slimbayes.numerics.arrays import Floats


class Intervals(NamedTuple):
    """The bounds of the latent value of each cell. `mean` and `sd` broadcast against them."""

    lower: Floats
    upper: Floats

    def compute_log_probability(self, mean: ArrayLike, sd: ArrayLike) -> Floats:
        """Return each interval's log probability; for an exact value, its log density."""
        lower, upper = self._standardize_bounds(mean, sd)
        result = np.empty(lower.shape)
        fill_log_probabilities(lower.ravel(), upper.ravel(), result.ravel())
        return result - np.where(self.lower == self.upper, np.log(sd), 0.0)

    def compute_gradient(self, mean: ArrayLike, sd: ArrayLike) -> tuple[Floats, Floats]:
        """Return the derivative of the log probability in `mean`, and minus its second derivative.

        The latter is the cell's precision in iteratively reweighted least squares, and
        ``mean + gradient / precision`` is its working response.
        """
        lower, upper = self._standardize_bounds(mean, sd)
        shift, variance = np.empty((2, *lower.shape))
        fill_truncated_moments(lower.ravel(), upper.ravel(), shift.ravel(), variance.ravel())
        return shift / np.asarray(sd), (1 - variance) / np.square(sd)

    def draw_latent(self, rng: np.random.Generator, mean: ArrayLike, sd: ArrayLike) -> Floats:
        """Draw each latent value from N(mean, sd^2) truncated to its interval."""
        lower, upper = self._standardize_bounds(mean, sd)
        result = np.empty(lower.shape)
        fill_truncated_draws(rng, lower.ravel(), upper.ravel(), result.ravel())
        latent: Floats = np.asarray(mean) + np.asarray(sd) * result
        return latent

    def _standardize_bounds(self, mean: ArrayLike, sd: ArrayLike) -> tuple[Floats, Floats]:
        lower, upper = ((bound - np.asarray(mean)) / np.asarray(sd) for bound in self)
        return np.ascontiguousarray(lower, float), np.ascontiguousarray(upper, float)


class Likelihood(ABC):
    """The map between the cells of one column and its latent variable.

    Cells are in the standardised units of `Dataset.values`, with NaN for a missing one. `depth` is
    the exposure of each row, relative to an average row; only counts use it.
    """

    @abstractmethod
    def _compute_bounds(self, values: Floats, depth: Floats) -> tuple[Floats, Floats]:
        """Return the latent bounds of observed cells."""

    @abstractmethod
    def decode(self, latent: Floats, depth: ArrayLike = 1.0) -> Floats:
        """Return the cell that each latent value produces."""

    def compute_intervals(self, values: Floats, depth: ArrayLike = 1.0) -> Intervals:
        """Return the latent interval of each cell."""
        lower, upper = np.full(values.shape, -np.inf), np.full(values.shape, np.inf)
        is_observed = ~np.isnan(values)
        lower[is_observed], upper[is_observed] = self._compute_bounds(
            values[is_observed], np.broadcast_to(depth, values.shape)[is_observed].astype(float)
        )
        return Intervals(lower, upper)

    def log_prob(
        self, values: Floats, mean: ArrayLike, sd: ArrayLike, depth: ArrayLike = 1.0
    ) -> Floats:
        """Return each cell's log probability: a density if it is exact, and 0 if it is missing."""
        return self.compute_intervals(values, depth).compute_log_probability(mean, sd)

    def sample(
        self, rng: np.random.Generator, mean: Floats, sd: ArrayLike, depth: ArrayLike = 1.0
    ) -> Floats:
        """Draw one cell for each entry of `mean`."""
        return self.decode(rng.normal(mean, np.asarray(sd, float)), depth)
