"""The local score of a family in a table with groups, with the changes summed out.

The Gaussian evidence covers the changes. A form's gain over the Gaussian regression is measured on
the response from which the changes have been removed.
"""

from __future__ import annotations

import math
from functools import partial

import numpy as np

from slimbayes.dag.design_matrix import CONTINUOUS_KIND
from slimbayes.dag.family_scores import FamilyScorer
from slimbayes.dag.local_score import drop_weak_parents
from slimbayes.dag.score_cache import LocalScore
from slimbayes.experiments.change_model import ChangeModel, get_change_model
from slimbayes.experiments.family_changes import (
    AdjustedResponse,
    GroupRegression,
    create_group_regression,
    split_levels,
)
from slimbayes.likelihoods.gaussian_mixture import GAUSSIAN
from slimbayes.likelihoods.mixture_evidence import RegressionProblem, fit_mixture
from slimbayes.numerics.arrays import Floats, Ints

# With weak parents, the linear form is skipped if it is this many nats behind without them.
_NEGLIGIBLE_FORM_MARGIN = 30.0


def score_changes(local_score: LocalScore, child: int, parents: Ints) -> float:
    """Return the whole score of a continuous child, or the term that a discrete one lacks."""
    scorer = ChangeScorer(local_score, get_change_model(local_score.features.change_key), child)
    if local_score.design.row_count[local_score.design.pattern[child]] < len(parents) + 2:
        return 0.0
    if local_score.design.kind[child] != CONTINUOUS_KIND:
        return scorer.compute_discrete_gain(parents)
    if not local_score.features.is_flexible[child]:
        return scorer.score_linear(parents)
    return float(np.logaddexp(*scorer.score_forms(parents)) - np.log(2))


class ChangeScorer:
    """Scores the families of one child."""

    def __init__(self, local_score: LocalScore, model: ChangeModel, child: int) -> None:
        self.local_score, self.model, self.child = local_score, model, child
        self.row_count = local_score.design.row_count[local_score.design.pattern[child]]

    def score_forms(self, parents: Ints) -> tuple[float, float]:
        """Return the scores of the linear form and of the non-linear one."""
        strong = drop_weak_parents(self.local_score, self.child, parents)
        gain, tail_factor = self._get_form_gain(strong, is_curved=True)
        nonlinear = gain + self._compute_evidence(
            self._create_regression(parents, strong), tail_factor
        )
        linear_gain, tail_factor = self._get_form_gain(strong, is_curved=False)
        if len(strong) < len(parents):
            if linear_gain < gain - _NEGLIGIBLE_FORM_MARGIN:
                return -np.inf, nonlinear
            linear_gain, tail_factor = self._get_form_gain(parents, is_curved=False)
        regression = self._create_regression(parents).remove_gains()
        linear = linear_gain + self._compute_evidence(regression, tail_factor)
        return linear + self._compute_log_jacobian(regression), nonlinear

    def score_linear(self, parents: Ints) -> float:
        """Return the score of a child that has only the linear form."""
        regression = self._create_regression(parents).remove_gains()
        score, _, adjusted = regression.fit_robustly(
            self.model.prior, self.model.inverse_temperature
        )
        score += fit_noise_shape(self.local_score, regression, adjusted)[0]
        return (
            score + self._compute_log_jacobian(regression) - self._compute_level_penalty(regression)
        )

    def compute_discrete_gain(self, parents: Ints) -> float:
        """Return the evidence, less the Gaussian score under a free intercept in each group.

        The score of a discrete child conditions on its group, and omits a named target's rows.
        """
        gain, is_included = 0.0, ~self.model.is_named[:, self.child]
        for regression in split_levels(self.local_score, self._create_regression(parents)):
            if self.model.has_levels[self.child]:
                gain += regression.fit(self.model.prior, self.model.inverse_temperature)[0]
            else:
                gain += regression.fit_robustly(self.model.prior, self.model.inverse_temperature)[0]
            gram = regression.moments.gram[is_included]
            sums = gram[:, 0, 1:] / np.sqrt(gram[:, 0, :1].clip(min=1))
            within = gram[:, 1:, 1:].sum(axis=0) - sums.T @ sums
            factor = np.linalg.cholesky(within / self.row_count + 1e-7 * np.eye(len(within)))
            gain += self.row_count * np.log(factor[-1, -1])
        return gain

    def _create_regression(self, parents: Ints, curved: Ints | None = None) -> GroupRegression:
        splines = () if curved is None else curved.tolist()
        return create_group_regression(self.local_score, self.model, self.child, parents, splines)

    def _compute_evidence(self, regression: GroupRegression, tail_factor: Floats) -> float:
        evidence, _ = regression.fit(self.model.prior, self.model.inverse_temperature, tail_factor)
        return evidence - self._compute_level_penalty(regression)

    def _compute_level_penalty(self, regression: GroupRegression) -> float:
        """A categorical parent pays for each weight beyond the one in its edge's penalty."""
        return (
            0.5 * (len(regression.indices) - 1 - len(regression.parents)) * math.log(self.row_count)
        )

    def _compute_log_jacobian(self, regression: GroupRegression) -> float:
        if (gain := self.model.prior.gain) is None:
            return 0.0
        return -float(regression.moments.row_count @ np.log(gain[:, self.child]))

    def _get_form_gain(self, parents: Ints, is_curved: bool) -> tuple[float, Floats]:
        """Return a form's gain and the tail factor, through a cache that outlasts a temperature."""
        compute = self._fit_nonlinear_form if is_curved else self._fit_linear_form
        key = int(self.local_score.keys[0, 0]), is_curved, self.child, parents.tobytes()
        return self.model.get_cached(key, partial(compute, parents))

    def _fit_linear_form(self, parents: Ints) -> tuple[float, Floats]:
        regression = self._create_regression(parents).remove_gains()
        adjusted = regression.remove_all_changes()
        return fit_noise_shape(self.local_score, regression, adjusted)[0], adjusted.tail_factor

    def _fit_nonlinear_form(self, parents: Ints) -> tuple[float, Floats]:
        regression = self._create_regression(parents, parents)
        rows, adjusted = np.flatnonzero(regression.row_mask), regression.remove_all_changes()
        scorer = FamilyScorer(self.local_score, rows, uses_groups=False)
        fit = scorer.create_regression(
            adjusted.values[rows].astype(float), parents.tolist()
        ).fit_adaptive()
        gain = fit.score + len(rows) * math.log(adjusted.residual_sd)
        return float(gain) + self._compute_level_penalty(regression), adjusted.tail_factor


def fit_noise_shape(
    local_score: LocalScore, regression: GroupRegression, adjusted: AdjustedResponse
) -> tuple[float, int, Floats]:
    """Return the log Bayes factor of the table of mixtures, and the most probable one's index.

    The last result holds the weights under that mixture, and then the intercept.
    """
    intercept_last = np.arange(1 - len(regression.indices), 1)
    if len(local_score.mixtures.log_prior) == 1:
        return 0.0, GAUSSIAN, adjusted.coefficients[intercept_last]
    problem = RegressionProblem(
        regression.features, regression.indices[intercept_last], adjusted.values,
        regression.row_mask, float(np.count_nonzero(regression.row_mask)),
    )  # fmt: skip
    coefficients = adjusted.coefficients[intercept_last]
    gain, _, index = fit_mixture(local_score.mixtures, problem, coefficients, adjusted.residual_sd)
    return gain, index, adjusted.coefficients[intercept_last] if index == GAUSSIAN else coefficients


def fit_linear_residual(
    local_score: LocalScore, child: int, parents: Ints
) -> tuple[Floats, Floats]:
    """Return the linear form's residual without the changes, and its weights.

    Under a noise with a sharp edge, the error of least squares would pass for dependence.
    """
    model = get_change_model(local_score.features.change_key)
    regression = create_group_regression(local_score, model, child, parents)
    adjusted = regression.remove_all_changes()
    if local_score.design.kind[child] != CONTINUOUS_KIND or not regression.row_mask.any():
        return adjusted.residual, adjusted.coefficients[1:]
    *weights, intercept = fit_noise_shape(local_score, regression, adjusted)[2]
    fitted = intercept + np.array(weights) @ regression.features[regression.indices[1:]]
    return adjusted.values - fitted, np.array(weights)
