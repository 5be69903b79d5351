"""The factor model of one table: initialisation of a chain from scores, and its transitions."""

from __future__ import annotations

from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import TYPE_CHECKING

import numpy as np
from scipy.sparse import csr_array

from slimbayes.data.chunks import iter_chunks
from slimbayes.factors.cells import CellModel, CellState, rescale_row_weights
from slimbayes.factors.gp_scores import update_gp_scores
from slimbayes.factors.mixture_updates import tabulate_noisy_densities
from slimbayes.factors.regulator_swaps import find_overlapping_regulators, swap_regulators
from slimbayes.factors.state import FactorData, FactorPrior, FactorState
from slimbayes.factors.sweep import SweepOptions, run_sweeps
from slimbayes.factors.tables import CenteredData
from slimbayes.likelihoods.gaussian_mixture import MixtureTable
from slimbayes.likelihoods.mixture_table import load_mixture_table
from slimbayes.mcmc.parallel import check_cancelled
from slimbayes.numerics.arrays import Floats, Ints, Singles

if TYPE_CHECKING:
    from slimbayes.gp.process import GPDesign, GPState

MAX_NARROW_VARIABLES = 60
# The scale of a column that its groups explain entirely.
_MIN_SCALE = 1e-3
# Cells times factors per kernel call, which bounds the delay of Ctrl-C.
_WORK_PER_CALL = 20_000_000
# With exact zeros, the slab variances have little effect on mixing, so few sweeps update them.
_SLAB_PROBABILITY = 0.34
_FIXED_SCORES = SweepOptions(False, 0.0, _SLAB_PROBABILITY, np.inf, np.empty((0, 0), np.float32))
# Degrees of freedom of the Student t prior on dense loadings. Heavy tails identify the rotation
# from few variables, but with many variables they make its posterior multimodal.
_NARROW_DENSE_DF, _WIDE_DENSE_DF = 2.0, 8.0
# With dense loadings, the noise prior counts as this fraction of the rows, with variance 1 / 2.
# That prevents a factor from collapsing onto one variable or a few near copies (a Heywood case).
_DENSE_NOISE_FRACTION = 0.05


def center_within_groups(values: Floats, group: Ints, view: Ints | None = None) -> CenteredData:
    """Centre each column within groups, and scale it to a within-group variance of 1."""
    n_rows, n_variables = values.shape
    group = np.maximum(group, 0)
    members = csr_array((np.ones(n_rows), (group, np.arange(n_rows))))
    center, observed_count = np.zeros((2, members.shape[0], n_variables))
    for rows in iter_chunks(n_rows, n_variables):
        center += members[:, rows] @ np.nan_to_num(values[rows])
        observed_count += members[:, rows] @ (1.0 - np.isnan(values[rows]))
    center /= np.maximum(observed_count, 1)

    cells, squares = np.empty(values.shape, np.float32), np.zeros(n_variables)
    missing_columns, missing_counts = [], [np.zeros(1, np.int64)]
    for rows in iter_chunks(n_rows, n_variables):
        is_missing = np.isnan(values[rows])
        cells[rows] = block = np.where(is_missing, 0.0, values[rows] - center[group[rows]])
        squares += np.einsum("ij,ij->j", block, block)
        missing_columns.append(np.nonzero(is_missing)[1])
        missing_counts.append(is_missing.sum(axis=1))
    degrees_of_freedom = np.maximum((observed_count - (observed_count > 0)).sum(axis=0), 1)
    scale = np.maximum(np.sqrt(squares / degrees_of_freedom), _MIN_SCALE)
    cells /= scale.astype(np.float32)
    table = FactorData(
        values=cells,
        row_weight=np.ones(n_rows),
        squares=squares / scale**2,
        group=group,
        group_weight=np.bincount(group).astype(float),
        group_mean=np.zeros(center.shape),
        missing_start=np.concatenate(missing_counts).cumsum(),
        missing_index=np.concatenate(missing_columns),
        view_index=np.zeros(n_variables, np.int64) if view is None else np.array(view, np.int64),
        extra_noise_shape=np.zeros(n_variables),
        extra_noise_rate=np.zeros(n_variables),
    )
    return CenteredData(table, center, scale, observed_count)


@dataclass
class FactorChain:
    """The state of one chain, with that of its Gaussian processes and observation model, if any."""

    state: FactorState
    gp: GPState | None = None
    cells: CellState | None = None

    @property
    def n_factors(self) -> int:
        return len(self.state.scores)

    @property
    def noise_variance_ratio(self) -> Floats | float:
        return self.cells.noise_variance_ratio if self.cells else 1.0

    @property
    def total_noise_variance(self) -> Floats:
        """The noise variance of each variable, with its outlier components."""
        return self.state.noise_variance * self.noise_variance_ratio


@dataclass(frozen=True)
class FactorModel:
    """A table and the prior of its factors.

    Attributes
    ----------
    mixtures, design
        Scores are independent draws from `mixtures`, or Gaussian processes if `design` is given.
    link_odds : (variables, regulators)
        The prior odds of the loadings of the named factors, which come first.
    is_correlated
        Whether the factors are jointly Gaussian. `mixtures` must then be the Gaussian family.
    cells
        The observation model; None if the cells of `data` are Gaussian.
    is_dense
        Whether every loading is drawn from the slab, so that none is exactly zero.
    """

    data: CenteredData
    mixtures: MixtureTable
    link_odds: Floats
    design: GPDesign | None = None
    prior: FactorPrior = field(default_factory=FactorPrior)
    is_correlated: bool = False
    cells: CellModel | None = None
    is_dense: bool = False

    @property
    def table(self) -> FactorData:
        return self.data.table

    @property
    def n_regulators(self) -> int:
        return self.link_odds.shape[1]

    @property
    def has_mixtures(self) -> bool:
        """Whether the scores may be non-Gaussian."""
        return len(self.mixtures.log_prior) > 1

    def is_narrow(self, n_factors: int) -> bool:
        """Return whether there are so few variables per factor that noise is weakly identified."""
        return self.table.values.shape[1] <= min(4 * n_factors, MAX_NARROW_VARIABLES)

    def to_correlated(self) -> FactorModel:
        return replace(self, is_correlated=True, mixtures=load_mixture_table("gaussian"))

    def to_dense(self) -> FactorModel:
        n_rows, n_variables = self.table.values.shape
        slab_df = _NARROW_DENSE_DF if n_variables <= MAX_NARROW_VARIABLES else _WIDE_DENSE_DF
        shape = _DENSE_NOISE_FRACTION * n_rows / 2
        prior = self.prior._replace(noise_shape=shape, noise_rate=shape / 2, slab_shape=slab_df / 2)
        return replace(self, is_dense=True, prior=prior)

    def condition_on(self, cells: CellState) -> FactorModel:
        """Return the model whose data are the current Gaussian cells of a chain."""
        return replace(self, data=self.data.with_table(cells.table), cells=None)

    def create_state(self, scores: Floats) -> FactorState:
        """Return a state with a copy of `scores` (factors, rows), and no loadings."""
        (n_factors, n_rows), n_variables = scores.shape, len(self.table.squares)
        n_views = self.table.view_index.max() + 1
        odds = np.full((n_variables, n_factors), np.inf if self.is_dense else 0.5)
        odds[:, : self.n_regulators] = self.link_odds
        state = FactorState(
            scores=np.array(scores, np.float64, order="C"),
            loadings=np.zeros((n_variables, n_factors)),
            intercept=np.zeros(self.data.center.shape),
            noise_variance=np.ones(n_variables),
            odds=odds,
            inclusion_probability=np.zeros(odds.shape, np.float32),
            sparsity=np.full((n_views, n_factors), 1 / 3),
            slab=np.ones((n_variables, n_factors)),
            slab_rate=np.ones((n_views, n_factors)),
            shape=np.zeros(n_factors, np.int64),
            label_precision=np.ones((n_factors, n_rows), np.float32),
            label_mean=np.zeros((n_factors, n_rows), np.float32),
            score_precision=np.empty((0, 0)),
        )
        if self.is_correlated:
            covariance = (scores @ scores.T + np.eye(n_factors)) / (n_rows + 1)
            state = state._replace(score_precision=np.ascontiguousarray(np.linalg.inv(covariance)))
        return state

    def create_chain(
        self, rng: np.random.Generator, scores: Floats, cells: CellState | None = None
    ) -> FactorChain:
        """Return a chain whose loadings are fitted to `scores` (factors, rows)."""
        state, n_factors = self.create_state(scores), len(scores)
        if self.cells and cells is None:
            cells = self.cells.start(rng)
        chain = FactorChain(state, self.design.start(n_factors) if self.design else None, cells)
        self._run_sweeps(rng, chain, _FIXED_SCORES, 8 if len(self.table.missing_index) else 3)
        return chain

    def advance(self, rng: np.random.Generator, chain: FactorChain, sweeps: int) -> None:
        """Make `sweeps` sweeps of every update, in place."""
        options = _FIXED_SCORES if chain.gp else self._choose_options(chain.n_factors)
        if not (chain.gp or chain.cells or len(self._regulator_pairs)):
            self._run_sweeps(rng, chain, options, sweeps)
            return
        for _ in range(sweeps):
            self._run_sweeps(rng, chain, options, 1)
            if chain.gp:
                update_gp_scores(rng, self.get_table(chain), chain.state, chain.gp)
            if self.cells and chain.cells:
                self.cells.update(rng, chain.state, chain.cells, chain.gp is None)
                if self.cells.has_row_weights and not self.cells.is_binary.any():
                    rescale_row_weights(rng, self.prior, chain.state, chain.cells)
            swap_regulators(rng, self._regulator_pairs, chain.state, chain.gp)

    def get_table(self, chain: FactorChain) -> FactorData:
        return chain.cells.table if chain.cells else self.table

    def _choose_options(self, n_factors: int) -> SweepOptions:
        """Shear moves are quadratic in the factors, and noise moves in the variables."""
        is_narrow, n_variables = self.is_narrow(n_factors), len(self.table.squares)
        shear_rounds = 2.0 if is_narrow or self.is_dense else min(1.0, 2 / max(n_factors, 1))
        if self.is_dense and n_variables <= MAX_NARROW_VARIABLES:
            shear_rounds = 6.0
        min_variance = 0.0 if is_narrow else 0.15 if n_variables <= 300 else np.inf
        slab_probability = 1.0 if self.is_dense else _SLAB_PROBABILITY
        return SweepOptions(
            True, shear_rounds, slab_probability, min_variance, self._noisy_densities
        )

    @cached_property
    def _noisy_densities(self) -> Singles:
        return tabulate_noisy_densities(self.mixtures)

    @cached_property
    def _regulator_pairs(self) -> Ints:
        if self.n_regulators < 2:
            return np.empty((0, 2), np.int64)
        return find_overlapping_regulators(self.link_odds >= 1)

    def _run_sweeps(
        self, rng: np.random.Generator, chain: FactorChain, options: SweepOptions, count: int
    ) -> None:
        prior, table = (
            self.prior._replace(
                n_fixed_odds=chain.n_factors if self.is_dense else self.n_regulators
            ),
            self.get_table(chain),
        )
        batch = max(1, _WORK_PER_CALL // (table.values.size * (chain.n_factors + 1)))
        for done in range(0, count, batch):
            check_cancelled()
            run_sweeps(
                rng, table, prior, self.mixtures, chain.state, options, min(batch, count - done)
            )
