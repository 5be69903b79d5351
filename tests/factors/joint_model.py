"""The joint distribution of a tiny factor model, for Geweke tests."""

from dataclasses import replace
from functools import cache

import numpy as np
from geweke import draw_shape, draw_values

from slimbayes.factors.cell_updates import refresh_sums
from slimbayes.factors.major_factors import MajorFactorChain, MajorFactorModel
from slimbayes.factors.model import center_within_groups
from slimbayes.factors.state import (
    RATE_SHAPE,
    WISHART_EXTRA_DF,
    WISHART_SCALE,
    FactorData,
    FactorPrior,
    FactorState,
)
from slimbayes.likelihoods.mixture_table import load_mixture_table

PRIOR = FactorPrior(
    noise_shape=3.0,
    noise_rate=1.5,
    slab_shape=2.5,
    max_inclusion=0.8,
    sparsity_alpha=2.5,
    sparsity_beta=1.5,
)
PRECISION_DF, PRECISION_SCALE = np.array([7, 5]), np.array([4.0, 1.5])
GROUP = np.array([0, 0, 1, 0, 1, 1, 0])
ANCHOR_ROWS = np.array([1, 4])  # One complete row of each group.
VARIABLE_COUNT, FACTOR_COUNT = 3, 2
NONE_MISSING = np.zeros((len(GROUP), VARIABLE_COUNT), bool)
SOME_MISSING = NONE_MISSING.copy()
SOME_MISSING[[0, 2, 2, 2, 3, 6], [1, 0, 1, 2, 0, 0]] = True


def draw_state(
    rng, mixtures, group, n_variables, n_factors, link_odds=None, view=None, is_correlated=False,
    noise=None,
):  # fmt: skip
    """Draw from PRIOR. The intercepts are arbitrary, since no statistic depends on them."""
    view = np.zeros(n_variables, int) if view is None else view
    prior_noise = PRIOR.noise_rate / rng.gamma(PRIOR.noise_shape, size=n_variables)
    noise = prior_noise if noise is None else np.where(np.isnan(noise), prior_noise, noise)
    sparsity = rng.beta(PRIOR.sparsity_alpha, PRIOR.sparsity_beta, (view.max() + 1, n_factors))
    odds = 1 / (1 / (PRIOR.max_inclusion * sparsity[view]) - 1)
    if link_odds is not None:
        odds[:, : link_odds.shape[1]] = link_odds
    rate = rng.gamma(RATE_SHAPE, size=sparsity.shape) / rng.exponential(size=sparsity.shape)
    slab = rate[view] / rng.gamma(PRIOR.slab_shape, size=odds.shape)
    is_present = rng.random(odds.shape) > 1 / (1 + odds)
    shapes = np.array([draw_shape(rng, mixtures) for _ in range(n_factors)])
    scores = np.array([draw_values(rng, mixtures, shape, len(group)) for shape in shapes])
    precision = np.empty((0, 0))
    if is_correlated:
        root = rng.standard_normal((n_factors + int(WISHART_EXTRA_DF), n_factors))
        precision = root.T @ root / WISHART_SCALE
        scores = np.linalg.cholesky(np.linalg.inv(precision)) @ scores
    return FactorState(
        scores=scores,
        loadings=is_present * np.sqrt(slab * noise[:, None]) * rng.standard_normal(odds.shape),
        intercept=rng.standard_normal((group.max() + 1, n_variables)),
        noise_variance=noise,
        odds=odds,
        inclusion_probability=np.zeros(odds.shape, np.float32),
        sparsity=sparsity,
        slab=slab,
        slab_rate=rate,
        shape=shapes,
        label_precision=np.ones(scores.shape, np.float32),
        label_mean=np.zeros(scores.shape, np.float32),
        score_precision=precision,
    )


def draw_major_chain(rng, state, view=(0, 0, 0), repeats=(1, 2, 3)):
    """Redraw the loadings of `state` from the rotation-invariant prior."""
    view, (state.slab[:], state.slab_rate[:]) = np.array(view), (1, 1)
    roots = [rng.standard_normal((df, FACTOR_COUNT)) for df in PRECISION_DF[: view.max() + 1]]
    precision = np.array(
        [root.T @ root / s for root, s in zip(roots, PRECISION_SCALE, strict=False)]
    )
    cholesky = np.linalg.cholesky(np.linalg.inv(precision))[view]
    relative = np.einsum("ijk,ik->ij", cholesky, rng.standard_normal(state.loadings.shape))
    state.loadings[:] = relative * np.sqrt(state.noise_variance)[:, None]
    return MajorFactorChain(state, full=state, view_precision=precision, repeats=np.array(repeats))


def build_major_model(data, cells, **layout_changes):
    """Return the model under the prior of `draw_major_chain`. The last variable is coarse."""
    mixtures, view_count = load_mixture_table("gaussian"), data.table.view_index.max() + 1
    model = MajorFactorModel(
        data, mixtures, np.zeros((3, 0)), prior=PRIOR, cells=cells, major_count=2
    )
    prior = {
        "precision_df": 1.0 * PRECISION_DF[:view_count],
        "precision_scale": PRECISION_SCALE[:view_count],
    }
    # The overrelaxation of each variable must not depend on the simulated cells.
    layout = replace(model.layout, **prior | layout_changes)
    vars(model).update(layout=layout, _information=np.array([1, 1, 0.5]))
    return model


def compute_mean(state, group=GROUP):
    return state.intercept[group] + state.scores.T @ state.loadings.T


def draw_gaussian_cells(rng, state, is_missing, weight=1.0):
    sd = np.sqrt(state.noise_variance / np.reshape(weight, (-1, 1)))
    return np.where(is_missing, np.nan, rng.normal(compute_mean(state), sd))


@cache
def _build_template(is_missing, group, view):
    values = np.where(np.frombuffer(is_missing, bool), np.nan, 0.0).reshape(len(group), -1)
    return center_within_groups(values, np.array(group), view)


def build_data(values, group, state, view=None, weight=1.0):
    """Centre `values` and the intercepts of `state`, without scaling."""
    is_missing = np.isnan(values)
    data = _build_template(
        is_missing.tobytes(), tuple(group), view if view is None else tuple(view)
    )
    table = FactorData(*(array.copy() for array in data.table))
    members = group == np.arange(len(table.group_weight))[:, None]
    center = members @ np.where(is_missing, 0, values) / np.maximum(data.observed_count, 1)
    state.intercept[:] -= center
    table.values[:], table.row_weight[:] = np.where(is_missing, 0, values - center[group]), weight
    refresh_sums(table)
    return replace(data, table=table, center=center, scale=np.ones(len(data.scale)))


def summarize_state(state, residuals):
    """Return statistics of the parameters, and of standardised `residuals` with them."""
    relative = state.loadings / np.sqrt(state.slab * state.noise_variance[:, None])
    scores, residuals = state.scores.clip(-3, 3), np.where(np.isnan(residuals), 0, residuals)
    return [
        *np.log(state.slab_rate).ravel(), *(relative != 0).sum(0), *(relative**2).sum(0),
        np.log(state.slab[0] / state.slab_rate[-1]).sum(), np.log(state.noise_variance[0]),
        *(scores**2).sum(1), np.abs(scores).sum(), scores[0] @ scores[1] / 7,
        (scores[0] @ scores[1] / 7) ** 2, scores[:, GROUP == 1].sum() ** 2, scores[0, 2] ** 2,
        np.tanh(relative[:, 0] @ relative[:, 1]) * (scores[0] @ scores[1]),
        *(residuals**2).sum(0), residuals[GROUP == 0].sum() ** 2,
        ((scores @ residuals) ** 2).sum(),
    ]  # fmt: skip
