"""The effect of one variable on another's mean, and the variables to adjust for."""

from __future__ import annotations

from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd
from scipy.sparse import csr_array
from scipy.sparse.csgraph import breadth_first_order

from slimbayes.dag.adjustment import (
    MomentColumns,
    Regression,
    compute_inclusion_probabilities,
    regress_outcome,
)
from slimbayes.dag.partial_dependence import compute_outcome_means
from slimbayes.data.column_types import BINARY, CATEGORICAL
from slimbayes.data.labels import format_label, format_labels
from slimbayes.mcmc.intervals import check_probability
from slimbayes.numerics.arrays import Floats, Ints, Mask
from slimbayes.posterior import Posterior
from slimbayes.predictive.equations import compute_low_discrepancy_order
from slimbayes.predictive.sampling import draw_exogenous, solve_structural_equations

#: A variable is adjusted for if its edge into the treatment or the outcome is this probable.
MIN_ADJUSTMENT_PROBABILITY = 0.1
_MAX_DRAWS, _MIN_PATH_DRAWS, _EFFECT_DRAWS = 400, 20, 4000
# Draws and simulated rows for g-computation alone, and for the correction of a regression.
_SIMULATION_SIZE, _CORRECTION_SIZE = (200, 500), (16, 3000)
_MAX_REVERSE_FRACTION = 0.1


def estimate_effect(
    posterior: Posterior, treatment: Hashable, outcome: Hashable, values: Any, level: float,
    outcome_level: Any,
) -> pd.Series:  # fmt: skip
    """Return effect, lower, upper, probability and direction_known."""
    check_probability(0, level)
    paths = _PathDraws.create(posterior, treatment, outcome)
    query = _EffectQuery(
        paths,
        _standardize_values(posterior, treatment, values),
        _locate_outcome_level(posterior, outcome, outcome_level),
        np.random.default_rng(posterior.seed),
    )
    effects = query.draw_effects()
    if query.outcome_level is None:
        effects = effects * posterior.schema.scale[paths.outcome]
    lower, upper = np.quantile(effects, [(1 - level) / 2, (1 + level) / 2]).tolist()
    result = {
        "effect": float(effects.mean()),
        "lower": lower,
        "upper": upper,
        "probability": float(paths.has_path.mean()),
        "direction_known": paths.is_direction_known(),
    }
    return pd.Series(result, dtype=object)


def get_adjustment_set(
    posterior: Posterior, treatment: Hashable, outcome: Hashable, min_probability: float
) -> pd.Series:
    """Return the probability that each variable is a parent of the treatment, given a path."""
    check_probability(min_probability, 0.5)
    paths, schema = _PathDraws.create(posterior, treatment, outcome), posterior.schema
    draws, probability = paths.select_draws(), np.zeros(len(schema.names))
    for draw in draws:
        source, target, _ = posterior.get_edges(draw)
        probability[source[target == paths.treatment]] += 1 / len(draws)
    probability = np.maximum(probability, paths.baseline_probability[0])
    result = dict(zip(schema.names, probability.clip(max=1).round(9), strict=True))
    if "shift" in posterior.draws and len(draws):
        is_shifted = (posterior.pooled("shift")[draws, :, paths.treatment] != 0).any(axis=1)
        result |= dict.fromkeys(schema.group_columns.tolist() or ["group"], is_shifted.mean())
    if posterior.has_factors and len(draws):
        loadings = posterior.pooled("loading")[draws, paths.treatment]
        result |= zip(posterior.labels["factor"], (loadings != 0).mean(axis=0), strict=True)
    series = pd.Series(result, name="probability", dtype=float)
    series = series[(series >= min_probability) & (series > 0)]
    return series.sort_values(ascending=False, kind="stable")


@dataclass(frozen=True)
class _PathDraws:
    """The descendants of the treatment and the ancestors of the outcome in some pooled `draws`."""

    posterior: Posterior
    treatment: int
    outcome: int
    draws: Ints
    is_descendant: Mask
    is_ancestor: Mask
    has_reverse_path: Mask

    @classmethod
    def create(cls, posterior: Posterior, treatment: Hashable, outcome: Hashable) -> _PathDraws:
        first = posterior.schema.get_index(treatment, "treatment")
        last = posterior.schema.get_index(outcome, "outcome")
        if first == last:
            raise ValueError(f"treatment and outcome are both {format_label(treatment)}.")
        draws = compute_low_discrepancy_order(posterior.n_draws)[:_MAX_DRAWS]
        size, reached = len(posterior.schema.names), []
        for draw in draws:
            source, target, _ = posterior.get_edges(draw)
            graph = csr_array((np.ones(len(source)), (source, target)), (size, size))
            starts = (graph, first), (graph.T, last), (graph, last)
            reached.append([_find_reachable(*start) for start in starts])
        descendants, ancestors, later = np.array(reached).swapaxes(0, 1)
        return cls(posterior, first, last, draws, descendants, ancestors, later[:, first])

    @property
    def has_path(self) -> Mask:
        return self.is_descendant[:, self.outcome]

    @cached_property
    def baseline_probability(self) -> Floats:
        """The untempered probabilities that each baseline variable predicts treatment and outcome.

        A baseline variable may cause the treatment, and the constraints exclude the reverse. The
        temperature can remove its edges, although adjusting for it needs no evidence of direction.
        """
        summary = self.posterior.summary
        probability = np.zeros((2, len(self.posterior.schema.names)))
        if "edge_allowed" in summary and "moments" in summary:
            is_allowed, gram = summary["edge_allowed"].to_numpy(), summary["moments"].to_numpy()
            is_later = _find_reachable(csr_array(is_allowed.astype(float)), self.treatment)
            is_later[self.outcome] = True
            baseline = np.flatnonzero(is_allowed[:, self.treatment] & ~is_later).tolist()
            layout = MomentColumns(self.posterior.space)
            for row, variable in enumerate((self.treatment, self.outcome)):
                sources = [*baseline, *layout.space.group_sources, *[self.treatment] * row]
                inclusion = compute_inclusion_probabilities(layout, gram, variable, sources)
                probability[row, baseline] = inclusion[: len(baseline)]
        return probability

    def select_indices(self) -> Ints:
        """Select the draws with a path or, if those are few, the draws without the reverse path."""
        has_enough = self.has_path.sum() >= _MIN_PATH_DRAWS
        return np.flatnonzero(self.has_path if has_enough else ~self.has_reverse_path)

    def select_draws(self) -> Ints:
        return self.draws[self.select_indices()]

    def is_direction_known(self) -> bool:
        known = csr_array(self.posterior.summary["direction_known"].to_numpy().astype(float))
        is_dominant = self.has_reverse_path.sum() <= _MAX_REVERSE_FRACTION * self.has_path.sum()
        return bool(is_dominant and _find_reachable(known, self.treatment)[self.outcome])

    def list_covariates(self, index: int) -> tuple[int, ...]:
        """Return the non-descendants of the treatment that are parents of it or of its paths."""
        source, target, _ = self.posterior.get_edges(self.draws[index])
        is_on_path = self.is_descendant[index] & self.is_ancestor[index]
        is_on_path[[self.treatment, self.outcome]] = True
        probability = self.posterior.summary["edge_probability"].to_numpy()
        largest = probability[:, [self.treatment, self.outcome]].max(axis=1)
        largest = np.maximum(largest, self.baseline_probability.max(axis=0))
        is_adjusted = largest >= MIN_ADJUSTMENT_PROBABILITY
        is_adjusted[source[is_on_path[target]]] = True
        graph = csr_array((np.ones(len(source)), (source, target)), probability.shape)
        is_adjusted &= ~self.is_descendant[index] & ~_find_reachable(graph, self.outcome)
        return tuple(np.flatnonzero(is_adjusted).tolist())


@dataclass(frozen=True)
class _EffectQuery:
    paths: _PathDraws
    values: Floats
    outcome_level: int | None
    rng: np.random.Generator

    @property
    def posterior(self) -> Posterior:
        return self.paths.posterior

    @cached_property
    def layout(self) -> MomentColumns:
        return MomentColumns(self.posterior.space)

    def draw_effects(self) -> Floats:
        """Return posterior draws of the effect, in standardised units."""
        paths, indices = self.paths, self.paths.select_indices()
        if "moments" in self.posterior.summary and len(indices):
            return self._draw_adjusted_effects(indices)
        draw_count, row_count = (
            _SIMULATION_SIZE if self.posterior.has_mechanisms else (_MAX_DRAWS, 1)
        )
        draws = paths.draws[paths.has_path][:draw_count]
        return np.array([self._simulate_effect(draw, row_count) for draw in draws] or [0.0])

    def _draw_adjusted_effects(self, indices: Ints) -> Floats:
        """Draw from the back-door regression of each graph, corrected for its additive form."""
        paths, summary = self.paths, self.posterior.summary
        covariates = [paths.list_covariates(index) for index in indices]
        gram = summary["moments"].to_numpy()
        fits = {each: self._regress(gram, each) for each in dict.fromkeys(covariates)}
        by_graph = [
            (fits[each].estimate, fits[each].standard_error, fits[each].degrees_of_freedom)
            for each in covariates
        ]
        estimate, error, degrees_of_freedom = np.resize(by_graph, (_EFFECT_DRAWS, 3)).T
        observed = summary["observed_fraction"].to_numpy()[[paths.treatment, paths.outcome]].prod()
        correction, inflation = 0.0, 1.0
        if self.posterior.has_mechanisms:
            pairs = zip(paths.draws[indices[: _CORRECTION_SIZE[0]]], covariates, strict=False)
            correction, inflation = np.mean([self._simulate_bias(*pair) for pair in pairs], axis=0)
        inflation *= float(summary["autocorrelation_time"]) / observed
        noise = self.rng.standard_t(degrees_of_freedom, _EFFECT_DRAWS)
        return estimate + correction + error * np.sqrt(inflation) * (noise - noise.mean())

    def _regress(self, gram: Floats, covariates: Sequence[int]) -> Regression:
        paths, layout = self.paths, self.layout
        values = np.zeros((2, len(layout.space.columns)))
        values[:, paths.treatment] = self.values
        low, high = layout.build_columns(values, None).T
        sources = [paths.treatment, *covariates, *layout.space.group_sources]
        outcome = layout.get_outcome(paths.outcome, self.outcome_level)
        return regress_outcome(layout, gram, outcome, sources, high - low)

    def _simulate_effect(self, draw: int, row_count: int) -> float:
        """G-computation under one draw, with the same noise for both values of the treatment."""
        paths, means = self.paths, []
        predictors, noise = draw_exogenous(self.rng, self.posterior, draw, row_count)
        is_fixed = np.arange(noise.shape[1]) == paths.treatment
        for value in self.values:
            predictors.values[:, paths.treatment] = value
            rows = solve_structural_equations(self.posterior, draw, predictors, noise, is_fixed)
            outputs = compute_outcome_means(
                self.posterior, draw, predictors._replace(values=rows), paths.outcome
            )
            means.append(outputs[self.outcome_level or 0].mean())
        return means[1] - means[0]

    def _simulate_bias(self, draw: int, covariates: Sequence[int]) -> tuple[float, float]:
        """Apply the regression to rows from one draw, for which the effect is known.

        Returns what the regression misses, and the ratio of its sandwich variance to its own.
        """
        paths, layout, row_count = self.paths, self.layout, _CORRECTION_SIZE[1]
        predictors, noise = draw_exogenous(self.rng, self.posterior, draw, row_count)
        is_fixed = np.zeros(noise.shape[1], bool)
        rows = solve_structural_equations(self.posterior, draw, predictors, noise, is_fixed)
        columns = layout.build_columns(rows, predictors.groups)
        outcome, factor = layout.get_outcome(paths.outcome, self.outcome_level)
        observed = factor * columns[outcome]
        means = compute_outcome_means(
            self.posterior, draw, predictors._replace(values=rows), paths.outcome
        )
        columns[outcome] = means[self.outcome_level or 0] / factor
        fit = self._regress(columns @ columns.T, covariates)
        squares = np.square(observed - fit.coefficients @ columns[fit.columns])
        weights = np.square(fit.influence @ columns[fit.columns]) + 1e-300
        inflation = np.average(squares, weights=weights) / (squares.mean() + 1e-300)
        return self._simulate_effect(draw, row_count) - fit.estimate, inflation


def _find_reachable(graph: Any, start: int) -> Mask:
    is_reached = np.zeros(graph.shape[0], bool)
    is_reached[breadth_first_order(graph, start, return_predecessors=False)] = True
    return is_reached


def _standardize_values(posterior: Posterior, treatment: Hashable, values: Any) -> Floats:
    schema = posterior.schema
    variable, name = schema.get_index(treatment), format_label(treatment)
    if values is not None:
        if not pd.api.types.is_list_like(values) or len(values) != 2:
            raise ValueError(
                f"values must be two values of {name}, such as (0, 1), not {values!r}."
            )
        return np.array([schema.standardize_value(treatment, value) for value in values])
    if schema.column_types[variable] == BINARY:
        return schema.level_values[variable]
    if schema.column_types[variable] == CATEGORICAL:
        levels = format_labels(schema.levels[variable], 12)
        raise ValueError(f"{name} is categorical, so values must be two of its levels: {levels}.")
    if "typical_values" not in posterior.summary:
        raise ValueError(f"This fit stores no quartiles, so values must give two values of {name}.")
    return posterior.summary["typical_values"].to_numpy()[variable]


def _locate_outcome_level(posterior: Posterior, outcome: Hashable, level: Any) -> int | None:
    schema = posterior.schema
    variable, name = schema.get_index(outcome), format_label(outcome)
    if schema.column_types[variable] != CATEGORICAL:
        if level is not None:
            raise ValueError(f"outcome_level is for a categorical outcome, and {name} is not one.")
        return None
    if level is None:
        levels = format_labels(schema.levels[variable], 12)
        raise ValueError(f"{name} is categorical, so outcome_level must be one of {levels}.")
    value = schema.standardize_value(outcome, level)
    return int(np.abs(schema.level_values[variable] - value).argmin())
