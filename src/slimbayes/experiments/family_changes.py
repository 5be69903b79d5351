"""One family's regression in each group, and the posterior of its changes."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cache
from typing import NamedTuple

import numpy as np

from slimbayes.dag.score_cache import LocalScore
from slimbayes.experiments.change_kernels import (
    CUT,
    MEAN,
    UNCHANGED,
    ChangeFit,
    ChangeOptions,
    GroupMoments,
    apply_tail_factors,
    draw_coefficients,
    fit_changes,
)
from slimbayes.experiments.change_model import (
    MAX_PARENT_BITS,
    ChangeModel,
    ChangePrior,
    list_options,
)
from slimbayes.experiments.row_kernels import compute_group_grams, remove_changes
from slimbayes.numerics.arrays import Floats, Ints, Singles

# Where a curve is admitted, the groups share this many splines of each parent.
_SPLINE_COUNT = 4
# Prior precisions, relative to that of the noise.
_SPLINE_RIDGE, _LINEAR_RIDGE = 0.1, 1e-9
# A change is not fitted if a bound puts it this many nats below the best one of its group.
_PRUNING_MARGIN = 6.0
# A target that takes no more values than this in its experiment says nothing of its noise there.
_MAX_SET_VALUES = 20


class AdjustedResponse(NamedTuple):
    """A response without its changes, its residual, and the shared coefficients."""

    values: Singles
    residual: Floats
    residual_sd: float
    coefficients: Floats
    tail_factor: Floats  # (groups,): the variance of a log scale, relative to Gaussian noise


@dataclass
class GroupRegression:
    """The regression of `response` on ``features[indices]``, of which the first is the intercept.

    `curve` is a further regressor, whose coefficient no group changes.
    `row_mask` marks the rows that show the noise's shape. The changes are also fitted to the other
    rows of a group that names the child as its target.
    """

    model: ChangeModel
    child: int
    parents: Ints
    features: Singles
    indices: Ints
    parent_bit: Ints
    response: Singles
    row_mask: Singles
    curve: Singles | None = None

    def __post_init__(self) -> None:
        self._moments: GroupMoments | None = None
        # An array that holds the regressors, `curve` last, their indices in it, and their bits.
        self._columns, self._bits = (self.features, self.indices), self.parent_bit
        if self.curve is not None:
            columns = np.concatenate([self.features[self.indices], self.curve[None]])
            self._columns = columns, np.arange(len(columns))
            self._bits = np.concatenate([self.parent_bit, [0]])

    @property
    def options(self) -> ChangeOptions:
        return list_options(len(self.parents))

    @property
    def moments(self) -> GroupMoments:
        # Before Python 3.12, `cached_property` would hold one lock for all instances and threads.
        if self._moments is None:
            model, count, size = self.model, self.model.group_count, len(self._bits) + 1
            gram, row_count = np.zeros((count, size, size)), np.zeros(count)
            compute_group_grams(
                *self._columns, self.response, self.row_mask,
                model.is_named[:, self.child].copy(), model.rows, model.starts, gram, row_count,
            )  # fmt: skip
            ridge = _build_ridge(self._bits.tobytes())
            self._moments = GroupMoments(gram, row_count, self._bits, *ridge)
        return self._moments

    def fit(
        self, prior: ChangePrior, inverse_temperature: float, tail_factor: Floats | None = None,
        margin: float = _PRUNING_MARGIN,
    ) -> tuple[float, ChangeFit]:  # fmt: skip
        """Return the log evidence, on the untempered scale of a local score, and the changes."""
        options, count = self.options, self.model.group_count
        shape = count, len(options.kind)
        fit = ChangeFit(
            np.empty(count, np.int64), np.empty(count), np.empty((*shape, 2)), np.zeros(shape),
            np.empty(count),
        )  # fmt: skip
        evidence = fit_changes(
            self.moments, options, self.model.get_family_prior(prior, self.child, self.parents),
            self.model.unit_factors if tail_factor is None else tail_factor, inverse_temperature,
            margin, fit,
        )  # fmt: skip
        return evidence / inverse_temperature, fit

    def fit_robustly(
        self, prior: ChangePrior, inverse_temperature: float, margin: float = _PRUNING_MARGIN
    ) -> tuple[float, ChangeFit, AdjustedResponse]:
        """Run `fit` and `adjust`, and allow for heavy tails, which imitate a change of scale."""
        evidence, fit = self.fit(prior, inverse_temperature, None, margin)
        adjusted = self.adjust(fit)
        tail_factor, variance = adjusted.tail_factor, fit.variance
        if not variance @ (tail_factor - 1):  # no heavy-tailed group has its own scale
            evidence += apply_tail_factors(fit, tail_factor) / inverse_temperature
            return evidence, fit, adjusted
        evidence, fit = self.fit(prior, inverse_temperature, tail_factor, margin)
        is_same = np.array_equal(variance > 0, fit.variance > 0)
        return evidence, fit, adjusted if is_same else self.adjust(fit)

    def solve(self, option: Ints, variance: Floats) -> tuple[Floats, Floats]:
        """Estimate the coefficients and noise sd of each group, then the shared ones."""
        count, size = len(option) + 1, len(self._bits)
        coefficients, sd = np.empty((count, size)), np.empty(count)
        normal = np.zeros((count, size + 1))
        draw_coefficients(self.moments, self.options, option, variance, normal, coefficients, sd)
        return coefficients, sd

    def adjust(self, fit: ChangeFit) -> AdjustedResponse:
        """Remove the most probable changes of `fit` from the response."""
        model, (coefficients, sd) = self.model, self.solve(fit.option, fit.variance)
        values, residual = np.empty_like(self.response), np.empty(len(self.response))
        tail_factor = np.empty(model.group_count)
        residual_sd = remove_changes(
            *self._columns, self.response, self.row_mask, model.group, coefficients,
            sd, values, residual, tail_factor,
        )  # fmt: skip
        return AdjustedResponse(values, residual, residual_sd, coefficients[-1], tail_factor)

    def remove_all_changes(self) -> AdjustedResponse:
        """Return the response without the changes that the default rates find at temperature 1."""
        return self.fit_robustly(self.model.adjustment_prior, 1.0, margin=0.0)[2]

    def remove_gains(self) -> GroupRegression:
        """Divide each variable of a linear regression by its gain in the row's group."""
        if (gain := self.model.row_gains) is None:
            return self
        features = self.features[self.indices]
        for bit, parent in enumerate(self.parents[:MAX_PARENT_BITS].tolist()):
            if parent < len(gain):
                features[self.parent_bit == 1 << bit] /= gain[parent]
        response = self.response / gain[self.child]
        return replace(self, features=features, indices=np.arange(len(features)), response=response)

    def append_regressors(self, indices: Ints) -> GroupRegression:
        """Add the `features` at `indices`, with coefficients that no group changes."""
        parent_bit = np.concatenate([self.parent_bit, np.zeros_like(indices)])
        return replace(self, indices=np.concatenate([self.indices, indices]), parent_bit=parent_bit)


def create_group_regression(
    local_score: LocalScore, model: ChangeModel, child: int, parents: Ints,
    curved: Sequence[int] = (),
) -> GroupRegression:  # fmt: skip
    """Regress the working values of `child` on `parents`, and on a curve of those in `curved`."""
    design, feature_map = local_score.design, local_score.features.feature_map
    indices, bits = [0], [0]
    for position, parent in enumerate(parents.tolist()):
        linear = feature_map.get_linear_indices(parent).tolist()
        indices += linear
        bits += [1 << min(position, MAX_PARENT_BITS - 1)] * len(linear)
    return GroupRegression(
        model, child, parents, local_score.features.features, np.array(indices), np.array(bits),
        design.columns[child], _get_row_mask(local_score, model, child),
        _compute_curve(local_score, model, child, curved) if len(curved) else None,
    )  # fmt: skip


def _get_row_mask(local_score: LocalScore, model: ChangeModel, child: int) -> Singles:
    """Add the rows in which `child` is a named target, unless it takes only a few values there."""
    design = local_score.design
    row_mask: Singles = design.row_mask[design.pattern[child]]

    def add_named_rows() -> Singles:
        extended = row_mask.copy()
        for group in np.flatnonzero(model.is_named[:, child]):
            rows = model.rows[model.starts[group] : model.starts[group + 1]]
            extended[rows] = len(np.unique(design.columns[child, rows])) > _MAX_SET_VALUES
        return extended

    if child not in model.targets:
        return row_mask
    return model.get_cached((int(local_score.keys[0, 0]), "rows", child), add_named_rows)


def _compute_curve(
    local_score: LocalScore, model: ChangeModel, child: int, parents: Sequence[int]
) -> Singles | None:
    """Return the spline part of an additive fit within the groups, or None without splines."""
    feature_map, features = local_score.features.feature_map, local_score.features.features
    splines = [
        index
        for parent in parents
        if not feature_map.is_categorical[parent]
        for index in feature_map.get_smooth_indices(parent, _SPLINE_COUNT).tolist()
    ]
    if not splines:
        return None

    def fit_splines() -> Singles:
        linear = create_group_regression(local_score, model, child, np.array(parents))
        regression = linear.append_regressors(np.array(splines))
        # The rows of a named target may be cut off from the parents, and so do not count.
        option = np.where(model.is_named[:, child], CUT, MEAN)
        option[model.get_anchor(child)] = UNCHANGED
        coefficients, _ = regression.solve(option, np.zeros(model.group_count))
        return coefficients[-1, -len(splines) :].astype(np.float32)

    key = int(local_score.keys[0, 0]), "curve", child, tuple(parents)
    curve: Singles = model.get_cached(key, fit_splines) @ features[splines]
    return curve


def split_levels(local_score: LocalScore, regression: GroupRegression) -> list[GroupRegression]:
    """Return `regression`, or for a categorical child one regression for each level but the last.

    By the chain rule, each level's indicator is regressed on the earlier ones too.
    """
    feature_map = local_score.features.feature_map
    if not feature_map.is_categorical[regression.child]:
        return [regression]
    levels = feature_map.get_linear_indices(regression.child)
    return [
        replace(regression.append_regressors(levels[:count]), response=regression.features[level])
        for count, level in enumerate(levels)
    ]


@cache
def _build_ridge(parent_bit: bytes) -> tuple[Floats, bool]:
    """Return the last two fields of `GroupMoments`."""
    is_shared = np.frombuffer(parent_bit, np.int64) == 0
    is_shared[0] = False
    return np.where(is_shared, _SPLINE_RIDGE, _LINEAR_RIDGE), bool(is_shared.any())
