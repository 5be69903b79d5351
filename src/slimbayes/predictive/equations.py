"""Convert posterior draws to the linear structural equations that the density kernel takes."""

from __future__ import annotations

from typing import Any

import numpy as np
from numpy.typing import NDArray

from slimbayes.numerics.arrays import Floats, Ints
from slimbayes.posterior import Posterior
from slimbayes.predictive.density_kernels import Equations

# Bounds on the allowed variance of a row's log density across draws. Above it, a few draws dominate
# the average and its logarithm is biased downwards. Shrinking the draws removes that bias, but is
# inaccurate where single parameters are very uncertain, so the allowed variance is then higher.
_MIN_LOG_DENSITY_VARIANCE, _MAX_LOG_DENSITY_VARIANCE = 4.0, 40.0


def compute_low_discrepancy_order(count: int) -> Ints:
    """Return a permutation of range(count) whose every prefix is spread evenly over the range."""
    return np.argsort(np.arange(count) * 0.6180339887498949 % 1, kind="stable").argsort()


def get_score_units(posterior: Posterior) -> tuple[Floats, Floats]:
    """Return the (draws, factors) centre and scale that standardise the factor scores."""
    if "score_scale" in posterior.draws:
        return posterior.pooled("score_center"), posterior.pooled("score_scale")
    shape = posterior.n_draws, posterior.draws.sizes.get("factor", 0)
    return np.zeros(shape), np.ones(shape)


class DrawEquations:
    """Builds the equations of any batch of draws, with factors in the units of the reported scores.

    A wide factor model has too many parameters for a Monte Carlo average over its draws. Its draws
    are shrunk towards their mean, and the removed variance is added to the noise (Liu and West
    2001). Deviations within the span of the loadings, such as rotations, are not shrunk.
    """

    def __init__(self, posterior: Posterior) -> None:
        self.draws = {str(name): posterior.pooled(str(name)) for name in posterior.draws}
        self.center, self.scale = get_score_units(posterior)
        self.mixtures = _tabulate_density_ratios(posterior)
        self.n_variables = len(posterior.schema.names)
        source, target = (
            np.asarray(posterior.summary.get(end, ()), np.int64)
            for end in ("edge_source", "edge_target")
        )
        self.by_target = np.argsort(target, kind="stable")
        self.source = source[self.by_target]
        self.first_edge = np.searchsorted(target[self.by_target], np.arange(self.n_variables + 1))
        self.has_children = np.isin(np.arange(self.n_variables), source)
        self.n_factors = self.scale.shape[1]
        self.retained_fraction, self.allowed_variance = 1.0, _MIN_LOG_DENSITY_VARIANCE
        if not posterior.has_edges:
            self._estimate_shrinkage()

    def build_batch(self, indices: Ints) -> Equations:
        coefficients, sd = (
            self._stack_coefficients(indices),
            self.draws["noise_sd"][indices].astype(float),
        )
        if self.retained_fraction < 1:
            coefficients -= (1 - self.retained_fraction**0.5) * self._compute_orthogonal_deviation(
                coefficients
            )
            sd = np.sqrt(
                self.retained_fraction * sd**2
                + (1 - self.retained_fraction) * self.inflated_variance
            )
        loading = np.ascontiguousarray(coefficients[..., : self.n_factors])
        whitened = loading / sd[..., None]
        factor_mixture_index = self._get_draws("factor_shape", indices, self.n_factors, np.int64)
        weight = self._get_draws("weight", indices, 0, float).take(self.by_target, axis=1)
        # Move the edges that are present in each draw to the front.
        edge_order = np.argsort(weight == 0, axis=1, kind="stable")
        edge_counts = np.pad((weight != 0).cumsum(axis=1), ((0, 0), (1, 0)))
        return Equations(
            mean=np.ascontiguousarray(coefficients[..., self.n_factors :].swapaxes(1, 2)),
            sd=sd,
            mixture_index=self._get_draws("noise_shape", indices, self.n_variables, np.int64),
            loading=loading,
            gram=whitened.swapaxes(1, 2) @ whitened,
            factor_mixture_index=factor_mixture_index * ("curve" not in self.draws),
            weight=np.take_along_axis(weight, edge_order, axis=1),
            source=self.source[edge_order],
            first_edge=edge_counts.take(self.first_edge, axis=1),
            has_children=self.has_children,
            mixtures=self.mixtures,
        )

    def _get_draws(self, name: str, indices: Ints, width: int, dtype: type) -> NDArray[Any]:
        """Return the draws of `name` at `indices`, or zeros if the model lacks that variable."""
        if name not in self.draws:
            return np.zeros((len(indices), width), dtype)
        return np.ascontiguousarray(self.draws[name][indices], dtype)

    def _stack_coefficients(self, indices: Ints) -> Floats:
        """Return (draws, variables, columns): loadings, group intercepts, unshifted intercept."""
        base = self.draws["intercept"][indices].astype(float)[..., None]
        columns = []
        if self.n_factors:
            loading = self.draws["loading"][indices]
            base += loading @ self.center[indices][..., None]
            columns.append(loading * self.scale[indices][:, None])
        if "shift" in self.draws:
            columns.append(base + self.draws["shift"][indices].swapaxes(1, 2))
        return np.concatenate([*columns, base], axis=2)

    def _compute_orthogonal_deviation(self, coefficients: Floats) -> Floats:
        """Return each draw's deviation from the mean, less its projection on the loadings."""
        deviation = coefficients - self.mean
        deviation -= self.mean[:, : self.n_factors] @ (self.projector @ deviation)
        return deviation

    def _estimate_shrinkage(self) -> None:
        draw_count, group_count = (
            len(self.scale),
            self.draws.get("shift", np.empty((0, 0))).shape[1],
        )
        cell_count = draw_count * self.n_variables * (self.n_factors + group_count + 1)
        batches = np.array_split(np.arange(draw_count), min(draw_count, 1 + cell_count // 2**21))
        self.mean = np.zeros((self.n_variables, self.n_factors + group_count + 1))
        for indices in batches:
            self.mean += self._stack_coefficients(indices).sum(axis=0) / draw_count
        variance = np.square(self.draws["noise_sd"], dtype=float).mean(axis=0)
        weighted = self.mean[:, : self.n_factors].T / variance
        gram = weighted @ self.mean[:, : self.n_factors] + np.eye(self.n_factors)
        self.projector = np.linalg.solve(gram, weighted)
        # A row depends on every factor, but on the intercept of only one group.
        column_weights = np.r_[
            np.ones(self.n_factors), np.ones(group_count) / max(group_count, 1), group_count == 0
        ]
        squares = (
            self._compute_orthogonal_deviation(self._stack_coefficients(indices)) ** 2
            @ column_weights
            for indices in batches
        )
        removed_variance = sum(part.sum(axis=0) for part in squares) / draw_count
        log_density_variances = removed_variance / variance + 2 * np.log(
            self.draws["noise_sd"]
        ).var(axis=0)
        self.inflated_variance = variance + removed_variance
        self.allowed_variance = min(
            _MIN_LOG_DENSITY_VARIANCE + float(log_density_variances @ log_density_variances),
            _MAX_LOG_DENSITY_VARIANCE,
        )
        self.retained_fraction = compute_retained_fraction(
            log_density_variances.sum() / self.allowed_variance
        )


def compute_retained_fraction(variance_ratio: Any) -> Any:
    """Return the fraction of variance that draws retain, given their variance over the allowed one.

    For a large `variance_ratio` the sum of the many small deviations is nearly Gaussian, so almost
    all of the variance is moved to the noise.
    """
    variance_ratio = np.maximum(variance_ratio, 1)
    return np.exp((1 - variance_ratio) / 6) / variance_ratio


def _tabulate_density_ratios(posterior: Posterior) -> Floats:
    if "shape_weight" not in posterior.summary:
        return np.zeros((1, 1, 4))
    weight, mean, sd = (
        posterior.summary[f"shape_{name}"].to_numpy().astype(float)
        for name in ("weight", "mean", "sd")
    )
    offset = np.where(weight > 0, -0.5 * (mean / sd) ** 2, -np.inf)
    return np.stack([weight / sd, offset, mean / sd**2, 1 / sd**2 - 1], axis=2)
