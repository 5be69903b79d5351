"""Folds, the ranking and its verdict, and whole comparisons."""

import pickle
from types import SimpleNamespace

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st

import slimbayes as sb
from slimbayes.model_selection.comparison import _compute_complexity
from slimbayes.model_selection.folds import NOT_HELD_OUT, make_folds
from slimbayes.model_selection.ranking import HeldOutScores, rank_models

QUICK = {"chains": 1, "draws": 30}


def create_rows(n, group=None, times=None):
    group = np.full(n, -1) if group is None else group
    return SimpleNamespace(values=np.empty((n, 2)), group=group, times=times)


@given(st.integers(0, 99), st.integers(2, 7), st.integers(30, 90))
def test_folds_are_balanced_and_stratified_by_group(seed, cv, n):
    rng = np.random.default_rng(seed)
    group = rng.integers(3, size=n)
    fold = make_folds(rng, create_rows(n, group), cv).fold
    assert np.ptp(np.bincount(fold, minlength=cv)) <= 1
    assert np.ptp(pd.crosstab(group, fold).to_numpy(), axis=1).max() <= 2


@given(st.integers(0, 99), st.sampled_from([3, 0.25]))
def test_replicates_of_a_time_point_share_a_fold(seed, cv):
    rng = np.random.default_rng(seed)
    times = rng.permutation(np.arange(60) % 12)
    fold = pd.Series(make_folds(rng, create_rows(60, times=times[:, None]), cv).fold)
    assert (fold.groupby(times).nunique() == 1).all()
    assert (fold != NOT_HELD_OUT).sum() == (60 if cv == 3 else 15)


@pytest.mark.parametrize("cv", [1, 0, 1.0, -0.2, "five", None, True, 11, 0.01])
def test_impossible_folds_are_refused(cv):
    with pytest.raises(ValueError, match="cv"):
        make_folds(np.random.default_rng(0), create_rows(10), cv)


def create_scores(density, complexity, status="ok"):
    return HeldOutScores(density, np.full(len(density), 0.01), status, (complexity,))


def test_complexity_orders_only_tied_models():
    rng = np.random.default_rng(0)
    shared, own = 3 * rng.standard_normal(100), rng.standard_normal(100)
    own = 0.1 * (own - own.mean()) / own.std(ddof=1)
    scores = {
        "free": create_scores(shared, 2),
        "near": create_scores(shared + own - 0.019, 1),
        "far": create_scores(shared + own - 0.021, 0),
    }
    table = rank_models(scores, np.arange(100))
    assert list(table.index) == ["near", "free", "far"]
    assert table["tied"].tolist() == [True, True, False]
    assert table.loc["near", ["diff", "diff_se", "mc_error"]].tolist() == pytest.approx(
        [-1.9, 1, 0.1]
    )
    assert table.loc["free", "se"] == pytest.approx(10 * shared.std(ddof=1))
    assert "cannot be told apart" in table.verdict
    del scores["near"]
    assert rank_models(scores, np.arange(100)).verdict.startswith(
        "'free' predicts held-out rows best"
    )


@pytest.mark.parametrize(
    ("gap", "expected"), [(0.05, ["dag", "factors"]), (-0.05, ["factors", "dag"])]
)
def test_tied_network_and_factor_model_are_ordered_by_score(gap, expected):
    models = {
        "hybrid": sb.Hybrid(), "dag": sb.DAG(), "factors": sb.Factors(),
        "linear": sb.DAG(mechanism="linear"),
    }  # fmt: skip
    noise = np.resize([1.0, -1.0], 100)
    densities = {"hybrid": 2 * noise + 0.1, "dag": noise + gap, "factors": 0 * noise}
    scores = {
        name: HeldOutScores(
            densities.get(name, -noise - 0.1), 0 * noise, "ok", _compute_complexity(model)
        )
        for name, model in models.items()
    }
    table = rank_models(scores, np.arange(100))
    assert table["tied"].all()
    assert list(table.index) == ["linear", *expected, "hybrid"]


@pytest.mark.parametrize(("usual_gap", "first"), [(0.3, "free"), (0.0, "given")])
def test_outlier_row_does_not_cause_a_tie(usual_gap, first):
    gaps = np.resize([0.5, -0.5], 300) + usual_gap
    gaps[0] = 900
    table = rank_models(
        {"free": create_scores(gaps, 1), "given": create_scores(0 * gaps, 0)}, np.arange(300)
    )
    assert -table.loc["given", "diff"] < 2 * table.loc["given", "diff_se"]
    assert table.index[0] == first
    assert ("badly predicted rows" in table.verdict) == (first == "free")


def test_replicates_do_not_shrink_the_standard_error():
    values = np.random.default_rng(1).standard_normal(10)
    table = rank_models({"only": create_scores(values.repeat(4), 0)}, np.arange(10).repeat(4))
    assert table["se"].item() == pytest.approx(4 * 10**0.5 * values.std(ddof=1))


def test_the_verdict_is_printed_as_text_and_slices_are_plain_tables():
    table = rank_models({"<b>": create_scores(np.arange(4.0), 0, "not converged")}, np.arange(4))
    assert "did not always converge" in str(table)
    assert "<b>" not in table._repr_html_()
    assert type(table[["elpd"]]) is pd.DataFrame
    assert pickle.loads(pickle.dumps(table)).verdict == table.verdict


@pytest.fixture(scope="module")
def network():
    return sb.simulate.dag(4, 300, noise="uniform", random_state=0)


def test_the_generating_model_ranks_first(network):
    models = {"factors": sb.Factors(2, **QUICK), "dag": sb.DAG(**QUICK)}
    hidden = sb.simulate.factors(8, 300, 2, density=0.7, noise_sd=0.5, random_state=0)
    assert sb.compare(models, network.data, cv=2).index[0] == "dag"
    table = sb.compare(models, hidden.data, cv=2)
    assert table["tied"].to_dict() == {"factors": True, "dag": False}
    assert not hasattr(models["dag"], "posterior_")


def test_true_structure_ranks_first_and_wrong_structure_last(network):
    """Both find the true graph, so they tie once the noise distributions have mixed."""
    options = {"chains": 2, "draws": 1000}
    models = {
        "learned": sb.DAG(**options),
        "wrong": sb.DAG(structure=network.edges[:1], **QUICK),
        "given": sb.DAG(structure=network.edges, **options),
    }
    assert list(sb.compare(models, network.data, cv=2).index) == ["given", "learned", "wrong"]


@pytest.mark.filterwarnings("ignore::slimbayes.ConvergenceWarning")
def test_a_score_is_that_of_a_fit_on_the_training_rows_alone(network):
    model = sb.Factors(2, random_state=3, **QUICK)
    held = make_folds(np.random.default_rng(0), create_rows(300), 0.2).fold == 0
    expected = model.fit(network.data[~held]).score_samples(network.data[held]).sum()
    assert sb.compare({"one": model}, network.data, cv=0.2)["elpd"].item() == pytest.approx(
        expected
    )


def test_results_do_not_depend_on_n_jobs(network):
    models = {
        "a": sb.Factors(1, **QUICK),
        "b": sb.Factors(2, random_state=np.random.default_rng(0), **QUICK),
    }
    tables = [sb.compare(models, network.data, cv=2, n_jobs=jobs) for jobs in (1, 2)]
    pd.testing.assert_frame_equal(*tables, check_exact=True)


def test_intervened_cells_are_not_scored():
    """Rescaling the intervened column must then shift every score by the same amount."""
    problem = sb.simulate.dag(4, 200, n_experiments=1, random_state=1)
    [[target]] = problem.targets.values()
    models = {"dag": sb.DAG(**QUICK), "factors": sb.Factors(2, **QUICK)}
    table = problem.data.assign(condition=problem.groups)
    before, after = (
        sb.compare(models, frame, 0.2, groups="condition", interventions=problem.targets)["elpd"]
        for frame in (table, table.assign(**{target: table[target] * 1024}))
    )
    assert (before - after).tolist() == pytest.approx([20 * np.log(1024)] * 2)


@pytest.mark.parametrize("truth", ["smooth", "independent"])
def test_smooth_against_independent(truth):
    problem = sb.simulate.smooth_factors(15, 60, 2, length_scales=[0.05, 0.2], random_state=2)
    times = (
        problem.times if truth == "smooth" else np.random.default_rng(0).permutation(problem.times)
    )
    models = {"smooth": sb.Factors(3, prior="gp", **QUICK), "independent": sb.Factors(3, **QUICK)}
    assert sb.compare(models, problem.data, cv=3, times=times).index[0] == truth


def test_status_reports_failure_and_non_convergence(network):
    models = {
        "logged": sb.Factors(1, log=True, **QUICK),
        "short": sb.Factors(2, chains=2, draws=4),
    }
    table = sb.compare(models, network.data, cv=2)
    assert list(table.index) == ["short", "logged"]
    assert table.loc["short", "status"] == "not converged in 2 of 2 folds"
    assert table.loc["logged", "status"].startswith("failed: ")
    assert np.isnan(table.loc["logged", "elpd"])
    assert "'logged' could not be scored" in table.verdict


@pytest.fixture
def count_table():
    rng = np.random.default_rng(0)
    cause = rng.uniform(1, 3, 200)
    return pd.DataFrame({"cause": cause, "visits": rng.poisson(cause**2 / 3)})


def record_fitted_types(monkeypatch):
    fitted, fit = [], sb.DAG.fit

    def fit_and_record(model, X, **arguments):
        fitted.append(fit(model, X, **arguments).column_types_["visits"])
        return model

    monkeypatch.setattr(sb.DAG, "fit", fit_and_record)
    return fitted


@pytest.mark.parametrize(
    ("logs", "column_types", "expected"),
    [
        ((False, False), None, "count"),
        ((False, False), {"visits": "continuous"}, "continuous"),
        ((False, 1), None, "censored"),
    ],
)
def test_all_models_and_folds_share_the_column_types(
    count_table, monkeypatch, logs, column_types, expected
):
    fitted = record_fitted_types(monkeypatch)
    models = {index: sb.DAG(log=log, **QUICK) for index, log in enumerate(logs)}
    table = sb.compare(models, count_table, cv=2, column_types=column_types)
    assert fitted == [expected] * 4
    assert table["elpd"].notna().all()


def test_density_is_never_compared_with_probability(count_table):
    models = {"a": sb.DAG(**QUICK), "b": sb.DAG(column_types="continuous", **QUICK)}
    with pytest.raises(ValueError, match="'visits' is count for 'a' and continuous for 'b'"):
        sb.compare(models, count_table, cv=2)
    models["b"].set_params(column_types={"visits": "ordinal"})  # also a probability
    assert sb.compare(models, count_table, cv=2)["elpd"].notna().all()


def test_model_that_cannot_take_a_column_is_not_scored(count_table):
    models = {"dag": sb.DAG(**QUICK), "factors": sb.Factors(1, **QUICK)}
    table = sb.compare(models, count_table.assign(site=list("abcd") * 50), cv=2)
    assert table["elpd"].notna().to_dict() == {"dag": True, "factors": False}
    assert "'site' is categorical" in table.loc["factors", "status"]


def test_model_that_leaves_out_a_column_is_not_scored(network):
    data = network.data.assign(rare=pd.Series(np.random.default_rng(0).normal(size=9)))
    table = sb.compare({"dag": sb.DAG(**QUICK), "factors": sb.Factors(1, **QUICK)}, data, cv=0.1)
    assert table["elpd"].notna().to_dict() == {"dag": False, "factors": True}
    assert "does not model 'rare'" in table.loc["dag", "status"]


def test_views_give_the_same_scores_as_a_collection_and_as_a_parameter(network):
    columns = {"a": list(network.data.columns[:2]), "b": list(network.data.columns[2:])}
    views = {view: network.data[names] for view, names in columns.items()}
    joined = sb.compare({"m": sb.Factors(1, **QUICK)}, views, cv=0.2)
    divided = sb.compare({"m": sb.Factors(1, views=columns, **QUICK)}, network.data, cv=0.2)
    assert joined["elpd"].item() == pytest.approx(divided["elpd"].item())


def test_covariates_reach_every_model_or_are_refused(network):
    age = np.random.default_rng(0).normal(size=300)
    data, models = network.data.add(10 * age, axis=0), {"f": sb.Factors(1, **QUICK)}
    plain, adjusted = (sb.compare(models, data, cv=0.2, covariates=c) for c in (None, age))
    assert adjusted["elpd"].item() > plain["elpd"].item() + 60
    with pytest.raises(ValueError, match="'dag' takes no covariates"):
        sb.compare(models | {"dag": sb.DAG()}, data, covariates=age)


def test_an_interruption_ends_the_whole_comparison(network):
    fits = []

    class Interrupted(sb.Factors):
        def _sample_posterior(self, *arguments):
            fits.append(self)
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        sb.compare({"a": Interrupted(), "b": Interrupted()}, network.data, n_jobs=1)
    assert len(fits) == 1


@pytest.mark.parametrize(
    ("models", "options", "message"),
    [
        ([sb.DAG()], {}, "with their names"),
        ({"dag": sb.DAG}, {}, "not a DAG"),
        ({"dag": sb.DAG()}, {"groups": "nowhere"}, "nowhere"),
        ({"dag": sb.DAG()}, {"series": np.arange(300) % 3}, "series"),
        ({"gp": sb.Factors(prior="gp")}, {}, "No model could be scored.*times"),
    ],
)
def test_invalid_arguments_are_rejected(network, models, options, message):
    with pytest.raises(ValueError, match=message):
        sb.compare(models, network.data, **options)
