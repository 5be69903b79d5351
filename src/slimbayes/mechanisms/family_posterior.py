"""The Gaussian posterior of one family's equation, and of the average slopes that summarise it."""

from __future__ import annotations

from dataclasses import dataclass
from functools import cache

import numpy as np

from slimbayes.mechanisms.equation import Equation
from slimbayes.mechanisms.evidence import FamilyRegression
from slimbayes.mechanisms.space import SourceSpace
from slimbayes.numerics.arrays import Floats, Ints

# Average slopes are central differences of this half-width, in at most this many rows.
_SLOPE_STEP, _MAX_SLOPE_ROWS = 0.05, 1000


@dataclass(frozen=True)
class FamilyPosterior:
    """The posterior mean `equation`, and square roots of the covariance of its coefficients.

    Attributes
    ----------
    mean_root : (predictors, coefficients, coefficients)
    scale_root : (coefficients, coefficients)
    summary : (parents + 1,)
        The intercept and each parent's average slope, in standardised units.
    summary_jacobian : (parents + 1, coefficients)
        The summary's derivative in the coefficients of the first predictor.
    summary_root : (parents + 1, coefficients)
        The summary's linear dependence on the normal draws behind the first predictor.
    noise_sd
        The root mean square residual, in standardised units.
    form_probability : (2, parents)
        The probabilities that each parent acts non-linearly on the mean, and on the scale.
    is_linear
        Whether the summary and `noise_sd` describe the equation exactly.
    """

    equation: Equation
    mean_root: Floats
    scale_root: Floats
    summary: Floats
    summary_jacobian: Floats
    summary_root: Floats
    noise_sd: float
    form_probability: Floats
    is_linear: bool = False

    def draw(self, rng: np.random.Generator) -> tuple[Equation, Floats, float]:
        """Return an equation, its summary and its noise sd."""
        normal = rng.standard_normal((*self.mean_root.shape[:2], 1))
        scale_deviation = self.scale_root @ rng.standard_normal(len(self.scale_root))
        deviation = np.concatenate([(self.mean_root @ normal).ravel(), scale_deviation])
        mean = self.equation  # `replace` would take longer than the draw
        equation = type(mean)(
            mean.column, mean.mechanism, mean.coefficients + deviation, mean.noise
        )
        summary = self.summary + self.summary_root @ normal[0, :, 0]
        return equation, summary, self.noise_sd * np.exp(scale_deviation[0])


def linearize_summary(
    space: SourceSpace, regression: FamilyRegression, equation: Equation
) -> tuple[Floats, Floats]:
    """Return the intercept and the average slopes, and their Jacobian in the first predictor.

    A slope is the mean change of the conditional mean over the mean change of the parent. A group
    is compared with the reference group. A binary or categorical parent moves from its first level
    to its last.
    """
    feature_map, rows, basis = space.feature_map, regression.rows, equation.mechanism.mean_basis
    rows = rows[np.linspace(0, len(rows) - 1, min(len(rows), _MAX_SLOPE_ROWS)).astype(np.int64)]
    features, groups = regression.features.take(rows, axis=1), space.group_sources

    def compute_average(sources: Ints, working: Floats) -> Floats:
        """Return the mean outcome with `sources` set to `working`, followed by its gradient."""
        changed = slice(feature_map.start[sources[0]], feature_map.start[sources[-1] + 1])
        saved = features[changed].copy()
        feature_map.update_features(features, working, sources)
        design, features[changed] = basis.build_columns(features), saved
        return summarize_design(design)

    def summarize_design(design: Floats) -> Floats:
        mean, derivative = equation.apply_link(equation.coefficients[: basis.size] @ design)
        return np.append(mean.mean(), design @ derivative / len(rows))

    summary = [summarize_design(basis.build_columns(features))]
    in_reference_group = cache(lambda: compute_average(groups, np.zeros((len(groups), len(rows)))))
    for parent in regression.parents:
        column, sources = space.get_column(parent), np.array([parent])
        working = features[feature_map.start[sources]].astype(float)
        low, high = working - _SLOPE_STEP, working + _SLOPE_STEP
        if parent in groups:
            sources, low = groups, np.zeros((len(groups), len(rows)))
            high = low + (groups == parent)[:, None]
        elif column.is_categorical or len(column.level_values) == 2:
            low[:], high[:] = column.to_working(column.level_values[[0, -1]])
        step = (column.from_working(high) - column.from_working(low)).sum(axis=0).mean()
        baseline = in_reference_group() if parent in groups else compute_average(sources, low)
        summary.append((compute_average(sources, high) - baseline) / step)
        summary[0] -= summary[-1] * column.from_working(working).mean()
    stacked = np.array(summary)
    return stacked[:, 0], stacked[:, 1:]
