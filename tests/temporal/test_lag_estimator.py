"""`DAG` with `max_lag`, `times` and `series`."""

import numpy as np
import pandas as pd
import pytest
from lag_fits import EDGES, KEYS, WEIGHTS, draw_autoregressions, fit_lags, list_edges, simulate_loop

import slimbayes as sb
from slimbayes.exceptions import DataWarning
from slimbayes.temporal import preparation

pytestmark = pytest.mark.filterwarnings(
    "ignore::slimbayes.exceptions.ModelWarning", "ignore::slimbayes.exceptions.ConvergenceWarning"
)


@pytest.fixture
def rng():
    return np.random.default_rng(0)


@pytest.fixture(scope="module")
def loop():
    return simulate_loop(np.random.default_rng(1), 600)


@pytest.fixture(scope="module")
def model(loop):
    return fit_lags(loop, KEYS)


def test_feedback_through_time_and_the_maximum_lag_are_learned(model):
    assert (list_edges(model), model.max_lag_) == (EDGES, 2)
    assert model.weights_.to_numpy() == pytest.approx(WEIGHTS.sum(axis=0), abs=0.1)
    assert ((model.edge_probability_ > 0.5) == WEIGHTS.any(axis=0)).all(axis=None)
    assert model.get_edge_probability(lag=2).loc["b", "a"] > 0.99
    assert model.against([("a", "b"), ("b", "c")]).counts["right"] == 2
    assert {(a, b, data["lag"]) for a, b, data in model.to_networkx().edges(data=True)} == EDGES


def test_effect_is_adjusted_for_lagged_parents(model):
    assert model.estimate_effect("b", "c", (0, 1))["effect"] == pytest.approx(0.8, abs=0.08)
    assert "a (t−1)" in model.get_adjustment_set("b", "c")


def test_saved_fit_gives_the_same_results(model, loop, tmp_path):
    model.save(tmp_path / "fit.nc")
    loaded = sb.load(tmp_path / "fit.nc")
    pd.testing.assert_frame_equal(loaded.edges(), model.edges())
    pd.testing.assert_frame_equal(loaded.forecast(loop, 2), model.forecast(loop, 2))
    assert "b (t−2) -> a" in loaded.to_datatree()["posterior"]["edge"]


@pytest.mark.parametrize("per_row", [KEYS, {"series": "subject"}], ids=["lags", "levels"])
def test_shuffled_rows_give_identical_draws(rng, per_row):
    table = simulate_loop(rng, 30, 8, level_sd=2).drop(columns=[] if "times" in per_row else "time")
    table.loc[rng.choice(len(table), 5), "a"] = np.nan
    first, second = (
        fit_lags(each, per_row, mechanism="linear", draws=20)
        for each in (table, table.sample(frac=1, random_state=0))
    )
    assert first.posterior_.draws.equals(second.posterior_.draws)


def test_no_lag_crosses_a_series_boundary(rng):
    """Each series starts with a value of b that equals the last a of the one before."""
    table = pd.DataFrame(rng.laplace(size=(600, 2)), columns=["a", "b"])
    table.loc[4::4, "b"] = 3 * table["a"].to_numpy()[3:-1:4]
    assert list_edges(fit_lags(table, max_lag=1, mechanism="linear")) == {("a", "b", 1)}
    per_row = {"series": np.arange(600) // 4}
    assert not list_edges(fit_lags(table, per_row, max_lag=1, noise="gaussian"), cross_only=True)


STEPS = np.arange(400)[:, None]
BASELINES = {
    "trend": lambda x: x + STEPS * [0.01, 0.03, -0.05, 0.02],
    "curved trend": lambda x: x + 20 * np.tanh((STEPS - [100, 150, 220, 300]) / 50),
    "spike each year": lambda x: x + 8.0 * (STEPS % 12 == 11) * [1, 2, 0.5, 1],
    "fractional period": lambda x: x + 5 * np.sin(STEPS / 3.3 + [0, 1, 2, 3]),
    "growth": lambda x: np.exp(0.03 * x + 0.2 * np.sin(STEPS * np.pi / 6) + 0.006 * STEPS),
    "unit roots": lambda x: (x + 0.1).cumsum(axis=0),
}


@pytest.mark.parametrize("name", BASELINES)
def test_nonstationary_series_get_only_their_true_cross_edge(rng, name):
    values = draw_autoregressions(rng, len(STEPS), 4)
    values[1:, 1] += 0.7 * values[:-1, 0]
    model = fit_lags(BASELINES[name](values), max_lag=3)
    assert {edge[:2] for edge in list_edges(model, cross_only=True)} == {(0, 1)}


def test_levels_of_subjects_give_no_edges(rng):
    values = np.repeat(rng.laplace(size=(100, 6)), 5, axis=0) + rng.laplace(0, 0.4, (500, 6))
    table = pd.DataFrame(values).add_prefix("x").assign(subject_id=np.arange(500) // 5 + 1001)
    assert fit_lags(table, {"series": "subject_id"}).edges().empty
    with pytest.warns(DataWarning, match="'subject_id'.*repeated, 100 in 500 rows.*series"):
        fit_lags(table, mechanism="linear", draws=4)


def test_short_panel_has_no_nickell_bias(rng):
    model = fit_lags(simulate_loop(rng, 8, 500, level_sd=3), KEYS, max_lag=2, mechanism="linear")
    assert list_edges(model) == EDGES
    assert model.weights_.to_numpy() == pytest.approx(WEIGHTS.sum(axis=0), abs=0.07)


def test_binary_treatment_in_a_panel_is_not_confounded_by_levels(rng):
    level, subject = rng.normal(size=150), np.repeat(np.arange(150), 6)
    dose = (level[subject] + rng.normal(size=900) > 0).astype(int)
    outcome = 3 * level[subject] + dose + rng.normal(size=900)
    table = pd.DataFrame({"dose": dose, "outcome": outcome, "site": subject % 7 + 0.5})
    with pytest.warns(DataWarning, match="'site' is constant within each series"):
        model = fit_lags(table, {"series": subject}, order=["dose", "outcome"], mechanism="linear")
    [edge] = model.edges(level=0.99).itertuples()
    assert 0.6 < edge.lower < 1 < edge.upper < 1.4


@pytest.mark.parametrize("fraction", [0.03, 0.2])
def test_absent_steps_and_missing_cells_leave_the_graph_unchanged(rng, loop, fraction):
    table = loop[rng.random(len(loop)) > fraction].copy()
    table.loc[rng.random(len(table)) < 0.05, "b"] = np.nan
    model = fit_lags(table, KEYS, max_lag=2, mechanism="linear", draws=100)
    assert list_edges(model) == EDGES
    [note] = [finding for finding in model.check() if finding.kind == "time_gaps"]
    assert ("gaps: 0 absent" in note.message) == (fraction < 0.1)


def test_nonlinear_lagged_edge_is_found(rng):
    values = draw_autoregressions(rng, 300, 2, 0.3)
    values[1:, 1] += 2 * np.cos(values[:-1, 0])
    model = fit_lags(values, max_lag=1, draws=40)
    [edge] = model.edges().query("source != target").itertuples()
    assert (edge.source, edge.target, edge.lag) == (0, 1, 1)
    assert edge.nonlinear_probability > 0.9
    low, high = (model.forecast([[x, 0]], 1)["mean"][1] for x in (np.pi, 0))
    assert high - low > 2


def test_experiments_and_groups_apply_with_lags(rng):
    table = pd.DataFrame(draw_autoregressions(rng, 600, 2), columns=["a", "b"])
    group = np.array(["control", "set", "control"]).repeat(200)
    table.loc[group == "set", "a"] = rng.normal(3, 1, 200)
    table["b"] = table["b"] + 0.7 * table["a"].shift(1, fill_value=0)
    per_row = {"groups": group, "interventions": {"set": ["a"]}}
    model = fit_lags(table, per_row, max_lag=2, mechanism="linear")
    certain = model.edges(0.95)[["source", "target", "lag"]].itertuples(index=False, name=None)
    assert set(certain) == {("a", "a", 1), ("b", "b", 1), ("a", "b", 1), ("a", "b", 2)}
    assert model.weights_.loc["a", "a"] == pytest.approx(0.5, abs=0.1)


def test_lagged_weight_may_differ_between_groups(rng):
    table = pd.DataFrame(rng.laplace(size=(600, 2)), columns=["a", "b"])
    is_late = np.arange(600) >= 300
    table["b"] += np.where(is_late, 1.0, 0.4) * table["a"].shift(1, fill_value=0)
    model = fit_lags(
        table,
        {"groups": np.where(is_late, "late", "early")},
        max_lag=1,
        mechanism="linear",
        draws=50,
    )
    edge = model.compare_groups("early", "late").iloc[0]
    assert (edge["source"], edge["target"], edge["lag"]) == ("a", "b", 1)
    assert edge["difference"] == pytest.approx(0.6, abs=0.15)
    late, early = (
        model.forecast(table[:1].assign(a=2.0), 1, groups=[label])["mean"][1]
        for label in ("late", "early")
    )
    assert late - early == pytest.approx(1.2, abs=0.35)


def test_constraints_name_lags(loop, model):
    options = {"required": [("c", "a", 2)], "forbidden": [("a", "b")], "tiers": [["b"], ["c"]]}
    constrained = fit_lags(loop, KEYS, max_lag=2, mechanism="linear", draws=20, **options)
    assert constrained.get_edge_probability(2).loc["c", "a"] == 1
    assert constrained.edge_probability_.loc["a", "b"] == 0
    assert constrained.edge_probability_.loc["c", "b"] == 0
    for structure in (model.edges(), model.to_networkx()):
        fixed = fit_lags(loop, KEYS, max_lag=2, structure=structure, draws=4)
        assert ((fixed.edge_probability_ == 1) == WEIGHTS.any(axis=0)).all(axis=None)
        assert list_edges(fixed) == EDGES


def simulate_held_series(rng, count):
    """Independent random walks that move in 30% of the steps, and all more in one period."""
    volatility = np.where(np.arange(1000) > 900, 6.0, 1.0)[:, None]
    steps = rng.normal(size=(1000, count)) * volatility * (rng.random((1000, count)) < 0.3)
    return pd.DataFrame(steps.cumsum(axis=0))


def test_held_series_with_shared_volatility_get_no_edge(rng, monkeypatch):
    table = simulate_held_series(rng, 8)
    model = fit_lags(table, max_lag=1, draws=30)
    assert "held_values" in {finding.kind for finding in model.check()}
    assert not list_edges(model, cross_only=True)
    monkeypatch.setattr(preparation, "estimate_sandwich_ratio", lambda *_: 1.0)
    assert list_edges(fit_lags(table, max_lag=1, draws=30), cross_only=True)


def test_rounded_series_are_not_taken_as_held(rng):
    table = pd.DataFrame(draw_autoregressions(rng, 300, 8) / 2).round() + 0.25
    assert (table.diff() == 0).mean().min() > 0.25
    model = fit_lags(table, max_lag=1, noise="student", draws=4, column_types="continuous")
    assert "held_values" not in {finding.kind for finding in model.check()}


def test_few_incomplete_windows_are_left_out(loop):
    table = loop[["a", "b", "c"]].copy()
    table.loc[300, "a"] = np.nan
    changed = table.copy()
    changed.loc[300, "b"] = 0.0  # a cell that enters only the windows with the missing one
    first, second = (fit_lags(each, max_lag=2, draws=50) for each in (table, changed))
    assert list_edges(first) == EDGES
    assert first.weights_.to_numpy() == pytest.approx(second.weights_.to_numpy(), abs=1e-3)


@pytest.mark.parametrize(
    ("change", "options", "message"),
    [
        (lambda t: t.assign(time=t.time + 0.4 * (t.time > 7)), {}, r"grid.*from 7.*to 8\.4"),
        (lambda t: t.assign(time=t.time // 2), {}, "time 0.* occurs in both.*series"),
        (lambda t: t.assign(subject=t.time // 3), {"max_lag": 2}, "needs 10 rows"),
        (lambda t: t.assign(age=t.time / 12 + 40), {}, "Nothing is left of 'age'"),
        (lambda t: t, {"max_lag": -1}, "max_lag must be a whole number"),
        (lambda t: t, {"max_lag": 5000}, "limits for a fit over time"),
        (lambda t: t, {"search": "factor"}, "takes no max_lag"),
        (lambda t: t, {"max_lag": 1, "required": [("a", "b", 2)]}, "at lag 2"),
        (lambda t: t, {"required": [("a", "b", 1)], "tiers": [["b"], ["a"]]}, "both required"),
    ],
)
def test_invalid_input_is_refused_by_cause(loop, change, options, message):
    with pytest.raises(ValueError, match=message):
        fit_lags(change(loop), KEYS, **options)


def test_results_over_time_need_a_fit_over_time(loop, model):
    static = fit_lags(loop[["a", "b"]], mechanism="linear", draws=4)
    with pytest.raises(ValueError, match="forecast needs a fit over time"):
        static.forecast(loop, 2)
    with pytest.raises(ValueError, match="from 0 to max_lag, which is 2"):
        model.get_edge_probability(lag=3)
    assert "lag" not in static.edges()
