"""Tables that break the model: the temperature and the column screening limit overconfidence."""

import numpy as np
import pandas as pd
import pytest
from dag_fits import fit_dag, get_edges_above, get_finding_kinds
from hypothesis import given
from hypothesis import strategies as st

import slimbayes as sb
from slimbayes.dag.misspecification import compute_temperature


def count_confident_false_edges(model, problem):
    return int(((model.edge_probability_ > 0.95) & (problem.weights == 0)).to_numpy().sum())


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("noise", ["normal", "laplace"])
def test_binary_treatment_works_as_a_cause(seed, noise):
    rng = np.random.default_rng(seed)
    treated = rng.integers(2, size=1000)
    outcome = 2.5 * treated + getattr(rng, noise)(size=1000)
    model = fit_dag(
        {"treated": treated, "outcome": outcome, "later": outcome + rng.laplace(size=1000)},
        draws=600,
    )
    assert model.edge_probability_.loc["treated", "outcome"] == pytest.approx(0.5, abs=0.1)
    assert model.edges().set_index("source").weight.get("treated", 2.5) == pytest.approx(
        2.5, abs=0.3
    )


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("noise", ["normal", "uniform"])
def test_binary_effect_is_not_taken_for_a_cause(seed, noise):
    rng = np.random.default_rng(seed)
    dose = getattr(rng, noise)(size=1000)
    model = fit_dag(
        {"dose": dose, "died": (dose - dose.mean()) / dose.std() + rng.normal(size=1000) > 0}
    )
    assert model.edge_probability_.loc["died", "dose"] < 0.9


@pytest.mark.parametrize(
    "coarsen",
    [
        lambda x: np.clip(np.round(1.2 * x), -2, 2),
        lambda x: np.maximum(x, x.quantile(0.4)),
    ],
    ids=["five-point ratings", "detection floor"],
)
def test_ties_are_no_evidence_of_direction(coarsen):
    rng = np.random.default_rng(0)
    x = pd.Series(rng.exponential(size=2000))
    y = x + rng.normal(size=2000)
    for table in ({"x": coarsen(x - 1), "y": y}, {"x": x, "y": coarsen(y / 1.4)}):
        edge = fit_dag(table).edges().iloc[0]
        assert edge.probability == pytest.approx(0.5, abs=0.1)
        assert not edge.direction_known


@pytest.mark.parametrize("seed", range(3))
def test_detection_limit_on_a_tenth_of_a_column_decides_no_direction(seed):
    rng = np.random.default_rng(seed)
    x = rng.normal(size=1500)
    y = x + rng.normal(size=1500)
    for table in ({"x": x.clip(min=-1.28), "y": y}, {"x": x, "y": y.clip(min=-1.81)}):
        edge = fit_dag(table).edges().iloc[0]
        assert edge.probability == pytest.approx(0.5, abs=0.1)
        assert not edge.direction_known


@pytest.mark.parametrize("seed", range(3))
def test_truncated_column_decides_no_direction(seed):
    rng = np.random.default_rng(seed)
    x = rng.normal(size=3000)
    table = pd.DataFrame({"x": x, "y": x + rng.normal(size=3000)})
    model = fit_dag(table.query("y > -0.5"))
    assert "truncated_columns" in get_finding_kinds(model)
    assert model.edges().probability.item() < 0.65
    assert not model.edges().direction_known.item()


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("column", ["x", "y"])
def test_isolated_cell_decides_no_direction(seed, column):
    rng = np.random.default_rng(seed)
    x = rng.normal(size=500)
    table = pd.DataFrame({"x": x, "y": x + rng.normal(size=500)})
    table.loc[7, column] = 6.5 * table[column].std()
    edge = fit_dag(table).edges().iloc[0]
    assert edge.probability < 0.8
    assert not edge.direction_known


@pytest.mark.parametrize("seed", range(3))
def test_near_deterministic_links_get_no_false_edges(seed):
    rng = np.random.default_rng(seed)
    hub = rng.uniform(-2, 2, 600)
    means = {"a": np.tanh(2 * hub), "b": hub**2, "c": np.sin(2 * hub), "d": np.abs(hub - 0.7)}
    children = {name: mean + 0.02 * rng.normal(size=600) for name, mean in means.items()}
    model = fit_dag({"hub": hub, **children})
    assert get_edges_above(model) == {("hub", name) for name in means}


@pytest.fixture(scope="module")
def saturating_pair():
    rng = np.random.default_rng(0)
    x = rng.uniform(0, 3, 1500)
    return pd.DataFrame({"x": x, "y": np.exp(-2 * x) + 0.05 * rng.normal(size=1500)})


def test_linear_fit_of_a_curve_is_tempered_and_its_draws_agree(saturating_pair):
    model = fit_dag(saturating_pair, mechanism="linear", draws=400)
    probability = model.edge_probability_
    assert model.temperature_ > 10
    assert probability.loc["y", "x"] < 0.9
    assert probability.to_numpy().sum() > 0.99
    paths = model.effects(0).set_index(["source", "target"]).probability
    assert paths["x", "y"] == pytest.approx(probability.loc["x", "y"], abs=0.08)
    [note] = (finding for finding in model.check() if finding.kind == "discounted")
    assert f"temperature {model.temperature_:.3g}" in note.message


def test_adaptive_fit_of_a_curve_has_a_lower_temperature_and_the_right_direction(saturating_pair):
    model = fit_dag(saturating_pair)
    assert model.temperature_ < fit_dag(saturating_pair, mechanism="linear").temperature_ / 3
    assert model.edge_probability_.loc["x", "y"] > 0.95


def test_given_temperature_is_used_and_1_gives_no_note(saturating_pair):
    plain, tempered = (fit_dag(saturating_pair, temperature=value) for value in (1, 20))
    assert (plain.temperature_, tempered.temperature_) == (1, 20)
    assert "discounted" in get_finding_kinds(tempered) - get_finding_kinds(plain)


@pytest.mark.parametrize("seed", range(4))
def test_well_specified_linear_table_is_not_tempered(seed):
    assert fit_dag(sb.simulate.dag(8, 500, random_state=seed).data).temperature_ == 1


@pytest.mark.filterwarnings("ignore::slimbayes.ConvergenceWarning")
@pytest.mark.parametrize("missing", [0, 0.05])
def test_temperature_does_not_depend_on_the_seed_or_the_chains(missing):
    table = sb.simulate.dag(4, 300, mechanism="additive", missing=missing, random_state=0).data
    first, second = (fit_dag(table, random_state=k, chains=k, draws=8) for k in (1, 2))
    assert first.temperature_ == second.temperature_ > 1


@given(st.integers(20, 10**7), st.floats(1, 50), st.floats(0, 2), st.floats(0, 2))
def test_temperature_grows_with_the_misspecification(rows, autocorrelation, misfit, dependence):
    temperature = compute_temperature(rows, autocorrelation, misfit, dependence)
    assert compute_temperature(rows, autocorrelation, 0, 0) == autocorrelation <= temperature
    assert compute_temperature(rows, autocorrelation, misfit + 0.01, dependence) >= temperature
    assert compute_temperature(rows, autocorrelation, misfit, dependence + 0.01) >= temperature
    assert compute_temperature(rows, autocorrelation, misfit + 0.01, dependence) > autocorrelation


def test_one_curved_edge_costs_the_others_nothing():
    problem = sb.simulate.dag(10, 1000, noise="laplace", random_state=0)
    rng = np.random.default_rng(0)
    x = rng.uniform(0, 3, 1000)
    table = problem.data.assign(x=x, y=np.exp(-2 * x) + 0.05 * rng.normal(size=1000))
    alone, beside = fit_dag(problem.data).edge_probability_, fit_dag(table).edge_probability_
    assert (beside.loc[alone.index, alone.columns] - alone).abs().max(axis=None) < 0.2


def test_correlated_rows_make_no_edges():
    series = np.random.default_rng(0).laplace(size=(1000, 8))
    for row in range(1, 1000):
        series[row] += 0.95 * series[row - 1]
    model = fit_dag(series)
    assert model.edges().empty
    assert "effective_rows" in get_finding_kinds(model)


def test_sorted_table_loses_no_evidence():
    table = sb.simulate.dag(8, 500, noise="laplace", random_state=1).data
    plain, ordered = fit_dag(table), fit_dag(table.sort_values(table.columns[0]))
    assert (plain.edge_probability_ - ordered.edge_probability_).abs().max(axis=None) < 0.15
    assert "effective_rows" not in get_finding_kinds(ordered)


@pytest.mark.parametrize("cells", [np.s_[7, 2], np.s_[7, :]], ids=["cell", "row"])
def test_outliers_barely_change_the_result(cells):
    table = sb.simulate.dag(8, 500, noise="laplace", random_state=1).data
    contaminated = table.copy()
    contaminated.iloc[cells] *= 300
    with pytest.warns(sb.DataWarning):
        moved = fit_dag(contaminated).edge_probability_ - fit_dag(table).edge_probability_
    assert moved.abs().max(axis=None) < 0.2


def test_units_and_column_order_do_not_matter():
    table = sb.simulate.dag(6, 500, noise="exponential", random_state=1).data
    units = pd.Series([1e8, -1e-8, 3, 1, -1, 50], table.columns)
    plain, changed = fit_dag(table), fit_dag(((table + 7) * units).iloc[:, ::-1])
    assert (plain.edge_probability_ - changed.edge_probability_).abs().max(axis=None) < 0.1
    restored = changed.weights_.mul(units, axis=0).div(units, axis=1)
    assert (restored - plain.weights_).abs().max(axis=None) < 0.02


@pytest.mark.filterwarnings("ignore::slimbayes.ConvergenceWarning")
def test_more_variables_than_rows_gives_wide_uncertainty():
    problem = sb.simulate.dag(40, 20, edges_per_variable=1, random_state=0)
    model = sb.DAG(random_state=0, draws=150).fit(problem.data)
    assert count_confident_false_edges(model, problem) == 0
    assert model.edge_probability_.to_numpy().sum() > 5


@pytest.mark.parametrize("seed", range(3))
def test_pure_noise_has_no_structure(seed):
    model = fit_dag(np.random.default_rng(seed).laplace(size=(300, 15)))
    assert model.edges().empty
    assert model.effects().empty
    assert model.sample(3).shape == (3, 15)
    assert "No structure found" in " ".join(map(str, model.check()))


def test_sachs_cells_in_their_raw_units(shared_data):
    cells = pd.read_csv(shared_data / "sachs/data.csv").head(1755)
    model = sb.DAG(random_state=0).fit(cells, groups="condition")
    counts = model.against(pd.read_csv(shared_data / "sachs/edges_sachs17.csv")).counts
    assert model.converged_
    assert counts["right"] >= 6
    assert counts["false"] <= 2
