"""The target distribution over graphs: the working data, the admitted forms and the temperature.

Pilot searches with fixed seeds choose them, so the target is a function of the table and the
options alone. docs/dag.md states it as a formula.
"""

from __future__ import annotations

from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from slimbayes.dag.column_screening import (
    compute_truncation_scores,
    find_point_masses,
    find_skewed_positive_columns,
    find_unordered_columns,
)
from slimbayes.dag.design_matrix import CONTINUOUS_KIND, build_design_matrix
from slimbayes.dag.graph import Graph
from slimbayes.dag.imputation import refine_linear_imputation
from slimbayes.dag.lagged_dataset import get_sandwich_ratio
from slimbayes.dag.local_score import score_family
from slimbayes.dag.misspecification import (
    Dependence,
    LinearDiagnostics,
    compute_temperature,
    diagnose_adaptive_fit,
    diagnose_linear_fit,
)
from slimbayes.dag.network_data import NetworkData
from slimbayes.dag.parent_screening import screen_parents, screen_parents_around
from slimbayes.dag.prior import temper_likelihood
from slimbayes.dag.schedule import run_short_chain
from slimbayes.dag.score_cache import create_local_score
from slimbayes.dag.search import HillClimber, find_modes
from slimbayes.dag.working_data import (
    ModelOptions,
    Specification,
    WorkingData,
    build_working_data,
)
from slimbayes.data.column_types import CONTINUOUS
from slimbayes.data.schema import Dataset, Schema
from slimbayes.experiments.change_prior import learn_change_prior, set_temperature
from slimbayes.likelihoods.mixture_table import load_mixture_table
from slimbayes.mcmc.driver import Settings
from slimbayes.mcmc.parallel import run_tasks
from slimbayes.numerics.arrays import Floats, Mask

#: At most this many variables get non-linear forms: those whose linear fit is worst.
MAX_FLEXIBLE_VARIABLES = 200
# Up to the first count all variables get non-linear forms without a test, and up to the second they
# all do if the linear model is rejected anywhere.
_MAX_UNTESTED_VARIABLES, _MAX_UNSELECTED_VARIABLES = 3, 30
# With fewer rows and at most these columns the test has little power, so the forms are tried too.
_SMALL_TABLE_SHAPE = 500, 6
#: A non-linear fit reads this many rows, or five times the effective number if that is more.
MIN_SUBSAMPLE_ROWS = 3000
_SUBSAMPLE_FACTOR, _PILOT_EFFECTIVE_ROWS, _PILOT_SEARCHES = 5, 200, 2
# Logarithms replace a scale on which the linear model holds only at this gain, in nats per cell.
_MIN_LOGARITHM_GAIN = 0.15
_MIN_TRUNCATION_EVIDENCE = 3.0  # nats
# Less residual dependence than this, in nats per row, can come from a poor local optimum.
_MAX_SEARCH_ERROR = 0.02


@dataclass(frozen=True)
class Target:
    """`working.data.edge_prior` includes the temperature.

    `pilot_mode` is the pilot's best [child, parent] graph, and `dependence` is the test of the
    linear model.
    """

    working: WorkingData
    pilot_mode: Mask
    dependence: Dependence
    temperature: float
    autocorrelation_time: float

    @property
    def options(self) -> ModelOptions:
        return self.working.specification.options

    @property
    def is_truncated(self) -> Mask:
        return self.working.specification.is_truncated


def build_target(
    schema: Schema, dataset: Dataset, prior_probability: Floats, options: ModelOptions,
    settings: Settings,
) -> Target:  # fmt: skip
    settings.report("Testing the linear model", 0.0)
    pilot, row_count = _Pilot(schema, dataset, prior_probability, settings), len(dataset.values)
    working, mode = pilot.fit_linear_model(options)
    graph, (dependence, autocorrelation_time) = pilot.test_linear_model(working, mode)
    temperature = options.temperature or compute_temperature(
        row_count, autocorrelation_time, 0, dependence.per_row
    )
    is_flexible = _select_flexible_variables(schema, working.data, options, dependence, graph)
    if sandwich_ratio := get_sandwich_ratio(dataset):
        temperature = options.temperature or sandwich_ratio * temperature
    elif is_flexible.any():
        settings.report("Fitting non-linear mechanisms", 0.0)
        specification = replace(working.specification, is_flexible=is_flexible)
        if flexible := pilot.fit_flexible_model(specification, autocorrelation_time):
            working, graph, temperature = flexible
    elif dependence.is_rejected and options.noise == "adaptive":
        working = pilot.ignore_noise_shapes(working, dependence.is_flagged & graph.adjacency)
    inverse_temperature = row_count / (temperature * working.specification.row_count)
    edge_prior = temper_likelihood(working.data.edge_prior, inverse_temperature)
    working = replace(working, data=replace(working.data, edge_prior=edge_prior))
    working = learn_change_prior(set_temperature(working, inverse_temperature), graph)
    working = screen_parents_around(working, graph, dependence, inverse_temperature)
    autocorrelation_time = max(min(autocorrelation_time, temperature), 1.0)
    return Target(working, graph.adjacency, dependence, temperature, autocorrelation_time)


def fit_linear_pilot(
    schema: Schema, dataset: Dataset, prior_probability: Floats, options: ModelOptions,
    settings: Settings,
) -> tuple[WorkingData, HillClimber]:  # fmt: skip
    """Return all rows on the working scale of `build_target`, and their best linear graph."""
    return _Pilot(schema, dataset, prior_probability, settings).fit_linear_model(options)


def _select_flexible_variables(
    schema: Schema, data: NetworkData, options: ModelOptions, dependence: Dependence, graph: Graph
) -> Mask:
    """Return the flagged variables and their neighbours, or all variables of a small table."""
    count, row_count = len(schema.names), data.design.columns.shape[1]
    if not options.is_adaptive or not (schema.column_types == CONTINUOUS).any():
        return np.zeros(count, bool)
    is_small = data.measured_count <= _SMALL_TABLE_SHAPE[1] and row_count < _SMALL_TABLE_SHAPE[0]
    if data.measured_count <= _MAX_UNTESTED_VARIABLES or is_small:
        return np.ones(count, bool)
    if not dependence.is_rejected:
        return np.zeros(count, bool)
    if count <= _MAX_UNSELECTED_VARIABLES:
        return np.ones(count, bool)
    statistic = dependence.statistic * dependence.is_flagged
    strength = statistic.sum(axis=1) + statistic[:, :count].sum(axis=0)
    strength += 1e-3 * ((graph.adjacency[:, :count] | graph.adjacency[:, :count].T) @ strength)
    is_flexible: Mask = strength > 0
    is_flexible[np.argsort(-strength)[MAX_FLEXIBLE_VARIABLES:]] = False
    return is_flexible


@dataclass(frozen=True)
class _Pilot:
    schema: Schema
    dataset: Dataset
    prior_probability: Floats
    settings: Settings

    def fit_linear_model(self, options: ModelOptions) -> tuple[WorkingData, HillClimber]:
        """Search under linear mechanisms, and decide which columns are logged or truncated."""
        values, nothing = self.dataset.values, np.zeros(len(self.schema.names), bool)
        is_unordered = find_unordered_columns(self.schema, values)
        has_point_mass = find_point_masses(self.schema, values)
        if get_sandwich_ratio(self.dataset):
            has_point_mass = self.schema.column_types == CONTINUOUS
        specification = Specification(
            options, nothing, nothing, has_point_mass, is_unordered, nothing, len(values)
        )
        working, mode = self._search_linear(specification)
        is_logged = find_skewed_positive_columns(self.schema, values) & options.is_adaptive
        if is_logged.any():
            logged, logged_mode = self._search_linear(replace(specification, is_logged=is_logged))
            gain = logged_mode.penalized_score + _sum_log_jacobians(logged) - mode.penalized_score
            is_clear = gain > _MIN_LOGARITHM_GAIN * len(values) * is_logged.sum()
            if is_clear or (gain > 0 and not _is_linear_model_valid(working, mode.graph)):
                working, mode = logged, logged_mode
        # Selection on a column makes it look like a root whose noise is cut off.
        is_root = ~mode.graph.adjacency[:, : working.data.measured_count].any(axis=1)
        is_truncated = is_root & (self.schema.column_types == CONTINUOUS)
        for variable in np.flatnonzero(is_truncated):
            cells = working.space.columns[variable].to_working(values[:, variable])
            is_truncated[variable] = _is_truncated(cells[~np.isnan(cells)])
        if is_truncated.any():
            return self._search_linear(replace(working.specification, is_truncated=is_truncated))
        return working, mode

    def test_linear_model(
        self, working: WorkingData, mode: HillClimber
    ) -> tuple[Graph, LinearDiagnostics]:
        """Test the residuals of `mode`. A narrow rejection must hold after a longer search too."""
        data, local_score = working.data, working.local_score
        diagnostics = diagnose_linear_fit(data, local_score, mode.graph)
        if (
            not diagnostics.dependence.is_rejected
            or diagnostics.dependence.per_row > _MAX_SEARCH_ERROR
        ):
            return mode.graph, diagnostics
        modes = [mode, *(self._search(working, 1.0, seed) for seed in (1, 2))]
        graph = max(modes, key=lambda each: each.penalized_score).graph
        run_short_chain(np.random.default_rng(0), data, local_score, data.edge_prior, graph)
        return graph, diagnose_linear_fit(data, local_score, graph)

    def fit_flexible_model(
        self, specification: Specification, autocorrelation_time: float
    ) -> tuple[WorkingData, Graph, float] | None:
        """Search at a provisional temperature, and estimate the temperature from the result.

        A temperature far below the provisional one admits weaker edges, so the search is repeated.
        Returns None if the forms were admitted by the test and then improve no family.
        """
        row_count, given = len(self.dataset.values), specification.options.temperature
        temperature = given or max(row_count / _PILOT_EFFECTIVE_ROWS, autocorrelation_time)
        working = self._prepare(replace(specification, row_count=self._count_rows(temperature)))
        for _ in range(2):
            inverse_temperature = row_count / (temperature * working.specification.row_count)
            # Continuous children are exempt, so that parents which act on the scale are found.
            is_continuous = working.data.design.kind[: len(self.schema.names)] == CONTINUOUS_KIND
            is_exempt = np.repeat(is_continuous[:, None], working.data.measured_count, axis=1)
            working = screen_parents(working, is_exempt, inverse_temperature)
            working = set_temperature(working, inverse_temperature)
            graph, provisional = self._search(working, inverse_temperature).graph, temperature
            misfit, dependence, needs_forms = diagnose_adaptive_fit(
                working.data, working.local_score, graph, autocorrelation_time
            )
            temperature = given or compute_temperature(
                row_count, autocorrelation_time, misfit, dependence
            )
            if self._count_rows(temperature) > working.specification.row_count:
                working = self._prepare(
                    replace(specification, row_count=self._count_rows(temperature))
                )
            if temperature > provisional / 3:
                break
        if not needs_forms and working.data.measured_count > _MAX_UNTESTED_VARIABLES:
            return None
        return working, graph, temperature

    def ignore_noise_shapes(self, working: WorkingData, is_flagged: Mask) -> WorkingData:
        """Score both ends of the flagged [child, parent] edges as Gaussian.

        The residual of a line through a curve is non-Gaussian in either direction.
        """
        is_misspecified = is_flagged.any(axis=1) | is_flagged[:, : len(is_flagged)].any(axis=0)
        is_misspecified &= self.schema.column_types == CONTINUOUS
        is_misspecified |= working.specification.is_misspecified
        return self._prepare(replace(working.specification, is_misspecified=is_misspecified))

    def _count_rows(self, temperature: float) -> int:
        row_count = len(self.dataset.values)
        needed = max(MIN_SUBSAMPLE_ROWS, _SUBSAMPLE_FACTOR * row_count / temperature)
        return row_count if needed > 0.75 * row_count else int(needed)

    def _prepare(self, specification: Specification) -> WorkingData:
        return build_working_data(self.schema, self.dataset, self.prior_probability, specification)

    def _search_linear(self, specification: Specification) -> tuple[WorkingData, HillClimber]:
        working = self._prepare(specification)
        mode = self._search(working, 1.0)
        if working.forms.changes:
            working = learn_change_prior(working, mode.graph)
            if working.forms.changes and working.forms.changes.prior.is_batch.any():
                mode = self._search(working, 1.0)
        elif len(working.data.missing_rows):
            local_score, mode = refine_linear_imputation(
                np.random.default_rng(0), working.data, working.forms, working.space.columns, mode
            )
            working = replace(working, local_score=local_score)
        return working, mode

    def _search(
        self, working: WorkingData, inverse_temperature: float, seed: int = 0
    ) -> HillClimber:
        edge_prior = temper_likelihood(working.data.edge_prior, inverse_temperature)
        search = partial(
            find_modes, data=working.data, local_score=working.local_score, edge_prior=edge_prior
        )
        generators = np.random.default_rng([seed, 1]).spawn(_PILOT_SEARCHES)
        modes = [found[0] for found in run_tasks(search, generators, self.settings.n_jobs)]
        return max(modes, key=lambda mode: mode.penalized_score)


def _is_linear_model_valid(working: WorkingData, graph: Graph) -> bool:
    diagnostics = diagnose_linear_fit(working.data, working.local_score, graph)
    return bool(graph.in_degree.any()) and not diagnostics.dependence.is_rejected


def _sum_log_jacobians(working: WorkingData) -> float:
    """Return what turns a log density of the logged columns into one of their values."""
    design, total = working.local_score.design, 0.0
    for variable in np.flatnonzero(working.specification.is_logged).tolist():
        column = working.space.columns[variable]
        log_jacobian = column.compute_log_jacobian(column.from_working(design.columns[variable]))
        total += log_jacobian @ design.row_mask[design.pattern[variable]]
        if changes := working.forms.changes:  # a named target's rows are scored too
            total += log_jacobian[changes.list_named_rows(variable)].sum()
    return total


def _is_truncated(values: Floats) -> bool:
    """Return whether a normal that is cut off fits better than every noise mixture does."""
    [score] = compute_truncation_scores(values[:, None]) - _MIN_TRUNCATION_EVIDENCE
    if not score > 0:
        return False
    columns = np.array([values / values.std(), np.ones(len(values))], np.float32)
    design = build_design_matrix(columns, np.zeros(1, np.int64), np.zeros((len(values), 1), bool))
    local_score = create_local_score(design, load_mixture_table("adaptive"))
    return bool(score > score_family(local_score, 0, np.zeros(0, np.int64)))
