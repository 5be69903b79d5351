"""The `Factors` estimator on continuous tables."""

import numpy as np
import pandas as pd
import pytest
from sklearn.exceptions import NotFittedError

import slimbayes as sb
from slimbayes import simulate
from slimbayes.factors.alignment import match_factors
from slimbayes.mcmc.diagnostics import compute_worst_mixing

pytestmark = pytest.mark.filterwarnings("ignore::slimbayes.ConvergenceWarning")


def build_estimator(*args, **options):
    return sb.Factors(*args, **{"chains": 2, "draws": 60, "n_jobs": 1, "random_state": 0} | options)


def get_finding_kinds(fit):
    return {finding.kind for finding in fit.check()}


@pytest.fixture(scope="module")
def problem():
    return simulate.factors(40, 200, 3, noise_sd=0.7, random_state=0)


@pytest.fixture(scope="module")
def fit(problem):
    return sb.Factors(6, n_jobs=1, random_state=0).fit(problem.data)


def test_finds_the_factors_and_their_links(problem, fit):
    assert fit.converged_
    assert list(fit.loadings_) == ["factor1", "factor2", "factor3"]
    assert problem.loading_error(fit.loadings_) < 0.01
    assert problem.score_error(fit.scores_) < 0.08
    assert abs(len(fit.loadings()) - np.count_nonzero(problem.loadings)) <= 2
    assert (fit.factors().stability > 0.99).all()
    assert "factor_ceiling" not in get_finding_kinds(fit)


def test_scores_have_variance_one(problem, fit):
    assert fit.scores_.index.equals(problem.data.index)
    np.testing.assert_allclose(fit.scores_.mean(), 0, atol=1e-9)
    np.testing.assert_allclose((fit.scores_**2 + fit.score_sd_**2).mean(), 1)


def test_order_and_signs_do_not_depend_on_the_seed(problem, fit):
    again = build_estimator(6, random_state=1).fit(problem.data)
    np.testing.assert_allclose(again.loadings_, fit.loadings_, atol=0.1)


def test_n_jobs_changes_nothing(problem):
    serial, parallel = (
        build_estimator(4, n_jobs=jobs, draws=10).fit(problem.data) for jobs in (1, 2)
    )
    assert serial.posterior_.draws.equals(parallel.posterior_.draws)


def test_the_table_of_links_agrees_with_the_matrices(fit):
    table = fit.loadings(min_probability=0)
    assert list(table) == ["source", "target", "probability", "weight", "lower", "upper"]
    assert len(table) == fit.loadings_.size
    product = (table.probability * table.weight).fillna(0)
    means = [fit.loadings_.at[link.target, link.source] for link in table.itertuples()]
    np.testing.assert_allclose(product, means, atol=1e-12)
    sure, wide = fit.loadings(0.9), fit.loadings(0.9, level=0.99)
    assert ((wide.lower < sure.lower) & (sure.lower < sure.weight)).all()
    assert ((sure.weight < sure.upper) & (sure.upper < wide.upper)).all()


def test_intervals_and_probabilities_are_calibrated():
    covered, stated, true = [], [], []
    for seed in range(8):
        case = simulate.factors(40, 80, 2, random_state=seed)
        found = build_estimator(2, draws=150).fit(case.data)
        overlap = case.loadings.T @ found.loadings_
        table = found.loadings(0)
        for factor, links in table.groupby("source"):
            partner = overlap[factor].abs().idxmax()
            truth = case.loadings.loc[links.target, partner].to_numpy()
            truth = truth * np.sign(overlap.at[partner, factor])
            covered += list(((links.lower <= truth) & (truth <= links.upper))[truth != 0])
            stated, true = [*stated, *links.probability], [*true, *(truth != 0)]
    assert 0.82 < np.mean(covered) < 0.98
    assert np.mean(np.array(true)[np.array(stated) > 0.95]) > 0.97
    assert np.mean(np.array(true)[np.array(stated) < 0.2]) < 0.05


def test_units_offsets_order_and_names_do_not_matter(problem, fit):
    units = np.geomspace(1e-8, 1e8, 40)
    other = (problem.data * units + 50 * units).iloc[:, ::-1].add_prefix("<b>=$")
    moved = build_estimator(6, draws=200).fit(other)
    np.testing.assert_allclose(
        moved.loadings_[::-1].to_numpy() / units[:, None], fit.loadings_, atol=0.05
    )


def test_reaching_n_factors_is_reported(problem):
    capped = build_estimator(2).fit(problem.data)
    assert capped.loadings_.shape[1] == 2
    assert "factor_ceiling" in get_finding_kinds(capped)


@pytest.mark.parametrize("shape", [(200, 5), (30, 100), (150, 20)])
@pytest.mark.parametrize("distribution", ["normal", "laplace"])
def test_pure_noise_has_no_factor(shape, distribution):
    table = getattr(np.random.default_rng(0), distribution)(size=shape)
    empty = sb.Factors(n_jobs=1, random_state=0).fit(table)
    assert empty.loadings_.shape == empty.variance_explained_.shape == (shape[1], 0)
    assert empty.converged_
    assert empty.loadings().empty
    assert empty.factors().empty
    assert empty.transform(table[:3]).shape == (3, 0)
    assert np.isfinite(empty.score(table[:3]))
    assert "No structure found" in str(empty)


def test_a_factor_of_three_variables_is_found_among_a_thousand():
    rng = np.random.default_rng(0)
    table = rng.normal(size=(200, 1000))
    table[:, :3] += 1.3 * rng.normal(size=(200, 1))
    assert sorted(build_estimator(draws=20).fit(table).loadings(0.9).target) == [0, 1, 2]


def test_non_gaussianity_identifies_factors_past_ledermann_bound():
    """The covariance of five variables identifies at most two factors."""
    rng = np.random.default_rng(0)
    loadings = np.array([[1.2, 0, 0.6], [0.7, 1, 0], [0, -0.8, 0.5], [-1, 0, 0], [0, 1.1, 0.7]])
    table = rng.laplace(0, 0.5**0.5, (800, 3)) @ loadings.T + 0.3 * rng.normal(size=(800, 5))
    found = build_estimator(5).fit(table).loadings_.to_numpy()
    assert found.shape == (5, 3)
    order, signs = match_factors(loadings, found)
    np.testing.assert_allclose(found[:, order] * signs, loadings, atol=0.15)


def test_dense_loadings_are_identified_by_non_gaussianity():
    case = simulate.factors(30, 1000, 3, law="uniform", density=1.0, random_state=0)
    assert case.loading_error(build_estimator(5).fit(case.data).loadings_) < 0.02


def test_missing_cells_widen_the_scores_and_are_imputed(problem, fit):
    is_missing = np.random.default_rng(0).random(problem.data.shape) < 0.3
    is_missing[0] = True
    partial = build_estimator(6).fit(problem.data.mask(is_missing))
    assert problem.loading_error(partial.loadings_) < 0.02
    assert (partial.score_sd_.mean() > fit.score_sd_.mean()).all()
    assert (partial.score_sd_.iloc[0] > 0.7).all()

    filled = partial.impute(problem.data.mask(is_missing).iloc[:, ::-1])
    errors = ((filled - problem.data) / problem.data.std()).to_numpy()
    np.testing.assert_allclose(errors[~is_missing], 0, atol=1e-9)
    assert (errors[is_missing] ** 2).mean() < 1.15 - fit.variance_explained_.sum(axis=1).mean()


def test_transform_matches_columns_by_name_and_agrees_with_the_scores(problem, fit):
    scores = fit.transform(problem.data.iloc[:50, ::-1])
    assert isinstance(scores, np.ndarray)
    np.testing.assert_allclose(scores, fit.scores_[:50], atol=0.2)
    framed = build_estimator(6).set_output(transform="pandas").fit_transform(problem.data)
    assert list(framed) == ["factor1", "factor2", "factor3"]


def test_groups_have_their_own_intercepts(problem, fit):
    rng = np.random.default_rng(0)
    batch, shifts = np.arange(200) % 4, rng.normal(0, 30, (4, 40))
    table = (problem.data + shifts[batch]).assign(batch=batch)
    grouped = build_estimator(6).fit(table, groups="batch")
    assert grouped.loadings_.shape[1] == 3
    assert problem.loading_error(grouped.loadings_) < 0.01
    assert grouped.score(table) == pytest.approx(fit.score(problem.data), abs=1.0)


def test_pairs_of_rows_as_groups_leave_the_noise_unbiased(problem, fit):
    paired = build_estimator(6).fit(problem.data, groups=np.arange(200) // 2)
    ratio = paired.posterior_.pooled("noise_sd").mean() / fit.posterior_.pooled("noise_sd").mean()
    assert ratio == pytest.approx(1, abs=0.04)


def test_skewed_factors_keep_their_direction_in_samples():
    rng = np.random.default_rng(0)
    table = -rng.exponential(size=(500, 1)) * np.ones(8) + 0.3 * rng.normal(size=(500, 8))
    for seed in range(3):
        assert (build_estimator(2, random_state=seed).fit(table).sample(3000).skew() < -1).all()


def test_correlated_factors_explain_at_most_everything():
    rng = np.random.default_rng(0)
    scores = rng.multivariate_normal([0, 0], [[1, 0.8], [0.8, 1]], 300)
    loadings = np.repeat([[1, 0], [0, 1], [1, 1], [1, -1]], 10, axis=0)
    noise = 0.3 * rng.normal(size=(300, 40))
    table = scores @ loadings.T + noise
    shares = build_estimator(2).fit(table).variance_explained_
    assert (shares >= 0).all(axis=None)
    np.testing.assert_allclose(shares.sum(axis=1), 1 - noise.var(0) / table.var(0), atol=0.04)


@pytest.mark.parametrize("columns", [slice(3, 4), slice(None)], ids=["cell", "row"])
def test_outlier_cell_or_row_barely_changes_the_result(problem, fit, columns):
    table = problem.data.copy()
    table.iloc[17, columns] = 1000 * np.random.default_rng(0).normal(size=40)[columns]
    with pytest.warns(sb.DataWarning, match="17"):
        robust = build_estimator(6, draws=200).fit(table)
    np.testing.assert_allclose(robust.loadings_, fit.loadings_, atol=0.1)


@pytest.mark.parametrize("shape", [(3, 2), (4, 50), (50, 2)])
def test_the_smallest_tables_run(shape):
    rng = np.random.default_rng(0)
    small = build_estimator().fit(rng.normal(size=shape) + 2 * rng.normal(size=(shape[0], 1)))
    assert np.isfinite(small.loadings_).all(axis=None)
    assert small.scores_.shape[0] == shape[0]


@pytest.mark.parametrize(
    ("options", "per_row", "message"),
    [
        ({"n_factors": 0}, {}, "n_factors must be"),
        ({"n_factors": 2.5}, {}, "n_factors must be"),
        ({"n_factors": 10_000}, {}, "n_factors must be"),
        ({"prior": "cauchy"}, {}, "'cauchy'"),
        ({"network_mode": "hard"}, {}, "'hard'"),
        ({"network_mode": "fixed"}, {}, "needs a network"),
        ({"sparsity": "none"}, {}, "'none'"),
        ({"sparsity": "approximate", "prior": "gp"}, {}, "cannot be combined"),
        ({"kernel": "matern32"}, {}, "would ignore 'kernel'"),
        ({}, {"times": np.arange(200)}, "would ignore 'times'"),
        ({"prior": "gp"}, {}, "needs the time"),
    ],
)
def test_invalid_options_raise_specific_errors(problem, options, per_row, message):
    with pytest.raises(ValueError, match=message):
        sb.Factors(**options).fit(problem.data, **per_row)


def test_too_many_loadings_are_refused_before_sampling():
    with pytest.raises(ValueError, match="30,000 variables times 200 factors"):
        sb.Factors(200).fit(np.random.default_rng(0).standard_normal((302, 30_000), "f4"))


def test_a_variable_that_one_group_lacks_is_imputed_with_the_common_intercept(problem):
    table = problem.data.assign(batch=np.arange(200) % 2)
    name = problem.loadings.abs().sum(axis=1).idxmax()
    table.loc[table.batch == 1, name] = np.nan
    errors = (build_estimator(6).fit(table, groups="batch").impute(table) - problem.data)[name][
        1::2
    ]
    assert (errors**2).mean() < 0.5 * problem.data[name].var()


def test_invalid_accessor_calls_raise_specific_errors(fit):
    with pytest.raises(ValueError, match="level"):
        fit.loadings(level=90)
    with pytest.raises(ValueError, match="no network"):
        fit.network_links()
    with pytest.raises(NotFittedError):
        sb.Factors().loadings()
    assert not hasattr(fit, "length_scales_")


def test_number_of_factors_grows_past_ten_with_the_strongest_first():
    case = simulate.factors(150, 300, 14, density=0.1, random_state=0)
    fit = build_estimator(draws=20).fit(case.data)
    assert fit.loadings_.shape[1] == 14
    assert case.loading_error(fit.loadings_) < 0.02
    assert fit.factors().variance_explained.is_monotonic_decreasing


def test_exported_draws_of_a_converged_fit_have_small_rhat(fit):
    draws = fit.to_datatree()["posterior"]
    for name in ("noise_sd", "intercept"):
        assert compute_worst_mixing(draws[name].to_numpy())[0] < 1.06


def test_row_offset_factor_is_named(problem):
    offset = np.random.default_rng(1).normal(0, 1.5, 200)
    fit = build_estimator().fit(problem.data.add(offset, axis=0))
    name = fit.scores_.corrwith(pd.Series(offset, fit.scores_.index)).abs().idxmax()
    [finding] = [each for each in fit.check() if each.kind == "row_total_factor"]
    assert f"of '{name}' follow" in finding.message
    assert "correlated_factors" not in get_finding_kinds(fit)


def test_tumour_types_separate(shared_data):
    table = pd.read_csv(shared_data / "srbct" / "expression.csv")
    label = table.pop("label")
    scores = build_estimator(10, log=True, draws=20, chains=1).fit(table).scores_
    centres = scores.groupby(label).mean()
    nearest = [((centres - row) ** 2).sum(axis=1).idxmin() for _, row in scores.iterrows()]
    assert (label == nearest).mean() > 0.9
