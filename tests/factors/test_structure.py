"""Selection of heavy tails, correlation and approximate zeros, and fits with views."""

import numpy as np
import pandas as pd
import pytest
from scipy.optimize import linear_sum_assignment
from sklearn.datasets import load_wine

import slimbayes as sb
from slimbayes.factors.alignment import match_factors

pytestmark = pytest.mark.filterwarnings(
    "ignore::slimbayes.ConvergenceWarning",
    "ignore::slimbayes.DataWarning",
    "ignore::slimbayes.ModelWarning",
)


def fit_factors(table, **options):
    return sb.Factors(**{"chains": 2, "draws": 40, "n_jobs": 1, "random_state": 0} | options).fit(
        table
    )


def get_findings(fit):
    return {finding.kind: finding.message for finding in fit.check()}


def simulate_blocks(rng, n_rows, correlation, block_size=8):
    scores = rng.multivariate_normal(
        np.zeros(3), correlation + (1 - correlation) * np.eye(3), n_rows
    )
    loadings = np.kron(np.eye(3), np.ones((block_size, 1))) * rng.uniform(
        0.7, 1.2, (3 * block_size, 1)
    )
    return scores, loadings


@pytest.mark.parametrize("noise", ["student", "lognormal", "noisy row", "noisy group"])
def test_non_gaussian_noise_alone_gives_no_factor(noise):
    rng = np.random.default_rng(0)
    gaussian = rng.standard_normal((150, 60))
    table = {
        "student": rng.standard_t(3, gaussian.shape),
        "lognormal": np.exp(0.7 * gaussian),
        "noisy row": gaussian * np.where(np.arange(150) < 1, 2.0, 1)[:, None],
        "noisy group": gaussian * np.where(np.arange(150) < 15, 2.5, 1)[:, None],
    }[noise]
    assert fit_factors(table).loadings_.shape[1] == 0


def test_factors_are_recovered_under_heavy_tails_and_noisy_rows_are_named():
    rng = np.random.default_rng(0)
    scores, loadings = simulate_blocks(rng, 200, 0.0, block_size=15)
    noise = 0.5 * rng.standard_t(3, (200, 45)) * np.where(np.arange(200) // 5 == 3, 3.5, 1)[:, None]
    fit = fit_factors(scores @ loadings.T + noise)
    order, signs = match_factors(loadings, fit.loadings_.to_numpy())
    np.testing.assert_allclose(fit.loadings_.to_numpy()[:, order] * signs, loadings, atol=0.25)
    assert fit.loadings_.shape[1] == 3
    assert "17" in get_findings(fit)["heavy_tailed_noise"]


@pytest.mark.parametrize("correlation", [0.0, 0.6])
def test_correlation_is_selected_only_where_present(correlation):
    rng = np.random.default_rng(0)
    scores, loadings = simulate_blocks(rng, 400, correlation)
    fit = fit_factors(scores @ loadings.T + rng.normal(0, 0.7, (400, 24)))
    assert ("correlated_factors" in get_findings(fit)) == (correlation > 0)
    assert not {"approximate_zeros", "heavy_tailed_noise"} & set(get_findings(fit))
    assert len(fit.loadings(0.95)) == 24
    expected = correlation + (1 - correlation) * np.eye(3)
    np.testing.assert_allclose(fit.factor_correlation_, expected, atol=0.12)
    np.testing.assert_allclose(fit.sample(4000).corr(), np.corrcoef(
        (scores @ loadings.T + rng.normal(0, 0.7, (400, 24))).T), atol=0.2)  # fmt: skip


def test_intervals_cover_with_correlated_factors_and_views():
    is_covered = []
    for seed in range(8):
        rng = np.random.default_rng(seed)
        scores, loadings = simulate_blocks(rng, 200, 0.5)
        table = pd.DataFrame(scores @ loadings.T + rng.normal(0, 0.7, (200, 24))).add_prefix("x")
        table.index = table.index.map("row{}".format)
        fit = fit_factors({"a": table.iloc[:, :12], "b": table.iloc[40:, 12:]}, draws=100)
        links = fit.loadings().sort_values("probability").drop_duplicates("target", keep="last")
        true_loadings = (loadings * scores.std(axis=0)).sum(axis=1)
        expected = true_loadings[[int(name[1:]) for _, name in links.target]]
        is_covered += list((links.lower <= expected) & (expected <= links.upper))
    assert len(is_covered) == 8 * 24
    assert 0.82 < np.mean(is_covered) < 0.97


def test_factor_of_a_narrow_view_is_found_beside_a_wide_one():
    rng = np.random.default_rng(0)
    scores, index = rng.standard_normal((100, 3)), pd.Index([f"row{i}" for i in range(100)])
    wide = scores[:, :2] @ (rng.random((2, 1500)) < 0.2) + rng.standard_normal((100, 1500))
    narrow = 0.8 * scores[:, [2] * 10] + rng.standard_normal((100, 10))
    fit = fit_factors(
        {"wide": pd.DataFrame(wide, index), "narrow": pd.DataFrame(narrow, index)}, draws=20
    )
    probability = fit.loading_probability_["factor3"]
    assert fit.loadings_.shape[1] == 3
    assert probability["narrow"].min() > 0.9
    assert probability["wide"].mean() < 0.02


def test_variance_explained_uses_the_rows_that_have_the_view():
    rng = np.random.default_rng(0)
    scores = rng.standard_normal((200, 1)) * np.where(np.arange(200) < 120, 0.5, 2)[:, None]
    table = pd.DataFrame(scores + 0.5 * rng.standard_normal((200, 20))).rename("row{}".format)
    fit = fit_factors({"full": table.iloc[:, :10], "partial": table.iloc[:120, 10:]})
    expected = 1 - 0.25 / table.iloc[:120, 10:].var().mean()
    explained = fit.variance_explained_.loc["partial"].sum(axis=1).mean()
    assert explained == pytest.approx(expected, abs=0.07)


def test_small_cross_loadings_select_approximate_zeros():
    rng = np.random.default_rng(0)
    scores, loadings = simulate_blocks(rng, 1500, 0.0, 16)  # Fewer leave the rotation uncertain.
    loadings += rng.normal(0, 0.15, loadings.shape) * (loadings == 0)
    table = scores @ loadings.T + rng.normal(0, 0.7, (1500, 48))
    fit = fit_factors(table)
    assert "approximate_zeros" in get_findings(fit)
    order, signs = match_factors(loadings, fit.loadings_.to_numpy())
    np.testing.assert_allclose(fit.loadings_.to_numpy()[:, order] * signs, loadings, atol=0.15)
    probability = fit.loading_probability_.to_numpy()[:, order]
    assert probability[np.abs(loadings) > 0.4].min() > 0.95
    assert probability[np.abs(loadings) < 0.03].mean() < 0.3
    assert "approximate_zeros" not in get_findings(fit_factors(table, sparsity="exact", draws=10))


def test_unconverged_fit_says_which_factors_may_be_used():
    rng = np.random.default_rng(0)
    scores, loadings = simulate_blocks(rng, 100, 0.0)
    fit = fit_factors(scores @ loadings.T + rng.normal(0, 0.7, (100, 24)), draws=10)
    assert not fit.converged_
    assert all(name in get_findings(fit)["factor_reliability"] for name in fit.scores_)
    assert (fit.factors().rhat <= fit.diagnostics_.rhat).all()


def test_personality_items_load_on_their_own_traits(shared_data):
    items = pd.read_csv(shared_data / "bfi" / "items.csv", index_col=0)
    trait = pd.read_csv(shared_data / "bfi" / "structure.csv").set_index("target").source
    leading = fit_factors(items).variance_explained_.idxmax(axis=1)
    counts = pd.crosstab(trait[leading.index].to_numpy(), leading.to_numpy()).to_numpy()
    assert counts[linear_sum_assignment(-counts)].sum() >= 23


def test_refuted_model_with_several_modes_is_replaced():
    wine = load_wine(as_frame=True).data.sample(frac=1, random_state=0)
    fit = sb.Factors(3, n_jobs=1, random_state=0).fit(wine)
    assert "multimodal" in [finding.kind for finding in fit.check()]
    assert fit.factors().stability.min() > 0.98
    assert fit.diagnostics_.rhat < 1.15


def test_model_that_passes_its_checks_is_kept_though_its_chains_disagree(monkeypatch):
    monkeypatch.setattr("slimbayes.factors.estimator.is_multimodal", lambda *_: True)
    problem = sb.simulate.factors(12, 200, 2, random_state=0)
    fit = sb.Factors(chains=2, draws=20, n_jobs=1, random_state=0).fit(problem.data)
    assert "multimodal" not in [finding.kind for finding in fit.check()]
