"""Networks of binary, ordinal, categorical, count and censored variables."""

import numpy as np
import pandas as pd
import pytest
from dag_fits import COLUMN_TYPES, fit_dag, get_edges_above, simulate_mixed_table
from scipy import stats

LEVEL_MEANS = {"east": 0.0, "north": 2.0, "south": -1.0, "west": 0.5}


@pytest.fixture(scope="module")
def mixed_table():
    return simulate_mixed_table(1200)


@pytest.fixture(scope="module")
def mixed_model(mixed_table):
    return fit_dag(mixed_table, tiers=[["dose"], COLUMN_TYPES])


def test_types_are_inferred_and_the_graph_is_found(mixed_model):
    assert mixed_model.column_types_.tolist() == ["continuous", *COLUMN_TYPES]
    assert get_edges_above(mixed_model) == {("dose", name) for name in COLUMN_TYPES}


def test_samples_have_valid_levels_and_the_frequencies_of_the_table(mixed_table, mixed_model):
    rows = mixed_model.sample(5000)
    for name in ("binary", "ordinal", "categorical"):
        expected, actual = (each[name].value_counts(normalize=True) for each in (mixed_table, rows))
        assert actual.to_dict() == pytest.approx(expected.to_dict(), abs=0.035)
    assert (rows["count"] == rows["count"].round().clip(lower=0)).all()
    assert rows["count"].mean() == pytest.approx(mixed_table["count"].mean(), rel=0.08)
    assert rows.censored.min() == pytest.approx(-0.8)
    at_limit = [np.isclose(each.censored, -0.8).mean() for each in (mixed_table, rows)]
    assert at_limit[1] == pytest.approx(at_limit[0], abs=0.035)


def test_samples_follow_an_intervention(mixed_model):
    rows = mixed_model.sample(5000, do={"dose": 1.0})
    assert rows.binary.mean() == pytest.approx(stats.norm.sf(-0.7), abs=0.06)
    assert (rows.ordinal == 5).mean() == pytest.approx(stats.norm.sf(0.4), abs=0.06)
    assert (rows.categorical == "west").mean() == pytest.approx(stats.norm.sf(-0.3), abs=0.06)
    assert rows["count"].mean() == pytest.approx(np.exp(0.925), rel=0.1)
    assert rows.censored.median() == pytest.approx(1, abs=0.15)


def simulate_regions(row_count=900):
    rng = np.random.default_rng(0)
    region = pd.Series(rng.choice(list(LEVEL_MEANS), row_count))
    income = region.map(LEVEL_MEANS) + rng.normal(size=row_count)
    owner = np.where(income + rng.normal(size=row_count) > 0.5, "yes", "no")
    return pd.DataFrame({"region": region, "income": income, "owner": owner})


@pytest.mark.filterwarnings("ignore::slimbayes.ConvergenceWarning")
def test_text_codes_and_categoricals_give_the_same_fit():
    text = simulate_regions(300)
    text.loc[:9, "region"] = text.loc[5:14, "owner"] = None
    categoricals = text.astype({"region": "category", "owner": "category"})
    codes = {name: categoricals[name].cat.codes.replace(-1, np.nan) for name in ("region", "owner")}
    expected = fit_dag(text, draws=30).edges().iloc[:, 2:].astype(float)
    coded = fit_dag(text.assign(**codes), column_types={"region": "categorical"}, draws=30)
    for model in (fit_dag(categoricals, draws=30), coded):
        pd.testing.assert_frame_equal(model.edges().iloc[:, 2:].astype(float), expected)


def test_names_of_the_levels_do_not_change_the_edge_probabilities():
    table = simulate_regions(120)
    renamed = table.replace({"east": "z", "south": "a", "no": "zero", "yes": "one"})
    first, second = (fit_dag(each, draws=800).edge_probability_ for each in (table, renamed))
    assert (first - second).abs().max(axis=None) < 0.06


def test_level_weights_are_differences_from_the_first_level():
    table = simulate_regions()
    model = fit_dag(table, order=list(table))
    assert model.edges().set_index("source").weight.isna().to_dict() == {
        "region": True,
        "income": False,
    }
    weights = model.level_weights().set_index("source_level")
    assert weights.index.tolist() == ["north", "south", "west"]
    means = table.groupby("region").income.mean()
    standard_error = np.sqrt(2 / (len(table) / 4))
    for level, row in weights.iterrows():
        assert row.weight == pytest.approx(means[level] - means["east"], abs=standard_error)
        assert row.upper - row.lower == pytest.approx(3.29 * standard_error, rel=0.35)
    estimate = model.estimate_effect("region", "income", ["south", "north"])
    assert estimate["effect"] == pytest.approx(means["north"] - means["south"], abs=standard_error)
    rows = model.sample(2000, do={"region": "south"})
    assert (rows.region == "south").all()
    assert rows.income.mean() == pytest.approx(means["south"], abs=standard_error)


def test_level_weights_of_a_categorical_target_are_changes_of_probabilities(mixed_model):
    weights = mixed_model.level_weights().set_index("target_level").weight
    upper, lower = (np.diff(stats.norm.cdf([-np.inf, -0.5, 0.7, np.inf], x)) for x in (0.67, -0.67))
    expected = dict(zip(["north", "east", "west"], (upper - lower) / 1.34, strict=True))
    assert weights.to_dict() == pytest.approx(expected, abs=0.05)
    assert weights.sum() == pytest.approx(0, abs=1e-9)


def test_interaction_of_two_binary_parents_is_found_and_sampled():
    rng = np.random.default_rng(0)
    a, b, is_flipped = rng.random((3, 1000)) < [[0.25], [0.3], [0.1]]
    model = fit_dag({"a": a, "b": b, "c": a ^ b ^ is_flipped})
    assert get_edges_above(model) == {("a", "c"), ("b", "c")}
    rows = model.sample(3000).astype(bool)
    assert (rows.a ^ rows.b ^ rows.c).mean() == pytest.approx(is_flipped.mean(), abs=0.03)


@pytest.mark.parametrize("seed", range(3))
def test_point_mass_inside_the_range_decides_no_direction(seed):
    rng = np.random.default_rng(seed)
    x = rng.normal(size=1000)
    y = x + rng.normal(size=1000)
    edge = fit_dag({"x": x * (rng.random(1000) < 0.6), "y": y}).edges().iloc[0]
    assert edge.probability < 0.65
    assert not edge.direction_known
