import networkx as nx
import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import stats

from slimbayes import simulate


def compute_noise(problem):
    return problem.data - problem.data @ problem.weights - problem.scores @ problem.loadings.T


def compute_max_correlation(table):
    return np.abs(np.triu(table.corr(), 1)).max()


@settings(max_examples=25, derandomize=True, deadline=None)
@given(
    size=st.integers(3, 12),
    graph=st.sampled_from(["random", "hubs", "dense"]),
    n_hidden=st.integers(0, 2),
    batch_effect=st.booleans(),
    seed=st.integers(0, 1000),
)
def test_true_parameters_leave_uncorrelated_noise(size, graph, n_hidden, batch_effect, seed):
    problem = simulate.dag(
        size, 3000, graph=graph, n_hidden=n_hidden, batch_effect=batch_effect, random_state=seed
    )
    assert nx.is_directed_acyclic_graph(nx.DiGraph(problem.weights.to_numpy()))
    assert np.allclose(problem.data.mean(), 0)
    assert np.allclose(problem.data.std(ddof=0), 1)
    assert compute_max_correlation(compute_noise(problem).join(problem.scores)) < 0.09


def test_data_depend_only_on_the_seed():
    first, again, other = (simulate.dag(random_state=seed).data for seed in (1, 1, 2))
    assert first.equals(again)
    assert not first.equals(other)


def test_column_order_is_independent_of_causal_order():
    weights = simulate.dag(60, 20, random_state=0).weights.to_numpy()
    assert 0.3 < np.count_nonzero(np.triu(weights)) / np.count_nonzero(weights) < 0.7


def test_graphs_have_the_requested_density_and_hubs():
    uniform, hubs = (
        simulate.dag(200, 5, graph=g, random_state=0).edges for g in ("random", "hubs")
    )
    assert len(uniform) == pytest.approx(400, rel=0.15)
    assert len(hubs) == pytest.approx(400, rel=0.15)
    assert hubs.source.value_counts().max() > 3 * uniform.source.value_counts().max()


@pytest.mark.parametrize(("size", "published"), [(5, 0.90), (10, 0.76)])
def test_dense_graphs_have_the_published_edge_density(size, published):
    counts = [len(simulate.dag(size, 5, graph="dense", random_state=s).edges) for s in range(200)]
    assert np.mean(counts) / (size * (size - 1) / 2) == pytest.approx(published, abs=0.05)


@pytest.mark.parametrize(
    ("distribution", "excess_kurtosis"), [("gaussian", 0), ("laplace", 3), ("uniform", -1.2)]
)
def test_noise_has_the_requested_kurtosis(distribution, excess_kurtosis):
    noise = compute_noise(simulate.dag(4, 50_000, noise=distribution, random_state=0))
    assert stats.kurtosis(noise) == pytest.approx(
        [excess_kurtosis] * 4, abs=0.1 + 0.15 * abs(excess_kurtosis)
    )


def test_intervention_removes_incoming_edges_and_keeps_outgoing_ones():
    problem = simulate.dag(5, 10_000, graph="dense", n_experiments=5, random_state=0)
    assert (problem.groups == "observed").sum() == 5000
    for group, [target] in problem.targets.items():
        rows = problem.groups == group
        assert rows.equals(problem.interventions[target])
        inputs = compute_noise(problem)[rows].assign(**{target: problem.data[target]})
        assert compute_max_correlation(inputs) < 0.13


def test_hidden_causes_confound_their_children():
    problem = simulate.dag(10, 50, n_hidden=1, hidden_children=4, random_state=0)
    assert problem.confounded.to_numpy().sum() == 4 * 3
    assert (simulate.dag(10, 50, batch_effect=True).loadings != 0).sum().tolist() == [8]


def test_missing_does_not_change_the_observed_cells():
    complete, incomplete = (
        simulate.dag(missing=probability, random_state=0).data for probability in (0, 0.2)
    )
    assert incomplete.isna().to_numpy().mean() == pytest.approx(0.2, abs=0.03)
    assert incomplete.fillna(complete).equals(complete)


def test_each_wrong_pair_counts_once():
    weights = pd.DataFrame(np.eye(4, k=1), list("abcd"), list("abcd"))
    problem = simulate.from_weights(weights, 2000, noise_sd=[1, 2, 1, 1], random_state=0)
    assert compute_max_correlation(compute_noise(problem)) < 0.1
    assert problem.weights.loc["a", "b"] == pytest.approx(5**-0.5, abs=0.03)
    estimate = (problem.weights != 0).astype(float)
    assert problem.wrong_edges(estimate) == 0
    estimate.loc["a", "b"], estimate.loc["b", "a"], estimate.loc["a", "d"] = 0.1, 0.9, 0.6
    assert problem.wrong_edges(estimate) == 2


def test_true_factors_leave_uncorrelated_noise():
    problem = simulate.factors(20, 4000, 3, random_state=0)
    noise = problem.data - problem.scores @ problem.loadings.T
    assert compute_max_correlation(noise.join(problem.scores)) < 0.08
    assert problem.loading_error(-2 * problem.loadings.iloc[:, ::-1]) == pytest.approx(0)
    assert problem.score_error(problem.scores.iloc[:, :2]) == pytest.approx(1 / 3)


def test_smooth_factors_have_their_length_scale_and_replicates_share_them():
    problem = simulate.smooth_factors(
        5, 20, 1, n_series=2000, n_replicates=2, length_scales=0.2, random_state=0
    )
    scores = problem.scores.z1.groupby([problem.series, problem.times])
    assert scores.nunique().max() == 1
    wide = scores.first().unstack()
    differences = np.subtract.outer(wide.columns.to_numpy(), wide.columns.to_numpy())
    assert np.abs(wide.corr().to_numpy() - np.exp(-(differences**2) / 0.08)).max() < 0.09


def test_prior_network_has_the_requested_fraction_of_false_links():
    problem = simulate.factors(500, 10, 4, random_state=0)
    links = problem.prior_network(wrong=0.2, random_state=0)
    truth = np.array([problem.loadings.at[t, s] for s, t, _ in links.to_numpy()])
    assert len(links) == np.count_nonzero(problem.loadings)
    assert np.mean(truth == 0) == pytest.approx(0.2, abs=0.01)
    assert (truth * links.weight >= 0).all()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"noise": "cauchy"}, "cauchy"),
        ({"graph": "ring"}, "ring"),
        ({"mechanism": "cubic"}, "cubic"),
        ({"mechanism": "additive", "n_rows": 2}, "n_rows"),
        ({"missing": 1}, "missing"),
        ({"n_experiments": 11}, "n_experiments"),
    ],
)
def test_error_names_the_invalid_option(options, message):
    with pytest.raises(ValueError, match=message):
        simulate.dag(**options)


def test_a_cycle_is_refused():
    with pytest.raises(ValueError, match="cycle"):
        simulate.from_weights(pd.DataFrame([[0, 1], [1, 0]]))
