"""The default `DAG` allows for a hidden cause where the residuals point to one, and only there."""

import numpy as np
import pandas as pd
import pytest

import slimbayes as sb
from slimbayes.dag import confounding
from slimbayes.dag.confounding import ConfoundingEvidence, can_model_latents, detect_confounding
from slimbayes.dag.target import build_target
from slimbayes.dag.working_data import ModelOptions
from slimbayes.data.constraints import build_edge_constraints
from slimbayes.data.preprocessing import prepare_dataset
from slimbayes.hybrid.dense_search import DenseSearch
from slimbayes.hybrid.dense_target import find_dense_fit
from slimbayes.hybrid.pilot import LatentPilot
from slimbayes.mcmc.driver import Settings

pytestmark = [
    pytest.mark.filterwarnings("ignore::slimbayes.ConvergenceWarning"),
    pytest.mark.filterwarnings("ignore::slimbayes.ModelWarning"),
]


def create_dag(**options):
    return sb.DAG(random_state=0, n_jobs=1, chains=2, draws=50, **options)


def simulate_confounded_table(row_count=2000):
    """a, b and c share a hidden cause, and u -> v is a true edge."""
    latent, *noise = np.random.default_rng(0).laplace(size=(6, row_count))
    table = pd.DataFrame(np.transpose(noise), columns=list("abcuv"))
    table[["a", "b", "c"]] += latent[:, None]
    return table.assign(v=table.v + table.u)


def run_test(table):
    schema, dataset, _ = prepare_dataset(table, kind="network", log=False)
    probability = np.where(np.eye(table.shape[1]), 0, np.nan)
    options = ModelOptions("adaptive", True, None)
    return detect_confounding(
        build_target(schema, dataset, probability, options, Settings(0, n_jobs=1))
    )


def get_finding(model):
    return next((each for each in model.check() if each.kind == "hidden_cause"), None)


@pytest.fixture(scope="module")
def fit():
    return create_dag().fit(simulate_confounded_table())


def test_confounded_variables_get_no_edge_and_are_named(fit):
    assert fit.edges()[["source", "target"]].to_numpy().tolist() == [["u", "v"]]
    message = get_finding(fit).message
    assert "'a', 'b'" in message
    assert "'u'" not in message
    assert "slimbayes hybrid" in message


def test_confounded_fit_keeps_the_dependence_and_can_be_saved_and_reported(fit, tmp_path):
    fit.save(tmp_path / "fit.nc")
    loaded = sb.load(tmp_path / "fit.nc")
    assert loaded.sample(2000).corr().loc["a", "b"] == pytest.approx(0.5, abs=0.08)
    assert loaded.estimate_effect("u", "v", (0, 1)).effect == pytest.approx(1, abs=0.08)
    loaded.report(tmp_path / "report.html")
    assert "hidden1" in (tmp_path / "report.html").read_text(encoding="utf-8")


@pytest.mark.parametrize(
    "options", [{"confounding": "none"}, {"temperature": 1}, {"mechanism": "linear"}]
)
def test_plain_posterior_has_no_hidden_cause(options):
    model = create_dag(**options).fit(simulate_confounded_table(500))
    assert len(model.edges()) == 4
    assert get_finding(model) is None


def test_table_with_a_categorical_column_gets_a_warning():
    table = simulate_confounded_table(4000)
    table["job"] = np.random.default_rng(1).choice(["farm", "shop", "office"], len(table))
    finding = get_finding(create_dag().fit(table))
    assert finding.level == "warning"
    assert "without the categorical columns" in finding.message


def test_error_in_a_mediator_is_named():
    rng = np.random.default_rng(0)
    a, b, c = rng.laplace(size=(3, 4000))
    b += 0.8 * a
    table = pd.DataFrame({"a": a, "b": b + rng.normal(size=4000), "c": c + 0.8 * b})
    model = create_dag().fit(table)
    assert get_finding(model).level == "warning"
    assert (
        "error of measurement, probably accounts for the dependence of 'b'"
        in get_finding(model).message
    )


def test_false_alarms_are_rare():
    problems = (sb.simulate.dag(7, 600, random_state=seed) for seed in range(30))
    assert sum(run_test(problem.data) is not None for problem in problems) <= 3


def test_only_a_mediator_with_non_gaussian_noise_is_tested(monkeypatch):
    monkeypatch.setattr(confounding, "FALSE_ALARM_RATE", 0.0)
    monkeypatch.setattr(confounding, "_SMALL_TABLE_MEDIATOR_LEVEL", np.inf)
    rng = np.random.default_rng(0)

    def is_rejected(noise):
        a = rng.laplace(size=2000)
        b = a + noise
        table = pd.DataFrame({"a": a, "b": b, "c": 0.8 * a + 0.8 * b + rng.laplace(size=2000)})
        return run_test(table) is not None

    assert is_rejected(rng.laplace(size=2000))
    assert not is_rejected(rng.normal(size=2000))


def test_gaussian_residuals_are_not_tested(monkeypatch):
    monkeypatch.setattr(confounding, "FALSE_ALARM_RATE", np.inf)
    rng, mixing = np.random.default_rng(0), np.array([[1, 0.8], [0, 1]])
    assert run_test(rng.laplace(size=(2000, 2)) @ mixing) is not None
    assert run_test(rng.normal(size=(2000, 2)) @ mixing) is None


def test_compare_fits_dag_without_hidden_causes():
    table = simulate_confounded_table(1000)
    models = {"auto": create_dag(), "none": create_dag(confounding="none")}
    assert get_finding(create_dag().fit(table.head(800))) is not None
    assert sb.compare(models, table, cv=0.2)["elpd"].nunique() == 1


def test_curve_is_no_sign_of_a_hidden_cause():
    rng = np.random.default_rng(0)
    u = rng.normal(size=600)
    assert run_test(np.column_stack([u, np.tanh(2 * u) + 0.2 * rng.normal(size=600)])) is None


@pytest.mark.parametrize(
    ("variable_count", "is_clear", "expected"),
    [(15, False, True), (16, False, False), (50, True, True), (51, True, False)],
)
def test_larger_graph_needs_clearer_evidence_for_a_search(variable_count, is_clear, expected):
    table = np.random.default_rng(0).normal(size=(100, variable_count))
    schema, dataset = prepare_dataset(table, kind="network", log=False)[:2]
    evidence = ConfoundingEvidence(np.full(variable_count, is_clear), np.ones(variable_count, bool))
    assert can_model_latents(schema, dataset, evidence) == expected


def test_dense_search_is_not_repeated_if_its_latents_leave_the_misfit(monkeypatch):
    rng = np.random.default_rng(0)
    factor, noise = rng.laplace(size=(600, 1)), rng.laplace(size=(600, 8))
    table = factor + 0.7 * noise + 0.5 * np.abs(factor) * np.array([1, -1, 0, 0, 0, 0, 1, 0])
    schema, rows, _ = prepare_dataset(table, kind="network")
    options, settings = ModelOptions("adaptive", True, None), Settings(0, n_jobs=1)
    pilot = LatentPilot(schema, rows, build_edge_constraints(schema).probability, options, settings)
    monkeypatch.setattr(DenseSearch, "replicate_search", lambda *_: pytest.fail("searched again"))
    fit = find_dense_fit(pilot, must_fit=True)
    assert fit.augmented.dependence.is_rejected
    assert not fit.augmented.working.forms.is_flexible.any()
