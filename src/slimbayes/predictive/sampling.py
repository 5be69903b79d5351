"""Ancestral sampling of new rows from the posterior predictive distribution."""

from __future__ import annotations

from collections.abc import Hashable, Mapping

import numpy as np
import pandas as pd

from slimbayes.data.column_types import REAL_TYPES
from slimbayes.data.labels import locate_labels
from slimbayes.likelihoods.mixture_sampling import draw_from_mixtures
from slimbayes.numerics.arrays import Floats, Ints, Mask
from slimbayes.posterior import Posterior, Predictors

# Each distinct draw of a non-linear model costs a pass over its equations.
_MAX_DISTINCT_DRAWS = 200


def draw_rows(
    rng: np.random.Generator,
    posterior: Posterior,
    n: int,
    do: Mapping[Hashable, float],
    group: Hashable | None,
) -> pd.DataFrame:
    """Draw `n` rows, each under its own posterior draw, with the variables in `do` fixed."""
    schema = posterior.schema
    assignments = schema.standardize_assignments(do)
    fixed = np.array(list(assignments), np.int64)
    is_fixed = np.isin(np.arange(len(schema.names)), fixed)
    values = np.zeros((n, len(schema.names)))
    values[:, fixed] = list(assignments.values())
    draws = rng.integers(posterior.n_draws, size=n)
    if posterior.has_mechanisms and n > _MAX_DISTINCT_DRAWS:
        draws = rng.choice(draws[:_MAX_DISTINCT_DRAWS], n)
    groups = draw_groups(rng, posterior, n, group)
    noise = _draw_noise(rng, posterior, draws)
    for draw in np.unique(draws):
        rows = np.flatnonzero(draws == draw)
        predictors = Predictors(
            values[rows], groups[rows], _draw_scores(rng, posterior, draw, len(rows))
        )
        values[rows] = solve_structural_equations(
            posterior, draw, predictors, noise[rows], is_fixed
        )
    table = schema.decode(values)
    for index, value in zip(fixed, do.values(), strict=True):
        if schema.column_types[index] in REAL_TYPES:
            table.iloc[:, index] = float(value)
    return table


def solve_structural_equations(
    posterior: Posterior, draw: int, predictors: Predictors, noise: Floats, is_fixed: Mask
) -> Floats:
    """Return the rows that `noise` produces under one draw, evaluated in topological order.

    `noise` is (rows, variables) and standardised. The variables marked in `is_fixed` keep their
    entries of `predictors.values`, which is the do-operator. The arguments are not modified.
    """
    predictors = predictors._replace(values=predictors.values.copy(order="F"))
    for generation in posterior.iter_generations(draw):
        variables = generation[~is_fixed[generation]]
        predictors.values[:, variables] = posterior.apply_noise(
            draw, predictors, variables, noise[:, variables]
        )
    return predictors.values


def draw_exogenous(
    rng: np.random.Generator, posterior: Posterior, draw: int, n: int
) -> tuple[Predictors, Floats]:
    """Return the arguments of `solve_structural_equations` for `n` rows, with all values at 0."""
    values, groups = (
        np.zeros((n, len(posterior.schema.names))),
        draw_groups(rng, posterior, n, None),
    )
    predictors = Predictors(values, groups, _draw_scores(rng, posterior, draw, n))
    return predictors, _draw_noise(rng, posterior, np.full(n, draw))


def draw_groups(
    rng: np.random.Generator, posterior: Posterior, n: int, group: Hashable | None
) -> Ints:
    labels = posterior.schema.groups
    if group is not None:
        return np.full(n, locate_labels(labels, [group], "group")[0])
    if labels.empty:
        return np.full(n, -1)
    if "row_group" in posterior.summary:
        return rng.choice(posterior.summary["row_group"].to_numpy(), n)
    sizes = posterior.summary["group_size"].to_numpy()
    return rng.choice(len(labels), n, p=sizes / sizes.sum())


def _draw_noise(rng: np.random.Generator, posterior: Posterior, draws: Ints) -> Floats:
    """Draw one row of standardised noise under each of `draws`."""
    if "noise_shape" in posterior.draws:
        return draw_from_mixtures(rng, posterior.summary, posterior.pooled("noise_shape")[draws])
    return rng.standard_normal((len(draws), len(posterior.schema.names)))


def _draw_scores(
    rng: np.random.Generator, posterior: Posterior, draw: int, n: int
) -> Floats | None:
    if not posterior.has_factors:
        return None
    shape = n, posterior.draws.sizes["factor"]
    if "factor_shape" not in posterior.draws:  # a GP factor's marginal in a new series is Gaussian
        return rng.standard_normal(shape)
    mixture_indices = np.broadcast_to(posterior.get_draw("factor_shape", draw), shape)
    return draw_from_mixtures(rng, posterior.summary, mixture_indices)
