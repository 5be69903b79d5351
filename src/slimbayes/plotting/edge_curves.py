"""The mean of an edge's target as a function of its source, and the shape of that curve."""

from __future__ import annotations

from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import numpy as np

from slimbayes.dag.partial_dependence import compute_outcome_means
from slimbayes.data.column_types import CATEGORICAL, COUNT
from slimbayes.numerics.arrays import Floats, Ints
from slimbayes.posterior import Posterior, Predictors
from slimbayes.predictive.equations import compute_low_discrepancy_order
from slimbayes.predictive.sampling import draw_exogenous, solve_structural_equations

LINEAR, MONOTONIC, NON_MONOTONIC = "linear", "monotonic", "non-monotonic"
SPREAD_ONLY, BY_LEVEL = "spread only", "by level"
#: The shapes for which the sign of the weight describes the edge.
SIGNED_SHAPES = (LINEAR, MONOTONIC)
#: An edge counts as non-linear, or as heteroscedastic, above this probability.
FORM_THRESHOLD = 0.5

_POPULATION_DRAWS, _ROWS_PER_DRAW = 4, 256
_GRID_QUANTILES = 0.02, 0.98
# The draws, rows and grid points that classify a curve.
_SHAPE_DRAWS, _SHAPE_ROWS, _SHAPE_POINTS = 5, 16, 13
# A curve is non-monotonic if its smaller of total rise and total fall reaches this fraction of the
# larger, and this many standard deviations of the target.
_MIN_REVERSAL_FRACTION, _MIN_REVERSAL = 0.25, 0.1


@dataclass(frozen=True)
class EdgeCurves:
    """Partial dependence curves of one posterior, in standardised units.

    The target's other parents are averaged over the same simulated rows under every draw, so the
    spread between draws holds no sampling error of the rows.
    """

    posterior: Posterior
    _is_reversing: dict[tuple[int, int], bool] = field(default_factory=dict)

    @cached_property
    def _population(self) -> Predictors:
        posterior, parts = self.posterior, []
        rng, is_fixed = np.random.default_rng(0), np.zeros(len(posterior.schema.names), bool)
        for draw in compute_low_discrepancy_order(posterior.n_draws)[:_POPULATION_DRAWS]:
            predictors, noise = draw_exogenous(rng, posterior, draw, _ROWS_PER_DRAW)
            values = solve_structural_equations(posterior, draw, predictors, noise, is_fixed)
            parts.append((values, predictors.groups))
        # Factor scores are omitted: their terms are additive and have mean 0.
        return Predictors(*map(np.concatenate, zip(*parts, strict=True)))

    def create_grid(self, source: int, point_count: int) -> Floats:
        """Return the levels of `source`, or up to `point_count` values over its central range."""
        schema = self.posterior.schema
        if len(schema.levels[source]):
            return schema.level_values[source]
        values = self._population.values[:, source]
        low, high = np.quantile(values, _GRID_QUANTILES)
        low, high = (low, high) if high > low else (values.min(), values.max())
        grid: Floats = np.linspace(low, high, point_count)
        if schema.column_types[source] == COUNT:
            center, scale = schema.center[source], schema.scale[source]
            return (np.unique(np.rint(grid * scale + center)) - center) / scale
        return grid

    def compute_means(
        self, source: int, target: int, grid: Floats, draw_count: int, row_count: int
    ) -> Floats:
        """Return (draws, outputs, grid); a categorical target has an output for each level."""
        predictors = self._build_predictors(source, target, grid, row_count)
        means = [
            compute_outcome_means(self.posterior, draw, predictors, target)
            for draw in self._select_draws(source, target, draw_count)
        ]
        return np.reshape(means, (len(means), -1, len(grid), row_count)).mean(axis=3)

    def compute_spread(
        self, source: int, target: int, grid: Floats, draw_count: int, row_count: int
    ) -> Floats:
        """Return (2, grid): the target's mean value if its noise is one sd below or above 0."""
        predictors = self._build_predictors(source, target, np.tile(grid, 2), row_count)
        noise = np.repeat([[-1.0], [1.0]], len(grid) * row_count, axis=0)
        values = [
            self.posterior.apply_noise(draw, predictors, np.array([target]), noise)
            for draw in self._select_draws(source, target, draw_count)
        ]
        return np.reshape(values, (-1, 2, len(grid), row_count)).mean(axis=(0, 3))

    def classify_shape(self, edge: Any) -> str:
        """`edge` is a row of the edge table, with `source_index` and `target_index`."""
        ends = edge.source_index, edge.target_index
        if any(self.posterior.schema.column_types[end] == CATEGORICAL for end in ends):
            return BY_LEVEL
        has_no_sign = edge.lower < 0 < edge.upper
        if edge.nonlinear_probability > FORM_THRESHOLD and self._has_reversal(*ends):
            return NON_MONOTONIC
        if edge.heteroscedastic_probability > FORM_THRESHOLD and (
            has_no_sign or abs(edge.weight * edge.standardization) < _MIN_REVERSAL
        ):
            return SPREAD_ONLY
        if edge.nonlinear_probability > FORM_THRESHOLD:  # An interaction can cancel on average.
            return NON_MONOTONIC if has_no_sign else MONOTONIC
        return LINEAR

    def _has_reversal(self, source: int, target: int) -> bool:
        if (source, target) not in self._is_reversing:
            grid = self.create_grid(source, _SHAPE_POINTS)
            means = self.compute_means(source, target, grid, _SHAPE_DRAWS, _SHAPE_ROWS)
            steps = np.diff(means.mean(axis=0)[0])
            smaller, larger = sorted([steps.clip(min=0).sum(), -steps.clip(max=0).sum()])
            threshold = max(_MIN_REVERSAL_FRACTION * larger, _MIN_REVERSAL)
            self._is_reversing[source, target] = bool(smaller >= threshold)
        return self._is_reversing[source, target]

    def _select_draws(self, source: int, target: int, count: int) -> Ints:
        """Return up to `count` evenly spread draws that have the edge."""
        tails, heads = (self.posterior.summary[f"edge_{e}"].values for e in ("source", "target"))
        [edge] = np.flatnonzero((tails == source) & (heads == target))
        draws = np.flatnonzero(self.posterior.pooled("weight")[:, edge])
        return draws[compute_low_discrepancy_order(len(draws))[:count]]

    def _build_predictors(
        self, source: int, target: int, grid: Floats, row_count: int
    ) -> Predictors:
        """Cross `grid` with a systematic sample of the rows, ordered by the other parents."""
        values, groups, _ = self._population
        probability = self.posterior.summary["edge_probability"].values[:, target].copy()
        probability[source] = 0
        order = np.lexsort((values[:, probability.argmax()], groups))  # type: ignore[arg-type]
        rows = order[((np.arange(row_count) + 0.5) * len(order) / row_count).astype(int)]
        rows = np.tile(rows, len(grid))
        crossed = np.asfortranarray(values[rows])
        crossed[:, source] = np.repeat(grid, row_count)
        return Predictors(crossed, None if groups is None else groups[rows])


def get_edge_curves(posterior: Posterior) -> EdgeCurves:
    """Return the curves of `posterior`, cached on it, since one report needs them many times."""
    curves: EdgeCurves = vars(posterior).setdefault("_edge_curves", EdgeCurves(posterior))
    return curves
