"""The model with latent columns, and the equations, latents and missing cells of one chain."""

from __future__ import annotations

from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from slimbayes.dag.design_matrix import CONTINUOUS_KIND, LATENT, DesignMatrix, recompute_moments
from slimbayes.dag.graph import Graph, create_graph
from slimbayes.dag.network_data import NetworkData
from slimbayes.dag.parameter_updates import REGRESSION_PRIOR, create_weights, impute_cells
from slimbayes.dag.prior import GIVEN, temper_likelihood
from slimbayes.dag.score_cache import create_local_score
from slimbayes.dag.weight_sampler import create_proposal_cache, draw_weights
from slimbayes.gp.process import GPDesign
from slimbayes.hybrid.latent_updates import accumulate_child_likelihood, draw_latents
from slimbayes.hybrid.nonlinear_gain import NonlinearGain
from slimbayes.likelihoods.gaussian_mixture import (
    BINS,
    GAUSSIAN,
    HALF_LOG_TAU,
    KNOT_LIMIT,
    MixtureTable,
    update_mixture_index,
)
from slimbayes.likelihoods.mixture_regression import RegressionPrior
from slimbayes.likelihoods.mixture_table import load_mixture_table
from slimbayes.mcmc.parallel import check_cancelled
from slimbayes.numerics.arrays import Floats, Ints, Mask, Singles

# The sweeps that take latents from their Gaussian conditional to the one under the mixtures.
_LATENT_SWEEPS = 3


@dataclass(frozen=True)
class LatentModel:
    """`data` holds the observed columns. `nonlinear_gain` is None if all families are linear."""

    data: NetworkData
    n_hidden: int
    noise: str
    latent_family: str
    gp_design: GPDesign | None = None
    nonlinear_gain: NonlinearGain | None = None
    autocorrelation_time: float = 1.0

    @cached_property
    def completed_data(self) -> NetworkData:
        """`data` with a further column, a *slot*, for each latent. No edge may leave a slot."""
        edge_prior, padding = self.data.edge_prior, ((0, 0), (0, self.n_hidden))
        edge_prior = edge_prior._replace(
            fixed_penalty=np.pad(edge_prior.fixed_penalty, padding, constant_values=np.inf),
            edge_class=np.pad(edge_prior.edge_class, padding, constant_values=GIVEN),
        )
        return replace(self.data, design=self.add_slots(self.data.design), edge_prior=edge_prior)

    @cached_property
    def slots(self) -> Ints:
        return len(self.data.design.kind) + np.arange(self.n_hidden)

    @property
    def families(self) -> tuple[str, ...]:
        """The distinct mixture families of the noise and the latents, in concatenation order."""
        return tuple(dict.fromkeys((self.noise, self.latent_family)))

    @property
    def mixture_offset(self) -> int:
        """The index of the latents' first mixture in the concatenation of `families`."""
        return len(load_mixture_table(self.noise).log_prior) * (self.noise != self.latent_family)

    def add_slots(self, design: DesignMatrix) -> DesignMatrix:
        """Return a copy of `design` with a column of zeros for each latent."""
        design = design._replace(
            columns=np.insert(design.columns, [-1] * self.n_hidden, 0, axis=0),
            kind=np.append(design.kind, [CONTINUOUS_KIND] * self.n_hidden).astype(np.int64),
            term=np.append(design.term, [LATENT] * self.n_hidden).astype(np.int64),
        )
        return recompute_moments(design)

    def pad_slots(self, adjacency: Mask) -> Mask:
        """Return a copy of `adjacency` with empty slots."""
        return np.pad(adjacency, ((0, 0), (0, self.n_hidden)))

    def with_temperature(self, temperature: float) -> LatentModel:
        edge_prior = temper_likelihood(self.data.edge_prior, 1 / temperature)
        return replace(self, data=replace(self.data, edge_prior=edge_prior))


def split_regimes(design: DesignMatrix) -> tuple[list[Ints], Mask]:
    """Group the rows by the equations that they enter. Return each group, and those equations."""
    order = np.lexsort(design.row_mask)
    starts = np.flatnonzero(np.diff(design.row_mask[:, order], prepend=-1).any(axis=0))
    is_included = design.row_mask[:, order[starts]][design.pattern].T > 0
    return np.split(order, starts[1:]), np.ascontiguousarray(is_included)


def compute_regime_grams(design: DesignMatrix) -> tuple[Floats, Mask]:
    """Return the sums of products of the columns in each of `split_regimes`, and its equations."""
    regimes, is_included = split_regimes(design)
    parts = (design.columns[:, rows].astype(float) for rows in regimes)
    return np.array([part @ part.T for part in parts]), is_included


class GibbsState:
    """Linear equations, latents and missing cells, with an exact update of each given the rest.

    The `design` that it is given has no slots.
    """

    def __init__(
        self, model: LatentModel, design: DesignMatrix, prior: RegressionPrior = REGRESSION_PRIOR
    ) -> None:
        self.model, self.prior, self.design = model, prior, model.add_slots(design)
        self.mixtures = load_mixture_table(model.noise)
        self.latent_mixtures = load_mixture_table(model.latent_family)
        self.weights = create_weights(model.data.variable_count, len(self.design.kind))
        self.latent_mixture_indices = np.zeros(model.n_hidden, np.int64)
        self.gp_state = model.gp_design.start(model.n_hidden) if model.gp_design else None
        self._regimes = split_regimes(design)
        self._local_score = create_local_score(self.design, self.mixtures)
        graph = create_graph(model.completed_data.edge_prior)
        self._proposals = create_proposal_cache(graph, self.mixtures)

    @property
    def loadings(self) -> Floats:
        """A (variables, slots) view of the weights."""
        return self.weights.coef[:, len(self.model.data.design.kind) : -1]

    @property
    def occupied_slots(self) -> Ints:
        return np.flatnonzero(self.loadings.any(axis=0))

    def set_equations(self, members: Ints, coef: Floats, loadings: Floats, sd: Floats) -> None:
        """`coef` has the observed columns and the intercept, and `loadings` has every slot."""
        self.weights.coef[members] = np.column_stack([coef[:, :-1], loadings, coef[:, -1]])
        self.weights.sd[members] = sd

    def set_block(
        self, members: Ints, equations: Floats, mixture_indices: Ints, slots: Ints
    ) -> None:
        """Set a block's parameters from the result of `BlockPosterior.get_equations`.

        A latent gets a positive loading on its first child, so its children determine its sign.
        """
        width = len(self.model.data.design.columns)
        diagonal = np.arange(len(members)), members
        sd, own_loadings = 1 / np.abs(equations[diagonal]), equations[:, width:]
        first = own_loadings[(own_loadings != 0).argmax(axis=0), np.arange(len(slots))]
        signs = np.sign(first)
        coef, loadings = -equations[:, :width] * sd[:, None], np.zeros_like(self.loadings[members])
        coef[diagonal], loadings[:, slots] = 0, own_loadings * signs * sd[:, None]
        self.set_equations(members, coef, loadings, sd)
        self.weights.mixture_index[members] = mixture_indices[: len(members)]
        indices = (mixture_indices[len(members) :] - self.model.mixture_offset).clip(min=GAUSSIAN)
        mirrored = self.latent_mixtures.mirror[indices]
        self.latent_mixture_indices[slots] = np.where(signs < 0, mirrored, indices)

    def remove_loadings(self, variables: Mask) -> None:
        """Set the loadings of `variables` to 0, and mark the changed families as new."""
        is_changed = variables & self.loadings.any(axis=1)
        self.weights.sd[is_changed] = self.loadings[is_changed] = 0

    def complete_rows(self, rng: np.random.Generator, graph: Graph) -> None:
        """Draw all else, given the weights and noise sds of the variables with a latent parent."""
        is_member, slots = np.asarray(self.loadings.any(axis=1)), self.occupied_slots
        self.draw_weights(rng, graph, np.flatnonzero(~is_member))
        if self.gp_state is None:
            self.draw_gaussian_latents(rng)
        for _ in range(_LATENT_SWEEPS if len(self.model.data.missing_rows) else 0):
            self.draw_latents(rng, slots, 1)
            self.draw_missing_values(rng)
        self.draw_latents(rng, slots, 1 if len(self.model.data.missing_rows) else _LATENT_SWEEPS)
        self.draw_latent_mixtures(rng, slots)
        design, indices = self.design, self.weights.mixture_index
        children = np.flatnonzero(is_member & (design.kind[: len(is_member)] == CONTINUOUS_KIND))
        for child, residual in zip(children, self._compute_residuals(children), strict=True):
            row_mask = design.row_mask[design.pattern[child]]
            indices[child] = update_mixture_index(
                rng, self.mixtures, indices[child], residual, row_mask
            )

    def run_sweeps(self, rng: np.random.Generator, graph: Graph, count: int) -> None:
        """Draw all equations, the latents and the missing cells in turn, `count` times."""
        for _ in range(count):
            self.design = recompute_moments(self.design)
            keys = rng.integers(1, 2**63, self._local_score.keys.shape)
            self._local_score = self._local_score._replace(keys=keys)
            self.draw_weights(rng, graph, np.arange(len(graph.in_degree)))
            self.draw_latent_mixtures(rng, self.occupied_slots)
            self.draw_latents(rng, self.occupied_slots, 1)
            self.draw_missing_values(rng)

    def draw_gaussian_latents(self, rng: np.random.Generator) -> None:
        """Draw the latents jointly, as if every source were Gaussian. Empty slots become 0."""
        slots, columns = self.occupied_slots, self.design.columns
        members = np.flatnonzero(self.loadings.any(axis=1))
        columns[self.model.slots] = 0
        residuals = self._compute_residuals(members)
        for rows, is_included in zip(*self._regimes, strict=True):
            slopes = self.loadings[members][:, slots] / self.weights.sd[members, None]
            slopes *= is_included[members, None]
            root = np.linalg.inv(np.linalg.cholesky(np.eye(len(slots)) + slopes.T @ slopes))
            whitened = root @ slopes.T @ residuals[:, rows]
            whitened += rng.standard_normal(whitened.shape)
            columns[self.model.slots[slots, None], rows] = root.T @ whitened

    def compute_mixture_gains(self) -> Floats:
        """Return each row's log density under the sources' mixtures, minus that under Gaussians."""
        design, slots = self.design, self.occupied_slots
        residuals = self._compute_residuals(np.arange(len(self.weights.sd)))
        noise = _compute_log_ratios(self.mixtures, self.weights.mixture_index, residuals)
        latents = _compute_log_ratios(
            self.latent_mixtures,
            self.latent_mixture_indices[slots],
            design.columns[self.model.slots[slots]],
        )
        gains: Floats = (noise * design.row_mask[design.pattern]).sum(axis=0) + latents.sum(axis=0)
        return gains

    def draw_latents(self, rng: np.random.Generator, slots: Ints, sweep_count: int) -> None:
        arguments, columns = (self.design, self.mixtures, self.weights), self.model.slots[slots]
        if self.gp_state is None:
            indices = self.latent_mixture_indices[slots]
            draw_latents(rng, *arguments, self.latent_mixtures, columns, indices, sweep_count)
            return
        natural_parameters = np.empty((2, self.design.columns.shape[1]))
        for slot, column in [*zip(slots, columns, strict=True)] * sweep_count:
            accumulate_child_likelihood(rng, *arguments, column, natural_parameters)
            latent = self.design.columns[column]
            latent[:] = self.gp_state.draw(
                rng, int(slot), natural_parameters[0], natural_parameters[1], latent
            )

    def draw_latent_mixtures(self, rng: np.random.Generator, slots: Ints) -> None:
        """A latent with a discrete child stays Gaussian, or it would fit that child's ties."""
        for slot in slots:
            self.latent_mixture_indices[slot] = (
                GAUSSIAN if self._has_discrete_child(slot) else self._draw_mixture_index(rng, slot)
            )

    def draw_predictive_mixtures(self, rng: np.random.Generator) -> Ints:
        """Return the latents' mixture indices. Those held Gaussian get one for their values."""
        indices = self.latent_mixture_indices.copy()
        for slot in filter(self._has_discrete_child, self.occupied_slots):
            indices[slot] = self._draw_mixture_index(rng, slot)
        return indices

    def draw_weights(self, rng: np.random.Generator, graph: Graph, children: Ints) -> None:
        local_score = self._local_score._replace(design=self.design)
        for start, stop in self.model.data.split_batches(len(children), 2):
            check_cancelled()
            draw_weights(
                rng, local_score, self.prior, graph, self.weights, self._proposals,
                children[start:stop],
            )  # fmt: skip

    def draw_missing_values(self, rng: np.random.Generator) -> None:
        missing = self.model.data.missing_starts, self.model.data.missing_rows
        if len(missing[1]):
            impute_cells(rng, self.design, self.mixtures, self.weights, *missing)

    def copy_design(self) -> DesignMatrix:
        """Return a copy of the completed design matrix, with current moments."""
        return recompute_moments(self.design._replace(columns=self.design.columns.copy()))

    def copy_observed_design(self) -> DesignMatrix:
        """Return `copy_design` without the slots."""
        columns = np.delete(self.design.columns, self.model.slots, axis=0)
        return recompute_moments(self.model.data.design._replace(columns=columns))

    def _has_discrete_child(self, slot: int) -> bool:
        is_discrete = self.design.kind[: len(self.weights.sd)] != CONTINUOUS_KIND
        return bool(self.loadings[is_discrete, slot].any())

    def _draw_mixture_index(self, rng: np.random.Generator, slot: int) -> int:
        current, columns = self.latent_mixture_indices[slot], self.design.columns
        return update_mixture_index(
            rng, self.latent_mixtures, current, columns[self.model.slots[slot]], columns[-1]
        )

    def _compute_residuals(self, children: Ints) -> Singles:
        """Return the (children, rows) residuals, divided by their noise sds."""
        coef, sd = (
            part[children].astype(np.float32) for part in (self.weights.coef, self.weights.sd)
        )
        residuals = self.design.columns[children] - coef @ self.design.columns
        return np.asarray(residuals / sd[:, None], np.float32)


def _compute_log_ratios(mixtures: MixtureTable, indices: Ints, values: Singles) -> Floats:
    """Interpolate the log density of each row of `values`, and subtract the Gaussian one."""
    positions = ((values / (2 + abs(values)) + KNOT_LIMIT) * (BINS - 1) / (2 * KNOT_LIMIT)).clip(
        0, BINS - 1.001
    )
    knots, table = positions.astype(np.intp), mixtures.table.T[indices]
    low, high = (np.take_along_axis(table, knots + step, axis=1) for step in (0, 1))
    ratios: Floats = low + (positions - knots) * (high - low) + 0.5 * values**2 + HALF_LOG_TAU
    return ratios * (indices != GAUSSIAN)[:, None]
