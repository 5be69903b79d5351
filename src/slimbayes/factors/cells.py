"""The observation model between the data and the Gaussian cells of the factor model.

It covers interval cells, heavy-tailed noise and covariates. Each chain then has its own table of
Gaussian cells, which is redrawn after every sweep.
"""

from __future__ import annotations

from copy import deepcopy
from dataclasses import dataclass
from functools import cached_property

import numpy as np
from scipy.special import gammaln

from slimbayes.factors.cell_updates import (
    BLOCK_VARIABLES,
    CellUpdate,
    Observations,
    refresh_sums,
    update_cells,
)
from slimbayes.factors.covariate_updates import update_covariate_effects
from slimbayes.factors.state import RATE_SHAPE, FactorData, FactorPrior, FactorState
from slimbayes.factors.tables import get_missing_cells
from slimbayes.numerics.arrays import Floats, Ints, Mask

# kappa of the three noise components.
NOISE_VARIANCES = (1.0, 6.0, 50.0)
# The Dirichlet prior on each variable's probabilities of the noise components.
COMPONENT_PRIOR = np.array([20.0, 0.6, 0.1])
# The support of the uniform prior on the degrees of freedom of the row weights.
ROW_DEGREES_OF_FREEDOM = np.geomspace(3, 1000, 48)
# Gamma(shape, shape) on 1 / psi fixes the latent noise variance of a binary variable at 1.
_FIXED_NOISE_SHAPE = 1e6


def build_observations(
    table: FactorData, is_exact: Mask, lower: Floats, upper: Floats
) -> Observations:
    """Return the exact cells of `table`, and the bounds (other variables, rows) of the others."""
    rows, columns = get_missing_cells(table)
    missing_counts = np.bincount(columns, minlength=len(is_exact))
    return Observations(
        is_exact=is_exact,
        position=np.where(is_exact, is_exact.cumsum(), (~is_exact).cumsum()) - 1,
        values=np.ascontiguousarray(table.values.T[is_exact]),
        lower=np.ascontiguousarray(lower, np.float32),
        upper=np.ascontiguousarray(upper, np.float32),
        missing_start=np.concatenate([[0], missing_counts.cumsum()]),
        missing_rows=rows[np.argsort(columns, kind="stable")],
    )


@dataclass
class CellState:
    """The part of a chain that belongs to the observation model.

    Attributes
    ----------
    table
        The latent cells, less outlier offsets and covariate effects.
    component_probability : (variables, 3)
    covariate_effect : (covariates, variables)
    """

    table: FactorData
    component_probability: Floats
    degrees_of_freedom: float
    covariate_effect: Floats

    @property
    def noise_variance_ratio(self) -> Floats:
        """(variables,): the total noise variance over psi."""
        return self.component_probability @ np.array(NOISE_VARIANCES)


@dataclass(frozen=True)
class CellModel:
    """The observed cells and the options of the observation model.

    Attributes
    ----------
    table
        The centred data. It supplies the groups, views and missing cells.
    is_binary, is_count : (variables,)
    covariates : (rows, covariates)
    is_robust
        Whether exact cells may be outliers. If most variables are exact, rows have weights too.
    """

    table: FactorData
    observations: Observations
    is_binary: Mask
    is_count: Mask
    covariates: Floats
    is_robust: bool = False

    @property
    def is_exact(self) -> Mask:
        return self.observations.is_exact

    @cached_property
    def has_row_weights(self) -> bool:
        return self.is_robust and bool(self.is_exact.mean() >= 0.5)

    def start(self, rng: np.random.Generator) -> CellState:
        """Draw the latent cells as independent standard normals, with no outliers."""
        n_rows, n_variables = self.table.values.shape
        cells = CellState(
            table=deepcopy(self.table),
            component_probability=np.tile([1.0, 0.0, 0.0], (n_variables, 1)),
            degrees_of_freedom=np.inf,
            covariate_effect=np.zeros((self.covariates.shape[1], n_variables)),
        )
        no_factors = np.empty((0, n_rows)), np.empty((n_variables, 0))
        standard_normal = np.zeros((1, n_variables)), np.ones(n_variables)
        update = self._create_update(cells, *no_factors, *standard_normal)
        update_cells(
            rng, self.observations, cells.table, update._replace(component_prior=np.empty(0))
        )
        refresh_sums(cells.table)
        if self.is_robust:
            cells.component_probability[self.is_exact] = COMPONENT_PRIOR / COMPONENT_PRIOR.sum()
        if self.has_row_weights:
            cells.degrees_of_freedom = float(np.median(ROW_DEGREES_OF_FREEDOM))
        return cells

    def update(
        self,
        rng: np.random.Generator,
        state: FactorState,
        cells: CellState,
        has_independent_rows: bool,
    ) -> None:
        """Make one Gibbs sweep over the observation model."""
        self.update_covariates(rng, state, cells, has_independent_rows)
        update = self.prepare_update(state, cells)
        update_cells(rng, self.observations, cells.table, update)
        self.update_row_weights(rng, cells, update)
        refresh_sums(cells.table)

    def update_covariates(
        self,
        rng: np.random.Generator,
        state: FactorState,
        cells: CellState,
        has_independent_rows: bool,
    ) -> None:
        if len(effect := cells.covariate_effect):
            update_covariate_effects(
                rng, cells.table, state, self.covariates, effect, has_independent_rows
            )

    def prepare_update(self, state: FactorState, cells: CellState) -> CellUpdate:
        return self._create_update(
            cells, state.scores, state.loadings, state.intercept, state.noise_variance
        )

    def update_row_weights(
        self, rng: np.random.Generator, cells: CellState, update: CellUpdate
    ) -> None:
        """Draw w and its degrees of freedom, given the cells and offsets that `update` drew."""
        if not self.has_row_weights:
            return
        table, (n_rows, n_variables) = cells.table, cells.table.values.shape
        starts, weight, shape = update.outlier_start, table.row_weight, cells.degrees_of_freedom / 2
        rows, squares = update.outlier_rows[: starts[-1]], update.outlier_squares[: starts[-1]]
        counts = self._row_counts + np.bincount(rows, minlength=n_rows)
        rate = shape - 1 + 0.5 * update.row_squares / weight
        weight[:] = rng.standard_gamma(shape + 0.5 * counts) / rate
        variables = np.arange(n_variables).repeat(starts[1:] - starts[:-1])
        rates = np.bincount(variables, weight.take(rows) * squares, n_variables)
        table.extra_noise_rate[:] = update.fixed_noise_shape + 0.5 * rates
        cells.degrees_of_freedom = _draw_degrees_of_freedom(rng, weight)

    @cached_property
    def _row_counts(self) -> Ints:
        return len(self.is_binary) - np.diff(self.table.missing_start)

    def _create_update(
        self,
        cells: CellState,
        scores: Floats,
        loadings: Floats,
        intercept: Floats,
        noise_variance: Floats,
    ) -> CellUpdate:
        # Memory that no outlier uses is never touched.
        n_rows, max_outliers = scores.shape[1], self.observations.values.size * self.is_robust + 1
        return CellUpdate(
            scores=scores.astype(np.float32),
            loadings=loadings,
            intercept=intercept,
            noise_variance=noise_variance,
            covariates=np.array(self.covariates.T, np.float32, order="C"),
            covariate_effect=cells.covariate_effect,
            component_probability=cells.component_probability,
            component_prior=COMPONENT_PRIOR if self.is_robust else np.empty(0),
            component_variance=np.array(NOISE_VARIANCES),
            fixed_noise_shape=np.where(self.is_binary, _FIXED_NOISE_SHAPE, 0.0),
            root_weight=np.sqrt(cells.table.row_weight, dtype=np.float32),
            columns=np.zeros((BLOCK_VARIABLES, n_rows), np.float32),
            mean=np.empty(n_rows, np.float32),
            squares=np.zeros(n_rows, np.float32),
            labels=np.empty(n_rows, np.int32),
            row_squares=np.zeros(n_rows * self.has_row_weights),
            outlier_start=np.zeros(len(loadings) + 1, np.int64),
            outlier_rows=np.empty(max_outliers, np.int32),
            outlier_squares=np.empty(max_outliers, np.float32),
        )


def _draw_degrees_of_freedom(rng: np.random.Generator, weight: Floats) -> float:
    shape = ROW_DEGREES_OF_FREEDOM / 2
    log_density = len(weight) * (shape * np.log(shape - 1) - gammaln(shape))
    log_density += shape * np.log(weight).sum() - (shape - 1) * weight.sum()
    return float(ROW_DEGREES_OF_FREEDOM[np.argmax(log_density + rng.gumbel(size=len(shape)))])


def rescale_row_weights(
    rng: np.random.Generator, prior: FactorPrior, state: FactorState, cells: CellState
) -> None:
    """Multiply w and psi by c, and divide the slab variances by c, which preserves the likelihood.

    Only the priors depend on c. It is updated by a Metropolis step on the log scale.
    """
    table, shape = cells.table, cells.degrees_of_freedom / 2
    c = np.exp(2 * rng.standard_normal() / np.sqrt(len(table.group) * shape))
    power = len(table.group) * shape
    power -= len(state.noise_variance) * prior.noise_shape + state.slab_rate.size * RATE_SHAPE
    log_ratio = power * np.log(c) - (c - 1) * (shape - 1) * table.row_weight.sum()
    log_ratio += prior.noise_rate * (1 - 1 / c) * (1 / state.noise_variance).sum()
    # The prior of a slab rate, with its own rate integrated out, is beta prime.
    log_ratio += (RATE_SHAPE + 1) * np.log((1 + state.slab_rate) / (1 + state.slab_rate / c)).sum()
    if rng.standard_exponential() > -log_ratio:
        sums = table.squares, table.group_weight
        for array in (table.row_weight, *sums, table.extra_noise_rate, state.noise_variance):
            array *= c
        state.slab[:] /= c
        state.slab_rate[:] /= c
