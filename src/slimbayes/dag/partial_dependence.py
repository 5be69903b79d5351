"""The mean of a child as one parent varies, averaged over its other parents."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from slimbayes.dag.summaries import build_edge_table
from slimbayes.data.column_types import CATEGORICAL, ORDINAL
from slimbayes.mechanisms.equation import CategoricalEquation
from slimbayes.numerics.arrays import Floats, Ints
from slimbayes.posterior import Posterior, Predictors
from slimbayes.predictive.equations import compute_low_discrepancy_order
from slimbayes.predictive.sampling import draw_exogenous, solve_structural_equations

_LEVEL_DRAWS, _LEVEL_ROWS = 100, 200
_LEVEL_COLUMNS = "source", "source_level", "target", "target_level", "weight", "lower", "upper"


class CurveRequest(NamedTuple):
    """`grid` holds standardised values of `source`."""

    source: int
    target: int
    grid: Floats


def compute_outcome_means(
    posterior: Posterior, draw: int, predictors: Predictors, variable: int
) -> Floats:
    """Return (outputs, rows): the conditional mean, or each categorical level's probability."""
    if posterior.schema.column_types[variable] == CATEGORICAL:
        equation = posterior.get_equation(draw, variable)
        assert isinstance(equation, CategoricalEquation)
        values, groups, sources = predictors.values, predictors.groups, equation.mechanism.sources
        return equation.compute_probabilities(
            posterior.space.compute_features(values, groups, sources)
        )
    return posterior.compute_conditional_mean(draw, predictors, np.array([variable])).T


def compute_partial_dependence(
    posterior: Posterior, requests: Sequence[CurveRequest], draw_count: int, row_count: int
) -> list[Floats]:
    """Return (draws, outputs, grid) for each request, over the draws that have its edge.

    The other parents take their values in `row_count` rows that are simulated under each draw.
    """
    rng, curves = np.random.default_rng(posterior.seed), [[] for _ in requests]  # type: ignore[var-annotated]
    for draw in compute_low_discrepancy_order(posterior.n_draws)[:draw_count]:
        edges = set(zip(*posterior.get_edges(draw)[:2], strict=True))
        predictors, noise = draw_exogenous(rng, posterior, draw, row_count)
        is_fixed = np.zeros(noise.shape[1], bool)
        rows = solve_structural_equations(posterior, draw, predictors, noise, is_fixed)
        for (source, target, grid), curve in zip(requests, curves, strict=True):
            if (source, target) in edges:
                indices = np.tile(np.arange(row_count), len(grid))
                tiled = Predictors(
                    rows[indices],
                    *[_select_rows(part, indices) for part in predictors[1:]],
                )
                tiled.values[:, source] = np.repeat(grid, row_count)
                means = compute_outcome_means(posterior, draw, tiled, target)
                curve.append(means.reshape(-1, len(grid), row_count).mean(axis=2))
    return [np.array(curve) for curve in curves]


def build_level_table(posterior: Posterior, min_probability: float, level: float) -> pd.DataFrame:
    """Return the weights by level of the edges that have a categorical end or an ordinal source."""
    schema, edges = posterior.schema, build_edge_table(posterior, min_probability, level)
    types, requests, records = schema.column_types, [], []
    for source, target in zip(*map(schema.get_indices, (edges.source, edges.target)), strict=True):
        if types[source] in (CATEGORICAL, ORDINAL) or types[target] == CATEGORICAL:
            grid = schema.level_values[source]
            grid = grid if len(grid) else posterior.summary["typical_values"].to_numpy()[source]
            requests.append(CurveRequest(source, target, grid))
    curves = compute_partial_dependence(
        posterior, requests, _LEVEL_DRAWS * bool(requests), _LEVEL_ROWS
    )
    for (source, target, grid), curve in zip(requests, curves, strict=True):
        if not len(curve):
            continue
        change, source_levels = curve[..., 1:] - curve[..., :1], schema.levels[source][1:].tolist()
        if not source_levels:
            change, source_levels = change / (np.ptp(grid) * schema.scale[source]), [None]
        target_levels = schema.levels[target].tolist()
        if types[target] != CATEGORICAL:
            change, target_levels = change * schema.scale[target], [None]
        bounds = np.quantile(change, [(1 - level) / 2, (1 + level) / 2], axis=0)
        estimates = np.stack([change.mean(axis=0), *bounds], axis=2)
        records += [
            (schema.names[source], first, schema.names[target], second, *estimates[b, a])
            for a, first in enumerate(source_levels)
            for b, second in enumerate(target_levels)
        ]
    return pd.DataFrame(records, columns=_LEVEL_COLUMNS)


def _select_rows(array: Any, indices: Ints) -> Any:
    return None if array is None else array[indices]
