"""Effects, weights and shifts are those on the mean, whatever the shape of the noise."""

import numpy as np
import pandas as pd
import pytest
from dag_fits import fit_dag
from scipy import special, stats

pytestmark = pytest.mark.filterwarnings("ignore::slimbayes.exceptions.ModelWarning")

ROW_COUNT = 1500


def assert_near_estimate(estimate, expected, standard_error, name="effect"):
    """The point is within 1.5 standard errors, and the 90% interval has about the right width."""
    assert estimate[name] == pytest.approx(expected, abs=1.5 * standard_error)
    assert 0.6 < (estimate["upper"] - estimate["lower"]) / (3.29 * standard_error) < 1.6


def compare_means(outcome, is_treated):
    """Return the difference of the arms' means, and its standard error."""
    treated, control = outcome[is_treated], outcome[~is_treated]
    return treated.mean() - control.mean(), np.hypot(stats.sem(treated), stats.sem(control))


def simulate_minority_response(rng, is_treated):
    return 6 * is_treated * (rng.random(ROW_COUNT) < 0.2) + rng.normal(size=ROW_COUNT)


def simulate_skewed_outcome(rng, is_treated):
    """The medians of the arms are equal."""
    return np.exp((0.5 + 0.6 * is_treated) * rng.normal(size=ROW_COUNT))


def simulate_zero_inflated_outcome(rng, is_treated):
    return (rng.random(ROW_COUNT) < 0.7) * rng.gamma(1.5, 3000 + 2000 * is_treated)


OUTCOMES = [simulate_minority_response, simulate_skewed_outcome, simulate_zero_inflated_outcome]


@pytest.mark.parametrize("mechanism", ["adaptive", "linear"])
@pytest.mark.parametrize("simulate_outcome", OUTCOMES)
def test_trial_reports_the_difference_of_means(simulate_outcome, mechanism):
    rng = np.random.default_rng(0)
    is_treated = rng.random(ROW_COUNT) < 0.4
    outcome = simulate_outcome(rng, is_treated)
    table = {"treated": is_treated, "outcome": outcome}
    model = fit_dag(table, required=[("treated", "outcome")], mechanism=mechanism)
    expected = compare_means(outcome, is_treated)
    assert_near_estimate(model.estimate_effect("treated", "outcome"), *expected)
    assert_near_estimate(model.edges().iloc[0], *expected, "weight")
    assert_near_estimate(model.effects().iloc[0], *expected)


@pytest.mark.parametrize("simulate_outcome", OUTCOMES[:2])
def test_group_shift_is_the_difference_of_means(simulate_outcome):
    rng = np.random.default_rng(1)
    is_treated = rng.random(ROW_COUNT) < 0.4
    table = {"outcome": simulate_outcome(rng, is_treated), "other": rng.normal(size=ROW_COUNT)}
    shifts = fit_dag(table, np.where(is_treated, "drug", "control")).shifts()
    assert shifts[["group", "target"]].to_numpy().tolist() == [["drug", "outcome"]]
    assert_near_estimate(shifts.iloc[0], *compare_means(table["outcome"], is_treated), "shift")


@pytest.mark.parametrize("mechanism", ["adaptive", "linear"])
def test_weight_of_a_dose_that_a_minority_responds_to_is_the_mean_slope(mechanism):
    rng = np.random.default_rng(0)
    dose = rng.uniform(0, 2, ROW_COUNT)
    outcome = simulate_minority_response(rng, dose)
    model = fit_dag({"dose": dose, "y": outcome}, required=[("dose", "y")], mechanism=mechanism)
    least_squares = stats.linregress(dose, outcome)
    assert_near_estimate(model.edges().iloc[0], least_squares.slope, least_squares.stderr, "weight")


@pytest.fixture(scope="module")
def confounded_model():
    """Age raises the probability of treatment and the risk; treatment lowers the probit by 0.8."""
    rng = np.random.default_rng(0)
    age = rng.normal(size=4000)
    is_treated = age + rng.normal(size=4000) > 0
    has_event = age - 0.8 * is_treated + rng.normal(size=4000) > 0
    table = {"age": age, "other": rng.normal(size=4000), "treated": is_treated, "event": has_event}
    return fit_dag(table, tiers=[["age", "other"], ["treated"], ["event"]])


def test_effect_on_a_binary_outcome_is_the_adjusted_risk_difference(confounded_model):
    estimate = confounded_model.estimate_effect("treated", "event", level=0.997)
    assert estimate["lower"] < special.ndtr(-0.8 / np.sqrt(2)) - 0.5 < estimate["upper"]
    assert estimate["upper"] - estimate["lower"] < 0.12
    assert estimate["probability"] == 1
    assert estimate["direction_known"]
    assert confounded_model.get_adjustment_set("treated", "event").to_dict() == {"age": 1}


def test_intervention_on_a_binary_treatment_gives_its_risk(confounded_model):
    for value in (False, True):
        rows = confounded_model.sample(6000, do={"treated": value})
        assert (rows.treated == value).all()
        assert rows.event.mean() == pytest.approx(special.ndtr(-0.8 * value / 2**0.5), abs=0.04)
        assert rows.age.mean() == pytest.approx(0, abs=0.08)


def test_requested_effect_without_a_path_is_shown_with_its_probability(confounded_model):
    estimate = confounded_model.estimate_effect("other", "event", level=0.997)
    assert estimate["probability"] < 0.3
    assert estimate["lower"] < 0 < estimate["upper"]
    assert len(confounded_model.effects(source="other", target="event")) == 1


def test_effect_follows_curves_through_a_mediator():
    """With b = a^2 + e and c = cos b + e, the mean of c is cos(a^2) exp(-var(e) / 2)."""
    rng = np.random.default_rng(0)
    a = rng.uniform(-2, 2, ROW_COUNT)
    b = a**2 + 0.7 * rng.normal(size=ROW_COUNT)
    model = fit_dag({"a": a, "b": b, "c": np.cos(b) + 0.3 * rng.normal(size=ROW_COUNT)})
    for values in ([0, 1.5], [-1, 1]):
        estimate = model.estimate_effect("a", "c", values, level=0.997)
        expected = np.diff(np.cos(np.square(values))).item() * np.exp(-0.49 / 2)
        assert estimate["lower"] < expected < estimate["upper"] < estimate["lower"] + 0.5


def test_invalid_effect_query_is_named():
    rng = np.random.default_rng(0)
    model = fit_dag(pd.DataFrame({"site": rng.choice(list("pqr"), 100), "y": rng.normal(size=100)}))
    for arguments, message in {
        ("y", "y"): "treatment and outcome are both",
        ("site", "y"): "values must be two of its levels",
        ("y", "site"): "outcome_level must be one of",
        ("y", "site", (1, 2, 3)): "values must be two values",
    }.items():
        with pytest.raises(ValueError, match=message):
            model.estimate_effect(*arguments)
