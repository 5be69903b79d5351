"""The target with sparse latents: the admitted forms and the temperature.

They follow from the residuals under the best structure, given its latents.
"""

from __future__ import annotations

from dataclasses import replace

import numpy as np

from slimbayes.dag.design_matrix import CONTINUOUS_KIND, DesignMatrix, recompute_moments
from slimbayes.dag.feature_design import Forms
from slimbayes.dag.graph import create_graph
from slimbayes.dag.misspecification import (
    LinearDiagnostics,
    compute_temperature,
    diagnose_adaptive_fit,
    diagnose_linear_fit,
)
from slimbayes.dag.score_cache import create_local_score
from slimbayes.dag.target import Target
from slimbayes.hybrid.equations import add_latent_features
from slimbayes.hybrid.initialization import Initialization, find_initialization
from slimbayes.hybrid.nonlinear_gain import NonlinearGain
from slimbayes.hybrid.pilot import LatentPilot
from slimbayes.hybrid.sampler import LatentTarget, draw_completions
from slimbayes.hybrid.sparse_sampler import SparseSampler
from slimbayes.hybrid.state import GibbsState, LatentModel
from slimbayes.likelihoods.mixture_table import load_mixture_table
from slimbayes.numerics.arrays import Mask

_AVERAGED_DRAWS = 40


def create_sparse_sampler(
    pilot: LatentPilot, is_searched: Mask, must_fit: bool
) -> SparseSampler | None:
    """Return None if no latent is competitive. The search starts its moves at `is_searched`.

    With `must_fit`, also return None if the linear model fails its test given the latents.
    """
    rng, options, row_count = pilot.rng, pilot.options, pilot.row_count
    model = replace(pilot.model, n_hidden=min(pilot.n_hidden, max(3, len(is_searched) // 2)))

    def search(model: LatentModel, starts: list[Mask]) -> Initialization:
        return find_initialization(rng, model, pilot.design, starts, is_searched, pilot.settings)

    def passes_linear_test(initialization: Initialization) -> bool:
        completed = initialization.create_gibbs_state(rng)[0].copy_design()
        return not _diagnose_linear_families(initialization, completed).dependence.is_rejected

    # If the test fails, a search with curves follows, and only that one needs replication.
    initialization = find_initialization(
        rng, model, pilot.design, [model.pad_slots(pilot.mode.graph.adjacency)], is_searched,
        pilot.settings, passes_linear_test if options.is_adaptive and not must_fit else None,
    )  # fmt: skip
    if initialization.excludes_latents:
        return None
    gibbs_state, graph = initialization.create_gibbs_state(rng)
    completed = gibbs_state.copy_design()
    dependence, autocorrelation_time = _diagnose_linear_families(initialization, completed)
    if must_fit and dependence.is_rejected:
        return None
    if autocorrelation_time > 1:  # A draw of the latents adds independent noise to the residuals.
        diagnostics = _diagnose_linear_families(initialization, _average_latents(rng, gibbs_state))
        autocorrelation_time = max(autocorrelation_time, diagnostics.autocorrelation_time)
    observed, misfit = pilot.working, (0.0, dependence.per_row)
    is_adaptive = options.is_adaptive and (
        dependence.is_rejected or _is_outscored_by_nonlinear_dag(pilot, initialization)
    )
    if is_adaptive and pilot.dag_target.working.forms.is_flexible.any():
        observed = pilot.dag_target.working
        model = replace(model, nonlinear_gain=NonlinearGain(observed, row_count))
        starts = [initialization.best, model.pad_slots(pilot.dag_target.pilot_mode)]
        initialization = search(model, starts)
        if initialization.excludes_latents:
            return None
        gibbs_state, graph = initialization.create_gibbs_state(rng)
        completed = gibbs_state.copy_design()
        misfit = _measure_misfit(initialization, completed, observed.forms, autocorrelation_time)

    temperature = options.temperature or compute_temperature(
        row_count, autocorrelation_time, *misfit
    )
    autocorrelation_time = min(autocorrelation_time, temperature)
    if temperature > 1:
        model = replace(
            model.with_temperature(temperature), autocorrelation_time=autocorrelation_time
        )
        initialization = search(model, [initialization.best])
        if initialization.excludes_latents:
            return None
    target = Target(
        observed, pilot.mode.graph.adjacency, dependence, temperature, autocorrelation_time
    )
    designs = draw_completions(rng, pilot.design, gibbs_state, graph)
    return SparseSampler(LatentTarget(model, designs, pilot.working, target), initialization)


def _is_outscored_by_nonlinear_dag(pilot: LatentPilot, initialization: Initialization) -> bool:
    """Return whether `DAG` has already found non-linear forms that beat the best structure."""
    target, scores = pilot.known_target, initialization.scores
    if target is None or not target.working.forms.is_flexible.any():
        return False
    gain = NonlinearGain(target.working, pilot.row_count)
    curves, latents = (
        scores.score_structure(each) + gain.compute_gain(each, np.arange(len(each)))
        for each in (scores.model.pad_slots(target.pilot_mode), initialization.best)
    )
    return curves > latents


def _average_latents(rng: np.random.Generator, gibbs_state: GibbsState) -> DesignMatrix:
    """Return the completed design with each latent at its posterior mean, given the weights."""
    design, slots = gibbs_state.copy_design(), gibbs_state.occupied_slots
    columns = gibbs_state.model.slots[slots]
    design.columns[columns] = 0
    for _ in range(_AVERAGED_DRAWS):
        gibbs_state.draw_latents(rng, slots, 1)
        design.columns[columns] += gibbs_state.design.columns[columns] / _AVERAGED_DRAWS
    return recompute_moments(design)


def _diagnose_linear_families(
    initialization: Initialization, completed: DesignMatrix, is_selected: Mask | bool = True
) -> LinearDiagnostics:
    """Test the residuals under the best structure, given the latents in `completed`.

    `Dependence.per_row` covers the selected children and their continuous parents. The score of a
    discrete parent does not assume that the noise is independent of it.
    """
    data = initialization.model.completed_data
    mixtures = load_mixture_table(initialization.model.noise)
    graph = create_graph(data.edge_prior, initialization.best)
    local_score = create_local_score(completed, mixtures)
    dependence, autocorrelation_time = diagnose_linear_fit(data, local_score, graph)
    if dependence.is_rejected:
        # Residuals are computed from `graph.parents`, and dependence from `graph.adjacency`.
        is_counted = np.reshape(is_selected, (-1, 1)) & (completed.kind == CONTINUOUS_KIND)
        graph = graph._replace(adjacency=graph.adjacency & is_counted)
        per_row = diagnose_linear_fit(data, local_score, graph).dependence.per_row
        dependence = dependence._replace(per_row=per_row)
    return LinearDiagnostics(dependence, autocorrelation_time)


def _measure_misfit(
    initialization: Initialization, completed: DesignMatrix, forms: Forms,
    autocorrelation_time: float,
) -> tuple[float, float]:  # fmt: skip
    """Return the misfit and the dependence, if families without a latent parent take `forms`."""
    model, adjacency = initialization.model, initialization.best
    is_counted = (adjacency & (completed.kind == CONTINUOUS_KIND)).any(axis=1)
    is_linear = adjacency[:, model.slots].sum(axis=1) > 0
    is_adaptive = is_counted & ~is_linear
    feature_map = add_latent_features(forms.feature_map, model.n_hidden)
    forms = replace(forms, feature_map=feature_map, min_gain=None)
    misfit, dependence, _ = diagnose_adaptive_fit(
        model.completed_data,
        create_local_score(completed, load_mixture_table(model.noise), forms),
        create_graph(model.completed_data.edge_prior, adjacency & is_adaptive[:, None]),
        autocorrelation_time,
    )
    linear = _diagnose_linear_families(initialization, completed, is_linear).dependence.per_row
    fraction = is_adaptive.sum() / max(is_counted.sum(), 1)
    return fraction * misfit, fraction * dependence + (1 - fraction) * linear
