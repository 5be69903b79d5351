"""Draws of the equations that `draw_weights` does not cover, given the graph."""

from __future__ import annotations

from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from slimbayes.dag.design_matrix import CONTINUOUS_KIND, GROUP
from slimbayes.dag.family_scores import FamilyScorer
from slimbayes.dag.graph import Graph
from slimbayes.dag.local_score import drop_weak_parents, score_family
from slimbayes.dag.parameter_updates import Weights
from slimbayes.dag.score_cache import LocalScore, get_family_fit
from slimbayes.dag.target import Target
from slimbayes.mcmc.parallel import check_cancelled
from slimbayes.mechanisms.continuous_estimation import ContinuousEstimator
from slimbayes.mechanisms.equation import Equation
from slimbayes.mechanisms.evidence import FamilyRegression
from slimbayes.mechanisms.family_posterior import FamilyPosterior
from slimbayes.mechanisms.latent_estimation import estimate_latent_posterior
from slimbayes.mechanisms.weak_parents import PartialRegression
from slimbayes.numerics.arrays import Floats, Ints, Mask

if TYPE_CHECKING:
    from slimbayes.experiments.changed_families import ChangeDraw

# The cache of family posteriors is emptied when their covariance roots hold this many entries.
_MAX_CACHED_ENTRIES = 20_000_000
_MIN_ROWS = 3

#: A family and the version of the completed data that it was fitted to.
FamilyKey = tuple[int, int, tuple[int, ...]]


class EquationDraw(NamedTuple):
    """`summary`, `noise_sd`, `form_probability` and `is_linear` are as in `FamilyPosterior`."""

    key: FamilyKey
    equation: Equation
    summary: Floats
    noise_sd: float
    form_probability: Floats
    is_linear: bool
    changes: ChangeDraw | None = None


@dataclass
class EquationSampler:
    """Decides which families `draw_weights` stands for, and draws the others.

    That sampler uses the likelihood of the learned noise. That is efficient, and estimates an
    effect on the mean only if the noise is independent of the parents. So it serves the linear
    families of continuous variables that pass the test of independence.
    """

    target: Target
    _cache: dict[FamilyKey, FamilyPosterior] = field(default_factory=dict)
    _partial_regressions: dict[FamilyKey, PartialRegression] = field(default_factory=dict)
    _linear_flags: dict[FamilyKey, bool] = field(default_factory=dict)
    _cached_entries: int = 0

    def __post_init__(self) -> None:
        target, working = self.target, self.target.working
        design, dependence = working.data.design, target.dependence
        is_plain = [c.logarithm is c.likelihood is None for c in working.space.columns]
        is_plain = np.array(is_plain) & ~working.forms.feature_map.is_categorical[: len(is_plain)]
        self._is_plain_source = design.term != GROUP
        self._is_plain_source[: len(is_plain)] = is_plain
        self._is_independent = dependence.is_flagged.sum(axis=1) == 0
        self._is_independent &= target.options.is_adaptive or not dependence.is_rejected
        self._is_efficient = is_plain[: len(design.pattern)] & self._is_independent
        self._is_efficient &= ~working.specification.ignores_shape
        self._is_efficient &= target.autocorrelation_time == 1
        self._lacks_rows = design.row_count[design.pattern] < _MIN_ROWS
        self._is_always_linear = self._is_plain_source.all() and self._is_efficient.all()
        self._is_always_linear &= not working.forms.is_flexible.any()

    def __getstate__(self) -> dict[str, Any]:
        caches: dict[str, Any] = {"_cache": {}, "_partial_regressions": {}, "_linear_flags": {}}
        return vars(self) | caches | {"_cached_entries": 0}

    def find_linear_children(self, graph: Graph) -> Mask:
        if self._is_always_linear:
            return self._is_efficient
        has_plain_parents = ~graph.adjacency[:, ~self._is_plain_source].any(axis=1)
        is_linear: Mask = (self._is_efficient & has_plain_parents) | self._lacks_rows
        return is_linear

    def draw_equations(
        self, rng: np.random.Generator, local_score: LocalScore, graph: Graph,
        is_selected: Mask | bool = True,
    ) -> dict[int, EquationDraw]:  # fmt: skip
        """Return a draw for each selected child whose `Weights` do not stand for its family."""
        if self._is_always_linear:
            return {}
        is_linear, draws = self.find_linear_children(graph), {}
        may_differ = ~is_linear | (self.target.working.forms.is_flexible & ~self._lacks_rows)
        for child in np.flatnonzero(may_differ & is_selected).tolist():
            parents = graph.parents[child, : graph.in_degree[child]]
            key = int(local_score.keys[0, 0]), child, tuple(parents.tolist())
            if is_linear[child] and self._is_mostly_linear(local_score, key):
                continue
            posterior = self._get_posterior(local_score, key)
            draws[child] = EquationDraw(
                key, *posterior.draw(rng), posterior.form_probability, posterior.is_linear
            )
        return draws

    def list_equations(
        self,
        local_score: LocalScore,
        graph: Graph,
        weights: Weights,
        draws: dict[int, EquationDraw],
    ) -> list[Equation]:
        """Return the equation of every variable, from `draws` or from `weights`."""
        mixtures, equations = local_score.mixtures, []
        for child, in_degree in enumerate(graph.in_degree):
            if child in draws:
                equations.append(draws[child].equation)
                continue
            parents, coef = graph.parents[child, :in_degree].copy(), weights.coef[child]
            index = weights.mixture_index[child]
            noise = np.array([mixtures.weight[index], mixtures.mean[index], mixtures.sd[index]])
            equations.append(
                self.target.working.space.create_linear_equation(
                    child, parents, coef[parents], coef[-1], weights.sd[child], noise
                )
            )
        return equations

    def _is_mostly_linear(self, local_score: LocalScore, key: FamilyKey) -> bool:
        if (is_linear := self._linear_flags.get(key)) is None:
            weight = self._compute_nonlinear_weight(local_score, key[1], np.array(key[2], np.int64))
            is_linear = self._linear_flags[key] = weight < 0.5
        return is_linear

    def _compute_nonlinear_weight(
        self, local_score: LocalScore, child: int, parents: Ints
    ) -> float:
        """Return the posterior probability of the non-linear forms of a flexible family."""
        if local_score.features.feature_map.is_categorical[parents].any():
            return 1.0
        linear = get_family_fit(local_score, child, parents, np.empty(0))[0]
        log_ratio = linear - score_family(local_score, child, parents) - np.log(2)
        return float(-np.expm1(min(log_ratio, 0.0)))

    def _get_posterior(self, local_score: LocalScore, key: FamilyKey) -> FamilyPosterior:
        if posterior := self._cache.get(key):
            return posterior
        check_cancelled()
        working, child, parents = self.target.working, key[1], np.array(key[2], np.int64)
        column, weak = working.space.columns[child], parents[:0]
        if (
            working.forms.min_gain is not None
            and not column.is_categorical
            and (not column.likelihood or local_score.design.kind[child] == CONTINUOUS_KIND)
        ):
            is_weak = ~working.forms.feature_map.is_categorical
            is_weak[drop_weak_parents(local_score, child, parents)] = False
            weak, parents = parents[is_weak[parents]], parents[~is_weak[parents]]
        if len(weak):
            strong_key = *key[:2], tuple(parents.tolist())
            posterior = self._get_partial_regression(local_score, strong_key).add_parents(weak)
        else:
            posterior = self._estimate_posterior(local_score, child, parents)
        if self._cached_entries > _MAX_CACHED_ENTRIES:
            self._cache, self._partial_regressions, self._linear_flags = {}, {}, {}
            self._cached_entries = 0
        self._cache[key] = posterior
        self._cached_entries += posterior.mean_root.size + 1000
        return posterior

    def _get_partial_regression(self, local_score: LocalScore, key: FamilyKey) -> PartialRegression:
        if (partial := self._partial_regressions.get(key)) is None:
            regression = self._create_regression(local_score, key[1], np.array(key[2], np.int64))
            partial = self._partial_regressions[key] = PartialRegression(
                self.target.working.space, regression, self._get_posterior(local_score, key),
                self.target.autocorrelation_time,
            )  # fmt: skip
            self._cached_entries += len(local_score.design.kind) ** 2
        return partial

    def _create_regression(
        self, local_score: LocalScore, child: int, parents: Ints
    ) -> FamilyRegression:
        working = self.target.working
        is_included = ~working.intervened[:, child]
        rows, variables = working.isolated_cells.T
        is_included[rows[np.isin(variables, parents)]] = False
        scorer = FamilyScorer(local_score, np.flatnonzero(is_included))
        regression = scorer.create_regression(scorer.get_column(child), parents.tolist())
        if not regression.features.size:
            sources = np.concatenate([parents, working.space.group_sources])
            feature_map = working.space.feature_map
            features = feature_map.compute_features(local_score.design.columns[sources], sources)
            regression = replace(regression, feature_map=feature_map, features=features)
        return replace(regression, max_components=working.forms.max_components)

    def _estimate_posterior(
        self, local_score: LocalScore, child: int, parents: Ints
    ) -> FamilyPosterior:
        target, working = self.target, self.target.working
        regression = self._create_regression(local_score, child, parents)
        column = working.space.columns[child]
        if column.is_categorical or column.likelihood is not None:
            posterior = estimate_latent_posterior(
                working.space, child, regression, target.options.is_adaptive,
                target.autocorrelation_time,
            )  # fmt: skip
        else:
            has_discrete_parent = (local_score.design.kind[parents] != CONTINUOUS_KIND).any()
            is_independent = self._is_independent[child] and not has_discrete_parent
            estimator = ContinuousEstimator(
                working.space, child, regression, is_independent, target.autocorrelation_time
            )
            if working.forms.is_flexible[child]:
                weight = self._compute_nonlinear_weight(local_score, child, parents)
                weight = 1.0 if working.specification.ignores_shape[child] else weight
                posterior = estimator.estimate_posterior(regression.fit_adaptive().best, weight)
            else:
                posterior = estimator.estimate_posterior(regression.fit_linear(), 0.0)
        return posterior
