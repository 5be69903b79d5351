"""What a default fit learns from non-linear and skewed tables, and what it keeps of them."""

from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
from dag_fits import discretize, fit_dag, get_edges_above, get_finding_kinds

import slimbayes as sb
from slimbayes.dag.sampler import GraphSampler

pytestmark = pytest.mark.filterwarnings("ignore::slimbayes.ConvergenceWarning")


@pytest.mark.parametrize("variable_count", [2, 6, 16])
@pytest.mark.parametrize("seed", range(2))
def test_u_shape_without_correlation_is_found(variable_count, seed):
    table = pd.DataFrame(np.random.default_rng(seed).normal(size=(500, variable_count)))
    table[1] += 1.5 * np.abs(table[0])
    model = fit_dag(table)
    assert get_edges_above(model) == get_edges_above(model, 0.9) == {(0, 1)}
    edge = model.edges(level=0.999).iloc[0]
    assert edge.nonlinear_probability > 0.95
    assert edge.direction_known
    assert edge.lower < 1.5 * np.sign(table[0]).mean() < edge.upper


@pytest.mark.parametrize("seed", range(2))
def test_parent_that_changes_only_the_scale_is_found(seed):
    x, noise = np.random.default_rng(seed).normal(size=(2, 800))
    edge = fit_dag({"x": x, "y": np.exp(np.tanh(x)) * noise}).edges().iloc[0]
    assert (edge.source, edge.target) == ("x", "y")
    assert edge.heteroscedastic_probability > 0.95
    assert edge.nonlinear_probability < 0.5


def test_pure_interaction_is_found():
    a, b, noise = np.random.default_rng(0).normal(size=(3, 800))
    model = fit_dag({"a": a, "b": b, "c": 2 * np.tanh(a) * np.tanh(b) + 0.5 * noise})
    assert get_edges_above(model) == {("a", "c"), ("b", "c")}


@pytest.mark.parametrize("variable_count", [3, 8])
@pytest.mark.parametrize("noise", ["laplace", "exponential", "uniform"])
def test_linear_form_wins_where_it_is_true(variable_count, noise):
    problem = sb.simulate.dag(
        variable_count, 600, edges_per_variable=1, noise=noise, random_state=0
    )
    adaptive, linear = (fit_dag(problem.data, mechanism=m) for m in ("adaptive", "linear"))
    edges = adaptive.edges()
    assert problem.wrong_edges(adaptive.edge_probability_) == 0
    assert edges[["nonlinear_probability", "heteroscedastic_probability"]].max(axis=None) < 0.5
    assert (adaptive.edge_probability_ - linear.edge_probability_).abs().max(axis=None) < 0.15
    assert (adaptive.weights_ - linear.weights_).abs().max(axis=None) < 0.03


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("mechanism", ["linear", "additive"])
def test_skewed_positive_table_gives_about_the_same_graph_raw_as_logged(mechanism, seed):
    table = sb.simulate.dag(5, 500, mechanism=mechanism, noise="laplace", random_state=seed).data
    raw, logged = (fit_dag(np.exp(0.7 * table), log=log) for log in (False, True))
    assert "logged_columns" in get_finding_kinds(raw)
    assert (raw.edge_probability_ - logged.edge_probability_).abs().max(axis=None) < 0.3


@pytest.fixture(scope="module")
def curved_table():
    """Has every form of mechanism, a logarithm, levels, groups and missing cells."""
    rng = np.random.default_rng(0)
    a, b, first_noise, second_noise = rng.normal(size=(4, 400))
    c = np.sin(a) * b + a**2 + 0.3 * np.exp(0.4 * b) * first_noise
    table = pd.DataFrame({"a": a, "b": b, "c": c, "d": np.exp(b + 0.6 * second_noise)})
    table["region"] = discretize(rng, a, "categorical")
    table["batch"] = np.repeat(["first", "second"], 200)
    table.loc[200:, "c"] += 1
    return table.assign(b=table.b.mask(rng.random(400) < 0.02))


@pytest.fixture(scope="module")
def curved_model(curved_table):
    return fit_dag(curved_table, groups="batch", draws=30)


def test_saved_fit_with_mechanisms_gives_the_same_results(curved_table, curved_model, tmp_path):
    curved_model.save(tmp_path / "fit.nc")
    loaded, rows = sb.load(tmp_path / "fit.nc"), curved_table.head(60)
    assert loaded.posterior_.has_mechanisms
    assert loaded.temperature_ == curved_model.temperature_
    assert loaded.check() == curved_model.check()
    for compute_result in (
        sb.DAG.edges,
        sb.DAG.shifts,
        lambda model: model.sample(50, do={"a": 1}),
        lambda model: model.estimate_effect("a", "c"),
        lambda model: pd.Series(model.score_samples(rows)),
    ):
        assert compute_result(loaded).equals(compute_result(curved_model))


def test_threads_do_not_change_a_fit_with_mechanisms(curved_table, curved_model):
    threaded = fit_dag(curved_table, groups="batch", draws=30, n_jobs=2).posterior_
    assert threaded.draws.equals(curved_model.posterior_.draws)
    assert threaded.summary.equals(curved_model.posterior_.summary)


@pytest.mark.filterwarnings("ignore::slimbayes.DataWarning")
@pytest.mark.filterwarnings("ignore::slimbayes.exceptions.ModelWarning")
@pytest.mark.parametrize("seed", range(4))
@pytest.mark.parametrize("curvature", [0, 1])
def test_nearly_collinear_parents_give_finite_weights_with_the_right_sum(seed, curvature):
    a, difference, noise = np.random.default_rng(seed).laplace(size=(3, 500))
    y = 2 * a + curvature * np.cos(a) + noise
    table = {"a": a, "b": a + 1e-4 * difference, "y": y}
    model = fit_dag(table, structure=[("a", "y"), ("b", "y")])
    weights = model.weights_.loc[["a", "b"], "y"]
    assert weights.abs().max() < 2e3  # 4 standard errors of least squares
    assert weights.sum() == pytest.approx(2, abs=0.2)
    assert np.isfinite(model.score_samples(pd.DataFrame(table))).all()


@pytest.mark.parametrize("quantity", ["noise_sd", "intercept"])
def test_convergence_covers_the_noise_sd_and_the_intercept(monkeypatch, quantity):
    table, diagnose = sb.simulate.dag(3, 300, random_state=0).data, GraphSampler.diagnose
    assert fit_dag(table, draws=300).converged_

    def diagnose_separated_chains(sampler, states, draws):
        shifted = [draw | {quantity: draw[quantity] + [0.2, 0, 0]} for draw in draws[0]]
        return diagnose(sampler, states, [shifted, *draws[1:]])

    monkeypatch.setattr(GraphSampler, "diagnose", diagnose_separated_chains)
    model = fit_dag(table, draws=300)
    assert not model.converged_
    assert replace(model.diagnostics_, rhat=1.0, ess=np.inf).converged
