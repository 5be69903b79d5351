import networkx as nx
import numpy as np
import pandas as pd
import pytest
from dag_fits import get_edges_above
from hypothesis import given, settings
from hypothesis import strategies as st

import slimbayes as sb
from slimbayes.dag.total_effects import fill_total_effects


def fit_dag(table, groups=None, interventions=None, **options):
    model = sb.DAG(random_state=0, **options)
    return model.fit(table, groups=groups, interventions=interventions)


def simulate_chain(draw="laplace", rows=800, seed=0):
    """a -> b -> c with weights 2 and -0.75, and a lone d."""
    noise = getattr(np.random.default_rng(seed), draw)(size=(4, rows))
    b = 2 * noise[0] + 2 * noise[1] + 10
    return pd.DataFrame({"a": noise[0], "b": b, "c": 2 * noise[2] - 0.75 * b, "d": noise[3]})


@pytest.fixture(scope="module")
def chain():
    return fit_dag(simulate_chain())


@pytest.mark.parametrize("draw", ["laplace", "uniform", "exponential", "gumbel"])
def test_directions_are_found_under_any_noise(draw):
    model = fit_dag(simulate_chain(draw))
    assert model.converged_
    assert get_edges_above(model, 0.9) == get_edges_above(model) == {("a", "b"), ("b", "c")}
    assert model.edges().direction_known.all()


def test_weights_are_in_the_data_units(chain):
    edges = chain.edges(level=0.999).set_index(["source", "target"])
    for edge, truth in {("a", "b"): 2, ("b", "c"): -0.75}.items():
        assert edges.lower[edge] < truth < edges.upper[edge] < truth + 0.4
        assert chain.weights_.loc[edge] == pytest.approx(edges.weight[edge], rel=0.01)
    assert [name for name in chain.order_ if name != "d"] == ["a", "b", "c"]


def test_weights_under_light_tails_beat_least_squares():
    table = simulate_chain("uniform")
    edge = fit_dag(table).edges().set_index("target").loc["b"]
    least_squares = fit_dag(table, noise="gaussian", order=list("abcd")).edges().set_index("target")
    assert edge.upper - edge.lower < 0.7 * (least_squares.upper - least_squares.lower)["b"]


def test_total_effect_is_the_product_along_the_path(chain):
    effects = chain.effects(level=0.999).set_index(["source", "target"])
    assert set(effects.index) == {("a", "b"), ("b", "c"), ("a", "c")}
    assert effects.lower["a", "c"] < -1.5 < effects.upper["a", "c"]
    assert chain.effects(source="a", target=["c"]).effect.item() == effects.effect["a", "c"]


@given(st.integers(0, 10**6), st.integers(2, 7))
def test_path_sums_equal_the_matrix_inverse(seed, size):
    rng = np.random.default_rng(seed)
    shuffle = rng.permutation(size)
    weights = np.triu(rng.normal(size=(size, size)) * (rng.random((size, size)) < 0.6), 1)
    weights = weights[np.ix_(shuffle, shuffle)]
    source, target = (end.ravel() for end in np.indices((size, size)))
    effects = np.zeros((1, size, size), np.float32)
    fill_total_effects(weights.reshape(1, -1).astype("f"), source, target, np.arange(size), effects)
    expected = np.linalg.inv(np.eye(size) - weights) - np.eye(size)
    np.testing.assert_allclose(effects[0].T, expected, atol=1e-4)


def test_setting_a_variable_moves_only_its_effects(chain):
    natural, forced = chain.sample(4000), chain.sample(4000, do={"b": 30})
    np.testing.assert_allclose(natural.cov(), simulate_chain().cov(), rtol=0.15, atol=0.3)
    assert (forced.b == 30).all()
    assert forced.c.mean() == pytest.approx(-22.5, abs=1.5)
    assert forced.a.mean() == pytest.approx(natural.a.mean(), abs=0.2)


def test_graph_is_acyclic_and_keeps_isolated_nodes():
    graph = fit_dag(simulate_chain("normal", rows=30)).to_networkx(min_probability=0)
    assert nx.is_directed_acyclic_graph(graph)
    assert set(fit_dag(simulate_chain()).to_networkx()) == set("abcd")


def test_same_seed_gives_the_same_draws_on_any_number_of_threads():
    table = sb.simulate.dag(12, 300, random_state=0).data
    serial, threaded = (fit_dag(table, n_jobs=jobs).posterior_.draws for jobs in (1, 4))
    assert serial.equals(threaded)
    assert not np.array_equal(*serial.noise_sd[:2])
    assert not sb.DAG(random_state=1).fit(table).posterior_.draws.equals(serial)


@pytest.mark.filterwarnings("ignore::slimbayes.ConvergenceWarning")
@settings(max_examples=5)
@given(st.integers(0, 10**6))
def test_constraints_hold_in_every_draw(seed):
    rng = np.random.default_rng(seed)
    w, x, y, z = rng.permutation(list("abcd"))
    constraints = {"required": [(w, y)], "forbidden": [(y, z), (z, y)], "tiers": [[w, x], [y, z]]}
    probability = fit_dag(simulate_chain(rows=200), draws=40, **constraints).edge_probability_
    assert probability.loc[w, y] == 1
    assert probability.loc[y, z] == probability.loc[z, y] == 0
    assert (probability.loc[[y, z], [w, x]] == 0).all(axis=None)


def test_edge_prior_sets_the_odds_of_equivalent_graphs():
    prior = pd.DataFrame({"source": ["a", "b"], "target": ["b", "a"], "probability": [0.2, 0.5]})
    table = simulate_chain("normal")[["a", "b"]]
    probability = fit_dag(table, noise="gaussian", edge_prior=prior, draws=500).edge_probability_
    assert probability.loc["b", "a"] == pytest.approx(0.8, abs=0.03)


def test_fixed_order_and_structure():
    table = simulate_chain()
    assert get_edges_above(fit_dag(table, order=list("dabc"))) == {("a", "b"), ("b", "c")}
    assert get_edges_above(fit_dag(table, order=list("cbad"))) >= {("c", "b"), ("b", "a")}
    given_graph = fit_dag(table, structure=[("a", "c"), ("d", "a")])
    assert (
        get_edges_above(given_graph, 0)
        == get_edges_above(given_graph, 0.999)
        == {("a", "c"), ("d", "a")}
    )


def test_order_and_tiers_of_one_variable_each_agree():
    table = sb.simulate.dag(6, 60, noise="laplace", random_state=2).data
    by_order = fit_dag(table, order=list(table), draws=400).edge_probability_
    by_tiers = fit_dag(table, tiers=[[name] for name in table], draws=400).edge_probability_
    assert ((by_tiers > 0.1) & (by_tiers < 0.9)).any(axis=None)
    assert (by_order - by_tiers).abs().max(axis=None) < 0.05


def test_gaussian_noise_identifies_only_compelled_edges():
    rng = np.random.default_rng(0)
    hub, first, second = rng.normal(size=(3, 1500))
    leaves = {f"leaf{k}": hub + rng.normal(size=1500) for k in range(12)}
    collider = first + second + rng.normal(size=1500)
    table = pd.DataFrame({"hub": hub, **leaves, "p": first, "q": second, "collider": collider})
    table["below"] = collider + rng.normal(size=1500)
    edges = fit_dag(table, noise="gaussian").edges(0.9).set_index("target")
    assert edges.probability[list(leaves)].mean() == pytest.approx(12 / 13, abs=0.02)
    assert not edges.direction_known[list(leaves)].any()
    assert edges.direction_known[["collider", "below"]].all()


def simulate_experiment():
    """Gaussian noise, with b set from outside in half of the rows."""
    rng = np.random.default_rng(1)
    a, e, f = rng.normal(size=(3, 600))
    set_b = np.arange(600) >= 300
    b = np.where(set_b, rng.normal(3, 1, 600), a + e)
    return pd.DataFrame({"a": a, "b": b, "c": b + f}), set_b


def test_experiment_identifies_directions_under_gaussian_noise():
    table, set_b = simulate_experiment()
    mask = pd.DataFrame({"a": False, "b": set_b, "c": False})
    by_group = fit_dag(table, np.where(set_b, "drug", "none"), {"drug": ["b"]})
    for model in (fit_dag(table, interventions=mask), by_group):
        assert get_edges_above(model, 0.9) == {("a", "b"), ("b", "c")}
    assert by_group.shifts()[["target", "role"]].to_numpy().tolist() == [["b", "target"]]


def test_variable_that_is_always_set_has_no_parents():
    table, _ = simulate_experiment()
    model = fit_dag(table, interventions=pd.DataFrame({"a": False, "b": [True] * 600, "c": False}))
    assert (model.edge_probability_["b"] == 0).all()
    assert model.converged_
    assert ("b", "c") in get_edges_above(model)


def test_group_shift_is_reported_and_makes_no_edge():
    table, batch = simulate_chain(), np.repeat(["early", "late"], [500, 300])
    table.loc[batch == "late", ["a", "d"]] += [0, 4]
    table.loc[batch == "late", "c"] += 6
    model = fit_dag(table, batch)
    assert get_edges_above(model) == {("a", "b"), ("b", "c")}
    shifts = model.shifts().set_index(["group", "target"])["shift"].to_dict()
    assert shifts == pytest.approx({("late", "c"): 6, ("late", "d"): 4}, abs=0.5)
    assert model.sample(2000, group="late").d.mean() == pytest.approx(4, abs=0.3)


def test_missing_cells_beat_dropping_rows():
    wrong = np.zeros(2)
    for seed in range(2):
        problem = sb.simulate.dag(12, 400, missing=0.15, random_state=seed)
        tables = problem.data, problem.data.dropna()
        wrong += [problem.wrong_edges(fit_dag(table).edge_probability_) for table in tables]
    assert wrong[0] <= wrong[1] / 2


def test_missing_cells_widen_intervals():
    table = simulate_chain()
    incomplete = table.assign(a=table.a.where(np.arange(800) < 200))
    widths = [
        fit_dag(each, draws=draws).edges().set_index("source").eval("upper - lower")
        for each, draws in ((table, 1000), (incomplete, 300))
    ]
    assert widths[1]["a"] > 1.3 * widths[0]["a"]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"noise": "cauchy"}, "noise must be one of"),
        ({"search": "order"}, "search must be one of"),
        ({"mechanism": "spline"}, "mechanism must be one of"),
        ({"temperature": 0.5}, "temperature must be"),
        ({"temperature": "high"}, "temperature must be"),
        ({"chains": 0}, "chains must be"),
        ({"draws": 1.5}, "draws must be"),
    ],
)
def test_bad_option_is_named(options, message):
    with pytest.raises(ValueError, match=message):
        sb.DAG(**options).fit(simulate_chain())


def test_too_few_draws_warn_with_figures_and_remedy():
    with pytest.warns(sb.ConvergenceWarning, match="R-hat.*draws="):
        assert not fit_dag(simulate_chain(), draws=10).converged_


def test_edge_undetectable_in_the_search_subsample_is_found():
    problem = sb.simulate.dag(5, 120_000, noise="laplace", random_state=0)
    weak = 0.02 * problem.data["x1"] + np.random.default_rng(0).laplace(size=120_000)
    model = sb.DAG(random_state=0).fit(problem.data.assign(weak=weak))
    assert problem.wrong_edges(model.edge_probability_.drop(index="weak", columns="weak")) == 0
    assert model.edge_probability_.loc["x1", "weak"] > 0.9
