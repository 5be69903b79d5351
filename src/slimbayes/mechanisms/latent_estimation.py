"""The Laplace posterior of the equation of a discrete or censored variable."""

from __future__ import annotations

from dataclasses import replace

import numpy as np

from slimbayes.likelihoods.intervals import Intervals
from slimbayes.likelihoods.truncated_normal import (
    compute_scale_derivatives,
    compute_truncated_moments,
)
from slimbayes.mechanisms.equation import Equation, Mechanism, create_equation
from slimbayes.mechanisms.evidence import FamilyRegression
from slimbayes.mechanisms.family_posterior import FamilyPosterior, linearize_summary
from slimbayes.mechanisms.space import SourceSpace
from slimbayes.numerics.arrays import Floats
from slimbayes.numerics.jit import jit_internal, jit_kernel
from slimbayes.numerics.ridge import (
    Ridge,
    compute_weighted_gram,
    create_ridge,
    factorize_precision,
    take_newton_step,
)

#: The prior variance of a linear coefficient of the latent. It keeps separated fits finite.
LINEAR_PRIOR_VARIANCE = 4.0
_MAX_BLOCK_VARIANCE = 30.0
_MAX_ITERATIONS, _TOLERANCE = 30, 0.05
_MEAN_MATCHING_STEPS = 4
# With more ordinal parents the latent is additive. A questionnaire's chains visit thousands of such
# families, and the kernel block would take most of their time.
_MAX_INTERACTING_RATINGS = 2
_MAX_LOG_SCALE_CHANGE, _MIN_LOG_SCALE = 1.5, -4.0


def estimate_latent_posterior(
    space: SourceSpace, child: int, regression: FamilyRegression, is_adaptive: bool,
    autocorrelation_time: float,
) -> FamilyPosterior:  # fmt: skip
    """`regression.target` holds the working values of `child`."""
    column = space.columns[child]
    rating_count = sum(
        not parent.is_categorical and len(parent.level_values) > 2
        for parent in map(space.get_column, regression.parents)
    )
    has_interactions = is_adaptive and rating_count <= _MAX_INTERACTING_RATINGS
    predictor, columns = regression.create_full_predictor(is_adaptive, has_interactions)
    values = column.from_working(regression.target)
    if column.is_categorical:
        is_level = regression.target == np.arange(len(column.level_values))[:, None]
        responses = [Intervals(np.where(y, 0, -np.inf), np.where(y, np.inf, 0)) for y in is_level]
    else:
        responses = [column.compute_intervals(values)]
    has_free_scale = not column.is_categorical and len(column.level_values) != 2

    ridges, probability = [], np.zeros((2, len(regression.parents)))
    for intervals in responses:
        ridges.append(create_ridge(predictor.ridge.block_start, 1.0))
        log_scale, scale_sd = fit_latent(ridges[-1], columns, intervals, has_free_scale)
        fitted = replace(predictor, ridge=ridges[-1]).compute_block_probability(regression.parents)
        probability[0] = np.maximum(probability[0], fitted)

    to_basis, inflation = predictor.build_coefficient_map(), np.sqrt(autocorrelation_time)
    coefficients = np.concatenate([*(to_basis @ ridge.mean for ridge in ridges), [log_scale]])
    root = np.array([to_basis @ ridge.root for ridge in ridges]) * inflation
    sources = space.feature_map.find_sources(predictor.basis.list_features())
    equation = create_equation(column, Mechanism(sources, predictor.basis), coefficients)
    noise_sd = 1.0
    if has_free_scale:
        linear_columns = columns[: predictor.ridge.block_start[1]]
        shift, shift_root = _match_means(equation, ridges[0].mean @ columns, linear_columns, values)
        shifted = coefficients + np.pad(shift, (0, len(coefficients) - len(shift)))
        summary, jacobian = linearize_summary(
            space, regression, replace(equation, coefficients=shifted)
        )
        summary_root = np.zeros_like(jacobian)
        summary_root[:, : len(shift)] = jacobian[:, : len(shift)] @ shift_root * inflation
    else:
        summary, jacobian = linearize_summary(space, regression, equation)
        summary_root = jacobian @ root[0]
    if not column.is_categorical:
        noise_sd = np.std(values - equation.apply_link(ridges[0].mean @ columns)[0]) + 1e-7
    scale_root = np.array([[scale_sd * inflation]])
    return FamilyPosterior(
        equation, root, scale_root, summary, jacobian, summary_root, noise_sd, probability
    )


def _match_means(
    equation: Equation, predictor: Floats, columns: Floats, values: Floats
) -> tuple[Floats, Floats]:
    """Return the change of coefficients that makes the residuals of the mean orthogonal to
    `columns`, and a square root of its sandwich covariance.

    Average slopes are then effects on the mean even if the latent is not Gaussian.
    """
    shift = np.zeros(len(columns))
    for _ in range(_MEAN_MATCHING_STEPS):
        mean, derivative = equation.apply_link(predictor + shift @ columns)
        gram = (columns * derivative) @ columns.T + np.eye(len(columns)) / LINEAR_PRIOR_VARIANCE
        influence = np.linalg.solve(gram, columns * (values - mean))
        shift += influence.sum(axis=1).clip(-1, 1)
    return shift, factorize_precision(influence @ influence.T, np.zeros(len(columns)))


@jit_kernel
def fit_latent(
    ridge: Ridge, columns: Floats, intervals: Intervals, has_free_scale: bool
) -> tuple[float, float]:
    """Fit `ridge` by iteratively reweighted least squares. Return the log scale and its sd."""
    ridge.variance[0], row_count = LINEAR_PRIOR_VARIANCE, columns.shape[1]
    predictor, log_scale, scale_sd = np.zeros(row_count), 0.0, 0.0
    gradient, precision = np.empty(row_count), np.empty(row_count)
    for _ in range(_MAX_ITERATIONS):
        inverse = np.exp(-log_scale)
        for i in range(row_count):
            lower, upper = intervals.lower[i] - predictor[i], intervals.upper[i] - predictor[i]
            shift, variance = compute_truncated_moments(inverse * lower, inverse * upper)
            gradient[i], precision[i] = inverse * shift, inverse * inverse * (1 - variance)
        gram = compute_weighted_gram(columns, precision)
        take_newton_step(ridge, gram, np.dot(columns, gradient), 1.0, _MAX_BLOCK_VARIANCE)
        previous, predictor, gain = predictor, np.dot(ridge.mean, columns), 0.0
        for i in range(row_count):
            gain += 0.5 * precision[i] * (predictor[i] - previous[i]) ** 2
        if has_free_scale:
            step, scale_sd = _compute_scale_step(intervals, predictor, log_scale)
            log_scale, gain = log_scale + step, gain + 0.5 * (step / scale_sd) ** 2
        if gain < _TOLERANCE:
            break
    return log_scale, scale_sd


@jit_internal
def _compute_scale_step(
    intervals: Intervals, predictor: Floats, log_scale: float
) -> tuple[float, float]:
    """Return a Newton step on the log scale, whose prior is N(0, 1), and its posterior sd."""
    inverse, slope, curvature = np.exp(-log_scale), -log_scale, 1.0
    for i in range(len(predictor)):
        lower, upper = intervals.lower[i] - predictor[i], intervals.upper[i] - predictor[i]
        first, second = compute_scale_derivatives(inverse * lower, inverse * upper)
        slope, curvature = slope + first, curvature + second
    curvature = max(curvature, 1.0)
    # Newton's step in the precision of the latent, which is exact if every cell is a point.
    step = -0.5 * np.log(max(1 - 2 * slope / curvature, np.exp(-2 * _MAX_LOG_SCALE_CHANGE)))
    return max(step, -_MAX_LOG_SCALE_CHANGE, _MIN_LOG_SCALE - log_scale), 1 / np.sqrt(curvature)
