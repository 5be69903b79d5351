"""The model of a table that has a long tail of minor factors, as omics tables do.

No small number of factors fits such a table. A posterior with a fixed number then has many modes,
which differ in the minor factors that they include and in the rotation. This model samples major
and minor factors together, under a prior that is invariant to rotation. The reported factors are
a function of each draw: its leading principal axes, rotated by quartimax.
"""

from __future__ import annotations

from collections import deque
from dataclasses import dataclass, field, fields
from functools import cached_property

import numpy as np

from slimbayes.factors import covariate_updates
from slimbayes.factors import invariant_updates as updates
from slimbayes.factors.cells import CellModel
from slimbayes.factors.latent_scale_moves import ScaleMoves
from slimbayes.factors.model import FactorChain, FactorModel
from slimbayes.factors.quartimax import maximize_quartimax
from slimbayes.factors.rotations import project_to_orthonormal
from slimbayes.factors.state import FactorState
from slimbayes.factors.view_regressions import update_variables
from slimbayes.likelihoods.intervals import Intervals
from slimbayes.likelihoods.mixture_table import load_mixture_table
from slimbayes.mcmc.parallel import check_cancelled
from slimbayes.numerics.arrays import Floats, Ints, Mask, Singles

_MAX_MINOR_FACTORS = 16
# From random scores, this many sweeps find the leading components, as in the power method.
_INITIAL_SWEEPS, _INITIAL_PRECISION = 8, 4.0
# Latent cells are mostly missing information, so their parameters need strong overrelaxation.
# That slows the convergence of the noise variances, so the warm-up uses less.
_EXACT_OVERRELAXATION, _LATENT_OVERRELAXATION, _WARM_UP_OVERRELAXATION = -0.5, -0.96, -0.8
_MAX_COARSE_INFORMATION = 0.8
# The latent values of counts have mean 0 by construction. This prior on that mean, in rows, bounds
# the loadings of a variable that is 0 throughout a cluster of rows, which the likelihood does not.
_COUNT_MEAN_WEIGHT = 25.0
# Before rotation, a variable's loadings are divided by the root of their sum of squares plus this
# fraction of its noise variance. That is Kaiser's normalisation, damped for noisy variables.
_NOISE_FRACTION = 0.2
_HISTORY_LENGTH = 100
_ROTATION_STARTS, _MAX_INFORMATION_ROWS = 40, 1_000


@dataclass(kw_only=True)
class MajorFactorChain(FactorChain):
    """A chain whose `state` holds the reported factors, with the minor ones as noise.

    Attributes
    ----------
    full
        The sampled parameters, with all factors.
    view_precision : (views, all factors, all factors)
    repeats : (variables,)
        See `ViewRegressions`.
    history
        For the last sweeps: each variable's noise variance, common variance and fitted mean.
    reference : (variables, major factors)
        The mean normalised loadings of the warm-up. It selects a local maximum of quartimax.
    """

    full: FactorState
    view_precision: Floats
    repeats: Ints
    reference: Floats = field(default_factory=lambda: np.empty(0))
    history: deque[Singles] = field(default_factory=lambda: deque(maxlen=_HISTORY_LENGTH))
    warm_up_count: int = 0


@dataclass(frozen=True, kw_only=True)
class MajorFactorModel(FactorModel):
    """A `FactorModel` with `major_count` reported factors, and dense Gaussian loadings."""

    cells: CellModel
    major_count: int

    @classmethod
    def from_model(cls, model: FactorModel, cells: CellModel, major_count: int) -> MajorFactorModel:
        """`cells` is the observation model if `model` has none."""
        dense = model.to_dense()
        values = {each.name: getattr(dense, each.name) for each in fields(FactorModel)}
        values |= {"mixtures": load_mixture_table("gaussian"), "cells": model.cells or cells}
        return cls(**values, major_count=major_count)

    @property
    def total_count(self) -> int:
        n_rows, n_variables = self.table.values.shape
        max_rank = min(2 * (n_rows - len(self.table.group_weight)) // 3, n_variables // 2)
        minor_count = min(self.major_count, _MAX_MINOR_FACTORS, max_rank - self.major_count)
        return self.major_count + max(minor_count, 0)

    def start(self, rng: np.random.Generator) -> MajorFactorChain:
        """Return a chain that starts from random scores."""
        scores = rng.standard_normal((self.total_count, len(self.table.group)))
        identity = np.eye(len(scores))
        chain = MajorFactorChain(
            self.create_state(scores[: self.major_count]),
            cells=self.cells.start(rng),
            full=self.create_state(scores),
            view_precision=np.array([_INITIAL_PRECISION * identity] * len(self.layout.variables)),
            repeats=np.zeros(len(self.table.squares), np.int64),
        )
        for _ in range(_INITIAL_SWEEPS):
            self._update_factors(rng, chain, np.zeros(len(chain.repeats)))
        chain.repeats += 1
        return chain

    def warm(self, rng: np.random.Generator, chain: MajorFactorChain) -> None:
        """Make one sweep, and add it to the reference. Later sweeps have more weight."""
        self.run_sweep(rng, chain, _WARM_UP_OVERRELAXATION)
        loadings = self._find_major_axes(chain)[1]
        if not chain.warm_up_count:
            chain.reference = loadings
        chain.warm_up_count += 1
        aligned = loadings @ project_to_orthonormal(loadings.T @ chain.reference)
        chain.reference += 4 / (chain.warm_up_count + 3) * (aligned - chain.reference)

    def rotate_reference(self, rng: np.random.Generator, chain: MajorFactorChain) -> None:
        """Rotate the reference to the highest maximum of quartimax from random starts."""
        starts = rng.standard_normal((_ROTATION_STARTS, self.major_count, self.major_count))

        def rotate_from(start: Floats) -> Floats:
            check_cancelled()
            return chain.reference @ maximize_quartimax(
                chain.reference, project_to_orthonormal(start)
            )

        chain.reference = max(map(rotate_from, starts), key=lambda each: ((each * each) ** 2).sum())

    def advance(self, rng: np.random.Generator, chain: FactorChain, sweeps: int) -> None:
        """Make `sweeps` sweeps, and set `chain.state` to the rotated major factors."""
        assert isinstance(chain, MajorFactorChain)
        for _ in range(sweeps):
            self.run_sweep(rng, chain, _LATENT_OVERRELAXATION)
        axes, loadings = self._find_major_axes(chain)
        start = project_to_orthonormal(loadings.T @ chain.reference)
        axes, full, state = axes @ maximize_quartimax(loadings, start), chain.full, chain.state
        state.scores[:], state.loadings[:] = axes.T @ full.scores, full.loadings @ axes
        state.intercept[:] = full.intercept
        minor_variance = (full.loadings**2).sum(axis=1) - (state.loadings**2).sum(axis=1)
        state.noise_variance[:] = full.noise_variance + minor_variance / chain.noise_variance_ratio

    def run_sweep(
        self, rng: np.random.Generator, chain: MajorFactorChain, overrelaxation: float
    ) -> None:
        """Update the sampled parameters. `overrelaxation` applies to those of latent cells."""
        assert chain.cells
        by_variable = np.where(self._is_coarse, overrelaxation, _EXACT_OVERRELAXATION)
        self.cells.update_covariates(rng, chain.full, chain.cells, True)
        self._update_factors(rng, chain, by_variable)
        updates.update_view_precisions(rng, self.layout, chain.full, chain.view_precision)
        loadings, noise_variance = chain.full.loadings, chain.full.noise_variance
        statistics = (
            noise_variance * chain.noise_variance_ratio,
            np.einsum("ij,ij->i", loadings, loadings),
            self._compute_fitted_means(chain.full),
        )
        chain.history.append(np.array(statistics, np.float32))

    @cached_property
    def _is_coarse(self) -> Mask:
        return ~self.cells.is_exact & (self._information < _MAX_COARSE_INFORMATION)

    @cached_property
    def _scale_moves(self) -> ScaleMoves:
        """The pivot is the mean of the finite bounds, weighted by their standard normal density."""
        observations, (n_rows, n_variables) = self.cells.observations, self.table.values.shape
        bounds = np.hstack(self._sample_bounds()).clip(-10, 10)
        weights, pivot = np.exp(-0.5 * bounds**2), np.zeros(n_variables)
        pivot[~observations.is_exact] = (weights * bounds).sum(axis=1) / weights.sum(axis=1)
        # An approximation to the posterior precision of log c.
        precision = 4 * self.prior.noise_shape + n_rows * self._information**2
        step = np.where(self._is_coarse & ~self.cells.is_binary, 2 / np.sqrt(precision), 0.0)
        prior = self.prior.noise_shape, self.prior.noise_rate, covariate_updates.EFFECT_VARIANCE
        is_observed = self.data.observed_count > 0
        return ScaleMoves(is_observed, step, pivot, self.layout.mean_weight, *prior)

    def _sample_bounds(self) -> tuple[Floats, Floats]:
        """Return the lower and upper bounds (interval variables, some rows)."""
        step = -(-len(self.table.group) // _MAX_INFORMATION_ROWS)
        lower, upper = self.cells.observations.lower, self.cells.observations.upper
        return lower[:, ::step].astype(float), upper[:, ::step].astype(float)

    @cached_property
    def layout(self) -> updates.ViewLayout:
        table, cells = self.table, self.cells
        has_prior = np.bincount(table.view_index, ~cells.is_count) == 0
        has_prior &= len(table.group_weight) == 1 and not len(table.missing_index)
        has_prior &= not (cells.covariates.size or cells.has_row_weights)
        weight = _COUNT_MEAN_WEIGHT * has_prior
        return updates.ViewLayout.from_table(table, self.total_count, weight)

    @cached_property
    def _information(self) -> Floats:
        """(variables,): the information about a mean, relative to a complete Gaussian column.

        It weights the variables in the principal axes and in quartimax. The loadings of a rare
        binary variable are mostly prior noise, and should not determine either.
        """
        n_rows = len(self.table.group)
        information: Floats = self.data.observed_count.sum(axis=0) / n_rows
        if not self.cells.is_exact.all():
            precision = Intervals(*self._sample_bounds()).compute_gradient(0.0, 1.0)[1]
            information[~self.cells.is_exact] = precision.mean(axis=1)
        return information

    def _update_factors(
        self, rng: np.random.Generator, chain: MajorFactorChain, overrelaxation: Floats
    ) -> None:
        """Update the variables, the row weights and the scores."""
        check_cancelled()
        assert chain.cells
        table, state, precision = chain.cells.table, chain.full, chain.view_precision
        regressions = updates.build_regressions(
            table, self.layout, self.prior, state.scores, precision, overrelaxation, chain.repeats
        )
        update = self.cells.prepare_update(state, chain.cells)
        update_variables(
            rng, self.cells.observations, table, update, regressions, self._scale_moves
        )
        if chain.repeats.any():
            self.cells.update_row_weights(rng, chain.cells, update)
        updates.update_basis(rng, self.layout, state, precision)
        updates.update_scores(rng, table, self.layout, state, 0.95 * float(overrelaxation.mean()))

    def _compute_fitted_means(self, state: FactorState) -> Floats:
        totals = (
            state.loadings @ state.scores.sum(axis=1) + self.table.group_weight @ state.intercept
        )
        return np.asarray(totals / len(self.table.group))

    def _find_major_axes(self, chain: MajorFactorChain) -> tuple[Floats, Floats]:
        """Return the principal axes of the standardised loadings, and the normalised loadings."""
        loadings = chain.full.loadings
        variance = np.einsum("ij,ij->i", loadings, loadings)
        variance += chain.full.noise_variance * chain.noise_variance_ratio
        loadings = loadings / np.sqrt(variance)[:, None]
        axes = np.linalg.eigh((loadings.T * self._information) @ loadings)[1][
            :, -self.major_count :
        ]
        loadings = loadings @ axes
        communality = np.einsum("ij,ij->i", loadings, loadings)
        variance = communality + _NOISE_FRACTION * (1 - communality)
        return axes, loadings * np.sqrt(np.sqrt(self._information) / variance)[:, None]
