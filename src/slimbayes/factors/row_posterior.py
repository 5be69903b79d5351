"""The posterior of the scores of new rows under one draw of a model with an observation model.

It is approximated by a Gaussian: Laplace's method for the cells, and expectation propagation
(Minka 2001) for the mixture priors of the factors.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from scipy.special import gammaln, logsumexp, ndtr, ndtri, softmax

from slimbayes.likelihoods.gaussian_mixture import HALF_LOG_TAU
from slimbayes.likelihoods.intervals import Intervals
from slimbayes.numerics.arrays import Floats, Ints

_MAX_ITERATIONS, _TOLERANCE = 15, 0.02
_DAMPING, _MIN_SITE_PRECISION, _MAX_SITE_PRECISION = 0.7, 0.05, 20.0


class RowPosterior(NamedTuple):
    """The approximation for each row. The log row weight has variance 1 / `weight_shape`."""

    mean: Floats  # (rows, factors)
    covariance: Floats  # (rows, factors, factors)
    weight: Floats  # (rows,)
    weight_shape: Floats


@dataclass(frozen=True)
class RowModel:
    """Some rows and one posterior draw. The scores are ``prior_mean + prior_sd * u``.

    Attributes
    ----------
    exact, censored_or_discrete
        The indices of the continuous variables, and of those with `intervals`.
    values : (rows, exact)
    intercept : (rows, variables)
        It includes group shifts and covariate effects.
    noise_sd : (variables,)
        Of the narrowest noise component.
    prior_mean, prior_sd : (rows, factors)
    prior_precision : (factors, factors)
        Of u, if it is Gaussian; otherwise the identity.
    mixtures : (3, factors, components) or None
        The weights, means and standard deviations of non-Gaussian u.
    noise_probability : (exact, components)
    noise_variance_ratio : (components,)
    degrees_of_freedom
        Of the row weights; infinite if all are 1.
    """

    exact: Ints
    censored_or_discrete: Ints
    values: Floats
    intervals: Intervals
    intercept: Floats
    loadings: Floats
    noise_sd: Floats
    prior_mean: Floats
    prior_sd: Floats
    prior_precision: Floats
    mixtures: Floats | None
    noise_probability: Floats
    noise_variance_ratio: Floats
    degrees_of_freedom: float

    def compute_mean(self, scores: Floats, rows: Ints | slice = slice(None)) -> Floats:
        """Return the mean (rows, variables) of the latent cells."""
        return self.intercept[rows] + scores @ self.loadings.T

    def compute_log_joint(self, scores: Floats, weight: Floats) -> Floats:
        """Return each row's log density of its cells, scores and log row weight."""
        mean, sd = self.compute_mean(scores), self.noise_sd / np.sqrt(weight)[:, None]
        exact, others = self.exact, self.censored_or_discrete
        total = self.intervals.compute_log_probability(mean[:, others], sd[:, others]).sum(axis=1)
        squares = ((self.values - mean[:, exact]) / sd[:, exact]) ** 2
        log_scale, heights = self._compute_noise_heights(squares)
        total += np.nansum(
            log_scale + np.log(heights.sum(axis=0) / sd[:, exact]) - HALF_LOG_TAU, axis=1
        )
        u = (scores - self.prior_mean) / self.prior_sd
        total -= (np.log(self.prior_sd) + HALF_LOG_TAU).sum(axis=1)
        if self.mixtures is None:
            total += 0.5 * np.linalg.slogdet(self.prior_precision)[1]
            total -= 0.5 * ((u @ self.prior_precision) * u).sum(axis=1)
        elif u.size:
            probability, center, spread = self.mixtures
            exponents = -0.5 * ((u[..., None] - center) / spread) ** 2
            total += logsumexp(exponents, axis=2, b=probability / spread).sum(axis=1)
        if self.degrees_of_freedom < np.inf:
            shape = self.degrees_of_freedom / 2
            total += shape * np.log((shape - 1) * weight) - (shape - 1) * weight - gammaln(shape)
        return total

    def approximate_posterior(self) -> RowPosterior:
        """Iterate each row until its scores change by less than `_TOLERANCE`."""
        n_rows, size = self.prior_mean.shape
        result = RowPosterior(
            self.prior_mean.copy(), np.empty((n_rows, size, size)), np.ones(n_rows), np.ones(n_rows)
        )
        sites, rows = (
            np.stack([np.ones((n_rows, size)), np.zeros((n_rows, size))]),
            np.arange(n_rows),
        )
        for iteration in range(_MAX_ITERATIONS):
            previous = result.mean[rows]
            # The first step treats the noise as Gaussian, or it would take the signal for outliers.
            gradient, precision = self._differentiate_cells(result, rows, is_robust=iteration > 0)
            information = (precision[:, None] * self.loadings.T) @ self.loadings
            sd, offset = self.prior_sd[rows], previous - self.prior_mean[rows]
            linear = sd * (gradient @ self.loadings + (information @ offset[..., None])[..., 0])
            information *= sd[:, None] * sd[..., None]
            mean, covariance, sites[:, rows] = self._apply_prior(
                information, linear, sites[:, rows]
            )
            result.mean[rows] = self.prior_mean[rows] + sd * mean
            result.covariance[rows] = covariance * sd[:, None] * sd[..., None]
            change = np.abs(result.mean[rows] - previous).max(axis=1, initial=0)
            if self.degrees_of_freedom < np.inf:
                fitted_count = np.einsum("nab,nba->n", covariance, information)
                change = np.maximum(change, self._update_weights(result, rows, fitted_count))
            if iteration and not len(rows := rows[change > _TOLERANCE]):
                break
        return result

    def draw_gaussian_cells(self, rng: np.random.Generator) -> Floats:
        """Return cells (rows, variables) that follow the Gaussian factor model if this one holds.

        Latent values are drawn, and heavy-tailed residuals are replaced by their normal scores.
        """
        posterior, exact, others = (
            self.approximate_posterior(),
            self.exact,
            self.censored_or_discrete,
        )
        noise = rng.standard_normal((*posterior.mean.shape, 1))
        mean = self.compute_mean(
            posterior.mean + (np.linalg.cholesky(posterior.covariance) @ noise)[..., 0]
        )
        sd, residuals = self.noise_sd / np.sqrt(posterior.weight)[:, None], np.empty(mean.shape)
        latent = self.intervals.draw_latent(rng, mean[:, others], sd[:, others])
        residuals[:, others] = (latent - mean[:, others]) / sd[:, others]
        standardized = (self.values - mean[:, exact]) / sd[:, exact]
        components = zip(self.noise_probability.T, np.sqrt(self.noise_variance_ratio), strict=True)
        tail = sum(
            probability * ndtr(-np.abs(standardized) / spread) for probability, spread in components
        )
        residuals[:, exact] = -np.sign(standardized) * ndtri(np.clip(tail, 1e-300, 0.5))
        residuals[:, exact] *= np.sqrt(self.noise_probability @ self.noise_variance_ratio)
        return mean + self.noise_sd * residuals

    def _compute_noise_heights(self, squares: Floats) -> tuple[Floats, Floats]:
        """Return a log scale, and the density of each component (first axis) on that scale."""
        ratio = self.noise_variance_ratio[:, None, None]
        log_scale = -0.5 * squares / ratio.max()
        heights = self.noise_probability.T[:, None].clip(1e-30) / np.sqrt(ratio)
        return log_scale, heights * np.exp(-0.5 * squares / ratio - log_scale)

    def _compute_noise_weights(self, squares: Floats) -> Floats:
        """Return the expected precision of each exact cell, relative to the narrowest component."""
        heights = self._compute_noise_heights(squares)[1]
        return np.tensordot(1 / self.noise_variance_ratio, heights, 1) / heights.sum(axis=0)

    def _differentiate_cells(self, posterior: RowPosterior, rows: Ints, is_robust: bool) -> Floats:
        """Return the gradient and precision (rows, variables) of the log likelihood in the mean."""
        exact, others = self.exact, self.censored_or_discrete
        mean = self.compute_mean(posterior.mean[rows], rows)
        sd, result = (
            self.noise_sd / np.sqrt(posterior.weight[rows, None]),
            np.empty((2, *mean.shape)),
        )
        intervals = Intervals(self.intervals.lower[rows], self.intervals.upper[rows])
        result[0][:, others], result[1][:, others] = intervals.compute_gradient(
            mean[:, others], sd[:, others]
        )
        residuals = self.values[rows] - mean[:, exact]
        precision = ~np.isnan(residuals) / sd[:, exact] ** 2
        residuals = np.nan_to_num(residuals)
        if is_robust:
            precision *= self._compute_noise_weights(precision * residuals**2)
        result[0][:, exact], result[1][:, exact] = precision * residuals, precision
        return result

    def _apply_prior(
        self, information: Floats, linear: Floats, sites: Floats
    ) -> tuple[Floats, Floats, Floats]:
        """Return the mean and covariance of u, and the updated sites (precision, linear term)."""
        for is_last in (True,) if self.mixtures is None else (False, False, True):
            covariance = np.linalg.inv(information + sites[0][..., None] * self.prior_precision)
            mean = (covariance @ (linear + sites[1])[..., None])[..., 0]
            if not is_last:
                updated = self._match_moments(mean, np.einsum("naa->na", covariance), sites)
                sites = sites + _DAMPING * (updated - sites)
        return mean, covariance, sites

    def _match_moments(self, mean: Floats, variance: Floats, sites: Floats) -> Floats:
        assert self.mixtures is not None
        probability, center, spread = self.mixtures
        cavity_precision, cavity_linear = (
            (1 / variance - sites[0]).clip(0),
            mean / variance - sites[1],
        )
        precision = cavity_precision[..., None] + 1 / spread**2
        means = (cavity_linear[..., None] + center / spread**2) / precision
        log_weights = 0.5 * (precision * means**2 - (center / spread) ** 2 - np.log(precision))
        log_weights += np.log(probability.clip(1e-300) / spread) + np.where(
            probability > 0, 0, -np.inf
        )
        weights = softmax(log_weights, axis=2)
        tilted_mean = (weights * means).sum(axis=2)
        tilted_variance = (weights * (1 / precision + (means - tilted_mean[..., None]) ** 2)).sum(
            axis=2
        )
        site = np.clip(
            1 / tilted_variance - cavity_precision, _MIN_SITE_PRECISION, _MAX_SITE_PRECISION
        )
        return np.stack([site, tilted_mean * (cavity_precision + site) - cavity_linear])

    def _update_weights(self, posterior: RowPosterior, rows: Ints, fitted_count: Floats) -> Floats:
        """Update the row weights from the exact cells, and return the change of their logarithm."""
        exact, previous = self.exact, posterior.weight[rows]
        residuals = self.values[rows] - self.compute_mean(posterior.mean[rows], rows)[:, exact]
        squares = np.nan_to_num(residuals / self.noise_sd[exact]) ** 2
        squares *= self._compute_noise_weights(squares * previous[:, None])
        residual_df = ((~np.isnan(residuals)).sum(axis=1) - fitted_count).clip(0)
        posterior.weight_shape[rows] = shape = (self.degrees_of_freedom + residual_df) / 2
        posterior.weight[rows] = 2 * shape / (self.degrees_of_freedom - 2 + squares.sum(axis=1))
        return np.abs(np.log(posterior.weight[rows] / previous))
