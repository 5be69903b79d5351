"""Geweke tests of `FactorModel.advance` with each observation model, with missing cells.

The intercepts have a flat prior, so the data must be invariant to translation. One row of each
group is therefore observed exactly, and the thresholds of the other rows are relative to it.
"""

import numpy as np
import pytest
from factors.joint_model import (
    ANCHOR_ROWS,
    FACTOR_COUNT,
    GROUP,
    PRIOR,
    SOME_MISSING,
    VARIABLE_COUNT,
    build_data,
    build_major_model,
    compute_mean,
    draw_gaussian_cells,
    draw_major_chain,
    draw_state,
    summarize_state,
)
from geweke import PASS, geweke

from slimbayes.factors import cells, covariate_updates
from slimbayes.factors.cells import NOISE_VARIANCES, CellModel, CellState, build_observations
from slimbayes.factors.model import FactorChain, FactorModel
from slimbayes.likelihoods.censored import CensoredLikelihood
from slimbayes.likelihoods.count import CountLikelihood
from slimbayes.likelihoods.gaussian_mixture import draw_labels
from slimbayes.likelihoods.mixture_table import load_mixture_table
from slimbayes.likelihoods.ordinal import OrdinalLikelihood

DEPTH = np.array([0.3, 1.0, 2.0, 4.0, 0.5, 1.5, 0.2])[:, None]
COVARIATES = np.array([[0.5, -1, 0, 1.5, 2, -0.3, 0.1], [1, 0, 0, 1, 1, 0, 0]]).T
COMPONENT_PRIOR, DEGREES_OF_FREEDOM = np.array([3.0, 1.5, 0.8]), np.array([3.0, 5.0, 12.0])
EFFECT_VARIANCE = 0.6
LIKELIHOODS = {
    "binary": OrdinalLikelihood(np.arange(2.0), np.array([0.3])),
    "ordinal": OrdinalLikelihood(np.arange(4.0), np.array([-1.0, 0.2, 0.9])),
    "censored": CensoredLikelihood(-0.4, 1.0),
    "count": CountLikelihood(rate=1.3, size=2.0),
}


@pytest.fixture(autouse=True)
def _use_informative_priors(monkeypatch):
    monkeypatch.setattr(cells, "COMPONENT_PRIOR", COMPONENT_PRIOR)
    monkeypatch.setattr(cells, "ROW_DEGREES_OF_FREEDOM", DEGREES_OF_FREEDOM)
    monkeypatch.setattr(covariate_updates, "EFFECT_VARIANCE", EFFECT_VARIANCE)


def compute_geweke_z(
    column_type=None,
    is_robust=False,
    covariate_count=0,
    is_correlated=False,
    bound_error=0.0,
    rounds=1500,
    has_minor_factors=False,
):
    """The last variable has `column_type`; without robust noise, so has the one before it."""
    mixtures = load_mixture_table("gaussian" if is_correlated or has_minor_factors else "laplace")
    is_typed = (np.arange(VARIABLE_COUNT) >= 1 + is_robust) & (column_type is not None)
    is_binary, covariates = is_typed & (column_type == "binary"), COVARIATES[:, :covariate_count]

    def draw_prior(rng):
        noise = np.where(is_binary, 1.0, np.nan)
        state = draw_state(
            rng,
            mixtures,
            GROUP,
            VARIABLE_COUNT,
            FACTOR_COUNT,
            is_correlated=is_correlated,
            noise=noise,
        )
        probability, weight = np.tile([1.0, 0, 0], (VARIABLE_COUNT, 1)), np.ones(len(GROUP))
        degrees_of_freedom = rng.choice(DEGREES_OF_FREEDOM) if is_robust else np.inf
        if is_robust:
            probability[~is_typed] = rng.dirichlet(COMPONENT_PRIOR, (~is_typed).sum())
            weight = rng.gamma(degrees_of_freedom / 2, 1 / (degrees_of_freedom / 2 - 1), len(GROUP))
        effect = rng.normal(0, EFFECT_VARIANCE**0.5, (covariate_count, VARIABLE_COUNT))
        table = build_data(np.zeros(SOME_MISSING.shape), GROUP, state, weight=weight).table
        chain = draw_major_chain(rng, state) if has_minor_factors else FactorChain(state)
        chain.cells = CellState(table, probability, degrees_of_freedom, effect)
        return chain

    def draw_data(rng, chain):
        """Return the Gaussian cells, each cell's excess variance ratio, and the latent data."""
        state, weight = chain.state, chain.cells.table.row_weight
        gaussian = draw_gaussian_cells(rng, state, SOME_MISSING, weight)
        bounds = chain.cells.component_probability.cumsum(axis=1)[:, :-1]
        component = (rng.random((*gaussian.shape, 1)) > bounds).sum(axis=2) * ~SOME_MISSING
        excess = np.array(NOISE_VARIANCES)[component] - 1
        offset = rng.normal(0, np.sqrt(excess * state.noise_variance / weight[:, None]))
        return gaussian, excess, gaussian + offset + covariates @ chain.cells.covariate_effect

    def run_sweep(rng, chain, data):
        (gaussian, excess, latent), state = data, chain.state
        for j, shape in enumerate(state.shape):
            labels = state.label_precision[j], state.label_mean[j]
            draw_labels(rng, mixtures, shape, state.scores[j].astype("f4"), *labels)
        weight = chain.cells.table.row_weight
        centered = build_data(gaussian, GROUP, state, weight=weight)
        table = chain.cells.table = centered.table
        offset = np.nan_to_num(latent - gaussian - covariates @ chain.cells.covariate_effect)
        table.extra_noise_shape[:] = 0.5 * (excess > 0).sum(axis=0) + 1e6 * is_binary
        table.extra_noise_rate[:] = 0.5 * weight @ (offset**2 / excess.clip(1)) + 1e6 * is_binary
        latent = latent - centered.center[GROUP]
        lower = upper = latent[:, is_typed]
        if column_type:
            likelihood, anchor = LIKELIHOODS[column_type], lower[ANCHOR_ROWS[GROUP]]
            cell = likelihood.decode(np.nan_to_num(lower - anchor), DEPTH)
            lower, upper = (
                np.array(likelihood.compute_intervals(cell, DEPTH)) + anchor + bound_error
            )
            lower[ANCHOR_ROWS] = upper[ANCHOR_ROWS] = anchor[ANCHOR_ROWS]
        observed = table._replace(values=np.nan_to_num(latent).astype("f4"))
        observations = build_observations(observed, ~is_typed, lower.T, upper.T)
        cell_model = CellModel(
            table, observations, is_binary, np.zeros_like(is_binary), covariates, is_robust
        )
        if has_minor_factors:
            model = build_major_model(centered, cell_model)
            for _ in range(2):
                model.run_sweep(rng, chain, -0.8)
        else:
            odds = np.zeros((VARIABLE_COUNT, 0))
            model = FactorModel(centered, mixtures, odds, None, PRIOR, is_correlated, cell_model)
            model.advance(rng, chain, 2)
        state.intercept[:] += centered.center
        gaussian[:] = np.where(SOME_MISSING, np.nan, table.values + centered.center[GROUP])

    def compute_statistics(chain, data):
        state, weight, effect = (
            chain.state,
            chain.cells.table.row_weight,
            chain.cells.covariate_effect,
        )
        residuals = (data[0] - compute_mean(state)) * np.sqrt(
            weight[:, None] / state.noise_variance
        )
        total = np.nan_to_num(data[2] - compute_mean(state) - covariates @ effect)
        sizes = np.log1p(total[:, 0] ** 2 / state.noise_variance[0])
        return [
            *summarize_state(state, residuals), *np.log(state.noise_variance[~is_binary]),
            *np.nanmean(residuals[[0, 3, 5, 6]], axis=0),
            np.log(weight).sum(), np.log(weight).var(),
            1 / chain.cells.degrees_of_freedom, *chain.cells.component_probability[0], sizes.sum(),
            sizes @ np.log(weight), sizes.sum() * chain.cells.component_probability[0, 0],
            *(effect**2).sum(axis=1), *np.tanh(covariates.T @ state.scores[0]) ** 2,
            *np.tanh(covariates.T @ state.scores[0]) * np.tanh(effect @ state.loadings[:, 0]),
        ]  # fmt: skip

    return geweke(draw_prior, draw_data, run_sweep, compute_statistics, rounds=rounds)


@pytest.mark.parametrize("column_type", LIKELIHOODS)
def test_geweke_for_each_column_type(column_type):
    assert compute_geweke_z(column_type) < PASS


@pytest.mark.parametrize("column_type", [None, "binary"])
def test_geweke_with_heavy_tails(column_type):
    assert compute_geweke_z(column_type, is_robust=True) < PASS


@pytest.mark.parametrize("is_correlated", [False, True])
def test_geweke_with_covariates(is_correlated):
    assert compute_geweke_z("ordinal", True, 2, is_correlated) < PASS


def test_geweke_with_minor_factors():
    assert compute_geweke_z("ordinal", True, 2, has_minor_factors=True) < PASS


def test_geweke_detects_shifted_thresholds():
    assert compute_geweke_z("ordinal", bound_error=0.2) > PASS


def test_geweke_detects_wrong_noise_variances(monkeypatch):
    monkeypatch.setattr(cells, "NOISE_VARIANCES", (1.0, 3.0, 15.0))
    assert compute_geweke_z(is_robust=True, rounds=800) > PASS


def test_geweke_detects_wrong_covariate_prior(monkeypatch):
    monkeypatch.setattr(covariate_updates, "EFFECT_VARIANCE", 1.5 * EFFECT_VARIANCE)
    assert compute_geweke_z(covariate_count=2) > PASS
