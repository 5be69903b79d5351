"""Geweke tests of the sweep over Gaussian cells, and its algebra against closed forms."""

import numba
import numpy as np
import pytest
from factors.joint_model import (
    FACTOR_COUNT,
    GROUP,
    NONE_MISSING,
    PRIOR,
    SOME_MISSING,
    VARIABLE_COUNT,
    build_data,
    compute_mean,
    draw_gaussian_cells,
    draw_state,
    summarize_state,
)
from geweke import PASS, geweke
from hypothesis import given
from hypothesis import strategies as st
from scipy.linalg import null_space
from scipy.special import softmax
from scipy.stats import multivariate_normal, norm

from slimbayes.factors.evidence import compute_log_likelihood
from slimbayes.factors.mixture_updates import tabulate_noisy_densities, update_factor
from slimbayes.factors.model import FactorChain, FactorModel
from slimbayes.factors.regulator_swaps import swap_regulators
from slimbayes.factors.score_updates import BLOCK_FACTORS, compute_score_statistics, draw_scores
from slimbayes.factors.sweep import SweepOptions, run_sweeps
from slimbayes.likelihoods.gaussian_mixture import draw_labels
from slimbayes.likelihoods.mixture_table import load_mixture_table

ROW_WEIGHT = np.array([0.3, 1.0, 2.0, 4.0, 0.5, 1.5, 0.2])
VIEW, DENSE_ODDS = np.array([1, 0, 1]), np.full((VARIABLE_COUNT, FACTOR_COUNT), np.inf)


def compute_geweke_z(
    family,
    is_missing,
    *,
    weight=1.0,
    prior=PRIOR,
    mixtures=None,
    after_sweep=None,
    rounds=2000,
    **structure,
):
    """`prior`, `mixtures` and `after_sweep` change the sampler only, to plant bugs."""
    true_mixtures = load_mixture_table(family)
    options = SweepOptions(True, 1.5, 0.5, 0.1, tabulate_noisy_densities(true_mixtures))
    if "link_odds" in structure:
        prior = prior._replace(n_fixed_odds=structure["link_odds"].shape[1])

    def run_sweep(rng, state, values):
        for j, shape in enumerate(state.shape):
            labels = state.label_precision[j], state.label_mean[j]
            draw_labels(rng, true_mixtures, shape, state.scores[j].astype("f4"), *labels)
        data = build_data(values, GROUP, state, structure.get("view"), weight)
        run_sweeps(rng, data.table, prior, mixtures or true_mixtures, state, options, 2)
        if after_sweep:
            after_sweep(rng, data.table, state)
        state.intercept[:] += data.center

    def compute_statistics(state, values):
        sd = np.sqrt(state.noise_variance / np.reshape(weight, (-1, 1)))
        precision = state.score_precision
        return [
            *summarize_state(state, (values - compute_mean(state)) / sd),
            *np.log(state.noise_variance[1:]), *(state.loadings != 0).ravel(),
            *state.sparsity[:, prior.n_fixed_odds :].ravel(),
            *(state.sparsity[:, prior.n_fixed_odds :] * (state.loadings[0, 1] != 0)).ravel(),
            (state.shape == 0).mean(), true_mixtures.information[state.shape].clip(0, 4).mean(),
            *np.log(precision.diagonal()), *np.tanh(precision[:1]).ravel() ** 2,
            *(np.tanh(precision[:1]).ravel() * np.tanh(state.scores[0] @ state.scores[1])),
        ]  # fmt: skip

    return geweke(
        lambda rng: draw_state(
            rng, true_mixtures, GROUP, VARIABLE_COUNT, FACTOR_COUNT, **structure
        ),
        lambda rng, state: draw_gaussian_cells(rng, state, is_missing, weight),
        run_sweep,
        compute_statistics,
        rounds=rounds,
    )


@pytest.mark.parametrize("family", ["adaptive", "laplace", "student", "gaussian"])
def test_geweke(family):
    assert compute_geweke_z(family, SOME_MISSING) < PASS


def test_geweke_without_missing_cells():
    assert compute_geweke_z("adaptive", NONE_MISSING) < PASS


def test_geweke_with_dense_correlated_loadings():
    structure = {"link_odds": DENSE_ODDS, "view": VIEW, "is_correlated": True}
    assert compute_geweke_z("gaussian", SOME_MISSING, rounds=6000, **structure) < PASS


@pytest.mark.parametrize("odds", [[4.0, 0.1, 4.0], [np.inf, 0.0, np.inf]], ids=["soft", "fixed"])
def test_geweke_with_a_network(odds):
    assert compute_geweke_z("adaptive", SOME_MISSING, link_odds=np.array(odds)[:, None]) < PASS


def test_geweke_with_views_and_row_weights():
    assert compute_geweke_z("adaptive", SOME_MISSING, view=VIEW, weight=ROW_WEIGHT) < PASS


def test_geweke_with_correlated_factors():
    assert compute_geweke_z("gaussian", SOME_MISSING, is_correlated=True, weight=ROW_WEIGHT) < PASS


@pytest.mark.parametrize("is_planted", [False, True], ids=["correct", "always accepted"])
def test_geweke_with_regulator_swaps(is_planted):
    def swap_names(rng, table, state):
        sampled = state._replace(odds=np.ones_like(state.odds)) if is_planted else state
        swap_regulators(rng, np.array([[0, 1]]), sampled, None)

    odds = np.array([[4.0, 4.0], [4.0, 0.3], [0.2, 1.0]])
    rounds = 1000 if is_planted else 4000  # The slab rates mix too slowly for shorter batches.
    options = {"link_odds": odds, "after_sweep": swap_names, "rounds": rounds}
    z = compute_geweke_z("adaptive", SOME_MISSING, **options)
    assert (z > PASS) == is_planted


def redraw_scores(rng, table, state):
    gram, linear = np.zeros((len(state.scores),) * 2), np.zeros(state.scores.shape)
    compute_score_statistics(table, state, gram, linear)
    draw_scores(rng, table, state, gram, linear, 0.0)


def treat_missing_as_zero(rng, table, state):
    redraw_scores(rng, table._replace(missing_index=table.missing_index[:0]), state)


def ignore_row_weights(rng, table, state):
    redraw_scores(rng, table._replace(row_weight=np.ones(len(GROUP))), state)


def ignore_correlation(rng, table, state):
    state.label_precision[:], state.label_mean[:] = state.score_precision.diagonal()[:, None], 0
    redraw_scores(rng, table, state._replace(score_precision=np.empty((0, 0))))


def redraw_hyperparameters(rng, table, state, prior):
    options = SweepOptions(False, 0.0, 1.0, np.inf, np.empty((0, 0), np.float32))
    run_sweeps(rng, table, prior, LAPLACE, state, options, 1)


def exchange_views(rng, table, state):
    redraw_hyperparameters(rng, table._replace(view_index=1 - table.view_index), state, PRIOR)


def change_dense_slab(rng, table, state):
    prior = PRIOR._replace(slab_shape=1.0, n_fixed_odds=FACTOR_COUNT)
    redraw_hyperparameters(rng, table, state, prior)


LAPLACE = load_mixture_table("laplace")
PLANTED_BUGS = {
    "noise prior": {"prior": PRIOR._replace(noise_shape=PRIOR.noise_shape + 0.5)},
    "inclusion prior": {"prior": PRIOR._replace(max_inclusion=1.0)},
    "mixture scale": {"mixtures": LAPLACE._replace(sd=1.15 * LAPLACE.sd)},
    "missing as zero": {"after_sweep": treat_missing_as_zero},
    "row weights": {"after_sweep": ignore_row_weights, "weight": ROW_WEIGHT},
    "correlation": {"after_sweep": ignore_correlation, "is_correlated": True},
    "views": {"after_sweep": exchange_views, "view": VIEW},
    "dense slab": {"after_sweep": change_dense_slab, "link_odds": DENSE_ODDS},
}


@pytest.mark.parametrize("bug", PLANTED_BUGS)
def test_geweke_detects_planted_bug(bug):
    family = "gaussian" if bug == "correlation" else "laplace"
    # Most bugs show in a short run. The last run is as long as those of the correct sampler.
    runs = (
        compute_geweke_z(family, SOME_MISSING, rounds=n, **PLANTED_BUGS[bug]) for n in (400, 2000)
    )
    assert next(runs) > 1.5 * PASS or next(runs) > PASS


def build_gaussian_case(seed, n_rows, n_variables, n_factors, missing, is_correlated=False):
    rng, mixtures = np.random.default_rng(seed), load_mixture_table("gaussian")
    group = np.arange(n_rows) % 2
    state = draw_state(rng, mixtures, group, n_variables, n_factors, is_correlated=is_correlated)
    state.loadings[:] = np.tanh(state.loadings)
    values = compute_mean(state, group) + rng.standard_normal((n_rows, n_variables))
    values[rng.random(values.shape) < missing] = np.nan
    data = build_data(values, group, state)
    model = FactorModel(data, mixtures, np.zeros((n_variables, 0)), is_correlated=is_correlated)
    return rng, model, state, values - (data.center + state.intercept)[group]


@pytest.mark.parametrize("is_correlated", [False, True])
@pytest.mark.parametrize("n_factors", [3, BLOCK_FACTORS + 2])
def test_scores_follow_their_closed_form(n_factors, is_correlated):
    rng, model, state, offsets = build_gaussian_case(0, 4, 9, n_factors, 0.3, is_correlated)
    prior_precision = np.eye(n_factors)
    if is_correlated:
        state.score_precision[:] = prior_precision = 1.2 * np.eye(n_factors) + 0.3
    draws = []
    for _ in range(6000):
        redraw_scores(rng, model.table, state)
        draws.append(state.scores.copy())
    for row, row_draws in zip(offsets, np.transpose(draws, (2, 0, 1)), strict=True):
        is_observed = ~np.isnan(row)
        weighted = (state.loadings / state.noise_variance[:, None])[is_observed].T
        covariance = np.linalg.inv(prior_precision + weighted @ state.loadings[is_observed])
        mean = covariance @ weighted @ row[is_observed]
        np.testing.assert_allclose(row_draws.mean(0), mean, atol=0.08)
        np.testing.assert_allclose(np.cov(row_draws.T), covariance, atol=0.08)


@given(st.integers(0, 999), st.integers(2, 4), st.booleans())
def test_log_likelihood_equals_that_of_within_group_contrasts(seed, n_factors, is_correlated):
    _, model, state, offsets = build_gaussian_case(seed, 12, 6, n_factors, 0.0, is_correlated)
    contrasts = null_space(np.eye(2)[:, model.table.group]).T @ offsets
    prior = np.linalg.inv(state.score_precision) if is_correlated else np.eye(n_factors)
    covariance = state.loadings @ prior @ state.loadings.T + np.diag(state.noise_variance)
    expected = multivariate_normal(cov=covariance).logpdf(contrasts).sum()
    expected += 0.5 * np.log(2 * np.pi) * contrasts.size
    assert compute_log_likelihood(model, FactorChain(state))[0] == pytest.approx(expected, abs=1e-3)


def test_mixture_frequencies_match_enumeration():
    """With the scores integrated out, the posterior over mixtures has a closed form."""
    rng, mixtures = np.random.default_rng(0), load_mixture_table("adaptive")
    state = build_gaussian_case(0, 40, 3, 1, missing=0.0)[2]
    precision = rng.uniform(5, 50, 40)
    estimate = rng.exponential(size=40) - 1 + rng.standard_normal(40) / np.sqrt(precision)
    sd = np.sqrt(mixtures.sd**2 + 1 / precision[:, None, None])
    density = (mixtures.weight * norm.pdf(estimate[:, None, None], mixtures.mean, sd)).sum(axis=2)
    exact = softmax(mixtures.log_prior + np.log(density).sum(axis=0))

    @numba.njit
    def count_visits(rng, mixtures, densities, state, precision, linear):
        frequencies = np.zeros(len(mixtures.log_prior))
        for _ in range(40_000):
            update_factor(rng, mixtures, densities, state, 0, precision, linear, True)
            frequencies[state.shape[0]] += 1 / 40_000
        return frequencies

    def compute_total_variation(precision, densities):
        frequencies = count_visits(rng, mixtures, densities, state, precision, precision * estimate)
        return np.abs(frequencies - exact).sum() / 2

    densities = tabulate_noisy_densities(mixtures)
    assert compute_total_variation(precision, densities) < 0.025
    assert compute_total_variation(precision, densities / 2) < 0.025  # An inexact proposal.
    assert compute_total_variation(2 * precision, densities) > 0.025
