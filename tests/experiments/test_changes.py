"""What the model of change finds, through the public interface."""

import gc
import pickle

import numpy as np
import pandas as pd
import pytest
from dag_fits import discretize, get_edges_above
from scipy import stats

import slimbayes as sb
from slimbayes.dag import estimator
from slimbayes.dag.local_score import score_family
from slimbayes.experiments.family_changes import GroupRegression

pytestmark = pytest.mark.filterwarnings(
    "ignore::slimbayes.exceptions.ModelWarning", "ignore::slimbayes.exceptions.ConvergenceWarning"
)

GROUP = np.repeat(["control", "drug"], [600, 400])
IS_DRUG = GROUP == "drug"
CHAIN = {("a", "b"), ("b", "c")}


def fit_groups(table, groups=GROUP, interventions=None, **options):
    model = sb.DAG(**{"chains": 2, "n_jobs": 1, "random_state": 0} | options)
    return model.fit(pd.DataFrame(table), groups=groups, interventions=interventions)


def simulate_chain(seed=0, shift=0.0, scale=1.0, weight_in=0.8, weight_out=0.8):
    """a -> b -> c with Gaussian noise; the arguments describe b in the group "drug"."""
    a, e, f = np.random.default_rng(seed).normal(size=(3, len(GROUP)))
    b = np.where(IS_DRUG, shift + weight_in * a + scale * e, 0.8 * a + e)
    return pd.DataFrame({"a": a, "b": b, "c": np.where(IS_DRUG, weight_out, 0.8) * b + f})


def list_sure_edges(model):
    edges = model.edges().query("probability > 0.95 and direction_known")
    return set(zip(edges["source"], edges["target"], strict=True))


@pytest.fixture(scope="module")
def activity_fit():
    return fit_groups(simulate_chain(weight_out=0.2), interventions={"drug": "b"})


def test_knockdown_keeps_the_edge_into_its_target():
    model = fit_groups(simulate_chain(shift=-2), interventions={"drug": "b"})
    assert get_edges_above(model, 0.9) == CHAIN
    [row] = model.shifts().itertuples()
    assert (row.target, row.kind, row.role) == ("b", "mean", "target")
    assert row.shift == pytest.approx(-2, abs=0.25)
    assert row.cut_probability < 0.05


def test_hard_intervention_is_recognised():
    table = simulate_chain(shift=2, scale=0.3, weight_in=0)
    model = fit_groups(table, interventions={"drug": "b"})
    assert get_edges_above(model, 0.9) == CHAIN
    [row] = model.shifts().itertuples()
    assert (row.target, row.kind) == ("b", "mechanism")
    assert row.cut_probability > 0.8
    assert row.scale_ratio == pytest.approx(0.3, rel=0.15)
    rows = model.sample(2000, group="drug", random_state=0)
    assert abs(rows["a"].corr(rows["b"])) < 0.1
    assert rows["b"].std() == pytest.approx(0.3, rel=0.15)


def test_change_of_activity_shows_in_the_child(activity_fit):
    assert ("b", "c") in list_sure_edges(activity_fit)
    [row] = activity_fit.shifts(min_probability=0.9).itertuples()
    assert (row.target, row.kind, row.role) == ("c", "mechanism", "child")


def test_column_of_target_names_is_soft_and_a_boolean_table_is_hard():
    table = simulate_chain(shift=-2)
    named = fit_groups(table.assign(hit=np.where(IS_DRUG, "b", "")), interventions="hit")
    assert named.shifts()["role"].tolist() == ["target"]
    is_set = pd.DataFrame({"a": False, "b": IS_DRUG, "c": False})
    assert "b" not in fit_groups(table, interventions=is_set).shifts(0)["target"].tolist()


@pytest.mark.parametrize(("change", "kind"), [({"shift": 1.5}, "mean"), ({"scale": 2.5}, "scale")])
def test_unknown_target_is_found_and_orients_its_edges(change, kind):
    model = fit_groups(simulate_chain(**change))
    assert list_sure_edges(model) == CHAIN
    assert not [finding for finding in model.check() if finding.level == "warning"]
    assert model.shifts()[["group", "target", "kind"]].to_numpy().tolist() == [["drug", "b", kind]]


@pytest.mark.parametrize("variable", ["a", "b"])
def test_gain_of_one_column_orients_nothing(variable):
    table = simulate_chain()[["a", "b"]] + 5
    table.loc[IS_DRUG, variable] *= 2
    model = fit_groups(table)
    assert model.edge_probability_.at["a", "b"] == pytest.approx(0.5, abs=0.2)
    assert not model.edges()["direction_known"].any()


def test_opposite_slopes_orient_nothing_and_differ():
    model = fit_groups(simulate_chain(weight_in=-0.8)[["a", "b"]])
    assert not list_sure_edges(model)
    assert model.compare_groups("control", "drug")["difference_probability"].item() > 0.99


def test_batches_orient_nothing_and_make_no_edge():
    rng, batch = np.random.default_rng(1), np.arange(len(GROUP)) % 25
    table = simulate_chain().assign(d=rng.normal(size=len(GROUP)))
    table += rng.normal(size=(25, 4))[batch] * [1, 0, 1, 1]
    model = fit_groups(table, batch)
    edges = model.edges()
    assert {*map(frozenset, zip(edges["source"], edges["target"], strict=True))} == {
        *map(frozenset, CHAIN)
    }
    assert not edges["direction_known"].any()
    assert edges["probability"].max() < 0.85


def test_heavy_tails_do_not_pass_for_changes_of_scale():
    rng = np.random.default_rng(0)
    table = rng.standard_t(3, (2000, 5)) @ np.linalg.inv(np.eye(5) - np.eye(5, k=1) * 0.7)
    model = fit_groups(table, np.arange(2000) % 8)
    assert get_edges_above(model, 0.9) == {(j, j + 1) for j in range(4)}
    assert model.shifts().empty


def test_curve_under_a_shifted_parent_is_no_change():
    rng = np.random.default_rng(0)
    a = rng.normal(size=len(GROUP)) + 1.5 * IS_DRUG
    table = pd.DataFrame({"a": a, "b": 2 * np.tanh(a) + 0.4 * rng.normal(size=len(GROUP))})
    model = fit_groups(table)
    assert list_sure_edges(model) == {("a", "b")}
    assert model.shifts()["target"].tolist() == ["a"]


@pytest.mark.parametrize("column_type", ["binary", "categorical", "count"])
def test_shared_shift_does_not_link_a_discrete_column(column_type):
    rng = np.random.default_rng(1)
    table = simulate_chain(shift=2)[["a", "b"]]
    table["d"] = discretize(rng, 1.5 * IS_DRUG - 0.7, column_type)
    model = fit_groups(table, draws=40)
    assert model.edges()[["source", "target"]].to_numpy().tolist() == [["a", "b"]]
    assert set(model.shifts()["target"]) == {"b", "d"}


def test_missing_cells_are_imputed_within_their_group():
    table = simulate_chain(shift=3)
    model = fit_groups(table.mask(np.random.default_rng(1).random(table.shape) < 0.1), draws=40)
    assert get_edges_above(model) == CHAIN
    assert model.shifts().set_index("target")["shift"].to_dict() == pytest.approx({"b": 3}, abs=0.2)


def test_density_follows_each_groups_equation():
    model, rows = (
        fit_groups(simulate_chain(scale=2.5, weight_in=0.2)),
        simulate_chain(1, 0, 2.5, 0.2),
    )
    noise = rows["a"], rows["c"] - 0.8 * rows["b"]
    expected = stats.norm.logpdf(noise).sum(axis=0) + stats.norm.logpdf(
        rows["b"], np.where(IS_DRUG, 0.2, 0.8) * rows["a"], np.where(IS_DRUG, 2.5, 1)
    )
    assert model.score(rows, groups=GROUP) == pytest.approx(expected.mean(), abs=0.02)


def test_comparison_finds_the_edge_that_differs(activity_fit):
    changed, same = activity_fit.compare_groups("control", "drug").itertuples()
    assert (changed.source, changed.target) == ("b", "c")
    assert changed.difference_probability > 0.99 > 0.1 > same.difference_probability
    assert (changed.weight_a, changed.weight_b) == pytest.approx((0.8, 0.2), abs=0.08)
    assert changed.lower < changed.weight_b - changed.weight_a < changed.upper
    reverse = activity_fit.compare_groups("drug", "control").iloc[0]
    assert reverse["difference"] == pytest.approx(-changed.difference)


def test_shuffled_labels_give_no_difference():
    table, found_count = simulate_chain(shift=1, weight_out=0.5), 0
    for seed in range(10):
        labels = np.random.default_rng(seed).permutation(GROUP)
        model = fit_groups(table, labels, mechanism="linear", draws=40)
        found_count += (
            model.compare_groups("control", "drug")["difference_probability"] > 0.5
        ).any()
    assert found_count <= 1


def test_comparison_refuses_bad_groups(activity_fit):
    with pytest.raises(ValueError, match="drugs"):
        activity_fit.compare_groups("control", "drugs")
    with pytest.raises(ValueError, match="two different groups"):
        activity_fit.compare_groups("drug", "drug")
    with pytest.raises(ValueError, match="at least two groups"):
        fit_groups(simulate_chain(), None, draws=20).compare_groups("control", "drug")


def test_missing_group_label_is_refused():
    with pytest.raises(ValueError, match=r"group of row .* is missing"):
        fit_groups(simulate_chain(), np.where(np.arange(len(GROUP)) == 7, None, GROUP))


def test_saved_fit_gives_the_same_tables(activity_fit, tmp_path):
    activity_fit.save(tmp_path / "fit.nc")
    loaded = sb.load(tmp_path / "fit.nc")
    pd.testing.assert_frame_equal(loaded.shifts(), activity_fit.shifts())
    pd.testing.assert_frame_equal(
        loaded.compare_groups("control", "drug"), activity_fit.compare_groups("control", "drug")
    )


def test_threads_do_not_change_the_draws():
    first, second = (fit_groups(simulate_chain(scale=2), draws=30, n_jobs=n) for n in (1, 2))
    assert first.posterior_.draws.identical(second.posterior_.draws)


def test_pickled_target_scores_without_the_original(monkeypatch):
    """A cluster's workers receive the target by pickle."""
    pickles, family, build_target = [], (1, np.array([0, 2])), estimator.build_target

    def record_target(*arguments):
        target = build_target(*arguments)
        pickles.append(pickle.dumps(target))
        pickles.append(score_family(target.working.local_score, *family))
        return target

    monkeypatch.setattr(estimator, "build_target", record_target)
    fit_groups(simulate_chain(shift=1), draws=20)
    gc.collect()
    target = pickle.loads(pickles[0])
    target.working.local_score.scores[:] = 0
    assert score_family(target.working.local_score, *family) == pytest.approx(pickles[1])


def test_change_is_found_in_a_network_with_lags():
    values = np.random.default_rng(0).normal(size=(len(GROUP), 2))
    for row in range(1, len(GROUP)):
        values[row, 0] += 0.5 * values[row - 1, 0]
        values[row, 1] *= 1 + IS_DRUG[row]
        values[row, 1] += 0.7 * values[row - 1, 0]
    model = fit_groups(values, max_lag=1)
    assert model.get_edge_probability(lag=1).at[0, 1] > 0.95
    assert model.shifts()[["target", "kind"]].to_numpy().tolist() == [[1, "scale"]]
    assert "Groups make 1 change" in " ".join(str(model).split())


def test_logarithms_are_chosen_on_the_rows_of_a_named_target_too():
    table = np.exp(0.6 * simulate_chain(1, shift=-2, weight_out=0.3))
    model = fit_groups(table, interventions={"drug": "b"}, draws=40)
    assert model.temperature_ < 1.5
    assert ("b", "c") in get_edges_above(model, 0.9)


def test_reference_group_may_have_a_target():
    model = fit_groups(simulate_chain(1, shift=-2), interventions={"drug": "b", "control": "a"})
    shifts = model.shifts(min_probability=0).set_index(["group", "target"])["shift"]
    assert shifts.pop(("drug", "b")) == pytest.approx(-2, abs=0.25)
    assert shifts.abs().max() < 1


def test_reweighting_for_heavy_tails_equals_a_refit(monkeypatch):
    fit_robustly, errors = GroupRegression.fit_robustly, []

    def compare_with_refit(regression, prior, inverse_temperature, margin=6.0):
        evidence, _, adjusted = result = fit_robustly(
            regression, prior, inverse_temperature, margin
        )
        plain, refit = (
            regression.fit(prior, inverse_temperature, factor, margin)[0]
            for factor in (None, adjusted.tail_factor)
        )
        errors.append((abs(evidence - refit), abs(plain - refit)))
        return result

    monkeypatch.setattr(GroupRegression, "fit_robustly", compare_with_refit)
    table = np.random.default_rng(0).laplace(size=(len(GROUP), 3)) * (1 + 0.2 * IS_DRUG[:, None])
    fit_groups(table, mechanism="linear", draws=4)
    error, error_without_tails = np.max(errors, axis=0)
    assert error < 0.01 < 0.05 < error_without_tails


def test_shift_is_in_the_units_of_the_data_under_a_varying_scale():
    a, noise = np.random.default_rng(0).normal(size=(2, len(GROUP)))
    table = {"a": a, "b": a + np.exp(0.8 * np.tanh(a)) * noise + 1.5 * IS_DRUG}
    model = fit_groups(table, structure=[("a", "b")], draws=30)
    assert model.edges()["heteroscedastic_probability"].item() > 0.9
    assert model.shifts().set_index("target").loc["b", "shift"] == pytest.approx(1.5, abs=0.15)
