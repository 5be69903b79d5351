"""The target with dense confounders: their number, the temperature, and each family's gain.

A draw of the latents joins the table as further root variables. The pilot of `DAG` then chooses the
forms and the temperature on that *augmented* table, and its local score gives the gains.
"""

from __future__ import annotations

from dataclasses import replace
from typing import NamedTuple

import numpy as np
import pandas as pd

from slimbayes.dag.design_matrix import CONTINUOUS_KIND, LAG, VARIABLE
from slimbayes.dag.family_scores import FamilyScorer
from slimbayes.dag.graph import create_graph
from slimbayes.dag.lagged_dataset import LaggedDataset
from slimbayes.dag.misspecification import compute_temperature, diagnose_linear_fit
from slimbayes.dag.score_cache import create_local_score
from slimbayes.dag.target import Target, build_target
from slimbayes.dag.working_data import ModelOptions, WorkingData
from slimbayes.data.column_types import CONTINUOUS
from slimbayes.data.levels import NO_LEVELS
from slimbayes.hybrid import dense_model
from slimbayes.hybrid.dense_moves import FamilyGains
from slimbayes.hybrid.dense_sampler import DenseSampler
from slimbayes.hybrid.dense_search import DenseCandidate, DenseSearch, is_dense, select_dense
from slimbayes.hybrid.pilot import LatentPilot
from slimbayes.hybrid.sampler import LatentTarget, draw_completions
from slimbayes.hybrid.sparse_sampler import SparseSampler
from slimbayes.hybrid.state import GibbsState
from slimbayes.mcmc.parallel import check_cancelled
from slimbayes.numerics.arrays import Ints

# The search is repeated if the temperature differs more from the provisional one.
_MAX_LOG_TEMPERATURE_RATIO = np.log(2.5)
# Another search may remove a residual dependence below this many nats per row, or below this
# fraction of the dependence without latents.
_MAX_SEARCH_ERROR, _MAX_REMAINING_DEPENDENCE = 0.003, 0.5


class DenseFit(NamedTuple):
    candidate: DenseCandidate
    augmented: Target


def find_dense_fit(pilot: LatentPilot, must_fit: bool) -> DenseFit | None:
    """Return None unless dense confounders beat the best linear graph without latents.

    With `must_fit`, the caller discards a fit that fails the test of the linear model. So no curves
    are fitted, and a clear failure ends the search.
    """
    working, n_jobs = pilot.working, pilot.settings.n_jobs
    options = replace(pilot.options, is_adaptive=pilot.options.is_adaptive and not must_fit)
    dependence, time = diagnose_linear_fit(working.data, working.local_score, pilot.mode.graph)
    provisional = options.temperature or compute_temperature(
        pilot.row_count, time, 0.0, dependence.per_row
    )
    search = _create_search(pilot, provisional)
    candidates, fit = search.run_search(), None
    if must_fit and (dense := select_dense(candidates)):
        fit = _fit_augmented(pilot, max(dense, key=lambda each: each.score), options)
        limit = max(_MAX_SEARCH_ERROR, _MAX_REMAINING_DEPENDENCE * dependence.per_row)
        if fit.augmented.dependence.per_row > limit:
            return fit
    if not (candidate := search.replicate_search(candidates, n_jobs)):
        return None
    if fit is None or fit.candidate is not candidate:
        fit = _fit_augmented(pilot, candidate, options)
    is_settled = abs(np.log(fit.augmented.temperature / provisional)) <= _MAX_LOG_TEMPERATURE_RATIO
    if is_settled or (must_fit and fit.augmented.dependence.is_rejected):
        return fit
    search = _create_search(pilot, fit.augmented.temperature)
    candidate = search.replicate_search(search.run_search(candidate), n_jobs)
    return _fit_augmented(pilot, candidate, options) if candidate else None


def create_dense_sampler(pilot: LatentPilot, fit: DenseFit) -> DenseSampler | None:
    """Return None if a graph with curves and without latents fits better."""
    if fit.augmented.working.forms.is_flexible.any() and not _outscores_nonlinear_dag(pilot, *fit):
        return None
    return _create_sampler(pilot, *fit)


def convert_to_dense_sampler(pilot: LatentPilot, sparse: SparseSampler) -> DenseSampler | None:
    """Return None unless the sparse search found a latent that is dense on its own.

    The dense search can miss one that only the noise shapes support. Its block would be too large
    for the sparse chain to mix.
    """
    best, slots = sparse.initialization.best, sparse.model.slots
    if not (dense_slots := [slot for slot in slots if is_dense(best[:, [slot]])]):
        return None
    gibbs_state = sparse.initialization.create_gibbs_state(pilot.rng)[0]
    latents = gibbs_state.design.columns[dense_slots].astype(float)
    search, groups = _create_search(pilot, sparse.temperature), np.arange(len(latents))
    chain = search.create_chain(best[:, : slots[0]], best[:, dense_slots], latents, groups)
    candidate = search.alternate_updates(chain)
    return _create_sampler(pilot, *_fit_augmented(pilot, candidate, pilot.options))


def _create_sampler(
    pilot: LatentPilot, candidate: DenseCandidate, augmented: Target
) -> DenseSampler:
    working, sources = pilot.working, _locate_sources(pilot, augmented)
    is_flexible = augmented.working.forms.is_flexible.any()
    observed = pilot.dag_target.working if is_flexible else working
    model = pilot.model.with_temperature(augmented.temperature)
    model = replace(model, n_hidden=len(candidate.latents))
    gibbs_state = GibbsState(replace(model, gp_design=None), pilot.design)
    adjacency = dense_model.copy_equations(candidate.chain, gibbs_state)
    gibbs_state.design.columns[model.slots] = candidate.latents
    graph = create_graph(model.completed_data.edge_prior, adjacency)
    designs = draw_completions(pilot.rng, pilot.design, gibbs_state, graph)
    is_flagged = augmented.dependence.is_flagged[: model.data.variable_count, sources]
    target = replace(
        augmented, working=observed, pilot_mode=pilot.mode.graph.adjacency,
        dependence=augmented.dependence._replace(is_flagged=is_flagged),
    )  # fmt: skip
    gains = _create_gains(augmented.working, candidate, sources)
    return DenseSampler(LatentTarget(model, designs, working, target), candidate, gains)


def _create_gains(augmented: WorkingData, candidate: DenseCandidate, sources: Ints) -> FamilyGains:
    """The children that the search gave to the latents are scored as linear, in every structure."""
    is_child, score = candidate.chain.parameters.is_child, augmented.local_score
    is_flexible = augmented.forms.is_flexible & np.pad(
        ~is_child.any(axis=1), (0, is_child.shape[1])
    )
    score = create_local_score(
        score.design, score.mixtures, replace(augmented.forms, is_flexible=is_flexible)
    )
    return dense_model.create_gains(score, augmented.data.edge_prior.inverse_temperature, sources)


def _create_search(pilot: LatentPilot, temperature: float) -> DenseSearch:
    return DenseSearch(
        pilot.rng, pilot.model.with_temperature(temperature), pilot.design, pilot.mode
    )


def _fit_augmented(
    pilot: LatentPilot, candidate: DenseCandidate, options: ModelOptions
) -> DenseFit:
    """The variables keep their working scale and their imputed cells."""
    schema, dataset, is_child = pilot.schema, pilot.dataset, candidate.chain.parameters.is_child
    count, rank = is_child.shape
    padding, zeros = (0, rank), np.zeros(rank)
    schema = replace(
        schema,
        names=pd.RangeIndex(count + rank),
        center=np.pad(schema.center * (schema.column_types != CONTINUOUS), padding),
        scale=np.append(schema.scale, zeros + 1),
        tie_share=np.pad(schema.tie_share, padding),
        binary=np.pad(schema.binary, padding),
        is_discrete=np.pad(schema.is_discrete, padding),
        column_types=np.append(schema.column_types, [CONTINUOUS] * rank),
        levels=schema.levels + (NO_LEVELS,) * rank,
        limits=np.vstack([schema.limits, np.tile([-np.inf, np.inf], (rank, 1))]),
    )
    is_replaced = np.isnan(dataset.values) | pilot.working.specification.is_logged
    values = np.where(is_replaced, pilot.design.columns[:count].T, dataset.values)
    dataset = replace(
        dataset,
        values=np.column_stack([values, candidate.latents.T]),
        intervened=np.pad(dataset.intervened, ((0, 0), padding)),
    )
    lags = np.repeat(np.arange(pilot.design.max_lag + 1), rank)
    if isinstance(dataset, LaggedDataset):
        copies = [np.roll(candidate.latents[k % rank], lag) for k, lag in enumerate(lags)]
        sources = pilot.design.columns[: dataset.sources.shape[1]].astype(float)
        dataset = replace(dataset, sources=np.insert(sources, count * (lags + 1), copies, axis=0).T)
    probability = np.pad(pilot.prior_probability, ((0, 0), padding))
    probability = np.insert(probability, count * (lags + 1), 0, axis=0)
    probability[count : count + rank, :count] = is_child.T
    return DenseFit(candidate, build_target(schema, dataset, probability, options, pilot.settings))


def _locate_sources(pilot: LatentPilot, augmented: Target) -> Ints:
    """Return the augmented column of each observed column, and then of each latent."""
    design, count = augmented.working.data.design, pilot.model.data.variable_count
    columns, augmented_count = np.arange(len(design.term)), len(design.pattern)
    is_latent = np.isin(design.term, (VARIABLE, LAG)) & (columns % augmented_count >= count)
    return np.append(columns[~is_latent], np.arange(count, augmented_count))


def _outscores_nonlinear_dag(
    pilot: LatentPilot, candidate: DenseCandidate, augmented: Target
) -> bool:
    """Compare the candidate with the best graph of `DAG`, each with curves in its means.

    A varying scale does not count: it causes no covariance that a latent could take up.
    """
    chain, dag = candidate.chain, pilot.dag_target
    search = _create_search(pilot, augmented.temperature)
    sources = _locate_sources(pilot, augmented)
    links = chain.graph.adjacency, chain.parameters.is_child
    chain = search.create_chain(*links, candidate.latents, chain.data.latent_group)
    gain = search.score_chain(chain, candidate.latents).score
    gain -= search.score_chain(search.create_chain(dag.pilot_mode)).score
    for child, is_parent in enumerate(np.column_stack(links)):
        gain += _compute_curve_gain(augmented, child, sorted(sources[is_parent].tolist()))
        change = _compute_curve_gain(dag, child, np.flatnonzero(dag.pilot_mode[child]).tolist())
        gain -= change * dag.temperature / augmented.temperature
    return gain > 0


def _compute_curve_gain(target: Target, child: int, parents: list[int]) -> float:
    """Return the tempered gain of a non-linear mean with Gaussian noise over the linear form."""
    working, design = target.working, target.working.local_score.design
    if not (parents and working.forms.is_flexible[child] and design.kind[child] == CONTINUOUS_KIND):
        return 0.0
    check_cancelled()
    scorer = FamilyScorer(
        working.local_score, np.flatnonzero(design.row_mask[design.pattern[child]])
    )
    column = scorer.get_column(child)
    gain = scorer.create_regression(column, parents).fit_adaptive().gaussian_score
    gain -= scorer.fit_linear(column, parents)[0]
    return working.data.edge_prior.inverse_temperature * max(gain, 0.0)
