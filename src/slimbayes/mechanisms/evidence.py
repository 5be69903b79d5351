"""The evidence for a family under the non-linear forms: splines, interactions and varying scale.

The forms are blocks of columns. All blocks that a score test admits are fitted together, each with
its own prior variance. The sum over each block's presence then follows from its Bayes factor.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cache, cached_property, partial
from itertools import combinations
from typing import Literal, NamedTuple

import numpy as np
from scipy.special import expit

from slimbayes.mechanisms.basis import (
    Basis,
    compute_whitening,
    pair_with_constant,
    select_centers,
)
from slimbayes.mechanisms.features import FeatureMap
from slimbayes.mechanisms.location_scale import RowState, fit_reweighted
from slimbayes.mechanisms.score_test import passes_score_test
from slimbayes.numerics.arrays import Floats, Ints, Singles
from slimbayes.numerics.ridge import (
    Ridge,
    compute_log_bayes_factor,
    create_ridge,
    fit_gaussian_ridge,
)

#: Each block of columns is present with this prior probability.
BLOCK_PROBABILITY = 0.3
#: Nats that a block pays for the choice of its prior variance.
VARIANCE_OCCAM_COST = 1.5
_MIN_ROWS_PER_COLUMN, _MIN_ROWS_PER_COMPONENT = 4, 20
_CENTERS_PER_INPUT, _MAX_CENTERS = 25, 100
_MAX_GROUPS_WITH_SLOPES = 10
_INITIAL_VARIANCE = 0.1
# With these log odds for a block of the scale, the mixture of constant scale is not fitted.
_DECISIVE_LOG_ODDS = 20.0


class Block(NamedTuple):
    """Columns with one prior variance. A "kernel" block has no `pairs`, and comes last."""

    kind: Literal["levels", "spline", "slopes", "kernel", "scale"]
    sources: tuple[int, ...]
    pairs: Ints


@dataclass(frozen=True)
class Predictor:
    """A linear predictor and the posterior of its coefficients.

    `blocks` are the penalised blocks of `ridge`. The coefficients of the kernel block apply to
    `whitening` times the kernel columns of `basis`.
    """

    basis: Basis
    blocks: list[Block]
    ridge: Ridge
    whitening: Floats | None = None

    @cached_property
    def block_log_odds(self) -> list[float]:
        """The posterior log odds that each block is present; read it only after the fit."""
        start = self.ridge.block_start
        offset = math.log(BLOCK_PROBABILITY / (1 - BLOCK_PROBABILITY)) - VARIANCE_OCCAM_COST
        return [
            offset + compute_log_bayes_factor(self.ridge, b, np.arange(start[b], start[b + 1]))
            for b in range(1, len(start) - 1)
        ]

    def build_coefficient_map(self) -> Floats:
        """Return the matrix that maps the coefficients of `ridge` to those of `basis`."""
        matrix, first = np.eye(self.basis.size), len(self.basis.pairs)
        if self.whitening is not None:
            matrix[first:, first:] = self.whitening.T
        return matrix

    def compute_block_probability(self, parents: Sequence[int]) -> Floats:
        """Return the probability that each of `parents` has a block other than its levels."""
        absence = np.ones(len(parents))
        for block, log_odds in zip(self.blocks, self.block_log_odds, strict=True):
            if block.kind != "levels":
                absence[[p in block.sources for p in parents]] *= expit(-log_odds)
        return 1 - absence

    def compute_inclusion_term(self) -> float:
        """Return what summing over each block's presence adds to the evidence with all blocks."""
        present = math.log(BLOCK_PROBABILITY) - VARIANCE_OCCAM_COST
        return sum(present + np.logaddexp(0, -log_odds) for log_odds in self.block_log_odds)


@dataclass(frozen=True)
class FormFit:
    """The fit of a family under constant or varying scale; `score` is its log evidence."""

    score: float
    mean: Predictor
    columns: Floats
    log_scale: Predictor | None
    state: RowState


class AdaptiveFit(NamedTuple):
    """`gaussian_score` is the evidence under Gaussian noise of constant scale."""

    score: float
    gaussian_score: float
    best: FormFit


@dataclass(frozen=True)
class FamilyRegression:
    """The regression of `target` on the features of `parents`, in the selected `rows`.

    `groups` are the sources that indicate groups. They may change the scale and the slopes whether
    or not they are among `parents`, which shift the mean.
    """

    feature_map: FeatureMap
    features: Singles
    rows: Ints
    target: Floats
    parents: Sequence[int]
    groups: Sequence[int]
    max_components: int

    @cached_property
    def _variables(self) -> tuple[int, ...]:
        """The parents that have more than a linear feature."""
        start = self.feature_map.start
        return tuple(p for p in self.parents if start[p + 1] > start[p] + 1)

    @property
    def component_limit(self) -> int:
        """`max_components`, or fewer where the rows are few."""
        return min(self.max_components, 1 + len(self.rows) // _MIN_ROWS_PER_COMPONENT)

    def fit_linear(self) -> FormFit:
        """Fit the linear form, with an effect for each level of a categorical parent."""
        return self._fit_gaussian(self._list_spline_blocks(is_adaptive=False))

    def create_full_predictor(
        self, is_adaptive: bool, has_interactions: bool
    ) -> tuple[Predictor, Floats]:
        """Return an unfitted predictor with every admitted block of the mean, and its columns."""
        blocks = self._list_spline_blocks(is_adaptive)
        blocks += self._list_interaction_blocks() if has_interactions else []
        return self._create_predictor(self._list_flat_features(), blocks)

    def fit_gaussian_form(self) -> FormFit:
        """Fit the spline mean under Gaussian noise, with the interactions that a test admits."""
        blocks = self._list_spline_blocks(is_adaptive=True)
        additive = self._fit_gaussian(blocks)
        interactions = [
            block
            for block in self._list_interaction_blocks()
            if self._passes_score_test(block.pairs, additive, for_scale=False)
        ]
        if not interactions:
            return additive
        extended = self._fit_gaussian([*blocks, *interactions], additive.mean.ridge)
        return max(additive, extended, key=lambda fit: fit.score)

    def fit_adaptive(self) -> AdaptiveFit:
        """Fit the mean, then a free noise mixture, and a varying scale if a test admits it."""
        gaussian, scale_blocks = self.fit_gaussian_form(), self._list_scale_blocks()
        absent = len(scale_blocks) * math.log1p(-BLOCK_PROBABILITY)
        fit_varying = cache(partial(self._fit_reweighted, gaussian, scale_blocks))

        def admits_varying_scale(fit: FormFit) -> bool:
            return any(self._passes_score_test(b.pairs, fit, for_scale=True) for b in scale_blocks)

        best = replace(gaussian, score=gaussian.score + absent)
        if not (admits_varying_scale(gaussian) and _is_scale_decisive(fit_varying())):
            constant = self._fit_reweighted(gaussian, [])
            if constant.score > gaussian.score:
                best = replace(constant, score=constant.score + absent)
            if not admits_varying_scale(best):
                return AdaptiveFit(best.score, gaussian.score + absent, best)
        best = max(best, fit_varying(), key=lambda fit: fit.score)
        return AdaptiveFit(best.score, gaussian.score + absent, best)

    def _list_flat_features(self) -> Ints:
        return np.append(0, self.feature_map.start[list(self.parents)])

    def _list_spline_blocks(self, is_adaptive: bool) -> list[Block]:
        count = max(len(self._variables), 1)
        limit = min(max(4, 16 // count + 2), len(self.rows) // (_MIN_ROWS_PER_COLUMN * count))
        blocks = []
        for p in self._variables:
            if len(indices := self.feature_map.get_smooth_indices(p, limit * is_adaptive)):
                pairs, is_categorical = pair_with_constant(indices), self.feature_map.is_categorical
                blocks.append(Block("levels" if is_categorical[p] else "spline", (p,), pairs))
        return blocks

    def _list_scale_blocks(self) -> list[Block]:
        limit = max(2, 6 - len(self._variables))
        blocks = [
            Block("scale", (p,), pair_with_constant(self.feature_map.get_bounded_indices(p, limit)))
            for p in self._variables
        ]
        if len(self.groups):
            indicators = self.feature_map.start[list(self.groups)]
            blocks.append(Block("scale", tuple(self.groups), pair_with_constant(indicators)))
        return blocks

    def _list_interaction_blocks(self) -> list[Block]:
        """The `pairs` of the kernel block, products of low degree, serve its score test only."""
        bounded = [self.feature_map.get_bounded_indices(p, 3).tolist() for p in self._variables]
        blocks = []
        if bounded and 0 < len(self.groups) <= _MAX_GROUPS_WITH_SLOPES:
            start = self.feature_map.start
            pairs = [(start[group], start[p]) for group in self.groups for p in self._variables]
            blocks.append(Block("slopes", self._variables, np.array(pairs)))
        if len(bounded) > 1 and len(self.rows) >= 10 * _MIN_ROWS_PER_COLUMN:
            max_degree = 2 if len(bounded) < 4 else 1
            if self.feature_map.is_categorical[list(self._variables)].any():
                max_degree = 8
            pairs = [
                (a, b)
                for first, second in combinations(bounded, 2)
                for degree, a in enumerate(first[: max_degree + 1])
                for b in second[: max_degree + 1 - degree]
            ]
            blocks.append(Block("kernel", self._variables, np.array(pairs)))
        return blocks

    def _create_predictor(self, flat: Ints, blocks: list[Block]) -> tuple[Predictor, Floats]:
        parts = [pair_with_constant(flat), *(b.pairs for b in blocks if b.kind != "kernel")]
        basis, sizes, whitening = Basis(np.concatenate(parts)), list(map(len, parts)), None
        if len(parts) == len(blocks):
            inputs = np.concatenate([self._get_kernel_inputs(p) for p in self._variables])
            count = _CENTERS_PER_INPUT * (len(self._variables) - 1)
            count = min(count, _MAX_CENTERS, len(self.rows) // 8)
            centers = select_centers(self.features[inputs].take(self.rows, axis=1), count)
            basis, whitening = Basis(basis.pairs, inputs, centers), compute_whitening(centers)
            sizes.append(len(centers))
        columns = basis.build_columns(self.features, self.rows)
        if whitening is not None:
            columns[len(basis.pairs) :] = whitening @ columns[len(basis.pairs) :]
        ridge = create_ridge(np.cumsum([0, *sizes]), _INITIAL_VARIANCE)
        return Predictor(basis, blocks, ridge, whitening), columns

    def _get_kernel_inputs(self, source: int) -> Ints:
        if self.feature_map.is_categorical[source]:
            return self.feature_map.get_smooth_indices(source)
        return self.feature_map.get_linear_indices(source)

    def _fit_gaussian(self, blocks: list[Block], start: Ridge | None = None) -> FormFit:
        mean, columns = self._create_predictor(self._list_flat_features(), blocks)
        if start is not None:
            mean.ridge.variance[: len(start.variance)] = start.variance
        target, row_count = self.target, float(len(self.rows))
        score, variance = fit_gaussian_ridge(
            mean.ridge, columns @ columns.T, columns @ target, float(target @ target), row_count
        )
        state = RowState(*np.empty((4, len(target))))
        np.subtract(target, mean.ridge.mean @ columns, out=state.residual)
        state.scale[:] = math.sqrt(variance)
        return FormFit(score + mean.compute_inclusion_term(), mean, columns, None, state)

    def _fit_reweighted(self, start: FormFit, scale_blocks: list[Block]) -> FormFit:
        mean = replace(start.mean, ridge=Ridge._make(array.copy() for array in start.mean.ridge))
        log_scale, scale_columns = self._create_predictor(np.zeros(1, np.int64), scale_blocks)
        state = RowState(*(array.copy() for array in start.state))
        score = fit_reweighted(
            start.columns, scale_columns, self.target, mean.ridge, log_scale.ridge, state,
            self.component_limit,
        )  # fmt: skip
        if not score > -np.inf:
            return replace(start, score=-np.inf)
        score += mean.compute_inclusion_term() + log_scale.compute_inclusion_term()
        return FormFit(score, mean, start.columns, log_scale if scale_blocks else None, state)

    def _passes_score_test(self, pairs: Ints, fit: FormFit, for_scale: bool) -> bool:
        residual, scale, *_ = fit.state
        return passes_score_test(self.features, pairs, self.rows, residual, scale, for_scale)


def _is_scale_decisive(fit: FormFit) -> bool:
    return fit.log_scale is not None and max(fit.log_scale.block_log_odds) > _DECISIVE_LOG_ODDS
