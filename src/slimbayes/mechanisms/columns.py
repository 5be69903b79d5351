"""How one column enters a mechanism: its working scale as a parent, and its likelihood as a child.

"Values" are in the standardised units of `Dataset.values`. The working scale is the value itself,
a standardised logarithm of it, or the code 0, 1, ... of a categorical level.
"""

from __future__ import annotations

from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from scipy.special import ndtr

from slimbayes.data.column_types import BINARY, CATEGORICAL, CENSORED, COUNT, ORDINAL
from slimbayes.data.schema import Schema
from slimbayes.likelihoods.censored import CensoredLikelihood
from slimbayes.likelihoods.count import CountLikelihood
from slimbayes.likelihoods.gaussian_mixture import HALF_LOG_TAU
from slimbayes.likelihoods.intervals import Intervals, Likelihood
from slimbayes.likelihoods.ordinal import OrdinalLikelihood
from slimbayes.numerics.arrays import Floats

# A logarithm applies up to this factor beyond the training range.
_RANGE_MARGIN = 3.0
# Working values are stored in single precision, so a limit is recognised within this distance.
_LIMIT_TOLERANCE = 1e-5
_LATENT_GRID, _PREDICTOR_GRID_SIZE = np.linspace(-8, 8, 321), 65
# A censored latent is integrated within this many standard deviations of its mean.
_MAX_Z = 6.5
_NODES, _NODE_WEIGHTS = np.polynomial.legendre.leggauss(24)


class Logarithm(NamedTuple):
    """The map v -> (log(v + offset) - center) / scale.

    v + offset is proportional to the value in the data's units, plus 1 for a count. Outside
    [low, high] the logarithm is replaced by its tangent, so the map is a bijection of the reals.
    """

    offset: float
    center: float
    scale: float
    low: float
    high: float

    @classmethod
    def fit(cls, values: Floats, offset: float) -> Logarithm:
        positive = values[~np.isnan(values)] + offset
        low, high = positive.min() / _RANGE_MARGIN, positive.max() * _RANGE_MARGIN
        return cls(offset, np.log(positive).mean(), np.log(positive).std(), low, high)


@dataclass(frozen=True)
class Column:
    """`likelihood` is None for a continuous or categorical column."""

    logarithm: Logarithm | None = None
    likelihood: Likelihood | None = None
    level_values: Floats = field(default_factory=lambda: np.zeros(0))
    is_categorical: bool = False

    def to_working(self, values: NDArray[Any]) -> Floats:
        if self.is_categorical:
            return np.rint(np.interp(values, self.level_values, np.arange(len(self.level_values))))
        if self.logarithm is None:
            return values
        offset, center, scale, low, high = self.logarithm
        inside = np.clip(values + offset, low, high)
        working: Floats = (np.log(inside) + (values + offset) / inside - 1 - center) / scale
        return working

    def from_working(self, working: NDArray[Any]) -> Floats:
        if self.is_categorical:
            return np.interp(working, np.arange(len(self.level_values)), self.level_values)
        if self.logarithm is None:
            return working
        offset, center, scale, low, high = self.logarithm
        logarithm = np.asarray(working, float) * scale + center
        inside = logarithm.clip(np.log(low), np.log(high))
        values: Floats = np.exp(inside) * (1 + logarithm - inside) - offset
        return values

    def compute_log_jacobian(self, values: Floats) -> Floats:
        """Return the log derivative of `to_working` at `values`."""
        if self.logarithm is None:
            return np.zeros(np.shape(values))
        offset, _, scale, low, high = self.logarithm
        return -np.log(np.clip(values + offset, low, high) * scale)

    def compute_intervals(self, values: Floats) -> Intervals:
        """Return the latent interval of each value. A tobit's latent is on the working scale."""
        assert self.likelihood is not None
        if isinstance(self.likelihood, CensoredLikelihood):
            values = self.to_working(values)
            for limit in (self.likelihood.lower_limit, self.likelihood.upper_limit):
                values = np.where(np.abs(values - limit) < _LIMIT_TOLERANCE, limit, values)
        return self.likelihood.compute_intervals(values)

    def decode_latent(self, latent: Floats) -> Floats:
        assert self.likelihood is not None
        decoded = self.likelihood.decode(latent)
        is_tobit = isinstance(self.likelihood, CensoredLikelihood)
        return self.from_working(decoded) if is_tobit else decoded

    def round_working(self, working: NDArray[Any]) -> Floats:
        """Return the nearest working values that the column can take."""
        if self.is_categorical:
            return np.rint(working).clip(0, len(self.level_values) - 1)
        if self.likelihood is None or isinstance(self.likelihood, CensoredLikelihood):
            return working if self.likelihood is None else self.likelihood.decode(working)
        support = self.to_working(self._steps[1])
        return support[np.searchsorted((support[1:] + support[:-1]) / 2, working)]

    def compute_moments(self, predictor: Floats, sd: float) -> tuple[Floats, Floats, Floats]:
        """Return the mean of the value, its derivative and the variance for a normal latent."""
        if isinstance(self.likelihood, CensoredLikelihood):
            integrate, is_cheap = self._integrate_censored, False
        else:
            integrate, is_cheap = self._sum_steps, len(self._steps[0]) <= 10
        finite = predictor[np.isfinite(predictor)]
        if is_cheap or len(finite) <= _PREDICTOR_GRID_SIZE:
            return integrate(predictor, sd)
        ranks = np.arange(_PREDICTOR_GRID_SIZE) * (len(finite) - 1) // (_PREDICTOR_GRID_SIZE - 1)
        points = np.sort(finite)[ranks]
        mean, derivative, variance = (
            np.interp(predictor, points, moment) for moment in integrate(points, sd)
        )
        return mean, derivative, variance

    def _sum_steps(self, predictor: Floats, sd: float) -> tuple[Floats, Floats, Floats]:
        thresholds, values = self._steps
        distance = (predictor - thresholds[:, None]) / sd
        exceedance = ndtr(distance)
        mean = values[0] + np.diff(values) @ exceedance
        derivative = np.diff(values) @ np.exp(-0.5 * distance**2 - HALF_LOG_TAU) / sd
        variance = (values[0] ** 2 + np.diff(values**2) @ exceedance - mean**2).clip(min=0)
        return mean, derivative, variance

    def _integrate_censored(self, predictor: Floats, sd: float) -> tuple[Floats, Floats, Floats]:
        """Use Gauss-Legendre quadrature between the limits, and a point mass at each."""
        assert isinstance(self.likelihood, CensoredLikelihood)
        limits = np.array([[self.likelihood.lower_limit], [self.likelihood.upper_limit]])
        low, high = ((limits - predictor) / sd).clip(-_MAX_Z, _MAX_Z)
        z = np.vstack([(low + high) / 2 + (high - low) / 2 * _NODES[:, None], low, high])
        weight = _NODE_WEIGHTS[:, None] * (high - low) / 2
        weight = weight * np.exp(-0.5 * z[:-2] ** 2 - HALF_LOG_TAU)
        values = self.decode_latent(predictor + sd * z)
        derivative = (weight * np.exp(-self.compute_log_jacobian(values[:-2]))).sum(axis=0)
        weight = np.vstack([weight, ndtr(low), ndtr(-high)])
        mean = (weight * values).sum(axis=0)
        return mean, derivative, (weight * (values - mean) ** 2).sum(axis=0)

    @cached_property
    def _steps(self) -> tuple[Floats, Floats]:
        """A discrete value as a function of the latent: the thresholds, and the values between."""
        if isinstance(self.likelihood, OrdinalLikelihood):
            return self.likelihood.thresholds, self.level_values
        values = np.unique(self.decode_latent(_LATENT_GRID))
        intervals = self.compute_intervals(values)
        return (intervals.upper[:-1] + intervals.lower[1:]) / 2, values


def fit_column(schema: Schema, variable: int, values: Floats, is_logged: bool) -> Column:
    """Estimate the column's constants from its `values`. A count is always logged as a parent."""
    center, scale, kind = schema.center[variable], schema.scale[variable], schema.column_types
    logarithm, parameters = None, np.zeros(0)
    if is_logged or kind[variable] == COUNT:
        logarithm = Logarithm.fit(values, (center + (kind[variable] == COUNT)) / scale)
    if kind[variable] == COUNT:
        fitted = CountLikelihood.fit(values, 1.0, center, scale)
        parameters = np.array([fitted.rate, fitted.size])
    elif kind[variable] in (BINARY, ORDINAL):
        parameters = OrdinalLikelihood.fit(values, schema.level_values[variable]).thresholds
    return create_column(schema, variable, logarithm, parameters)


def create_column(
    schema: Schema, variable: int, logarithm: Logarithm | None, parameters: Floats
) -> Column:
    """`parameters` are those that `get_likelihood_parameters` returns."""
    kind, level_values = schema.column_types[variable], schema.level_values[variable]
    likelihood: Likelihood | None = None
    if kind == COUNT:
        rate, size = parameters
        likelihood = CountLikelihood(rate, size, schema.center[variable], schema.scale[variable])
    elif kind in (BINARY, ORDINAL):
        likelihood = OrdinalLikelihood(level_values, parameters)
    elif kind == CENSORED:
        likelihood = CensoredLikelihood(*Column(logarithm).to_working(schema.limits[variable]))
    return Column(logarithm, likelihood, level_values, kind == CATEGORICAL)


def get_likelihood_parameters(column: Column) -> Floats:
    if isinstance(column.likelihood, CountLikelihood):
        return np.array([column.likelihood.rate, column.likelihood.size])
    if isinstance(column.likelihood, OrdinalLikelihood):
        return column.likelihood.thresholds
    return np.zeros(0)
