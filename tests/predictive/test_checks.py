import numpy as np
import pandas as pd
import pytest
from dag_fits import COLUMN_TYPES, discretize, simulate_mixed_table
from scipy import signal

import slimbayes as sb
from slimbayes import simulate

pytestmark = pytest.mark.filterwarnings(
    "ignore::slimbayes.ConvergenceWarning", "ignore::slimbayes.exceptions.ModelWarning"
)

SHORT_RUN = {"chains": 2, "draws": 50, "n_jobs": 1, "random_state": 0}
CONVERGENCE_KINDS = {"not_converged", "partial"}


def get_findings(model, table, **per_row):
    """Fit `model` and return its findings by kind, without those on convergence."""
    findings = model.set_params(**SHORT_RUN).fit(table, **per_row).check()
    return {finding.kind: finding for finding in findings if finding.kind not in CONVERGENCE_KINDS}


def get_warnings(model, table, **per_row):
    findings = get_findings(model, table, **per_row)
    return {kind: f.message for kind, f in findings.items() if f.level == "warning"}


@pytest.fixture
def rng():
    return np.random.default_rng(0)


def make_network_case(seed, variable_count=8, **design):
    return sb.DAG(), simulate.dag(variable_count, 400, random_state=seed, **design).data, {}


def make_experiment_case(seed):
    problem = simulate.dag(8, 600, n_experiments=3, random_state=seed)
    return sb.DAG(), problem.data, {"groups": problem.groups, "interventions": problem.targets}


def make_confounded_case(seed):
    problem = simulate.dag(6, 400, edges_per_variable=1, n_hidden=1, random_state=seed)
    return sb.Hybrid(), problem.data, {}


def make_factor_case(seed, **design):
    return sb.Factors(5), simulate.factors(25, 200, 3, random_state=seed, **design).data, {}


def make_gp_case(seed):
    problem = simulate.smooth_factors(20, 80, 2, random_state=seed)
    return sb.Factors(3, prior="gp"), problem.data, {"times": problem.times}


WELL_SPECIFIED_CASES = {
    "network": make_network_case,
    "gaussian": lambda seed: make_network_case(seed, noise="gaussian"),
    "skewed": lambda seed: make_network_case(seed, noise="exponential"),
    "missing": lambda seed: make_network_case(seed, missing=0.05),
    "additive": lambda seed: make_network_case(seed, 5, mechanism="additive"),
    "interaction": lambda seed: make_network_case(seed, 5, mechanism="interaction"),
    "heteroscedastic": lambda seed: make_network_case(seed, 5, mechanism="heteroscedastic"),
    "mixed types": lambda seed: (sb.DAG(), simulate_mixed_table(600, seed), {}),
    "experiments": make_experiment_case,
    "hidden": make_confounded_case,
    "factors": make_factor_case,
    "factors, missing": lambda seed: make_factor_case(seed, missing=0.15),
    "smooth": make_gp_case,
}


def test_false_positive_rate_is_below_one_in_ten():
    false_positives = {}
    for kind, problem in WELL_SPECIFIED_CASES.items():
        runs = map(problem, range(3))
        false_positives[kind] = [
            messages
            for model, X, per_row in runs
            if (messages := get_warnings(model, X, **per_row))
        ]
    assert max(map(len, false_positives.values())) <= 1, false_positives
    assert sum(map(len, false_positives.values())) <= 3, false_positives


@pytest.mark.parametrize(
    ("model", "problem"),
    [
        (sb.DAG(mechanism="linear"), simulate.dag(6, 500, noise="student", random_state=0)),
        (sb.Factors(4), simulate.factors(20, 300, 2, law="gaussian", density=0.5, random_state=0)),
    ],
)
def test_log_normal_data_get_log_advice_and_pass_with_log(model, problem):
    table = np.exp(problem.data)
    assert "--log" in get_warnings(model, table)["log"]
    assert not get_warnings(model.set_params(log=True), table)


def test_log_advice_depends_on_zeros_and_negative_values():
    table = 20 * np.exp(simulate.dag(6, 500, noise="gaussian", random_state=0).data)
    model = sb.DAG(mechanism="linear")
    assert "--log-offset 1" in get_warnings(model, table - table.min())["log"]
    assert "those columns only" in get_warnings(model, table.assign(x1=table.x1 - 20))["log"]
    assert "--mechanism adaptive" in get_warnings(model, table)["log"]
    messages = get_warnings(model, table - 20)
    assert messages
    assert "log" not in messages


def test_adaptive_fit_takes_logarithms_and_gets_no_log_advice():
    table = np.exp(simulate.dag(6, 500, noise="student", random_state=0).data)
    findings = get_findings(sb.DAG(), table)
    assert set(findings) == {"logged_columns"}
    assert findings["logged_columns"].level == "note"


def test_nonlinear_edge_is_reported_only_for_a_linear_fit(rng):
    dose = rng.uniform(0, 3, 600)
    table = pd.DataFrame({"dose": dose, "response": np.tanh(dose) + rng.normal(0, 0.1, 600)})
    messages = get_warnings(sb.DAG(order=list(table), mechanism="linear"), table)
    assert "dose → response" in messages["curved"]
    assert 'mechanism="adaptive"' in messages["curved"]
    assert "fanning" not in messages
    assert not get_warnings(sb.DAG(order=list(table)), table)


def test_heteroscedastic_edge_is_reported_only_for_a_linear_fit(rng):
    size = rng.uniform(-1, 1, 800)
    table = pd.DataFrame({"size": size, "cost": 3 * size + (1.2 + size) * rng.normal(size=800)})
    messages = get_warnings(sb.DAG(order=list(table), mechanism="linear"), table)
    assert "size → cost" in messages["fanning"]
    assert 'mechanism="adaptive"' in messages["fanning"]
    assert "curved" not in messages
    assert not get_warnings(sb.DAG(order=list(table)), table)


def test_misfit_of_an_adaptive_mechanism_is_reported_without_advice_on_linearity(rng):
    """The noise is skewed to the right or to the left, depending on the parent."""
    x = rng.uniform(-1, 1, 3000)
    table = pd.DataFrame({"x": x, "y": 3 * x + np.sign(x) * (rng.exponential(size=3000) - 1)})
    messages = get_warnings(sb.DAG(order=list(table), temperature=1), table)
    assert "x → y" in messages.get("curved", "") + messages.get("fanning", "")
    assert not any("linear" in text or "logarithm" in text for text in messages.values())


@pytest.mark.parametrize("column_type", COLUMN_TYPES)
def test_discrete_equation_is_checked_like_a_continuous_one(rng, column_type):
    dose = rng.uniform(-2, 2, 1500)
    table = pd.DataFrame({"dose": dose, "y": discretize(rng, dose**2 - 1.3, column_type)})
    table.loc[:30, "dose"] = table.loc[20:50, "y"] = np.nan
    model = sb.DAG(structure=[("dose", "y")], column_types={"y": column_type})
    # The Poisson log-normal counts are close to the copula model, but not in it.
    tolerated = {"dependent_residuals"} if column_type == "count" else set()
    assert set(get_warnings(model, table)) <= tolerated
    summary = model.posterior_.summary.isel(variable=1)
    assert np.abs(summary.check_quantile - summary.check_expected).max() < 0.35
    assert summary.check_fitted.isnull().all() == (column_type == "categorical")
    assert "dose → y" in get_warnings(model.set_params(mechanism="linear"), table)["curved"]


def test_tempering_excuses_weak_dependence_and_no_strong_one(rng):
    a, noise = rng.normal(size=(2, 3000))
    weak, strong = (pd.DataFrame({"a": a, "b": slope * a + noise}) for slope in (0.17, 1))
    plain, tempered = (sb.DAG(structure=[], temperature=value) for value in (1, 50))
    assert "--temperature" not in get_warnings(plain, weak)["dependent_residuals"]
    assert not get_warnings(tempered, weak)
    assert "--temperature" in get_warnings(tempered, strong)["dependent_residuals"]


def test_nonlinear_response_to_a_factor_is_reported():
    problem = simulate.factors(12, 500, 1, law="uniform", density=1, noise_sd=0.5, random_state=0)
    table = problem.data.assign(x3=problem.data.x3 + 0.4 * problem.scores.z1**2)
    assert "x3" in get_warnings(sb.Factors(1), table)["curved"]


def test_latent_confounder_gets_hybrid_advice(rng):
    table = pd.DataFrame(rng.uniform(-1, 1, (1500, 4)), columns=["raf", "mek", "erk", "akt"])
    table[["raf", "mek"]] += 0.6 * rng.exponential(size=(1500, 1))
    message = get_warnings(sb.DAG(mechanism="linear", temperature=1), table)["dependent_residuals"]
    assert message.startswith("The residuals of raf and mek are dependent")
    assert "hybrid" not in message
    message = get_warnings(sb.DAG(), table)["hidden_cause"]
    assert "'raf'" in message
    assert "hybrid" in message


def test_too_few_factors_get_n_factors_advice():
    table = simulate.factors(30, 300, 4, random_state=0).data
    assert "n_factors" in get_warnings(sb.Factors(2), table)["dependent_residuals"]


def test_wrong_noise_distribution_is_reported():
    table = simulate.dag(3, 800, noise="uniform", edges_per_variable=0, random_state=0).data
    assert "--noise adaptive" in get_warnings(sb.DAG(noise="laplace"), table)["noise_law"]
    assert not get_warnings(sb.DAG(), table)


def test_rows_in_time_order_are_reported_and_shuffled_ones_are_not():
    table = simulate.dag(5, 1000, random_state=0).data
    table[:] = signal.lfilter([1], [1, -0.7], table, axis=0)
    message = get_warnings(sb.DAG(), table)["correlated_rows"]
    assert 280 < int(message.split("is about ")[1].split()[0]) < 420  # expected: 342
    assert "--group" in message
    assert "--prior" not in message
    assert "correlated_rows" not in get_findings(sb.DAG(), table.sample(frac=1, random_state=0))


@pytest.mark.parametrize("n_rows", [500, 8000])
def test_a_table_sorted_by_any_column_is_not_a_time_series(n_rows):
    table = simulate.dag(4, n_rows, graph="dense", random_state=0).data
    for column in table:
        assert not get_warnings(sb.DAG(), table.sort_values(column))


def test_smooth_factors_fitted_without_times_get_gp_advice():
    table = simulate.smooth_factors(20, 150, 2, noise_sd=0.5, random_state=0).data
    findings = get_findings(sb.Factors(3), table)
    assert "--prior gp" in findings["ordered_factors"].message
    assert "correlated_rows" not in findings


def test_gaussian_noise_explains_undecided_directions(rng):
    first = rng.normal(size=500)
    table = pd.DataFrame({"a": first, "b": first + rng.normal(size=500)})
    fit = sb.DAG()
    message = get_findings(fit, table)["open_directions"].message
    assert message in " ".join(str(fit).split())
    assert "1 of 1" in message
    assert "linear with Gaussian noise" in message
    assert "open_directions" not in get_findings(sb.DAG(tiers=[["a"], ["b"]]), table)


def test_discrete_end_explains_undecided_directions(rng):
    first = rng.normal(size=500)
    table = pd.DataFrame({"a": first, "b": discretize(rng, first, "count")})
    assert "discrete or censored" in get_findings(sb.DAG(), table)["open_directions"].message


def test_temperature_explains_the_undecided_direction_of_a_curve(rng):
    first = rng.normal(size=2000)
    table = pd.DataFrame({"a": first, "b": first + 0.1 * first**2 + 0.5 * rng.normal(size=2000)})
    assert "open_directions" not in get_findings(sb.DAG(temperature=1), table)
    message = get_findings(sb.DAG(temperature=100), table)["open_directions"].message
    assert "at the temperature 100" in message
    assert "Gaussian" not in message


def test_ties_are_reported_only_for_a_continuous_likelihood():
    table = simulate.dag(4, 500, random_state=0).data
    table["x2"] = table.x2.clip(lower=table.x2.quantile(0.4))
    assert "ties" not in get_findings(sb.DAG(), table)
    message = get_findings(sb.DAG(column_types="continuous"), table)["ties"].message
    assert "x2 (40%)" in message
    assert "column_types" in message


@pytest.mark.parametrize("model", ["DAG", "Factors", "Hybrid"])
def test_pure_noise_has_no_structure(model, rng):
    findings = get_findings(getattr(sb, model)(), rng.normal(size=(300, 6)))
    assert set(findings) - {"nothing_hidden"} == {"no_structure"}
    assert str(findings["no_structure"]).startswith("No structure found")


@pytest.mark.filterwarnings("ignore::slimbayes.DataWarning")
def test_a_wide_table_gets_few_short_findings_and_summaries_for_a_sample():
    table = np.sinh(simulate.factors(600, 120, 3, random_state=0).data)
    fit = sb.Factors(2, **SHORT_RUN).fit(table)
    assert 1 <= len(fit.check()) <= 8
    assert max(len(finding.message) for finding in fit.check()) < 450
    assert fit.posterior_.summary["check_misfit"].notnull().sum() == 400


def test_predictive_band_covers_the_quantiles_of_a_correct_model():
    fit = sb.DAG(**SHORT_RUN).fit(simulate.dag(20, 500, random_state=0).data)
    summary = fit.posterior_.summary
    inside = (summary.check_lower <= summary.check_quantile) & (
        summary.check_quantile <= summary.check_upper
    )
    assert 0.9 < inside.mean() < 1
    assert abs(summary.check_mean.mean()) < 0.05
    assert summary.check_sd.mean() == pytest.approx(1, abs=0.07)
