"""One variable's conditional distribution under one posterior draw.

Methods take the features of the mechanism's sources, (features, rows), and values in the
standardised units of `Dataset.values`.
"""

from __future__ import annotations

from abc import ABC, abstractmethod
from dataclasses import dataclass

import numpy as np
from scipy.special import log_ndtr, ndtr, softmax

from slimbayes.likelihoods.gaussian_mixture import HALF_LOG_TAU
from slimbayes.mechanisms.basis import Basis
from slimbayes.mechanisms.columns import Column
from slimbayes.mechanisms.location_scale import MAX_LOG_SCALE
from slimbayes.numerics.arrays import Floats, Ints, Singles

CONSTANT_BASIS = Basis(np.zeros((1, 2), np.int64))
STANDARD_NORMAL = np.array([[1.0], [0.0], [1.0]])


@dataclass(frozen=True, eq=False)
class Mechanism:
    """The part of an equation that all draws of one family share. `sources` feed its bases."""

    sources: Ints
    mean_basis: Basis
    scale_basis: Basis = CONSTANT_BASIS
    noise_offset: float = 0.0


@dataclass(frozen=True)
class Equation(ABC):
    """`coefficients` holds those of each predictor of the mean, then those of the log scale.

    `noise` is a Gaussian mixture with mean 0 and variance 1, as (3, components): weights, means
    and standard deviations.
    """

    column: Column
    mechanism: Mechanism
    coefficients: Floats
    noise: Floats

    @abstractmethod
    def apply_link(self, predictor: Floats) -> tuple[Floats, Floats]:
        """Return the conditional mean at `predictor`, and its derivative."""

    @abstractmethod
    def apply_noise(self, features: Singles, noise: Floats) -> Floats:
        """Return the values that draws from the `noise` mixture produce."""

    @abstractmethod
    def compute_log_density(self, features: Singles, values: Floats) -> Floats:
        """Return the log density of `values`, or the log probability where they are discrete."""

    @abstractmethod
    def compute_residual(self, features: Singles, values: Floats) -> Floats:
        """Return residuals with mean 0 and variance 1."""

    def compute_mean(self, features: Singles) -> Floats:
        return self.apply_link(self.compute_predictors(features)[0])[0]

    def compute_predictors(self, features: Singles) -> Floats:
        """Return (predictors, rows). Only a categorical variable has more than one."""
        basis = self.mechanism.mean_basis
        coefficients = self.coefficients[: -self.mechanism.scale_basis.size]
        return coefficients.reshape(-1, basis.size) @ basis.build_columns(features)

    def draw_values(self, rng: np.random.Generator, features: Singles) -> Floats:
        weight, mean, sd = self.noise
        component = np.searchsorted(weight.cumsum()[:-1], rng.random(features.shape[1]), "right")
        return self.apply_noise(features, rng.normal(mean[component], sd[component]))


class ContinuousEquation(Equation):
    """On the working scale the variable is ``predictor + scale * (noise_offset + noise)``.

    Its conditional mean is the predictor mapped back from the working scale, so `noise_offset` is
    0 except under a logarithm.
    """

    def compute_location_scale(self, features: Singles) -> tuple[Floats, Floats]:
        """Return the mean and the standard deviation on the working scale."""
        basis = self.mechanism.scale_basis
        coefficients = self.coefficients[-basis.size :]
        deviation = coefficients[1:] @ basis.build_columns(features)[1:]
        scale = np.exp(coefficients[0] + deviation.clip(-MAX_LOG_SCALE, MAX_LOG_SCALE))
        return self.compute_predictors(features)[0] + self.mechanism.noise_offset * scale, scale

    def apply_link(self, predictor: Floats) -> tuple[Floats, Floats]:
        mean = self.column.from_working(predictor)
        return mean, np.exp(-self.column.compute_log_jacobian(mean))

    def apply_noise(self, features: Singles, noise: Floats) -> Floats:
        location, scale = self.compute_location_scale(features)
        return self.column.from_working(location + scale * noise)

    def compute_residual(self, features: Singles, values: Floats) -> Floats:
        location, scale = self.compute_location_scale(features)
        return (self.column.to_working(values) - location) / scale

    def compute_log_density(self, features: Singles, values: Floats) -> Floats:
        location, scale = self.compute_location_scale(features)
        residual = (self.column.to_working(values) - location) / scale
        weight, mean, sd = self.noise[:, self.noise[0] > 0, None]
        terms = np.log(weight / sd) - 0.5 * np.square((residual - mean) / sd)
        peak = terms.max(axis=0)
        density: Floats = peak + np.log(np.exp(terms - peak).sum(axis=0) / scale) - HALF_LOG_TAU
        return density + self.column.compute_log_jacobian(values)


class LatentEquation(Equation):
    """A binary, ordinal, count or censored variable: a function of N(predictor, scale^2)."""

    @property
    def scale(self) -> float:
        return float(np.exp(self.coefficients[-1]))

    def apply_link(self, predictor: Floats) -> tuple[Floats, Floats]:
        mean, derivative, _ = self.column.compute_moments(predictor, self.scale)
        return mean, derivative

    def apply_noise(self, features: Singles, noise: Floats) -> Floats:
        return self.column.decode_latent(self.compute_predictors(features)[0] + self.scale * noise)

    def compute_residual(self, features: Singles, values: Floats) -> Floats:
        predictor = self.compute_predictors(features)[0]
        mean, _, variance = self.column.compute_moments(predictor, self.scale)
        return (values - mean) / np.sqrt(variance + 1e-6)

    def compute_log_density(self, features: Singles, values: Floats) -> Floats:
        intervals = self.column.compute_intervals(values)
        predictor = self.compute_predictors(features)[0]
        jacobian = self.column.compute_log_jacobian(values) * (intervals.lower == intervals.upper)
        return intervals.compute_log_probability(predictor, self.scale) + jacobian


class CategoricalEquation(Equation):
    """One probit predictor for each level against the rest; the probabilities are normalised.

    Its "mean" is that of the level values, which is meaningful only as a summary.
    """

    def compute_probabilities(self, features: Singles) -> Floats:
        """Return (levels, rows)."""
        return softmax(log_ndtr(self.compute_predictors(features)), axis=0)

    def apply_link(self, predictor: Floats) -> tuple[Floats, Floats]:
        """Return the unnormalised probability of one level, and its derivative."""
        return ndtr(predictor), np.exp(-0.5 * predictor**2 - HALF_LOG_TAU)

    def compute_mean(self, features: Singles) -> Floats:
        return self.column.level_values @ self.compute_probabilities(features)

    def apply_noise(self, features: Singles, noise: Floats) -> Floats:
        bounds = self.compute_probabilities(features).cumsum(axis=0)[:-1]
        return self.column.level_values[(ndtr(noise) > bounds).sum(axis=0)]

    def compute_residual(self, features: Singles, values: Floats) -> Floats:
        return np.full(len(values), np.nan)

    def compute_log_density(self, features: Singles, values: Floats) -> Floats:
        codes = self.column.to_working(values).astype(np.int64)
        return np.log(self.compute_probabilities(features)[codes, np.arange(len(codes))])


def create_equation(
    column: Column, mechanism: Mechanism, coefficients: Floats, noise: Floats = STANDARD_NORMAL
) -> Equation:
    """Return the equation of the class that `column` needs."""
    if column.is_categorical:
        return CategoricalEquation(column, mechanism, coefficients, noise)
    if column.likelihood is not None:
        return LatentEquation(column, mechanism, coefficients, noise)
    return ContinuousEquation(column, mechanism, coefficients, noise)
