import networkx as nx
import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays

import slimbayes as sb
from slimbayes import simulate
from slimbayes.dag.factor_search.candidate_orders import compute_precedence
from slimbayes.dag.factor_search.order_ranking import score_orders
from slimbayes.dag.network_data import build_network_data
from slimbayes.data.preprocessing import encode_dataset
from slimbayes.likelihoods.mixture_table import load_mixture_table
from slimbayes.mcmc.driver import Settings


def create_estimator(**options):
    return sb.DAG(**{"search": "factor", "n_jobs": 1, "random_state": 0, **options})


def count_backward_edges(problem, order):
    return np.count_nonzero(np.tril(problem.weights.loc[order, order]))


@pytest.fixture(scope="module")
def problem():
    return simulate.dag(6, 800, edges_per_variable=1.5, noise="laplace", random_state=0)


@pytest.fixture(scope="module")
def fit(problem):
    return create_estimator().fit(problem.data)


def test_search_recovers_the_graph_and_lists_candidates(problem, fit):
    assert fit.converged_
    assert problem.wrong_edges(fit.edge_probability_) == 0
    assert fit.edges().direction_known.all()
    candidates = fit.candidate_orders_
    assert candidates.score[0] == 0
    assert candidates.score.is_monotonic_decreasing
    assert (candidates["count"] >= 1).all()
    assert all(sorted(order) == sorted(problem.data) for order in candidates.order)
    kept = candidates.order[0]
    assert count_backward_edges(problem, kept) == 0
    assert not np.tril(fit.edge_probability_.loc[kept, kept]).any()


def test_laplace_noise_recovers_the_graph(problem):
    assert (
        problem.wrong_edges(create_estimator(noise="laplace").fit(problem.data).edge_probability_)
        <= 1
    )


def test_threads_do_not_change_the_result(problem, fit):
    threaded = create_estimator(n_jobs=2).fit(problem.data)
    assert threaded.edges().equals(fit.edges())
    assert threaded.candidate_orders_.equals(fit.candidate_orders_)


def test_the_candidates_survive_saving(fit, tmp_path):
    fit.save(tmp_path / "fit.nc")
    assert sb.load(tmp_path / "fit.nc").candidate_orders_.equals(fit.candidate_orders_)


def test_true_order_outscores_its_reverse_only_if_identifiable():
    def compute_margin(**design):
        problem = simulate.dag(4, 1000, graph="dense", random_state=1, **design)
        fit = sb.DAG(order=list(problem.data), n_jobs=1).fit(problem.data)
        schema = fit.posterior_.schema
        rows = encode_dataset(schema, problem.data, interventions=problem.interventions)
        data = build_network_data(
            rows, schema.binary, schema.is_discrete, np.where(np.eye(4), 0, np.nan)
        )
        order = list(nx.topological_sort(nx.DiGraph(problem.weights.to_numpy())))
        orders = np.array([order, order[::-1]])
        true, reverse = score_orders(
            data, load_mixture_table("adaptive"), orders, Settings(0, n_jobs=1)
        )
        return true - reverse

    assert compute_margin(noise="uniform") > 100
    assert compute_margin(noise="gaussian", n_experiments=3) > 100
    assert abs(compute_margin(noise="gaussian")) < 15


def test_constraints_override_the_data(problem):
    edges = problem.edges.sort_values("weight", key=abs, ascending=False)
    (a, b), (c, d) = edges[["source", "target"]].to_numpy()[:2]
    fit = create_estimator(required=[(b, a)], forbidden=[(c, d)]).fit(problem.data)
    assert fit.edge_probability_.at[b, a] == 1
    assert fit.edge_probability_.at[c, d] == 0
    assert all(order.index(b) < order.index(a) for order in fit.candidate_orders_.order)


def test_tiers_and_a_given_order_are_obeyed(problem, fit):
    wrong = fit.order_[::-1]
    tiered = create_estimator(tiers=[wrong[:3], wrong[3:]]).fit(problem.data)
    assert all(set(order[:3]) == set(wrong[:3]) for order in tiered.candidate_orders_.order)
    ordered = create_estimator(order=wrong).fit(problem.data)
    assert not np.tril(ordered.edge_probability_.loc[wrong, wrong]).any()
    assert not hasattr(ordered, "candidate_orders_")


@given(arrays(bool, (5, 5)), st.permutations(range(5)))
def test_precedences_lose_no_graph_that_is_allowed(allowed, order):
    rank = np.argsort(order)
    graph = allowed & (rank[:, None] < rank)
    precedes = compute_precedence(np.where(allowed, np.nan, 0.0))
    assert nx.is_directed_acyclic_graph(nx.DiGraph(graph | precedes))


def test_experiments_groups_and_missing_cells():
    problem = simulate.dag(
        5,
        1600,
        edges_per_variable=1,
        noise="uniform",
        n_experiments=2,
        missing=0.02,
        random_state=0,
    )
    fit = create_estimator().fit(problem.data, groups=problem.groups, interventions=problem.targets)
    assert problem.wrong_edges(fit.edge_probability_) == 0


def test_a_chosen_order_is_no_evidence_of_direction_under_gaussian_noise():
    weights = pd.DataFrame(np.eye(3, k=1), list("abc"), list("abc"))
    table = simulate.from_weights(weights, 500, noise="gaussian", random_state=0).data
    fit = create_estimator().fit(table)
    assert not fit.edges().direction_known.any()
    assert {"one_order", "open_directions"} <= {finding.kind for finding in fit.check()}


@pytest.mark.filterwarnings("ignore::slimbayes.ConvergenceWarning")
def test_unconverged_order_search_is_reported(fit):
    table = simulate.dag(25, 150, random_state=0).data
    kinds = {finding.kind for finding in create_estimator(chains=2, draws=10).fit(table).check()}
    assert "unsettled_order" in kinds
    assert "unsettled_order" not in {finding.kind for finding in fit.check()}


def test_unsupported_inputs_raise_specific_errors(problem):
    with pytest.raises(ValueError, match='noise="gaussian"'):
        create_estimator(noise="gaussian").fit(problem.data)
    with pytest.raises(ValueError, match="in 12 rows"):
        create_estimator().fit(problem.data[:11])
    with pytest.raises(ValueError, match="at most 100 variables"):
        create_estimator().fit(simulate.dag(101, 300, random_state=0).data)
    always = problem.interventions.assign(x1=lambda t: t.index < 400, x2=lambda t: t.index >= 400)
    with pytest.raises(ValueError, match="free of interventions"):
        create_estimator().fit(problem.data, interventions=always)
