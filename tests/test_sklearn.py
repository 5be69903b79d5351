import numpy as np
import pandas as pd
import polars as pl
import pytest
import sklearn
from sklearn.base import clone
from sklearn.linear_model import LinearRegression
from sklearn.model_selection import GridSearchCV, KFold, cross_val_score
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.utils.estimator_checks import parametrize_with_checks

import slimbayes as sb

pytestmark = pytest.mark.filterwarnings(
    "ignore::slimbayes.ConvergenceWarning",
    "ignore::slimbayes.DataWarning",
    "ignore::slimbayes.ModelWarning",
)
BRIEF = {"chains": 1, "draws": 8, "n_jobs": 1, "random_state": 0}
BY_DESIGN = {"check_dtype_object": "a non-numeric cell raises a ValueError that gives its index"}


@parametrize_with_checks(
    [sb.DAG(**BRIEF), sb.Factors(2, **BRIEF), sb.Hybrid(1, **BRIEF)],
    expected_failed_checks=lambda estimator: BY_DESIGN,
)
def test_scikit_learn_estimator_checks(estimator, check):
    check(estimator)


def test_clone_keeps_parameters_and_drops_the_fit():
    data = sb.simulate.dag(3, 100, random_state=0).data
    prior = pd.DataFrame({"source": ["x1"], "target": ["x2"], "probability": [0.9]})
    model = sb.DAG(edge_prior=prior, tiers=[["x1"], ["x2", "x3"]], **BRIEF).fit(data)
    cloned = clone(model)
    assert not hasattr(cloned, "posterior_")
    pd.testing.assert_frame_equal(cloned.fit(data).edges(0), model.edges(0))


def test_factors_feed_a_regression_in_a_pipeline():
    problem = sb.simulate.factors(20, 120, 2, density=0.5, noise_sd=0.3, random_state=0)
    pipeline = make_pipeline(StandardScaler(), sb.Factors(2, **BRIEF), LinearRegression())
    assert (
        cross_val_score(pipeline, problem.data, np.asarray(problem.scores)[:, 0], cv=2).min() > 0.9
    )


@pytest.mark.parametrize(("library", "kind"), [("pandas", pd.DataFrame), ("polars", pl.DataFrame)])
def test_set_output_names_the_factors(library, kind):
    data = sb.simulate.factors(20, 80, 2, density=0.5, noise_sd=0.3, random_state=0).data
    model = sb.Factors(2, **BRIEF).set_output(transform=library)
    scores = model.fit_transform(data)
    assert isinstance(scores, kind)
    assert list(scores.columns) == list(model.scores_.columns)


def test_grid_search_with_groups_named_by_column():
    rng = np.random.default_rng(0)
    cause, noise = rng.uniform(-1, 1, (2, 300))
    site = rng.choice(["north", "south"], 300)
    data = pd.DataFrame(
        {"a": cause + 3 * (site == "north"), "b": cause + 0.3 * noise, "site": site}
    )
    search = GridSearchCV(
        sb.DAG(**BRIEF), {"structure": [[], [("a", "b")]]}, cv=2, error_score="raise"
    )
    with sklearn.config_context(enable_metadata_routing=True):
        search.estimator.set_fit_request(groups=True)
        search.fit(data, groups="site")
    assert search.best_params_ == {"structure": [("a", "b")]}


@pytest.fixture
def grouped_table():
    rng = np.random.default_rng(0)
    cause, noise = rng.uniform(-1, 1, (2, 200))
    groups = rng.choice(["north", "south"], 200)
    return pd.DataFrame({"a": cause + 5 * (groups == "north"), "b": cause + 0.3 * noise}), groups


@pytest.mark.parametrize("name", ["groups", "batch"])
def test_pipeline_routes_group_values_to_score(grouped_table, name):
    data, groups = grouped_table
    expected = sb.DAG(**BRIEF).fit(data, groups=groups).score_samples(data, groups=groups).mean()
    with sklearn.config_context(enable_metadata_routing=True):
        pipeline = make_pipeline(sb.DAG(**BRIEF).set_fit_request(groups=name))
        assert pipeline.fit(data, **{name: groups}).score(data, **{name: groups}) == expected


def test_grid_search_routes_group_values_to_each_fold(grouped_table):
    data, groups = grouped_table
    train, test = next(KFold(2).split(data))
    model = sb.DAG(**BRIEF).fit(data.iloc[train], groups=groups[train])
    with sklearn.config_context(enable_metadata_routing=True):
        model.set_fit_request(groups=True).set_score_request(groups=True)
        search = GridSearchCV(model, {"noise": ["adaptive"]}, cv=KFold(2), error_score="raise")
        search.fit(data, groups=groups)
    expected = model.score(data.iloc[test], groups=groups[test])
    assert search.cv_results_["split0_test_score"].tolist() == [expected]


def test_score_is_the_weighted_mean_of_score_samples(grouped_table):
    data, _ = grouped_table
    model = sb.DAG(**BRIEF).fit(data)
    first, second = model.score_samples(data[:2])
    assert model.score(data[:2], sample_weight=[3, 1]) == pytest.approx((3 * first + second) / 4)
    for weights in ([1], [0, 0], [1, -1], [1, np.nan]):
        with pytest.raises(ValueError, match="sample_weight"):
            model.score(data[:2], sample_weight=weights)
