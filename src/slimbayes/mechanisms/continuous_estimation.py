"""The posterior of a continuous variable's mean, scale and noise, given its parents.

A learned noise distribution makes the likelihood follow the mode of the residuals, which differs
from their mean when the noise depends on the parents. So the mean's coefficients solve the
estimating equation of the mean itself: weighted least squares, or gamma quasi-likelihood under a
logarithm. Their posterior is Gaussian with the sandwich covariance (Müller 2013).
"""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np
from scipy.linalg.lapack import dtrtri

from slimbayes.likelihoods.free_mixture import fit_free_mixture
from slimbayes.mechanisms.basis import Basis
from slimbayes.mechanisms.equation import CONSTANT_BASIS, ContinuousEquation, Mechanism
from slimbayes.mechanisms.evidence import FamilyRegression, FormFit, Predictor
from slimbayes.mechanisms.family_posterior import FamilyPosterior, linearize_summary
from slimbayes.mechanisms.space import SourceSpace
from slimbayes.numerics.arrays import Floats
from slimbayes.numerics.ridge import factorize_precision

_MAX_NEWTON_STEPS = 25
_MIN_SCALE = 1e-7


@dataclass(frozen=True)
class ContinuousEstimator:
    """Turns the fit of a family's form into a `FamilyPosterior`.

    Attributes
    ----------
    is_independent
        Whether the noise can be taken as independent of the parents. Least squares on a logarithm
        then estimates the mean up to a constant factor.
    autocorrelation_time
        The factor by which serial correlation inflates variances.
    """

    space: SourceSpace
    child: int
    regression: FamilyRegression
    is_independent: bool
    autocorrelation_time: float

    def estimate_posterior(self, fit: FormFit, form_weight: float) -> FamilyPosterior:
        """Keep the blocks of `fit` that are more probable than not.

        `form_weight` is the probability of the non-linear forms together, against the linear one.
        """
        regression, column = self.regression, self.space.columns[self.child]
        basis, columns, prior_precision, to_basis = _select_blocks(fit.mean, fit.columns)
        log_scale, scale = fit.log_scale, fit.state.scale
        if log_scale is None or max(log_scale.block_log_odds) < 0:
            log_scale = None
            scale = np.full(len(scale), np.sqrt(np.mean(fit.state.residual**2)) + _MIN_SCALE)
        coefficients, root = self._solve_mean(columns, prior_precision, scale**-2.0)
        predictor = coefficients @ columns
        coefficients, root = to_basis @ coefficients, to_basis @ root

        noise = (regression.target - predictor) / scale
        offset = 0.0 if column.logarithm is None else noise.mean()
        inflation = len(noise) / max(len(noise) - len(regression.parents) - 1, 1)
        spread = np.sqrt(inflation * np.mean(np.square(noise - offset))) + _MIN_SCALE
        scale_coefficients, scale_root = self._estimate_scale(log_scale, scale, noise, spread)
        scale_basis = CONSTANT_BASIS if log_scale is None else log_scale.basis
        features = np.concatenate([basis.list_features(), scale_basis.list_features()])
        sources = self.space.feature_map.find_sources(features)
        equation = ContinuousEquation(
            column,
            Mechanism(sources, basis, scale_basis, offset / spread),
            np.concatenate([coefficients, scale_coefficients]),
            self._fit_noise(noise),
        )

        is_linear = basis.size == len(regression.parents) + 1 and log_scale is None
        is_linear &= all(self.space.get_column(s).logarithm is None for s in (self.child, *sources))
        summary, jacobian, noise_sd = coefficients, np.eye(basis.size), scale[0] * spread
        if not is_linear:
            summary, jacobian = linearize_summary(self.space, regression, equation)
            residual = column.from_working(regression.target) - column.from_working(predictor)
            noise_sd = np.sqrt(np.mean(residual**2)) + _MIN_SCALE
        probability = np.zeros((2, len(regression.parents)))
        for row, part in zip(probability, (fit.mean, fit.log_scale), strict=True):
            if part is not None:
                row[:] = form_weight * part.compute_block_probability(regression.parents)
        return FamilyPosterior(
            equation, root[None], scale_root, summary, jacobian, jacobian @ root, noise_sd,
            probability, is_linear,
        )  # fmt: skip

    def _solve_mean(
        self, columns: Floats, prior_precision: Floats, weight: Floats
    ) -> tuple[Floats, Floats]:
        """Return the coefficients of the mean, and a root of their sandwich covariance."""
        target, weighted = self.regression.target, columns * np.sqrt(weight)
        factor = factorize_precision(weighted @ weighted.T, prior_precision)
        whitening = dtrtri(factor, lower=True)[0]
        whitened = whitening @ weighted
        coefficients = whitening.T @ (whitened @ (target * np.sqrt(weight)))
        residual = target - coefficients @ columns
        if (logarithm := self.space.columns[self.child].logarithm) is not None:
            unit = logarithm.scale
            coefficients[0] += np.log(np.average(np.exp(unit * residual), weights=weight)) / unit
            if not self.is_independent:
                coefficients = _solve_gamma(
                    columns, target, weight, prior_precision, coefficients, unit
                )
                residual = np.expm1(unit * (target - coefficients @ columns)) / unit
        # A row's leverage is the part of its noise variance that the fit absorbed.
        leverage = np.einsum("ij,ij->j", whitened, whitened)
        scores = whitened * np.sqrt((weight * residual**2 + leverage) * self.autocorrelation_time)
        middle = scores @ scores.T + (whitening * prior_precision) @ whitening.T
        return coefficients, whitening.T @ factorize_precision(middle, np.zeros(len(middle)))

    def _estimate_scale(
        self, log_scale: Predictor | None, scale: Floats, noise: Floats, spread: float
    ) -> tuple[Floats, Floats]:
        """Return the coefficients of the log of `scale * spread`, and their covariance root."""
        if log_scale is None:
            kurtosis = np.mean(((noise - noise.mean()) / spread) ** 4)
            coefficients = np.log(scale[:1])
            root = np.sqrt([[max(kurtosis - 1, 0.5) / (4 * len(noise))]])
        else:
            coefficients, root = log_scale.ridge.mean.copy(), log_scale.ridge.root
        coefficients[0] += np.log(spread)
        return coefficients, root * np.sqrt(self.autocorrelation_time)

    def _fit_noise(self, noise: Floats) -> Floats:
        """Return a free mixture for `noise`, standardised to mean 0 and variance 1."""
        weight, mean, sd = fit_free_mixture(noise, self.regression.component_limit)
        weight = weight / weight.sum()
        mean = mean - weight @ mean
        spread = np.sqrt(weight @ (mean**2 + sd**2))
        return np.array([weight, mean / spread, sd / spread])


def _select_blocks(mean: Predictor, columns: Floats) -> tuple[Basis, Floats, Floats, Floats]:
    """Return the basis of the probable blocks, their columns and their prior precisions.

    The last result maps coefficients of those columns to coefficients of the basis.
    """
    sizes = np.diff(mean.ridge.block_start)
    odds = zip(mean.blocks, mean.block_log_odds, strict=True)
    is_kept = np.repeat(
        [True, *(b.kind == "levels" or log_odds > 0 for b, log_odds in odds)], sizes
    )
    basis = Basis(mean.basis.pairs[is_kept[: len(mean.basis.pairs)]])
    if mean.whitening is not None and is_kept[-1]:
        basis = Basis(basis.pairs, mean.basis.kernel_features, mean.basis.centers)
    to_basis = mean.build_coefficient_map()[np.ix_(is_kept, is_kept)]
    return basis, columns[is_kept], np.repeat(1 / mean.ridge.variance, sizes)[is_kept], to_basis


def _solve_gamma(
    columns: Floats, target: Floats, weight: Floats, prior_precision: Floats, start: Floats,
    unit: float,
) -> Floats:  # fmt: skip
    """Maximise the gamma quasi-likelihood of exp(unit * target) by damped Newton steps."""
    coefficients = start
    for _ in range(_MAX_NEWTON_STEPS):
        ratio = np.exp((unit * (target - coefficients @ columns)).clip(max=30))
        gradient = columns @ (weight * (ratio - 1)) / unit - prior_precision * coefficients
        hessian = (columns * (weight * ratio)) @ columns.T + np.diag(prior_precision)
        step = np.linalg.solve(hessian, gradient)
        coefficients = coefficients + step / max(1.0, unit * np.abs(step @ columns).max())
        if step @ gradient < 0.1:
            break
    return coefficients
