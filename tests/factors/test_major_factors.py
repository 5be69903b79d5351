"""The model with major and minor factors: Geweke tests of its sweep, its rotation, and fits."""

from dataclasses import replace

import numba
import numpy as np
import pandas as pd
import pytest
from factors.joint_model import (
    ANCHOR_ROWS,
    GROUP,
    PRECISION_SCALE,
    VARIABLE_COUNT,
    build_data,
    build_major_model,
    compute_mean,
    draw_gaussian_cells,
    draw_major_chain,
    draw_state,
)
from geweke import PASS, geweke
from hypothesis import given
from hypothesis import strategies as st
from scipy.stats import ortho_group

import slimbayes as sb
from slimbayes.factors import invariant_updates, major_factors, pilot_subsample
from slimbayes.factors.alignment import match_factors
from slimbayes.factors.cells import CellModel, CellState, build_observations
from slimbayes.factors.latent_scale_moves import ScaleMoves
from slimbayes.factors.major_factors import MajorFactorModel
from slimbayes.factors.quartimax import maximize_quartimax
from slimbayes.factors.update_schedule import allocate_repeats, estimate_autocorrelation_times
from slimbayes.factors.view_regressions import overrelax_gamma
from slimbayes.likelihoods.mixture_table import load_mixture_table
from slimbayes.likelihoods.ordinal import OrdinalLikelihood

pytestmark = pytest.mark.filterwarnings(
    "ignore::slimbayes.ConvergenceWarning",
    "ignore::slimbayes.DataWarning",
    "ignore::slimbayes.ModelWarning",
)

GAUSSIAN = load_mixture_table("gaussian")
VIEW = np.array([0, 1, 0])
ROW_WEIGHT = np.array([0.5, 1.0, 2.0, 3.0, 0.7, 1.5, 0.4])
# Rows 0 and 2 lack view 1, row 2 lacks view 0 as well, and rows 3 and 6 lack one of its cells.
IS_MISSING = np.zeros((len(GROUP), VARIABLE_COUNT), bool)
IS_MISSING[[0, 2, 2, 2, 3, 6], [1, 0, 1, 2, 0, 0]] = True
IS_EXACT = np.array([True, True, False])
ORDINAL = OrdinalLikelihood(np.arange(3.0), np.array([-0.6, 0.7]))


def draw_chain(rng):
    return draw_major_chain(rng, draw_state(rng, GAUSSIAN, GROUP, VARIABLE_COUNT, 2), VIEW)


def compute_statistics(chain, values):
    state, precision = chain.full, chain.view_precision
    residuals = (values - compute_mean(state)) * np.sqrt(ROW_WEIGHT[:, None] / state.noise_variance)
    residuals, scores = np.nan_to_num(residuals), state.scores
    squares = np.einsum("ij,ijk,ik->i", state.loadings, precision[VIEW], state.loadings)
    return [
        *np.log(state.noise_variance), np.log(state.noise_variance[0]) ** 2,
        *np.linalg.slogdet(precision)[1], *np.log((state.loadings**2).sum(axis=1)),
        *squares / state.noise_variance, (scores**2).mean(), (scores[:, 2] ** 2).sum(),
        (scores[0] @ scores[1]) ** 2, (scores[:, GROUP == 1].mean(axis=1) ** 2).sum(),
        *(residuals**2).mean(axis=0), *residuals[GROUP == 0].mean(axis=0) ** 2,
        *((scores @ residuals) ** 2).sum(axis=0), residuals[[0, 3, 5, 6], 2].mean(),
    ]  # fmt: skip


def compute_geweke_z(rounds, is_missing=IS_MISSING, **layout_changes):
    """The last variable is ordinal, with thresholds relative to one exact row of each group.

    The sampler takes the missing cells outside `is_missing` as those of that row, plus 2.
    """

    def run_sweep(rng, chain, values):
        cells = np.where(
            is_missing, np.nan, np.where(IS_MISSING, values[ANCHOR_ROWS[GROUP]] + 2, values)
        )
        data = build_data(cells, GROUP, chain.full, VIEW, ROW_WEIGHT)
        latent = data.table.values[:, 2:]
        anchor = latent[ANCHOR_ROWS[GROUP]]
        bounds = np.array(ORDINAL.compute_intervals(ORDINAL.decode(latent - anchor))) + anchor
        bounds[:, ANCHOR_ROWS] = latent[ANCHOR_ROWS]
        observations = build_observations(data.table, IS_EXACT, *bounds.transpose(0, 2, 1))
        cells = CellModel(
            data.table, observations, *np.zeros((2, 3), bool), np.empty((len(GROUP), 0))
        )
        model = build_major_model(data, cells, **layout_changes)
        chain.cells = CellState(data.table, np.tile([1.0, 0, 0], (3, 1)), np.inf, np.empty((0, 3)))
        model.run_sweep(rng, chain, -0.8)
        chain.full.intercept[:] += data.center
        values[:] = np.where(IS_MISSING, np.nan, data.table.values + data.center[GROUP])

    def draw_data(rng, chain):
        return draw_gaussian_cells(rng, chain.full, IS_MISSING, ROW_WEIGHT)

    return geweke(draw_chain, draw_data, run_sweep, compute_statistics, rounds)


def test_geweke():
    assert compute_geweke_z(1500) < PASS


def test_geweke_detects_wrong_view_prior():
    assert compute_geweke_z(400, precision_scale=PRECISION_SCALE[::-1]) > PASS


def test_geweke_detects_absent_view_taken_as_observed():
    assert compute_geweke_z(400, is_missing=IS_MISSING & (VIEW == 0)) > PASS


def test_geweke_detects_stale_latent_values(monkeypatch):
    prepare_update = CellModel.prepare_update

    def forget_latent_values(self, state, cells):
        cells.table.values[:, 2] = np.clip(0, self.observations.lower, self.observations.upper)
        return prepare_update(self, state, cells)

    monkeypatch.setattr(CellModel, "prepare_update", forget_latent_values)
    assert compute_geweke_z(400) > PASS


def test_geweke_detects_wrong_prior_in_the_scale_move(monkeypatch):
    def change_noise_rate(*fields):
        return ScaleMoves(*fields)._replace(noise_rate=0.0)

    monkeypatch.setattr(major_factors, "ScaleMoves", change_noise_rate)
    assert compute_geweke_z(400) > PASS


def test_geweke_detects_basis_update_without_the_view_prior(monkeypatch):
    update_basis = invariant_updates.update_basis

    def ignore_view_prior(rng, layout, *arguments):
        update_basis(rng, replace(layout, precision_df=0.5 * layout.precision_df), *arguments)

    monkeypatch.setattr(invariant_updates, "update_basis", ignore_view_prior)
    assert compute_geweke_z(400) > PASS


def compute_geweke_z_with_mean_prior(rounds):
    """The fitted means have the prior of counts, with the weight 3. All rows form one group."""
    group, mean_weight = 0 * GROUP, np.full(2, 3.0)

    def draw_prior(rng):
        chain = draw_major_chain(rng, draw_state(rng, GAUSSIAN, group, VARIABLE_COUNT, 2), VIEW)
        state = chain.full
        state.intercept[:] = rng.normal(0, np.sqrt(state.noise_variance / 3))
        state.intercept[:] -= state.loadings @ state.scores.mean(axis=1)
        return chain

    def draw_data(rng, chain):
        return rng.normal(compute_mean(chain.full, group), np.sqrt(chain.full.noise_variance))

    def run_sweep(rng, chain, values):
        data = build_data(values, group, chain.full, VIEW)
        data.table.values[:], chain.full.intercept[:] = values, chain.full.intercept + data.center
        bounds = np.array(ORDINAL.compute_intervals(ORDINAL.decode(values[:, 2:])))
        observations = build_observations(data.table, IS_EXACT, *bounds.transpose(0, 2, 1))
        cells = CellModel(
            data.table, observations, *np.zeros((2, 3), bool), np.empty((len(group), 0))
        )
        model = build_major_model(data, cells, mean_weight=mean_weight)
        vars(model)["_scale_moves"] = model._scale_moves._replace(pivot=np.full(3, 0.7))
        chain.cells = CellState(data.table, np.tile([1.0, 0, 0], (3, 1)), np.inf, np.empty((0, 3)))
        model.run_sweep(rng, chain, -0.8)
        values[:] = data.table.values

    def summarize(chain, values):
        state = chain.full
        squares = compute_mean(state, group).mean(axis=0) ** 2 / state.noise_variance
        residuals = (values - compute_mean(state, group)) ** 2 / state.noise_variance
        scores = (state.scores**2).mean(), (state.scores.mean(axis=1) ** 2).sum()
        return [*squares, *np.log(state.noise_variance), *residuals.mean(axis=0), *scores]

    return geweke(draw_prior, draw_data, run_sweep, summarize, rounds)


def test_geweke_with_a_prior_on_the_means():
    assert compute_geweke_z_with_mean_prior(1200) < PASS


def test_geweke_detects_scores_that_move_the_means(monkeypatch):
    update_scores = invariant_updates.update_scores

    def ignore_mean_prior(rng, table, layout, *arguments):
        update_scores(rng, table, replace(layout, mean_weight=np.zeros(2)), *arguments)

    monkeypatch.setattr(invariant_updates, "update_scores", ignore_mean_prior)
    assert compute_geweke_z_with_mean_prior(400) > PASS


@numba.njit
def overrelax_each(rng, shape, values):
    for index in range(len(values)):
        values[index] = overrelax_gamma(rng, shape, values[index], -0.9)
    return values


def test_slow_variables_get_more_updates_within_the_budget():
    correlation = np.array([0.0] * 38 + [0.8, 0.95])
    traces = np.random.default_rng(0).standard_normal((4, 400, 2, 40))
    for step in range(1, 400):
        traces[:, step, 1] += correlation * traces[:, step - 1, 1]
    repeats = allocate_repeats(estimate_autocorrelation_times(traces))
    assert (repeats[:38] == 1).all()
    assert 1 < repeats[38] < repeats[39]
    assert allocate_repeats(np.linspace(1, 500, 20)).mean() <= 1.6


@pytest.mark.parametrize("shape", [4.0, 40.0])
def test_overrelaxation_preserves_the_gamma_distribution(shape):
    rng = np.random.default_rng(0)
    values = previous = rng.standard_gamma(shape, 40_000)
    for _ in range(5):
        previous, values = values, overrelax_each(rng, shape, values.copy())
    assert values.mean() == pytest.approx(shape, abs=4 * np.sqrt(shape / len(values)))
    assert values.var() == pytest.approx(shape, rel=0.05)
    assert np.corrcoef(previous, values)[0, 1] < -0.5


@given(st.integers(0, 999), st.integers(2, 6))
def test_quartimax_recovers_simple_structure(seed, n_factors):
    rng = np.random.default_rng(seed)
    simple = np.tile(np.eye(n_factors), (7, 1)) * rng.uniform(0.4, 1, (7 * n_factors, 1))
    mixing, start = ortho_group.rvs(n_factors, 2, rng)
    rotated = simple @ mixing @ maximize_quartimax(simple @ mixing, start)
    order, signs = match_factors(simple, rotated)
    np.testing.assert_allclose(rotated[:, order] * signs, simple, atol=0.01)


def simulate_minor_factors(rng, n_rows, n_variables=90):
    """Return a table with three major factors and six minor ones, and the major loadings."""
    major = np.tile(np.eye(3), (n_variables // 3, 1)) * rng.uniform(0.5, 1, (n_variables, 1))
    major += rng.normal(0, 0.15, major.shape)
    minor = rng.standard_normal((n_variables, 6))
    minor -= major @ np.linalg.lstsq(major, minor)[0]
    loadings = np.hstack([major, 0.12 * minor])
    noise = rng.normal(0, 0.6, (n_rows, n_variables))
    return rng.standard_normal((n_rows, 9)) @ loadings.T + noise, major


def fit_factors(table, **options):
    defaults = {"n_factors": 3, "chains": 2, "draws": 60, "n_jobs": 1, "random_state": 0}
    return sb.Factors(**defaults | options).fit(table)


def has_minor_factors(fit):
    return any(finding.kind == "minor_factors" for finding in fit.check())


def test_intervals_cover_major_loadings_in_views():
    covered = []
    for seed in range(3):
        values, major = simulate_minor_factors(np.random.default_rng(seed), 200)
        table = pd.DataFrame(values).add_prefix("row", axis=0)
        fit = fit_factors({"full": table.iloc[:, :50], "partial": table.iloc[:140, 50:]})
        assert has_minor_factors(fit)
        assert fit.factors().stability.min() > 0.99
        order, signs = match_factors(major, fit.loadings_.to_numpy())
        links = fit.loadings(min_probability=0)
        factor = np.argsort(order)[fit.loadings_.columns.get_indexer(links.source)]
        variable = fit.loadings_.index.get_indexer(links.target)
        truth = (major * signs)[variable, factor]
        covered += list((links.lower <= truth) & (truth <= links.upper))
    assert 0.85 < np.mean(covered) < 0.97


def test_minor_factors_count_as_noise():
    values, _ = simulate_minor_factors(np.random.default_rng(0), 600)
    fit = fit_factors(values)
    expected = np.linalg.eigvalsh(np.corrcoef(values.T))[-3:].sum() / values.shape[1]
    assert fit.variance_explained_.sum(axis=1).mean() == pytest.approx(expected, abs=0.03)
    assert fit.sample(3000).var().mean() == pytest.approx(values.var(axis=0).mean(), rel=0.06)
    np.testing.assert_allclose(fit.transform(values), fit.scores_, atol=0.3)


def test_score_prior_or_exact_zeros_keep_their_model():
    values, _ = simulate_minor_factors(np.random.default_rng(0), 200)
    for options in ({"prior": "laplace"}, {"sparsity": "exact"}):
        assert not has_minor_factors(fit_factors(values, draws=4, **options))


def test_pilot_on_a_subsample_extends_to_all_rows(monkeypatch):
    for name, value in {"_PILOT_ROWS": 300, "_MIN_ROWS": 0, "_MIN_LATENT_CELLS": 0}.items():
        monkeypatch.setattr(pilot_subsample, name, value)
    row_counts, from_model = [], MajorFactorModel.from_model

    def record_rows(model, cells, count):
        row_counts.append(len(model.table.group))
        return from_model(model, cells, count)

    monkeypatch.setattr(major_factors.MajorFactorModel, "from_model", record_rows)
    rng = np.random.default_rng(0)
    values, major = simulate_minor_factors(rng, 700)
    levels = np.digitize(values, [-1, 0, 1])
    fit = sb.Factors(3, column_types="ordinal", chains=2, draws=20, n_jobs=1, random_state=0)
    fit.fit(levels, groups=np.arange(700) % 2, covariates=pd.DataFrame({"age": rng.random(700)}))
    assert row_counts == [300, 700]
    cosines = np.corrcoef(major.T, fit.loadings_.T)[:3, 3:]
    assert cosines.max(axis=1).min() > 0.93
