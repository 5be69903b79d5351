"""What continuous parents add to the score of a discrete or censored child.

Let u be the combination of those parents that best predicts the child. By Bayes' rule the gain is
that of u from the child, which is scored as any continuous family is. That misfits a child that
thresholds u, so an ordered probit gives a lower bound. It also bounds what discrete parents can
add, since a difference of two misfits would give false edges.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property

import numpy as np
from scipy.linalg.lapack import dtrtri
from scipy.special import ndtri

from slimbayes.dag.design_matrix import CONTINUOUS_KIND, GROUP, LAG
from slimbayes.dag.family_scores import RIDGE, FamilyScorer, solve_least_squares
from slimbayes.dag.local_score import MAX_TILT_PER_ROW, score_family
from slimbayes.likelihoods.intervals import Intervals
from slimbayes.mechanisms.evidence import FamilyRegression
from slimbayes.mechanisms.features import fit_spline_features
from slimbayes.mechanisms.latent_estimation import fit_latent
from slimbayes.numerics.arrays import Floats
from slimbayes.numerics.ridge import create_ridge

_PROBIT_SPLINE_COUNT = 3
# With more distinct values, an inner one that occurs once is a point of the latent.
_MAX_INTERVAL_LEVELS = 100


@dataclass(frozen=True)
class DiscreteChildScorer:
    """Scores one family of `child`. The probit fits that its terms share are made once."""

    scorer: FamilyScorer
    child: int
    _probit_scores: dict[tuple[int, ...], float] = field(default_factory=dict)

    def compute_continuous_gain(self, parents: Sequence[int]) -> float:
        gain, probit_gain = self._compute_gains(parents)
        design = self.scorer.local_score.design
        others = [p for p in parents if design.kind[p] == CONTINUOUS_KIND or design.term[p] >= LAG]
        if probit_gain is None:
            return gain
        if len(others) == len(parents):
            return max(gain, probit_gain)
        probit_gain -= self._compute_moment_excess(sorted({*parents} - {*others}))
        if gain > probit_gain:
            alone, probit_alone = self._compute_gains(others)
            gain = min(gain, probit_gain + alone - (probit_alone or 0.0))
        return max(gain, probit_gain)

    def _compute_moment_excess(self, discrete: Sequence[int]) -> float:
        """Return by how much the score of `discrete` parents overstates their probit gain."""
        scorer, groups = self.scorer, self.scorer.groups
        with_parents, without = (
            score_family(scorer.local_score, self.child, np.array(family, np.int64))
            for family in ([*discrete, *groups], groups)
        )
        gain = self._get_probit_score([*discrete, *groups]) - self._get_probit_score(groups)
        gain -= 0.5 * np.log(len(scorer.rows)) * (scorer.count_columns(discrete) - len(discrete))
        return max(with_parents - without - gain, 0.0)

    def _compute_gains(self, parents: Sequence[int]) -> tuple[float, float | None]:
        """Return the gains by Bayes' rule and, unless the child is categorical, by probit."""
        scorer, child, row_count = self.scorer, self.child, len(self.scorer.rows)
        kind, term = scorer.local_score.design.kind, scorer.local_score.design.term
        continuous = [
            p for p in parents if kind[p] == CONTINUOUS_KIND and not LAG <= term[p] <= GROUP
        ]
        discrete = sorted({*parents, *scorer.groups} - {*continuous})
        columns = scorer.build_regressors([child, *continuous, *discrete])
        response_count = scorer.count_columns([child])
        first_covariate = response_count + len(continuous)
        measured, covariates = columns[:first_covariate], columns[first_covariate:]
        partial = measured - solve_least_squares(covariates, measured.T).T @ covariates
        direction, correlations = _compute_canonical_correlations(partial, response_count)
        combination = direction @ measured[response_count:]
        combination = (combination - combination.mean()) / (combination.std() + 1e-12)

        gains = -0.5 * row_count * np.log1p(-np.minimum(correlations**2, 1 - RIDGE))
        weight_penalty = 0.5 * np.log(row_count) * (response_count - 1)
        tilt = min(gains.sum() - weight_penalty * len(continuous), MAX_TILT_PER_ROW * row_count)
        is_flexible = scorer.local_score.features.is_flexible
        is_adaptive = any(p < len(is_flexible) and is_flexible[p] for p in continuous)
        gain = self._score_continuous(combination, sorted([*discrete, child]), is_adaptive)
        gain -= self._score_continuous(combination, discrete, is_adaptive)
        gain += gains[1:].sum() - weight_penalty * (len(continuous) - 1)
        if response_count > 1:
            return max(gain, tilt), None
        probit_score = self._fit_probit(columns[1:])
        if is_adaptive:
            feature_map, features = fit_spline_features(combination)
            splines = features[feature_map.get_smooth_indices(0, _PROBIT_SPLINE_COUNT)]
            curved = self._fit_probit(np.vstack([columns[1:], splines]))
            probit_score = max(probit_score, curved - 0.5 * len(splines) * np.log(row_count))
            if len(continuous) > 1:  # what splines of the parents explain beyond a spline of u
                rows, target = np.arange(row_count), partial[0]
                single = FamilyRegression(feature_map, features, rows, target, [0], (), 1)
                full = scorer.create_regression(target, continuous)
                gain += max(full.fit_gaussian_form().score - single.fit_gaussian_form().score, 0.0)
        return max(gain, tilt), probit_score - self._get_probit_score(discrete)

    def _score_continuous(self, target: Floats, parents: Sequence[int], is_adaptive: bool) -> float:
        linear = self.scorer.fit_linear(target, parents)[0]
        if not is_adaptive:
            return linear
        nonlinear = self.scorer.create_regression(target, parents).fit_adaptive().score
        return float(np.logaddexp(linear, nonlinear))

    @cached_property
    def _response(self) -> tuple[Intervals, int]:
        """The latent intervals that reproduce the child's distribution, and its level count."""
        values = self.scorer.get_column(self.child)
        _, level, counts = np.unique(values, return_inverse=True, return_counts=True)
        half_width = counts / 2
        if len(counts) > _MAX_INTERVAL_LEVELS:
            half_width[1:-1] *= counts[1:-1] > 1
        center = counts.cumsum() - counts / 2
        lower, upper = ndtri(np.array([center - half_width, center + half_width]) / len(values))
        return Intervals(lower[level], upper[level]), len(counts)

    def _get_probit_score(self, sources: Sequence[int]) -> float:
        if (key := tuple(sorted(sources))) not in self._probit_scores:
            self._probit_scores[key] = self._fit_probit(self.scorer.build_regressors(key))
        return self._probit_scores[key]

    def _fit_probit(self, columns: Floats) -> float:
        """Return the largest log likelihood. `columns` include the intercept."""
        intervals, level_count = self._response
        if len(columns) == 1:
            return float(intervals.compute_log_probability(0.0, 1.0).sum())
        ridge = create_ridge(np.array([0, len(columns)]), 1.0)
        scale = np.exp(fit_latent(ridge, columns, intervals, level_count > 2)[0])
        return float(intervals.compute_log_probability(ridge.mean @ columns, scale).sum())


def _compute_whitening(gram: Floats, row_count: int) -> Floats:
    factor = np.linalg.cholesky(gram + RIDGE * row_count * np.eye(len(gram)))
    return np.asarray(dtrtri(factor, lower=True)[0])


def _compute_canonical_correlations(columns: Floats, split: int) -> tuple[Floats, Floats]:
    """Correlate `columns[:split]` with the rest.

    Return the weights of the rest in its leading canonical variate, and all correlations.
    """
    gram, row_count = columns @ columns.T, columns.shape[1]
    responses = _compute_whitening(gram[:split, :split], row_count)
    inputs = _compute_whitening(gram[split:, split:], row_count)
    left, correlations, _ = np.linalg.svd(inputs @ gram[split:, :split] @ responses.T)
    direction = left[:, 0] @ inputs
    return direction * np.sign(direction[np.abs(direction).argmax()]), correlations
