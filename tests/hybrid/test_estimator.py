import numpy as np
import pandas as pd
import pytest
from hidden import create_hybrid, get_edge_set, simulate_proxies

import slimbayes as sb
from slimbayes.likelihoods.mixture_table import load_mixture_table

pytestmark = [
    pytest.mark.filterwarnings("ignore::slimbayes.ConvergenceWarning"),
    pytest.mark.filterwarnings("ignore::slimbayes.ModelWarning"),
]


def simulate_clinic(n=1500, seed=0, set_dose=None):
    """`frailty` is never measured. It raises the dose, so the dose looks less useful than it is."""
    rng = np.random.default_rng(seed)
    frailty, noise = rng.laplace(size=n), rng.laplace(size=(5, n))
    policy = noise[0]
    dose = 0.8 * policy + frailty + noise[1]
    if set_dose is not None:
        dose = np.where(set_dose, rng.normal(1, 2, n), dose)
    recovery = 0.5 * dose - frailty + noise[2]
    columns = {"policy": policy, "dose": 10 * dose, "recovery": recovery}
    return pd.DataFrame(columns | {"pulse": frailty + noise[3], "shoe": noise[4]}), frailty


@pytest.fixture(scope="module")
def fit():
    return create_hybrid(chains=4, draws=None).fit(simulate_clinic()[0])


def test_edges_and_confounded_pairs_are_recovered(fit):
    assert fit.converged_
    assert get_edge_set(fit) == {("policy", "dose"), ("dose", "recovery")}
    shared, children = fit.confounding_probability_, ["dose", "recovery", "pulse"]
    expected = np.outer(*[shared.index.isin(children)] * 2) & ~np.eye(5, dtype=bool)
    assert np.array_equal(shared > 0.9, expected)
    assert shared.to_numpy()[~expected].max() < 0.2
    assert set(fit.loadings().target) == set(children)


def test_effects_are_adjusted_for_the_hidden_cause(fit):
    table = simulate_clinic()[0]
    effect = fit.effects(source="dose", target="recovery", level=0.99).iloc[0]
    assert effect.lower < 0.05 < effect.upper
    assert np.polyfit(table.dose, table.recovery, 1)[0] < effect.lower - 0.02
    low, high = (fit.sample(4000, do={"dose": dose}) for dose in (0, 100))
    assert (high - low).recovery.mean() == pytest.approx(100 * effect.effect, abs=0.3)
    assert (high - low).pulse.mean() == pytest.approx(0, abs=0.2)
    assert high.recovery.corr(high.pulse) < -0.3


def test_scores_and_loadings_are_those_of_the_hidden_cause(fit):
    frailty = simulate_clinic()[1]
    scores, loadings = fit.scores_["hidden1"], fit.loadings_["hidden1"]
    sign = np.sign(loadings["pulse"])
    assert sign * np.corrcoef(scores, frailty)[0, 1] > 0.84
    np.testing.assert_allclose(
        sign * loadings / frailty.std(), [0, 10, -1, 1, 0], rtol=0.15, atol=0.02
    )
    errors = (sign * scores - (frailty - frailty.mean()) / frailty.std()) / fit.score_sd_["hidden1"]
    assert errors.std() == pytest.approx(1, abs=0.12)


def test_the_graph_marks_hidden_causes(fit):
    graph = fit.to_networkx()
    assert graph.nodes["hidden1"]["hidden"]
    assert not graph.nodes["shoe"]["hidden"]
    assert set(graph["hidden1"]) == {"dose", "recovery", "pulse"}


def test_held_out_score_exceeds_that_of_a_linear_dag(fit):
    dag = sb.DAG(mechanism="linear", random_state=0, n_jobs=1).fit(simulate_clinic()[0])
    new = simulate_clinic(1000, seed=1)[0]
    assert fit.score(new) > dag.score(new)


def test_estimate_effect_and_adjustment_set_account_for_the_hidden_cause(fit):
    effect = fit.estimate_effect("dose", "recovery", (0, 20), level=0.99)
    assert effect.lower < 1 < effect.upper < effect.lower + 0.4
    assert effect.probability > 0.95
    adjustment = fit.get_adjustment_set("dose", "recovery")
    assert set(adjustment.index[adjustment > 0.9]) == {"policy", "hidden1"}


def simulate_curves(rng, row_count):
    u = rng.normal(size=row_count)
    v, w = [np.tanh(2 * u), u**2] + [[0.3], [1.0]] * rng.normal(size=(2, row_count))
    return pd.DataFrame({"u": u, "v": v, "w": w})


def test_curves_without_a_hidden_cause_give_the_result_of_dag():
    table = simulate_curves(np.random.default_rng(0), 1000)
    model, dag = create_hybrid(), sb.DAG(random_state=0, n_jobs=1, chains=2, draws=60)
    pd.testing.assert_frame_equal(model.fit(table).edges(), dag.fit(table).edges())
    assert get_edge_set(model) == {("u", "v"), ("u", "w")}
    assert not model.confounding_probability_.to_numpy().any()
    linear = create_hybrid(mechanism="linear").fit(table)
    assert not linear.edges().nonlinear_probability.any()


@pytest.mark.parametrize("missing_fraction", [0, 0.1])
def test_curves_and_a_hidden_cause_are_found_in_one_table(missing_fraction):
    rng, _, proxies = simulate_proxies(1000)
    table = proxies.join(simulate_curves(rng, 1000))
    model = create_hybrid(draws=30).fit(table.mask(rng.random(table.shape) < missing_fraction))
    assert get_edge_set(model) == {("u", "v"), ("u", "w")}
    assert set(model.loadings().target) == {"a", "b", "c"}
    assert model.estimate_effect("u", "w", (0, 1.5)).effect == pytest.approx(2.25, abs=0.25)


def test_temperature_is_reported_and_lowers_the_probability_of_a_weak_edge():
    rng, _, table = simulate_proxies(1000)
    table["u"] = rng.laplace(size=1000)
    table["v"] = 0.2 * table.u + rng.laplace(size=1000)
    plain, tempered = (create_hybrid(temperature=value).fit(table) for value in (1, 15))
    assert (plain.temperature_, tempered.temperature_) == (1, 15)
    assert plain.edge_probability_.loc["u", "v"] > 0.8
    assert tempered.edge_probability_.loc["u", "v"] < 0.5
    assert tempered.confounding_probability_.loc["a", "b"] > 0.1


def test_categorical_column_is_refused_by_name():
    rng, _, table = simulate_proxies(100)
    table["job"] = rng.choice(["farm", "shop", "office"], 100)
    with pytest.raises(ValueError, match="categorical column, and the table has 'job'"):
        create_hybrid().fit(table)


@pytest.mark.parametrize("n_hidden", [0, 3])
def test_result_equals_dag_without_confounders(n_hidden):
    table = sb.simulate.dag(5, 2000, edges_per_variable=0.8, noise="uniform", random_state=0).data
    model = create_hybrid(n_hidden).fit(table)
    dag = sb.DAG(random_state=0, n_jobs=1, chains=2, draws=60).fit(table)
    pd.testing.assert_frame_equal(model.edges(), dag.edges())
    assert model.loadings_.shape == (5, 0)
    assert model.scores_.shape == (2000, 0)
    assert model.loadings().empty
    assert not model.confounding_probability_.to_numpy().any()
    assert model.score(table[:50]) == pytest.approx(dag.score(table[:50]))


def test_a_gaussian_pair_splits_its_probability_between_the_edges_and_a_hidden_cause():
    table = np.random.default_rng(0).multivariate_normal([0, 0], [[1, 0.5], [0.5, 1]], 500)
    model = create_hybrid(draws=400, noise="gaussian", prior="gaussian").fit(table)
    edge = model.edge_probability_
    assert edge.loc[0, 1] == pytest.approx(edge.loc[1, 0], abs=0.12)
    assert 0.15 < edge.loc[0, 1] < 0.5
    assert 0.15 < model.confounding_probability_.loc[0, 1] < 0.7
    assert not model.edges().direction_known.any()


def test_an_experiment_cuts_a_variable_off_from_its_hidden_cause():
    trial = np.arange(1500) % 3 == 0
    table, arm = simulate_clinic(set_dose=trial)[0], np.where(trial, "trial", "ward")
    model = create_hybrid().fit(table, groups=arm, interventions={"trial": ["dose"]})
    assert get_edge_set(model) == {("policy", "dose"), ("dose", "recovery")}
    assert abs(model.loadings_.loc["dose", "hidden1"]) == pytest.approx(10 * 2**0.5, rel=0.12)
    assert model.shifts().empty


def test_a_group_shift_is_not_taken_for_a_hidden_cause():
    table, site = simulate_clinic()[0], np.arange(1500) % 2
    table[["policy", "shoe"]] += 2.0 * site[:, None]
    table["dose"] += 16.0 * site
    table["recovery"] += 0.8 * site
    model = create_hybrid().fit(table, groups=site)
    assert set(model.shifts().target) == {"policy", "shoe"}
    assert model.confounding_probability_.loc["policy", "shoe"] < 0.2


def test_constraints_hold_in_every_draw():
    model = create_hybrid(required=[("shoe", "pulse")], forbidden=[("dose", "recovery")]).fit(
        simulate_clinic(500)[0]
    )
    assert model.edge_probability_.loc["shoe", "pulse"] == 1
    assert model.edge_probability_.loc["dose", "recovery"] == 0


def test_hidden_causes_are_found_under_a_given_graph():
    edges = {("policy", "dose"), ("dose", "recovery")}
    model = create_hybrid(structure=sorted(edges)).fit(simulate_clinic()[0])
    assert model.edge_probability_.to_numpy().sum() == 2
    assert set(model.loadings().target) == {"dose", "recovery", "pulse"}


def test_rows_with_missing_cells_are_kept():
    table = simulate_clinic()[0]
    model = create_hybrid(draws=30).fit(
        table.mask(np.random.default_rng(0).random(table.shape) < 0.1)
    )
    assert get_edge_set(model) == {("policy", "dose"), ("dose", "recovery")}
    assert model.confounding_probability_.loc["dose", "pulse"] > 0.9
    assert model.scores_.notna().all(axis=None)


def test_discrete_variables_share_a_latent_but_ties_do_not_create_one():
    rng = np.random.default_rng(0)
    table = (rng.normal(size=(800, 6)) + np.outer(rng.normal(size=800), [1, 1, 1, 1, 0, 0])).round()
    table[:, :4] = table[:, :4].clip(-2, 2)
    table[:, 5] = rng.laplace(size=800)
    table[:, 4] = table[:, 5] + rng.logistic(size=800) > 0
    shared = create_hybrid().fit(table).confounding_probability_.to_numpy()
    assert shared[np.triu_indices(4, 1)].min() > 0.7  # about 0.92 in a long run
    assert shared[4].max() < 0.5


def test_batch_effect_is_fitted_by_one_latent(monkeypatch):
    monkeypatch.setattr("slimbayes.hybrid.dense_search._FURTHER_SEARCHES", 1)
    problem = sb.simulate.dag(16, 600, edges_per_variable=1, batch_effect=True, random_state=0)
    model = create_hybrid(1, draws=20).fit(problem.data)
    dag = sb.DAG(mechanism="linear", random_state=0, n_jobs=1, chains=2, draws=20).fit(problem.data)
    assert 4 * problem.wrong_edges(model.edge_probability_) <= problem.wrong_edges(
        dag.edge_probability_
    )
    assert abs(np.corrcoef(model.scores_["hidden1"], np.ravel(problem.scores))[0, 1]) > 0.9
    assert "hidden_ceiling" in [finding.kind for finding in model.check()]


def test_gp_prior_improves_the_scores_of_a_smooth_latent():
    rng, hours = np.random.default_rng(0), np.arange(400.0)
    drift = 2 * np.sin(hours / 15) + np.sin(hours / 41)
    table = rng.laplace(size=(400, 5)) + np.outer(drift, [1, -1, 1, 1, 0])
    table[:, 4] += table[:, 0]
    smooth = create_hybrid(prior="gp", draws=30).fit(table, times=hours)
    assert get_edge_set(smooth) == {(0, 4)}
    assert abs(np.corrcoef(smooth.scores_["hidden1"], drift)[0, 1]) > 0.98
    assert abs(np.corrcoef(create_hybrid().fit(table).scores_["hidden1"], drift)[0, 1]) < 0.96
    assert np.isfinite(smooth.score_samples(table[:5], times=hours[:5] + 0.5)).all()
    assert np.isfinite(smooth.sample(3)).all(axis=None)
    assert len(smooth.trajectories([10.5, 20.5])) == 2 * smooth.loadings_.shape[1]


def test_a_smooth_prior_may_find_nothing():
    table, hours = np.random.default_rng(0).uniform(size=(500, 3)), np.arange(500.0)
    model = create_hybrid(prior="gp").fit(table, times=hours)
    assert "nothing_hidden" in [finding.kind for finding in model.check()]
    assert np.isfinite(model.score_samples(table[:5], times=hours[:5])).all()


def test_noise_and_causes_may_have_different_families():
    model = (
        create_hybrid(noise="student", prior="laplace", draws=10)
        .fit(simulate_clinic(500)[0])
        .posterior_
    )
    laplace = load_mixture_table("laplace").sd[1]
    assert (
        model.summary["shape_sd"].to_numpy()[model.pooled("factor_shape")[:, 0]] == laplace
    ).all()
    assert (
        not (model.summary["shape_sd"].to_numpy()[model.pooled("noise_shape")] == laplace)
        .all(axis=2)
        .any()
    )


def test_the_result_does_not_depend_on_n_jobs():
    one, two = (create_hybrid(n_jobs=n, draws=15).fit(simulate_clinic(300)[0]) for n in (1, 2))
    assert one.posterior_.draws.identical(two.posterior_.draws)


@pytest.mark.parametrize("shape", [(200, 4), (6, 8), (3, 2)])
def test_pure_noise_gives_no_confident_link(shape):
    model = create_hybrid().fit(np.random.default_rng(1).normal(size=shape))
    assert model.edge_probability_.to_numpy().max() < 0.9
    assert model.confounding_probability_.to_numpy().max() < 0.9
    assert np.isfinite(model.sample(5)).all(axis=None)


@pytest.mark.parametrize(
    ("options", "per_row", "message"),
    [
        ({"n_hidden": -1}, {}, "n_hidden"),
        ({"prior": "cauchy"}, {}, "prior"),
        ({"mechanism": "cubic"}, {}, "mechanism"),
        ({"temperature": 0.5}, {}, "temperature"),
        ({"column_types": {"dose": "fuzzy"}}, {}, "fuzzy"),
        ({"prior": "gp"}, {}, "times"),
        ({}, {"times": np.arange(50)}, "would ignore"),
    ],
)
def test_bad_options_are_named(options, per_row, message):
    with pytest.raises(ValueError, match=message):
        create_hybrid(**options).fit(simulate_clinic(50)[0], **per_row)


def test_too_many_variables_are_refused():
    with pytest.raises(ValueError, match=r"301 variables.*limit with hidden causes is 300"):
        create_hybrid().fit(np.random.default_rng(0).normal(size=(20, 301)))


@pytest.mark.parametrize("variable_count", [4, 9])
def test_lagged_edge_is_found_beside_a_hidden_cause(variable_count):
    rng, hours = np.random.default_rng(0), np.arange(600)
    latent = rng.laplace(size=600)
    values = rng.laplace(size=(600, variable_count)) + latent[:, None]
    values[1:, 1] += 0.7 * values[:-1, 0]
    rows = rng.permutation(np.delete(hours, 300))
    model = create_hybrid(max_lag=1, draws=20).fit(values[rows], times=hours[rows])
    assert (0, 1, 1) in set(map(tuple, model.edges()[["source", "target", "lag"]].to_numpy()))
    assert (model.edges().lag == 1).all()
    assert abs(np.corrcoef(model.scores_["hidden1"].sort_index(), latent[rows])[0, 1]) > 0.8
