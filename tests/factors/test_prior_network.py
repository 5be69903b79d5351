"""Parsing of prior networks, and fits that use them."""

import runpy
from pathlib import Path

import networkx as nx
import numpy as np
import pandas as pd
import pytest

import slimbayes as sb
from slimbayes import simulate
from slimbayes.factors.prior_network import match_network

pytestmark = pytest.mark.filterwarnings("ignore::slimbayes.ConvergenceWarning")

NAMES = pd.Index(["a", "b", "c"])
LONG = pd.DataFrame({"source": list("TTUU"), "target": list("acbc"), "weight": [1, -2, 1, 1]})
UNSIGNED = LONG.drop(columns="weight")
MATRIX = pd.DataFrame({"T": [1, 0, -2], "U": [0, 1, 1]}, NAMES)


def fit_network(data, network, **options):
    options = {"chains": 2, "draws": 100, "n_jobs": 1, "random_state": 0} | options
    return sb.Factors(network=network, **options).fit(data)


@pytest.mark.parametrize(
    "network",
    [
        LONG,
        LONG.rename(columns=str.title).assign(pmid="x"),
        LONG.rename(columns={"weight": "mor"}),
        pd.concat([LONG, LONG]),
        pd.concat([LONG, pd.DataFrame([["U", "a", 0]], columns=LONG.columns)]),
        list(LONG.itertuples(index=False)),
        nx.from_pandas_edgelist(LONG, edge_attr="weight", create_using=nx.DiGraph),
        MATRIX,
        MATRIX[::-1].replace(0, np.nan),
        MATRIX.reset_index(names="gene"),
        MATRIX.to_numpy(),
    ],
)
def test_every_form_gives_the_same_links(network):
    regulons, findings = match_network(network, NAMES)
    np.testing.assert_array_equal(regulons.weights, MATRIX)
    assert regulons.is_signed.sum() == 4
    assert not findings


@pytest.mark.parametrize(
    "columns",
    [
        {"sign": [1, -1, 1, 1]},
        {"Effect": ["+", "\N{MINUS SIGN}", "+", "+"]},
        {"Mode of Regulation": ["Activation", "Repression", " activation", "activator"]},
        {"direction": ["up", "down", "UP", "up"], "weight": [0.3, 0.9, 0.5, 0.1]},
        {"anything": ["activates", "inhibits", "activates", "induces"], "type": "transcriptional"},
        {"is_stimulation": [True, False, True, True], "is_inhibition": [0, 1, 0, 0]},
        {"weight": ["+", "-", "+", "+"]},
    ],
)
def test_sign_column_is_read_under_any_usual_name_and_spelling(columns):
    table = UNSIGNED.assign(**columns)
    graph = nx.from_pandas_edgelist(table, edge_attr=True, create_using=nx.DiGraph)
    for network in (table, graph):
        np.testing.assert_array_equal(match_network(network, NAMES)[0].signs, np.sign(MATRIX))


def test_link_of_unknown_sign_is_kept_but_does_not_orient_its_regulator():
    regulons, _ = match_network(UNSIGNED.assign(mode=["Unknown", "Repression", "?", "dual"]), NAMES)
    np.testing.assert_array_equal(regulons.weights != 0, MATRIX != 0)
    np.testing.assert_array_equal(regulons.signs, [[0, 0], [0, 1], [-1, 1]])


def test_links_without_weights_have_no_sign():
    for network in (LONG.drop(columns="weight"), MATRIX != 0):
        regulons, _ = match_network(network, NAMES)
        np.testing.assert_array_equal(regulons.weights, MATRIX != 0)
        assert not regulons.is_signed.any()


def test_unmatched_names_are_counted():
    extra = pd.DataFrame([["U", "x", 1], ["V", "x", 1], ["V", "a", 1]], columns=LONG.columns)
    with pytest.warns(sb.DataWarning):
        regulons, (targets, idle) = match_network(pd.concat([LONG, extra]), NAMES)
    assert list(regulons.regulators) == ["T", "U"]
    assert "1 of the network's 4 targets" in targets.message
    assert "2 of its 7 links" in targets.message
    assert "'V'" in idle.message


@pytest.mark.parametrize(
    ("network", "message"),
    [
        (LONG.assign(target=list("ACBC")), "No target of the network"),
        (LONG.assign(target=list("aabc")), "T -> a.* both signs"),
        (LONG.assign(weight=[1, "high", 1, 1]), "'high'"),
        (LONG.assign(sign=["+", "sideways", "+", "+"]), "'sideways'"),
        (LONG.assign(sign="+"), "disagree"),
        (UNSIGNED.assign(beta=[0.3, -0.2, 1.0, 2.0]), "'beta'"),
        (
            UNSIGNED.assign(type=["activation", "cleavage", "repression", "repression"]),
            "'cleavage'",
        ),
        (LONG.assign(source=["T", None, "U", "U"]), "no source"),
        (LONG.rename(columns={"source": "tf"}), "'source'"),
        (LONG[:0], "no link"),
        (LONG[1:3], "2 or more measured targets"),
        (MATRIX.T, "variables in its columns"),
        (MATRIX.set_axis(["T", "T"], axis=1), "two columns"),
        (MATRIX.to_numpy()[:2], "2 rows"),
        ("links.csv", "read_table"),
    ],
)
def test_invalid_network_raises_specific_error(network, message):
    with pytest.raises(ValueError, match=message):
        match_network(network, NAMES)


@pytest.fixture(scope="module")
def problem():
    return simulate.factors(80, 150, 4, density=0.15, noise_sd=0.7, random_state=0)


def get_pairs(table):
    return set(zip(table.source, table.target, strict=True))


def test_soft_drops_wrong_links_and_adds_missing_ones(problem):
    right, network = problem.prior_network(), problem.prior_network(0.2, random_state=0)
    source, target = min(get_pairs(right) & get_pairs(network))
    network.loc[(network.source == source) & (network.target == target), "weight"] *= -1
    links = fit_network(problem.data, network).network_links()
    by_status = {status: get_pairs(part) for status, part in links.groupby("status")}
    wrong, lacking = get_pairs(network) - get_pairs(right), get_pairs(right) - get_pairs(network)
    assert len(by_status["dropped"] & wrong) >= 0.7 * len(wrong)
    assert by_status["dropped"] <= wrong
    assert len(by_status["added"] ^ lacking) <= 1
    assert by_status["supported"] <= get_pairs(right)
    assert by_status["opposed"] & get_pairs(right) == {(source, target)}


def test_regulator_dominated_by_added_links_is_reported(problem):
    network = problem.prior_network()
    first = problem.scores.columns[0]
    network = network.drop(network.index[network.source == first][2:])
    findings = {each.kind: each.message for each in fit_network(problem.data, network).check()}
    assert f"of '{first}' rest" in findings["borrowed_name"]
    assert "unsure_orientation" not in findings


def test_conflicting_target_signs_are_reported(problem):
    network = problem.prior_network()
    first = problem.scores.columns[0]
    network.loc[network.index[network.source == first][::2], "weight"] *= -1
    findings = {each.kind: each.message for each in fit_network(problem.data, network).check()}
    assert f"of '{first}' move" in findings["unsure_orientation"]


def test_fixed_has_exactly_the_listed_links(problem):
    network = problem.prior_network(0.2, random_state=0)
    fit = fit_network(problem.data, network, network_mode="fixed")
    assert get_pairs(fit.loadings(1e-300)) == get_pairs(fit.loadings(1)) == get_pairs(network)


def test_signs_orient_the_factors(problem):
    network = problem.prior_network()
    for sign in (1, -1):
        scores = fit_network(problem.data, network.assign(weight=sign * network.weight)).scores_
        assert (sign * scores.corrwith(problem.scores) > 0.9).all()


def test_unnamed_factors_are_added_to_regulators(problem):
    network = problem.prior_network()
    first = problem.scores.columns[0]
    network.loc[network.source == first, "target"] += "_unmeasured"
    with pytest.warns(sb.DataWarning):
        fit = fit_network(problem.data, network, n_factors=3)
    assert list(fit.scores_)[:3] == list(problem.scores)[1:]
    assert fit.scores_.shape[1] == 4
    assert abs(fit.scores_.iloc[:, -1].corr(problem.scores[first])) > 0.9
    [omitted] = [finding for finding in fit.check() if finding.kind == "idle_regulators"]
    assert f"left out: '{first}'" in omitted.message


def test_smallest_regulators_are_left_out_to_meet_the_size_limit():
    network = pd.concat([LONG, pd.DataFrame([["U", "a", 1]], columns=LONG.columns)])
    with pytest.warns(sb.DataWarning, match="fewer than 3 .* size limit: 'T'"):
        regulons, _ = match_network(network, NAMES, max_regulators=1)
    assert list(regulons.regulators) == ["U"]


@pytest.mark.parametrize("regulators", [["T", "U"], ["U", "T"]])
def test_regulators_with_equal_targets_split_the_posterior(regulators):
    rng = np.random.default_rng(0)
    table = np.outer(rng.normal(size=40), np.arange(30) < 12) + rng.normal(0, 0.6, (40, 30))
    fit = fit_network(table, [(name, i, 1) for name in regulators for i in range(12)], draws=400)
    first, second = fit.variance_explained_.sum()
    assert first == pytest.approx(second, rel=0.3)
    assert "exchangeable_regulators" in {finding.kind for finding in fit.check()}


def test_soft_beats_fixed_and_ulm_where_a_fifth_of_the_links_are_wrong():
    study = Path(__file__).parents[2] / "benchmarks" / "studies" / "prior_networks.py"
    ulm, errors = runpy.run_path(str(study))["compute_ulm_scores"], []
    for seed in range(4):
        case = simulate.factors(100, 50, 6, density=0.12, random_state=seed)
        network = case.prior_network(0.2, random_state=seed)
        found = [fit_network(case.data, network, network_mode=m).scores_ for m in ("soft", "fixed")]
        errors.append(
            [1 - a.corrwith(case.scores).mean() for a in (*found, ulm(case.data, network))]
        )
    soft, fixed, peer = np.mean(errors, axis=0)
    assert soft < 0.9 * fixed
    assert soft < 0.5 * peer


def test_batch_effect_is_not_attributed_to_a_regulator():
    """A batch effect that resembles one regulator would otherwise become dozens of its links."""
    case = simulate.factors(100, 25, 6, density=0.08, random_state=0)
    rng, network = np.random.default_rng(0), case.prior_network()
    batch = case.scores.iloc[:, 0].to_numpy() + rng.standard_normal(25)
    confounded = case.data + np.outer(batch, rng.standard_normal(100)) * case.data.std().to_numpy()
    clean, fit = fit_network(case.data, network), fit_network(confounded, network)
    assert "shared_residuals" not in {finding.kind for finding in clean.check()}
    assert "shared_residuals" in {finding.kind for finding in fit.check()}
    assert (fit.network_links().status == "added").sum() <= 5


def test_soft_links_converge_on_ecoli(shared_data):
    expression, network = (
        pd.read_csv(shared_data / "ecoli" / f"{name}.csv")
        for name in ("expression", "connectivity")
    )
    fit = sb.Factors(prior="gp", network=network, random_state=0).fit(expression, times="time")
    assert fit.converged_
    assert fit.scores_.shape == (23, 16)
