"""Fits with typed columns, heavy tails and covariates, and their predictions for new rows."""

from itertools import product

import numpy as np
import pandas as pd
import pytest
from scipy import sparse
from scipy.integrate import trapezoid
from scipy.stats import norm

import slimbayes as sb
from slimbayes.factors import prediction
from slimbayes.predictive import density

pytestmark = pytest.mark.filterwarnings(
    "ignore::slimbayes.ConvergenceWarning",
    "ignore::slimbayes.DataWarning",
    "ignore::slimbayes.ModelWarning",
)
LEVELS = ["low", "medium", "high"]


def build_estimator(**options):
    return sb.Factors(**{"chains": 2, "draws": 40, "n_jobs": 1, "random_state": 0} | options)


def simulate_mixed_table(n_rows, seed):
    rng = np.random.default_rng(seed)
    scores = rng.standard_normal(n_rows)
    latent = 0.8 * scores[:, None] + 0.6 * rng.standard_normal((n_rows, 6))
    return scores, pd.DataFrame({
        "height": 170 + 10 * latent[:, 0],
        "weight": 70 + 5 * latent[:, 1],
        "smoker": latent[:, 2] > 0.8,
        "rating": pd.cut(latent[:, 3], [-np.inf, -1, 0.2, np.inf], labels=LEVELS),
        "visits": rng.poisson(np.exp(0.8 * scores)),
        "marker": np.maximum(3 + 2 * latent[:, 5], 2.0),
    })  # fmt: skip


@pytest.fixture(scope="module")
def mixed_fit():
    _, table = simulate_mixed_table(600, 0)
    return build_estimator().fit(table.mask(np.random.default_rng(0).random(table.shape) < 0.05))


def test_latent_variance_explained_is_not_attenuated(mixed_fit):
    assert list(mixed_fit.column_types_)[2:] == ["binary", "ordinal", "count", "censored"]
    assert mixed_fit.loadings_.shape[1] == 1
    np.testing.assert_allclose(mixed_fit.variance_explained_.drop("visits"), 0.64, atol=0.1)
    assert mixed_fit.loadings_.at["marker", "factor1"] == pytest.approx(1.6, abs=0.2)
    assert not [finding for finding in mixed_fit.check() if finding.level == "warning"][1:]


def test_samples_have_valid_levels_and_the_training_margins(mixed_fit):
    sample, (_, table) = mixed_fit.sample(4000), simulate_mixed_table(600, 0)
    assert set(sample.rating) == set(LEVELS)
    assert set(sample.smoker) == {False, True}
    assert sample.visits.dtype.kind == "i"
    assert sample.marker.min() == 2
    for column, value in ("smoker", True), ("rating", "low"), ("visits", 0), ("marker", 2):
        expected = (table[column] == value).mean()
        assert (sample[column] == value).mean() == pytest.approx(expected, abs=0.04)
    assert set(mixed_fit.sample(5, do={"rating": "high"}).rating) == {"high"}


def test_probabilities_of_discrete_cells_sum_to_one(mixed_fit):
    cells = pd.DataFrame(
        product([False, True], LEVELS, range(80)), columns=["smoker", "rating", "visits"]
    )
    rows = cells.assign(height=np.nan, weight=np.nan, marker=np.nan)
    assert np.exp(mixed_fit.score_samples(rows)).sum() == pytest.approx(1, abs=0.02)


def test_censored_mass_and_density_sum_to_one(mixed_fit):
    grid = np.r_[2.0, np.linspace(2.0001, 14, 200)]
    rows = pd.DataFrame({"marker": grid}).reindex(columns=mixed_fit.loadings_.index)
    mass, *values = np.exp(mixed_fit.score_samples(rows))
    assert mass == pytest.approx(norm.cdf(-0.5), abs=0.05)
    assert mass + trapezoid(values, grid[1:]) == pytest.approx(1, abs=0.02)


def test_new_rows_are_transformed_and_imputed_in_their_types(mixed_fit):
    scores, table = simulate_mixed_table(300, 1)
    assert np.corrcoef(mixed_fit.transform(table)[:, 0], scores)[0, 1] > 0.9
    imputed = mixed_fit.impute(table.assign(rating=None, visits=np.nan, marker=np.nan))
    assert (imputed.rating == table.rating).mean() > 0.52  # The commonest level has 0.42.
    assert imputed.visits.dtype.kind == "i"
    assert imputed.visits.corr(table.visits) > 0.5
    assert imputed.marker.min() == 2
    np.testing.assert_allclose(imputed.height, table.height)


def test_saved_fit_gives_the_same_predictions_for_any_subset(mixed_fit, tmp_path):
    _, table = simulate_mixed_table(20, 1)
    mixed_fit.save(tmp_path / "fit.nc")
    loaded = sb.load(tmp_path / "fit.nc")
    np.testing.assert_allclose(
        loaded.score_samples(table[5:9]), mixed_fit.score_samples(table)[5:9]
    )
    np.testing.assert_allclose(loaded.transform(table[5:9]), mixed_fit.transform(table)[5:9])


def test_importance_sampling_matches_the_closed_form_for_gaussian_noise():
    problem = sb.simulate.factors(12, 300, 2, missing=0.1, random_state=0)
    fit = build_estimator(n_factors=2).fit(problem.data)
    arguments = fit.posterior_, fit._encode_rows(problem.data[:100])
    expected, actual = (
        module.compute_log_density(*arguments)[0] for module in (density, prediction)
    )
    assert np.abs(actual - expected).mean() < 0.06
    expected, actual = (
        module.predict_scores_and_cells(*arguments)[0] for module in (density, prediction)
    )
    assert np.abs(actual - expected).mean() < 0.03


def test_heavy_tailed_density_integrates_to_one_and_scores_resist_an_outlier():
    rng = np.random.default_rng(0)
    scores = rng.standard_normal((300, 1))
    table = scores + 0.4 * rng.standard_t(3, (300, 10))
    fit = build_estimator().fit(table)
    assert "heavy_tailed_noise" in {finding.kind for finding in fit.check()}
    grid = np.sinh(np.linspace(-4, 4, 200))
    rows = np.tile(table[0], (201, 1))
    rows[:, 0] = [np.nan, *grid]
    marginal, *joint = fit.score_samples(rows)
    assert trapezoid(np.exp(joint - marginal), grid) == pytest.approx(1, abs=0.1)
    assert abs(fit.transform(rows[-1:]) - fit.transform(rows[:1])) < 0.15


def test_depth_of_sparse_counts_is_not_a_factor():
    rng = np.random.default_rng(0)
    scores, depth = rng.standard_normal(250), rng.lognormal(0, 0.8, 250)
    effect = np.repeat([0.7, -0.7, 0], [8, 8, 44])
    counts = rng.poisson(
        depth[:, None] * rng.lognormal(0.5, 0.5, 60) * np.exp(np.outer(scores, effect))
    )
    fit = build_estimator().fit(sparse.csr_array(counts))
    assert abs(np.corrcoef(fit.scores_["factor1"], scores)[0, 1]) > 0.9
    assert (fit.scores_.corrwith(pd.Series(np.log(depth))).abs() < 0.5).all()
    assert np.std(np.log(fit.sample(500).sum(axis=1) + 1)) == pytest.approx(0.8, abs=0.15)


def test_group_with_one_level_has_bounded_intercept():
    _, table = simulate_mixed_table(200, 0)
    group = np.arange(200) % 2
    table["smoker"] &= group == 0
    fit = build_estimator(draws=300).fit(table, groups=group)
    assert fit.sample(500, group=1).smoker.mean() < 0.03
    assert np.abs(fit.posterior_.pooled("shift")).max() < 10


def test_categorical_column_is_refused_by_name():
    _, table = simulate_mixed_table(90, 0)
    with pytest.raises(ValueError, match="'site'"):
        build_estimator().fit(table.assign(site=["north", "east", "west"] * 30))


@pytest.fixture(scope="module")
def adjusted():
    rng = np.random.default_rng(0)
    scores, age, site = (
        rng.standard_normal(200),
        rng.uniform(20, 80, 200),
        rng.choice(list("abc"), 200),
    )
    table = np.outer(scores, np.arange(16) < 8) + 0.5 * rng.standard_normal((200, 16))
    table += np.outer(age, rng.normal(0, 0.05, 16)) + np.outer(site == "b", rng.normal(0, 2, 16))
    table = pd.DataFrame(table).add_prefix("x").assign(age=age, site=site)
    return scores, table, build_estimator().fit(table, covariates=["age", "site"])


def test_covariate_effects_are_not_factors(adjusted, tmp_path):
    scores, table, fit = adjusted
    assert fit.scores_.shape[1] == 1
    assert abs(np.corrcoef(fit.scores_["factor1"], scores)[0, 1]) > 0.96
    np.testing.assert_allclose(fit.transform(table), fit.scores_, atol=0.2)
    assert fit.score(table) > fit.score(table.assign(age=table.age.to_numpy()[::-1])) + 10
    fit.save(tmp_path / "fit.nc")
    assert sb.load(tmp_path / "fit.nc").score(table) == fit.score(table)


def test_invalid_covariates_raise_specific_errors(adjusted):
    _, table, fit = adjusted
    with pytest.raises(ValueError, match="fitted with covariates"):
        fit.transform(table.drop(columns="age"))
    with pytest.raises(ValueError, match="'site' is 'd'"):
        fit.transform(table.assign(site="d"))
    with pytest.raises(ValueError, match=r"'age' is .* expected a finite number"):
        build_estimator().fit(table.assign(age=table.age.shift()), covariates=["age", "site"])
    with pytest.raises(ValueError, match="'batch' is constant"):
        build_estimator().fit(table.assign(batch=table.site), groups="site", covariates="batch")
