"""The full score of a block, by quadrature, and the tables through which the kernels read it."""

from __future__ import annotations

import math
from collections.abc import Callable
from functools import cached_property
from typing import NamedTuple

import numpy as np

from slimbayes.dag.design_matrix import CONTINUOUS_KIND, DesignMatrix
from slimbayes.dag.graph import Graph, create_graph, list_edges
from slimbayes.dag.local_score import score_family
from slimbayes.dag.prior import REQUIRED
from slimbayes.dag.score_cache import LocalScore, create_local_score
from slimbayes.hybrid.block_evidence import BlockFit, fit_block
from slimbayes.hybrid.block_likelihood import Block
from slimbayes.hybrid.block_posterior import BlockPosterior
from slimbayes.hybrid.blocks import (
    MAX_BLOCK_LATENTS,
    BlockData,
    BlockIndex,
    GaussianFit,
    find_block,
    fit_gaussian,
)
from slimbayes.hybrid.discrete_links import DiscreteLinks
from slimbayes.hybrid.lattices import build_lattice, build_source_tables
from slimbayes.hybrid.prior import compute_size_penalties
from slimbayes.hybrid.sources import Integrand
from slimbayes.hybrid.state import LatentModel, compute_regime_grams
from slimbayes.hybrid.structure_score import (
    GAUSSIAN_SCORE,
    ScoreTables,
    compute_gain,
    get_gaussian_entry,
)
from slimbayes.likelihoods.gaussian_mixture import GAUSSIAN
from slimbayes.likelihoods.mixture_table import load_mixture_table
from slimbayes.mcmc.parallel import check_cancelled
from slimbayes.numerics.arrays import Floats, Ints, Mask

_CACHE_BYTES = 2**27
# What a block of two variables may gain from its further fits, in nats per row.
_PAIR_ALLOWANCE = 0.01
# A weight is precisely estimated if its posterior variance times the row count is below this.
_MAX_SCALED_VARIANCE = 12.0


class BoundedScore(NamedTuple):
    """`score` is NaN if the fit stopped, because the heuristic `upper_bound` was too low."""

    score: float
    upper_bound: float

    def add(self, gain: float) -> BoundedScore:
        return BoundedScore(self.score + gain, self.upper_bound + gain)


class _BoundTables(ScoreTables):
    score_block: Callable[[Mask, int, float], BoundedScore]


class BlockScores:
    """The approximate log posterior of structures on one design matrix. Threads may share it.

    `reference` is a structure. Its score is 0, and the searches assume its edge densities.
    """

    def __init__(self, model: LatentModel, design: DesignMatrix, reference: Mask) -> None:
        self.model, self.design, self.reference = model, design, reference
        self.first_slot, edge_prior = len(design.kind), model.completed_data.edge_prior
        row_counts = design.row_count[design.pattern]
        half_log_rows = 0.5 * np.log(row_counts.clip(min=1))
        penalty = edge_prior.fixed_penalty.copy()
        penalty[:, self.first_slot :] = np.where(row_counts > 0, half_log_rows, np.inf)[:, None]
        self.edge_prior = edge_prior = edge_prior._replace(fixed_penalty=penalty)
        counts = np.bincount(
            edge_prior.edge_class[reference], minlength=len(edge_prior.class_sizes)
        )
        self._neg_log_prior_odds = np.log(
            (1 + edge_prior.class_sizes - counts).clip(min=1) / (1 + counts)
        ) * (np.arange(len(counts)) > 0)
        penalty = penalty + self._neg_log_prior_odds[edge_prior.edge_class]
        toggle_penalties = np.column_stack([
            np.where(penalty < REQUIRED / 2, np.inf, penalty)[:, : self.first_slot],
            np.full(len(penalty), np.inf),
            *[half_log_rows + 1] * MAX_BLOCK_LATENTS,
        ])  # fmt: skip
        gram, is_included = compute_regime_grams(design)
        self.data = BlockData(
            np.concatenate([gram, gram.sum(axis=0, keepdims=True)]), is_included,
            float(edge_prior.inverse_temperature), half_log_rows, toggle_penalties,
            np.random.default_rng(0).integers(1, 2**63, (len(penalty), self.first_slot + 2)),
            Integrand(
                design.columns, np.zeros(1, np.int64), np.zeros((0, 0)), *build_lattice(0),
                *build_source_tables(model.families),
            ),
        )  # fmt: skip
        cache = np.zeros((2 ** min(len(penalty) + 11, 22), 2), np.int64)
        size_penalty = compute_size_penalties(len(penalty))
        self.tables = _BoundTables(design, edge_prior, size_penalty, self.data, cache)
        self.tables.score_block = self.score_block
        self._discrete_links = DiscreteLinks(model.data)
        self._scores: dict[int, BoundedScore] = {}
        self._posteriors: dict[int, BlockPosterior] = {}

    def __reduce__(self) -> tuple[type, tuple[object, ...]]:
        return BlockScores, (self.model, self.design, self.reference)  # without the caches

    def create_graph(self, structure: Mask) -> Graph:
        graph = create_graph(self.edge_prior, structure)
        graph.neg_log_prior_odds[:] = self._neg_log_prior_odds
        return graph

    def compute_gain(self, old: Mask, new: Mask | None, threshold: float = -math.inf) -> float:
        """Return the change in score; -inf if `new` is None, is excluded or is clearly too low."""
        if new is None:
            return -math.inf
        edges = list_edges(old ^ new)
        return compute_gain(self.tables, self.create_graph(old), edges, True, float(threshold))

    def score_structure(self, structure: Mask) -> float:
        return self.compute_gain(self.reference, structure)

    def list_blocks(self, structure: Mask, variables: Ints | None = None) -> list[BlockIndex]:
        """Return the blocks of `variables`, smallest first; by default, those with a latent."""
        if variables is None:
            variables = np.flatnonzero(structure[:, self.first_slot :].any(axis=1))
        pending, blocks = variables.tolist(), []
        while pending:
            blocks.append(find_block(self.data, structure, pending[0]))
            pending = sorted({*pending} - {*blocks[-1].members.tolist()})
        return sorted(blocks, key=lambda index: len(index.members))

    def predict_toggle_gains(self, structure: Mask) -> Floats:
        """Return the approximate Gaussian gain from toggling each [child, parent] edge."""
        gains = np.empty((len(structure), self.first_slot))
        for index in self.list_blocks(structure, np.arange(len(structure))):
            gaussian = fit_gaussian(self.data, structure, index, True)
            gains[index.members] = gaussian.gains[:, : self.first_slot]
        return gains

    def compute_residuals(self, structure: Mask) -> Floats:
        """Return the residuals given the observed parents; NaN if discrete or intervened on."""
        design, residuals = self.design, np.empty((len(structure), self.design.columns.shape[1]))
        for index in self.list_blocks(structure, np.arange(len(structure))):
            equations = self.get_posterior(structure, index).get_equations()[0]
            residuals[index.members] = equations[:, : self.first_slot + 1] @ design.columns
        residuals[design.row_mask[design.pattern] == 0] = np.nan
        residuals[design.kind[: len(structure)] != CONTINUOUS_KIND] = np.nan
        return residuals

    def get_posterior(self, structure: Mask, index: BlockIndex) -> BlockPosterior:
        """Return the posterior of the block's parameters, which is not tempered."""
        if (cached := self._posteriors.get(index.key)) is None:
            gaussian = fit_gaussian(self.data, structure, index, True)
            integrand = self.build_integrand(gaussian.block)
            fit = _fit_mixtures(gaussian, integrand, -math.inf)[0]
            time = self.model.autocorrelation_time
            root = math.sqrt(time) * np.linalg.inv(fit.factor).T
            cached = BlockPosterior(gaussian.block, integrand, fit, root, time)
            size = 10_000 + 3 * root.nbytes + gaussian.block.gram.nbytes
            size += integrand.columns.nbytes * (len(gaussian.block.gram) > 1)
            _cache_value(self._posteriors, index.key, cached, size)
        return cached

    def score_block(self, structure: Mask, variable: int, threshold: float) -> BoundedScore:
        """Score the block of `variable`, under the better form of its discrete links."""
        check_cancelled()
        index, gain = find_block(self.data, structure, variable), 0.0
        if nonlinear := self.model.nonlinear_gain:
            gain = self.data.inverse_temperature * nonlinear.compute_gain(structure, index.members)
        links = self._discrete_links
        if not links.is_discrete.any() or not (forms := links.list_forms(structure, index.members)):
            return self._score_mixtures(structure, index, threshold - gain).add(gain)
        terms = []
        for form, max_gain in forms:
            *others, last = parts = self.list_blocks(form, index.members)
            gaussian = sum(self._get_gaussian_score(form, part) for part in parts)
            offset = gain + min(self._get_gaussian_score(structure, index) - gaussian, max_gain)
            offset += sum(self._score_mixtures(form, part, -math.inf).score for part in others)
            terms.append((form, last, offset))
        # If one form is fitted to the end, so is the other, since the result must be pure.
        for limit in (threshold, -math.inf):
            results = [
                self._score_mixtures(form, last, limit - offset).add(offset)
                for form, last, offset in terms
            ]
            if all(each.upper_bound < limit for each in results):
                break
        return BoundedScore(*np.max(results, axis=0).tolist())

    def build_integrand(self, block: Block) -> Integrand:
        """Discrete variables, and the latents with a discrete child, are Gaussian."""
        columns, starts = self.design.columns, np.array([0, self.design.columns.shape[1]])
        if len(block.gram) > 1:
            row_mask = self.design.row_mask[self.design.pattern[block.members]].T
            rows = [np.flatnonzero((row_mask == each).all(axis=1)) for each in block.is_included]
            columns, starts = columns.take(np.concatenate(rows), 1), np.cumsum([0, *map(len, rows)])
        is_discrete = self._discrete_links.is_discrete[block.members]
        kinds = np.append(~is_discrete, [2] * block.n_hidden).astype(np.intp)
        if is_discrete.any():
            latents = block.column[is_discrete[block.equation]] - len(columns)
            kinds[len(is_discrete) + latents[latents >= 0]] = 0
        tables = *build_lattice(block.n_hidden), *build_source_tables(self.model.families)
        return Integrand(columns, starts, self._mixture_priors[kinds], *tables)

    def _get_gaussian_score(self, structure: Mask, index: BlockIndex) -> float:
        return get_gaussian_entry(self.tables, structure, index, GAUSSIAN_SCORE)

    def _score_mixtures(self, structure: Mask, index: BlockIndex, threshold: float) -> BoundedScore:
        """Return the score under linear mechanisms and the sources' mixtures, through the cache.

        In a block with latents, an edge whose weight is close to 0 is scored by its Gaussian gain.
        Most visited blocks differ only in such edges, so they share one quadrature fit.
        """
        cached = self._scores.get(index.key)
        if cached and (cached.upper_bound < threshold or not math.isnan(cached.score)):
            return cached
        gaussian = fit_gaussian(self.data, structure, index, True)
        factor = self.data.inverse_temperature
        result = None
        if len(index.slots) and (edge := self._find_weak_edge(gaussian)):
            reduced = structure.copy()
            reduced[edge] = False
            reduced_index = find_block(self.data, reduced, edge[0])
            gain = gaussian.score - self._get_gaussian_score(reduced, reduced_index)
            if gain < self.data.toggle_penalties[edge]:
                result = self._score_mixtures(reduced, reduced_index, threshold - gain).add(gain)
        if result is None:
            offset = gaussian.offset + factor * self._compute_discrete_gain(
                structure, index.members
            )
            integrand = self.build_integrand(gaussian.block)
            _, evidence, bound = _fit_mixtures(gaussian, integrand, (threshold - offset) / factor)
            result = BoundedScore(factor * evidence, factor * bound).add(offset)
        _cache_value(self._scores, index.key, result, 300)
        return result

    def _find_weak_edge(self, gaussian: GaussianFit) -> tuple[int, int] | None:
        """Return the block's weakest (child, parent) edge that is precisely estimated near 0."""
        block, data = gaussian.block, self.data
        gains = gaussian.gains[block.equation, block.column]
        effective_rows = data.inverse_temperature * data.gram[-1, -1, -1]
        for p in sorted(np.flatnonzero(gains > 0).tolist(), key=lambda p: -gains[p]):
            edge = int(block.members[block.equation[p]]), int(block.column[p])
            evidence = max(data.toggle_penalties[edge] - gains[p], 1e-4)
            square = effective_rows * gaussian.fit.theta[p] ** 2
            if edge[1] < self.first_slot and square < 2 * evidence * _MAX_SCALED_VARIANCE:
                return edge
        return None

    def _compute_discrete_gain(self, structure: Mask, members: Ints) -> float:
        """Return the local scores of the discrete `members` minus their Gaussian scores."""
        total = 0.0
        for child in members[self.design.kind[members] != CONTINUOUS_KIND].tolist():
            family = child, np.flatnonzero(structure[child, : self.first_slot])
            adaptive, gaussian = (score_family(each, *family) for each in self._discrete_scores)
            total += float(adaptive - gaussian) if math.isfinite(adaptive) else 0.0
        return total

    @cached_property
    def _discrete_scores(self) -> list[LocalScore]:
        families = self.model.noise, "gaussian"
        return [create_local_score(self.design, load_mixture_table(each)) for each in families]

    @cached_property
    def _mixture_priors(self) -> Floats:
        """The log priors over the concatenated mixtures: of a Gaussian, a noise and a latent."""
        noise, latent = (
            load_mixture_table(family).log_prior
            for family in (self.model.noise, self.model.latent_family)
        )
        offset = self.model.mixture_offset
        priors = np.full((3, offset + len(latent)), -np.inf)
        priors[1, : len(noise)], priors[2, offset + 1 :] = noise, latent[1:]
        priors[0, GAUSSIAN], priors[2, GAUSSIAN] = 0, latent[GAUSSIAN]
        return priors


def _fit_mixtures(
    gaussian: GaussianFit, integrand: Integrand, threshold: float
) -> tuple[BlockFit, float, float]:
    """Continue the Gaussian fit under the mixtures. Return it with the results of `fit_block`."""
    block, fit = gaussian.block, gaussian.fit
    allowance = _PAIR_ALLOWANCE * integrand.columns.shape[1] * (len(block.members) == 2)
    evidence, upper_bound = fit_block(block, integrand, fit, True, float(threshold - allowance))
    # With two children, each source's estimate is mostly the other sources, so a Gaussian one is
    # not recognised from it. That is the case of a measurement error, and is fitted apart.
    is_pair = len(block.members) == 2 and not math.isnan(evidence)
    for source in np.flatnonzero(fit.mixture_indices != GAUSSIAN) if is_pair else ():
        log_prior, refit = integrand.log_prior.copy(), BlockFit._make(map(np.copy, fit))
        log_prior[source, GAUSSIAN + 1 :] = -math.inf
        if log_prior[source, GAUSSIAN] > -math.inf:
            restricted = integrand._replace(log_prior=log_prior)
            value = fit_block(block, restricted, refit, True, -math.inf)[0]
            fit, evidence = (refit, value) if value > evidence else (fit, evidence)
    return fit, evidence, upper_bound + allowance


def _cache_value(cache: dict, key: object, value: object, size: int) -> None:
    if len(cache) * size > _CACHE_BYTES:
        cache.clear()
    cache[key] = value
