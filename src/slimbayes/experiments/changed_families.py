"""The posterior of one family's equation in every group: a shared equation, and the changes."""

from __future__ import annotations

import math
from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from slimbayes.dag.equation_sampler import EquationDraw, FamilyKey
from slimbayes.experiments.change_kernels import (
    CUT,
    MEAN,
    SLOPES,
    UNCHANGED,
    ChangeFit,
    ChangeOptions,
    draw_changes,
)
from slimbayes.experiments.change_model import MAX_PARENT_BITS
from slimbayes.experiments.family_changes import GroupRegression
from slimbayes.experiments.summaries import CUT_BIT, MEAN_BIT, SCALE_BIT, SLOPE_BIT
from slimbayes.mechanisms.basis import pair_with_constant
from slimbayes.mechanisms.equation import ContinuousEquation, Mechanism
from slimbayes.mechanisms.family_posterior import FamilyPosterior
from slimbayes.mechanisms.space import SourceSpace
from slimbayes.numerics.arrays import Floats

# `ChangeDraw.code` for each kind of change.
_CODES = np.array([0, MEAN_BIT, MEAN_BIT | SLOPE_BIT | CUT_BIT, MEAN_BIT | SLOPE_BIT], np.int8)
# A change that is less probable is never drawn, and needs no term in the equation.
_MIN_PROBABILITY = 1e-3


class ChangeDraw(NamedTuple):
    """One draw of a family's changes, in standardised units. Arrays have a row for each group."""

    code: NDArray[np.int8]
    shift: Floats  # of the conditional mean, averaged over the group's rows
    log_scale: Floats
    slopes: Floats | None  # (groups, parents): the change of each average slope, if there is any


class _Changes(NamedTuple):
    """`table` is the output of `draw_changes`, on the working scale."""

    code: NDArray[np.int8]
    table: Floats
    has_only_shifts: bool
    has_slopes: bool


@dataclass(frozen=True)
class ChangeDistribution:
    """The changes of `regression`, which are independent between the groups."""

    regression: GroupRegression
    fit: ChangeFit
    is_curved: bool

    @cached_property
    def probability(self) -> Floats:
        """(groups, options, 2), without the negligible entries."""
        kept = self.fit.probability * (self.fit.probability >= _MIN_PROBABILITY)
        kept[:, UNCHANGED, 0] += ~kept.any(axis=(1, 2))
        return np.asarray(kept / kept.sum(axis=(1, 2), keepdims=True))

    @property
    def probability_of_shift(self) -> Floats:
        return np.asarray(self.probability[:, MEAN:].sum(axis=(1, 2)))

    def merge_levels(self, others: Sequence[ChangeDistribution]) -> ChangeDistribution:
        """A categorical variable changes in a group as its level with the clearest change does."""
        if not others:
            return self
        stacked = np.array([each.fit.probability for each in (self, *others)])
        clearest = stacked[:, :, UNCHANGED, 0].argmin(axis=0)
        fit = self.fit._replace(probability=stacked[clearest, np.arange(len(clearest))])
        return replace(self, fit=fit)


class ChangedFamily(ABC):
    """Draws a family's changes, and then its equation."""

    #: The factor on the posterior sd of the changes.
    spread = 1.0

    def __init__(self, key: FamilyKey, space: SourceSpace, changes: ChangeDistribution) -> None:
        self.key, self.space, self.changes = key, space, changes
        self.regression = regression = changes.regression
        self.group_count, self.column = regression.model.group_count, space.columns[key[1]]
        self.linear_count = 1 + int(np.count_nonzero(regression.parent_bit))
        sums = regression.moments.gram[:, 0, : self.linear_count]
        self._regressor_means = sums / sums[:, :1].clip(min=1)
        cumulative = changes.probability.reshape(self.group_count, -1).cumsum(axis=1)
        self._cumulative = cumulative / cumulative[:, -1:]
        self._codes = np.add.outer(
            _CODES[regression.options.kind], np.array([0, SCALE_BIT], np.int8)
        ).ravel()
        # What the sizes of the changes are drawn from.
        self._moments, self._options = regression.moments, regression.options
        self._own_variance = changes.fit.own_variance

    @abstractmethod
    def draw(self, rng: np.random.Generator) -> EquationDraw: ...

    def _draw_changes(self, rng: np.random.Generator) -> _Changes:
        count, size = self._moments.gram.shape[:2]
        choice, table = np.empty(count, np.int64), np.zeros((count + 1, size + 1))
        union = draw_changes(
            self._moments, self._options, self._cumulative, self._own_variance,
            self._regressor_means, rng.random((count,)),
            rng.normal(0, self.spread, (count + 1, size)), choice, table,
        )  # fmt: skip
        return _Changes(self._codes[choice], table, union in (0, 2 * MEAN), union >= 2 * CUT)


class _GroupTerms:
    """A mechanism with a term for each coefficient and scale that some group may change."""

    def __init__(self, family: ChangedFamily, mechanism: Mechanism) -> None:
        space, regression, probability = family.space, family.regression, family.changes.probability
        options, count = regression.options, family.linear_count
        free_parents = np.where(options.kind == CUT, -1, options.free_parents)
        is_free = free_parents[:, None] & regression.parent_bit[:count] != 0
        is_free[:, 0] = options.kind != UNCHANGED
        has_scale = probability[space.shifted_groups, :, 1].any(axis=1)
        has_term = probability[space.shifted_groups].any(axis=2) @ is_free
        has_term[:, 0] |= has_scale  # for the noise offset
        positions, self._columns = np.nonzero(has_term)
        self._groups = space.shifted_groups[positions]
        self._scaled = space.shifted_groups[has_scale]

        indicators = space.feature_map.start[space.group_sources]
        mean, scale = mechanism.mean_basis, mechanism.scale_basis
        pairs = np.column_stack([indicators[positions], regression.indices[self._columns]])
        self._pair_count = len(mean.pairs)
        self.mechanism = replace(
            mechanism,
            sources=np.union1d(
                np.append(mechanism.sources, regression.parents), space.group_sources[positions]
            ),
            mean_basis=replace(mean, pairs=np.vstack([mean.pairs, pairs])),
            scale_basis=replace(
                scale, pairs=np.vstack([scale.pairs, pair_with_constant(indicators[has_scale])])
            ),
        )

    def insert_changes(self, shared: NDArray[Any], table: NDArray[Any]) -> NDArray[Any]:
        """Return the coefficients of `mechanism`, from the `shared` ones and `_Changes.table`."""
        first, deltas = self._pair_count, table[self._groups, self._columns]
        return np.concatenate([shared[:first], deltas, shared[first:], table[self._scaled, -2]])


class LinearFamily(ChangedFamily):
    """The shared coefficients and the changes are drawn jointly, under a Gaussian likelihood."""

    def __init__(
        self, key: FamilyKey, space: SourceSpace, changes: ChangeDistribution, noise: Floats
    ) -> None:
        super().__init__(key, space, changes)
        parents = self.regression.parents
        template = space.create_linear_equation(
            key[1], parents, np.zeros(len(parents)), 0, 1, noise
        )
        terms = _GroupTerms(self, template.mechanism)
        self._mechanism, self._noise = terms.mechanism, noise
        cells = np.arange((self.group_count + 1) * (len(parents) + 3)).reshape(-1, len(parents) + 3)
        self._coefficient_cells = terms.insert_changes(cells[-1, :-1], cells)
        self._form_probability = np.zeros((2, len(parents)))

    def draw(self, rng: np.random.Generator) -> EquationDraw:
        code, table, is_linear, has_slopes = self._draw_changes(rng)
        coefficients = table.take(self._coefficient_cells)
        slopes = table[:-1, 1:-2] if has_slopes else None
        return EquationDraw(
            self.key, ContinuousEquation(self.column, self._mechanism, coefficients, self._noise),
            table[-1, :-2], math.exp(table[-1, -2]), self._form_probability, is_linear,
            ChangeDraw(code, table[:-1, -1], table[:-1, -2], slopes),
        )  # fmt: skip


class _EstimatedFamily(ChangedFamily):
    """The shared equation is drawn from `posterior`, and the sizes of the changes apart from it."""

    def __init__(
        self, key: FamilyKey, space: SourceSpace, changes: ChangeDistribution,
        posterior: FamilyPosterior, autocorrelation_time: float,
    ) -> None:  # fmt: skip
        super().__init__(key, space, changes)
        self.posterior, self.spread = posterior, autocorrelation_time**0.5
        regression, equation = self.regression, posterior.equation
        features, group = regression.features, regression.model.group
        self._counts = np.bincount(group, minlength=self.group_count).clip(min=1)
        predictor = equation.compute_predictors(features)[0]
        # An average slope changes by this multiple of a coefficient on the working scale.
        self._slope_factor = np.zeros((self.linear_count - 1, len(regression.parents)))
        derivative = self._compute_derivative(predictor).mean()
        for position, parent in enumerate(regression.parents):
            column, cells = space.columns[parent], features[space.feature_map.start[parent]]
            step = np.exp(-column.compute_log_jacobian(column.from_working(cells))).mean()
            bit = 1 << min(position, MAX_PARENT_BITS - 1)
            self._slope_factor[regression.parent_bit[1 : self.linear_count] == bit, position] = (
                derivative / step
            )
        self._prepare(predictor)

    @abstractmethod
    def _prepare(self, predictor: Floats) -> None: ...

    def _compute_derivative(self, predictor: Floats) -> Floats:
        return np.exp(-self.column.compute_log_jacobian(self.column.from_working(predictor)))

    def _average_by_group(self, values: Floats) -> Floats:
        sums = np.bincount(self.regression.model.group, values, self.group_count)
        return np.asarray(sums / self._counts)

    def _summarize_slopes(self, changes: _Changes, summary: Floats) -> Floats | None:
        if not changes.has_slopes:
            return None
        slopes: Floats = changes.table[:-1, 1 : self.linear_count] @ self._slope_factor
        slopes[changes.code & CUT_BIT > 0] = -summary[1 : 1 + slopes.shape[1]]
        return slopes


class CurvedFamily(_EstimatedFamily):
    """The changes are linear in the parents, and fitted to the shared equation's residuals.

    A group that is cut off from the parents gets the slopes that come closest to cancelling them.
    """

    def _prepare(self, predictor: Floats) -> None:
        regression, equation = self.regression, self.posterior.equation
        assert isinstance(equation, ContinuousEquation)
        location, scale = equation.compute_location_scale(regression.features)
        weight, count = scale.mean() / scale, self.linear_count
        residual = replace(
            regression,
            features=(regression.features[regression.indices[:count]] * weight).astype(np.float32),
            indices=np.arange(count),
            parent_bit=regression.parent_bit[:count],
            response=((regression.response - location) * weight).astype(np.float32),
        )
        options = np.arange(len(self._options.kind))
        options[CUT:SLOPES] = SLOPES
        fit = residual.fit(regression.model.default_prior, 1.0, None, np.inf)[1]
        self._moments, self._own_variance = residual.moments, fit.own_variance.take(options, axis=1)
        self._options = ChangeOptions._make(array[options] for array in self._options)
        self._terms = _GroupTerms(self, equation.mechanism)
        self._offset = equation.mechanism.noise_offset * self._average_by_group(scale)
        if (logarithm := self.column.logarithm) is not None:
            self._mean_error = np.sqrt(self._own_variance[:, UNCHANGED] / self._counts)
            self._mean_residual = self._average_by_group(regression.response - location)
            self._observed, self._expected = (
                self._average_by_group(self.column.from_working(working) + logarithm.offset)
                for working in (regression.response, predictor)
            )

    def draw(self, rng: np.random.Generator) -> EquationDraw:
        code, table, has_only_shifts, _ = changes = self._draw_changes(rng)
        shared, summary, noise_sd = self.posterior.draw(rng)
        shift, log_scale = table[:-1, -1], table[:-1, -2]
        if (logarithm := self.column.logarithm) is not None:  # a change of scale moves the mean too
            noise = self._mean_error * rng.standard_normal(len(code))
            error = np.where(code & MEAN_BIT, shift - self._mean_residual, noise)
            shift = (code > 0) * (self._observed * np.exp(logarithm.scale * error) - self._expected)
        slopes = self._summarize_slopes(changes, summary)
        table[:-1, 0] -= self._offset * np.expm1(log_scale)
        coefficients = self._terms.insert_changes(shared.coefficients, table)
        equation = ContinuousEquation(
            self.column, self._terms.mechanism, coefficients, shared.noise
        )
        is_linear = self.posterior.is_linear and has_only_shifts
        return EquationDraw(
            self.key, equation, summary, noise_sd, self.posterior.form_probability, is_linear,
            ChangeDraw(code, shift, log_scale, slopes),
        )  # fmt: skip


class DiscreteFamily(_EstimatedFamily):
    """The latent has an intercept for each group whose mean more probably changes than not.

    Other changes are sized by the Gaussian regression, and do not enter the equation.
    """

    def _prepare(self, predictor: Floats) -> None:
        is_shifted = self.changes.probability_of_shift[self.space.shifted_groups] > 0.5
        self._shifted = self.space.shifted_groups[is_shifted]
        self._unit = self._average_by_group(self._compute_derivative(predictor))

    def _compute_derivative(self, predictor: Floats) -> Floats:
        """`predictor` is the latent's, whereas the changes are those of the working values."""
        return super()._compute_derivative(self.regression.response.astype(float))

    def draw(self, rng: np.random.Generator) -> EquationDraw:
        code, table, *_ = changes = self._draw_changes(rng)
        equation, summary, noise_sd = self.posterior.draw(rng)
        shift, count = table[:-1, -1] * self._unit, len(self.key[2])
        shift[self._shifted] = summary[1 + count :] * (code[self._shifted] & MEAN_BIT > 0)
        return EquationDraw(
            self.key, equation, summary[: 1 + count], noise_sd,
            self.posterior.form_probability[:, :count], False,
            ChangeDraw(code, shift, table[:-1, -2], self._summarize_slopes(changes, summary)),
        )  # fmt: skip
